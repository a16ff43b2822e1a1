"""The tiles that a GPU could give a product, and about how many cycles each would take.

The rates are an H100's, for one multiprocessor. Other GPUs differ by less than it takes to change
the order of the choices, but for their number of multiprocessors and their local memory.
"""

from collections.abc import Iterator
from itertools import product as pairs
from math import ceil, prod
from operator import mul
from typing import Literal, NamedTuple

from kernelgen.ir.dtypes import FLOAT8S, HALVES
from kernelgen.lower.machine import WARP, Machine

MEMORY_BYTES = 12.5
"""What a multiprocessor gets from memory in a cycle, while all of them ask."""
_CACHE_BYTES, _CACHE_BYTES_ALONE = 40.0, 64.0
"""The same from the L2 cache, and where few of them ask."""
_STORED_BYTES = 36.0
"""What it stores in a cycle."""
_RAGGED_STORE, _GATHERED_STORE = 1.1, 0.25
"""The cycles for a result in a row that is not aligned: from registers, and from local memory."""
_GATHERED = 0.25
"""The cycles to find an element from the digits of joined loops."""
LATENCY = 800
"""Of a load from memory."""
_REGISTERS, _THREADS = 64 << 10, 2048


class _Unit(NamedTuple):
    """How a multiprocessor multiplies, fitted to measurements. Times are in cycles."""

    terms: float
    """Those that it adds in a cycle, at best."""
    reading: float
    """How much slower it gets with each element that is read from local memory for a term."""
    waiting: float
    """The same, for a block that is alone with four warps."""
    latency: float
    """Of a fetch."""
    ragged: float
    """For an element that is loaded by itself."""
    ends: float
    """To start and finish a wave of blocks."""


_UNITS = {
    "wgmma": _Unit(2200, 4.1, 0.12, 1400, 0.01, 4200),
    "mma": _Unit(950, 9, 0.1, 2000, 0.085, 3000),
    "float64": _Unit(127, 3.7, 0.1, 1800, 0.3, 1800),
    "fma": _Unit(224, 5.6, 0.19, 1300, 0.005, 1900),
}


class Problem(NamedTuple):
    """A `batch` of products, each of `repeats` stretches of `depth` terms."""

    rows: int
    columns: int
    depth: int
    batch: int
    repeats: int
    elements: int
    """Of both operands."""
    operand_size: int
    sum_size: int
    result_size: int
    unaligned: int
    """The operands that are loaded element by element."""
    awaited: int
    """Those of them that cannot be copied in the background: they are narrow, or computed."""
    has_ragged_results: bool
    spreads: tuple[int, ...]
    """For both operands and the result: how many times the bytes that it needs a warp moves."""
    gathered: tuple[bool, ...] = (False, False)
    """Whether each operand's elements are found from the digits of joined loops."""

    @property
    def results(self) -> int:
        return self.batch * self.rows * self.columns

    @property
    def bytes(self) -> int:
        return self.elements * self.operand_size + self.results * self.result_size


class Tiling(NamedTuple):
    """A block's tile, and the threads, warps or groups of four warps that share it."""

    instruction: str | None
    rows: int
    columns: int
    depth: int
    down: int
    across: int
    stages: int = 1
    via: Literal["registers", "async", "tma"] = "registers"
    gathers_results: bool = False
    """Whether they pass through local memory, so that warps store them side by side."""
    is_transposed: bool = False
    """Whether the instruction takes the columns as its rows, which suits a tile of few rows."""
    decodes: tuple[int, float] | None = None
    """The operand that threads decode into registers, and the bits of each of its elements."""

    @property
    def threads(self) -> int:
        group = 4 * WARP if self.instruction == "wgmma" else WARP if self.instruction else 1
        return self.down * self.across * group

    def local_bytes(self, size: int, result_size: int = 0) -> int:
        if self.decodes:
            sides, (at, bits) = (self.rows, self.columns), self.decodes
            return int(self.stages * self.depth * (sides[at] * bits / 8 + sides[1 - at] * size))
        padding = 8 * (self.instruction != "wgmma")
        results = self.rows * (self.columns + 8) * result_size * self.gathers_results
        return self.stages * (self.rows + self.columns + padding) * self.depth * size + results


def tensor_tilings(dtype: str, machine: Machine) -> Iterator[Tiling]:
    """For factors of 8 or 16 bits, "float64" or "tf32"."""
    capability = machine.capability
    if dtype == "int8":
        # Tiles of as many bytes.
        yield from (t._replace(depth=2 * t.depth) for t in tensor_tilings("float16", machine))
    if dtype in FLOAT8S and capability == 90:
        # Each tile has partial sums of its own, which take half of the registers.
        for rows, columns, stages in ((128, 192, 5), (128, 128, 6), (64, 128, 4), (64, 64, 4)):
            yield Tiling("wgmma", rows, columns, 128, rows // 64, 1, stages, "tma")
    if dtype in FLOAT8S and capability >= 89:
        yield Tiling("mma", 64, 64, 128, 2, 2, 3, "async")
        yield Tiling("mma", 32, 32, 128, 2, 2, 3, "async")
    if dtype in HALVES and capability == 90:
        yield Tiling("wgmma", 128, 256, 64, 2, 1, 4, "tma")
        yield Tiling("wgmma", 128, 128, 128, 1, 1, 3, "tma")
        yield Tiling("wgmma", 128, 128, 64, 2, 1, 3, "tma")
        yield Tiling("wgmma", 64, 128, 128, 1, 1, 4, "tma")
        yield Tiling("wgmma", 64, 128, 64, 1, 1, 4, "tma")
        yield Tiling("wgmma", 64, 64, 256, 1, 1, 3, "tma")
        yield Tiling("wgmma", 64, 64, 128, 1, 1, 3, "tma")
        yield Tiling("wgmma", 64, 64, 64, 1, 1, 4, "tma")
    if dtype in HALVES and capability >= 80:
        for rows, columns in ((128, 128), (64, 64), (32, 32)):
            yield Tiling("mma", rows, columns, 32, 2, 2, 4, "async")
    if dtype == "float64" and capability == 90:
        yield Tiling("mma", 128, 128, 16, 2, 4, 4, "tma")
    # Only GPUs for data centres are fast in float64.
    if (dtype == "float64" and capability in (80, 90)) or (dtype == "tf32" and capability >= 80):
        name = "mma_m8n8k4_f64" if (dtype, capability) == ("float64", 80) else "mma"
        if dtype == "tf32":
            yield Tiling(name, 128, 128, 16, 4, 2, 3, "async")
        yield Tiling(name, 64, 64, 16, 2, 2, 3, "async")
        yield Tiling(name, 64, 64, 32, 2, 4, 2, "async")
        yield Tiling(name, 32, 32, 32, 2, 2, 3, "async")
        yield Tiling(name, 16, 64, 32, 1, 4, 3, "async")
        yield Tiling(name, 64, 16, 32, 4, 1, 3, "async")


def register_tilings(size: int, machine: Machine) -> Iterator[Tiling]:
    """For sums of `size` bytes, which each thread adds up by itself."""
    depth = 16 if size <= 8 else 8
    if size == 4:
        if machine.capability:
            yield Tiling(None, 128, 256, depth, 16, 16)
        yield Tiling(None, 128, 128, depth, 16, 16)
        yield Tiling(None, 64, 128, depth, 8, 16)
        yield Tiling(None, 128, 64, depth, 16, 8)
    yield Tiling(None, 64, 64, depth, 16, 16)
    for (short, few), is_tall in pairs(((32, 8), (16, 8), (8, 4), (4, 4)), (False, True)):
        sides, threads = (short, 64), (few, 16)
        if is_tall:
            sides, threads = sides[::-1], threads[::-1]
        yield Tiling(None, *sides, 2 * depth, *threads)
    yield Tiling(None, 32, 32, 2 * depth, 16, 8)
    yield Tiling(None, 16, 16, 2 * depth, 16, 8)


def tiled_cycles(problem: Problem, tiling: Tiling, machine: Machine) -> float:
    """Blocks run in waves. A step takes as long as its arithmetic, its loads or their latency."""
    rows, columns, depth = tiling.rows, tiling.columns, tiling.depth
    blocks = problem.batch * ceil(problem.rows / rows) * ceil(problem.columns / columns)
    steps = problem.repeats * ceil(problem.depth / depth)
    each = ceil(blocks / machine.multiprocessors)
    together = min(each, _resident_blocks(problem, tiling, machine))
    busy = min(blocks / machine.multiprocessors, 1)
    rate = min(_CACHE_BYTES / busy, _CACHE_BYTES_ALONE)
    sides = min(rows, problem.rows), min(columns, problem.columns)
    loaded = sum(map(mul, sides, problem.spreads)) * min(depth, problem.depth)
    unit = _unit_of(problem, tiling)
    share = rows // tiling.down, columns // tiling.across
    arithmetic = rows * columns * depth / unit.terms * (1 + unit.reading * sum(share) / prod(share))
    arithmetic += unit.ragged * problem.unaligned * (rows + columns) * depth
    arithmetic += _GATHERED * depth * sum(map(mul, (rows, columns), problem.gathered))
    # An element in a sector of its own takes a cycle.
    arithmetic += (loaded - sum(sides) * min(depth, problem.depth)) / 7
    slowness = 1 + unit.waiting * 4 * WARP / (together * tiling.threads)
    latency = unit.latency / max(tiling.stages - 1, 1)
    if problem.awaited and tiling.instruction:
        latency = problem.awaited * unit.latency + arithmetic
    loading = together * loaded * problem.operand_size / rate
    step = _overlapped(together * arithmetic * slowness, loading, latency)
    stores = prod(sides) * problem.spreads[2] * problem.result_size / _STORED_BYTES
    if problem.has_ragged_results:
        scattered = _RAGGED_STORE if tiling.instruction else _RAGGED_STORE / 2
        stores += prod(sides) * (_GATHERED_STORE if tiling.gathers_results else scattered)
        # The tile of results takes its room from the first cache.
        step *= 1.01 if tiling.gathers_results and not tiling.instruction else 1
    waves = each / together
    on_chip = waves * steps * step + ceil(waves) * unit.ends + each * stores / min(together, 2)
    return _overlapped(on_chip, memory_cycles(problem.bytes, machine))


def untiled_cycles(problem: Problem, machine: Machine) -> float:
    """A thread, or a few, for each result, with operands from the caches."""
    terms = problem.results * problem.repeats * problem.depth
    reads = terms * problem.operand_size / machine.multiprocessors
    is_vector = min(problem.rows, problem.columns) == 1
    on_chip = 3 * LATENCY + (0 if is_vector else reads / 20)
    return _overlapped(on_chip, memory_cycles(problem.bytes, machine))


def memory_cycles(count: float, machine: Machine) -> float:
    """To move so many bytes."""
    return count / (MEMORY_BYTES * machine.multiprocessors)


def _overlapped(*times: float) -> float:
    """Units work side by side, though never perfectly."""
    return float(sum(time**4 for time in times) ** 0.25)


def _resident_blocks(problem: Problem, tiling: Tiling, machine: Machine) -> int:
    sums = tiling.rows * tiling.columns * problem.sum_size // 4
    by_registers = _REGISTERS // (sums + 56 * tiling.threads)
    by_memory = machine.local_bytes // tiling.local_bytes(problem.operand_size, problem.result_size)
    return max(min(by_registers, by_memory, _THREADS // tiling.threads), 1)


def _unit_of(problem: Problem, tiling: Tiling) -> _Unit:
    if tiling.instruction and problem.operand_size == 8:
        return _UNITS["float64"]
    # Elements that are twice as wide go at half the rate.
    name, widths = "fma", problem.sum_size / 4
    if tiling.instruction:
        name, widths = "wgmma" if tiling.instruction == "wgmma" else "mma", problem.operand_size / 2
    return _UNITS[name]._replace(terms=_UNITS[name].terms / widths)
