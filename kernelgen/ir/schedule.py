"""The schedule: the statements that are to compute what a kernel's source does."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from kernelgen.ir import source
from kernelgen.ir.expr import Expr, Rewriter
from kernelgen.ir.records import replace
from kernelgen.ir.statement import Statement, rewrite_statements
from kernelgen.ir.variable import Temporary

Statements = tuple[Statement, ...]


class Rewrite(NamedTuple):
    """A scan's algebra, which is trusted: the statements `after` do what those `before` did."""

    before: Statements
    after: Statements


class Restatement(NamedTuple):
    """The program that `fuse_reductions` has made of the source, by algebra that is trusted."""

    body: source.Block
    indices: tuple[str, ...]
    types: tuple[tuple[str, Expr], ...]
    """For some ids, the source's expression, whose type the statement's value stands for."""

    def rewritten(self, rewrite: Rewriter) -> "Restatement":
        types = tuple((id, rewrite(value)) for id, value in self.types)
        return Restatement(source.rewritten(self.body, rewrite), self.indices, types)


@dataclass(frozen=True)
class Schedule:
    """All that a transform may change without changing the result."""

    statements: Statements
    temporaries: tuple[Temporary, ...]
    """The storage of the source's temporaries, and the temporaries that transforms have added."""
    tags: tuple[tuple[str, str], ...] = ()
    slabs: tuple[tuple[str, tuple[int, int]], ...] = ()
    """Loops whose first and last few iterations get their own code. Their order stays the same."""
    block_rows: int = 1
    """Blocks start in bands of this many values of g.1."""
    resident_blocks: int = 0
    """If positive, a GPU starts this many blocks a multiprocessor, which share all the tiles."""
    cached_updates: tuple[tuple[str, int], ...] = ()
    """Arrays whose atomic additions a block gathers, each with the cells that it keeps for them."""
    special_sizes: tuple[tuple[str, int], ...] = ()
    """A call that has all of these sizes runs code that was compiled for them."""
    rewrites: tuple[Rewrite, ...] = ()
    restated: Restatement | None = None
    """If there is one, the statements' times are in it, and they are proved against it."""

    def with_statements_changed(self, change: Callable[[Statements], Statements]) -> "Schedule":
        rewrites = tuple(Rewrite(change(before), change(after)) for before, after in self.rewrites)
        return replace(self, statements=change(self.statements), rewrites=rewrites)

    def rewritten(self, rewrite: Rewriter) -> "Schedule":
        schedule = self.with_statements_changed(lambda old: rewrite_statements(old, rewrite))
        temporaries = tuple(t.rewritten(rewrite) for t in self.temporaries)
        restated = self.restated and self.restated.rewritten(rewrite)
        return replace(schedule, temporaries=temporaries, restated=restated)
