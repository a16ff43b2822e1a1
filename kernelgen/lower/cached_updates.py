"""Atomic additions that a block gathers in local memory, and passes on at its end.

A launch that does nothing else with an array cannot tell when its additions land, nor in what
order. So this needs no proof, beyond that test.
"""

from dataclasses import replace
from math import ceil

from kernelgen.ir.dtypes import itemsize, kind
from kernelgen.ir.expr import Access, Const, Op, Var
from kernelgen.lower.building import arithmetic, number, plus, times
from kernelgen.lower.environment import Environment
from kernelgen.lower.outline import thread_number
from kernelgen.lower.program import (
    Atomic,
    Barrier,
    Body,
    For,
    If,
    Launch,
    Node,
    Store,
    rewrite_nodes,
    users_of,
)
from kernelgen.lower.statements import conjunction


def gather_updates(env: Environment, launch: Launch) -> Launch:
    """For the arrays that `cache_updates` has named, in blocks of a fixed size."""
    threads_are_loops = bool(env.threads) and not env.machine.has_threads
    if threads_are_loops or launch.producer or thread_number(env.threads)[1].terms:
        return launch
    for array, cells in env.knl.schedule.cached_updates:
        if array in env.written and _is_only_added_to(env, launch.body, array):
            launch = replace(launch, body=_through_a_cache(env, launch.body, array, cells))
    return launch


def _is_only_added_to(env: Environment, body: Body, array: str) -> bool:
    def adds(node: Node) -> bool:
        if not (isinstance(node, Atomic) and node.op == "add" and node.old is None):
            return False
        return all(array not in operand.arrays for operand in (node.value, *node.target.index))

    buffer = env.buffers[array]
    is_plain = kind(buffer.dtype) in "iuf" and itemsize(buffer.dtype) >= 4
    return is_plain and buffer.space == "global" and all(map(adds, users_of(array, body)))


def _through_a_cache(env: Environment, body: Body, array: str, cells: int) -> Body:
    dtype, (thread, threads) = env.buffers[array].dtype, thread_number(env.threads)
    rounds = ceil(cells / max(threads.const, 1))
    cells = rounds * max(threads.const, 1)
    cache = env.symbols.add_buffer(f"{array}_cache", dtype, "local", cells)

    def redirect(node: Node) -> Body | None:
        if not (isinstance(node, Atomic) and node.target.array == array):
            return None
        (offset,) = node.target.index
        tests = arithmetic("less", -1, offset), arithmetic("less", offset, cells)
        near: Node = replace(node, target=(cell := Access(cache, (offset,))))
        if not env.machine.has_threads:
            near = Store(cell, Op("add", (cell, node.value), dtype), node.line)
        return (If(conjunction(list(tests)), (near,), (node,), likely=not env.machine.has_threads),)

    iname, zero = env.symbols.namer.name(f"{array}_round"), Const(0, dtype)
    first = env.values(env.outline.in_block).index(thread)
    index = (plus(times(number(cells // rounds), Var(iname)), first),)
    cell = Access(cache, index)
    # A cell beyond the array has stayed zero.
    flush = If(Op("not_equal", (cell, zero), "bool"), (Atomic(Access(array, index), "add", cell),))
    clear, pass_on = (
        For(iname, number(0), number(rounds), (n,)) for n in (Store(cell, zero), flush)
    )
    return clear, Barrier(), *rewrite_nodes(body, redirect), Barrier(), pass_on
