"""From a function and what is known of its arguments to a kernel."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from math import prod
from types import FunctionType
from typing import Any, NamedTuple

from kernelgen.analysis.accesses import sites_by_array
from kernelgen.check.bounds import check_initialised
from kernelgen.check.witness import Witness
from kernelgen.errors import ParseError, ScheduleError
from kernelgen.frontend.declarations import Declared
from kernelgen.ir import source
from kernelgen.ir.affine import Affine, substitution, tidy, variable
from kernelgen.ir.dtypes import kind
from kernelgen.ir.evaluate import evaluate
from kernelgen.ir.expr import Access, Const, Expr, Op, Var
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.variable import ArrayArgument, ValueArgument
from kernelgen.python.accumulations import with_scatters_unordered
from kernelgen.python.arrays import assign, copied, whole_array
from kernelgen.python.emitter import Emitter, Hindsight, NeedsExpansion, StoreInConstant
from kernelgen.python.inlining import closure_of, run_function
from kernelgen.python.outside import Outside
from kernelgen.python.sizes import Sizes, roughly
from kernelgen.python.values import UNDEFINED, Array, describe, is_static, like_tuple
from kernelgen.runtime.object_cache import cached_object
from kernelgen.schedule.chains import chains_in
from kernelgen.transforms.parameters import fix_parameters

_LARGE_ARRAY, _MOST_COMPONENTS = 1 << 12, 4
_MOST_EXPANDED_LINES = 10
"""Each expanded branch doubles the statements after it."""


@dataclass(frozen=True)
class Parameter:
    """An argument that each call passes: an array, or a number if it has no `rank`."""

    name: str
    dtype: str | None
    rank: int | None = None
    is_contiguous: bool = False

    def extent(self, axis: int) -> str:
        return f"{self.name}_shape_{axis}"


def is_passed_as_int(dtype: str) -> bool:
    """Whether a number of this type is passed as Python's integer, and so can serve as a size."""
    return kind(dtype) in "iu" and dtype != "uint64"


class Returned(NamedTuple):
    """A part of the function's result that an array of the kernel holds."""

    name: str
    scalar_type: str | None = None
    """Set where the function gives a number, and the kernel an array with no axes."""
    extents: tuple[str, ...] = ()
    """Where its shape depends on data: the outputs that say how much of the array counts."""


@dataclass(frozen=True)
class Reading:
    kernel: Kernel
    result: Any
    """What the function returns, with `Returned` in place of what the kernel computes."""
    guards: tuple[Expr, ...]
    """What the sizes of a call have to meet, in terms of each array's own extents."""
    tables: dict[str, Any]
    checks: tuple[Callable[[], bool], ...]


def read(
    function: FunctionType, arguments: Mapping[str, Any], example: Mapping[str, int] | None
) -> Reading:
    """`arguments` has a `Parameter`, a constant or a tuple of them for each of the function's."""
    name = function.__name__ if function.__name__.isidentifier() else "kernel"
    hindsight = Hindsight()
    while True:
        reader = _Reader(Emitter(name, Sizes(example), hindsight))
        try:
            result = reader.run(function, arguments)
        except NeedsExpansion as error:
            expanded = hindsight.expanded
            if error.line in expanded or len(expanded) == _MOST_EXPANDED_LINES:
                raise ParseError(*error.args) from None
            # The temporaries will have other names.
            hindsight = Hindsight(expanded={*expanded, error.line})
            continue
        except StoreInConstant as error:
            if not hindsight.inlines_tables:
                raise ParseError(*error.args) from None
            hindsight = Hindsight(expanded=hindsight.expanded, inlines_tables=False)
            continue
        if reader.may_change_a_constant():
            hindsight = Hindsight(expanded=hindsight.expanded, inlines_tables=False)
            continue
        if reader.emitter.widened != hindsight.widened:
            hindsight.widened = reader.emitter.widened
            continue
        knl, unwritten = cached_object(reader.outcome(), reader.checked_kernel)
        if unwritten and unwritten not in hindsight.zeroed:
            hindsight.zeroed.add(unwritten)
            continue
        outside, guards = reader.outside, tuple(reader.emitter.sizes.assumptions)
        knl, more = _with_short_axes_fixed(knl, reader.emitter.sizes)
        return Reading(knl, result, guards + more, outside.tables, tuple(outside.checks.values()))


def _with_short_axes_fixed(knl: Kernel, sizes: Sizes) -> tuple[Kernel, tuple[Expr, ...]]:
    """Attention's heads and a point's components fit registers only at a known size."""
    if sizes.example is None:
        return knl, ()
    final = sizes.final_values()
    extents = {final.get(name, variable(name)): name for name in sizes.extents}
    example = {str(size): sizes.example[name] for size, name in extents.items()}
    spans = (s for c in chains_in(knl, example) for s in (*c.depths.values(), *c.widths.values()))
    short = (*(span.extent for span in spans), *_components(knl, example))
    fixed = {str(n): extents[n] for n in short if str(n) in knl.sizes & example.keys()}
    guards = tuple(Op("equal", (Var(name), Const(sizes.example[name]))) for name in fixed.values())
    return fix_parameters(knl, **{size: example[size] for size in fixed}) if fixed else knl, guards


def _components(knl: Kernel, example: Mapping[str, int]) -> Iterator[Affine]:
    """The extents like the 3 of a large array of points or pixels."""
    for array in knl.args:
        values = [example.get(str(extent), extent.const) for extent in array.shape]
        if all(type(value) is int for value in values) and prod(values) >= _LARGE_ARRAY:
            inner = zip(array.shape[1:], values[1:], strict=True)
            yield from (extent for extent, value in inner if 2 <= value <= _MOST_COMPONENTS)


def _unwritten_array(knl: Kernel, emitter: Emitter) -> str | None:
    """A local array that may be read where nothing was stored, as `np.empty` allows."""
    if not any(temporary.label in emitter.arrays for temporary in knl.temporaries):
        return None
    try:
        check_initialised(knl, sites_by_array(knl.statements))
    except ScheduleError as error:
        return error.witness.array if isinstance(error.witness, Witness) else None
    return None


class _Reader:
    def __init__(self, emitter: Emitter) -> None:
        self.emitter, self.outside = emitter, Outside(emitter)
        self.nodes: list[source.Node] = []
        self._parameters: set[str] = set()
        """The arrays that a call passes."""

    def run(self, function: FunctionType, arguments: Mapping[str, Any]) -> Any:
        emitter = self.emitter
        closure = closure_of(function, self.outside)
        node, file = closure.definition
        with emitter.builder.capture() as self.nodes, emitter.at(file.line_of(node)):
            values = {name: self._argument(name, given) for name, given in arguments.items()}
            return self._returned(run_function(self.outside, closure, values))

    def _argument(self, name: str, given: Any) -> Any:
        emitter = self.emitter
        if isinstance(given, tuple):
            return like_tuple(given, [self._argument(name, part) for part in given])
        if not isinstance(given, Parameter):
            return self.outside.adopted(given, name)
        name, dtype = given.name, given.dtype
        if given.rank is not None:
            extents = [given.extent(axis) for axis in range(given.rank)]
            emitter.names.taken.update(extents)
            shape = tuple(map(emitter.sizes.add_extent, extents))
            emitter.declare(ArrayArgument(name, dtype, shape))
            self._parameters.add(name)
            if given.is_contiguous:
                emitter.contiguous.add(name)
            return Array(shape, lambda index: Access(name, tuple(map(tidy, index))), name)
        if dtype is None or is_passed_as_int(dtype):
            emitter.integers[name] = dtype
            emitter.declare(ValueArgument(name, dtype and "int"))
            return Access(name) if dtype in (None, "int") else Op("cast", (Access(name),), dtype)
        emitter.declare(ValueArgument(name, dtype))
        return Access(name)

    def _returned(self, value: Any) -> Any:
        emitter = self.emitter
        if isinstance(value, tuple):
            return like_tuple(value, [self._returned(part) for part in value])
        if isinstance(value, Expr):
            name, dtype = emitter.names.name("result"), emitter.type_of(value)
            emitter.declare(ArrayArgument(name))
            emitter.store(Access(name), value)
            return Returned(name, dtype or "float64")
        if isinstance(value, Array):
            return self._returned_array(whole_array(emitter, value))
        if not is_static(value) and value is not UNDEFINED:
            raise ParseError(f"a kernel cannot return {describe(value)}.")
        return None if value is UNDEFINED else value

    def _returned_array(self, array: Array) -> Returned:
        emitter = self.emitter
        if emitter.is_local(array.buffer) and array.buffer not in emitter.writes:
            assign(emitter, array, 0)
        if not emitter.is_whole(array):
            array = copied(emitter, array, "result")
        variable = emitter.variables[str(array.buffer)]
        emitter.declare(ArrayArgument(variable.name, variable.dtype, variable.shape))
        if array.shape == variable.shape:
            return Returned(variable.name)
        extents = (self._returned(extent.expr).name for extent in array.shape)
        return Returned(variable.name, extents=tuple(extents))

    def may_change_a_constant(self) -> bool:
        """Whether an inlined outer array might also be passed as an argument that is changed."""
        emitter, example = self.emitter, self.emitter.sizes.example
        if example is None:
            return False
        written = (emitter.variables[name] for name in self._parameters & {*emitter.writes})
        kinds = {(v.dtype, *(roughly(evaluate(n, example)) for n in v.shape)) for v in written}
        return any((t.dtype.name, *map(roughly, t.shape)) in kinds for t in self.outside.inlined)

    def outcome(self) -> tuple[object, ...]:
        """All that the kernel follows from."""
        emitter, sizes = self.emitter, self.emitter.sizes
        of_sizes = sizes.names, sizes.extents, sizes.labels, sizes.assumptions
        return emitter.builder.name, self.nodes, emitter.variables, emitter.arrays, of_sizes

    def checked_kernel(self) -> tuple[Kernel, str | None]:
        knl = self._kernel()
        return knl, _unwritten_array(knl, self.emitter)

    def _kernel(self) -> Kernel:
        """Extents that the function makes equal become one size, under the user's name for it."""
        emitter, builder, sizes = self.emitter, self.emitter.builder, self.emitter.sizes
        values = sizes.final_values()
        substitute = substitution(values)
        block = source.rewritten(with_scatters_unordered(emitter, tuple(self.nodes)), substitute)
        used = source.variables_in(block)
        for declared in emitter.variables.values():
            if declared.name in used or not emitter.is_local(declared.name):
                declared = declared.rewritten(substitute)
                builder.declare(declared.name, Declared(declared, declared.shape))
        for name in sizes.names - values.keys():
            builder.size(name)
        builder.assume(sizes.final_assumptions(values))
        builder.add(block)
        return builder.kernel()
