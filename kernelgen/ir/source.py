"""The program as it was written: what a kernel means, whatever its schedule."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from kernelgen.errors import KernelgenError
from kernelgen.ir.affine import with_tidy_subscripts
from kernelgen.ir.expr import (
    Access,
    Expr,
    Op,
    Reduce,
    Rewriter,
    Var,
    negate,
    reduced_inames,
    rewriter,
)
from kernelgen.ir.records import replace
from kernelgen.ir.variable import Variable

_COMMUTATIVE = (
    *("add", "multiply", "minimum", "maximum"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "logical_and", "logical_or", "and", "or"),
)


class Line(NamedTuple):
    number: int
    text: str
    file: str = ""

    def __str__(self) -> str:
        text = self.text if len(self.text) <= 200 else self.text[:200] + " ..."
        place = f"{self.number} of {self.file}" if self.file else self.number
        return f"  line {place} | {text}"


@contextmanager
def on_line(line: Line) -> Iterator[None]:
    """Adds the line to any error that does not quote one yet."""
    try:
        yield
    except KernelgenError as error:
        if "\n  line " not in str(error):
            error.args = (f"{error}\n{line}",)
        raise


@dataclass(frozen=True)
class Assign:
    target: Access
    value: Expr
    line: Line
    id: str
    atomic: bool = False
    tags: frozenset[str] = frozenset()


@dataclass(frozen=True)
class For:
    """Runs `body` for each `iname` that satisfies `domain`, in rising order."""

    iname: str
    domain: Expr
    body: "Block"
    line: Line

    @property
    def is_implicit(self) -> bool:
        """Whether it is there only because its statements use `iname`, with no line of its own."""
        return any(node.line == self.line for node in assignments(self.body))


@dataclass(frozen=True)
class If:
    condition: Expr
    body: "Block"
    otherwise: "Block"
    line: Line


@dataclass(frozen=True)
class While:
    condition: Expr
    body: "Block"
    line: Line


Node = Assign | For | If | While
Block = tuple[Node, ...]


@dataclass(frozen=True)
class Source:
    """A sequential program with its declarations. Only a change of meaning replaces it."""

    body: Block
    arguments: tuple[Variable, ...] = ()
    temporaries: tuple[Variable, ...] = ()
    assumptions: tuple[Expr, ...] = ()
    indices: tuple[str, ...] = ()
    """The temporaries that only name an index, as in `<> row = 2*i`. A use means that index."""

    def rewritten(self, rewrite: Rewriter) -> "Source":
        return Source(
            rewritten(self.body, rewrite),
            tuple(argument.rewritten(rewrite) for argument in self.arguments),
            tuple(temporary.rewritten(rewrite) for temporary in self.temporaries),
            tuple(map(rewrite, self.assumptions)),
            self.indices,
        )


def nodes(block: Block) -> Iterator[Node]:
    """Every node, in text order."""
    for node in block:
        yield node
        if not isinstance(node, Assign):
            yield from nodes(node.body)
        if isinstance(node, If):
            yield from nodes(node.otherwise)


def assignments(block: Block) -> Iterator[Assign]:
    return (node for node in nodes(block) if isinstance(node, Assign))


def loop_names(block: Block) -> set[str]:
    """Those of its loops and of its reductions."""
    loops = {node.iname for node in nodes(block) if isinstance(node, For)}
    return loops | reduced_inames(*expressions_in(block))


def length(block: Block) -> int:
    """The positions that a block takes. The branches of an `if` take theirs in the same body."""
    branches = (length(n.body) + length(n.otherwise) for n in block if isinstance(n, If))
    return len(block) + sum(branches)


def as_update(target: Expr, value: Expr) -> tuple[str, Expr] | None:
    """`op` and `e`, if `value` is `target op e`."""
    if not isinstance(value, Op) or len(value.args) != 2:
        return None
    name, (left, right) = value.name, value.args
    if left is target and name in (*_COMMUTATIVE, "subtract"):
        return name, right
    if right is target and name in _COMMUTATIVE:
        return name, left
    return None


def expressions(node: Node) -> tuple[Expr, ...]:
    """The node's own expressions, without those of its body."""
    if isinstance(node, Assign):
        return node.target, node.value
    return (node.domain if isinstance(node, For) else node.condition,)


def expressions_in(block: Block) -> Iterator[Expr]:
    return (expr for node in nodes(block) for expr in expressions(node))


def variables_in(block: Block) -> frozenset[str]:
    """Those that it reads or writes."""
    return frozenset().union(*(expr.arrays for expr in expressions_in(block)))


def with_expressions(node: Node, rewrite: Rewriter) -> Node:
    """The node with its own expressions rewritten, but not those of its body."""
    if isinstance(node, Assign):
        return replace(node, target=node.target.rewritten(rewrite), value=rewrite(node.value))
    if isinstance(node, For):
        return replace(node, domain=rewrite(node.domain))
    return replace(node, condition=rewrite(node.condition))


def with_bodies(node: Node, change: Callable[[Block, Expr], Block]) -> Node:
    """`change` is given each body, and the condition under which it starts."""
    if isinstance(node, Assign):
        return node
    node = replace(node, body=change(node.body, *expressions(node)))
    if isinstance(node, If):
        return replace(node, otherwise=change(node.otherwise, negate(node.condition)))
    return node


def with_nodes_changed(block: Block, change: Callable[[Node], Node]) -> Block:
    """Inner nodes come first."""
    return tuple(
        change(with_bodies(node, lambda body, _: with_nodes_changed(body, change)))
        for node in block
    )


def rewritten(block: Block, rewrite: Rewriter) -> Block:
    return with_nodes_changed(block, lambda node: with_expressions(node, rewrite))


def with_inames_renamed(names: Mapping[str, str], expr: Expr) -> Expr:
    """Those of its reductions too."""

    def rename(node: Expr) -> Expr:
        if isinstance(node, Reduce):
            inames = tuple(names.get(iname, iname) for iname in node.inames)
            return Reduce(node.op, inames, node.domains, node.body)
        if isinstance(node, Var):
            return Var(names.get(node.name, node.name))
        return with_tidy_subscripts(node)

    return rewriter(rename)(expr)


def with_loops_renamed(block: Block, names: Mapping[str, str]) -> Block:
    def rename(node: Node) -> Node:
        if isinstance(node, For):
            return For(names.get(node.iname, node.iname), node.domain, node.body, node.line)
        return node

    return with_nodes_changed(rewritten(block, partial(with_inames_renamed, names)), rename)
