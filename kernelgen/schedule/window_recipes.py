"""Products over a sliding window, like convolutions: a block keeps its pixels and their halo.

Each pixel is then fetched once for all the places of the window, and not once for each.
"""

from collections.abc import Mapping, Sequence
from math import ceil, inf, prod
from typing import NamedTuple

from kernelgen.ir.dtypes import HALVES, itemsize
from kernelgen.lower.machine import WARP, Machine
from kernelgen.schedule.draft import Draft, Part
from kernelgen.schedule.products import Product, fill_of, lay_fastest, use_of
from kernelgen.schedule.survey import power_of_two
from kernelgen.schedule.tilings import LATENCY
from kernelgen.transforms.layout import pad_array
from kernelgen.transforms.loops import untag_inames
from kernelgen.transforms.tensorize import tensorize

_TERMS, _TERMS_APART, _TERMS_ON_TENSOR_CORES = 94, 70, 950
"""What a multiprocessor adds in a cycle: if windows overlap, if not, and on tensor cores."""
_GATHERED_BYTES, _STORED_ELEMENTS = 10, 7
"""What it fetches and stores in a cycle."""
_MOST_UNROLLED_PLACES = 9


class Windows(NamedTuple):
    """A block's tile, and the `channels` that it takes at a time."""

    product: Product
    filters: int
    rows: int
    columns: int
    """With fewer than a warp has threads, the tile takes in several images."""
    channels: int
    on_tensor_cores: bool

    @property
    def sides(self) -> dict[str, int]:
        """By loop."""
        lengths = WARP // self.columns, self.rows, self.columns
        pixels = zip(self.product.right.loops[::-1], lengths[::-1], strict=False)
        return {self.product.left.along: self.filters} | dict(reversed(list(pixels)))

    @property
    def places(self) -> list[str]:
        return [iname for iname in self.product.reduced if iname != _channel_of(self.product)]

    @property
    def bytes_per_channel(self) -> int:
        product, (filters, *pixels) = self.product, self.sides.items()
        slides = ((side, *_slide(product, iname)) for iname, side in pixels)
        count = prod((side - 1) * step + reach for side, step, reach in slides)
        size = max(itemsize(product.dtype_of(operand)) for operand in product.operands)
        return (count + filters[1] * product.survey.points(self.places)) * size

    def cycles(self, machine: Machine) -> float:
        product, sides = self.product, self.sides
        blocks = prod(ceil(product.length([i]) / sides.get(i, 1)) for i in product.region.band)
        steps = ceil(product.length([_channel_of(product)]) / self.channels)
        terms = prod(sides.values()) * self.channels * product.length(self.places)
        if self.on_tensor_cores:
            step = terms / _TERMS_ON_TENSOR_CORES + LATENCY
            step += self.bytes_per_channel * self.channels / _GATHERED_BYTES
        else:
            step = terms * product.itemsize / 4 / (_TERMS if _overlaps(product) else _TERMS_APART)
        each = ceil(blocks / machine.multiprocessors)
        storing = each * prod(sides.values()) / _STORED_ELEMENTS
        return steps * max(each * step, step + 2 * LATENCY) + storing


def _slide(product: Product, iname: str) -> tuple[int, int]:
    """The step of the window along a loop of the pixels, and its length."""
    for form in product.right.sites[0].index:
        if form.factor(iname):
            places = (place for place in product.reduced if form.factor(place))
            reach = sum(abs(form.factor(p)) * (product.survey.extents[p] - 1) for p in places)
            return abs(form.factor(iname)), reach + 1
    return 0, 0


def _overlaps(product: Product) -> bool:
    (down, height), (across, _) = (_slide(product, i) for i in product.right.loops[-2:])
    return down == across == 1 < height


def _channel_of(product: Product) -> str:
    """The loop of the sum that no window lies along; "" if there is not just one."""
    forms = product.right.sites[0].index
    moving = (form.names for form in forms if not form.names.isdisjoint(product.right.loops))
    channels = set(product.reduced).difference(*moving)
    return channels.pop() if len(channels) == 1 else ""


def windows_for(product: Product, machine: Machine) -> Windows | None:
    """The tiles for a product of filters and images of two axes or more."""
    survey, pixels, channel = product.survey, product.right, _channel_of(product)
    is_plain = all(len(each.sites) == 1 for each in product.operands) and product.is_reduction
    if not (is_plain and channel and pixels.loops[1:]) or product.diagonals:
        return None
    places = (iname for iname in product.reduced if iname != channel)
    if inf in map(survey.fixed_length, places) or not all(
        _slide(product, i)[0] for i in pixels.loops
    ):
        return None
    height, width = (survey.extents[iname] for iname in pixels.loops[-2:])
    filters, channels = survey.extents[product.left.along], survey.extents[channel]
    columns = power_of_two(width, 8, WARP) if pixels.loops[2:] else WARP
    dtypes = {product.dtype_of(each) for each in product.operands}
    is_half = len(dtypes) == 1 and dtypes <= set(HALVES) and pixels.factor is not None
    if is_half and machine.capability >= 80 and min(filters, channels) >= 8:
        windows = Windows(product, 64, max(ceil(height / ceil(height / 8)), 2), columns, 16, True)
        if product.length(windows.places) == 1:
            windows = windows._replace(channels=power_of_two(channels, 16, 32))
        if windows.bytes_per_channel * windows.channels <= 64 << 10:
            return windows
    # Where a thread's windows overlap little, more filters make up for that.
    most = 8 if _overlaps(product) or filters <= 32 else 4
    own = max(256 // product.itemsize // most, 2)
    windows = Windows(product, 4 * own, ceil(height / ceil(height / most)), columns, 1, False)
    if not (fitting := (28 << 10) // windows.bytes_per_channel):
        return None
    # A power of two mostly divides the channels, and leaves no short last step.
    return windows._replace(channels=min(1 << fitting.bit_length() - 1, 32, channels))


def tile_windows(windows: Windows, draft: Draft) -> None:
    """A warp takes a row of pixels on tensor cores, and else a few filters for all rows."""
    product, on_cores, sides = windows.product, windows.on_tensor_cores, windows.sides
    kind, *image, row, column = sides
    draft.comment(f"A block keeps a tile of {row} by {column} with its halo, for many {kind}.")
    if on_cores:
        threads = [Part("warp", windows.rows, "l.1"), Part("thread", WARP, "l.0")]
        tags = {row: "l.1"} | dict.fromkeys(image, "ilp")
    else:
        images = WARP // windows.columns
        warps = Part("warp", 4, "l.2" if images > 1 else "l.1")
        threads = [warps, Part("image", images, "l.1"), Part("thread", windows.columns, "l.0")]
        tags = {row: "ilp", column: "l.0"} | dict.fromkeys(image, "l.1")
    parts = {iname: [Part("own", side, tags.get(iname))] for iname, side in sides.items()}
    if not on_cores:
        parts[kind] = [threads[0], Part("own", windows.filters // 4, "ilp")]
    loops = {iname: draft.cut(iname, "block", *own) for iname, own in parts.items()}
    step, *channels = draft.cut(
        _channel_of(product), "step", Part("own", windows.channels)
    ).values()
    blocks = [iname for iname in product.region.band if iname not in sides]
    blocks += (loops[iname].pop("block") for iname in (*image, kind, row, column))
    inside = [iname for own in loops.values() for iname in own.values()]
    draft.order([*blocks, *inside, step, *channels, *windows.places])
    sweep = [*inside, *channels, *windows.places]
    tiles = [product.stage(draft, each, sweep, "tile")[0] for each in product.operands[::-1]][::-1]
    # Then any shift of the window leaves rows aligned, or a thread's weights are vectors.
    for tile in tiles if on_cores else tiles[:1]:
        if len(draft.knl.named[tile].shape) > 1:
            lay_fastest(draft, tile, channels[0] if on_cores else loops[kind]["own"])
            draft.call(pad_array, tile, 8 if on_cores else 4)
    by_filter = {_loop_along(draft, tiles[0], loops[kind]["own"]): threads[:1]}
    by_pixel: dict[str | None, Sequence[Part]] = {
        _loop_along(draft, tiles[1], iname): [] for iname in channels
    }
    if image and (own := loops[image[0]].get("own")):
        by_pixel[_loop_along(draft, tiles[1], own)] = threads[1:-1]
    if on_cores:
        draft.call(tensorize, f"{loops[kind]['own']},{loops[column]['own']},{channels[0]}", "mma")
    _fill_by_planes(draft, tiles[0], by_filter, threads[1:])
    _fill_by_planes(draft, tiles[1], by_pixel, [threads[0], threads[-1]])
    if not on_cores and product.length(windows.places) <= _MOST_UNROLLED_PLACES:
        draft.tag(dict.fromkeys(windows.places, "unr"))
    draft.blocks(blocks, 0, flat=False)


def _loop_along(draft: Draft, tile: str, iname: str) -> str | None:
    """The loop that fills the axis which `iname` reads. A tile has no axes of length 1."""
    axes = zip(use_of(draft, tile).index, fill_of(draft, tile).target.index, strict=True)
    return next((str(filled) for read, filled in axes if iname in read.names), None)


def _fill_by_planes(
    draft: Draft, tile: str, planes: Mapping[str | None, Sequence[Part]], threads: Sequence[Part]
) -> None:
    """A thread finds its place in a plane, and then copies that place of many planes.

    So its addresses are a stride apart, and its loads overlap. `planes` has the loops that count
    them, each with the threads that share it; the other `threads` share a plane.
    """
    inames = [str(loop) for loop in fill_of(draft, tile).target.index]
    places = [iname for iname in inames if iname not in planes]
    if None in planes or not (planes and places):
        return
    draft.call(untag_inames, ",".join(inames))
    rounds = [draft.cut(draft.join(places), "round", *threads)["round"]]
    rounds += (draft.cut(str(iname), "round", *parts)["round"] for iname, parts in planes.items())
    draft.tag(dict.fromkeys(rounds, "unr"))
    draft.order(rounds)
