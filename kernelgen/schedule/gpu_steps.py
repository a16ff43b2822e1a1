"""Where the steps of a sequential loop run: in one block, with barriers, or in many launches."""

from collections.abc import Iterable, Sequence

from kernelgen.analysis.accesses import Site
from kernelgen.ir.nest import NestLoop, positions
from kernelgen.lower.machine import Machine
from kernelgen.schedule.survey import Freedom, Region, Survey

_ONE_BLOCK = 2048
"""Up to this much repeated work, a barrier in one block beats a launch of several."""
_NEIGHBOURING, _SCATTERED = 1 / 8, 1.0
"""The cycles that one multiprocessor takes for an access."""


def stays_in_one_block(region: Region, machine: Machine) -> bool:
    """Whether one block is through with it sooner than a launch for each step would be."""
    if not region.repeated:
        return False
    survey, steps = region.survey, region.survey.nest.paths[region.root.first][region.depth - 1]
    own = positions(region.root)
    pairs = survey.hindrances.get(steps.loop.iname, ())
    met = [pair for pair in pairs if any(site.position in own for site in pair)]
    if met and region.band and keep_to_their_points(survey, met, region.band):
        return False
    launches = len(list(survey.regions(steps, repeated=True)))
    is_quick = _cycles_in_one_block(survey, steps, region.depth) < launches * machine.launch_cycles
    return region.work <= _ONE_BLOCK or is_quick


def keep_to_their_points(
    survey: Survey, pairs: Iterable[tuple[Site, Site]], band: Sequence[str]
) -> bool:
    """Whether each pair of accesses plainly meets at one point of the band only."""
    return all(
        any(
            a == b and a.names - survey.knl.sizes == {point} and a.factor(point)
            for a, b in zip(first.index + first.key, second.index + second.key, strict=True)
        )
        for first, second in pairs
        for point in band
    )


def _cycles_in_one_block(survey: Survey, steps: NestLoop, depth: int) -> float:
    """For one step. Its accesses decide, as they all pass through one multiprocessor."""
    total = 0.0
    for site in survey.sites_in(steps):
        free = (i for i in site.statement.inames[depth:] if survey.freedom[i] < Freedom.SEQUENTIAL)
        strides = [stride for iname in free if (stride := survey.stride(site, iname))]
        cycles = _NEIGHBOURING if min(strides, default=1) <= 1 else _SCATTERED
        total += cycles * survey.instances(site.position, depth)
    return total
