"""The threads that each launch's blocks have."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from math import prod

from kernelgen import limits
from kernelgen.check.checker import Proof
from kernelgen.check.fit import check_fit
from kernelgen.errors import ScheduleError
from kernelgen.ir.affine import Affine, constant, greatest
from kernelgen.ir.tags import THREAD_AXES


def block_of(
    proof: Proof, lengths: Mapping[str, Affine], members: Sequence[int]
) -> dict[str, Affine]:
    """The threads along each axis that these statements need; a name of its loops stands for it."""
    block = {}
    for axis in THREAD_AXES:
        inames = dict.fromkeys(proof.placement.hardware[at].get(axis) for at in members)
        if any(inames):
            # A statement without a loop on this axis still takes one thread.
            needs = (lengths[iname] if iname else constant(1) for iname in inames)
            block[iname_for_axis(proof, members, axis)] = greatest(needs)
    return block


def iname_for_axis(proof: Proof, members: Sequence[int], axis: str) -> str:
    """The user's own name for a loop on this axis, rather than that of a copy's loop."""
    hardware, statements = proof.placement.hardware, proof.placement.knl.statements
    users = [at for at in members if axis in hardware[at]]
    return hardware[next((at for at in users if not statements[at].serves), users[0])][axis]


def check_blocks(proof: Proof, lengths: Mapping[str, Affine], dtypes: Mapping[str, str]) -> None:
    knl = proof.placement.knl
    for _, group in groupby(range(len(knl.statements)), proof.sync.launch_of):
        block = block_of(proof, lengths, members := list(group))
        threads = prod(length.const for length in block.values() if not length.terms)
        if threads > limits.THREADS_PER_BLOCK:
            loops = " and ".join(f"'{iname}' ({length})" for iname, length in block.items())
            raise ScheduleError(
                f"a block would have {threads} threads, for {loops}, but no device has more than "
                f"{limits.THREADS_PER_BLOCK}. Split by less."
            )
        for position in (at for at in members if knl.statements[at].mma):
            check_fit(proof, position, dtypes, {knl.tags[i]: n for i, n in block.items()})
