"""Python's operators, numpy's elementwise functions, and those of `math` and `cmath`."""

import cmath
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from kernelgen.errors import DTypeError, ParseError
from kernelgen.frontend.expressions import OPERATORS_BY_NODE
from kernelgen.ir.affine import affine
from kernelgen.ir.dtypes import WEAK, dtype_name
from kernelgen.ir.expr import Const, Expr, Op
from kernelgen.ir.primitives import FUNCTIONS
from kernelgen.python.arrays import always_array, assign, elementwise, strengthened
from kernelgen.python.emitter import Emitter
from kernelgen.python.registry import HANDLERS, implements
from kernelgen.python.values import Array, as_expr, describe, is_scalar


class OpenDType:
    """The dtype of an argument, where that is left to the call."""


def operate(emitter: Emitter, name: str, *operands: Any) -> Any:
    if name == "power" and not any(isinstance(operand, Array) for operand in operands):
        return _power(emitter, *map(as_expr, operands))
    return applied(emitter, lambda *args: Op(name, args), *operands)


def applied(emitter: Emitter, function: Callable[..., Expr], *operands: Any) -> Any:
    """`elementwise`, which also refuses operands of the wrong types at once."""
    result = elementwise(emitter, function, *operands)
    emitter.type_of(result)
    return result


def _power(emitter: Emitter, base: Expr, exponent: Expr) -> Expr:
    """Python's integers give an integer unless the exponent is negative."""
    are_integers = {emitter.type_of(base), emitter.type_of(exponent)} <= {"int", "boolean"}
    index = emitter.exact_index(exponent) if are_integers else None
    if index and index.is_index:
        return Op("power" if emitter.sizes.ensure(affine(index)) else "true_power", (base, index))
    return Op("power", (base, exponent))


def stored_in(emitter: Emitter, out: Any, value: Any) -> Any:
    """`value`, or else `out` once it is stored there, as by numpy's `out=` and its `+=`."""
    if out is None:
        return value
    if not isinstance(out, Array):
        raise ParseError(f"`out` must be an array, not {describe(out)}.")
    order = {"b": 0, "u": 1, "i": 2, "f": 3, "c": 4, None: None}
    wanted, given = order[emitter.kind_of(out)], order[emitter.kind_of(value)]
    if wanted is not None and given is not None and given > wanted:
        raise DTypeError(
            f"a result of {emitter.type_of(value)} cannot be stored in place in an array of "
            f"{emitter.type_of(out)}. Convert it with astype."
        )
    assign(emitter, out, value)
    return out


def call_ufunc(
    name: str,
    emitter: Emitter,
    *operands: Any,
    out: Any = None,
    where: Any = True,
    dtype: Any = None,
) -> Any:
    arity = FUNCTIONS[name].arity
    if len(operands) not in (arity, arity + 1):
        raise ParseError(f"'{name}' takes {arity} arguments, not {len(operands)}.")

    def element(*args: Expr) -> Expr:
        if all(emitter.type_of(arg) in WEAK for arg in args):
            args = tuple(strengthened(emitter, arg) for arg in args)
        return Op(FUNCTIONS[name].name, args)

    inputs, out = operands[:arity], operands[arity] if operands[arity:] else out
    # `dtype` is the result's. Unless that is a test's, it is the operands' too.
    if dtype is not None and dtype_from(dtype) != "bool":
        inputs = tuple(astype(emitter, operand, dtype) for operand in inputs)
    result = elementwise(emitter, element, *inputs)
    if where is not True:
        if out is None:
            raise ParseError("without `out`, `where` leaves elements undefined. Pass `out` too.")
        result = _where(emitter, where, result, out)
    return stored_in(emitter, out, result)


def dtype_from(given: Any) -> str | None:
    """None stands for a dtype that the values decide."""
    if isinstance(given, OpenDType):
        return None
    if type(given).__module__.startswith("numba"):
        given = {"boolean": "bool"}.get(str(given), str(given))
    return dtype_name(given, "an array")


def known_dtype(given: Any) -> str:
    if (name := dtype_from(given)) is None:
        raise ParseError("this dtype is left to the call. Name one, or annotate the argument.")
    return name


@implements(np.astype, method="astype")
def astype(emitter: Emitter, value: Any, dtype: Any, *, copy: bool = True) -> Any:
    name = known_dtype(dtype)
    if not copy and isinstance(value, Array) and emitter.type_of(value) == name:
        return value
    return elementwise(emitter, lambda arg: Op("cast", (arg,), name), value)


@implements(np.where)
def _where(emitter: Emitter, condition: Any, x: Any, y: Any) -> Any:
    def element(test: Expr, *branches: Expr) -> Expr:
        return strengthened(emitter, Op("where", (emitter.condition(test), *branches)))

    return always_array(emitter, elementwise(emitter, element, condition, x, y))


def part_of(name: str, emitter: Emitter, value: Any) -> Any:
    """The real or the imaginary part."""
    result, is_view = operate(emitter, name, value), isinstance(value, Array) and value.buffer
    # numpy gives a view, which a copy cannot stand for once either is changed.
    return replace(result, is_read_only=True) if is_view else result


HANDLERS[np.real], HANDLERS[np.imag] = partial(part_of, "real"), partial(part_of, "imag")


@implements(method="conj conjugate")
def _conjugate(emitter: Emitter, value: Any) -> Any:
    """Unlike the function, the method gives a real array itself."""
    is_real = emitter.kind_of(value) not in ("c", None)
    return value if is_real else call_ufunc("conjugate", emitter, value)


@implements(np.clip, method="clip")
def _clip(
    emitter: Emitter,
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Any:
    limits = ("maximum", a_min), ("maximum", min), ("minimum", a_max), ("minimum", max)
    if all(limit is None for _, limit in limits):
        a = operate(emitter, "positive", a)
    for name, limit in limits:
        if limit is not None:
            a = call_ufunc(name, emitter, a, limit)
    return stored_in(emitter, out, a)


@implements(np.round, np.around, method="round")
def _round(emitter: Emitter, a: Any, decimals: int = 0) -> Any:
    if not isinstance(decimals, int) or decimals < 0:
        raise ParseError("`decimals` must be a constant that is not negative.")
    if decimals == 0 or emitter.kind_of(a) in ("i", "u"):
        return call_ufunc("round", emitter, a)
    scaled = call_ufunc("rint", emitter, operate(emitter, "multiply", a, 10.0**decimals))
    return operate(emitter, "divide", scaled, 10.0**decimals)


@implements(np.isclose)
def isclose(emitter: Emitter, a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8) -> Any:
    def element(x: Expr, y: Expr, relative: Expr, absolute: Expr) -> Expr:
        allowed = Op("add", (absolute, Op("multiply", (relative, Op("absolute", (y,))))))
        gap = Op("absolute", (Op("subtract", (Op("multiply", (x, Const(1.0))), y)),))
        is_near = Op("and", (Op("less_equal", (gap, allowed)), Op("isfinite", (y,))))
        return Op("or", (is_near, Op("equal", (x, y))))

    return elementwise(emitter, element, a, b, rtol, atol)


def _math(name: str, operand_type: str, emitter: Emitter, *operands: Any) -> Expr:
    """A function of Python's own, which computes in its floats whatever it is given."""
    if not all(map(is_scalar, operands)) or len(operands) != FUNCTIONS[name].arity:
        raise ParseError(f"'{name}' takes {FUNCTIONS[name].arity} numbers. For arrays use numpy's.")
    if name in ("floor", "ceil", "trunc") and emitter.kind_of(operands[0]) in ("i", "u"):
        return Op("cast", (as_expr(operands[0]),), "int")
    args = tuple(Op("cast", (as_expr(operand),), operand_type) for operand in operands)
    result = Op(FUNCTIONS[name].name, args)
    if name in ("floor", "ceil", "trunc"):
        return Op("cast", (result,), "int")
    return Op("cast", (result,), "boolean" if name.startswith("is") else operand_type)


@implements(math.log)
def _log(emitter: Emitter, x: Any, base: Any = None) -> Expr:
    natural = _math("log", "float", emitter, x)
    return natural if base is None else Op("divide", (natural, _log(emitter, base)))


@implements(math.ldexp)
def _ldexp(emitter: Emitter, x: Any, i: Any) -> Expr:
    return Op("cast", (Op("ldexp", (Op("cast", (as_expr(x),), "float"), as_expr(i))),), "float")


@implements(cmath.phase)
def _phase(emitter: Emitter, z: Any) -> Expr:
    return Op("cast", (Op("angle", (Op("cast", (as_expr(z),), "complex"),)),), "float")


def _operator(name: str, emitter: Emitter, *operands: Any) -> Any:
    return operate(emitter, name, *operands)


def _register() -> None:
    modules: dict[Any, Callable[[str], Any]] = {
        np: lambda name: partial(call_ufunc, name),
        math: lambda name: partial(_math, name, "int" if name in ("gcd", "lcm") else "float"),
        cmath: lambda name: partial(_math, name, "complex"),
    }
    for module, handler_for in modules.items():
        # math.remainder is IEEE's, and np.min and np.max are reductions.
        others = {"min", "max", "remainder"} if module is math else {"min", "max"}
        for name in FUNCTIONS.keys() - others:
            if hasattr(module, name):
                HANDLERS.setdefault(getattr(module, name), handler_for(name))
    for name, function in OPERATORS_BY_NODE.values():
        HANDLERS[function] = partial(_operator, name)


_register()
