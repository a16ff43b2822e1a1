"""loopy's segmented reductions, and those that become instructions of their own.

A reduction may join the loop of other instructions, to read a temporary that they set in each
iteration. And `argmin` and `argmax` may carry any index along.
"""

from collections.abc import Iterator
from typing import NamedTuple

from kernelgen.compat.declarations import TemporaryVariable
from kernelgen.compat.description import Description, Instruction
from kernelgen.compat.errors import LoopyError
from kernelgen.frontend.reducers import Reduction
from kernelgen.ir.affine import without_rules
from kernelgen.ir.expr import (
    LEFT,
    RIGHT,
    TRUE,
    Access,
    Const,
    Expr,
    Monoid,
    Op,
    Reduce,
    Var,
    reduced_inames,
    replacer,
)
from kernelgen.ir.kernel import Namer
from kernelgen.ir.primitives.tuples import item_of, tuple_of
from kernelgen.ir.reducers import REDUCERS, Reducer, update_for
from kernelgen.ir.unfold import identity_of


def _segmented(inner: Reducer) -> Reduction:
    """On pairs of a value and a flag. A term whose flag is set starts the reduction anew."""
    (total, seen), (term, flag) = ([item_of(side, 0), item_of(side, 1)] for side in (LEFT, RIGHT))
    starts_anew = Op("not_equal", (flag, Const(0)))
    value = Op("where", (starts_anew, term, Op(inner.combine, (total, term))))
    combine = tuple_of(value, Op("bitwise_or", (seen, flag)))
    identity = Const(inner.identity("int64")), Const(0)
    monoid = Monoid(f"segmented_{inner.name}", identity, combine, False)
    return Reduction(monoid, (TRUE, TRUE), (total, seen), only_neutral_terms=False)


SEGMENTED = {f"segmented_{name}": _segmented(REDUCERS[name]) for name in ("sum", "product")}


class _Step(NamedTuple):
    target: Expr
    value: Expr
    inames: tuple[str, ...] = ()
    """The loops that it is in, beyond those of the whole instruction."""


def spell_out_reductions(description: Description) -> Description:
    """`description` must be settled."""
    speller = _Speller(description)
    instructions = tuple(part for each in description.instructions for part in speller.parts(each))
    declared = {name: TemporaryVariable(name) for name in speller.temporaries}
    return description.copy(
        instructions=instructions, declared={**description.declared, **declared}
    )


class _Speller:
    def __init__(self, description: Description) -> None:
        self.description = description
        ids = (each.id for each in description.instructions)
        self.namer = Namer([*description.names, *description.home, *ids])
        self.temporaries: list[str] = []

    def _temporary(self, stem: str) -> Access:
        self.temporaries.append(self.namer.name(stem))
        return Access(self.temporaries[-1])

    def _joins_a_loop(self, reader: Instruction) -> bool:
        reduced = frozenset() if reader.call else reduced_inames(*reader.values)
        needed = reader.reads | self.description.parameters(reduced) if reduced else ()
        writers = (each for name in needed for each in self.description.writers.get(name, ()))
        return any(writer.repeating_inames & reduced for writer in writers)

    def parts(self, whole: Instruction) -> Iterator[Instruction]:
        """Instructions that each wait for the one before. The last has the id of `whole`."""
        if not whole.call and (both := whole.within_inames & whole.reduction_inames()):
            raise LoopyError(
                f"'{whole}' reduces over '{min(both)}', and is also inside that loop. Take it out, "
                "or list its loops with {inames=...}."
            )
        best, joins = next(iter(whole.values), None), self._joins_a_loop(whole)
        if isinstance(best, Reduce) and len(whole.values) == 2:
            if joins or not isinstance(whole.values[1], Reduce):
                yield from self._chained(whole, *self._search(whole, best))
                return
            index = Op("cast", whole.values[1:], self.description.index_dtype)
            whole = whole.copy(values=(best, index))
        if joins:
            yield from self._chained(whole, *self._updates(whole))
        else:
            yield whole

    def _chained(
        self, whole: Instruction, starts: list[_Step], rest: list[_Step]
    ) -> Iterator[Instruction]:
        """The starts go ahead of the loops that they are for, and so cannot wait for those."""
        loops = {iname for step in rest for iname in step.inames}
        instructions = self.description.instructions
        outside = {each.id for each in instructions if loops.isdisjoint(each.within_inames)}
        last = whole.depends_on & outside
        for step in (*starts, *rest):
            part = whole.copy(
                id=whole.id if step is rest[-1] else self.namer.name(f"{whole.id}_part"),
                targets=(step.target,),
                values=(step.value,),
                within_inames=whole.within_inames.union(step.inames),
                depends_on=last if step in starts else whole.depends_on | last,
            )
            last = frozenset([part.id])
            yield part

    def _updates(self, whole: Instruction) -> tuple[list[_Step], list[_Step]]:
        starts, updates = [], []

        def as_total(node: Expr) -> Expr:
            if not isinstance(node, Reduce):
                return node.rebuild(tuple(map(as_total, node.children)))
            if node.op not in REDUCERS:
                raise LoopyError(
                    f"'{whole}' must take both results: value, index = {node.op}(...)."
                )
            total, combine = self._temporary(f"{node.op}_total"), REDUCERS[node.op].combine
            starts.append(_Step(total, identity_of(combine)))
            updates.append(_Step(total, Op(combine, (total, node.body)), node.inames))
            return total

        values = [as_total(without_rules(value)) for value in whole.values]
        return starts, [*updates, *map(_Step, whole.targets, values)]

    def _search(self, whole: Instruction, best: Reduce) -> tuple[list[_Step], list[_Step]]:
        """`whole` has the best value, and the index as an expression in where that lies."""
        search = Reduce(f"arg{best.op}", best.inames, best.domains, best.body)
        here = replacer({search: Var(best.inames[0])})
        value, index = self._temporary("best"), self._temporary("best_index")
        is_better = Op("less" if best.op == "min" else "greater", (best.body, value))
        worst = identity_of(update_for(best.op))
        starts = [_Step(value, worst), _Step(index, Const(-1))]
        return starts, [
            _Step(index, Op("where", (is_better, here(whole.values[1]), index)), best.inames),
            _Step(value, Op("where", (is_better, best.body, value)), best.inames),
            *map(_Step, whole.targets, (value, index)),
        ]
