"""Schedules for chains of products: on tensor cores, on a GPU's threads, and on a CPU's vectors."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from math import inf
from typing import NamedTuple

from kernelgen.analysis.products import as_copy
from kernelgen.errors import TransformError
from kernelgen.ir.affine import Affine, constant
from kernelgen.ir.dtypes import HALVES, itemsize
from kernelgen.ir.expr import Access, Rule, Var, is_op, nodes_of
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.statement import Statement
from kernelgen.ir.variable import UserTemporary
from kernelgen.lower.machine import Machine
from kernelgen.schedule.chains import LONG_ROW, WIDEST, Chain, Span, chains_in, without_passes
from kernelgen.schedule.draft import Draft, Part, Recipe, any_of
from kernelgen.schedule.judge import Judge
from kernelgen.schedule.steps import replay
from kernelgen.transforms.data import precompute
from kernelgen.transforms.layout import pad_array, set_temporary_address_space, tag_array_axes
from kernelgen.transforms.loops import split_iname
from kernelgen.transforms.one_pass.closed_forms import BOUND
from kernelgen.transforms.one_pass.fuse_reductions import fuse_reductions
from kernelgen.transforms.pipeline import pipeline
from kernelgen.transforms.renaming import affine_map_inames, duplicate_inames
from kernelgen.transforms.swizzle import swizzle
from kernelgen.transforms.tensorize import tensorize

_ROWS_TO_FILL_A_GPU = 96 * 128
_CPU_ROWS = 96
"""So many share each tile of terms, which has to be copied for them."""
_WARPS_IN_TURN = 12
_SIDE = 16
"""Of a block of ordinary threads."""


class _Product(NamedTuple):
    """One of a pass. Its left factor is a rule in a score, and else the weights."""

    id: str
    left: Rule | Access
    right: Rule
    column: str
    depth: str
    steps: tuple[str, ...]
    """The loop over the tiles of a score's sum, if that may be long."""


def _product_of(statement: Statement) -> _Product:
    left, right = statement.value.args if is_op(statement.value, "multiply") else (None, None)
    if not (isinstance(left, Rule | Access) and isinstance(right, Rule)):
        raise TransformError(f"this sum is no plain product.\n{statement.line}")
    *steps, depth = (iname for iname in statement.inames if iname not in statement.target.names)
    column = statement.inames[-len(steps) - 2]
    return _Product(statement.id, left, right, column, depth, tuple(steps))


class _Pass:
    """Fuses a chain in tiles of `rows` by `tile`, and holds what that has made."""

    def __init__(
        self, draft: Draft, chain: Chain, rows: int, tile: int, multiple: int, **options: int
    ) -> None:
        spans = {**chain.widths, **chain.depths}
        lengths = {iname: _padded(span, multiple) for iname, span in spans.items()}
        across = {chain.row: [chain.group, rows] if chain.group else rows} | {
            i: n for i, n in lengths.items() if spans[i].extent != constant(n)
        }
        ids = {statement.id for statement in draft.knl.statements}
        draft.comment(f"One pass over tiles of {chain.iname}, which stores no scores.")
        draft.call(fuse_reductions, chain.iname, tile, across=across, **options)
        own = [statement for statement in draft.knl.statements if statement.id not in ids]
        last = next(s for s in reversed(own) if s.update and Rule in s.value.kinds)
        *self.blocks, self.step, self.row = last.inames[:-2]
        self.after = [s for s in own if self.row in s.inames and self.blocks[-1] not in s.inames]
        """In a pass of pieces: the statements that combine them."""
        own = [statement for statement in own if self.step in statement.inames]
        sums = [s for s in own if s.update and not isinstance(s.value, Access)]
        uses = nodes_of(Rule, *(s.value for s in own if not s.update))
        self.vectors = {use.name: use for use in uses if len(use.args) == 1}
        """The rules that give a number for each term."""
        self.products = list(map(_product_of, sums))
        self.columns = list(dict.fromkeys(product.column for product in self.products))
        self.arrays = list(dict.fromkeys(s.target.array for s in own if len(s.target.index) == 2))
        """The temporaries that have rows and columns."""
        self._row_block = self.blocks[chain.fusion.rows.index(chain.row)]
        slopes = {
            c.factor(self._row_block) * c.factor(self.step) < 0 and c.factor(self.step)
            for c in sums[0].domain
        }
        self._grows = any(slope < 0 for slope in slopes) and not any(slope > 0 for slope in slopes)

    def on_grid(self, draft: Draft, has_threads: bool) -> None:
        """A GPU starts the longest rows first, so that its last blocks are short."""
        self.blocks.sort(key=lambda iname: iname == self._row_block)
        if self._grows and has_threads:
            old, self.blocks[-1] = self._row_block, draft.name(f"{self._row_block}_back")
            draft.call(affine_map_inames, old, self.blocks[-1], f"{self.blocks[-1]} = -{old}")
        before = set(draft.knl.tags)
        draft.blocks(self.blocks, 0, flat=False)
        self.blocks = [iname for iname in draft.knl.tags if iname not in before]

    def stage(self, draft: Draft, rows: list[str]) -> tuple[list[str], list[str]]:
        """Returns the tiles that are filled once for a block, and those that change."""
        once, changing = list[str](), list[str]()
        users: dict[str, list[_Product]] = defaultdict(list)
        for product in self.products:
            for factor in (product.left, product.right):
                if isinstance(factor, Rule):
                    users[factor.name].append(product)
        for rule, products in users.items():
            name, first = draft.name(rule.replace("_padded", "_tile")), products[0]
            is_left = isinstance(first.left, Rule) and first.left.name == rule
            stays = is_left and not first.steps
            outer = self.blocks if stays else [*self.blocks, self.step, *first.steps]
            loops = (iname for each in products for iname in (each.column, each.depth))
            options = {"temporary_name": name, "precompute_outer_inames": ",".join(outer)}
            draft.call(precompute, rule, ",".join(dict.fromkeys([*rows, *loops])), **options)
            (once if stays else changing).append(name)
            self.arrays += [name] if is_left else []
        return once, changing

    def stage_vectors(self, draft: Draft, rows: list[str]) -> Iterator[str]:
        """Those whose rows are sure to start on 16 bytes, as asynchronous copies want."""
        for rule, use in self.vectors.items():
            read = as_copy(use.body).source
            if not (isinstance(read, Access) and read.index[-1] is Var(use.params[0])):
                continue
            array = draft.knl.named[read.array]
            *strides, last = (s * itemsize(array.dtype or "float32") for s in array.element_strides)
            if last.terms or last.const > 8 or any(stride % 16 != Affine() for stride in strides):
                continue
            name, outer = draft.name(rule.replace("_padded", "_tile")), [*self.blocks, self.step]
            options = {"temporary_name": name, "precompute_outer_inames": ",".join(outer)}
            draft.call(precompute, rule, ",".join([*rows, self.products[0].column]), **options)
            yield name


def _padded(span: Span, multiple: int) -> int:
    """The tile for a short loop. One that may be long takes several."""
    length = span.most if span.most and span.most <= WIDEST else min(span.typical or 128, 128)
    return -(-max(length, 1) // multiple) * multiple


def _total(spans: Iterable[Span], multiple: int) -> int:
    return sum(_padded(span, multiple) for span in spans)


def _row_lengths(chain: Chain, multiple: int) -> tuple[int, int]:
    """Of a row's factors in the scores, and of its results."""
    sums = (r.inames[0].strip(BOUND + "_") for r in chain.fusion.inner_reductions)
    results = (iname for total in chain.fusion.totals for iname in total.extents)
    return (
        _total((chain.depths[iname] for iname in sums), multiple),
        _total((chain.widths[iname] for iname in results), multiple),
    )


def _on_tensor_cores(instruction: str, chain: Chain, machine: Machine, draft: Draft) -> Recipe:
    by_groups, (depth, width) = instruction == "wgmma", _row_lengths(chain, 32)
    rows_each, scores = 64 if by_groups else 16, len(chain.fusion.inner_reductions)
    is_small = (chain.all_rows or inf) < _ROWS_TO_FILL_A_GPU or (chain.row_count or inf) <= 64
    # With short rows, two small blocks fit a multiprocessor, and cover each other's waits.
    is_small = is_small or not by_groups or depth + width <= 128
    rows = draft.choose("group", 64 if is_small else 128, 64, 128, 192)
    # A thread holds half as many registers as a row has results and scores.
    is_wide = by_groups and width + 128 * scores <= (256 if chain.fusion.maximum else 384)
    tile = draft.choose("tile", 128 if is_wide else 64, 64, 128)
    room = (machine.local_bytes - 1024) // 2 - rows * depth
    fetched = depth + _total(chain.other_columns, 32)
    # A tile that serves two products is held for long, so its ring needs more stages.
    is_deep = by_groups and fetched < depth + width and 4 * tile * (fetched + 8) <= room
    stages = draft.choose("stages", 4 if is_deep else 2, 2, 3)
    while tile > 16 and stages * tile * fetched > room:
        tile //= 2
    options: dict[str, int] = {"round_weights": True}
    if chain.group:
        # A warp takes the few rows, and blocks share their terms.
        rows, tile = -(-chain.group // rows_each) * rows_each, draft.choose("tile", 32, 32, 64)
        options["pieces"] = draft.choose("pieces", _pieces(chain, machine, tile), 4, 16)
    fused = _Pass(draft, chain, rows, tile, 32, **options)

    def recipe(draft: Draft) -> None:
        draft.comment("Tensor cores run the products, and all between them stays in registers.")
        if chain.group:
            _combine_pieces(draft, fused, chain.group, options["pieces"])
        fused.on_grid(draft, True)
        loops = [fused.row]
        if rows > rows_each:
            loops = list(draft.cut(fused.row, "group", Part("own", rows_each)).values())
            draft.tag({loops[0]: "l.2"})
        once, changing = fused.stage(draft, loops)
        for name in once:
            fill = next(s for s in draft.knl.statements if s.target.array == name)
            draft.call(split_iname, fill.inames[-1], 8, inner_tag="vec")
        draft.call(swizzle, ",".join(once + changing))
        changing += fused.stage_vectors(draft, loops)
        triples = (f"{loops[-1]},{each.column},{each.depth}" for each in fused.products)
        draft.call(tensorize, "; ".join(dict.fromkeys(triples)), instruction)
        fills = [s for s in draft.knl.statements if s.target.array in changing]
        boxes = [fill.target.array for fill in fills if by_groups and _is_box(fill)]
        sources = {name for fill in fills if fill.target.array in boxes for name in fill.reads}
        for name in sorted(sources.difference(draft.knl.spaces)):
            if isinstance(draft.knl.named[name], UserTemporary):
                draft.call(set_temporary_address_space, name, "global")
        for via, tiles in (("tma", boxes), ("async", [t for t in changing if t not in boxes])):
            if tiles:
                draft.call(pipeline, ",".join(tiles), stages, via=via)

    return recipe


def _combine_pieces(draft: Draft, fused: _Pass, rows: int, pieces: int) -> None:
    """A thread for each result, with the loads of several pieces under way together."""
    within = any_of({statement.id for statement in fused.after})
    for iname in dict.fromkeys(i for s in fused.after for i in s.inames if i not in fused.blocks):
        if iname != fused.row and iname not in fused.columns:
            draft.call(split_iname, iname, min(pieces, 16), inner_tag="unr")
            continue
        draft.call(duplicate_inames, iname, within, own := draft.name(f"{iname}_merged"))
        if iname == fused.row and rows > 4:
            own = draft.cut(own, "round", Part("thread", 4))["thread"]
        draft.tag({own: "l.1" if iname == fused.row else "l.0"})


def _pieces(chain: Chain, machine: Machine, tile: int) -> int:
    """Enough to give each multiprocessor many blocks, but each block a few tiles."""
    groups = max((chain.all_rows or 256) // (chain.group or 1), 1)
    wanted = -(-_WARPS_IN_TURN * machine.multiprocessors // groups)
    return max(min(wanted, (chain.terms or 4096) // (4 * tile), 64), 2)


def _row_to_a_block(chain: Chain, machine: Machine, draft: Draft) -> Recipe:
    threads, lanes = min(machine.block_threads, 256), 8
    ids, rounds = (
        {statement.id for statement in draft.knl.statements},
        draft.choose("unroll", 4, 2, 4),
    )
    draft.comment(f"One pass over tiles of {chain.iname}, so that each row is read once.")
    draft.call(fuse_reductions, chain.iname, rounds * threads * lanes)
    *rows, _, inner = next(s.inames for s in draft.knl.statements if s.update and s.id not in ids)

    def recipe(draft: Draft) -> None:
        parts = Part("thread", threads, "l.0"), Part("lane", lanes, "vec")
        draft.tag({draft.cut(inner, "round", *parts)["round"]: "ilp"})
        draft.blocks(rows, 0, flat=False)

    return recipe


def _is_box(fill: Statement) -> bool:
    """Whether TMA might make this copy. It knows no data, and no other layout than the array's."""
    element, edges = as_copy(fill.value)
    if not isinstance(element, Access) or any(c.reads_data for c in (*edges, *fill.domain)):
        return False
    return (
        all(s.is_index for s in element.index)
        and fill.target.index[-1].names <= element.index[-1].names
    )


def _on_threads(chain: Chain, machine: Machine, draft: Draft) -> Recipe:
    depth, width = _row_lengths(chain, _SIDE)
    size = _item_bytes(draft.knl)
    weights, room = len(chain.fusion.totals), min(machine.local_bytes, 100 << 10) // size
    shapes = ((64, 64), (64, 32), (32, 32), (32, 16), (16, 16))
    fitting = (
        (rows, tile)
        for rows, tile in shapes
        if (rows + tile) * (depth + 2) + tile * width + weights * rows * tile <= room
    )
    rows, tile = next(fitting, shapes[-1])
    fused = _Pass(draft, chain, rows, tile, _SIDE)

    def recipe(draft: Draft) -> None:
        draft.comment("Each thread holds a few rows and columns of each product.")
        fused.on_grid(draft, True)
        once, changing = fused.stage(draft, [fused.row])
        draft.call(pad_array, ",".join(once + changing), 1)
        for iname, tag in ((fused.row, "l.1"), *((column, "l.0") for column in fused.columns)):
            draft.call(split_iname, iname, _SIDE, outer_tag="ilp", inner_tag=tag)

    return recipe


def _on_vectors(chain: Chain, machine: Machine, draft: Draft) -> Recipe:
    """Vectors run down the rows, so that a row's maximum and sum need no work across lanes."""
    lanes, rows = machine.vector_bytes // _item_bytes(draft.knl), chain.row_count or 4 * _CPU_ROWS
    vectors = min(
        draft.choose("vector", 4 if machine.vector_bytes >= 64 else 2, 2, 4), -(-rows // lanes)
    )
    panels = draft.choose("group", max(min(_CPU_ROWS, rows // 4) // (vectors * lanes), 1), 1, 2, 4)
    unroll, tile = draft.choose("unroll", 6, 4, 6), draft.choose("tile", 48, 48, 96)
    fused = _Pass(draft, chain, panels * vectors * lanes, tile, 1)

    def recipe(draft: Draft) -> None:
        draft.comment("Each product keeps a few vectors of rows by a few columns in registers.")
        fused.on_grid(draft, False)
        fused.stage(draft, [fused.row])
        draft.call(tag_array_axes, ",".join(fused.arrays), "N0,N1")
        parts = Part("vector", vectors, "ilp"), Part("lane", lanes, "vec")
        vector = draft.cut(fused.row, "panel", *parts).get("vector")
        for product in fused.products:
            outer, inner = (draft.name(f"{product.column}_{role}") for role in ("step", "own"))
            options = {"outer_iname": outer, "inner_iname": inner, "within": f"id:{product.id}"}
            draft.call(split_iname, product.column, unroll, inner_tag="ilp", **options)
            if vector:
                # With the vectors innermost, a compiler holds them and loads each scalar once.
                draft.order([outer, inner, vector])

    return recipe


def _item_bytes(knl: Kernel) -> int:
    return 8 if any(arg.dtype == "float64" for arg in knl.args) else 4


def _ways(knl: Kernel, chain: Chain, machine: Machine) -> Iterator[Callable[..., Recipe]]:
    """Each fuses a chain in a draft, and returns the recipe for the pass."""
    read = (e.arrays for total in chain.fusion.totals for e, _ in total.columns)
    is_narrow = any(
        knl.named[name].dtype in (*HALVES, "int8", "uint8") for names in read for name in names
    )
    if not chain.widths:
        is_long = (chain.terms or 0) >= LONG_ROW and (
            chain.all_rows or 0
        ) >= machine.multiprocessors
        yield from [_row_to_a_block] if is_long and machine.has_threads else []
        return
    if is_narrow and machine.capability == 90 and not chain.group:
        yield partial(_on_tensor_cores, "wgmma")
    if is_narrow and machine.capability >= 80:
        yield partial(_on_tensor_cores, "mma")
    if not chain.group:
        yield _on_threads if machine.has_threads else _on_vectors


def with_chains_fused(
    start: Draft, judge: Judge, schedule: Callable[[Kernel], Draft]
) -> Draft | None:
    """The whole schedule, if the kernel has chains. `schedule` gives that of its other nests."""
    if not (first := next(chains_in(start.knl, judge.sizes), None)):
        return None

    def is_alike(chain: Chain) -> bool:
        return (bool(chain.widths), bool(chain.group)) == (bool(first.widths), bool(first.group))

    def apply(way: Callable[..., Recipe], draft: Draft) -> None:
        recipes = [way(first, judge.machine, draft)]
        while chain := next(filter(is_alike, chains_in(draft.knl, judge.sizes)), None):
            recipes.append(way(chain, judge.machine, draft))
        if rest := without_passes(draft.knl):
            other = schedule(rest)
            # Its steps take the arrays that it shares with the passes for arguments.
            for arg in rest.args if judge.machine.has_threads else ():
                if isinstance(draft.knl.named.get(arg.name), UserTemporary) and arg.shape:
                    draft.call(set_temporary_address_space, arg.name, "global")
            draft.knl, draft.lines = replay(draft.knl, other.steps), draft.lines + other.lines
        for recipe in recipes:
            recipe(draft)

    ways = _ways(start.knl, first, judge.machine)
    return next(filter(None, (judge.attempt(start, partial(apply, way)) for way in ways)), None)
