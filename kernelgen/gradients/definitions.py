"""Arrays that are defined once, element by element, and the program that computes them."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import count, islice

from kernelgen.analysis.products import as_copy
from kernelgen.gradients.gathers import axis_names, gathered, loop_domains
from kernelgen.gradients.pieces import affine_pieces
from kernelgen.ir import source
from kernelgen.ir.affine import Affine, condition_of, substitution, variable, within
from kernelgen.ir.expr import Access, Const, Expr, Op, Reduce, Var, all_of, rewriter, walk
from kernelgen.ir.kernel import Kernel, Namer
from kernelgen.ir.statement import Statement, rewrite_statements
from kernelgen.ir.variable import Variable

_MOST_PIECES = 32


@dataclass(frozen=True)
class Definition:
    """Each element is `value`, over `axis_names`, plus what the `scatters` add to it."""

    array: Variable
    value: Expr
    scatters: tuple[Statement, ...] = ()
    inames: tuple[str, ...] = ()
    """Good names for its axes."""

    @property
    def element(self) -> Access:
        return Access(self.array.name, tuple(map(Var, axis_names(len(self.array.shape)))))

    @property
    def reads(self) -> frozenset[str]:
        return self.value.arrays.union(*(scatter.reads for scatter in self.scatters))


def summed(
    knl: Kernel, array: Variable, terms: Iterable[Expr], adding: Sequence[Statement]
) -> Definition:
    """The sum of `terms` and of all that the statements add to each element."""
    gathers: dict[Statement, Expr | None] = {}
    for statement in adding:
        pieces = list(islice(affine_pieces(knl, statement), _MOST_PIECES + 1))
        own = {piece: gathered(knl, piece, array.shape) for piece in pieces}
        gathers |= own if all(own.values()) and len(own) <= _MOST_PIECES else {statement: None}
    merged: dict[object, Expr] = {}
    for term in (*terms, *filter(None, gathers.values())):
        key = (term.inames, term.domains) if isinstance(term, Reduce) else len(merged)
        if isinstance(known := merged.get(key), Reduce) and isinstance(term, Reduce):
            term = Reduce("sum", term.inames, term.domains, Op("add", (known.body, term.body)))
        merged[key] = term
    value = reduce(lambda a, b: Op("add", (a, b)), merged.values()) if merged else Const(0)
    left = (statement for statement, found in gathers.items() if found is None)
    scatters = tuple(replace(s, target=Access(array.name, s.target.index)) for s in left)
    return Definition(array, value, scatters, inames_of(adding[0]) if adding else ())


def inames_of(statement: Statement) -> tuple[str, ...]:
    loops = statement.inames
    return tuple(
        next((i for i in loops if i in s.names and s.is_index), "e") for s in statement.target.index
    )


def simplified(definitions: Sequence[Definition]) -> list[Definition]:
    """Without the temporaries that are mere copies, or that no output needs."""
    copies: dict[str, Expr] = {}

    def looked_up(node: Expr) -> Expr:
        if isinstance(node, Access) and node.array in copies:
            subscripts = dict(zip(axis_names(len(node.index)), node.index, strict=True))
            return substitution(subscripts)(copies[node.array])
        return node

    kept = []
    for old in definitions:
        rewrite = rewriter(looked_up)
        new = replace(
            old, value=rewrite(old.value), scatters=rewrite_statements(old.scatters, rewrite)
        )
        array = new.array
        if (
            array.kind == "temporary"
            and not array.dtype
            and not new.scatters
            and isinstance(as_copy(new.value).source, Access | Const)
        ):
            copies[array.name] = new.value
        else:
            kept.append(new)
    needed = {each.array.name for each in kept if each.array.kind == "array"}
    for each in reversed(kept):
        needed |= each.reads if each.array.name in needed else set()
    return [each for each in kept if each.array.name in needed]


@dataclass
class _Group:
    """Definitions that share the loops over their first axes, whose extents are `shape`."""

    shape: tuple[Affine, ...]
    members: list[Definition]

    def admits(self, new: Definition) -> bool:
        depth, own = len(self.shape), {each.array.name: each for each in self.members}
        reads = [e for e in walk(new.value) if isinstance(e, Access) and e.array in own]
        in_step = all(read.index == new.element.index[:depth] for read in reads)
        alike = new.array.shape[:depth] == self.shape and (reads or len(new.array.shape) == depth)
        return bool(depth and alike and in_step) and not any(
            m.scatters for m in (new, *self.members)
        )


def _grouped(definitions: Sequence[Definition]) -> list[_Group]:
    """Each definition joins the last group that it reads from, if it can, or else a later one."""
    groups: list[_Group] = []
    for new in definitions:
        feeding = (
            at for at, g in enumerate(groups) if any(m.array.name in new.reads for m in g.members)
        )
        if group := next((g for g in groups[max(feeding, default=0) :] if g.admits(new)), None):
            group.members.append(new)
        else:
            groups.append(_Group(new.array.shape, [new]))
    return groups


class Writer:
    """Turns definitions into a program. Values that stay within one group become scalars."""

    def __init__(self, definitions: Sequence[Definition], taken: Collection[str]) -> None:
        self._taken, self._numbers, self._ids = set(taken), count(1), Namer(())
        groups = _grouped(definitions)
        self._scalars = {
            member.array.name
            for group in groups
            for member in group.members
            if member.array.kind == "temporary"
            and member.array.shape == group.shape
            and not member.scatters
            and not any(member.array.name in d.reads for d in definitions if d not in group.members)
        }
        self.variables = [
            replace(d.array, shape=()) if d.array.name in self._scalars else d.array
            for d in definitions
        ]
        self.block = tuple(node for group in groups for node in self._group(group))

    def _group(self, group: _Group) -> Iterator[source.Node]:
        """Loops of one name can be transformed together, so groups never share a name."""
        depth, first = len(group.shape), group.members[0]
        shared = self._names(axis_names(depth), first.inames, {})
        body: list[source.Node] = []
        used = set(shared.values())
        for member in group.members:
            axes = axis_names(len(member.array.shape))
            names = self._names(axes[depth:], member.inames[depth:], shared)
            reductions = [e for e in walk(member.value) if isinstance(e, Reduce)]
            reduced = list(dict.fromkeys(iname for each in reductions for iname in each.inames))
            names = self._names(reduced, reduced, names)
            used.update(names.values())
            assign = self._assignment(member.element, member.value, names)
            body += _over_box(
                [names[a] for a in axes[depth:]], member.array.shape[depth:], (assign,)
            )
        self._taken |= used
        yield from _over_box(list(shared.values()), group.shape, tuple(body))
        for scatter in first.scatters:
            yield from self._scatter(scatter)

    def _names(
        self, old: Sequence[str], wishes: Sequence[str], known: Mapping[str, str]
    ) -> dict[str, str]:
        namer = Namer({*self._taken, *known.values()})
        stems = (*(wish.lstrip("%") for wish in wishes), *"e" * len(old))
        return {**known, **{name: namer.name(stem) for name, stem in zip(old, stems, strict=False)}}

    def _renamed(self, expr: Expr, names: Mapping[str, str]) -> Expr:
        def rename(node: Expr) -> Expr:
            if isinstance(node, Reduce):
                return Reduce(
                    node.op, tuple(names[i] for i in node.inames), node.domains, node.body
                )
            if isinstance(node, Access) and node.array in self._scalars:
                return Access(node.array)
            return Var(names.get(node.name, node.name)) if isinstance(node, Var) else node

        return rewriter(rename)(expr)

    def _assignment(
        self, target: Access, value: Expr, names: Mapping[str, str], atomic: bool = False
    ) -> source.Assign:
        cell, value = self._renamed(target, names), self._renamed(value, names)
        assert isinstance(cell, Access)
        line = source.Line(next(self._numbers), f"{cell} {'+=' if atomic else '='} {value}")
        value = Op("add", (cell, value)) if atomic else value
        return source.Assign(cell, value, line, self._ids.name(cell.array), atomic)

    def _scatter(self, scatter: Statement) -> source.Block:
        names = self._names(scatter.inames, scatter.inames, {})
        self._taken.update(names.values())
        assign = self._assignment(scatter.target, scatter.value, names, atomic=True)
        block: source.Block = (assign,)
        tests = (*([] if names else [condition_of(scatter.domain)]), *scatter.conditions)
        if tests:
            block = (source.If(self._renamed(all_of(tests), names), block, (), assign.line),)
        domains = loop_domains(scatter.inames, scatter.domain)
        for iname, domain in reversed(list(zip(names.values(), domains, strict=True))):
            block = (source.For(iname, self._renamed(domain, names), block, assign.line),)
        return block


def _over_box(inames: Sequence[str], extents: Sequence[Affine], body: source.Block) -> source.Block:
    for iname, extent in reversed(list(zip(inames, extents, strict=True))):
        body = (
            source.For(iname, condition_of(within(variable(iname), 0, extent)), body, body[0].line),
        )
    return body
