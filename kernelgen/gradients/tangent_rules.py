"""The chain rule within one expression, run forwards. None stands for a tangent of zero."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce

from kernelgen import limits
from kernelgen.analysis.types import Typer
from kernelgen.errors import LimitError
from kernelgen.gradients.derivatives import NoDerivative, differentiable_operands, fill
from kernelgen.ir.dtypes import is_narrow, kind
from kernelgen.ir.expr import (
    FALSE,
    LEFT,
    RIGHT,
    TRUE,
    Access,
    Const,
    Expr,
    Monoid,
    Op,
    Reduce,
    as_where,
    is_op,
)
from kernelgen.ir.primitives import PRIMITIVES
from kernelgen.ir.primitives.tuples import ITEM_POSITIONS, item_of, tuple_of
from kernelgen.ir.reducers import REDUCERS

ZERO, _ONE = Const(0.0), Const(1.0)
_COMPLEX_RULES = {
    "absolute": "real(g*conj(sign(a)))",
    "angle": "imag(g/a)",
    "imag": "imag(g)",
    "real": "real(g)",
    "sign": "where(a == 0, 0, (g - y*real(g*conj(y)))/abs(a))",
}
"""These are not holomorphic, so their tangents do not follow the rules for their gradients."""
_SINGULAR = frozenset(
    "power true_power float_power sqrt rsqrt cbrt hypot log log2 log10 log1p "
    "logaddexp logaddexp2 arcsin arccos arccosh arctanh angle".split()
)
"""Those whose slopes are not finite at some ordinary operands."""
_PRODUCT = Monoid(
    "product", (Const(1),), tuple_of(Op("multiply", (item_of(LEFT, 0), item_of(RIGHT, 0)))), True
)

Lookup = Callable[[Access, int | None], Expr | None]
"""The tangent of what is read, or of one of its items."""


class Tangents:
    """Differentiates expressions. `dtypes` are those of the variables, as far as they are known."""

    def __init__(self, lookup: Lookup, dtypes: Mapping[str, str]) -> None:
        self._lookup, self._typer = lookup, Typer(dtypes)
        self._known: dict[tuple[Expr, int | None], Expr | None] = {}

    def of(self, expr: Expr, item: int | None = None) -> Expr | None:
        """The tangent of a number, or of one item of a tuple."""
        if (expr, item) not in self._known:
            self._known[expr, item] = self._derive(expr, item)
        return self._known[expr, item]

    def derived(self, expr: Expr) -> list[Expr]:
        """The tangent of a number, if that has been asked for and is not zero."""
        return list(filter(None, [self._known.get((expr, None))]))

    def varying_operands(self, expr: Expr) -> Sequence[Expr]:
        """The children whose tangents have a part in that of `expr`."""
        if not expr.arrays or self._kind(expr) in ("b", "i", "u"):
            return ()
        is_flat = is_op(expr, *_COMPLEX_RULES) and not self._rules(expr)
        return () if is_flat else differentiable_operands(expr)

    def _kind(self, expr: Expr) -> str | None:
        return kind(self._typer(expr)) if expr.arrays <= self._typer.dtypes.keys() else None

    def _rules(self, op: Op) -> tuple[str, ...] | None:
        if op.name not in _COMPLEX_RULES:
            return PRIMITIVES[op.name].derivative
        if self._kind(op.args[0]) in ("c", None):
            return (_COMPLEX_RULES[op.name],)
        return {"absolute": ("g*sign(a)",), "real": ("g",)}.get(op.name, ())

    def _derive(self, expr: Expr, item: int | None) -> Expr | None:
        if isinstance(expr, Access):
            return self._lookup(expr, item)
        if not (operands := self.varying_operands(expr)):
            return None
        if isinstance(expr, Reduce):
            return self._of_reduction(expr, item)
        assert isinstance(expr, Op)
        if expr.name in ITEM_POSITIONS:
            return self.of(expr.args[0], ITEM_POSITIONS[expr.name])
        if expr.name == "tuple":
            return self.of(expr.args[item or 0])
        if expr.name in ("and", "or"):
            return self.of(as_where(expr))
        parts = [self.of(operand, item) for operand in operands]
        if not any(parts):
            return None
        filled = [part or ZERO for part in parts]
        if expr.name == "where":
            return Op("where", (expr.args[0], *filled))
        if expr.name == "cast" and is_narrow(expr.dtype or "float"):
            return filled[0]
        if expr.name in ("cast", "complex_of"):
            return expr.rebuild(tuple(filled))
        if (rules := self._rules(expr)) is None:
            raise NoDerivative(expr.name)
        pairs = zip((rule for rule in rules if rule != "0"), parts, strict=True)
        return reduce(_add, (_apply(expr, rule, g) for rule, g in pairs if g))

    def _of_reduction(self, reduction: Reduce, item: int | None) -> Expr | None:
        term = reduction.body

        def over(op: Monoid | str, body: Expr) -> Expr:
            return Reduce(op, reduction.inames, reduction.domains, body)

        if isinstance(reduction.op, Monoid):
            monoid, items = reduction.op, range(len(reduction.op.identity))
            terms = [(item_of(term, at), self.of(term, at)) for at in items]
        elif (tangent := self.of(term)) is None:
            return None
        elif reduction.op == "sum":
            # Each of the two is then a matrix product again.
            is_split = is_op(term, "multiply") and is_op(tangent, "add")
            return reduce(
                _add, (over("sum", t) for t in (tangent.children if is_split else [tangent]))
            )
        elif reduction.op == "product":
            monoid, terms, item = _PRODUCT, [(term, tangent)], 0
        else:
            state = over(_extreme_with_ties(str(reduction.op)), tuple_of(term, tangent, _ONE))
            return fill("total/max(ties, 1)", total=item_of(state, 1), ties=item_of(state, 2))
        dual, places = _dual_monoid(monoid, {at for at, (_, g) in enumerate(terms) if g})
        if item not in places:
            return None
        body = tuple_of(
            *(value for value, _ in terms), *(terms[at][1] or ZERO for at in places), TRUE
        )
        return item_of(over(dual, body), places[item])


def _add(first: Expr, second: Expr) -> Expr:
    if is_op(second, "negative"):
        return Op("subtract", (first, second.children[0]))
    return Op("add", (first, second))


def _apply(op: Op, rule: str, tangent: Expr) -> Expr:
    """What one operand's tangent adds to that of `op`."""
    parts = dict(zip("ab", op.args, strict=False), y=op)
    if op.name in ("minimum", "maximum"):
        # The rule names the tangent twice, which would double the text at each link of a chain.
        passed_over, _, share = fill(rule, g=_ONE, **parts).children
        return Op("where", (passed_over, ZERO, Op("multiply", (tangent, share))))
    value = fill(rule, g=tangent, **parts)
    if op.name not in _SINGULAR or _is_harmless(op):
        return value
    # A value that does not vary adds nothing, however steep. At a finite slope the rule stays,
    # since a second derivative needs it.
    return fill("where((g == 0) & (value != value), 0, value)", g=tangent, value=value)


def _is_harmless(op: Op) -> bool:
    """Whether it raises to a literal power of at least 1."""
    exponent = op.args[-1]
    return "power" in op.name and isinstance(exponent, Const) and exponent.value.real >= 1


def _extreme_with_ties(name: str) -> Monoid:
    """On the best value, the sum of its ties' tangents, and their number. A NaN is the best."""
    (a, a_total, a_ties), (b, b_total, b_ties) = (
        [item_of(side, at) for at in range(3)] for side in (LEFT, RIGHT)
    )
    beats = ">" if name == "max" else "<"
    combine = fill(
        f"where(b {beats} a or (b != b and a == a), right, where(b == a or b != b, both, left))",
        a=a,
        b=b,
        left=LEFT,
        right=RIGHT,
        both=tuple_of(a, _add(a_total, b_total), _add(a_ties, b_ties)),
    )
    worst = Const(math.copysign(math.inf, REDUCERS[name].identity("float64")))
    return Monoid(f"d_{name}", (worst, ZERO, ZERO), combine, True)


def _dual_monoid(monoid: Monoid, varying: set[int]) -> tuple[Monoid, dict[int, int]]:
    """The monoid on states with tangents, and the position of each item's tangent.

    A last item says whether a state has had terms: two identities may meet at a pole.
    """
    count = len(monoid.identity)
    places = {at: count + position for position, at in enumerate(sorted(varying))}

    def lookup(side: Access, at: int | None) -> Expr | None:
        return item_of(side, places[at]) if at in places else None

    rules = Tangents(lookup, {})
    tangents = [rules.of(monoid.combine, at) for at in range(count)]
    if more := {at for at, tangent in enumerate(tangents) if tangent} - varying:
        return _dual_monoid(monoid, varying | more)
    if (last := count + len(places)) >= limits.TUPLE_ITEMS:
        raise LimitError(
            f"the derivative of the reducer '{monoid}' needs over {limits.TUPLE_ITEMS} items."
        )
    values = (_item_within(monoid.combine, at) for at in range(count))
    both = tuple_of(*values, *(tangents[at] or ZERO for at in places), TRUE)
    identity = (*monoid.identity, *(ZERO for _ in places), FALSE)
    combine = Op("where", (item_of(RIGHT, last), both, LEFT))
    return Monoid(f"d_{monoid.name}", identity, combine, monoid.commutes), places


def _item_within(state: Expr, at: int) -> Expr:
    """An item, with no use of whole states, whose length is about to change."""
    if is_op(state, "where"):
        return Op("where", (state.args[0], *(_item_within(arg, at) for arg in state.args[1:])))
    return item_of(state, at)
