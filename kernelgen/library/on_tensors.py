"""Entries on arrays that a framework traces or differentiates."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

import kernelgen.api as kg
from kernelgen.analysis.types import infer_dtypes
from kernelgen.interop.frameworks import TracedKernel
from kernelgen.ir.dtypes import dtype_name, numpy_dtype
from kernelgen.library.repeats import PLAIN
from kernelgen.runtime.call_code import MISS
from kernelgen.runtime.foreign import library_of
from kernelgen.runtime.tracing import is_traced
from kernelgen.schedule import autoschedule

Shape = tuple[int, ...]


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
    is_plain = all(issubclass(each, (*PLAIN, complex, np.generic)) for each in types)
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
