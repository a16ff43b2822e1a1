"""The loops and the temporaries of one pass's tiles.

Each step of a tile is a nest of its own over the whole tile, so that any of them can be given to
vectors or to tensor cores. Edges and masks are values there: -inf in scores, and 0 in factors.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from math import inf

from kernelgen.analysis.products import as_integer
from kernelgen.analysis.ranges import box, implies, interval, project, pruned
from kernelgen.frontend.builder import between
from kernelgen.ir import source
from kernelgen.ir.affine import (
    Affine,
    Constraints,
    condition_of,
    constant,
    substitution,
    variable,
    within,
)
from kernelgen.ir.expr import (
    PADDING,
    Access,
    Const,
    Expr,
    Op,
    Reduce,
    Rule,
    Var,
    all_of,
    replacer,
    rewriter,
    walk,
)
from kernelgen.ir.kernel import Namer
from kernelgen.ir.variable import UserTemporary
from kernelgen.transforms.one_pass.closed_forms import BOUND, renamed
from kernelgen.transforms.one_pass.members import Fusion
from kernelgen.transforms.one_pass.totals import TERM, Unfit, extent_of

Loops = Mapping[str, Affine]
"""Loops that count from zero, outermost first, with their lengths."""


@dataclass(frozen=True)
class Tiling:
    iname: str
    lengths: Mapping[str, int]
    """Of the tiles: along `TERM`, and along the rows and the results' own loops that have any."""
    depths: Mapping[str, int]
    """Of the tiles along the scores' own sums."""
    pieces: int
    groups: Mapping[str, int]
    """For the rows whose tiles are padded: how many of each are real."""


class Tiles:
    """Makes nests and their `temporaries`. Expressions may still have the loops that are tiled."""

    def __init__(self, fusion: Fusion, tiling: Tiling, names: Namer, ids: Namer) -> None:
        self.fusion, self.tiling, self.names, self._ids = fusion, tiling, names, ids
        self.line = fusion.anchor.line
        self.temporaries: list[UserTemporary] = []
        self.types: dict[str, Expr] = {}
        """For some ids, the source's expression, whose type the statement is to have."""
        self._rules: dict[Expr, tuple[str, tuple[str, ...], Expr]] = {}
        self.start: list[source.Node] = []
        self.step: list[source.Node] = []
        """The body of the loop over the tiles, which `start` comes before."""
        self.outer, self.inner = (
            {i: names.name(f"{tiling.iname if i == TERM else i}_{part}") for i in tiling.lengths}
            for part in ("outer", "inner")
        )
        numbers = {iname: variable(outer) for iname, outer in self.outer.items()}
        for iname, count in tiling.groups.items():
            fusion = self.fusion = _in_groups(fusion, iname, count, numbers[iname])
        self.piece: Loops = {}
        if tiling.pieces > 1:
            self.piece = {names.name(f"{tiling.iname}_piece"): constant(tiling.pieces)}
            numbers[TERM] = tiling.pieces * numbers[TERM] + variable(min(self.piece))
        self.values = {
            i: tiling.groups.get(i, n) * numbers[i] + variable(self.inner[i])
            for i, n in tiling.lengths.items()
        }
        """Of the tiled loops, in terms of their parts."""
        self.rows = self._inner_loops(iname for iname in fusion.rows if iname in self.inner)
        self.terms = self.rows | self._inner_loops([TERM])
        self.extents = {i: n for total in fusion.totals for i, n in total.extents.items()}
        tiled = {iname: n for iname, n in self.extents.items() if iname in self.inner}
        self.own_edges = _ranges(tiled)
        """Of the results' tiled loops."""
        self.row_domain = fusion.row_domain + self.own_edges
        self.known = fusion.around + _ranges({**self._inner_loops(self.inner), **self.piece})
        """What holds in the loops that have been opened, and in any loop over a tile."""

    def _inner_loops(self, tiled: Iterable[str]) -> dict[str, Affine]:
        return {self.inner[iname]: constant(self.tiling.lengths[iname]) for iname in tiled}

    def own_loops(self, extents: Loops) -> dict[str, Affine]:
        """The rows of a tile, and a result's own loops."""
        loops = dict(self.rows)
        for iname, extent in extents.items():
            loops |= self._inner_loops([iname]) if iname in self.inner else {iname: extent}
        return loops

    def _tiled(self, constraints: Constraints) -> Constraints:
        return tuple(constraint.rewritten(substitution(self.values)) for constraint in constraints)

    def open_loops(self, inames: list[str], points: Constraints) -> dict[str, Expr]:
        """The domains of loops around the tiles that have any of these points."""
        domains, system = {}, (*self._tiled(points), *self.known)
        for depth, iname in enumerate(inames):
            shadow = _without(system, {*self.inner.values(), *inames[depth + 1 :]})
            own = pruned((c for c in shadow if iname in c.names), self.known)
            if {c.factor(iname) > 0 for c in own if c.factor(iname)} != {True, False}:
                raise Unfit(f"the bounds of '{iname}' are not known for a whole tile")
            domains[iname] = condition_of(own)
            self.known += own
        return domains

    def cell(self, stem: str, loops: Loops) -> Access:
        """A new temporary, with an element for each iteration of the loops."""
        self.temporaries.append(UserTemporary(self.names.name(stem), shape=tuple(loops.values())))
        return Access(self.temporaries[-1].name, tuple(map(Var, loops)))

    def nest(
        self,
        loops: Loops,
        target: Access,
        value: Expr,
        edges: Constraints = (),
        typed_like: Expr | None = None,
    ) -> source.Node:
        id = self._ids.name(target.array)
        if typed_like:
            self.types[id] = typed_like
        cell, value = (renamed(self._with_plain_names(e), self.values) for e in (target, value))
        assert isinstance(cell, Access)
        return self.around(loops, source.Assign(cell, value, self.line, id), edges)

    def around(self, loops: Loops, node: source.Node, edges: Constraints) -> source.Node:
        """The node in these loops, for the iterations within the edges."""
        if edges := pruned(self._tiled(edges), self.known):
            node = source.If(condition_of(edges), (node,), (), self.line)
        for iname, length in reversed(list(loops.items())):
            node = source.For(iname, between(Const(0), iname, length.expr), (node,), self.line)
        return node

    def define(self, stem: str, loops: Loops, value: Expr, at_start: bool = False) -> Access:
        cell = self.cell(stem, loops)
        (self.start if at_start else self.step).append(self.nest(loops, cell, value))
        return cell

    def _with_plain_names(self, expr: Expr) -> Expr:
        """Each reduction of a closed form gets loops of its own."""
        if Reduce not in expr.kinds:
            return expr
        if isinstance(expr, Reduce) and expr.inames[0].startswith(BOUND):
            names = [self.names.name(iname.strip(BOUND + "_")) for iname in expr.inames]
            move = substitution(dict(zip(expr.inames, map(Var, names), strict=True)))
            expr = Reduce(expr.op, tuple(names), tuple(map(move, expr.domains)), move(expr.body))
        return expr.rebuild(tuple(map(self._with_plain_names, expr.children)))

    def reduction(self, op: str, loops: Loops, term: Expr) -> Reduce:
        """Over the last of these loops."""
        iname, length = list(loops.items())[-1]
        term = renamed(term, self.values)
        return Reduce(op, (iname,), (between(Const(0), iname, length.expr),), term)

    def product(self, node: Reduce, factors: tuple[Expr, Expr], domain: Constraints) -> Access:
        """A tile of sums, over the loops of `node`, of the two factors' product."""
        iname = node.inames[0]
        length = self.tiling.depths.get(stem := iname.strip(BOUND + "_"))
        if not length or not (extent := extent_of(node)):
            term = Op("multiply", tuple(self.padded(factor, domain) for factor in factors))
            return self.define(
                "product", self.terms, Reduce("sum", node.inames, node.domains, term)
            )
        loops = {self.names.name(f"{stem}_inner"): constant(length)}
        value = variable(min(loops))
        if not implies(self.known, length - extent):
            loops = {self.names.name(f"{stem}_outer"): (extent + length - 1) // length, **loops}
            value += length * variable(next(iter(loops)))
        ends = () if extent % length == Affine() != extent else (extent - 1 - variable(iname),)
        term = Op("multiply", tuple(self.padded(factor, domain, ends) for factor in factors))
        domains = tuple(between(Const(0), name, n.expr) for name, n in loops.items())
        total = Reduce("sum", tuple(loops), domains, renamed(term, {iname: value}))
        return self.define("product", self.terms, total)

    def masked(self, stem: str, value: Expr, domain: Constraints, otherwise: Expr) -> Access:
        """A tile of values. Only the tiles that an edge or a mask cuts through test their cells."""
        reads = (node for node in walk(value) if isinstance(node, Access | Reduce))
        is_safe_anywhere = all(read.names.isdisjoint(self.inner) for read in reads)
        # The row's edge is tested first, since the other bounds may read the row's data.
        edges = () if is_safe_anywhere else pruned(self._tiled(self.fusion.row_domain), self.known)
        known = (*self.known, *self._tiled(self.fusion.row_domain))
        tests = pruned(self._tiled(domain), known)
        if any(test.reads_data for test in tests):
            edges = pruned(self._tiled(self.fusion.row_domain), self.known)
        if not (tests := edges + tests):
            return self.define(stem, self.terms, value)
        cell, inside = self.cell(stem, self.terms), all_of(condition_of([test]) for test in tests)
        whole: source.Block = (self.nest(self.terms, cell, value),)
        if is_safe_anywhere:
            self.step += whole
            whole, value = (), cell
        cut = self.nest(self.terms, cell, Op("where", (inside, value, otherwise)))
        parts = [test.part(lambda atom: not atom.names.isdisjoint(self.terms)) for test in tests]
        lows = [interval(part, box(self.known))[0] for part in parts]
        if -inf not in lows:
            for_all = (t - part + int(low) for t, part, low in zip(tests, parts, lows, strict=True))
            cut = source.If(condition_of(pruned(for_all, self.known)), whole, (cut,), self.line)
        self.step.append(cut)
        return cell

    def padded(self, factor: Expr, domain: Constraints, ends: Constraints = ()) -> Rule:
        """A use of a rule that is `factor` wherever a term needs it, and zero beyond the edges."""
        shadow = _without(self.row_domain + domain, set(self.inner) - factor.names)
        edges = [
            edge
            for edge, tiled in zip(shadow, self._tiled(shadow), strict=True)
            if not (edge.names.isdisjoint(self.inner) or implies(self.known, tiled))
        ]
        edges += ends
        arrays = (node.array for node in walk(factor) if isinstance(node, Access) and node.index)
        stem = f"{next(arrays, 'factor')}_padded"
        # In the order of the subscripts, so that a tile of it is laid out like the array.
        used = dict.fromkeys(node.name for node in walk(factor) if isinstance(node, Var))
        swept = [i for i in used if i in (*self.inner, *self.extents) or BOUND in i]
        swept = [iname for iname in swept if iname in factor.names]
        if edges:
            kept = pruned(edges, self.fusion.around) or edges
            test = condition_of(edge.rewritten(as_integer) for edge in kept)
            factor = Op("where", (test, factor, PADDING))
        return self._rule(stem, factor, swept)

    def _rule(self, stem: str, body: Expr, inames: list[str]) -> Rule:
        """Factors that differ only in the names of untiled loops share a rule, and so a tile."""
        tiled = {*self.inner, *self.tiling.depths}
        whole = (i for i in inames if tiled.isdisjoint((i, i.strip(BOUND + "_"))))
        key = renamed(body, {iname: Var(f"{BOUND}{at}") for at, iname in enumerate(whole)})
        if key not in self._rules:
            name = self.names.name(stem)
            params = tuple(f"{name}.{iname.strip(BOUND).split()[0]}" for iname in inames)
            body = renamed(body, dict(zip(inames, map(Var, params), strict=True)))
            self._rules[key] = name, params, body
        name, params, body = self._rules[key]
        return Rule(name, params, tuple(map(Var, inames)), body)


def _in_groups(fusion: Fusion, iname: str, count: int, group: Affine) -> Fusion:
    """Where the terms' operands depend only on a row's group, they say so."""
    shared = replacer({(variable(iname) // count).expr: group.expr})
    terms = {TERM, *(fusion.maximum.inames if fusion.maximum else ())}
    rewrite = rewriter(lambda e: shared(e) if isinstance(e, Access) and e.names & terms else e)
    maximum = fusion.maximum and rewrite(fusion.maximum)
    assert maximum is None or isinstance(maximum, Reduce)
    return replace(
        fusion,
        maximum=maximum,
        totals=tuple(total.rewritten(rewrite) for total in fusion.totals),
        row_domain=(*fusion.row_domain, count * group + count - 1 - variable(iname)),
    )


def _without(system: Constraints, inames: set[str]) -> Constraints:
    return project(system, lambda atom: inames.isdisjoint(atom.names))


def _ranges(loops: Loops) -> Constraints:
    return tuple(c for iname, length in loops.items() for c in within(variable(iname), 0, length))
