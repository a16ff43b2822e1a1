"""Pipelines by `cp.async`: a thread starts its copies, and waits for them when they are due.

The checker orders such a copy as if it were done at once. That it ends later harms nothing: the
wait and a barrier come before the only iteration that reads it, and before the loop is left.
"""

from dataclasses import replace

from kernelgen.ir.dtypes import itemsize
from kernelgen.ir.expr import Access, is_op
from kernelgen.lower.environment import Environment
from kernelgen.lower.intrinsics import AsyncCopy, CommitGroup, Queue, WaitGroup
from kernelgen.lower.program import (
    Barrier,
    Body,
    If,
    Launch,
    Node,
    Store,
    VectorCopy,
    rewrite_nodes,
)
from kernelgen.lower.rings import Ring, rewrite_ring_loops
from kernelgen.lower.tree import Repeat, tasks_in

_SIZES = (4, 8, 16)
"""The bytes that one `cp.async` can copy."""


def await_cp_async(env: Environment, launch: Launch) -> Launch:
    """Each iteration of a loop that fills rings makes one group, and waits for an earlier one."""

    def add_waits(loop: Repeat, rings: list[Ring]) -> Body:
        wait = WaitGroup(Queue.CP_ASYNC, min(ring.plan.ahead for ring in rings) - 1)
        work = loop.body[1:] if isinstance(loop.body[0], Barrier) else loop.body
        # A stage that this iteration does not read is free from its barrier on.
        free = {ring.fill for ring in rings if ring.plan.ahead < ring.plan.stages}

        def is_late(node: Node) -> bool:
            tasks = tasks_in(node)
            is_fill = all(
                t.position in free and t.statement.reads.isdisjoint(loop.written) for t in tasks
            )
            return not (tasks and is_fill)

        work = tuple(sorted(work, key=is_late))
        nodes: list[Node] = [
            replace(loop, body=(wait, Barrier(), *work, CommitGroup(Queue.CP_ASYNC))),
            WaitGroup(Queue.CP_ASYNC, 0),
        ]
        if any(ring.source in env.knl.written for ring in rings):
            nodes.append(Barrier())
        return tuple(nodes)

    if not (rings := env.rings_via("async")):
        return launch
    return replace(launch, body=rewrite_ring_loops(launch.body, rings, add_waits))


def emit_cp_async(env: Environment, launch: Launch) -> Launch:
    """Copies that are too narrow stay ordinary loads and stores."""
    if not (sources := {ring.tile.name: ring.source for ring in env.rings_via("async")}):
        return launch

    def start_copy(node: Node) -> Body | None:
        if not isinstance(node, Store | VectorCopy) or node.target.array not in sources:
            return None
        if isinstance(node, Store) and is_op(node.value, "where"):
            # At an edge, a load that was waited for would hold up the whole block.
            test, inside, beyond = node.value.args
            copy = start_copy(replace(node, value=inside))
            return copy and (If(test, copy, (replace(node, value=beyond),)),)
        source, count = (node.value, 1) if isinstance(node, Store) else (node.source, node.count)
        if not isinstance(source, Access) or source.array != sources[node.target.array]:
            return None
        nbytes = count * itemsize(env.buffers[source.array].dtype)
        return (AsyncCopy(node.target, source, nbytes, node.line),) if nbytes in _SIZES else None

    for tile in sources:
        env.symbols.align(tile)
    return replace(launch, body=rewrite_nodes(launch.body, start_copy))
