"""Arrays that are defined once, element by element."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from kernelgen.analysis.products import as_copy
from kernelgen.analysis.ranges import implies, in_terms_of, project
from kernelgen.gradients.gathers import (
    ZERO,
    Outside,
    axis_names,
    box_of,
    gather,
    loop_domains,
    only_if,
)
from kernelgen.gradients.pieces import few_affine_pieces
from kernelgen.ir.affine import affine, condition_of, substitution, variable, within
from kernelgen.ir.cached import cached
from kernelgen.ir.expr import (
    Access,
    Const,
    Expr,
    Monoid,
    Op,
    Reduce,
    Var,
    all_of,
    is_op,
    nodes_of,
)
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.reducers import REDUCER_OF_UPDATE
from kernelgen.ir.statement import Statement, rewrite_statements
from kernelgen.ir.variable import ArrayArgument, Variable


@dataclass(frozen=True)
class Definition:
    """Each element is `value`, over `axis_names`, plus what the `scatters` add to it."""

    array: Variable
    value: Expr
    scatters: tuple[Statement, ...] = ()
    inames: tuple[str, ...] = ()
    """Good names for its axes."""

    @cached
    def reads(self) -> frozenset[str]:
        return self.value.arrays.union(*(scatter.reads for scatter in self.scatters))

    @cached
    def products(self) -> list[Expr]:
        """The terms of its matrix products: each factor is an element that many sums share."""
        axes = set(axis_names(len(self.array.shape)))
        bodies = (node.body for node in nodes_of(Reduce, self.value) if node.op == "sum")
        terms = (as_copy(body).source for body in bodies)
        return [
            t
            for t in terms
            if is_op(t, "multiply")
            and all(axes - f.names for f in t.args)
            and axes <= t.names
            and len(axes) > 1
        ]


def element_of(array: Variable) -> Access:
    return Access(array.name, tuple(map(Var, axis_names(len(array.shape)))))


def define_sum(
    knl: Kernel, array: Variable, terms: Iterable[Expr], additions: Sequence[Statement]
) -> Definition:
    """Each element is the sum of `terms` and of all that the statements add to it."""
    terms, scatters, outside = list(terms), [], Outside(knl.facts, knl.sizes)
    for addition in additions:
        pieces = few_affine_pieces(outside, addition)
        gathers = [term for piece in pieces or () if (term := gather(outside, piece, array.shape))]
        if pieces is not None and len(gathers) == len(pieces):
            terms += gathers
        else:
            scatter = replace(addition, target=Access(array.name, addition.target.index))
            scatters.append(_with_neighbours_summed(knl, scatter))
    inames = _inames_of_axes(additions[0]) if additions else ()
    return Definition(array, add_up(merge_sums(terms)), tuple(scatters), inames)


def _with_neighbours_summed(knl: Kernel, scatter: Statement) -> Statement:
    """Iterations that add to one element, as under `h//4`, do so once for all."""
    for part in scatter.target.index:
        if not (is_op(part, "floor_divide") and isinstance(count := part.args[1], Const)):
            continue
        iname, size = str(part.args[0]), affine(count).const
        others = (*(each for each in scatter.target.index if each is not part), *scatter.conditions)
        if iname not in scatter.inames or any(iname in other.names for other in others):
            continue
        rest = f"%{iname.lstrip('%')}_rest"
        ends = within(variable(rest), 0, size)
        (split,) = rewrite_statements(
            [scatter], substitution({iname: size * variable(iname) + variable(rest)})
        )
        outer = project(split.domain + ends, in_terms_of({*knl.sizes, *scatter.inames}, data=True))
        if size > 1 and all(implies(knl.facts + outer + ends, c) for c in split.domain):
            index = tuple(Var(iname) if each is part else each for each in scatter.target.index)
            value = Reduce("sum", (rest,), (condition_of(ends),), split.value)
            return replace(
                split, target=Access(scatter.target.array, index), value=value, domain=outer
            )
    return scatter


def merge_sums(terms: Sequence[Expr]) -> list[Expr]:
    """Sums over the same loops become one."""
    groups: dict[object, list[Expr]] = {}
    for position, term in enumerate(terms):
        key = (term.inames, term.domains) if isinstance(term, Reduce) else position
        groups.setdefault(key, []).append(term)
    merged: list[Expr] = []
    for first, *others in groups.values():
        if isinstance(first, Reduce):
            body = add_up([first.body, *(other.children[-1] for other in others)])
            first = Reduce("sum", first.inames, first.domains, body)
        merged.append(first)
    return merged


def add_up(terms: Sequence[Expr]) -> Expr:
    """As a balanced tree, which stays shallow however many there are."""
    if len(terms) < 2:
        return terms[0] if terms else ZERO
    half = (len(terms) + 1) // 2
    return Op("add", (add_up(terms[:half]), add_up(terms[half:])))


def define_reduction(
    knl: Kernel, array: Variable, update: Statement, outer: Sequence[str]
) -> Definition:
    """The reduction that `update` makes. The array's axes are the `outer` loops, from zero."""
    cells = zip(outer, update.target.index, axis_names(len(array.shape)), strict=True)
    onto_axes = substitution({i: variable(i) - affine(at) + variable(a) for i, at, a in cells})
    (moved,) = rewrite_statements([update], onto_axes)
    loops, known = moved.inames[len(outer) :], knl.facts + box_of(array.shape)
    outside = [c for c in moved.domain if c.names.isdisjoint(loops) and not implies(known, c)]
    tests = [condition_of(outside), *(c for c in moved.conditions if c.names.isdisjoint(loops))]
    domains = loop_domains(loops, tuple(c for c in moved.domain if not c.names.isdisjoint(loops)))
    domains[-1] = all_of([domains[-1], *(c for c in moved.conditions if c not in tests)])
    if isinstance(update.update, Monoid):
        domains[0] = all_of([*tests, domains[0]])
        value: Expr = Reduce(update.update, loops, tuple(domains), moved.value)
    else:
        reducer = REDUCER_OF_UPDATE[str(update.update)]
        total = Reduce(reducer.name, loops, tuple(domains), moved.value)
        value = only_if(tests, total, Const(reducer.identity("float")))
    return Definition(array, value, inames=_inames_of_axes(update))


def _inames_of_axes(statement: Statement) -> tuple[str, ...]:
    return tuple(
        next((i for i in statement.inames if i in subscript.names and subscript.is_index), "e")
        for subscript in statement.target.index
    )


def drop_unused(definitions: Sequence[Definition]) -> list[Definition]:
    """Keep those that an argument needs."""
    needed = {each.array.name for each in definitions if isinstance(each.array, ArrayArgument)}
    for definition in reversed(definitions):
        if definition.array.name in needed:
            needed |= definition.reads
    return [definition for definition in definitions if definition.array.name in needed]
