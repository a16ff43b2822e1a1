"""A kernel's arguments and temporaries."""

from dataclasses import KW_ONLY, dataclass
from math import prod
from typing import ClassVar, Literal, NamedTuple, Self

from kernelgen.ir.affine import Affine, constant
from kernelgen.ir.expr import Rewriter
from kernelgen.ir.records import replace

Space = Literal["private", "local", "global"]

SPACES: tuple[Space, ...] = ("private", "local", "global")
BANK_BYTES = 128
"""Local memory's banks repeat after this many."""


class Swizzle(NamedTuple):
    """Rows are cut into panels, which lie one after another. In each, chunks trade places."""

    width: int
    """Of a panel, in elements."""
    chunk: int
    rows_alike: int
    """So many rows in a run have the same pattern, since together they fill the banks once."""


class Pipeline(NamedTuple):
    """A staged temporary is filled for a later iteration of its loop."""

    via: Literal["registers", "async", "tma"]
    stages: int
    ahead: int


@dataclass(frozen=True)
class Variable:
    """A name with a dtype, and the layout of its elements. A scalar has the shape ()."""

    kind: ClassVar[str]
    """What messages call it."""
    name: str
    dtype: str | None = None
    shape: tuple[Affine, ...] = ()
    _: KW_ONLY
    order: tuple[int, ...] | None = None
    """The axes from the slowest in memory to the fastest; row-major if None."""
    padding: tuple[int, ...] | None = None
    """Unused elements at the end of each axis."""
    strides: tuple[Affine, ...] | None = None
    """In elements. They override `order` and `padding`."""
    swizzle: Swizzle | None = None
    """It applies to the two fastest axes, in local memory."""

    @property
    def label(self) -> str:
        """What the user calls it."""
        return self.name

    @property
    def axis_order(self) -> tuple[int, ...]:
        return self.order or tuple(range(len(self.shape)))

    @property
    def padded_shape(self) -> tuple[Affine, ...]:
        if self.padding is None and self.swizzle is None:
            return self.shape
        pads = self.padding or (0,) * len(self.shape)
        shape = [extent + pad for extent, pad in zip(self.shape, pads, strict=True)]
        if self.swizzle:
            for axis, multiple in zip(self.axis_order[-2:], (8, self.swizzle.width), strict=True):
                shape[axis] = (shape[axis] + multiple - 1) // multiple * multiple
        return tuple(shape)

    @property
    def element_strides(self) -> tuple[Affine, ...]:
        if self.strides is not None:
            return self.strides
        strides = [constant(1)] * len(self.shape)
        step = constant(1)
        for axis in reversed(self.axis_order):
            strides[axis], step = step, step * self.padded_shape[axis]
        return tuple(strides)

    @property
    def element_count(self) -> Affine:
        """The elements that it occupies, padding included."""
        return prod(self.padded_shape, start=constant(1))

    def with_leading_axes(self, extents: tuple[Affine, ...]) -> Self:
        added = len(extents)
        return replace(
            self,
            shape=extents + self.shape,
            order=self.order and (*range(added), *(axis + added for axis in self.order)),
            padding=self.padding and (0,) * added + self.padding,
        )

    def rewritten(self, rewrite: Rewriter) -> Self:
        if not self.shape:
            return self
        return replace(
            self,
            shape=tuple(extent.rewritten(rewrite) for extent in self.shape),
            strides=self.strides and tuple(stride.rewritten(rewrite) for stride in self.strides),
        )


@dataclass(frozen=True)
class ArrayArgument(Variable):
    kind = "array"


@dataclass(frozen=True)
class Derivative(ArrayArgument):
    """A gradient or a tangent. Unlike another array, it may not truncate what is stored in it."""


@dataclass(frozen=True)
class AssumedFloat(ArrayArgument):
    """An array that had no dtype when a derivative was taken through what is stored in it."""


@dataclass(frozen=True)
class ValueArgument(Variable):
    """A scalar argument that is data."""

    kind = "value"


@dataclass(frozen=True)
class Size(Variable):
    """An integer argument that domains, shapes and subscripts may use."""

    kind = "size"


@dataclass(frozen=True, kw_only=True)
class OpenExtent(Size):
    """The length of an array's axis, where no size of the user's gives it."""

    axis_of: tuple[str, int]
    at_least: Affine | None = None
    """The least length that holds the accesses, if known."""

    def rewritten(self, rewrite: Rewriter) -> Self:
        return replace(self, at_least=self.at_least and self.at_least.rewritten(rewrite))


@dataclass(frozen=True, kw_only=True)
class Temporary(Variable):
    kind = "temporary"
    space: Space | None = None
    """None leaves it to lowering."""


@dataclass(frozen=True, kw_only=True)
class UserTemporary(Temporary):
    """A temporary of the source."""

    stands_for: str | None = None
    """The name in the text, where separate uses of one name became separate temporaries."""

    @property
    def label(self) -> str:
        return self.stands_for or self.name


@dataclass(frozen=True, kw_only=True)
class Generated(Temporary):
    """A temporary that only the schedule has."""

    typed_like: str | None = None
    """The variable whose dtype it shares. Without one, it has the type of what it is given."""


@dataclass(frozen=True)
class Control(Generated):
    """A loop's bound or a block's condition, which is read from data once."""


@dataclass(frozen=True, kw_only=True)
class Accumulator(Generated):
    """The result of a reduction: a start, updates in any order, and then reads."""

    part_of: str | None = None
    """For a partial result, the accumulator that it is combined into."""


@dataclass(frozen=True)
class Subtotal(Accumulator):
    """What a loop's atomic updates of one element come to. It is typed like that element."""


@dataclass(frozen=True, kw_only=True)
class Staged(Generated):
    """A tile of prefetched, precomputed or buffered values."""

    pipeline: Pipeline | None = None


@dataclass(frozen=True)
class ScanTotal(Generated):
    """Running or partial totals of a scan."""
