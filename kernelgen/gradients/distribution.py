"""Freeing parallel loops of additions that meet: they become gathers, or else are atomic."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, groupby
from typing import NamedTuple

from kernelgen.analysis.accesses import subscript_form
from kernelgen.analysis.ranges import hull, in_terms_of, project, pruned
from kernelgen.gradients.blocks import (
    FLOAT_SUM,
    Workspace,
    add_to,
    assign,
    in_loops,
    inames_in,
    inside,
    renamed,
    when,
    with_each,
    with_only,
    written_in,
)
from kernelgen.gradients.definitions import add_up, merge_sums
from kernelgen.gradients.gathers import ONE, Outside, axis_names, box_of, gather, loop_domains
from kernelgen.gradients.pieces import few_affine_pieces
from kernelgen.gradients.recurrences import keeps_iterations_apart
from kernelgen.ir import source
from kernelgen.ir.affine import (
    Affine,
    affine,
    condition_of,
    constraints_of,
    equal,
    loop_renamer,
    variable,
    within,
)
from kernelgen.ir.expr import (
    Access,
    Const,
    Expr,
    Op,
    Var,
    all_of,
    conjuncts,
    is_op,
    negate,
    walk,
    walk_lazily,
)
from kernelgen.ir.source import Assign, Block, For, If, Node, While, variables_in
from kernelgen.ir.statement import Loop, Statement
from kernelgen.ir.unfold import restrict_statement


class _Leaf(NamedTuple):
    node: Assign
    statement: Statement
    """The node with the loops and conditions around it. Its value is what it adds, if it does."""


@dataclass
class Distributor:
    """An atomic addition is one that may be reordered. It stays atomic only if it has to."""

    work: Workspace
    parallel: Collection[str]

    def block(
        self, block: Block, outside: Outside, contended: frozenset[str] = frozenset()
    ) -> Block:
        nodes = tuple(new for node in block for new in self._node(node, outside, contended))
        return self._without_zeros(nodes, outside)

    def _tidied(self, loop: For, outside: Outside) -> For:
        """Without the zeros of its scalars, which could no longer go once they were arrays."""
        known = inside(loop, outside)
        body = tuple(self._tidied(n, known) if isinstance(n, For) else n for n in loop.body)
        return replace(loop, body=self._without_zeros(body, known))

    def _without_zeros(self, block: Block, outside: Outside) -> Block:
        """An array is not cleared for an addition that can just as well set each element."""
        nodes = list(block)
        for at in reversed(range(len(nodes))):
            (zero, *others) = _leaves((nodes[at],))
            if others or zero.node.value is not Const(0.0) or not self._covers(zero, outside):
                continue
            name = zero.node.target.array
            users = [n for n in range(at + 1, len(nodes)) if name in variables_in((nodes[n],))]
            if users and (changed := self._set_by(nodes[users[0]], name, outside)):
                nodes[users[0]] = changed
                del nodes[at]
        return tuple(nodes)

    def _set_by(self, nest: Node, name: str, outside: Outside) -> Node | None:
        """The nest, if its first use of the array is an addition to each element."""
        heads = [node for node in source.nodes((nest,)) if not isinstance(node, Assign)]
        if any(isinstance(n, While) or name in source.expressions(n)[0].arrays for n in heads):
            return None
        first, *later = (leaf for leaf in _leaves((nest,)) if name in variables_in((leaf.node,)))
        node, term = first.node, first.statement.value
        if (node.atomic and node is not nest) or node.tags != FLOAT_SUM or name in term.arrays:
            return None
        if node.target.array != name or not self._covers(first, outside):
            return None
        uses = walk(*source.expressions_in(tuple(leaf.node for leaf in later)))
        if any(isinstance(e, Access) and e.array == name and e is not node.target for e in uses):
            return None
        if any(leaf.statement.loops != first.statement.loops for leaf in later):
            return None
        position = next(n for n, leaf in enumerate(_leaves((nest,))) if leaf.node is node)
        numbers = count()
        return with_each(
            (nest,), lambda a: assign(a.target, term, a.line) if next(numbers) == position else a
        )[0]

    def _covers(self, leaf: _Leaf, outside: Outside) -> bool:
        """Whether it reaches each element of its array once."""
        shape = self.work.variables[leaf.node.target.array].shape
        return gather(outside, replace(leaf.statement, value=ONE), shape) is ONE

    def _node(self, node: Node, outside: Outside, contended: frozenset[str]) -> Block:
        if isinstance(node, Assign):
            return self._assignment(node, node.target.array in contended)
        if isinstance(node, For) and node.iname in self.parallel:
            node = self._within_arrays(self._tidied(node, outside), outside)
            leaves = list(_leaves((node,)))
            meeting = self._meeting(node, leaves)
            if gathered := self._gatherable(node, leaves, meeting - contended, outside):
                return self.block(self._cut(node, leaves, gathered, outside), outside, contended)
            contended |= meeting
        node = replace(node, body=self.block(node.body, inside(node, outside), contended))
        if isinstance(node, If):
            node = replace(node, otherwise=self.block(node.otherwise, outside, contended))
        return (node,)

    def _within_arrays(self, loop: For, outside: Outside) -> For:
        """A loop over rows from data, with the bounds that its subscripts must have kept to."""
        if not inames_in(loop.body) or self.work.span_of(loop, outside):
            return loop
        leaves = list(_leaves(loop.body))
        common = set.intersection(*(set(leaf.statement.domain) for leaf in leaves))
        always = [n for n, s in leaves if not s.conditions and common.issuperset(s.domain)]
        for read, under in walk_lazily(*((node.value, ()) for node in always)):
            if isinstance(read, Access) and not under and Var(loop.iname) in read.index:
                extent = self.work.variables[read.array].shape[read.index.index(Var(loop.iname))]
                in_range = condition_of(within(variable(loop.iname), 0, extent))
                return replace(loop, domain=all_of([loop.domain, in_range]))
        return loop

    def _assignment(self, node: Assign, is_contended: bool) -> Block:
        if not (node.atomic and is_contended):
            return (replace(node, atomic=False),)
        name, operand = source.as_update(node.target, node.value) or ("", node.value)
        if node.target.array not in operand.arrays:
            return (node,)
        term = self.work.scalar("term")
        return assign(term, operand, node.line), replace(node, value=Op(name, (node.target, term)))

    def _meeting(self, loop: For, leaves: Sequence[_Leaf]) -> set[str]:
        """The arrays to an element of which two iterations may add."""
        inames, targets = inames_in((loop,)), defaultdict(list)
        for node, _ in leaves:
            if _adds(node) and loop.iname not in self.work.owners.get(node.target.array, ()):
                targets[node.target.array].append(tuple(map(subscript_form, node.target.index)))
        return {
            n for n, own in targets.items() if not keeps_iterations_apart(own, loop.iname, inames)
        }

    def _gatherable(
        self, loop: For, leaves: Sequence[_Leaf], arrays: set[str], outside: Outside
    ) -> set[str]:
        if not arrays or not self.work.span_of(loop, outside):
            return set()
        for node in source.nodes(loop.body):
            if isinstance(node, While):
                return set()
            if isinstance(node, For) and (node.iname not in self.parallel or node.domain.arrays):
                return set()
        gatherable = set()
        for array in arrays:
            own = [leaf for leaf in leaves if _adds(leaf.node) and leaf.node.target.array == array]
            is_total = all(leaf.node.target.names <= outside.sizes for leaf in own)
            # A total is better taken in passing than in a loop of its own.
            kinds = (list(run) for _, run in groupby(own, lambda leaf: _reach_of(leaf, outside)))
            if len(own) == len(leaves) or not is_total:
                if all(self._gathered(run, outside) for run in kinds):
                    gatherable.add(array)
        return gatherable

    def _cut(self, loop: For, leaves: Sequence[_Leaf], arrays: set[str], outside: Outside) -> Block:
        """The nest as several, of which those that add to the `arrays` are gathers."""

        def kind_of(position: int) -> object:
            leaf = leaves[position]
            return (
                _adds(leaf.node) and leaf.node.target.array in arrays and _reach_of(leaf, outside)
            )

        runs = [(kind, set(run)) for kind, run in groupby(range(len(leaves)), kind_of)]
        seen: set[str] = set()
        crossing: set[str] = set()
        for _, run in runs:
            part = _part((loop,), run)
            crossing |= seen & variables_in(part)
            seen |= written_in(part)
        (nest,), _ = self._expanded((loop,), crossing, outside)
        leaves = list(_leaves((nest,)))
        return tuple(
            node
            for kind, run in runs
            for node in (
                self._gathered([leaves[at] for at in sorted(run)], outside)
                if kind
                else _part((nest,), run)
            )
        )

    def _expanded(self, block: Block, names: set[str], outside: Outside) -> tuple[Block, set[str]]:
        """Gives these temporaries an axis for each loop that owns them. Also gives the new ones."""
        nodes: list[Node] = []
        made: set[str] = set()
        for node in block:
            if isinstance(node, If):
                otherwise, own = self._expanded(node.otherwise, names, outside)
                node, made = replace(node, otherwise=otherwise), made | own
            if not isinstance(node, Assign):
                body, own = self._expanded(node.body, names, inside(node, outside))
                if isinstance(node, For):
                    written = written_in(body) & names & self.work.owners.keys()
                    own |= {n for n in written if self.work.owners[n][-1] == node.iname}
                    values = self.work.span_of(node, outside)
                    assert values
                    wider = self.work.with_axis(own, values.length)
                    body = renamed(body, wider, (variable(node.iname) - values.start).expr)
                    own = set(wider.values())
                node, made = replace(node, body=body), made | own
            nodes.append(node)
        return tuple(nodes), made

    def _gathered(self, leaves: Sequence[_Leaf], outside: Outside) -> Block:
        """One addition for each element that these reach. Nothing, if that cannot be had."""
        target, line = leaves[0].node.target, leaves[0].node.line
        array, targets = self.work.variables[target.array], [leaf.node.target for leaf in leaves]
        if any(each.arrays != {array.name} for each in targets):
            return ()
        index, free, fixed = list(target.index), list[int](), list[Affine]()
        for axis, subscript in enumerate(target.index):
            if subscript.names <= outside.sizes:
                fixed += within(affine(subscript), 0, array.shape[axis])
            else:
                free.append(axis)
                index[axis] = Var(axis_names(len(free))[-1])
        shape, pieces = tuple(array.shape[axis] for axis in free), []
        for _, statement in leaves:
            cell = Access(array.name, tuple(statement.target.index[axis] for axis in free))
            if not (own := few_affine_pieces(outside, replace(statement, target=cell))):
                return ()
            pieces += own
        region = pruned((*fixed, *box_of(shape), *_reached(pieces, outside)), outside.facts)
        within_region = Outside(outside.facts + region, outside.sizes)
        terms = [term for piece in pieces if (term := gather(within_region, piece, shape))]
        if len(terms) < len(pieces):
            return ()
        cell, axes = Access(array.name, tuple(index)), axis_names(len(free))
        addition = add_to(cell, add_up(merge_sums(terms)), line)
        block: Block = (replace(addition, atomic=False, tags=leaves[0].node.tags),)
        bounds = tuple(c for c in region if not c.names.isdisjoint(axes))
        inames = [self.work.namer.name("e") for _ in axes]
        block = in_loops(inames, loop_domains(axes, bounds), block)
        block = source.rewritten(block, loop_renamer(dict(zip(axes, inames, strict=True))))
        return when([condition_of(c for c in region if c not in bounds)], block, line)


def _reach_of(leaf: _Leaf, outside: Outside) -> tuple[str, tuple[Expr | None, ...]]:
    """The array, and those subscripts that the nest's loops leave alone."""
    target = leaf.node.target
    return target.array, tuple(s if s.names <= outside.sizes else None for s in target.index)


def _reached(additions: Sequence[Statement], outside: Outside) -> Iterator[Affine]:
    """Constraints on the elements that they add to."""
    axes, systems = axis_names(len(additions[0].target.index)), []
    for addition in additions:
        cells = zip(addition.target.index, axes, strict=True)
        at_cell = tuple(c for s, axis in cells for c in equal(affine(s), variable(axis)))
        systems.append(project(addition.domain + at_cell, in_terms_of({*outside.sizes, *axes})))
    for constraint in hull(systems):
        if all(isinstance(atom, Var) or atom.names.isdisjoint(axes) for atom in constraint.terms):
            yield constraint


def _adds(node: Assign) -> bool:
    return node.atomic and is_op(node.value, "add")


def _part(block: Block, positions: Collection[int]) -> Block:
    numbers = count()
    return with_only(block, lambda node: next(numbers) in positions)


def _leaves(block: Block, place: Statement | None = None) -> Iterator[_Leaf]:
    for node in block:
        here = place or Statement("", Access(""), Access(""), node.line)
        if isinstance(node, Assign):
            update = source.as_update(node.target, node.value)
            value = update[1] if update else node.value
            yield _Leaf(node, replace(here, target=node.target, value=value))
            continue
        tests = conjuncts(source.expressions(node)[0])
        if isinstance(node, For):
            bounds = tuple(c for test in tests for c in constraints_of(test) or ())
            here = replace(here, loops=(*here.loops, Loop(node.iname)), domain=here.domain + bounds)
            tests = tuple(test for test in tests if constraints_of(test) is None)
        yield from _leaves(node.body, restrict_statement(here, tests))
        if isinstance(node, If):
            yield from _leaves(node.otherwise, restrict_statement(here, (negate(node.condition),)))
