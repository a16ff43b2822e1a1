"""numpy's functions that make arrays."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from kernelgen.errors import ParseError
from kernelgen.ir.affine import constant
from kernelgen.ir.dtypes import kind, numpy_dtype, promoted
from kernelgen.ir.expr import Const, Expr, Op
from kernelgen.python.arithmetic import OpenDType, astype, dtype_from, known_dtype, operate
from kernelgen.python.arrays import as_array, assign, copied, make_range, whole_array
from kernelgen.python.emitter import Emitter
from kernelgen.python.indexing import fixed_integer, subscripted
from kernelgen.python.registry import HANDLERS, METHODS, implements
from kernelgen.python.values import (
    Array,
    Index,
    Shape,
    as_expr,
    as_tuple,
    is_scalar,
    is_static,
    subscripts_in,
)


def shape_from(emitter: Emitter, given: Any) -> Shape:
    shape = tuple(emitter.integer(extent, "an extent") for extent in as_tuple(given))
    for extent in shape:
        emitter.require_at_least(extent, 0, f"the extent {extent} is negative.")
    return shape


def dtype_attribute(emitter: Emitter, value: Any) -> Any:
    dtype = emitter.type_of(value)
    return numpy_dtype(dtype) if dtype else OpenDType()


def _in_layout(emitter: Emitter, array: Array, order: str) -> Array:
    """The schedule chooses the layout. numpy's only decides whether a reshape is a view."""
    if order == "F":
        emitter.contiguous.discard(str(array.buffer))
    elif order == "C":
        emitter.contiguous.add(str(array.buffer))
    return array


def _filled(fill: Any, emitter: Emitter, shape: Any, dtype: Any = None, order: str = "C") -> Array:
    array = emitter.allocate(shape_from(emitter, shape), dtype_from(dtype or float))
    if fill is not None:
        assign(emitter, array, fill)
    return _in_layout(emitter, array, order)


def _filled_like(
    fill: Any, emitter: Emitter, a: Any, dtype: Any = None, order: str = "K", *, shape: Any = None
) -> Array:
    model = whole_array(emitter, a)
    shape = tuple(extent.expr for extent in model.shape) if shape is None else shape
    array = _filled(fill, emitter, shape, dtype or dtype_attribute(emitter, model))
    return _in_layout(emitter, emitter.lay_out_like(array, model), order)


for _name, _fill in {"empty": None, "zeros": 0, "ones": 1}.items():
    HANDLERS[getattr(np, _name)] = partial(_filled, _fill)
    HANDLERS[getattr(np, f"{_name}_like")] = partial(_filled_like, _fill)


@implements(np.full)
def _full(emitter: Emitter, shape: Any, fill_value: Any, dtype: Any = None) -> Array:
    dtype = dtype or dtype_attribute(emitter, as_array(emitter, fill_value))
    return _filled(fill_value, emitter, shape, dtype)


@implements(np.full_like)
def _full_like(emitter: Emitter, a: Any, fill_value: Any, dtype: Any = None) -> Array:
    return _filled_like(fill_value, emitter, a, dtype)


@implements(np.array)
def _array(
    emitter: Emitter, object: Any, dtype: Any = None, *, copy: Any = True, order: str = "K"
) -> Any:
    values = as_array(emitter, _asarray(emitter, object, dtype))
    return _copy(emitter, values, order) if copy else values


@implements(np.copy)
def _copy(emitter: Emitter, a: Any, order: str = "K") -> Array:
    return _in_layout(emitter, copied(emitter, as_array(emitter, a), emitter.target_name), order)


METHODS["copy"] = lambda emitter, a, order="C": _copy(emitter, a, order)


@implements(np.result_type)
def result_type(emitter: Emitter, *operands: Any) -> Any:
    dtypes = [
        emitter.type_of(each) if is_scalar(each) or isinstance(each, Array) else dtype_from(each)
        for each in operands
    ]
    known = [dtype for dtype in dtypes if dtype]
    return numpy_dtype(reduce(promoted, known)) if known == dtypes else OpenDType()


@implements(np.asarray, np.asanyarray)
def _asarray(emitter: Emitter, a: Any, dtype: Any = None) -> Any:
    array = as_array(emitter, a)
    return array if dtype is None else astype(emitter, array, dtype, copy=False)


@implements(np.ascontiguousarray)
def _ascontiguousarray(emitter: Emitter, a: Any, dtype: Any = None) -> Any:
    array = _asarray(emitter, a, dtype)
    return array if emitter.is_contiguous(array) else replace(array, may_be_copy=True)


@implements(np.copyto, method="fill")
def _fill_with(emitter: Emitter, dst: Array, src: Any) -> None:
    assign(emitter, dst, src)


@implements(np.arange)
def _arange(emitter: Emitter, *ends: Any, dtype: Any = None) -> Any:
    if not 1 <= len(ends) <= 3:
        raise ParseError("np.arange takes a stop, or a start, a stop and perhaps a step.")
    start, stop, step = {1: (0, *ends, 1), 2: (*ends, 1), 3: ends}[len(ends)]
    if any(emitter.kind_of(end) == "f" for end in ends):
        if not is_static(ends):
            raise ParseError(
                "the length of this np.arange depends on floats. Use start + step*np.arange(n)."
            )
        # numpy steps by the gap between the first two elements, once they have the dtype.
        table = np.arange(*ends, dtype=dtype and numpy_dtype(known_dtype(dtype)))
        first, second = map(float, np.resize(table, 2))
        counting = Array((constant(len(table)),), lambda index: Op("cast", index, "float64"))
        offsets = operate(emitter, "multiply", counting, second - first)
        values = operate(emitter, "add", offsets, first)
    else:
        steps = make_range(emitter, start, stop, fixed_integer(emitter, step, "a step"))
        values = astype(emitter, as_array(emitter, steps), int, copy=False)
    return values if dtype is None else astype(emitter, values, dtype)


@implements(np.linspace)
def _linspace(
    emitter: Emitter,
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: Any = True,
    *,
    dtype: Any = None,
) -> Any:
    (length,) = shape_from(emitter, num)
    ends = (operate(emitter, "multiply", as_expr(end), 1.0) for end in (start, stop))
    first, last = (emitter.snapshot(end, "end") for end in ends)
    name = None if dtype is None else dtype_from(dtype)
    is_whole = name is not None and kind(name) in "iu"
    gaps = Op("maximum", ((length - bool(endpoint)).expr, Const(1)))
    step = emitter.snapshot(Op("divide", (Op("subtract", (last, first)), gaps)), "step")

    def element(index: Index) -> Expr:
        value = Op("add", (Op("stored", (Op("multiply", (index[0], step)),)), first))
        if endpoint:
            value = Op("where", (Op("equal", (index[0], gaps)), last, value))
        return Op("cast", (Op("floor", (value,)) if is_whole else value,), name)

    return Array((length,), element)


@implements(np.eye)
def _eye(emitter: Emitter, N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Array:
    shape, offset = shape_from(emitter, (N, N if M is None else M)), emitter.integer(k, "k").expr

    def element(index: Index) -> Expr:
        is_diagonal = Op("equal", (Op("add", (index[0], offset)), index[1]))
        return Op("cast", (is_diagonal,), dtype_from(dtype))

    return Array(shape, element)


def _triangle(comparison: str, emitter: Emitter, m: Any, k: Any = 0) -> Array:
    matrix, offset = whole_array(emitter, m), emitter.integer(k, "k").expr
    if matrix.ndim < 2:
        raise ParseError("a triangle is taken of an array with at least two axes.")

    def element(index: Index) -> Expr:
        is_kept = Op(comparison, (index[-1], Op("add", (index[-2], offset))))
        return Op("where", (is_kept, matrix.element(index), Const(False)))

    return Array(matrix.shape, element)


HANDLERS[np.tril] = partial(_triangle, "less_equal")
HANDLERS[np.triu] = partial(_triangle, "greater_equal")


@implements(np.meshgrid)
def _meshgrid(emitter: Emitter, *axes: Any, indexing: str = "xy") -> tuple[Array, ...]:
    lines: Sequence[Array] = [whole_array(emitter, axis) for axis in axes]
    if any(line.ndim != 1 for line in lines):
        raise ParseError("np.meshgrid takes arrays with one axis.")
    places = list(range(len(lines)))
    if indexing == "xy" and len(lines) > 1:
        places[:2] = 1, 0
    shape = tuple(lines[place].shape[0] for place in places)
    return tuple(
        Array(shape, partial(_along_one_axis, line, place))
        for line, place in zip(lines, places, strict=True)
    )


def grid(emitter: Emitter, key: Any, is_open: bool) -> Any:
    """`np.ogrid[key]` or `np.mgrid[key]`."""
    lines = [_grid_line(emitter, part) for part in subscripts_in(key)]
    dtype = result_type(emitter, *lines)
    lines = [astype(emitter, line, dtype) for line in lines]
    if not isinstance(key, tuple):
        return lines[0]
    if not is_open:
        return as_array(emitter, _meshgrid(emitter, *lines, indexing="ij"))
    trailing = (None,) * len(lines)
    return tuple(
        subscripted(emitter, line, (*trailing[:axis], slice(None), *trailing[axis + 1 :]))
        for axis, line in enumerate(lines)
    )


def _grid_line(emitter: Emitter, part: Any) -> Any:
    if not isinstance(part, slice):
        raise ParseError("np.mgrid and np.ogrid take slices.")
    start = 0 if part.start is None else part.start
    if isinstance(part.step, complex):
        return _linspace(emitter, start, part.stop, int(abs(part.step)), dtype=float)
    return _arange(emitter, start, part.stop, 1 if part.step is None else part.step)


def _along_one_axis(line: Array, axis: int, index: Index) -> Expr:
    return line.element((index[axis],))
