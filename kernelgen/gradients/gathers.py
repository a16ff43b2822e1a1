"""Turning "each iteration adds to some element" into "each element sums over its iterations"."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf
from typing import NamedTuple, TypeGuard

from kernelgen.analysis.ranges import (
    constant_range,
    constraints_on,
    implies,
    in_terms_of,
    pruned,
    span,
)
from kernelgen.ir.affine import (
    Affine,
    Constraints,
    affine,
    condition_of,
    equal,
    substitution,
    variable,
    within,
    within_shape,
)
from kernelgen.ir.expr import DIVISIONS, TRUE, Const, Expr, Op, Reduce, Var, all_of, is_op
from kernelgen.ir.statement import Loop, Statement, rewrite_statements

ZERO, ONE = Const(0), Const(1)


class Outside(NamedTuple):
    """What is known around some loops. The inames of loops further out count as sizes."""

    facts: Constraints
    sizes: frozenset[str]


def axis_names(rank: int) -> list[str]:
    """What a definition's value calls the subscripts of its element."""
    return [f"%{axis}" for axis in range(rank)]


def box_of(shape: Sequence[Affine]) -> Constraints:
    """That the element lies in an array of this shape."""
    return within_shape(map(variable, axis_names(len(shape))), shape)


def only_if(conditions: Sequence[Expr], value: Expr, otherwise: Expr = ZERO) -> Expr:
    test = all_of(conditions)
    return value if test is TRUE else Op("where", (test, value, otherwise))


def loop_domains(inames: Sequence[str], constraints: Constraints) -> list[Expr]:
    """Each constraint goes to the first loop at which it can be tested."""
    depths = {
        c: max((at for at, i in enumerate(inames) if i in c.names), default=0) for c in constraints
    }
    return [condition_of(c for c in depths if depths[c] == at) for at in range(len(inames))]


def gather(around: Outside, adding: Statement, shape: tuple[Affine, ...]) -> Expr | None:
    """All that `adding` adds to one element. None if its subscripts cannot be inverted."""
    if (solved := _solve_for_loops(adding)) is None:
        return None
    axes, loops = axis_names(len(shape)), solved.inames
    if loops and any(c.reads_data and c.factor(axis) for c in solved.domain for axis in axes):
        # Every element would have to search all rows for its own.
        return None
    known = around.facts + box_of(shape)
    constraints = sorted(solved.domain, key=lambda c: c.reads_data)
    outside = tuple(c for c in constraints if c.names.isdisjoint(loops))
    tests: list[Expr] = [condition_of([c]) for c in _needed(outside, known)]
    if not loops:
        return only_if([*tests, *solved.conditions], solved.value)
    inside = tuple(c for c in constraints if c not in outside)
    ends = _loop_ends(around, loops, inside, known + outside, axes)
    rest = _needed(inside, known + outside + ends)
    body = only_if([condition_of(rest), *solved.conditions], solved.value)
    return only_if(tests, Reduce("sum", loops, tuple(loop_domains(loops, ends)), body))


def _needed(constraints: Constraints, known: Constraints) -> Constraints:
    return tuple(c for c in dict.fromkeys(constraints) if not implies(known, c))


def _loop_ends(
    around: Outside,
    loops: Sequence[str],
    inside: Constraints,
    known: Constraints,
    axes: Sequence[str],
) -> Constraints:
    """Bounds that are the same for all elements schedule best, unless others are far tighter."""
    if any(c.reads_data for c in inside):
        return inside
    ends: Constraints = ()
    for at, iname in enumerate(loops):
        is_fixed = in_terms_of({*around.sizes, *loops[:at]})
        is_known = in_terms_of({*around.sizes, *loops[:at], *axes})
        bounds = tuple(
            c
            for c in inside
            if c.factor(iname) and all(a is Var(iname) or is_fixed(a) for a in c.terms)
        )
        window = span([(known + inside, variable(iname))], is_known, around.sizes)
        is_short = window and not window.length.terms
        has_both_ends = len({c.factor(iname) > 0 for c in bounds}) == 2
        if not has_both_ends or (is_short and constant_range(bounds, variable(iname)) is None):
            bounds = constraints_on(known + inside, iname, is_known)
        ends += pruned(bounds, known + ends)
    return ends


def _solve_for_loops(adding: Statement) -> Statement | None:
    """The statement over the element's subscripts, and those loops that they leave free."""
    cells = list(zip(adding.target.index, axis_names(len(adding.target.index)), strict=True))
    equations = [affine(s) - variable(axis) for s, axis in cells if s.is_index]
    # Each element can test a subscript from data, if the others leave it only one to test.
    tests = tuple(Op("equal", (s, Var(axis))) for s, axis in cells if not s.is_index)
    adding = replace(adding, conditions=adding.conditions + tests)
    source = adding.inames
    for atom in {atom: None for each in equations for atom in each.terms}:
        if not isinstance(atom, Var) and not atom.names.isdisjoint(source):
            if not _is_plain_division(atom):
                return None
            adding, equations = _with_digits(adding, equations, atom)
    while equations:
        equation = equations.pop(0)
        buried = {
            name for atom in equation.terms if not isinstance(atom, Var) for name in atom.names
        }
        free = [i for i in adding.inames if equation.factor(i) and i not in buried]
        if not free:
            adding = replace(adding, domain=adding.domain + equal(equation, 0))
            continue
        # The longest loop goes, so that the shortest is left to sum over.
        lengths = {i: constant_range(adding.domain, variable(i)) for i in free}
        iname = max(free, key=lambda i: (i in source, len(lengths[i] or ()) or inf))
        step = equation.factor(iname)
        rest = (step * variable(iname) - equation) * (1 if step > 0 else -1)
        solve = substitution({iname: rest // abs(step)})
        (adding,) = rewrite_statements([adding], solve)
        loops = tuple(loop for loop in adding.loops if loop.iname != iname)
        divides = (-(rest % abs(step)),) if abs(step) > 1 else ()
        adding = replace(adding, loops=loops, domain=divides + adding.domain)
        equations = [each.rewritten(solve) for each in equations]
    return None if tests and adding.loops else adding


def _is_plain_division(atom: Expr) -> TypeGuard[Op]:
    """Of a linear form, by a literal."""
    is_by_literal = is_op(atom, *DIVISIONS) and isinstance(atom.args[1], Const)
    return is_by_literal and all(isinstance(a, Var) for a in affine(atom.children[0]).terms)


def _with_digits(
    adding: Statement, equations: list[Affine], atom: Op
) -> tuple[Statement, list[Affine]]:
    """`x // c` and `x % c` as two more loops, with `x == c*quotient + rest`."""
    number, divisor = affine(atom.args[0]), affine(atom.args[1]).const
    names = [f"%{role}_{len(adding.loops)}" for role in ("quotient", "rest")]
    quotient, rest = map(variable, names)
    digit = quotient if atom.name == "floor_divide" else rest
    equations = [
        each.plus(digit - Affine({atom: 1}), each.terms.get(atom, 0)) for each in equations
    ]
    loops, domain = adding.loops + tuple(map(Loop, names)), adding.domain + within(rest, 0, divisor)
    equations.append(number - divisor * quotient - rest)
    return replace(adding, loops=loops, domain=domain), equations
