"""`event, outputs = knl(queue, ...)`."""

from collections.abc import Callable, Mapping
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

import numpy as np

import kernelgen.api as kg
from kernelgen.analysis.arguments import as_scalar, as_size
from kernelgen.analysis.sizes import shape_of, solve_sizes
from kernelgen.compat.arrays import fixed_offsets, tables
from kernelgen.compat.declarations import GlobalArg
from kernelgen.compat.description import Description
from kernelgen.compat.errors import InvalidValueError, as_loopy_errors
from kernelgen.compat.opencl_arrays import Lender, lender_for
from kernelgen.compat.signature import inputs_and_outputs
from kernelgen.compat.targets import Options
from kernelgen.ir.dtypes import dtype_name, numpy_dtype
from kernelgen.ir.evaluate import evaluate
from kernelgen.ir.tags import AUTO
from kernelgen.ir.variable import ArrayArgument, Size, ValueArgument, Variable
from kernelgen.runtime import guards
from kernelgen.runtime.call_code import MISS
from kernelgen.runtime.compiled import CompiledKernel
from kernelgen.runtime.opencl_drivers import is_gpu


class _Latest(NamedTuple):
    """What the latest call used. `repeat` gives `MISS` for arguments that are not like its own."""

    queue: Any = MISS
    lender: Lender | None = None
    compiled: Any = None
    repeat: Callable[[dict[str, Any]], Any] = lambda values: MISS
    waits: bool = False


class Executor:
    """`typed` gives the checked kernel for some dtypes of its arguments, with some sizes fixed.

    loopy's users write kernels that are right only for the sizes that they pass. One that the
    checker refuses in general is checked, and built, for each call's own sizes.
    """

    def __init__(
        self,
        description: Description,
        knl: kg.Kernel,
        typed: Callable[[Mapping[str, str], Mapping[str, int]], kg.Kernel],
        language: str,
        options: Options,
        separate_axes: Mapping[str, tuple[int, ...]],
    ) -> None:
        self.knl, self.typed, self.language = knl, typed, language
        self.options, self.separate_axes = options, separate_axes
        self.inputs, self.outputs = inputs_and_outputs(description, knl)
        self.tables = tables(description)
        self._with_offsets = fixed_offsets(description)
        self._arrays = {arg.name for arg in knl.args if isinstance(arg, ArrayArgument)}
        self._only_strided = {
            name
            for name, each in description.declared.items()
            if isinstance(each, GlobalArg) and each.shape is None
            if each.strides or "stride" in str(each.dim_tags)
        }
        self._untyped = [a.name for a in knl.args if not (a.dtype or isinstance(a, Size))]
        self._needs_sizes, self._latest = False, _Latest()
        self._compiled: dict[tuple[Any, ...], CompiledKernel] = {}

    def __call__(
        self,
        queue: Any = None,
        /,
        *,
        allocator: Any = None,
        wait_for: Any = None,
        out_host: bool | None = None,
        **args: Any,
    ) -> tuple[Any, Any]:
        if "queue" in args:
            queue = args.pop("queue")
        try:
            latest = self._latest
            lender = latest.lender
            if queue is not latest.queue and self.language == "opencl":
                lender = lender_for(queue)
            if wait_for and lender:
                lender.cl.enqueue_barrier(queue, wait_for=list(wait_for))
            values = self._native_values(args, lender)
            earlier_launch = lender and lender.device.latest_launch
            if guards.pages:
                guards.raise_pending_failure()
            if lender is not latest.lender or (result := latest.repeat(values)) is MISS:
                result, latest = self._check_and_call(queue, lender, values)
            if latest.waits:
                kg.synchronize(lender.device if lender else latest.compiled.device)
            outputs = self._outputs(
                latest.compiled, result, args, values, lender, allocator, out_host
            )
        except kg.KernelgenError:
            with as_loopy_errors():
                raise
        event = None
        if lender:
            event = lender.device.latest_launch
            if event is earlier_launch or allocator is not None:
                event = lender.cl.enqueue_marker(queue)
            if self.options.cl_exec_manage_array_events:
                lender.record(event, outputs)
        if self.options.return_dict:
            return event, dict(zip(self.outputs, outputs, strict=True))
        return event, self._separated(outputs) if self.separate_axes else tuple(outputs)

    def _check_and_call(
        self, queue: Any, lender: Lender | None, values: dict[str, Any]
    ) -> tuple[Any, _Latest]:
        compiled = self._compiled_for(values, lender)
        self._check_strides(values)
        fixed = self.knl.sizes - compiled.kernel.sizes
        result = compiled(**{name: value for name, value in values.items() if name not in fixed})
        # A loopy program has no later wait at which to expect a guard's error.
        is_checked = self.options.enforce_array_accesses_within_bounds != "no_check"
        waits = is_checked and bool(compiled.latest_call().plan.program.failures)
        latest = _Latest(queue, lender, compiled, compiled.latest_function(), waits)
        self._latest = _Latest() if fixed else latest
        return result, latest

    def _check_strides(self, values: dict[str, Any]) -> None:
        """loopy reads an array of no shape by its declared strides, whatever its own are."""
        for name in self._only_strided & values.keys():
            array, sizes = values[name], self._sizes_in(values)
            declared = (evaluate(form, sizes) for form in self.knl.named[name].strides or ())
            axes = zip(array.shape, _element_strides(array), declared, strict=False)
            if any(length > 1 and stride != wanted for length, stride, wanted in axes):
                raise InvalidValueError(f"'{name}' must have the strides that it declares.")

    def _outputs(
        self,
        compiled: CompiledKernel,
        result: Any,
        args: dict[str, Any],
        values: dict[str, Any],
        lender: Lender | None,
        allocator: Any,
        out_host: bool | None,
    ) -> list[Any]:
        outputs, made = [], compiled.kernel.outputs
        for name in self.outputs:
            if name in values:
                output = args[name]
                if name in self.separate_axes and name in self.knl.written:
                    _write_back(values[name], output, self.separate_axes[name])
            else:
                if name not in made:
                    output = _zeros_for(compiled, name)
                else:
                    output = result[made.index(name)] if len(made) > 1 else result
                if out_host is None:
                    out_host = self._stays_on_host(args, lender)
                if out_host:
                    output = np.asarray(output)
                elif lender:
                    output = lender.hand_over(output, allocator)
            outputs.append(output)
        return outputs

    def _stays_on_host(self, args: dict[str, Any], lender: Lender | None) -> bool:
        """Whether the arrays that were passed are all numpy's."""
        has_arrays = False
        for name, value in args.items():
            if name in self._arrays and value is not None:
                while name in self.separate_axes and _is_list(value):
                    value = value[0]
                if hasattr(value, "get"):
                    return False
                has_arrays = True
        return lender is None or (has_arrays and not self.options.no_numpy)

    def _native_values(self, args: dict[str, Any], lender: Lender | None) -> dict[str, Any]:
        values = self.tables.copy()
        for name, value in args.items():
            if type(value) in (int, float):
                values[name] = value
            elif lender and isinstance(value, lender.array_type):
                if name in self._with_offsets and value.offset:
                    raise InvalidValueError(
                        f"'{name}' is declared with an offset, and has one of its own. Declare "
                        "offset=lp.auto, or pass the whole array."
                    )
                values[name] = lender.lend(value) if name in self._arrays else value.get()
            elif lender and type(value) is np.ndarray and self._can_upload(name, args):
                values[name] = kg.to_device(value, lender.device)
            elif name in self.separate_axes and _is_list(value):
                values[name] = _stacked(value, self.separate_axes[name])
            elif name in self._arrays and isinstance(value, list | tuple):
                values[name] = np.asarray(value)
            elif value is not None:
                values[name] = value
        return values

    def _can_upload(self, name: str, args: dict[str, Any]) -> bool:
        """Whether an array is a plain input, which no output can overlap. That spares checks."""
        if name not in self._arrays or name in self.separate_axes:
            return False
        declared = self.knl.named[name].dtype
        fits = not declared or numpy_dtype(declared) == args[name].dtype
        return fits and self.knl.written.isdisjoint(args)

    def _compiled_for(self, values: dict[str, Any], lender: Lender | None) -> CompiledKernel:
        untyped = map(values.get, self._untyped)
        key = (lender, *values, *[getattr(value, "dtype", type(value)) for value in untyped])
        sizes = self._sizes_in(values) if self._needs_sizes else {}
        if compiled := self._compiled.get(key := (*key, *sizes.values())):
            return compiled
        knl, options = self.knl, self.options
        used = knl.written | knl.read
        if missing := [name for name in self.inputs if name in used and name not in values]:
            raise InvalidValueError(
                f"{knl.name} reads {', '.join(map(repr, missing))}, which was not passed. "
                "An output that it may read first is declared with is_input=False."
            )
        passed = (name for name in self._untyped if name in values)
        try:
            knl = self.typed({n: _dtype_of(knl.named[n], values[n]) for n in passed}, sizes)
        except (kg.ScheduleError, kg.BoundsError):
            if self._needs_sizes or not knl.sizes:
                raise
            self._needs_sizes = True
            return self._compiled_for(values, lender)
        if lender and not is_gpu(lender.queue.device):
            # A processor runs a block's threads in turn, so a fetch is fastest as one plain loop.
            knl = knl.with_tags({iname: None for iname, tag in knl.tags.items() if tag == AUTO})
        if options.write_wrapper:
            print(f"{', '.join(self.outputs)} = {knl.name}({', '.join(self.inputs)})")
        if options.write_code:
            print(kg.generate_source(knl, self.language))
        device = lender.device if lender else {"c": "cpu", "cuda": "cuda"}[self.language]
        self._compiled[key] = compiled = kg.compile(
            knl, device, fast_math=options.fast_math, fma=options.allow_fp_reordering
        )
        return compiled

    def _sizes_in(self, values: dict[str, Any]) -> dict[str, int]:
        shapes = {name: tuple(values[name].shape) for name in self._arrays & values.keys()}
        given = {name: as_size(name, values[name]) for name in self.knl.sizes & values.keys()}
        strides = {n: _element_strides(values[n]) for n in self._only_strided & values.keys()}
        sizes = solve_sizes(self.knl, shapes, given, strides)
        return {name: sizes[name] for name in sorted(sizes) if name not in self.knl.open_extents}

    def _separated(self, outputs: list[Any]) -> tuple[Any, ...]:
        named = zip(self.outputs, outputs, strict=True)
        return tuple(part for n, v in named for part in _parts(v, self.separate_axes.get(n, ())))


def _element_strides(array: Any) -> tuple[int, ...]:
    return tuple(stride // array.dtype.itemsize for stride in array.strides)


def _dtype_of(declared: Variable, value: Any) -> str:
    if isinstance(declared, ValueArgument):
        return as_scalar(declared, value)[1]
    return dtype_name(getattr(value, "dtype", None) or np.asarray(value).dtype, declared.name)


def _zeros_for(compiled: CompiledKernel, name: str) -> Any:
    if not (dtype := compiled.kernel.named[name].dtype):
        raise InvalidValueError(f"nothing writes the output '{name}'. Pass it, or give its dtype.")
    shape = shape_of(compiled.kernel, name, compiled.latest_call().sizes)
    return np.zeros(shape, numpy_dtype(dtype))


def _write_back(stacked: Any, passed: Any, axes: tuple[int, ...]) -> None:
    if _is_list(passed):
        whole = np.moveaxis(stacked, axes, range(len(axes)))
        for index in np.ndindex(whole.shape[: len(axes)]):
            if (part := reduce(getitem, index, passed)).size:
                part[...] = np.ascontiguousarray(whole[index])


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "dtype", None) == np.dtype(object)


def _stacked(parts: Any, axes: tuple[int, ...]) -> Any:
    """One host array from the separate arrays of a `sep` axis."""

    def gathered(value: Any) -> Any:
        if _is_list(value):
            return np.stack([gathered(each) for each in value])
        return value.get() if hasattr(value, "get") else value

    return np.moveaxis(gathered(parts), range(len(axes)), axes)


def _parts(value: Any, axes: tuple[int, ...]) -> list[Any]:
    """The separate arrays along `axes`: loopy returns each as an output."""
    if not axes:
        return [value]
    if _is_list(value):
        return [part for each in value for part in _parts(each, axes[1:])]
    rest = tuple(axis - 1 for axis in axes[1:])
    slices = (value[(slice(None),) * axes[0] + (at,)] for at in range(value.shape[axes[0]]))
    return [part for each in slices for part in _parts(each, rest)]
