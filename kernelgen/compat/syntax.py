"""loopy's expressions, as text or as pymbolic's objects, read into Python's syntax trees.

The grammars differ: to loopy `a*b//c` is `a*(b//c)`, `not a < b` is `(not a) < b`, `&` binds
less tightly than `==`, and comparisons do not chain.
"""

import ast
import re
from functools import reduce
from typing import Any

import numpy as np

from kernelgen.compat.errors import InvalidValueError
from kernelgen.frontend.syntax import callee, items_of
from kernelgen.frontend.text import NAME

LINEAR = "__linear__"
"""`a[[k]]`, which counts through all of `a`, is read as `a[__linear__(k)]`."""
SWEEP = "__sweep__"
"""A call of this stands for `[j]: x[i,j]` among pymbolic's objects."""
_TOKEN = re.compile(
    rf"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?\w*|{NAME}(?:\$\w+)?|\*\*|//|<<|>>|[<>=!]=|\S"
)
_NUMBER = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)(j?)([fd]?)")
_LEVELS: list[dict[str, ast.AST]] = [
    {"or": ast.Or()},
    {"and": ast.And()},
    {"|": ast.BitOr(), "^": ast.BitXor()},
    {"&": ast.BitAnd()},
    {
        "<": ast.Lt(),
        "<=": ast.LtE(),
        ">": ast.Gt(),
        ">=": ast.GtE(),
        "==": ast.Eq(),
        "!=": ast.NotEq(),
    },
    {"<<": ast.LShift(), ">>": ast.RShift()},
    {"+": ast.Add(), "-": ast.Sub()},
    {"*": ast.Mult()},
    {"/": ast.Div(), "//": ast.FloorDiv(), "%": ast.Mod()},
    {"**": ast.Pow()},
]
_INFIX = {symbol: (at, op) for at, level in enumerate(_LEVELS, 1) for symbol, op in level.items()}
_POWER = len(_LEVELS)
_PREFIX = {"-": ast.USub(), "+": ast.UAdd(), "~": ast.Invert(), "not": ast.Not()}
_PYMBOLIC_SYMBOLS = {
    "sum": "+",
    "product": "*",
    "quotient": "/",
    "floor_div": "//",
    "remainder": "%",
    "power": "**",
    "left_shift": "<<",
    "right_shift": ">>",
    "bitwise_and": "&",
    "bitwise_or": "|",
    "bitwise_xor": "^",
    "logical_and": "and",
    "logical_or": "or",
}
_MACROS = {
    ("if", 3): "b if a else c",
    ("rsqrt", 1): "reciprocal(sqrt(a))",
    ("exp10", 1): "power(10.0, a)",
    ("clamp", 3): "min(max(a, b), c)",
    ("fma", 3): "a*b + c",
    ("mad", 3): "a*b + c",
    ("fdim", 2): "fmax(a - b, 0)",
    ("round", 1): "a if isinf(a) else trunc(a) + trunc(2*(a - trunc(a)))",
}


def parse_loopy(expr: Any) -> ast.expr:
    """An expression, or several with commas between them."""
    try:
        return _tree_of(expr)
    except RecursionError:
        raise InvalidValueError("an expression is nested too deeply.") from None


def _tree_of(expr: Any) -> ast.expr:
    match expr:
        case str():
            return _grouped(_Parser(expr).items(closer=""))
        case np.generic():
            return _call(expr.dtype.name, [ast.Constant(expr.item())])
        case bool() | int() | float() | complex():
            return ast.Constant(expr)
        case tuple() | list():
            return _grouped(list(map(_tree_of, expr)))
    # The name of its mapper method says what a node is, also for a client's subclasses.
    kind = getattr(expr, "mapper_method", "").removeprefix("map_")
    if kind == "sum":
        return reduce(_with_term, expr.children[1:], _tree_of(expr.children[0]))
    if symbol := _PYMBOLIC_SYMBOLS.get(kind):
        operands = getattr(expr, "children", None) or expr.__getstate__()
        return reduce(lambda a, b: _infix(a, symbol, b), map(_tree_of, operands))
    match kind:
        case "variable" | "tagged_variable" | "resolved_function":
            return _tree_of(expr.name)
        case "subscript":
            return ast.Subscript(_tree_of(expr.aggregate), _index_tree(expr.index))
        case "linear_subscript":
            return ast.Subscript(_tree_of(expr.aggregate), _call(LINEAR, [_index_tree(expr.index)]))
        case "sub_array_ref":
            inames = ast.List(list(map(_tree_of, expr.swept_inames)))
            return _sweep(inames, _tree_of(expr.subscript))
        case "slice":
            parts = (expr.start, expr.stop, expr.step)
            return _slice(*(None if part is None else _index_tree(part) for part in parts))
        case "comparison":
            return _infix(_tree_of(expr.left), expr.operator, _tree_of(expr.right))
        case "logical_not" | "bitwise_not":
            operator = ast.Invert() if kind == "bitwise_not" else ast.Not()
            return ast.UnaryOp(operator, _tree_of(expr.child))
        case "common_subexpression":
            return _tree_of(expr.child)
        case "if":
            return ast.IfExp(*map(_tree_of, (expr.condition, expr.then, expr.else_)))
        case "min" | "max":
            return _call(kind, list(map(_tree_of, expr.children)))
        case "call":
            return _call(expr.function.name, list(map(_tree_of, expr.parameters)))
        case "type_cast":
            return _call(expr.type.numpy_dtype.name, [_tree_of(expr.child)])
        case "nan":
            return _tree_of((expr.data_type or float)("nan"))
        case "reduction":
            values = expr.expr if isinstance(expr.expr, tuple) else (expr.expr,)
            return _call("reduce", list(map(_tree_of, (str(expr.operation), expr.inames, *values))))
    raise InvalidValueError(f"kernelgen has nothing like the {type(expr).__name__} {expr!s:.60}.")


def _with_term(total: ast.expr, term: Any) -> ast.expr:
    """pymbolic writes `a - b` as `a + -1*b`, which an unsigned `b` would not survive."""
    match tree := _tree_of(term):
        case ast.BinOp(ast.Constant(int(-1)), ast.Mult(), subtrahend):
            return ast.BinOp(total, ast.Sub(), subtrahend)
    return ast.BinOp(total, ast.Add(), tree)


def _index_tree(index: Any) -> ast.expr:
    """In a subscript, the dtype of one of numpy's integers says nothing."""

    class Untyping(ast.NodeTransformer):
        def visit_Call(self, node: ast.Call) -> ast.AST:
            if callee(node) in ("int32", "int64") and isinstance(node.args[0], ast.Constant):
                return node.args[0]
            return self.generic_visit(node)

    untyped: ast.expr = Untyping().visit(_tree_of(index))
    return untyped


def _infix(left: ast.expr, symbol: str, right: ast.expr) -> ast.expr:
    operator = _INFIX[symbol][1]
    if symbol == "/" and _is_whole_literal(left) and _is_whole_literal(right):
        # As a call it is not folded, so it keeps its type, and may still truncate.
        return _call("divide", [left, right])
    if isinstance(operator, ast.operator):
        return ast.BinOp(left, operator, right)
    if isinstance(operator, ast.cmpop):
        return ast.Compare(left, [operator], [right])
    assert isinstance(operator, ast.boolop)
    is_chain = isinstance(left, ast.BoolOp) and left.op is operator
    earlier = vars(left)["values"] if is_chain else [_as_truth(left)]
    return ast.BoolOp(operator, [*earlier, _as_truth(right)])


def _is_whole_literal(node: ast.expr) -> bool:
    match node:
        case ast.UnaryOp(_, operand):
            return _is_whole_literal(operand)
        case ast.BinOp(left, _, right):
            return _is_whole_literal(right) and _is_whole_literal(left)
    return isinstance(node, ast.Constant) and type(node.value) is int


def _as_truth(node: ast.expr) -> ast.expr:
    """As in C, `and` and `or` give a truth value, and not one of their operands."""
    match node:
        case ast.Compare() | ast.BoolOp() | ast.UnaryOp(ast.Not()):
            return node
    return ast.Compare(node, [ast.NotEq()], [ast.Constant(0)])


def _grouped(items: list[ast.expr]) -> ast.expr:
    return items[0] if len(items) == 1 else ast.Tuple(items)


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens: list[str] = ["", *reversed(_TOKEN.findall(text))]
        """Those that are left, the next one last. An empty one marks the end."""

    def _error(self) -> InvalidValueError:
        where = f"'{self.tokens[-1]}'" if self.tokens[-1] else "its end"
        return InvalidValueError(f"cannot read '{self.text:.200}' at {where}.")

    def _take(self, token: str) -> bool:
        if is_next := self.tokens[-1] == token:
            self.tokens.pop()
        return is_next

    def items(self, closer: str) -> list[ast.expr]:
        """Expressions or slices, up to `closer`."""
        items = []
        while not self._take(closer):
            parts = [None if self.tokens[-1] == ":" else self._expression()]
            while self._take(":"):
                parts.append(None if self.tokens[-1] in (":", ",", "]") else self._expression())
            if len(parts) > 3 or not (self._take(",") or self.tokens[-1] == closer):
                raise self._error()
            items.append(parts[0] if parts[0] and len(parts) == 1 else _slice(*parts))
        return items

    def _expression(self, least_level: int = 0) -> ast.expr:
        left = self._operand()
        while (infix := _INFIX.get(self.tokens[-1])) and infix[0] >= least_level:
            symbol = self.tokens.pop()
            left = _infix(left, symbol, self._expression(min(infix[0] + 1, _POWER)))
        if least_level == 0 and self._take("if"):
            test = self._expression(1)
            if not self._take("else"):
                raise self._error()
            return ast.IfExp(test, left, self._expression())
        return left

    def _operand(self) -> ast.expr:
        token = self.tokens[-1]
        if self._take("("):
            return _grouped(self.items(")"))
        if self._take("["):
            inames = ast.List(self.items("]"))
            return _sweep(inames, self._operand()) if self._take(":") else inames
        if token in _PREFIX:
            return ast.UnaryOp(_PREFIX[self.tokens.pop()], self._expression(_POWER))
        if number := _NUMBER.fullmatch(token):
            self.tokens.pop()
            return _number(*number.groups())
        if not (name := token.partition("$")[0]).isidentifier():
            raise self._error()
        self.tokens.pop()
        if self._take("("):
            return _call(name, self.items(")"))
        if self._take("["):
            index = _grouped(self.items("]"))
            if isinstance(index, ast.List):
                index = _call(LINEAR, index.elts)
            return ast.Subscript(ast.Name(name), index)
        return ast.Constant(name == "True") if name in ("True", "False") else ast.Name(name)


def _slice(start: ast.expr | None, stop: ast.expr | None, step: ast.expr | None = None) -> ast.expr:
    """To loopy a slice is a range, so `3:-1:-1` runs down to 0."""
    runs_to_zero = stop and ast.unparse(stop) == "-1" and isinstance(step, ast.UnaryOp)
    return ast.Slice(start, None if runs_to_zero else stop, step)


def _sweep(inames: ast.List, element: ast.expr) -> ast.expr:
    """`[j]: x[i,j]` in the form that the native language gives it."""
    if not isinstance(element, ast.Subscript):
        return element
    return ast.Subscript(element.value, ast.Tuple([inames, *items_of(element.slice)]))


def _number(digits: str, imaginary: str, precision: str) -> ast.expr:
    if digits.isdigit() and not (imaginary or precision):
        return ast.Constant(int(digits))
    bits = 32 if precision == "f" else 64
    if imaginary:
        return _call(f"complex{2 * bits}", [ast.Constant(float(digits) * 1j)])
    value = ast.Constant(float(digits))
    return _call(f"float{bits}", [value]) if precision else value


def _call(name: str, args: list[ast.expr]) -> ast.expr:
    match name, args:
        case "make_tuple", _:
            return ast.Tuple(args)
        case _, [inames, element] if name == SWEEP:
            return _sweep(ast.List(list(items_of(inames))), element)
        case "reduce" | "simul_reduce", [_, ast.List([]) | ast.Tuple([]), *values]:
            return _grouped(values)
        case "reduce" | "simul_reduce", [ast.Call(ast.Name("segmented"), [ast.Name(inner)]), *rest]:
            name, args = f"segmented_{inner}", [*rest[:1], ast.Tuple(rest[1:])]
        case "reduce" | "simul_reduce", [ast.Name(operation), *rest]:
            name, args = operation, rest
    if not (macro := _MACROS.get((name, len(args)))):
        return ast.Call(ast.Name(name), args, [])

    class Expansion(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return dict(zip("abc", args, strict=False)).get(node.id, node)

    expanded: ast.Expression = Expansion().visit(ast.parse(macro, mode="eval"))
    return expanded.body
