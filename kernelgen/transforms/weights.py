"""Making one 16-bit factor of quantised weights, under the licence for tensor cores."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import reduce

from kernelgen.analysis.arguments import require_kernel
from kernelgen.analysis.intervals import ANYTHING, Intervals, magnitude
from kernelgen.analysis.ranges import constant_range
from kernelgen.analysis.types import infer_dtypes
from kernelgen.errors import TransformError
from kernelgen.frontend.assembly import unscheduled, with_body
from kernelgen.ir import source
from kernelgen.ir.affine import (
    condition_of,
    split_convex,
    substitution,
    variable,
    with_tidy_subscripts,
    within,
    without_rules,
)
from kernelgen.ir.dtypes import HALVES, WEAK, integer_range, kind
from kernelgen.ir.expr import (
    Access,
    Expr,
    Op,
    Reduce,
    Var,
    access_rewriter,
    is_division,
    is_op,
    rewriter,
    walk,
)
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.unfold import with_rules_expanded
from kernelgen.transforms.one_pass.closed_forms import Types


def round_weights(knl: Kernel) -> Kernel:
    """Rewrite each product of a 16-bit matrix and scaled integers as tensor cores can take it.

    The integers and the scales along the sum become one factor of the matrix's dtype, and other
    scales leave the sum. Where that factor is float32 by the rules of promotion, this is done
    only for bfloat16, and only if all the outputs are 16-bit floats. It changes the source, so it
    comes before any other transform.

    >>> text = "y[i,j] = sum(k, x[i,k]*q[j,k]*s[j,k//4]*t[j])"
    >>> knl = kg.make_kernel("{[i,j,k]: 0<=i,j,k<8}", text)
    >>> knl = kg.add_dtypes(knl, {"x,s,t,y": "bfloat16", "q": "int8"})
    >>> print(kg.round_weights(knl).source.body[0].body[0].body[0].value)
    sum(k, x[i, k]*(bfloat16(q[j, k])*s[j, k//4]))*t[j]
    """
    dtypes = infer_dtypes(with_rules_expanded(require_kernel(knl)))
    types = Types({knl.named[n].label if n in knl.named else n: t for n, t in dtypes.items()})
    codes = {a.name for a in knl.args if a.shape and kind(a.dtype or "float") in "iu"}
    if not codes or not any(arg.dtype in HALVES for arg in knl.args):
        return knl
    may_round = all(dtypes.get(name) in HALVES for name in knl.outputs)
    inline = _inliner(knl, codes)

    def change(node: Expr) -> Expr:
        if not (isinstance(node, Reduce) and node.op == "sum"):
            return node
        term = inline(without_rules(node.body))
        return _regrouped(node, term, types, codes, may_round) or node

    if (body := source.rewritten(knl.source.body, rewriter(change))) == knl.source.body:
        return knl
    if knl.schedule != unscheduled(knl).schedule:
        raise TransformError("round_weights changes the source. Call it before other transforms.")
    return with_body(knl, _without_unread(knl, body))


def _inliner(knl: Kernel, codes: set[str]) -> Callable[[Expr], Expr]:
    """Writes out the temporaries that only decode arguments, element by element."""
    assigned = list(source.assignments(knl.source.body))
    counts, values = Counter(node.target.array for node in assigned), {}
    for node in assigned:
        name, value = node.target.array, without_rules(node.value)
        inames = {str(part) for part in node.target.index if isinstance(part, Var)}
        is_closed = value.names <= inames | knl.sizes and Reduce not in value.kinds
        is_fresh = value.arrays.isdisjoint(counts) and not value.arrays.isdisjoint(codes)
        is_whole = counts[name] == 1 and len(inames) == len(node.target.index) > 0
        if is_closed and is_fresh and is_whole and name not in knl.outputs:
            dtype = next(t.dtype for t in knl.source.temporaries if t.name == name)
            values[name] = node.target, Op("cast", (value,), dtype) if dtype else value

    def value_of(read: Access, index: tuple[Expr, ...]) -> Expr:
        target, value = values[read.array]
        return substitution(dict(zip(map(str, target.index), index, strict=True)))(value)

    return access_rewriter(values, value_of)


def _without_unread(knl: Kernel, block: source.Block) -> source.Block:
    """Without the temporaries that have been written out wherever they were read."""
    uses = Counter(name for expr in source.expressions_in(block) for name in expr.arrays)
    unread = {t.name for t in knl.source.temporaries if uses[t.name] == 1 and t.name in knl.read}

    def kept(nodes: source.Block, _: Expr | None = None) -> source.Block:
        inner = (source.with_bodies(node, kept) for node in nodes)
        return tuple(
            node
            for node in inner
            if (node.target.array not in unread if isinstance(node, source.Assign) else node.body)
            or isinstance(node, source.If)
        )

    return kept(block)


def _product(factors: Sequence[Expr]) -> Expr:
    return reduce(lambda left, right: Op("multiply", (left, right)), factors)


def _regrouped(
    total: Reduce, term: Expr, types: Types, codes: set[str], may_round: bool
) -> Expr | None:
    factors = list(_float_factors(term, types))
    inside = [factor for factor in factors if not factor.names.isdisjoint(total.inames)]
    coded = [factor for factor in inside if _reads_codes(factor, codes)]
    if len(coded) != 1:
        return None
    rows = [factor for factor in inside if not factor.names <= coded[0].names]
    if len(rows) != 1 or coded[0].names <= rows[0].names or (dtype := types(rows[0])) not in HALVES:
        return None
    old, weights = str(types(term)), [coded[0], *(f for f in inside if f not in coded + rows)]
    converted = _product([_converted(factor, types, str(dtype)) for factor in weights])
    is_exact = (
        len(weights) == 1 and kind(str(types(coded[0]))) in "iu" and types(converted) == dtype
    )
    # Rounding to float16 could overflow.
    is_licensed = old == "float32" and (is_exact or (may_round and dtype == "bfloat16"))
    if old != dtype and not is_licensed:
        return None
    factor = converted if types(converted) == dtype else Op("cast", (converted,), dtype)
    is_ready = rows[0] in term.children and {*map(types, term.children)} == {dtype}
    body = term if is_ready and factors == inside else _product([rows[0], factor])
    new = _joined(total, rows[0], factor) or Reduce("sum", total.inames, total.domains, body)
    new = new if old == dtype else Op("cast", (new,), old)
    return _product([new, *(factor for factor in factors if factor not in inside)])


def _joined(total: Reduce, rows: Expr, weights: Expr) -> Expr | None:
    """A sum over words and over their fields, or over groups and their members, with one loop."""
    (ends, others), (inner_ends, more) = (split_convex([total.domains[at]]) for at in (0, -1))
    if len(total.inames) != 2 or others or more:
        return None
    outer, inner = total.inames
    count = len(constant_range(inner_ends, variable(inner)) or ())
    is_box = set(inner_ends) == set(within(variable(inner), 0, count)) and count > 0
    if not is_box or any(abs(end.factor(outer)) != 1 for end in ends):
        return None
    step, digits = variable(outer) // count, {inner: variable(outer) % count}
    # `outer <= n` becomes `outer <= count*n + count - 1`.
    fixed = {end: end - end.factor(outer) * variable(outer) for end in ends}
    ends = tuple(end + (count - 1) * (n + (end.factor(outer) < 0)) for end, n in fixed.items())
    # In the matrix's subscript the two digits cancel, if it runs through both in order.
    joined = substitution({outer: step, inner: variable(outer) - count * step})(rows)
    joined = rewriter(with_tidy_subscripts)(joined)
    if any(map(is_division, walk(joined))):
        return None
    term = _product([joined, substitution(digits | {outer: step})(weights)])
    return Reduce("sum", (outer,), (condition_of(ends),), term)


def _float_factors(term: Expr, types: Types) -> Iterator[Expr]:
    """Integers stay multiplied as they are written, since they may wrap."""
    if is_op(term, "multiply") and kind(types(term) or "int") == "f":
        for factor in term.args:
            yield from _float_factors(factor, types)
    else:
        yield term


def _reads_codes(expr: Expr, codes: set[str]) -> bool:
    """As values, not as subscripts."""
    if isinstance(expr, Access):
        return expr.array in codes
    return any(_reads_codes(child, codes) for child in expr.children if child.arrays & codes)


def _converted(expr: Expr, types: Types, dtype: str) -> Expr:
    """With a cast on each integer that `dtype` holds, where it meets a float."""
    own = str(types(expr))
    if kind(own) == "f":
        if not is_op(expr, "add", "subtract", "multiply", "divide", "negative"):
            return expr
        return expr.rebuild(tuple(_converted(arg, types, dtype) for arg in expr.args))

    def by_type(part: Expr) -> tuple[float, float]:
        name = str(types(part))
        return integer_range(name) if kind(name) in "iu" and name not in WEAK else ANYTHING

    most = magnitude(Intervals((), by_type)(expr, ()))
    is_held = most <= {"bfloat16": 256, "float16": 2048}[dtype]
    if own in WEAK:
        return expr
    return Op("cast", (expr,), dtype if is_held else "float32")
