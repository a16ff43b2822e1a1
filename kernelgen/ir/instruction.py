"""Hardware instructions that multiply small matrices, described as data."""

import ast
import operator
from dataclasses import dataclass
from string import Formatter
from typing import Any, NamedTuple

import numpy as np

from kernelgen.errors import TransformError
from kernelgen.ir.affine import Affine
from kernelgen.ir.dtypes import FLOAT8S, FLOATS, itemsize

Layout = tuple[str, str]
"""The row and the column of the element that thread `t` holds as its `r`-th."""

QUAD = 4
"""The neighbouring threads that share a row of results."""
MATRIX_AXES = {"d": "ij", "a": "ik", "b": "kj"}
_FIELDS = {"d", "a", "b", "a_transposed", "b_transposed", "adds"}
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}


@dataclass(frozen=True)
class Instruction:
    """`d[i,j] += sum(k, a[i,k]*b[k,j])` on tiles of one `shape`, by `threads` threads together.

    A layout says which element each thread holds in each register, as two formulas in `t` and `r`.
    A factor without one is read from swizzled local memory, in the background, as by `wgmma`.
    In `ptx`, `{d}`, `{a}` and `{b}` stand for the registers or the descriptors. kernelgen checks
    that the layouts are one to one, but takes your word that `ptx` does what they say.
    """

    name: str
    shape: tuple[int, int, int]
    """The lengths of i, j and k."""
    dtype: str
    ptx: str
    d: Layout
    a: Layout | None = None
    b: Layout | None = None
    threads: int = 32
    capability: int = 80
    """The least compute capability that has it, times ten."""
    exclusive: bool = False
    """Whether later generations lack it."""
    rounding: str | None = None
    """The function that the kernel has to apply to both factors, such as `tf32`."""

    def __post_init__(self) -> None:
        try:
            self._validate()
        except (TypeError, ValueError, SyntaxError, LookupError, ArithmeticError) as error:
            raise TransformError(f"this does not describe an instruction: {error}") from None

    def _validate(self) -> None:
        if not (isinstance(self.name, str) and self.name.isascii() and self.name.isidentifier()):
            raise ValueError(f"its name must be an identifier, not {self.name!r:.60}.")
        if self.dtype not in (*FLOATS, "int8"):
            raise ValueError(f"its dtype must be int8 or one of {', '.join(FLOATS)}.")
        if self.threads not in range(32, 1025, 32) or self.capability not in range(1000):
            raise ValueError("it takes whole warps of 32 threads, and a capability like 80.")
        if len(self.shape) != 3 or not all(n in range(1, 1025) for n in self.shape):
            raise ValueError("its shape is three lengths, of i, j and k.")
        if self.rounding not in (None, "tf32") or (self.rounding and self.dtype != "float32"):
            raise ValueError("the only rounding is 'tf32', of float32.")
        fields = {field for _, field, _, _ in Formatter().parse(self.ptx) if field is not None}
        if not {"d", "a", "b"} <= fields <= _FIELDS or not set(self.ptx).isdisjoint('"\\\n'):
            raise ValueError("its PTX is one line that mentions {d}, {a} and {b}.")
        hash(self)
        for matrix in MATRIX_AXES:
            if matrix == "d" or self.layout(matrix) is not None:
                self._check_layout(matrix)
            elif self.packing == 1 or self.shape[2] != 8 * self.packing:
                raise ValueError("only 32 bytes of 8- or 16-bit factors can stay in memory.")

    def _check_layout(self, matrix: str) -> None:
        rows, columns = (self.lengths[axis] for axis in MATRIX_AXES[matrix])
        t, r = np.indices((self.threads, self.registers(matrix)))
        row, column = (np.broadcast_to(x, t.shape) for x in self.position(matrix, t, r).values())
        held = np.sort(
            np.where((column >= 0) & (column < columns), row * columns + column, -1), None
        )
        if not np.array_equal(held, np.arange(rows * columns)):
            raise ValueError(
                f"the layout of '{matrix}' must reach each of {rows} x {columns} elements once."
            )
        if matrix != "d" and t.shape[1] % self.packing:
            raise ValueError(f"the elements of '{matrix}' must fill whole registers.")

    @property
    def accumulator(self) -> str:
        return {"float64": "float64", "int8": "int32"}.get(self.dtype, "float32")

    @property
    def most_terms(self) -> int | None:
        """In one accumulator. The hardware adds products of 8-bit floats in only about 14 bits."""
        return 128 if self.dtype in FLOAT8S else None

    @property
    def lengths(self) -> dict[str, int]:
        return dict(zip("ijk", self.shape, strict=True))

    @property
    def runs_in_background(self) -> bool:
        return self.a is None or self.b is None

    @property
    def packing(self) -> int:
        """How many of a factor's elements share a register."""
        return max(4 // itemsize(self.dtype), 1)

    @property
    def register_dtype(self) -> str:
        return "uint32" if self.packing > 1 else self.dtype

    @property
    def has_quads(self) -> bool:
        """Whether a result's row follows from its quad and from the second bit of its register's
        number, and its column from the rest."""
        t, r = np.indices((self.threads, self.registers("d")))
        held = self.position("d", t, r)
        row = self.position("d", t - t % QUAD, r & 2)["i"]
        column = self.position("d", t % QUAD, r & ~2)["j"]
        return np.array_equal(held["i"], row) and np.array_equal(held["j"], column)

    def layout(self, matrix: str) -> Layout | None:
        """Of "d", "a" or "b"; None for a factor that stays in local memory."""
        return {"d": self.d, "a": self.a, "b": self.b}[matrix]

    def registers(self, matrix: str) -> int:
        """How many elements of "d", "a" or "b" each thread holds."""
        rows, columns = (self.lengths[axis] for axis in MATRIX_AXES[matrix])
        return rows * columns // self.threads

    def position(self, matrix: str, t: Any, r: Any) -> dict[str, Any]:
        """The layout's value on each of its two axes, for numbers, arrays or affine forms."""
        formulas = zip(MATRIX_AXES[matrix], getattr(self, matrix), strict=True)
        return {
            axis: _value(ast.parse(formula, mode="eval").body, {"t": t, "r": r})
            for axis, formula in formulas
        }


def _value(node: ast.expr, names: dict[str, Any]) -> Any:
    match node:
        case ast.Name(name) if name in names:
            return names[name]
        case ast.Constant(int(number)):
            return number
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            divides = isinstance(op, ast.FloorDiv | ast.Mod)
            if not divides or (isinstance(right, ast.Constant) and right.value):
                return _OPERATORS[type(op)](_value(left, names), _value(right, names))
    raise ValueError(
        f"a layout is made of t, r, integers, + - *, and // % by integers, not {ast.unparse(node)}."
    )


class MmaLoops(NamedTuple):
    """Marks an update as an instruction, and says which of its loops that stands for."""

    instruction: Instruction
    thread: Affine
    """A loop on l.0, or a place in a quad on l.0 and the quad's number on l.1."""
    register: Affine
    step: Affine
    """The instruction's k."""
