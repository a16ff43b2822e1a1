"""`to_loopy`."""

from importlib import import_module
from typing import Any

import numpy as np

from kernelgen.analysis.arguments import require_kernel
from kernelgen.analysis.types import Typer, checked_dtypes
from kernelgen.errors import ArgumentError, import_optional
from kernelgen.ir import source
from kernelgen.ir.affine import Affine, constraints_of, substitution, without_rules
from kernelgen.ir.dtypes import is_narrow, kind, numpy_dtype, strong, widened
from kernelgen.ir.expr import COMPARISONS, Access, Const, Expr, Op, Reduce, Var, as_where, conjuncts
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.notation import BINARY
from kernelgen.ir.primitives import PRIMITIVES, signature
from kernelgen.ir.reducers import REDUCERS
from kernelgen.ir.unfold import with_rules_expanded
from kernelgen.ir.variable import Size, Temporary, UserTemporary, ValueArgument, Variable

_LISTS = {
    "add": "Sum",
    "multiply": "Product",
    "bitwise_and": "BitwiseAnd",
    "bitwise_or": "BitwiseOr",
    "bitwise_xor": "BitwiseXor",
    "and": "LogicalAnd",
    "logical_and": "LogicalAnd",
    "or": "LogicalOr",
    "logical_or": "LogicalOr",
}
_OPERATORS = {
    "divide": "Quotient",
    "floor_divide": "FloorDiv",
    "remainder": "Remainder",
    "power": "Power",
    "left_shift": "LeftShift",
    "right_shift": "RightShift",
    "not": "LogicalNot",
    "logical_not": "LogicalNot",
    "where": "If",
}
_FUNCTIONS = {
    **{name: name for name in "sin cos tan sinh cosh tanh exp log log10 sqrt floor ceil".split()},
    **{name: name for name in "fabs fmin fmax erf erfc isnan real imag".split()},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2")},
    "absolute": "abs",
    "conjugate": "conj",
}


def to_loopy(knl: Kernel) -> Any:
    """loopy's `TranslationUnit` for the kernel as it was written, to be scheduled there.

    Its inputs need dtypes. Every conversion is explicit, so the arithmetic stays numpy's. loopy
    does not clear the outputs that it allocates.
    """
    lp = import_optional("loopy", "loopy", ArgumentError)
    return _Exporter(with_rules_expanded(require_kernel(knl)), lp).result()


class _Exporter:
    """Each loop gets a domain of its own, so that loopy has nothing to project, and each
    instruction waits for the one before."""

    def __init__(self, knl: Kernel, lp: Any) -> None:
        self.knl, self.lp, self.p = knl, lp, import_module("pymbolic.primitives")
        self.dtypes = checked_dtypes(knl)
        self.type_of, self.namer = Typer(self.dtypes), knl.namer()
        self.namer.taken -= set(knl.inames)
        self.domains: list[str] = []
        self.instructions: list[Any] = []
        self.orders: set[tuple[str, ...]] = set()
        self.added: list[Variable] = []
        self.loops: dict[str, Var] = {}
        """The open loops, by their names in the source."""
        self.tests: list[Any] = []

    def result(self) -> Any:
        self._block(self.knl.source.body)
        used = {name for each in self.instructions for name in each.dependency_names()}
        kept = (v for v in self.knl.variables if not isinstance(v, Temporary) or v.name in used)
        facts = (f"{fact} >= 0" for fact in self.knl.facts if not any(map(self._least, fact.names)))
        return self.lp.make_kernel(
            self.domains or ["{:}"],
            self.instructions,
            [self._declaration(v) for v in (*kept, *self.added) if not self._least(v.name)],
            name=self.knl.name if self.knl.name != "kernel" else "loopy_kernel",
            assumptions=" and ".join(facts),
            loop_priority=frozenset(self.orders),
            lang_version=(2018, 2),
        )

    def _least(self, size: str) -> Affine | None:
        """What stands for an open extent, since loopy's shapes are exact."""
        return self.knl.open_extents[size].at_least if size in self.knl.open_extents else None

    def _declaration(self, variable: Variable) -> Any:
        if isinstance(variable, Size):
            return self.lp.ValueArg(variable.name, np.int32)
        dtype = _numpy_type(self.dtypes.get(variable.name, "int"))
        if isinstance(variable, ValueArgument):
            return self.lp.ValueArg(variable.name, dtype)
        shape = tuple(self._index((self._least(str(e)) or e).expr) for e in variable.shape)
        if isinstance(variable, Temporary):
            return self.lp.TemporaryVariable(variable.name, dtype, shape)
        fortran = len(shape) > 1 and variable.axis_order == tuple(reversed(range(len(shape))))
        return self.lp.GlobalArg(variable.name, dtype, shape, order="F" if fortran else "C")

    def _block(self, block: source.Block) -> None:
        for node in block:
            if isinstance(node, source.Assign):
                self._assign(node.target, without_rules(node.value))
            elif isinstance(node, source.For):
                depth = self._enter(node.iname, node.domain)
                self._block(node.body)
                self._leave(node.iname, depth)
            elif isinstance(node, source.If):
                condition = without_rules(node.condition)
                once = condition if condition.is_test else self._stored(condition, "test", "bool")
                for branch, test in ((node.body, once), (node.otherwise, Op("not", (once,)))):
                    self.tests.append(self._value(test, "bool"))
                    self._block(branch)
                    self.tests.pop()
            else:
                raise ArgumentError(f"loopy has no `while` loops.\n{node.line}")

    def _assign(self, target: Expr, value: Expr) -> None:
        dtype = self.type_of(target)
        right, left = self._value(value, dtype), self._value(without_rules(target), dtype)
        self.instructions.append(
            self.lp.Assignment(
                left,
                right,
                id=f"insn_{len(self.instructions)}",
                depends_on=frozenset(each.id for each in self.instructions[-1:]),
                depends_on_is_final=True,
                within_inames=frozenset(loop.name for loop in self.loops.values()),
                within_inames_is_final=True,
                predicates=frozenset(self.tests),
            )
        )

    def _stored(self, value: Expr, stem: str, dtype: str) -> Access:
        self.added.append(UserTemporary(name := self.namer.name(stem)))
        self.dtypes[name] = dtype
        self._assign(Access(name), value)
        return Access(name)

    def _enter(self, iname: str, domain: Expr) -> int:
        """Open a loop, and say how many tests there were outside it."""

        def read_once(atom: Expr) -> Expr:
            return Var(self._stored(atom, "bound", "int32").array) if atom.arrays else atom

        parts = {part: constraints_of(part) for part in conjuncts(without_rules(domain))}
        forms = [form.rewritten(read_once) for part in parts.values() for form in part or ()]
        outer = [loop.name for loop in self.loops.values()]
        self.loops[iname] = Var(name := self.namer.name(iname))
        forms = [form.rewritten(substitution(self.loops)) for form in forms]
        names = sorted({*outer, *(each for form in forms for each in form.names)} - {name})
        text = " and ".join(f"{form} >= 0" for form in forms)
        self.domains.append(f"[{', '.join(names)}] -> {{[{name}]: {text}}}")
        if outer:
            self.orders.add((*outer, name))
        depth = len(self.tests)
        self.tests += [self._value(part, "bool") for part in parts if parts[part] is None]
        return depth

    def _leave(self, iname: str, depth: int) -> None:
        del self.loops[iname], self.tests[depth:]

    def _reduced(self, node: Reduce) -> Access:
        if node.op not in REDUCERS:
            raise ArgumentError(f"{node.op} has no counterpart with one result in loopy.")
        reducer, dtype = REDUCERS[node.op], widened(strong(self.type_of(node)))
        total = self._stored(Const(reducer.identity(dtype)), node.op + "_total", dtype)
        depths = list(map(self._enter, node.inames, node.domains))
        self._assign(total, Op(reducer.combine, (total, node.body)))
        for iname in node.inames:
            self._leave(iname, depths[0])
        return total

    def _index(self, expr: Expr) -> Any:
        """Integer arithmetic is left without conversions, for loopy to analyse."""
        if isinstance(expr, Const):
            return expr.value
        if isinstance(expr, Var):
            return self.p.Variable(self.loops.get(expr.name, expr).name)
        if isinstance(expr, Op) and (expr.is_index or expr.is_test):
            return self._operation(expr.name, [self._index(arg) for arg in expr.args], "int")
        return self._value(expr, self.type_of(expr))

    def _value(self, expr: Expr, wanted: str) -> Any:
        dtype = self.type_of(expr)
        if isinstance(expr, Const):
            return _numpy_type(wanted).type(expr.value)
        if expr.is_index or expr.is_test:
            result, dtype = self._index(expr), "int32" if expr.is_index else "bool"
        elif isinstance(expr, Reduce):
            return self._value(self._reduced(expr), wanted)
        elif isinstance(expr, Access):
            result = self.p.Variable(expr.array)
            result = result[tuple(map(self._index, expr.index))] if expr.index else result
        elif isinstance(expr, Op) and expr.name in ("cast", "stored", "exact_integer"):
            result = self._value(expr.args[0], dtype)
        elif isinstance(expr, Op) and expr.name in ("and", "or") and kind(dtype) != "b":
            result = self._value(as_where(expr), dtype)
        else:
            assert isinstance(expr, Op)
            operands = signature(expr.name, tuple(map(self.type_of, expr.args)))[0]
            args = list(map(self._value, expr.args, operands))
            result = self._operation(
                PRIMITIVES[expr.name].shown_as or expr.name, args, operands[-1]
            )
        if strong(dtype) == strong(wanted):
            return result
        if wanted == "bool":
            return self.p.Comparison(result, "!=", 0)
        return self.lp.TypeCast(_numpy_type(wanted), result)

    def _operation(self, name: str, args: list[Any], dtype: str) -> Any:
        p = self.p
        if name in ("subtract", "negative"):
            negated = p.Product((-1, args[-1]))
            return p.Sum((args[0], negated)) if name == "subtract" else negated
        if name in ("minimum", "maximum"):
            if dtype == "int":
                return (p.Min if name == "minimum" else p.Max)(tuple(args))
            first = p.Comparison(args[0], "<" if name == "minimum" else ">", args[1])
            return p.If(p.LogicalOr((first, p.Comparison(args[0], "!=", args[0]))), *args)
        if name in COMPARISONS:
            return p.Comparison(args[0], BINARY[name][0].strip(), args[1])
        if name in _LISTS:
            return getattr(p, _LISTS[name])(tuple(args))
        if name in _OPERATORS and (
            kind(dtype) in "iu" or name not in ("floor_divide", "remainder")
        ):
            return getattr(p, _OPERATORS[name])(*args)
        if name in _FUNCTIONS:
            return p.Variable(_FUNCTIONS[name])(*args)
        raise ArgumentError(f"loopy has no '{name}' for {strong(dtype)}.")


def _numpy_type(dtype: str) -> Any:
    if is_narrow(dtype):
        raise ArgumentError(f"loopy has no arithmetic on {dtype}.")
    return numpy_dtype(dtype)
