"""Blocking the recurrences of triangular solves and factorisations, so that a GPU gets products.

Where a step sums over all earlier ones, the terms from before a block of steps are known at its
start, and are added up for all its steps at once. `panels.py` does the like for later points.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import pairwise

from kernelgen.errors import TransformError
from kernelgen.ir.affine import Affine, substitution, variable
from kernelgen.ir.nest import NestLoop, positions
from kernelgen.ir.variable import UserTemporary
from kernelgen.schedule.draft import Draft, Part, any_of
from kernelgen.schedule.judge import REFUSALS, Judge
from kernelgen.schedule.panels import Panels, count_by_subscripts, points_in, scalars_passed_inwards
from kernelgen.schedule.product_plans import tensor_dtype
from kernelgen.schedule.products import Product, product_in
from kernelgen.schedule.survey import Freedom, Survey, inner_loops
from kernelgen.transforms.hoisting import hoist_reduction
from kernelgen.transforms.inlining import assignment_to_subst
from kernelgen.transforms.reductions import loops_reduced_by
from kernelgen.transforms.renaming import (
    affine_map_inames,
    duplicate_inames,
    partition_iname,
    rename_iname,
)
from kernelgen.transforms.rules import expand_subst

_BLOCKS = (256, 32)
"""The first makes large products, and the second leaves little to do step by step."""
_FEWEST_STEPS = 512
_FEW = 64
_TILE = 128


def block_recurrences(draft: Draft, judge: Judge) -> Draft:
    """For long sequential loops whose steps sum over the earlier ones or update the later ones."""
    if not judge.machine.has_threads:
        return draft
    survey = judge.survey(draft)
    for steps in [node.loop.iname for node in _long_recurrences(survey, survey.nest.root)]:
        start = draft.copy()
        with suppress(*REFUSALS):
            steps = _respell(start, judge, steps)
            ways = [partial(_block, judge, steps, in_panels) for in_panels in (True, False)]
            draft = next(filter(None, (judge.attempt(start, way) for way in ways)), draft)
    return draft


def _long_recurrences(survey: Survey, parent: NestLoop) -> Iterator[NestLoop]:
    """Loops around them must be parallel, and either few or share what the steps read."""
    for node in inner_loops(parent):
        iname = node.loop.iname
        if node.loop.flag or survey.lengths[iname] is None:
            continue
        if survey.freedom[iname] == Freedom.SEQUENTIAL:
            if survey.extents[iname] >= _FEWEST_STEPS and _is_triangular(survey, node):
                yield node
        elif survey.freedom[iname] == Freedom.PARALLEL and len(node.body) == 1:
            is_shared = any(iname not in site.access.names for site in survey.sites_in(node))
            if is_shared or survey.extents[iname] < _FEW:
                yield from _long_recurrences(survey, node)


def _is_triangular(survey: Survey, steps: NestLoop) -> bool:
    inner = _sequential_loops_in(survey, steps)
    if inner:
        # Row by row, each step starts with a recurrence over the earlier ones.
        return inner == steps.body[:1] and bool(_growths(survey, inner[0]))
    if _growths(survey, steps):
        return True
    points = points_in(survey, steps)
    is_all = len(points) == len(list(survey.nest.loops(steps)))
    return is_all and any(point.turn for point in points.values())


def _growths(survey: Survey, steps: NestLoop) -> dict[str, Affine]:
    """The loops of reductions that gain a term with each step, with the number of that term."""
    iname, found = steps.loop.iname, {}
    written = {site.access.array for site in survey.sites_in(steps) if site.writes}
    for position in positions(steps):
        update = survey.knl.statements[position]
        for reduced in loops_reduced_by(survey.knl, update)[-1:]:
            ends = [c for c in update.domain if abs(c.factor(reduced)) == 1]
            tie = [c for c in ends if c.names - survey.knl.sizes == {iname, reduced}]
            if not tie or tie[0].factor(iname) != 1:
                continue
            results = (s for s in survey.sites_at[position] if s.access.array in written)
            subscripts = (form for site in results for form in site.index)
            if any({iname, reduced} <= form.names for form in subscripts):
                # A slice like `a[i+1:]` counts from its newest term.
                for start in (c for c in ends if c.names == {reduced}):
                    found[reduced] = variable(iname) - 1 - start
            elif tie[0].names & survey.knl.sizes:
                found[reduced] = variable(iname) - 1 - tie[0]
            else:
                found[reduced] = variable(reduced)
    return found


def _sequential_loops_in(survey: Survey, node: NestLoop) -> list[NestLoop]:
    inner = survey.nest.loops(node)
    return [each for each in inner if survey.freedom[each.loop.iname] == Freedom.SEQUENTIAL]


def _respell(draft: Draft, judge: Judge, steps: str) -> str:
    """Make the body of the steps parallel nests that write arguments. Returns the steps' name."""
    survey = judge.survey(draft)
    if _sequential_loops_in(survey, node := survey.loop(steps)):
        steps = _column_by_column(survey, node, draft)
        survey = judge.survey(draft)
    node = survey.loop(steps)
    around = survey.knl.statements[node.first].inames
    draft.order([steps, *around[: around.index(steps)]])
    for first, second in pairwise(node.body):
        if name := _passed_between(survey, first, second):
            assert isinstance(first, NestLoop) and isinstance(second, NestLoop)
            draft.call(rename_iname, second.loop.iname, first.loop.iname, existing_ok=True)
            _inline(draft, name)
    for name in scalars_passed_inwards(survey, node):
        with suppress(*REFUSALS):
            _inline(draft, name)
        draft.pending = ()
    survey = judge.survey(draft)
    for reduced, count in _growths(survey, survey.loop(steps)).items():
        if count != variable(reduced):
            new = draft.name(f"{reduced}_count")
            draft.call(affine_map_inames, reduced, new, f"{new} = {count}")
    count_by_subscripts(draft, survey, steps)
    return steps


def _passed_between(survey: Survey, first: NestLoop | int, second: NestLoop | int) -> str | None:
    """The temporary of `x[k:] = f(x)`, which one loop fills and the next one copies."""
    if isinstance(first, int) or isinstance(second, int):
        return None
    array = survey.knl.named[survey.knl.statements[first.last].target.array]
    is_read = array.name in survey.knl.statements[second.first].reads
    return array.name if is_read and isinstance(array, UserTemporary) and array.shape else None


def _inline(draft: Draft, name: str) -> None:
    draft.comment(f"{name} is computed where it is read.")
    draft.call(assignment_to_subst, name)
    draft.call(expand_subst)


def _column_by_column(survey: Survey, rows: NestLoop, draft: Draft) -> str:
    """A step then finishes a column in all rows, and after it the next row."""
    columns = inner_loops(rows)[0]
    steps, column = rows.loop.iname, columns.loop.iname
    draft.comment(f"All rows take their step of {column} together.")
    if rows.body == [columns]:
        draft.order([column, steps])
        draft.call(partition_iname, steps, f"{steps} <= {column}", draft.suffix("_later"))
        own = draft.name(f"{steps}_own")
        draft.call(affine_map_inames, steps, own, f"{own} = {steps} - {column}")
        return column
    row, before = draft.name(f"{steps}_row"), draft.name(f"{steps}_before")
    ids = any_of({survey.knl.statements[at].id for at in positions(columns)})
    draft.call(duplicate_inames, steps, ids, row)
    draft.order([column, row])
    draft.call(affine_map_inames, steps, before, f"{before} = {steps} - 1")
    draft.call(rename_iname, before, column, existing_ok=True)
    return column


def _block(judge: Judge, steps: str, in_panels: bool, draft: Draft) -> None:
    survey = judge.survey(draft)
    node, start = survey.loop(steps), Affine()
    panels, growths = Panels(survey, node), list(_growths(survey, node))
    if _sequential_loops_in(survey, node) or not (growths or in_panels):
        raise TransformError(f"the steps of {steps} cannot be blocked.")
    for length in _BLOCKS if growths else _BLOCKS[-1:]:
        draft.comment(f"The steps of {steps} go in blocks of {length}.")
        block, step = draft.cut(steps, "block", Part("step", length)).values()
        growths = [_hoist_earlier(draft, each, length * variable(block), step) for each in growths]
        steps, start = step, start + length * variable(block)
    if in_panels:
        panels.form(draft, steps, start, _BLOCKS[-1])


def _hoist_earlier(draft: Draft, reduced: str, count: Affine, step: str) -> str:
    """Add up the first `count` terms ahead of the steps. Returns the loop over the rest."""
    rest = _cut_terms(draft, reduced, count - 1 - variable(reduced), _BLOCKS[-1])
    draft.call(hoist_reduction, reduced, step, draft.suffix("_ahead"))
    return rest


def _cut_terms(draft: Draft, reduced: str, bound: Affine, tile: int) -> str:
    """The loop keeps the whole tiles within `bound`. The rest get one that counts from zero."""
    bound -= (bound.const + (bound.factor(reduced) < 0)) % tile
    suffix, rest = draft.suffix("_late"), draft.name(f"{reduced}_rest")
    draft.call(partition_iname, reduced, f"{bound} >= 0", suffix)
    beyond = (-bound - 1).rewritten(substitution({reduced: variable(reduced + suffix)}))
    draft.call(affine_map_inames, reduced + suffix, rest, f"{rest} = {beyond}")
    return rest


def block_triangles(draft: Draft, judge: Judge) -> Draft:
    """Tensor cores take whole tiles, so those on a triangle's diagonal are added up apart."""
    regions = judge.survey(draft).regions() if judge.machine.capability else ()
    options = []
    for product in filter(None, map(product_in, regions)):
        sides = {operand.along for operand in product.operands}
        if len(product.diagonals) == 1 and tensor_dtype(product) and not product.reduced[1:]:
            (bound,), is_long = product.diagonals, product.length([product.depth]) >= 2 * _TILE
            if is_long and len(side := bound.names & sides) == 1:
                options.append([partial(_hoist_diagonal, product, bound, min(side))])
    return judge.best(draft, options)


def _hoist_diagonal(product: Product, bound: Affine, side: str, draft: Draft) -> None:
    draft.comment("The tiles beside the diagonal get a nest of their own.")
    block, step = draft.cut(side, "block", Part("step", _TILE)).values()
    draft.order([block, *(step if iname == side else iname for iname in product.region.band)])
    worst = _TILE * variable(block) + (_TILE - 1 if bound.factor(side) < 0 else 0)
    _cut_terms(draft, product.depth, bound.rewritten(substitution({side: worst})), _TILE)
    draft.call(hoist_reduction, product.depth, block, draft.suffix("_ahead"))
