"""Entries that only move elements."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

import kernelgen.api as kg
from kernelgen.library.entries import Entry, Job, box, recipe
from kernelgen.library.operands import (
    Array,
    Shape,
    axis_in,
    common_dtype,
    device_for,
    dtype_of,
    job_for,
    operand,
    reshaped,
    transpose_kernel,
)

_MOST_PIECES = 16
"""More arrays than this are joined in groups, which keeps the kernel and its arguments few."""


def _merged_axes(shape: Shape, axes: Sequence[int]) -> tuple[Shape, tuple[int, ...]]:
    """The same permutation, without axes of length 1, and with neighbours that stay so merged."""
    kept = [axis for axis, extent in enumerate(shape) if extent != 1]
    runs: list[list[int]] = []
    for place in (kept.index(axis) for axis in axes if axis in kept):
        if not runs or runs[-1][-1] + 1 != place:
            runs.append([])
        runs[-1].append(place)
    in_order = sorted(runs)
    extents = tuple(prod(shape[kept[place]] for place in run) for run in in_order)
    return extents or (1,), tuple(map(in_order.index, runs)) or (0,)


@Entry
def transpose(
    x: Array, axes: Sequence[int] | None = None, out: Array = None, device: Any = None
) -> Job:
    """A contiguous copy of `np.transpose(x, axes)`."""
    x = operand(x, "x")
    given = range(x.ndim)[::-1] if axes is None else axes
    order = [axis_in(axis, x.ndim) for axis in given] if isinstance(given, Sequence) else None
    if order is None or sorted(order) != list(range(x.ndim)):
        raise kg.ArgumentError(f"'axes' must name each of {x.ndim} axes once, not {axes!r:.60}.")
    view, merged = _merged_axes(x.shape, order)
    turned, shape = tuple(view[axis] for axis in merged), tuple(x.shape[axis] for axis in order)
    knl = transpose_kernel(dtype_of(x), merged)
    return job_for(knl, turned, shape, out, device, x=reshaped(x, view))


@recipe
def concat_kernel(*dtypes: str) -> kg.Kernel:
    """Matrices side by side."""
    pieces = range(len(dtypes))
    widths = [f"n{at}" for at in pieces]
    knl = kg.make_kernel(
        [box(i="m"), *(box(**{f"j{at}": widths[at]}) for at in pieces)],
        [f"y[i, {' + '.join([*widths[:at], f'j{at}'])}] = x{at}[i,j{at}]" for at in pieces],
        [kg.GlobalArg("y", common_dtype(*dtypes), ("m", " + ".join(widths))), ...],
        name="concat",
    )
    return kg.add_dtypes(knl, {f"x{at}": dtypes[at] for at in pieces})


@Entry
def concat(arrays: Sequence[Array], axis: int = 0, out: Array = None, device: Any = None) -> Job:
    """`np.concatenate(arrays, axis)`."""
    if not isinstance(arrays, Sequence) or not arrays:
        raise kg.ArgumentError("'arrays' must be a list of one array or more.")
    pieces = [operand(array, f"arrays[{at}]") for at, array in enumerate(arrays)]
    axis = axis_in(axis, pieces[0].ndim)
    before, after = pieces[0].shape[:axis], pieces[0].shape[axis + 1 :]
    for piece in pieces:
        if piece.ndim <= axis or (piece.shape[:axis], piece.shape[axis + 1 :]) != (before, after):
            raise kg.ArgumentError(
                f"the shapes {pieces[0].shape} and {piece.shape} may differ only in axis {axis}."
            )
    device = device_for(device, *pieces, out)
    dtypes = dict.fromkeys(map(dtype_of, pieces))
    while len(pieces) > _MOST_PIECES:
        # An empty array gives each group the final dtype, which its own promotion might exceed.
        empty = [np.empty((*before, 0, *after), common_dtype(*dtypes))] if len(dtypes) > 1 else []
        step = _MOST_PIECES - len(empty)
        groups = (pieces[at : at + step] + empty for at in range(0, len(pieces), step))
        pieces = [concat(group, axis, device=device) for group in groups]
    rows, widths = prod(before), [piece.shape[axis] * prod(after) for piece in pieces]
    shape = (*before, sum(piece.shape[axis] for piece in pieces), *after)
    views = {f"x{at}": reshaped(piece, (rows, widths[at])) for at, piece in enumerate(pieces)}
    knl = concat_kernel(*map(dtype_of, pieces))
    return job_for(knl, (rows, sum(widths)), shape, out, device, **views)
