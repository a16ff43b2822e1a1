"""Sparing a gradient work: results that the kernel hands over, and outputs that are equal."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import NamedTuple

from kernelgen.analysis.ranges import constant_range
from kernelgen.frontend.assembly import rebuilt
from kernelgen.gradients.blocks import with_only
from kernelgen.gradients.steps import Step
from kernelgen.ir import source
from kernelgen.ir.affine import Affine, variable, without_rules
from kernelgen.ir.dtypes import WEAK, widened
from kernelgen.ir.expr import Access, Expr, Op, Reduce, largest_replacer, walk_lazily
from kernelgen.ir.kernel import Kernel, Namer
from kernelgen.ir.propagation import with_indices_propagated
from kernelgen.ir.reducers import REDUCERS
from kernelgen.ir.source import Assign, Block
from kernelgen.ir.variable import ArrayArgument, UserTemporary

_FEW_TERMS = 16


class Saved(NamedTuple):
    array: ArrayArgument
    element: Access
    id: str
    """That of the assignment that has the reduction."""
    value: Expr
    """The reduction, or all that the assignment makes of it."""


def find_worth_saving(
    knl: Kernel, steps: Collection[Step], dtypes: Mapping[str, str], namer: Namer
) -> dict[str, Saved]:
    """By the names of their steps: the long reductions that the source can simply store."""
    assigned = {node.id: node for node in source.assignments(_spelled(knl))}
    is_unique = len(assigned) == sum(1 for _ in source.assignments(knl.source.body))
    saved = {}
    # A scheduler fuses such a chain of products, and then has none of its sums to store.
    is_chain = any(step.start and _is_quadratic(knl, step.shape) for step in steps)
    for step in steps if is_unique and not is_chain else ():
        statement, dtype = step.statement, dtypes.get(step.variable, "float")
        if not step.start or dtype in WEAK:
            continue
        inames = statement.inames[len(step.start.inames) :]
        lengths = [constant_range(statement.domain, variable(iname)) for iname in inames]
        if len(lengths) == 1 and lengths[0] is not None and len(lengths[0]) <= _FEW_TERMS:
            continue
        found = {
            (node, under)
            for node, under in walk_lazily((assigned[statement.id].value, ()))
            if isinstance(node, Reduce) and node.inames == inames and node.op in REDUCERS
            if REDUCERS[str(node.op)].combine == statement.update
        }
        if len(found) == 1 and not (only := found.pop())[1]:
            array = ArrayArgument(namer.name(f"saved_{step.name}"), widened(dtype), step.shape)
            element = Access(array.name, statement.target.index)
            saved[step.name] = Saved(array, element, statement.id, only[0])
    return saved


def find_finished(
    knl: Kernel,
    steps: Collection[Step],
    dtypes: Mapping[str, str],
    namer: Namer,
    totals: Mapping[str, Saved],
) -> dict[str, Saved]:
    """The values that a row makes of a saved total alone, like a mean or an inverse deviation."""
    assigned = {node.id: node for node in source.assignments(_spelled(knl))} if totals else {}
    saved = {}
    for step in steps:
        statement, dtype = step.statement, dtypes.get(step.variable, "float")
        total = totals.get(min(statement.reads, default=""))
        if not total or total.id != statement.id or len(statement.reads) > 1 or dtype in WEAK:
            continue
        is_plain = not (step.start or step.dtype or step.is_argument or step.previous)
        is_vector = len(step.shape) == 1 and statement.target.index[0].is_index
        if is_plain and is_vector and isinstance(statement.value, Op):
            array = ArrayArgument(namer.name(f"saved_{step.name}"), widened(dtype), step.shape)
            element = Access(array.name, statement.target.index)
            saved[step.name] = Saved(array, element, statement.id, assigned[statement.id].value)
    return saved


def _spelled(knl: Kernel) -> Block:
    body = source.rewritten(knl.source.body, without_rules)
    return with_indices_propagated(body, knl.source.indices)[0]


def _is_quadratic(knl: Kernel, shape: Sequence[Affine]) -> bool:
    """Whether some size is in it more often than in any argument, as in attention's scores."""

    def count(extents: Sequence[Affine]) -> Counter[str]:
        return Counter(name for extent in extents for name in extent.names)

    most = reduce(or_, (count(arg.shape) for arg in knl.args))
    return any(times > max(most[name], 1) for name, times in count(shape).items())


def with_stores(knl: Kernel, saved: Collection[Saved]) -> Kernel:
    """The kernel with more outputs."""
    namer = knl.namer()
    totals = {each: Access(namer.name("total")) for each in saved}
    ids = Namer(node.id for node in source.assignments(knl.source.body))

    def store(node: Assign) -> Iterator[Assign]:
        done: dict[Expr, Expr] = {}
        for each in (each for each in saved if each.id == node.id):
            yield Assign(
                totals[each], largest_replacer(done)(each.value), node.line, ids.name(node.id)
            )
            yield Assign(each.element, totals[each], node.line, ids.name(node.id))
            done[each.value] = totals[each]
        yield replace(node, value=largest_replacer(done)(node.value))

    def visit(block: Block, _: object = None) -> Block:
        parts = (
            store(n) if isinstance(n, Assign) else [source.with_bodies(n, visit)] for n in block
        )
        return tuple(node for part in parts for node in part)

    scalars = (UserTemporary(total.array) for total in totals.values())
    variables = (*knl.args, *(each.array for each in saved), *knl.source.temporaries, *scalars)
    return rebuilt(knl.name, visit(_spelled(knl)), variables, knl.assumptions)


def without_twins(knl: Kernel) -> tuple[Kernel, dict[str, str]]:
    """Drop the outputs that equal another, as the gradients of a sum's operands do.

    The second result gives for each of them the output that stays.
    """
    read = frozenset().union(*(statement.reads for statement in knl.statements))
    twins: dict[str, str] = {}
    firsts: dict[object, str] = {}
    for s in knl.statements:
        name, array = s.target.array, knl.named[s.target.array]
        if name not in knl.outputs or name in read or s.update or knl.writers_of(name)[1:]:
            firsts.clear()  # It may change what the others are computed from.
            continue
        work = s.loops, s.domain, s.conditions, s.target.index, s.value
        if (first := firsts.setdefault((work, array.dtype, array.shape), name)) != name:
            twins[name] = first
    if not twins:
        return knl, twins
    body = with_only(knl.source.body, lambda node: node.target.array not in twins)
    variables = (*(arg for arg in knl.args if arg.name not in twins), *knl.source.temporaries)
    return rebuilt(knl.name, body, variables, knl.assumptions), twins
