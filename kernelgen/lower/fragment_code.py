"""Computing a fragment, a word at a time. Each word holds two 16-bit floats.

Quantised weights must become floats as fast as memory delivers them. So a small integer is not
converted: its bits are put under the exponent of a float whose last place is worth one. Its zero
point and its scale are then applied to both halves of the word at once.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import gcd, inf
from typing import NamedTuple

from kernelgen.analysis.intervals import contains
from kernelgen.analysis.products import as_copy
from kernelgen.analysis.ranges import box, interval, simplified, tightest
from kernelgen.analysis.storage_types import storage_dtypes
from kernelgen.ir.affine import Affine, Constraints, affine, substitution, variable
from kernelgen.ir.dtypes import integer_range, itemsize, kind, rounded_once, strong
from kernelgen.ir.expr import Access, Const, Expr, Op, is_op
from kernelgen.ir.source import Line
from kernelgen.ir.tags import THREAD_AXES
from kernelgen.lower.building import number, unrolled
from kernelgen.lower.context import Context
from kernelgen.lower.environment import Environment
from kernelgen.lower.intrinsics import FmaPair, MaskPair, Pack, PickBytes
from kernelgen.lower.program import Body, If, Store
from kernelgen.lower.tree import JointTask

_UNIT_FLOATS = {"bfloat16": (128, 0x4300), "float16": (1024, 0x6400)}
"""The least float whose last place is worth one, and its bits."""
_ONE, _NOTHING = Const(1.0), Const(-0.0)


class FragmentTask(JointTask):
    """The statement that computes a fragment, with its unrolled loops."""


def fragment_code(env: Environment, task: FragmentTask, context: Context) -> Body:
    """A tile with zeros beyond its edges has a version without tests, for when it is whole."""
    fragment = env.fragments[task.statement.target.array]
    dtype = storage_dtypes(env.knl, env.symbols.typer.dtypes)[fragment.tile]
    loops = {env.symbols.namer.name(stem): range(n) for stem, n in fragment.digits}
    *pieces, high, low = map(variable, loops)
    pair = [substitution(fragment.point([*pieces, high, low], half)) for half in (0, 1)]
    index = (*pieces, fragment.digits[-1][1] * high + low)
    inner = replace(context.inside(loops), in_digits=True)
    word = Access(fragment.tile, tuple(map(env.values(inner).index, index)))

    def words(value: Expr) -> Body:
        halves = [half(value) for half in pair]
        edges = [as_copy(half).inside for half in halves]
        return unrolled(
            loops, _Word(env, inner, word, dtype, edges, task.statement.line).code(halves)
        )

    source, inside = as_copy(task.statement.value)
    if not inside:
        return words(task.statement.value)
    own = {*loops, *(iname for iname, tag in env.knl.tags.items() if tag in THREAD_AXES)}
    whole = []
    for edge in (half(edge.expr) for edge in inside for half in pair):
        outer = affine(edge).part(lambda atom: own.isdisjoint(atom.names))
        least = interval(affine(edge) - outer, box(inner.constraints))[0]
        if least == -inf:
            return words(task.statement.value)
        whole.append(outer + int(least))
    test = env.values(context).holds(tightest(whole))
    return (If(test, words(source), words(task.statement.value)),)


class _Decoding(NamedTuple):
    """A float from the integer `field`. Each step multiplies and adds."""

    field: Expr
    least: int | None
    """The field's least value; None for a signed byte, which is too wide for the last places."""
    steps: tuple[tuple[Expr, Expr], ...]
    integers: tuple[float, float] | None
    """The range of the result, while that is an integer."""
    is_exact: bool = True
    """Whether the source has rounded the result as the steps do, or neither has."""


@dataclass
class _Word:
    env: Environment
    context: Context
    word: Access
    dtype: str
    edges: Sequence[Constraints]
    """For each half, what holds unless it is a zero beyond an edge."""
    line: Line

    def code(self, pair: Sequence[Expr]) -> Body:
        values, line = self.env.values(self.context), self.line
        low, high = (self._decoding(as_copy(half).source) for half in pair)
        if not (low and high and (low.least, len(low.steps)) == (high.least, len(high.steps))):
            elements = tuple(values.operand(element, self.dtype) for element in pair)
            if all(is_op(element, "cast") for element in elements):
                return (Pack(self.word, tuple(e.children[0] for e in elements), line, self.dtype),)
            return (Pack(self.word, elements, line),)
        code = self._field_code((low.field, high.field), low.least)
        for step in zip(low.steps, high.steps, strict=True):
            if step[0] != (_ONE, Const(0)):
                factors, addends = (self._lowered(x, self.dtype) for x in zip(*step, strict=True))
                code += (FmaPair(self.word, factors, addends, self.dtype, line),)
        return code

    def _lowered(self, halves: Iterable[Expr], dtype: str) -> tuple[Expr, ...]:
        """With zeros beyond the edges, so that the last step leaves zeros there."""
        values, lowered = self.env.values(self.context), []
        for half, edges in zip(halves, self.edges, strict=True):
            value = values.operand(Op("cast", (half,), dtype), dtype)
            if edges:
                inside = values.holds(tuple(map(self._coarse, edges)))
                value = Op("where", (inside, value, Const(0, dtype)), dtype)
            lowered.append(value)
        return tuple(lowered)

    def _coarse(self, edge: Affine) -> Affine:
        """The same test, which a compiler can share among the elements of a group."""
        outer = (n for atom, n in edge.terms.items() if atom.names <= self.env.knl.sizes)
        return edge // (gcd(*outer) or 1)

    def _gathered(self, fields: Sequence[Expr], mask: int) -> Body:
        """Puts the fields into the word's halves. Beyond `mask` it may leave anything."""
        word, line, index = self.word, self.line, self.env.values(self.context).index
        places = [Affine(), Affine()]
        if mask < 256:
            fields, places = map(list, zip(*map(self._byte_of, fields), strict=True))
        (low, high), nothing = self._lowered(fields, "uint32"), _unsigned(0)
        if mask == 15 and places[0] == places[1] and self._are_nibbles(*fields):
            # A multiplication, unlike a shift, leaves the unit for logic free.
            spread = Store(word, _on_bits("multiply", word, 0x1001), line)
            if self._size(fields[0]) == 1 and places[0] == Affine():
                return Store(word, _on_bits("bitwise_and", low, 255), line), spread
            return PickBytes(word, (low, nothing), index(places[0] + 0x4440), line), spread
        if all(isinstance(field, Access) and self._size(field) == 1 for field in fields):
            # Joined first, neighbouring bytes are loaded as they lie.
            low, high = (_on_bits("bitwise_and", byte, 255) for byte in (low, high))
            joined = Op("bitwise_or", (low, _on_bits("left_shift", high, 8)), "uint32")
            return (PickBytes(word, (joined, nothing), number(0x4140), line),)
        return (PickBytes(word, (low, high), index(places[0] + 256 * places[1] + 0x5410), line),)

    def _field_code(self, fields: Sequence[Expr], least: int | None) -> Body:
        """Leaves `unit + field - least` in each half. With no `least`, it is the signed byte."""
        (unit, bits), word, line = _UNIT_FLOATS[self.dtype], self.word, self.line
        mask = unit - 1
        if least:
            fields = [Op("subtract", (Op("cast", (f,), "int32"), Const(least))) for f in fields]
        elif len(masks := {_mask_of(field) for field in fields}) == 1 and 0 < min(masks) < unit:
            fields, mask = [field.children[0] for field in fields], min(masks)
        code = self._gathered(fields, 255 if least is None else mask)
        if least is not None:
            return (*code, MaskPair(word, mask, bits, line))
        # The sign bit makes -128 or -256 of a second word.
        signs = Access(self.env.symbols.add_buffer("signs", "uint32", "private"))
        code += (Store(signs, word, line), MaskPair(signs, unit, bits | 0x8000, line))
        halves = _on_bits("bitwise_and", signs, 0xFFFF), _on_bits("right_shift", signs, 16)
        add = FmaPair(word, (Const(1.0, self.dtype),) * 2, halves, self.dtype, line)
        return (*code, MaskPair(word, mask, bits, line), add)

    def _size(self, expr: Expr) -> int:
        return itemsize(strong(self.env.symbols.typer(expr)))

    def _are_nibbles(self, low: Expr, high: Expr) -> bool:
        """Whether they are one value, shifted by none and by four."""
        if any(self.edges) or not (is_op(low, "right_shift") and is_op(high, "right_shift")):
            return False
        value = self.env.values(self.context).value
        is_same = value(low.args[0]) is value(high.args[0])
        return is_same and (low.args[1], high.args[1]) == (Const(0), Const(4))

    def _byte_of(self, field: Expr) -> tuple[Expr, Affine]:
        """A shift by whole bytes is left to the instruction that packs. Returns their number."""
        if is_op(field, "right_shift") and field.args[1].is_index:
            ranges = box(self.context.constraints)
            shift = simplified(affine(field.args[1]), ranges)
            is_word = self._size(field) <= 4
            if is_word and not (shift % 8).terms and contains((0, 31), interval(shift, ranges)):
                return Op("right_shift", (field.args[0], (shift % 8).expr)), shift // 8
        return field, Affine()

    def _decoding(self, expr: Expr) -> _Decoding | None:
        """How to compute it in the word's dtype, if it is a small integer, shifted and scaled."""
        dtype, (unit, _) = self.env.symbols.typer(expr), _UNIT_FLOATS[self.dtype]
        if is_op(expr, "cast") and (inner := self._decoding(expr.args[0])):
            if dtype == self.dtype:
                return inner._replace(is_exact=True)
            if inner.is_exact and dtype in ("float32", "float64"):
                return inner
            if inner.integers and kind(dtype) in "iu" and self._fits(inner.integers, dtype):
                return inner
        if is_op(expr, "add", "subtract", "multiply"):
            for at, other in enumerate(reversed(expr.args)):
                if (inner := self._decoding(expr.args[at])) and self._is_exact(other):
                    if result := self._stepped(inner, expr, at):
                        return result
        ends = self._integers(expr)
        if ends and expr.arrays and kind(dtype) in "iu" and ends[1] - ends[0] < unit:
            least = int(ends[0])
            if self._is_exact(offset := Const(least - unit)):
                return _Decoding(expr, least, ((_ONE, offset),), ends)
        if ends and expr.arrays and dtype in ("int8", "uint8"):
            signed = Op("bitwise_xor", (expr, Const(128))) if dtype == "uint8" else expr
            return _Decoding(signed, None, ((_ONE, Const(128 * (dtype == "uint8"))),), ends)
        return None

    def _stepped(self, inner: _Decoding, expr: Op, at: int) -> _Decoding | None:
        """`inner` is the operand `at` of the operation."""
        dtype, other = self.env.symbols.typer(expr), _as_float(expr.args[1 - at])
        *earlier, (factor, addend) = inner.steps
        if expr.name == "multiply":
            # A narrow factor may be rounded before it is scaled.
            may_round = factor is _ONE and self.env.symbols.typer(expr.args[at]) == self.dtype
            if kind(dtype) != "f" or not (inner.is_exact or may_round):
                return None
            return _Decoding(*inner[:2], (*inner.steps, (other, _NOTHING)), None, False)
        ends, sign = self._integers(expr.args[1 - at]), 1 if expr.name == "add" else -1
        if sign < 0 and at == 1:
            return None
        other = other if sign > 0 else Op("negative", (other,))
        if inner.integers and ends and not earlier and isinstance(addend, Const):
            ends = min(sign * end for end in ends), max(sign * end for end in ends)
            result = inner.integers[0] + ends[0], inner.integers[1] + ends[1]
            offsets = addend.value.real + ends[0], addend.value.real + ends[1]
            if self._fits(result, dtype) and self._fits(offsets, self.dtype):
                return _Decoding(*inner[:2], ((_ONE, Op("add", (other, addend))),), result)
        if kind(dtype) == "f" and inner.is_exact:
            return _Decoding(*inner[:2], (*inner.steps, (_ONE, other)), None, False)
        if kind(dtype) == "f" and addend is _NOTHING:
            return _Decoding(*inner[:2], (*earlier, (factor, other)), None, False)
        return None

    def _integers(self, expr: Expr) -> tuple[float, float] | None:
        """The range of a value that is a whole number, small enough to be exact as a float."""
        if is_op(expr, "cast") and (ends := self._integers(expr.args[0])):
            if self._fits(ends, str(expr.dtype)):
                return ends
        if isinstance(expr, Const) and isinstance(expr.value, float) and expr.value.is_integer():
            expr = Const(int(expr.value))
        if kind(self.env.symbols.typer(expr)) not in "iu":
            return None
        ends = self.env.symbols.intervals(expr, self.context.constraints)
        return ends if self._fits(ends, self.dtype) else None

    def _fits(self, ends: tuple[float, float], dtype: str) -> bool:
        """Whether both `dtype` and the word's hold all these integers."""
        most = 2 * _UNIT_FLOATS[self.dtype][0]
        holds = dtype in (self.dtype, "float32", "float64", "float")
        if kind(dtype) in "iu":
            holds = contains(integer_range(strong(dtype)), ends)
        return holds and contains((-most, most), ends)

    def _is_exact(self, expr: Expr) -> bool:
        """Whether the word's dtype holds its value."""
        if isinstance(expr, Const):
            return bool(rounded_once(expr.value.real, self.dtype) == expr.value)
        if isinstance(expr, Access) and self.env.buffers[expr.array].dtype == self.dtype:
            return True
        is_rounded = is_op(expr, "cast") and expr.dtype == self.dtype
        return is_rounded or bool(self._integers(expr))


def _unsigned(value: int) -> Const:
    return Const(value, "uint32")


def _on_bits(name: str, word: Expr, operand: int) -> Op:
    return Op(name, (word, _unsigned(operand)), "uint32")


def _mask_of(field: Expr) -> int:
    is_masked = is_op(field, "bitwise_and") and isinstance(field.args[1], Const)
    return affine(field.children[1]).const if is_masked else 0


def _as_float(expr: Expr) -> Expr:
    return Op("cast", (expr,), "float32")
