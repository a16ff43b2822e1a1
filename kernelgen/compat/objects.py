"""loopy's instructions and expressions as objects, for programs that generate kernels.

Wherever one holds an expression, that is pymbolic's, a number, or loopy's text.
"""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import numpy as np

from kernelgen.compat.declarations import Record
from kernelgen.compat.errors import LoopyError
from kernelgen.compat.syntax import LINEAR, SWEEP


class Optional:
    """A value or none. `temp_var_type=Optional(None)` declares a temporary of any dtype."""

    def __init__(self, *value: Any) -> None:
        self.has_value = bool(value)
        if value:
            (self.value,) = value


class UniqueName(NamedTuple):
    """An instruction's id that gets a suffix if it is taken."""

    name: str


class SubstitutionRule(NamedTuple):
    name: str
    arguments: tuple[str, ...]
    expression: Any


class AtomicUpdate(NamedTuple):
    var_name: str


class AtomicInit(NamedTuple):
    var_name: str


@dataclass(frozen=True, kw_only=True)
class InstructionBase(Record):
    depends_on: Any = None
    happens_after: Any = None
    depends_on_is_final: bool | None = None
    within_inames: Iterable[str] | None = None
    within_inames_is_final: bool | None = None
    predicates: Iterable[Any] | None = None
    priority: int | None = None
    tags: Iterable[Any] | None = None
    groups: Any = None
    conflicts_with_groups: Any = None
    no_sync_with: Any = None


class MultiAssignmentBase(InstructionBase):
    """The base of the instructions that have `assignees` and an `expression`."""


@dataclass(frozen=True)
class Assignment(MultiAssignmentBase):
    assignee: Any
    expression: Any
    id: str | UniqueName | None = None
    _: KW_ONLY
    temp_var_type: Any = field(default_factory=Optional)
    atomicity: tuple[Any, ...] = ()

    @property
    def assignees(self) -> tuple[Any, ...]:
        return (self.assignee,)


@dataclass(frozen=True)
class CallInstruction(MultiAssignmentBase):
    assignees: tuple[Any, ...]
    expression: Any
    id: str | UniqueName | None = None
    _: KW_ONLY
    temp_var_types: tuple[Any, ...] | None = None


@dataclass(frozen=True)
class NoOpInstruction(InstructionBase):
    id: str | UniqueName | None = None


@dataclass(frozen=True)
class BarrierInstruction(InstructionBase):
    id: str | UniqueName | None = None
    _: KW_ONLY
    synchronization_kind: str = "global"
    mem_kind: str = "local"


def make_assignment(
    assignees: tuple[Any, ...], expression: Any, temp_var_types: Any = None, **options: Any
) -> InstructionBase:
    if len(assignees) != 1:
        return CallInstruction(assignees, expression, temp_var_types=temp_var_types, **options)
    (temp_var_type,) = temp_var_types or (Optional(),)
    return Assignment(assignees[0], expression, temp_var_type=temp_var_type, **options)


def parse(text: str) -> Any:
    import pymbolic

    return pymbolic.parse(text)


def Reduction(operation: str, inames: Any, expr: Any, allow_simultaneous: bool = False) -> Any:
    """A pymbolic call, so that every mapper can walk it."""
    listed = inames.split(",") if isinstance(inames, str) else inames
    loops = map(str, listed if isinstance(listed, list | tuple) else [listed])
    values = expr if isinstance(expr, tuple) else (expr,)
    return parse("reduce")(parse(operation), tuple(map(parse, loops)), *values)


def parse_reduction_op(name: str) -> str:
    """An operation is its name, which is also what `SumReductionOperation()` and its like give."""
    return name


def SubArrayRef(swept_inames: Any, subscript: Any) -> Any:
    """`[j]: x[i,j]`, as a pymbolic call."""
    loops = swept_inames if isinstance(swept_inames, list | tuple) else [swept_inames]
    return parse(SWEEP)(tuple(loops), subscript)


def LinearSubscript(aggregate: Any, index: Any) -> Any:
    """`a[[k]]`, as a pymbolic subscript."""
    return aggregate[parse(LINEAR)(index)]


def TypeCast(type: Any, child: Any) -> Any:
    """A pymbolic call, so that every mapper can walk it."""
    if (dtype := np.dtype(type)).kind not in "biufc":
        raise LoopyError(f"a cast is to a type of number, not to {dtype}.")
    return parse(dtype.name)(child)
