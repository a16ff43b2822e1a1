"""From the text's statements to the sequential program: their order, and their implicit loops."""

import ast
from collections import Counter, defaultdict
from fnmatch import fnmatchcase
from graphlib import CycleError
from typing import NamedTuple

from kernelgen.errors import ParseError, did_you_mean
from kernelgen.frontend.blocks import Item
from kernelgen.frontend.builder import Builder
from kernelgen.frontend.expressions import Scope, convert, convert_assignment
from kernelgen.frontend.syntax import array_of, loop_inames
from kernelgen.frontend.text import checked_name
from kernelgen.ir.expr import Expr, reduced_inames
from kernelgen.ir.kernel import Namer
from kernelgen.ir.ordering import topological_order
from kernelgen.ir.source import on_line


class _Operands(NamedTuple):
    """An item's expressions. A block has no targets, and its condition as its value."""

    targets: list[Expr]
    values: list[Expr]


class _Unplaced(NamedTuple):
    item: Item
    inames: set[str]
    """The loops that still have to be opened around it."""


class Nester:
    """Hands the text's items to a builder."""

    def __init__(self, root: Item, scope: Scope, builder: Builder) -> None:
        self.scope, self.builder, self.domains = scope, builder, builder.domains
        assignments = [item for item in root.descendants() if item.kind == "assign"]
        self.ids = _statement_ids(assignments, builder.symbols.ids)
        by_id = {name: item for item, name in self.ids.items()}
        self.waits_for = {
            item: _dependencies(item, by_id) for item in assignments if "dep" in item.options
        }
        self.operands: dict[Item, _Operands] = {}
        self._convert(root, frozenset())
        self.write_counts = Counter(array_of(t) for item in assignments for t in item.targets)
        self.loops_of_temporary: dict[str, set[str]] = defaultdict(set)

    def _convert(self, parent: Item, outer: frozenset[str]) -> None:
        for item in (*parent.body, *parent.otherwise):
            with on_line(item.line):
                named = [item.iname] if item.kind == "for" else item.options.get("inames", [])
                self.scope.require_inames(named)
                in_use = outer.union(named)
                # Only `min` and `max` need to know the loops that the statement itself uses.
                if item.kind != "assign" or "min" in item.line.text or "max" in item.line.text:
                    inames, reducers = self.scope.inames, self.scope.reducers
                    in_use = in_use.union(*(loop_inames(p, inames, reducers) for p in item.parts))
                self.operands[item] = self._operands(item.parts, in_use)
            self._convert(item, in_use)

    def _operands(self, parts: list[ast.expr], in_use: frozenset[str]) -> _Operands:
        if len(parts) == 2:
            return _Operands(*convert_assignment(parts[0], parts[1], self.scope, in_use))
        return _Operands([], [convert(part, self.scope, in_use) for part in parts])

    def add_block(self, items: list[Item], outer: tuple[str, ...] = ()) -> None:
        unplaced = [_Unplaced(item, self._loops_of(item, outer)) for item in self._ordered(items)]
        self._nest(unplaced, outer)

    def _ordered(self, items: list[Item]) -> list[Item]:
        """Text order, but for the delays that `dep` asks for. A block moves as a whole."""
        if not self.waits_for:
            return items
        holder = {inner: item for item in items for inner in (item, *item.descendants())}
        waits_for: dict[Item, set[Item]] = defaultdict(set)
        for statement, item in holder.items():
            earlier = self.waits_for.get(statement, ())
            waits_for[item] |= {holder[each] for each in earlier if each in holder} - {item}
        try:
            return topological_order(items, waits_for)
        except CycleError as error:
            lines = sorted({item.line for item in error.args[1]})[:6]
            raise ParseError(
                "the `dep` options form a cycle.\n" + "\n".join(map(str, lines))
            ) from None

    def _loops_of(self, item: Item, outer: tuple[str, ...]) -> set[str]:
        """The loops that have to be put around `item`."""
        targets, values = self.operands[item]
        exprs = targets + values
        inames = {name for expr in exprs for name in expr.names if name in self.scope.inames}
        inames.update(item.options.get("inames", ()))
        if item.kind == "for":
            own_loops = {item.iname, *(inner.iname for inner in item.descendants() if inner.iname)}
            pending = [item.iname]
        else:
            own_loops = set(reduced_inames(*exprs))
            pending = [*inames, *own_loops]
        while pending:
            iname = pending.pop()
            of_bounds = (self.loops_of_temporary[name] for name in self.domains.data_read_by(iname))
            parents = self.domains.parents(iname).union(*of_bounds)
            pending += parents - inames - own_loops
            inames |= parents - own_loops
        arrays, is_temporary = list(map(array_of, item.targets)), self.builder.symbols.is_temporary
        if all(map(is_temporary, arrays)):
            # A value made from `t`, which is set once in each iteration, belongs in the same loops.
            inames.update(*(self.loops_of_temporary[name] for e in exprs for name in e.arrays))
        inames -= {*outer, item.iname}
        for array, target in zip(arrays, targets, strict=True):
            is_updated = any(array in value.arrays for value in values)
            if is_temporary(array) and self.write_counts[array] == 1 and not is_updated:
                self.loops_of_temporary[array] = inames - target.names
        return inames

    def _nest(self, items: list[_Unplaced], outer: tuple[str, ...]) -> None:
        """Open the loop that the longest run of neighbours shares, and go on inside it."""
        start = 0
        while start < len(items):
            item, inames = items[start]
            if not inames:
                self._add(item, outer)
                start += 1
                continue
            stops = {iname: _end_of_run(items, start, iname) for iname in inames}
            stop = max(stops.values())
            shared = {iname for iname in inames if stops[iname] == stop}
            roots = {iname for iname in shared if not self.domains.parents(iname) & shared}
            iname = min(roots or shared, key=self.domains.order.__getitem__)
            if stop < len(items) and (crossing := items[stop - 1].inames & items[stop].inames):
                raise ParseError(
                    f"these statements share the loops '{iname}' and '{min(crossing)}' in a way "
                    "that no nest fits. Say which is outside, with `for` blocks.\n"
                    + "\n".join(str(items[at].item.line) for at in (start, stop - 1, stop))
                )
            inside = [_Unplaced(each.item, each.inames - {iname}) for each in items[start:stop]]
            with self.builder.loop(iname, item.line):
                self._nest(inside, (*outer, iname))
            start = stop

    def _add(self, item: Item, outer: tuple[str, ...]) -> None:
        builder, line, (targets, values) = self.builder, item.line, self.operands[item]
        if item.kind == "for":
            with builder.loop(item.iname, line, descends=item.descends):
                self.add_block(item.body, (*outer, item.iname))
        elif item.kind == "while":
            with builder.repeat_while(values[0], line):
                self.add_block(item.body, outer)
        elif item.kind == "if":
            with builder.when(values[0], line):
                self.add_block(item.body, outer)
            with builder.otherwise():
                self.add_block(item.otherwise, outer)
        else:
            atomic, tags = "atomic" in item.options, item.options.get("tags", ())
            builder.assign(targets, values, line, id=self.ids[item], atomic=atomic, tags=tags)


def _end_of_run(items: list[_Unplaced], start: int, iname: str) -> int:
    outside = (at for at in range(start, len(items)) if iname not in items[at].inames)
    return next(outside, len(items))


def _statement_ids(assignments: list[Item], namer: Namer) -> dict[Item, str]:
    given: dict[str, Item] = {}
    for item in assignments:
        with on_line(item.line):
            for name in item.options.get("id", ()):
                if given.setdefault(checked_name(name, "a statement"), item) is not item:
                    raise ParseError(f"two statements have the id '{name}'.")
    namer.taken.update(given)
    ids = {item: name for name, item in given.items()}
    return {item: ids.get(item) or namer.name("insn") for item in assignments}


def _dependencies(item: Item, by_id: dict[str, Item]) -> set[Item]:
    first, *others = item.options["dep"] or [""]
    earlier = set()
    # A leading star tells loopy to guess no others. There is no guessing here.
    for pattern in filter(None, (first.removeprefix("*"), *others)):
        ids = [pattern] if pattern in by_id else [id for id in by_id if fnmatchcase(id, pattern)]
        if not ids:
            hint = did_you_mean(pattern, by_id)
            raise ParseError(f"no statement has the id '{pattern}'.{hint}\n{item.line}")
        earlier |= {by_id[id] for id in ids}
    return earlier - {item}
