"""What kernels have beyond numpy's arithmetic: random numbers, atomics, bit casts and more."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from kernelgen import atomic, random
from kernelgen.errors import ParseError
from kernelgen.ir.expr import Expr, Op
from kernelgen.ir.primitives.effects import print_of
from kernelgen.ir.primitives.random import draw
from kernelgen.ir.primitives.views import view_as
from kernelgen.python.arithmetic import applied, astype, known_dtype, operate
from kernelgen.python.emitter import Emitter
from kernelgen.python.indexing import subscripted
from kernelgen.python.registry import HANDLERS, implements
from kernelgen.python.values import Array, FrozenList, as_expr, describe, is_scalar, is_static


@implements(random.bits)
def _bits(emitter: Emitter, key: Any, counter: Any, stream: Any = 0) -> Any:
    return applied(emitter, partial(draw, "random_bits"), key, counter, stream)


@implements(random.uniform)
def _uniform(emitter: Emitter, key: Any, counter: Any, stream: Any = 0, dtype: Any = float) -> Any:
    name = random.UNIFORM[random.float_name(known_dtype(dtype))]
    return applied(emitter, partial(draw, name), key, counter, stream)


@implements(random.normal)
def _normal(emitter: Emitter, key: Any, counter: Any, stream: Any = 0, dtype: Any = float) -> Any:
    numbers = applied(emitter, partial(draw, "random_normal"), key, counter, stream)
    return astype(emitter, numbers, random.float_name(known_dtype(dtype)))


def stop_gradient(value: Any) -> Any:
    """The value, which derivatives of a kernel take for a constant.

    >>> kg.stop_gradient(2.0)
    2.0
    """
    return value


def with_gradient(value: Any, surrogate: Any) -> Any:
    """The value, which derivatives of a kernel take to vary as `surrogate` does.

    >>> float(kg.with_gradient(round(2.4), 2.4))
    2.0
    """
    return np.where(True, value, surrogate)[()]


@implements(stop_gradient)
def _stop_gradient(emitter: Emitter, value: Any) -> Any:
    return operate(emitter, "stop_gradient", value)


@implements(with_gradient)
def _with_gradient(emitter: Emitter, value: Any, surrogate: Any) -> Any:
    return operate(emitter, "with_gradient", value, surrogate)


@implements(method="view")
def _view(emitter: Emitter, value: Any, dtype: Any) -> Any:
    bits = applied(emitter, partial(view_as, dtype=known_dtype(dtype)), value)
    is_in_memory = isinstance(bits, Array) and (value.buffer or value.is_read_only)
    return replace(bits, is_read_only=True) if is_in_memory else bits


def _atomic(update: str, emitter: Emitter, array: Any, index: Any, value: Any) -> Expr:
    place = subscripted(emitter, array, index) if isinstance(array, Array) else None
    if place is None or place.shape or place.buffer is None or place.may_be_copy:
        raise ParseError("an atomic update takes an array, the index of one element, and a number.")
    cell, operand = place.element(()), emitter.snapshot(as_expr(value), "value")
    emitter.store(cell, Op(update, (cell, operand)), atomic=True)
    return emitter.stored("old", Op("fetched", (cell,)))


HANDLERS.update({function: partial(_atomic, update) for function, update in atomic.UPDATES.items()})


@implements(print)
def _print(
    emitter: Emitter, *values: Any, sep: Any = " ", end: Any = "\n", flush: Any = False
) -> None:
    if not (isinstance(sep, str) and isinstance(end, str)):
        raise ParseError("`sep` and `end` must be strings.")
    emitter.stored("printed", print_of([*_joined(sep, values), end]))


class Formatted(tuple[Any, ...]):
    """The parts of an f-string."""


def _joined(separator: str, values: tuple[Any, ...]) -> list[Expr | str]:
    return [part for value in values for part in (separator, *_parts(value))][1:]


def _parts(value: Any) -> list[Expr | str]:
    if isinstance(value, Formatted):
        return _joined("", value)
    if is_static(value):
        return [str(list(value) if isinstance(value, FrozenList) else value)]
    if isinstance(value, tuple):
        return ["(", *_joined(", ", value), ")"]
    if not (is_scalar(value) or (isinstance(value, Array) and not value.shape)):
        raise ParseError(f"a kernel cannot print {describe(value)}. Print its elements in a loop.")
    return [as_expr(value)]
