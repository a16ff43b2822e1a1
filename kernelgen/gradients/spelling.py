"""A program in the few forms that a sweep has to know.

Reductions that have a derivative become loops over scalars. A condition or a bound that may change
is stored first, so that it can be read again on the way back.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from kernelgen.analysis.ranges import implies, solved_for
from kernelgen.analysis.types import Typer
from kernelgen.gradients.blocks import (
    Workspace,
    add_to,
    assign,
    in_loops,
    inside,
    when,
    written_in,
)
from kernelgen.gradients.derivatives import fill, find_sources
from kernelgen.gradients.gathers import Outside, only_if
from kernelgen.ir import source
from kernelgen.ir.affine import affine, condition_of, split_convex, substitution, variable
from kernelgen.ir.dtypes import WEAK, item_types
from kernelgen.ir.expr import (
    COMPARISONS,
    FALSE,
    LEFT,
    LOGICAL,
    RIGHT,
    Access,
    Const,
    Expr,
    Monoid,
    Op,
    Operation,
    Reduce,
    all_of,
    conjuncts,
    is_op,
    lazy_children,
    replacer,
    rewriter,
    walk,
)
from kernelgen.ir.primitives.effects import has_effect
from kernelgen.ir.primitives.tuples import ITEM_POSITIONS, tuple_of
from kernelgen.ir.reducers import REDUCER_OF_UPDATE, REDUCERS, identity_items
from kernelgen.ir.source import Assign, Block, For, If, Line, Node, While
from kernelgen.ir.unfold import identity_update

_REPEATABLE = COMPARISONS | LOGICAL | {"add", "subtract", "negative", "absolute", "where", "cast"}
"""Operations that give the same bits wherever they are computed."""


@dataclass
class Speller:
    work: Workspace
    dtypes: Mapping[str, str]
    varied: Collection[str]
    written: set[str]
    items: dict[str, list[str]] = field(default_factory=dict)
    """The variables that take the place of one that holds tuples."""

    def block(self, block: Block, outside: Outside, loops: tuple[For, ...] = ()) -> Block:
        """`loops` are those around it with nothing but loops between."""
        return tuple(new for node in block for new in self._node(node, outside, loops))

    def _node(self, node: Node, outside: Outside, loops: tuple[For, ...]) -> Iterator[Node]:
        if isinstance(node, Assign):
            yield from self._assignment(node, outside, loops)
        elif isinstance(node, For):
            yield from self._loop(node, outside, loops)
        elif isinstance(node, If):
            test = node.condition
            if not (self._is_constant(test) and _is_repeatable(test)):
                flag = self._scalar("test", "bool")
                yield from self._assignment(assign(flag, test, node.line), outside)
                test = all_of([*(part for part in conjuncts(test) if part.is_test), flag])
            body = self.block(node.body, inside(node, outside))
            yield If(test, body, self.block(node.otherwise, outside), node.line)
        else:
            flag = self._scalar("again", "bool")
            again = assign(flag, node.condition, node.line)
            yield from self._assignment(again, outside)
            yield While(flag, self.block((*node.body, again), outside), node.line)

    def _scalar(self, stem: str, dtype: str | None = None) -> Access:
        scalar = self.work.scalar(stem, dtype)
        self.written.add(scalar.array)
        return scalar

    def _is_constant(self, expr: Expr) -> bool:
        return Reduce not in expr.kinds and self.written.isdisjoint(expr.arrays)

    def _loop(self, loop: For, outside: Outside, loops: tuple[For, ...]) -> Iterator[Node]:
        bounds: dict[Expr, Access] = {}

        def read_once(atom: Expr) -> Expr:
            if not self._is_constant(atom) and atom not in bounds:
                bounds[atom] = self._scalar(f"{loop.iname}_bound")
            return bounds.get(atom, atom)

        def settled(test: Expr) -> Expr:
            if self._is_constant(test):
                return test
            if isinstance(test, Op) and test.name in COMPARISONS:
                return test.rebuild(tuple(affine(a).rewritten(read_once).expr for a in test.args))
            return test.rebuild(tuple(map(settled, test.children)))

        loop = replace(loop, domain=settled(loop.domain))
        for atom, bound in bounds.items():
            yield from self._assignment(
                assign(bound, Op("cast", (atom,), "int"), loop.line), outside
            )
        yield replace(loop, body=self.block(loop.body, inside(loop, outside), (*loops, loop)))

    def _assignment(self, node: Assign, outside: Outside, loops: tuple[For, ...] = ()) -> Block:
        if has_effect(node.value):
            return ()
        if update := identity_update(node.value):
            dtype = self.dtypes.get(node.target.array, "float")
            return (replace(node, value=Const(REDUCER_OF_UPDATE[str(update)].identity(dtype))),)
        before: list[Node] = []

        def lift(expr: Expr, under: tuple[Expr, ...] = ()) -> Expr:
            if isinstance(expr, Reduce):
                steps, total = self._reduction(expr, under, node.line, outside, loops)
                before.extend(steps)
                return total
            if Reduce not in expr.kinds:
                return expr
            children = list(expr.children)
            for at, child in enumerate(children):
                lazy = list(lazy_children(expr.rebuild(tuple(children))))[at][1]
                children[at] = lift(child, under + lazy)
            return expr.rebuild(tuple(children))

        value = self._untupled(lift(node.value))
        index = [self._untupled(lift(subscript)) for subscript in node.target.index]
        for at, subscript in enumerate(index):
            if node.target.array in subscript.arrays:
                index[at] = stored = self._scalar("at")
                before.append(assign(stored, subscript, node.line))
        return (*before, *self._stores(replace(node, value=value), tuple(index)))

    def _stores(self, node: Assign, index: tuple[Expr, ...]) -> Block:
        name = node.target.array
        if not is_op(node.value, "tuple"):
            return (replace(node, target=Access(name, index)),)
        if name not in self.items:
            shape = self.work.variables[name].shape
            self.items[name] = [self.work.temporary(name, shape) for _ in node.value.children]
            self.written.update(self.items[name])
        targets = [Access(item, index) for item in self.items[name]]
        return self._set_together(targets, node.value.children, node.line)

    def _set_together(self, targets: Sequence[Access], values: Sequence[Expr], line: Line) -> Block:
        spares = [self._scalar("item") for _ in targets]
        pairs = zip((*spares, *targets), (*values, *spares), strict=True)
        return tuple(assign(target, value, line) for target, value in pairs)

    def _untupled(self, expr: Expr) -> Expr:
        """The expression with no tuple in it, unless it is one."""

        def push_in(node: Expr) -> Expr:
            if isinstance(node, Access) and node.array in self.items:
                return tuple_of(*(Access(item, node.index) for item in self.items[node.array]))
            if not isinstance(node, Op) or not any(is_op(arg, "tuple") for arg in node.args):
                return node
            if node.name in ITEM_POSITIONS:
                return node.args[0].children[ITEM_POSITIONS[node.name]]
            if node.name == "where":
                pairs = zip(node.args[1].children, node.args[2].children, strict=True)
                return tuple_of(*(Op("where", (node.args[0], *pair)) for pair in pairs))
            # The kernel itself tests a reducer's terms.
            return node.args[0]

        return rewriter(push_in)(expr)

    def _reduction(
        self,
        node: Reduce,
        under: tuple[Expr, ...],
        line: Line,
        outside: Outside,
        loops: tuple[For, ...],
    ) -> tuple[Block, Expr]:
        """The statements that compute it where `under` holds, and its value."""
        is_varied = any(name in self.varied for name in find_sources(node))
        if not (is_varied or isinstance(node.op, Monoid)):
            total = self._scalar(f"{node.op}_{node.inames[0]}")
            whole = _over(node, node.op, self._untupled(node.body))
            return (assign(total, only_if(under, whole, FALSE), line),), total
        if node.op in ("min", "max") and _is_repeatable(node.body):
            constant = _over(node, node.op, fill("stop_gradient(term)", term=node.body))
            search, best = self._reduction(constant, under, line, outside, loops)
            total, value = self._scalar("mean"), only_if(under, _as_mean(node, best))
            return search + self._assignment(assign(total, value, line), outside), total
        starts = self._identity(node)
        state = [self._scalar(f"{node.op}_{node.inames[0]}") for _ in starts]
        self.varied = {*self.varied, *(item.array for item in state)}
        step = self._step(node, state, line)
        steps = None if under else self._as_scan(node, state, starts, step, outside, loops)
        if steps is None:
            step = in_loops(node.inames, node.domains, step)
            first = [assign(item, start, line) for item, start in zip(state, starts, strict=True)]
            steps = (*first, *when(under, step, line))
        value = tuple_of(*state) if isinstance(node.op, Monoid) else state[0]
        return self.block(steps, outside), value

    def _identity(self, node: Reduce) -> list[Const]:
        if not isinstance(node.op, Monoid):
            return [Const(float(REDUCERS[node.op].identity("float")))]
        if not node.arrays <= self.dtypes.keys():
            return list(node.op.identity)
        dtype = Typer(self.dtypes)(node)
        items = zip(identity_items(node.op, dtype), item_types(dtype), strict=True)
        return [Const(value, None if item in WEAK else item) for value, item in items]

    def _step(self, node: Reduce, state: Sequence[Access], line: Line) -> Block:
        """Takes one term into the state."""
        if node.op == "sum":
            return (add_to(state[0], node.body, line),)
        if not isinstance(node.op, Monoid):
            return (assign(state[0], Op(REDUCERS[node.op].combine, (state[0], node.body)), line),)
        term = self._scalar("term")
        combined = replacer({LEFT: tuple_of(*state), RIGHT: term})(node.op.combine)
        whole = self._scalar("state")
        self.items[whole.array] = [item.array for item in state]
        return assign(term, node.body, line), assign(whole, combined, line)

    def _as_scan(
        self,
        node: Reduce,
        state: Sequence[Access],
        starts: Sequence[Const],
        step: Block,
        outside: Outside,
        loops: tuple[For, ...],
    ) -> Block | None:
        """For a reduction that gains one term in each iteration of a loop: that term's step."""
        constraints, others = split_convex(node.domains)
        lowers, uppers = solved_for(constraints, node.inames[0])
        if node.op == "sum" or others or len(node.inames) > 1 or len(constraints) != 2:
            return None
        (low,), (last,), line = lowers, uppers, step[0].line
        while loops and not last.factor(loops[0].iname):
            loops = loops[1:]
        if not loops or not node.arrays.isdisjoint(written_in(loops[0].body)):
            return None
        along, (own, skips) = loops[0].iname, split_convex([loops[0].domain])
        firsts, rest = solved_for(own, along)[0], last - variable(along)
        fixed = (node.body, low.expr, rest.expr, *(loop.domain for loop in loops[1:]))
        if skips or len(firsts) != 1 or any(along in expr.names for expr in fixed):
            return None
        spans = [self.work.span_of(loop, Outside(outside.facts, self.work.sizes)) for loop in loops]
        stretches = list(filter(None, spans))
        if len(stretches) < len(loops) or not implies(outside.facts, low - rest - firsts[0]):
            return None
        here, *across = (variable(i.iname) - s.start for i, s in zip(loops, stretches, strict=True))
        has_begun = condition_of([variable(along) - firsts[0] - 1])
        loads, stores = [], []
        for item, start in zip(state, starts, strict=True):
            totals = self.work.temporary(item.array, tuple(each.length for each in stretches))
            self.written.add(totals)
            old, new = (
                Access(totals, tuple(f.expr for f in (at, *across))) for at in (here - 1, here)
            )
            loads.append(assign(item, Op("where", (has_begun, old, start)), line))
            stores.append(assign(new, item, line))
        step = source.rewritten(step, substitution({node.inames[0]: last}))
        return (*loads, *when([condition_of([last - low])], step, line), *stores)


def _is_repeatable(expr: Expr) -> bool:
    operations = (e for e in walk(expr) if isinstance(e, Op | Reduce) and not e.is_index)
    return all(isinstance(e, Op) and e.name in _REPEATABLE for e in operations)


def _over(loops: Reduce, op: Operation, body: Expr) -> Reduce:
    return Reduce(op, loops.inames, loops.domains, body)


def _as_mean(extreme: Reduce, best: Expr) -> Expr:
    """The `best` of its terms, with the derivative of the mean of those that equal it."""
    is_chosen = fill("(term == best) | (term != term)", term=extreme.body, best=best)
    total = _over(extreme, "sum", only_if([is_chosen], extreme.body))
    ties = Op("cast", (_over(extreme, "sum", Op("cast", (is_chosen,), "int64")),), "int")
    return fill("with_gradient(best, total/ties)", best=best, total=total, ties=ties)
