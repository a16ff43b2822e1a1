"""Joining a product's many short loops into the three long ones that tiles suit.

A convolution so becomes a product of filters by pixels, whose second factor is gathered.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from math import ceil, prod

from kernelgen.ir.affine import affine
from kernelgen.ir.expr import Expr, is_division, walk
from kernelgen.ir.reducers import is_ordered
from kernelgen.lower.machine import WARP
from kernelgen.schedule.draft import Draft, Part, Recipe
from kernelgen.schedule.products import Product
from kernelgen.schedule.survey import Region

_THREADS = 128
_ROUNDS, _MOST_ROUNDS, _WIDEST_STEP = 8, 64, 4


def joinings(product: Product) -> Iterator[Recipe]:
    """Each joins the sum's loops: with those that results lie along, or with all of each side."""
    update, survey = product.update, product.survey
    is_plain = not (product.is_nested or is_ordered(update.update))
    is_box = all(len(c.names - survey.knl.sizes) <= 1 and not c.reads_data for c in update.domain)
    if not (is_plain and is_box):
        return
    # A temporary's values belong to the iterations of its key, which have to stay plain.
    keys = frozenset().union(*(site.access.key_names for site in product.region.sites))
    whole = tuple(tuple(i for i in each.loops if i not in keys) for each in product.operands)
    for sides in dict.fromkeys((tuple(_adjacent(product, loops) for loops in whole), whole)):
        if groups := [loops for loops in (*sides, product.reduced) if loops[1:]]:
            yield partial(_join, groups)


def _adjacent(product: Product, loops: tuple[str, ...]) -> tuple[str, ...]:
    """The last of these loops, as far back as the results lie with no gaps."""
    survey, stores = product.survey, [site for site in product.region.sites if site.writes]
    for outer, inner in reversed(list(pairwise(loops))):
        length = survey.extents[inner]
        if any(survey.stride(s, outer) != length * survey.stride(s, inner) for s in stores):
            return loops[loops.index(inner) :]
    return loops


def _join(groups: Sequence[Sequence[str]], draft: Draft) -> None:
    draft.comment("Joined, these loops are the sides of a matrix product.")
    for loops in groups:
        draft.join(loops)


def _divisors(region: Region, iname: str) -> list[Expr]:
    """Those of the digits that subscripts take of this loop."""
    nodes = walk(*(subscript for site in region.sites for subscript in site.access.index))
    divisions = {node.args for node in nodes if is_division(node) and iname in node.names}
    return [divisor for _, divisor in divisions]


def packing_recipes(region: Region) -> Iterator[Recipe]:
    """For the copy that a product makes of an operand, if it is gathered or its rows are ragged."""
    store, survey = next((site for site in region.sites if site.writes), None), region.survey
    if region.below or region.repeated or not (store and store.statement.serves):
        return
    *band, fast = sorted(region.band, key=lambda iname: -survey.stride(store, iname))
    is_along = all(survey.stride(site, fast) <= _WIDEST_STEP for site in region.sites)
    if band and (is_along or _divisors(region, fast)):
        yield partial(_pack, region, band, fast)


def _pack(region: Region, band: list[str], fast: str, draft: Draft) -> None:
    """Plain copies all have blocks of one shape on one axis, so they share a launch."""
    draft.comment(f"A thread finds its place along {fast} once, for many values of {band[-1]}.")
    # Over a whole window, the digits of the slower loop are constants.
    window = prod(each.const for each in map(affine, _divisors(region, band[-1])) if not each.terms)
    rounds = window * ceil(_ROUNDS / window) if window <= _MOST_ROUNDS else _ROUNDS
    across, lanes = WARP, 1
    if _divisors(region, fast):
        # With vectors, a block at an edge loads one after the other. So there had better be none.
        lanes = max(4 // region.itemsize, 1)
        vectors = region.survey.extents[fast] / lanes
        exact = (n for n in range(3 * WARP, 2 * _THREADS + 1) if vectors % n == 0)
        across = max(exact, key=lambda n: (n % WARP == 0, n), default=_THREADS)
    along = draft.cut(fast, "block", Part("thread", across, "l.0"), Part("lane", lanes, "vec"))
    rows = Part("thread", max(_THREADS // across, 1), "l.1"), Part("round", rounds, "ilp")
    down = draft.cut(band[-1], "block", *rows)
    draft.blocks([*band[:-1], down["block"], along["block"]], 0, flat=True)
