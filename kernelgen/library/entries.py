"""What all entries share: from a call like numpy's to a scheduled kernel and its arguments."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, update_wrapper
from inspect import signature
from math import gcd
from typing import Any, Generic, ParamSpec

import numpy as np

import kernelgen.api as kg
from kernelgen.analysis.sizes import call_sizes
from kernelgen.library import on_tensors
from kernelgen.runtime import tracing
from kernelgen.runtime.bridge import Bridge, has_foreign, host_device
from kernelgen.runtime.call_code import MISS
from kernelgen.runtime.devices import find_device
from kernelgen.runtime.object_cache import cached_object
from kernelgen.schedule import autoschedule

Parameters = ParamSpec("Parameters")
_PLAIN = (int, float, str, type(None))
_MOST_REPEATS = 256


recipe = lru_cache(maxsize=256)
"""For a function that writes a plain kernel. Its arguments are all that this depends on."""


def box(**extents: str | int) -> str:
    """The domain in which each loop counts from zero up to its extent."""
    bounds = " and ".join(f"0<={iname}<{extent}" for iname, extent in extents.items())
    return f"{{[{','.join(extents)}]: {bounds}}}"


def _typical(size: int) -> int:
    """Stands for the sizes that are about as large, and whose rows are aligned alike."""
    if size <= 64:
        return size
    # In large products it matters just how many tiles there are.
    step = 1 << size.bit_length() - (5 if size > 1024 else 3)
    return -(-size // step) * step - gcd(size, 8) % 8


@lru_cache(maxsize=256)
def _scheduled(plain: kg.Kernel, sizes: tuple[tuple[str, int], ...], id: str) -> kg.Kernel:
    device = find_device(id)
    return cached_object(
        ("library", plain, device.machine, sizes), lambda: autoschedule(plain, device, dict(sizes))
    )


_functions: dict[Hashable, kg.CompiledKernel] = {}
"""By plain kernel, device and shapes."""


@dataclass(frozen=True)
class Job:
    """A call that has been prepared but not run.

    `kg.compile(job.kernel)(**job.arguments)` does its work, and so does `job.plain` in its place.
    `finish` turns what the kernel returns into what the entry returns.
    """

    plain: kg.Kernel
    """The kernel as it was written, with dtypes and no schedule."""
    arguments: dict[str, Any]
    device: Any
    finish: Callable[[Any], Any]
    shape: tuple[int, ...] | None = None
    """Set if `finish` only gives the result this shape, or returns the `out` that was passed."""

    @property
    def kernel(self) -> kg.Kernel:
        """The kernel as `autoschedule` gives it, for the device and about these sizes."""
        sizes = sorted(call_sizes(self.plain, self.arguments).items())
        typical = tuple((name, _typical(size)) for name, size in sizes)
        return _scheduled(self.plain, typical, kg.device_info(self.device).id)

    @property
    def function(self) -> kg.CompiledKernel:
        """`kernel`, compiled."""
        device, sizes = kg.device_info(self.device).id, self.plain.sizes
        shapes = (v if n in sizes else getattr(v, "shape", ()) for n, v in self.arguments.items())
        if (function := _functions.get(key := (self.plain, device, *shapes))) is None:
            if len(_functions) >= _MOST_REPEATS:
                _functions.clear()
            function = _functions[key] = kg.compile(self.kernel, device)
        return function

    def run(self, knl: kg.Kernel | None = None) -> Any:
        """Make the call, with another schedule of the kernel if one is given."""
        function = self.function if knl is None else kg.compile(knl, kg.device_info(self.device).id)
        return self.finish(function(**self.arguments))


def _key_of(values: Sequence[Any], names: Iterable[str]) -> Hashable:
    """All that preparing a call on device arrays depends on; None for any other call."""
    key: list[object] = [*names]
    for value in values:
        if type(value) is kg.DeviceArray:
            key.append(value.layout)
        elif type(value) in _PLAIN:
            key += type(value), value
        else:
            return None
    return tuple(key)


def _repeater(job: Job, values: Sequence[Any]) -> Callable[[Sequence[Any]], Any] | None:
    """The job as a function of other arrays that lie alike, if it takes them with no copy."""
    arrays = {at: value for at, value in enumerate(values) if type(value) is kg.DeviceArray}
    positions = {(array.memory, int(array.handle)): at for at, array in arrays.items()}
    if job.shape is None or len(positions) < len(arrays):
        return None
    scalars, views = {}, []
    for name, value in job.arguments.items():
        if np.isscalar(value):
            scalars[name] = value
        elif type(value) is kg.DeviceArray and (value.memory, int(value.handle)) in positions:
            views.append((name, positions[value.memory, int(value.handle)], value.layout))
        else:
            return None
    function, shape = job.function, job.shape
    out = next((at for name, at, _ in views if name in function.kernel.written), None)

    def repeat(given: Sequence[Any]) -> Any:
        args = scalars.copy()
        for name, at, layout in views:
            array = given[at]
            if array.layout is not layout:
                array = kg.DeviceArray(layout, array.memory, array.handle)
            args[name] = array
        result = function(**args)
        if out is not None:
            return given[out]
        return result if result.shape == shape else result.reshape(shape)

    return repeat


class Entry(Generic[Parameters]):
    """A function of the library, which can also hand over its kernel."""

    def __init__(self, prepare: Callable[Parameters, Job]) -> None:
        self.prepare = prepare
        self._repeats: dict[Hashable, Callable[[Sequence[Any]], Any]] = {}
        self._tensor_repeats: dict[Hashable, on_tensors.Repeat | None] = {}
        self._latest_repeat: on_tensors.Repeat = on_tensors.never_repeat
        self._signature = signature(prepare)
        self._token = tracing.register(self)
        update_wrapper(self, prepare)

    def __repr__(self) -> str:
        return f"<library entry {self.prepare.__name__}>"

    def __reduce__(self) -> str:
        return self.prepare.__name__

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Any:
        if tracing.is_in_torch_compile():
            from kernelgen.runtime.torch_tracing import call_under_compile

            return call_under_compile(self._token, args, kwargs)
        if (result := self._latest_repeat(args, kwargs)) is not MISS:
            return result
        values = (*args, *kwargs.values())
        if repeat := self._repeats.get(key := _key_of(values, kwargs)):
            return repeat(values)
        if not has_foreign(values):
            job = self.prepare(*args, **kwargs)
            if trace := on_tensors.current_trace.get():
                return trace.add_job(job)
            if key and (repeat := _repeater(job, values)):
                if len(self._repeats) >= _MOST_REPEATS:
                    self._repeats.clear()
                self._repeats[key] = repeat
            return job.run()
        return self._call_with_foreign(args, kwargs, values)

    def _call_with_foreign(self, args: Any, kwargs: dict[str, Any], values: Sequence[Any]) -> Any:
        key = on_tensors.key_of_tensors(values, kwargs)
        if (repeat := self._tensor_repeats.get(key)) and (
            result := repeat(args, kwargs)
        ) is not MISS:
            self._latest_repeat = repeat
            return result
        arguments = self._signature.bind(*args, **kwargs).arguments
        parts = (p for v in values for p in (v if isinstance(v, list | tuple) else (v,)))
        if any(map(tracing.is_traced, parts)):
            if (result := on_tensors.call_traced(self.prepare, arguments)) is not MISS:
                return result
        bridge = Bridge(arguments, ["out"])
        if bridge.device is None and not bridge.args.get("device"):
            bridge.args["device"] = host_device()

        def run() -> Any:
            prepare: Callable[..., Job] = self.prepare
            result = (job := prepare(**bridge.args)).run()
            if key and (repeat or key not in self._tensor_repeats):
                if len(self._tensor_repeats) >= _MOST_REPEATS:
                    self._tensor_repeats.clear()
                self._tensor_repeats[key] = on_tensors.repeater_on_tensors(job, values, [*kwargs])
            return result

        return bridge.run(run)

    def plain(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> kg.Kernel:
        """The unscheduled kernel for these arguments."""
        return self.prepare(*args, **kwargs).plain

    def kernel(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> kg.Kernel:
        """The kernel that a call with these arguments runs."""
        return self.prepare(*args, **kwargs).kernel
