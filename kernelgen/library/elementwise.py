"""Elementwise arithmetic, with numpy's broadcasting."""

from functools import lru_cache
from itertools import groupby
from math import prod
from typing import Any

import numpy as np

import kernelgen.api as kg
from kernelgen.library.entries import Entry, Job, box, recipe
from kernelgen.library.operands import (
    Array,
    Shape,
    broadcast_shape,
    dtype_among,
    dtype_of,
    job_for,
    operand,
    real_number,
    reshaped,
)


@recipe
def binary_kernel(
    name: str, operator: str, dtypes: tuple[str, str], in_a: Shape, in_b: Shape
) -> kg.Kernel:
    """`in_a` and `in_b` are the axes of the result that each operand has."""
    extents = {f"i{axis}": f"n{axis}" for axis in sorted({*in_a, *in_b})}
    a, b = (",".join(f"i{axis}" for axis in axes) or "0" for axes in (in_a, in_b))
    text = f"y[{','.join(extents)}] = a[{a}] {operator} b[{b}]"
    knl = kg.make_kernel(box(**extents), text, name=name)
    return kg.add_dtypes(knl, dict(zip("ab", dtypes, strict=True)))


@lru_cache(maxsize=1024)
def _merged_axes(shape: Shape, *shapes: Shape) -> tuple[Shape, list[tuple[int, ...]]]:
    """`shape` in as few axes as the broadcasting allows, and those that each operand has."""
    padded = [(1,) * (len(shape) - len(given)) + given for given in shapes]
    axes = [(n, [extents[at] == n for extents in padded]) for at, n in enumerate(shape) if n != 1]
    runs = [(prod(n for n, _ in run), has) for has, run in groupby(axes, lambda axis: axis[1])]
    extents, owners = zip(*runs or [(1, [True] * len(shapes))], strict=True)
    return extents, [
        tuple(axis for axis, has in enumerate(owners) if has[at]) for at in range(len(shapes))
    ]


def _with_weak_scalar(given: Any, name: str, other: Any) -> Array:
    """A Python number takes the other operand's dtype, as in numpy."""
    if type(given) in (int, float, complex) and hasattr(other, "dtype"):
        try:
            return np.asarray(given, np.result_type(operand(other, name).dtype, given))
        except OverflowError as error:
            raise kg.ArgumentError(f"'{name}' does not fit: {error}.") from None
    return operand(given, name)


def _binary(name: str, operator: str, a: Array, b: Array, out: Array, device: Any) -> Job:
    shape = broadcast_shape(a.shape, b.shape)
    view, (in_a, in_b) = _merged_axes(shape, a.shape, b.shape)
    a = reshaped(a, tuple(view[axis] for axis in in_a) or (1,))
    b = reshaped(b, tuple(view[axis] for axis in in_b) or (1,))
    knl = binary_kernel(name, operator, (dtype_of(a), dtype_of(b)), in_a, in_b)
    return job_for(knl, view, shape, out, device, a=a, b=b)


@Entry
def add(a: Array, b: Array, out: Array = None, device: Any = None) -> Job:
    """`a + b`, broadcast and promoted as in numpy."""
    a, b = _with_weak_scalar(a, "a", b), _with_weak_scalar(b, "b", a)
    return _binary("add", "+", a, b, out, device)


@Entry
def apply_mask(data: Array, mask: Array, out: Array = None, device: Any = None) -> Job:
    """`data * mask`: complex frames under a boolean, real or complex mask, which is broadcast."""
    data, mask = _with_weak_scalar(data, "data", mask), _with_weak_scalar(mask, "mask", data)
    return _binary("apply_mask", "*", data, mask, out, device)


@recipe
def brightness_kernel() -> kg.Kernel:
    knl = kg.make_kernel(
        box(i="n"),
        """
        at_least(v, low) := where(v > low, v, low)
        at_most(v, high) := where(v < high, v, high)
        y[i] = uint8(at_most(at_least(gain*x[i] + (offset + 0.5), 0), 255))
        """,
        name="brightness",
    )
    return kg.add_dtypes(knl, {"x": "uint8", "gain,offset": "float32"})


@Entry
def brightness(
    image: Array, gain: float = 1, offset: float = 0, out: Array = None, device: Any = None
) -> Job:
    """`gain * image + offset` for uint8, rounded half up and clamped to 0 ... 255."""
    image = operand(image, "image")
    dtype_among(image, "image", ["uint8"])
    gain, offset = real_number(gain, "gain"), real_number(offset, "offset")
    x = reshaped(image, (image.size,))
    return job_for(
        brightness_kernel(), x.shape, image.shape, out, device, x=x, gain=gain, offset=offset
    )
