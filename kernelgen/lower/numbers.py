"""Literals and roundings in lowered expressions."""

import numpy as np

from kernelgen.ir.dtypes import (
    INDEX,
    integer_range,
    is_narrow,
    kind,
    numpy_dtype,
    rounded_once,
    strong,
    widened,
)
from kernelgen.ir.expr import (
    Const,
    Expr,
    Op,
)

_INT64 = integer_range("int64")


def could_round_twice(source: str, narrow: str) -> bool:
    """Whether a float32 rounds some number of the dtype `source` that is finite as a `narrow`."""
    if kind(source) not in "iu":
        return source == "float64"
    has_more_digits = source == INDEX or integer_range(source)[1] > 2**24
    return has_more_digits and bool(np.isfinite(rounded_once(2**24, narrow)))


def unfused(lowered: Expr) -> Expr:
    """The value, with a last multiplication that no compiler fuses with what is added later."""
    if not isinstance(lowered, Op) or kind(str(lowered.dtype)) != "f":
        return lowered
    match lowered.name, lowered.args:
        case "multiply", factors:
            return Op("product", factors, lowered.dtype)
        case ("square", (base,)) | ("power", (base, Const(value=2))):
            return Op("product", (base, base), lowered.dtype)
        case "negative" | "positive" | "where", args:
            return lowered.rebuild(tuple(map(unfused, args)))
    return lowered


def typed_literal(literal: Const, dtype: str) -> Const:
    value = literal.value
    if dtype == "int" and not _INT64[0] <= value.real <= _INT64[1]:
        return Const(value, "uint64" if 0 < value.real < 2**64 else "float64")
    return Const(value, widened(strong(dtype)))


def literal_as(literal: Const, dtype: str) -> Const:
    value = literal.value
    if dtype == INDEX:
        return Const(int(value.real), INDEX)
    if is_narrow(dtype):
        return Const(float(rounded_once(value.real, dtype)), dtype)
    with np.errstate(all="ignore"):
        if kind(dtype) in "iu":
            whole = int(value.real) if np.isfinite(float(value.real)) else 0
            return Const(int(np.uint64(whole % 2**64).astype(numpy_dtype(dtype))), dtype)
        number = np.asarray(float(value) if type(value) is int else value).astype(
            numpy_dtype(dtype)
        )
    return Const(float(number) if kind(dtype) == "f" else number.item(), dtype)


def is_power_of_two(expr: Expr) -> bool:
    return isinstance(expr, Const) and expr.value.real > 0 and int(expr.value.real).bit_count() == 1
