"""The dtype that each variable is stored in.

A narrow float is computed in float32, and rounds only at a cast, in an argument, or in a temporary
that was declared narrow. So any other temporary of a narrow type is stored as float32, unless that
makes no difference, or it is only a factor for tensor cores.
"""

from collections.abc import Mapping

from kernelgen.analysis.types import Typer, infer_dtypes, type_owner
from kernelgen.ir.affine import rule_body
from kernelgen.ir.dtypes import WEAK, is_narrow, rounded_once, strong
from kernelgen.ir.expr import TRUE, Access, Const, Expr, Op, Rule
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.primitives import PRIMITIVES
from kernelgen.ir.variable import Accumulator, Temporary, Variable


def rounds_on_store(variable: Variable) -> bool:
    """Whether the source rounds what it stores in a variable whose type is narrow."""
    is_declared = not isinstance(variable, Temporary) or variable.dtype is not None
    return is_declared and not isinstance(variable, Accumulator)


def exact_dtype(knl: Kernel, value: Expr) -> str | None:
    """The value's type, if that is known and storing it changes nothing: not weak, nor narrow."""
    dtypes = infer_dtypes(knl)
    if not value.arrays <= dtypes.keys():
        return None
    dtype = Typer(dtypes)(value)
    return None if dtype in WEAK or is_narrow(dtype) else dtype


def widened_to(value: Expr, dtype: str) -> Expr:
    """The value, promoted with `dtype`. Unlike a cast, this leaves a narrow float unrounded."""
    return Op("where", (TRUE, value, Op("cast", (Const(0),), dtype)))


def as_stored(value: Expr, dtype: str | None = None) -> Expr:
    """The value as a read gives it, had it been stored in a variable of `dtype`."""
    if may_end_in_product(value):
        value = Op("stored", (value,))
    return Op("cast", (value,), dtype) if dtype else value


def may_end_in_product(value: Expr) -> bool:
    """Whether it could fuse with an addition that it is an operand of, unless it is stored."""
    if isinstance(value, Rule):
        return may_end_in_product(rule_body(value))
    if not isinstance(value, Op) or value.is_index:
        return False
    if value.name in ("negative", "positive", "where", "cast", "and", "or"):
        return any(map(may_end_in_product, value.args))
    return value.name in ("multiply", "square", "power", "true_power")


def storage_dtypes(knl: Kernel, dtypes: Mapping[str, str] | None = None) -> dict[str, str]:
    """For the variables that have `dtypes`, which are inferred by default."""
    dtypes = infer_dtypes(knl) if dtypes is None else dtypes
    owners = {
        name: type_owner(knl, name)
        for name, dtype in dtypes.items()
        if is_narrow(dtype) and name in knl.named
    }
    wide = _unrounded_owners(knl, dtypes, owners) if owners else set()
    unrounded = {
        name
        for name, owner in owners.items()
        if owner in wide or isinstance(knl.named[name], Accumulator)
    }
    return {name: "float32" if name in unrounded else strong(t) for name, t in dtypes.items()}


def _unrounded_owners(
    knl: Kernel, dtypes: Mapping[str, str], owners: Mapping[str, str]
) -> set[str]:
    """`owners` has the variable that each narrow one is a copy or a part of."""
    typer = Typer(dtypes)
    wide = {owner for owner in owners.values() if isinstance(knl.named.get(owner), Accumulator)}
    rounding = {owner for name, owner in owners.items() if rounds_on_store(knl.named[name])}
    read_exactly = {
        owners[name]
        for statement in knl.statements
        if not statement.mma
        for name in statement.reads & owners.keys()
        if owners.get(statement.target.array) != owners[name]
    }
    is_tensorized = any(statement.mma for statement in knl.statements)
    undecided = (read_exactly if is_tensorized else set(owners.values())) - rounding

    def is_rounded(value: Expr, dtype: str) -> bool:
        if isinstance(value, Const):
            return not isinstance(value.value, complex) and (
                abs(value.value) < 2**64 and rounded_once(value.value, dtype) == value.value
            )
        if not value.arrays <= dtypes.keys() or typer(value) != dtype:
            return False
        if isinstance(value, Access):
            is_total = isinstance(knl.named[value.array], Accumulator)
            return not is_total and owners[value.array] not in wide
        if not isinstance(value, Op):
            return False
        if value.name == "cast":
            return True
        operands = value.args[1:] if value.name == "where" else value.args
        return PRIMITIVES[value.name].selects and all(is_rounded(v, dtype) for v in operands)

    writers = [s for s in knl.statements if owners.get(s.target.array) in undecided]
    count = -1
    while len(wide) > count:
        count = len(wide)
        for writer in writers:
            name = writer.target.array
            if owners[name] not in wide:
                if writer.update or not is_rounded(writer.value, dtypes[name]):
                    wide.add(owners[name])
    return wide
