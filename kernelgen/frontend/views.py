"""The parts of arrays that a call passes: whole arrays, slices, and sweeps like `[j]: x[i,j]`."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from kernelgen.analysis.polyhedra import feasible
from kernelgen.analysis.ranges import solved_for
from kernelgen.errors import ParseError
from kernelgen.frontend.pending import OMITTED, SLICE, SWEEP, element_of
from kernelgen.ir.affine import (
    Affine,
    Constraints,
    affine,
    constant,
    constraints_of,
    divide,
    equal,
    greatest,
    least,
    substitution,
    tidy,
    variable,
    within_shape,
)
from kernelgen.ir.expr import Access, Const, Expr, Op, Reduce, Rewriter, all_of, conjuncts, is_op

ExtentOf = Callable[[str, int], Affine]
WHOLE_AXIS = Op(SLICE, (OMITTED,) * 3)

FAR_OUTSIDE = Const(-(1 << 40))
"""A subscript of a view that is outside the array behind it too, so that its guard fails."""


def _axis(position: int) -> Affine:
    return variable(f"%view{position}")


@dataclass(frozen=True)
class View:
    """An array whose elements are those of another. `element` is written over the `_axis` names."""

    element: Access
    shape: tuple[Affine, ...]
    confines: bool = True
    """Whether subscripts have to be kept inside it. An array's own bounds are guarded anyway."""

    @property
    def array(self) -> str:
        return self.element.array

    def at(self, index: Sequence[Expr], unproved: Collection[int] = ()) -> Access:
        """The array's element. On the `unproved` axes, `index` may lie outside the view."""
        values = {
            str(_axis(k)): _confine_subscript(at, extent) if k in unproved and self.confines else at
            # A scalar can stand for an array of one element.
            for k, (at, extent) in enumerate(zip(index, self.shape, strict=False))
        }
        return self.element.rewritten(substitution(values))

    def reshaped(self, shape: Sequence[Affine]) -> "View":
        """Its first elements, in row-major order, as an array of this shape."""
        index = [_axis(axis).expr for axis in range(len(shape))]
        if len(shape) != len(self.shape) or tuple(shape[1:]) != self.shape[1:]:
            rest, index = Affine(), []
            for axis, extent in enumerate(shape):
                rest = rest * extent + _axis(axis)
            for extent in reversed(self.shape[1:]):
                rest, digit = divide(rest, extent)
                index.insert(0, digit.expr)
            index.insert(0, rest.expr)
        return View(self.at(index), tuple(shape), confines=False)

    def rewritten(self, rewrite: Rewriter) -> "View":
        element = self.element.rebuild(tuple(tidy(rewrite(s)) for s in self.element.index))
        return replace(self, element=element, shape=tuple(n.rewritten(rewrite) for n in self.shape))

    def overlaps(self, other: "View", context: Constraints) -> bool:
        if self.array != other.array:
            return False
        system = list(context)
        elements = []
        for view, first in ((self, 0), (other, len(self.shape))):
            axes = [variable(f"%at{first + k}") for k in range(len(view.shape))]
            system += within_shape(axes, view.shape)
            elements.append(view.at([at.expr for at in axes]).index)
        for left, right in zip(*elements, strict=False):
            system += equal(affine(left), affine(right)) if left.is_index and right.is_index else ()
        return feasible(system)


def is_inside(subscript: Expr, extent: Affine) -> Expr:
    return all_of([Op("less_equal", (Const(0), subscript)), Op("less", (subscript, extent.expr))])


def _confine_subscript(subscript: Expr, extent: Affine) -> Expr:
    """A subscript that leaves the view must not land elsewhere in the array."""
    return Op("where", (is_inside(subscript, extent), Op("cast", (subscript,), "int"), FAR_OUTSIDE))


def is_view(expr: Expr) -> bool:
    """Whether the text spells out axes here. A bare name may be a whole array, too."""
    if isinstance(expr, Access):
        return any(is_op(subscript, SLICE) for subscript in expr.index)
    return isinstance(expr, Reduce) and expr.op == SWEEP


def whole(array: str, shape: tuple[Affine, ...]) -> View:
    index = tuple(_axis(k).expr for k in range(len(shape)))
    return View(Access(array, index), shape, confines=False)


def view_of(expr: Expr, extent_of: ExtentOf) -> View | None:
    if not isinstance(expr, Access):
        return _view_of_sweep(expr) if isinstance(expr, Reduce) and expr.op == SWEEP else None
    index: list[Expr] = []
    shape: list[Affine] = []
    for axis, subscript in enumerate(expr.index):
        if is_op(subscript, SLICE):
            start, length, step = _slice(subscript, expr.array, axis, extent_of)
            subscript = (start + _axis(len(shape)) * step).expr
            shape.append(length)
        index.append(subscript)
    is_whole = all(part is WHOLE_AXIS for part in expr.index if is_op(part, SLICE))
    return View(Access(expr.array, tuple(index)), tuple(shape), confines=not is_whole)


def _slice(part: Expr, array: str, axis: int, extent_of: ExtentOf) -> tuple[Affine, Affine, int]:
    """The first index, the length and the step. A negative number counts from the end."""
    first, last, stride = part.children
    step = constant(1) if stride is OMITTED else affine(stride)
    if step.terms or not step.const:
        raise ParseError(f"the step of a slice of '{array}' must be a number other than 0.")

    def end(given: Expr, is_upper: bool) -> Affine:
        if given is OMITTED:
            return (extent_of(array, axis) if is_upper else constant(0)) - int(step.const < 0)
        form = affine(given)
        return form + extent_of(array, axis) if not form.terms and form.const < 0 else form

    start, stop = end(first, step.const < 0), end(last, step.const > 0)
    return start, _length(*((start, stop) if step.const > 0 else (stop, start)), step), step.const


def _length(low: Affine, high: Affine, step: Affine) -> Affine:
    span = high - low
    if span.reads_data:
        top = Op("maximum", (high.expr, low.expr))
        span = Affine({Op("cast", (Op("subtract", (top, low.expr)),), "int"): 1})
    length = (span + abs(step.const) - 1) // abs(step.const)
    return length if length.terms else constant(max(length.const, 0))


def _view_of_sweep(sweep: Reduce) -> View:
    values = {}
    shape: list[Affine] = []
    for iname, domain in zip(sweep.inames, sweep.domains, strict=True):
        parts = [constraints_of(part) for part in conjuncts(domain) if iname in part.names]
        constraints = tuple(c for part in parts for c in part or ())
        others = {name for c in constraints for a in c.terms if a.children for name in a.names}
        if None in parts or iname in others or domain.names & set(sweep.inames) - {iname}:
            raise ParseError(f"the swept loop '{iname}' must run over a plain range.")
        lowers, uppers = solved_for(constraints, iname)
        values[iname] = greatest(lowers) + _axis(len(shape))
        shape.append(_length(greatest(lowers), least(uppers) + 1, constant(1)))
    return View(element_of(sweep).rewritten(substitution(values)), tuple(shape))
