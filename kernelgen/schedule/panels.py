"""Putting off the points that a block of a recurrence's steps does not wait for.

Of a factorisation that leaves a small diagonal block, then panels whose points each take the steps
by themselves, and last a product that updates the rest.
"""

from collections import defaultdict
from functools import partial
from typing import NamedTuple

from kernelgen.analysis.accesses import Site
from kernelgen.analysis.ranges import implies
from kernelgen.ir.affine import Affine, substitution, variable
from kernelgen.ir.nest import NestLoop, positions
from kernelgen.ir.statement import Statement
from kernelgen.ir.variable import UserTemporary
from kernelgen.schedule.draft import Draft
from kernelgen.schedule.survey import Freedom, Survey
from kernelgen.transforms.hoisting import defer_loops
from kernelgen.transforms.layout import (
    privatize_temporaries_with_inames,
    set_temporary_address_space,
)
from kernelgen.transforms.renaming import affine_map_inames, partition_iname, rename_iname


class Point(NamedTuple):
    """A parallel loop inside the steps, along one axis of what they write."""

    axis: int
    subscript: Affine
    turn: Affine | None
    """The step that comes to this point, if the loop runs over those that are yet to come."""


def points_in(survey: Survey, steps: NestLoop) -> dict[str, Point]:
    """By loop, outer ones first."""
    points, sites = {}, survey.sites_in(steps)
    if any(not subscript.is_index for site in sites for subscript in site.access.index):
        return {}
    for node in reversed(list(survey.nest.loops(steps))):
        iname = node.loop.iname
        writes = (site for site in sites if site.writes and site.position in positions(node))
        along = [
            (site, axis)
            for site in writes
            for axis in range(-len(site.index), 0)
            if abs(site.index[axis].factor(iname)) == 1
        ]
        if along and survey.freedom[iname] == Freedom.PARALLEL and survey.fixed_length(iname) > 1:
            site, axis = min(along, key=partial(_rank, iname))
            turn = _turn(survey, steps, site, axis)
            points[iname] = Point(axis, site.index[axis], turn)
    return points


def _rank(iname: str, subscript: tuple[Site, int]) -> tuple[int, int]:
    """Of `a[i + j, j]`, the outer loop `j` has the second axis. A matrix counts before a vector."""
    site, axis = subscript
    inner = site.statement.inames[site.statement.inames.index(iname) + 1 :]
    return len(site.index[axis].names.intersection(inner)), -len(site.index)


def _turn(survey: Survey, steps: NestLoop, write: Site, axis: int) -> Affine | None:
    """The first step whose own subscript on that axis meets the write's, if none has passed it."""
    iname, knl = steps.loop.iname, survey.knl
    sites = (site for site in survey.sites_in(steps) if site.access.array == write.access.array)
    own = (s.index[axis] for s in sites if s.index[axis].names - knl.sizes == {iname})
    gaps = (form.factor(iname) * (write.index[axis] - form) for form in own)
    ahead = (gap for gap in gaps if implies(knl.facts + write.statement.domain, gap))
    gap = min(ahead, key=lambda gap: gap.const, default=None)
    return None if gap is None else variable(iname) + gap


def scalars_passed_inwards(survey: Survey, steps: NestLoop) -> list[str]:
    """The user's scalars that are set once in each step or point, and read in loops further in."""
    found = []
    for statement in (survey.knl.statements[at] for at in positions(steps)):
        scalar = survey.knl.named[statement.target.array]
        if isinstance(scalar, UserTemporary) and not scalar.shape:
            first, *later = survey.placement.sites[scalar.name]
            is_inward = any(site.statement.inames != statement.inames for site in later)
            if is_inward and first.writes and not any(site.writes for site in later):
                found.append(scalar.name)
    return found


def count_by_subscripts(draft: Draft, survey: Survey, steps: str) -> None:
    """A slice like `a[k+1:]` counts from zero, so that its points would move with each step."""
    for iname, point in reversed(points_in(survey, survey.loop(steps)).items()):
        if point.subscript.names - survey.knl.sizes != {iname}:
            new = draft.name(f"{iname}_at")
            draft.call(affine_map_inames, iname, new, f"{new} = {point.subscript}")


class Panels:
    """`survey` is from before the steps are split."""

    def __init__(self, survey: Survey, steps: NestLoop) -> None:
        self.points, self.scalars = points_in(survey, steps), scalars_passed_inwards(survey, steps)
        self.later: set[str] = set()
        """The loops over points whose turn comes after the block."""

    def form(self, draft: Draft, step: str, start: Affine, length: int) -> None:
        """The loop `step` counts the block's steps, from `start` on."""
        draft.comment(f"What the steps of {step} do not wait for comes after them.")
        if self.scalars:
            inames = ",".join([step, *self.points])
            draft.call(privatize_temporaries_with_inames, inames, ",".join(self.scalars))
            draft.call(set_temporary_address_space, ",".join(self.scalars), "global")
        pending = [iname for iname, point in self.points.items() if point.turn]
        while pending:
            pending += self._partition(draft, pending.pop(0), start, length)
        groups: dict[frozenset[int], dict[str, None]] = defaultdict(dict)
        for statement in _statements_in(draft, step):
            if later := [iname for iname in statement.inames if iname in self.later]:
                groups[frozenset(self.points[iname].axis for iname in later)][later[-1]] = None
        for axes in sorted(groups, key=len, reverse=True):
            suffix = draft.suffix("_late")
            draft.call(defer_loops, ",".join(groups[axes]), step, suffix)
            self._note_copies(list(self.points), suffix)
            self._put_points_outside(draft, step + suffix)
        self._put_points_outside(draft, step)

    def _partition(self, draft: Draft, iname: str, start: Affine, length: int) -> list[str]:
        """Cut the loop at the block's end. Returns the copies of inner loops that need the same."""
        turn, inside = self.points[iname].turn, _statements_in(draft, iname)
        assert turn is not None
        is_near, copies = start + length - 1 - turn, []
        if all(implies(s.domain, -is_near - 1) for s in inside):
            self.later.add(iname)
            return []
        if not all(implies(s.domain, is_near) for s in inside):
            suffix = draft.suffix("_far")
            draft.call(partition_iname, iname, f"{is_near} >= 0", suffix)
            inner = (i for s in inside for i in s.inames[s.inames.index(iname) + 1 :])
            points = [i for i in dict.fromkeys(inner) if i in self.points]
            self._note_copies([iname, *points], suffix)
            self.later.add(iname + suffix)
            copies = [i + suffix for i in points if self.points[i].turn]
        near = draft.name(f"{iname}_near")
        draft.call(affine_map_inames, iname, near, f"{near} = {turn - start}")
        return copies

    def _note_copies(self, inames: list[str], suffix: str) -> None:
        for iname in inames:
            axis, subscript, turn = self.points[iname]
            renamed = substitution({iname: variable(iname + suffix)})
            self.points[iname + suffix] = Point(axis, subscript, turn and turn.rewritten(renamed))
            if iname in self.later:
                self.later.add(iname + suffix)

    def _put_points_outside(self, draft: Draft, step: str) -> None:
        """Those along each axis that all the statements have, as one loop."""
        by_axis = [
            {self.points[i].axis: i for i in statement.inames if i in self.points}
            for statement in _statements_in(draft, step)
        ]
        outer = []
        for axis in sorted(set(by_axis[0]).intersection(*by_axis)):
            first, *others = dict.fromkeys(own[axis] for own in by_axis)
            for other in others:
                draft.call(rename_iname, other, first, existing_ok=True)
            outer.append(first)
        inner = (i for s in _statements_in(draft, step) for i in s.inames[s.inames.index(step) :])
        draft.order(list(dict.fromkeys([*outer, *inner])))


def _statements_in(draft: Draft, iname: str) -> list[Statement]:
    return [statement for statement in draft.knl.statements if iname in statement.inames]
