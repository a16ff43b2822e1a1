"""Who takes which of a grid's tiles: their order, persistent blocks, and a CPU's cores."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

from kernelgen.ir.expr import Expr, Var
from kernelgen.ir.kernel import Namer
from kernelgen.ir.statement import Statement, coordinates_in
from kernelgen.lower.building import arithmetic, number, plus, times
from kernelgen.lower.environment import Environment
from kernelgen.lower.program import (
    Barrier,
    Body,
    For,
    HardwareLoop,
    Launch,
    Let,
    arrays_in,
    descendants,
)
from kernelgen.lower.spilling import most_blocks
from kernelgen.lower.tree import Repeat, tasks_of


def balance_blocks(env: Environment, launch: Launch) -> Launch:
    """On a CPU, mark a launch whose blocks differ in their work, as in a triangle or a `while`."""
    if env.machine.has_threads or not launch.grid:
        return launch
    grid = {loop.iname for loop in launch.grid}
    statements = [task.statement for task in tasks_of(launch.body)]
    has_while = any(isinstance(node, Repeat) and node.flag for node in descendants(launch.body))
    fixed = env.knl.sizes.union(launch.indices)
    return replace(launch, uneven=has_while or any(_is_ragged(s, grid, fixed) for s in statements))


def _is_ragged(statement: Statement, grid: set[str], fixed: frozenset[str]) -> bool:
    """Whether a constraint ties a loop of the source that is on the grid to another, or to data."""
    loops = [step.value.names - fixed for step in coordinates_in(statement.time)]

    def ties_loops(names: frozenset[str]) -> bool:
        touched = [parts for parts in loops if names & parts]
        return len(touched) > 1 and not any(names <= parts for parts in touched)

    return not statement.serves and any(
        c.names & grid and (c.reads_data or ties_loops(c.names - fixed)) for c in statement.domain
    )


def number_tiles(env: Environment, launch: Launch) -> Launch:
    """Launch one row of blocks, if they are grouped in bands or stride over the tiles."""
    tiles, placement, namer = launch.grid, env.knl.schedule, env.symbols.namer
    # Beside a product on tensor cores, other launches would only lose by it.
    is_meant = env.is_tensorized or not any(s.mma for s in env.knl.statements)
    resident = placement.resident_blocks if env.machine.has_threads and is_meant else 0
    has_rows = [loop.axis for loop in tiles[:2]] == [0, 1]
    band_rows = placement.block_rows if has_rows and is_meant else 1
    is_persistent = bool(resident or launch.spilled)
    if not tiles or not (is_persistent or band_rows > 1):
        return launch
    # Two negative counts must not make a positive one.
    counts = (arithmetic("maximum", loop.count, 0) for loop in tiles)
    total, block = reduce(partial(arithmetic, "multiply"), counts), Var(namer.name("block"))
    blocks = arithmetic("minimum", total, most_blocks(env, launch)) if launch.spilled else total

    def for_each_tile(body: Body) -> Body:
        if not is_persistent:
            return (*_coordinates(namer, tiles, band_rows, block, total), *body)
        tile = namer.name("tile")
        body = (*_coordinates(namer, tiles, band_rows, Var(tile), total), *body)
        if env.machine.has_threads or launch.uneven:
            return (For(tile, block, total, body, "strided", frozenset(env.knl.named)),)
        # Cores that took neighbouring tiles at the same time would fight over their cache lines.
        each, rest = Var(namer.name("tiles_each")), Var(namer.name("tiles_left"))
        start, stop = (
            plus(times(before, each), arithmetic("minimum", before, rest))
            for before in (block, plus(block, number(1)))
        )
        return (
            Let(each.name, arithmetic("quotient", total, blocks), plus(total, number(1))),
            Let(rest.name, arithmetic("modulus", total, blocks), blocks),
            For(tile, start, stop, body, "plain", frozenset(env.knl.named)),
        )

    body = launch.body
    if is_persistent and _reuses_local_memory(env, launch):
        body += (Barrier(),)
    return replace(
        launch,
        grid=(HardwareLoop(block.name, 0, number(0), blocks),),
        body=for_each_tile(body),
        producer=for_each_tile(launch.producer) if launch.producer else (),
        resident=resident,
    )


def _reuses_local_memory(env: Environment, launch: Launch) -> bool:
    """Whether a block's next tile could overwrite what a thread still reads.

    What the producer touches is ordered by mbarriers, from one tile to the next too.
    """
    names = arrays_in(launch.body) - arrays_in(launch.producer)
    return any(env.buffers[name].space == "local" for name in names)


def _coordinates(
    namer: Namer, loops: Sequence[HardwareLoop], band_rows: int, tile: Expr, total: Expr
) -> list[Let]:
    """Gives each of the grid's loops its value for the number `tile`, which is below `total`."""
    places: list[Expr] = []
    stride: Expr | None = None
    for loop in loops:
        place = arithmetic("quotient", tile, stride) if stride else tile
        places.append(place if loop is loops[-1] else arithmetic("modulus", place, loop.count))
        stride = arithmetic("multiply", stride, loop.count) if stride else loop.count
    lets: list[Let] = []

    def let(stem: str, value: Expr, stop: Expr) -> Var:
        lets.append(Let(namer.name(stem), value, stop))
        return Var(lets[-1].iname)

    if band_rows > 1:
        # Inside a band of rows, the numbers run down the columns.
        (column, row), (columns, rows) = places[:2], (loop.count for loop in loops[:2])
        band = arithmetic("quotient", row, band_rows)
        above = let("rows_above", arithmetic("multiply", band, band_rows), rows)
        rows_left = arithmetic("subtract", rows, above)
        height = let("band_rows", arithmetic("minimum", rows_left, band_rows), number(band_rows))
        row_start = arithmetic("multiply", arithmetic("modulus", row, band_rows), columns)
        in_band = let("in_band", arithmetic("add", row_start, column), total)
        places[0] = arithmetic("quotient", in_band, height)
        places[1] = arithmetic("add", above, arithmetic("modulus", in_band, height))
    for loop, place in zip(loops, places, strict=True):
        if loop.start is not number(0):
            place = arithmetic("add", loop.start, place)
        lets.append(Let(loop.iname, place, loop.stop))
    return lets
