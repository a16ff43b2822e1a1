"""The fences and waits around `wgmma`, which reads local memory and adds asynchronously."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from math import prod

from kernelgen.ir.expr import Access, Const, Expr, Var, largest_replacer, rewriter, walk_lazily
from kernelgen.lower.building import arithmetic, number, plus
from kernelgen.lower.environment import Environment
from kernelgen.lower.intrinsics import (
    AcquireStage,
    CommitGroup,
    Multiply,
    ProxyFence,
    Queue,
    RegisterFence,
    ReleaseStage,
    WaitGroup,
    WgmmaFence,
)
from kernelgen.lower.program import (
    Barrier,
    Body,
    Compound,
    For,
    If,
    Launch,
    Let,
    Node,
    Store,
    arrays_in,
    descendants,
    rewrite_expressions,
    rewrite_nodes,
    with_bodies,
)

WARPGROUP = 128
REGISTERS = {2 * WARPGROUP: (232, 40), 3 * WARPGROUP: (160, 32)}
"""By the number of consumers: how they and the producer's warpgroup can share the registers."""
_MOST_REGISTERS, _FOR_ADDRESSES = 255, 30


@dataclass(frozen=True, eq=False)
class _Batch(Compound):
    """Products that make one group."""

    body: Body


def runs_wgmma(launch: Launch) -> bool:
    return any(product.instruction.runs_in_background for product in _products(launch.body))


def fence_stores_for_wgmma(env: Environment, launch: Launch) -> Launch:
    """What threads store in a tile reaches `wgmma` only through a fence before their barrier."""
    if not env.is_tensorized:
        return launch
    tiles = {tile for product in _products(launch.body) for tile in product.described_tiles}
    if tiles <= {ring.tile.name for ring in env.rings_via("tma")}:
        return launch

    def add_fence(node: Node) -> Body | None:
        return (ProxyFence(), node) if isinstance(node, Barrier) else None

    return replace(launch, body=rewrite_nodes(launch.body, add_fence))


def await_wgmma(env: Environment, launch: Launch) -> Launch:
    """Make a group of each run of `wgmma`s, and wait for it as late as the code allows."""

    def add_waits(node: Node) -> Body | None:
        if _is_only_wgmma(node):
            # In a chain the threads work on the sums, and must have done so by now.
            held = _hold_sums(env, node) if env.fragments else ()
            return (*held, *_start_group(node), *_finish_groups(env, node))
        if not isinstance(node, For):
            return None
        return _overlap_iterations(env, node) or _defer_last_product(env, node, add_waits)

    if not env.is_tensorized:
        return launch
    body = rewrite_nodes(rewrite_nodes(launch.body, _resets_unguarded), partial(_loads_first, env))
    body = _batched(_without_resets(env, body))
    return replace(launch, body=rewrite_nodes(body, add_waits))


def _resets_unguarded(loop: Node) -> Body | None:
    """Where an iteration's own sums may be undefined, ptxas waits after each `wgmma`."""
    if not isinstance(loop, For):
        return None
    sums, body = loop.scoped & {each.sums.array for each in _products(loop.body)}, list[Node]()
    for node in loop.body:
        is_reset = isinstance(node, If) and not node.otherwise and all(map(_is_reset, node.body))
        own = arrays_in(node.body) if isinstance(node, If) else frozenset()
        is_first = is_reset and own <= sums and own.isdisjoint(arrays_in(tuple(body)))
        body += node.body if isinstance(node, If) and is_first else (node,)
    return (replace(loop, body=rewrite_nodes(tuple(body), _resets_unguarded)),)


def _loads_first(env: Environment, loop: Node) -> Body | None:
    """Scales of a product's sums are loaded before it starts, so that they arrive under it."""
    if not isinstance(loop, For) or not any(map(_is_only_wgmma, loop.body)):
        return None
    *around, store = descendants(loop.body[-1:])
    tests = [n for n in around if isinstance(n, If) and not (n.otherwise or n.condition.arrays)]
    nest = [node for node in around if isinstance(node, For) and node.kind == "unrolled"]
    is_plain = len(tests) + len(nest) == len(around) and Let not in map(type, loop.body)
    if not (nest and is_plain and isinstance(store, Store)):
        return None
    if not all(each.iname in env.lengths for each in nest):
        return None
    registers: dict[Expr, Access] = {}
    for read, under in walk_lazily((store.value, ())):
        if isinstance(read, Access) and read.index and read.arrays.isdisjoint(env.written):
            # Scales for single columns would take too many registers.
            if not under and nest[-1].iname not in read.names:
                own = [each.iname for each in nest if each.iname in read.names]
                shape, dtype = (env.lengths[i].const for i in own), env.buffers[read.array].dtype
                name = env.symbols.add_buffer(f"{read.array}_own", dtype, "private", *shape)
                registers[read] = Access(name, tuple(map(Var, own)))
    if not (early := [Store(held, read, store.line) for read, held in registers.items()]):
        return None
    loads = rewrite_nodes(loop.body[-1:], lambda node: tuple(early) if node is store else None)
    scaling = rewrite_expressions(loop.body[-1:], largest_replacer(registers))
    return (replace(loop, body=(*loads, *loop.body[:-1], *scaling)),)


def _without_resets(env: Environment, body: Body) -> Body:
    """Sums that one run of `wgmma`s makes from zero need no zeros: its first can replace them."""
    nodes: list[Node] = []
    for node in body:
        if isinstance(node, For) and _is_only_wgmma(node) and len(_products((node,))) == 1:
            (product,) = _products((node,))
            users = [other for other in nodes if product.sums.array in other.arrays]
            if users and _is_reset(users[-1]) and _can_replace(env, node, product):
                nodes.remove(users[-1])
                nodes.append(replace(node, body=(replace(product, adds=Var(node.iname)),)))
                continue
        nodes.append(with_bodies(node, partial(_without_resets, env)))
    return tuple(nodes)


def _batched(body: Body) -> Body:
    """Each product joins the one before it, if it needs nothing of that or of what lies between."""
    nodes: list[Node] = []
    for node in body:
        earlier = [at for at, other in enumerate(nodes) if _is_only_wgmma(other)]
        if _is_only_wgmma(node) and earlier:
            first, *between = nodes[earlier[-1] :]
            acquires = _trailing_acquires(between)
            between = between[: len(between) - len(acquires)]
            has_barrier = any(isinstance(each, Barrier) for each in descendants(tuple(between)))
            if not has_barrier and arrays_in((first, *between)).isdisjoint(
                arrays_in((*acquires, node))
            ):
                batch = _Batch((*(first.body if isinstance(first, _Batch) else (first,)), node))
                nodes[earlier[-1] :] = *acquires, batch, *between
                continue
        nodes.append(node if _is_only_wgmma(node) else with_bodies(node, _batched))
    return tuple(nodes)


def _trailing_acquires(nodes: Sequence[Node]) -> Body:
    return tuple(takewhile(lambda node: isinstance(node, AcquireStage), reversed(nodes)))[::-1]


def _is_reset(node: Node) -> bool:
    if isinstance(node, For):
        return node.kind == "unrolled" and all(map(_is_reset, node.body))
    return isinstance(node, Store) and node.value in (Const(0.0, "float32"), Const(0, "int32"))


def _can_replace(env: Environment, loop: For, product: Multiply) -> bool:
    """Whether each iteration of the loop over the sum's pieces reaches all the sums once."""
    is_all = len(product.offsets) == env.buffers[product.sums.array].element_count
    has_switch = "{adds}" in product.instruction.ptx and len(product.descriptors) == 2
    is_from_zero = loop.kind == "unrolled" and loop.start is number(0)
    return is_all and has_switch and is_from_zero and loop.body == (product,)


def _overlap_iterations(env: Environment, loop: For) -> Body | None:
    """A loop that only multiplies TMA tiles keeps one group in flight.

    A stage is then free only in the iteration after its own.
    """
    acquires = [node for node in loop.body if isinstance(node, AcquireStage)]
    releases = tuple(node for node in loop.body if isinstance(node, ReleaseStage))
    work = [node for node in loop.body if not isinstance(node, AcquireStage | ReleaseStage)]
    if loop.kind == "strided" or not (releases and work and all(map(_is_only_wgmma, work))):
        return None

    def release_before(step: Expr) -> If:
        previous = arithmetic("subtract", step, 1)
        move = rewriter(lambda node: previous if node is Var(loop.iname) else node)
        return If(arithmetic("less", loop.start, step), rewrite_expressions(releases, move))

    wait = WaitGroup(Queue.WGMMA, 1)
    body = (*acquires, *_start_group(*work), wait, release_before(Var(loop.iname)))
    return (replace(loop, body=body), *_finish_groups(env, loop), release_before(loop.stop))


def _defer_last_product(
    env: Environment, loop: For, add_waits: Callable[[Node], Body | None]
) -> Body | None:
    """In a loop of chained products, run the last one under the next iteration's other work.

    It is started just after that iteration's other products, and waited for only where its
    registers are needed again. The first iteration and the last product leave the loop.
    """
    groups = [at for at, node in enumerate(loop.body) if _is_only_wgmma(node)]
    if loop.kind != "plain" or len(groups) < 2 or not _has_registers_for(env, loop):
        return None
    first, last = loop.body[groups[-2]], loop.body[groups[-1]]
    acquires = _trailing_acquires(loop.body[: groups[-1]])
    early, middle = loop.body[: groups[-2]], loop.body[groups[-2] + 1 : groups[-1] - len(acquires)]
    releases = loop.body[groups[-1] + 1 :]
    # A tile that both read is just held for longer: its ring has another stage.
    late = arrays_in((last,)).difference(ring.tile.name for ring in env.rings_via("tma"))
    if not (releases and all(isinstance(node, ReleaseStage) for node in releases)):
        return None
    has_barriers = any(isinstance(node, Barrier) for node in descendants(loop.body))
    if has_barriers or not late.isdisjoint(arrays_in((*early, first))):
        return None
    free = next((at for at, node in enumerate(middle) if not late.isdisjoint(node.arrays)), 0)

    def at(step: Expr, *nodes: Node) -> Body:
        return rewrite_expressions(nodes, rewriter(lambda e: step if e is Var(loop.iname) else e))

    def waited(*nodes: Node) -> Body:
        return rewrite_nodes(nodes, add_waits)

    previous = arithmetic("subtract", Var(loop.iname), 1)
    steady = (
        *waited(*early),
        *_hold_sums(env, first),
        *_start_group(first),
        *at(previous, *acquires, *_hold_sums(env, last), *_start_group(last)),
        *_finish_groups(env, first, pending=1),
        *waited(*middle[:free]),
        *_finish_groups(env, last),
        *at(previous, *releases),
        *waited(*middle[free:]),
    )
    code = (
        *at(loop.start, *waited(*early, first, *middle)),
        replace(loop, start=plus(loop.start, number(1)), body=steady),
        *at(arithmetic("subtract", loop.stop, 1), *waited(*acquires, last, *releases)),
    )
    return (If(arithmetic("less", loop.start, loop.stop), code),)


def _has_registers_for(env: Environment, loop: For) -> bool:
    """Whether the sums and the fragments of all its products can be held at once."""
    names = {end.array for each in _products((loop,)) for end in (each.sums, *each.factors)}
    words = sum(env.buffers[n].element_count for n in names if env.buffers[n].space == "private")
    threads = prod(length.const for length in env.threads.values())
    room = _MOST_REGISTERS if threads == WARPGROUP else REGISTERS.get(threads, (0, 0))[0]
    return bool(env.fragments) and words + _FOR_ADDRESSES <= room


def _is_only_wgmma(node: Node) -> bool:
    if isinstance(node, _Batch):
        return True
    if isinstance(node, For):
        return node.kind != "strided" and bool(node.body) and all(map(_is_only_wgmma, node.body))
    return isinstance(node, Multiply) and node.instruction.runs_in_background


def _products(body: Body) -> list[Multiply]:
    return [node for node in descendants(body) if isinstance(node, Multiply)]


def _start_group(*products: Node) -> Body:
    nodes = rewrite_nodes(products, lambda node: node.body if isinstance(node, _Batch) else None)
    return WgmmaFence(), *nodes, CommitGroup(Queue.WGMMA)


def _finish_groups(env: Environment, node: Node, pending: int = 0) -> Body:
    return WaitGroup(Queue.WGMMA, pending), *_hold_sums(env, node)


def _hold_sums(env: Environment, node: Node) -> Body:
    nodes: list[Node] = []
    for name in sorted({product.sums.array for product in _products((node,))}):
        sums = env.buffers[name]
        first = Access(name, (number(0),) * len(sums.shape))
        nodes.append(RegisterFence(first, sums.element_count))
    return tuple(nodes)
