"""Entries on a framework's arrays: a short way for repeated calls, and one that it can trace."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

import kernelgen.api as kg
from kernelgen.analysis.types import infer_dtypes
from kernelgen.interop.frameworks import TracedKernel
from kernelgen.ir.dtypes import dtype_name, numpy_dtype
from kernelgen.runtime import guards
from kernelgen.runtime.call_code import MISS
from kernelgen.runtime.foreign import kind_of, library_of
from kernelgen.runtime.tracing import is_stand_in, is_traced
from kernelgen.schedule import autoschedule

Shape = tuple[int, ...]
Repeat = Callable[[tuple[Any, ...], dict[str, Any]], Any]
"""Makes a call, given its arguments and keywords. It gives `MISS` unless that is like the first."""
_PLAIN = (bool, int, float, str, type(None))


def never_repeat(args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return MISS


def key_of_tensors(values: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Any, ...] | None:
    """All that preparing a call depends on, if it has only arrays and plain values."""
    key: list[object] = [*keywords]
    for value in values:
        if type(value) in _PLAIN:
            key += type(value), value
        elif is_stand_in(value):
            return None
        elif (kind := kind_of(value)) and library_of(value) and (facts := kind.facts(value)):
            key.append(facts)
        else:
            return None
    return tuple(key)


def repeater_on_tensors(job: Any, values: Sequence[Any], keywords: Sequence[str]) -> Repeat | None:
    """The job as a function of arrays like `values`, if its kernel takes them where they lie."""
    constants = [(at, value) for at, value in enumerate(values) if type(value) in _PLAIN]
    starts: dict[int, int] = {}
    twins = []
    for at, value in enumerate(values):
        if library := library_of(value):
            if (first := starts.setdefault(_address(library.view(value)), at)) != at:
                twins.append((at, first))
    scalars = {name: value for name, value in job.arguments.items() if np.isscalar(value)}
    views = {name: view for name, view in job.arguments.items() if name not in scalars}
    places = [(name, starts.get(_address(view), -1)) for name, view in views.items()]
    is_each_taken = {at for _, at in places} == set(starts.values())
    if job.shape is None or not is_each_taken or any(values[a] is not values[b] for a, b in twins):
        return None
    compiled = job.function
    run = compiled.function_for_views(
        scalars | {n: values[at] for n, at in places}, views, job.shape
    )
    if run is None:
        return None
    count, names, pending = len(values), tuple(keywords), guards.pages

    def repeat(given: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if keywords or names:
            if tuple(keywords) != names:
                return MISS
            given = (*given, *keywords.values())
        if len(given) != count:
            return MISS
        for at, value in constants:
            if type(given[at]) is not type(value) or given[at] != value:
                return MISS
        for at, first in twins:
            if given[at] is not given[first]:
                return MISS
        args = scalars.copy()
        for name, at in places:
            args[name] = given[at]
        if pending:
            guards.raise_pending_failure()
        return run(args)

    return repeat


def _address(view: Any) -> int:
    return int(view.handle if isinstance(view, kg.DeviceArray) else np.asarray(view).ctypes.data)


class _Described(NamedTuple):
    """One of a framework's arrays."""

    shape: Shape
    dtype: str


def call_traced(prepare: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """The entry's result, by the framework's own reshaping around an operator. Else `MISS`."""
    arrays: list[Any] = []
    types: list[type] = []

    def describe(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(describe, value))
        if not (library_of(value) or isinstance(value, np.ndarray)):
            types.append(type(value))
            return value
        arrays.append(value)
        dtype = dtype_name(str(value.dtype).removeprefix("torch."), "an array")
        return _Described(tuple(map(int, value.shape)), dtype)

    out = arguments.get("out")
    described = tuple((name, describe(v)) for name, v in arguments.items() if name != "out")
    # An object, such as a sparse matrix, may change. Equal numbers may differ in type.
    is_plain = all(issubclass(each, (*_PLAIN, complex, np.generic)) for each in types)
    trace_call = _trace_call if is_plain else _trace_call.__wrapped__
    if (trace := trace_call(prepare, described, tuple(types))) is None:
        return MISS
    result = trace.run(arrays)
    if out is None:
        return result
    if not hasattr(out, "copy_") or (out.shape, out.dtype) != (result.shape, result.dtype):
        raise kg.ArgumentError(
            f"'out' must be a torch tensor of {result.dtype}, with the shape {tuple(result.shape)}."
        )
    return out.copy_(result)


@lru_cache(maxsize=256)
def _trace_call(prepare: Callable[..., Any], described: Any, _: object) -> "Trace | None":
    trace = Trace()

    def as_zeros(value: Any) -> Any:
        if isinstance(value, _Described):
            return trace.add_array(*value)
        return tuple(map(as_zeros, value)) if isinstance(value, tuple) else value

    token = current_trace.set(trace)
    try:
        trace.add_job(prepare(**{name: as_zeros(value) for name, value in described}))
    except _Untraceable:
        return None
    finally:
        current_trace.reset(token)
    return trace if trace.uses_each_array() else None


class _Untraceable(Exception):
    """A job does more than to reshape its arrays and its result."""


class _Step(NamedTuple):
    kernel: TracedKernel
    constants: dict[str, Any]
    views: dict[str, tuple[int, Shape]]
    """For each other argument: which array it is, and in what shape."""
    shape: Shape


class Trace:
    """The jobs of one call. They are prepared on zeros, which take no memory while nobody looks."""

    def __init__(self) -> None:
        self._zeros: list[Any] = []
        self._steps: list[_Step] = []

    def add_array(self, shape: Shape, dtype: str) -> Any:
        self._zeros.append(np.zeros(shape, numpy_dtype(dtype)))
        return self._zeros[-1]

    def add_job(self, job: Any) -> Any:
        """Gives what stands for its result."""
        views = {}
        for name, value in job.arguments.items():
            for at, whole in enumerate(self._zeros if isinstance(value, np.ndarray) else ()):
                if value is whole or value.base is whole:
                    if value.size != self._zeros[at].size or not value.flags.c_contiguous:
                        raise _Untraceable
                    views[name] = at, value.shape
        if job.shape is None:
            raise _Untraceable
        constants = {name: value for name, value in job.arguments.items() if name not in views}
        self._steps.append(_Step(_traced_kernel(job.plain), constants, views, job.shape))
        return self.add_array(job.shape, result_dtype(job.plain))

    def uses_each_array(self) -> bool:
        """One that no job takes was copied, or read while a job was prepared."""
        used = {at for step in self._steps for at, _ in step.views.values()}
        return len(used) == len(self._zeros) - 1

    def run(self, arrays: list[Any]) -> Any:
        like = next(filter(is_traced, arrays))
        for kernel, constants, views, shape in self._steps:
            args = {name: _reshaped(arrays[at], view) for name, (at, view) in views.items()}
            arrays.append(_reshaped(kernel(constants | args, like), shape))
        return arrays[-1]


current_trace: ContextVar[Trace | None] = ContextVar("current_trace", default=None)
"""It takes the jobs of the entries that another one calls."""


@lru_cache(maxsize=256)
def result_dtype(knl: kg.Kernel) -> str:
    return infer_dtypes(knl)[knl.outputs[0]]


@lru_cache(maxsize=256)
def _traced_kernel(knl: kg.Kernel) -> TracedKernel:
    return TracedKernel(knl, autoschedule)


def _reshaped(array: Any, shape: Shape) -> Any:
    """The kernel is scheduled for contiguous arrays, as JAX's always are."""
    array = array if array.shape == shape else array.reshape(shape)
    return array.contiguous() if hasattr(array, "contiguous") else array
