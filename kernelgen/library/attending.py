"""Scaled dot-product attention, as its formula."""

from math import prod
from typing import Any

import kernelgen.api as kg
from kernelgen.ir.dtypes import HALVES, widened
from kernelgen.library.entries import Entry, Job, box, recipe
from kernelgen.library.operands import Array, dtype_among, job_for, operand, real_number, reshaped


@recipe
def attention_kernel(dtype: str, depth: int, width: int, group: int, causal: bool) -> kg.Kernel:
    """`group` is how many heads of queries share one of keys and values."""
    heads = f"{group}*heads"
    domain = box(h=heads, i="m", j="n", d=depth, e=width)
    return kg.make_kernel(
        domain.replace("}", " and j<=i}") if causal else domain,
        f"""
        for h, i
            <{widened(dtype)}> s[j] = sum(d, q[h,i,d]*k[h//{group},j,d])*scale
            top = max(j, s[j])
            total = sum(j, exp(s[j] - top))
            o[h,i,e] = sum(j, exp(s[j] - top)/total*v[h//{group},j,e])
        end
        """,
        [
            kg.GlobalArg("q", dtype, f"{heads}, m, {depth}"),
            kg.GlobalArg("k", dtype, f"heads, n, {depth}"),
            kg.GlobalArg("v", dtype, f"heads, n, {width}"),
            kg.ValueArg("scale", widened(dtype)),
            kg.GlobalArg("o", dtype, f"{heads}, m, {width}"),
        ],
        name="attention",
    )


@Entry
def attention(
    q: Array,
    k: Array,
    v: Array,
    causal: bool = False,
    scale: float | None = None,
    out: Array = None,
    device: Any = None,
) -> Job:
    """`softmax(q @ k.mT * scale) @ v`, where `scale` is by default `q.shape[-1]**-0.5`.

    With `causal`, query `i` meets the keys up to `i`. On the axis before the last two, `q` may have
    a multiple of the others' heads, of which neighbours then share one.
    """
    q, k, v = (operand(x, name, least_ndim=2) for x, name in zip((q, k, v), "qkv", strict=True))
    dtype = dtype_among(q, "q", (*HALVES, "float32", "float64"))
    for array, name in ((k, "k"), (v, "v")):
        dtype_among(array, name, [dtype])
    (m, depth), (n, width) = q.shape[-2:], v.shape[-2:]
    own, shared = (array.shape[-3] if array.ndim > 2 else 1 for array in (q, k))
    group = max(own // max(shared, 1), 1)
    is_alike = q.ndim == k.ndim and q.shape[:-3] == k.shape[:-3] and own == group * shared
    if not is_alike or k.shape != (*v.shape[:-1], depth):
        raise kg.ArgumentError(
            f"the shapes {q.shape}, {k.shape} and {v.shape} are not like (..., g*h, m, d), "
            "(..., h, n, d) and (..., h, n, e)."
        )
    heads = prod(k.shape[:-2])
    return job_for(
        attention_kernel(dtype, depth, width, group, bool(causal)),
        (group * heads, m, width),
        (*q.shape[:-1], width),
        out,
        device,
        q=reshaped(q, (group * heads, m, depth)),
        k=reshaped(k, (heads, n, depth)),
        v=reshaped(v, (heads, n, width)),
        scale=max(depth, 1) ** -0.5 if scale is None else real_number(scale, "scale"),
    )
