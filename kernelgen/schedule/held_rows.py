"""Rows that stay in the registers of a GPU's threads from one pass to the next."""

from collections import defaultdict
from collections.abc import Sequence
from math import prod

from kernelgen.ir.affine import substitution, variable
from kernelgen.schedule.draft import Draft, Part
from kernelgen.schedule.survey import Freedom, Region, inner_loops
from kernelgen.transforms.data import add_prefetch
from kernelgen.transforms.renaming import partition_iname

_FEWEST_BYTES = 8 << 20
"""Less than this is read again from the caches in no time."""
_MOST_BYTES = 128 << 10
"""Half of a multiprocessor's registers."""


def rows_to_hold(region: Region) -> list[str]:
    """The inputs of which several loops over the same range read a point's own row, and no more."""
    survey, inames = region.survey, [node.loop.iname for node in region.below]
    if not region.band or region.bytes_moved < _FEWEST_BYTES or any(map(inner_loops, region.below)):
        return []
    domains = (
        frozenset(c.rewritten(substitution({i: variable("%")})) for c in s.domain if i in c.names)
        for i in inames
        for s in survey.statements_in[i]
    )
    domain, *others = set(domains) or [frozenset()]
    is_plain = all(survey.freedom[i] < Freedom.SEQUENTIAL and survey.lengths[i] for i in inames)
    if others or variable("%") not in domain or not is_plain or region.row_loops() != inames:
        return []
    passes, forms = defaultdict(set), defaultdict(set)
    for site in region.sites:
        for iname in site.access.names.intersection(inames):
            is_own = site.index[-1] == variable(iname) and site.access.names >= set(region.band)
            passes[site.access.array].add(iname)
            forms[site.access.array].add(is_own and site.index[:-1])
    arrays = [array for array, own in passes.items() if len(own) > 1]
    # The compiler would keep any other that is read again too, and leave room for few threads.
    are_rows = all(len(forms[a]) == 1 and all(forms[a]) for a in arrays)
    if not are_rows or not survey.knl.written.isdisjoint(arrays):
        return []
    # One row of narrow floats is bound by the arithmetic, for which many threads count more.
    width = region.itemsize * len(arrays)
    return arrays if 4 <= width <= _MOST_BYTES / survey.extents[inames[0]] else []


def hold_rows(draft: Draft, inames: Sequence[str], arrays: Sequence[str], *parts: Part) -> None:
    """The start of each loop is cut into `parts`, and finds the arrays in registers."""
    first, *inner = [part for part in parts if part.length > 1]
    count, fills = prod(part.length for part in parts), []
    draft.comment(f"The first {count} elements of a row stay in registers.")
    for iname in inames:
        suffix = draft.suffix("_rest")
        draft.call(partition_iname, iname, f"{iname} < {count}", suffix)
        draft.cut(iname + suffix, "step", *parts[1:])
    for array in arrays:
        fills.append(draft.name(f"{array}_at"))
        draft.call(add_prefetch, array, ",".join(inames), fills[-1], None)
    for iname in (*fills, *inames):
        draft.tag({draft.cut(iname, first.role, *inner)[first.role]: str(first.tag)})
