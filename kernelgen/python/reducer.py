"""`Reducer`: a reduction of the user's own."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, reduce
from itertools import accumulate, islice
from math import isfinite
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from kernelgen import limits
from kernelgen.errors import ArgumentError, ParseError
from kernelgen.frontend.reducers import Reduction, UserReducer
from kernelgen.ir.dtypes import dtype_name
from kernelgen.ir.expr import (
    COMPARISONS,
    LEFT,
    RIGHT,
    Access,
    Const,
    Expr,
    Monoid,
    Op,
    all_of,
    replacer,
    walk,
)
from kernelgen.ir.primitives.tuples import item_of, tuple_of
from kernelgen.ir.variable import ValueArgument
from kernelgen.python.definitions import python_function
from kernelgen.python.emitter import Emitter, Hindsight
from kernelgen.python.folding import inliner_of
from kernelgen.python.inlining import closure_of, run_function
from kernelgen.python.laws import Laws, State, are_close
from kernelgen.python.outside import Outside
from kernelgen.python.sizes import Sizes
from kernelgen.python.values import as_expr, as_tuple, is_number, like_tuple


class Reducer(UserReducer):
    """The reduction `finish(combine(... combine(combine(identity, x0), x1) ..., xn))`.

    `identity` is a number or a tuple of numbers, and so are the terms. `combine` has to be
    associative, which is tested here on drawn terms. It need not commute.

    >>> def merge(a, b):
    ...     n, step = a[0] + b[0], b[1] - a[1]
    ...     return n, a[1] + step*b[0]/n, a[2] + b[2] + step**2*a[0]*b[0]/n
    >>> variance = kg.Reducer((0, 0.0, 0.0), merge, lambda state: state[2]/state[0])
    >>> variance((1, x, 0.0) for x in (1.0, 2.0, 6.0))
    4.666666666666667
    """

    def __init__(
        self,
        identity: Any,
        combine: Callable[[Any, Any], Any] | str,
        finish: Callable[[Any], Any] | str | None = None,
        *,
        name: str | None = None,
    ) -> None:
        frame = inspect.currentframe()
        self.identity = identity
        self.combine = python_function(combine, frame) if isinstance(combine, str) else combine
        self.finish = python_function(finish, frame) if isinstance(finish, str) else finish
        self._start: State = as_tuple(identity)
        if not 1 <= len(self._start) <= limits.TUPLE_ITEMS or not all(map(is_number, self._start)):
            raise ArgumentError(
                f"an identity is a number or a tuple of up to {limits.TUPLE_ITEMS} numbers, not "
                f"{identity!r:.60}."
            )
        if not callable(self.combine) or not (self.finish is None or callable(self.finish)):
            raise ArgumentError("`combine` and `finish` must be functions.")
        own_name = getattr(self.combine, "__name__", "")
        self.name = name or (own_name if own_name.isidentifier() else "reducer")
        if not isinstance(self.name, str) or not self.name.isidentifier():
            raise ArgumentError(f"{name!r:.60} cannot be the name of a reducer.")
        self._reduction, self._checks = self._read()

    def __repr__(self) -> str:
        return f"<Reducer {self.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Reducer, name=self.name), (self.identity, self.combine, self.finish)

    def __call__(self, terms: Any, axis: int | tuple[int, ...] | None = None) -> Any:
        """Of an iterable of terms, or of arrays: one, or a tuple with one for each item."""
        if not (isinstance(terms, tuple) or hasattr(terms, "shape")):
            return self._finished(reduce(self.combine, terms, self.identity))
        shape, term_at = self._columns(terms)
        axes = normalize_axis_tuple(range(len(shape)) if axis is None else axis, len(shape))
        kept = tuple(n for each, n in enumerate(shape) if each not in axes)
        results = [self(map(term_at, run)) for run in _runs(shape, sorted(axes))]
        return self._stacked(results, kept) if kept else results[0]

    def scan(self, terms: Any, axis: int | None = None) -> Any:
        """The reduction of the terms up to each one, along an axis, as `np.cumsum` has it."""
        shape, term_at = self._columns(terms)
        axes = normalize_axis_tuple(range(len(shape)) if axis is None else axis, len(shape))
        results: dict[tuple[int, ...], Any] = {}
        for run in _runs(shape, axes):
            states = accumulate(map(term_at, run), self.combine, initial=self.identity)
            results |= zip(run, map(self._finished, islice(states, 1, None)), strict=True)
        in_order = [results[index] for index in np.ndindex(shape)]
        return self._stacked(in_order, (len(in_order),) if axis is None else shape)

    def _finished(self, state: Any) -> Any:
        return self.finish(state) if self.finish else state

    def _columns(self, terms: Any) -> tuple[tuple[int, ...], Callable[[tuple[int, ...]], Any]]:
        """The arrays' shape, and the term at an index. Python's numbers stay Python's."""
        has_items = isinstance(self.identity, tuple)
        if has_items and not (isinstance(terms, tuple) and len(terms) == len(self._start)):
            raise ArgumentError(f"'{self.name}' takes a tuple of {len(self._start)} arrays.")
        given = terms if has_items else (terms,)
        shape = np.broadcast_shapes(*map(np.shape, given))
        columns = [part if is_number(part) else np.broadcast_to(part, shape) for part in given]

        def term_at(index: tuple[int, ...]) -> Any:
            return self._as_given(part if is_number(part) else part[index] for part in columns)

        return shape, term_at

    def _stacked(self, results: list[Any], shape: tuple[int, ...]) -> Any:
        if isinstance(finish := self.reduction().finish, Expr):
            return np.reshape(results, shape)
        return tuple(np.reshape([each[at] for each in results], shape) for at in range(len(finish)))

    def _as_given(self, items: Iterable[Any]) -> Any:
        """A state in the form that the user's functions take."""
        if isinstance(self.identity, tuple):
            return like_tuple(self.identity, list(items))
        return next(iter(items))

    def reduction(self) -> Reduction:
        if not all(check() for check in self._checks):
            self._reduction, self._checks = self._read()
        return self._reduction

    def _read(self) -> tuple[Reduction, list[Callable[[], bool]]]:
        """The reduction, and the tests that what its functions read has not changed."""
        reader = _FunctionReader(self.name, len(self._start))
        left, right = (self._as_given(reader.items(each)) for each in (LEFT, RIGHT))
        combined = reader.call(self.combine, left, right)
        items = as_tuple(combined)
        if len(items) != len(self._start) or isinstance(combined, tuple) != isinstance(left, tuple):
            raise ParseError(f"`combine` must give a state like the identity, {self.identity}.")
        identity = tuple(map(_literal, self._start))
        combine: Expr = tuple_of(*items)
        step = self._combined
        with np.errstate(all="ignore"):
            if not self._keeps_identity():
                # As in Welford's 0/0, where two threads have had no terms.
                items_alike = (Op("equal", (item_of(RIGHT, k), c)) for k, c in enumerate(identity))
                is_empty = all_of(items_alike)
                combine, step = Op("where", (is_empty, LEFT, combine)), self._combined_unless_empty
            laws = Laws(self._start, self._combined, step, _thresholds(combine))
            admitted = laws.admitted_values(self.name)
            monoid = Monoid(self.name, identity, combine, laws.commutes(admitted))
        finish = reader.call(self.finish or _unchanged, left)
        reduction = Reduction(
            monoid, tuple(values.test for values in admitted), finish, laws.only_neutral_terms
        )
        return reduction, list(reader.outside.checks.values())

    def _combined(self, first: State, second: State) -> State:
        state = self.combine(self._as_given(first), self._as_given(second))
        return tuple(state) if isinstance(self.identity, tuple) else (state,)

    def _combined_unless_empty(self, first: State, second: State) -> State:
        return first if second == self._start else self._combined(first, second)

    def _keeps_identity(self) -> bool:
        try:
            return are_close(self._combined(self._start, self._start), self._start)
        except (ArithmeticError, ValueError):
            return False


def _runs(shape: tuple[int, ...], axes: Sequence[int]) -> Iterator[list[tuple[int, ...]]]:
    """For each point of the other axes, the indices along `axes`."""
    others = [axis for axis in range(len(shape)) if axis not in axes]
    positions = np.argsort([*others, *axes])
    for outer in np.ndindex(*(shape[axis] for axis in others)):
        indices = (outer + inner for inner in np.ndindex(*(shape[axis] for axis in axes)))
        yield [tuple(index[at] for at in positions) for index in indices]


def _literal(number: Any) -> Const:
    if isinstance(number, np.generic):
        return Const(number.item(), dtype_name(number.dtype, "an identity"))
    return Const(number)


def _thresholds(combine: Expr) -> set[float]:
    choices = {*COMPARISONS, "minimum", "maximum", "fmin", "fmax"}
    operands = (a for e in walk(combine) if isinstance(e, Op) and e.name in choices for a in e.args)
    literals = (e for e in walk(*(a for a in operands if not a.arrays)) if isinstance(e, Const))
    return {literal.value.real for literal in literals if isfinite(literal.value.real)}


def _unchanged(state: Any) -> Any:
    return state


def _apply(function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
    return function(*operands)


class _FunctionReader:
    """Reads functions of states as expressions in `LEFT` and `RIGHT`, whose dtypes are open."""

    def __init__(self, name: str, count: int) -> None:
        self.emitter, self.count = Emitter(name, Sizes(None), Hindsight()), count
        self.outside = Outside(self.emitter)
        self._items: dict[Expr, Expr] = {}

    def items(self, state: Access) -> Iterator[Access]:
        for position in range(self.count):
            self.emitter.declare(ValueArgument(name := f"{state.array}.{position}"))
            self._items[Access(name)] = item_of(state, position)
            yield Access(name)

    def call(self, function: Callable[..., Any], *states: Any) -> Expr | tuple[Expr, ...]:
        emitter, closure = self.emitter, closure_of(python_function(_apply, None), self.outside)
        older = set(emitter.variables)
        with emitter.builder.capture() as nodes:
            result = run_function(self.outside, closure, {"function": function, "operands": states})
        inlined = inliner_of(nodes, older, "a reducer's function")
        if self.outside.tables:
            raise ParseError(f"a reducer cannot read the array '{min(self.outside.tables)}'.")

        def expression(value: Any) -> Expr:
            return replacer(self._items)(inlined(as_expr(value)))

        return tuple(map(expression, result)) if isinstance(result, tuple) else expression(result)
