"""Evaluating Python's expressions on symbolic values."""

import ast
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from types import MethodType
from typing import Any

import numpy as np

from kernelgen.errors import ParseError, did_you_mean
from kernelgen.frontend.expressions import (
    COMPARISONS_BY_NODE,
    OPERATORS_BY_NODE,
    refuse_huge_integer,
)
from kernelgen.frontend.reducers import UserReducer
from kernelgen.ir.affine import constant
from kernelgen.ir.evaluate import INTEGER_OPERATORS
from kernelgen.ir.expr import Expr, Op, negate
from kernelgen.ir.primitives import FUNCTIONS
from kernelgen.python.arithmetic import operate, part_of
from kernelgen.python.arrays import picked
from kernelgen.python.creation import dtype_attribute, grid
from kernelgen.python.definitions import FunctionNode
from kernelgen.python.emitter import Emitter
from kernelgen.python.frames import Closure, Frame, arrays_in, lasting
from kernelgen.python.indexing import as_value, fixed_integer, is_gather, subscripted
from kernelgen.python.merging import choose
from kernelgen.python.numba_helpers import as_machine_integers
from kernelgen.python.outside import Outside
from kernelgen.python.python_builtins import (
    ndim_attribute,
    shape_attribute,
    size_attribute,
    unpacked,
)
from kernelgen.python.reducer_calls import scan_arrays
from kernelgen.python.reductions import UFUNC_METHODS, matmul
from kernelgen.python.registry import METHODS, STAND_INS
from kernelgen.python.shapes import ravel, swapaxes, transpose
from kernelgen.python.values import (
    Array,
    Flat,
    FrozenList,
    Method,
    as_expr,
    describe,
    element_or_view,
    is_number,
    is_scalar,
    is_static,
    subscripts_in,
)

_ATTRIBUTES: dict[str, Callable[[Emitter, Any], Any]] = {
    "shape": shape_attribute,
    "size": size_attribute,
    "ndim": ndim_attribute,
    "dtype": dtype_attribute,
    "itemsize": lambda emitter, value: computed(np.dtype, dtype_attribute(emitter, value)).itemsize,
    "T": transpose,
    "flat": lambda emitter, array: replace(Flat(**vars(ravel(emitter, array))), may_be_copy=False),
    "mT": lambda emitter, array: swapaxes(emitter, array, -1, -2),
    "real": partial(part_of, "real"),
    "imag": partial(part_of, "imag"),
}
_ADVICE: dict[type[ast.AST], tuple[str, str]] = {
    ast.Dict: ("a dict", "Use a tuple, or a dict from outside the function."),
    ast.DictComp: ("a dict", "Use a tuple, or a dict from outside the function."),
    ast.Set: ("a set", "Use a tuple."),
    ast.SetComp: ("a set", "Use a tuple."),
    ast.NamedExpr: ("`:=`", "Assign in a statement of its own."),
    ast.Yield: ("`yield`", "Fill an array in a loop."),
    ast.YieldFrom: ("`yield`", "Fill an array in a loop."),
    ast.JoinedStr: ("an f-string", "Only print takes one."),
}


class Evaluator(ABC):
    """`Executor` adds statements, and `Inliner` calls."""

    def __init__(self, outside: Outside, frame: Frame) -> None:
        self.emitter, self.outside, self.frame = frame.emitter, outside, frame

    @abstractmethod
    def call(self, node: ast.Call) -> Any: ...

    @abstractmethod
    def comprehension(self, node: ast.GeneratorExp | ast.ListComp) -> tuple[Any, ...]: ...

    def evaluate(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant():
                return node.value
            case ast.Name():
                return self._variable(node.id)
            case ast.Tuple():
                return tuple(self.evaluate_all(node.elts))
            case ast.List():
                return FrozenList(self.evaluate_all(node.elts))
            case ast.BinOp():
                return self.binary(node.op, *self.evaluate_all([node.left, node.right]))
            case ast.UnaryOp():
                return self._unary(node)
            case ast.BoolOp():
                operands = [partial(self.evaluate, value) for value in node.values]
                return self._short_circuit(node.op, operands)
            case ast.Compare():
                return self._comparisons(self.evaluate(node.left), node.ops, node.comparators)
            case ast.IfExp():
                sides = partial(self.evaluate, node.body), partial(self.evaluate, node.orelse)
                return self._either(self.test(node.test), *sides)
            case ast.Subscript():
                return self.item(*self.evaluate_all([node.value, node.slice]))
            case ast.Slice():
                parts = (node.lower, node.upper, node.step)
                return slice(*(part and self.evaluate(part) for part in parts))
            case ast.Attribute():
                return self._attribute(self.evaluate(node.value), node.attr)
            case ast.Call():
                return self.call(node)
            case ast.Lambda():
                return self.closure(node)
            case ast.GeneratorExp() | ast.ListComp():
                return self.comprehension(node)
        what, advice = _ADVICE.get(type(node), (f"`{ast.unparse(node)}`", ""))
        raise ParseError(f"a kernel cannot have {what}. {advice}".strip())

    def evaluate_all(self, nodes: Iterable[ast.expr]) -> list[Any]:
        values: list[Any] = []
        for node in nodes:
            first_write, earlier = len(self.emitter.writes), tuple(values)
            if isinstance(node, ast.Starred):
                values += unpacked(self.emitter, self.evaluate(node.value))
            else:
                values.append(self.evaluate(node))
            if overwritten := _pending_reads(earlier) & {*self.emitter.writes[first_write:]}:
                raise ParseError(
                    f"`{ast.unparse(node)}` changes '{min(overwritten)}', which the same "
                    "expression has read already. Assign one of the two to a name first."
                )
        return values

    def _variable(self, name: str) -> Any:
        frame: Frame | None = self.frame
        while frame:
            if name in frame.values or name in frame.flow.locals:
                return frame.read(name)
            frame = frame.closure.enclosing
        return self.outside.variable(self.frame.closure.function, name)

    def test(self, node: ast.expr) -> Expr | bool:
        """A condition, where only its truth matters."""
        if isinstance(node, ast.BoolOp):
            operands = [partial(self.test, value) for value in node.values]
            return self.truth(self._short_circuit(node.op, operands))
        return self.truth(self.evaluate(node))

    def truth(self, value: Any) -> Expr | bool:
        if isinstance(value, Array) and value.shape:
            raise ParseError("an array is neither true nor false. Use .any() or .all().")
        if not isinstance(value, Expr | Array):
            return bool(value)
        condition = self.emitter.condition(as_expr(value))
        if condition.is_test and not condition.names:
            return bool(self.emitter.sizes.decide(condition))
        return condition

    def _either(self, condition: Expr | bool, *sides: Callable[[], Any]) -> Any:
        if isinstance(condition, bool):
            return sides[0]() if condition else sides[1]()
        branches = [partial(lambda side: {"%value": side()}, side) for side in sides]
        older = frozenset(self.emitter.arrays)
        return self.choose(condition, branches, lambda: older)["%value"]

    def choose(
        self,
        condition: Expr,
        branches: Sequence[Callable[[], dict[str, Any]]],
        reachable: Callable[[], Any],
    ) -> dict[str, Any]:
        """Where no variable could hold both outcomes, the sizes may yet say which it is."""
        homes, line = dict(self.frame.homes), self.emitter.line
        try:
            return choose(self.emitter, condition, branches, reachable)
        except ParseError:
            if (verdict := self.emitter.sizes.decide(condition)) is None:
                raise
        self.frame.homes, self.emitter.line = homes, line
        return branches[0 if verdict else 1]()

    def _short_circuit(self, op: ast.boolop, operands: Sequence[Callable[[], Any]]) -> Any:
        first, name = operands[0](), type(op).__name__.lower()
        if len(operands) == 1:
            return first
        condition, rest = self.truth(first), partial(self._short_circuit, op, operands[1:])
        if isinstance(condition, bool):
            return rest() if condition == (name == "and") else first
        goes_on = condition if name == "and" else negate(condition)
        if condition.is_test and self.emitter.type_of(first) in (None, "boolean"):
            first = condition
        with self.emitter.capture(goes_on) as preparation:
            second = rest()
        if not preparation and is_scalar(second):
            return Op(name, (as_expr(first), as_expr(second)))
        # The rest needs statements of its own, so it becomes a branch.
        first = self.emitter.snapshot(as_expr(first), "test")
        sides = (rest, lambda: first) if name == "and" else (lambda: first, rest)
        return self._either(self.truth(first), *sides)

    def _unary(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not):
            condition = self.test(node.operand)
            if isinstance(condition, bool):
                return not condition
            return negate(condition) if condition.is_test else Op("not", (condition,))
        operand = self.evaluate(node.operand)
        name, function = OPERATORS_BY_NODE.get(type(node.op), ("positive", operator.pos))
        if is_static(operand):
            return computed(function, operand)
        return operate(self.emitter, name, operand)

    def binary(self, op: ast.operator, left: Any, right: Any) -> Any:
        if isinstance(op, ast.MatMult):
            return matmul(self.emitter, left, right)
        name, function = OPERATORS_BY_NODE[type(op)]
        has_tuple = isinstance(left, tuple) or isinstance(right, tuple)
        if has_tuple and not (isinstance(left, Array) or isinstance(right, Array)):
            items, other = (left, right) if isinstance(left, tuple) else (right, left)
            if isinstance(other, Expr):
                other = fixed_integer(self.emitter, other, "a tuple's factor")
            if name == "multiply":
                # Each array is then in it several times, and not copies of it.
                items = lasting(self.emitter, items, "item")
            joined = tuple(computed(function, items, other))
            return FrozenList(joined) if isinstance(items, FrozenList) else joined
        if self.frame.is_under_numba:
            left, right = as_machine_integers(self.emitter, left, right)
        if not is_static((left, right)):
            return operate(self.emitter, name, left, right)
        refuse_huge_integer(name, left, right)
        return computed(function, left, right)

    def _comparisons(self, left: Any, ops: Sequence[ast.cmpop], nodes: Sequence[ast.expr]) -> Any:
        right = self.evaluate(nodes[0])
        if len(ops) == 1:
            return self._comparison(ops[0], left, right)
        links = (
            partial(self._comparison, ops[0], left, right),
            partial(self._comparisons, right, ops[1:], nodes[1:]),
        )
        return self._short_circuit(ast.And(), links)

    def _comparison(self, op: ast.cmpop, left: Any, right: Any) -> Any:
        if isinstance(op, ast.Is | ast.IsNot):
            if not any(is_static(side) and not is_number(side) for side in (left, right)):
                raise ParseError("`is` can only compare with None or another object. Use ==.")
            return (left is right) == isinstance(op, ast.Is)
        if isinstance(op, ast.In | ast.NotIn):
            items = tuple(right) if isinstance(right, dict | str) else unpacked(self.emitter, right)
            tests = [partial(self._comparison, ast.Eq(), left, item) for item in items]
            return self._negated_if(isinstance(op, ast.NotIn), ast.Or(), tests, False)
        if is_static((left, right)):
            return computed(INTEGER_OPERATORS[COMPARISONS_BY_NODE[type(op)]], left, right)
        are_numbers = is_scalar(left) and is_scalar(right)
        has_array = isinstance(left, Array) or isinstance(right, Array)
        if not (are_numbers or has_array):
            if not isinstance(op, ast.Eq | ast.NotEq):
                raise ParseError("in a kernel, only numbers and arrays have an order.")
            are_tuples = isinstance(left, tuple) and isinstance(right, tuple)
            are_alike = are_tuples and len(left) == len(right)
            pairs = zip(left, right, strict=True) if are_alike else ()
            tests = [partial(self._comparison, ast.Eq(), *pair) for pair in pairs]
            return self._negated_if(isinstance(op, ast.NotEq), ast.And(), tests, are_alike)
        return operate(self.emitter, COMPARISONS_BY_NODE[type(op)], left, right)

    def _negated_if(
        self, is_negated: bool, op: ast.boolop, tests: Sequence[Callable[[], Any]], if_empty: bool
    ) -> Any:
        holds = self.truth(self._short_circuit(op, tests)) if tests else if_empty
        if not is_negated:
            return holds
        return not holds if isinstance(holds, bool) else Op("not", (holds,))

    def item(self, owner: Any, key: Any) -> Any:
        if isinstance(owner, dict) and is_static(key):
            return self.outside.item(owner, key)
        if isinstance(owner, tuple) and isinstance(key, Expr) and not all(map(is_scalar, owner)):
            key = fixed_integer(self.emitter, key, "the subscript of this tuple")
        if isinstance(owner, tuple) and isinstance(key, Expr):
            exprs = list(map(as_expr, owner))
            owner = Array((constant(len(owner)),), lambda index: picked(index[0], exprs))
        if owner is np.mgrid or owner is np.ogrid:
            return grid(self.emitter, key, is_open=owner is np.ogrid)
        if not isinstance(owner, Array):
            if isinstance(owner, Expr) or not is_static(key):
                raise ParseError(f"{describe(owner)} cannot be subscripted like this.")
            return self.outside.adopted(computed(operator.getitem, owner, key), "table")
        selected = subscripted(self.emitter, owner, key)
        if is_gather(key) or (selected.shape and isinstance(owner, Flat)):
            return as_value(
                self.emitter, Array(selected.shape, selected.element, mask=selected.mask)
            )
        if any(isinstance(part, Array) for part in subscripts_in(key)):
            # An integer gives a view, but an array with no axes a copy.
            selected = replace(selected, may_be_copy=True)
        has_ellipsis = any(part is ... for part in subscripts_in(key))
        return selected if has_ellipsis else element_or_view(selected)

    def _attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, np.ufunc) and name in UFUNC_METHODS and owner.__name__ in FUNCTIONS:
            return Method(partial(UFUNC_METHODS[name], FUNCTIONS[owner.__name__].name))
        if isinstance(owner, UserReducer) and name == "scan":
            return Method(scan_arrays, (self.outside.reduction(owner),))
        if isinstance(owner, tuple) and name in getattr(owner, "_fields", ()):
            return getattr(owner, name)
        if isinstance(owner, tuple):
            raise ParseError(f"a list or a tuple has no '{name}' in a kernel. Use an array.")
        if not isinstance(owner, Array | Expr):
            return self.outside.attribute(owner, name)
        if name in _ATTRIBUTES:
            return _ATTRIBUTES[name](self.emitter, owner)
        if name in STAND_INS:
            return MethodType(STAND_INS[name], owner)
        if name not in METHODS:
            hint = did_you_mean(name, [*_ATTRIBUTES, *METHODS]) or " Write a loop in its place."
            raise ParseError(f"an array has no '{name}' in a kernel.{hint}")
        return Method(METHODS[name], (owner,))

    def closure(self, node: FunctionNode) -> Closure:
        if getattr(node, "decorator_list", None):
            raise ParseError("a function inside a kernel cannot have a decorator. Leave it out.")
        positional = [*node.args.posonlyargs, *node.args.args]
        pairs = [
            *zip(reversed(positional), reversed(node.args.defaults), strict=False),
            *zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True),
        ]
        defaults = {
            arg.arg: lasting(self.emitter, self.evaluate(default), arg.arg)
            for arg, default in pairs
            if default
        }
        outer = self.frame.closure
        return Closure(outer.definition._replace(node=node), defaults, outer.function, self.frame)


def computed(function: Callable[..., Any], *args: Any) -> Any:
    """What Python itself makes of values that are known."""
    try:
        with np.errstate(all="ignore"):
            return function(*args)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise ParseError(f"this raises {type(error).__name__}: {error}.") from None


def _pending_reads(values: Sequence[Any]) -> set[str]:
    """The arrays that values which are not stored yet will read."""
    exprs = [array.sample for array in arrays_in(tuple(values)) if array.buffer is None]
    exprs += (value for value in values if isinstance(value, Expr))
    return set().union(*(expr.arrays for expr in exprs))
