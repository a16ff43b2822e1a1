"""Writing the one pass as a source: a loop over tiles of terms, which keeps running totals."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from kernelgen.analysis.ranges import implies, pruned, solved_for
from kernelgen.frontend.builder import between
from kernelgen.ir import source
from kernelgen.ir.affine import Affine, Constraints, condition_of, constant, equal, variable
from kernelgen.ir.dtypes import kind, strong, widened
from kernelgen.ir.expr import (
    Access,
    Const,
    Expr,
    Op,
    Reduce,
    Var,
    is_op,
    lazy_children,
    walk,
    walk_lazily,
)
from kernelgen.transforms.one_pass.closed_forms import Types, renamed
from kernelgen.transforms.one_pass.decays import LEAST, Decays
from kernelgen.transforms.one_pass.tiles import Loops, Tiles
from kernelgen.transforms.one_pass.totals import (
    TERM,
    TOP,
    Factor,
    Maximum,
    Total,
    factors_in,
    is_unfinished,
    maximum_of,
    product_of,
    unwidened,
)


class _Product(NamedTuple):
    """A sum of a row's factor times a term's, and the factors that stay outside it."""

    node: Reduce
    left: Expr
    right: Expr
    outside: list[Factor]


def _parts_of(factor: Expr) -> Iterator[Expr]:
    yield factor
    if is_op(factor, "multiply", "cast"):
        yield from (part for operand in factor.args for part in _parts_of(operand))


def _is_index_ratio(expr: Expr) -> bool:
    return is_op(expr, "divide") and TERM in expr.names and all(e.is_index for e in expr.children)


class PassWriter:
    """`roundings` has the narrow dtype of some totals' weights, by their results."""

    def __init__(self, tiles: Tiles, types: Types, roundings: Mapping[Access, str]) -> None:
        self.tiles, self.fusion, self.types = tiles, tiles.fusion, types
        self.roundings = roundings
        # A mask that reads data would make the loop's length data too, which TMA cannot follow.
        by_data = types if tiles.piece else None
        self.maximum = maximum_of(self.fusion.maximum, by_data) if self.fusion.maximum else None
        all_decay = all(total.rate for total in self.fusion.totals)
        self.unmasked = self.maximum.unmasked if self.maximum and all_decay else ()
        """Terms outside this add nothing."""
        self.decays = Decays(tiles, bool(roundings), None)
        self._held: dict[Expr, Expr] = {}
        self._masks: dict[Expr, set[Affine]] = {}
        """The tiles of weights, each with the domain outside which it is zero."""
        self._top: Access | None = None
        self._sums: dict[Access, Access] = {}

    def block(self) -> source.Block:
        tiles, line = self.tiles, self.tiles.line
        rows = [tiles.outer.get(iname, iname) for iname in self.fusion.rows]
        rows += (tiles.outer[iname] for iname in tiles.extents if iname in tiles.outer)
        row_domains, in_row = tiles.open_loops(rows, tiles.row_domain), tiles.known
        visited = self.fusion.domain + self.unmasked + tiles.row_domain
        ((iname, domain),) = tiles.open_loops([tiles.outer[TERM]], visited).items()
        self._write_step()
        body = [*tiles.start, source.For(iname, domain, tuple(tiles.step), line)]
        tiles.known = in_row
        body += self._mend_masked_products()
        block = (*(self._merged(body) if tiles.piece else body), *self._finish())
        for iname, domain in reversed(row_domains.items()):
            block = (source.For(iname, domain, block, line),)
        return block

    # The work on one tile

    def _write_step(self) -> None:
        tiles, decays = self.tiles, self._write_maximum(self.maximum) if self.maximum else {}
        # Tensor cores run best in long stretches: all the inner products first, the others last.
        for node in self._sure_reductions():
            self._with_held(node)
        self._hold_shared_weights()
        totals = sorted(self.fusion.totals, key=lambda total: bool(total.columns))
        weights = [self._weight_of(t, decays[t.rate][1] if t.rate else None) for t in totals]
        updates: list[source.Node] = []
        for total, weight in zip(totals, weights, strict=True):
            # Like numpy's, a long sum should lose no digits. One number a row can afford float64.
            zero = Const(0.0, None if self.roundings or total.columns else "float64")
            loops = tiles.own_loops(total.extents)
            cell = self._sums[total.result] = tiles.define(
                "running_sum", loops, zero, at_start=True
            )
            old_part = Op("multiply", (decays[total.rate][0], cell)) if total.rate else cell
            added = Op("add", (old_part, self._tile_sum(total, weight)))
            update = tiles.nest(loops, cell, added, typed_like=total.written)
            (updates if total.columns else tiles.step).append(update)
        tiles.step += updates

    def _sure_reductions(self) -> Iterator[Reduce]:
        """Those of the weights that lie under no test, nor in a maximum's score."""
        weights = [] if self.maximum else [f for t in self.fusion.totals for f, _ in t.weights]
        for node, under in walk_lazily(*((factor, ()) for factor in weights)):
            if isinstance(node, Reduce) and not under:
                yield node

    def _hold_shared_weights(self) -> None:
        """What the weights of several totals have as a factor is computed once."""
        totals = [
            total for total in self.fusion.totals if set(total.domain) == set(self.fusion.domain)
        ]
        parts = ({part for factor, _ in t.weights for part in _parts_of(factor)} for t in totals)
        counts = Counter(part for own in parts for part in own)
        shared = [part for part, count in counts.items() if count > 1 and is_op(part, "multiply")]
        if shared and (largest := max(shared, key=lambda part: (part.size, str(part)))).kinds:
            self._held[largest] = self._masked_weight(largest, self.fusion.domain + self.unmasked)

    def _masked_weight(self, value: Expr, domain: Constraints) -> Access:
        held = self._with_held(value)
        if self._masks.get(held) != set(domain):
            held = self.tiles.masked("weight", held, domain, Const(0))
            self._masks[held] = set(domain)
        assert isinstance(held, Access)
        return held

    def _write_maximum(self, maximum: Maximum) -> dict[float, tuple[Access, Access]]:
        """Returns for each rate the factor that rescales the totals, and the tile's weights."""
        tiles = self.tiles
        value = maximum.score_if_unmasked if self.unmasked else maximum.score
        dtype = (known := self.types(value)) and widened(strong(known))
        unscaled = self._without_scale(value) if self.roundings and dtype == "float32" else None
        value = unscaled or self._with_held(value)
        score, decays = (
            tiles.masked("score", value, maximum.domain + self.unmasked, LEAST),
            self.decays,
        )
        self._held[maximum.score] = decays.in_full(score)
        top = self._top = tiles.define("running_max", tiles.rows, LEAST, at_start=True)
        old = tiles.define("old_shift", tiles.rows, decays.level(top))
        raised = Op("maximum", (top, tiles.reduction("max", tiles.terms, score)))
        tiles.step.append(tiles.nest(tiles.rows, top, raised))
        shift = tiles.define("shift", tiles.rows, decays.shift(top))
        return {
            rate: (
                tiles.define("rescale", tiles.rows, decays.decay(rate, old, shift)),
                decays.weights(rate, score, shift, dtype),
            )
            for rate in dict.fromkeys(total.rate for total in self.fusion.totals if total.rate)
        }

    def _without_scale(self, score: Expr) -> Expr | None:
        """If it is a product times a scale, the product alone. The scale becomes the decays' unit.

        That spares each score a multiplication. The scale's sign goes into the rows' factor.
        """
        factors = list(factors_in(unwidened(score, self.types), self.types))
        varying = [each for each in factors if not each[0].names.isdisjoint(self.tiles.inner)]
        if len(varying) != 1 or varying[0][1] != 1:
            return None
        ((node, _),) = varying
        node = unwidened(node, self.types)
        if not (isinstance(node, Reduce) and (product := self._as_product(node))):
            return None
        scale = product_of([*(each for each in factors if each not in varying), *product.outside])
        if not scale or not scale.names.isdisjoint(self.tiles.inner) or Reduce in scale.kinds:
            return None
        if widened(strong(str(self.types(node)))) != "float32":
            return None
        is_zero, is_positive = (Op(test, (scale, Const(0))) for test in ("equal", "greater"))
        sign = Op("where", (is_positive, Const(1), Op("where", (is_zero, Const(0), Const(-1)))))
        size = Op("cast", (Op("where", (is_zero, Const(1), Op("absolute", (scale,)))),), "float32")
        # Pieces are merged in another launch, which has no use for their variables.
        unit = size if self.tiles.piece else self.tiles.define("unit", {}, size, at_start=True)
        self.decays = Decays(self.tiles, True, unit)
        signed = product._replace(left=Op("multiply", (product.left, sign)))
        return Op("cast", (self._write_product(signed),), "float32")

    def _with_held(self, expr: Expr, is_sure: bool = True) -> Expr:
        """`expr` in terms of the tile's scores and products, which are computed if they are new."""
        if expr not in self._held and isinstance(expr, Reduce):
            subscripts = (s for e in walk(expr) if isinstance(e, Access) for s in e.index)
            can_be_early = is_sure or all(subscript.is_index for subscript in subscripts)
            if can_be_early and (product := self._as_product(expr)):
                cell = self._write_product(product)
                self._held[expr] = product_of([(cell, 1), *product.outside]) or cell
        if expr not in self._held and is_sure and self.roundings and not self.tiles.piece:
            self._hold_vector(expr)
        if expr in self._held or not isinstance(expr, Op):
            return self._held.get(expr, expr)
        parts = [self._with_held(e, is_sure and not under) for e, under in lazy_children(expr)]
        dtype = self.roundings and self.types(expr)
        if dtype and widened(dtype) == "float32" and is_op(expr, "add", "subtract", "multiply"):
            # A quotient of loop indices would be taken in float64, just to be rounded here.
            parts = [self._by_inverse(part) if _is_index_ratio(part) else part for part in parts]
        if dtype and widened(dtype) == "float32" and expr.name == "divide" and TERM in expr.names:
            return self._by_inverse(expr.rebuild(tuple(parts)))
        return expr.rebuild(tuple(parts))

    def _hold_vector(self, read: Expr) -> None:
        """A row's own number is read once. A term's goes through a rule, which can be staged."""
        tiles, along = self.tiles, read.names.intersection(self.tiles.inner)
        if isinstance(read, Access) and len(along) == 1 and all(s.is_index for s in read.index):
            if kind(self.types(read) or "bool") in "fiu":
                rule = self._held[read] = tiles.padded(read, self.fusion.domain + self.unmasked)
                if TERM not in along:
                    self._held[read] = tiles.define("row_value", tiles.rows, rule, at_start=True)

    def _by_inverse(self, quotient: Expr) -> Expr:
        """Narrow weights hide the second rounding, and a division takes ten times as long."""
        dividend, divisor = quotient.children
        if not divisor.names.isdisjoint((TERM, *self.tiles.terms)):
            return quotient
        inverse = Op("divide", (Const(1.0, "float32"), Op("cast", (divisor,), "float32")))
        return Op("multiply", (Op("cast", (dividend,), "float32"), inverse))

    def _as_product(self, node: Reduce) -> _Product | None:
        tiled = self.tiles.inner.keys()
        if node.op != "sum" or TERM not in node.names or any(d.names & tiled for d in node.domains):
            return None
        factors = list(factors_in(node.body, self.types))
        if len(factors) == 1 and is_op(node.body, "multiply"):
            factors = [(operand, 1) for operand in node.body.args]
        inside = [each for each in factors if not each[0].names.isdisjoint(node.inames)]
        if len(factors) > 2 and (term := product_of(inside)):
            dtypes = {widened(strong(str(self.types(e)))) for e in (term, node.body)}
            inside = inside if len(dtypes) == 1 else factors
        left = product_of(each for each in inside if TERM not in each[0].names)
        right = product_of(each for each in inside if TERM in each[0].names)
        if not (left and right and right.names & tiled == {TERM}):
            return None
        if self.roundings:
            # A product of narrow floats is computed in float32 anyway.
            left, right = unwidened(left, self.types), unwidened(right, self.types)
        return _Product(node, left, right, [each for each in factors if each not in inside])

    def _write_product(self, product: _Product) -> Access:
        domain = self.fusion.domain + self.unmasked
        return self.tiles.product(product.node, (product.left, product.right), domain)

    def _weight_of(self, total: Total, decay: Access | None) -> Access:
        is_shorter = not all(implies(self.fusion.domain + self.unmasked, c) for c in total.domain)
        if decay and not (total.weights or is_shorter):
            return decay
        value = product_of([*([(decay, 1)] if decay else []), *total.weights]) or Const(1)
        return self._masked_weight(value, total.domain + self.unmasked)

    def _tile_sum(self, total: Total, weight: Access) -> Expr:
        tiles, domain = self.tiles, total.domain + self.unmasked
        if not (column := product_of(total.columns)):
            return tiles.reduction("sum", tiles.terms, weight)
        if dtype := self.roundings.get(total.result):
            weight = tiles.define("factor", tiles.terms, Op("cast", (weight,), dtype))
        term = renamed(Op("multiply", (weight, tiles.padded(column, domain))), tiles.values)
        iname = tiles.names.name(f"{tiles.tiling.iname}_term")
        term = renamed(term, {tiles.inner[TERM]: Var(iname)})
        return tiles.reduction("sum", {iname: constant(tiles.tiling.lengths[TERM])}, term)

    # After the tiles

    def _merged(self, body: list[source.Node]) -> list[source.Node]:
        """Each piece keeps its running values, and the same algebra then combines those."""
        tiles, decays, after = self.tiles, self.decays, []
        edges = self.fusion.row_domain
        ((piece, count),) = tiles.piece.items()
        merging = {tiles.names.name(f"{tiles.tiling.iname}_merged"): count}

        def from_each_piece(stem: str, loops: Loops, cell: Access) -> Access:
            kept = tiles.cell(stem, {piece: count, **loops})
            body.append(tiles.nest(loops, kept, cell, edges))
            return Access(kept.array, (Var(min(merging)), *cell.index))

        if top := self._top:
            tops = from_each_piece("piece_max", tiles.rows, top)
            top = self._top = tiles.cell("merged_max", tiles.rows)
            after.append(tiles.nest(tiles.rows, top, tiles.reduction("max", merging, tops), edges))
        for total in self.fusion.totals:
            loops = tiles.own_loops(total.extents)
            term: Expr = from_each_piece("piece_sum", loops, self._sums[total.result])
            if total.rate and top:
                rescale = decays.decay(total.rate, decays.level(tops), decays.shift(top))
                term = Op("multiply", (rescale, term))
            cell = self._sums[total.result] = tiles.cell("merged_sum", loops)
            after.append(tiles.nest(loops, cell, tiles.reduction("sum", merging, term), edges))
        domain = between(Const(0), piece, count.expr)
        return [source.For(piece, domain, tuple(body), tiles.line), *after]

    def _mend_masked_products(self) -> Iterator[source.Node]:
        """Where a mask cuts through a tile, a product meets factors that are no terms of a row.

        Their weights are 0, which only hides finite numbers. So rows whose sums have come out with
        a NaN among them are summed again, term by term.
        """
        tiles, rows = self.tiles, set(self.fusion.rows).intersection(self.tiles.inner)
        for total in self.fusion.totals:
            if total.columns and any(TERM in c.names and c.names & rows for c in total.domain):
                loops, probe = tiles.own_loops(total.extents), tiles.cell("probe", {})
                domains = tuple(between(Const(0), iname, n.expr) for iname, n in loops.items())
                everything = Reduce("sum", tuple(loops), domains, self._sums[total.result])
                yield tiles.nest({}, probe, everything)
                is_nan = Op("not_equal", (probe, probe))
                yield source.If(is_nan, tuple(self._term_by_term(total)), (), tiles.line)

    def _term_by_term(self, total: Total) -> Iterator[source.Node]:
        tiles, cell, factors = self.tiles, self._sums[total.result], list(total.weights)
        iname, loops = (
            tiles.names.name(f"{tiles.tiling.iname}_again"),
            tiles.own_loops(total.extents),
        )
        if total.rate and self.maximum and self._top:
            shift = self.decays.in_full(self.decays.shift(self._top))
            gap = Op("minimum", (Op("subtract", (self.maximum.score, shift)), Const(0)))
            factors.insert(0, (Op("exp", (Op("multiply", (Const(total.rate), gap)),)), 1))
        value, weight = product_of(factors) or Const(1), tiles.cell("weight", {})
        if dtype := self.roundings.get(total.result):
            value = Op("cast", (value,), dtype)
        added: Expr = Op("add", (cell, product_of([(weight, 1), *total.columns]) or weight))
        value, added, domain = (
            renamed(each, {TERM: Var(iname)}) for each in (value, added, condition_of(total.domain))
        )
        own = {name: length for name, length in loops.items() if name not in tiles.rows}
        step: source.Block = (
            tiles.nest({}, weight, value),
            tiles.nest(own, cell, added, tiles.own_edges, total.written),
        )
        for piece, count in tiles.piece.items():
            tile = variable(iname) // tiles.tiling.lengths[TERM]
            step = (
                source.If(
                    condition_of(equal(tile % count.const, variable(piece))), step, (), tiles.line
                ),
            )
        terms = source.For(iname, renamed(domain, tiles.values), step, tiles.line)
        yield tiles.nest(loops, cell, Const(0.0))
        yield tiles.around(tiles.rows, terms, self.fusion.row_domain)

    def _finish(self) -> Iterator[source.Node]:
        tiles, top, edges = self.tiles, self._top, self.fusion.row_domain
        results: dict[Expr, Expr] = {}
        if top:
            results[TOP] = Op("stored", (self.decays.in_full(top),))

        def finished(expr: Expr) -> Expr:
            if expr in results or not is_unfinished(expr):
                return results.get(expr, expr)
            return expr.rebuild(tuple(map(finished, expr.children)))

        for total in self.fusion.totals:
            later = [(finished(factor), power) for factor, power in total.later]
            if total.rate and top:
                # Where all terms are masked, this is NaN just if the source's exponents are.
                level = Op("stored", (self.decays.in_full(self.decays.level(top)),))
                gap = Op("subtract", (level, finished(total.reference)))
                exponent = gap if total.rate == 1 else Op("multiply", (Const(total.rate), gap))
                later.insert(0, (Op("exp", (exponent,)), 1))
            own = {*total.extents, *(tiles.inner.get(iname, iname) for iname in total.extents)}
            if in_row := product_of(each for each in later if own.isdisjoint(each[0].names)):
                scale = tiles.cell("final_scale", tiles.rows)
                yield tiles.nest(tiles.rows, scale, in_row, edges)
                later = [(scale, 1), *(each for each in later if each[0].names & own)]
            value = product_of([(cell := self._sums[total.result], 1), *later]) or cell
            if has_terms := self._has_terms(total):
                value = Op("where", (condition_of(has_terms), value, Const(0)))
            if not total.extents:
                cell = tiles.cell("finished_sum", tiles.rows)
                yield tiles.nest(tiles.rows, cell, value, edges, total.written)
            results[total.result] = value if total.extents else cell
        for member in self.fusion.members:
            tiles.line = member.assignment.line
            loops, value = tiles.own_loops(member.extents), finished(member.value)
            yield tiles.nest(loops, member.target, value, tiles.row_domain, member.closed_form)

    def _has_terms(self, total: Total) -> Constraints:
        """What it takes, beyond what is known. A sum of nothing is 0, whatever its factors are."""
        lowers, uppers = solved_for(tuple(c for c in total.domain if TERM in c.names), TERM)
        others = (c for c in total.domain if TERM not in c.names)
        tests = (*others, *(upper - lower for lower in lowers for upper in uppers))
        return pruned(tests, self.fusion.around + self.fusion.row_domain)
