"""The usual variable, which needs no pairs of instances: an element stays with one iteration."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from kernelgen.analysis.accesses import Site, forced_equal
from kernelgen.analysis.coverage import runs_first
from kernelgen.check.pairs import accumulator_phase
from kernelgen.check.placement import Placement
from kernelgen.ir.affine import Affine
from kernelgen.ir.variable import Accumulator


def stays_in_place(placement: Placement, name: str) -> bool:
    """Whether one thread makes all accesses to a value, in one iteration and in the source's order.

    One statement may read or update it in a sequential loop of its own, as a reduction does. Such a
    variable needs no barrier or launch, and its values take turns in their cells.
    """
    sites = placement.sites[name]
    first, hardware = sites[0], placement.hardware[sites[0].position]
    for site in sites:
        statement, at = site.statement, site.position
        is_joint = statement.serves or statement.mma or statement.collective
        if site.access is not first.access or placement.hardware[at] != hardware:
            return False
        if is_joint or placement.replicated[at]:
            return False
    fixed = _inames_fixed_by((*first.index, *first.key), sites)
    looping = [site for site in sites if not fixed.issuperset(site.statement.inames)]
    if len({site.position for site in looping}) > 1 or not all(site.reads for site in looping):
        return False
    lanes = (iname for site in looping for iname in placement.nest.lanes[site.position])
    if not fixed.issuperset((*hardware.values(), *lanes)) or not _keep_order(placement, sites):
        return False
    if name not in placement.spaces:
        return True
    shared = placement.nest.shared(first.position, sites[-1].position)
    owners = {node.loop.iname for node in shared}
    if placement.space(name) != "private" or not owners <= fixed:
        return False
    owners.update(hardware.values(), placement.knl.sizes, _inames_fixed_by(first.index, sites))
    return all(part.names <= owners for part in first.key)


def _inames_fixed_by(forms: Iterable[Affine], sites: Sequence[Site]) -> set[str]:
    domain = sites[0].statement.domain
    for other in (site.statement.domain for site in sites):
        if other != domain:
            domain = tuple(constraint for constraint in domain if constraint in other)
    return forced_equal(((form, form) for form in forms), domain, domain)


def _keep_order(placement: Placement, sites: Sequence[Site]) -> bool:
    neighbours = ((a, b) for a, b in pairwise(sites) if a.position != b.position)
    if isinstance(placement.knl.named[sites[0].access.array], Accumulator):
        return all(accumulator_phase(a) <= accumulator_phase(b) for a, b in pairwise(sites))
    return all(runs_first(a.time, b.time) for a, b in neighbours)
