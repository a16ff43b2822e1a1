"""Subscripts that clamp, reflect or wrap round, as a few affine pieces that can be inverted."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, islice

from kernelgen.analysis.polyhedra import Branch, branches, feasible
from kernelgen.analysis.ranges import implies
from kernelgen.gradients.gathers import Outside
from kernelgen.ir.affine import Affine, Constraints, affine, tidy, within
from kernelgen.ir.expr import Access, Const, Expr, Op, replacer, walk
from kernelgen.ir.statement import Statement

_MOST_PIECES = 32
_MOST_TURNS = 8
"""A subscript may wrap round this often in each direction."""


def few_affine_pieces(outside: Outside, adding: Statement) -> list[Statement] | None:
    """Statements that share out the instances of `adding`, with plainer targets, if few do."""
    pieces = list(islice(_affine_pieces(outside, adding), _MOST_PIECES + 1))
    return pieces if len(pieces) <= _MOST_PIECES else None


def _affine_pieces(outside: Outside, adding: Statement) -> Iterator[Statement]:
    known, index = outside.facts + adding.domain, adding.target.index
    bends = (e for e in walk(*index) if e.is_index and not e.names.isdisjoint(adding.inames))
    for bend in bends:
        if cases := _cases(bend, known):
            break
    else:
        yield adding
        return
    for constraints, form in cases:
        if feasible(known + constraints):
            straighten = replacer({bend: form.expr})
            target = Access(adding.target.array, tuple(tidy(straighten(s)) for s in index))
            piece = replace(adding, target=target, domain=adding.domain + constraints)
            yield from _affine_pieces(outside, piece)


def _cases(bend: Expr, known: Constraints) -> list[Branch]:
    """Where `bend` has which value. They cover all that is `known`, and do not overlap."""
    # The constraints must be affine themselves, so the inner bends go first.
    if not isinstance(bend, Op) or any(_cases(e, known) for e in walk(*bend.args) if e.is_index):
        return []
    if bend.name == "remainder" and not isinstance(bend.args[1], Const):
        return _turns(affine(bend.args[0]), affine(bend.args[1]), known)
    cases = branches(bend) or []
    overlap = any(feasible(known + one + other) for (one, _), (other, _) in combinations(cases, 2))
    return [] if overlap else cases


def _turns(number: Affine, period: Affine, known: Constraints) -> list[Branch]:
    reach = within(number, -_MOST_TURNS * period, (_MOST_TURNS + 1) * period)
    if not all(implies(known, constraint) for constraint in reach):
        return []
    rests = (number - turn * period for turn in range(-_MOST_TURNS, _MOST_TURNS + 1))
    return [(within(rest, 0, period), rest) for rest in rests]
