"""Writing and pruning the blocks of a sequential program."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from kernelgen.analysis.ranges import Span, in_terms_of, span
from kernelgen.gradients.gathers import Outside
from kernelgen.ir import source
from kernelgen.ir.affine import (
    Affine,
    condition_of,
    split_convex,
    variable,
    within,
)
from kernelgen.ir.expr import (
    TRUE,
    Access,
    Expr,
    Op,
    Reduce,
    Var,
    access_rewriter,
    all_of,
    lazy_children,
    nodes_of,
)
from kernelgen.ir.kernel import Namer
from kernelgen.ir.source import Assign, Block, For, If, Line, Node, While, assignments
from kernelgen.ir.variable import UserTemporary, Variable

FLOAT_SUM = frozenset({"float sum"})
"""The tag of an addition whose term is sure to be a float."""


def assign(target: Access, value: Expr, line: Line) -> Assign:
    return Assign(target, value, line, "")


def add_to(target: Access, value: Expr, line: Line) -> Assign:
    """An addition of a float, which may be reordered."""
    return Assign(target, Op("add", (target, value)), line, "", atomic=True, tags=FLOAT_SUM)


def when(conditions: Iterable[Expr], block: Block, line: Line) -> Block:
    test = all_of(conditions)
    return block if test is TRUE or not block else (If(test, block, (), line),)


def in_loops(inames: Sequence[str], domains: Iterable[Expr], body: Block) -> Block:
    """The first loop is the outermost."""
    for iname, domain in reversed(list(zip(inames, domains, strict=True))):
        body = (For(iname, domain, body, body[0].line),)
    return body


def over_box(inames: Sequence[str], extents: Sequence[Affine], body: Block) -> Block:
    axes = zip(inames, extents, strict=True)
    return in_loops(inames, (condition_of(within(variable(i), 0, n)) for i, n in axes), body)


def written_in(block: Block) -> set[str]:
    return {node.target.array for node in assignments(block)}


def read_in(block: Block) -> set[str]:
    return set().union(*map(_own_reads, source.nodes(block)))


def _own_reads(node: Node) -> frozenset[str]:
    if isinstance(node, Assign):
        return node.value.arrays.union(*(subscript.arrays for subscript in node.target.index))
    return source.expressions(node)[0].arrays


def inames_in(block: Block) -> set[str]:
    return {node.iname for node in source.nodes(block) if isinstance(node, For)}


def inside(node: For | If | While, outside: Outside) -> Outside:
    """What is known in the node's body."""
    facts = outside.facts + split_convex(source.expressions(node))[0]
    return Outside(facts, outside.sizes | {node.iname} if isinstance(node, For) else outside.sizes)


def renamed(block: Block, names: Mapping[str, str], *leading: Expr) -> Block:
    """The block with new names for some variables, and `leading` before their subscripts."""
    rename = access_rewriter(names, lambda old, index: Access(names[old.array], (*leading, *index)))
    return source.rewritten(block, rename) if names else block


def always_evaluated(values: Iterable[Expr]) -> set[Expr]:
    """The nodes that are neither in a branch nor in a reduction's loop."""
    found, pending = set(), list(values)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            if not isinstance(node, Reduce):
                pending += (child for child, under in lazy_children(node) if not under)
    return found


def with_each(block: Block, change: Callable[[Assign], Assign]) -> Block:
    return source.with_nodes_changed(block, lambda n: change(n) if isinstance(n, Assign) else n)


def with_only(block: Block, keeps: Callable[[Assign], bool]) -> Block:
    """Those assignments that it `keeps`, which is asked in text order."""
    kept: list[Node] = []
    for node in block:
        node = source.with_bodies(node, lambda body, _: with_only(body, keeps))
        if keeps(node) if isinstance(node, Assign) else any(assignments((node,))):
            kept.append(node)
    return tuple(kept)


def without_dead_code(block: Block, live: frozenset[str]) -> tuple[Block, frozenset[str]]:
    """What it takes to give the `live` variables their values, and the variables that it reads."""
    kept: list[Node] = []
    for node in reversed(block):
        if isinstance(node, Assign):
            if node.target.array not in live:
                continue
            live = live if node.target.index else live - {node.target.array}
        elif isinstance(node, If):
            body, before_body = without_dead_code(node.body, live)
            otherwise, before_otherwise = without_dead_code(node.otherwise, live)
            if not (body or otherwise):
                continue
            node = replace(node, body=body, otherwise=otherwise)
            live = before_body | before_otherwise
        else:
            if live.isdisjoint(written_in(node.body)):
                continue
            live |= _own_reads(node)
            body, before_body = without_dead_code(node.body, live)
            while not before_body <= live:
                live |= before_body
                body, before_body = without_dead_code(node.body, live)
            node = replace(node, body=body)
        live |= _own_reads(node)
        kept.append(node)
    return tuple(reversed(kept)), live


def with_own_names(block: Block, namer: Namer, ids: Namer, outer: Mapping[str, str] = {}) -> Block:
    """Each loop and each assignment gets a name that no other has."""

    def named(node: Node) -> Node:
        own = [node.iname] if isinstance(node, For) else []
        own += (i for each in nodes_of(Reduce, *source.expressions(node)) for i in each.inames)
        names = {**outer, **{iname: namer.name(stem_of(iname)) for iname in dict.fromkeys(own)}}
        node = source.with_expressions(node, partial(source.with_inames_renamed, names))
        if isinstance(node, Assign):
            node = replace(node, id=ids.name(node.target.array))
        elif isinstance(node, For):
            node = replace(node, iname=names[node.iname])
        return source.with_bodies(node, lambda body, _: with_own_names(body, namer, ids, names))

    return tuple(map(named, block))


def stem_of(name: str) -> str:
    """The name without what was added to set it apart."""
    return re.sub(r"^%|(?<=.)(_\d+)+$", "", name)


@dataclass
class Workspace:
    """The variables of a program that is being written."""

    namer: Namer
    sizes: frozenset[str]
    variables: dict[str, Variable]
    owners: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For a temporary, the loops within one iteration of which its values live."""

    def temporary(self, stem: str, shape: tuple[Affine, ...] = (), dtype: str | None = None) -> str:
        name = self.namer.name(stem)
        self.variables[name] = UserTemporary(name, dtype, shape)
        return name

    def scalar(self, stem: str, dtype: str | None = None) -> Access:
        return Access(self.temporary(stem, dtype=dtype))

    def with_axis(self, names: Collection[str], extent: Affine) -> dict[str, str]:
        """For each variable, a new one with a leading axis."""
        old = (self.variables[name] for name in sorted(names))
        return {v.name: self.temporary(stem_of(v.name), (extent, *v.shape), v.dtype) for v in old}

    def span_of(self, loop: For, outside: Outside) -> Span | None:
        """A stretch that holds the loop's values, unless data alone bounds them."""
        use = inside(loop, outside).facts, variable(loop.iname)
        return span([use], in_terms_of(outside.sizes), self.sizes)

    def filled(self, name: str, value: Expr | str, line: Line) -> Block:
        """Sets each element of a variable to a literal, or to that of the variable `value`."""
        shape = self.variables[name].shape
        inames = [self.namer.name("e") for _ in shape]
        index = tuple(map(Var, inames))
        element = Access(value, index) if isinstance(value, str) else value
        return over_box(inames, shape, (assign(Access(name, index), element, line),))
