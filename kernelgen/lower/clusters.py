"""Clusters: neighbouring blocks fetch a tile that they all need just once.

They take turns to copy its boxes, each into the local memory of them all. So a stage is free only
when all their consumers have released it, and no block may end before the others. Each block still
gets the values that the checker proved it needs, so clusters need no proof of their own.
"""

from collections.abc import Sequence

from kernelgen.lower.context import Context
from kernelgen.lower.copy_engine import EngineCopy
from kernelgen.lower.grids import Grid
from kernelgen.lower.hardware import number
from kernelgen.lower.program import Cluster


def share_copies(grid: Grid, copies: Sequence[EngineCopy], inside: Context) -> Cluster | None:
    """Mark the copies that are the same in neighbouring blocks. None if there are none."""
    if grid.cluster_size == 1:
        return None
    along = grid.tiles[grid.rows > 1]
    for copy in copies:
        copy.is_shared = _is_the_same_along(along.iname, copy, inside)
    if not any(copy.is_shared for copy in copies):
        return None
    # A cluster must not reach over the end of a row, or of a band's column.
    runs = (along.count, number(grid.rows)) if grid.rows > 1 else (along.count,)
    return Cluster(grid.cluster_size, runs)


def _is_the_same_along(iname: str, copy: EngineCopy, inside: Context) -> bool:
    """Whether blocks that differ only in `iname` fetch the same boxes in the same iterations."""
    box = copy.box
    if copy.fill.conditions or any(form.reads_data for form in (*box.corner, *box.steps)):
        return False
    known = inside.knowing(c for c in box.steps if iname not in c.names)
    same_steps = all(known.implies(c) for c in box.steps if iname in c.names)
    return same_steps and not any(iname in form.names for form in box.corner)
