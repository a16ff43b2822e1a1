"""The statements that take one assignment's gradient back to what it reads."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from kernelgen.analysis.accesses import Site
from kernelgen.gradients import paths
from kernelgen.gradients.blocks import (
    Workspace,
    add_to,
    always_evaluated,
    assign,
    when,
)
from kernelgen.gradients.derivatives import NoDerivative, Share, find_shares
from kernelgen.gradients.gathers import only_if
from kernelgen.gradients.state import State
from kernelgen.gradients.steps import refusal
from kernelgen.ir import source
from kernelgen.ir.expr import Access, Const, Expr, fold, largest_replacer, walk
from kernelgen.ir.source import Assign, Block, Node


class Rule(NamedTuple):
    forward: Block
    backward: Block = ()
    tapes: frozenset[str] = frozenset()
    """The parts of the value that `forward` stores for `backward`."""
    needed: Sequence[Site] = ()
    """The reads that `backward` repeats."""
    scalars: Sequence[str] = ()
    """The temporaries of `backward` alone."""


@dataclass
class Adjoints:
    work: Workspace
    state: State
    names: Mapping[str, str]
    """The gradient of each variable that lies between an input and an output."""
    inputs: Collection[str]
    varied_writes: Sequence[Site]
    parallel: Collection[str]
    has_choices: bool
    """Whether data decides which values are used."""

    def rule(self, node: Assign) -> Rule:
        if node.target.array not in self.names:
            return Rule((node,))
        seed = cell = self._gradient(node.target)
        backward: list[Node] = []
        scalars = []
        if meets_itself := self.state.may_read_its_target(node):
            seed = self.work.scalar("seed")
            scalars.append(seed.array)
            backward.append(assign(seed, cell, node.line))
        try:
            shares = find_shares(node.value, seed, self.names)
        except NoDerivative as error:
            raise refusal(f"'{error}'", node.line) from None
        shares = [share._replace(value=self._guarded(node, share, seed)) for share in shares]
        own = self._own_gradient(node, [s for s in shares if s.read is node.target], seed)
        counts = Counter(share.read.array for share in shares)

        def by_array(share: Share) -> tuple[int, str]:
            """The likeliest to become gathers come first, so that the others stay in one nest."""
            return -counts[share.read.array], share.read.array

        additions = [
            added
            for read, conditions, value in sorted(shares, key=by_array)
            if read is not node.target
            for added in when(
                conditions, (add_to(self._gradient(read), value, node.line),), node.line
            )
        ]
        backward += (*own, *additions) if meets_itself else (*additions, *own)
        if not (own or additions):
            return Rule((node,))
        return self._with_parts_stored(node, tuple(backward))._replace(scalars=scalars)

    def _gradient(self, access: Access) -> Access:
        return Access(self.names[access.array], access.index)

    def _guarded(self, node: Assign, share: Share, seed: Expr) -> Expr:
        """A test in a product costs much of its time, so only a choice or a pole earns one."""
        is_in_nest = set(self.state.write_of(node).statement.inames[-1:]) & set(self.parallel)
        if is_in_nest and not self.has_choices and paths.is_polynomial(share.value):
            return share.value
        return paths.guarded(share.value, seed)

    def _own_gradient(self, node: Assign, shares: Sequence[Share], seed: Expr) -> Block:
        """Gives the target the gradient of the value that it held before."""
        write = self.state.write_of(node)
        if write.access.array not in self.inputs:
            if not write.reads and not self.state.overwrites(write, self.varied_writes):
                return ()
        total = fold("add", [only_if(s.conditions, s.value) for s in shares] or [Const(0.0)])
        return () if total is seed else (assign(self._gradient(node.target), total, node.line),)

    def _with_parts_stored(self, node: Assign, backward: Block) -> Rule:
        """Stores parts of the value, if that takes less than keeping the arrays that they read."""
        lost = {
            read
            for read in _reads(backward)
            if any(map(self.state.is_overwritten, self.state.reads_of(node, [read])))
        }
        evaluated = always_evaluated([node.value, *node.target.index])
        found = (
            part for e in source.expressions_in(backward) for part in _largest(e, evaluated, lost)
        )
        parts = list(dict.fromkeys(found))
        loops = set(self.state.write_of(node).statement.inames).intersection(self.parallel)
        allowed = len({read.array for read in lost}) + sum(
            not paths.is_polynomial(p) for p in parts
        )
        tapes: dict[Expr, Expr] = {}
        forward: Block = (node,)
        if parts and len(parts) <= allowed and all(loops <= read.names for read in lost):
            tapes = {part: self.work.scalar(f"{node.target.array}_part") for part in parts}
            backward = source.rewritten(backward, largest_replacer(tapes))
            stores = [
                Assign(Access(min(t.arrays)), part, node.line, "") for part, t in tapes.items()
            ]
            value = node.value if node.atomic else largest_replacer(tapes)(node.value)
            forward = (*stores, replace(node, value=value))
        names = frozenset(name for tape in tapes.values() for name in tape.arrays)
        return Rule(forward, backward, names, self.state.reads_of(node, _reads(backward)))


def _reads(block: Block) -> list[Access]:
    return [expr for expr in walk(*source.expressions_in(block)) if isinstance(expr, Access)]


def _largest(expr: Expr, among: Collection[Expr], lost: set[Access]) -> Iterator[Expr]:
    """The largest parts of `expr` that are `among` those, and hold one of the `lost` reads."""
    if lost.isdisjoint(walk(expr)):
        return
    if expr in among:
        yield expr
    else:
        yield from (part for child in expr.children for part in _largest(child, among, lost))
