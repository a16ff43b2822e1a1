"""Reading a tile's fill as a box of an array, which is what TMA can fetch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NoReturn

from kernelgen.analysis.joins import joined_axes
from kernelgen.analysis.products import as_copy
from kernelgen.analysis.ranges import in_terms_of, project
from kernelgen.check.placement import Placement
from kernelgen.errors import ScheduleError
from kernelgen.ir.affine import Affine, Constraints, affine, least, variable
from kernelgen.ir.dtypes import itemsize
from kernelgen.ir.expr import Access
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.nest import time_loops
from kernelgen.ir.statement import Statement
from kernelgen.ir.tags import BLOCK_AXES
from kernelgen.ir.variable import ArrayArgument
from kernelgen.lower.rings import COPY_BYTES, Ring, rings_in

_LONGEST_SIDE, _MOST_AXES, _WIDEST_ELEMENT = 256, 5, 8


@dataclass(frozen=True)
class Box:
    """Each tuple starts with the array's fastest axis. Beyond `extents`, TMA reads zeros."""

    element_bytes: int
    """Of TMA's elements, in which the rest is counted. It takes a complex128 as two."""
    corner: tuple[Affine, ...]
    sides: tuple[int, ...]
    extents: tuple[Affine, ...]
    strides: tuple[Affine, ...]
    gaps: tuple[Affine, ...]
    """Where these are zero, the axes that a joined loop runs through act as one."""
    panels: int
    """How many such boxes lie side by side in a stage."""
    outer: frozenset[str]
    """The sizes and the loops that are the same for the whole box."""
    steps: Constraints
    """The blocks and the iterations in which there is something to fetch."""


def box_of(knl: Kernel, ring: Ring, fill: Statement, size: int) -> Box:
    """`size` is that of an element. TMA writes all of a stage, even cells nobody reads."""
    tile, array, (source, inside) = ring.tile, knl.named[ring.source], as_copy(fill.value)
    assert isinstance(source, Access)

    def refuse(cause: str) -> NoReturn:
        raise ScheduleError(
            f"TMA cannot fill '{tile.label}': {cause}\n{fill.line}\n"
            '  Change that, or pipeline it with via="async".'
        )

    loops = [loop.iname for loop in time_loops(fill, knl.tags)]
    outer = knl.sizes.union(loops[: loops.index(ring.iname) + 1])
    outer |= {iname for iname in fill.inames if knl.tags.get(iname) in BLOCK_AXES}
    stage = (variable(ring.iname) + ring.plan.ahead) % ring.plan.stages
    if tile.axis_order[:1] != (0,) or affine(fill.target.index[0]) != stage:
        refuse("its slowest axis must be a ring of two stages or more.")
    is_global = isinstance(array, ArrayArgument) or knl.spaces.get(array.name) == "global"
    if not is_global or not all(s.is_index for s in source.index):
        refuse("it must be a copy of an argument or a global temporary, with affine subscripts.")
    ends = (constraint for constraint in fill.domain if ring.iname in constraint.names)
    if any(constraint.reads_data for constraint in (*ends, *inside)):
        refuse("its steps or zeros are read from data.")
    if any(loop.flag for loop in fill.loops):
        refuse("it is inside a `while` loop.")
    axes = joined_axes(array, tuple(map(affine, source.index)), outer)[::-1]
    pending, subscripts = list(tile.axis_order[1:]), [axis.subscript for axis in axes]
    corner, sides = [], []
    for subscript in subscripts:
        side = 1
        if not subscript.names <= outer and pending:
            subscript -= affine(fill.target.index[along := pending.pop()])
            side = tile.padded_shape[along].const
        corner.append(subscript)
        sides.append(side)
    if pending or not 0 < len(axes) <= _MOST_AXES or not all(c.names <= outer for c in corner):
        refuse(f"it must be a box of '{array.label}', with up to five axes in the same order.")
    panels = sides[0] // tile.swizzle.width if tile.swizzle else 1
    sides[0] //= panels or 1
    if tile.swizzle and (tile.swizzle.chunk * size != COPY_BYTES or len(tile.shape) != 3):
        refuse("a swizzled tile must have two axes, and chunks of 16 bytes.")
    parts = max(size // _WIDEST_ELEMENT, 1)
    for axis, side in enumerate(sides):
        if side > (longest := _LONGEST_SIDE // parts if axis == 0 else _LONGEST_SIDE):
            refuse(f"it is {side} elements long, and the limit is {longest}.")
    if sides[0] * size % COPY_BYTES or corner[0] * size % COPY_BYTES != Affine():
        refuse(f"its rows must start and end on multiples of 16 bytes, but start at {corner[0]}.")
    limits = [[axis.extent] for axis in axes]
    for constraint in inside:
        stops = [constraint + subscript + 1 for subscript in subscripts]
        if edges := [at for at, stop in enumerate(stops) if stop.names <= knl.sizes]:
            limits[edges[0]].append(stops[edges[0]])
        elif constraint not in subscripts:
            refuse(f"its zeros must lie beyond an edge of '{array.label}'.")
    extents, strides = list(map(least, limits)), [axis.stride for axis in axes]
    return Box(
        size // parts,
        (corner[0] * parts, *corner[1:]),
        (sides[0] * parts, *sides[1:]),
        (extents[0] * parts, *extents[1:]),
        (strides[0], *(stride * parts for stride in strides[1:])),
        tuple(gap for axis in axes for gap in axis.gaps),
        panels,
        outer,
        project(fill.domain, in_terms_of(outer, data=True)),
    )


def check_boxes(placement: Placement, dtypes: Mapping[str, str]) -> None:
    """A copy that TMA could never make is refused on every target."""
    knl = placement.knl
    for ring in rings_in(placement):
        name = ring.tile.name
        if ring.plan.via == "tma" and name in dtypes and placement.space(name) == "local":
            box_of(knl, ring, knl.statements[ring.fill], itemsize(dtypes[name]))
