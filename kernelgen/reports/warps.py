"""Following one warp through a program, to see which addresses its threads use together."""

from collections.abc import Iterator, Mapping
from math import prod
from typing import NamedTuple

from kernelgen.ir.dtypes import itemsize
from kernelgen.ir.evaluate import evaluate
from kernelgen.ir.expr import Access, Expr, is_op
from kernelgen.ir.source import Line
from kernelgen.lower.addresses import flattened
from kernelgen.lower.machine import WARP
from kernelgen.lower.program import (
    Atomic,
    Body,
    For,
    HardwareLoop,
    If,
    Launch,
    Let,
    Node,
    Program,
    Store,
    VectorCopy,
    bodies,
    expressions,
)

Lanes = dict[int, dict[str, int]]
"""For each thread that is active, the values of the sizes and of the loops that are known."""


class Request(NamedTuple):
    """One access, as a warp makes it."""

    line: Line
    access: Access
    writes: bool
    width: int
    """The bytes that each thread moves."""
    offsets: Mapping[int, int]
    """By lane, in bytes from the start of the array."""


class Sample(NamedTuple):
    launch: Launch
    grid: tuple[int, ...]
    block: tuple[int, ...]
    requests: list[Request]


class WarpTrace:
    """Takes each loop, and the grid, just once: at `progress`, from 0 for its start to below 1.

    Data is unknown. So both branches of a test on it are taken, and the accesses whose addresses
    depend on it are left out.
    """

    def __init__(self, program: Program, progress: float) -> None:
        self.program, self.progress = program, progress

    def samples(self, sizes: Mapping[str, int]) -> Iterator[Sample]:
        for node, lanes in self._reached(self.program.body, {0: dict(sizes)}):
            if isinstance(node, Launch):
                grid, block = _shape(node.grid, lanes[0]), _shape(node.block, lanes[0])
                if min(*grid, *block) > 0:
                    reached = self._reached(node.body, self._warp(node, grid, block, lanes[0]))
                    requests = [each for step in reached for each in self._requests(*step)]
                    yield Sample(node, grid, block, requests)

    def _warp(
        self, launch: Launch, grid: tuple[int, ...], block: tuple[int, ...], known: dict[str, int]
    ) -> Lanes:
        lanes: Lanes = {}
        for lane in range(min(prod(block), WARP)):
            places = [(loop, int(self.progress * grid[loop.axis])) for loop in launch.grid]
            places += [(at, lane // prod(block[: at.axis]) % block[at.axis]) for at in launch.block]
            lanes[lane] = values = dict(known)
            for loop, place in places:
                if (start := _value(loop.start, values)) is not None:
                    values[loop.iname] = start + place
        return lanes

    def _reached(self, body: Body, lanes: Lanes) -> Iterator[tuple[Node, Lanes]]:
        for node in body if lanes else ():
            yield node, lanes
            if isinstance(node, Let):
                values = {lane: _value(node.value, known) for lane, known in lanes.items()}
                lanes = {
                    n: lanes[n] | ({} if v is None else {node.iname: v}) for n, v in values.items()
                }
            elif isinstance(node, For):
                yield from self._reached(node.body, self._iteration(node, lanes))
            elif isinstance(node, If):
                tests = {lane: _value(node.condition, known) for lane, known in lanes.items()}
                for branch, shunned in ((node.body, 0), (node.otherwise, 1)):
                    takers = {lane: lanes[lane] for lane in lanes if tests[lane] != shunned}
                    yield from self._reached(branch, takers)
            elif not isinstance(node, Launch):
                for inner in bodies(node):
                    yield from self._reached(inner, lanes)

    def _iteration(self, loop: For, lanes: Lanes) -> Lanes:
        """Threads count their steps together, each from its own start."""
        ranges = {}
        for lane, known in lanes.items():
            if (start := _value(loop.start, known)) is None:
                return lanes
            stop = _value(loop.stop, known)
            ranges[lane] = range(start, start + 1 if stop is None else stop)
        step = int(self.progress * max(map(len, ranges.values())))
        return {
            lane: lanes[lane] | {loop.iname: values[step]}
            for lane, values in ranges.items()
            if step < len(values)
        }

    def _requests(self, node: Node, lanes: Lanes) -> Iterator[Request]:
        if not isinstance(node, Store | Atomic | VectorCopy) or node.line is None:
            return
        target, value = expressions(node)[:2]
        ends = [(target, True), *((read, False) for read in (*target.children, value))]
        for end, writes in ends:
            for access, users in [(end, lanes)] if writes else _reads(end, lanes):
                assert isinstance(access, Access)
                buffer = self.program.buffers[access.array]
                if buffer.space in ("global", "local") and access.index:
                    size = itemsize(buffer.dtype)
                    count = node.count if isinstance(node, VectorCopy) and access is end else 1
                    element = flattened(access.index, buffer.shape)
                    places = {lane: _value(element, known) for lane, known in users.items()}
                    offsets = {lane: size * at for lane, at in places.items() if at is not None}
                    if len(offsets) == len(users):
                        yield Request(node.line, access, writes, size * count, offsets)


def _reads(expr: Expr, lanes: Lanes) -> Iterator[tuple[Expr, Lanes]]:
    """Each access in `expr`, with the threads that evaluate it."""
    if not (lanes and expr.arrays):
        return
    if isinstance(expr, Access):
        yield expr, lanes
    parts = [(child, lanes) for child in expr.children]
    if is_op(expr, "where"):
        tests = {lane: _value(expr.args[0], known) for lane, known in lanes.items()}
        for at, shunned in ((1, 0), (2, 1)):
            parts[at] = expr.args[at], {n: lanes[n] for n in lanes if tests[n] != shunned}
    for part in parts:
        yield from _reads(*part)


def _value(expr: Expr, known: Mapping[str, int]) -> int | None:
    if is_op(expr, "and") and expr.arrays:
        return 0 if any(_value(part, known) == 0 for part in expr.args) else None
    try:
        return None if expr.arrays else evaluate(expr, known)
    except (KeyError, ZeroDivisionError):
        return None


def _shape(loops: tuple[HardwareLoop, ...], known: Mapping[str, int]) -> tuple[int, ...]:
    """An extent that depends on data counts as 1."""
    counts = {loop.axis: _value(loop.count, known) for loop in loops}
    extents = (counts.get(axis) for axis in range(1 + max(counts, default=0)))
    return tuple(1 if extent is None else extent for extent in extents)
