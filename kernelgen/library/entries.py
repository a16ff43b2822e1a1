"""What all entries share: from a call like numpy's to a scheduled kernel and its arguments."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache, update_wrapper
from inspect import signature
from math import gcd
from typing import Any, Generic, ParamSpec

import kernelgen.api as kg
from kernelgen.analysis.sizes import call_sizes
from kernelgen.library import on_tensors
from kernelgen.library.repeats import Repeat, key_of, never_repeat, repeater
from kernelgen.runtime import guards, tracing
from kernelgen.runtime.bridge import Bridge, has_foreign, host_device
from kernelgen.runtime.call_code import MISS
from kernelgen.runtime.devices import find_device
from kernelgen.runtime.object_cache import cached_object
from kernelgen.schedule import autoschedule

Parameters = ParamSpec("Parameters")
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
    step = 1 << size.bit_length() - (5 if size > 1024 else 4 if size > 256 else 3)
    return -(-size // step) * step - gcd(size, lines := min(step, 64)) % lines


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


class Entry(Generic[Parameters]):
    """A function of the library, which can also hand over its kernel."""

    def __init__(self, prepare: Callable[Parameters, Job]) -> None:
        self.prepare = prepare
        self._repeats: dict[Hashable, Repeat | None] = {}
        self._latest_repeat: Repeat = never_repeat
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
        if guards.pages:
            guards.raise_pending_failure()
        if (result := self._latest_repeat(args, kwargs)) is not MISS:
            return result
        return self._call(args, kwargs)

    def _call(self, args: Any, kwargs: dict[str, Any]) -> Any:
        values = (*args, *kwargs.values())
        repeat = self._repeats.get(key := key_of(values, kwargs))
        if repeat and (result := repeat(args, kwargs)) is not MISS:
            self._latest_repeat = repeat
            return result

        def run(job: Job) -> Any:
            result = job.run()
            if key and (repeat or key not in self._repeats):
                if len(self._repeats) >= _MOST_REPEATS:
                    self._repeats.clear()
                self._repeats[key] = repeater(job, values, [*kwargs])
            return result

        if not has_foreign(values):
            job, trace = self.prepare(*args, **kwargs), on_tensors.current_trace.get()
            return trace.add_job(job) if trace else run(job)
        arguments = self._signature.bind(*args, **kwargs).arguments
        parts = (p for v in values for p in (v if isinstance(v, list | tuple) else (v,)))
        if any(map(tracing.is_traced, parts)):
            if (result := on_tensors.call_traced(self.prepare, arguments)) is not MISS:
                return result
        bridge = Bridge(arguments, ["out"])
        if bridge.device is None and not bridge.args.get("device"):
            bridge.args["device"] = host_device()
        prepare: Callable[..., Job] = self.prepare
        return bridge.run(lambda: run(prepare(**bridge.args)))

    def plain(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> kg.Kernel:
        """The unscheduled kernel for these arguments."""
        return self.prepare(*args, **kwargs).plain

    def kernel(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> kg.Kernel:
        """The kernel that a call with these arguments runs."""
        return self.prepare(*args, **kwargs).kernel
