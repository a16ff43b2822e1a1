"""A `Reducer` that a function calls, on arrays or on a generator expression."""

from collections.abc import Sequence
from typing import Any

from kernelgen.analysis.types import total_type
from kernelgen.errors import ParseError
from kernelgen.frontend.reducers import Reduction
from kernelgen.ir.expr import Const, Expr, Op
from kernelgen.ir.primitives.tuples import tuple_of
from kernelgen.ir.reducers import identity_items
from kernelgen.python.arrays import elementwise, whole_array
from kernelgen.python.emitter import Emitter
from kernelgen.python.reductions import reduced, scanned
from kernelgen.python.shapes import axes_from, with_axis
from kernelgen.python.values import Array, FrozenList


def term_or_identity(emitter: Emitter, reduction: Reduction, test: Expr, term: Expr) -> Expr:
    identity: Sequence[Expr] = reduction.monoid.identity
    if dtype := emitter.type_of(term):
        items = identity_items(reduction.monoid, total_type(reduction.monoid, dtype))
        identity = list(map(Const, items))
    return Op("where", (test, term, tuple_of(*identity)))


def results_of(emitter: Emitter, reduction: Reduction, state: Expr) -> Any:
    if reduction.has_one_result:
        return reduction.results(state)[0]
    return reduction.results(emitter.snapshot(state, "state"))


def reduce_arrays(emitter: Emitter, reduction: Reduction, terms: Any, axis: Any = None) -> Any:
    array = _terms(emitter, reduction, terms)
    if not (axes := sorted(axes_from(emitter, axis, array.ndim))):
        raise ParseError("a reducer needs an axis to run over.")
    states = reduced(emitter, reduction.monoid, array, axes)
    if not states.shape:
        return results_of(emitter, reduction, states.element(()))
    return _finished(emitter, reduction, states)


def scan_arrays(emitter: Emitter, reduction: Reduction, terms: Any, axis: Any = None) -> Any:
    array, at = with_axis(emitter, _terms(emitter, reduction, terms), axis)
    return _finished(emitter, reduction, scanned(emitter, reduction.monoid, array, at))


def _terms(emitter: Emitter, reduction: Reduction, terms: Any) -> Array:
    if isinstance(terms, FrozenList):
        raise ParseError("a reducer takes a generator expression, an array or a tuple of arrays.")
    has_items = isinstance(terms, tuple) and len(reduction.admitted) > 1
    columns = terms if has_items else (terms,)
    tuples = elementwise(emitter, lambda *items: reduction.term(items), *columns)
    return whole_array(emitter, tuples)


def _finished(emitter: Emitter, reduction: Reduction, states: Array) -> Any:
    """Arrays of the results, which one pass over the terms fills."""
    dtypes = map(emitter.type_of, reduction.results(states.sample))
    arrays = [emitter.allocate(states.shape, dtype) for dtype in dtypes]
    with emitter.loops(states.shape) as index:
        results = reduction.results(emitter.snapshot(states.element(index), "state"))
        for array, result in zip(arrays, results, strict=True):
            emitter.store(array.element(index), result)
    return arrays[0] if reduction.has_one_result else tuple(arrays)
