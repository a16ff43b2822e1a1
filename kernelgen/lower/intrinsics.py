"""The operations that only CUDA has. `targets/ptx.py` spells each one.

An `Access` here is the first element of what the operation reads or writes.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from kernelgen.ir.expr import Access, Expr
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.source import Line
from kernelgen.lower.program import Intrinsic

# Waits and fences


class Queue(Enum):
    """Asynchronous operations of these kinds end in groups, in the order of their commits."""

    CP_ASYNC = "cp.async"
    WGMMA = "wgmma"


@dataclass(frozen=True, eq=False)
class CommitGroup(Intrinsic):
    """Makes a group of the operations that have been started since the last."""

    queue: Queue


@dataclass(frozen=True, eq=False)
class WaitGroup(Intrinsic):
    """Waits until no more than the latest `pending` groups are in flight."""

    queue: Queue
    pending: int


@dataclass(frozen=True, eq=False)
class ProxyFence(Intrinsic):
    """Orders a thread's ordinary accesses to local memory before those of TMA and `wgmma`."""


@dataclass(frozen=True, eq=False)
class WgmmaFence(Intrinsic):
    """Orders a warpgroup's ordinary accesses to registers before those of `wgmma`."""


@dataclass(frozen=True, eq=False)
class RegisterFence(Intrinsic):
    """Keeps the compiler from moving a use of these registers above the wait that precedes this."""

    registers: Access
    count: int


@dataclass(frozen=True, eq=False)
class ConsumerBarrier(Intrinsic):
    """A barrier of the block's first `threads`, which leaves out the producer's warp."""

    threads: int


@dataclass(frozen=True, eq=False)
class SetRegisters(Intrinsic):
    """A warpgroup gives up registers, or waits until it has so many for each thread."""

    count: int
    is_more: bool


# Copies into local memory


@dataclass(frozen=True, eq=False)
class AsyncCopy(Intrinsic):
    target: Access
    source: Access
    nbytes: int
    line: Line | None = None


@dataclass(frozen=True, eq=False)
class InitStages(Intrinsic):
    """Sets up a ring's mbarriers: `stages` full ones, and then as many empty ones."""

    mbarriers: Access
    stages: int
    consumer_warps: int


@dataclass(frozen=True, eq=False)
class AcquireStage(Intrinsic):
    """A consumer waits until the stage is full."""

    full: Access
    phases: Access
    """A bit for each stage, which a thread flips whenever it has waited for that stage."""
    stage: Expr
    line: Line | None = None


@dataclass(frozen=True, eq=False)
class ReleaseStage(Intrinsic):
    """A warp of consumers has done with the stage."""

    empty: Access
    line: Line | None = None


@dataclass(frozen=True, eq=False)
class RefillStage(Intrinsic):
    """The producer waits until the stage is empty, and announces the bytes that will fill it."""

    empty: Access
    phases: Access
    stage: Expr
    full: Access
    nbytes: int
    line: Line | None = None


@dataclass(frozen=True, eq=False)
class TmaCopy(Intrinsic):
    """Starts the copy of the box at `corner`, whose bytes count towards `full`."""

    target: Access
    tensor_map: str
    full: Access
    corner: tuple[Expr, ...]
    line: Line | None = None


# Fragments and tensor cores


@dataclass(frozen=True, eq=False)
class LoadMatrices(Intrinsic):
    """`ldmatrix`: a warp loads `count` 8 x 8 matrices, to whose rows its threads point."""

    fragment: Access
    row: Access
    count: int
    transposed: bool
    line: Line | None = None


@dataclass(frozen=True, eq=False)
class Pack(Intrinsic):
    """Fills a register with narrow elements, from its low bits up."""

    register: Access
    elements: tuple[Expr, ...]
    line: Line | None = None
    rounding: str | None = None
    """The dtype to round the elements to, if they are still float32."""


@dataclass(frozen=True, eq=False)
class PickBytes(Intrinsic):
    """`prmt`: each hexadecimal digit of `selector` picks one of two words' eight bytes."""

    register: Access
    words: tuple[Expr, Expr]
    selector: Expr
    line: Line | None = None


@dataclass(frozen=True, eq=False)
class MaskPair(Intrinsic):
    """Masks both halves of a register, and sets `bits` in them, in one instruction."""

    register: Access
    mask: int
    bits: int
    line: Line | None = None


@dataclass(frozen=True, eq=False)
class FmaPair(Intrinsic):
    """Multiplies each of a register's two floats by its factor, adds, and rounds once."""

    register: Access
    factors: tuple[Expr, ...]
    addends: tuple[Expr, ...]
    dtype: str
    line: Line | None = None


@dataclass(frozen=True, eq=False)
class TransposeQuad(Intrinsic):
    """Four neighbouring threads transpose the 4 x 4 matrix of their four words."""

    words: Access
    line: Line | None = None


class Descriptor(NamedTuple):
    """How `wgmma` finds a factor in local memory, all but its address."""

    bits: int
    transposed: bool


@dataclass(frozen=True, eq=False)
class Multiply(Intrinsic):
    """One `mma` or `wgmma`. A factor is a fragment unless it has a descriptor."""

    instruction: Instruction
    sums: Access
    factors: tuple[Access, Access]
    offsets: tuple[int, ...]
    """Of each of the sums from the first."""
    descriptors: Mapping[str, Descriptor]
    line: Line | None = None
    adds: Expr | None = None
    """Where this index is zero, the product replaces the sums."""

    @property
    def described_tiles(self) -> list[str]:
        factors = zip("ab", self.factors, strict=True)
        return [factor.array for matrix, factor in factors if matrix in self.descriptors]
