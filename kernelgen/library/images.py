"""Images on their way through a network."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

import kernelgen.api as kg
from kernelgen.ir.dtypes import FLOATS, HALVES
from kernelgen.library.entries import Entry, Job, box, recipe
from kernelgen.library.operands import (
    Array,
    device_for,
    dtype_among,
    job_for,
    operand,
    real_number,
    reshaped,
    whole_number,
)
from kernelgen.library.products import product_kernel
from kernelgen.runtime.devices import find_device

Pair = tuple[int, int]
_OUTPUTS = ("float32", "float16")
_SMALL_IMAGE = 512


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


@dataclass(frozen=True)
class Convolution:
    dtypes: tuple[str, str]
    window: Pair
    stride: Pair
    padding: Pair
    dilation: Pair
    counts: Pair
    """A group's filters and channels. As constants, they spare a GPU many guards."""
    grouped: bool

    def padding_rule(self, g: str) -> str:
        inside = "0 <= u < height and 0 <= v < width"
        return f"padded(t, {g} d, u, v) := where({inside}, x[t,{g}d,u,v], 0)"

    def pixel(self, g: str) -> str:
        axes = zip("ij", "rs", self.stride, self.dilation, self.padding, strict=True)
        row, column = (f"{step}*{i} + {gap}*{r} - {pad}" for i, r, step, gap, pad in axes)
        return f"padded(b, {g} c, {row}, {column})"

    @recipe
    def plain(self) -> kg.Kernel:
        g, groups = ("g,", {"g": "groups"}) if self.grouped else ("", {})
        (rows, columns), (filters, channels) = self.window, self.counts
        knl = kg.make_kernel(
            box(b="count", **groups, f="filters", i="m", j="n", c="channels", r=rows, s=columns),
            [self.padding_rule(g), f"y[b,{g}f,i,j] = sum((c,r,s), w[{g}f,c,r,s]*{self.pixel(g)})"],
            [
                kg.GlobalArg("x", shape=("count", *groups.values(), "channels", "height", "width")),
                ...,
            ],
            name="conv2d",
        )
        if filters and channels:
            knl = kg.fix_parameters(knl, filters=filters, channels=channels)
        return kg.add_dtypes(knl, dict(zip("xw", self.dtypes, strict=True)))


@recipe
def unfolded_kernel(own: Convolution, m: int, n: int) -> kg.Kernel:
    """Each of the `m` by `n` windows is copied to a column, which leaves a plain product."""
    (rows, columns), (filters, channels) = own.window, own.counts
    pixels, depth = m * n, channels * rows * columns
    # Rows of a multiple of 8 elements are aligned, and small images share a product's tiles.
    is_small = pixels % 8 or pixels < _SMALL_IMAGE
    place = f"{pixels}*b + {n}*i + j" if is_small else f"b, {n}*i + j"
    fill = f"unfolded[{rows * columns}*c + {columns}*r + s, {place}] = {own.pixel('')}"
    if is_small:
        shape: tuple[str | int, ...] = depth, f"8*(({pixels}*count + 7)//8)"
        work = [
            "<> joined[f,q] = sum(k, w[f,k] * unfolded[k,q])",
            f"y[e,h,p] = joined[h, {pixels}*e + p]",
        ]
    else:
        shape, work = (depth, "count", pixels), ["y[e,f,p] = sum(k, w[f,k] * unfolded[k,e,p])"]
    domains = [
        box(c=channels, r=rows, s=columns, b="count", i=m, j=n),
        box(e="count", f=filters, **({"h": filters} if is_small else {}), p=pixels, k=depth),
        *[box(q=f"{pixels}*count")] * bool(is_small),
    ]
    arrays = [
        kg.GlobalArg("x", shape=("count", channels, "height", "width")),
        kg.TemporaryVariable("unfolded", own.dtypes[0], shape),
        ...,
    ]
    knl = kg.make_kernel(domains, [own.padding_rule(""), fill, *work], arrays, name="conv2d")
    return kg.add_dtypes(knl, dict(zip("xw", own.dtypes, strict=True)))


def _pays_to_unfold(convolution: Convolution, device: Any) -> bool:
    """On a GPU, if many filters share each copy. Windows with a stride overlap little anyway."""
    (dtype, other), (filters, channels) = convolution.dtypes, convolution.counts
    if convolution.grouped or dtype != other or not channels or filters < 64:
        return False
    machine, is_strided = find_device(device).machine, max(convolution.stride) > 1
    if dtype in HALVES and machine.capability >= 80:
        return is_strided or filters >= 256
    return machine.has_threads and is_strided and filters >= 256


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
    shape, flat = (count, all_filters, m, n), (count, filters, m * n)
    if (*window, *steps, *pads, groups) == (1, 1, 1, 1, 0, 0, 1):
        # Then the pixels are the columns of a plain product.
        knl = product_kernel(dtypes[::-1], (False, True))
        a, b = reshaped(weights, (filters, channels)), reshaped(x, (count, channels, m * n))
        return job_for(knl, flat, shape, out, device, a=a, b=b)
    form = Convolution(dtypes, tuple(window), steps, pads, gaps, (filters, channels), groups > 1)
    device = device_for(device, x, weights, out)
    if _pays_to_unfold(form, device):
        w = reshaped(weights, (filters, channels * prod(window)))
        return job_for(unfolded_kernel(form, m, n), flat, shape, out, device, x=x, w=w)
    own = (groups,) if groups > 1 else ()
    x = reshaped(x, (count, *own, channels, *image))
    w = reshaped(weights, (*own, filters, channels, *window))
    view = count, *own, filters, m, n
    return job_for(form.plain(), view, shape, out, device, x=x, w=w, m=m, n=n)
