"""What a loop's bounds may depend on, and the refusal of a schedule in which a loop has none."""

from collections.abc import Collection, Mapping

from kernelgen.analysis.polyhedra import atoms_with_arguments
from kernelgen.analysis.ranges import Keep
from kernelgen.check.checker import Proof
from kernelgen.errors import ScheduleError
from kernelgen.ir.affine import Affine, Constraints
from kernelgen.ir.expr import DIVISIONS, Const, Expr, Var, is_op
from kernelgen.ir.kernel import Kernel
from kernelgen.lower.context import is_bounded
from kernelgen.lower.outline import (
    LaunchOutline,
    describe_loop,
    divergence_error,
    launches_of,
    outline_program,
)
from kernelgen.lower.program import Body
from kernelgen.lower.tree import Repeat, domains_in, tasks_of


def usable_in_bounds(
    loop: Repeat,
    known: frozenset[str],
    threads: Collection[str],
    shared: Collection[str],
    is_uniform: bool,
) -> Keep:
    """`shared` has the arrays that other threads may write. All run a uniform loop alike."""
    names = known.difference(threads) if is_uniform else known
    changing = loop.written.union(shared) if is_uniform else loop.written
    return lambda atom: atom.names <= names and changing.isdisjoint(atom.arrays)


def shared_writes(proof: Proof, body: Body) -> frozenset[str]:
    written = {task.statement.target.array for task in tasks_of(body)}
    return frozenset(name for name in written if proof.placement.space(name) != "private")


def is_polyhedral(domain: Constraints, sizes: frozenset[str]) -> bool:
    """If so, each of its loops has bounds in any order, whatever is known where it starts."""

    def is_linear(atom: Expr) -> bool:
        if isinstance(atom, Var) or (atom.names <= sizes and not atom.arrays):
            return True
        return is_op(atom, *DIVISIONS) and isinstance(atom.args[1], Const)

    return all(map(is_linear, atoms_with_arguments(domain)))


def check_loop_bounds(proof: Proof, lengths: Mapping[str, Affine]) -> None:
    knl = proof.placement.knl
    has_while = any(node.loop.flag for node in proof.placement.nest.loops())
    domains = {statement.domain for statement in knl.statements}
    if has_while or not all(is_polyhedral(domain, knl.sizes) for domain in domains):
        for launch in launches_of(outline_program(proof, lengths)):
            _check_launch(proof, launch)


def _check_launch(proof: Proof, launch: LaunchOutline) -> None:
    shared = shared_writes(proof, launch.body)

    def check(body: Body, known: frozenset[str]) -> None:
        for loop in (node for node in body if isinstance(node, Repeat)):
            is_uniform = loop.synchronises or _will_synchronise(proof.placement.knl, loop)
            if loop.flag:
                differs = loop.flag in shared or not loop.flag_cell.names.isdisjoint(launch.threads)
                has_bounds = not (is_uniform and differs)
            else:
                usable = usable_in_bounds(loop, known, launch.threads, shared, is_uniform)
                has_bounds = loop.unrolled or is_bounded(domains_in(loop), loop.iname, usable)
            if not has_bounds:
                raise _unbounded_error(loop, is_uniform)
            check(loop.body, known | {loop.iname})

    check(launch.body, launch.in_block.names.union(launch.threads))


def _will_synchronise(knl: Kernel, loop: Repeat) -> bool:
    """Whether it holds work that a GPU's threads do together."""
    statements = [task.statement for task in loop.tasks]
    plans = (knl.pipelines.get(statement.target.array) for statement in statements)
    return any(s.mma for s in statements) or any(p and p.via != "registers" for p in plans)


def _unbounded_error(loop: Repeat, is_uniform: bool) -> ScheduleError:
    if is_uniform:
        return divergence_error(loop, "a barrier, so all of a block's threads must run it alike")
    return ScheduleError(
        f"the bounds of {describe_loop(loop)} are not known where it starts.\n"
        f"{loop.tasks[0].statement.line}\n  Keep it inside the loops that its bounds depend on."
    )
