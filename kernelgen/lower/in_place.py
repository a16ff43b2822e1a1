"""A tensorized sum that is only added to a thread's running total starts from that total."""

from collections.abc import Iterator
from dataclasses import replace

from kernelgen.ir.expr import Expr, Op
from kernelgen.ir.statement import Statement
from kernelgen.ir.tags import INNERMOST
from kernelgen.lower.environment import Environment
from kernelgen.lower.program import Body, Launch, Node
from kernelgen.lower.tree import Repeat, Task, tasks_of


def add_in_place(env: Environment, launch: Launch) -> Launch:
    """`s = 0; s += a*b; t = x + s` becomes `t = x; t += a*b`, which halves the registers."""
    if not (env.is_tensorized and env.machine.capability):
        return launch
    statements = {task.position: task.statement for task in tasks_of(launch.body)}
    changed: dict[int | None, Statement | None] = {}
    for product in (statement for statement in statements.values() if statement.mma):
        positions = [site.position for site in env.proof.placement.sites[product.target.array]]
        if len(positions) == 3 and (seed := _seed(env, product, positions, statements)):
            start, middle, end = positions
            total = statements[end].target
            seeding = replace(statements[start], target=total, value=seed)
            changed[start] = None if seed is total else seeding
            changed[middle], changed[end] = replace(product, target=total), None

    def rewritten(body: Body) -> Iterator[Node]:
        for node in body:
            if isinstance(node, Repeat):
                if inner := tuple(rewritten(node.body)):
                    yield replace(node, body=inner)
            elif not (isinstance(node, Task) and node.position in changed):
                yield node
            elif statement := changed[node.position]:
                yield replace(node, statement=statement, needs_guard=True)

    return replace(launch, body=tuple(rewritten(launch.body))) if changed else launch


def _seed(
    env: Environment,
    product: Statement,
    positions: list[int],
    statements: dict[int | None, Statement],
) -> Expr | None:
    """`x`, if the statement that reads the sum is `t = x + s` for the same instances and cells."""
    start, end, cell = statements[positions[0]], statements[positions[2]], product.target
    value, total = end.value, env.buffers[end.target.array]
    if not (isinstance(value, Op) and value.name == "add" and value.args[1] is cell):
        return None
    seed, own = value.args[0], {i for i in end.inames if env.knl.tags.get(i) in INNERMOST}
    between = [statements[at] for at in range(positions[0] + 1, positions[2]) if at != positions[1]]
    nest, sums = env.proof.placement.nest, env.buffers[cell.array]
    around = {node.loop.iname for node in nest.shared(positions[0], positions[2])}
    is_alike = (
        (total.space, total.dtype, total.element_count)
        == ("private", sums.dtype, sums.element_count)
        and total.name not in env.flushed | {*product.reads}
        and not (end.update or start.conditions or end.conditions or cell.array in seed.arrays)
        and (set(start.domain), set(start.inames)) == (set(end.domain), set(end.inames))
        and {node.loop.iname for node in nest.paths[positions[2]]} <= around | own
        and frozenset().union(*(part.names for part in end.target.index)) == own
        and not any(s.touches(total.name) or s.target.array in seed.arrays for s in between)
    )
    return seed if is_alike else None
