"""Recognising a *mixture*: columns weighted by a softmax of scores that hold products, as in
attention. Its gradient needs no array of scores."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from kernelgen.analysis.ranges import bounds, implies, in_terms_of, solved_for
from kernelgen.errors import TransformError
from kernelgen.gradients.blocks import with_only
from kernelgen.ir import source
from kernelgen.ir.affine import Affine, Constraints, affine, split_convex, variable, within_shape
from kernelgen.ir.dtypes import FLOATS, kind
from kernelgen.ir.expr import Access, Const, Expr, Op, Reduce, nodes_of, walk_lazily
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.unfold import with_rules_expanded
from kernelgen.transforms.one_pass.closed_forms import Types
from kernelgen.transforms.one_pass.fuse_reductions import plan_fusion, without_replaced
from kernelgen.transforms.one_pass.members import Fusion
from kernelgen.transforms.one_pass.totals import (
    TERM,
    Factor,
    Total,
    extent_of,
    factors_in,
    is_unfinished,
    maximum_of,
    product_of,
)


class Product(NamedTuple):
    """A sum in the scores, of a row's factor times a term's."""

    node: Reduce
    extent: Affine
    left: Expr
    right: Expr


@dataclass(frozen=True)
class Mixture:
    """`target = sum(TERM, softmax(rate*score)*total's weights*column)`, for each of the rows."""

    start: source.Block
    """What the kernel does first, which may be to fill the output with constants."""
    rows: Mapping[str, Affine]
    row: str
    """The one of them along which the terms' factors stay the same."""
    domain: Constraints
    terms: Affine
    """No term's number reaches this."""
    score: Expr
    products: tuple[Product, ...]
    total: Total
    sink: Expr | None
    """A further score of each row, which takes its share of the weight but has no column."""
    column: Expr
    target: Access
    line: source.Line

    @property
    def before(self) -> source.Block:
        """The part of `start` that the gradient needs."""
        return with_only(self.start, lambda node: node.target.array != self.target.array)


def find_mixture(knl: Kernel, types: Types) -> Mixture | None:
    """The one that gives the only output of a plain kernel whose dtypes are known and real."""
    read = with_rules_expanded(knl).read
    if len(knl.outputs) != 1 or knl.outputs[0] in read or not read <= types.dtypes.keys():
        return None
    if any(kind(dtype) == "c" for dtype in types.dtypes.values()):
        return None
    reductions = nodes_of(Reduce, *source.expressions_in(knl.source.body))
    for iname in dict.fromkeys(node.inames[0] for node in reductions if node.op == "max"):
        with suppress(TransformError):
            fusion, body = plan_fusion(knl, iname)
            if _is_last(fusion, knl.outputs[0]) and (found := _normalised_total(fusion)):
                return _mixture(knl, fusion, *found, without_replaced(body, fusion, ()), types)
    return None


def _is_last(fusion: Fusion, output: str) -> bool:
    """Whether the pass ends the kernel, and nothing else gives the output a derivative."""
    return not fusion.depth and all(
        each.time[:1] < (fusion.position,)
        and not (each.target.array == output and each.value.arrays)
        for each in fusion.kept
    )


def _normalised_total(fusion: Fusion) -> tuple[Total, Expr | None] | None:
    """The product that the only member divides by the sum of its exponentials, and the sink."""
    if len(fusion.members) != 1 or len(fusion.totals) != 2:
        return None
    whole, total = sorted(fusion.totals, key=lambda total: bool(total.columns))
    is_plain = not (whole.weights or whole.columns or whole.later) and len(total.extents) == 1
    is_alike = (
        set(whole.domain) == set(total.domain) == set(fusion.domain)
        and whole.rate == total.rate != 0
        and whole.reference is total.reference
        and whole.result.array not in total.reference.arrays
    )
    factors = ((fusion.members[0].value, 1), *total.later)
    bare = [each for factor in factors for each in _bare_factors(*factor)]
    if not (is_plain and is_alike and total.reference.names.isdisjoint(total.extents)):
        return None
    match sorted(bare, key=lambda factor: factor[1]):
        case [(whole.result, -1), (total.result, 1)]:
            return total, None
        case [(Op(name="add", args=addends), -1), (total.result, 1)] if whole.result in addends:
            match addends[addends[0] is whole.result]:
                case Op(name="exp", args=(Op(name="subtract", args=(sink, total.reference)),)):
                    is_own = is_unfinished(sink) or not sink.names.isdisjoint(total.extents)
                    return (total, sink) if total.rate == 1 and not is_own else None
    return None


def _bare_factors(expr: Expr, power: int) -> Iterator[Factor]:
    match expr:
        case Op(name="cast", args=(inner,)) if expr.dtype in FLOATS:
            yield from _bare_factors(inner, power)
        case Op(name="multiply" | "divide", args=(left, right)):
            yield from _bare_factors(left, power)
            yield from _bare_factors(right, power if expr.name == "multiply" else -power)
        case Op(
            name="exp", args=(Op(name="multiply", args=(Const(value=-1), Op(name="log") as log)),)
        ):
            yield from _bare_factors(log.args[0], -power)
        case Const(value=1):
            pass
        case _:
            yield expr, power


def _mixture(
    knl: Kernel, fusion: Fusion, total: Total, sink: Expr | None, start: source.Block, types: Types
) -> Mixture | None:
    assert fusion.maximum
    maximum, column = maximum_of(fusion.maximum), product_of(total.columns)
    domain, score = maximum.domain + maximum.unmasked, maximum.score_if_unmasked
    products = [_as_product(node, types) for node in nodes_of(Reduce, score)]
    sides = (column, *(product and product.right for product in products))
    shared = (i for i in reversed(fusion.rows) if all(e and i not in e.names for e in sides))
    rows = {iname: _extent(fusion.row_domain, iname, knl.sizes) for iname in fusion.rows}
    if not (column and products and (row := next(shared, None)) and all(rows.values())):
        return None
    known = knl.facts + fusion.row_domain + domain
    lasts = bounds(known, variable(TERM), in_terms_of(knl.sizes))[1]
    if not (lasts and implies(known, variable(TERM))) or any(c.reads_data for c in domain):
        return None
    if any(Reduce in factor.kinds for factor, _ in (*total.weights, *total.columns)):
        return None
    if not _is_readable_anywhere(knl, known, score, column, *(f for f, _ in total.weights)):
        return None
    (member,), extents = fusion.members, {iname: n for iname, n in rows.items() if n}
    return Mixture(
        start,
        extents,
        row,
        domain,
        lasts[0] + 1,
        score,
        tuple(filter(None, products)),
        total,
        sink,
        column,
        member.target,
        member.assignment.line,
    )


def _is_readable_anywhere(knl: Kernel, known: Constraints, *parts: Expr) -> bool:
    """Whether no subscript needs a test around it. The gradient reads outside such tests."""
    loops = [domain for node in nodes_of(Reduce, *parts) for domain in node.domains]
    for read, under in walk_lazily(*((part, ()) for part in parts)):
        if isinstance(read, Access) and read.index and set(under).difference(loops):
            if not (array := knl.named.get(read.array)):
                return False
            facts = known + split_convex([test for test in under if test in loops])[0]
            in_range = within_shape(map(affine, read.index), array.shape)
            if not all(implies(facts, constraint) for constraint in in_range):
                return False
    return True


def _extent(domain: Constraints, iname: str, sizes: frozenset[str]) -> Affine | None:
    lowers, uppers = solved_for(tuple(c for c in domain if iname in c.names), iname)
    is_box = lowers == [Affine()] and len(uppers) == 1 and uppers[0].names <= sizes
    return uppers[0] + 1 if is_box and not uppers[0].reads_data else None


def _as_product(node: Reduce, types: Types) -> Product | None:
    factors = list(factors_in(node.body, types))
    left = product_of(each for each in factors if TERM not in each[0].names)
    right = product_of(each for each in factors if TERM in each[0].names)
    extent = extent_of(node) if node.op == "sum" and Reduce not in node.body.kinds else None
    return Product(node, extent, left, right) if extent and left and right else None
