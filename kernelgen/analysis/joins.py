"""Seeing through joined loops, whose old values are the digits of the new one."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from kernelgen.analysis.ranges import implies, pruned
from kernelgen.analysis.solving import unproved
from kernelgen.ir.affine import Affine, Constraints, affine, constant, divide
from kernelgen.ir.expr import is_division, is_op
from kernelgen.ir.variable import Variable


@lru_cache(maxsize=1 << 12)
def without_digit_ranges(domain: Constraints, sizes: frozenset[str]) -> Constraints:
    """The same points, without what the range of a joined loop says of its digits anyway."""

    def divisors_in(form: Affine) -> list[Affine]:
        digits = (atom for atom in form.terms if is_division(atom) and not atom.names <= sizes)
        return [divisor for digit in digits if (divisor := affine(digit.args[1])).terms]

    if not (ranges := tuple(filter(divisors_in, domain))):
        return domain
    kept = tuple(c for c in domain if c not in ranges)
    positive = (divisor - 1 for c in ranges for divisor in divisors_in(c))
    kept += pruned((c for c in positive if implies(domain, c)), kept)
    return kept + unproved(kept, ranges)


class Axis(NamedTuple):
    """One axis of an array, or several neighbouring ones that a joined loop runs through."""

    subscript: Affine
    extent: Affine
    stride: Affine
    gaps: tuple[Affine, ...] = ()
    """They act as one axis only where all of these are zero."""


def joined_axes(
    array: Variable, index: Sequence[Affine], fixed: frozenset[str] = frozenset()
) -> list[Axis]:
    """The slowest first. `x[q//n, q % n]` is at `q` of one axis, if its rows are `n` apart.

    Digits of the `fixed` loops stay apart.
    """
    axes: list[Axis] = []
    for at in array.axis_order:
        axis = Axis(index[at], array.shape[at], array.element_strides[at])
        if axes and not axis.subscript.names <= fixed and (whole := _joined(axes[-1], axis)):
            axes[-1] = whole
        elif not axes or axis[:2] != (Affine(), constant(1)):
            axes.append(axis)
    return axes


def _joined(outer: Axis, inner: Axis) -> Axis | None:
    if not is_op(digit := inner.subscript.expr, "remainder"):
        return None
    dividend, length = map(affine, digit.args)
    quotient = divide(dividend, length)[0]
    if not quotient.terms.items() <= outer.subscript.terms.items():
        return None
    gap = outer.stride - length * inner.stride
    gaps = outer.gaps if gap == Affine() else (*outer.gaps, gap)
    subscript = (outer.subscript - quotient) * length + dividend
    return Axis(subscript, outer.extent * length, inner.stride, gaps)


def dense_offset(array: Variable, index: Sequence[Affine]) -> Affine | None:
    """The place of an element with fewer divisions, if it has axes that are sure to act as one."""
    if not any(is_op(form.expr, "remainder") for form in index[1:]):
        return None
    axes = joined_axes(array, index)
    if len(axes) == len(index) or any(axis.gaps for axis in axes):
        return None
    return sum((axis.subscript * axis.stride for axis in axes), Affine())
