"""When and where each statement runs: what the checker compares with the source."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from kernelgen.analysis.accesses import Site, sites_by_array
from kernelgen.ir.affine import Affine, constant, variable
from kernelgen.ir.cached import cached
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.nest import Nest, NestLoop
from kernelgen.ir.primitives.effects import is_fetch
from kernelgen.ir.tags import AXES, BLOCK_AXES, THREAD_AXES
from kernelgen.ir.variable import Control, Space

Place = Mapping[str, Affine | None]
"""The position on each hardware axis in use; None for all positions at once."""

OWNER_AXES: dict[Space, tuple[str, ...]] = {"private": AXES, "local": BLOCK_AXES, "global": ()}
"""Two accesses reach the same memory of a space only if their places agree on these axes."""


class Need(NamedTuple):
    """A barrier, or a new launch, must come between two statements.

    `carrier` is the loop in a later iteration of which the sink runs, if any.
    """

    source: int
    sink: int
    carrier: NestLoop | None
    launch: bool


@dataclass(frozen=True)
class Placement:
    """A kernel, with the address space of each of its temporaries."""

    knl: Kernel
    nest: Nest
    spaces: Mapping[str, Space]

    def space(self, name: str) -> Space:
        return self.spaces.get(name, "global")

    @cached
    def sites(self) -> Mapping[str, list[Site]]:
        return sites_by_array(self.knl.statements)

    @cached
    def hardware(self) -> list[dict[str, str]]:
        """For each statement, its iname on each of the axes that it has."""
        tags = self.knl.tags
        return [{tags[i]: i for i in s.inames if tags.get(i) in AXES} for s in self.knl.statements]

    @cached
    def axes(self) -> tuple[str, ...]:
        used = {axis for on_axis in self.hardware for axis in on_axis}
        return tuple(axis for axis in AXES if axis in used)

    @cached
    def replicated(self) -> list[frozenset[str]]:
        """For each statement, the axes that it lacks but runs all along.

        Where threads keep their own copies of a temporary, each has to compute its copy.
        """
        spread: dict[str, set[str]] = {name: set() for name in self.spaces}
        statements = self.knl.statements
        # An old value is taken wherever its atomic update runs.
        homes = [statements[at - is_fetch(s.value)].target.array for at, s in enumerate(statements)]
        rows = list(zip(statements, homes, self.hardware, strict=True))
        changed = bool(self.axes)
        while changed:
            changed = False
            for statement, home, on_axis in reversed(rows):
                runs_on = {*on_axis, *spread.get(home, ())}
                for name in (statement.target.array, *statement.reads):
                    if name in spread and (new := self._copied_over(name, runs_on) - spread[name]):
                        spread[name] |= new
                        changed = True
        return [frozenset(spread.get(home, ())).difference(on_axis) for _, home, on_axis in rows]

    @cached
    def fetches(self) -> frozenset[int]:
        """The statements that take the old value of the atomic update before them."""
        return frozenset(at for at, s in enumerate(self.knl.statements) if is_fetch(s.value))

    def _copied_over(self, name: str, axes: set[str]) -> set[str]:
        if isinstance(self.knl.named[name], Control) and not axes.isdisjoint(THREAD_AXES):
            # It may decide a loop around a barrier, which all of a block's threads must enter.
            axes = axes | set(THREAD_AXES).intersection(self.axes)
        return axes.intersection(OWNER_AXES[self.spaces[name]])

    @cached
    def place(self) -> Callable[[Site], Place]:
        return cache(self._find_place)

    def _find_place(self, site: Site) -> Place:
        on_axis, everywhere = self.hardware[site.position], self.replicated[site.position]
        if site.writes and site.statement.collective:
            # The total reaches every thread's private copy, or else is stored by the first.
            joined = {axis for axis, iname in on_axis.items() if iname in site.statement.collective}
            on_axis = {axis: iname for axis, iname in on_axis.items() if axis not in joined}
            everywhere |= joined if self.space(site.access.array) == "private" else set()
        if site.statement.mma and not site.writes:
            # The threads of an instruction read its factors for each other.
            threads = site.statement.mma.thread.names
            everywhere |= {axis for axis, iname in on_axis.items() if iname in threads}
            on_axis = {axis: iname for axis, iname in on_axis.items() if iname not in threads}
        at_zero: dict[str, Affine | None] = dict.fromkeys(self.axes, constant(0))
        return at_zero | dict.fromkeys(everywhere) | {a: variable(i) for a, i in on_axis.items()}
