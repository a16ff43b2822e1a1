"""A kernel as loopy sees it: instructions that are ordered only by their dependences."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from itertools import count
from typing import Literal, Self

from kernelgen.compat.declarations import Declaration, Record
from kernelgen.compat.errors import LoopyError
from kernelgen.errors import did_you_mean
from kernelgen.frontend.loop_domains import Domain
from kernelgen.frontend.pending import KernelCall, element_of
from kernelgen.ir.cached import cached
from kernelgen.ir.expr import (
    Access,
    Expr,
    Reduce,
    Rewriter,
    Rule,
    Var,
    all_of,
    conjuncts,
    nodes_of,
    reduced_inames,
    rewriter,
    walk,
)
from kernelgen.ir.source import Line
from kernelgen.transforms.lookup import matching_ids


@dataclass(frozen=True, eq=False)
class Instruction(Record):
    """`targets = values`. One with no values does nothing but carry dependences.

    Its scalars are all accesses: which of them are sizes is settled when the kernel is built.
    """

    id: str
    line: Line
    targets: tuple[Expr, ...] = ()
    values: tuple[Expr, ...] = ()
    predicates: tuple[Expr, ...] = ()
    within_inames: frozenset[str] = frozenset()
    inames_are_final: bool = False
    """If not, it also gets the loops in which what it reads is written."""
    depends_on: frozenset[str] = frozenset()
    """Ids, with wildcards, or matches like `writes:a`."""
    dependences_are_final: bool = False
    """If not, it also waits for the only writer of anything that it reads."""
    priority: int = 0
    atomic: bool = False
    tags: frozenset[str] = frozenset()
    barrier: Literal["local", "global"] | None = None

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.targets + self.values + self.predicates

    @cached
    def written(self) -> tuple[str, ...]:
        return tuple(element_of(target).array for target in self.targets)

    @cached
    def reads(self) -> frozenset[str]:
        subscripts = (part for target in self.targets for part in element_of(target).index)
        return frozenset().union(*(e.arrays for e in (*subscripts, *self.values, *self.predicates)))

    @cached
    def repeating_inames(self) -> frozenset[str]:
        """Its loops that set the same elements anew in each iteration."""
        return self.within_inames.difference(*(target.names for target in self.targets))

    def reduction_inames(self) -> frozenset[str]:
        return reduced_inames(*self.expressions)

    @property
    def call(self) -> KernelCall | None:
        return next((value for value in self.values if isinstance(value, KernelCall)), None)

    def rewritten(self, rewrite: Callable[[Expr], Expr]) -> Self:
        names = "targets", "values", "predicates"
        parts = {name: tuple(map(rewrite, getattr(self, name))) for name in names}
        return self if parts.items() <= vars(self).items() else self.copy(**parts)

    def waiting_for(self, ids: Iterable[str]) -> Self:
        return self.copy(depends_on=self.depends_on.union(ids))

    def renamed(self, names: Mapping[str, str]) -> Self:
        inames = frozenset(names.get(iname, iname) for iname in self.within_inames)
        return self.rewritten(_renamer(names)).copy(within_inames=inames)

    def __str__(self) -> str:
        return self.line.text


@dataclass(frozen=True)
class Description(Record):
    name: str
    domains: tuple[Domain, ...]
    """In these and in the assumptions, scalars all count as sizes."""
    instructions: tuple[Instruction, ...]
    declared: Mapping[str, Declaration | None] = field(default_factory=dict)
    """In the order of the arguments. None stands for a bare name."""
    _: KW_ONLY
    infers_arguments: bool = True
    assumptions: tuple[Expr, ...] = ()
    loop_priorities: tuple[tuple[str, ...], ...] = ()
    block_orders: tuple[tuple[str, ...], ...] = ()
    """How the `for` blocks are nested. It counts where priorities say nothing."""
    default_order: str = "C"
    index_dtype: str = "int32"

    def with_each(self, change: Callable[[Instruction], Instruction]) -> Self:
        return self.copy(instructions=tuple(map(change, self.instructions)))

    def rewritten(self, rewrite: Rewriter) -> Self:
        return self.with_each(lambda each: each.rewritten(rewrite))

    def renamed(self, names: Mapping[str, str]) -> Self:
        """With other names for some of its variables, sizes, loops and rules."""
        rewrite = _renamer(names)

        def renamed_all(old: Iterable[str]) -> tuple[str, ...]:
            return tuple(names.get(name, name) for name in old)

        return self.copy(
            instructions=tuple(each.renamed(names) for each in self.instructions),
            domains=tuple(
                Domain(renamed_all(each.inames), rewrite(each.condition), each.text)
                for each in self.domains
            ),
            assumptions=tuple(map(rewrite, self.assumptions)),
            declared={names.get(n, n): d and d.renamed(names) for n, d in self.declared.items()},
            loop_priorities=tuple(map(renamed_all, self.loop_priorities)),
            block_orders=tuple(map(renamed_all, self.block_orders)),
        )

    def with_loop_duplicated(self, ids: Collection[str], old: str, new: str | None) -> Self:
        """Some instructions have their own copy of a loop."""
        if old not in self.home:
            raise LoopyError(f"there is no loop '{old}'.{did_you_mean(old, self.home)}")
        taken = self.names.union(self.home)
        if new in taken:
            raise LoopyError(f"the name '{new}' is already in use.")
        name = new or unused_name(old, taken)
        home = self.home[old]
        parts = conjuncts(home.condition)
        condition = all_of(dict.fromkeys((*parts, *map(_renamer({old: name}), parts))))
        at = home.inames.index(old) + 1
        wider = Domain((*home.inames[:at], name, *home.inames[at:]), condition, home.text)
        widened = self.copy(domains=tuple(wider if each is home else each for each in self.domains))
        return widened.with_each(lambda each: each.renamed({old: name}) if each.id in ids else each)

    @property
    def expressions(self) -> list[Expr]:
        return [expr for each in self.instructions for expr in each.expressions]

    @cached
    def home(self) -> dict[str, Domain]:
        """The domain of each iname, in the order in which they are declared."""
        return {iname: domain for domain in self.domains for iname in domain.inames}

    @cached
    def writers(self) -> dict[str, list[Instruction]]:
        writers = defaultdict(list)
        for instruction in self.instructions:
            for name in instruction.written:
                writers[name].append(instruction)
        return dict(writers)

    @cached
    def read_names(self) -> frozenset[str]:
        in_domains = self.parameters(self.home) - self.home.keys()
        return frozenset(in_domains).union(*(each.reads for each in self.instructions))

    @cached
    def names(self) -> frozenset[str]:
        """Of its variables and sizes."""
        return self.read_names.union(self.writers, self.declared)

    @cached
    def called(self) -> set[str]:
        """The functions that are not built in, which have to be kernels."""
        return {node.callee for node in walk(*self.expressions) if isinstance(node, KernelCall)}

    def parameters(self, inames: Iterable[str]) -> set[str]:
        """The sizes, the data and the loops of other domains that these loops depend on."""
        parameters: set[str] = set()
        for domain in {self.home[iname] for iname in inames}:
            parameters |= domain.condition.names.difference(domain.inames) | domain.condition.arrays
        return parameters

    def linked_inames(self, inames: Iterable[str]) -> set[str]:
        """These loops, and those that share a bound with them, directly or through others."""
        bounds = [part.names for each in self.domains for part in conjuncts(each.condition)]
        linked = set(inames)
        while more := {i for b in bounds if b & linked for i in b if i in self.home} - linked:
            linked |= more
        return linked

    def matching(self, match: str | None) -> list[Instruction]:
        """The instructions that meet a match like `id:load* and not writes:a`."""
        ids = matching_ids(match or "", {each.id: self._traits(each) for each in self.instructions})
        return [each for each in self.instructions if each.id in ids]

    def _traits(self, instruction: Instruction) -> dict[str, Iterable[str]]:
        return {
            "id": [instruction.id],
            "tag": instruction.tags,
            "iname": instruction.within_inames,
            "reads": instruction.reads | rules_in(instruction.values),
            "writes": instruction.written,
            "in_kernel": [self.name],
        }


def _renamer(names: Mapping[str, str]) -> Callable[[Expr], Expr]:
    def rename(node: Expr) -> Expr:
        match node:
            case Access(array=name) if name in names:
                return Access(names[name], node.index)
            case Rule(name=name) if name in names:
                return Rule(names[name], node.params, node.args, node.body)
            case Var(name=name) if name in names:
                return Var(names[name])
            case Reduce():
                inames = tuple(names.get(iname, iname) for iname in node.inames)
                return Reduce(node.op, inames, node.domains, node.body)
        return node

    return rewriter(rename)


def rules_in(exprs: Iterable[Expr]) -> set[str]:
    return {node.name for node in nodes_of(Rule, *exprs)}


def unused_name(stem: str, taken: Collection[str]) -> str:
    """The name that loopy would choose: `stem`, or else the first free one from `stem_0` on."""
    if stem not in taken:
        return stem
    numbered = re.fullmatch(r"(.+)_(\d+)", stem)
    base, first = (numbered[1], int(numbered[2])) if numbered else (stem, 0)
    return next(name for number in count(first) if (name := f"{base}_{number}") not in taken)
