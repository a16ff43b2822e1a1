"""Cutting a kernel into loop nests that pass arrays to each other."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from kernelgen.analysis.accesses import sites_by_array
from kernelgen.analysis.aliases import check_aliases
from kernelgen.analysis.ranges import range_of_loop
from kernelgen.analysis.storage_types import storage_dtypes
from kernelgen.analysis.types import Typer, checked_dtypes
from kernelgen.errors import ArgumentError
from kernelgen.frontend.assembly import rebuilt, unscheduled
from kernelgen.interop.tiles import Stage
from kernelgen.ir import source
from kernelgen.ir.affine import variable, without_rules
from kernelgen.ir.dtypes import WEAK, strong, widened
from kernelgen.ir.expr import Access, Expr, Op, Reduce, access_rewriter, rewriter, walk
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.reducers import REDUCERS
from kernelgen.ir.unfold import with_rules_expanded
from kernelgen.ir.variable import ArrayArgument, Size, Variable


def split_into_stages(knl: Kernel) -> Iterator[Stage]:
    """The kernel's nests, with a lone statement's reductions as nests of their own before it."""
    splitter = _Splitter(with_rules_expanded(unscheduled(knl)))
    body = source.rewritten(knl.source.body, without_rules)
    body = _read_weakly(source.rewritten(body, rewriter(splitter.fix_cast)), splitter.weak)
    for nest in _nests_of(body):
        yield from splitter.split(nest)


def _nests_of(block: source.Block) -> Iterator[source.Node]:
    """An `if` on scalars that its branches leave alone moves into their loops, which can be cut."""
    for node in block:
        if isinstance(node, source.If) and _tests_fixed_scalars(node):
            tests = node.condition, Op("not", (node.condition,))
            for test, branch in zip(tests, (node.body, node.otherwise), strict=True):
                for nest in _nests_of(branch):
                    yield _guarded((nest,), source.If(test, (), (), node.line))
        else:
            yield node


def _tests_fixed_scalars(node: source.If) -> bool:
    written = {each.target.array for each in source.assignments((node,))}
    return written.isdisjoint(node.condition.arrays) and not any(
        isinstance(part, Reduce) or (isinstance(part, Access) and part.index)
        for part in walk(node.condition)
    )


def _guarded(block: source.Block, guard: source.If) -> source.Node:
    if len(block) == 1 and isinstance(loop := block[0], source.For) and not loop.domain.arrays:
        return replace(loop, body=(_guarded(loop.body, guard),))
    return replace(guard, body=block)


class _Splitter:
    """Declares each variable as it is stored, so that no nest infers or rounds otherwise."""

    def __init__(self, knl: Kernel) -> None:
        self.knl, self.namer = knl, knl.namer()
        dtypes = checked_dtypes(knl)
        self.type_of, stored = Typer(dtypes), storage_dtypes(knl, dtypes)
        sites = sites_by_array(knl.statements)
        lasting = {t.label for t in knl.temporaries if not sites[t.name][0].key}
        self.weak = {name: dtypes[name] for name in lasting if dtypes.get(name) in WEAK}
        self.variables: dict[str, Variable] = {}
        for declared in (*knl.args, *knl.source.temporaries):
            name, dtype = declared.name, dtypes.get(declared.name)
            if isinstance(declared, ArrayArgument) or name in lasting:
                declared = ArrayArgument(name, stored.get(name), declared.shape)
            elif not isinstance(declared, Size):
                declared = replace(declared, dtype=dtype if dtype in WEAK else stored.get(name))
            self.variables[name] = declared

    def fix_cast(self, node: Expr) -> Expr:
        """A cast to a value's own dtype must not follow that value into a wider array."""
        if isinstance(node, Op) and node.name == "cast":
            return Op("cast", node.args, self.type_of(node))
        return node

    def split(self, nest: source.Node) -> Iterator[Stage]:
        whole, store = self._stage(nest), nest
        loops: list[source.For] = []
        while isinstance(store, source.For) and len(store.body) == 1:
            loops.append(store)
            store = store.body[0]
        around: list[source.For | source.If] = [*loops]
        while isinstance(store, source.If) and len(store.body) == 1 and not store.otherwise:
            if not _tests_fixed_scalars(store):
                break
            around.append(store)
            store = store.body[0]
        spans = {o.iname: span for o in loops if (span := range_of_loop(whole.knl, o.iname))}
        if not isinstance(store, source.Assign) or len(spans) < len(loops):
            yield self._reading_old_values(whole)
            return
        cell = tuple((variable(iname) - span.start).expr for iname, span in spans.items())
        shape = tuple(span.length for span in spans.values())
        totals: dict[Expr, Expr] = {}
        for reduction in _movable(store.value, store.target.array, loops):
            dtype, name = self.type_of(reduction), self.namer.name(f"{reduction.op}_total")
            self.variables[name] = ArrayArgument(name, widened(strong(dtype)), shape)
            total = Access(name, cell)
            totals[reduction] = Op("cast", (total,), dtype) if dtype in WEAK else total
            partial = replace(store, target=total, value=reduction, atomic=False)
            yield self._stage(_inside(around, partial), reduction)
        last = _inside(around, replace(store, value=_with_totals(store.value, totals)))
        yield self._reading_old_values(self._stage(last))

    def _reading_old_values(self, stage: Stage) -> Stage:
        """Reads like `u[t-1, i+1]`, of elements that the nest has not yet written, get a copy."""
        body = stage.knl.source.body
        targets = {node.target for node in source.assignments(body)}
        copies: dict[str, str] = {}

        def redirect(node: Access, index: tuple[Expr, ...]) -> Access:
            if node in targets:
                return node
            if node.array not in copies:
                copies[node.array] = name = self.namer.name(f"{node.array}_old")
                self.variables[name] = replace(self.variables[node.array], name=name)
            return Access(copies[node.array], index)

        (nest,) = source.rewritten(body, access_rewriter(stage.knl.outputs, redirect))
        if not copies or any(
            not stage.knl.written.isdisjoint(e.arrays) for t in targets for e in t.index
        ):
            return stage
        split = replace(self._stage(nest), copies=tuple((b, a) for a, b in copies.items()))
        try:
            check_aliases(split.knl, split.copies)
        except ArgumentError:
            return stage
        return split

    def _stage(self, nest: source.Node, reduction: Reduce | None = None) -> Stage:
        used = source.variables_in((nest,))
        declared = (v for v in self.variables.values() if v.name in used or isinstance(v, Size))
        return Stage(rebuilt(self.knl.name, (nest,), declared, self.knl.assumptions), reduction)


def _read_weakly(block: source.Block, weak: Mapping[str, str]) -> source.Block:
    """Temporaries that are like Python's scalars stay so, although arrays now hold them."""

    read = access_rewriter(weak, lambda a, index: Op("cast", (a.rebuild(index),), weak[a.array]))

    def visit(node: source.Node) -> source.Node:
        if not isinstance(node, source.Assign):
            return source.with_expressions(node, read)
        target, value = node.target.rebuild(tuple(map(read, node.target.children))), node.value
        if target.array in weak and isinstance(value, Op) and node.target in value.args:
            # An update keeps its form. Its terms are all weak, so that changes no result.
            terms = (target if arg is node.target else read(arg) for arg in value.args)
            return replace(node, target=target, value=value.rebuild(tuple(terms)))
        return replace(node, target=target, value=read(value))

    return source.with_nodes_changed(block, visit)


def _movable(expr: Expr, written: str, loops: Sequence[source.For]) -> Iterator[Reduce]:
    """The reductions in `expr` that can all be done before the first store."""
    if isinstance(expr, Reduce) and expr.op in REDUCERS:
        if not any(written in part.arrays for part in (expr, *(loop.domain for loop in loops))):
            yield expr
    elif isinstance(expr, Op) and expr.name not in ("where", "and", "or"):
        for arg in expr.args:
            yield from _movable(arg, written, loops)


def _with_totals(expr: Expr, totals: Mapping[Expr, Expr]) -> Expr:
    if not isinstance(expr, Op):
        return totals.get(expr, expr)
    return expr.rebuild(tuple(_with_totals(arg, totals) for arg in expr.args))


def _inside(around: Sequence[source.For | source.If], node: source.Node) -> source.Node:
    for outer in reversed(around):
        node = replace(outer, body=(node,))
    return node
