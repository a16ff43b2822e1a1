"""The operations on values, each as one `Primitive`. A new function is a new record here."""

from functools import cache

from kernelgen.errors import DTypeError
from kernelgen.ir.dtypes import Signature
from kernelgen.ir.expr import Expr, is_op, walk
from kernelgen.ir.primitives import (
    arithmetic,
    checked,
    effects,
    elementary,
    logic,
    random,
    trigonometric,
    tuples,
    views,
)
from kernelgen.ir.primitives.record import Primitive

PRIMITIVES: dict[str, Primitive] = {
    primitive.name: primitive
    for group in (
        arithmetic,
        logic,
        elementary,
        trigonometric,
        checked,
        tuples,
        random,
        views,
        effects,
    )
    for primitive in group.PRIMITIVES
}
SLOW_FUNCTIONS = frozenset(
    "exp exp2 expm1 log log2 log10 log1p logaddexp sin cos tan sinh cosh tanh arcsin arccos arctan "
    "arctan2 arcsinh arccosh arctanh erf erfc cbrt hypot".split()
)
"""Each takes dozens of instructions."""
FUNCTIONS = {
    spelling: primitive
    for primitive in PRIMITIVES.values()
    if primitive.is_public
    for spelling in (primitive.name, *primitive.aliases)
}
"""Those that a kernel's text may call, by each of their names."""


@cache
def signature(name: str, dtypes: tuple[str, ...]) -> Signature:
    try:
        return PRIMITIVES[name].signature(dtypes)
    except TypeError:
        shown = PRIMITIVES[name].shown_as or name
        raise DTypeError(f"'{shown}' is not defined for {' and '.join(dtypes)}.") from None


def calls_slow_functions(value: Expr) -> bool:
    return any(is_op(part, *SLOW_FUNCTIONS) for part in walk(value))
