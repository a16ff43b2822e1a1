"""Long sums in registers: short runs of terms, each flushed into a compensated total.

After a run, `total + sum` is rounded into `total`, and the error of that addition stays in `sum` as
the start of the next run. That is Kahan's summation over the runs, and needs no float64.
"""

from collections.abc import Callable
from dataclasses import replace
from math import prod

from kernelgen.ir.dtypes import INDEX
from kernelgen.ir.expr import Access, Const, Expr, Op, Var, is_op
from kernelgen.lower.building import arithmetic, number, unrolled
from kernelgen.lower.environment import Environment
from kernelgen.lower.intrinsics import Multiply
from kernelgen.lower.long_sums import LONG
from kernelgen.lower.program import (
    Body,
    DoWhile,
    For,
    If,
    Launch,
    Node,
    Store,
    VectorStore,
    arrays_in,
    rewrite_nodes,
    users_of,
)

_RUN = 64
_RUN_OF_A_TILE = 512
_TILE_CELLS = 32
"""An accumulator with more cells takes longer runs, since its totals will not fit the registers."""
_FLOAT = "float32"


def flush_long_sums(env: Environment, launch: Launch) -> Launch:
    """Cut into runs the loops that only add to a private float32 sum, if that may be long."""
    for name in sorted(env.flushed):
        if name in arrays_in(launch.body):
            flush = _Flusher(env, name).flushed_loop
            launch = replace(launch, body=rewrite_nodes(launch.body, flush))
    return launch


def _added_cell(node: Node, name: str) -> Access | None:
    """The cell of `name` that the node adds to, if that is all that it does with the variable."""
    if isinstance(node, Multiply):
        return node.sums if node.sums.array == name else None
    if not isinstance(node, Store | VectorStore) or node.target.array != name:
        return None
    return node.target if _has_as_term(node.value, node.target) else None


def _has_as_term(value: Expr, cell: Access) -> bool:
    """Whether `value` is the cell plus what does not depend on its variable."""
    if not isinstance(value, Op):
        return value is cell
    users = [arg for arg in value.args if cell.array in arg.arrays]
    is_conversion = value.name in ("cast", "vector") and value.dtype in (_FLOAT, "float64")
    is_sum = value.name == "add" or (value.name == "subtract" and users == [value.args[0]])
    return (is_conversion or is_sum) and len(users) == 1 and _has_as_term(users[0], cell)


def _most_iterations(loop: For) -> int | None:
    stops = loop.stop.args if is_op(loop.stop, "minimum") else ()
    stop = next((end for end in (loop.stop, *stops) if isinstance(end, Const)), None)
    if stop is None or not isinstance(loop.start, Const):
        return None
    return int((stop.value - loop.start.value).real)


class _Flusher:
    """Rewrites the loops that add to one accumulator."""

    def __init__(self, env: Environment, name: str) -> None:
        self.symbols, self.name = env.symbols, name
        self.shape = [int(n.value.real) for n in env.buffers[name].shape if isinstance(n, Const)]
        self.run = _RUN if prod(self.shape) <= _TILE_CELLS else _RUN_OF_A_TILE
        self.total = env.symbols.add_buffer(f"{name}_flushed", _FLOAT, "private", *self.shape)
        self.rounded = Access(env.symbols.add_buffer(f"{name}_rounded", _FLOAT, "private"))
        self.axes = [env.symbols.namer.name("cell") for _ in self.shape]

    def flushed_loop(self, node: Node) -> Body | None:
        """The code for an outermost loop that only adds to the accumulator."""
        if not isinstance(node, For | DoWhile):
            return None
        users = users_of(self.name, (node,))
        if not users or not all(_added_cell(user, self.name) for user in users):
            return None
        code, _ = self._with_flushes((node,))
        if not users_of(self.total, code):
            return (node,)
        # Minus zero changes nothing that it is added to.
        start = self._for_each_cell(lambda part, total: [Store(total, Const(-0.0, _FLOAT))])
        end = self._for_each_cell(lambda part, total: [Store(part, _float("add", part, total))])
        if isinstance(node, For) and (node.start.arrays or node.stop.arrays):
            is_long = arithmetic("less", LONG, arithmetic("subtract", node.stop, node.start))
            return (If(is_long, (*start, *code, *end), (node,)),)
        return (*start, *code, *end)

    def _with_flushes(self, body: Body) -> tuple[Body, int]:
        """The code, and the most terms that it adds to one cell with no flush after them."""
        nodes: list[Node] = []
        terms = 0
        for node in body:
            code: Body
            if isinstance(node, If):
                then, first = self._with_flushes(node.body)
                otherwise, second = self._with_flushes(node.otherwise)
                code, added = (replace(node, body=then, otherwise=otherwise),), max(first, second)
            elif isinstance(node, For):
                code, added = self._for(node)
            elif isinstance(node, DoWhile):
                code, added = self._while(node), 0
            else:
                code, added = (node,), int(_added_cell(node, self.name) is not None)
            nodes += code
            terms += added
        return tuple(nodes), terms

    def _for(self, loop: For) -> tuple[Body, int]:
        cells = [_added_cell(user, self.name) for user in users_of(self.name, loop.body)]
        body, terms = self._with_flushes(loop.body)
        loop, count = replace(loop, body=body), _most_iterations(loop)
        is_unrolled = loop.kind in ("unrolled", "simd")
        if not terms or (is_unrolled and all(cell and loop.iname in cell.names for cell in cells)):
            return (loop,), terms
        if count is not None and (is_unrolled or count * terms <= self.run):
            return (loop,), count * terms
        length, run = max(self.run // terms, 1), Var(self.symbols.namer.name(f"{loop.iname}_run"))
        start, iterations = arithmetic("multiply", length, run), loop.stop
        if loop.start is not number(0):
            start = arithmetic("add", loop.start, start)
            iterations = arithmetic("subtract", loop.stop, loop.start)
        stop = arithmetic("minimum", arithmetic("add", start, length), loop.stop)
        runs = arithmetic("floor_divide", arithmetic("add", iterations, length - 1), length)
        body = (replace(loop, start=start, stop=stop), *self._flush())
        return (For(run.name, number(0), runs, body, scoped=loop.scoped),), 0

    def _while(self, loop: DoWhile) -> Body:
        body, terms = self._with_flushes(loop.body)
        if not terms:
            return (replace(loop, body=body),)
        count = Access(self.symbols.add_buffer(f"{self.name}_terms", INDEX, "private"))
        restart = Store(count, number(0))
        body += (
            Store(count, arithmetic("add", count, terms)),
            If(arithmetic("less", self.run, count), (*self._flush(), restart)),
        )
        return restart, replace(loop, body=body)

    def _flush(self) -> Body:
        rounded = self.rounded

        def flush(part: Access, total: Access) -> list[Node]:
            error = _float("subtract", part, _float("subtract", rounded, total))
            is_finite = Op("isfinite", (rounded,), "bool")
            return [
                Store(rounded, _float("add", total, part)),
                Store(part, _float("where", is_finite, error, Const(0.0, _FLOAT))),
                Store(total, rounded),
            ]

        return self._for_each_cell(flush)

    def _for_each_cell(self, code: Callable[[Access, Access], list[Node]]) -> Body:
        index = tuple(map(Var, self.axes))
        loops = dict(zip(self.axes, map(range, self.shape), strict=True))
        return unrolled(loops, code(Access(self.name, index), Access(self.total, index)))


def _float(name: str, *operands: Expr) -> Op:
    return Op(name, operands, _FLOAT)
