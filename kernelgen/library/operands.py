"""Checking the arrays of a call, and viewing them in the few shapes that the kernels take."""

from collections.abc import Sequence
from functools import cache, reduce
from math import prod
from typing import Any

import numpy as np

import kernelgen.api as kg
from kernelgen.ir.dtypes import DTYPES, kind, promoted
from kernelgen.library.entries import Job, box, recipe
from kernelgen.library.on_tensors import result_dtype

Array = Any
"""A numpy array or a `DeviceArray`."""
Shape = tuple[int, ...]


def operand(given: Any, name: str, ndim: int | None = None, least_ndim: int = 0) -> Array:
    array: Array = given
    if not isinstance(given, kg.DeviceArray | np.ndarray):
        try:
            array = np.asarray(given)
        except (TypeError, ValueError) as error:
            raise kg.ArgumentError(f"'{name}' cannot be made into an array: {error}") from None
    if dtype_of(array) not in DTYPES:
        raise kg.DTypeError(f"'{name}' must hold numbers of a supported dtype, not {array.dtype}.")
    if ndim not in (None, array.ndim) or array.ndim < least_ndim:
        need = f"at least {least_ndim}" if ndim is None else ndim
        raise kg.ArgumentError(f"'{name}' has shape {array.shape}, but must have {need} axes.")
    return array


@cache
def _name_of(dtype: np.dtype[Any]) -> str:
    # numpy takes microseconds to work this out.
    return dtype.name


def dtype_of(array: Array) -> str:
    return _name_of(array.dtype)


def dtype_among(array: Array, name: str, allowed: Sequence[str]) -> str:
    if (dtype := dtype_of(array)) not in allowed:
        raise kg.DTypeError(f"'{name}' must be {' or '.join(allowed)}, not {dtype}.")
    return dtype


@cache
def common_dtype(*dtypes: str) -> str:
    """Floats go first, as in numpy: int8 and uint8 each fit float16, but their int16 does not."""
    return reduce(promoted, sorted(dtypes, key=lambda dtype: kind(dtype) not in "fc"))


def whole_number(given: Any, name: str, least: int) -> int:
    if not isinstance(given, int | np.integer) or given < least:
        raise kg.ArgumentError(f"'{name}' must be an integer from {least} up, not {given!r:.60}.")
    return int(given)


def real_number(given: Any, name: str) -> float:
    if not isinstance(given, int | float | np.integer | np.floating) or not np.isfinite(given):
        raise kg.ArgumentError(f"'{name}' must be a finite number, not {given!r:.60}.")
    return float(given)


def axis_in(axis: Any, ndim: int) -> int:
    if not isinstance(axis, int | np.integer) or not -ndim <= axis < ndim:
        raise kg.ArgumentError(f"an array with {ndim} axes has no axis {axis!r:.60}.")
    return int(axis) % ndim


def around(shape: Shape, axis: int) -> Shape:
    """The number of elements before an axis, along it, and after it."""
    return prod(shape[:axis]), shape[axis], prod(shape[axis + 1 :])


def broadcast_shape(*shapes: Shape) -> Shape:
    if len(set(shapes)) == 1:
        return shapes[0]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(map(str, shapes))
        raise kg.ArgumentError(f"the shapes {listed} do not broadcast together.") from None


def device_for(device: Any, *arrays: Array) -> Any:
    """The device that was asked for, or else the one that holds an array."""
    resident = (array.device for array in arrays if isinstance(array, kg.DeviceArray))
    return next(resident, None) if device is None else device


def on_host(array: Array) -> Array:
    return array.get() if isinstance(array, kg.DeviceArray) else array


def is_contiguous(array: Array) -> bool:
    return bool(array.flags.c_contiguous if isinstance(array, np.ndarray) else array.is_contiguous)


@recipe
def transpose_kernel(dtype: str, axes: Shape) -> kg.Kernel:
    """A copy, whose axes are these of the original."""
    extents = {f"i{axis}": f"n{axis}" for axis in axes}
    original = ",".join(f"i{axis}" for axis in range(len(axes)))
    knl = kg.make_kernel(
        box(**extents), f"y[{','.join(extents)}] = x[{original}]", name="transpose"
    )
    return kg.add_dtypes(knl, {"x": dtype})


def _copied(source: Array, target: Array) -> Array:
    device = device_for(None, target, source)
    if device is None:
        np.copyto(target, source)
        return target
    arguments = {"x": source} if target is None else {"x": source, "y": target}
    knl = transpose_kernel(dtype_of(source), tuple(range(source.ndim)))
    return Job(knl, arguments, device, lambda copy: copy).run()


def reshaped(array: Array, shape: Shape) -> Array:
    """A view if the array is contiguous or has this shape already, and otherwise a copy."""
    if array.shape == shape:
        return array
    if isinstance(array, kg.DeviceArray) and not is_contiguous(array):
        array = _copied(array, None)
    return array.reshape(shape)


def job_for(
    plain: kg.Kernel, view: Shape, shape: Shape, out: Array, device: Any, /, **arguments: Any
) -> Job:
    """The call of a kernel whose one output has the shape `view`. The entry gives it `shape`."""
    device = device_for(device, *arguments.values(), out)
    if out is None:
        return Job(plain, arguments, device, lambda result: reshaped(result, shape), shape)
    _check_out(out, shape, result_dtype(plain))
    if out.shape != view and not is_contiguous(out):
        return Job(plain, arguments, device, lambda result: _copied(reshaped(result, shape), out))
    arguments[plain.outputs[0]] = reshaped(out, view)
    return Job(plain, arguments, device, lambda _: out, shape)


def _check_out(out: Any, shape: Shape, dtype: str) -> None:
    if not isinstance(out, kg.DeviceArray | np.ndarray):
        raise kg.ArgumentError(f"'out' must be an array, not {type(out).__name__}.")
    if out.shape != shape:
        raise kg.ArgumentError(f"'out' has shape {out.shape}, but the result {shape}.")
    if dtype_of(out) != dtype:
        raise kg.DTypeError(f"'out' is {dtype_of(out)}, but the result is {dtype}.")
    if isinstance(out, np.ndarray) and not out.flags.writeable:
        raise kg.ArgumentError("'out' is read-only.")
