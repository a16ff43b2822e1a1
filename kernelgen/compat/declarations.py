"""loopy's declarations of arguments and temporaries."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from enum import IntEnum
from typing import Any, Self

import numpy as np

from kernelgen.compat.errors import InvalidValueError
from kernelgen.frontend.declarations import extents
from kernelgen.frontend.text import NAME
from kernelgen.ir.affine import Affine


class auto:
    """Stands for "infer this"."""


class AddressSpace(IntEnum):
    PRIVATE = 0
    LOCAL = 1
    GLOBAL = 2


def space_name(space: Any) -> Any:
    """An address space as the native API names it."""
    if isinstance(space, AddressSpace):
        return space.name.lower()
    return None if space is auto else space


def extents_of(given: Any) -> tuple[Affine | None, ...] | None:
    """A shape or strides, with None for what is to be inferred."""
    if isinstance(given, tuple | list):
        return extents([None if item in (None, auto) else str(item) for item in given], "a shape")
    return None if given in (None, auto) else extents(str(given), "a shape")


def to_loopy_type(dtype: Any) -> np.dtype[Any] | None:
    """Types are numpy's own dtypes here."""
    is_open = dtype is None or dtype is auto
    return None if is_open else np.dtype(getattr(dtype, "numpy_dtype", dtype))


def is_integer(value: object) -> bool:
    return isinstance(value, int | np.integer)


class Record:
    """The base of the frozen dataclasses, which are changed as loopy's records are."""

    def copy(self, **changes: Any) -> Self:
        return replace(self, **changes)  # type: ignore[type-var]


@dataclass(frozen=True)
class Declaration(Record):
    name: str
    dtype: Any = None

    def renamed(self, names: Mapping[str, str]) -> Self:
        """With other names for itself, or for the sizes in its shape and strides."""

        def rename(value: Any) -> Any:
            if isinstance(value, tuple | list):
                return tuple(map(rename, value))
            if value is None or value is auto or is_integer(value):
                return value
            return re.sub(NAME, lambda word: names.get(word[0], word[0]), str(value))

        parts = vars(self).keys() & {"name", "shape", "strides"}
        return self.copy(**{part: rename(getattr(self, part)) for part in parts})


class KernelArgument:
    """The base of the declarations of arguments."""


@dataclass(frozen=True)
class ValueArg(Declaration, KernelArgument):
    """A scalar argument."""

    approximately: int = 1000
    is_output: bool = False
    is_input: bool = True
    tags: Any = None


@dataclass(frozen=True)
class Array(Declaration):
    """A call takes any layout, so `alignment` and `for_atomic` say nothing."""

    shape: Any = None
    _: KW_ONLY
    dim_tags: Any = None
    dim_names: Any = None
    strides: Any = None
    order: Any = None
    offset: Any = 0
    alignment: int | None = None
    for_atomic: bool = False
    address_space: Any = auto
    tags: Any = None

    def __post_init__(self) -> None:
        if self.order not in (None, auto, "C", "c", "F", "f"):
            raise InvalidValueError(
                f"the order of '{self.name}' is 'C' or 'F', not {self.order!r}."
            )
        object.__setattr__(self, "order", self.order.upper() if type(self.order) is str else None)


@dataclass(frozen=True, kw_only=True)
class GlobalArg(Array, KernelArgument):
    """An array argument. With `shape=None` it may be of any shape that holds the accesses."""

    is_input: bool | None = None
    is_output: bool | None = None


ArrayArg = GlobalArg


class ConstantArg(GlobalArg):
    """An array argument that is only read."""


@dataclass(frozen=True)
class TemporaryVariable(Array):
    """A variable that lives during the call. One with an `initializer` is a constant table."""

    address_space: Any = auto
    _: KW_ONLY
    initializer: Any = None
    read_only: bool = False
    base_storage: str | None = None
    base_indices: Any = None
    storage_shape: Any = None
    """Padding, which shows only in `indexof`."""


def is_read_only(declared: Declaration | None) -> bool:
    if isinstance(declared, TemporaryVariable):
        return declared.read_only or declared.initializer is not None
    return isinstance(declared, ConstantArg) or getattr(declared, "is_output", None) is False


def declarations_in(kernel_data: Any) -> Iterator[Declaration | str]:
    """One declaration or bare name for each name; "..." asks to infer the rest."""
    for item in kernel_data if isinstance(kernel_data, list | tuple) else [kernel_data]:
        if item is ...:
            yield "..."
        elif isinstance(item, str):
            yield from filter(None, map(str.strip, item.split(",")))
        elif isinstance(item, Declaration):
            dtype = None if item.dtype is auto else item.dtype
            names = filter(None, map(str.strip, item.name.split(",")))
            yield from (item.copy(name=name, dtype=dtype) for name in names)
        else:
            raise InvalidValueError(f"{item!r:.60} does not declare an argument or a temporary.")
