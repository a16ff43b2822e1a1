"""What a name can hold while a function is read.

What is known by then is held as Python holds it: a number, a tuple, a dtype, a function. A number
that only the running kernel knows is an `Expr`. The rest is below.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelgen.errors import ParseError
from kernelgen.ir.affine import Affine
from kernelgen.ir.dtypes import dtype_name, kind
from kernelgen.ir.expr import Const, Expr, Op, Var
from kernelgen.ir.source import Line

Index = tuple[Expr, ...]
Shape = tuple[Affine, ...]


@dataclass(frozen=True, eq=False)
class Array:
    """A view of memory, or else values that are computed where they are used."""

    shape: Shape
    element: Callable[[Index], Expr]
    buffer: str | None = None
    """For a view, the variable that its elements are accesses to."""
    mask: "Mask | None" = None
    """For `a[mask]`: the elements that count. Such an array keeps the shape of `a`."""
    is_read_only: bool = False
    """Whether it is a view with no `buffer`, as of a table that is written into the kernel."""
    may_be_copy: bool = False
    """Whether numpy may have made a copy in place of this view, as `reshape` can."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def sample(self) -> Expr:
        """Its element at a symbolic index."""
        return self.element(sample_index(self.ndim))


@dataclass(frozen=True, eq=False, kw_only=True)
class Mask(Array):
    """A boolean subscript, broadcast to the shape of the array that it selects from."""

    axes: range
    """Those of the array that the subscript stands for."""
    line: Line


class Flat(Array):
    """`a.flat`: a view, whose slices are copies."""


def sample_index(rank: int) -> Index:
    return tuple(Var(f"%{axis}") for axis in range(rank))


@dataclass(frozen=True)
class Steps:
    """What a loop runs over: `item(i)` for each `i` in `range(start, stop)`."""

    start: Affine
    stop: Affine
    item: Callable[[Expr], Any]


@dataclass(frozen=True)
class Grid:
    """Nested loops that give tuples, as `np.ndindex` does."""

    axes: tuple[Steps, ...]


@dataclass(frozen=True)
class Method:
    """A function that takes the `Emitter`, with its first arguments, such as a method's array."""

    handler: Callable[..., Any]
    receiver: tuple[Any, ...] = ()


class FrozenList(tuple[Any, ...]):
    """A list. It cannot change, but as a subscript it is an array, where a tuple has the axes."""


class Undefined:
    """The value of a name that has none yet."""


UNDEFINED = Undefined()


def is_number(value: object) -> bool:
    """Whether it is a number that is known already."""
    is_text = isinstance(value, str | bytes)
    return isinstance(value, int | float | complex | np.generic) and not is_text


def is_scalar(value: object) -> bool:
    return isinstance(value, Expr) or is_number(value)


def is_static(value: object) -> bool:
    """Whether Python can compute with it now."""
    if isinstance(value, tuple | list):
        return all(map(is_static, value))
    if isinstance(value, slice):
        return is_static((value.start, value.stop, value.step))
    return not isinstance(value, Expr | Array | Steps | Grid | Method | Undefined)


def as_expr(value: object) -> Expr:
    if isinstance(value, Expr):
        return value
    if isinstance(value, np.generic) and is_number(value):
        dtype = dtype_name(value.dtype, "a constant")
        return Op("cast", (Const(float(value) if kind(dtype) == "f" else value.item()),), dtype)
    if isinstance(value, int | float | complex):
        # An IntEnum counts as its number.
        return Const(value if type(value) is bool else +value)
    if isinstance(value, Array) and not value.shape:
        return value.element(())
    raise ParseError(f"expected a number, not {describe(value)}.")


def describe(value: object) -> str:
    if isinstance(value, Array):
        return f"an array with {value.ndim} {'axis' if value.ndim == 1 else 'axes'}"
    if is_scalar(value):
        return "a number"
    if isinstance(value, FrozenList):
        return "a list"
    if isinstance(value, Steps | Grid):
        return "a range or an iterator"
    return "None" if value is None else f"a {type(value).__name__}"


def is_same(first: object, second: object) -> bool:
    """Whether two values are certainly one: equal constants, or views of the same elements."""
    if first is second:
        return True
    if isinstance(first, Array) and isinstance(second, Array):
        is_view = first.buffer is not None and not first.mask and not second.mask
        return is_view and first.shape == second.shape and first.sample is second.sample
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(is_same, first, second))
    if is_number(first) or isinstance(first, str | np.dtype):
        return type(first) is type(second) and repr(first) == repr(second)
    return False


def like_tuple(original: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    """`items` as a tuple of the same type, which may be a named one or a list."""
    return type(original)(*items) if hasattr(original, "_fields") else type(original)(items)


def as_tuple(value: Any) -> tuple[Any, ...]:
    """For what may be one value or several."""
    return value if isinstance(value, tuple) else (value,)


def subscripts_in(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) and not isinstance(key, FrozenList) else (key,)


def element_or_view(array: Array) -> Any:
    return array if array.shape else array.element(())
