"""Products of a few rows by quantised weights, which should take no longer than reading those.

The weights come to local memory as they are stored. Each thread decodes the ones that it feeds to
the tensor cores, so they are the instruction's left factor, whichever side they are written on.
"""

from collections.abc import Iterator, Sequence
from math import ceil, prod
from typing import Literal

from kernelgen.analysis.accesses import Site
from kernelgen.ir.dtypes import HALVES, itemsize
from kernelgen.ir.evaluate import evaluate
from kernelgen.ir.tags import UNROLLED
from kernelgen.lower.machine import WARP, Machine
from kernelgen.schedule.draft import Draft, Part
from kernelgen.schedule.judge import Judge
from kernelgen.schedule.products import Operand, Product, fill_of, lay_fastest
from kernelgen.schedule.tilings import LATENCY, Problem, Tiling, memory_cycles
from kernelgen.transforms.data import add_prefetch
from kernelgen.transforms.pipeline import pipeline
from kernelgen.transforms.swizzle import swizzle
from kernelgen.transforms.tensorize import tensorize
from kernelgen.transforms.weights import round_weights

_SIDE = 128
"""Of a tile on which arrays are compared."""
_ROW_BITS, _STAGES = 1024, 4
_DECODED, _TERMS = 23, {"wgmma": 1800, "mma": 700}
"""The weights that a multiprocessor decodes in a cycle, and the terms that it adds."""
_BUSY_WARPS = 16
_CHUNK = 128
"""The terms that are decoded at a time."""


def with_weights_rounded(draft: Draft, judge: Judge) -> Draft:
    def recipe(draft: Draft) -> None:
        if round_weights(draft.knl) is not draft.knl:
            draft.comment("Quantised weights become one factor for the tensor cores.")
            draft.call(round_weights)

    return (judge.machine.capability >= 80 and judge.attempt(draft, recipe)) or draft


def _bits(product: Product, operand: Operand, site: Site) -> float:
    """How many of this array there are for each of the operand's elements."""
    first = dict.fromkeys(site.access.names, 0)
    last = first | dict.fromkeys((operand.along, product.depth), _SIDE - 1)
    count = prod(abs(evaluate(form, last) - evaluate(form, first)) + 1 for form in site.index)
    return 8 * itemsize(product.survey.dtypes[site.access.array]) * count / _SIDE**2


def _codes(product: Product, operand: Operand) -> Site:
    """The array that holds most of the operand; the others are scales and zero points."""
    return max(operand.sites, key=lambda site: _bits(product, operand, site))


def decoding_tilings(product: Product, dtype: str, machine: Machine) -> Iterator[Tiling]:
    """For tensor cores that multiply `dtype`, where one operand is stored in fewer bits."""
    if dtype not in HALVES or machine.capability < 80:
        return
    for at, weights in enumerate(product.operands):
        other, bits = product.other(weights), _bits(product, weights, _codes(product, weights))
        if bits not in (2, 4, 8) or not (other.is_copy and product.is_steady(weights)):
            continue
        rows = min(max(1 << (product.length([other.along]) - 1).bit_length(), 8), 128)
        # A sum over groups, or one that has been split, comes in stretches of a fixed length.
        stretch = int(product.survey.fixed_length(product.depth) or 0) if product.reduced[1:] else 0
        for instruction, warps, deep, via in _ways(machine):
            depth = deep * _CHUNK if deep > 1 else min(_ROW_BITS // int(bits), 256)
            if deep > 1 and (product.is_nested or (stretch and stretch < depth)):
                continue
            depth = min(depth, stretch) if stretch in (32, 64, 128) else depth
            groups = warps // 4 if instruction == "wgmma" else warps
            (tall, down), (wide, across) = [(16 * warps, groups), (rows, 1)][:: -1 if at else 1]
            shape = tall, wide, depth, down, across
            yield Tiling(instruction, *shape, _STAGES, via, decodes=(at, bits), deep=deep)


def _ways(machine: Machine) -> list[tuple[str, int, int, Literal["async", "tma"]]]:
    """With the warps along the weights' side, and how many such groups share the depth."""
    if machine.capability == 90:
        return [("wgmma", warps, deep, "tma") for warps, deep in ((8, 1), (4, 1), (4, 2), (4, 4))]
    return [("mma", 4, 1, "async")]


def resident_blocks(tiling: Tiling, machine: Machine) -> int:
    """Any more would leave a thread too few registers."""
    by_registers = _BUSY_WARPS * WARP // tiling.threads
    return max(min(machine.local_bytes // tiling.local_bytes(2), by_registers), 1)


def decoding_cycles(problem: Problem, tiling: Tiling, machine: Machine) -> float:
    assert tiling.decodes and tiling.instruction
    (at, bits), sides = tiling.decodes, (tiling.rows, tiling.columns)
    blocks = problem.batch * ceil(problem.rows / sides[0]) * ceil(problem.columns / sides[1])
    each, steps = ceil(blocks / machine.multiprocessors), ceil(problem.depth / tiling.depth)
    together = min(each, resident_blocks(tiling, machine))
    step = tiling.depth * (sides[at] / _DECODED + prod(sides) / _TERMS[tiling.instruction])
    # With few warps, nothing covers the wait for a product.
    step *= 1 + (4 * WARP / (together * tiling.threads)) ** 2
    # Where the weights are the columns, a thread's results do not lie side by side.
    stores = prod(sides) / 8
    if tiling.deep > 1:
        # Each of a thread's sums meets the other groups' between barriers.
        stores += prod(sides)
    on_chip = each * (problem.repeats * steps * step + stores) + ceil(each / together) * 2 * LATENCY
    weights = problem.batch * problem.repeats * problem.depth * (problem.rows, problem.columns)[at]
    stored = problem.bytes - weights * (2 - bits / 8)
    return float(max(on_chip, memory_cycles(stored, machine)) + 0.1 * on_chip)


def decode_on_tensor_cores(
    draft: Draft, product: Product, tiling: Tiling, loops: Sequence[dict[str, str]], depth: str
) -> list[str]:
    """Returns the tiles that are copies."""
    assert tiling.decodes
    at, inside = tiling.decodes[0], [iname for own in loops for iname in own.values()]
    weights, own, other = product.operands[at], loops[at]["own"], loops[1 - at]["own"]
    draft.comment("Each thread decodes its weights into registers, a few at a time.")
    chunks: list[str] = []
    if tiling.depth > _CHUNK:
        *chunks, depth = draft.cut(depth, "chunk", Part("term", _CHUNK)).values()
        draft.tag({chunks[0]: "l.1" if tiling.deep > 1 else "unr"})
    rows = product.other(weights)
    tiles = product.stage(draft, rows, [*inside, *chunks, depth], "tile")
    lay_fastest(draft, tiles[0], other if product.tile_follows_side(rows) else depth)
    together = [*inside, *(chunks if tiling.deep > 1 else ()), depth]
    (decoded,) = product.stage(draft, weights, together, "decoded", default_tag=None)
    codes, cells = _codes(product, weights).access.array, fill_of(draft, decoded).inames[-2:]
    sweep = cells if tiling.deep > 1 else [*chunks, *cells]
    tiles.append(draft.name(f"{codes}_tile"))
    draft.call(add_prefetch, codes, ",".join(sweep), temporary_name=tiles[-1])
    draft.call(swizzle, ",".join(tiles))
    draft.call(tensorize, f"{own},{other},{depth}", tiling.instruction)
    unrolled = [i for i in fill_of(draft, decoded).inames if draft.knl.tags.get(i) in UNROLLED]
    for array in dict.fromkeys(site.access.array for site in weights.sites):
        if array != codes:
            options = {"default_tag": "unr", "within": f"writes:{decoded}"}
            name = draft.name(f"{array}_own")
            draft.call(add_prefetch, array, ",".join(unrolled), temporary_name=name, **options)
            if tiling.deep == 1 and product.length(product.reduced) > tiling.depth:
                draft.call(pipeline, name, 1)
    return tiles
