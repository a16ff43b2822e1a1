"""Loading and launching a program's CUDA kernels."""

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import prod
from threading import local
from typing import Any

from kernelgen.errors import DeviceError
from kernelgen.lower.program import Launch, Program
from kernelgen.runtime.cuda_context import Context, bindings, checked, load_module, pycuda
from kernelgen.runtime.cuda_graphs import FEWEST_LAUNCHES, Graph, Replay
from kernelgen.runtime.device import Device, Options, Resources, Runner
from kernelgen.runtime.forks import claim_driver
from kernelgen.runtime.launching import GpuExecutable, Launcher, Shape
from kernelgen.runtime.nvrtc import architecture_for, compile_cuda
from kernelgen.runtime.tensor_maps import TENSOR_MAP_BYTES, encoder
from kernelgen.targets.generate import source_of
from kernelgen.targets.gpu import dynamic_bytes
from kernelgen.targets.writer import Style, entry_name


class CudaExecutable(GpuExecutable):
    def __init__(
        self, device: Device, context: Context, program: Program, options: Options
    ) -> None:
        super().__init__(device, program, options)
        self.context = context

    def build(self, style: Style) -> list[Launcher]:
        program, machine, options = self.program, self.device.machine, self.options
        self.check_local_memory(machine.local_bytes)
        source = source_of(
            program, "cuda", replace(style, asserts=options.asserts, checks_ptx=True)
        )
        architecture = architecture_for(machine.capability, program.arch_specific)
        binary = compile_cuda(source, architecture, options.fast_math, options.debug, options.fma)
        return [_Function(self, binary, launch) for launch in program.launches]

    def in_turn(self, runners: Sequence[Runner]) -> Runner:
        if len(runners) < FEWEST_LAUNCHES or self.with_while_loops:
            return super().in_turn(runners)
        return Replay(self.context, runners)


class _Parameters(local):
    """Room for one launch's parameters, and the table of their addresses that the driver takes."""

    def __init__(self, formats: list[str]) -> None:
        self.values = ctypes.create_string_buffer(struct.calcsize("".join(formats)) + 1)
        ends = (struct.calcsize("".join(formats[: at + 1])) for at in range(len(formats)))
        starts = (end - struct.calcsize(format) for end, format in zip(ends, formats, strict=True))
        base = ctypes.addressof(self.values)
        self.table = (ctypes.c_void_p * (len(formats) + 1))(*(base + start for start in starts))
        self.table_address = ctypes.addressof(self.table)


class _Function(Launcher):
    def __init__(self, owner: CudaExecutable, binary: bytes, launch: Launch) -> None:
        self.program, self.launch, self.context = owner.program, launch, owner.context
        self.name = entry_name(self.program, launch)
        formats = owner.parameter_formats(launch)
        formats += [f"{TENSOR_MAP_BYTES}s"] * len(launch.tensor_maps)
        self.struct, self.parameters = struct.Struct("".join(formats)), _Parameters(formats)
        self.dynamic_shared = dynamic_bytes(self.program, launch)
        cu, (of_pycuda, of_bindings) = bindings(), load_module(self.context, binary)
        with self.context.current_for_pycuda():
            self.of_pycuda = of_pycuda.get_function(self.name)
            self.of_bindings = checked(cu.cuModuleGetFunction(of_bindings, self.name.encode()))
            if self.dynamic_shared:
                most = pycuda().function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES
                self.of_pycuda.set_attribute(most, self.dynamic_shared)
                most = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                checked(cu.cuFuncSetAttribute(self.of_bindings, most, self.dynamic_shared))

    def runner(self, grid: Shape, block: Shape, sizes: Mapping[str, int]) -> Runner:
        cu, context, pycuda_error = bindings(), self.context, pycuda().Error
        current_context, address = cu.cuCtxGetCurrent, context.address
        pack, shared = self.struct.pack, self.dynamic_shared
        is_mapped = bool(self.launch.tensor_maps)
        # `prepared_call` ends in this method too, but takes a microsecond longer to get there.
        start_by_pycuda = self.of_pycuda._launch_kernel
        start_by_bindings = self._starter(grid, block, sizes)

        def run(stream: int, *args: Any) -> None:
            if is_elsewhere := int(current_context()[1] or 0) != address:
                claim_driver()
                checked(cu.cuCtxPushCurrent(context.handle))
            try:
                if stream or is_mapped:
                    start_by_bindings(stream, args)
                else:
                    start_by_pycuda(grid, block, pack(*args), shared, None)
            except (pycuda_error, DeviceError) as error:
                raise DeviceError(
                    f"{context.device_id} cannot launch {grid} blocks of {block} threads: {error}"
                ) from None
            finally:
                if is_elsewhere:
                    cu.cuCtxPopCurrent()

        return run

    def _starter(
        self, grid: Shape, block: Shape, sizes: Mapping[str, int]
    ) -> Callable[[int, tuple[Any, ...]], None]:
        """The driver copies each parameter from its address, so it works out the offsets itself."""
        launch, pack_into = bindings().cuLaunchKernel, self.struct.pack_into
        parameters = self.parameters
        shape = (*grid, *block, self.dynamic_shared)
        maps = [
            (self.program.parameters.index(each.array), encoder(each, sizes))
            for each in self.launch.tensor_maps
        ]

        def start(stream: int | Graph, args: tuple[Any, ...]) -> None:
            if maps:
                args = (*args, *[encode(args[slot]) for slot, encode in maps])
            pack_into(parameters.values, 0, *args)
            if isinstance(stream, Graph):
                stream.add(self.of_bindings, shape, parameters.table_address)
            else:
                checked(launch(self.of_bindings, *shape, stream, parameters.table_address, 0))

        return start

    def resources(self, block: Shape) -> Resources:
        cu, function, threads = bindings(), self.of_bindings, prod(block)

        def attribute(name: str) -> int:
            which = getattr(cu.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
            return int(checked(cu.cuFuncGetAttribute(which, function)))

        with self.context.current():
            blocks = cu.cuOccupancyMaxActiveBlocksPerMultiprocessor(
                function, threads, self.dynamic_shared
            )
            most = cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR
            room = checked(cu.cuDeviceGetAttribute(most, checked(cu.cuCtxGetDevice())))
            return Resources(
                self.name,
                threads,
                shared_bytes=attribute("SHARED_SIZE_BYTES") + self.dynamic_shared,
                spilled_bytes=attribute("LOCAL_SIZE_BYTES"),
                registers=attribute("NUM_REGS"),
                occupancy=checked(blocks) * -(-threads // 32) * 32 / room,
            )
