"""Giving expressions their types and their addresses, with every conversion spelt out."""

from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from kernelgen.analysis.accesses import subscript_form
from kernelgen.analysis.ranges import box, interval, simplified
from kernelgen.analysis.types import Typer, signature
from kernelgen.errors import DTypeError
from kernelgen.ir.affine import Affine, affine, condition_of
from kernelgen.ir.dtypes import (
    HALVES,
    SIGNED,
    UNSIGNED,
    identity,
    kind,
    numpy_dtype,
    strong,
    widened,
)
from kernelgen.ir.expr import COMPARISONS, LOGICAL, Access, Const, Expr, Op, Var, walk
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.statement import Statement
from kernelgen.ir.unfold import identity_update
from kernelgen.ir.variable import Swizzle
from kernelgen.lower.context import Context
from kernelgen.lower.program import INDEX, Buffer

_EXACT = frozenset(
    "where minimum maximum fmin fmax negative positive absolute fabs sign copysign "
    "floor ceil trunc rint".split()
)
"""Of half-precision operands, these give a result that needs no rounding."""


class Values:
    """Lowers expressions at one point of the code.

    Half-precision values are carried as float32, and rounded wherever numpy would round them.
    """

    def __init__(
        self,
        knl: Kernel,
        typer: Typer,
        buffers: Mapping[str, Buffer],
        context: Context,
        per_thread: Mapping[str, tuple[str, ...]],
    ) -> None:
        self.knl, self.typer, self.buffers, self.per_thread = knl, typer, buffers, per_thread
        self.context = context
        self.ranges = box(context.constraints)
        self._done: dict[tuple[Expr, bool], Expr] = {}

    def type_of(self, lowered: Expr) -> str:
        if isinstance(lowered, Access):
            return self.buffers[lowered.array].dtype
        return (lowered.dtype if isinstance(lowered, Op | Const) else None) or INDEX

    def index(self, form: Affine) -> Expr:
        return self._index(simplified(form, self.ranges).expr)

    def _index(self, expr: Expr) -> Expr:
        if isinstance(expr, Var):
            return expr
        if isinstance(expr, Const) and expr.is_index:
            return Const(expr.value, INDEX)
        if not isinstance(expr, Op) or expr.name == "data":
            return self.converted(
                self.value(expr.children[0] if isinstance(expr, Op) else expr), INDEX
            )
        if expr.name == "where":
            return Op(
                "where", (self.condition(expr.args[0]), *map(self._index, expr.args[1:])), INDEX
            )
        name = expr.name
        if name in ("floor_divide", "remainder"):
            dividend, divisor = (interval(affine(arg), self.ranges)[0] for arg in expr.args)
            if dividend >= 0 and divisor > 0:
                name = "quotient" if name == "floor_divide" else "modulus"
        return Op(name, tuple(map(self._index, expr.args)), INDEX)

    def holds(self, constraints: tuple[Affine, ...]) -> Expr:
        return self._test(condition_of(simplified(c, self.ranges) for c in constraints))

    def _test(self, test: Expr) -> Expr:
        if not isinstance(test, Op):
            return self.converted(self.value(test), "bool")
        parts = (
            self._test(a) if test.name in LOGICAL else self.index(affine(a)) for a in test.args
        )
        return Op(test.name, tuple(parts), "bool")

    def condition(self, expr: Expr, wide: bool = False) -> Expr:
        return self.converted(self.value(expr, wide), "bool")

    def offset(self, access: Access) -> Affine:
        """The distance of the element from the start of its array."""
        strides = self.knl.named[access.array].element_strides
        terms = (
            subscript_form(s) * stride for s, stride in zip(access.index, strides, strict=True)
        )
        return simplified(sum(terms, Affine()), self.ranges)

    def address(self, access: Access) -> Access:
        array, space = self.knl.named[access.array], self.buffers[access.array].space
        subscripts = [
            self.index(affine(s)) if s.is_index else self.converted(self.value(s), INDEX)
            for s in access.index
        ]
        if space is None:
            return Access(access.array)
        if space == "local" and array.swizzle:
            return Access(access.array, self._swizzled(access, subscripts, array.swizzle))
        if space != "global":
            threads = self.per_thread.get(access.array, ())
            own = (Var(name) if name in self.context.names else Const(0, INDEX) for name in threads)
            return Access(access.array, (*own, *(subscripts[axis] for axis in array.axis_order)))
        if array.strides is None:
            order = array.axis_order
            flat = subscripts[order[0]] if order else Const(0, INDEX)
            for axis in order[1:]:
                flat = _plus(_times(flat, self.index(array.padded_shape[axis])), subscripts[axis])
        else:
            flat = Const(0, INDEX)
            for subscript, stride in zip(subscripts, array.strides, strict=True):
                flat = _plus(flat, _times(subscript, self.index(stride)))
        return Access(access.array, (flat,))

    def _swizzled(
        self, access: Access, subscripts: list[Expr], swizzle: Swizzle
    ) -> tuple[Expr, ...]:
        """The slower subscripts, and then the panel, the row and the place in that row."""
        *slower, rows, columns = self.knl.named[access.array].axis_order
        row, column = (subscript_form(access.index[axis]) for axis in (rows, columns))
        pattern = row // swizzle.rows_alike % (swizzle.width // swizzle.chunk) * swizzle.chunk
        place = self.index(column % swizzle.width)
        if (flipped := self.index(pattern)) is not Const(0, INDEX):
            place = Op("bitwise_xor", (place, flipped), INDEX)
        panel = self.index(column // swizzle.width)
        return (*(subscripts[axis] for axis in slower), panel, subscripts[rows], place)

    def stored(self, statement: Statement) -> Expr:
        """What the statement stores; for an atomic one, what it updates with."""
        target = self.knl.named[statement.target.array]
        dtype = self.buffers[target.name].dtype
        if update := identity_update(statement.value):
            return self.converted(Const(identity(update, dtype), widened(dtype)), dtype)
        value = (
            self._exact(statement.value)
            if not target.wide
            else self.value(statement.value, wide=True)
        )
        if statement.update is None:
            return self.converted(value, dtype)
        if statement.atomic:
            return self.converted(
                value, "bool" if statement.update.startswith("logical") else widened(dtype)
            )
        return self.combined(
            statement.update, self.address(statement.target), self.converted(value, dtype)
        )

    def combined(self, update: str, first: Expr, second: Expr) -> Expr:
        return Op(update, (first, second), self.type_of(first))

    def _exact(self, expr: Expr) -> Expr:
        """A reduction that is stored or cast at once is rounded only then."""
        return self.value(expr, wide=isinstance(expr, Access))

    def value(self, expr: Expr, wide: bool = False) -> Expr:
        if (result := self._done.get((expr, wide))) is None:
            result = self._done[expr, wide] = self._value(expr, wide)
        return result

    def _value(self, expr: Expr, wide: bool) -> Expr:
        if isinstance(expr, Const):
            weak = self.typer(expr)
            fits = weak != "int" or -(2**63) <= expr.value.real < 2**63
            return Const(
                expr.value,
                strong(weak) if fits else "uint64" if 0 < expr.value.real < 2**64 else "float64",
            )
        if expr.is_index and _stays_small(expr):
            return self.index(affine(expr))
        if expr.is_test and all(map(_stays_small, _compared(expr))):
            return self._test(expr)
        dtype = self.typer(expr)
        if isinstance(expr, Access):
            loaded = self.address(expr)
            if self.type_of(loaded) in HALVES:
                return self.converted(loaded, "float32")
            return self._rounded(loaded, dtype, wide)
        assert isinstance(expr, Op)
        if expr.name == "cast":
            return self.converted(
                self.converted(self._exact(expr.args[0]), strong(dtype)), widened(strong(dtype))
            )
        args = [self.value(arg, wide) for arg in expr.args]
        dtypes = self.typer.operands(expr)
        if expr.name in COMPARISONS and "int" in dtypes and all(kind(t) in "biu" for t in dtypes):
            return self._compared_by_value(expr.name, args)
        operands = signature(expr.name, dtypes)[0]
        args = [
            self._operand(arg, own, self.typer(old), wide)
            for arg, own, old in zip(args, operands, expr.args, strict=True)
        ]
        if expr.name == "ldexp":
            args[1] = self._exponent(args[1])
        if expr.name == "nextafter" and dtype in HALVES:
            raise DTypeError(f"kernelgen has no 'nextafter' for {dtype}.")
        result = Op(expr.name, tuple(args), widened(strong(dtype)))
        return result if expr.name in _EXACT else self._rounded(result, dtype, wide)

    def _exponent(self, lowered: Expr) -> Expr:
        """As C's `int`. Any exponent beyond these limits gives what they give."""
        if (dtype := self.type_of(lowered)) != "int32":
            lowered = Op("minimum", (lowered, Const(1 << 16, dtype)), dtype)
            lowered = Op("maximum", (lowered, Const(-1 << 16, dtype)), dtype)
        return self.converted(lowered, "int32")

    def _compared_by_value(self, name: str, args: list[Expr]) -> Expr:
        """A comparison of integers, of which one is weak, in the narrowest type that is sure."""
        for literal, other in (args, args[::-1]):
            dtype = self.type_of(other)
            if isinstance(literal, Const) and not isinstance(other, Const):
                dtype = dtype if dtype in SIGNED + UNSIGNED else "int64"
                if np.iinfo(dtype).min <= literal.value.real <= np.iinfo(dtype).max:
                    return Op(name, tuple(self.converted(arg, dtype) for arg in args), "bool")
                # All the values of the type lie on one side of the literal, as zero does.
                sides = (arg.value.real if isinstance(arg, Const) else 0 for arg in args)
                return Const(bool(getattr(np, name)(*map(float, sides))), "bool")
        dtypes = set(map(self.type_of, args))
        common = (
            INDEX if dtypes <= {INDEX, "int8", "int16", "int32", "uint8", "uint16"} else "int64"
        )
        both = (a if self.type_of(a) == "uint64" else self.converted(a, common) for a in args)
        return Op(name, tuple(both), "bool")

    def _operand(self, lowered: Expr, dtype: str, own: str, wide: bool) -> Expr:
        if dtype in HALVES and own != dtype and not wide:
            lowered = self.converted(lowered, dtype)
        return self.converted(lowered, widened(strong(dtype)))

    def _rounded(self, lowered: Expr, dtype: str, wide: bool) -> Expr:
        if dtype in HALVES and not wide:
            return self.converted(self.converted(lowered, dtype), "float32")
        return lowered

    def converted(self, lowered: Expr, dtype: str) -> Expr:
        own = self.type_of(lowered)
        if own == dtype:
            return lowered
        if isinstance(lowered, Const):
            return _literal(lowered, dtype)
        if isinstance(lowered, Op) and lowered.name == "cast" and own == "float32":
            if self.type_of(lowered.args[0]) == dtype and dtype in HALVES:
                return lowered.args[0]
        if isinstance(lowered, Op) and lowered.name == "where" and dtype in HALVES:
            # A conditional copy then moves bits, and no arithmetic waits for its load.
            test, *branches = lowered.args
            return Op("where", (test, *(self.converted(b, dtype) for b in branches)), dtype)
        direct = "float32" in (own, dtype) or (own, dtype) == ("float64", "float16")
        if not direct and (own in HALVES or dtype in HALVES):
            return self.converted(self.converted(lowered, "float32"), dtype)
        return Op("cast", (lowered,), dtype)


def _literal(literal: Const, dtype: str) -> Const:
    value = literal.value
    if dtype == INDEX:
        return Const(int(value.real), INDEX)
    with np.errstate(all="ignore"):
        if kind(dtype) in "iu":
            whole = int(value.real) if np.isfinite(float(value.real)) else 0
            return Const(int(np.uint64(whole % 2**64).astype(numpy_dtype(dtype))), dtype)
        number = np.asarray(float(value) if type(value) is int else value).astype(
            numpy_dtype(dtype)
        )
    return Const(float(number) if kind(dtype) == "f" else number.item(), dtype)


@lru_cache(maxsize=1 << 12)
def _stays_small(index: Expr) -> bool:
    """Whether a value made of indices is of their own order of size, and so fits their type."""
    form = affine(index)
    products = (n for n in walk(*form.terms) if isinstance(n, Op) and n.name == "multiply")
    scales = (form.const, *form.terms.values())
    return all(abs(n) <= 1 << 12 for n in scales) and all(
        isinstance(p.args[0], Const) and abs(p.args[0].value) <= 1 << 12 for p in products
    )


def _compared(test: Expr) -> list[Expr]:
    return [
        side
        for node in walk(test)
        if isinstance(node, Op) and node.name in COMPARISONS
        for side in node.args
    ]


def _plus(left: Expr, right: Expr) -> Expr:
    if isinstance(left, Const) and isinstance(right, Const):
        return Const(left.value + right.value, INDEX)
    if Const(0, INDEX) in (left, right):
        return right if left is Const(0, INDEX) else left
    if isinstance(right, Op) and right.name in ("add", "subtract"):
        return Op(right.name, (_plus(left, right.args[0]), right.args[1]), INDEX)
    return Op("add", (left, right), INDEX)


def _times(left: Expr, right: Expr) -> Expr:
    if isinstance(left, Const) and isinstance(right, Const):
        return Const(left.value * right.value, INDEX)
    for one, other in ((left, right), (right, left)):
        if isinstance(one, Const) and one.value in (0, 1):
            return other if one.value else one
    return Op("multiply", (left, right), INDEX)
