"""Temporaries that stay in registers between two tensorized products.

To the checker, a factor that one statement computes for an instruction is a tile in local memory.
Where each thread writes just the elements that the instruction takes from it, as after another
product, the tile is a *fragment*: it needs neither the memory nor the barriers.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import gcd
from operator import mul
from typing import Any

import numpy as np

from kernelgen.analysis.accesses import Site
from kernelgen.analysis.ranges import implies
from kernelgen.check.bounds import unproved_axes
from kernelgen.check.checker import Proof
from kernelgen.check.fit import Fit
from kernelgen.ir.affine import Affine, affine, variable, within
from kernelgen.ir.evaluate import evaluate
from kernelgen.ir.tags import INNERMOST, THREAD_AXES, UNROLLED
from kernelgen.lower.machine import Machine


@dataclass(frozen=True)
class Fragment:
    """Its words have an axis for each of the product's `loops`, and one for the registers."""

    tile: str
    loops: Mapping[str, range]
    digits: tuple[tuple[str, int], ...]
    """The names and lengths of loops over the words: `loops`, and two for the registers."""
    steps: Mapping[str, tuple[int, ...]]
    """For the writer's unrolled loops: the start, a step for each digit, and one within a word."""

    @property
    def shape(self) -> tuple[int, ...]:
        *pieces, high, low = (length for _, length in self.digits)
        return *pieces, high * low

    def point(self, digits: Sequence[Affine], half: int) -> dict[str, Affine]:
        """The instance of the writer that gives this half of a word."""
        return {
            iname: sum(map(mul, steps, (1, *digits, half)), Affine())
            for iname, steps in self.steps.items()
        }


def fragments_in(proof: Proof, lengths: Mapping[str, Affine], machine: Machine) -> list[Fragment]:
    placement = proof.placement
    products = (at for at, s in enumerate(placement.knl.statements) if s.mma)
    found = (each for at in products for each in _fragments_of(proof, lengths, at))
    return list(found) if machine.capability else []


def _fragments_of(proof: Proof, lengths: Mapping[str, Affine], position: int) -> Iterator[Fragment]:
    placement, knl = proof.placement, proof.placement.knl
    for name in sorted(knl.statements[position].value.arrays):
        write, *reads = placement.sites[name]
        if len(reads) != 1 or name in knl.pipelines:
            continue
        if not _is_whole(proof, lengths, write, reads[0]):
            continue
        fit = Fit(knl, knl.statements[position])
        for matrix, operand in fit.operands.items():
            if operand.corner.array == name and fit.instruction.layout(matrix):
                if fit.instruction.packing == 2:
                    yield from _matched(proof, lengths, write, fit, matrix)


def _is_whole(proof: Proof, lengths: Mapping[str, Affine], write: Site, read: Site) -> bool:
    """Whether all the product's threads run the write together, for all its unrolled loops."""
    placement, knl, statement = proof.placement, proof.placement.knl, write.statement
    inner = {i for i in statement.inames if knl.tags.get(i) in (*INNERMOST, *THREAD_AXES)}
    bounds = (c for c in statement.domain if not c.names.isdisjoint(inner))
    ends = tuple(c for iname in inner for c in within(variable(iname), 0, lengths[iname]))
    sites = (site for name in statement.reads for site in placement.sites[name])
    return (
        not (write.reads or statement.conditions or write.key != read.key)
        and placement.hardware[write.position] == placement.hardware[read.position]
        and all(implies(ends, constraint) for constraint in bounds)
        and all(form.names <= inner for form in write.index)
        and not any(unproved_axes(knl, s) for s in sites if s.position == write.position)
    )


def _matched(
    proof: Proof, lengths: Mapping[str, Affine], write: Site, fit: Fit, matrix: str
) -> Iterator[Fragment]:
    """The fragment, if each thread finds every element that it needs among those that it writes."""
    tags, operand = proof.placement.knl.tags, fit.operands[matrix]

    def loops(inames: tuple[str, ...], kinds: tuple[str, ...]) -> dict[str, range]:
        return {i: range(lengths[i].const) for i in inames if tags.get(i) in kinds}

    threads, own = (loops(write.statement.inames, kinds) for kinds in (THREAD_AXES, INNERMOST))
    moving = frozenset().union(*(part.names for part in operand.corner.index))
    pieces = loops(fit.statement.inames, UNROLLED)
    pieces = {iname: values for iname, values in pieces.items() if iname in moving}
    if not all(affine(part).names <= {*threads, *pieces} for part in operand.corner.index):
        return
    everyone: dict[str, Any] = dict(
        zip(threads, np.indices(tuple(map(len, threads.values()))), strict=True)
    )
    zero = 0 * sum(everyone.values())

    def cells(subscripts: Iterator[Any]) -> bytes:
        """The element that each thread means."""
        return np.array([zero + subscript for subscript in subscripts], np.int64).tobytes()

    written = {cells(evaluate(f, everyone | p) for f in write.index): p for p in _points(own)}
    thread, count = evaluate(fit.mma.thread, everyone), fit.instruction.registers(matrix)
    places = [fit.instruction.position(matrix, thread, register) for register in range(count)]
    points: list[list[int]] = []
    for piece in _points(pieces):
        corner = [evaluate(part, everyone | piece) for part in operand.corner.index]
        needed = [
            cells(
                start + sum(steps[axis] * place[name] for name, steps in operand.steps.items())
                for axis, start in enumerate(corner)
            )
            for place in places
        ]
        if len(written) < len(_points(own)) or not written.keys() >= set(needed):
            return
        points += (list(written[element].values()) for element in needed)
    low = gcd(count // 2, 2)
    digits = {f"{iname}_word": len(values) for iname, values in pieces.items()}
    digits |= {"word_group": count // 2 // low, "word_half": low}
    table = np.array([(1, *at) for at in np.ndindex(*digits.values(), 2)])
    steps = np.linalg.lstsq(table, points, rcond=None)[0].round().astype(int)
    if np.array_equal(table @ steps, points):
        by_iname = dict(zip(own, map(tuple, steps.T.tolist()), strict=True))
        yield Fragment(operand.corner.array, pieces, tuple(digits.items()), by_iname)


def _points(loops: Mapping[str, range]) -> list[dict[str, int]]:
    return [dict(zip(loops, values, strict=True)) for values in product(*loops.values())]
