"""`compile`, and the callable that it returns."""

import os
from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import cache, lru_cache, partial
from threading import RLock
from typing import Any, NamedTuple

import numpy as np

from kernelgen.analysis import arguments
from kernelgen.errors import ArgumentError, BoundsError
from kernelgen.ir.cached import cached
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.variable import ArrayArgument
from kernelgen.lower.host_plan import check_parameter_count
from kernelgen.lower.plan import plan
from kernelgen.runtime import guards
from kernelgen.runtime.arrays import DeviceArray, fetch_into, in_place, into_numpy, room_for
from kernelgen.runtime.bridge import Bridge, host_device
from kernelgen.runtime.call import Call, build_variant, check_call
from kernelgen.runtime.call_code import MISS, CallFunction, function_for
from kernelgen.runtime.device import Device, HostArray, Options, Resources
from kernelgen.runtime.devices import find_device
from kernelgen.runtime.foreign import kind_of, library_of
from kernelgen.runtime.forks import delaying_forks
from kernelgen.runtime.guards import pages as guard_pages
from kernelgen.runtime.kinds import DEVICE_ARRAYS, NUMPY_ARRAYS, ArrayKind
from kernelgen.runtime.layout import reshaped
from kernelgen.runtime.numba_calls import numba_type
from kernelgen.runtime.object_cache import cached_object
from kernelgen.runtime.overlap import aliases_among, clusters_among
from kernelgen.targets.generate import Source, source_of
from kernelgen.targets.writer import Style

_MOST_SIGNATURES = 1024
_MOST_PLACEMENTS = 8
"""For each signature."""


def compile(
    knl: Kernel,
    device: Any = None,
    *,
    check_bounds: bool = True,
    fma: bool = True,
    fast_math: bool = False,
    debug: bool = False,
) -> "CompiledKernel":
    """Check the kernel, and make it a function of keyword arguments that runs on `device`.

    `device` is "cuda[:n]", "opencl[:n]", "cpu" or a PyOpenCL queue. The default is the variable
    KERNELGEN_DEVICE, or else the first that works of CUDA, an OpenCL GPU, the C compiler and an
    OpenCL CPU. `check_bounds=False` removes the guards on subscripts that depend on data.
    `fma=False` rounds every product, where `a*b + c` may otherwise be rounded only once.
    `debug`, or KERNELGEN_DEBUG=1, makes profilers and debuggers name the kernel's own lines.
    """
    debug = debug or _is_debugging()
    options = Options(bool(check_bounds), bool(fma), bool(fast_math), bool(debug))
    return _compiled(
        arguments.require_kernel(knl), find_device(device), options, device is not None
    )


def compile_with_assertions(knl: Kernel, device: Device) -> "CompiledKernel":
    """`compile_keeping_plans`, but a guard that fails on CUDA is an assertion on the device."""
    return _compile_for(knl, device, Options(asserts=True, keeps_plans=True))


def compile_keeping_plans(knl: Kernel, device: Device) -> "CompiledKernel":
    """`compile`, for a kernel that other processes are likely to compile too."""
    return _compile_for(knl, device, Options(debug=_is_debugging(), keeps_plans=True))


def _is_debugging() -> bool:
    return os.environ.get("KERNELGEN_DEBUG", "0") not in ("", "0")


def _compile_for(knl: Kernel, device: Device | str, options: Options) -> "CompiledKernel":
    return _compiled(knl, find_device(device), options, True)


@lru_cache(maxsize=256)
def _compiled(knl: Kernel, device: Device, options: Options, is_named: bool) -> "CompiledKernel":
    check_parameter_count(len(knl.args))
    with delaying_forks():
        if options.keeps_plans:
            cached_object(("verdict", knl, device.machine), lambda: bool(plan(knl, device.machine)))
        else:
            plan(knl, device.machine)
    return CompiledKernel(knl, device, options, is_named)


class _KnownCall(NamedTuple):
    call: Call
    run: CallFunction


class CompiledKernel:
    """Returns the array that the kernel writes, or a named tuple of several.

    With numpy arrays it waits and returns numpy arrays; with device arrays it does neither.
    Other libraries' arrays give results of their own kind. Outputs that are not passed are
    allocated. Code is built once for each mix of dtypes and layouts.
    """

    def __init__(self, knl: Kernel, device: Device, options: Options, is_named: bool) -> None:
        self.kernel, self._device, self._options = knl, device, options
        self._is_named = is_named
        """If not, the kernel runs wherever other libraries' arrays are."""
        self._build = cache(partial(build_variant, knl, device, options))
        self._building = RLock()
        self._known_calls: dict[Hashable, dict[Hashable, _KnownCall]] = {}
        """By their signature, and then by their arrays' alignment and overlap."""
        self._latest_call: Call | None = None
        self._repeat: CallFunction = _miss
        """The function of the latest call, if that took its arguments as they were given."""

    @property
    def device(self) -> str:
        return self._device.id

    @property
    def source(self) -> Source:
        """The code for the dtypes, strides and sizes of the latest call."""
        call = self.latest_call()
        return source_of(call.plan.program, call.device.target, Style())

    @property
    def resources(self) -> list[Resources]:
        """What each launch of the latest call takes of a GPU; nothing on "cpu"."""
        call = self.latest_call()
        return call.executable.resources(call.sizes)

    def latest_call(self) -> Call:
        if self._latest_call is None:
            raise ArgumentError("this kernel has not been called yet. Use generate_source.")
        return self._latest_call

    @cached
    def _numba_type_(self) -> Any:
        """Numba asks for this when its compiled code names the kernel."""
        return numba_type(self.kernel, self._device, self._options)

    def __repr__(self) -> str:
        return f"<CompiledKernel {self.kernel.name} on {self.device}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _compile_for, (self.kernel, self.device, self._options)

    def __call__(self, /, *positional: Any, **args: Any) -> Any:
        if positional:
            example = ", ".join(f"{arg.name}=..." for arg in self.kernel.args[:3])
            raise ArgumentError(f"a kernel takes its arguments by name, as in f({example}).")
        if guard_pages:
            guards.raise_pending_failure()
        if (result := self._repeat(args)) is not MISS:
            return result
        if placements := self._known_calls.get(self._signature(args)):
            for known in tuple(placements.values()):
                if (result := known.run(args)) is not MISS:
                    self._latest_call, self._repeat = known
                    return result
        return self._check_and_call(args)

    def latest_function(self) -> CallFunction:
        """Repeats the latest call, or gives `MISS`. Its caller must raise pending failures."""
        return self._repeat

    def function_for_views(
        self, args: dict[str, Any], views: Mapping[str, Any], shape: tuple[int, ...]
    ) -> CallFunction | None:
        """A function of arrays like those of `args`, of which the kernel takes `views` that start
        where they do. A new output gets `shape`. Its caller must raise pending failures first."""
        kind = _common_kind({name: args[name] for name in views})
        if kind is None or (usable := self._in_place(self._checked_views(views))) is None:
            return None
        numbers = {name: value for name, value in args.items() if name not in views}
        with delaying_forks(), self._building:
            call = check_call(self.kernel, self._device, numbers, usable, self._build)
        new_arrays = tuple(
            new._replace(layout=reshaped(new.layout, *shape))
            if new.name in self.kernel.outputs
            else new
            for new in call.new_arrays
        )
        return function_for(replace(call, new_arrays=new_arrays), args, kind)

    def _signature(self, args: Mapping[str, Any]) -> Hashable:
        """All that a call's checks depend on, but for where its arrays lie."""
        key: list[object] = [*args]
        for name, value in args.items():
            if type(value) is DeviceArray:
                key.append(value.layout)
            elif kind := kind_of(value):
                key.append((type(value), kind.facts(value)))
            elif name in self.kernel.sizes and isinstance(value, int | np.integer):
                key.append((type(value), value))
            else:
                key.append(type(value))
        return tuple(key)

    def _check_and_call(self, given: dict[str, Any]) -> Any:
        knl, args = self.kernel, arguments.normalise_names(given)
        arrays = {}
        for name, value in arguments.check_names(knl, args).items():
            if isinstance(knl.named[name], ArrayArgument):
                arrays[name] = value
                continue
            args[name] = arguments.without_axes(value)
            if name in knl.sizes:
                arguments.as_size(name, value)
        if any(map(library_of, arrays.values())):
            return self._call_with_foreign(args, arrays)
        views = self._checked_views(arrays)
        kind = _common_kind(arrays) if arrays else NUMPY_ARRAYS
        if kind is DEVICE_ARRAYS or (kind is NUMPY_ARRAYS and self._device.target == "c"):
            if (usable := self._in_place(views)) is not None:
                return self._run(self._known_call(args, usable, kind, self), args)
        return self._call_with_copies(args, views)

    def _checked_views(self, arrays: Mapping[str, Any]) -> dict[str, DeviceArray | HostArray]:
        views: dict[str, DeviceArray | HostArray] = {}
        for name, array in arrays.items():
            if not isinstance(array, DeviceArray):
                views[name] = arguments.as_host_array(self.kernel, name, array)
                continue
            if array.layout.device is not self._device:
                raise ArgumentError(
                    f"'{name}' is on {array.device}, but the kernel was compiled for "
                    f"{self.device}. Move it with to_device."
                )
            if name in self.kernel.written:
                arguments.check_distinct_elements(name, array)
            views[name] = array
        return views

    def _in_place(
        self, views: Mapping[str, DeviceArray | HostArray]
    ) -> dict[str, DeviceArray] | None:
        """The arrays as the device's, if it can use them all where they lie."""
        usable = {}
        for name, view in views.items():
            if (array := in_place(view, self._device)) is None:
                return None
            usable[name] = array
        return usable

    def _call_with_foreign(self, args: dict[str, Any], arrays: dict[str, Any]) -> Any:
        bridge = Bridge(arrays, self.kernel.written)
        delegate = self._for_arrays_on(bridge.device)
        if kind := _common_kind(arrays):
            if (usable := delegate._in_place(delegate._checked_views(bridge.args))) is not None:
                return self._run(self._known_call(args, usable, kind, delegate), args)
        result = bridge.run(lambda: delegate(**args | bridge.args))
        if delegate is not self:
            self._latest_call, self._repeat = delegate._latest_call, _miss
        return result

    def _for_arrays_on(self, device: Device | None) -> "CompiledKernel":
        """A named device gives way only to another context or queue of its own kind."""
        if device is None and not self._is_named:
            device = host_device()
        if device is None or device is self._device:
            return self
        if self._is_named and not (device.is_the_users and device.target == self._device.target):
            return self
        return _compile_for(self.kernel, device, self._options)

    def _call_with_copies(
        self, args: dict[str, Any], views: dict[str, DeviceArray | HostArray]
    ) -> Any:
        """New outputs are device arrays if any argument is one, and else numpy's."""
        knl, device = self.kernel, self._device
        host = {name: view for name, view in views.items() if isinstance(view, np.ndarray)}
        aliases = dict(aliases_among(views if device.target == "c" else host, knl.written))
        arrays: dict[str, DeviceArray] = {}
        copied = []
        for name in sorted(views, key=lambda name: name in aliases):
            if name in aliases:
                arrays[name] = arrays[aliases[name]]
            elif (array := in_place(views[name], device)) is not None:
                arrays[name] = array
            else:
                arrays[name] = room_for(host[name], device)
                copied.append(name)
        call, run = self._known_call(args | arrays, arrays, DEVICE_ARRAYS, self)
        self._latest_call, self._repeat = call, _miss
        for name in copied:
            if not call.plan.overwrites(name):
                arrays[name].set(host[name])

        is_mixed = len(host) < len(views)
        waits = not is_mixed or not knl.written.isdisjoint(host)
        failure = None
        try:
            result = run(args | arrays, waits)
        except BoundsError as error:
            failure = error
        for name in knl.written.intersection(copied):
            fetch_into(host[name], arrays[name])
        if failure:
            raise failure
        outputs = dict(zip(knl.outputs, arguments.outputs_in(result), strict=True))
        for name, output in outputs.items():
            if name in host:
                outputs[name] = args[name] if isinstance(args[name], np.ndarray) else host[name]
            elif not is_mixed:
                outputs[name] = into_numpy(output)
        if waits:
            guards.raise_pending_failure()
        return arguments.result_maker(knl.outputs)(*outputs.values())

    def _known_call(
        self,
        args: dict[str, Any],
        arrays: Mapping[str, DeviceArray],
        kind: ArrayKind,
        builder: "CompiledKernel",
    ) -> _KnownCall:
        """`arrays` are views of those in `args`, which are of `kind` and on `builder`'s device."""
        signature = self._signature(args)
        alignments = tuple(array.layout.aligned for array in arrays.values())
        placement = alignments, clusters_among(arrays, self.kernel.written)
        if known := self._known_calls.get(signature, {}).get(placement):
            return known
        numbers = {n: value for n, value in args.items() if n not in arrays and value is not None}
        with delaying_forks(), builder._building:
            call = check_call(self.kernel, builder._device, numbers, arrays, builder._build)
            known = _KnownCall(call, function_for(call, args, kind))
        if len(self._known_calls) >= _MOST_SIGNATURES:
            self._known_calls.clear()
        placements = self._known_calls.setdefault(signature, {})
        if len(placements) >= _MOST_PLACEMENTS:
            placements.clear()
        placements[placement] = known
        return known

    def _run(self, known: _KnownCall, args: dict[str, Any]) -> Any:
        self._latest_call, self._repeat = known
        result = known.run(args)
        assert result is not MISS
        return result


def _common_kind(arrays: Mapping[str, Any]) -> ArrayKind | None:
    """The kind of the arrays, if they have just one, and it takes each as it is."""
    kind, *others = set(map(kind_of, arrays.values()))
    if kind is None or others or any(kind.facts(array) is None for array in arrays.values()):
        return None
    return kind


def _miss(args: dict[str, Any], waits: bool = False) -> Any:
    return MISS
