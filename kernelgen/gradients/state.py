"""What a program's statements do to each other's values: the facts that a sweep goes by."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import combinations_with_replacement

from kernelgen.analysis.accesses import Site
from kernelgen.analysis.polyhedra import feasible, unequal
from kernelgen.check.pairs import conflicts
from kernelgen.check.placement import Placement
from kernelgen.frontend.flatten import as_accumulation
from kernelgen.gradients.blocks import with_each
from kernelgen.gradients.recurrences import adds, keeps_iterations_apart, may_precede, pattern_of
from kernelgen.ir.affine import all_equal, variable
from kernelgen.ir.expr import Access, array_renamer
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.nest import Nest
from kernelgen.ir.source import Assign, Block, For, While, assignments
from kernelgen.ir.variable import Generated


class State:
    """For a plain kernel whose assignments all have different ids."""

    def __init__(self, knl: Kernel) -> None:
        self.knl = knl = knl.with_statements(map(as_accumulation, knl.statements))
        self._placement = Placement(knl, Nest(knl.statements, {}), {})
        self.sites = {
            name: sites
            for name, sites in self._placement.sites.items()
            if not isinstance(knl.named[name], Generated)
        }
        self._sites_of: dict[str, list[Site]] = defaultdict(list)
        for site in (site for sites in self.sites.values() for site in sites):
            self._sites_of[site.statement.id].append(site)
        self.precedes = cache(self._precedes)

    def program(self) -> Block:
        """The source, with a name of its own for each use of a temporary that meets no other."""

        def name_parts(node: Assign) -> Assign:
            sites = self._sites_of[node.id]
            parts = {self.knl.named[s.access.array].label: s.access.array for s in sites}
            rename = array_renamer(parts)
            return replace(node, target=node.target.rewritten(rename), value=rename(node.value))

        return with_each(self.knl.source.body, name_parts)

    def depth_of(self, name: str) -> int:
        """The number of loops within one iteration of which the variable's values live."""
        return len(self.sites[name][0].key)

    def sites_in(self, block: Block) -> list[Site]:
        return [site for node in assignments(block) for site in self._sites_of[node.id]]

    def write_of(self, node: Assign) -> Site:
        sites = self._sites_of[node.id]
        return next(site for site in sites if site.writes)

    def reads_of(self, node: Assign, accesses: Iterable[Access]) -> list[Site]:
        """The sites of some of the assignment's reads."""
        found = []
        for access in accesses:
            sites = [
                s for s in self._sites_of[node.id] if s.reads and s.access.array == access.array
            ]
            found += [site for site in sites if site.access.index == access.index] or sites
        return found

    def may_read_its_target(self, node: Assign) -> bool:
        """Whether the assignment may read the element that it writes by other subscripts."""
        write = self.write_of(node)
        return any(
            feasible(piece + all_equal(zip(s.index, write.index, strict=True)))
            for s in self._sites_of[node.id]
            if s.access.array == write.access.array and s.access is not write.access
            for piece in s.instances
        )

    def _precedes(self, first: Site, second: Site) -> bool:
        """Whether `first` may touch an element before `second` touches it."""
        if first is second and first.reads:
            return True
        return may_precede(self._placement, first, second)

    def overwrites(self, write: Site, others: Iterable[Site]) -> bool:
        array = write.access.array
        return any(self.precedes(other, write) for other in others if other.access.array == array)

    def is_overwritten(self, read: Site) -> bool:
        return any(self.precedes(read, s) for s in self.sites[read.access.array] if s.writes)

    def shared_sites(self, loop: For | While, depth: int) -> dict[str, list[Site]]:
        """By variable, for those that a loop inside `depth` others writes and does not own."""
        sites = defaultdict(list)
        for site in self.sites_in(loop.body):
            if len(site.key) <= depth < len(site.statement.loops):
                sites[site.access.array].append(site)
        return {name: own for name, own in sites.items() if any(site.writes for site in own)}

    def is_parallel(self, loop: For, depth: int) -> bool:
        """Whether its iterations share no element but those of arrays that they only add to."""
        shared = self.shared_sites(loop, depth).values()
        return all(all(map(adds, sites)) or self._are_apart(sites, depth) for sites in shared)

    def sums_in(self, loop: For, depth: int) -> Collection[str]:
        """The arrays of a parallel loop to whose elements several iterations may add."""
        shared = self.shared_sites(loop, depth).items()
        return [n for n, own in shared if all(map(adds, own)) and not self._are_apart(own, depth)]

    def _are_apart(self, sites: Sequence[Site], depth: int) -> bool:
        inames = sites[0].statement.inames
        inner = {iname for site in sites for iname in site.statement.inames[depth:]}
        if keeps_iterations_apart([site.index for site in sites], inames[depth], inner):
            return True
        outer = [(variable(iname), variable(iname)) for iname in inames[:depth]]
        distinct = {pattern_of(site): site for site in sites}.values()
        for first, second in combinations_with_replacement(distinct, 2):
            if first.writes or second.writes:
                pairs = conflicts(self._placement, first, second, outer)
                own = variable(inames[depth])
                apart = unequal(own, pairs.prime(own))
                if any(feasible(case + order) for case in pairs.cases for order in apart):
                    return False
        return True
