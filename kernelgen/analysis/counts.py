"""A kernel's operations and bytes, as formulas in its sizes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from kernelgen.analysis.accesses import Site, sites_by_array
from kernelgen.analysis.arguments import require_kernel
from kernelgen.analysis.formulas import Formula
from kernelgen.analysis.points import PointCounter, disjoint_cases
from kernelgen.analysis.polyhedra import opaque_atoms, shadow
from kernelgen.analysis.ranges import in_terms_of
from kernelgen.analysis.storage_types import storage_dtypes
from kernelgen.analysis.types import Typer, checked_dtypes, combine_typer
from kernelgen.errors import LimitError
from kernelgen.ir.affine import Constraints, all_equal, variable, within_shape
from kernelgen.ir.dtypes import itemsize, kind, strong, widened
from kernelgen.ir.expr import (
    COMPARISONS,
    LEFT,
    LOGICAL,
    Expr,
    Monoid,
    Op,
    all_of,
    conjuncts,
    walk_lazily,
)
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.primitives.tuples import ITEM_POSITIONS
from kernelgen.ir.primitives.views import VIEWS
from kernelgen.ir.statement import Statement, coordinates_in
from kernelgen.ir.unfold import identity_update, with_rules_expanded
from kernelgen.ir.variable import ArrayArgument

_FREE = frozenset({"cast", "stored", "exact_integer", "where", "real", "imag"}) | LOGICAL
_FREE |= {"tuple", "admitted", "print", "fetched", *ITEM_POSITIONS, *VIEWS}


@dataclass(frozen=True, repr=False)
class Counts:
    """What `count` finds. Each count is a `Formula`."""

    operations: Mapping[tuple[str, str], Formula]
    """By numpy's name for the operation, and its dtype. Index arithmetic is not counted."""
    loaded: Mapping[str, Formula]
    """The bytes that the statements ask of each array argument and declared global temporary."""
    stored: Mapping[str, Formula]
    footprint: Formula
    """The bytes of the arguments' elements that are read, plus those that are written."""
    exact: bool
    """If not, the counts are upper bounds: a branch on data, say, was counted as taken."""

    @property
    def flops(self) -> Formula:
        """The operations on real and complex numbers, but for comparisons."""
        return _total(
            formula
            for (name, dtype), formula in self.operations.items()
            if kind(dtype) in "fc" and name not in COMPARISONS
        )

    @property
    def bytes(self) -> Formula:
        """All that is loaded and stored."""
        return _total((*self.loaded.values(), *self.stored.values()))

    def __repr__(self) -> str:
        rows = [(f"{name} {dtype}", value) for (name, dtype), value in self.operations.items()]
        rows += ((f"bytes from {name}", value) for name, value in self.loaded.items())
        rows += ((f"bytes to {name}", value) for name, value in self.stored.items())
        rows.append(("footprint", self.footprint))
        width = max(len(label) for label, _ in rows)
        relation = "=" if self.exact else "<="
        return "\n".join(f"{label:{width}} {relation} {value}" for label, value in rows)


def count(knl: Kernel) -> Counts:
    """The operations and bytes of a kernel as it is scheduled. Its dtypes must be known.

    A loop whose length depends on data brings in the name `<iname>_trips`, for its mean length.

    >>> knl = kg.make_kernel("{[i,j]: 0<=i<n and 0<=j<=i}", "y[i] = sum(j, a[i,j]*x[j])")
    >>> counts = kg.count(kg.add_dtypes(knl, {"a,x": "float32"}))
    >>> counts
    multiply float32 = n**2/2 + n/2
    add float32      = n**2/2 + n/2
    bytes from a     = 2*n**2 + 2*n
    bytes from x     = 2*n**2 + 2*n
    bytes to y       = 4*n
    footprint        = 2*n**2 + 10*n
    >>> counts.flops(n=100)
    10100
    """
    knl = with_rules_expanded(require_kernel(knl))
    if any(statement.mma for statement in knl.statements):
        raise LimitError(
            "an instruction's layouts are too intricate to count. Count before tensorize."
        )
    dtypes, counter = checked_dtypes(knl), _Counter(knl)
    typer, stored_as = Typer(dtypes), storage_dtypes(knl, dtypes)
    operations: dict[tuple[str, str], Formula] = defaultdict(Formula)
    for statement in knl.statements:
        for name, dtype, conditions in _operations(statement, typer):
            dtype = strong(widened(dtype))
            operations[name, dtype] += counter.instances(statement, conditions)
    loaded: dict[str, Formula] = {}
    stored: dict[str, Formula] = {}
    footprint = Formula()
    for name, sites in sites_by_array(knl.statements).items():
        is_argument = isinstance(knl.named[name], ArrayArgument)
        if not is_argument and knl.spaces.get(name) != "global":
            continue
        size = itemsize(stored_as[name])
        reads, writes = [s for s in sites if s.reads], [s for s in sites if s.writes]
        for moved, some in ((loaded, reads), (stored, writes)):
            if some:
                accesses = _total(counter.instances(s.statement, s.conditions) for s in some)
                moved[name] = accesses * size
                elements = counter.elements(some)
                if is_argument:
                    footprint += elements * size
    return Counts(dict(operations), loaded, stored, footprint, counter.exact)


def _total(formulas: Iterable[Formula]) -> Formula:
    return sum(formulas, Formula())


def _operations(statement: Statement, typer: Typer) -> Iterator[tuple[str, str, tuple[Expr, ...]]]:
    """Each distinct operation on data, with its dtype and the conditions that it is under."""
    if identity_update(statement.value):
        return
    conditions = statement.conditions
    tests = ((test, conditions[:at]) for at, test in enumerate(conditions))
    sides = (statement.target, conditions), (statement.value, conditions)
    for node, under in walk_lazily(*sides, *tests):
        if isinstance(node, Op) and node.name not in _FREE and (node.arrays or node.names):
            yield node.name, typer(node.args[0] if node.name in COMPARISONS else node), under
    if isinstance(statement.update, Monoid):
        combining = Statement("", LEFT, statement.update.combine, statement.line)
        for name, dtype, _ in _operations(combining, combine_typer(typer(statement.target))):
            yield name, dtype, conditions
    elif statement.update:
        yield statement.update, typer(statement.target), conditions


class _Counter(PointCounter):
    def __init__(self, knl: Kernel) -> None:
        super().__init__(knl.facts)
        self.knl = knl
        self._known: dict[tuple[Constraints, tuple[str, ...]], Formula] = {}

    def instances(self, statement: Statement, conditions: tuple[Expr, ...]) -> Formula:
        """How often the statement runs with these conditions met."""
        parts = conjuncts(all_of(conditions))
        flags = {loop.flag for loop in statement.loops}
        self.exact &= all(part.is_test or part.arrays <= flags for part in parts)
        steps = coordinates_in(statement.time)
        labels = {name: step.iname for step in steps for name in step.value.names}
        total = Formula()
        for piece in disjoint_cases([part for part in parts if part.is_test]):
            key = statement.domain + piece, statement.inames
            if key not in self._known:
                self._known[key] = self.count(*key, labels)
            total += self._known[key]
        return total

    def elements(self, sites: Sequence[Site]) -> Formula:
        """How many different elements the sites touch; all, where that depends on data."""
        shape = self.knl.named[sites[0].access.array].shape
        axes = [f"%{axis}" for axis in range(len(shape))]
        touched: list[Constraints] = []
        for site in sites:
            ties = all_equal(zip(map(variable, axes), site.index, strict=True))
            touched += (piece + ties for piece in site.instances)
        if any(opaque_atoms(constraint for system in touched for constraint in system)):
            self.exact = False
            return self.count(within_shape(map(variable, axes), shape), axes)
        pieces = shadow(touched, in_terms_of({*self.knl.sizes, *axes}))
        return _total(self.count(piece, axes) for piece in pieces)
