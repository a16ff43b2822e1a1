"""The chain rule within one expression. Each operation's own rule is in its `Primitive`."""

from collections.abc import Collection, Iterator, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from kernelgen.frontend.expressions import Scope, index_expression
from kernelgen.ir.dtypes import kind
from kernelgen.ir.expr import (
    TRUE,
    Access,
    Const,
    Expr,
    Monoid,
    Op,
    Reduce,
    as_where,
    lazy_children,
    negate,
    rewriter,
)
from kernelgen.ir.primitives import PRIMITIVES


class NoDerivative(Exception):
    """The operation that the argument names has no rule."""


class Share(NamedTuple):
    """Where `conditions` hold, `value` is added to the gradient of what `read` names."""

    read: Access
    conditions: tuple[Expr, ...]
    value: Expr


def find_shares(expr: Expr, seed: Expr, active: Collection[str]) -> list[Share]:
    """How the gradient `seed` of `expr` spreads over its reads of the `active` variables."""
    totals: dict[tuple[Access, tuple[Expr, ...]], Expr] = {}
    for read, conditions, value in _spread(expr, seed, (), active):
        earlier = totals.get((read, conditions))
        totals[read, conditions] = Op("add", (earlier, value)) if earlier else value
    return [Share(read, conditions, value) for (read, conditions), value in totals.items()]


def _spread(
    expr: Expr, seed: Expr, conditions: tuple[Expr, ...], active: Collection[str]
) -> Iterator[Share]:
    if isinstance(expr, Access) and expr.array in active:
        yield Share(expr, conditions, seed)
    if not isinstance(expr, Op) or not any(name in active for name in expr.arrays):
        return
    if expr.name == "cast":
        if kind(expr.dtype or "float") in "fc":
            yield from _spread(expr.args[0], seed, conditions, active)
    elif expr.name in ("and", "or"):
        yield from _spread(as_where(expr), seed, conditions, active)
    elif expr.name == "where":
        for branch, taken in list(lazy_children(expr))[1:]:
            yield from _spread(branch, seed, conditions + taken, active)
    elif (rules := PRIMITIVES[expr.name].derivative) is not None:
        operands = dict(zip("ab", expr.args, strict=False))
        for operand, rule in zip(expr.args, rules, strict=False):
            if rule == "0":
                continue
            value = fill(rule, g=seed, y=expr, **operands)
            chosen: tuple[Expr, ...] = ()
            if PRIMITIVES[expr.name].selects and rule.startswith("where("):
                passed_over, _, value = value.children
                chosen = (negate(passed_over),)
            yield from _spread(operand, value, conditions + chosen, active)
    elif any(find_shares(operand, seed, active) for operand in expr.args):
        raise NoDerivative(expr.name)


@lru_cache(maxsize=1 << 12)
def find_sources(expr: Expr) -> frozenset[str]:
    """The variables by which `expr` has a derivative, or would if each operation had a rule."""
    if isinstance(expr, Access):
        return frozenset({expr.array})
    return frozenset().union(*map(find_sources, differentiable_operands(expr)))


def differentiable_operands(expr: Expr) -> Sequence[Expr]:
    if isinstance(expr, Reduce):
        has_derivative = isinstance(expr.op, Monoid) or expr.op in ("sum", "product", "min", "max")
        return [expr.body] if has_derivative else ()
    if not (isinstance(expr, Op) and expr.arrays):
        return ()
    if expr.name == "cast":
        return expr.args if kind(expr.dtype or "float") in "fc" else ()
    if (rules := PRIMITIVES[expr.name].derivative) is None:
        return expr.args[1:] if expr.name == "where" else expr.args
    return [arg for arg, rule in zip(expr.args, rules, strict=False) if rule != "0"]


@cache
def _parse(formula: str) -> Expr:
    return index_expression(formula, Scope())


def fill(formula: str, **parts: Expr) -> Expr:
    """The expression that `formula` spells, with `parts` for its names."""

    def replace_name(node: Expr) -> Expr:
        return parts[node.array] if isinstance(node, Access) else _fold(node)

    return rewriter(replace_name)(_parse(formula))


def _fold(node: Expr) -> Expr:
    """Works out what a literal exponent leaves of the rule for a power."""
    match node:
        case Op(
            name="subtract", args=(Op(name="where", args=(test, Const() as b, _)), Const() as one)
        ):
            if test is TRUE and b.dtype is None:
                return Const(b.value - one.value)
        case Op(name="power" | "true_power", args=(base, Const(value=1))):
            return base
        case Op(
            name="where",
            args=(Op(name="equal", args=(Const() as a, Const() as b)), then, otherwise),
        ):
            return then if a.value == b.value else otherwise
    return node
