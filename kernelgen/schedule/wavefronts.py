"""Wavefronts: skewing a nest that has no parallel loop, so that a GPU gets one."""

from collections.abc import Iterator
from contextlib import suppress

from kernelgen.ir.affine import variable
from kernelgen.ir.nest import NestLoop
from kernelgen.schedule.draft import Draft
from kernelgen.schedule.judge import REFUSALS, Judge
from kernelgen.schedule.survey import Freedom, Survey, inner_loops
from kernelgen.transforms.renaming import affine_map_inames

_SLOPES = (1, 2, 3, 4)
"""Enough for stencils that reach three elements, or for time steps around those that reach one."""
_NARROWEST_WAVE = 32
_MOST_SKEWED_STATEMENTS = 16
_WIDE_ENOUGH = 1 << 12
"""A nest with this much parallel work in each step is not skewed."""


def skew_sweeps(draft: Draft, judge: Judge) -> Draft:
    """From the inside out, each sequential loop around a sequential one joins the wave."""
    if not judge.machine.has_threads:
        return draft
    survey = judge.survey(draft)
    for *outer, wave in list(_sweeps(survey, survey.nest.root, [])):
        for iname in reversed(outer):
            if (skewed := _skewed(draft, judge, iname, wave)) is None:
                break
            draft, wave = skewed
    return draft


def _sweeps(survey: Survey, node: NestLoop, around: list[str]) -> Iterator[list[str]]:
    """Perfect nests of sequential loops with little parallel work inside, outermost first."""
    for child in inner_loops(node):
        iname = child.loop.iname
        if child.loop.flag or survey.lengths[iname] is None:
            yield from _sweeps(survey, child, [])
        elif survey.freedom[iname] == Freedom.SEQUENTIAL:
            chain = [*around, iname] if len(node.body) == 1 else [iname]
            below = [n.loop.iname for n in survey.nest.loops(child)]
            if any(survey.freedom[inner] == Freedom.SEQUENTIAL for inner in below):
                yield from _sweeps(survey, child, chain)
            elif (
                len(chain) > 1
                and min(survey.extents[i] for i in chain[-2:]) >= _NARROWEST_WAVE
                and survey.points(i for i in below if survey.freedom[i] == Freedom.PARALLEL)
                < _WIDE_ENOUGH
                and child.last - child.first < _MOST_SKEWED_STATEMENTS
            ):
                yield chain


def _skewed(draft: Draft, judge: Judge, outer: str, inner: str) -> tuple[Draft, str] | None:
    """The draft with the gentlest skew that makes `outer` parallel, and its sequential loop."""
    wave, lane = draft.name(f"{outer}_wave"), draft.name(f"{outer}_lane")
    for slope in _SLOPES:
        skewed = draft.copy()
        skewed.comment(f"Iterations of {outer} and {inner} on one diagonal are independent.")
        equations = [f"{wave} = {slope * variable(outer) + variable(inner)}", f"{lane} = {outer}"]
        with suppress(*REFUSALS):
            skewed.call(affine_map_inames, f"{outer},{inner}", f"{wave},{lane}", equations)
            if judge.survey(skewed).freedom[lane] <= Freedom.ATOMIC:
                judge.proof(skewed)
                return skewed, wave
    return None
