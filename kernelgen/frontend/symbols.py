"""The symbol table of a kernel that is being built, and the scalars that turn out to be sizes."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace

from kernelgen.errors import ParseError, did_you_mean
from kernelgen.frontend.declarations import Declared
from kernelgen.frontend.pending import SLICE
from kernelgen.ir import source
from kernelgen.ir.affine import (
    Affine,
    Constraints,
    split_convex,
    with_tidy_subscripts,
    without_rules,
)
from kernelgen.ir.dtypes import kind
from kernelgen.ir.expr import INTEGER_OPS, Access, Expr, Rewriter, Var, is_op, rewriter, walk
from kernelgen.ir.kernel import Namer
from kernelgen.ir.variable import (
    ArrayArgument,
    Size,
    Temporary,
    UserTemporary,
    ValueArgument,
    Variable,
)


class Symbols:
    def __init__(self, infers_rest: bool, reserved: Iterable[str]) -> None:
        self.infers_rest = infers_rest
        self.declared: dict[str, Declared | None] = {}
        self.sizes: set[str] = set()
        self.assumptions: list[Expr] = []
        self.written: set[str] = set()
        self.names, self.ids = Namer(reserved), Namer(())

    def is_temporary(self, name: str) -> bool:
        entry = self.declared.get(name)
        return entry is not None and isinstance(entry.variable, Temporary)

    def may_be_size(self, name: str) -> bool:
        entry = self.declared.get(name)
        return name not in self.written and (entry is None or is_integer_value(entry.variable))

    @property
    def untyped_temporaries(self) -> set[str]:
        variables = (entry.variable for entry in self.declared.values() if entry)
        return {v.name for v in variables if isinstance(v, Temporary) and v.dtype is None}

    @property
    def facts(self) -> Constraints:
        """What the assumptions and the declared shapes say of the sizes."""
        shapes = (entry.shape or () for entry in self.declared.values() if entry)
        extents = (n for shape in shapes for n in shape if n and isinstance(n.expr, Var))
        return (*split_convex(self.assumptions)[0], *extents)

    def temporary(self, stem: str, dtype: str | None = None) -> Access:
        name = self.names.name(stem)
        self.declared[name] = Declared(UserTemporary(name, dtype))
        return Access(name)

    def as_index(self, expr: Expr) -> Expr:
        """`expr`, once the scalar arguments that it does index arithmetic on have become sizes."""
        self.sizes |= set(filter(self.may_be_size, _scalars_in_arithmetic([expr])))
        return _sizes_as_indices(self.sizes)(expr)

    def require_declared(self, name: str) -> None:
        if name not in self.declared and not self.infers_rest:
            hint = did_you_mean(name, self.declared)
            raise ParseError(f"'{name}' is not declared.{hint} To infer it, add `...` to the list.")

    def note_array(
        self, array: str, rank: int, extents: Mapping[tuple[str, int], Affine]
    ) -> Declared:
        """Record what a call shows about an array."""
        self.require_declared(array)
        entry = self.declared.get(array) or Declared(ArrayArgument(array))
        shape = (None,) * rank if entry.shape is None else entry.shape
        shape = tuple(n or extents.get((array, axis)) for axis, n in enumerate(shape))
        entry = self.declared[array] = replace(entry, shape=shape)
        return entry


def is_integer_value(given: Variable) -> bool:
    return isinstance(given, ValueArgument | Size) and kind(given.dtype or "int") in "iu"


def scalars_in_subscripts(block: source.Block) -> set[str]:
    """The scalars that a subscript does index arithmetic on."""
    exprs = map(without_rules, source.expressions_in(block))
    accesses = (node for node in walk(*exprs) if isinstance(node, Access))
    return set(_scalars_in_arithmetic([s for access in accesses for s in access.index]))


def _scalars_in_arithmetic(pending: list[Expr]) -> Iterator[str]:
    while pending:
        part = pending.pop()
        if isinstance(part, Access) and not part.index:
            yield part.array
        elif is_op(part, *INTEGER_OPS, SLICE):
            pending += part.args


def _sizes_as_indices(sizes: Collection[str]) -> Rewriter:
    def as_size(node: Expr) -> Expr:
        if isinstance(node, Access) and not node.index and node.array in sizes:
            return Var(node.array)
        return with_tidy_subscripts(node)

    rewrite = rewriter(as_size)
    return lambda expr: expr if expr.arrays.isdisjoint(sizes) else rewrite(expr)


def with_sizes(block: source.Block, sizes: Collection[str]) -> source.Block:
    """`block`, in which these scalars have become sizes."""
    if source.variables_in(block).isdisjoint(sizes):
        return block
    return source.rewritten(block, _sizes_as_indices(sizes))
