"""Reductions over a block's threads: by warp shuffles if they fit, else through local memory."""

from collections.abc import Iterator
from dataclasses import replace

from kernelgen import limits
from kernelgen.analysis.ranges import pruned
from kernelgen.ir.affine import Affine, constant, equal, variable
from kernelgen.ir.dtypes import INDEX, is_tuple, item_types, itemsize, kind
from kernelgen.ir.expr import Access, Const, Expr, Monoid, Op
from kernelgen.ir.primitives.tuples import item_of
from kernelgen.ir.reducers import SEARCHES, is_ordered
from kernelgen.ir.statement import Statement, Update
from kernelgen.lower.context import Context
from kernelgen.lower.environment import Environment
from kernelgen.lower.machine import WARP
from kernelgen.lower.outline import thread_number
from kernelgen.lower.program import Barrier, Body, If, Node, Store
from kernelgen.lower.statements import conjunction

_SCHEDULERS = 4
"""So many warps of a multiprocessor start an instruction at once."""


def for_receivers(env: Environment, statement: Statement) -> Statement:
    """The statement, for the threads that take the total instead of those that add to it."""
    assert statement.update is not None
    joined = set(statement.collective)
    domain = [c for c in statement.domain if joined.isdisjoint(c.names)]
    if env.buffers[statement.target.array].space != "private":
        domain += (c for iname in statement.collective for c in equal(variable(iname), 0))
    conditions = tuple(c for c in statement.conditions if joined.isdisjoint(c.names))
    return replace(
        statement, domain=tuple(domain), conditions=conditions, effect=Update(statement.update)
    )


def block_reduction(env: Environment, statement: Statement, context: Context) -> Body:
    """All threads run this, whether or not they have anything to add."""
    assert statement.update is not None
    values, update = env.values(context), statement.update
    target = values.address(statement.target)
    dtype = values.type_of(target)
    total = Access(env.symbols.add_buffer(f"{statement.target.array}_total", dtype, "private"))

    def only_for(part: Statement, node: Node) -> Node:
        guards = tuple(c for c in part.domain if not context.implies(c))
        tests = [values.holds(guards)] if guards else []
        tests += map(values.condition, part.conditions)
        return If(conjunction(tests), (node,)) if tests else node

    term = values.operand(statement.value, dtype)
    code = (
        Store(total, values.identity(update, dtype)),
        only_for(statement, Store(total, term, statement.line)),
        *_Combiner(env, statement, context, total).code(),
        only_for(
            for_receivers(env, statement),
            Store(target, values.accumulated(statement, target, total), statement.line),
        ),
    )
    # All threads skip the barriers of a loop's rest that only large sizes have.
    needs = (c for c in statement.domain if c.names <= env.knl.sizes and not c.reads_data)
    if unmet := tuple(c for c in needs if c.const < -1 and not context.implies(c)):
        return (If(values.holds(unmet), code),)
    return code


class _Combiner:
    """Leaves in each thread's `total` the combination over its group of threads."""

    def __init__(
        self, env: Environment, statement: Statement, context: Context, total: Access
    ) -> None:
        assert statement.update is not None
        self.env, self.values, self.total = env, env.values(context), total
        self.update = statement.update
        self.statement, self.dtype = statement, env.buffers[total.array].dtype
        threads = {iname: length for iname, length in env.threads.items() if length != constant(1)}
        joined = {iname: n for iname, n in threads.items() if iname in statement.collective}
        others = {iname: n for iname, n in threads.items() if iname not in joined}
        self.rank, self.members = thread_number(joined)
        self.group, self.groups = thread_number(others)
        self.adjacent = list(threads) == [*joined, *others]

    def code(self) -> list[Node]:
        members, everyone = self.members.const, self.members * self.groups
        items = item_types(self.dtype) if is_tuple(self.dtype) else [self.dtype]
        fits = itemsize(self.dtype) >= 4 and "c" not in map(kind, items)
        shuffles = self.env.machine.has_shuffles and fits
        if shuffles and self.adjacent and not everyone.terms and everyone.const % WARP == 0:
            if WARP % members == 0:
                return self._butterfly(members)
            if members % WARP == 0:
                return self._two_levels(members // WARP)
        return self._tree(limits.THREADS_PER_BLOCK if everyone.terms else everyone.const)

    def _butterfly(self, lanes: int) -> list[Node]:
        if isinstance(self.update, Monoid):
            return list(self._butterfly_in_order(lanes))
        distances = (1 << bit for bit in reversed(range(lanes.bit_length() - 1)))
        return [self._absorb(self.total, self._shuffled(self.total, each)) for each in distances]

    def _butterfly_in_order(self, lanes: int) -> Iterator[Node]:
        """Neighbours first, and the lower lane on the left. All lanes then round alike, too."""
        total, dtype = self.total, self.dtype
        other = Access(self.env.symbols.add_buffer(f"{total.array}_other", dtype, "private"))
        for distance in (1 << bit for bit in range(lanes.bit_length() - 1)):
            items = (item_of(total, *each) for each in enumerate(item_types(dtype)))
            yield Store(
                other, Op("tuple", tuple(self._shuffled(i, distance) for i in items), dtype)
            )
            if self.update in SEARCHES.values():
                yield self._absorb(total, other)
                continue
            is_lower = self.values.holds((distance - 1 - self.rank % (2 * distance),))
            left = Op("where", (is_lower, total, other), dtype)
            right = Op("where", (is_lower, other, total), dtype)
            yield Store(total, self.values.accumulated(self.statement, left, right))

    def _shuffled(self, value: Expr, distance: int) -> Expr:
        dtype = self.values.type_of(value)
        carrier = dtype if itemsize(dtype) >= 4 else "int32"
        operands = self.values.converted(value, carrier), Const(distance, INDEX)
        return self.values.converted(Op("shuffle_xor", operands, carrier), dtype)

    def _absorb(self, target: Access, other: Expr) -> Store:
        return Store(target, self.values.accumulated(self.statement, target, other))

    def _two_levels(self, warps: int) -> list[Node]:
        values, lane = self.values, self.rank % WARP
        name = self.env.symbols.add_buffer(
            f"{self.total.array}s", self.dtype, "local", self.groups.const, warps
        )

        def cell(warp: Affine) -> Access:
            return Access(name, (values.index(self.group), values.index(warp)))

        nothing = values.identity(self.update, self.dtype)
        is_power_of_two = warps & (warps - 1) == 0
        from_a_warp = (
            cell(lane % warps)
            if is_power_of_two
            else Op("where", (values.holds((warps - 1 - lane,)), cell(lane), nothing), self.dtype)
        )
        by_warp = (
            *self._butterfly(WARP),
            If(values.holds(equal(lane, 0)), (Store(cell(self.rank // WARP), self.total),)),
            Barrier(),
        )
        load = Store(self.total, from_a_warp)
        across = self._butterfly(warps if is_power_of_two else WARP)
        if not is_tuple(self.dtype) or warps <= _SCHEDULERS:
            return [*by_warp, load, Barrier(), *across]
        # Tuples take so many instructions that warps which all did this would hold each other up.
        name = self.env.symbols.add_buffer(f"{name}_result", self.dtype, "local", self.groups.const)
        result = Access(name, (values.index(self.group),))
        hand_over = If(values.holds(equal(self.rank, 0)), (Store(result, self.total),))
        first_warp = If(values.holds((WARP - 1 - self.rank,)), (load, *across, hand_over))
        return [*by_warp, first_warp, Barrier(), Store(self.total, result)]

    def _tree(self, cells: int) -> list[Node]:
        name = self.env.symbols.add_buffer(f"{self.total.array}s", self.dtype, "local", cells)

        def cell(rank: Affine) -> Access:
            # Neighbouring threads take neighbouring banks.
            by_group, by_rank = self.group * self.members + rank, rank * self.groups + self.group
            return Access(name, (self.values.index(by_group if self.adjacent else by_rank),))

        nodes: list[Node] = [Store(cell(self.rank), self.total), Barrier()]
        most = cells if self.members.terms else self.members.const
        distances = [1 << bit for bit in range((most - 1).bit_length())]
        in_order = is_ordered(self.update)
        for distance in distances if in_order else reversed(distances):
            receives = -(self.rank % (2 * distance)) if in_order else distance - 1 - self.rank
            has_partner = pruned((receives, self.members - 1 - distance - self.rank))
            step = self._absorb(cell(self.rank), cell(self.rank + distance))
            nodes += [If(self.values.holds(has_partner), (step,)), Barrier()]
        return [*nodes, Store(self.total, cell(Affine())), Barrier()]
