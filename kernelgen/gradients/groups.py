"""Gradients of rows that come in groups with weights of their own, as in a mixture of experts.

Groups may overlap, and then the last one *owns* the row. So the gradient is that of one group that
has all the rows, with its nests run for each group in turn. What they compute for a row is
overwritten as the kernel's results were, and a sum over rows takes only those that its group owns.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from kernelgen.analysis.products import as_integer
from kernelgen.errors import KernelgenError
from kernelgen.frontend.assembly import rebuilt
from kernelgen.gradients import blocks
from kernelgen.gradients.gathers import only_if
from kernelgen.ir import source
from kernelgen.ir.affine import (
    Affine,
    condition_of,
    least,
    split_convex,
    substitution,
    variable,
    within,
)
from kernelgen.ir.expr import (
    Access,
    Const,
    Expr,
    Op,
    Reduce,
    Var,
    access_rewriter,
    all_of,
    is_op,
    rewriter,
    walk,
)
from kernelgen.ir.kernel import Kernel, Namer
from kernelgen.ir.source import Assign, Block, For, Node
from kernelgen.ir.variable import Size, Variable

ReverseMode = Callable[[Kernel, Mapping[str, str], Mapping[str, str]], Kernel]


def through_groups(
    knl: Kernel, results: Mapping[str, Variable], seeds: Mapping[str, Variable], derive: ReverseMode
) -> tuple[Block, list[Variable]] | None:
    """The gradient's program and its temporaries, if the kernel is a loop over such groups."""
    *before, loop = knl.source.body
    clearing = source.assignments(tuple(before))
    is_alone = all(not node.value.arrays and node.target.array in seeds for node in clearing)
    if not (is_alone and isinstance(loop, For)):
        return None
    ragged = [n for n in source.nodes(loop.body) if isinstance(n, For) and n.domain.arrays]
    if loop.domain.arrays or len(ragged) != 1 or not (knl.read | results.keys()).isdisjoint(seeds):
        return None
    namer = knl.namer()
    namer.taken.update(each.name for each in (*results.values(), *seeds.values()))
    groups = _Groups(knl, loop, ragged[0], namer, namer.name("rows"))
    with suppress(KernelgenError):
        if groups.suit(results):
            names = ({name: v.name for name, v in each.items()} for each in (results, seeds))
            return groups.gradient(derive(groups.single(results), *names), results)
    return None


@dataclass
class _Groups:
    knl: Kernel
    loop: For
    rows: For
    namer: Namer
    row_count: str
    """The size by which the single group's loops over rows are known."""

    def _axes(self, loop: For) -> dict[str, int]:
        """The arrays whose every access has this loop at one axis, and nowhere else."""
        found: dict[str, set[tuple[int, ...]]] = {}
        for read in walk(*source.expressions_in(self.rows.body)):
            if isinstance(read, Access):
                axes = [at for at, part in enumerate(read.index) if loop.iname in part.names]
                is_plain = len(axes) == 1 and read.index[axes[0]] is Var(loop.iname)
                found.setdefault(read.array, set()).add(tuple(axes) if is_plain else ())
        return {name: min(own)[0] for name, own in found.items() if len(own) == 1 and min(own)}

    def suit(self, results: Collection[str]) -> bool:
        """Whether each group writes the same cells of a row, from that row and from its weights."""
        by_row, by_group = self._axes(self.rows), self._axes(self.loop)
        heads = [node for node in source.nodes(self.loop.body) if not isinstance(node, Assign)]
        assigned, group = list(source.assignments(self.loop.body)), self.loop.iname
        parts = list(walk(*source.expressions_in(self.rows.body)))
        own = {group, self.rows.iname}
        mixed = {part.array for part in parts if isinstance(part, Access) and own <= part.names}
        domains = [node.domain for node in heads if isinstance(node, For) and node is not self.rows]
        summed = (domain for part in parts if isinstance(part, Reduce) for domain in part.domains)
        return (
            len(domains) == len(heads) - 1
            and all(own.isdisjoint(domain.names) for domain in (*domains, *summed))
            and self.rows.domain.names <= own | self.knl.sizes
            and assigned == list(source.assignments(self.rows.body))
            and not any(group in n.target.names or len(n.target.arrays) > 1 for n in assigned)
            and by_row.keys() >= set(self.knl.outputs)
            and all(name not in mixed and name in by_row | by_group for name in results)
            # Finding the owners takes a step for each row in each group, which a product hides.
            and any(len(self.knl.named[name].shape) > 2 for name in by_group)
        )

    def single(self, results: Collection[str]) -> Kernel:
        """One group of all the rows, in which `results` have no axis of groups."""
        by_row, count = self._axes(self.rows), variable(self.row_count)
        sliced = {name: axis for name, axis in self._axes(self.loop).items() if name in results}

        def declared(old: Variable) -> Variable:
            shape = [count if by_row.get(old.name) == at else n for at, n in enumerate(old.shape)]
            shape = [n for at, n in enumerate(shape) if sliced.get(old.name) != at]
            new = replace(old, shape=tuple(shape), order=None, padding=None, strides=None)
            return Size(old.name) if isinstance(old, Size) else new

        def over_all_rows(node: Node) -> Node:
            if not (isinstance(node, For) and node.domain is self.rows.domain):
                return node
            return replace(node, domain=condition_of(within(variable(node.iname), 0, count)))

        def slice_of(read: Access, index: tuple[Expr, ...]) -> Expr:
            return Access(read.array, index[: sliced[read.array]] + index[sliced[read.array] + 1 :])

        body = source.with_nodes_changed(self.loop.body, over_all_rows)
        body = source.rewritten(body, access_rewriter(sliced, slice_of))
        variables = [*map(declared, (*self.knl.args, *self.knl.source.temporaries))]
        variables += Size(self.loop.iname), Size(self.row_count)
        return rebuilt(self.knl.name, body, variables, (*self.knl.assumptions, self.loop.domain))

    def gradient(
        self, single: Kernel, results: Mapping[str, Variable]
    ) -> tuple[Block, list[Variable]] | None:
        """From that of the single group."""
        nests, line, group = single.source.body, self.rows.line, Var(self.loop.iname)
        if any(a.atomic or a.target.array in a.value.arrays for a in source.assignments(nests)):
            return None
        by_row, by_group = self._axes(self.rows), self._axes(self.loop)
        count = least(self.knl.named[name].shape[axis] for name, axis in by_row.items())
        groups = least(self.knl.named[name].shape[axis] for name, axis in by_group.items())
        with_count = substitution({self.row_count: count})
        self.namer.taken |= single.namer().taken
        work = blocks.Workspace(self.namer, self.knl.sizes, {v.name: v for v in results.values()})
        axes = {name: axis for name, axis in by_group.items() if name in results}
        axes |= {results[name].name: axis for name, axis in axes.items()}
        cleared = [
            result.name
            for name, result in results.items()
            if name in by_row or not self._reaches_all(result.shape[axes[name]])
        ]
        uses = Counter(name for nest in nests for name in source.variables_in((nest,)))
        for temporary in single.source.temporaries:
            if uses[temporary.name] > 1 and variable(self.row_count) in temporary.shape:
                cleared.append(temporary.name)
            elif uses[temporary.name] > 1:
                temporary, axes[temporary.name] = temporary.with_leading_axes((groups,)), 0
            work.variables[temporary.name] = temporary.rewritten(with_count)

        def in_group(read: Access, index: tuple[Expr, ...]) -> Expr:
            at = axes[read.array]
            return Access(read.array, (*index[:at], group, *index[at:]))

        block = self._owners(owners := work.temporary("owner", (count,), "int32"), count)
        block += tuple(node for name in cleared for node in work.filled(name, Const(0.0), line))
        nests = source.rewritten(self._in_groups(nests, owners), access_rewriter(axes, in_group))
        block += tuple(replace(self.loop, body=(n,)) for n in source.rewritten(nests, with_count))
        names = Namer({*single.named, *work.variables} - {group.name})
        temporaries = [v for v in work.variables.values() if v not in results.values()]
        return blocks.with_own_names(block, names, Namer(())), temporaries

    def _owners(self, name: str, count: Affine) -> Block:
        """Finds the last group of each row."""
        group, row = self.loop.iname, self.rows.iname
        candidate = only_if([self.rows.domain], Var(group), Const(-1))
        last = Op("cast", (Reduce("max", (group,), (self.loop.domain,), candidate),), "int32")
        store = blocks.assign(Access(name, (Var(row),)), last, self.rows.line)
        return blocks.over_box([row], [count], (store,))

    def _reaches_all(self, extent: Affine) -> bool:
        ends = within(variable(self.loop.iname), 0, extent)
        return set(split_convex([self.loop.domain])[0]) == set(ends)

    def _in_groups(self, nests: Block, owners: str) -> Block:
        """Loops over all rows become loops over a group's."""

        def narrowed(iname: str, domain: Expr) -> Expr:
            own = substitution({self.rows.iname: Var(iname)})(self.rows.domain)
            return all_of([own, domain]) if self.row_count in domain.names else domain

        def narrow_loop(node: Node) -> Node:
            if not isinstance(node, For):
                return node
            return replace(node, domain=narrowed(node.iname, node.domain))

        def narrow_sum(node: Expr) -> Expr:
            if not isinstance(node, Reduce):
                return node
            domains, body = tuple(map(narrowed, node.inames, node.domains)), node.body
            for iname, old in zip(node.inames, node.domains, strict=True):
                if self.row_count in old.names:
                    owner = as_integer(Access(owners, (Var(iname),)))
                    body = _masked(body, Op("equal", (owner, Var(self.loop.iname))))
            return Reduce(node.op, node.inames, domains, body)

        return source.rewritten(source.with_nodes_changed(nests, narrow_loop), rewriter(narrow_sum))


def _masked(term: Expr, test: Expr) -> Expr:
    """A product stays one, for the tensor cores."""
    if is_op(term, "multiply"):
        return term.rebuild(tuple(only_if([test], factor) for factor in term.args))
    return only_if([test], term)
