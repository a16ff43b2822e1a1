"""Which of a gradient's arrays are kept in memory, and in what dtype."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce

from kernelgen.analysis.products import as_copy
from kernelgen.analysis.storage_types import as_stored
from kernelgen.analysis.types import Typer
from kernelgen.gradients.definitions import Definition, element_of
from kernelgen.gradients.gathers import axis_names
from kernelgen.ir.affine import substitution
from kernelgen.ir.dtypes import HALVES, promoted
from kernelgen.ir.expr import (
    Access,
    Const,
    Expr,
    Reduce,
    access_rewriter,
    is_op,
    replacer,
    walk,
)
from kernelgen.ir.kernel import Namer
from kernelgen.ir.statement import rewrite_statements
from kernelgen.ir.variable import ArrayArgument, Temporary, UserTemporary, Variable

_LARGEST_COPY = 64
_MOST_REPEATED = 240
"""The size of a value, times the number of places that would compute it."""


def with_copies_inlined(definitions: Sequence[Definition]) -> list[Definition]:
    """Do without the temporaries that only copy an element or hold a literal."""

    def is_copy(name: str, value: Expr) -> bool:
        source = as_copy(value).source
        source = source.children[0] if is_op(source, "dual") else source
        return isinstance(source, Access | Const) and value.size <= _LARGEST_COPY

    return _inlined(definitions, is_copy)


def with_cheap_arrays_inlined(
    definitions: Sequence[Definition], kept: Collection[str]
) -> list[Definition]:
    """Do without temporaries that cost less to compute than to store, but for the `kept`."""
    reads: dict[str, list[bool]] = {}
    for definition in definitions:
        for read, loops in set(_reads_in(definition)):
            reads.setdefault(read.array, []).append(loops <= read.names)
    ranks = {definition.array.name: len(definition.array.shape) for definition in definitions}

    def is_cheap(name: str, value: Expr) -> bool:
        if name in kept or Reduce in value.kinds or not all(own := reads.get(name, [])):
            return False
        streams = {e for e in walk(value) if isinstance(e, Access) and len(e.index) >= ranks[name]}
        return len(streams) <= 3 and value.size * len(own) <= _MOST_REPEATED

    return _inlined(definitions, is_cheap)


def _reads_in(definition: Definition) -> Iterator[tuple[Access, frozenset[str]]]:
    """Each with the loops around it."""
    pending = [(definition.value, frozenset(axis_names(len(definition.array.shape))))]
    for scatter in definition.scatters:
        parts = (scatter.value, *scatter.conditions, *scatter.target.index)
        pending += ((part, frozenset(scatter.inames)) for part in parts)
    seen = set(pending)
    while pending:
        node, loops = pending.pop()
        if isinstance(node, Access):
            yield node, loops
        loops = loops.union(node.inames) if isinstance(node, Reduce) else loops
        new = {(child, loops) for child in node.children if child.arrays} - seen
        seen |= new
        pending += new


def _inlined(
    definitions: Sequence[Definition], is_wanted: Callable[[str, Expr], bool]
) -> list[Definition]:
    values: dict[str, Expr] = {}

    def look_up(read: Access, index: tuple[Expr, ...]) -> Expr:
        return substitution(dict(zip(axis_names(len(index)), index, strict=True)))(
            values[read.array]
        )

    kept = []
    for definition in definitions:
        rewrite = access_rewriter(values, look_up)
        array, value = definition.array, rewrite(definition.value)
        if (
            isinstance(array, Temporary)
            and not definition.scatters
            and is_wanted(array.name, value)
        ):
            values[array.name] = as_stored(value, array.dtype)
        else:
            scatters = rewrite_statements(definition.scatters, rewrite)
            kept.append(replace(definition, value=value, scatters=scatters))
    return kept


def with_narrow_factors(
    definitions: Sequence[Definition],
    dtypes: Mapping[str, str],
    saved: Collection[Variable],
    exact: Collection[str],
    namer: Namer,
) -> list[Definition]:
    """Round a computed factor beside a 16-bit one, so that tensor cores can run their product.

    `dtypes` are those of the arguments. The definitions that are `exact` stay as they are.
    """
    arrays = (*saved, *(definition.array for definition in definitions))
    computed = {array.name: array for array in arrays if array.dtype not in HALVES}
    types = {**dtypes, **{array.name: str(array.dtype) for array in saved}}
    twins: dict[tuple[str, str], str] = {}
    done: list[Definition] = []

    def rounded(factor: Expr, other: Expr) -> Expr:
        if not (isinstance(factor, Access) and (name := factor.array) in computed):
            return factor
        if (half := Typer(types)(other)) not in HALVES or types[name] not in ("float32", half):
            return factor
        if (name, half) not in twins:
            twin = UserTemporary(namer.name(f"{name}_rounded"), half, computed[name].shape)
            twins[name, half], types[twin.name] = twin.name, half
            done.append(Definition(twin, Access(name, element_of(twin).index)))
        return Access(twins[name, half], factor.index)

    for definition in definitions:
        name, terms = definition.array.name, definition.products
        changes = {
            term: term.rebuild((rounded(*term.children), rounded(*term.children[::-1])))
            for term in (terms if name not in exact else ())
        }
        done.append(replace(definition, value=replacer(changes)(definition.value)))
        values = (done[-1].value, *(scatter.value for scatter in definition.scatters))
        types[name] = definition.array.dtype or reduce(promoted, map(Typer(types), values))
    sources = {d.array.name: d for d in done}
    for (name, _), twin in twins.items():
        if name in sources:
            done = _with_sums_of(twin, sources[name], done, computed)
    return done


def _with_sums_of(
    twin: str, source: Definition, definitions: list[Definition], computed: Mapping[str, Variable]
) -> list[Definition]:
    """A result that only adds up what `twin` holds rounded, as a bias's does, reads it there."""
    shape, forms = source.array.shape, (element_of(source.array), source.value)
    axes, kept, changed = axis_names(len(shape)), [], []
    for definition in definitions:
        total, found = definition.value, None
        if isinstance(definition.array, ArrayArgument) and isinstance(total, Reduce):
            for read in (node for node in walk(total.body) if isinstance(node, Access)):
                if read.array in computed and computed[read.array].shape == shape:
                    at_read = substitution(dict(zip(axes, read.index, strict=True)))
                    if total.body in map(at_read, forms):
                        found = total.rebuild((*total.domains, Access(twin, read.index)))
        if found is None:
            kept.append(definition)
        else:
            changed.append(replace(definition, value=found))
    return kept + changed
