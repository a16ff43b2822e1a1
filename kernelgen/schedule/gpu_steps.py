"""Where the steps of a sequential loop run: in one block, with barriers, or in many launches."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial

from kernelgen.analysis.accesses import Site
from kernelgen.ir.nest import NestLoop, positions
from kernelgen.lower.machine import WARP, Machine
from kernelgen.schedule.draft import Draft, Part, Recipe
from kernelgen.schedule.survey import Freedom, Region, Survey, inner_loops, power_of_two
from kernelgen.transforms.data import add_prefetch

_ONE_BLOCK = 2048
"""Up to this much repeated work, a barrier in one block beats a launch of several."""
FEWEST = 8
"""A shorter loop is not worth sharing among threads."""
_REPEATING_THREADS, _MOST_ROUNDS, _MOST_REPEATED_TERMS = 512, 16, 1 << 14
_NEIGHBOURING, _SCATTERED = 1 / 8, 1.0
"""The cycles that one multiprocessor takes for an access."""


def stays_in_one_block(region: Region, machine: Machine) -> bool:
    """Whether one block is through with it sooner than a launch for each step would be."""
    if not region.repeated:
        return False
    survey, steps = region.survey, steps_around(region)
    pairs = _hindrances_at(survey, steps)
    met = [pair for at in positions(region.root) for pair in pairs.get(at, ())]
    if met and region.band and keep_to_their_points(survey, met, region.band):
        return False
    return region.work <= _ONE_BLOCK or _is_quick(survey, steps, region.depth, machine)


def steps_around(region: Region) -> NestLoop:
    return region.survey.nest.paths[region.root.first][region.depth - 1]


@lru_cache(maxsize=4)
def _hindrances_at(survey: Survey, steps: NestLoop) -> dict[int, list[tuple[Site, Site]]]:
    """By the position of either end."""
    found = defaultdict(list)
    for pair in survey.hindrances.get(steps.loop.iname, ()):
        for position in {site.position for site in pair}:
            found[position].append(pair)
    return found


@lru_cache(maxsize=4)
def _is_quick(survey: Survey, steps: NestLoop, depth: int, machine: Machine) -> bool:
    if any(are_few_steps(survey, node) for node in survey.nest.loops(steps)):
        return False
    launches = len(list(survey.regions(steps, repeated=True)))
    return _cycles_in_one_block(survey, steps, depth) < launches * machine.launch_cycles


def are_few_steps(survey: Survey, loop: NestLoop) -> bool:
    """Whether it is a sequential loop that may be worth a block of its own shape."""
    iname = loop.loop.iname
    return (
        survey.freedom[iname] == Freedom.SEQUENTIAL and FEWEST <= survey.fixed_length(iname) <= WARP
    )


def broadcast_recipes(region: Region, machine: Machine) -> Iterator[Recipe]:
    """For a step's short reduction, and for the wide nest after it that reads the result.

    Each block of that nest repeats the reduction, which takes less time than another launch.
    """
    if not region.repeated or not (pair := _broadcast_in(region.survey, steps_around(region))):
        return
    threads = Part("thread", min(_REPEATING_THREADS, machine.block_threads), "l.0")
    is_one_wave = pair[1].work <= threads.length * _MOST_ROUNDS * machine.multiprocessors
    if not is_one_wave or stays_in_one_block(pair[1], machine):
        return
    if region.root is pair[0].root:
        yield partial(_reduce_in_each_block, region, threads)
    elif region.root is pair[1].root:
        yield partial(_stream_after_reduction, region, threads, machine)


@lru_cache(maxsize=4)
def _broadcast_in(survey: Survey, steps: NestLoop) -> tuple[Region, Region] | None:
    """The two nests, if they are all that the step has."""
    if len(loops := inner_loops(steps)) != 2:
        return None
    total, stream = (Region(survey, loop, True) for loop in loops)
    iname = total.root.loop.iname
    is_short = survey.lengths[iname] is not None and total.work <= _MOST_REPEATED_TERMS
    if not is_short or survey.freedom[iname] != Freedom.REDUCTION or inner_loops(total.root):
        return None
    is_wide = 1 <= len(stream.band) <= 2 and not stream.below and not survey.keeps_order(iname)
    return (total, stream) if is_wide else None


def _reduce_in_each_block(region: Region, threads: Part, draft: Draft) -> None:
    iname = region.root.loop.iname
    draft.comment(f"Each block reduces over {iname}, with all its loads under way at once.")
    rounds = Part("round", power_of_two(region.work / threads.length, 2, _MOST_ROUNDS), "unr")
    sweep = draft.cut(iname, "step", rounds, threads)["round"]
    for array in dict.fromkeys(site.access.array for site in region.sites):
        draft.call(add_prefetch, array, sweep, default_tag="unr")


def _stream_after_reduction(region: Region, threads: Part, machine: Machine, draft: Draft) -> None:
    *rows, fast = region.by_contiguity(region.band)
    draft.comment("There are no more blocks than multiprocessors.")
    each = power_of_two(region.work / (threads.length * machine.multiprocessors), 1, _MOST_ROUNDS)
    each = draft.choose("unroll", each, 2 * each)
    rounds = Part("round", each, "ilp")
    blocks = [draft.cut(row, "block", rounds)["block"] for row in rows]
    blocks.append(draft.cut(fast, "block", *([] if rows else [rounds]), threads)["block"])
    draft.blocks(blocks, 0, flat=False)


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
