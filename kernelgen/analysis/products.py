"""Recognising sums of products, and copies that put zeros beyond an array's edge."""

from typing import NamedTuple

from kernelgen.ir.affine import Constraints, constraints_of, split_convex, without_rules
from kernelgen.ir.expr import PADDING, Access, Const, Expr, Op, is_op
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.statement import Statement
from kernelgen.ir.variable import Accumulator


class Factor(NamedTuple):
    access: Access
    conversions: tuple[str, ...]
    """The dtypes that it is cast to, and `tf32`; innermost first. They all keep a zero."""


def factors_of(knl: Kernel, update: Statement) -> tuple[Factor, Factor] | None:
    """The two elements that a reduction multiplies and adds, if that is all it does."""
    value = update.value
    if update.update != "add" or not isinstance(knl.named[update.target.array], Accumulator):
        return None
    if not is_op(value, "multiply"):
        return None
    left, right = map(_factor, value.args)
    return (left, right) if left and right else None


def _factor(expr: Expr) -> Factor | None:
    if is_op(expr, "dual"):
        return _factor(expr.args[0])
    if is_op(expr, "cast", "tf32") and (inner := _factor(expr.args[0])):
        return Factor(inner.access, (*inner.conversions, expr.dtype or expr.name))
    plain = isinstance(expr, Access) and all(subscript.is_index for subscript in expr.index)
    return Factor(expr, ()) if plain and isinstance(expr, Access) else None


class Copy(NamedTuple):
    """`source` where the constraints `inside` hold, and zero elsewhere."""

    source: Expr
    inside: Constraints


def as_integer(atom: Expr) -> Expr:
    """Marks a bound that is read from data, so that a copy's test of it counts as an edge."""
    is_marked = is_op(atom, "cast") and atom.dtype == "int64"
    return atom if atom.is_index or is_marked else Op("cast", (atom,), "int64")


def as_copy(value: Expr) -> Copy:
    value = without_rules(value)
    if is_op(value, "where") and value.args[2] in (PADDING, Const(0), Const(0.0)):
        inside, others = split_convex(value.args[:1])
        by_data = [constraints_of(test) for test in others]
        atoms = (atom for forms in by_data for form in forms or () for atom in form.terms)
        if None not in by_data and all(atom is as_integer(atom) for atom in atoms):
            inside += tuple(form for forms in by_data for form in forms or ())
            inner = as_copy(value.args[1])
            return Copy(inner.source, inside + inner.inside)
    return Copy(value, ())
