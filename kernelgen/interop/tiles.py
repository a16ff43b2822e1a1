"""Cutting one loop nest into tiles that need only windows of the arrays."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from kernelgen.analysis.accesses import Site, sites_by_array
from kernelgen.analysis.ranges import implies, in_terms_of, range_of_loop, span
from kernelgen.analysis.types import Typer, checked_dtypes
from kernelgen.errors import ScheduleError
from kernelgen.frontend.assembly import rebuilt
from kernelgen.frontend.flatten import as_accumulation
from kernelgen.ir import source
from kernelgen.ir.affine import (
    Affine,
    affine,
    condition_of,
    substitution,
    variable,
    within,
)
from kernelgen.ir.cached import cached
from kernelgen.ir.dtypes import is_narrow, kind, promoted
from kernelgen.ir.evaluate import evaluate
from kernelgen.ir.expr import Access, Expr, Reduce, Var, access_rewriter, all_of, is_op, rewriter
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.primitives.effects import is_fetch
from kernelgen.ir.reducers import REDUCERS
from kernelgen.ir.variable import ArrayArgument, Size, ValueArgument, Variable

_MOST_WRAPPED = 64
"""How far beyond an axis's ends a periodic subscript may reach, and still have a window."""


class Window(NamedTuple):
    """A subscript is the `steps` times the tiled loops, plus `start`, plus less than `length`."""

    steps: Mapping[str, int]
    start: Affine
    length: Affine
    wraps: bool = False
    """Whether the subscripts are taken without their `% extent`, and the window wraps instead."""

    def extent(self, lengths: Mapping[str, Affine]) -> Affine:
        return sum(((lengths[i] - 1) * abs(step) for i, step in self.steps.items()), self.length)

    def origin(self, firsts: Mapping[str, Affine], lengths: Mapping[str, Affine]) -> Affine:
        """The least subscript of a tile."""
        origin = self.start
        for iname, step in self.steps.items():
            origin += step * (firsts[iname] + lengths[iname] - 1 if step < 0 else firsts[iname])
        return origin


class Ownership(NamedTuple):
    axes: Mapping[str, int]
    """The loops whose tiles each have their own stretch of an axis."""
    combined: Sequence[str]
    """The loops whose tiles each give a partial result, which `update` combines."""
    update: str


@dataclass(frozen=True)
class Stage:
    """One nest. `knl` has it as its source, and what it shares with others as its arguments."""

    knl: Kernel
    reduction: Reduce | None = None
    """Set if it only stores this, which tiles can then each do a part of."""
    copies: tuple[tuple[str, str], ...] = ()
    """The arguments that stand for the old values of an array that it writes, with that array."""

    def original(self, name: str) -> str:
        return dict(self.copies).get(name, name)

    @cached
    def sites(self) -> Mapping[str, list[Site]]:
        return sites_by_array([as_accumulation(s) for s in self.knl.statements])

    @cached
    def has_effects(self) -> bool:
        """Whether it asserts or prints, and so has to run although no output may need it."""
        return any(is_op(each.value, "require", "print") for each in self.knl.statements)

    @cached
    def loops(self) -> list[str]:
        """Those that may be tiled: the ones around all of it."""
        inames: list[str] = []
        block = self.knl.source.body
        while len(block) == 1 and isinstance(loop := block[0], source.For):
            inames, block = [*inames, loop.iname], loop.body
        return [*inames, *(self.reduction.inames if self.reduction else ())]

    def range_of(self, iname: str, sizes: Mapping[str, int]) -> range | None:
        if (stretch := range_of_loop(self.knl, iname)) is None:
            return None
        return range(
            evaluate(stretch.start, sizes), evaluate(stretch.start + stretch.length, sizes)
        )

    def window(self, name: str, axis: int, tiled: Sequence[str]) -> Window | None:
        """None if a tile needs all of this axis."""
        knl, forms = self.knl, [site.index[axis] for site in self.sites[name]]
        if not forms:
            return None
        if wraps := self._is_periodic(name, axis):
            forms = [self.unwrapped(form, knl.named[name].shape[axis]) for form in forms]
        steps = {iname: step for iname in tiled if (step := forms[0].factor(iname))}
        moving = sum((step * variable(iname) for iname, step in steps.items()), Affine())
        rests = [form - moving for form in forms]
        if any(rest.reads_data or rest.names.intersection(tiled) for rest in rests):
            return None
        uses = [
            (knl.facts + s.statement.domain, rest)
            for s, rest in zip(self.sites[name], rests, strict=True)
        ]
        reach = span(uses, in_terms_of(knl.sizes), knl.sizes)
        # Where no tiled loop moves it, only a narrow window pays, as for a boundary.
        if reach and (steps or not reach.length.terms):
            return Window(steps, *reach, wraps)
        return None

    def unwrapped(self, subscript: Affine, extent: Affine) -> Affine:
        """`i - 1` for `(i - 1) % n` or `(i + n - 1) % n`, if `n` is the extent."""
        if not is_op(whole := subscript.expr, "remainder") or affine(whole.args[1]) != extent:
            return subscript
        shifts = (affine(whole.args[0]) - extent * periods for periods in (0, 1))
        return min(shifts, key=lambda form: (len(form.names & self.knl.sizes), abs(form.const)))

    def _is_periodic(self, name: str, axis: int) -> bool:
        knl, sites, extent = self.knl, self.sites[name], self.knl.named[name].shape[axis]
        forms = [self.unwrapped(site.index[axis], extent) for site in sites]
        if name in knl.written or forms == [site.index[axis] for site in sites]:
            return False
        return all(
            implies(knl.facts + site.statement.domain, bound)
            for site, form in zip(sites, forms, strict=True)
            for bound in within(form, -_MOST_WRAPPED, extent + _MOST_WRAPPED)
        )

    def ownership(self, name: str, tiled: Sequence[str]) -> Ownership:
        """How the tiles share what they write. An error if they depend on each other."""
        sites, declared = self.sites[name], self.knl.named[name]
        axes = {}
        for axis in reversed(range(len(declared.shape))):
            if (window := self.window(name, axis, tiled)) and len(window.steps) == 1:
                ((iname, step),) = window.steps.items()
                if not window.length.terms and abs(step) >= window.length.const:
                    axes[iname] = axis
        private = {i for i in tiled if all(Var(i) in site.access.key for site in sites)}
        combined = [iname for iname in tiled if iname not in axes and iname not in private]
        if self.reduction:
            return Ownership(axes, combined, REDUCERS[str(self.reduction.op)].combine)
        is_summed = isinstance(declared, ArrayArgument) and name not in dict(self.copies).values()
        if not combined or (is_summed and all(map(self._adds_in_any_order, sites))):
            return Ownership(axes, combined, "add")
        iname = combined[0]
        line = next(site.statement.line for site in sites if site.writes)
        raise ScheduleError(
            f"a dependence crosses chunks: iterations of '{iname}' may share elements of "
            f"'{declared.label}'.\n{line}\n  Rechunk the arrays so that the axes which '{iname}' "
            "runs along are whole, or write to another array."
        )

    def _adds_in_any_order(self, site: Site) -> bool:
        """A plain `+=` does too, unless each step truncates, or rounds to a narrow float."""
        statement, dtypes = site.statement, checked_dtypes(self.knl)
        fetched = (s.value.children[0] for s in self.knl.statements if is_fetch(s.value))
        if not site.writes or statement.update != "add" or site.access in fetched:
            return False
        total, term = dtypes[site.access.array], Typer(dtypes)(statement.value)
        kinds = {kind(total), kind(promoted(total, term))}
        return statement.atomic or (not is_narrow(total) and (len(kinds) == 1 or kinds == {*"iu"}))


class Tile:
    """A kernel for any one tile. Its tiled loops count from zero, and its arrays are windows."""

    def __init__(self, stage: Stage, tiled: Sequence[str]) -> None:
        knl, namer = stage.knl, stage.knl.namer()
        self.firsts = {iname: variable(namer.name(f"{iname}_first")) for iname in tiled}
        self.lengths = {iname: variable(namer.name(f"{iname}_count")) for iname in tiled}
        """With `firsts`, the sizes that say where each tiled loop starts, and how long it is."""
        self.windows = {
            arg.name: [stage.window(arg.name, axis, tiled) for axis in range(len(arg.shape))]
            for arg in knl.args
            if isinstance(arg, ArrayArgument)
        }
        shift = substitution({iname: variable(iname) + self.firsts[iname] for iname in tiled})

        def shift_loops(expr: Expr) -> Expr:
            if stage.reduction and isinstance(expr, Reduce):
                return expr.rebuild(tuple(map(shift, expr.children)))
            return shift(expr)

        def unwrap(node: Access, index: tuple[Expr, ...]) -> Access:
            axes = zip(index, self.windows[node.array], knl.named[node.array].shape, strict=True)
            return node.rebuild(
                tuple(
                    stage.unwrapped(affine(at), n).expr if w and w.wraps else at
                    for at, w, n in axes
                )
            )

        block = source.rewritten(knl.source.body, access_rewriter(self.windows, unwrap))
        block = source.rewritten(block, shift_loops)
        block = self._restrict_loops(source.rewritten(block, rewriter(self._localise)))
        facts = condition_of((*knl.facts, *(length - 1 for length in self.lengths.values())))
        self.knl = rebuilt(knl.name, block, self._declare(knl), (*knl.assumptions, facts))

    def _declare(self, knl: Kernel) -> Iterator[Variable]:
        for name, windows in self.windows.items():
            axes = zip(windows, knl.named[name].shape, strict=True)
            shape = tuple(window.extent(self.lengths) if window else n for window, n in axes)
            yield ArrayArgument(name, knl.named[name].dtype, shape)
        yield from (arg for arg in knl.args if isinstance(arg, ValueArgument))
        yield from knl.source.temporaries
        sizes = [*knl.sizes, *map(str, (*self.firsts.values(), *self.lengths.values()))]
        yield from (Size(name) for name in sorted(sizes))

    def _restrict(self, iname: str, domain: Expr) -> Expr:
        if iname not in self.lengths:
            return domain
        return all_of([condition_of(within(variable(iname), 0, self.lengths[iname])), domain])

    def _restrict_loops(self, block: source.Block) -> source.Block:
        loop = block[0]
        if len(block) > 1 or not isinstance(loop, source.For):
            return block
        domain = self._restrict(loop.iname, loop.domain)
        return (replace(loop, domain=domain, body=self._restrict_loops(loop.body)),)

    def _localise(self, node: Expr) -> Expr:
        """Restrict a reduction to the tile, or make an access relative to its window."""
        if isinstance(node, Reduce):
            domains = tuple(map(self._restrict, node.inames, node.domains))
            return Reduce(node.op, node.inames, domains, node.body)
        if not (isinstance(node, Access) and node.array in self.windows):
            return node
        index = list(node.index)
        for axis, window in enumerate(self.windows[node.array]):
            if window:
                index[axis] = (affine(index[axis]) - window.origin(self.firsts, self.lengths)).expr
        return Access(node.array, tuple(index))
