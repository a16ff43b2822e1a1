"""What a system of constraints says about the range of a form.

The answers are safe, not always tight: a projection holds every true point and perhaps a few more.
Intervals and Fourier-Motzkin elimination give most of them, far faster than isl would.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import filterfalse
from math import gcd, inf
from typing import NamedTuple

from kernelgen.analysis.polyhedra import atoms_with_arguments, definition, feasible
from kernelgen.ir.affine import (
    Affine,
    Constraints,
    affine,
    constant,
    equal,
    greatest,
    least,
    variable,
)
from kernelgen.ir.expr import Expr, Op, Var, is_division
from kernelgen.ir.kernel import Kernel

Interval = tuple[float, float]
Keep = Callable[[Expr], bool]


def in_terms_of(names: Collection[str], data: bool = False) -> Keep:
    """Keeps the atoms that mention only `names`, and read no data unless `data` is set."""
    known = frozenset(names)
    return lambda atom: atom.names <= known and (data or not atom.arrays)


@lru_cache(maxsize=1 << 12)
def box(constraints: Constraints) -> Mapping[Expr, Interval]:
    """The ranges that constraints on a single atom state."""
    ranges: dict[Expr, Interval] = {}
    for constraint in constraints:
        if len(constraint.terms) == 1:
            ((atom, factor),) = constraint.terms.items()
            low, high = ranges.get(atom, (-inf, inf))
            edge = constraint.const // abs(factor)
            ranges[atom] = (max(low, -edge), high) if factor > 0 else (low, min(high, edge))
    return ranges


def interval(form: Affine, ranges: Mapping[Expr, Interval]) -> Interval:
    low: float = form.const
    high: float = form.const
    for atom, factor in form.terms.items():
        ends = _atom_interval(atom, ranges)
        low += factor * ends[factor < 0]
        high += factor * ends[factor > 0]
    return low, high


def _atom_interval(atom: Expr, ranges: Mapping[Expr, Interval]) -> Interval:
    stated = ranges.get(atom, (-inf, inf))
    if not (isinstance(atom, Op) and atom.is_index) or atom.name == "where":
        return stated
    (low, high), *others = (interval(affine(arg), ranges) for arg in atom.args)
    other_low, other_high = others[0] if others else (0, 0)
    if atom.name == "floor_divide" and 0 < other_low == other_high:
        low, high = (end if abs(end) == inf else end // other_low for end in (low, high))
    elif atom.name == "remainder" and other_low > 0:
        low, high = 0, min(other_high - 1, high if low >= 0 else inf)
    elif atom.name in ("minimum", "maximum"):
        pick = min if atom.name == "minimum" else max
        low, high = pick(low, other_low), pick(high, other_high)
    elif atom.name in ("absolute", "isqrt") or (low >= 0 and other_low >= 0):
        low, high = 0, inf
    else:
        return stated
    return max(low, stated[0]), min(high, stated[1])


def simplified(form: Affine, ranges: Mapping[Expr, Interval], in_digits: bool = False) -> Affine:
    """`form` without the quotients and remainders that `ranges` make needless.

    `in_digits`, those that stay lose the small terms that never carry, like j in `(16*i + j)//128`.
    """
    result = form
    for atom, factor in form.terms.items():
        if is_division(atom):
            dividend = simplified(affine(atom.args[0]), ranges, in_digits)
            divisor = affine(atom.args[1])
            if divisor.terms:
                continue
            if (quotient := _whole_quotient(dividend, divisor.const, ranges)) is not None:
                is_quotient = atom.name == "floor_divide"
                value = quotient if is_quotient else dividend - quotient * divisor.const
            elif in_digits and (parts := _coarser(dividend, divisor.const, ranges)):
                value = parts[atom.name == "remainder"]
            elif dividend != affine(atom.args[0]):
                value = affine(Op(atom.name, (dividend.expr, divisor.expr)))
            else:
                continue
            result = result.plus(value - Affine({atom: 1}), factor)
    return result


def _coarser(form: Affine, divisor: int, ranges: Mapping[Expr, Interval]) -> list[Affine] | None:
    """The quotient and the remainder, by way of the greatest divisor that needs no division."""
    for step in sorted({gcd(factor, divisor) for factor in form.terms.values()} - {1})[::-1]:
        if (steps := _whole_quotient(form, step, ranges)) is not None:
            rest = divisor // step
            # In `(24*n + i)//16`, only `i//8` matters of a short loop.
            large = steps.part(lambda atom: interval(Affine({atom: 1}), ranges)[1] == inf)
            unit = gcd(rest, *large.terms.values())
            quotient = (large // unit + (steps - large) // unit) // (rest // unit)
            return [quotient, form + step * (steps % rest - steps)]
    return None


def _whole_quotient(form: Affine, divisor: int, ranges: Mapping[Expr, Interval]) -> Affine | None:
    """`form // divisor`, if `ranges` let it be written with no division."""
    whole = form.part(lambda atom: form.terms[atom] % divisor == 0)
    low, high = interval(form - whole, ranges)
    if -inf < low and high < inf and low // divisor == high // divisor:
        return whole // divisor + int(low // divisor)
    return None


@lru_cache(maxsize=1 << 15)
def implies(context: Constraints, constraint: Affine) -> bool:
    ranges = box(context)
    low, high = interval(constraint, ranges)
    if low >= 0 or constraint in context:
        return True
    for known in context:
        if len(known.terms) > 1 and not known.terms.keys().isdisjoint(constraint.terms):
            if interval(constraint - known, ranges)[0] >= 0:
                return True
    related = connected(context, constraint, lambda atom: False)
    return high >= 0 and not feasible((*related, -constraint - 1))


def pruned(constraints: Iterable[Affine], context: Constraints = ()) -> Constraints:
    """The constraints that neither `context` nor the others imply."""
    kept = list(tightest(constraints))
    for constraint in reversed(kept[:]):
        kept.remove(constraint)
        if not implies((*context, *kept), constraint):
            kept.insert(0, constraint)
    return tuple(kept)


def tightest(constraints: Iterable[Affine]) -> Constraints:
    """Of the constraints that differ only in their constants, the strongest."""
    by_direction: dict[frozenset[tuple[Expr, int]], Affine] = {}
    for constraint in map(Affine.tightened, constraints):
        direction = frozenset(constraint.terms.items())
        if constraint.terms or constraint.const < 0:
            if direction not in by_direction or constraint.const < by_direction[direction].const:
                by_direction[direction] = constraint
    return tuple(by_direction.values())


def connected(constraints: Constraints, form: Affine, keep: Keep) -> Constraints:
    """The constraints that reach `form` through atoms that are not kept."""

    def links(part: Affine) -> set[Expr]:
        free = [atom for atom in part.terms if not keep(atom)]
        inner = (Var(name) for atom in free if not isinstance(atom, Var) for name in atom.names)
        return {*free, *filterfalse(keep, inner)}

    reached, pending, linked = links(form), {c: links(c) for c in constraints}, set()
    while touching := [c for c, ends in pending.items() if not reached.isdisjoint(ends)]:
        for constraint in touching:
            reached |= pending.pop(constraint)
            linked.add(constraint)
    return tuple(constraint for constraint in constraints if constraint in linked)


def project(constraints: Constraints, keep: Keep) -> Constraints:
    """Constraints on the kept atoms alone that every point meets."""
    doomed = [atom for atom in atoms_with_arguments(constraints) if not keep(atom)]
    system = tightest((*constraints, *(c for atom in doomed for c in _always_true(atom))))
    if len(doomed) > 8:
        # Most are sizes that only have a least value, as one for each of many arrays.
        signs = {(atom, factor > 0) for c in system for atom, factor in c.terms.items()}
        slack = {atom for atom in doomed if not {(atom, True), (atom, False)} <= signs}
        system = tuple(c for c in system if slack.isdisjoint(c.terms))
        doomed = [atom for atom in doomed if atom not in slack]
    while doomed:
        plans = {atom: _elimination(system, atom) for atom in doomed}
        atom = min(doomed, key=lambda atom: len(plans[atom]))
        doomed.remove(atom)
        combined = ((a * -b.terms[atom]).plus(b, a.terms[atom]) for a, b in plans[atom])
        system = tightest((*(c for c in system if atom not in c.terms), *combined))
        if len(system) > 48:
            system = pruned(system)
    return system


def _elimination(system: Constraints, atom: Expr) -> list[tuple[Affine, Affine]]:
    """The pairs of a lower and an upper bound on `atom` whose sums do without it."""
    lowers = [c for c in system if c.terms.get(atom, 0) > 0]
    uppers = [c for c in system if c.terms.get(atom, 0) < 0]
    if len(lowers) > 1 and len(uppers) > 1:
        for lower in lowers:
            if lower.terms[atom] == 1 and (upper := -lower) in uppers:
                return [(lower, other) for other in uppers] + [(other, upper) for other in lowers]
    return [(lower, upper) for lower in lowers for upper in uppers]


def _always_true(atom: Expr) -> Constraints:
    pieces = definition(atom)
    if not pieces or not isinstance(atom, Op):
        return ()
    if len(pieces) == 1:
        return pieces[0]
    candidates = dict.fromkeys(c for piece in pieces for c in piece)
    return tuple(c for c in candidates if all(implies(piece, c) for piece in pieces))


def constraints_on(constraints: Constraints, iname: str, keep: Keep) -> Constraints:
    """The constraints that bound `iname` in terms of the kept atoms, or one that is false."""
    if impossible := [c for c in constraints if not c.terms and c.const < 0]:
        return (impossible[0],)
    target = Var(iname)
    direct = [constraint for constraint in constraints if iname in constraint.names]
    if all(a is target or (keep(a) and iname not in a.names) for c in direct for a in c.terms):
        return tightest(direct)
    related = connected(constraints, variable(iname), lambda a: a is not target and keep(a))
    system = project(related, lambda a: a is target or (keep(a) and iname not in a.names))
    return tuple(c for c in system if target in c.terms or not c.terms)


def solved_for(constraints: Constraints, iname: str) -> tuple[list[Affine], list[Affine]]:
    """The least and the greatest values of `iname` that each constraint allows."""
    lowers, uppers = [], []
    for constraint in constraints:
        if not constraint.terms:
            return [constant(0)], [constant(-1)]
        factor = constraint.factor(iname)
        rest = constraint.plus(variable(iname), -factor)
        if factor == -1:
            uppers.append(rest)
        elif factor > 0:
            lowers.append((factor - 1 - rest) // factor)
        else:
            uppers.append((rest - factor) // -factor - 1)
    return lowers, uppers


def bounds(constraints: Constraints, form: Affine, keep: Keep) -> tuple[list[Affine], list[Affine]]:
    """Lower and upper bounds on `form`, both inclusive, in terms of the kept atoms."""
    if all(map(keep, form.terms)):
        return [form], [form]
    if len(form.terms) == 1 and isinstance(atom := next(iter(form.terms)), Var):
        if form.terms[atom] == 1:
            lowers, uppers = solved_for(constraints_on(constraints, atom.name, keep), atom.name)
            return [low + form.const for low in lowers], [high + form.const for high in uppers]
    name = "%goal"
    system = constraints + equal(Affine({Var(name): 1}), form)
    return solved_for(constraints_on(system, name, keep), name)


@lru_cache(maxsize=1 << 13)
def constant_range(constraints: Constraints, form: Affine) -> range | None:
    low, high = interval(form, box(constraints))
    if low == -inf or high == inf:
        lowers, uppers = bounds(constraints, form, lambda atom: False)
        low = max([low, *(bound.const for bound in lowers)])
        high = min([high, *(bound.const for bound in uppers)])
    return range(int(low), int(high) + 1) if -inf < low and high < inf else None


class Span(NamedTuple):
    start: Affine
    length: Affine


def span(
    uses: Sequence[tuple[Constraints, Affine]], outer: Keep, sizes: Collection[str]
) -> Span | None:
    """A short stretch that holds each form at each of its points; None if there is none.

    It may start at a place that depends on the `outer` atoms. Its length is constant if that can
    be had, and else depends on `sizes` alone.
    """
    uses = list(dict.fromkeys(uses))

    def from_start(start: Affine) -> Span | None:
        ranges = [constant_range(constraints, form - start) for constraints, form in uses]
        if None in ranges:
            return None
        filled = [values for values in ranges if values] or [range(1)]
        low, high = min(r.start for r in filled), max(r.stop for r in filled)
        return Span(start + low, constant(high - low))

    stated = all(max(map(abs, interval(form, box(system)))) < inf for system, form in uses)
    starts = [] if stated else [start for start in bounds(*uses[0], outer)[0] if start.terms]
    if stretches := [each for start in (constant(0), *starts) if (each := from_start(start))]:
        return min(stretches, key=lambda each: each.length.const)
    ends = [bounds(constraints, form, in_terms_of(sizes)) for constraints, form in uses]
    if not all(lowers and uppers for lowers, uppers in ends):
        return None
    start = least(min(lowers, key=lambda bound: len(bound.terms)) for lowers, _ in ends)
    return Span(start, greatest(least(uppers) for _, uppers in ends) - start + 1)


def range_of_loop(knl: Kernel, iname: str) -> Span | None:
    """A stretch, in terms of the sizes, that holds all its values."""
    uses = knl.uses_of(iname)
    return span(uses, in_terms_of(knl.sizes), knl.sizes) if uses else None


def hull(systems: Sequence[Constraints]) -> Constraints:
    """Constraints that hold in each of `systems`, each a shifted constraint of one of them."""
    systems = list(dict.fromkeys(systems))
    if len(systems) == 1:
        return systems[0]
    candidates = sorted({c: None for system in systems for c in system}, key=lambda c: c.const)
    consts = [{frozenset(c.terms.items()): c.const for c in tightest(each)} for each in systems]

    def holds_in_all(constraint: Affine) -> bool:
        stated = [each.get(frozenset(constraint.terms.items())) for each in consts]
        if None not in stated:
            return all(const is not None and const <= constraint.const for const in stated)
        return all(implies(system, constraint) for system in systems)

    return tightest(filter(holds_in_all, candidates))
