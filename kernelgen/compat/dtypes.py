"""loopy's dtypes and C's arithmetic, stated in the native kernel.

To loopy an iname or an integer literal is int32, a float literal is float32 only if that holds it
exactly, int32 with float32 gives float32, and a sum has the type of its terms.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, reduce

import numpy as np

import kernelgen.api as kg
from kernelgen.analysis.types import type_owner
from kernelgen.frontend.assembly import with_body
from kernelgen.ir import source
from kernelgen.ir.affine import rule_body
from kernelgen.ir.dtypes import WEAK, itemsize, kind, promoted, strong, tuple_type
from kernelgen.ir.expr import COMPARISONS, Access, Const, Expr, Op, Reduce, Rule, walk
from kernelgen.ir.primitives import signature
from kernelgen.ir.reducers import REDUCERS, SEARCHES
from kernelgen.ir.unfold import identity_update, with_rules_expanded
from kernelgen.ir.variable import Control, Generated, Size, ValueArgument

_ARITHMETIC = frozenset(
    "add subtract multiply divide floor_divide remainder power negative minimum maximum "
    "true_power stored exact_integer "
    "bitwise_and bitwise_or bitwise_xor left_shift right_shift".split()
)
_PROMOTED_AS_IN_NUMPY = ("fmin", "fmax", "arctan2", "copysign")
_DOUBLES = ("float64", "complex128")


def _combined(first: str | None, second: str | None) -> str | None:
    if first is None or second is None or first == second:
        return first or second
    return "float32" if {first, second} == {"int32", "float32"} else promoted(first, second)


def _of_literal(value: complex) -> str:
    if isinstance(value, int):
        return "bool" if isinstance(value, bool) else f"int{32 if abs(value + 0.5) < 2**31 else 64}"
    with np.errstate(over="ignore"):
        narrow = np.complex64(value).item() == value or value != value
    if isinstance(value, float):
        return "float32" if narrow else "float64"
    return "complex64" if narrow else "complex128"


class _Typer:
    """None stands for a type that is not known yet, which goes with any other."""

    def __init__(self, knl: kg.Kernel, dtypes: dict[str, str], index_dtype: str) -> None:
        self.knl, self.dtypes, self.index_dtype = knl, dtypes, index_dtype
        self.known: dict[Expr, str | None] = {}
        self.asked: set[str] = set()

    def __call__(self, expr: Expr) -> str | None:
        if expr not in self.known:
            self.known[expr] = self._infer(expr)
        return self.known[expr]

    def _infer(self, expr: Expr) -> str | None:
        if isinstance(expr, Access):
            self.asked.add(name := type_owner(self.knl, expr.array))
            return self.dtypes.get(name)
        if isinstance(expr, Rule):
            return self(rule_body(expr))
        if isinstance(expr, Reduce):
            return "int64" if expr.op in SEARCHES else self(expr.body)
        if isinstance(expr, Const):
            return expr.dtype or _of_literal(expr.value)
        if not isinstance(expr, Op) or (expr.is_index and expr.name != "where"):
            return reduce(_combined, [self.index_dtype, *map(self.dtypes.get, expr.names)])
        if expr.name in ("cast", "identity"):
            return expr.dtype
        operands = list(map(self, expr.args[1:] if expr.name == "where" else expr.args))
        if expr.name == "tuple":
            return None if None in operands else tuple_type(tuple(filter(None, operands)))
        if expr.name in _ARITHMETIC or expr.name == "where":
            dtype = reduce(_combined, operands)
            return "float64" if expr.name == "divide" and dtype and _is_whole(dtype) else dtype
        if expr.name in COMPARISONS:
            return "bool"
        if not (dtype := reduce(_combined, operands)):
            return None
        if expr.name in _PROMOTED_AS_IN_NUMPY:
            dtype = reduce(promoted, filter(None, operands))
        result = signature(expr.name, (dtype,) * len(operands))[1]
        return "float32" if _is_whole(dtype) and kind(result) == "f" else result


def _is_whole(dtype: str | None) -> bool:
    return dtype is not None and kind(dtype) in "biu"


def with_loopy_dtypes(
    plain: kg.Kernel,
    scheduled: kg.Kernel,
    schedule: Callable[[kg.Kernel], kg.Kernel],
    given: Mapping[str, str],
    index_dtype: str,
    renamings: Sequence[tuple[str, str]],
) -> kg.Kernel:
    """`schedule(plain)` with the dtypes `given`, and those that follow if every input has one.

    `renamings` are the old and the new names of the arguments that `schedule` renames.
    """
    knl = with_rules_expanded(scheduled)
    fixed = {v.label: v.dtype for v in knl.variables if v.dtype and not isinstance(v, Control)}
    fixed |= given
    complete = all(arg.name in fixed for arg in knl.args if arg.name in knl.read - knl.written)
    typer = _settled(knl, fixed, index_dtype) if complete else _Typer(knl, fixed, index_dtype)
    dtypes = {
        v.label: dtype if isinstance(v, ValueArgument) else strong(dtype)
        for v in knl.variables
        if not isinstance(v, Generated | Size) and (dtype := typer.dtypes.get(v.label))
    }
    if complete and not _is_same_in_c(knl, typer):
        known = fixed | dtypes
        for old, new in reversed(renamings):
            known |= {old: known[new]} if new in known else {}
        typer = _settled(with_rules_expanded(plain), known, index_dtype)
        body = _block_in_c(plain.source.body, typer)
        if body != plain.source.body:
            knl = with_rules_expanded(schedule(with_body(plain, body)))
    return knl.with_dtypes(dtypes)


def _settled(knl: kg.Kernel, fixed: Mapping[str, str], index_dtype: str) -> _Typer:
    typer, stale = _Typer(knl, dict(fixed), index_dtype), True
    while stale:
        typer, stale = _Typer(knl, typer.dtypes, index_dtype), False
        for statement in knl.statements:
            if (name := type_owner(knl, statement.target.array)) not in fixed:
                dtype = _combined(typer.dtypes.get(name), typer(statement.value))
                if dtype and dtype != typer.dtypes.get(name):
                    typer.dtypes[name], stale = dtype, stale or name in typer.asked
    return typer


def _is_same_in_c(knl: kg.Kernel, typer: _Typer) -> bool:
    """A quick answer for the usual kernel, which has one float type and compares nothing."""
    dtypes = {dtype for name, dtype in typer.dtypes.items() if name not in knl.sizes}
    if len(dtypes) > 1 or any(map(_is_whole, dtypes)):
        return False
    nodes = walk(*(statement.value for statement in knl.statements))
    names = {*(n.name for n in nodes if isinstance(n, Op)), *(s.update for s in knl.statements)}
    return names.isdisjoint(("minimum", "maximum", *COMPARISONS))


def _block_in_c(block: source.Block, typer: _Typer) -> source.Block:
    def visit(node: source.Node) -> source.Node:
        if isinstance(node, source.Assign):
            dtype = typer(node.target)
            if not (update := node.atomic and source.as_update(node.target, node.value)):
                return replace(node, value=_as_in_c(node.value, dtype, typer))
            operand = _as_operand_in_c(*update, dtype, typer)
            return replace(node, value=Op(update[0], (node.target, operand)))
        if isinstance(node, source.For):
            return node
        return replace(node, condition=_as_in_c(node.condition, "bool", typer))

    return source.with_nodes_changed(block, visit)


def _as_operand_in_c(update: str, value: Expr, context: str | None, typer: _Typer) -> Expr:
    """C's minimum and maximum pass over a NaN."""
    value = _as_in_c(value, context, typer)
    if update not in ("minimum", "maximum") or context is None or kind(context) != "f":
        return value
    return Op("f" + update[:3], (value, Const(np.inf if update == "minimum" else -np.inf)))


def _as_in_c(value: Expr, context: str | None, typer: _Typer) -> Expr:
    """loopy writes C for the type of the target: literals take it, and integers divide as such."""
    if context is None or identity_update(value):
        return value
    reads = {typer.dtypes.get(type_owner(typer.knl, name)) for name in value.arrays}

    @cache
    def convert(node: Expr, is_double: bool) -> Expr:
        if isinstance(node, Reduce):
            update = REDUCERS[node.op].combine if node.op in REDUCERS else ""
            body = _as_operand_in_c(update, node.body, typer(node.body), typer)
            return node.rebuild((*node.domains, body))
        if isinstance(node, Rule) and not all(arg.is_index for arg in node.args):
            return convert(rule_body(node), is_double)
        if node.is_index or node.is_test or isinstance(node, Const):
            return _as_double(node) if is_double else node
        dtypes = list(map(typer, node.children))
        name = node.name if isinstance(node, Op) else ""
        is_double = is_double or (name in COMPARISONS and reduce(_combined, dtypes) in _DOUBLES)
        args = tuple(convert(child, is_double) for child in node.children)
        if name in ("minimum", "maximum") and not _is_whole(typer(node)):
            return Op("f" + name[:3], args)
        if name not in _ARITHMETIC or name in ("minimum", "maximum"):
            return node.rebuild(args)
        args = tuple(map(_as_int, args, dtypes))
        if name == "divide" and all(map(_is_whole, (context, *dtypes))):
            return _truncated_quotient(*args)
        if name == "divide" and is_double and all(isinstance(arg, Const) for arg in args):
            return Op("cast", (node,), "float64")
        return node.rebuild(args)

    return convert(value, context in _DOUBLES and not reads <= {*_DOUBLES, *WEAK})


def _as_double(node: Expr) -> Expr:
    is_float = isinstance(node, Const) and isinstance(node.value, float)
    return Op("cast", (node,), "float64") if is_float else node


def _as_int(node: Expr, dtype: str | None) -> Expr:
    """C does no arithmetic on anything narrower than an int."""
    is_narrow = dtype is not None and _is_whole(dtype) and itemsize(dtype) < 4
    return Op("cast", (node,), "int32") if is_narrow else node


def _truncated_quotient(top: Expr, bottom: Expr) -> Expr:
    size = Op("floor_divide", (Op("absolute", (top,)), Op("absolute", (bottom,))))
    signs = tuple(Op("less", (side, Const(0))) for side in (top, bottom))
    return Op("where", (Op("not_equal", signs), Op("negative", (size,)), size))
