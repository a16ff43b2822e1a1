"""Scans: a triangular reduction in linear time, in one thread, one block or the whole grid."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from kernelgen import limits
from kernelgen.errors import TransformError
from kernelgen.ir.affine import Affine, Constraints, constant, variable, within, within_shape
from kernelgen.ir.expr import Access, Expr
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.reducers import is_ordered
from kernelgen.ir.schedule import Rewrite
from kernelgen.ir.statement import (
    AFTER_ALL,
    Coordinate,
    Loop,
    Origin,
    Statement,
    Update,
    stretch_in_loops,
)
from kernelgen.ir.tags import BLOCK_AXES
from kernelgen.ir.unfold import with_rules_expanded
from kernelgen.transforms.lookup import checked_tag, find_iname, new_name, whole_number
from kernelgen.transforms.motion import without_unread
from kernelgen.transforms.prefixes import Scan, ScanBuilder, element, scans_along
from kernelgen.transforms.reindex import hoist_loops, reindex_loops

_PEERS = 4
"""How many totals a thread combines between two barriers."""
_MOST_PER_THREAD = 256


def sequential_scan(knl: Kernel, iname: str) -> Kernel:
    """Keep a running total of each reduction whose range grows by one term with the loop `iname`.

    Where the range shrinks instead, as for `j >= i`, the loop is reversed as `<iname>_back`.

    >>> knl = kg.make_kernel("{[i,j]: 0<=i<n and 0<=j<=i}", "s[i] = sum(j, a[j])")
    >>> print(knl)
    kernel kernel(a[n], s[n], n)
      for i in range(n):
        sum_j = 0
        for j in range(i + 1):
          sum_j += a[j]
        s[i] = sum_j
    >>> print(kg.sequential_scan(knl, "i"))
    kernel kernel(a[n], s[n], n)
      if n >= 1: sum_j_running = 0
      for i in range(n):
        sum_j_term = 0
        sum_j_term += a[i]
        sum_j_running += sum_j_term
        sum_j_so_far = sum_j_running
        sum_j = 0
        sum_j += sum_j_so_far
        s[i] = sum_j
    """
    knl, scans = _find_scans(knl, iname)
    name = scans[0].iname
    if scans[0].direction < 0:
        name = new_name(knl, None, f"{name}_back")
        knl = _count_from_origin(knl, scans, variable(name), [name], ())
    for scan in scans:
        builder = ScanBuilder(knl, scan)
        start = _start(knl, scan)
        total = builder.partial(builder.outside, "running")
        builder.assign(builder.outside, total, builder.head())
        before = builder.taken()
        time = (*builder.outside.time, AFTER_ALL, Coordinate(name, variable(name)))
        step = replace(start, time=time, promises=())
        iteration = variable(name) if scan.direction > 0 else scan.at(variable(name))
        builder.absorb(step, total, builder.terms(step, step, iteration))
        result = builder.partial(step, "so_far")
        builder.assign(step, result, total)
        knl = _splice_in(builder, start.loops_through(name), before, result)
    return knl


def parallel_scan(
    knl: Kernel,
    iname: str,
    *,
    threads: int = 256,
    per_thread: int = 15,
    outer_tag: str | None = "g.0",
) -> Kernel:
    """Compute the scans along `iname` in tiles, of `per_thread` terms for each of `threads`.

    With a block axis as `outer_tag`, one launch sums each tile, one scans these sums, and one scans
    the tiles. With None, a single block takes the tiles in turn, which suits many short rows. The
    loop becomes `_tile`, `_round` and `_thread`. An odd `per_thread` avoids bank conflicts.

    >>> knl = kg.make_kernel("{[i,j]: 0<=i<n and 0<=j<=i}", "s[i] = sum(j, a[j])")
    >>> knl = kg.add_dtypes(knl, {"a": "float32"})
    >>> kg.count(knl).bytes(n=10**6)
    2000006000000
    >>> kg.count(kg.parallel_scan(knl, "i")).bytes(n=10**6)
    12000000
    """
    knl, scans = _find_scans(knl, iname)
    threads, per_thread = whole_number(threads, "threads"), whole_number(per_thread, "per_thread")
    if threads > limits.THREADS_PER_BLOCK or per_thread > _MOST_PER_THREAD:
        raise TransformError(
            f"a scan takes at most {limits.THREADS_PER_BLOCK} threads, and {_MOST_PER_THREAD} "
            "terms for each."
        )
    if (tag := checked_tag(outer_tag)) not in (None, *BLOCK_AXES):
        raise TransformError(f"the outer_tag of a scan is a block axis or None, not '{tag}'.")
    reads_data = any(scan.first.reads_data or scan.length.reads_data for scan in scans)
    if tag and (reads_data or any(scan.length.names - knl.sizes for scan in scans)):
        raise TransformError(
            f"a scan over the grid needs a length that only depends on the sizes. Pass "
            f"outer_tag=None, for one block a row.\n{scans[0].start.line}"
        )
    namer = knl.namer()
    parts = ("tile", "round", "thread", "item", "peer", "pass")
    tiling = _Tiling(threads, per_thread, *(namer.name(f"{scans[0].iname}_{p}") for p in parts))
    inames = [tiling.tile, tiling.round, tiling.thread]
    ends = within_shape(map(variable, inames[1:]), (per_thread, threads))
    for scan in scans:
        knl = knl.with_statements(
            hoist_loops(s, scan.batch) if _in_loop_of(scan, s) else s for s in knl.statements
        )
    knl = _count_from_origin(knl, scans, tiling.position(tiling.tile), inames, ends)
    knl = knl.with_tags({tiling.tile: tag, tiling.round: "ilp", tiling.thread: "l.0"})
    for scan in scans:
        builder = _TileScan(knl, scan, tiling)
        knl = builder.over_grid() if tag else builder.in_one_block()
    return knl.with_tags({tiling.item: "unr", tiling.peer: "unr"})


def _find_scans(knl: Kernel, iname: str) -> tuple[Kernel, list[Scan]]:
    knl, iname = find_iname(knl, iname)
    if knl.inames_in_rules:
        knl = with_rules_expanded(knl)
    scans = scans_along(knl, iname)
    for scan in scans:
        if (scan.direction, scan.first) != (scans[0].direction, scans[0].first):
            raise TransformError(
                f"the scans along '{iname}' start at different ends. Give one its own loop, "
                f"with duplicate_inames.\n{scan.start.line}"
            )
    return knl, scans


def _in_loop_of(scan: Scan, statement: Statement) -> bool:
    return scan.start.loops[scan.start.inames.index(scan.iname)] in statement.loops


def _count_from_origin(
    knl: Kernel, scans: list[Scan], position: Affine, inames: list[str], ends: Constraints
) -> Kernel:
    """Trade the scans' loop for `inames`, which count `position` steps from its origin."""
    value = {scans[0].iname: scans[0].at(position)}
    return reindex_loops(knl, value, inames, ends, lambda s: any(_in_loop_of(x, s) for x in scans))


def _start(knl: Kernel, scan: Scan) -> Statement:
    return knl.writers_of(scan.start.target.array)[0]


def _splice_in(
    builder: ScanBuilder,
    loops: tuple[Loop, ...],
    before: Sequence[Statement],
    result: Access,
    late: str | None = None,
) -> Kernel:
    """The kernel in which the reduction only takes `result`, from the builder's statements.

    `before` goes ahead of the scanned `loops`; its second launch is in the loop `late`.
    """
    knl, scan = builder.knl, builder.scan
    start = _start(knl, scan)
    statements = [s for s in knl.statements if s is start or s.target.array != start.target.array]
    position = statements.index(start)
    first, _ = stretch_in_loops(statements, position, loops)
    # Terms that the loop itself produces cannot be summed ahead of it.
    produced = {s.target.array for s in statements[first:position]}
    if knl.tags.get(loops[-1].iname) and any(s.reads & produced for s in before):
        first = position
    take = replace(start, value=result, effect=Update(scan.update), time=(*start.time[:-1], 1))
    made = _with_origins([*before, *builder.taken(), start, take])
    before = made[: len(before)]
    statements[position : position + 1] = made[len(before) :]
    # The first launches of several scans come together, and then their second ones.
    early = [s for s in before if late not in s.inames]
    statements[first:first] = before[len(early) :]
    while first and late in statements[first - 1].inames:
        first -= 1
    statements[first:first] = early
    scanned = knl.with_statements(statements).with_variables(*builder.temporaries)
    scanned = without_unread(scanned, scan.absorbed)
    kept = scanned.written - {start.target.array}
    rewrite = Rewrite(tuple(s for s in knl.statements if s.target.array not in kept), made)
    return scanned.with_schedule(rewrites=(*knl.schedule.rewrites, rewrite))


def _with_origins(statements: Sequence[Statement]) -> tuple[Statement, ...]:
    return tuple(
        replace(statement, origin=Origin(number, tuple(map(variable, statement.inames))))
        for number, statement in enumerate(statements)
    )


def _where(place: Statement, constraint: Affine) -> Statement:
    return replace(place, domain=(*place.domain, constraint))


@dataclass(frozen=True)
class _Tiling:
    """The shape of a tile, and the names of the loops over it."""

    threads: int
    per_thread: int
    tile: str
    round: str
    """In one round, neighbouring threads load or store neighbouring terms."""
    thread: str
    item: str
    """A thread's items are consecutive terms."""
    peer: str
    passes: str
    """Over the tiles of the tiles' totals."""

    @property
    def size(self) -> int:
        return self.threads * self.per_thread

    @property
    def own_cell(self) -> Affine:
        return self.per_thread * variable(self.thread) + variable(self.item)

    def cell(self, rounds: str | None = None) -> Affine:
        return self.threads * variable(rounds or self.round) + variable(self.thread)

    def position(self, tile: str, rounds: str | None = None) -> Affine:
        return self.size * variable(tile) + self.cell(rounds)

    def count(self, length: Affine) -> Affine:
        return (length + self.size - 1) // self.size


class _TileScan(ScanBuilder):
    def __init__(self, knl: Kernel, scan: Scan, tiling: _Tiling) -> None:
        super().__init__(knl, scan)
        self.namer.taken.update((tiling.item, tiling.peer, tiling.passes))
        self.tiling, self._loops = tiling, _start(knl, scan).loops_through(tiling.tile)

    def in_one_block(self) -> Kernel:
        carry = self.partial(self.outside, "carry")
        self.assign(self.outside, carry, self.head())
        before, tile = self.taken(), self._in_tile()
        cells = self._scan_tile(tile, self._load_terms, carry)
        self.assign(tile, carry, element(cells, constant(self.tiling.size - 1)))
        return _splice_in(self, self._loops, before, element(cells, self.tiling.cell()))

    def over_grid(self) -> Kernel:
        count = self.tiling.count(self.scan.length)
        offsets = self._offsets(self._totals(count), count)
        before, tile = self.taken(), self._in_tile()
        # A launch starts as late as it can. Reading this first keeps all the tile's work in one.
        offset = self.partial(tile, "offset")
        self.assign(tile, offset, element(offsets, variable(self.tiling.tile)))
        cells = self._scan_tile(tile, self._load_terms, offset)
        result = element(cells, self.tiling.cell())
        return _splice_in(self, self._loops, before, result, late=self.tiling.passes)

    def _in_tile(self) -> Statement:
        scan, size = self.scan, self.tiling.size
        first = scan.direction * (scan.first - scan.origin)
        ends = within(size * variable(self.tiling.tile), first - size + 1, first + scan.length)
        return self.entered(self.outside, self._loops[-1], tuple(c.tightened() for c in ends))

    def _across(self, place: Statement, rounds: str | None = None) -> Statement:
        """The place within the loops over a tile's terms."""
        place = self.inside(place, rounds or self.tiling.round, self.tiling.per_thread)
        return self.inside(place, self.tiling.thread, self.tiling.threads)

    def _load_terms(self, place: Statement, cell: Access) -> None:
        iteration = self.scan.at(self.tiling.position(self.tiling.tile))
        self.assign(place, cell, self.terms(place, place, iteration))

    def _totals(self, count: Affine) -> Access:
        """The total of the terms before the first tile, and then that of each tile."""
        tiling = self.tiling
        totals = self.partial(self.outside, "totals", count + 1)
        self.assign(self.outside, element(totals, constant(0)), self.head())
        tile = self.inside(self.outside, tiling.tile, count)
        if is_ordered(self.scan.update):
            threads = self.inside(tile, tiling.thread, tiling.threads)
            inner = self.inside(threads, tiling.item, tiling.per_thread)
            cell = tiling.own_cell if self.scan.direction > 0 else tiling.size - 1 - tiling.own_cell
            position = tiling.size * variable(tiling.tile) + cell
        else:
            inner = self._across(tile, tiling.item)
            position = tiling.position(tiling.tile, tiling.item)
        total = self.terms(tile, inner, self.scan.at(position))
        self.assign(tile, element(totals, variable(tiling.tile) + 1), total)
        return totals

    def _offsets(self, totals: Access, count: Affine) -> Access:
        """The running totals of the first `count` of `totals`, computed by one block."""
        tiling, at = self.tiling, self.tiling.position(self.tiling.passes)
        offsets = self.partial(self.outside, "offsets", count)
        carry = self.partial(self.outside, "carry")
        one_pass = self.inside(self.outside, tiling.passes, tiling.count(count))

        def load(place: Statement, cell: Access) -> None:
            self.assign(place, cell)
            self.absorb(_where(place, count - 1 - at), cell, element(totals, at))

        # Started ahead of the loop, it would belong to the launch before.
        self.assign(_where(one_pass, -variable(tiling.passes)), carry)
        cells = self._scan_tile(one_pass, load, carry)
        store = _where(self._across(one_pass), count - 1 - at)
        self.assign(store, element(offsets, at), element(cells, tiling.cell()))
        self.assign(one_pass, carry, element(cells, constant(tiling.size - 1)))
        return offsets

    def _scan_tile(
        self, tile: Statement, load: Callable[[Statement, Access], None], offset: Expr
    ) -> Access:
        """An array of the running totals, from `offset`, of what `load` puts in each cell."""
        tiling, thread = self.tiling, variable(self.tiling.thread)
        cells = self.partial(tile, "tile", constant(tiling.size))
        load(self._across(tile), element(cells, tiling.cell()))
        item = element(cells, tiling.own_cell)

        def each_thread() -> Statement:
            return self.inside(tile, tiling.thread, tiling.threads)

        place = each_thread()
        total = self.partial(place, "own")
        self.assign(place, total)
        self.absorb(self.inside(place, tiling.item, tiling.per_thread), total, item)
        # With each exchange, a total covers `_PEERS` times as many of the threads before its own.
        reach = 1
        while reach == 1 or reach < tiling.threads:
            shared = self.partial(tile, "threads", constant(tiling.threads))
            self.assign(place, element(shared, thread), total)
            place = each_thread()
            # Earlier terms come first, since the update may not commute.
            self.assign(place, total, offset if reach * _PEERS >= tiling.threads else None)
            peer = thread - reach * (_PEERS - 1 - variable(tiling.peer)) - int(reach == 1)
            peers = _where(self.inside(place, tiling.peer, _PEERS), peer)
            self.absorb(peers, total, element(shared, peer))
            reach *= _PEERS
        items = self.inside(place, tiling.item, tiling.per_thread)
        self.absorb(items, total, item)
        self.assign(items, item, total)
        return cells
