"""A few dozen steps on a small working set, which a block keeps in local memory.

A step waits for each instruction of its slowest thread. So threads share even short loops, and a
sum over the earlier steps becomes one term for each of the later ones.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache, partial

from kernelgen.ir.nest import Nest, NestLoop, positions
from kernelgen.lower.machine import WARP, Machine
from kernelgen.schedule.cost import is_plain_arithmetic
from kernelgen.schedule.draft import Draft, Part, Recipe, any_of
from kernelgen.schedule.gpu_steps import FEWEST, are_few_steps, stays_in_one_block, steps_around
from kernelgen.schedule.survey import Freedom, Region, Survey, inner_loops
from kernelgen.transforms.data import add_prefetch, buffer_array
from kernelgen.transforms.hoisting import push_terms
from kernelgen.transforms.layout import pad_array

_ACROSS = Part("thread", WARP, "l.0")
_ROWS_ALONE, _ROWS_OF_POINTS = 16, 8
"""The rows of threads in a block that is the only one, and in one of many."""


def small_step_recipes(region: Region, machine: Machine) -> Iterator[Recipe]:
    """For a nest inside such steps, and for one whose few points each take them."""
    survey, points = region.survey, region.survey.points(region.band)
    if region.repeated and _is_one_small_block(survey, steps := steps_around(region), machine):
        is_first = region.root is inner_loops(steps)[0]
        yield partial(_block_for_each, [], survey, steps, machine) if is_first else _nothing
    elif region.band and region.band_loops[-1].body == region.below[:1]:
        steps = region.below[0]
        if not _is_small(survey, steps) or stays_in_one_block(region, machine):
            return
        # Without the branches of a division, a thread overlaps the steps that it takes by itself.
        overlaps = all(is_plain_arithmetic(survey, at) for at in positions(steps))
        if points < WARP:
            yield partial(_block_for_each, region.band, survey, steps, machine)
        elif points <= 2 * WARP * machine.multiprocessors and not overlaps:
            yield partial(_row_for_each_point, region)


def _nothing(draft: Draft) -> None:
    """The recipe of the steps' first nest has scheduled them all."""


def _is_small(survey: Survey, steps: NestLoop) -> bool:
    iname, inner = steps.loop.iname, [node.loop.iname for node in survey.nest.loops(steps)]
    return (
        are_few_steps(survey, steps)
        and any(survey.fixed_length(i) >= FEWEST for i in inner)
        and all(survey.fixed_length(i) <= WARP for i in inner)
        and all(survey.freedom[i] == Freedom.PARALLEL or _grows(survey, i, iname) for i in inner)
        and all(part.is_index for site in survey.sites_in(steps) for part in site.access.index)
    )


def _grows(survey: Survey, iname: str, steps: str) -> bool:
    """Whether it is the loop of a reduction over the earlier steps."""
    ends = (c for c in survey.statements_in[iname][0].domain if c.names == {iname, steps})
    is_sum = survey.freedom[iname] == Freedom.REDUCTION and not survey.keeps_order(iname)
    return is_sum and any((c.factor(steps), c.factor(iname)) == (1, -1) for c in ends)


@lru_cache(maxsize=4)
def _is_one_small_block(survey: Survey, steps: NestLoop, machine: Machine) -> bool:
    nests = survey.regions(steps, repeated=True)
    return _is_small(survey, steps) and all(stays_in_one_block(each, machine) for each in nests)


def _block_for_each(
    points: Sequence[str], survey: Survey, steps: NestLoop, machine: Machine, draft: Draft
) -> None:
    draft.comment(f"One block takes the steps of {steps.loop.iname}, in local memory.")
    down = Part("thread", min(_ROWS_ALONE, machine.block_threads // WARP), "l.1")
    if points:
        draft.blocks(points, 0, flat=False)
    _share_loops(draft, survey, steps, [_ACROSS, down])
    _stage(draft, survey, steps, [], down)


def _row_for_each_point(region: Region, draft: Draft) -> None:
    steps, down = region.below[0], Part("thread", _ROWS_OF_POINTS, "l.1")
    draft.comment(f"A row of threads takes each point's steps of {steps.loop.iname}.")
    *others, longest = sorted(region.band, key=region.survey.extents.__getitem__)
    block, row = draft.cut(longest, "block", down).values()
    draft.order([*others, block, row])
    draft.blocks([*others, block], 0, flat=False)
    _share_loops(draft, region.survey, steps, [_ACROSS])
    _stage(draft, region.survey, steps, [row], down)


def _share_loops(draft: Draft, survey: Survey, steps: NestLoop, axes: Sequence[Part]) -> None:
    """The innermost loops go to the first of `axes`, and those around them to the second."""
    iname, inner = steps.loop.iname, [node.loop.iname for node in survey.nest.loops(steps)]
    before = {*draft.knl.inames}.difference(inner)
    for reduced in (i for i in inner if survey.freedom[i] == Freedom.REDUCTION):
        draft.call(push_terms, reduced, iname, draft.suffix("_on"))
    heights: dict[str, int] = {}
    for node in Nest(draft.knl.statements, {}).loops():
        if node.loop.iname not in before:
            below = (heights[each.loop.iname] + 1 for each in inner_loops(node))
            heights[node.loop.iname] = max(below, default=0)
    for own, height in heights.items():
        if height < len(axes):
            _deal_out(draft, own, axes[height])


def _deal_out(draft: Draft, iname: str, threads: Part) -> None:
    draft.tag({draft.cut(iname, "round", threads)["round"]: "unr"})


def _stage(draft: Draft, survey: Survey, steps: NestLoop, rows: list[str], down: Part) -> None:
    """Copy what the steps touch to local memory, for all the block's `rows`."""
    iname, sites = steps.loop.iname, survey.sites_in(steps)
    inside, before = draft.knl.statements_in(iname), draft.knl.named
    inner = (i for s in inside for i in s.inames[s.inames.index(iname) :])
    sweep, within = ",".join(dict.fromkeys([*rows, *inner])), any_of({s.id for s in inside})
    options = {"within": within, "temporary_address_space": "local", "default_tag": None}
    for array in dict.fromkeys(site.access.array for site in sites):
        own = [site for site in sites if site.access.array == array]
        is_outer = before[array].kind == "array" or len(own) < len(survey.placement.sites[array])
        if is_outer and any(statement.touches(array) for statement in inside):
            transform = buffer_array if any(site.writes for site in own) else add_prefetch
            draft.call(transform, array, sweep, **options)
    copies = (s for s in draft.knl.statements if s.serves and s.serves.array not in before)
    for loops in dict.fromkeys(s.inames[len(s.serves.key) :] for s in copies if s.serves):
        for own_loop, threads in zip(reversed(loops), (_ACROSS, down), strict=False):
            _deal_out(draft, own_loop, threads)
    for tile in (t for t in draft.knl.temporaries if t.name not in before and t.shape[1:]):
        if tile.shape[-1].const % 2 == 0:
            draft.call(pad_array, tile.name, 1)
