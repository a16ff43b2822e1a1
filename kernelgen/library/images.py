"""Images on their way through a network."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

import kernelgen.api as kg
from kernelgen.ir.dtypes import FLOATS
from kernelgen.library.entries import Entry, Job, box, recipe
from kernelgen.library.operands import (
    Array,
    Shape,
    dtype_among,
    job_for,
    operand,
    real_number,
    reshaped,
    whole_number,
)
from kernelgen.library.products import product_kernel

Pair = tuple[int, int]
_OUTPUTS = ("float32", "float16")


@recipe
def preprocess_kernel(dtype: str) -> kg.Kernel:
    planes = [f"y[b,{c},p] = x[b,p,{2 - c}]*scale{c} + shift{c}" for c in range(3)]
    knl = kg.make_kernel(box(b="count", p="pixels"), planes, name="preprocess")
    scalars = "scale0,scale1,scale2,shift0,shift1,shift2"
    return kg.add_dtypes(knl, {"x": "uint8", scalars: "float32", "y": dtype})


def _for_each_channel(given: Any, name: str) -> list[float]:
    values = list(given) if isinstance(given, Sequence) or np.ndim(given) else [given] * 3
    if len(values) != 3:
        raise kg.ArgumentError(f"'{name}' must be one number or three, not {len(values)}.")
    return [real_number(value, name) for value in values]


@Entry
def preprocess(
    images: Array,
    mean: float | Sequence[float] = (0.485, 0.456, 0.406),
    std: float | Sequence[float] = (0.229, 0.224, 0.225),
    dtype: Any = "float32",
    out: Array = None,
    device: Any = None,
) -> Job:
    """uint8 BGR images [..., H, W, 3] as RGB planes [..., 3, H, W] of `(x/255 - mean) / std`.

    `mean` and `std` are in RGB order; the defaults are ImageNet's.
    """
    images = operand(images, "images", least_ndim=3)
    dtype_among(images, "images", ["uint8"])
    *batch, height, width, channels = images.shape
    if channels != 3:
        raise kg.ArgumentError(f"'images' has shape {images.shape}, but must end in 3 channels.")
    name = next((name for name in _OUTPUTS if np.dtype(name) == dtype), None)
    if name is None:
        raise kg.DTypeError(f"'dtype' must be {' or '.join(_OUTPUTS)}, not {dtype!r:.60}.")
    means, deviations = _for_each_channel(mean, "mean"), _for_each_channel(std, "std")
    if 0 in deviations:
        raise kg.ArgumentError("'std' cannot be zero.")
    scalars = {f"scale{c}": 1 / (255 * deviations[c]) for c in range(3)}
    scalars |= {f"shift{c}": -means[c] / deviations[c] for c in range(3)}
    count, pixels = prod(batch), height * width
    x, shape = reshaped(images, (count, pixels, 3)), (*batch, 3, height, width)
    return job_for(preprocess_kernel(name), (count, 3, pixels), shape, out, device, x=x, **scalars)


@recipe
def convolution_kernel(
    dtypes: tuple[str, str], weights: Shape, stride: Pair, padding: Pair, dilation: Pair
) -> kg.Kernel:
    """`weights` is their shape, with any groups first. Fixed, it spares a GPU many guards."""
    *groups, filters, channels, rows, columns = weights
    sides, g = ("height", "width"), "g," * len(groups)
    axes = list(zip(sides, "ij", "rs", (rows, columns), stride, padding, dilation, strict=True))
    m, n = (
        f"({side} + {2 * pad - gap * (length - 1) - 1})//{step} + 1"
        for side, _, _, length, step, pad, gap in axes
    )
    u, v = (f"{step}*{i} + {gap}*{r} - {pad}" for _, i, r, _, step, pad, gap in axes)
    pixel = f"x[b,{g}c,{u},{v}]"
    if any(padding):
        pixel = f"where(0 <= {u} < height and 0 <= {v} < width, {pixel}, 0)"
    images = {"b": "count"} | ({"g": "groups"} if groups else {})
    knl = kg.make_kernel(
        box(**images, f="filters", i=m, j=n, c="channels", r=rows, s=columns),
        f"y[b,{g}f,i,j] = sum((c,r,s), w[{g}f,c,r,s]*{pixel})",
        [kg.GlobalArg("x", shape=(*images.values(), "channels", *sides)), ...],
        name="conv2d",
    )
    if filters and channels:
        knl = kg.fix_parameters(knl, filters=filters, channels=channels)
    return kg.add_dtypes(knl, dict(zip("xw", dtypes, strict=True)))


def _pair(given: Any, name: str, least: int) -> Pair:
    values = given if isinstance(given, Sequence) and len(given) == 2 else (given, given)
    return whole_number(values[0], name, least), whole_number(values[1], name, least)


@Entry
def conv2d(
    x: Array,
    weights: Array,
    stride: int | Pair = 1,
    padding: int | Pair = 0,
    out: Array = None,
    device: Any = None,
    *,
    dilation: int | Pair = 1,
    groups: int = 1,
) -> Job:
    """Images [N, C, H, W] correlated with filters [F, C/groups, R, S], as in torch."""
    x, weights = operand(x, "x", 4), operand(weights, "weights", 4)
    dtypes = dtype_among(x, "x", FLOATS), dtype_among(weights, "weights", FLOATS)
    (count, all_channels, *image), (all_filters, channels, *window) = x.shape, weights.shape
    groups = whole_number(groups, "groups", 1)
    if all_channels != groups * channels:
        each = f" for each of {groups} groups" if groups > 1 else ""
        raise kg.ArgumentError(f"'x' has {all_channels} channels, but 'weights' {channels}{each}.")
    if all_filters % groups:
        raise kg.ArgumentError(f"{all_filters} filters cannot make {groups} equal groups.")
    steps, gaps = _pair(stride, "stride", 1), _pair(dilation, "dilation", 1)
    pads, filters = _pair(padding, "padding", 0), all_filters // groups
    reaches = tuple(gap * (length - 1) + 1 for gap, length in zip(gaps, window, strict=True))
    axes = zip(image, reaches, steps, pads, strict=True)
    m, n = ((extent + 2 * pad - reach) // step + 1 for extent, reach, step, pad in axes)
    if min(m, n, *window) < 1:
        raise kg.ArgumentError(f"a window of {reaches} does not fit images of {x.shape[2:]}.")
    shape = count, all_filters, m, n
    if (*window, *steps, *pads, groups) == (1, 1, 1, 1, 0, 0, 1):
        # A CPU's recipes join no loops, and this is a plain product of the same memory.
        knl = product_kernel(dtypes[::-1], (False, True))
        a, b = reshaped(weights, (filters, channels)), reshaped(x, (count, channels, m * n))
        return job_for(knl, (count, filters, m * n), shape, out, device, a=a, b=b)
    own = (groups,) if groups > 1 else ()
    x = reshaped(x, (count, *own, channels, *image))
    w = reshaped(weights, (*own, filters, channels, *window))
    knl, view = convolution_kernel(dtypes, w.shape, steps, pads, gaps), (count, *own, filters, m, n)
    return job_for(knl, view, shape, out, device, x=x, w=w)
