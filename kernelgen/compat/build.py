"""From a description to the native kernel that means the same."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial

import numpy as np

from kernelgen.compat.arrays import native_declarations, with_layouts, with_offsets
from kernelgen.compat.declarations import Array, extents_of
from kernelgen.compat.description import Description, rules_in
from kernelgen.compat.domains import projection_guards
from kernelgen.compat.errors import LoopyError
from kernelgen.compat.lockstep import idle_inames, with_private_cells
from kernelgen.compat.nesting import Nester
from kernelgen.compat.reductions import spell_out_reductions
from kernelgen.compat.syntax import LINEAR
from kernelgen.errors import did_you_mean
from kernelgen.frontend.builder import Builder
from kernelgen.frontend.calls import Callee
from kernelgen.frontend.expressions import BUILT_IN
from kernelgen.frontend.pending import KernelCall
from kernelgen.ir.affine import substitution, tidy
from kernelgen.ir.expr import Access, Const, Expr, Op, Rule, Var, fold, is_op, negate, rewriter
from kernelgen.ir.kernel import Kernel

CONSTANTS: dict[str, Expr] = {
    "INFINITY": Const(math.inf),
    "HUGE_VAL": Const(math.inf),
    "NAN": Const(math.nan),
    "M_PI": Const(math.pi),
    "FLT_MAX": Op("cast", (Const(float(np.finfo("f").max)),), "float32"),
    "DBL_MAX": Const(float(np.finfo("d").max)),
    "INT_MAX": Const(2**31 - 1),
    "INT_MIN": Const(-(2**31)),
    "LONG_MAX": Const(2**63 - 1),
    "LONG_MIN": Const(-(2**63)),
}
"""The names that loopy's targets know."""


def build(
    description: Description, callees: Mapping[str, Kernel], lockstep: frozenset[str]
) -> Kernel:
    """`description` must be settled. For `lockstep`, see the module of that name."""
    description = with_offsets(spell_out_reductions(description))
    if lockstep:
        description = with_private_cells(description, lockstep)
    if LINEAR in description.called:
        description = description.rewritten(rewriter(partial(_with_axes, description)))
    if "indexof" in description.called:
        layouts = _build(description.rewritten(rewriter(_without_indexof)), callees, lockstep)
        description = description.rewritten(rewriter(partial(_with_indexof, description, layouts)))
    return _build(description, callees, lockstep)


def _build(
    description: Description, callees: Mapping[str, Kernel], lockstep: frozenset[str]
) -> Kernel:
    if unknown := min(description.called - callees.keys(), default=None):
        raise LoopyError(f"there is no function '{unknown}'.{did_you_mean(unknown, BUILT_IN)}")
    declared = native_declarations(description)
    data = {name for name, each in description.declared.items() if isinstance(each, Array)}
    data |= description.writers.keys()
    as_data = substitution({name: Access(name) for name in data})
    builder = Builder(
        description.name,
        declared,
        infers_rest=description.infers_arguments,
        domains=[replace(each, condition=as_data(each.condition)) for each in description.domains],
        reserved=description.names | rules_in(description.expressions),
    )
    # An assumption about bounds that are read from data only spares loopy some guards.
    builder.assume(each for each in description.assumptions if data.isdisjoint(each.names))
    builder.callees |= {name: Callee(knl, reshapes=True) for name, knl in callees.items()}
    builder.symbols.ids.taken.update(each.id for each in description.instructions)
    resolve = _resolver(builder.symbols.sizes, CONSTANTS.keys() - declared.keys() - data)
    guards = cache(partial(projection_guards, description))
    instructions = []
    for each in description.instructions:
        inames = each.within_inames - idle_inames(description, each, lockstep)
        tests = tuple(map(as_data, guards(inames, each.within_inames)))
        if tests or inames != each.within_inames:
            each = each.copy(within_inames=inames, predicates=tests + each.predicates)
        instructions.append(each.rewritten(resolve))
    description = description.copy(instructions=tuple(instructions))
    Nester(description, lockstep, builder).add(instructions)
    return with_layouts(builder.kernel(), description)


def _resolver(sizes: set[str], constants: set[str]) -> Callable[[Expr], Expr]:
    """Gives the scalars their meaning, and tidies what then turns out to be about indices."""

    def resolve(node: Expr) -> Expr:
        if isinstance(node, Access) and not node.index:
            name = node.array
            return Var(name) if name in sizes else CONSTANTS[name] if name in constants else node
        if isinstance(node, Access):
            return node.rebuild(tuple(map(tidy, node.index)))
        if isinstance(node, Rule):
            return node.rebuild((*map(tidy, node.args), node.body))
        return negate(node.children[0]) if is_op(node, "not") and node.is_test else node

    return rewriter(resolve)


def _with_axes(description: Description, node: Expr) -> Expr:
    """`a[[k]]` with a subscript for each axis that `a` is declared with."""
    match node:
        case Access(index=(KernelCall(callee=callee, args=(position,)),)) if callee == LINEAR:
            declared = description.declared.get(node.array)
        case _:
            return node
    shape = extents_of(getattr(declared, "shape", None)) or (None,)
    if isinstance(declared, Array) and shape[1:]:
        order = declared.order or description.default_order
        if None in shape or declared.strides or declared.dim_tags or order == "F":
            raise LoopyError(f"{node.array}[[...]] needs a declared shape, and C's layout.")
    index = []
    for extent in filter(None, shape[:0:-1]):
        index.append(Op("remainder", (position, extent.expr)))
        position = Op("floor_divide", (position, extent.expr))
    return Access(node.array, (position, *reversed(index)))


def _is_indexof(node: Expr) -> bool:
    return isinstance(node, KernelCall) and node.callee == "indexof"


def _without_indexof(node: Expr) -> Expr:
    if _is_indexof(node) and [type(arg) for arg in node.children] != [Access]:
        raise LoopyError("indexof takes one element of an array.")
    return node.children[0] if _is_indexof(node) else node


def _with_indexof(description: Description, layouts: Kernel, node: Expr) -> Expr:
    """`indexof(a[i,j])` is where that element lies in the layout that `a` is declared with."""
    if not (_is_indexof(node) and isinstance(element := node.children[0], Access)):
        return node
    if getattr(description.declared.get(element.array), "storage_shape", None):
        raise LoopyError(f"for indexof, declare the strides of '{element.array}', not its padding.")
    axes = zip(element.index, layouts.named[element.array].element_strides, strict=True)
    terms = (Op("multiply", (subscript, stride.expr)) for subscript, stride in axes)
    return tidy(fold("add", (Const(0), *terms)))
