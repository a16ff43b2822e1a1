"""Private and local arrays that do not fit a stack, or local memory, are spilled to global scratch.

Such a launch starts only as many blocks as the device runs at once, and these stride over the grid.
Each has its own slab of the scratch, which to the checker is still private or local memory.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import reduce
from math import inf

from kernelgen import limits
from kernelgen.ir.affine import affine
from kernelgen.ir.dtypes import itemsize
from kernelgen.ir.expr import Access, Const, Expr, Var, access_rewriter
from kernelgen.lower.addresses import flattened
from kernelgen.lower.building import arithmetic, number, plus, times
from kernelgen.lower.environment import Environment
from kernelgen.lower.outline import thread_number
from kernelgen.lower.program import (
    Body,
    Buffer,
    HardwareLoop,
    Intrinsic,
    Launch,
    VectorCopy,
    arrays_in,
    descendants,
    rewrite_expressions,
)

_SLAB_MULTIPLE = 64
"""In elements. It keeps slabs aligned for wide accesses, and off each other's cache lines."""
_PAGE_BYTES = 4096
"""So far apart, a core does not prefetch the slab of another."""
_GPU_SCRATCH_BYTES = 1 << 30
"""Where slabs are so large, fewer blocks run than a GPU could hold."""


def choose_spills(env: Environment, launch: Launch) -> Launch:
    """Name the largest arrays as spilled, until the launch's others fit."""
    return replace(launch, spilled=tuple(_overflowing_arrays(env, launch.body + launch.producer)))


def most_blocks(env: Environment, launch: Launch) -> Expr:
    """How many blocks get scratch for their spilled arrays."""
    return _Scratch(env, launch).most_blocks()


def spill_arrays(env: Environment, launch: Launch) -> Launch:
    """Move the spilled arrays to global memory."""
    if not launch.spilled:
        return launch
    local = {name for name in launch.spilled if env.buffers[name].space == "local"}
    body = _Scratch(env, launch).relocate(launch.body, launch.grid)
    return replace(launch, body=body, exchanged=launch.exchanged | local)


def _overflowing_arrays(env: Environment, body: Body) -> list[str]:
    machine = env.machine
    arrays = [env.buffers[name] for name in sorted(arrays_in(body)) if env.buffers[name].shape]
    pinned = arrays_in(node for node in descendants(body) if isinstance(node, Intrinsic))
    if not machine.has_threads:
        return _largest_beyond(env, arrays, machine.stack_bytes, pinned)
    private, local = ([b for b in arrays if b.space == space] for space in ("private", "local"))
    _, threads = thread_number(env.threads)
    most_threads = limits.THREADS_PER_BLOCK if threads.terms else max(threads.const, 1)
    private_room = min(machine.private_bytes, machine.stack_bytes // most_threads)
    # Who asks for local memory gets it, or an error.
    open_names = {t.name for t in env.knl.temporaries if t.space is None}
    declared = {buffer.name for buffer in local} - open_names
    return [
        *_largest_beyond(env, private, private_room, pinned),
        *_largest_beyond(env, local, machine.local_bytes, pinned | declared),
    ]


def _largest_beyond(
    env: Environment, arrays: Sequence[Buffer], room: int, pinned: Collection[str]
) -> list[str]:
    sizes = {buffer.name: _most_bytes(env, buffer) for buffer in arrays}
    spilled = []
    for name in sorted(sizes.keys() - pinned, key=lambda name: (-sizes[name], name)):
        if sum(sizes.values()) > room:
            spilled.append(name)
            del sizes[name]
    return spilled


def _most_bytes(env: Environment, buffer: Buffer) -> float:
    if buffer.name in env.knl.named and env.knl.named[buffer.name].element_count.terms:
        return inf
    # Any extents that are not fixed count the threads of a block.
    is_fixed = all(isinstance(extent, Const) for extent in buffer.shape)
    threads = 1 if is_fixed else limits.THREADS_PER_BLOCK
    return threads * buffer.element_count * itemsize(buffer.dtype)


class _Scratch:
    """The scratch of one launch's spilled arrays."""

    def __init__(self, env: Environment, launch: Launch) -> None:
        self.env, self.arrays = env, {name: env.buffers[name] for name in launch.spilled}
        values = env.values(env.outline.on_host)
        thread, count = thread_number(env.threads if env.machine.has_threads else {})
        self.thread, self.threads = values.index(thread), values.index(count)

    def _copies(self, buffer: Buffer) -> Expr:
        return self.threads if buffer.space == "private" else number(1)

    def _slab(self, buffer: Buffer) -> Expr:
        """The elements of one copy."""
        count = reduce(times, buffer.shape)
        if not self.env.machine.has_threads:
            count = plus(count, number(_PAGE_BYTES // itemsize(buffer.dtype)))
        if isinstance(count, Const):
            return number(-(-int(count.value.real) // _SLAB_MULTIPLE) * _SLAB_MULTIPLE)
        padded = arithmetic("add", count, _SLAB_MULTIPLE - 1)
        return times(arithmetic("quotient", padded, _SLAB_MULTIPLE), number(_SLAB_MULTIPLE))

    def most_blocks(self) -> Expr:
        machine = self.env.machine
        if not machine.has_threads:
            return number(machine.concurrent_blocks)
        sizes = (
            times(times(self._slab(buffer), self._copies(buffer)), number(itemsize(buffer.dtype)))
            for buffer in self.arrays.values()
        )
        fitting = arithmetic("floor_divide", _GPU_SCRATCH_BYTES, reduce(plus, sizes))
        return arithmetic("minimum", machine.concurrent_blocks, arithmetic("maximum", fitting, 1))

    def relocate(self, body: Body, grid: Sequence[HardwareLoop]) -> Body:
        """`body` with the arrays in global memory. `grid` has one loop over the blocks, or none."""
        block = Var(grid[0].iname) if grid else number(0)
        blocks = grid[0].count if grid else number(1)
        if not blocks.names <= self.env.knl.sizes:
            blocks = self.most_blocks()
        copied_wide = arrays_in(n for n in descendants(body) if isinstance(n, VectorCopy))

        def move(node: Access, index: tuple[Expr, ...]) -> Access:
            buffer = self.arrays[node.array]
            offset = flattened(index, buffer.shape)
            slab, copies = self._slab(buffer), self._copies(buffer)
            if copies is not number(1) and node.array in copied_wide:
                offset = plus(times(self.thread, slab), offset)
            elif copies is not number(1):
                # Neighbouring threads get neighbouring elements, so that their accesses coalesce.
                offset = plus(times(offset, copies), self.thread)
            return Access(node.array, (plus(times(block, times(slab, copies)), offset),))

        for name, buffer in self.arrays.items():
            count = times(blocks, times(self._slab(buffer), self._copies(buffer)))
            self.env.buffers[name] = Buffer(name, buffer.dtype, "global", count=affine(count))
        return rewrite_expressions(body, access_rewriter(self.arrays, move))
