"""What is known at a point of the generated code."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kernelgen.analysis.ranges import Keep, constraints_on, implies, pruned, solved_for
from kernelgen.ir.affine import Affine, Constraints, greatest, least, variable, within
from kernelgen.ir.expr import Expr
from kernelgen.ir.records import replace

_LOWER, _UPPER = 1, -1
"""The sign that an iname has in a constraint that bounds it from that side."""


@dataclass(frozen=True)
class Context:
    constraints: Constraints
    names: frozenset[str]
    """The inames and sizes that have values."""
    conditions: frozenset[Expr] = frozenset()
    versions_left: int = 3
    """How often more the code below may be doubled for the common case."""
    at_edge: bool = False
    """Whether this is the other, rare case, where short code matters more than fast code."""
    is_peeled: bool = False
    """Whether the loop around it was cut, so that the constraints may settle choices of indices."""
    in_digits: bool = False
    """Whether to divide indices digit by digit, which leaves constants once loops are unrolled."""

    def knowing(self, constraints: Iterable[Affine] = (), names: Iterable[str] = ()) -> "Context":
        known = tuple(dict.fromkeys((*self.constraints, *constraints)))
        return replace(self, constraints=known, names=self.names.union(names))

    def inside(self, loops: Mapping[str, range]) -> "Context":
        ends = (c for i, at in loops.items() for c in within(variable(i), at.start, at.stop))
        return self.knowing(ends, loops)

    def for_common_case(self, test: Iterable[Affine]) -> "Context":
        """For the version of some code that runs where `test` passes."""
        return replace(self.knowing(test), versions_left=self.versions_left - 1)

    def for_edge(self) -> "Context":
        """For the version that runs where the test fails."""
        return replace(self, versions_left=0, at_edge=True)

    def implies(self, constraint: Affine) -> bool:
        return implies(self.constraints, constraint)


class Range(NamedTuple):
    start: Affine
    stop: Affine
    constraints: Constraints
    """What holds inside the loop."""


def is_bounded(domains: Sequence[Constraints], iname: str, keep: Keep) -> bool:
    return loop_range(domains, iname, keep, Context((), frozenset())) is not None


def loop_range(
    domains: Sequence[Constraints], iname: str, keep: Keep, context: Context
) -> Range | None:
    """Bounds, in the kept atoms, that hold `iname` for all of `domains`; None if there are none."""
    systems = list(dict.fromkeys(constraints_on(domain, iname, keep) for domain in domains))
    filled = [system for system in systems if all(c.terms for c in system)]
    if not filled:
        return Range(Affine(), Affine(), (variable(iname), -variable(iname) - 1))
    if not (start := _end(filled, iname, _LOWER, context)):
        return None
    if not (stop := _end(filled, iname, _UPPER, context)):
        return None
    return Range(start.value, stop.value, start.constraints + stop.constraints)


class _End(NamedTuple):
    value: Affine
    constraints: Constraints


def _end(systems: Sequence[Constraints], iname: str, side: int, context: Context) -> _End | None:
    """The start or the stop of a loop that covers all of `systems`."""
    limits = [tuple(c for c in system if c.factor(iname) * side > 0) for system in systems]
    if not all(limits):
        return None

    def holds_in_all(limit: Affine) -> bool:
        return all(
            limit in stated or implies(context.constraints + system, limit)
            for stated, system in zip(limits, systems, strict=True)
        )

    if common := list(filter(holds_in_all, dict.fromkeys(c for each in limits for c in each))):
        constraints = _fewest(common, context)
        return _End(_tightest(constraints, iname, side), constraints)
    ends = [_tightest(_fewest(stated, context), iname, side) for stated in limits]
    value = least(ends) if side == _LOWER else greatest(ends)
    inside = variable(iname) - value if side == _LOWER else value - 1 - variable(iname)
    # Each further operand of a minimum or maximum would double the cases to reason about.
    return _End(value, (inside,) if len(ends) <= 2 else ())


def _tightest(limits: Constraints, iname: str, side: int) -> Affine:
    lowest, highest = solved_for(limits, iname)
    return greatest(lowest) if side == _LOWER else least(last + 1 for last in highest)


def _fewest(constraints: Sequence[Affine], context: Context) -> Constraints:
    if len(constraints) == 1:
        return tuple(constraints)
    return pruned(constraints, context.constraints) or tuple(constraints)
