"""Keeping paths that were not taken out of a gradient.

An element that nothing used has a gradient of zero, but zero times an infinite derivative is NaN.
"""

from collections.abc import Collection
from dataclasses import replace

from kernelgen.gradients.gathers import ONE, Outside, axis_names, gather
from kernelgen.ir.affine import Affine
from kernelgen.ir.expr import COMPARISONS, LOGICAL, Access, Const, Expr, Op, Reduce, is_op
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.statement import Statement


def reaches_every_element(knl: Kernel, share: Statement, shape: tuple[Affine, ...]) -> bool:
    """Whether the share adds to all of its array, unless one of its loops is empty."""
    if share.conditions:
        return False
    hits = gather(Outside(knl.facts, knl.sizes), replace(share, value=ONE), shape)
    if isinstance(hits, Reduce):
        is_box = not hits.arrays and hits.names.isdisjoint(axis_names(len(shape)))
        return is_box and hits.body is ONE
    return hits is ONE


def is_mask(condition: Expr, active: Collection[str]) -> bool:
    """Whether it may be there to hide bad values, unlike a choice by size, as in a ReLU."""
    if is_op(condition, *LOGICAL):
        return any(is_mask(part, active) for part in condition.args)
    return not is_op(condition, *COMPARISONS) or condition.arrays.isdisjoint(active)


def is_matrix_product(share: Statement) -> bool:
    """Whether it multiplies two elements that are each used many times."""
    if not is_op(share.value, "multiply"):
        return False
    loops = set(share.inames)
    factors = [_without_casts(factor) for factor in share.value.args]
    return all(isinstance(f, Access) and loops - f.names for f in (share.target, *factors))


def _without_casts(value: Expr) -> Expr:
    while is_op(value, "cast", "tf32", "dual"):
        value = value.args[0]
    return value


def guarded(share: Expr, seed: Expr) -> Expr:
    """The share, or zero where a seed of zero gives NaN."""
    return share if _is_multiple(share, seed) else Op("if_used", (share, seed))


def _is_multiple(value: Expr, seed: Expr) -> bool:
    """Whether it is the seed times an ordinary literal."""
    if is_op(value, "negative", "add", "multiply"):
        return all(_is_multiple(operand, seed) for operand in value.args)
    if is_op(value, "divide") and isinstance(value.args[1], Const):
        return abs(value.args[1].value) > 1e-30 and _is_multiple(value.args[0], seed)
    return value is seed or (isinstance(value, Const) and abs(value.value) < 1e30)


def is_polynomial(expr: Expr) -> bool:
    if not isinstance(expr, Op) or not expr.arrays:
        return True
    if expr.name in ("power", "true_power"):
        exponent = expr.args[1]
        return exponent is Const(2) and is_polynomial(expr.args[0])
    if expr.name == "divide":
        return not expr.args[1].arrays and is_polynomial(expr.args[0])
    names = ("add", "subtract", "multiply", "negative", "square", "stored", "cast")
    return expr.name in names and all(map(is_polynomial, expr.args))
