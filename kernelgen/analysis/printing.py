"""A kernel as a loop nest, for people to read."""

from collections.abc import Iterable
from itertools import groupby

from kernelgen.analysis.ranges import constraints_on, hull, in_terms_of, pruned, solved_for
from kernelgen.ir.affine import Affine, Constraints, condition_of, greatest, least, substitution
from kernelgen.ir.expr import (
    LOGICAL,
    TRUE,
    Expr,
    Monoid,
    Op,
    Operation,
    Reduce,
    Rule,
    Var,
    all_of,
    nodes_of,
    walk,
)
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.notation import show
from kernelgen.ir.primitives.effects import is_print
from kernelgen.ir.reducers import SEARCHES
from kernelgen.ir.statement import Statement
from kernelgen.ir.text import text_of
from kernelgen.ir.unfold import identity_update
from kernelgen.ir.variable import OpenExtent, Variable

_SYMBOLS: dict[Operation | None, str] = {None: "=", "add": "+=", "multiply": "*="}


@text_of.register(Kernel)
def show_kernel(knl: Kernel) -> str:
    args = (_declaration(knl, arg) for arg in knl.args if not isinstance(arg, OpenExtent))
    lines = [f"kernel {knl.name}({', '.join(args)})"]
    if knl.assumptions:
        lines.append(f"  assume {show(all_of(knl.assumptions))}")
    lines += (f"  blocks cache {n} cells of {name}" for name, n in knl.schedule.cached_updates)
    if knl.schedule.block_rows > 1:
        lines.append(f"  blocks start in bands of {knl.schedule.block_rows}")
    if knl.schedule.resident_blocks:
        lines.append(f"  blocks persist, {knl.schedule.resident_blocks} on each multiprocessor")
    if special := knl.schedule.special_sizes:
        lines.append(f"  specialized for {', '.join(f'{name} = {n}' for name, n in special)}")
    declared = (t for t in knl.temporaries if (t.shape or t.space) and t.name in knl.written)
    lines += (f"  {t.space or 'temporary'} {_declaration(knl, t)}" for t in declared)
    values = (e for statement in knl.statements for e in (statement.target, statement.value))
    rules = dict.fromkeys(_definition(e) for e in nodes_of(Rule, *values))
    lines += (f"  {rule}" for rule in rules)
    lines += (f"  {each}(a, b) := {each.combine} from {each.identity}" for each in _monoids(knl))
    return "\n".join(lines + _nest(knl, list(knl.statements), 0, knl.facts))


def _monoids(knl: Kernel) -> list[Monoid]:
    """The user's own."""
    inside = (e.op for e in walk(*(s.value for s in knl.statements)) if isinstance(e, Reduce))
    used = dict.fromkeys((*(statement.update for statement in knl.statements), *inside))
    return [each for each in used if isinstance(each, Monoid) and each not in SEARCHES.values()]


def _declaration(knl: Kernel, declared: Variable) -> str:
    def extent(form: Affine) -> str:
        if least := knl.least_extents.get(str(form)):
            return f">= {least}"
        return ":" if str(form) in knl.open_extents else str(form)

    shape = f"[{', '.join(map(extent, declared.shape))}]" if declared.shape else ""
    row_major = Variable("", shape=declared.shape).element_strides
    if declared.swizzle:
        shape += " swizzled"
    elif declared.element_strides != row_major:
        shape += f" strides ({', '.join(map(str, declared.element_strides))})"
    dtype = "bool" if declared.dtype == "boolean" else declared.dtype
    return declared.name + (f": {dtype}" if dtype else "") + shape


def _definition(use: Rule) -> str:
    short = {param: Var(param.rpartition(".")[2]) for param in use.params}
    return f"{use.name}({', '.join(map(show, short.values()))}) := {substitution(short)(use.body)}"


def _nest(knl: Kernel, statements: list[Statement], depth: int, shown: Constraints) -> list[str]:
    """`shown` is what the reader knows here, from the loops outside."""
    lines: list[str] = []
    indent = "  " * (depth + 1)
    for loops, group in groupby(statements, lambda s: s.loops[depth : depth + 1]):
        body = list(group)
        if not loops:
            lines += (indent + _assignment(statement, shown) for statement in body)
            continue
        (loop,) = loops
        outer = in_terms_of({*knl.sizes, *body[0].inames[:depth]}, data=True)
        ends = hull([constraints_on(s.domain, loop.iname, outer) for s in body])
        ends = _needed([c for c in ends if c.factor(loop.iname)], shown)
        head = f"loop until not {loop.flag}" if loop.flag else _loop_head(loop.iname, ends)
        tag = f"  # {knl.tags[loop.iname]}" if loop.iname in knl.tags else ""
        lines += [f"{indent}{head}:{tag}", *_nest(knl, body, depth + 1, shown + ends)]
    return lines


def _needed(constraints: Iterable[Affine], shown: Constraints) -> Constraints:
    """Of constraints that say the same, the simplest stay."""
    return pruned(sorted(constraints, key=lambda constraint: len(constraint.terms)), shown)


def _loop_head(iname: str, ends: Constraints) -> str:
    lowers, uppers = solved_for(ends, iname)
    if not lowers or not uppers:
        return f"for {iname}"
    start, stop = greatest(lowers), least(upper + 1 for upper in uppers)
    ends_text = stop if start == Affine() else f"{start}, {stop}"
    return f"for {iname} in range({ends_text})"


def _assignment(statement: Statement, shown: Constraints) -> str:
    value: Expr | str = statement.value
    if update := identity_update(statement.value):
        value = {"add": "0", "multiply": "1"}.get(str(update), f"identity of {update}")
    symbol = _SYMBOLS.get(statement.update)
    if isinstance(statement.update, Monoid):
        symbol, value = "=", f"{statement.update}({statement.target}, {statement.value})"
    elif symbol is None:
        name = f"logical_{statement.update}" if statement.update in LOGICAL else statement.update
        symbol, value = "=", Op(str(name), (statement.target, statement.value))
    text = f"{statement.target} {symbol} {value}"
    if statement.atomic:
        text += " {atomic}"
    if is_print(statement.value):
        text = str(value)
    if statement.mma:
        text += f"  # {statement.mma.instruction.name}"
    unshown = condition_of(_needed(statement.domain, shown))
    guard = all_of((unshown, *statement.conditions))
    return text if guard is TRUE else f"if {guard}: {text}"
