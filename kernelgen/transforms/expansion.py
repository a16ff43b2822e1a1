"""Giving a temporary more axes, so that values which live at one time get their own cells."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from kernelgen.analysis.accesses import Site
from kernelgen.analysis.ranges import in_terms_of, span
from kernelgen.errors import ScheduleError
from kernelgen.ir.affine import Affine, Constraints, constant, variable
from kernelgen.ir.expr import Access, Expr, access_rewriter
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.statement import rewrite_statements


class Axis(NamedTuple):
    """A new axis, and the subscript on it of each access."""

    extent: Affine
    subscripts: Mapping[Access, Affine]


def storage_axes(knl: Kernel, sites: Sequence[Site], inames: Collection[str]) -> list[Axis]:
    """Axes that tell apart the values of different iterations of `inames`."""
    if all(site.access.key_names.isdisjoint(inames) for site in sites):
        return []
    # Where all accesses spell a part of the key alike, its loops can be subscripts themselves.
    parts = [{site.key[at] for site in sites} for at in range(len(sites[0].key))]
    alike = frozenset().union(*(min(forms, key=hash).names for forms in parts if len(forms) == 1))
    order = sorted(sites[0].statement.inames, key=lambda iname: knl.tags.get(iname) == "vec")
    candidates = [[variable(i)] * len(sites) for i in order if i in alike and i in inames]
    for at, spellings in enumerate(parts):
        if len(spellings) > 1 and any((form.names - alike) & set(inames) for form in spellings):
            has_lanes = any(knl.tags.get(name) == "vec" for f in spellings for name in f.names)
            candidates.insert(len(candidates) if has_lanes else 0, [site.key[at] for site in sites])
    fixed = in_terms_of(knl.sizes | alike.difference(inames))
    axes = []
    for forms in candidates:
        by_site = dict(zip(sites, forms, strict=True))
        uses = [knl.use(site.statement.domain, form) for site, form in by_site.items()]
        stretch = span(uses, fixed, knl.sizes)
        if stretch is None:
            raise ScheduleError(
                f"'{knl.named[sites[0].access.array].label}' needs a cell for each value of "
                f"{forms[0]}, whose range is not bounded by the sizes.\n{sites[0].statement.line}"
            )
        if stretch.length.terms and (tile := _tile_length(knl, uses, inames)):
            axes.append(Axis(constant(tile), {s.access: by_site[s] % tile for s in sites}))
        else:
            axes.append(Axis(stretch.length, {s.access: by_site[s] - stretch.start for s in sites}))
    return axes


def _tile_length(
    knl: Kernel, uses: Sequence[tuple[Constraints, Affine]], inames: Collection[str]
) -> int | None:
    """How many values the forms take while only `inames` vary, if that is a fixed number."""
    others = frozenset.intersection(*(form.names for _, form in uses)).difference(inames)
    tile = span(uses, in_terms_of(knl.sizes | others), knl.sizes)
    return None if tile is None or tile.length.terms else tile.length.const


def add_storage_axes(knl: Kernel, axes: Mapping[str, Sequence[Axis]]) -> Kernel:
    """`knl` with these axes in front of those that its temporaries have."""
    axes = {name: added for name, added in axes.items() if added}
    if not axes:
        return knl

    def expand(access: Access, index: tuple[Expr, ...]) -> Access:
        leading = (axis.subscripts[access].expr for axis in axes[access.array])
        return Access(access.array, (*leading, *index), access.key)

    variables = (
        knl.named[n].with_leading_axes(tuple(a.extent for a in added)) for n, added in axes.items()
    )
    statements = rewrite_statements(knl.statements, access_rewriter(axes, expand))
    return knl.with_statements(statements).with_variables(*variables)
