"""The variables of one call of a function."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from kernelgen.errors import ParseError
from kernelgen.ir.expr import Access, Expr
from kernelgen.python.arrays import copied
from kernelgen.python.definitions import Definition
from kernelgen.python.emitter import Emitter
from kernelgen.python.flow import Flow, has_flag
from kernelgen.python.values import UNDEFINED, Array, as_expr, is_scalar, like_tuple


@dataclass(frozen=True, eq=False)
class Closure:
    """A function, with what its free names mean."""

    definition: Definition
    defaults: dict[str, Any]
    function: FunctionType
    """The one whose globals it sees: itself, or the one that it is defined in."""
    enclosing: "Frame | None" = None


@dataclass(eq=False)
class Frame:
    """Each assignment gives a name a new temporary, unless a loop carries the name."""

    emitter: Emitter
    closure: Closure
    flow: Flow
    older_arrays: frozenset[str]
    """The variables that were there before the call, which the caller may still use."""
    is_under_numba: bool = False
    values: dict[str, Any] = field(default_factory=dict)
    homes: dict[str, Access] = field(default_factory=dict)
    """The temporaries of the scalars that the open loops carry."""

    def bind(self, name: str, value: Any) -> None:
        if name in self.homes and is_scalar(value):
            if value is not self.homes[name]:
                self.emitter.store(self.homes[name], as_expr(value))
            self.values[name] = self.homes[name]
        else:
            self.values[name] = lasting(self.emitter, value, name)
        if name in self.flow.doubtful and _sure(name) not in self.values:
            self.bind(has_flag(name), True)
            self.values[_sure(name)] = True

    def read(self, name: str) -> Any:
        value = self.values.get(name, UNDEFINED)
        is_assigned = _sure(name) in self.values or self.values.get(has_flag(name), True)
        if (value is UNDEFINED or is_assigned is False) and not name.startswith("%"):
            raise ParseError(f"'{name}' is used before it is assigned.")
        if isinstance(is_assigned, Expr):
            self.emitter.require(is_assigned)
        for array in arrays_in(value):
            if array.buffer in self.emitter.stale:
                raise self.emitter.shadow_error(array.buffer)
        return value

    def reachable(self, values: Mapping[str, Any], names: Iterable[str]) -> set[str]:
        """The arrays that the caller can still use, or that these names hold in `values`."""
        held = arrays_in(tuple(map(values.get, names)))
        return {*self.older_arrays, *(str(array.buffer) for array in held)}


def _sure(name: str) -> str:
    """Marks a name as assigned, to the end of the block. Its flag would keep a loop sequential."""
    return f"%sure_{name}"


def lasting(emitter: Emitter, value: Any, stem: str) -> Any:
    """`value` in a form that later stores do not change, unless it is a view."""
    if isinstance(value, Expr):
        return emitter.snapshot(value, stem)
    if isinstance(value, Array) and value.buffer is None and not value.is_read_only:
        return copied(emitter, value, stem)
    if isinstance(value, Array) and value.may_be_copy and value.buffer:
        # A copy and a view are alike for as long as nothing changes either.
        copy = copied(emitter, value, stem)
        emitter.shadows[str(copy.buffer)] = {str(value.buffer)}
        return copy
    if isinstance(value, tuple):
        return like_tuple(value, [lasting(emitter, item, stem) for item in value])
    return value


def arrays_in(value: Any) -> list[Array]:
    if isinstance(value, tuple):
        return [array for item in value for array in arrays_in(item)]
    return [value] if isinstance(value, Array) else []
