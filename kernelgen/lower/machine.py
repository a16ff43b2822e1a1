"""What lowering needs to know about a target."""

from dataclasses import dataclass

WARP = 32


@dataclass(frozen=True)
class Machine:
    name: str
    has_threads: bool
    """Whether a block's threads really run together. If not, they become loops."""
    has_shuffles: bool = False
    private_bytes: int = 16 << 10
    local_bytes: int = 48 << 10
    """A temporary that is larger than these, and has no declared address space, moves outwards."""
    stack_bytes: int = 1 << 20
    """For all of a block's arrays, if its threads may run on one CPU thread and share its stack."""
    concurrent_blocks: int = 1024
    """About how many blocks run at once. Spilled arrays have no more copies than this."""
    vector_bytes: int = 16
    """The width of a CPU's vectors, or of a thread's widest access."""
    launch_cycles: int = 10_000
    """About what it takes to start a launch, or to wake a CPU's cores and wait for them."""
    multiprocessors: int = 132
    block_threads: int = 256
    """The most threads that a schedule should give a GPU's block."""
    has_float64: bool = True
    capability: int = 0
    """A CUDA device's compute capability, times ten."""


MACHINES = {
    "cuda": Machine(
        "cuda",
        has_threads=True,
        has_shuffles=True,
        local_bytes=227 << 10,
        stack_bytes=16 << 20,
        launch_cycles=5_000,
        block_threads=1024,
        capability=90,
    ),
    "opencl": Machine("opencl", has_threads=True, local_bytes=48 << 10),
    "c": Machine(
        "c", has_threads=False, private_bytes=1 << 20, local_bytes=1 << 20, concurrent_blocks=64
    ),
}
