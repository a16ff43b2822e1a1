"""That an expression of the statements has the value of one of the source.

The two are walked together. Where a statement reads a temporary that a transform has made, the
proof goes on in the statements that write it: a tile's fill, a reduction's updates, a loop's bound.
Where the source reads a variable that has been inlined, it goes on in the source's assignment.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain, combinations

from kernelgen.analysis.accesses import data_bounds, primer
from kernelgen.analysis.polyhedra import feasible
from kernelgen.analysis.products import as_integer
from kernelgen.analysis.solving import Solution, is_impossible, is_unique, solve
from kernelgen.check.equivalence.cells import Cells
from kernelgen.check.equivalence.context import (
    Context,
    Guard,
    Mismatch,
    formula,
    guard_from,
    with_atoms,
)
from kernelgen.check.equivalence.inlined import (
    last_assignment,
    require_unchanged,
    without_conversion,
)
from kernelgen.check.equivalence.producers import Instances, Producers, instances_at
from kernelgen.check.equivalence.specification import Assignment, Scope, scope_of
from kernelgen.check.equivalence.term_order import require_terms_in_order
from kernelgen.ir.affine import Affine, Constraints, affine, all_equal, split_convex, variable
from kernelgen.ir.expr import (
    FALSE,
    INTEGER_OPS,
    PADDING,
    Access,
    Const,
    Expr,
    Op,
    Operation,
    Reduce,
    Var,
    Words,
    all_of,
    is_op,
    lazy_children,
    walk,
)
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.records import replace
from kernelgen.ir.reducers import SEARCHES, is_ordered, search_by_monoid, update_for
from kernelgen.ir.statement import Statement, coordinates_in
from kernelgen.ir.unfold import identity_of, identity_update
from kernelgen.ir.variable import Accumulator, Control, Staged, Subtotal, Temporary


class Prover:
    """Its `require_` methods raise `Mismatch`. `got` is the statements', `wanted` the source's."""

    def __init__(
        self, knl: Kernel, statements: Sequence[Statement], assignments: Sequence[Assignment]
    ) -> None:
        self.knl, self.producers = knl, Producers(statements)
        self.assignments: dict[str, list[Assignment]] = defaultdict(list)
        for assignment in assignments:
            self.assignments[assignment.target.array].append(assignment)
        self._held_before: dict[Access, tuple[int]] = {}
        self._cells = Cells()
        self._proved: set[tuple[Expr, Expr, Context]] = set()
        self._entered: dict[tuple[Context, Scope, tuple[Affine, ...]], tuple[Context, Guard]] = {}
        self._narrowed = cache(
            lambda context, known, inames: context.assuming(Guard(known), inames)
        )

    def require_same(self, got: Expr, wanted: Expr, context: Context) -> None:
        if got is wanted and (isinstance(got, Const | Words) or identity_update(got)):
            return
        if got.is_index and wanted.is_index:
            if context.equates(affine(got), context.coordinates.form(wanted)):
                return
        if (got, wanted, context) not in self._proved:
            self._compare(got, wanted, context)
            self._proved.add((got, wanted, context))

    def is_same(self, got: Expr, wanted: Expr, context: Context) -> bool:
        try:
            self.require_same(got, wanted, context)
        except Mismatch:
            return False
        return True

    def _compare(self, got: Expr, wanted: Expr, context: Context) -> None:
        variable = self.knl.named[got.array] if isinstance(got, Access) else None
        match got, wanted:
            case Access(), Access() if self.is_same_variable(got, wanted):
                self._require_same_read(got, wanted, context)
            case Access(), _ if isinstance(variable, Staged):
                for fill, inside in self.fills_of(got, context):
                    self.require_same(fill.value, wanted, inside)
            case Op(), _ if self._has_padding(got, wanted, context):
                self.require_same(got.args[1], wanted, context)
            case _ if got.is_index and wanted.arrays and not is_op(wanted, "where"):
                # Inlining has made it an index, which has been put in normal form since.
                if not context.equates(affine(got), self._inlined_index(wanted, context)):
                    raise Mismatch(f"it has {got} in place of {wanted}")
            case _, Access():
                writer, inside = self._assignment_of(wanted, context)
                writers = self.assignments[writer.target.array]
                declared = self.knl.named[wanted.array]
                got, value = without_conversion(
                    self.knl, got, writer.value, declared, len(writers) > 1
                )
                self.require_same(got, value, inside)
            case _, Reduce() if wanted.op in SEARCHES:
                self.require_same(got, search_by_monoid(wanted), context)
            case Access(), Reduce() if isinstance(variable, Accumulator):
                self._require_reduction(got, wanted, context)
            case Op(), Op() if _is_same_operation(got, wanted) and not identity_update(got):
                for operand, (other, under) in zip(got.args, lazy_children(wanted), strict=True):
                    self.require_same(operand, other, context.given(under))
            case _:
                raise Mismatch(f"it has {got} in place of {wanted}")

    def _require_same_read(self, got: Access, wanted: Access, context: Context) -> None:
        if not (context.is_timely or got.array in context.read_only):
            raise Mismatch(f"it reads {got} for another time than the source does")
        self.require_same_element(got, wanted, context)
        if context.moved_to is not None:
            writers = self.assignments.get(self.knl.named[got.array].label, [])
            require_unchanged(self.knl, wanted, writers, context)

    def is_same_variable(self, got: Access, wanted: Expr) -> bool:
        named = self.knl.named
        return isinstance(wanted, Access) and named[got.array].label == named[wanted.array].label

    def require_same_element(self, got: Access, wanted: Access, context: Context) -> None:
        """The schedule may have given a temporary leading axes, and more to its key."""
        added = len(got.index) - len(wanted.index)
        if added < 0 or (added and not isinstance(self.knl.named[got.array], Temporary)):
            raise Mismatch(f"it has {got} in place of {wanted}")
        for part, other in zip(got.children[added:], wanted.children, strict=False):
            self.require_same(part, other, context)
        if isinstance(self.knl.named[got.array], Temporary) and not wanted.key:
            self._cells.require_consistent(got, added, context)

    # Inlined values.

    def _assignment_of(self, read: Access, context: Context) -> tuple[Assignment, Context]:
        if not (writers := self.assignments.get(self.knl.named[read.array].label)):
            raise Mismatch(f"it does not read {read}")
        return last_assignment(self.knl, read, writers, context)

    def _inlined_index(self, wanted: Expr, context: Context) -> Affine:
        """The value of integer arithmetic on undeclared temporaries that only hold indices."""
        if wanted.is_index:
            return context.coordinates.form(wanted)
        if isinstance(wanted, Access):
            variable = self.knl.named[wanted.array]
            writer, inside = self._assignment_of(wanted, context)
            is_only_writer = len(self.assignments[writer.target.array]) == 1
            if is_only_writer and isinstance(variable, Temporary) and not variable.dtype:
                return self._inlined_index(writer.value, inside)
        elif is_op(wanted, *INTEGER_OPS, "exact_integer"):
            operands = tuple(self._inlined_index(arg, context).expr for arg in wanted.args)
            return affine(wanted.rebuild(operands))
        raise Mismatch(f"it has an index in place of {wanted}")

    # Staged values.

    def fills_of(self, cell: Access, context: Context) -> Iterator[tuple[Instances, Context]]:
        """The statements that fill a staged value. One of them is sure to."""
        fills = [instances_at(s, s.target, cell, context) for s in self.producers.fills[cell.array]]
        if not self.is_covered(fills, context):
            raise Mismatch(
                f"it cannot be proved that '{self.knl.named[cell.array].label}' holds all that is "
                "read from it"
            )
        for fill in fills:
            inside = self._serving(fill, cell, fill.context(context))
            if fill.statement.update or not inside.precedes(fill.time, context.deadline):
                raise Mismatch(f"'{cell.array}' is not simply filled before it is used")
            yield fill, inside

    def _serving(self, producer: Instances, access: Access, context: Context) -> Context:
        """The context of a statement that computes `access`. The order of its reads is checked at
        the times of what it `serves`, so that has to be the value at hand."""
        if served := producer.statement.serves:
            value = access if served.array == access.array else context.served
            claimed = served.rewritten(producer.move)
            if value is None or not _are_alike(claimed, value, context):
                raise Mismatch(f"the statement that computes {access} serves {served}")
            return replace(context, served=value)
        is_timely = context.starts_with(producer.time, context.moved_to or context.time)
        is_timely = is_timely and context.precedes(producer.time, context.deadline)
        return replace(context, served=None, is_timely=is_timely and context.is_timely)

    def is_covered(self, producers: Sequence[Instances], context: Context) -> bool:
        """Whether one of `producers` runs for each point of the context."""
        solutions = []
        for producer in producers:
            guard = self.guard_of(producer, context)
            if producer.context(context).shows(guard.tests):
                constraints, divisors = guard.constraints, producer.divisors
                solutions.append(Solution({}, constraints, producer.unknowns, divisors))
        return context.is_covered_by(solutions)

    def _has_padding(self, got: Op, wanted: Expr, context: Context) -> bool:
        """Whether `got` puts zeros around a value, but not here."""
        if not (
            got.name == "where" and got.args[2] is PADDING and (inside := self._edges(got, context))
        ):
            return False
        is_the_sources = _is_same_operation(got, wanted)
        if is_the_sources and self.is_same(got.args[0], wanted.children[0], context):
            return False
        return context.entails(inside)

    def _edges(self, choice: Op, context: Context) -> Guard | None:
        """Its test, if that compares only indices, and loops' bounds that were read from data."""
        test = choice.args[0]
        if test.is_test:
            return guard_from(test)
        if not all(isinstance(self.knl.named[name], Control) for name in test.arrays):
            return None
        constraints, others = split_convex([test], on_data=True)
        bounds = {as_integer(e): e for e in walk(test) if isinstance(e, Access)}
        if others or not bounds.keys() >= set(data_bounds(constraints)):
            return None

        def marker(atom: Expr) -> Expr:
            return self._marker_for(bounds[atom], context) if atom in bounds else atom

        return Guard(tuple(constraint.rewritten(marker) for constraint in constraints))

    def _is_zero(self, got: Expr, context: Context) -> bool:
        """Both factors of a product must be, since the other might be infinite."""
        if isinstance(got, Access) and isinstance(self.knl.named[got.array], Staged):
            fills = self.fills_of(got, context)
            unchanged = not self.producers.writers[got.array]
            return unchanged and all(self._is_zero(fill.value, inside) for fill, inside in fills)
        if is_op(got, "multiply", "cast", "tf32"):
            return all(self._is_zero(operand, context) for operand in got.args)
        if is_op(got, "where") and (guard := self._edges(got, context)):
            inside = context.assuming(guard)
            is_never = inside.shows([FALSE]) or is_impossible(inside.known.constraints)
            return self._is_zero(got.args[2], context) and (
                is_never or self._is_zero(got.args[1], inside)
            )
        return isinstance(got, Const) and got.value == 0

    # Reductions.

    def _require_reduction(self, total: Access, wanted: Reduce, context: Context) -> None:
        update, count = update_for(wanted.op), len(wanted.inames)
        terms = list(self._terms_of(total, update, context))
        coordinates = [
            tuple(step.value for step in coordinates_in(term.time)[-count:]) for term in terms
        ]
        if any(len(values) < count for values in coordinates):
            raise Mismatch(f"'{total.array}' is updated outside the loops of its reduction")
        runs = self.require_once(terms, coordinates, scope_of(wanted), context, update == "add")
        if is_ordered(update):
            require_terms_in_order(self.knl, terms, coordinates, context)
        for term, inside in zip(terms, runs, strict=True):
            self.require_same(term.value, wanted.body, self._serving(term, total, inside))

    def _terms_of(self, total: Access, update: Operation, context: Context) -> Iterator[Instances]:
        """The updates that reach an accumulator, once it is known to start from the identity."""
        writers = [
            instances_at(s, s.target, total, context) for s in self.producers.of(total.array)
        ]
        starts = [each for each in writers if each.statement.update is None]
        is_stored = len(writers) == len(starts) == 1 and self._stores_a_partial_result(starts[0])
        if not is_stored and any(s.statement.value is not identity_of(update) for s in starts):
            raise Mismatch(f"'{total.array}' does not start from the identity of {update}")
        if not self.is_covered(starts, context):
            raise Mismatch(f"'{total.array}' is not sure to be started")
        for writer in writers:
            if is_stored or writer.statement.update == update:
                yield from self.through_partial_results(writer, context, update)
            elif writer.statement.update is not None:
                raise Mismatch(f"'{total.array}' is updated by {writer.statement.update}")

    def _stores_a_partial_result(self, write: Instances) -> bool:
        """Whether one instance sets an accumulator to a part of itself, with no start needed."""
        part = self.knl.named[write.value.array] if isinstance(write.value, Access) else None
        is_part = isinstance(part, Accumulator) and part.part_of == write.target.array
        return is_part and not write.unknowns

    def through_partial_results(
        self, update: Instances, context: Context, operation: Operation | None = None
    ) -> Iterator[Instances]:
        """The statement itself, or the updates of the partial results that it combines."""
        part, operation = update.value, operation or update.statement.update
        variable = self.knl.named[part.array] if isinstance(part, Access) else None
        is_partial = isinstance(variable, Subtotal) or (
            isinstance(variable, Accumulator) and variable.part_of
        )
        if not (is_partial and isinstance(part, Access) and operation):
            yield update
            return
        inside = update.context(context).assuming(Guard((), update.conditions))
        for term in self._terms_of(part, operation, inside):
            yield replace(
                term,
                target=update.target,
                constraints=update.constraints + term.constraints,
                unknowns=update.unknowns | term.unknowns,
                divisors=update.divisors + term.divisors,
                outer_conditions=update.conditions + term.outer_conditions,
                passed_on_by=(update, *term.passed_on_by),
            )

    # Iterations.

    def require_once(
        self,
        statements: Sequence[Instances],
        coordinates: Sequence[tuple[Affine, ...]],
        scope: Scope | None,
        context: Context,
        may_add_zeros: bool = False,
    ) -> list[Context]:
        """That the statements, by their coordinates, run each iteration of `scope` exactly once.

        Returns the context of each statement's value.
        """
        names = scope.inames if scope else ()
        points = _points(statements, coordinates, len(names), context)
        if len(statements) == 1 and (only := statements[0]).unknowns == set(map(str, points)):
            # The usual case: the statement has the source's own loops and guard.
            inside, guard = self.entered(self._narrowed(context, (), only.unknowns), scope, points)
            if Guard(only.constraints, only.conditions) == guard:
                return [inside]
        contexts, solutions = [], []
        for statement, values in zip(statements, coordinates, strict=True):
            inside, constraints = self._require_within(
                statement, scope, values, context, may_add_zeros
            )
            contexts.append(inside)
            ties = all_equal(zip(values, points, strict=True))
            unknowns = statement.unknowns.difference(*(point.names for point in points))
            solution = solve(constraints + ties, unknowns)
            solutions.append(solution._replace(divisors=solution.divisors + statement.divisors))
        everywhere = self.entered(context, scope, points)[0]
        known = everywhere.known.constraints
        if not all(is_unique(known, solution) for solution in solutions) or any(
            feasible((*known, *one.constraints, *_with_own_unknowns(other)))
            for one, other in combinations(solutions, 2)
        ):
            raise Mismatch("some iterations may run more than once")
        if not everywhere.is_covered_by(solutions):
            raise Mismatch("some iterations may not run")
        return contexts

    def _require_within(
        self,
        statement: Instances,
        scope: Scope | None,
        values: tuple[Affine, ...],
        context: Context,
        may_add_zeros: bool,
    ) -> tuple[Context, Constraints]:
        """That it runs only where the scope's guard holds, and tests nothing else but constraints.

        Returns the context inside the scope, and the statement's constraints over markers.
        """
        # Leaving out what the guard says anyway lets a loop's branches share their contexts.
        bare = self._narrowed(context, (), statement.unknowns)
        stated = set(self.entered(bare, scope, values)[1].constraints)
        further = tuple(c for c in statement.constraints if c not in stated and not c.reads_data)
        narrowed = self._narrowed(context, further, statement.unknowns)
        inside, wanted = self.entered(narrowed, scope, values)
        got = self.guard_of(statement, inside)
        running = replace(inside, known=context.known.joined(got))
        if not running.shows(wanted.tests):
            raise Mismatch("it runs under other conditions")
        for edge in running.doubts(wanted.constraints):
            beyond = running.assuming(Guard((-edge - 1,)))
            if not (may_add_zeros and self._is_zero(statement.value, beyond)):
                raise Mismatch("it runs iterations that the source does not have")
        if not inside.shows(got.tests):
            raise Mismatch("it runs under other conditions")
        return inside, got.constraints

    def entered(
        self, context: Context, scope: Scope | None, values: tuple[Affine, ...]
    ) -> tuple[Context, Guard]:
        """The context inside `scope` and those around it, and all their guards."""
        if scope is None:
            return context, Guard()
        key = context, scope, values
        if key not in self._entered:
            depth = len(values) - len(scope.own_inames)
            outside, outer_guard = self.entered(context, scope.parent, values[:depth])
            inside, guard = outside.inside(scope, values[depth:])
            self._entered[key] = inside, outer_guard.joined(guard)
        return self._entered[key]

    # Bounds and conditions that are read from data.

    def guard_of(self, statement: Instances, context: Context) -> Guard:
        """The statement's guard, with markers for what is proved to be one of the source's."""

        def atom(got: Expr) -> Expr:
            return got if got.is_index else self._marker_for(got, context)

        def test(got: Expr) -> Expr:
            marker = self._marker_for(got, context)
            return with_atoms(got, atom) if marker is got else marker

        constraints = (c.rewritten(atom) if c.reads_data else c for c in statement.constraints)
        tests = all_of(formula(condition, affine, test) for condition in statement.conditions)
        return Guard(tuple(constraints)).joined(guard_from(tests))

    def _marker_for(self, got: Expr, context: Context) -> Expr:
        """`got` itself if it is nothing that the source's guards have read."""
        if not (isinstance(got, Access) and isinstance(self.knl.named[got.array], Control)):
            for reading in reversed(context.lazy_readings + context.readings):
                if reading.dtype is None and self.is_same(got, reading.value, reading.context):
                    return reading.marker
            return got
        writers = self.producers.of(got.array)
        if len(writers) != 1 or (writer := writers[0]).update:
            return got
        dtype = self.knl.named[got.array].dtype
        latest_first = range(len(context.readings) - 1, -1, -1)
        # Trying first the one that it held before spares a long chain of branches a search.
        for at in chain(self._held_before.get(got, ()), latest_first):
            if at in latest_first and (reading := context.readings[at]).dtype == dtype:
                if self._holds(got, writer, reading.value, reading.context):
                    self._held_before[got] = (at,)
                    return reading.marker
        if writer.value.is_index or writer.value.is_test:
            # A scalar argument has been fixed, so the source reads nothing here any more.
            only = instances_at(writer, writer.target, got, context)
            if not only.unknowns and self.is_covered([only], context):
                return only.value if dtype == "int" else formula(only.value, affine, lambda e: e)
        return got

    def _holds(self, control: Access, writer: Statement, wanted: Expr, context: Context) -> bool:
        if (control, wanted, context) in self._proved:
            return True
        try:
            instances = instances_at(writer, writer.target, control, context)
            inside = self._serving(instances, control, instances.context(context))
            self.require_same(instances.value, wanted, inside)
        except Mismatch:
            return False
        if is_covered := self.is_covered([instances], context):
            self._proved.add((control, wanted, context))
        return is_covered


def _is_same_operation(got: Op, wanted: Expr) -> bool:
    return is_op(wanted, got.name) and (got.dtype, len(got.args)) == (
        wanted.dtype,
        len(wanted.args),
    )


def _are_alike(first: Access, second: Access, context: Context) -> bool:
    return (first.array, len(first.children)) == (second.array, len(second.children)) and all(
        map(context.equates, map(affine, first.children), map(affine, second.children))
    )


def _points(
    statements: Sequence[Instances],
    coordinates: Sequence[tuple[Affine, ...]],
    count: int,
    context: Context,
) -> tuple[Affine, ...]:
    """Names for the source's loops. A statement's loop that is one of them lends its own."""
    points = [variable(f"%loop{len(context.inames)}.{at}") for at in range(count)]
    if len(statements) == 1:
        for at, value in enumerate(coordinates[0]):
            is_loop = isinstance(value.expr, Var) and value.names <= statements[0].unknowns
            if is_loop and value not in points:
                points[at] = value
    return tuple(points)


def _with_own_unknowns(solution: Solution) -> Constraints:
    prime = primer(solution.unknowns)
    return tuple(prime(c) if c.names & solution.unknowns else c for c in solution.constraints)
