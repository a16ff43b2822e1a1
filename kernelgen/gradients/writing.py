"""From definitions to a program. Values that stay within one loop nest become scalars."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, groupby

from kernelgen.gradients.blocks import in_loops, over_box, with_each
from kernelgen.gradients.definitions import Definition, element_of
from kernelgen.gradients.gathers import axis_names, loop_domains
from kernelgen.ir import source
from kernelgen.ir.affine import Affine, condition_of, variable
from kernelgen.ir.expr import (
    Access,
    Expr,
    Op,
    Reduce,
    access_rewriter,
    all_of,
    is_op,
    largest_replacer,
    negate,
    nodes_of,
    reduced_inames,
    walk,
)
from kernelgen.ir.kernel import Namer
from kernelgen.ir.statement import Statement
from kernelgen.ir.variable import OpenExtent, Temporary, Variable


def write_program(
    definitions: Sequence[Definition], taken: Collection[str]
) -> tuple[source.Block, list[Variable]]:
    """The program, and the variables that it defines. No loop gets a name that is `taken`."""
    nests = _form_nests(definitions)
    scalars = _find_scalars(nests)
    writer = _Writer(scalars, taken)
    block = tuple(node for nest in nests for node in writer.write_nest(nest))
    arrays = (definition.array for definition in definitions)
    return block, [replace(a, shape=()) if a.name in scalars else a for a in arrays]


def find_scalars(definitions: Sequence[Definition]) -> set[str]:
    """The temporaries that would need no array."""
    return _find_scalars(_form_nests(definitions))


@dataclass
class _Nest:
    """Definitions that share the loops over their first axes, whose extents are `shape`."""

    shape: tuple[Affine, ...]
    members: dict[str, Definition] = field(default_factory=dict)

    @property
    def first(self) -> Definition:
        return next(iter(self.members.values()))

    def admits(self, new: Definition) -> bool:
        depth = len(self.shape)
        if (
            not depth
            or new.array.shape[:depth] != self.shape
            or new.scatters
            or self.first.scatters
        ):
            return False
        reads = [e for e in walk(new.value) if isinstance(e, Access) and e.array in self.members]
        if not reads:
            # A matrix product is tiled in a way that suits nothing else.
            has_products = any(each.products for each in (new, *self.members.values()))
            return new.array.shape == self.shape and not has_products
        return all(read.index == element_of(new.array).index[:depth] for read in reads)


def _form_nests(definitions: Sequence[Definition]) -> list[_Nest]:
    """Each definition joins the last nest that it reads from, if it can, or else a later one."""
    nests: list[_Nest] = []
    homes: dict[str, int] = {}
    for definition in definitions:
        home = max((homes[name] for name in definition.reads if name in homes), default=0)
        while home < len(nests) and not nests[home].admits(definition):
            home += 1
        if home == len(nests):
            nests.append(_Nest(definition.array.shape))
        nests[home].members[definition.array.name] = definition
        homes[definition.array.name] = home
    return nests


def _find_scalars(nests: Sequence[_Nest]) -> set[str]:
    scalars: set[str] = set()
    for nest in nests:
        for name, member in nest.members.items():
            scalars -= {read for read in member.reads if read not in nest.members}
            if isinstance(member.array, Temporary) and member.array.shape == nest.shape:
                if not member.scatters:
                    scalars.add(name)
    return scalars


def _loops_of(member: Definition) -> object:
    """Neighbours in a nest for which this is equal share their inner loops too."""
    return member.array.name if Reduce in member.value.kinds else member.array.shape


class _Writer:
    def __init__(self, scalars: Collection[str], taken: Collection[str]) -> None:
        self._scalars, self._taken = scalars, set(taken)
        self._line_numbers, self._ids = count(1), Namer(())

    def write_nest(self, nest: _Nest) -> Iterator[source.Node]:
        """Loops of one name can be transformed together, so nests never share a name."""
        depth = len(nest.shape)
        shared = self._name_loops(axis_names(depth), nest.first.inames, {})
        body: list[source.Node] = []
        used = set(shared.values())
        for _, run in groupby(nest.members.values(), _loops_of):
            members = list(run)
            shape = members[0].array.shape
            axes = axis_names(len(shape))[depth:]
            inner = self._name_loops(axes, members[0].inames[depth:], shared)
            assigns = []
            for member in members:
                reduced = list(
                    dict.fromkeys(i for e in nodes_of(Reduce, member.value) for i in e.inames)
                )
                names = self._name_loops(reduced, reduced, inner)
                used.update(names.values())
                assigns.append(self._assign(element_of(member.array), member.value, names))
            body += over_box([inner[a] for a in axes], shape[depth:], tuple(assigns))
        self._taken |= used
        yield from over_box(list(shared.values()), nest.shape, tuple(body))
        for scatter in nest.first.scatters:
            yield from self._write_scatter(scatter)

    def _write_scatter(self, scatter: Statement) -> source.Block:
        loops = (*scatter.inames, *sorted(reduced_inames(scatter.value)))
        names = self._name_loops(loops, loops, {})
        self._taken.update(names.values())
        assign = self._assign(scatter.target, scatter.value, names, atomic=True)
        block: source.Block = (assign,)
        tests = scatter.conditions if names else (condition_of(scatter.domain), *scatter.conditions)
        if tests:
            block = (source.If(self._rename(all_of(tests), names), block, (), assign.line),)
        domains = loop_domains(scatter.inames, scatter.domain)
        inames = [names[iname] for iname in scatter.inames]
        return in_loops(inames, (self._rename(d, names) for d in domains), block)

    def _name_loops(
        self, loops: Sequence[str], wishes: Sequence[str], outer: Mapping[str, str]
    ) -> dict[str, str]:
        """`outer`, and a free name for each of `loops`, as close to its wish as can be."""
        names = dict(outer)
        if loops:
            namer = Namer({*self._taken, *outer.values()})
            for position, loop in enumerate(loops):
                names[loop] = namer.name(wishes[position].lstrip("%") if wishes else "e")
        return names

    def _rename(self, expr: Expr, names: Mapping[str, str]) -> Expr:
        as_scalars = access_rewriter(self._scalars, lambda element, _: Access(element.array))
        return source.with_inames_renamed(names, as_scalars(expr))

    def _assign(
        self, target: Access, value: Expr, names: Mapping[str, str], atomic: bool = False
    ) -> source.Assign:
        cell, value = self._rename(target, names), self._rename(value, names)
        assert isinstance(cell, Access)
        line = source.Line(next(self._line_numbers), f"{cell} {'+=' if atomic else '='} {value}")
        if atomic:
            value = Op("add", (cell, value))
        return source.Assign(cell, value, line, self._ids.name(cell.array), atomic)


def with_unread_ends_apart(block: source.Block, extents: Collection[OpenExtent]) -> source.Block:
    """An array may be longer than the kernel needs. The rest gets a loop of its own, so that the
    loop over the main part has no test that would keep its loads from being vectors."""

    def split(loop: source.Node) -> Iterator[source.Node]:
        if isinstance(loop, source.For) and all(isinstance(n, source.Assign) for n in loop.body):
            choices = [e for e in walk(*source.expressions_in(loop.body)) if is_op(e, "where")]
            for extent in (e for e in extents if e.at_least and e.name in loop.domain.names):
                assert extent.at_least
                test = condition_of([extent.at_least - variable(loop.iname) - 1])
                if own := [choice for choice in choices if choice.children[0] is test]:
                    for branch, holds in enumerate((test, negate(test)), 1):
                        settle = largest_replacer({c: c.children[branch] for c in own})
                        body = source.rewritten(loop.body, settle)
                        if branch > 1:
                            body = with_each(body, lambda a: replace(a, id=f"{a.id}_rest"))
                        yield replace(loop, domain=all_of([loop.domain, holds]), body=body)
                    return
        yield source.with_bodies(loop, lambda body, _: with_unread_ends_apart(body, extents))

    return tuple(part for node in block for part in split(node))
