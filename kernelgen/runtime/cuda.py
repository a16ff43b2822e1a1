"""NVIDIA GPUs, by default in the primary context that torch, CuPy and JAX use too."""

import ctypes
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from kernelgen.errors import DeviceError
from kernelgen.lower.machine import MACHINES
from kernelgen.lower.program import Program
from kernelgen.runtime.cuda_context import (
    Context,
    bindings,
    checked,
    context_id,
    free_with,
    load_module,
    pycuda,
)
from kernelgen.runtime.cuda_launch import CudaExecutable
from kernelgen.runtime.device import (
    DEFAULT_STREAM,
    Device,
    DeviceInfo,
    Executable,
    Handle,
    HostArray,
    Memory,
    Options,
)
from kernelgen.runtime.forks import claim_driver
from kernelgen.runtime.nvrtc import architecture_for, compile_cuda, nvrtc_version
from kernelgen.runtime.streams import Streams

_PROBE = 'extern "C" __global__ void probe(int *x) { *x = 1; }'


def cuda_device_count() -> int:
    driver = pycuda()
    claim_driver()
    if not (count := int(driver.Device.count())):
        raise DeviceError("CUDA sees no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES.")
    return count


def _check_driver_version() -> None:
    """A driver loads the code of any NVRTC whose major version is not later than its own."""
    major, minor = divmod(pycuda().get_driver_version() // 10, 100)
    if major < int(nvrtc_version().partition(".")[0]):
        raise DeviceError(
            f"NVIDIA's driver serves CUDA {major}.{minor}, which is too old for NVRTC "
            f"{nvrtc_version()}. Upgrade the driver, or use the GPU through OpenCL."
        )


class _Lent(list[Any]):
    """Free blocks that other libraries' streams may still be using."""


class _Event:
    def __init__(self, context: Context) -> None:
        self.handle = context.call(bindings().cuEventCreate, 0)
        free_with(self, context, bindings().cuEventDestroy, self.handle)


class CudaDevice(Device):
    target = "cuda"

    def __init__(self, number: int) -> None:
        super().__init__()
        _check_driver_version()
        self.number, self.driver, self.cu = number, pycuda(), bindings()
        self.handle = self.driver.Device(number)
        major, minor = self.handle.compute_capability()
        self.capability: int = 10 * major + minor
        probe = compile_cuda(_PROBE, architecture_for(self.capability))
        self.context = self._open_context()
        load_module(self.context, probe)
        self.machine = replace(
            MACHINES[self.target],
            capability=self.capability,
            local_bytes=self.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            multiprocessors=self.attribute("MULTIPROCESSOR_COUNT"),
        )
        self.streams = Streams(self.context, most_kept=self.handle.total_memory() // 8)
        self._lent: dict[int, _Lent] = {}
        """By the `id` of the pool that they came from."""

    def _open_context(self) -> Context:
        self.id = f"cuda:{self.number}"
        try:
            return Context(self.id, self.handle.retain_primary_context())
        except self.driver.Error as error:
            raise DeviceError(f"{self.id} cannot be opened ({error}).") from None

    def attribute(self, name: str) -> int:
        return int(self.handle.get_attribute(getattr(self.driver.device_attribute, name)))

    def info(self) -> DeviceInfo:
        lanes = 64 if self.capability in (60, 70, 72, 75, 80) else 128
        flops = 2e3 * self.attribute("CLOCK_RATE") * lanes * self.machine.multiprocessors
        bus_bytes = self.attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8
        bandwidth = 2e3 * self.attribute("MEMORY_CLOCK_RATE") * bus_bytes
        return DeviceInfo(
            self.id,
            self.handle.name(),
            self.handle.total_memory(),
            self.machine.multiprocessors,
            flops,
            capability=self.capability,
            find_bandwidth=lambda: bandwidth,
        )

    def load(self, program: Program, options: Options) -> Executable:
        return CudaExecutable(self, self.context, program, options)

    def reserve(self, size: int) -> tuple[Handle, Any]:
        if size > self.handle.total_memory():
            raise MemoryError
        with self.context.current():
            outcome = self.cu.cuMemAlloc(size)
        if outcome[0] == self.cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise MemoryError
        return int(checked(outcome)), None

    def release(self, handle: Handle) -> None:
        self.context.call(self.cu.cuMemFree, handle)

    def lend(self, memory: Memory) -> None:
        """Before this memory is used again, the default stream has to wait for all others."""
        if (pool := memory.free_list) is not None and not isinstance(pool, _Lent):
            memory.free_list = self._lent.setdefault(id(pool), _Lent())

    def refill(self, pool: list[Any]) -> None:
        if returned := self._lent.get(id(pool)):
            blocks = []
            with suppress(IndexError):
                while True:
                    blocks.append(returned.pop())
            self.streams.order_after_all()
            pool += blocks

    def handle_on_host(self, cell: HostArray, is_read: bool) -> Handle:
        return None if is_read else cell.ctypes.data

    def host_bytes(self, size: int) -> HostArray:
        """With unified addressing, kernels reach page-locked memory at the host's address."""
        flags = self.cu.CU_MEMHOSTALLOC_PORTABLE | self.cu.CU_MEMHOSTALLOC_DEVICEMAP
        address = int(self.context.call(self.cu.cuMemHostAlloc, max(size, 1), flags))
        block = (ctypes.c_uint8 * size).from_address(address)
        free_with(block, self.context, self.cu.cuMemFreeHost, address)
        return np.frombuffer(memoryview(block), np.uint8)

    def upload(self, handle: Handle, data: HostArray) -> None:
        self.wait_interruptibly()
        self.context.call(self.cu.cuMemcpyHtoD, handle, data.ctypes.data, data.nbytes)

    def download(self, data: HostArray, handle: Handle, stream: int = DEFAULT_STREAM) -> None:
        if stream == DEFAULT_STREAM:
            self.wait_interruptibly()
            self.context.call(self.cu.cuMemcpyDtoH, data.ctypes.data, handle, data.nbytes)
            return
        if self.streams.is_capturing(stream):
            raise DeviceError(
                "this kernel's host loop depends on data, so it cannot be part of a CUDA graph."
            )
        self.start_download(data, handle, stream)
        self.context.call(self.cu.cuStreamSynchronize, stream)

    def start_download(self, data: HostArray, handle: Handle, stream: int) -> None:
        self.context.call(self.cu.cuMemcpyDtoHAsync, data.ctypes.data, handle, data.nbytes, stream)

    def copy(self, target: Handle, source: Handle, size: int) -> None:
        self.context.call(self.cu.cuMemcpyDtoDAsync, target, source, size, DEFAULT_STREAM)

    def clear(self, handle: Handle, size: int) -> None:
        self.context.call(self.cu.cuMemsetD8, handle, 0, size)

    def mark(self) -> Any:
        event = _Event(self.context)
        self.context.call(self.cu.cuEventRecord, event.handle, DEFAULT_STREAM)
        return event

    def seconds_between(self, start: Any, end: Any) -> float:
        self.context.call(self.cu.cuEventSynchronize, end.handle)
        return float(self.context.call(self.cu.cuEventElapsedTime, start.handle, end.handle)) / 1e3

    def idle_test(self) -> Callable[[], bool]:
        def is_idle() -> bool:
            with self.context.current():
                (status,) = self.cu.cuStreamQuery(DEFAULT_STREAM)
            return bool(status != self.cu.CUresult.CUDA_ERROR_NOT_READY)

        return is_idle

    def wait(self) -> None:
        self.wait_interruptibly()
        self.context.call(self.cu.cuCtxSynchronize)
        self.streams.let_go()


class UsersCudaDevice(CudaDevice):
    """A context that the user has made with PyCUDA, and may destroy at any time."""

    is_the_users = True

    def __init__(self, primary: CudaDevice, id: str, of_pycuda: Any) -> None:
        self.id, self._primary, self._of_pycuda = id, primary, of_pycuda
        super().__init__(primary.number)

    def _open_context(self) -> Context:
        return Context(self.id, self._of_pycuda)

    def host_bytes(self, size: int) -> HostArray:
        return self._primary.host_bytes(size)

    def wait(self) -> None:
        if context_id(self.context.address) == self.context.id:
            super().wait()
