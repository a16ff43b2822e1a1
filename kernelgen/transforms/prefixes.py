"""Recognising a triangular reduction as a scan, and the pieces that every scan is built of.

A scan's terms are read by accumulators, at the source time at which each is first needed, so the
checker orders those reads against the kernel's writes. The partial results get times just before
the scanned loop, and the checker derives their barriers and launches like any others.
"""

from dataclasses import dataclass, replace

from kernelgen.analysis.accesses import moved
from kernelgen.analysis.polyhedra import Cases, cases, feasible
from kernelgen.analysis.ranges import pruned, solved_for
from kernelgen.check.witness import quoted_lines
from kernelgen.errors import ScheduleError, TransformError
from kernelgen.ir.affine import (
    Affine,
    Constraints,
    condition_of,
    constraints_of,
    greatest,
    least,
    loop_renamer,
    substitution,
    variable,
    within,
    without_rules,
)
from kernelgen.ir.expr import TRUE, Access, Expr, Op, Operation, Reduce, Var, all_of, conjuncts
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.reducers import is_ordered, update_for, with_operands_swapped
from kernelgen.ir.statement import (
    AFTER_ALL,
    Coordinate,
    Loop,
    Statement,
    Time,
    Update,
    rewrite_statements,
)
from kernelgen.ir.unfold import Unfolder, identity_of, identity_update, restrict_statement
from kernelgen.ir.variable import Accumulator, ScanTotal
from kernelgen.transforms.motion import find_overwrite, fold_reductions


@dataclass(frozen=True)
class Scan:
    """A reduction to which each step along `iname`, from `first` in `direction`, adds one term."""

    start: Statement
    """The statement that starts its accumulator."""
    iname: str
    direction: int
    first: Affine
    length: Affine
    update: Operation
    term_iname: str
    newest: Affine
    """The value of `term_iname` that a step adds."""
    guard: Expr
    """Which values of `term_iname` have a term at all."""
    term: Expr
    absorbed: frozenset[str]
    """The temporaries with which the triangular reduction computes its terms."""

    @property
    def step(self) -> Operation:
        """What adds a step's term to the total of the steps before it."""
        return self.update if self.direction > 0 else with_operands_swapped(self.update)

    @property
    def batch(self) -> tuple[Loop, ...]:
        return tuple(loop for loop in self.start.loops if loop.iname != self.iname)

    @property
    def operands(self) -> Expr:
        """An expression that reads all that the terms do."""
        return Op("operands", (self.term, self.guard, self.newest.expr))

    def at(self, position: Affine) -> Affine:
        """The iteration that is `position` steps from the origin."""
        return self.origin + self.direction * position

    @property
    def origin(self) -> Affine:
        """The first iteration, unless that is data: a shift by it would blind the checker."""
        return Affine() if self.first.reads_data else self.first


def scans_along(knl: Kernel, iname: str) -> list[Scan]:
    """The reductions whose ranges grow with a loop. It is an error if one is not a scan."""
    scans: list[Scan] = []
    for start in knl.statements:
        if (
            iname in start.inames
            and identity_update(start.value)
            and isinstance(knl.named[start.target.array], Accumulator)
            and not any(start.target.array in scan.absorbed for scan in scans)
            and _grows_with(knl, start, iname)
        ):
            scans.append(_scan(knl, start, iname))
            _require_steady_terms(knl, scans[-1])
    if not scans:
        raise TransformError(
            f"no reduction has a range that grows with '{iname}', as in s[{iname}] = sum(j, a[j]) "
            f"with j <= {iname}. Make a scan before splitting its loops."
        )
    return scans


def _grows_with(knl: Kernel, start: Statement, iname: str) -> bool:
    updates = (s for s in knl.writers_of(start.target.array) if s.update)
    return any(c.factor(iname) and c not in start.domain for s in updates for c in s.domain)


def _scan(knl: Kernel, start: Statement, iname: str) -> Scan:
    def refusal(reason: str) -> TransformError:
        return TransformError(f"this is not a scan along '{iname}': {reason}.\n{start.line}")

    if start.serves or iname in knl.tags or _time_outside(start, iname) is None:
        raise refusal("its loop has been tagged or reshaped")
    if any(iname in condition.names for condition in start.conditions):
        raise refusal("it is skipped in some iterations. Assign it to a temporary before the `if`")
    reduction, absorbed = fold_reductions(knl, start.target)
    assert isinstance(reduction, Reduce)
    parts = conjuncts(all_of(reduction.domains))
    moving = [part for part in parts if iname in part.names]
    edges = constraints_of(moving[0]) if len(moving) == 1 else None
    if not edges or len(edges) != 1:
        raise refusal(f"just one end of its range may depend on '{iname}'")
    (edge,), direction = edges, edges[0].factor(iname)
    term_iname = next((j for j in reduction.inames if edge.factor(j)), reduction.inames[0])
    slack = edge - direction * (variable(iname) - variable(term_iname))
    if abs(direction) != 1 or slack.names & {iname, *reduction.inames}:
        raise refusal(f"its range has to move by one term for each step of '{iname}'")
    if iname in reduction.body.names:
        raise refusal(f"its terms depend on '{iname}'")
    if is_ordered(reduction.op) and term_iname != reduction.inames[0]:
        raise refusal(f"'{reduction.op}' does not commute, and its new terms come between old ones")
    others = tuple(j for j in reduction.inames if j != term_iname)
    guard = all_of(p for p in parts if p not in moving and p.names.isdisjoint(others))
    term = without_rules(reduction.body)
    if others:
        inner = all_of(p for p in parts if not p.names.isdisjoint(others))
        term = Reduce(reduction.op, others, (*(TRUE,) * len(others[1:]), inner), term)
    if (ends := _ends(start, iname)) is None:
        raise refusal("its iterations are not one unbroken range")
    return Scan(
        start=start,
        iname=iname,
        direction=direction,
        first=ends[direction < 0],
        length=ends[1] - ends[0] + 1,
        update=update_for(reduction.op),
        term_iname=term_iname,
        newest=variable(iname) + direction * slack,
        guard=guard,
        term=term,
        absorbed=absorbed - {start.target.array},
    )


def _time_outside(start: Statement, iname: str) -> Time | None:
    """The time up to the source's loop that `iname` stands for, which may have had another name."""
    for depth, step in enumerate(start.time):
        if isinstance(step, Coordinate) and step.value == variable(iname):
            return start.time[:depth]
    return None


def _ends(start: Statement, iname: str) -> tuple[Affine, Affine] | None:
    """The least and the greatest iteration, in terms of the loops outside."""
    edges = tuple(c for c in start.domain if iname in c.names)
    inner = {iname, *start.inames[start.inames.index(iname) :]}
    if any(c.without(iname).names & inner for c in edges):
        return None
    lowers, uppers = solved_for(pruned(edges), iname)
    return (greatest(lowers), least(uppers)) if lowers and uppers else None


def _rereads(scan: Scan) -> tuple[Cases, Time]:
    """The points at which a second, primed iteration uses the same term, and its time."""
    start, other = scan.start, loop_renamer({scan.iname: f"{scan.iname}'"})
    in_range = (*start.domain, scan.direction * (scan.newest - variable(scan.term_iname)))
    both = (*in_range, *(c.rewritten(other) for c in in_range))
    context = [both + piece for piece in cases([scan.guard, *start.conditions])]
    return context, moved(start.time, lambda form: form.rewritten(other))


def _require_steady_terms(knl: Kernel, scan: Scan) -> None:
    """Each term must have the same value in all the iterations that use it."""
    start = scan.start
    if change := find_overwrite(knl, scan.operands, start, *_rereads(scan)):
        witness = change.witness
        raise ScheduleError(
            f"this is not a scan along '{scan.iname}': '{witness.array}' changes while it is "
            f"being summed.\n{quoted_lines(replace(change.site, statement=start), change.site)}\n"
            f"  {witness.opening} reads {witness.cell} again, after {witness.instances[0]} "
            "has written it.\n  Store the result in another array.",
            witness,
        )


class ScanBuilder(Unfolder):
    """Collects the statements of one scan. A *place* is a statement that lends its loops."""

    def __init__(self, knl: Kernel, scan: Scan) -> None:
        super().__init__(knl.namer())
        self.knl, self.scan = knl, scan
        start = scan.start
        outside = _time_outside(start, scan.iname)
        assert outside and isinstance(outside[-1], int)
        self.outside = replace(
            start,
            loops=scan.batch,
            domain=(*(c for c in start.domain if scan.iname not in c.names), scan.length - 1),
            time=(*outside[:-1], outside[-1] - 1, AFTER_ALL),
            promises=(),
        )
        self._step = 0

    def taken(self) -> list[Statement]:
        """The statements added since the last call."""
        statements, self.statements = self.statements, []
        return statements

    def _next(self, place: Statement) -> Statement:
        self._step += 1
        return replace(place, time=(*place.time, self._step))

    def inside(self, place: Statement, iname: str, count: Affine | int) -> Statement:
        """The place within a new loop over `range(count)`."""
        loop = Loop(iname, self.namer.copy())
        return self.entered(place, loop, within(variable(iname), 0, count))

    def entered(self, place: Statement, loop: Loop, ends: Constraints) -> Statement:
        return replace(
            place,
            loops=(*place.loops, loop),
            domain=place.domain + ends,
            time=(*self._next(place).time, Coordinate(loop.iname, variable(loop.iname))),
        )

    def partial(self, place: Statement, stem: str, *shape: Affine) -> Access:
        """A temporary of the scan's dtype, with values for each iteration of `place`."""
        total = self.scan.start.target.array
        name = self.namer.name(f"{total}_{stem}")
        self.temporaries.append(ScanTotal(name, shape=shape, typed_like=total))
        return Access(name, (), tuple(map(Var, place.inames)))

    def assign(self, place: Statement, target: Access, value: Expr | None = None) -> None:
        """`target = value`, or the identity."""
        value = value or identity_of(self.scan.step)
        self.add(replace(self._next(place), target=target, value=value))

    def absorb(self, place: Statement, target: Access, value: Expr) -> None:
        """`target += value`, or the like."""
        update = Update(self.scan.step)
        self.add(replace(self._next(place), target=target, value=value, effect=update))

    def terms(self, place: Statement, inner: Statement, iteration: Affine) -> Access:
        """For each point of `place`, the total of the terms that `iteration` adds in `inner`."""
        scan = self.scan
        total = self._accumulator(place, "term")
        newest = substitution({scan.term_iname: scan.newest})
        update = restrict_statement(scan.start, (newest(scan.guard),))
        update = replace(update, value=newest(scan.term), effect=Update(scan.update))
        (update,) = rewrite_statements([update], substitution({scan.iname: iteration}))
        domain = tuple(dict.fromkeys(inner.domain + update.domain))
        self.add(replace(update, target=total, loops=inner.loops, domain=domain))
        return total

    def head(self) -> Access | None:
        """The total of the terms that come before the first step's, if there can be any."""
        scan = self.scan
        at_first = substitution({scan.iname: scan.first})
        older = scan.direction * (scan.newest.rewritten(at_first) - variable(scan.term_iname)) - 1
        context = (*self.knl.facts, *self.outside.domain, older)
        if not any(feasible(context + piece) for piece in cases([scan.guard])):
            return None
        total = self._accumulator(self.outside, "head")
        place = replace(self.outside, time=rewrite_statements([scan.start], at_first)[0].time)
        if scan.first.reads_data:
            # The checker cannot place a time that is data, so these terms are read ahead of it.
            place = self._next(self.outside)
            points = [(*scan.start.domain, older)]
            if find_overwrite(self.knl, scan.operands, scan.start, points, place.time):
                raise TransformError(
                    f"this scan starts at a place that is read from data, so its loop cannot also "
                    f"produce its terms.\n{scan.start.line}"
                )
        place = self.enter(place, scan.term_iname, all_of((scan.guard, condition_of([older]))))
        self.add(replace(place, target=total, value=scan.term, effect=Update(scan.update)))
        return total

    def _accumulator(self, place: Statement, stem: str) -> Access:
        owner = self.scan.start.target.array
        total = self.temporary(place, f"{owner}_{stem}", Accumulator)
        self.temporaries[-1] = replace(self.temporaries[-1], typed_like=owner)
        self.assign(place, total, identity_of(self.scan.update))
        return total


def element(array: Access, index: Affine) -> Access:
    return Access(array.array, (index.expr,), array.key)
