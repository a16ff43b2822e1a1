"""Functions of numpy and `math`, written in the Python that a kernel may have.

Each is inlined like a user's helper, in place of the function that it stands for. Its statements
take the line of the user's call.
"""

import math
from typing import Any, NoReturn

import numpy as np

from kernelgen.errors import ParseError
from kernelgen.python.emitter import Emitter
from kernelgen.python.registry import implements, stands_for


def refuse(message: str) -> NoReturn:
    """For a case that numpy has and its stand-in lacks. A `raise` would count as the user's own."""
    raise ParseError(message)


@implements(refuse)
def _refuse_now(emitter: Emitter, message: str) -> NoReturn:
    refuse(message)


def _vector(values: Any) -> Any:
    array = np.asarray(values)
    if array.ndim != 1:
        refuse("in a kernel, this function takes an array with one axis. Loop over the others.")
    return array


def _precedes(first: Any, second: Any) -> Any:
    """numpy's order, in which NaN is last."""
    return first < second or (second != second and first == first)


def _sort_positions(keys: Any, order: Any) -> None:
    """A merge sort, so equal keys keep their order."""
    n = len(keys)
    order[:] = np.arange(n)
    width = 1
    while width < n:
        runs = order.copy()
        for start in range(0, n, 2 * width):
            middle, stop = min(start + width, n), min(start + 2 * width, n)
            left, right = start, middle
            for at in range(start, stop):
                if left == middle or (
                    right < stop and _precedes(keys[runs[right]], keys[runs[left]])
                ):
                    order[at] = runs[right]
                    right += 1
                else:
                    order[at] = runs[left]
                    left += 1
        width *= 2


@stands_for(np.argsort, method="argsort")
def _argsort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    keys = np.ravel(a) if axis is None else np.moveaxis(a, axis, -1)
    order = np.empty(keys.shape, np.int64)
    for index in np.ndindex(keys.shape[:-1]):
        _sort_positions(keys[index], order[index])
    return order if axis is None else np.moveaxis(order, -1, axis)


@stands_for(np.sort)
def _sort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    return np.take_along_axis(np.asarray(a), np.argsort(a, axis), axis)


@stands_for(method="sort")
def _sort_in_place(a: Any, axis: Any = -1) -> None:
    a[...] = np.sort(a, axis)


@stands_for(np.median)
def _median(a: Any, axis: Any = None) -> Any:
    ordered = np.sort(np.ravel(a) if axis is None else np.moveaxis(a, axis, 0), 0)
    n, last = len(ordered), ordered[-1]
    middle = np.mean(np.stack((ordered[(n - 1) // 2], ordered[n // 2])), 0)
    return np.where(last != last, last, middle)


@stands_for(np.searchsorted, method="searchsorted")
def _searchsorted(a: Any, v: Any, side: str = "left") -> Any:
    assert side in ("left", "right")
    table, values = _vector(a), np.asarray(v)
    places = np.empty(values.shape, np.int64)
    for index in np.ndindex(values.shape):
        low, high = 0, len(table)
        while low < high:
            middle = (low + high) // 2
            if side == "left":
                is_above = _precedes(table[middle], values[index])
            else:
                is_above = not _precedes(values[index], table[middle])
            low, high = (middle + 1, high) if is_above else (low, middle)
        places[index] = low
    return places if places.ndim else places[()]


@stands_for(np.interp)
def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    points, knots, values = (
        np.asarray(x, float),
        _vector(xp).astype(float),
        _vector(fp) * np.float64(1),
    )
    assert len(knots) == len(values)
    below = np.maximum(np.searchsorted(knots, points, "right") - 1, 0)
    above = np.minimum(below + 1, len(knots) - 1)
    slope = (values[above] - values[below]) / (knots[above] - knots[below])
    between = slope * (points - knots[below]) + values[below]
    result = np.where(points == knots[below], values[below], between)
    result = np.where(points < knots[0], values[0] if left is None else left, result)
    return np.where(points > knots[-1], values[-1] if right is None else right, result)


@stands_for(np.flatnonzero)
def _flatnonzero(a: Any) -> Any:
    return np.arange(np.size(a))[np.ravel(a) != 0]


@stands_for(np.nonzero, method="nonzero")
def _nonzero(a: Any) -> Any:
    return np.unravel_index(np.flatnonzero(a), np.shape(a))


@stands_for(np.unravel_index)
def _unravel_index(indices: Any, shape: Any) -> Any:
    assert np.all((indices >= 0) & (indices < math.prod(shape)))
    flat = np.int64(indices)
    return tuple(flat // math.prod(shape[at + 1 :]) % shape[at] for at in range(len(shape)))


@stands_for(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    if axis is None:
        return arr.ravel()[indices]
    rank = arr.ndim
    lines = [
        np.arange(n)[(slice(None), *(None,) * (rank - 1 - at))] for at, n in enumerate(arr.shape)
    ]
    return arr[(*lines[: axis % rank], indices, *lines[axis % rank + 1 :])]


@stands_for(np.bincount)
def _bincount(x: Any, weights: Any = None, minlength: Any = None) -> Any:
    if minlength is None:
        refuse(
            "the length of np.bincount depends on data. Give a minlength that holds every value."
        )
    counts = np.zeros(minlength, np.int64 if weights is None else np.float64)
    assert weights is None or len(weights) == len(x)
    for at, value in enumerate(_vector(x)):
        # numpy would refuse a negative value, which as a subscript counts from the end.
        counts[int(value) if value >= 0 else minlength] += 1 if weights is None else weights[at]
    return counts


@stands_for(np.convolve)
def _convolve(a: Any, v: Any, mode: str = "full") -> Any:
    signal, taps = _vector(a), _vector(v)
    n, m = len(signal), len(taps)
    assert n > 0 and m > 0
    full = np.zeros(n + m - 1, np.result_type(signal, taps))
    for i in range(n + m - 1):
        for k in range(m):
            if 0 <= i - k < n:
                full[i] += signal[i - k] * taps[k]
    if mode == "full":
        return full
    if mode == "same":
        return full[(min(n, m) - 1) // 2 :][: max(n, m)]
    assert mode == "valid"
    return full[min(n, m) - 1 : max(n, m)]


@stands_for(np.correlate)
def _correlate(a: Any, v: Any, mode: Any = "valid") -> Any:
    if len(a) < len(v):
        return np.convolve(_vector(a)[::-1], np.conj(v), mode)[::-1]
    return np.convolve(a, np.conj(v)[::-1], mode)


@stands_for(np.cross)
def _cross(a: Any, b: Any) -> Any:
    (x, y, z), (u, v, w) = np.moveaxis(a, -1, 0), np.moveaxis(b, -1, 0)
    return np.stack((y * w - z * v, z * u - x * w, x * v - y * u), -1)


@stands_for(np.gradient)
def _gradient(f: Any, *spacings: Any, axis: Any = None) -> Any:
    axes = tuple(range(f.ndim)) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    steps = spacings * len(axes) if len(spacings) == 1 else spacings or (1.0,) * len(axes)
    slopes = tuple(_slope(f * 1.0, step, each) for each, step in zip(axes, steps, strict=True))
    return slopes[0] if len(axes) == 1 else slopes


def _slope(values: Any, step: Any, axis: Any) -> Any:
    if np.ndim(step):
        refuse("in a kernel, np.gradient takes a number for each spacing.")
    slope = np.empty_like(values)
    f, out = np.moveaxis(values, axis, 0), np.moveaxis(slope, axis, 0)
    out[1:-1] = (f[2:] - f[:-2]) / (2 * step)
    out[0], out[-1] = (f[1] - f[0]) / step, (f[-1] - f[-2]) / step
    return slope


@stands_for(np.trapezoid)
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1) -> Any:
    values, widths = np.moveaxis(y, axis, -1), dx if x is None else np.diff(_vector(x))
    return np.sum(widths * (values[..., 1:] + values[..., :-1]) / 2.0, -1)


@stands_for(np.polyval)
def _polyval(p: Any, x: Any) -> Any:
    total = np.zeros_like(x)
    for coefficient in _vector(p):
        total = total * np.asarray(x) + coefficient
    return total


@stands_for(np.average)
def _average(a: Any, axis: Any = None, weights: Any = None) -> Any:
    if weights is None:
        return np.mean(a, axis)
    shares = np.asarray(weights).astype(np.result_type(a * 1.0, weights))
    if shares.ndim == np.ndim(a):
        return np.sum(a * shares, axis) / np.sum(shares, axis)
    return np.moveaxis(a, axis, -1) @ _vector(shares) / np.sum(shares)


@stands_for(np.ptp)
def _ptp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)


@stands_for(np.nansum)
def _nansum(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.sum(np.where(a != a, False, a), axis, keepdims=keepdims)


@stands_for(np.nanmean)
def _nanmean(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    total = np.nansum(a, axis, keepdims=keepdims) * 1.0
    return total / np.sum(a == a, axis, keepdims=keepdims).astype(total.dtype)


@stands_for(np.nanmax)
def _nanmax(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    if a.dtype.kind in "biu":
        return np.max(a, axis, keepdims=keepdims)
    greatest = np.max(np.where(a != a, -np.inf, a), axis, keepdims=keepdims)
    return np.where(np.all(a != a, axis, keepdims=keepdims), np.nan, greatest)


@stands_for(np.nanmin)
def _nanmin(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    if a.dtype.kind in "biu":
        return np.min(a, axis, keepdims=keepdims)
    least = np.min(np.where(a != a, np.inf, a), axis, keepdims=keepdims)
    return np.where(np.all(a != a, axis, keepdims=keepdims), np.nan, least)


@stands_for(np.nan_to_num)
def _nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    dtype = np.asarray(x).dtype
    if dtype.kind == "c":
        refuse("in a kernel, np.nan_to_num takes real numbers. Give it .real and .imag.")
    if dtype.kind != "f":
        return np.array(x)
    values = np.where(x == np.inf, np.finfo(dtype).max if posinf is None else posinf, x)
    values = np.where(x == -np.inf, np.finfo(dtype).min if neginf is None else neginf, values)
    return np.where(x != x, nan, values).astype(dtype)


@stands_for(np.array_equal)
def _array_equal(a1: Any, a2: Any) -> Any:
    return np.shape(a1) == np.shape(a2) and bool(np.all(np.equal(a1, a2)))


@stands_for(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    result = default
    for condition, choice in reversed(tuple(zip(condlist, choicelist, strict=True))):
        result = np.where(condition, choice, result)
    return result


@stands_for(np.sinc)
def _sinc(x: Any) -> Any:
    return np.where(x == 0, 1.0, np.sin(np.pi * x) / (np.pi * x))


@stands_for(np.append)
def _append(arr: Any, values: Any, axis: Any = None) -> Any:
    return np.concatenate((arr, values), axis)


@stands_for(np.column_stack)
def _column_stack(tup: Any) -> Any:
    return np.concatenate([a if np.ndim(a) > 1 else np.reshape(a, (-1, 1)) for a in tup], 1)


@stands_for(np.tile)
def _tile(A: Any, reps: Any) -> Any:
    counts = reps if isinstance(reps, tuple) else (reps,)
    result = np.asarray(A)[(None,) * (len(counts) - np.ndim(A)) + (...,)]
    for axis, count in enumerate(counts, result.ndim - len(counts)):
        n = result.shape[axis]
        result = np.take(result, np.arange(n * count) % n, axis)
    return result if counts else result.copy()


@stands_for(np.split)
def _split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> Any:
    n, before = ary.shape[axis], (slice(None),) * (axis % ary.ndim)
    if isinstance(indices_or_sections, tuple):
        cuts = (0, *indices_or_sections, n)
    else:
        assert n % indices_or_sections == 0
        cuts = tuple(at * n // indices_or_sections for at in range(indices_or_sections + 1))
    return [ary[(*before, slice(cuts[at], cuts[at + 1]))] for at in range(len(cuts) - 1)]


@stands_for(np.indices)
def _indices(dimensions: Any, dtype: Any = int) -> Any:
    return np.stack(np.meshgrid(*[np.arange(n, dtype=dtype) for n in dimensions], indexing="ij"))


@stands_for(np.identity)
def _identity(n: Any, dtype: Any = float) -> Any:
    return np.eye(n, dtype=dtype)


@stands_for(np.tri)
def _tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
    return np.tril(np.ones((N, N if M is None else M), dtype), k)


@stands_for(math.prod)
def _prod(iterable: Any, *, start: Any = 1) -> Any:
    for factor in iterable:
        start = start * factor
    return start


@stands_for(math.isclose)
def _isclose(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Any:
    x, y = float(a), float(b)
    allowed = max(rel_tol * max(abs(x), abs(y)), abs_tol)
    return x == y or (math.isfinite(x) and math.isfinite(y) and abs(x - y) <= allowed)
