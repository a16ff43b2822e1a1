"""Other libraries' arrays. No library is imported here before one of its arrays has been seen."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import cache, lru_cache, partial
from math import prod
from operator import attrgetter
from typing import Any

import numpy as np

from kernelgen.errors import ArgumentError
from kernelgen.ir.dtypes import dtype_name, is_narrow, numpy_dtype
from kernelgen.runtime import dlpack
from kernelgen.runtime.arrays import DeviceArray, borrowed
from kernelgen.runtime.cpu import HUGE_PAGES_FROM, ask_for_huge_pages
from kernelgen.runtime.cuda import CudaDevice
from kernelgen.runtime.device import DEFAULT_STREAM, HostArray, Memory
from kernelgen.runtime.devices import cuda_device_at, find_device, pycuda_device
from kernelgen.runtime.kinds import DEVICE_ARRAYS, NUMPY_ARRAYS, Allocator, ArrayKind, Namer
from kernelgen.runtime.layout import Layout, host_view, layout_of, row_major
from kernelgen.runtime.opencl import Pointer


class Library(ABC):
    immutable = False

    @abstractmethod
    def view(self, array: Any) -> DeviceArray | HostArray:
        """The same memory, as one of kernelgen's arrays or, on the host, as one of numpy's."""

    def stream(self, array: Any) -> int:
        """The CUDA stream in whose order the array is used."""
        return DEFAULT_STREAM

    def is_read_only(self, array: Any) -> bool:
        return False

    def before_writing(self, array: Any) -> None:  # noqa: B027
        """Tell the library that the elements change."""

    def is_tracked(self, array: Any) -> bool:
        """Whether the library differentiates what is computed from it."""
        return False

    def is_stand_in(self, array: Any) -> bool:
        """Whether only the library's own operations can work on it, as when it traces them."""
        return False

    def without_derivative(self, result: Any, tracked: list[Any]) -> Any:
        """`result`, marked so that differentiating it by the `tracked` arrays is an error."""
        return result

    def adopt(self, result: DeviceArray | HostArray, like: Any) -> Any:
        """`result` as an array of this library, with no copy."""
        return result


def _in_elements(strides: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[int, ...]:
    if any(stride % dtype.itemsize for stride in strides or ()):
        raise ArgumentError(f"the strides {strides} are no whole numbers of elements.")
    return tuple(stride // dtype.itemsize for stride in strides) if strides else row_major(shape)


def view_by_dlpack(array: Any) -> DeviceArray | HostArray:
    imported = dlpack.import_from(array)
    place = imported.address, imported.dtype, imported.shape, imported.strides, imported.capsule
    kind, number = imported.device
    if kind == dlpack.CUDA:
        return borrowed(find_device(f"cuda:{number}"), *place)
    return host_view(*place)


class AnyLibrary(Library):
    """What is known of any array with DLPack or the CUDA array interface."""

    def view(self, array: Any) -> DeviceArray | HostArray:
        if not (interface := getattr(array, "__cuda_array_interface__", None)):
            return view_by_dlpack(array)
        if interface.get("mask") is not None:
            raise ArgumentError("a masked array would lose its mask.")
        dtype, shape = np.dtype(interface["typestr"]), tuple(interface["shape"])
        strides = _in_elements(interface.get("strides"), shape, dtype)
        address, name = interface["data"][0], dtype_name(dtype, "an array")
        return borrowed(cuda_device_at(address), address, name, shape, strides, array)

    def stream(self, array: Any) -> int:
        return getattr(array, "__cuda_array_interface__", {}).get("stream") or DEFAULT_STREAM

    def is_read_only(self, array: Any) -> bool:
        if interface := getattr(array, "__cuda_array_interface__", None):
            return bool(interface["data"][1])
        return dlpack.import_from(array).is_read_only


class Torch(Library, ArrayKind):
    handle = "data_ptr()"

    def __init__(self) -> None:
        self.torch: Any = sys.modules["torch"]
        self._unpack_dual = self.torch.autograd.forward_ad.unpack_dual
        self._is_tracing = self.torch.jit.is_tracing
        self._has_mode = self.torch.overrides.has_torch_function_unary
        self._plain_types = self.torch.Tensor, self.torch.nn.Parameter
        self.mark_as_written = self.torch.autograd.graph.increment_version
        methods = {"forward": lambda ctx, make, *tracked: make()}
        methods |= dict.fromkeys(("backward", "jvp"), _refuse_derivative)
        self._no_derivative: Any = type("NoDerivative", (self.torch.autograd.Function,), methods)

    def view(self, array: Any) -> DeviceArray | HostArray:
        if array.layout != self.torch.strided or not (array.is_cuda or array.is_cpu):
            raise ArgumentError("a tensor must be dense, and on the CPU or a CUDA device.")
        if array.is_conj() or array.is_neg():
            raise ArgumentError("this tensor is a lazy view. Call resolve_conj() or resolve_neg().")
        dtype = dtype_name(str(array.dtype).removeprefix("torch."), "a tensor")
        if self._is_recorded(array):
            raise ArgumentError("torch's trace would leave this call out. Use kg.to_torch.")
        try:
            address = array.data_ptr()
        except RuntimeError:
            address = 0
        if array.numel() and not (address and array.untyped_storage().nbytes()):
            raise ArgumentError("this tensor has no memory. To be traced, use kg.to_torch.")
        # Not `numpy()`, after which a tensor can never be resized.
        place = address, dtype, tuple(array.shape), array.stride(), array
        if array.is_cuda:
            return borrowed(find_device(f"cuda:{array.get_device()}"), *place)
        return host_view(*place)

    def facts(self, array: Any) -> Hashable:
        if (array.requires_grad and self.torch.is_grad_enabled()) or self._is_recorded(array):
            return None
        dtype = array.dtype
        try:
            if (not array.data_ptr() and array.numel()) or self._has_tangent(array):
                return None
            is_lazy = array.is_neg() or (dtype.is_complex and array.is_conj())
            return array.shape, array.stride(), dtype, array.device, is_lazy
        except RuntimeError:
            return None

    def differences(self, arrays: Mapping[str, Any], constant: Namer) -> Iterator[str]:
        """`facts`, spelled out, which takes half the time."""
        for name, array in arrays.items():
            yield f"{name}.shape != {constant(array.shape)} or {name}.stride() != {array.stride()}"
            yield f"{name}.dtype is not {constant(array.dtype)}"
            yield f"{name}.device != {constant(array.device)} or {name}.is_neg()"
            yield f"{name}.requires_grad and {constant(self.torch.is_grad_enabled)}()"
            if array.is_complex():
                yield f"{name}.is_conj()"
        yield f"{constant(self._has_tangent)}({', '.join(arrays)})"
        yield f"{constant(self._is_recorded)}({next(iter(arrays))})"

    def stream(self, array: Any) -> int:
        return int(self.torch.cuda.current_stream(array.get_device()).cuda_stream)

    def current_stream(self, number: int, constant: Namer) -> str:
        # `torch.cuda.current_stream` takes longer than all of a call's checks.
        handle = constant(cache(lambda id: self.torch.cuda.current_stream(number).cuda_stream))
        return f"{handle}({constant(self.torch.accelerator.current_stream)}({number}).stream_id)"

    def before_writing(self, array: Any) -> None:
        if array.requires_grad and self.torch.is_grad_enabled():
            raise ArgumentError(
                "autograd would not see this write to a tensor that requires a gradient. Use "
                "kg.to_torch, or torch.no_grad()."
            )
        self.torch.autograd.graph.increment_version(array)

    def is_tracked(self, array: Any) -> bool:
        if array.requires_grad and self.torch.is_grad_enabled():
            return True
        is_wrapped = self.torch.func.debug_unwrap(array, recurse=False) is not array
        return is_wrapped or self._has_tangent(array)

    def _has_tangent(self, *arrays: Any) -> bool:
        try:
            # Outside forward mode a tensor is its own primal, so one answers for all.
            if self._unpack_dual(arrays[0]).primal is arrays[0]:
                return False
            return any(self._unpack_dual(array).tangent is not None for array in arrays)
        except RuntimeError:
            # It fails inside an operator, where autograd has already done its part.
            return False

    def is_stand_in(self, array: Any) -> bool:
        is_plain = type(self.torch.func.debug_unwrap(array)) in self._plain_types
        return not is_plain or array.is_meta or self._is_recorded(array)

    def _is_recorded(self, array: Any) -> bool:
        """Whether `torch.jit.trace` or `make_fx`, which take real tensors, is under way."""
        if not self._has_mode(array):
            return bool(self._is_tracing())
        proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
        return bool(self._is_tracing() or (proxies and proxies.get_proxy_mode()))

    def without_derivative(self, result: Any, tracked: list[Any]) -> Any:
        return self._no_derivative.apply(result.detach, *tracked)

    def adopt(self, result: DeviceArray | HostArray, like: Any) -> Any:
        if isinstance(result, DeviceArray) and result.layout.device.target == "cuda":
            return self.torch.from_dlpack(result)
        host = np.asarray(result)
        if is_narrow(dtype := dtype_name(host.dtype, "a result")):
            bits = host.view(f"i{host.itemsize}")
            return self.torch.from_numpy(bits).view(getattr(self.torch, dtype))
        return self.torch.from_numpy(host)

    def allocation(
        self, array: str, handle: str, layout: Layout, zeroed: bool, constant: Namer
    ) -> Iterator[str]:
        torch, is_on_host = self.torch, layout.device.target == "c"
        where = {"dtype": getattr(torch, layout.dtype), "device": torch.device(layout.device.id)}
        new = partial(torch.empty(0, **where).new_empty_strided, layout.shape, layout.strides)
        no_memory = RuntimeError if is_on_host else torch.OutOfMemoryError
        again = partial(_after_making_room, layout, new, no_memory)
        yield f"try: {array} = {constant(new)}()"
        yield f"except {constant(no_memory)}: {array} = {constant(again)}()"
        yield f"{handle} = {array}.data_ptr()"
        if is_on_host and layout.high >= HUGE_PAGES_FROM:
            yield f"{constant(ask_for_huge_pages)}({handle}, {layout.high})"
        if zeroed:
            yield f"{array}.zero_()"


def _refuse_derivative(*_: Any) -> Any:
    raise ArgumentError(
        "autograd cannot differentiate this call. Use kg.to_torch, "
        "or pass tensor.detach() if no gradient is to flow through it."
    )


def _after_making_room(
    layout: Layout, allocate: Callable[[], Any], failure: type[Exception]
) -> Any:
    layout.device.empty_pool()
    try:
        return allocate()
    except failure:
        raise layout.device.no_room(layout.high) from None


class CuPy(Library, ArrayKind):
    facts, handle = attrgetter("shape", "strides", "dtype", "data.device_id"), "data.ptr"

    def __init__(self) -> None:
        self.cupy: Any = sys.modules["cupy"]

    def view(self, array: Any) -> DeviceArray:
        device, dtype = find_device(f"cuda:{array.device.id}"), dtype_name(array.dtype, "an array")
        strides = _in_elements(array.strides, array.shape, array.dtype)
        return borrowed(device, array.data.ptr, dtype, array.shape, strides, array)

    def stream(self, array: Any) -> int:
        return int(self.cupy.cuda.get_current_stream(array.device.id).ptr)

    def current_stream(self, number: int, constant: Namer) -> str:
        return f"{constant(self.cupy.cuda.get_current_stream)}({number}).ptr"

    def adopt(self, result: DeviceArray | HostArray, like: Any) -> Any:
        if isinstance(result, DeviceArray):
            return self.cupy.from_dlpack(result)
        return self.cupy.asarray(result)

    def allocator(self, layout: Layout, zeroed: bool) -> Allocator:
        assert isinstance(layout.device, CudaDevice)
        cupy, dtype = self.cupy, numpy_dtype(layout.dtype)
        device = cupy.cuda.Device(layout.device.number)
        new_bytes = cupy.zeros if zeroed else cupy.empty

        def new() -> tuple[Any, int]:
            with device:
                memory = new_bytes(layout.high, np.uint8).data
                return cupy.ndarray(layout.shape, dtype, memory, layout.byte_strides), memory.ptr

        def allocate() -> Any:
            try:
                return new()
            except MemoryError:
                return _after_making_room(layout, new, MemoryError)

        return allocate


class Jax(Library):
    immutable = True

    def __init__(self) -> None:
        self.jax: Any = sys.modules["jax"]

    def view(self, array: Any) -> DeviceArray | HostArray:
        if isinstance(array, self.jax.core.Tracer) or len(array.devices()) != 1:
            raise ArgumentError("a JAX array must lie on one device. To be traced, use kg.to_jax.")
        return np.asarray(array) if array.device.platform == "cpu" else view_by_dlpack(array)

    def is_stand_in(self, array: Any) -> bool:
        return isinstance(array, self.jax.core.Tracer)

    def adopt(self, result: DeviceArray | HostArray, like: Any) -> Any:
        if isinstance(result, DeviceArray) and result.layout.device.target == "cuda":
            return self.jax.numpy.from_dlpack(result)
        return self.jax.device_put(np.asarray(result), like.device)


class PyCuda(Library):
    """Its arrays are in the context that is current, and are used on the default stream."""

    def view(self, array: Any) -> DeviceArray:
        address, dtype = int(array.gpudata or 0), dtype_name(array.dtype, "an array")
        strides = _in_elements(array.strides, array.shape, array.dtype)
        return borrowed(pycuda_device(), address, dtype, array.shape, strides, array)

    def adopt(self, result: DeviceArray | HostArray, like: Any) -> Any:
        gpuarray = sys.modules["pycuda.gpuarray"]
        if not isinstance(result, DeviceArray):
            return gpuarray.to_gpu(result)
        place = {"gpudata": result.handle, "strides": result.strides, "base": result}
        return gpuarray.GPUArray(result.shape, result.dtype, **place)


@lru_cache(256)
def _opencl_layout(
    queue: Any, dtype: Any, shape: tuple[int, ...], byte_strides: tuple[int, ...], is_aligned: bool
) -> Layout:
    strides = _in_elements(byte_strides, shape, dtype)
    return layout_of(find_device(queue), dtype_name(dtype, "an array"), shape, strides, is_aligned)


class PyOpenCL(Library):
    """A kernel runs on the queue of its first array, after the events of them all."""

    def view(self, array: Any, queue: Any = None) -> DeviceArray:
        cl, queue = sys.modules["pyopencl"], queue or array.queue
        if (
            queue is None
            or queue.context != array.context
            or not isinstance(array.base_data, cl.MemoryObjectHolder | None)
        ):
            raise ArgumentError(
                "PyOpenCL arrays must be buffers of one context, and the first must have a queue."
            )
        self.follow(array, queue)
        if array.size:
            handle = Pointer(array.base_data, array.offset)
        else:
            handle = find_device(queue).allocate(0).handle
        is_aligned = handle.address % 16 == 0
        layout = _opencl_layout(queue, array.dtype, array.shape, array.strides, is_aligned)
        return DeviceArray(layout, Memory(handle, array))

    def follow(self, array: Any, queue: Any, since: Any = None) -> None:
        """Make `queue`, which runs in order, wait for other queues' work on the array.

        It is known to follow the event `since`, and so the array's earlier ones.
        """
        cl, events = sys.modules["pyopencl"], []
        for event in reversed(array.events):
            if event is since:
                break
            if event.command_queue != queue:
                events.append(event)
        if array.queue not in (None, queue):
            events.append(cl.enqueue_marker(array.queue))
            array.queue.flush()
        if events:
            cl.enqueue_barrier(queue, wait_for=events)

    def adopt(self, result: DeviceArray | HostArray, like: Any) -> Any:
        if not isinstance(result, DeviceArray):
            return sys.modules["pyopencl.array"].to_device(like.queue, result)
        array = self.take_over(result, like.queue)
        # Other queues learn from an array's events when they may use it.
        array.add_event(sys.modules["pyopencl"].enqueue_marker(like.queue))
        return array

    def take_over(self, result: DeviceArray, queue: Any) -> Any:
        """From now on the buffer belongs to the new array, and never returns to the pool."""
        result.memory.free_list = None
        layout, handle = result.layout, result.handle
        return sys.modules["pyopencl.array"].Array(
            None,
            layout.shape,
            numpy_dtype(layout.dtype),
            data=handle.buffer,
            offset=handle.offset,
            strides=layout.byte_strides,
            # The constructor's checks would take longer than a launch.
            _fast=True,
            _size=prod(layout.shape),
            _context=queue.context,
            _queue=queue,
        )


_LIBRARIES = {
    ("torch", "Tensor"): Torch,
    ("cupy", "ndarray"): CuPy,
    ("jax", "Array"): Jax,
    ("pycuda.gpuarray", "GPUArray"): PyCuda,
    ("pyopencl.array", "Array"): PyOpenCL,
}
_by_type: dict[type, Library | None] = {}


def library_of(value: object) -> Library | None:
    """None for numbers, lists, and numpy's and kernelgen's own arrays."""
    try:
        return _by_type[type(value)]
    except KeyError:
        return _by_type.setdefault(type(value), _identify(value))


def kind_of(value: object) -> ArrayKind | None:
    if isinstance(value, DeviceArray):
        return DEVICE_ARRAYS
    if isinstance(value, np.ndarray):
        return NUMPY_ARRAYS
    library = library_of(value)
    return library if isinstance(library, ArrayKind) else None


def _identify(value: object) -> Library | None:
    if isinstance(value, np.ndarray | np.generic | DeviceArray):
        return None
    for (module, name), library in _LIBRARIES.items():
        if isinstance(value, getattr(sys.modules.get(module), name, ())):
            return _instance_of(library)
    is_array = hasattr(value, "__cuda_array_interface__") or hasattr(value, "__dlpack_device__")
    return _instance_of(AnyLibrary) if is_array else None


@cache
def _instance_of(library: type[Library]) -> Library:
    return library()
