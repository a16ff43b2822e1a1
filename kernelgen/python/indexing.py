"""Subscripts, slices, masks and index arrays, with numpy's meaning."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from kernelgen.analysis.accesses import is_opaque
from kernelgen.errors import ParseError
from kernelgen.frontend.views import FAR_OUTSIDE, is_inside
from kernelgen.ir.affine import Affine, affine, greatest, least
from kernelgen.ir.expr import Access, Const, Expr, Op
from kernelgen.python.arrays import (
    ONE,
    broadcast,
    common_shape,
    copied,
    length_of,
    packed,
    whole_array,
)
from kernelgen.python.emitter import Emitter
from kernelgen.python.values import (
    Array,
    Index,
    Mask,
    Steps,
    describe,
    is_scalar,
    sample_index,
    subscripts_in,
)


def subscripted(emitter: Emitter, array: Array, key: Any) -> Array:
    """`array[key]`. With index arrays it has a `buffer`, though numpy would read a copy."""
    array = whole_array(emitter, array)
    items = [
        whole_array(emitter, item) if isinstance(item, tuple | Steps | Array) else item
        for item in subscripts_in(key)
    ]
    if any(isinstance(item, Array) and emitter.kind_of(item) == "b" for item in items):
        return _masked(emitter, array, items)
    are_together, items = _are_advanced_together(items), _one_for_each_axis(array, items)
    gathers = [item for item in items if isinstance(item, Array) and item.shape]
    if gathers and array.buffer is None:
        array = copied(emitter, array, "values")
    gathered = common_shape(emitter, [item.shape for item in gathers])
    first_gathered = (_advanced_places(items)[0] if are_together else 0) if gathers else -1
    shape: list[Affine] = []
    subscripts: list[Callable[[Index], Expr]] = []
    for item in items:
        if len(shape) == first_gathered:
            shape += gathered
        if item is None:
            shape.append(ONE)
            continue
        axis = len(subscripts)
        if isinstance(item, slice):
            start, step, length = _slice(emitter, item, array.shape[axis])
            subscripts.append(_along(len(shape), start, step))
            shape.append(length)
        elif isinstance(item, Array) and item.shape:
            positions = broadcast(emitter, item, gathered)
            subscripts.append(_gathered(emitter, array, axis, positions, first_gathered))
        else:
            subscripts.append(_fixed(_position(emitter, array, axis, item)))
    return replace(
        array,
        shape=tuple(shape),
        element=lambda index: array.element(tuple(subscript(index) for subscript in subscripts)),
    )


def is_gather(key: Any) -> bool:
    """Whether numpy gives a copy for this key, and not a view."""
    items = subscripts_in(key)
    return any(isinstance(i, tuple | Steps) or (isinstance(i, Array) and i.shape) for i in items)


def as_value(emitter: Emitter, selected: Array) -> Array:
    """What a subscript selects, to be read. A mask stays one unless the line needs it packed."""
    return packed(emitter, selected) if selected.mask and emitter.is_line_expanded else selected


def _masked(emitter: Emitter, array: Array, items: list[Any]) -> Array:
    places = [at for at, item in enumerate(items) if isinstance(item, Array) and item.shape]
    if len(places) != 1 or emitter.kind_of(items[places[0]]) != "b":
        raise ParseError("a boolean mask must be the only array in its subscript. Use np.nonzero.")
    flags: Array = items[places[0]]
    items[places[0] : places[0] + 1] = [flags] * flags.ndim
    are_together, items = _are_advanced_together(items), _one_for_each_axis(array, items)
    place = next(at for at, item in enumerate(items) if item is flags)
    first = sum(item is None or isinstance(item, slice) for item in items[:place])
    if first and not are_together:
        raise ParseError("an integer here moves the mask's axis first. Subscript in two steps.")
    view = subscripted(emitter, array, tuple(slice(None) if i is flags else i for i in items))
    stop = first + flags.ndim
    common_shape(emitter, [view.shape[first:stop], flags.shape], broadcasts=False)

    def element(index: Index) -> Expr:
        return flags.element(index[first:stop])

    return replace(view, mask=Mask(view.shape, element, axes=range(first, stop), line=emitter.line))


def _one_for_each_axis(array: Array, items: list[Any]) -> list[Any]:
    ellipses = [position for position, item in enumerate(items) if item is ...]
    missing = array.ndim - sum(item is not None and item is not ... for item in items)
    if missing < 0 or len(ellipses) > 1:
        raise ParseError(f"there are too many subscripts for {describe(array)}.")
    place = ellipses[0] if ellipses else len(items)
    return [*items[:place], *[slice(None)] * missing, *items[place + 1 :]]


def _advanced_places(items: Sequence[Any]) -> list[int]:
    """Of the index arrays and integers, which numpy broadcasts together."""
    return [at for at, item in enumerate(items) if isinstance(item, Array) or is_scalar(item)]


def _are_advanced_together(items: Sequence[Any]) -> bool:
    """If not, their axes come first. Even a `...` that stands for no axis parts them."""
    places = _advanced_places(items)
    return not places or places[-1] - places[0] < len(places)


def _fixed(position: Expr) -> Callable[[Index], Expr]:
    return lambda index: position


def _along(axis: int, start: Affine, step: Affine) -> Callable[[Index], Expr]:
    def subscript(index: Index) -> Expr:
        if index[axis].is_index and not step.terms:
            return (start + affine(index[axis]) * step.const).expr
        scaled = index[axis] if step == ONE else Op("multiply", (step.expr, index[axis]))
        return Op("add", (start.expr, scaled)) if start != Affine() else scaled

    return subscript


def _gathered(
    emitter: Emitter, array: Array, axis: int, positions: Array, first: int
) -> Callable[[Index], Expr]:
    if emitter.kind_of(positions) in ("f", "c"):
        raise ParseError("an array of subscripts must hold integers. Use .astype(np.int64).")
    if emitter.kind_of(positions) is None:
        raise ParseError(
            "this array of subscripts may be a boolean mask, since its dtype is left to the call. "
            'Annotate the arguments, as in at: "int64[:]".'
        )
    if array.buffer in positions.sample.arrays:
        positions = copied(emitter, positions, "positions")
    is_unsigned, is_whole = emitter.kind_of(positions) == "u", _is_whole_axis(emitter, array, axis)

    def subscript(index: Index) -> Expr:
        position = Op("cast", (positions.element(index[first : first + positions.ndim]),), "int")
        wrapped = position if is_unsigned else _from_either_end(position, array.shape[axis])
        return wrapped if is_whole else _guarded(wrapped, array.shape[axis])

    return subscript


def _is_whole_axis(emitter: Emitter, array: Array, axis: int) -> bool:
    """Whether the guard on an access to the array's buffer also guards this subscript."""
    access, var = array.sample, sample_index(array.ndim)[axis]
    if array.buffer is None or not isinstance(access, Access) or var not in access.index:
        return False
    return emitter.variables[array.buffer].shape[access.index.index(var)] == array.shape[axis]


def _from_either_end(position: Expr, extent: Affine) -> Expr:
    from_the_end = Op("add", (position, extent.expr))
    return Op("where", (Op("less", (position, Const(0))), from_the_end, position))


def _guarded(position: Expr, extent: Affine) -> Expr:
    return Op("where", (is_inside(position, extent), position, FAR_OUTSIDE))


def _position(emitter: Emitter, array: Array, axis: int, item: Any) -> Expr:
    """One subscript, counted from the start. If it may be out of range, it is guarded."""
    if (is_scalar(item) or isinstance(item, Array)) and emitter.kind_of(item) == "b":
        raise ParseError("a single bool is no subscript. Use int(...).")
    sizes, extent = emitter.sizes, array.shape[axis]
    form = emitter.integer(item, "a subscript")
    if form.reads_data:
        is_unsigned = emitter.kind_of(item) == "u"
        position = form.expr if is_unsigned else _from_either_end(form.expr, extent)
    else:
        form = _from_the_start(emitter, form, extent)
        position = form.expr
        if sizes.ensure(extent - 1 - form) and sizes.ensure(form):
            return position
        if not form.terms and not extent.terms:
            raise ParseError(f"the subscript {item} is outside an axis of {extent} elements.")
        if not is_opaque(form, sizes.known, frozenset(sizes.names)):
            # The checker would refuse it, though data may keep the kernel from getting there.
            position = Op("cast", (position,), "int")
    if _is_whole_axis(emitter, array, axis):
        return position
    if array.buffer is None:
        emitter.require(is_inside(position, extent))
        return position
    return _guarded(position, extent)


def _from_the_start(emitter: Emitter, form: Affine, extent: Affine) -> Affine:
    sizes = emitter.sizes
    if sizes.ensure(form):
        return form
    if sizes.ensure(-form - 1):
        return form + extent
    if sizes.ensure(form + extent) and sizes.ensure(extent - 1 - form):
        return affine(Op("remainder", (form.expr, extent.expr)))
    if is_opaque(form, sizes.known, frozenset(sizes.names)):
        # Such a subscript is seldom meant to be negative. If it is, its guard refuses the call.
        return form
    return affine(_from_either_end(form.expr, extent))


def _slice(emitter: Emitter, item: slice, extent: Affine) -> tuple[Affine, Affine, Affine]:
    """Its first position, its step and its length."""
    step = _step(emitter, item.step)
    is_upward = bool(step.terms) or step.const > 0
    lowest, highest = (Affine(), extent) if is_upward else (-ONE, extent - 1)

    def end(given: Any, default: Affine) -> Affine:
        if given is None:
            return default
        return _clipped(emitter, emitter.integer(given, "a slice's end"), extent, lowest, highest)

    start = end(item.start, lowest if is_upward else highest)
    stop = end(item.stop, highest if is_upward else lowest)
    span = stop - start if is_upward else start - stop
    if step.terms:
        count = Op("floor_divide", ((span + step - 1).expr, step.expr))
        length = length_of(emitter, Affine({emitter.stored("count", count): 1}))
    else:
        length = length_of(emitter, (span + abs(step.const) - 1) // abs(step.const))
    if length != extent:
        emitter.capacities[length.expr] = extent
    return start, step, length


def _step(emitter: Emitter, given: Any) -> Affine:
    """A constant, or else a step that only the running kernel knows, which must be positive."""
    step = ONE if given is None else emitter.integer(given, "a slice's step")
    number = emitter.sizes.fixed(step)
    if number == 0:
        raise ParseError("a slice's step cannot be zero.")
    if number is not None:
        return Affine(const=number)
    emitter.require(Op("less", (Const(0), step.expr)))
    return step


def _clipped(
    emitter: Emitter, end: Affine, extent: Affine, lowest: Affine, highest: Affine
) -> Affine:
    sizes = emitter.sizes
    if not end.reads_data and sizes.ensure(end):
        if sizes.ensure(highest - end):
            return end
        return highest if sizes.ensure(end - highest) else least([end, highest])
    if not end.reads_data and sizes.ensure(-end - 1):
        if sizes.ensure(end + extent - lowest):
            return end + extent
        return lowest if sizes.ensure(lowest - end - extent) else greatest([end + extent, lowest])
    at_least = Op("maximum", (_from_either_end(end.expr, extent), lowest.expr))
    return Affine({emitter.stored("end", Op("minimum", (at_least, highest.expr))): 1})


def fixed_integer(emitter: Emitter, value: Any, what: str) -> int:
    """An integer that the kernel's structure depends on, such as an axis."""
    if (number := emitter.sizes.fixed(emitter.integer(value, what))) is None:
        raise ParseError(f"{what} must be a constant, or follow from the arguments' sizes.")
    return number
