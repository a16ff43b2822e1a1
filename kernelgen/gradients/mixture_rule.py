"""The gradient of a mixture, which computes its weights again instead of storing them.

With weights `p` and the seed `g`, a score's gradient is `p*(sum(e, g*column) - sum(e, g*result))`.
One pass over the rows takes that to their factors, and one over the terms to theirs. Each is a
chain of products that `fuse_reductions` can tile. The ordinary rules go on from the factors.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import starmap
from typing import NamedTuple

from kernelgen.analysis.ranges import implies, project
from kernelgen.frontend.assembly import rebuilt, unscheduled
from kernelgen.gradients.activity import find_varied
from kernelgen.gradients.blocks import in_loops, over_box
from kernelgen.gradients.derivatives import find_shares, find_sources
from kernelgen.gradients.gathers import loop_domains, only_if
from kernelgen.gradients.mixtures import Mixture, find_mixture
from kernelgen.gradients.paths import is_mask
from kernelgen.gradients.signatures import certain_dtypes
from kernelgen.ir import source
from kernelgen.ir.affine import Affine, Constraints, condition_of, variable, within_shape
from kernelgen.ir.dtypes import HALVES, strong, widened
from kernelgen.ir.expr import (
    Access,
    Const,
    Expr,
    Op,
    Reduce,
    Var,
    array_renamer,
    nodes_of,
    replacer,
    rewriter,
)
from kernelgen.ir.kernel import Kernel, Namer
from kernelgen.ir.variable import ArrayArgument, Size, UserTemporary, Variable
from kernelgen.transforms.one_pass.closed_forms import BOUND, Types, renamed
from kernelgen.transforms.one_pass.totals import TERM, TOP, product_of

Loops = Mapping[str, Affine]
ReverseMode = Callable[[Kernel, Mapping[str, str], Mapping[str, str]], Kernel]


class _Leaf(NamedTuple):
    """An operand of the mixture, whose gradient is `value` for each iteration of `loops`."""

    operand: Expr
    loops: Loops
    value: Expr


class MixtureRule:
    """`names` has the names that are taken. `variables` collects those that the blocks need."""

    def __init__(
        self, knl: Kernel, mixture: Mixture, types: Types, names: Namer, saves: bool
    ) -> None:
        self.knl, self.mixture, self.types, self.names = knl, mixture, types, names
        self.dtype = widened(strong(str(types(mixture.total.written))))
        assigned = {node.target.array for node in source.assignments(mixture.before)}
        self.earlier = [t for t in knl.source.temporaries if t.name in assigned]
        self.variables: list[Variable] = [*self.earlier]
        self.saves = saves
        """Whether the gradient takes the result, the rows' maxima and their scales as arguments."""
        self.top, self.inverse = (
            self.array(stem, mixture.rows) for stem in ("row_max", "row_scale")
        )
        if saves:
            self.variables[-2:] = (
                ArrayArgument(v.name, v.dtype, v.shape) for v in self.variables[-2:]
            )
        ((self.own, self.width),) = mixture.total.extents.items()
        self._ids = Namer(node.id for node in source.assignments(mixture.before))

    # Statements

    def array(self, stem: str, loops: Loops, dtype: str | None = None) -> Access:
        name = self.names.name(stem)
        self.variables.append(UserTemporary(name, dtype or self.dtype, tuple(loops.values())))
        return Access(name, tuple(map(Var, loops)))

    def assign(self, target: Access, value: Expr) -> source.Node:
        return source.Assign(target, value, self.mixture.line, self._ids.name(target.array))

    def nest(self, loops: Loops, *body: source.Node) -> source.Block:
        return over_box(list(loops), list(loops.values()), body)

    def with_own_names(self, block: source.Block) -> source.Block:
        """The block, with loops that no other has."""
        reductions = nodes_of(Reduce, *source.expressions_in(block))
        loops = [node.iname for node in source.nodes(block) if isinstance(node, source.For)]
        loops += (iname for reduction in reductions for iname in reduction.inames)
        stems = {i: "j" if i == TERM else i.strip(BOUND + "_") for i in dict.fromkeys(loops)}
        new = {iname: self.names.name(stem) for iname, stem in stems.items()}
        return source.with_loops_renamed(block, new)

    def along(self, iname: str) -> Expr:
        """The domain of a loop over a row's terms, or over a term's rows."""
        mixture = self.mixture
        ends = _box({iname: mixture.rows[iname]}) if iname != TERM else ()
        return condition_of(mixture.domain + ends)

    def total(self, iname: str, term: Expr) -> Reduce:
        return Reduce("sum", (iname,), (self.along(iname),), term)

    # Values

    def _exponential(self, score: Expr, top: Expr, name: str = "exp") -> Expr:
        gap, rate = Op("subtract", (score, top)), self.mixture.total.rate
        return Op(name, (gap if rate == 1 else Op("multiply", (Const(rate), gap)),))

    def _kept(self, value: Expr) -> Expr:
        """Times the weights' other factors, such as a dropout's."""
        return product_of([(value, 1), *self.mixture.total.weights]) or value

    def _forward(self, target: Access) -> source.Block:
        """Writes the result to `target`, and each row's maximum and the inverse of its sum."""
        mixture = self.mixture
        score = self.array("score", {TERM: mixture.terms})
        scores = source.For(
            TERM, self.along(TERM), (self.assign(score, mixture.score),), mixture.line
        )
        weight = self._kept(Op("multiply", (self._exponential(score, self.top), self.inverse)))
        if mixture.total.rounding:
            weight = Op("cast", (weight,), mixture.total.rounding)
        result = self.total(TERM, Op("multiply", (weight, mixture.column)))
        maximum = Reduce("max", (TERM,), (self.along(TERM),), score)
        whole: Expr = self.total(TERM, self._exponential(score, self.top))
        if mixture.sink:
            whole = Op("add", (whole, self._exponential(mixture.sink, self.top)))
        body = (
            scores,
            self.assign(self.top, replacer({TOP: maximum})(mixture.total.reference)),
            self.assign(self.inverse, Op("divide", (Const(1), whole))),
            *self.nest({self.own: self.width}, self.assign(target, result)),
        )
        return self.with_own_names(self.nest(mixture.rows, *body))

    @property
    def saved(self) -> tuple[str, ...]:
        return self.mixture.target.array, self.top.array, self.inverse.array

    def forward_kernel(self) -> Kernel:
        """The kernel, with the rows' maxima and scales as further outputs."""
        knl, known = self.knl, len(self.variables)
        block = (*self.mixture.start, *self._forward(self.mixture.target))
        variables, self.variables = self.variables, self.variables[:known]
        forward = rebuilt(knl.name, block, (*knl.args, *variables), knl.assumptions)
        return forward.with_dtypes({self.saved[0]: strong(self.types.dtypes[self.saved[0]])})

    def gradient(
        self, seed: str, gradients: Mapping[str, Variable], ordinary: ReverseMode
    ) -> source.Block:
        mixture, result, block = self.mixture, self.mixture.target, self.mixture.before
        if not self.saves:
            dtype = strong(self.types.dtypes[result.array])
            result = self.array("result", {**mixture.rows, self.own: self.width}, dtype)
            block += self._forward(result)
        return block + self._backward(result, seed, gradients, ordinary)

    def _backward(
        self, result: Access, seed: str, gradients: Mapping[str, Variable], ordinary: ReverseMode
    ) -> source.Block:
        mixture, own = self.mixture, BOUND + self.own + "_seed"
        self.types.dtypes[seed] = self.types.dtypes[mixture.target.array]
        given = Access(seed, mixture.target.index)
        # Rows of whole 16 bytes can be fetched by a copy engine, whatever the length.
        padded = {**mixture.rows, mixture.row: (mixture.rows[mixture.row] + 3) // 4 * 4}
        top, inverse, offset = (self.array(f"row_{s}", padded) for s in ("top", "share", "offset"))

        def seeded(factor: Expr) -> Expr:
            term = renamed(Op("multiply", (given, factor)), {self.own: Var(own)})
            return Reduce("sum", (own,), (_domain(own, self.width),), term)

        weight = Op("multiply", (self._exponential(mixture.score, top, "decay"), inverse))
        change = Op(
            "multiply", (weight, Op("subtract", (self._kept(seeded(mixture.column)), offset)))
        )
        if mixture.total.rate != 1:
            change = Op("multiply", (change, Const(mixture.total.rate)))
        passes = _Passes(self, gradients)
        passes.add_product(
            mixture.row, self._kept(weight), given, mixture.column, {self.own: self.width}
        )
        passes.add_shares(mixture.score, change)
        if gate := product_of(mixture.total.weights):
            passes.add_shares(gate, Op("multiply", (weight, seeded(mixture.column))))
        if mixture.sink:
            share = Op("multiply", (self._exponential(mixture.sink, top), inverse))
            loss = Op("negative", (Op("multiply", (share, offset)),))
            passes.leaves[None].append(_Leaf(mixture.sink, mixture.rows, loss))
        values = {offset: seeded(result), top: self.top, inverse: self.inverse}
        offsets = self.nest(mixture.rows, *starmap(self.assign, values.items()))
        return (*self.with_own_names(offsets), *passes.block(ordinary))


def find_rule(
    knl: Kernel, results: Mapping[str, str], seeds: Mapping[str, str], saves: bool = False
) -> MixtureRule | None:
    """The rule for the kernel, if it is a mixture. The names are those of `reverse_mode`."""
    reductions = nodes_of(Reduce, *source.expressions_in(knl.source.body))
    if not any(node.op == "max" for node in reductions) or not results.keys().isdisjoint(seeds):
        return None
    knl = unscheduled(knl)
    types, names = Types(certain_dtypes(knl)), knl.namer()
    names.taken.update(results.values(), seeds.values())
    mixture = find_mixture(knl, types)
    return MixtureRule(knl, mixture, types, names, saves) if mixture else None


class _Passes:
    """Collects the work of the pass over each row's terms, and of that over each term's rows."""

    def __init__(self, rule: MixtureRule, gradients: Mapping[str, Variable]) -> None:
        self.rule, self.mixture, self.gradients = rule, rule.mixture, gradients
        mixture = rule.mixture
        others = {iname: n for iname, n in mixture.rows.items() if iname != mixture.row}
        self.outer: dict[str, Loops] = {
            TERM: mixture.rows,
            mixture.row: others | {TERM: mixture.terms},
        }
        """By the loop that a pass sums over."""
        self.steps: dict[str, list[source.Node]] = {iname: [] for iname in self.outer}
        self.copies: list[source.Node] = []
        self.leaves: dict[str | None, list[_Leaf]] = {None: [], TERM: [], mixture.row: []}
        self.read_before = {
            name for e in source.expressions_in(mixture.before) for name in e.arrays
        }
        self.active = find_varied(mixture.before, gradients, {})

    def _active(self, expr: Expr) -> list[str]:
        return sorted(find_sources(expr).intersection(self.active))

    def add_product(
        self,
        iname: str,
        weight: Expr,
        factor: Expr,
        operand: Expr,
        own: Loops,
        is_masked: bool = False,
    ) -> None:
        """`operand` gets `sum(iname, weight*factor)`, which tensor cores may round `weight` for."""
        rule = self.rule
        if not self._active(operand):
            return
        cell, dtype = self._stored(iname, weight), rule.types(operand)
        is_narrow = dtype in HALVES and any(
            rule.types.dtypes[name] == dtype for name in factor.arrays
        )
        if is_masked:
            factor = self._finite(factor, own)
        rounded = Op("cast", (cell,), dtype) if is_narrow else cell
        value = rule.total(iname, Op("multiply", (rounded, factor)))
        self.leaves[iname].append(_Leaf(operand, {**self.outer[iname], **own}, value))

    def _stored(self, iname: str, weight: Expr) -> Access:
        """Sums that read their weights from a pass's own loop are fused with it."""
        extent = self.mixture.terms if iname == TERM else self.mixture.rows[iname]
        cell = self.rule.array("weight", {iname: extent})
        self.steps[iname].append(self.rule.assign(cell, weight))
        return cell

    def _finite(self, factor: Expr, own: Loops) -> Access:
        """A copy with zeros for NaNs and infinities, which a pass can fetch as it is."""
        rule, mixture = self.rule, self.mixture
        every = {**mixture.rows, TERM: mixture.terms, **own}
        loops = {iname: extent for iname, extent in every.items() if iname in factor.names}
        cell = rule.array("finite", loops, strong(str(rule.types(factor))))
        copy = rule.assign(cell, only_if([Op("isfinite", (factor,))], factor))
        self.copies += self._where_needed(loops, copy)
        return cell

    def _where_needed(self, loops: Loops, node: source.Node) -> source.Block:
        domains = loop_domains(list(loops), self._where_used(loops))
        return self.rule.with_own_names(in_loops(list(loops), domains, (node,)))

    def add_shares(self, expr: Expr, change: Expr) -> None:
        """Spread the gradient of a term's score or factor over what that is computed from."""
        mixture = self.mixture
        products = {Access(f"%product {at}"): each for at, each in enumerate(mixture.products)}
        expr = replacer({each.node: stand_in for stand_in, each in products.items()})(expr)
        seed = Access("%seed")
        restore = replacer({seed: change} | {stand_in: p.node for stand_in, p in products.items()})
        active = [*self.active, *(stand_in.array for stand_in in products)]
        for read, conditions, value in find_shares(expr, seed, active):
            share = restore(only_if(conditions, value))
            if product := products.get(read):
                depth = product.node.inames[0] + "_own"
                left, right = (
                    renamed(e, {product.node.inames[0]: Var(depth)}) for e in product[2:]
                )
                # A mask may hide values that are not finite. Any other makes its weights NaN.
                is_masked = any(test.arrays and is_mask(test, self.active) for test in conditions)
                for iname, factor, operand in ((TERM, right, left), (mixture.row, left, right)):
                    own = {depth: product.extent}
                    self.add_product(iname, share, factor, operand, own, is_masked)
            elif over := next((i for i in self.outer if i not in read.names), None):
                value = self.rule.total(over, self._stored(over, share))
                self.leaves[over].append(_Leaf(read, self.outer[over], value))
            else:
                self.leaves[None].append(_Leaf(read, {**mixture.rows, TERM: mixture.terms}, share))

    def block(self, ordinary: ReverseMode) -> Iterator[source.Node]:
        rule, leaves = self.rule, [leaf for own in self.leaves.values() for leaf in own]
        pending, written = [*self.leaves[None]], set()
        yield from self.copies
        for iname, outer in self.outer.items():
            body: list[source.Node] = []
            if steps := tuple(self.steps[iname]):
                body.append(source.For(iname, rule.along(iname), steps, self.mixture.line))
            for leaf in self.leaves[iname]:
                if target := self._own_gradient(leaf, leaves):
                    written.update(self._active(leaf.operand))
                else:
                    target = rule.array("part", leaf.loops)
                    pending.append(leaf._replace(value=target))
                own = {name: extent for name, extent in leaf.loops.items() if name not in outer}
                body += rule.nest(own, rule.assign(target, leaf.value))
            yield from rule.with_own_names(rule.nest(outer, *body)) if body else ()
        if rest := {name: g.name for name, g in self.gradients.items() if name not in written}:
            yield from self._by_ordinary_rules(pending, rest, ordinary)

    def _own_gradient(self, leaf: _Leaf, leaves: list[_Leaf]) -> Access | None:
        """The argument's, if the leaf is each of its elements once, and its only use."""
        read = leaf.operand
        if not isinstance(read, Access) or read.array in self.read_before:
            return None
        extents = dict(zip(read.index, self.rule.knl.named[read.array].shape, strict=True))
        is_whole = len(extents) == len(read.index) and extents == {
            Var(iname): extent for iname, extent in leaf.loops.items()
        }
        is_only = sum(read.array in other.operand.arrays for other in leaves) == 1
        return Access(self.gradients[read.array].name, read.index) if is_whole and is_only else None

    def _by_ordinary_rules(
        self, leaves: list[_Leaf], results: Mapping[str, str], ordinary: ReverseMode
    ) -> source.Block:
        """The gradient of a kernel that writes the operands out, seeded with the leaves' values."""
        rule, mixture, knl = self.rule, self.mixture, self.rule.knl
        block, outputs, values = [*mixture.before], [], {}
        for operand, loops, value in leaves:
            output = ArrayArgument(rule.names.name("operand"), rule.dtype, tuple(loops.values()))
            copy = rule.assign(Access(output.name, tuple(map(Var, loops))), operand)
            block += self._where_needed(loops, copy)
            outputs.append(output)
            values[output.name] = rule.names.name(f"d_{output.name}"), list(loops), value
        inputs = (
            Size(a.name) if a.name in knl.sizes else a
            for a in knl.args
            if a.name not in knl.written
        )
        operands = rebuilt(
            knl.name,
            tuple(block),
            (*inputs, *outputs, *rule.earlier),
            (*knl.assumptions, *(condition_of([fact]) for fact in knl.facts)),
        )
        gradient = ordinary(
            operands, results, {name: seed for name, (seed, _, _) in values.items()}
        )
        seeds = {seed: (loops, value) for seed, loops, value in values.values()}

        def with_value(node: Expr) -> Expr:
            if not (isinstance(node, Access) and node.array in seeds):
                return node
            loops, value = seeds[node.array]
            return renamed(value, dict(zip(loops, node.index, strict=True)))

        new = {each.name: rule.names.name(each.name) for each in gradient.source.temporaries}
        rule.variables += (replace(t, name=new[t.name]) for t in gradient.source.temporaries)
        body = rule.with_own_names(source.rewritten(gradient.source.body, array_renamer(new)))
        return rule.with_own_names(source.rewritten(body, rewriter(with_value)))

    def _where_used(self, loops: Loops) -> Constraints:
        """The iterations of an operand's loops that some term has a use for."""
        hidden, ends = {TERM, *self.mixture.rows} - loops.keys(), _box(loops)
        points = _box(self.mixture.rows) + self.mixture.domain
        used = project(points, lambda atom: hidden.isdisjoint(atom.names))
        return ends + tuple(c for c in used if not implies(self.rule.knl.facts + ends, c))


def _domain(iname: str, extent: Affine) -> Expr:
    return condition_of(_box({iname: extent}))


def _box(loops: Loops) -> Constraints:
    return within_shape([variable(iname) for iname in loops], list(loops.values()))
