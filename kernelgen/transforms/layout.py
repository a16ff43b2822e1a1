"""Where arrays and temporaries lie in memory."""

from dataclasses import replace
from math import lcm
from typing import TypeVar

from kernelgen.analysis.accesses import sites_by_array
from kernelgen.analysis.types import infer_dtypes
from kernelgen.errors import TransformError
from kernelgen.frontend import declarations
from kernelgen.ir.affine import constant, tidy
from kernelgen.ir.dtypes import itemsize
from kernelgen.ir.expr import Access, Const, Expr, Op, access_rewriter
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.unfold import with_rules_expanded
from kernelgen.ir.variable import Generated, OpenExtent, Temporary, Variable
from kernelgen.transforms.expansion import add_storage_axes, storage_axes
from kernelgen.transforms.lookup import (
    Names,
    find_arrays,
    find_inames,
    find_temporaries,
    whole_number,
)

_Part = TypeVar("_Part")


def set_temporary_address_space(
    knl: Kernel, temp_var_names: Names, address_space: str | None
) -> Kernel:
    """Keep temporaries in "private", "local" or "global" memory; None leaves it to kernelgen.

    >>> knl = kg.make_kernel("{[i]: 0<=i<8}", "<> t[i] = x[i]; y[i] = t[i]")
    >>> print(knl)
    kernel kernel(x[8], y[8])
      temporary t[8]
      for i in range(8):
        t[i] = x[i]
        y[i] = t[i]
    >>> print(kg.set_temporary_address_space(knl, "t", "local"))
    kernel kernel(x[8], y[8])
      local t[8]
      for i in range(8):
        t[i] = x[i]
        y[i] = t[i]
    """
    space = declarations.address_space(address_space)
    temporaries = find_temporaries(knl, temp_var_names)
    return knl.with_variables(*(replace(each, space=space) for each in temporaries))


def tag_array_axes(knl: Kernel, ary_names: Names, dim_tags: Names) -> Kernel:
    """Order the axes in memory: "N0" is the fastest, then "N1"; all "c" or all "f" also work.

    For an argument this is the layout that outputs get and that code is generated for first.

    >>> knl = kg.make_kernel("{[i,j]: 0<=i<4 and 0<=j<8}", "y[i,j] = x[i,j]")
    >>> print(knl)
    kernel kernel(x[4, 8], y[4, 8])
      for i in range(4):
        for j in range(8):
          y[i, j] = x[i, j]
    >>> print(kg.tag_array_axes(knl, "y", "N0,N1"))
    kernel kernel(x[4, 8], y[4, 8] strides (1, 4))
      for i in range(4):
        for j in range(8):
          y[i, j] = x[i, j]
    """
    given = dim_tags.split(",") if isinstance(dim_tags, str) else dim_tags
    tags = [str(tag).strip().lower() for tag in given] if isinstance(given, list | tuple) else []
    changed = []
    for array in find_arrays(knl, ary_names):
        axes = range(len(array.shape))
        if set(tags) in ({"c"}, {"f"}) and len(tags) in (1, len(axes)):
            order = tuple(axes if tags[0] == "c" else reversed(axes))
        elif sorted(tags) == sorted(f"n{axis}" for axis in axes):
            order = tuple(sorted(axes, key=lambda axis: -int(tags[axis][1:])))
        else:
            example = ",".join(f"N{axis}" for axis in axes)
            raise TransformError(
                f"'{array.name}' has {len(axes)} axes. Tag them like '{example}', "
                f"not {dim_tags!r:.60}."
            )
        changed.append(replace(array, order=order, strides=None))
    return knl.with_variables(*changed)


def pad_array(knl: Kernel, ary_names: Names, padding: int, axis: int | None = None) -> Kernel:
    """Leave `padding` unused elements after an axis of a temporary, by default its fastest.

    This spreads a column of a local array over the memory banks.

    >>> knl = kg.make_kernel("{[i,j]: 0<=i,j<32}", "<> t[i,j] = x[i,j]; y[i,j] = t[i,j]")
    >>> print(knl)
    kernel kernel(x[32, 32], y[32, 32])
      temporary t[32, 32]
      for i in range(32):
        for j in range(32):
          t[i, j] = x[i, j]
          y[i, j] = t[i, j]
    >>> print(kg.pad_array(knl, "t", 1))
    kernel kernel(x[32, 32], y[32, 32])
      temporary t[32, 32] strides (33, 1)
      for i in range(32):
        for j in range(32):
          t[i, j] = x[i, j]
          y[i, j] = t[i, j]
    """
    changed = []
    for array in find_temporaries(knl, ary_names):
        pads = list(array.padding or (0,) * len(array.shape))
        at = _axis(array, array.axis_order[-1] if axis is None and pads else axis)
        pads[at] = whole_number(padding, "the padding", least=0)
        changed.append(replace(array, padding=tuple(pads)))
    return knl.with_variables(*changed)


def add_padding(knl: Kernel, variable: str, axis: int, align_bytes: int) -> Kernel:
    """Round the stride of an axis up to a multiple of `align_bytes`.

    >>> knl = kg.make_kernel("{[i,j]: 0<=i,j<5}", "y[i,j] = float32(i + j)")
    >>> print(knl)
    kernel kernel(y[5, 5])
      for i in range(5):
        for j in range(5):
          y[i, j] = float32(i + j)
    >>> print(kg.add_padding(knl, "y", 0, 32))
    kernel kernel(y[5, 5] strides (8, 1))
      for i in range(5):
        for j in range(5):
          y[i, j] = float32(i + j)
    """
    changed: list[Variable] = []
    for array in find_arrays(knl, variable):
        order, at = array.axis_order, _axis(array, axis)
        if (dtype := infer_dtypes(knl).get(array.name)) is None:
            raise TransformError(
                f"padding by bytes needs the dtype of '{array.name}'. Give it with add_dtypes."
            )
        step = lcm(whole_number(align_bytes, "align_bytes"), itemsize(dtype)) // itemsize(dtype)
        if at == order[-1]:
            raise TransformError(f"axis {axis} is the fastest of '{array.name}'; pad a slower one.")
        inner, strides = order[order.index(at) + 1], list(array.element_strides)
        if isinstance(array, Temporary) and not strides[at].terms:
            pads = list(array.padding or (0,) * len(order))
            while (strides[inner].const * (array.shape[inner].const + pads[inner])) % step:
                pads[inner] += 1
            changed.append(replace(array, padding=tuple(pads)))
        elif isinstance(array, Generated) and inner == order[-1]:
            shape = list(array.shape)
            shape[inner] = (shape[inner] + step - 1) // step * step
            changed.append(replace(array, shape=tuple(shape)))
        elif isinstance(array, Temporary):
            raise TransformError(f"the temporary '{array.name}' has no fixed shape. Use pad_array.")
        else:
            stride = (strides[at] + step - 1) // step * step
            for slower in reversed(order[: order.index(at) + 1]):
                strides[slower], stride = stride, stride * array.shape[slower]
            changed.append(replace(array, strides=tuple(strides)))
    return knl.with_variables(*changed)


def _axis(array: Variable, axis: object) -> int:
    number = whole_number(axis, f"the axis of '{array.name}'", least=None)
    if not -len(array.shape) <= number < len(array.shape):
        raise TransformError(f"'{array.name}' has {len(array.shape)} axes, so no axis {number}.")
    return number % len(array.shape)


def split_array_axis(
    knl: Kernel, array_names: Names, axis_nr: int, count: int, order: str = "C"
) -> Kernel:
    """Make two axes of one: `a[i]` becomes `a[i//count, i % count]`, or the reverse for order "F".

    An argument is then passed in its new shape.

    >>> knl = kg.make_kernel("{[i]: 0<=i<8}", "y[i] = x[i]")
    >>> print(knl)
    kernel kernel(x[8], y[8])
      for i in range(8):
        y[i] = x[i]
    >>> print(kg.split_array_axis(knl, "x", 0, 4))
    kernel kernel(x[2, 4], y[8])
      for i in range(8):
        y[i] = x[i//4, i % 4]
    """
    length = whole_number(count, "the count")
    if not isinstance(order, str) or order not in ("C", "F"):
        raise TransformError(f"the order must be 'C' or 'F', not {order!r}.")
    for array in find_arrays(knl, array_names):
        knl = _split_axis(knl, array, _axis(array, axis_nr), length, order)
    return knl


def _split_axis(knl: Kernel, array: Variable, axis: int, length: int, order: str) -> Kernel:
    def in_order(outer: _Part, inner: _Part) -> tuple[_Part, _Part]:
        return (outer, inner) if order == "C" else (inner, outer)

    def split(access: Access, index: tuple[Expr, ...]) -> Access:
        # The source lacks the leading axes that privatising a temporary has added.
        if (at := axis - len(array.shape) + len(index)) >= 0:
            form = index[at], Const(length)
            parts = in_order(tidy(Op("floor_divide", form)), tidy(Op("remainder", form)))
            index = (*index[:at], *parts, *index[at + 1 :])
        return Access(access.array, index, access.key)

    if any(name in knl.open_extents for name in array.shape[axis].names):
        raise TransformError(
            f"axis {axis} of '{array.name}' has no known extent. Declare its shape."
        )
    extents = in_order((array.shape[axis] + length - 1) // length, constant(length))
    shape = (*array.shape[:axis], *extents, *array.shape[axis + 1 :])
    axes = [old + 1 if old > axis else old for old in array.axis_order]
    axes.insert(axes.index(axis) + 1, axis + 1)
    later = with_later_axes(knl, array.name, axis + 1)
    knl = knl.rewritten(access_rewriter([array.name], split))
    for declared in knl.source.temporaries:
        at = axis - len(array.shape) + len(declared.shape)
        if declared.name == array.name and at >= 0:
            declared_shape = (*declared.shape[:at], *extents, *declared.shape[at + 1 :])
            knl = knl.with_declarations(replace(declared, shape=declared_shape, order=None))
    array = replace(array, shape=shape, order=tuple(axes), padding=None, strides=None)
    return knl.with_variables(array, *later)


def with_later_axes(knl: Kernel, array: str, axis: int) -> list[OpenExtent]:
    """The array's open extents from `axis` on, once a new axis has been put before them."""
    moved = (v for v in knl.open_extents.values() if v.axis_of[0] == array and v.axis_of[1] >= axis)
    return [replace(size, axis_of=(array, size.axis_of[1] + 1)) for size in moved]


def privatize_temporaries_with_inames(
    knl: Kernel, privatizing_inames: Names, only_var_names: Names | None = None
) -> Kernel:
    """Give temporaries a cell for each iteration of these loops, which can then be cut or moved.

    >>> knl = kg.make_kernel("{[i]: 0<=i<8}", "<> t = 2*x[i]; y[i] = t")
    >>> print(knl)
    kernel kernel(x[8], y[8])
      for i in range(8):
        t = 2*x[i]
        y[i] = t
    >>> print(kg.privatize_temporaries_with_inames(knl, "i"))
    kernel kernel(x[8], y[8])
      temporary t[8]
      for i in range(8):
        t[i] = 2*x[i]
        y[i] = t[i]
    """
    knl, inames = find_inames(knl, privatizing_inames)
    chosen = knl.temporaries if only_var_names is None else find_temporaries(knl, only_var_names)
    knl = with_rules_expanded(knl)
    sites = sites_by_array(knl.statements)
    axes = {
        t.name: storage_axes(knl, sites[t.name], set(inames))
        for t in chosen
        if not isinstance(t, Generated)
    }
    if not any(axes.values()):
        raise TransformError(f"no temporary has a value for each iteration of {', '.join(inames)}.")
    return add_storage_axes(knl, axes)
