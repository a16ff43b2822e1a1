"""The test that each statement may run all its iterations before the next one starts."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import product

from kernelgen.analysis.accesses import Site
from kernelgen.analysis.polyhedra import feasible
from kernelgen.check.pairs import conflicts, dependences
from kernelgen.check.placement import Placement
from kernelgen.ir.affine import Affine, variable
from kernelgen.ir.statement import Loop


def has_recurrence(placement: Placement, array: str) -> bool:
    """Whether a dependence through `array` runs against the text's order."""
    for sites in _loops_that_may_carry(placement.sites[array], 0):
        earliest = {pattern_of(site): site for site in reversed(sites)}
        latest = {pattern_of(site): site for site in sites}
        for first, second in product(latest.values(), earliest.values()):
            if _runs_against_the_text(placement, first, second):
                return True
    return False


def _loops_that_may_carry(sites: Sequence[Site], depth: int) -> Iterator[list[Site]]:
    """The sites in each outermost loop whose iterations may share an element."""
    by_loop: dict[Loop, list[Site]] = defaultdict(list)
    for site in sites:
        if depth < len(site.statement.loops):
            by_loop[site.statement.loops[depth]].append(site)
    for inside in by_loop.values():
        if all(map(adds, inside)) or not any(site.writes for site in inside):
            continue
        inner = {iname for site in inside for iname in site.statement.inames[depth:]}
        cells = [site.key + site.index for site in inside]
        if keeps_iterations_apart(cells, inside[0].statement.inames[depth], inner):
            yield from _loops_that_may_carry(inside, depth + 1)
        else:
            yield inside


def keeps_iterations_apart(
    cells: Sequence[Sequence[Affine]], iname: str, loops: Collection[str]
) -> bool:
    """Whether, along some axis, each iteration of the outermost of `loops` has its own stretch."""
    for subscripts in zip(*cells, strict=True):
        step, offsets = subscripts[0].factor(iname), [form.const for form in subscripts]
        rest = subscripts[0] - step * variable(iname)
        if rest.reads_data or not rest.names.isdisjoint(loops):
            continue
        if max(offsets) - min(offsets) < abs(step):
            if all(form.terms == subscripts[0].terms for form in subscripts):
                return True
    return False


def pattern_of(site: Site) -> object:
    """Sites of one pattern touch the same elements in the same iterations."""
    return site.access, site.statement.loops, tuple(site.instances), site.writes, adds(site)


def adds(site: Site) -> bool:
    return site.writes and site.statement.update == "add"


def _runs_against_the_text(placement: Placement, first: Site, second: Site) -> bool:
    """Whether `first`, which the text does not put earlier, must at times run before `second`."""
    if first.position < second.position or (adds(first) and adds(second)):
        return False
    if not (first.writes or (second.writes and first.position > second.position)):
        return False
    return may_precede(placement, first, second)


def may_precede(placement: Placement, first: Site, second: Site) -> bool:
    pairs = conflicts(placement, first, second, list(zip(first.key, second.key, strict=True)))
    return any(feasible(dependence.constraints) for dependence in dependences(pairs))
