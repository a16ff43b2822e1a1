"""Where an element lies: its flat offset in global memory, or its place in a swizzled tile."""

from collections.abc import Callable, Sequence
from functools import reduce

from kernelgen.analysis.accesses import subscript_form
from kernelgen.ir.affine import Affine
from kernelgen.ir.expr import Access, Expr
from kernelgen.ir.variable import Variable
from kernelgen.lower.building import arithmetic, number, plus, times

LowerIndex = Callable[[Affine], Expr]


def flattened(subscripts: Sequence[Expr], extents: Sequence[Expr]) -> Expr:
    """The offset in a row-major array. The first extent does not matter."""
    flat = subscripts[0] if subscripts else number(0)
    for subscript, extent in zip(subscripts[1:], extents[1:], strict=True):
        flat = plus(times(flat, extent), subscript)
    return flat


def flat_subscript(array: Variable, subscripts: Sequence[Expr], index: LowerIndex) -> Expr:
    if array.strides is not None:
        return reduce(plus, [number(0), *map(times, subscripts, map(index, array.strides))])
    order = array.axis_order
    return flattened(
        [subscripts[at] for at in order], [index(array.padded_shape[at]) for at in order]
    )


def swizzled_subscripts(
    tile: Variable, access: Access, subscripts: Sequence[Expr], index: LowerIndex
) -> tuple[Expr, ...]:
    """The slower subscripts, and then the panel, the row and the place in that row."""
    assert tile.swizzle
    (*slower, rows, columns), (width, chunk, rows_alike) = tile.axis_order, tile.swizzle
    row, column = (subscript_form(access.index[axis]) for axis in (rows, columns))
    place = index(column % width)
    if (pattern := index(row // rows_alike % (width // chunk) * chunk)) is not number(0):
        # With the place in a chunk kept apart, a compiler sees which elements lie side by side.
        if (in_chunk := index(column % chunk)) is not number(0):
            place = index(column % width // chunk * chunk)
        place = plus(arithmetic("bitwise_xor", place, pattern), in_chunk)
    return (*(subscripts[axis] for axis in slower), index(column // width), subscripts[rows], place)
