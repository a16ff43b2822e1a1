"""A CUDA context, and the two libraries that reach the driver.

PyCUDA opens devices, loads code and launches it on the default stream. cuda-bindings does the
rest: PyCUDA knows no other library's streams, and frees nothing outside the thread that made it.
"""

import ctypes
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from kernelgen.errors import DeviceError, import_optional
from kernelgen.runtime.forks import claim_driver

_CURE = "Install kernelgen's `cuda` extra: pip install '.[cuda]'."


@cache
def pycuda() -> Any:
    try:
        from pycuda import driver
    except ModuleNotFoundError:
        raise DeviceError(f"PyCUDA is not installed. {_CURE}") from None
    except ImportError as error:
        raise DeviceError(
            f"PyCUDA cannot load NVIDIA's driver ({error}). Install the driver."
        ) from None
    try:
        driver.init()
    except driver.Error as error:
        raise DeviceError(
            f"CUDA does not start ({error}). Check the GPU with nvidia-smi."
        ) from None
    return driver


@cache
def bindings() -> Any:
    return import_optional("cuda.bindings.driver", "cuda", DeviceError)


def checked(result: tuple[Any, ...]) -> Any:
    """What a function of cuda-bindings returns after its status, if anything."""
    if result[0]:
        raise DeviceError(f"CUDA reports: {result[0].name}.")
    return result[1] if len(result) > 1 else None


def context_id(address: int) -> int | None:
    """No two contexts of a process have the same, as they may an address. None if it is gone."""
    status, number = bindings().cuCtxGetId(address)
    return None if status else int(number)


class Context:
    """Whatever is done through this leaves the thread's current context as it was."""

    def __init__(self, device_id: str, of_pycuda: Any) -> None:
        self.device_id, self._of_pycuda = device_id, of_pycuda
        self.address = int(of_pycuda.handle)
        self.handle = bindings().CUcontext(self.address)
        self.id = context_id(self.address)

    @contextmanager
    def current(self) -> Iterator[None]:
        claim_driver()
        cu = bindings()
        checked(cu.cuCtxPushCurrent(self.handle))
        # Loading code is no part of a graph that is being captured, and must not spoil it.
        relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        mode = cu.cuThreadExchangeStreamCaptureMode(relaxed)[1]
        try:
            yield
        finally:
            if mode is not None:
                cu.cuThreadExchangeStreamCaptureMode(mode)
            cu.cuCtxPopCurrent()

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """What a function of cuda-bindings returns in this context."""
        with self.current():
            return checked(function(*args))

    @contextmanager
    def current_for_pycuda(self) -> Iterator[None]:
        """PyCUDA keeps a stack of its own, and replaces the top of the driver's from it."""
        with self.current():
            self._of_pycuda.push()
            try:
                yield
            except pycuda().Error as error:
                raise DeviceError(f"{self.device_id} reports: {error}.") from None
            finally:
                self._of_pycuda.pop()


@cache
def load_module(context: Context, binary: bytes) -> tuple[Any, Any]:
    """The code as PyCUDA's module, and as that of cuda-bindings.

    PyCUDA does not give its handles away, and a second load at a later time would make the host
    wait for the device. Neither is ever unloaded, since a CUDA graph may launch it at any time.
    """
    with context.current_for_pycuda():
        module = pycuda().module_from_buffer(binary)
        # Not even at the exit, where PyCUDA complains if another thread opened the device.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(module))
        return module, checked(bindings().cuModuleLoadData(binary))


def free_with(owner: object, context: Context, free: Callable[[Any], Any], handle: Any) -> None:
    """Free a resource once `owner` has gone, in whichever thread. The exit frees it anyway."""

    def free_if_possible() -> None:
        with suppress(DeviceError):
            context.call(free, handle)

    weakref.finalize(owner, free_if_possible).atexit = False
