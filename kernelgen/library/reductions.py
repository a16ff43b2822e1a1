"""Sums and running sums along an axis, and softmax."""

from functools import cache
from typing import Any

import numpy as np

import kernelgen.api as kg
from kernelgen.ir.dtypes import FLOATS
from kernelgen.library.entries import Entry, Job, box, recipe
from kernelgen.library.operands import (
    Array,
    Shape,
    around,
    axis_in,
    dtype_among,
    dtype_of,
    job_for,
    operand,
    reshaped,
)


@cache
def total_dtype(dtype: str) -> str:
    """numpy adds up narrow integers in 64 bits."""
    return str(np.zeros(0, dtype).sum().dtype.name)


def rows_or_columns(shape: Shape, axis: int) -> Shape:
    """The shape with `axis` as its second, and a third only if something follows `axis`."""
    view = around(shape, axis)
    return view[:2] if view[2] == 1 else view


@recipe
def sum_kernel(dtype: str, columns: bool) -> kg.Kernel:
    j = ",j" if columns else ""
    knl = kg.make_kernel(
        box(i="m", j="l", k="n") if columns else box(i="m", k="n"),
        f"y[i{j}] = sum(k, {total_dtype(dtype)}(x[i,k{j}]))",
        name="sum",
    )
    return kg.add_dtypes(knl, {"x": dtype})


@Entry
def sum(x: Array, axis: int | None = None, out: Array = None, device: Any = None) -> Job:
    """`np.sum(x, axis)`, for one axis or all."""
    x = operand(x, "x")
    view: Shape = (1, x.size)
    shape: Shape = ()
    if axis is not None:
        axis = axis_in(axis, x.ndim)
        view, shape = rows_or_columns(x.shape, axis), x.shape[:axis] + x.shape[axis + 1 :]
    knl = sum_kernel(dtype_of(x), len(view) == 3)
    return job_for(knl, view[:1] + view[2:], shape, out, device, x=reshaped(x, view))


@recipe
def cumsum_kernel(dtype: str, columns: bool) -> kg.Kernel:
    j = ",j" if columns else ""
    knl = kg.make_kernel(
        [box(i="m", t="n", j="l") if columns else box(i="m", t="n"), "{[k]: 0<=k<=t}"],
        f"y[i,t{j}] = sum(k, {total_dtype(dtype)}(x[i,k{j}]))",
        name="cumsum",
    )
    return kg.add_dtypes(knl, {"x": dtype})


@Entry
def cumsum(x: Array, axis: int | None = None, out: Array = None, device: Any = None) -> Job:
    """`np.cumsum(x, axis)`."""
    x = operand(x, "x")
    shape = (x.size,) if axis is None else x.shape
    view = rows_or_columns(shape, axis_in(0 if axis is None else axis, len(shape)))
    knl = cumsum_kernel(dtype_of(x), len(view) == 3)
    return job_for(knl, view, shape, out, device, x=reshaped(x, view))


@recipe
def softmax_kernel(dtype: str, columns: bool) -> kg.Kernel:
    j = ",j" if columns else ""
    wide = "float64" if dtype == "float64" else "float32"
    knl = kg.make_kernel(
        [box(i="m", j="l") if columns else box(i="m"), box(k="n")],
        f"""
        for i{j}
          top = max(k, {wide}(x[i,k{j}]))
          scale = 1 / sum(k, exp(x[i,k{j}] - top))
          y[i,k{j}] = exp(x[i,k{j}] - top) * scale
        end
        """,
        name="softmax",
    )
    return kg.add_dtypes(knl, {"x,y": dtype})


@Entry
def softmax(x: Array, axis: int = -1, out: Array = None, device: Any = None) -> Job:
    """`exp(x) / sum(exp(x))` along an axis, without overflow."""
    x = operand(x, "x")
    dtype, view = dtype_among(x, "x", FLOATS), rows_or_columns(x.shape, axis_in(axis, x.ndim))
    knl = softmax_kernel(dtype, len(view) == 3)
    return job_for(knl, view, x.shape, out, device, x=reshaped(x, view))
