"""Ways to put a region on a GPU: enough threads, with neighbours on neighbouring memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil, gcd, inf, prod

from kernelgen.errors import TransformError
from kernelgen.ir.cached import cached
from kernelgen.ir.evaluate import evaluate
from kernelgen.ir.expr import Access, Var, walk
from kernelgen.ir.nest import NestLoop
from kernelgen.ir.variable import UserTemporary
from kernelgen.lower.machine import WARP, Machine
from kernelgen.schedule.draft import Draft, Part, Recipe, any_of
from kernelgen.schedule.gpu_steps import broadcast_recipes, stays_in_one_block
from kernelgen.schedule.held_rows import hold_rows, rows_to_hold
from kernelgen.schedule.joining import packing_recipes
from kernelgen.schedule.product_recipes import product_recipes
from kernelgen.schedule.products import VECTOR_BYTES, product_in
from kernelgen.schedule.ragged import only_fails
from kernelgen.schedule.small_steps import small_step_recipes
from kernelgen.schedule.survey import Freedom, Region, inner_loops, power_of_two
from kernelgen.schedule.tilings import LATENCY
from kernelgen.transforms.blocks import cache_updates, group_blocks
from kernelgen.transforms.data import add_prefetch, buffer_array
from kernelgen.transforms.layout import pad_array
from kernelgen.transforms.scans import parallel_scan

_THREADS = 256
_RESIDENT_THREADS = 2048
"""As many as a multiprocessor holds."""
_ROUNDS = 4
"""A thread keeps so many loads in flight."""
_MOST_ROUNDS, _LONG_ROUNDS = 6, 16
_MANY_COLUMNS = 4096
"""With a thread for each, their waits for memory cost less than a shared scan's strided reads."""
_TILE_BYTES = 16 << 10
"""The local memory for a block's transposed tiles, which leaves room for several blocks."""
_MOST_PLANES = 64
"""A block has no more threads along its third axis."""
_MOST_UNROLLED = 1100
_HELD_BYTES = 64
"""What a thread keeps of a row."""
_BYTES_ALONE, _BYTES_TOGETHER = 32, 18
"""The most that a multiprocessor gets from memory in a cycle, where few or all of them ask."""
_SECTOR_BYTES, _L2_BYTES = 32, 32 << 20
_CACHED_BYTES = 1 << 20
"""What is broadcast from a larger array than this does not stay in the caches by itself."""


def gpu_recipes(region: Region, machine: Machine) -> Iterator[Recipe]:
    """The best first."""
    if only_fails(region):
        return
    layout = _Layout(region, machine)
    yield from small_step_recipes(region, machine)
    yield from broadcast_recipes(region, machine)
    if scan := shared_scan(region):
        yield partial(layout.scan_in_tiles, scan)
    if not layout.in_one_block and (product := product_in(region)):
        yield from product_recipes(product, machine)
    yield from packing_recipes(region)
    if arrays := layout.small_working_sets():
        yield partial(layout.threads_with_registers, arrays)
    if layout.wants_rows():
        if not layout.in_one_block and (held := rows_to_hold(region)):
            yield partial(layout.threads_holding_rows, held)
        yield layout.threads_along_rows
    if not region.below and not layout.in_one_block and (transposed := region.transposed_reads()):
        yield partial(layout.transposed_tiles, *transposed)
    if region.band:
        if tables := layout.small_tables():
            yield partial(layout.threads_with_caches, tables)
        if layout.has_columns():
            yield layout.threads_along_columns
        yield layout.threads_along_band
        yield layout.threads_along_outermost


def shared_scan(region: Region) -> str | None:
    """A scan that threads should share, since one thread for each would be too few or too apart."""
    survey = region.survey
    for iname in (iname for iname in survey.scans if iname in region.band):
        others = [other for other in region.band if other != iname]
        is_fastest = region.by_contiguity(region.band)[-1] == iname
        if survey.extents[iname] > WARP and (is_fastest or survey.points(others) < _MANY_COLUMNS):
            return iname
    return None


def _reads_of(draft: Draft, array: str, ids: Sequence[str]) -> list[Access]:
    nodes = walk(*(statement.value for statement in draft.knl.statements if statement.id in ids))
    return [node for node in nodes if isinstance(node, Access) and node.array == array]


def _chain(node: NestLoop) -> list[str]:
    """The loop, and those that are perfectly nested in it."""
    is_perfect = len(node.body) == 1 and inner_loops(node)
    return [node.loop.iname, *(_chain(inner_loops(node)[0]) if is_perfect else ())]


@dataclass(frozen=True)
class _Layout:
    region: Region
    machine: Machine

    @cached
    def in_one_block(self) -> bool:
        return stays_in_one_block(self.region, self.machine)

    @property
    def full(self) -> int:
        """As many threads as the device holds at once."""
        return _RESIDENT_THREADS * self.machine.multiprocessors

    def _blocks(self, draft: Draft, inames: Sequence[str], first_axis: int = 0) -> None:
        if inames and not self.in_one_block:
            draft.blocks(inames, first_axis, flat=False)

    def _lanes(self, draft: Draft, inames: Sequence[str]) -> int:
        """How many elements a thread moves at once along each of these loops."""
        region, survey = self.region, self.region.survey
        # Longer vectors of bytes are slower, and NVIDIA's OpenCL keeps them out of registers.
        widest = 4 if region.itemsize == 1 else max(VECTOR_BYTES // region.itemsize, 1)
        for iname in inames:
            along = [s for s in region.sites if s.writes and survey.stride(s, iname)]
            along = along or [s for s in region.sites if survey.stride(s, iname)]
            strides = [survey.stride(site, iname) for site in along]
            if 1 not in strides or inf in strides or survey.lengths[iname] is None:
                return 1
            site = along[strides.index(1)]
            steps = survey.knl.named[site.access.array].element_strides
            starts = [evaluate(s, survey.sizes) for s in steps if s.terms or s.const > 1]
            starts += (int(s) for i in region.band if 1 < (s := survey.stride(site, i)) < inf)
            if survey.points(region.band) > 1:
                widest = gcd(widest, *starts)
            if widest == 1 or survey.extents[iname] < widest:
                return 1
        return 1 if self.in_one_block else draft.choose("vector", widest, 1, 2 * widest)

    def _pieces(
        self, draft: Draft, inames: Sequence[str], threads: int, block: int, step: int
    ) -> int:
        """Among how many blocks to share long inner loops, if `threads` would not fill the GPU."""
        survey = self.region.survey
        outermost = {node.loop.iname for node in self.region.below}
        if self.in_one_block:
            return 1
        if any(
            survey.lengths[i] is None or survey.freedom[i] == Freedom.SEQUENTIAL for i in outermost
        ):
            return 1
        steps = min(survey.points([iname]) // step for iname in inames)
        most = min(self.full // threads, steps // 2)
        if most < 2:
            return 1
        moved, multiprocessors = self.region.bytes_moved, self.machine.multiprocessors
        # Loads queue where memory is busy.
        waits = steps * LATENCY * (3 if moved > _L2_BYTES else 1)
        alone = max(waits, moved / (min(ceil(threads / block), multiprocessors) * _BYTES_ALONE))
        shared = max(waits / most, moved / (multiprocessors * _BYTES_TOGETHER))
        # What the pieces save must pay for the launch that combines them.
        pieces = power_of_two(most // 2 + 1, 2, 1024)
        if alone - shared < 2 * self.machine.launch_cycles:
            return draft.choose("pieces", 1, pieces)
        return draft.choose("pieces", pieces, pieces // 2, 2 * pieces)

    def _block_threads(self, draft: Draft, threads: float) -> int:
        """For so many threads in all: few are spread over all multiprocessors."""
        if self.in_one_block:
            return draft.choose("threads", self.machine.block_threads, 256, 512)
        spread = power_of_two(threads / (2 * self.machine.multiprocessors), WARP, _THREADS)
        return draft.choose("threads", spread, 128, 256, 512)

    def threads_along_band(self, draft: Draft) -> None:
        """A thread for each point of the band, or for a vector of them."""
        region, survey = self.region, self.region.survey
        band = region.by_contiguity(region.band)
        short = [] if region.below else [iname for iname in band if region.is_short(iname)][-2:]
        if band[-1] in short and survey.points(short) * region.itemsize > VECTOR_BYTES:
            short = []  # Threads would be too far apart in memory.
        band = [iname for iname in band if iname not in short] or [short.pop()]
        draft.comment(f"Neighbouring threads take neighbouring values of {band[-1]}.")
        fast = band.pop()
        is_stream = not region.below and region.work >= self.full // 2 and not self.in_one_block
        length, lanes = survey.extents[fast], self._lanes(draft, [fast]) if is_stream else 1
        threads = self._block_threads(draft, survey.points([*band, fast]) / lanes)
        if band and survey.fixed_length(fast) < WARP and length & (length - 1) and lanes == 1:
            fast, length = draft.join([other := band.pop(), fast]), survey.points([other, fast])
        is_long = length >= 64 * threads * lanes
        has_rows = bool(band) and not self.in_one_block and not is_long
        rows = power_of_two(survey.extents[band[-1]], 1, max(threads // 64, 1)) if has_rows else 1
        across = power_of_two(length / lanes, 1 if has_rows else WARP, threads // rows)
        rounds = min(VECTOR_BYTES // (lanes * region.itemsize), _ROUNDS) or 1
        rounds = draft.choose("unroll", rounds, 1, 2, 4) if is_stream else 1
        parts = (
            Part("round", rounds if length >= rounds * across * lanes else 1, "ilp"),
            Part("thread", across, "l.0"),
            Part("lane", lanes, "vec"),
        )
        blocks = [draft.cut(fast, "block", *parts)["block"]]
        spare = threads // across if has_rows else 1
        for tag, most in (("l.1", threads), ("l.2", _MOST_PLANES)):
            if band and spare > 1:
                down = power_of_two(survey.extents[band[-1]], 1, min(spare, most))
                blocks.insert(0, draft.cut(band.pop(), "block", Part("thread", down, tag))["block"])
                spare //= down
        draft.tag(dict.fromkeys(short, "ilp"))
        self._unroll_below(draft)
        self._blocks(draft, [*band, *blocks])
        if is_stream and is_long and band and self._broadcasts(band[-1]):
            draft.call(group_blocks, 16)

    def _broadcasts(self, iname: str) -> bool:
        """Whether the kernel is one nest, whose loop reads a large array again and again."""
        region, survey = self.region, self.region.survey
        shared = (site for site in region.sites if iname not in site.access.names)
        most = max((survey.points(site.access.names) for site in shared), default=0)
        return survey.nest.root.body == [region.root] and most * region.itemsize > _CACHED_BYTES

    def _inner_inames(self) -> list[str]:
        inames = (node.loop.iname for node in self.region.survey.nest.loops(self.region.root))
        return [iname for iname in dict.fromkeys(inames) if iname not in self.region.band]

    def _unroll_below(self, draft: Draft) -> None:
        innermost = (
            n for n in self.region.survey.nest.loops(self.region.root) if not inner_loops(n)
        )
        inames = (node.loop.iname for node in innermost if node.loop.iname not in self.region.band)
        draft.tag({iname: "unr" for iname in inames if self.region.is_short(iname)})

    def small_working_sets(self) -> list[str]:
        """The arrays of which each point of the band reworks a few elements, step by step."""
        region, survey, inner = self.region, self.region.survey, self._inner_inames()
        if survey.points(region.band) < 4 * WARP or self.in_one_block or not region.has_steps():
            return []
        nests = (set(inner).intersection(s.inames) for s in survey.statements_in[region.band[0]])
        copies = max(prod(map(survey.fixed_length, inames)) for inames in nests)
        if copies > _MOST_UNROLLED or max(map(survey.fixed_length, inner)) > 2 * WARP:
            return []
        if any(not subscript.is_index for site in region.sites for subscript in site.access.index):
            return []
        written = {site.access.array for site in region.sites if site.writes}
        again = (site.access.array for site in region.sites if site.reads and not site.writes)
        return sorted(name for name in written.intersection(again) if not self._is_on_chip(name))

    def threads_with_registers(self, arrays: list[str], draft: Draft) -> None:
        """A thread for each point of the band, with its elements of `arrays` in registers."""
        inner, statements = self._inner_inames(), self.region.survey.statements_in
        ids = sorted({statement.id for statement in statements[self.region.band[0]]})
        before = set(draft.knl.inames)
        self.threads_along_band(draft)
        points = {*self.region.band, *set(draft.knl.inames) - before}
        draft.tag(dict.fromkeys(inner, "unr"))
        within, sweep = any_of(ids), ",".join(inner)
        for array in arrays:
            # What all points read of it is not theirs to keep.
            for read in _reads_of(draft, array, ids):
                if read.names.isdisjoint(points):
                    draft.call(add_prefetch, str(read), sweep, within=within)
            draft.call(buffer_array, array, sweep, within=within, default_tag="unr")

    def small_tables(self) -> dict[str, int]:
        """The arrays that many atomic additions scatter into, like histograms, with their sizes."""
        region, survey = self.region, self.region.survey
        scatters = (s for s in region.sites if s.writes and s.statement.update == "add")
        arrays = (s.access.array for s in scatters if survey.is_contended(s.position, region.root))
        counts = {
            name: evaluate(survey.knl.named[name].element_count, survey.sizes) for name in arrays
        }
        cells = {name: power_of_two(count, _THREADS, 1 << 30) for name, count in counts.items()}
        fits = sum(cells.values()) * max(region.cell_size, 8) <= self.machine.local_bytes * 2 // 3
        is_busy = region.work >= 4 * self.machine.multiprocessors * sum(cells.values())
        return cells if fits and is_busy and not (region.below or self.in_one_block) else {}

    def threads_with_caches(self, tables: dict[str, int], draft: Draft) -> None:
        """Only as many blocks as run at once share the points, so each has much to gather."""
        band = self.region.by_contiguity(self.region.band)
        draft.comment(f"Each block gathers its updates of {', '.join(tables)} in local memory.")
        threads = draft.choose("threads", min(2 * _THREADS, self.machine.block_threads), 256)
        block, thread = (
            Part("block", self.full // threads // 2, "g.0"),
            Part("thread", threads, "l.0"),
        )
        if band[1:] and self.region.survey.extents[band[0]] >= block.length:
            draft.cut(band[0], "step", block)
            draft.cut(band[-1], "step", thread)
        else:
            draft.cut(band[-1], "step", block, Part("round", 2, "unr"), thread)
        for array, cells in tables.items():
            draft.call(cache_updates, array, cells)

    def _column_loops(self) -> list[str]:
        """For each nest below the band, the longest of the loops around all of it."""
        length = self.region.survey.extents.__getitem__
        return list(dict.fromkeys(max(_chain(node), key=length) for node in self.region.below))

    def has_columns(self) -> bool:
        """Whether below the band there are only free loops, some of them long."""
        survey, inames = self.region.survey, self._column_loops()
        is_known = all(survey.lengths[iname] is not None for iname in self._inner_inames())
        is_long = any(survey.extents[iname] >= 2 * _ROUNDS for iname in inames)
        return is_known and is_long and not (self.region.has_steps() or self.in_one_block)

    def _strip(self, draft: Draft, fast: str, lanes: int, length: int) -> int:
        """How many threads lie across the columns. Narrow strips give more blocks."""
        region, survey = self.region, self.region.survey
        vectors = survey.extents[fast] / lanes
        across = widest = power_of_two(vectors, 1, WARP)
        others = survey.points(region.band) // survey.extents[fast]
        wanted, least = 0.9 * self.machine.multiprocessors / others, _SECTOR_BYTES
        if is_large := region.bytes_moved > _L2_BYTES:
            # Memory, unlike the cache, is read in pairs of sectors, which strips should not share.
            least *= 4 if survey.extents[fast] * region.itemsize % (2 * least) else 2
        while ceil(vectors / across) < wanted and across * length > 2 * _ROUNDS * _THREADS:
            if across * lanes * region.itemsize <= least:
                return draft.choose("tile", widest if is_large else across)  # Pieces will do it.
            across //= 2
        return draft.choose("tile", across)

    def threads_along_columns(self, draft: Draft) -> None:
        """Neighbouring threads take neighbouring points, and a few rows of them share the rest."""
        region, survey = self.region, self.region.survey
        inames, (*band, fast) = self._column_loops(), region.by_contiguity(region.band)
        draft.comment(f"Threads lie along {fast}, and rows of them share {', '.join(inames)}.")
        length, points = max(survey.extents[i] for i in inames), survey.points(region.band)
        is_wide = survey.extents[fast] >= 4 * WARP and points * length >= 64 * self.full
        is_wide = (is_wide and not inames[1:]) or "vector" in draft.given
        lanes = self._lanes(draft, [fast]) if is_wide else 1
        across = self._strip(draft, fast, lanes, length)
        # With fewer columns under way, each stays in the cache from one pass to the next.
        wanted = length if inames[1:] else self.full * lanes / (2 * points)
        most = self.machine.block_threads if lanes == 1 else _THREADS << (across < WARP)
        group = power_of_two(min(wanted, length / (2 * _ROUNDS)), 1, most // across)
        group = draft.choose("group", group, 1, 4, 16)
        threads = max(self._block_threads(draft, points * group / lanes), across * group)
        across = power_of_two(survey.extents[fast] / lanes, 1, threads // group)
        is_deep = lanes == 1 and length >= 16 * _ROUNDS * group
        rounds = draft.choose("unroll", _ROUNDS << is_deep, 1, _ROUNDS, 2 * _ROUNDS)
        pieces = self._pieces(draft, inames, ceil(points / lanes) * group, threads, rounds * group)
        parts = Part("thread", across, "l.0"), Part("lane", lanes, "vec")
        blocks = [draft.cut(fast, "block", *parts)["block"]]
        for iname in inames:
            shares = Part("piece", pieces, "g.2"), Part("round", rounds, "unr")
            draft.cut(iname, "step", *shares, Part("thread", group, "l.1"))
        if band:
            rows = min(threads // (across * group), 64 if group > 1 else threads)
            down = Part("thread", rows, "l.2" if group > 1 else "l.1")
            band[-1] = draft.cut(band[-1], "block", down)["block"]
        self._unroll_below(draft)
        self._blocks(draft, [draft.join(band), *blocks] if band and pieces > 1 else band + blocks)

    def threads_along_outermost(self, draft: Draft) -> None:
        """The least that is parallel, for a region that allows nothing more."""
        loops = draft.cut(self.region.band[0], "block", Part("thread", 2 * WARP, "l.0"))
        self._blocks(draft, [loops["block"]])

    def wants_rows(self) -> bool:
        """Whether threads should share the loops below the band."""
        region, survey = self.region, self.region.survey
        if not (inames := region.row_loops()):
            return False
        points, length = survey.points(region.band), max(survey.extents[i] for i in inames)
        if self.in_one_block and region.band:
            return length > 4 * points
        is_alone = points < 4 * WARP and (points == 1 or not self.has_columns())
        return is_alone or (region.runs_along_rows() and not self._scatters_only_rows(inames))

    def _scatters_only_rows(self, inames: Sequence[str]) -> bool:
        """Whether threads along these loops would read far apart, and those along the band not."""
        region, survey = self.region, self.region.survey
        fast = region.by_contiguity(region.band)[-1]
        inner = [site for site in region.sites if not site.access.names.isdisjoint(inames)]
        is_scattered = any(survey.stride(site, i) >= 8 for site in inner for i in inames)
        is_near = all(survey.stride(site, fast) <= 1 for site in inner)
        return is_scattered and is_near and survey.extents[fast] >= 8

    def _is_on_chip(self, array: str) -> bool:
        variable = self.region.survey.knl.named[array]
        count = variable.element_count
        is_small = not count.terms and count.const * self.region.cell_size <= _TILE_BYTES
        return isinstance(variable, UserTemporary) and is_small

    def _row_loops(self, nodes: Sequence[NestLoop]) -> Iterator[str]:
        """In local memory any order is quick, and an outer loop needs the fewest barriers."""
        region, survey = self.region, self.region.survey
        for node in nodes:
            iname, arrays = node.loop.iname, {s.access.array for s in survey.sites_in(node)}
            if survey.freedom[iname] == Freedom.SEQUENTIAL:
                yield from self._row_loops(inner_loops(node))
            elif arrays and all(map(self._is_on_chip, arrays)) and not region.is_short(iname):
                yield iname
            else:
                yield from region.row_loops([node])

    def _group(self, draft: Draft, inames: Sequence[str], lanes: int) -> int:
        """How many threads share a row."""
        region, survey, most = self.region, self.region.survey, self.machine.block_threads
        length = max(survey.extents[iname] for iname in inames)
        vectors, points = ceil(length / lanes), survey.points(region.band)
        if self.in_one_block:
            return power_of_two(vectors, WARP, most)
        if region.band and any(survey.lengths[iname] is None for iname in inames):
            return draft.choose("group", power_of_two(length / 6, 1, WARP), 1, 4, 8, WARP)
        if region.has_steps():
            # Steps that wait for each other are over soonest with one element for each thread.
            group = power_of_two(length, power_of_two(length, 2, 8), min(2 * _THREADS, most))
        else:
            each = max(_MOST_ROUNDS, _LONG_ROUNDS // lanes)
            # With fewer rows under way, each stays in the cache from one pass to the next.
            usual = power_of_two(ceil(vectors / each), 1, most if inames[1:] else _THREADS)
            # A single warp needs no barriers.
            usual = WARP if usual == 2 * WARP and lanes < _ROUNDS else usual
            filling = power_of_two(min(self.full / (2 * points), vectors), 1, most)
            group = max(usual, filling, power_of_two(vectors / 4, 1, 8))
        return draft.choose("group", group, *(n for n in (8, WARP, 128, 512) if n < length))

    def threads_along_rows(self, draft: Draft) -> None:
        """A group of threads for each point of the band, which share the loops below it."""
        region, survey = self.region, self.region.survey
        inames = list(dict.fromkeys(self._row_loops(region.below)))
        band = region.by_contiguity(region.band)
        draft.comment(f"A group of threads shares {', '.join(inames)}.")
        length = max(survey.extents[iname] for iname in inames)
        lanes = 1 if region.has_steps() and length < 4 * WARP else self._lanes(draft, inames)
        group = self._group(draft, inames, lanes)
        if "threads" in draft.given:
            group = min(group, draft.given["threads"])
        # Only in a whole step do the loads overlap.
        rounds = max(length // (group * lanes), 1)
        if rounds > _MOST_ROUNDS:
            rounds = _ROUNDS if lanes > 1 else min(rounds, 2 * _ROUNDS)
        is_plain = not region.has_steps() and None not in map(survey.lengths.get, inames)
        rounds = draft.choose("unroll", rounds, 1, 2) if is_plain and not self.in_one_block else 1
        parts = [
            # Each round gets partial results of its own, unless they would be too many.
            Part("round", rounds, "ilp" if lanes <= _ROUNDS else "unr"),
            Part("thread", group, "l.0"),
            Part("lane", lanes, "vec"),
        ]
        threads = survey.points(band) * group
        down, outer = 1, self._loop_around(inames)
        if outer:
            down = power_of_two(
                min(self.full / threads, survey.extents[outer]), 1, _THREADS // group or 1
            )
            # Pieces take two more launches, which a few dozen steps do not earn.
            is_long = survey.extents[outer] > 64 * down
            pieces = (
                self._pieces(draft, [outer], threads * down, group * down, down) if is_long else 1
            )
            draft.cut(outer, "step", Part("piece", pieces, "g.0"), Part("thread", down, "l.1"))
        else:
            pieces = self._pieces(draft, inames, threads, group, ceil(rounds / 2) * group * lanes)
            short = length / (_LONG_ROUNDS * group * lanes)
            if is_plain and group >= _THREADS and 1 < pieces <= short and not draft.given:
                # Many blocks, each with all its loads unrolled, stream faster than a few loops.
                pieces = power_of_two(short, pieces, _LONG_ROUNDS * pieces)
                parts[0] = Part("round", _LONG_ROUNDS, "unr")
            parts.insert(0, Part("piece", pieces, "g.0"))
        for iname in inames:
            if survey.fixed_length(iname) == group == prod(part.length for part in parts):
                draft.tag({iname: "l.0"})
            elif region.has_steps() and survey.fixed_length(iname) <= group:
                # Each step would pay for the bounds of a loop that runs once.
                draft.tag({draft.cut(iname, "step", *parts)["step"]: "unr"})
            else:
                draft.cut(iname, "step", *parts)
        self._spread_banks(draft, inames)
        if down == 1 and (group == 1 or not self.in_one_block):
            # Rows that share a block share its local memory, and wait at each other's barriers.
            threads = self._block_threads(draft, survey.points(band) * group)
            band = self._stack_rows(draft, band, group, WARP if region.has_steps() else threads)
        self._blocks(draft, band, first_axis=int(pieces > 1))

    def _stack_rows(self, draft: Draft, band: list[str], group: int, threads: int) -> list[str]:
        """Fill a block with the groups of the band's last loops. Returns the other loops."""
        band, blocks, spare = list(band), list[str](), threads // group
        for tag in ("l.0", "l.1", "l.2")[group > 1 :]:
            if band and spare > 1:
                count = min(spare, _MOST_PLANES) if tag == "l.2" else spare
                if band[1:]:
                    count = power_of_two(self.region.survey.extents[band[-1]], 2, count)
                blocks.insert(0, draft.cut(band.pop(), "block", Part("row", count, tag))["block"])
                spare //= count
        return band + blocks

    def threads_holding_rows(self, arrays: list[str], draft: Draft) -> None:
        """`threads_along_rows`, where each thread reads its part of the arrays only once."""
        region, inames = self.region, self.region.row_loops()
        draft.comment(f"A group of threads shares {', '.join(inames)}.")
        lanes, length = self._lanes(draft, inames), region.survey.extents[inames[0]]
        wanted = ceil(length * len(arrays) * region.itemsize / _HELD_BYTES)
        # Two blocks on a multiprocessor overlap one's loads with the other's arithmetic.
        most = self.machine.block_threads // (2 if wanted <= self.machine.block_threads else 1)
        group = power_of_two(wanted, 4 if length > 4 * lanes else 2, most)
        group = draft.choose("group", group, max(group // 2, 2))
        rounds = Part("round", ceil(length / (group * lanes)), "unr")
        if rounds.length * lanes > _HELD_BYTES:
            raise TransformError(f"{group} threads cannot hold a row of {length} elements.")
        parts = rounds, Part("thread", group, "l.0"), Part("lane", lanes, "vec")
        hold_rows(draft, inames, arrays, *parts)
        band, threads = region.by_contiguity(region.band), draft.choose("threads", 4 * WARP, 256)
        self._blocks(draft, self._stack_rows(draft, band, group, threads))

    def _loop_around(self, inames: Sequence[str]) -> str | None:
        """A long loop of the one reduction that threads share along `inames`, if it has another."""
        region, survey = self.region, self.region.survey
        if region.below[1:] or self.in_one_block:
            return None
        others = [
            iname
            for iname in _chain(region.below[0])
            if iname not in inames and survey.lengths[iname] is not None
            if survey.freedom[iname] == Freedom.REDUCTION and not survey.keeps_order(iname)
        ]
        least = max(survey.points(inames[:1]) / 64, _ROUNDS)
        long = (iname for iname in others if survey.extents[iname] > least)
        return max(long, key=survey.extents.__getitem__, default=None)

    def _spread_banks(self, draft: Draft, inames: Sequence[str]) -> None:
        """Pad the local arrays that threads go down, and unroll the loops that fill them."""
        survey, padded, unrolled = self.region.survey, set(), set()
        for site in (site for site in self.region.sites if self._is_on_chip(site.access.array)):
            if any(
                survey.stride(site, iname) % 2 == 0 < survey.stride(site, iname) for iname in inames
            ):
                padded.add(site.access.array)
            plain = {part.name for part in site.access.index if isinstance(part, Var)}
            if not all(map(self._is_on_chip, site.statement.reads | {site.statement.target.array})):
                unrolled |= {
                    i for i in plain - {*inames} if survey.freedom.get(i) == Freedom.PARALLEL
                }
        for array in sorted(padded):
            draft.call(pad_array, array, 1)
        inner = self._inner_inames()
        draft.tag({i: "unr" for i in inner if i in unrolled and survey.fixed_length(i) <= WARP})

    def scan_in_tiles(self, iname: str, draft: Draft) -> None:
        """A block for each row if there are many, and else a block for each tile of a row."""
        survey, others = self.region.survey, [i for i in self.region.band if i != iname]
        draft.comment(f"The reduction that grows with {iname} is a scan.")
        length = survey.extents[iname]
        threads = draft.choose("threads", power_of_two(length / 8, WARP, 256), 128, 256)
        most = 15 if self.region.cell_size <= 4 else 7
        each = draft.choose("unroll", min(-(-length // threads) | 1, most), 7, 15)
        over_grid = survey.points(others) < 512 and length > 4 * threads * each
        tag = "g.0" if over_grid else None
        draft.call(parallel_scan, iname, threads=threads, per_thread=each, outer_tag=tag)
        self._blocks(draft, others, first_axis=int(over_grid))

    def transposed_tiles(self, written: str, read: str, arrays: list[str], draft: Draft) -> None:
        """Read along one loop into local memory, and write along the other."""
        draft.comment(f"Tiles are read along {read} and written along {written}.")
        side = draft.choose("tile", 64 if self.region.cell_size * len(arrays) <= 4 else 32, 32, 64)
        down = draft.choose("threads", 256, 128, 512) // WARP
        across = draft.cut(
            written, "block", Part("round", side // WARP, "unr"), Part("thread", WARP, "l.0")
        )
        along = draft.cut(
            read, "block", Part("round", side // down, "unr"), Part("thread", down, "l.1")
        )
        blocks = [along.pop("block"), across.pop("block")]
        others = [iname for iname in self.region.band if iname not in (written, read)]
        draft.order([*others, *blocks, *along.values(), *across.values()])
        sweep = ",".join([*along.values(), *across.values()])
        for array in arrays[: _TILE_BYTES // (side * side * self.region.cell_size) or 1]:
            for tile in draft.stage(array, sweep, "tile"):
                draft.call(pad_array, tile, 1)
        self._blocks(draft, [*others, *blocks])
