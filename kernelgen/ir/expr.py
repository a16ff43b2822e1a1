"""Expressions. They are immutable and interned, so equal means identical and hashing is free."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cache, lru_cache, partial, reduce
from threading import RLock
from typing import Any, ClassVar, Self, TypeGuard, TypeVar, cast
from weakref import ref

from kernelgen.ir.text import text_of

Number = bool | int | float | complex

COMPARISONS = frozenset({"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"})
LOGICAL = frozenset({"and", "or", "not"})
DIVISIONS = ("floor_divide", "remainder")
INTEGER_OPS = frozenset(
    {"add", "subtract", "multiply", "negative", "floor_divide", "remainder"}
    | {"minimum", "maximum", "absolute", "isqrt"}
)


class Expr:
    """A node of an expression, with facts about the tree below it.

    `names` holds the free inames and sizes, `arrays` the variables read. `is_index` says that
    this is exact integer arithmetic on inames and sizes, `is_test` that it is a condition on such.
    """

    __slots__ = ("__weakref__", "arrays", "depth", "is_index", "is_test", "kinds", "names", "size")
    fields: ClassVar[tuple[str, ...]]
    names: frozenset[str]
    arrays: frozenset[str]
    kinds: frozenset[type]
    """Whichever of `Reduce` and `Rule` occur in it."""
    depth: int
    size: int
    is_index: bool
    is_test: bool

    @property
    def children(self) -> "tuple[Expr, ...]":
        return ()

    def rebuild(self, children: "tuple[Expr, ...]") -> "Expr":
        return self

    def _summarise(self) -> None:
        names: frozenset[str] = frozenset()
        arrays: frozenset[str] = frozenset()
        kinds: frozenset[type] = frozenset()
        depth = size = 0
        for child in self.children:
            if not child.names <= names:
                names = names | child.names if names else child.names
            if not child.arrays <= arrays:
                arrays = arrays | child.arrays if arrays else child.arrays
            if child.kinds:
                kinds |= child.kinds
            depth, size = max(depth, child.depth), size + child.size
        self.names, self.arrays, self.kinds = names, arrays, kinds
        self.depth, self.size = depth + 1, size + 1
        self.is_index = self.is_test = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, field) for field in self.fields)

    def __repr__(self) -> str:
        return text_of(self)


_Node = TypeVar("_Node", bound=Expr)
_nodes: dict[tuple[Any, ...], "ref[Any]"] = {}
_nodes_lock = RLock()
os.register_at_fork(
    before=_nodes_lock.acquire,
    after_in_parent=_nodes_lock.release,
    after_in_child=_nodes_lock.release,
)


def intern(cls: type[_Node], values: tuple[Any, ...], identity: object = None) -> _Node:
    """The one node of this class with these values for its fields."""
    key = (cls, identity or values)
    node: _Node | None = known() if (known := _nodes.get(key)) else None
    if node is None:
        with _nodes_lock:
            if (node := known() if (known := _nodes.get(key)) else None) is None:
                node = object.__new__(cls)
                for field, value in zip(cls.fields, values, strict=True):
                    setattr(node, field, value)
                node._summarise()
                _nodes[key] = ref(node, partial(_forget, _nodes, _nodes_lock, key))
    return node


def _forget(nodes: dict[Any, Any], lock: Any, key: object, dead: object) -> None:
    with lock:
        if nodes.get(key) is dead:
            del nodes[key]


class Const(Expr):
    """A literal. Without a `dtype` it is weak, like a Python scalar."""

    __slots__ = fields = ("value", "dtype")
    value: Number
    dtype: str | None

    def __new__(cls, value: Number, dtype: str | None = None) -> Self:
        # 1, 1.0 and True are equal to Python, as are 0.0 and -0.0; their texts are not.
        return intern(cls, (value, dtype), (repr(value), dtype))

    def _summarise(self) -> None:
        super()._summarise()
        self.is_index = type(self.value) is int and self.dtype is None
        self.is_test = type(self.value) is bool


class Words(Expr):
    """A part of what a `print` writes."""

    __slots__ = fields = ("text",)
    text: str

    def __new__(cls, text: str) -> Self:
        return intern(cls, (text,))


class Var(Expr):
    """An iname or a size: an exact integer."""

    __slots__ = fields = ("name",)
    name: str

    def __new__(cls, name: str) -> Self:
        return intern(cls, (name,))

    def _summarise(self) -> None:
        super()._summarise()
        self.names, self.is_index = frozenset({self.name}), True


class Access(Expr):
    """An element of an array or temporary; scalars have an empty `index`.

    A temporary's cell is reused. `key` tells its values apart: it holds the iterations that own
    the value, so two accesses mean the same value when `key` and `index` both agree.
    """

    __slots__ = fields = ("array", "index", "key")
    array: str
    index: tuple[Expr, ...]
    key: tuple[Expr, ...]

    def __new__(cls, array: str, index: tuple[Expr, ...] = (), key: tuple[Expr, ...] = ()) -> Self:
        return intern(cls, (array, index, key))

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.index + self.key

    def rebuild(self, children: tuple[Expr, ...]) -> "Access":
        return Access(self.array, children[: len(self.index)], children[len(self.index) :])

    def _summarise(self) -> None:
        super()._summarise()
        self.arrays = self.arrays | {self.array}

    @property
    def key_names(self) -> frozenset[str]:
        """The inames and sizes in the key."""
        return frozenset().union(*(part.names for part in self.key))

    def rewritten(self, rewrite: "Rewriter") -> "Access":
        """For a `rewrite` that leaves it an access."""
        access = rewrite(self)
        assert isinstance(access, Access)
        return access


class Op(Expr):
    """An operation, named as numpy names its ufunc.

    Beyond the ufuncs: `and`, `or`, `not` and `where`, which evaluate lazily; `cast`, to `dtype`;
    and `identity`, of the update that initialises an accumulator. Lowering gives every operation
    on values the `dtype` of its result.
    """

    __slots__ = fields = ("name", "args", "dtype")
    name: str
    args: tuple[Expr, ...]
    dtype: str | None

    def __new__(cls, name: str, args: tuple[Expr, ...], dtype: str | None = None) -> Self:
        return intern(cls, (name, args, dtype))

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.args

    def rebuild(self, children: tuple[Expr, ...]) -> Expr:
        if self.name in ("exact_integer", "stored") and children[0].is_index:
            # Neither changes an index, and a subscript has to stay affine.
            return children[0]
        return Op(self.name, children, self.dtype)

    def _summarise(self) -> None:
        super()._summarise()
        if self.arrays or self.dtype is not None:
            return
        if self.name in INTEGER_OPS:
            self.is_index = all(arg.is_index for arg in self.args)
        elif self.name in COMPARISONS:
            self.is_test = all(arg.is_index for arg in self.args)
        elif self.name in LOGICAL:
            self.is_test = all(arg.is_test for arg in self.args)
        elif self.name == "where":
            self.is_index = self.args[0].is_test and all(arg.is_index for arg in self.args[1:])


class Monoid(Expr):
    """An associative operation on tuples, with its identity. It is no value, but names a reduction.

    `combine` is a tuple in terms of the tuples `LEFT` and `RIGHT`. An infinity in `identity` stands
    for the end of its item's range. Unless it `commutes`, terms keep their order.
    """

    __slots__ = fields = ("name", "identity", "combine", "commutes")
    name: str
    identity: tuple[Const, ...]
    combine: Expr
    commutes: bool

    def __new__(cls, name: str, identity: tuple[Const, ...], combine: Expr, commutes: bool) -> Self:
        return intern(cls, (name, identity, combine, commutes))


Operation = str | Monoid
"""What a reduction or an update combines with."""


class Reduce(Expr):
    """`op` over `body` in the loops `inames`, outermost first, each with its own domain."""

    __slots__ = fields = ("op", "inames", "domains", "body")
    op: Operation
    inames: tuple[str, ...]
    domains: tuple[Expr, ...]
    body: Expr

    def __new__(
        cls, op: Operation, inames: tuple[str, ...], domains: tuple[Expr, ...], body: Expr
    ) -> Self:
        return intern(cls, (op, inames, domains, body))

    @property
    def children(self) -> tuple[Expr, ...]:
        return (*self.domains, self.body)

    def rebuild(self, children: tuple[Expr, ...]) -> "Reduce":
        return Reduce(self.op, self.inames, children[:-1], children[-1])

    def _summarise(self) -> None:
        super()._summarise()
        self.names -= set(self.inames)
        self.kinds |= {Reduce}


class Rule(Expr):
    """A use of a substitution rule. It carries the rule's `body`, written over `params`."""

    __slots__ = fields = ("name", "params", "args", "body")
    name: str
    params: tuple[str, ...]
    args: tuple[Expr, ...]
    body: Expr

    def __new__(
        cls, name: str, params: tuple[str, ...], args: tuple[Expr, ...], body: Expr
    ) -> Self:
        return intern(cls, (name, params, args, body))

    @property
    def children(self) -> tuple[Expr, ...]:
        return (*self.args, self.body)

    def rebuild(self, children: tuple[Expr, ...]) -> "Rule":
        return Rule(self.name, self.params, children[:-1], children[-1])

    def _summarise(self) -> None:
        super()._summarise()
        self.kinds |= {Rule}
        self.names = (self.body.names - set(self.params)).union(*(arg.names for arg in self.args))
        self.depth = self.body.depth + max((arg.depth for arg in self.args), default=0)
        self.size = self.body.size + sum(
            _uses(self.body, param) * (arg.size - 1)
            for param, arg in zip(self.params, self.args, strict=False)
        )


@lru_cache(maxsize=1 << 14)
def _uses(expr: Expr, name: str) -> int:
    """How often the free name occurs in `expr`, once its rules are expanded."""
    if name not in expr.names or isinstance(expr, Var):
        return int(name in expr.names)
    if not isinstance(expr, Rule):
        return sum(_uses(child, name) for child in expr.children)
    passed = zip(expr.params, expr.args, strict=False)
    through_args = sum(_uses(expr.body, param) * _uses(arg, name) for param, arg in passed)
    return through_args + (0 if name in expr.params else _uses(expr.body, name))


TRUE, FALSE = Const(True), Const(False)
PADDING = Const(0, "boolean")
"""The zero around a tile. It has the least of all types, so that the tile keeps its own."""
LEFT, RIGHT = Access("a"), Access("b")
Rewriter = Callable[[Expr], Expr]


def is_op(expr: Expr, *names: str) -> TypeGuard[Op]:
    return isinstance(expr, Op) and expr.name in names


def is_division(expr: Expr) -> TypeGuard[Op]:
    """Whether it is a quotient or a remainder of indices."""
    return isinstance(expr, Op) and expr.is_index and expr.name in DIVISIONS


def walk(*roots: Expr) -> Iterator[Expr]:
    """Each distinct node once, parents first, left to right."""
    seen: set[Expr] = set()
    pending = list(reversed(roots))
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            yield node
            pending.extend(reversed(node.children))


def nodes_of(kind: type[_Node], *roots: Expr) -> list[_Node]:
    """The distinct reductions, or uses of rules. Expressions that have none cost nothing."""
    holders = [root for root in roots if kind in root.kinds]
    return [node for node in walk(*holders) if isinstance(node, kind)] if holders else []


def reduced_inames(*exprs: Expr) -> frozenset[str]:
    return frozenset(iname for node in nodes_of(Reduce, *exprs) for iname in node.inames)


def rewriter(rule: Rewriter) -> Rewriter:
    """A function that applies `rule` to every node, children first, and remembers its results."""
    done: dict[Expr, Expr] = {}

    def rewrite(node: Expr) -> Expr:
        if (result := done.get(node)) is None:
            old = node.children
            new = tuple(map(rewrite, old))
            result = done[node] = rule(node if new == old else node.rebuild(new))
        return result

    return rewrite


def replacer(replacements: Mapping[_Node, Expr]) -> Rewriter:
    return rewriter(lambda node: replacements.get(cast(_Node, node), node))


def largest_replacer(values: Mapping[Expr, Expr]) -> Rewriter:
    """A function that replaces the largest parts of an expression that have `values`."""

    @cache
    def visit(node: Expr) -> Expr:
        return values.get(node) or node.rebuild(tuple(map(visit, node.children)))

    return visit


def access_rewriter(
    arrays: Collection[str], rule: Callable[[Access, tuple[Expr, ...]], Expr]
) -> Rewriter:
    """Replaces each access to `arrays` by `rule(access, its subscripts once rewritten)`."""
    done: dict[Expr, Expr] = {}

    def rewrite(node: Expr) -> Expr:
        if node.arrays.isdisjoint(arrays):
            return node
        if node not in done:
            if isinstance(node, Access) and node.array in arrays:
                done[node] = rule(node, tuple(map(rewrite, node.index)))
            else:
                done[node] = node.rebuild(tuple(map(rewrite, node.children)))
        return done[node]

    return rewrite


def array_renamer(names: Mapping[str, str]) -> Rewriter:
    return access_rewriter(names, lambda old, index: Access(names[old.array], index, old.key))


def map_operands(change: Callable[[Expr], Expr], node: Expr) -> Expr:
    """The node with new operands. An access keeps its key, and a use of a rule its body."""
    operands = node.children
    if isinstance(node, Access | Rule):
        operands = node.index if isinstance(node, Access) else node.args
    return node.rebuild((*map(change, operands), *node.children[len(operands) :]))


def conjuncts(condition: Expr) -> tuple[Expr, ...]:
    if isinstance(condition, Op) and condition.name == "and":
        return tuple(part for arg in condition.args for part in conjuncts(arg))
    return () if condition is TRUE else (condition,)


def all_of(conditions: Iterable[Expr]) -> Expr:
    parts = tuple(dict.fromkeys(part for whole in conditions for part in conjuncts(whole)))
    return Op("and", parts) if len(parts) > 1 else parts[0] if parts else TRUE


def fold(name: str, operands: Iterable[Expr]) -> Expr:
    """The operands joined by one binary operation, from the left."""
    return reduce(lambda left, right: Op(name, (left, right)), operands)


_OPPOSITE = {"less": "greater_equal", "greater": "less_equal", "equal": "not_equal"}
_OPPOSITE |= {value: key for key, value in _OPPOSITE.items()}


def negate(condition: Expr) -> Expr:
    """The opposite condition. Only comparisons of indices flip, since NaN fails both ways."""
    if isinstance(condition, Const):
        return Const(not condition.value)
    if isinstance(condition, Op):
        if condition.name == "not":
            return condition.args[0]
        if condition.name in ("and", "or"):
            dual = "or" if condition.name == "and" else "and"
            return Op(dual, tuple(map(negate, condition.args)))
        if condition.is_test:
            return Op(_OPPOSITE[condition.name], condition.args)
    return Op("not", (condition,))


def as_where(choice: Op) -> Op:
    """An `and` or an `or`, as the `where` that gives the same operand."""
    first, *others = choice.args
    rest = others[0] if len(others) == 1 else Op(choice.name, tuple(others))
    return Op("where", (first, rest, first) if choice.name == "and" else (first, first, rest))


def lazy_children(node: Expr) -> Iterator[tuple[Expr, tuple[Expr, ...]]]:
    """Each child that is evaluated, with the conditions under which it is."""
    if isinstance(node, Access):
        yield from ((subscript, ()) for subscript in node.index)
    elif isinstance(node, Op) and node.name == "where":
        test, then, otherwise = node.args
        yield from ((test, ()), (then, (test,)), (otherwise, (negate(test),)))
    elif isinstance(node, Op) and node.name in ("and", "or"):
        passed = node.args if node.name == "and" else tuple(map(negate, node.args))
        yield from ((arg, passed[:position]) for position, arg in enumerate(node.args))
    else:
        yield from ((child, ()) for child in node.children)


def walk_lazily(*roots: tuple[Expr, tuple[Expr, ...]]) -> Iterator[tuple[Expr, tuple[Expr, ...]]]:
    """Each node that is evaluated, but for indices, with the conditions under which it is."""
    pending, seen = list(roots), set()
    while pending:
        node, under = item = pending.pop()
        if item in seen or node.is_index or node.is_test:
            continue
        seen.add(item)
        yield item
        if isinstance(node, Reduce):
            pending += [(node.body, under + node.domains), *((d, under) for d in node.domains)]
        else:
            pending += ((child, under + more) for child, more in lazy_children(node))
