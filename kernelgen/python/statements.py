"""Running Python's statements on symbolic values."""

import ast
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from kernelgen.errors import ParseError
from kernelgen.frontend.builder import between
from kernelgen.frontend.reducers import Reduction
from kernelgen.ir.affine import affine, constant
from kernelgen.ir.expr import FALSE, Access, Const, Expr, Reduce, Var, all_of
from kernelgen.python import stand_ins
from kernelgen.python.arithmetic import stored_in
from kernelgen.python.arrays import assign, length_of, whole_array
from kernelgen.python.emitter import NeedsExpansion
from kernelgen.python.expressions import Evaluator
from kernelgen.python.flow import RESULT, assigned
from kernelgen.python.folding import inliner_of
from kernelgen.python.frames import lasting
from kernelgen.python.indexing import as_value, subscripted
from kernelgen.python.loops import Loop
from kernelgen.python.python_builtins import steps_of, unpacked
from kernelgen.python.reducer_calls import results_of, term_or_identity
from kernelgen.python.values import (
    UNDEFINED,
    Array,
    FrozenList,
    Grid,
    Steps,
    as_expr,
    as_tuple,
    describe,
    element_or_view,
    is_static,
)

_ITERATORS = ("zip", "enumerate", "reversed", "ndindex")
_ADVICE: dict[type[ast.AST], tuple[str, str]] = {
    ast.Try: ("`try`", "Test for the case with `if`."),
    ast.With: ("`with`", "Move it round the call."),
    ast.Global: ("`global`", "Return the value, or store it in an array."),
    ast.Nonlocal: ("`nonlocal`", "Return the value, or store it in an array."),
    ast.Import: ("`import`", "Move it above the function."),
    ast.ImportFrom: ("`import`", "Move it above the function."),
    ast.Delete: ("`del`", "Leave it out."),
    ast.Match: ("`match`", "Use `if` and `elif`."),
    ast.ClassDef: ("a class", "Use tuples."),
}


class Raised(Exception):
    """The function raises its argument whenever it is called like this."""


class Executor(Evaluator):
    depth = 0
    """Of the calls that are being inlined."""

    def run(self, statements: Sequence[ast.stmt]) -> None:
        file = self.frame.closure.definition.file
        is_users = self.frame.closure.function.__module__ != stand_ins.__name__
        for node in statements:
            with self.emitter.at(file.line_of(node) if is_users else self.emitter.line):
                self._statement(node)

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Assign():
                self._assignment(node.targets, node.value)
            case ast.AnnAssign():
                if node.value:
                    self._assignment([node.target], node.value)
            case ast.AugAssign():
                self._update(node)
            case ast.Expr():
                self.evaluate(node.value)
            case ast.If():
                self._branch(node)
            case ast.For() | ast.While():
                self._loop(node)
            case ast.FunctionDef():
                self.frame.bind(node.name, self.closure(node))
            case ast.Assert():
                self._require(self.test(node.test), node.msg, AssertionError)
            case ast.Raise():
                self._require(False, node.exc)
            case ast.Pass():
                pass
            case _:
                what, advice = _ADVICE.get(type(node), ("this statement", ""))
                raise ParseError(f"a kernel cannot have {what}. {advice}".strip())

    def _require(self, condition: Expr | bool, error: ast.expr | None, kind: Any = None) -> None:
        """What types and sizes decide is raised as in Python, before anything runs."""
        emitter, condition = self.emitter, self._decided(condition, usual=True)
        if condition is False and not emitter.is_conditional:
            raise Raised(self._exception(error, kind))
        if condition is not True:
            emitter.require(FALSE if condition is False else condition)

    def _decided(self, condition: Expr | bool, usual: bool) -> Expr | bool:
        """The condition's value, if the sizes give it and each call comes here."""
        if self.emitter.is_conditional or isinstance(condition, bool):
            return condition
        verdict = self.emitter.sizes.decide(condition, usual)
        return condition if verdict is None else verdict

    def _exception(self, node: ast.expr | None, kind: Any) -> BaseException:
        if kind is None:
            raised = node.func if isinstance(node, ast.Call) else node
            kind = self.evaluate(raised) if raised else RuntimeError
            node = node.args[0] if isinstance(node, ast.Call) and node.args else None
        message = node.value if isinstance(node, ast.Constant) else node and ast.unparse(node)
        exception: BaseException = kind(message) if message else kind()
        exception.add_note(str(self.emitter.line))
        return exception

    def _assignment(self, targets: Sequence[ast.expr], node: ast.expr) -> None:
        first = targets[0]
        self.emitter.target_name = first.id if isinstance(first, ast.Name) else "values"
        if isinstance(first, ast.Name) and first.id != RESULT and _is_iterator(node):
            raise ParseError(
                "an iterator cannot have a name, since a loop uses it up. Write it in the loop."
            )
        value = self.evaluate(node)
        has_call = any(isinstance(part, ast.Call) for part in ast.walk(first))
        if len(targets) > 1 or has_call:
            value = lasting(self.emitter, value, self.emitter.target_name)
        for target in targets:
            self.assign(target, value)

    def assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name():
                self._note_name(target.id, value)
                self.frame.bind(target.id, value)
            case ast.Subscript():
                assign(self.emitter, self._place(target), value)
            case ast.Tuple() | ast.List():
                for part, item in self._unpack(target.elts, value):
                    self.assign(part, item)
            case _:
                raise ParseError(f"a kernel cannot assign to `{ast.unparse(target)}`. Use a name.")

    def _note_name(self, name: str, value: Any) -> None:
        """In `n = len(a)`, the user names an extent."""
        if self.depth == 1 and isinstance(value, Var) and name not in self.emitter.names.taken:
            if self.emitter.sizes.name_extent(value.name, name):
                self.emitter.names.taken.add(name)

    def _unpack(self, targets: Sequence[ast.expr], value: Any) -> list[tuple[ast.expr, Any]]:
        stars = [at for at, target in enumerate(targets) if isinstance(target, ast.Starred)]
        if isinstance(value, Array) and value.shape and not stars:
            if self.emitter.sizes.are_equal(value.shape[0], constant(len(targets))):
                value = replace(value, shape=(constant(len(targets)), *value.shape[1:]))
        items = list(unpacked(self.emitter, value))
        if stars and len(items) >= len(targets) - 1:
            rest = slice(stars[0], len(items) - len(targets) + stars[0] + 1)
            items[rest] = [FrozenList(items[rest])]
        if len(items) != len(targets):
            raise ParseError(f"{len(targets)} targets are given {len(items)} values.")
        targets = [t.value if isinstance(t, ast.Starred) else t for t in targets]
        pairs = []
        for position, (target, item) in enumerate(zip(targets, items, strict=True)):
            if self._may_change(targets[:position], item) or not isinstance(target, ast.Name):
                item = lasting(self.emitter, item, getattr(target, "id", "item"))
            pairs.append((target, item))
        return pairs

    def _may_change(self, targets: Sequence[ast.expr], value: Any) -> bool:
        """Whether assigning to the targets can change a value that is not stored yet."""
        if not isinstance(value, Expr) or not all(isinstance(t, ast.Name) for t in targets):
            return True
        homes = (self.frame.homes.get(name) for name in assigned(targets))
        return any(home and home.array in value.arrays for home in homes)

    def _place(self, target: ast.Subscript) -> Array:
        owner, key = self.evaluate_all([target.value, target.slice])
        if not isinstance(owner, Array):
            raise ParseError(
                f"a kernel cannot change the items of {describe(owner)}. Make it with np.zeros."
            )
        return subscripted(self.emitter, owner, key)

    def _update(self, node: ast.AugAssign) -> None:
        self.emitter.target_name = "values"
        if not isinstance(node.target, ast.Subscript):
            old, operand = self.evaluate_all([node.target, node.value])
            if isinstance(old, FrozenList):
                raise ParseError("a list cannot change in a kernel. Use an array, or a tuple.")
            if isinstance(old, Expr) and (line := self.emitter.axisless.get(old)):
                raise NeedsExpansion("this array has no axes, and is changed in place.", line)
            new = self.binary(node.op, old, operand)
            if isinstance(old, Array):
                stored_in(self.emitter, old, new)
            else:
                self.assign(node.target, new)
            return
        place, first_write = self._place(node.target), len(self.emitter.writes)
        operand = self.evaluate(node.value)
        if place.buffer in self.emitter.writes[first_write:]:
            raise ParseError(
                "the right side changes the array that is updated. Assign it to a name first."
            )
        new = self.binary(node.op, element_or_view(as_value(self.emitter, place)), operand)
        if place.shape:
            stored_in(self.emitter, place, new)
        else:
            assign(self.emitter, place, new)

    def _branch(self, node: ast.If) -> None:
        frame, condition = self.frame, self.test(node.test)
        raises = [any(isinstance(s, ast.Raise) for s in side) for side in (node.body, node.orelse)]
        if any(raises):
            condition = self._decided(condition, usual=not raises[0])
        if isinstance(condition, bool):
            self.run(node.body if condition else node.orelse)
            return
        before, live = frame.values, frame.flow.live_after[node]
        names = frame.flow.with_flags(assigned([node]) & live)

        def side(statements: Sequence[ast.stmt]) -> dict[str, Any]:
            frame.values = dict(before)
            self.run(statements)
            return {name: frame.values.get(name, UNDEFINED) for name in names}

        sides = partial(side, node.body), partial(side, node.orelse)
        merged = self.choose(condition, sides, partial(frame.reachable, before, live - {*names}))
        frame.values = dict(before)
        for name, value in merged.items():
            is_home = value is frame.homes.get(name)
            frame.values[name] = value if is_home else lasting(self.emitter, value, name)

    def _loop(self, node: ast.For | ast.While) -> None:
        flow = self.frame.flow
        inside, after = flow.live_in_loop[node], flow.live_after[node]
        tests = [node.test] if isinstance(node, ast.While) else []
        tests = [flow.exits[node], *tests] if node in flow.exits else tests
        loop = partial(
            Loop,
            self.frame,
            flow.with_flags(assigned([node]) & (inside | after)),
            inside,
            after,
            goes_on=partial(self._goes_on, tests) if tests else None,
        )
        if isinstance(node, ast.While):
            loop(lambda item: self.run(node.body)).run()
            return

        def body(item: Any) -> None:
            self.assign(node.target, item)
            self.run(node.body)

        items = self.evaluate(node.iter)
        if isinstance(items, tuple) and not tests:
            for item in lasting(self.emitter, items, "item"):
                body(item)
        else:
            self._nest(loop, items, node.target, body)

    def _nest(
        self, loop: Callable[..., Loop], items: Any, target: ast.expr, body: Callable[[Any], None]
    ) -> None:
        """One loop, or one for each axis of a grid."""
        if not isinstance(items, Grid):
            steps = steps_of(self.emitter, items)
            if self.emitter.is_line_expanded:
                if self.emitter.sizes.ensure(steps.start - steps.stop):
                    return
                if self.emitter.sizes.ensure(steps.stop - steps.start - 1):
                    body(steps.item(steps.start.expr))
                    steps = replace(steps, start=steps.start + 1)
            loop(body, steps, _iname_for(target, steps)).run()
            return
        if not items.axes:
            body(())
            return
        names = target.elts if isinstance(target, ast.Tuple) else [target] * len(items.axes)

        def inner(first: Any) -> None:
            rest = ast.Tuple(names[1:] or [target])
            self._nest(loop, Grid(items.axes[1:]), rest, lambda others: body((first, *others)))

        self._nest(loop, items.axes[0], names[0], inner)

    def _goes_on(self, tests: Sequence[ast.expr]) -> Expr:
        condition = self.test(ast.BoolOp(ast.And(), list(tests)))
        return Const(condition) if isinstance(condition, bool) else condition

    def reduce_generator(self, reduction: Reduction, node: ast.GeneratorExp | ast.ListComp) -> Any:
        emitter, older = self.emitter, set(self.emitter.variables)
        domains: dict[str, Expr] = {}
        tests: list[Expr] = []
        with self._own_scope(), emitter.builder.capture() as nodes, ExitStack() as known:
            for clause in node.generators:
                steps = steps_of(emitter, self.evaluate(clause.iter))
                if tests and (steps.stop - steps.start).reads_data:
                    raise ParseError("put this `if` last: a bound from data comes after it.")
                iname = emitter.names.name(_iname_for(clause.target, steps))
                domains[iname] = between(steps.start.expr, iname, steps.stop.expr)
                known.enter_context(emitter.under(domains[iname]))
                self.assign(clause.target, steps.item(Var(iname)))
                for test in clause.ifs:
                    tests.append(as_expr(self.test(test)))
                    known.enter_context(emitter.under(tests[-1]))
            term = reduction.term(list(map(as_expr, as_tuple(self.evaluate(node.elt)))))
        if tests:
            term = term_or_identity(emitter, reduction, all_of(tests), term)
        inlined = inliner_of(nodes, older, "the generator of a reducer")
        state = Reduce(reduction.monoid, tuple(domains), tuple(domains.values()), term)
        return results_of(emitter, reduction, inlined(state))

    def comprehension(self, node: ast.GeneratorExp | ast.ListComp) -> tuple[Any, ...]:
        """A short list, as a tuple."""
        if any(isinstance(part, ast.Lambda) for part in ast.walk(node.elt)):
            raise ParseError(
                "a kernel cannot make lambdas in a comprehension. List them one by one."
            )
        items = []

        def run(generators: Sequence[ast.comprehension]) -> None:
            if not generators:
                items.append(lasting(self.emitter, self.evaluate(node.elt), "item"))
                return
            for item in unpacked(self.emitter, self.evaluate(generators[0].iter)):
                self.assign(generators[0].target, item)
                tests = [self.test(test) for test in generators[0].ifs]
                if not is_static(tests):
                    raise ParseError(
                        "the length of this list depends on data. Fill an array in a loop."
                    )
                if all(tests):
                    run(generators[1:])

        with self._own_scope():
            run(node.generators)
        return FrozenList(items)

    def tabulate(self, node: ast.ListComp) -> Any:
        """A list that is only there to be made an array, and so may have any length."""
        emitter, (clause, *others) = self.emitter, node.generators
        if others or clause.ifs:
            return self.comprehension(node)
        steps = self.evaluate(clause.iter)
        if isinstance(steps, tuple):
            with self._own_scope():
                return FrozenList(self._list_item(node, item) for item in steps)
        steps = steps_of(emitter, steps)
        length = length_of(emitter, steps.stop - steps.start)
        with self._own_scope(), emitter.loops((length,)) as (at,):
            item = self._list_item(node, steps.item((steps.start + affine(at)).expr))
            row = whole_array(emitter, item)
            if not all(map(emitter.sizes.determine, row.shape)):
                raise ParseError(
                    "the items of this list may differ in shape. Fill an array in a loop."
                )
            table = emitter.allocate((length, *row.shape), emitter.type_of(row))
            assign(emitter, subscripted(emitter, table, at), row)
        return table

    def _list_item(self, node: ast.ListComp, item: Any) -> Any:
        self.assign(node.generators[0].target, item)
        elt = node.elt
        value = self.tabulate(elt) if isinstance(elt, ast.ListComp) else self.evaluate(elt)
        return lasting(self.emitter, value, "item")

    @contextmanager
    def _own_scope(self) -> Iterator[None]:
        """The names that a comprehension assigns are its own."""
        frame = self.frame
        values, homes = frame.values, frame.homes
        frame.values, frame.homes = dict(values), {}
        yield
        frame.values, frame.homes = values, homes


def _is_iterator(node: ast.expr) -> bool:
    if isinstance(node, ast.Call):
        return ast.unparse(node.func).rpartition(".")[2] in _ITERATORS
    return isinstance(node, ast.GeneratorExp)


def _iname_for(target: ast.expr, steps: Steps) -> str:
    """The loop's own variable, if that counts."""
    item = steps.item(Var("%step"))
    if isinstance(target, ast.Tuple) and target.elts and isinstance(item, tuple):
        target, item = target.elts[0], item[0]
    counts = isinstance(item, Expr) and not isinstance(item, Access)
    return target.id if counts and isinstance(target, ast.Name) and target.id != "_" else "step"
