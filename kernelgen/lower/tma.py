"""Pipelines through TMA, the GPU's copy engine, which one extra thread of each block drives.

That *producer* runs the launch's loops with nothing but the copies in them; the *consumers* run all
the rest. Each stage has two mbarriers. Consumers *acquire* it when its bytes have come, and
*release* it at the end of their iteration; the producer refills it only then. The checker has
proved that a stage holds one value at a time, so these take the place of the tile's barriers.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import prod

from kernelgen.ir.affine import Affine, substitution, variable
from kernelgen.ir.dtypes import INDEX, itemsize
from kernelgen.ir.expr import Access, Const, Expr, Op, Var, rewriter
from kernelgen.ir.statement import Statement
from kernelgen.lower.building import arithmetic, number
from kernelgen.lower.context import Context
from kernelgen.lower.environment import Environment
from kernelgen.lower.intrinsics import (
    AcquireStage,
    ConsumerBarrier,
    InitStages,
    ProxyFence,
    RefillStage,
    ReleaseStage,
    SetRegisters,
    TmaCopy,
)
from kernelgen.lower.machine import WARP
from kernelgen.lower.occupancy import bytes_in
from kernelgen.lower.program import (
    Barrier,
    Body,
    If,
    Launch,
    Let,
    Node,
    Store,
    TensorMap,
    descendants,
    rewrite_expressions,
    rewrite_nodes,
)
from kernelgen.lower.rings import Ring, bounds_of, rewrite_ring_loops
from kernelgen.lower.tensor_cores import TensorCoreTask
from kernelgen.lower.tma_boxes import Box, box_of
from kernelgen.lower.tree import (
    JointTask,
    Repeat,
    Task,
    expand_placed,
    replace_tasks,
    tasks_in,
    tasks_of,
)
from kernelgen.lower.wgmma import REGISTERS, WARPGROUP, runs_wgmma

_MOST_BYTES_IN_EQUAL_SHARES = 4 * 140
"""Of a consumer's variables. In a block of two warpgroups and a warp, it gets 168 registers."""
_FULL, _EMPTY = number(0), number(1)


@dataclass(frozen=True, eq=False)
class Channel:
    """The ring of one tile, with the variables through which it is filled."""

    ring: Ring
    box: Box
    fill: Statement
    """With only the loops around the box."""
    mbarriers: str
    phases: Access
    tensor_map: TensorMap


@dataclass(frozen=True, eq=False, kw_only=True)
class _StageTask(JointTask):
    channel: Channel


class Fetch(_StageTask):
    """The producer refills the stage of a later iteration."""


class Acquire(_StageTask):
    """Consumers wait for this iteration's stage."""


class Release(_StageTask):
    """Consumers hand this iteration's stage back."""


def select_tma(env: Environment, launch: Launch) -> Launch:
    """Move the fills of TMA tiles to the producer, and have the consumers wait for them."""
    if not (rings := env.rings_via("tma")):
        return launch
    fills = {task.position: task.statement for task in tasks_of(launch.body)}
    channels = {ring.fill: _open_channel(env, ring, fills[ring.fill]) for ring in rings}

    def as_fetch(task: Task) -> Task:
        if task.position not in channels:
            return task
        channel = channels[task.position]
        return Fetch(channel.fill, position=task.position, channel=channel)

    def add_handshakes(loop: Repeat, filled: list[Ring]) -> Body:
        """A stage is held from its first reader to its last."""
        readers = {channels[ring.fill]: _readers_of(ring.tile.name, loop) for ring in filled}
        # Vectors are small, so they can come early and leave together, behind one fence.
        vectors = [each for each in readers if len(each.ring.tile.shape) == 2]
        if vectors and env.fragments:
            start, end = (
                pick((readers[c][at] for c in some), key=loop.body.index)
                for pick, some, at in ((min, readers, 0), (max, vectors, -1))
            )
            readers |= {each: [start, end] for each in vectors}
        body: list[Node] = []
        for node in loop.body:
            first, last = ([c for c, own in readers.items() if own[at] is node] for at in (0, -1))
            body += (Acquire(_when_due(each), channel=each) for each in reversed(first))
            body.append(node)
            if any(_is_read_by_threads(each.ring.tile.name, loop) for each in last):
                # Without it, ordinary reads may still be in flight when TMA refills the stage.
                body.append(ProxyFence())
            body += (Release(_when_due(each), channel=each) for each in last)
        return (replace(loop, body=tuple(body)),)

    body = rewrite_ring_loops(replace_tasks(launch.body, as_fetch), rings, add_handshakes)
    bounds = frozenset().union(*(bounds_of(channel.fill) for channel in channels.values()))

    def is_the_producers(node: Node) -> bool:
        is_bound = type(node) is Task and node.statement.target.array in bounds
        return is_bound or isinstance(node, Fetch)

    return replace(
        launch,
        body=tuple(_only(body, lambda node: not isinstance(node, Fetch))),
        producer=tuple(_only(body, is_the_producers)),
        tensor_maps=tuple(channel.tensor_map for channel in channels.values()),
    )


def _open_channel(env: Environment, ring: Ring, fill: Statement) -> Channel:
    symbols, tile, index = env.symbols, ring.tile, env.values(env.outline.on_host).index
    size = itemsize(env.buffers[tile.name].dtype)
    box = box_of(env.knl, ring, fill, size)
    symbols.align(tile.name)
    loops = tuple(loop for loop in fill.loops if loop.iname in box.outer)
    return Channel(
        ring,
        box,
        replace(fill, loops=loops, domain=box.steps),
        symbols.add_buffer(f"{tile.name}_barriers", "uint64", "local", 2, ring.plan.stages),
        Access(symbols.add_buffer(f"{tile.name}_phases", "uint32", "private")),
        TensorMap(
            symbols.namer.name(f"{tile.name}_map"),
            ring.source,
            box.element_bytes,
            tuple(map(index, box.extents)),
            tuple(map(index, box.strides)),
            box.sides,
            tile.swizzle.width * size if tile.swizzle else 0,
            tuple(map(index, box.gaps)),
        ),
    )


def _when_due(channel: Channel) -> Statement:
    """The fill, for the iterations that read what it fetches."""
    ring, fill = channel.ring, channel.fill
    shift = substitution({ring.iname: variable(ring.iname) - ring.plan.ahead})
    return replace(fill, domain=tuple(constraint.rewritten(shift) for constraint in fill.domain))


def _readers_of(tile: str, loop: Repeat) -> list[Node]:
    nodes = (n for n in loop.body if any(tile in task.statement.reads for task in tasks_in(n)))
    return list(nodes) or list(loop.body)


def _is_read_by_threads(tile: str, loop: Repeat) -> bool:
    """Whether anything but `wgmma` reads it."""
    return any(
        tile in (task.fragment_tiles if isinstance(task, TensorCoreTask) else task.statement.reads)
        for task in loop.tasks
    )


def _only(body: Body, is_wanted: Callable[[Node], bool]) -> Iterator[Node]:
    """The wanted nodes, in those loops that still hold a task."""
    for node in body:
        if isinstance(node, Repeat):
            if (loop := replace(node, body=tuple(_only(node.body, is_wanted)))).tasks:
                yield loop
        elif is_wanted(node):
            yield node


def emit_tma(env: Environment, launch: Launch) -> Launch:
    """Lower fetches, acquires and releases to TMA copies and operations on mbarriers."""
    if not launch.producer:
        return launch
    code = partial(_stage_code, env)
    return replace(
        launch,
        body=expand_placed(launch.body, _StageTask, code),
        producer=expand_placed(launch.producer, _StageTask, code),
    )


def _stage_code(env: Environment, task: _StageTask, context: Context) -> Body:
    channel, line, index = task.channel, task.statement.line, env.values(context).index
    ring, box = channel.ring, channel.box
    step = variable(ring.iname) + (ring.plan.ahead if isinstance(task, Fetch) else 0)
    stage = index(step % ring.plan.stages)
    full, empty = (Access(channel.mbarriers, (kind, stage)) for kind in (_FULL, _EMPTY))
    if isinstance(task, Acquire):
        return (AcquireStage(full, channel.phases, stage, line),)
    if isinstance(task, Release):
        return (ReleaseStage(empty, line),)
    nbytes = prod(box.sides) * box.panels * box.element_bytes
    nodes: list[Node] = [RefillStage(empty, channel.phases, stage, full, nbytes, line)]
    for panel, corner in enumerate(_panel_corners(box)):
        start: list[Expr] = [number(0)] * len(env.buffers[ring.tile.name].shape)
        start[:2] = stage, number(panel)
        target = Access(ring.tile.name, tuple(start))
        nodes.append(
            TmaCopy(target, channel.tensor_map.name, full, tuple(map(index, corner)), line)
        )
    return tuple(nodes)


def _panel_corners(box: Box) -> Iterator[tuple[Affine, ...]]:
    for panel in range(box.panels):
        yield box.corner[0] + panel * box.sides[0], *box.corner[1:]


def add_producer_warp(env: Environment, launch: Launch) -> Launch:
    """Add a warp to the flat block, and branch on the thread's number."""
    if not launch.producer:
        return launch
    (threads,) = launch.block
    thread, consumers = Var(threads.iname), prod(length.const for length in env.threads.values())
    phases_by_ring = {
        node.full.array: node.phases
        for node in descendants(launch.producer + launch.body)
        if isinstance(node, RefillStage | AcquireStage)
    }

    def set_up(mbarriers: str) -> InitStages:
        stages = env.buffers[mbarriers].element_count // 2
        return InitStages(Access(mbarriers, (_FULL, number(0))), stages, consumers // WARP)

    def among_consumers(node: Node) -> Body | None:
        return (ConsumerBarrier(consumers),) if isinstance(node, Barrier) else None

    def by_warp(expr: Expr) -> Expr:
        match expr:
            case Op(name="quotient", args=(top, Const(value=int(n)))) if top is thread:
                return expr if n % WARP else arithmetic("quotient", warp, n // WARP)
        return expr

    # After a shuffle, ptxas knows that a warp agrees, and keeps descriptors in uniform registers.
    warp = Var(env.symbols.namer.name("warp"))
    warp_number = Op("first_lane", (arithmetic("quotient", thread, WARP),), INDEX)
    consumer = rewrite_expressions(rewrite_nodes(launch.body, among_consumers), rewriter(by_warp))
    producer: Body = (If(arithmetic("equal", thread, consumers), launch.producer),)
    added = WARP
    is_chain = any(not env.knl.writers_of(tile)[0].serves for tile in env.fragments)
    is_full = is_chain or bytes_in(env, "private") > _MOST_BYTES_IN_EQUAL_SHARES
    if counts := REGISTERS.get(consumers) if is_full and runs_wgmma(launch) else None:
        # The producer's warpgroup hands its registers over.
        consumer = (SetRegisters(counts[0], is_more=True), *consumer)
        producer = (SetRegisters(counts[1], is_more=False), *producer)
        launch, added = replace(launch, resident_blocks=1), WARPGROUP
    body = (
        *(Store(phases, Const(0, "uint32")) for phases in phases_by_ring.values()),
        If(arithmetic("equal", thread, 0), tuple(map(set_up, phases_by_ring))),
        Barrier(),
        Let(warp.name, warp_number, number((consumers + added) // WARP)),
        If(arithmetic("less", warp, consumers // WARP), consumer, producer),
    )
    block = (replace(threads, count=number(consumers + added)),)
    return replace(launch, block=block, body=body, producer=())
