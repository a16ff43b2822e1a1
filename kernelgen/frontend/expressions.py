"""From Python's syntax trees to expressions."""

import ast
import math
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from kernelgen import limits
from kernelgen.errors import LimitError, ParseError, did_you_mean
from kernelgen.frontend import pending
from kernelgen.frontend.reducers import Reduction
from kernelgen.frontend.syntax import (
    MODULES,
    PRINT,
    REDUCTION_NAMES,
    array_of,
    bare_names,
    callee,
    items_of,
    listed_names,
    loop_inames,
    swept_list,
)
from kernelgen.frontend.text import ESCAPE, TOO_DEEP, name_of, parse_expression, quoted
from kernelgen.ir.affine import substitution, tidy
from kernelgen.ir.dtypes import DTYPES, dtype_name
from kernelgen.ir.expr import (
    TRUE,
    Access,
    Const,
    Expr,
    Op,
    Reduce,
    Rule,
    Var,
    all_of,
    fold,
    is_op,
    negate,
)
from kernelgen.ir.primitives import FUNCTIONS
from kernelgen.ir.primitives.effects import ATOMICS, print_of
from kernelgen.ir.primitives.random import RANDOM, draw
from kernelgen.ir.primitives.views import view_as

OPERATORS_BY_NODE: dict[type[ast.AST], tuple[str, Callable[..., Any]]] = {
    ast.Add: ("add", operator.add),
    ast.Sub: ("subtract", operator.sub),
    ast.Mult: ("multiply", operator.mul),
    ast.Div: ("divide", operator.truediv),
    ast.FloorDiv: ("floor_divide", operator.floordiv),
    ast.Mod: ("remainder", operator.mod),
    ast.Pow: ("power", operator.pow),
    ast.LShift: ("left_shift", operator.lshift),
    ast.RShift: ("right_shift", operator.rshift),
    ast.BitAnd: ("bitwise_and", operator.and_),
    ast.BitOr: ("bitwise_or", operator.or_),
    ast.BitXor: ("bitwise_xor", operator.xor),
    ast.USub: ("negative", operator.neg),
    ast.Invert: ("invert", operator.invert),
}
COMPARISONS_BY_NODE: dict[type[ast.AST], str] = {
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
}
_CASTS = (*DTYPES, "int", "float", "complex")
BUILT_IN = frozenset((*FUNCTIONS, *REDUCTION_NAMES, *_CASTS, "clip"))
"""The names that can be called, beside rules and kernels."""
_PIECE = 32
_CONSTANTS = {"inf": math.inf, "nan": math.nan}
_MODULE_CONSTANTS = {**_CONSTANTS, "pi": math.pi, "e": math.e}


@dataclass
class Scope:
    """What the names in an expression can mean. Any other bare name is a scalar variable."""

    inames: Collection[str] = ()
    sizes: Collection[str] = ()
    variables: Collection[str] = ()
    rules: Mapping[str, tuple[tuple[str, ...], ast.expr]] = field(default_factory=dict)
    kernels: Collection[str] = ()
    reducers: Mapping[str, Reduction] = field(default_factory=dict)
    _bodies: dict[tuple[str, ...], Expr | None] = field(default_factory=dict)
    _array_parameters: dict[str, set[str]] = field(default_factory=dict)

    def require_inames(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.inames:
                hint = did_you_mean(name, self.inames)
                raise ParseError(f"the loop '{name}' is in no domain.{hint}")

    def array_parameters(self, rule: str) -> set[str]:
        """Those that the rule subscripts, or passes on to a rule that does."""
        if rule not in self._array_parameters:
            params, text = self.rules[rule]
            names = self._array_parameters[rule] = set()
            for node in ast.walk(text):
                used: Iterable[ast.expr] = [node.value] if isinstance(node, ast.Subscript) else []
                if isinstance(node, ast.Call) and (inner := callee(node)) in self.rules:
                    passed = zip(self.rules[inner][0], node.args, strict=False)
                    used = [arg for param, arg in passed if param in self.array_parameters(inner)]
                names |= {name_of(each) for each in used if isinstance(each, ast.Name)} & {*params}
        return self._array_parameters[rule]

    def rule(self, name: str, args: tuple[Expr, ...], arrays: Mapping[str, str]) -> Rule:
        """With `arrays` for some of its parameters, it is a rule of its own, named after them."""
        names, text = self.rules[name]
        key, own_name = (name, *arrays.values()), "_".join((name, *arrays.values()))
        params = {param: f"{own_name}.{param}" for param in names if param not in arrays}
        if key not in self._bodies:
            if sum(body is None for body in self._bodies.values()) > limits.NESTING_DEPTH:
                raise LimitError(f"rules are nested more than {limits.NESTING_DEPTH} deep.")
            if arrays and own_name in self.rules:
                raise ParseError(f"'{name}' on these arrays is called '{own_name}', like a rule.")
            self._bodies[key] = None
            in_use = loop_inames(text, self.inames, self.reducers, in_rule=True)
            self._bodies[key] = convert(text, self, in_use, params, arrays)
        if (body := self._bodies[key]) is None:
            raise ParseError(f"the rule '{name}' is defined in terms of itself.")
        return Rule(own_name, tuple(params.values()), tuple(map(tidy, args)), body)


def convert(
    node: ast.expr,
    scope: Scope,
    in_use: Collection[str] = (),
    params: Mapping[str, str] = {},
    arrays: Mapping[str, str] = {},
) -> Expr:
    """`in_use` has the statement's own loops, which `min` and `max` do not reduce."""
    with _bounded_recursion():
        return _Converter(scope, frozenset(in_use), params, arrays).visit(node)


def convert_assignment(
    target: ast.expr, value: ast.expr, scope: Scope, in_use: Collection[str]
) -> tuple[list[Expr], list[Expr]]:
    """The targets and the values. Only here can there be several of each."""
    kinds = {"loop": scope.inames, "rule": scope.rules, "size": scope.sizes}
    for name, (kind, names) in product(map(array_of, items_of(target)), kinds.items()):
        if name in names:
            raise ParseError(f"cannot assign to the {kind} '{name}'.")
    converter = _Converter(scope, frozenset(in_use), {}, {})
    is_call = callee(value) in scope.kernels
    with _bounded_recursion():
        targets = list(map(converter.view if is_call else converter.visit, items_of(target)))
        if isinstance(value, ast.Call) and converter.is_whole_value(callee(value)):
            return targets, [converter.effect(value)]
        if isinstance(target, ast.Tuple):
            return targets, list(converter.several(value))
        return targets, [converter.visit(value)]


@contextmanager
def _bounded_recursion() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise LimitError(TOO_DEEP) from None


def index_expression(text: str, scope: Scope | None = None) -> Expr:
    """An expression in which every bare name is an iname or a size, unless `scope` is given."""
    node = parse_expression(text)
    return convert(node, scope or Scope(sizes=bare_names(node)))


@dataclass
class _Converter:
    scope: Scope
    in_use: frozenset[str]
    params: Mapping[str, str]
    arrays: Mapping[str, str]
    """In a rule: the array that each parameter stands for."""

    def visit(self, node: ast.expr) -> Expr:
        expr = self._convert(node)
        if expr.depth > limits.EXPRESSION_DEPTH:
            raise LimitError(
                f"an expression is nested more than {limits.EXPRESSION_DEPTH} deep. "
                "Split it with temporaries or brackets."
            )
        if expr.size > limits.EXPRESSION_SIZE:
            raise LimitError(f"a statement has more than {limits.EXPRESSION_SIZE} operations.")
        return expr

    def _convert(self, node: ast.expr) -> Expr:
        match node:
            case ast.Constant(value=bool() | int() | float() | complex() as value):
                return _literal(value)
            case ast.Name():
                return self._name(name_of(node))
            case ast.Subscript(value=ast.Name() as array):
                return self._element(name_of(array), items_of(node.slice))
            case ast.Subscript(value=ast.Call() as call) if callee(call) in self.scope.reducers:
                return self._one_result(call, node.slice)
            case ast.Slice():
                raise ParseError("a slice can only be passed to a kernel. Subscript with a loop.")
            case ast.Subscript(value=ast.Subscript()):
                raise ParseError(f"write {quoted(node)} with one pair of brackets, as in a[i,j].")
            case ast.BinOp() if type(node.op) in OPERATORS_BY_NODE:
                return self._chain(node)
            case ast.UnaryOp(op=ast.UAdd()):
                return self.visit(node.operand)
            case ast.UnaryOp(op=ast.Not()):
                operand = self.visit(node.operand)
                return negate(operand) if operand.is_test else Op("not", (operand,))
            case ast.UnaryOp():
                return _fold_literals(node.op, self.visit(node.operand))
            case ast.BoolOp():
                return Op(type(node.op).__name__.lower(), tuple(map(self.visit, node.values)))
            case ast.Compare() if all(type(op) in COMPARISONS_BY_NODE for op in node.ops):
                sides = [self.visit(side) for side in (node.left, *node.comparators)]
                links = zip(node.ops, sides, sides[1:], strict=False)
                return all_of(Op(COMPARISONS_BY_NODE[type(op)], (a, b)) for op, a, b in links)
            case ast.IfExp():
                return Op("where", tuple(map(self.visit, (node.test, node.body, node.orelse))))
            case ast.Attribute(value=ast.Name(id=module)) if module in MODULES:
                if node.attr in _MODULE_CONSTANTS:
                    return Const(_MODULE_CONSTANTS[node.attr])
            case ast.Attribute(attr="real" | "imag"):
                return Op(node.attr, (self.visit(node.value),))
            case ast.Call(func=ast.Attribute(attr="view") as method, args=[dtype], keywords=[]):
                name = dtype_name(ast.unparse(dtype).rpartition(".")[2], "a view")
                return view_as(self.visit(method.value), name)
            case ast.Call() if callee(node) in self.scope.kernels:
                return self._kernel_call(node)
            case ast.Call() if callee(node) in self.scope.reducers:
                return self._one_result(node, None)
            case ast.Call() if name := callee(node):
                return self._call(name, node)
        raise ParseError(f"{quoted(node)} is not something that a kernel can compute.")

    def _array(self, name: str) -> str:
        """The array that a name stands for here."""
        if name in self.arrays:
            return self.arrays[name]
        if name in self.params or name in self.scope.inames or name in self.scope.rules:
            raise ParseError(f"'{name}' is a loop or a rule, and cannot be subscripted.")
        return name

    def _element(self, name: str, subscripts: list[ast.expr], may_slice: bool = False) -> Access:
        array = self._array(name)
        return Access(array, tuple(map(self._subscript if may_slice else self._index, subscripts)))

    def _index(self, node: ast.expr) -> Expr:
        index = self.visit(node)
        if _most_terms(index) > index.size + limits.INDEX_TERMS:
            raise LimitError(f"a subscript multiplies out to more than {limits.INDEX_TERMS} terms.")
        return tidy(index)

    def _chain(self, node: ast.expr) -> Expr:
        """`a + b + c + ...` leans left as deep as it is long, so a long one is cut into pieces."""
        links = []
        while isinstance(node, ast.BinOp) and type(node.op) in OPERATORS_BY_NODE:
            links.append(node)
            node = node.left
        is_long = len(links) > limits.CHAIN_LENGTH
        pieces = [self.visit(node)]
        for position, link in enumerate(reversed(links), 1):
            if is_long and position % _PIECE == 0:
                pieces[-1] = tidy(pieces[-1])
                if pieces[-1].depth > _PIECE // 2:
                    pieces.append(pending.SO_FAR)
            pieces[-1] = _fold_literals(link.op, pieces[-1], self.visit(link.right))
        return Op(pending.CHAIN, tuple(pieces)) if len(pieces) > 1 else pieces[0]

    def several(self, node: ast.expr) -> tuple[Expr, ...]:
        """The values of a tuple, of a reducer, or of loopy's `argmax(k, value, index)`."""
        if isinstance(node, ast.Call) and (reducer := self.scope.reducers.get(callee(node))):
            return reducer.results(Op(pending.SHARED, (self._state(node),)))
        if isinstance(node, ast.Call) and callee(node) in ("argmin", "argmax"):
            search = self._reduction(callee(node), node.args[:2])
            if search and len(node.args) == 3:
                extreme = callee(node).removeprefix("arg")
                best = Reduce(extreme, search.inames, search.domains, search.body)
                return best, substitution({search.inames[0]: search})(self.visit(node.args[2]))
        return tuple(map(self.visit, items_of(node)))

    def is_whole_value(self, name: str) -> bool:
        """Whether a call of this name can only be the whole right side of a statement."""
        return name in (PRINT, *ATOMICS) and name not in (*self.scope.rules, *self.scope.kernels)

    def effect(self, call: ast.Call) -> Expr:
        if (name := callee(call)) == PRINT:
            if call.keywords:
                raise ParseError("in a kernel's text, print takes no keywords.")
            parts = [self._printed(arg) for arg in call.args]
            spaced = [each for part in parts for each in (" ", part)]
            return print_of([*spaced[1:], "\n"])
        operands = tuple(map(self.visit, call.args))
        if call.keywords or len(operands) != 2 or not isinstance(operands[0], Access):
            raise ParseError(f"an atomic update is written old = {name}(x[i], value).")
        return Op(name, operands)

    def _printed(self, node: ast.expr) -> Expr | str:
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            return node.value
        return self.visit(node)

    def _one_result(self, call: ast.Call, position: ast.expr | None) -> Expr:
        reducer = self.scope.reducers[name := callee(call)]
        results = reducer.results(self._state(call))
        if position is None and reducer.has_one_result:
            return results[0]
        at = position and self.visit(position)
        if not isinstance(at, Const) or not at.is_index or abs(at.value + 0.5) > len(results):
            raise ParseError(
                f"'{name}' gives {len(results)} results. Assign them to as many targets, or pick "
                f"one, as in {name}(k, ...)[0]."
            )
        return results[int(at.value.real)]

    def _state(self, call: ast.Call) -> Reduce:
        """Of a reducer, which is written `name(k, value)` or `name(k, (first, second))`."""
        name, reducer = callee(call), self.scope.reducers[callee(call)]
        inames = self._reduced_inames(name, [] if call.keywords else call.args)
        inner = replace(self, in_use=self.in_use | set(inames))
        term = reducer.term(list(map(inner.visit, items_of(call.args[1]))))
        return Reduce(reducer.monoid, inames, (TRUE,) * len(inames), term)

    def _kernel_call(self, call: ast.Call) -> Expr:
        names = [(keyword.arg or "").removesuffix(ESCAPE) for keyword in call.keywords]
        if not all(names) or len(set(names)) < len(names):
            raise ParseError(f"{quoted(call)} must name each keyword, and only once.")
        args = (*call.args, *(keyword.value for keyword in call.keywords))
        return pending.KernelCall(callee(call), tuple(map(self.view, args)), tuple(names))

    def view(self, node: ast.expr) -> Expr:
        """An argument or a target of a call: it may have slices, or swept loops."""
        if not (isinstance(node, ast.Subscript) and isinstance(node.value, ast.Name)):
            return self.visit(node)
        array, items = name_of(node.value), items_of(node.slice)
        if not (swept := swept_list(node)):
            return self._element(array, items, may_slice=True)
        inames, element = listed_names(swept), self._element(array, items[1:])
        if len(set(inames) & set(self.scope.inames)) < len(swept.elts):
            raise ParseError(f"{quoted(swept)} must list different loops of the domain.")
        return pending.sweep_of(inames, element)

    def _subscript(self, node: ast.expr) -> Expr:
        if not isinstance(node, ast.Slice):
            return self._index(node)
        parts = (node.lower, node.upper, node.step)
        return pending.slice_of(*(self.visit(part) if part else None for part in parts))

    def _name(self, name: str) -> Expr:
        if name in self.arrays:
            return Access(self.arrays[name])
        if name in self.params:
            return Var(self.params[name])
        if name in self.scope.inames or name in self.scope.sizes:
            return Var(name)
        if name in self.scope.rules:
            return self._rule(name, [])
        if name in _CONSTANTS and name not in self.scope.variables:
            return Const(_CONSTANTS[name])
        return Access(name)

    def _call(self, name: str, call: ast.Call) -> Expr:
        nodes = call.args
        if call.keywords:
            hint = did_you_mean(name, self.scope.kernels)
            raise ParseError(f"'{name}' is no kernel in `calls`, so it takes no keywords.{hint}")
        if name in self.scope.rules:
            return self._rule(name, nodes)
        if name in ATOMICS:
            raise ParseError(f"'{name}' must be a statement of its own: old = {name}(x[i], value).")
        if name in REDUCTION_NAMES and (reduction := self._reduction(name, nodes)):
            return reduction
        if name in FUNCTIONS:
            function, arity = FUNCTIONS[name].name, FUNCTIONS[name].arity
        elif name == "isqrt":  # A gradient's sizes have it, and a schedule may name them.
            function, arity = name, 1
        elif name in (*_CASTS, "clip"):
            function, arity = "cast", 3 if name == "clip" else 1
        else:
            known = (*BUILT_IN, *self.scope.rules, *self.scope.kernels, *self.scope.reducers)
            raise ParseError(f"there is no function '{name}'.{did_you_mean(name, known)}")
        args = tuple(map(self.visit, nodes))
        if function in RANDOM and len(args) in (2, 3):
            return draw(function, *args)
        if name in ("min", "max") and len(args) > 2:
            return fold(function, args)
        if len(args) != arity:
            noun = "arguments" if arity > 1 else "argument"
            raise ParseError(f"'{name}' takes {arity} {noun}, not {len(args)}.")
        if name == "clip":
            return Op("minimum", (Op("maximum", args[:2]), args[2]))
        return Op(function, args, name if function == "cast" else None)

    def _rule(self, name: str, nodes: list[ast.expr]) -> Rule:
        params, as_arrays = self.scope.rules[name][0], self.scope.array_parameters(name)
        if len(nodes) != len(params):
            raise ParseError(f"the rule '{name}' takes {len(params)} arguments, not {len(nodes)}.")
        arrays, args = {}, []
        for param, node in zip(params, nodes, strict=True):
            if param not in as_arrays:
                args.append(self.visit(node))
            elif isinstance(node, ast.Name):
                arrays[param] = self._array(name_of(node))
            else:
                raise ParseError(f"the rule '{name}' subscripts '{param}'. Pass an array's name.")
        return self.scope.rule(name, tuple(args), arrays)

    def _reduction(self, name: str, nodes: list[ast.expr]) -> Reduce | None:
        """None if this is an elementwise `min` or `max`. The loops get their domains later."""
        inames = listed_names(nodes[0]) if len(nodes) == 2 else ()
        free = set(self.scope.inames).difference(self.in_use, self.params)
        if name in ("min", "max") and not (inames and free.issuperset(inames)):
            return None
        inames = self._reduced_inames(name, nodes)
        if name.startswith("arg") and len(inames) > 1:
            raise ParseError(f"'{name}' runs over a single loop.")
        body = replace(self, in_use=self.in_use | set(inames)).visit(nodes[1])
        return Reduce(REDUCTION_NAMES[name], inames, (TRUE,) * len(inames), body)

    def _reduced_inames(self, name: str, nodes: list[ast.expr]) -> tuple[str, ...]:
        inames = listed_names(nodes[0]) if len(nodes) == 2 else ()
        if not inames or len(set(inames)) < len(inames):
            raise ParseError(f"a reduction is written {name}(k, value) or {name}((j, k), value).")
        for iname in inames:
            if iname not in self.scope.inames:
                hint = did_you_mean(iname, self.scope.inames)
                raise ParseError(f"'{name}' runs over '{iname}', which is in no domain.{hint}")
        return inames


def _most_terms(index: Expr) -> int:
    """The most terms that multiplying out can give."""
    counts = map(_most_terms, index.children)
    return math.prod(counts) if is_op(index, "multiply") else max(sum(counts), 1)


def _literal(value: complex) -> Const:
    if isinstance(value, int) and value.bit_length() > limits.LITERAL_BITS:
        raise LimitError(f"an integer literal has more than {limits.LITERAL_BITS} bits.")
    return Const(value)


def refuse_huge_integer(operation: str, left: object, right: object) -> None:
    """For a power or a shift, which Python would take too long to compute."""
    if operation in ("power", "left_shift") and isinstance(left, int) and isinstance(right, int):
        if right > limits.LITERAL_BITS and abs(left) > (operation == "power"):
            raise LimitError(f"an integer literal has more than {limits.LITERAL_BITS} bits.")


def _fold_literals(op: ast.AST, *args: Expr) -> Expr:
    """The operation; Python itself does it if all the operands are literals."""
    name, function = OPERATORS_BY_NODE[type(op)]
    values = [arg.value for arg in args if isinstance(arg, Const) and type(arg.value) is not bool]
    if len(values) < len(args):
        return Op(name, args)
    refuse_huge_integer(name, values[0], values[-1])
    if name == "bitwise_xor" and values[0] in (2, 10):
        raise ParseError(
            f"{Op(name, args)} could be a power, or an exclusive or. Write ** for a power, and "
            "the number itself for the other."
        )
    try:
        return _literal(function(*values))
    except (ArithmeticError, TypeError, ValueError) as error:
        raise ParseError(f"{Op(name, args)} has no value: {error}.") from None
