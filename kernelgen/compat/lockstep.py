"""loopy's meaning for a loop over threads: each instruction finishes in all before the next starts.

Mostly that is also what the sequential loop computes. Where it is not, as when threads exchange
values at a barrier, each instruction gets a loop of its own.
"""

from collections import Counter

from kernelgen.compat.declarations import TemporaryVariable, extents_of
from kernelgen.compat.description import Description, Instruction
from kernelgen.errors import ScheduleError
from kernelgen.ir import source
from kernelgen.ir.expr import Access, Var, access_rewriter
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.statement import Coordinate, coordinates_in
from kernelgen.ir.tags import AXES, INNERMOST, THREAD_AXES

_UNORDERED = (*AXES, *INNERMOST)


def unordered_loops(knl: Kernel) -> tuple[frozenset[str], frozenset[str]]:
    """The loops of the text that have become nothing but threads, and those of blocks too."""
    tags: dict[str, set[str | None]] = {}
    for step in (step for statement in knl.statements for step in coordinates_in(statement.time)):
        tags.setdefault(step.iname, set()).update(map(knl.tags.get, step.value.names - knl.sizes))
    threads, all_kinds = (
        frozenset(iname for iname, parts in tags.items() if parts and parts <= set(allowed))
        for allowed in ((*THREAD_AXES, *INNERMOST), _UNORDERED)
    )
    return threads, all_kinds


def repeated_loops(knl: Kernel) -> set[str]:
    nodes = source.nodes(knl.source.body)
    loops = Counter(node.iname for node in nodes if isinstance(node, source.For))
    return {iname for iname, count in loops.items() if count > 1}


def check_entered_once(knl: Kernel) -> Kernel:
    """To loopy a sequential loop that is left and entered again has no meaning."""
    repeated = repeated_loops(knl)
    entries: dict[str, tuple[int, ...]] = {}
    for statement in knl.statements if repeated else ():
        for depth, step in enumerate(statement.time):
            if isinstance(step, Coordinate) and step.iname in repeated:
                entry = tuple(place for place in statement.time[:depth] if isinstance(place, int))
                for name in step.value.names - knl.sizes:
                    is_ordered = knl.tags.get(name) not in _UNORDERED and not statement.update
                    if is_ordered and entries.setdefault(name, entry) != entry:
                        raise ScheduleError(
                            f"no nest holds all the instructions of '{name}' in one loop.\n"
                            f"{statement.line}\n  Give some a loop of their own, with "
                            "duplicate_inames, or change the dependences."
                        )
    return knl


def with_private_cells(description: Description, lockstep: frozenset[str]) -> Description:
    """Give each thread its own cell of the temporaries that it sets regardless of the others."""
    declared, added = dict(description.declared), {}
    for name, writers in description.writers.items():
        if not isinstance(temporary := declared.get(name), TemporaryVariable):
            continue
        readers = (each.within_inames for each in description.instructions if name in each.reads)
        inames = lockstep.intersection(*(each.repeating_inames for each in writers), *readers)
        tested = (set().union(*(test.names for test in each.predicates)) for each in writers)
        if inames := inames - set.intersection(*tested):
            added[name] = tuple(map(Var, sorted(inames)))
            if (shape := extents_of(temporary.shape)) is not None:
                declared[name] = temporary.copy(shape=(None,) * len(inames) + shape, dim_tags=None)

    widened = access_rewriter(added, lambda old, index: Access(old.array, added[old.array] + index))
    return description.rewritten(widened).copy(declared=declared)


def idle_inames(
    description: Description, instruction: Instruction, lockstep: frozenset[str]
) -> frozenset[str]:
    """Its loops in which all threads would store the same value, so that one can do it for all."""
    unused = (instruction.within_inames & lockstep).difference(
        *(expr.names for expr in instruction.expressions)
    )
    if not unused or instruction.atomic or not instruction.reads.isdisjoint(instruction.written):
        return frozenset()
    return frozenset(iname for iname in unused if description.linked_inames([iname]) == {iname})
