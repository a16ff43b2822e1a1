"""Loops, and the variables that they carry from one iteration to the next.

A scalar gets a temporary. Arrays that an iteration only exchanges, as buffers in a time loop, stay
where they are, and the loop is unrolled until each is back under its first name. Any other array
that a loop assigns again is copied into a variable of its own.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any

from kernelgen.frontend.builder import between
from kernelgen.ir import source
from kernelgen.ir.affine import Affine, affine
from kernelgen.ir.expr import TRUE, Access, Const, Expr, Op, Var, all_of, is_op
from kernelgen.python.accumulations import with_reductions
from kernelgen.python.arrays import copied
from kernelgen.python.emitter import NeedsExpansion
from kernelgen.python.flow import RESULT
from kernelgen.python.frames import Frame, arrays_in
from kernelgen.python.merging import choose, home_for, leaves, move, note_shadows
from kernelgen.python.values import UNDEFINED, Array, Steps, is_same, is_scalar

_LONGEST_ROTATION = 6


@dataclass
class _Trial:
    """One reading of a loop's body, which is kept only if the names were carried rightly."""

    period: int
    """The number of iterations that are unrolled."""
    states: list[dict[str, Any]]
    """The values of the names before the first of those, and after each."""
    first_write: int
    older: frozenset[str]
    """The variables that were there before."""
    nodes: list[source.Node] = field(default_factory=list)
    moves: list[tuple[Any, Any]] = field(default_factory=list)
    """Each home, with what an iteration copies into it."""
    written_in_place: set[str] = field(default_factory=set)
    phase: Expr | None = None
    """After the loop: the number of iterations that have run, modulo `period`."""


@dataclass
class Loop:
    """One loop of a function. Without `steps` it is a `while`."""

    frame: Frame
    carried: Sequence[str]
    """The names that it assigns, and that a later iteration or statement may read."""
    live_inside: Collection[str]
    live_after: Collection[str]
    body: Callable[[Any], None]
    """Reads an iteration, given its item."""
    steps: Steps | None = None
    stem: str = "i"
    goes_on: Callable[[], Expr] | None = None
    """Reads the condition that is tested before each iteration."""

    before: dict[str, Any] = field(init=False, default_factory=dict)
    """The values of the names before the loop."""
    entry: dict[str, Any] = field(init=False, default_factory=dict)
    """The same, with the carried scalars in their temporaries."""
    homes: dict[str, Any] = field(init=False, default_factory=dict)
    """The variables of the other values that are copied from one iteration to the next."""

    def run(self) -> None:
        emitter, frame = self.frame.emitter, self.frame
        self.before = dict(frame.values)
        scalars = self._house_scalars()
        self.entry = dict(frame.values)
        trial = self._settle()
        for name, home in self.homes.items():
            move(emitter, home, self.before.get(name, UNDEFINED))
        emitter.add(trial.nodes)
        frame.values = self.entry | self.homes
        for name, home in scalars.items():
            del frame.homes[name]
            emitter.changing.discard(home.array)
        self._leave_rotation(trial)

    def _house_scalars(self) -> dict[str, Access]:
        """Gives a temporary to each carried scalar that has none from an outer loop."""
        emitter, frame, housed = self.frame.emitter, self.frame, {}
        for name in self.carried:
            value = frame.values.get(name, UNDEFINED)
            may_be_scalar = is_scalar(value) or (value is UNDEFINED and name != RESULT)
            if may_be_scalar and name not in frame.homes:
                home = housed[name] = frame.homes[name] = emitter.scalar(name)
                move(emitter, home, value)
                emitter.changing.add(home.array)
                frame.values[name] = home
        return housed

    def _settle(self) -> _Trial:
        """Reads the body until it is known how each name is carried."""
        period = 1
        while True:
            trial = self._read(period)
            start, end, last = trial.states[0], trial.states[1], trial.states[-1]
            changed = [n for n in self.carried if not is_same(start.get(n), end.get(n))]
            if is_same(_values_of(changed, start), _values_of(changed, last)):
                return trial
            if period < _LONGEST_ROTATION and _is_exchange(changed, start, end):
                period += 1
            else:
                period = 1
                for name in changed:
                    self._house(name, end[name])

    def _house(self, name: str, later: Any) -> None:
        first = self.before.get(name, UNDEFINED)
        if name in self.homes or (first is UNDEFINED and name in self.live_inside):
            raise NeedsExpansion(
                f"'{name}' holds different kinds of value in different iterations. "
                "Give it a first value of the same kind before the loop.",
                self.frame.emitter.line,
            )
        self.homes[name] = home_for(self.frame.emitter, name, first, later)
        for home, _ in leaves(self.homes[name], first):
            if isinstance(home, Access):
                self.frame.emitter.changing.add(home.array)

    def _read(self, period: int) -> _Trial:
        emitter, frame = self.frame.emitter, self.frame
        frame.values = self.entry | self.homes
        older = frozenset(emitter.variables)
        trial = _Trial(period, [dict(frame.values)], len(emitter.writes), older)
        emitter.shadows |= {buffer: set() for buffer in self._home_buffers()}
        with emitter.capture() as trial.nodes:
            if self.steps and not self.goes_on:
                self._counted_loop(trial, self.steps)
            else:
                self._conditional_loop(trial)
        self._check_copies(trial)
        return trial

    def _home_buffers(self) -> list[str]:
        return [str(array.buffer) for array in arrays_in(tuple(self.homes.values()))]

    def _counted_loop(self, trial: _Trial, steps: Steps) -> None:
        emitter, period = self.frame.emitter, trial.period
        iname = emitter.iname(self.stem)
        start, stop, position = steps.start, steps.stop, affine(Var(iname))
        if period > 1:
            start, stop = Affine(), (steps.stop - steps.start + period - 1) // period
            position = steps.start + position * period
        ends = product(_operands(start.expr, "maximum"), _operands(stop.expr, "minimum"))
        domain = all_of(between(low, iname, high) for low, high in ends)
        with emitter.inside(iname, domain) as body:
            self._iteration(trial, position.expr)
            for offset in range(1, period):
                with emitter.when(Op("less", ((position + offset).expr, steps.stop.expr))):
                    self._iteration(trial, (position + offset).expr)
        loop = source.For(iname, domain, tuple(body), emitter.line)
        emitter.add(with_reductions(emitter, loop, emitter.variables.keys() - trial.older))
        count = Op("maximum", ((steps.stop - steps.start).expr, Const(0)))
        trial.phase = Op("remainder", (count, Const(period)))

    def _conditional_loop(self, trial: _Trial) -> None:
        """A `while`, or a `for` that may end early, which then counts in a temporary."""
        emitter, counter = self.frame.emitter, None
        if self.steps:
            counter = emitter.stored(self.stem, self.steps.start.expr)
            emitter.changing.add(counter.array)
        with emitter.capture() as preparation:
            condition = self._condition(counter)
        emitter.add(preparation)
        if trial.period == 1 and not preparation:
            with emitter.builder.repeat_while(condition, emitter.line):
                self._counted_iteration(trial, counter)
            return
        again = emitter.stored("again", Op("cast", (condition,), "bool"))
        trial.phase = emitter.stored("phase", Const(0))
        with emitter.builder.repeat_while(again, emitter.line):
            for phase in range(1, trial.period + 1):
                with emitter.when(again if phase > 1 else TRUE):
                    self._counted_iteration(trial, counter)
                    emitter.store(trial.phase, Const(phase % trial.period))
                    emitter.store(again, Op("cast", (self._condition(counter),), "bool"))

    def _condition(self, counter: Access | None) -> Expr:
        assert self.goes_on
        if not (self.steps and counter):
            return self.goes_on()
        return all_of([Op("less", (counter, self.steps.stop.expr)), self.goes_on()])

    def _counted_iteration(self, trial: _Trial, counter: Access | None) -> None:
        emitter = self.frame.emitter
        if not (self.steps and counter):
            self._iteration(trial, None)
            return
        position = emitter.snapshot(counter, self.stem)
        emitter.store(counter, Op("add", (counter, Const(1))))
        with emitter.sizes.knowing(Op("less_equal", (self.steps.start.expr, position))):
            self._iteration(trial, position)

    def _iteration(self, trial: _Trial, position: Expr | None) -> None:
        emitter, frame = self.frame.emitter, self.frame
        self.body(self.steps.item(position) if self.steps and position else None)
        trial.written_in_place = set(emitter.writes[trial.first_write :])
        pairs = []
        for name, home in self.homes.items():
            home_for(emitter, name, home, frame.values[name])  # Raises if they do not fit.
            pairs += leaves(home, frame.values[name])
        trial.moves += pairs
        # The homes are all assigned at once, so a value that is in one of them is set aside first.
        targets = {home.buffer if isinstance(home, Array) else home for home, _ in pairs}
        pairs = [(home, self._set_aside(home, value, targets)) for home, value in pairs]
        for home, value in pairs:
            move(emitter, home, value)
        frame.values |= self.homes
        trial.states.append(dict(frame.values))

    def _set_aside(self, home: Any, value: Any, targets: Collection[object]) -> Any:
        if isinstance(value, Array) and value.buffer in targets and not is_same(home, value):
            return copied(self.frame.emitter, value, "values")
        return value

    def _check_copies(self, trial: _Trial) -> None:
        """Refuses a copy that would differ from the array that it stands for."""
        emitter, buffers = self.frame.emitter, self._home_buffers()
        others = {*self.live_inside, *self.live_after} - self.homes.keys()
        reachable = self.frame.reachable(self.entry, others)
        first_moves = [(home, self.before.get(n, UNDEFINED)) for n, home in self.homes.items()]
        note_shadows(emitter, first_moves, reachable)
        note_shadows(emitter, trial.moves, reachable)
        for buffer in buffers:
            shadowed = emitter.shadows[buffer]
            if shadowed and not trial.written_in_place.isdisjoint({buffer, *shadowed}):
                raise emitter.shadow_error(buffer)
        # What goes stale late in one iteration is read early in the next.
        if stale := (emitter.stale & trial.older).difference(buffers):
            if used := stale & source.variables_in(tuple(trial.nodes)):
                raise emitter.shadow_error(min(used))
        if any(map(emitter.shadows.get, buffers)) and self._surely_runs():
            emitter.shadows |= {buffer: set() for buffer in buffers}
            note_shadows(emitter, trial.moves, reachable)

    def _surely_runs(self) -> bool:
        if not self.steps or self.goes_on:
            return False
        return self.frame.emitter.sizes.ensure(self.steps.stop - self.steps.start - 1)

    def _leave_rotation(self, trial: _Trial) -> None:
        """After a loop that exchanges arrays, their names depend on the number of iterations."""
        emitter = self.frame.emitter
        names = [name for name in self.carried if name in self.live_after]
        rotation = [_values_of(names, state) for state in trial.states[: trial.period]]
        if all(is_same(rotation[0], values) for values in rotation):
            return
        reachable = partial(self.frame.reachable, self.entry, {*self.live_after} - {*self.carried})

        def at_phase(phase: int) -> dict[str, Any]:
            return dict(zip(names, rotation[phase], strict=True))

        def from_phase(first: int) -> dict[str, Any]:
            assert trial.phase
            test = Op("equal", (trial.phase, Const(first)))
            verdict = first == trial.period - 1 or emitter.sizes.decide(test)
            if verdict is None:
                branches = partial(at_phase, first), partial(from_phase, first + 1)
                return choose(emitter, test, branches, reachable)
            return at_phase(first) if verdict else from_phase(first + 1)

        self.frame.values |= from_phase(0)


def _values_of(names: Sequence[str], state: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(state.get(name, UNDEFINED) for name in names)


def _is_exchange(names: Sequence[str], start: dict[str, Any], end: dict[str, Any]) -> bool:
    """Whether the names hold the same arrays as before, in another order."""
    unmatched = [start.get(name) for name in names]
    for name in names:
        matches = [at for at, value in enumerate(unmatched) if is_same(value, end.get(name))]
        if not matches or not isinstance(end[name], Array):
            return False
        del unmatched[matches[0]]
    return True


def _operands(bound: Expr, name: str) -> list[Expr]:
    """Those of a maximum or minimum of indices. Each is a bound that the scheduler can see."""
    if is_op(bound, name) and bound.is_index:
        return [each for operand in bound.args for each in _operands(operand, name)]
    return [bound]
