"""Finding in closed forms the sums that can share one pass, and factoring their terms.

A term is `weight(j) * exp(rate*(score(j) - TOP)) * column(j, e) * later(TOP, finished totals)`,
where any factor may be missing, and `e` stands for the result's loops beyond the row's.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from math import inf, log

from kernelgen.analysis.ranges import implies, solved_for
from kernelgen.ir.affine import Affine, Constraints, affine, constraints_of, split_convex
from kernelgen.ir.dtypes import FLOATS, HALVES, is_narrow, kind, strong, widened
from kernelgen.ir.expr import (
    Access,
    Const,
    Expr,
    Op,
    Reduce,
    Rewriter,
    Var,
    conjuncts,
    is_op,
    negate,
    walk,
)
from kernelgen.transforms.one_pass.closed_forms import BOUND, Types, is_closed, renamed

TERM = f"{BOUND}term number"
"""The fused loop."""
TOP = Access("%top")
_RATES = {"exp": 1.0, "exp2": log(2)}
Factor = tuple[Expr, int]
"""With its power, which is 1 or -1."""


class Unfit(Exception):
    """Its text says why something cannot join the pass."""


@dataclass(frozen=True)
class Maximum:
    score: Expr
    domain: Constraints
    unmasked: Constraints
    """What holds wherever the score is not minus infinity by its own test of the loops."""
    score_if_unmasked: Expr


@dataclass(frozen=True)
class Total:
    """One sum. `result` stands for its finished value, and has its own loops as subscripts."""

    result: Access
    domain: Constraints
    rate: float
    """Zero if it has no exponential."""
    reference: Expr
    """What the source takes from each score: `TOP`, or something like `max(TOP, -1e30)`."""
    weights: tuple[Factor, ...]
    columns: tuple[Factor, ...]
    later: tuple[Factor, ...]
    rounding: str | None
    """The narrow dtype that the source rounds its rescaled weights to."""
    extents: Mapping[str, Affine]
    """Of its own loops."""
    written: Reduce

    def rewritten(self, rewrite: Rewriter) -> "Total":
        weights, columns, later = (
            tuple((rewrite(factor), power) for factor, power in factors)
            for factors in (self.weights, self.columns, self.later)
        )
        return replace(self, weights=weights, columns=columns, later=later)


def product_of(factors: Iterable[Factor]) -> Expr | None:
    """The divisors come last, and as one."""
    factors = list(factors)
    above, below = (
        reduce(lambda a, b: Op("multiply", (a, b)), own) if own else None
        for own in ([e for e, power in factors if power == sign] for sign in (1, -1))
    )
    return Op("divide", (above or Const(1), below)) if below else above


def domain_of(condition: Expr) -> Constraints:
    """A loop's domain, whose bounds may be data."""
    forms = [constraints_of(part) for part in conjuncts(condition)]
    if None in forms:
        raise Unfit(f"the domain {_shown(condition)} is not convex")
    return tuple(c for each in forms for c in each or ())


def opened(node: Reduce) -> tuple[Constraints, Expr]:
    """The domain and the term of a reduction, in terms of `TERM`."""
    if len(node.inames) != 1:
        raise Unfit("a reduction runs over several loops")
    condition, body = (renamed(e, {node.inames[0]: Var(TERM)}) for e in node.children)
    return _linear(domain_of(condition)), body


def extent_of(node: Reduce) -> Affine | None:
    """The length of a reduction's one loop, if that counts from zero."""
    (iname, *others), (constraints, tests) = node.inames, split_convex(node.domains)
    if others or tests or not all(c.factor(iname) for c in constraints):
        return None
    lowers, uppers = solved_for(constraints, iname)
    return uppers[0] + 1 if lowers == [Affine()] and len(uppers) == 1 else None


def maximum_of(node: Reduce, types: Types | None = None) -> Maximum:
    """Given `types`, a mask may read integers, such as a sequence's length."""
    domain, score = opened(node)
    return Maximum(score, domain, *_without_mask(score, types))


def _under_test(
    value: Expr, otherwise: float, types: Types | None = None
) -> tuple[Constraints, Expr] | None:
    """Takes `where(test, x, otherwise)` apart, if the test is convex in the loops.

    Given `types`, it may compare them with integers from arrays too.
    """
    if not is_op(value, "where"):
        return None
    test, then, other = value.args
    for passes, kept, masked in ((test, then, other), (negate(test), other, then)):
        sides = (side for part in conjuncts(passes) for side in part.children)
        is_whole = passes.is_test or (
            types and all(kind(types(e) or "float") == "i" for e in sides)
        )
        if is_whole and _number(masked) == otherwise:
            with suppress(Unfit):
                return _linear(domain_of(passes)), kept
    return None


def _linear(domain: Constraints) -> Constraints:
    """The same domain as plain bounds on `TERM`, such as `j <= 16*n + 15` for `j//16 <= n`."""
    bounds = []
    for constraint in domain:
        own = constraint.part(lambda atom: TERM in atom.names and atom is not Var(TERM))
        match list(own.terms.items()):
            case []:
                bounds.append(constraint)
            case [(Op(name="floor_divide", args=(top, Const(value=int(divisor)))), 1 | -1 as sign)]:
                rest = divisor * (constraint - own) + (0 if sign > 0 else divisor - 1)
                bounds += _linear((rest + sign * affine(top),))
            case _:
                raise Unfit("a domain has gaps; write them as a mask")
    return tuple(bounds)


def _without_mask(score: Expr, types: Types | None) -> tuple[Constraints, Expr]:
    """Where the score need not be -inf, and what it is there. The mask may be cast or added."""
    if masked := _under_test(score, -inf, types):
        further, inner = _without_mask(masked[1], types)
        return masked[0] + further, inner
    if not (is_op(score, "add") or _is_float_cast(score)):
        return (), score
    parts = [_without_mask(part, types) for part in score.children]
    constraints = tuple(c for own, _ in parts for c in own)
    return constraints, score.rebuild(tuple(inner for _, inner in parts))


def _number(expr: Expr) -> float | None:
    match expr:
        case Const(value=int() | float() as value):
            return value
        case Op(name="negative", args=(inner,)) if (number := _number(inner)) is not None:
            return -number
        case Op(name="cast", args=(inner,)) if expr.dtype in FLOATS and _number(inner) == -inf:
            return -inf
    return None


def _shown(expr: Expr) -> str:
    return f"{str(expr).replace(TERM, 'j').replace(BOUND, ''):.100}"


def factors_in(term: Expr, types: Types, power: int = 1) -> Iterator[Factor]:
    """Only a product of floats is taken apart, since one of integers may wrap round."""
    dtype = types(term)
    is_float = kind(dtype) == "f" if dtype else TOP.array in term.arrays
    if not (is_float and isinstance(term, Op) and term.name in ("multiply", "divide")):
        yield term, power
        return
    for operand, sign in zip(term.args, (1, 1 if term.name == "multiply" else -1), strict=True):
        own = types(operand)
        if dtype and own and kind(own) != "f" and not isinstance(operand, Const):
            operand = Op("cast", (operand,), widened(strong(dtype)))
        yield from factors_in(operand, types, power * sign)


@dataclass
class Totals:
    """The sums of one pass. `maximum` is the reduction that `TOP` stands for, if there is one."""

    types: Types
    maximum: Reduce | None
    domain: Constraints
    found: dict[tuple[Expr, tuple[Affine, ...]], Total] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._score = unwidened(opened(self.maximum)[1]) if self.maximum else None
        if dtype := self.maximum and self.types(self.maximum):
            if kind(dtype) != "f":
                raise Unfit(f"the maximum is one of {dtype}, and not of floats")
            self.types.dtypes[TOP.array] = dtype

    def replace_reductions(
        self, expr: Expr, known: Constraints, extents: Mapping[str, Affine]
    ) -> Expr:
        """`expr` with `TOP` and results in place of the reductions that join the pass.

        `known` holds in the row, and `extents` has the assignment's further loops.
        """
        if expr is self.maximum:
            return TOP
        if Reduce not in expr.kinds:
            return expr
        if not (isinstance(expr, Reduce) and is_closed(expr)):
            parts = (self.replace_reductions(e, known, extents) for e in expr.children)
            return expr.rebuild(tuple(parts))
        if expr.op != "sum":
            raise Unfit(f"'{expr.op}' is another reduction than a sum")
        own = {iname: extent for iname, extent in extents.items() if iname in expr.names}
        domain, term = opened(expr)
        while (masked := _under_test(term, 0, self.types)) is not None:
            domain, term = domain + masked[0], masked[1]
        if not all(implies(known + domain, constraint) for constraint in self.domain):
            raise Unfit("a sum has terms beyond those of the first reduction")
        if any(not c.names.isdisjoint(own) for c in domain):
            raise Unfit("the length of a sum differs within a row")
        term = self.replace_reductions(term, known, extents)
        key = Op("sum", (term, *sorted((c.expr for c in domain), key=str))), tuple(own.values())
        if key not in self.found:
            result = Access(f"%total {len(self.found)}", tuple(map(Var, own)))
            self.found[key] = self._total(result, domain, term, own, expr)
            if dtype := self.types(expr):
                self.types.dtypes[result.array] = dtype
        return self.found[key].result

    def _total(
        self,
        result: Access,
        domain: Constraints,
        term: Expr,
        extents: Mapping[str, Affine],
        written: Reduce,
    ) -> Total:
        rate, references, roundings = 0.0, set[Expr](), list[str]()
        weights, columns, later = list[Factor](), list[Factor](), list[Factor]()
        if (dtype := self.types(term)) and kind(dtype) != "f":
            raise Unfit(f"a sum is one of {dtype}, and not of floats")
        for factor, power in self._factors(term, roundings):
            if not is_unfinished(factor):
                is_column = not factor.names.isdisjoint(result.names)
                (columns if is_column else weights).append((factor, power))
            elif TERM not in factor.names:
                later.append((factor, power))
            else:
                own, reference, rest = self._exponential(factor)
                references.add(reference)
                # Rates that cancelled would hide the NaNs that the source gives.
                if own * power < 0 or len(references) > 1:
                    raise Unfit("an exponential must fall as the maximum rises")
                rate += own * power
                later += ((each, power) for each in rest)
        # The 1 of `1/total` would pass for a weight, which float16 might not hold.
        weights = [each for each in weights if each[0] is not Const(1)]
        if len(weights) + len(columns) > 2 and dtype:
            # A constant factor would keep the others off the tensor cores.
            later += (each for each in weights if TERM not in each[0].names)
            weights = [each for each in weights if TERM in each[0].names]
        match weights:
            case [(Op(name="cast", args=(weight,), dtype=narrow), 1)] if columns and not rate:
                if narrow in HALVES and not later:
                    weights, roundings = [(weight, 1)], [narrow]
        rounding = next(filter(is_narrow, roundings), None)
        factors = tuple(weights), tuple(columns), tuple(later)
        return Total(
            result, domain, rate, next(iter(references), TOP), *factors, rounding, extents, written
        )

    def _factors(self, term: Expr, roundings: list[str], power: int = 1) -> Iterator[Factor]:
        """A cast of what depends on a finished value cannot stay, and is noted in `roundings`."""
        parts = list(factors_in(term, self.types, power))
        if len(parts) == 1 and isinstance(term, Op) and term.name == "multiply":
            parts = [(operand, power) for operand in term.args]
        for factor, sign in parts:
            if _is_float_cast(factor) and is_unfinished(factor) and TERM in factor.names:
                assert isinstance(factor, Op)
                roundings.append(str(factor.dtype))
                yield from self._factors(factor.args[0], roundings, sign)
            else:
                yield factor, sign

    def _exponential(self, factor: Expr) -> tuple[float, Expr, list[Expr]]:
        """Takes `exp(rate*(score - reference) + rest)` apart, with `exp(rest)` for the rest."""
        if self._score and isinstance(factor, Op) and factor.name in _RATES:
            rates: dict[Expr, float] = {}
            for addend, times in self._addends(factor.args[0], 1.0):
                rates[addend] = rates.get(addend, 0.0) + times
            rate = rates.pop(self._score, 0.0)
            reference = next(
                (e for e in (TOP, *rates) if TOP.array in e.arrays and e in rates), TOP
            )
            if rate == -rates.pop(reference, 0.0) != 0:
                if not any(TERM in addend.names for addend in (reference, *rates)):
                    rest = (Op("multiply", (Const(times), e)) for e, times in rates.items())
                    return (
                        rate * _RATES[factor.name],
                        reference,
                        [Op(factor.name, (e,)) for e in rest],
                    )
        raise Unfit(
            f"the factor {_shown(factor)} needs a finished reduction, and is not like "
            "exp(c*(score - maximum)) for a number c > 0"
        )

    def _addends(self, expr: Expr, times: float) -> Iterator[tuple[Expr, float]]:
        if TOP.array not in expr.arrays and not self._holds_score(expr):
            yield expr, times
            return
        match expr:
            case _ if expr is self._score:
                yield expr, times
            case Op(name="add" | "subtract", args=(left, right)):
                yield from self._addends(left, times)
                yield from self._addends(right, times if expr.name == "add" else -times)
            case Op(name="multiply" | "divide", args=(left, right)) if number := _number(right):
                yield from self._addends(
                    left, times * (1 / number if expr.name == "divide" else number)
                )
            case Op(name="multiply", args=(left, right)) if number := _number(left):
                yield from self._addends(right, times * number)
            case Op(args=(inner,)) if _is_float_cast(expr):
                yield from self._addends(inner, times)
            case _:
                yield expr, times

    def _holds_score(self, expr: Expr) -> bool:
        return any(node is self._score for node in walk(expr))


def is_unfinished(expr: Expr) -> bool:
    """Whether it reads a value that is known only after the pass."""
    return any(name.startswith("%") for name in expr.arrays)


def unwidened(expr: Expr, types: Types | None = None) -> Expr:
    """Without a cast to float32; given `types`, only without one that leaves the value as it is."""
    if not (is_op(expr, "cast") and expr.dtype == "float32"):
        return expr
    return expr.args[0] if not types or types(expr.args[0]) in (*HALVES, "float32") else expr


def _is_float_cast(expr: Expr) -> bool:
    return isinstance(expr, Op) and expr.name == "cast" and expr.dtype in FLOATS
