"""loopy's declarations of arrays in native terms: their shapes, offsets and layouts."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from numbers import Integral
from typing import Any

import numpy as np

from kernelgen.analysis.accesses import sites_of
from kernelgen.analysis.ranges import implies
from kernelgen.analysis.shapes import least_extent
from kernelgen.compat.declarations import (
    Array,
    Declaration,
    GlobalArg,
    TemporaryVariable,
    auto,
    extents_of,
    is_read_only,
    space_name,
)
from kernelgen.compat.description import Description
from kernelgen.compat.errors import LoopyError
from kernelgen.frontend import declarations as native
from kernelgen.frontend.pending import SLICE
from kernelgen.ir.affine import Affine, constant, variable
from kernelgen.ir.expr import Access, Const, Expr, Op, access_rewriter, is_op
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.variable import OpenExtent
from kernelgen.transforms.layout import tag_array_axes
from kernelgen.transforms.lookup import find_arrays


def tables(description: Description) -> dict[str, Any]:
    """The values of the temporaries that have initializers. They are passed like arguments."""
    return {
        name: np.asarray(each.initializer, each.dtype)
        for name, each in description.declared.items()
        if isinstance(each, TemporaryVariable) and each.initializer is not None
    }


def native_declarations(description: Description) -> dict[str, native.Declared | None]:
    items: dict[str, Any] = {n: each and _native(each) for n, each in description.declared.items()}
    for name in description.writers:
        if is_read_only(description.declared.get(name)):
            raise LoopyError(f"'{name}' is declared as one that is only read, but is assigned.")
    for name, table in tables(description).items():
        items[name] = native.GlobalArg(name, table.dtype, table.shape)
    return {name: item and native.checked_declaration(name, item) for name, item in items.items()}


def sizes_in_shapes(description: Description) -> dict[str, frozenset[str]]:
    """For each declared variable, those in its shape and its strides."""
    declared = native_declarations(description)
    return {name: frozenset(each.sizes) for name, each in declared.items() if each}


def _native(declared: Declaration) -> Any:
    if not isinstance(declared, Array):
        return native.ValueArg(declared.name, declared.dtype)
    name, dtype, shape = declared.name, declared.dtype, extents_of(declared.shape)
    if isinstance(declared, TemporaryVariable):
        if declared.offset not in (0, None, auto) or any(np.ravel(declared.base_indices or 0)):
            raise LoopyError(f"the temporary '{name}' starts at 0. Add its offset to subscripts.")
        space = space_name(declared.address_space)
        return native.TemporaryVariable(name, dtype, shape, address_space=space)
    strides = extents_of(declared.strides)
    is_open = None in (strides or ())
    return native.GlobalArg(name, dtype, shape, strides=None if is_open else strides)


def fixed_offsets(description: Description) -> dict[str, Const]:
    """With `offset=auto`, as with none, a call takes the offset that the array has."""
    offsets = {}
    for name, each in description.declared.items():
        if isinstance(each, GlobalArg) and each.offset not in (0, None, auto):
            is_plain = not (each.strides or each.dim_tags or each.order == "F")
            is_row_major = is_plain and description.default_order == "C"
            if not (isinstance(each.offset, Integral) and is_row_major):
                raise LoopyError(
                    f"'{name}' has the offset {each.offset}. That must be a number, for an array "
                    "in C's layout. Declare offset=lp.auto, and pass a view that starts there."
                )
            offsets[name] = Const(int(each.offset))
    return offsets


def with_offsets(description: Description) -> Description:
    """Each fixed offset is added to the last subscript, which has to stay inside its axis."""
    offsets = fixed_offsets(description)

    def shifted(access: Access, index: tuple[Expr, ...]) -> Expr:
        if not index or is_op(index[-1], SLICE):
            raise LoopyError(f"'{access.array}' has an offset, so it can only be subscripted.")
        return Access(access.array, (*index[:-1], Op("add", (index[-1], offsets[access.array]))))

    return description.rewritten(access_rewriter(offsets, shifted)) if offsets else description


def with_layouts(knl: Kernel, description: Description) -> Kernel:
    for name, declared in description.declared.items():
        if isinstance(declared, GlobalArg):
            knl = _with_open_axes(knl, declared)
        if isinstance(declared, Array) and declared.dim_tags:
            knl = with_axes_tagged(knl, name, declared.dim_tags)
        elif isinstance(declared, TemporaryVariable) and declared.strides:
            strides = extents_of(declared.strides) or ()
            knl = with_axes_tagged(knl, name, [f"stride:{each or 'auto'}" for each in strides])
    for array in (each for each in knl.variables if len(each.shape) > 1):
        declared = description.declared.get(array.label)
        order = getattr(declared, "order", None) or description.default_order
        if order == "F" and array.strides is None and not getattr(declared, "dim_tags", None):
            knl = with_axes_tagged(knl, array.name, ["f"] * len(array.shape))
    return _with_room_assumed(knl, description)


def _with_open_axes(knl: Kernel, declared: GlobalArg) -> Kernel:
    """An axis that has None for its extent may be longer than its accesses need."""
    array = knl.named[declared.name]
    given = (None,) * len(array.shape) if declared.shape is None else declared.shape
    for axis, extent in enumerate(array.shape if isinstance(given, tuple | list) else ()):
        if given[axis] is None and extent.names.isdisjoint(knl.open_extents):
            name = knl.namer().name(f"{array.name}_shape_{axis}")
            shape = (*array.shape[:axis], variable(name), *array.shape[axis + 1 :])
            array = replace(array, shape=shape)
            size = OpenExtent(name, axis_of=(array.name, axis), at_least=extent)
            knl = knl.with_variables(array, size)
    return knl


def _with_room_assumed(knl: Kernel, description: Description) -> Kernel:
    """loopy trusts an extent that no domain mentions to suffice. Here each call checks it."""
    free = knl.sizes.difference(knl.open_extents, description.parameters(description.home))
    axes = [
        (array.name, axis, extent)
        for array in knl.args
        if array.name in description.declared
        for axis, extent in enumerate(array.shape)
        if extent.names & free
    ]
    sites = sites_of(knl) if axes else {}
    for name, axis, extent in axes:
        needed = least_extent(sites.get(name, []), axis, knl.facts, knl.sizes)[0]
        if needed is not None and not implies(knl.facts, extent - needed):
            knl = knl.with_assumptions(Op("greater_equal", (extent.expr, needed.expr)))
    return knl


def axis_tags(dim_tags: Any) -> list[str]:
    tags = dim_tags.split(",") if isinstance(dim_tags, str) else dim_tags
    return [str(tag).strip() for tag in tags]


def separate_axes(dim_tags: Any) -> tuple[int, ...]:
    return tuple(axis for axis, tag in enumerate(axis_tags(dim_tags)) if tag == "sep")


def with_axes_tagged(knl: Kernel, ary_names: Any, dim_tags: Any) -> Kernel:
    """A `vec` axis is the fastest and a `sep` axis the slowest. Vectors come from `vec` loops."""
    tags = axis_tags(dim_tags)
    if not all(tag.startswith("stride:") for tag in tags):
        return tag_array_axes(knl, ary_names, _nesting(tags))
    for array in find_arrays(knl, ary_names):
        if len(tags) != len(array.shape):
            raise LoopyError(f"'{array.name}' has {len(array.shape)} axes, not {len(tags)}.")
        # Open strides need no declaration: each call is specialised to the ones that it has.
        if "stride:auto" not in tags:
            texts = (tag.removeprefix("stride:") for tag in tags)
            strides = tuple(native.index_form(text, "a stride") for text in texts)
            if array.kind == "temporary" and not _keeps_apart(strides, array.shape, knl):
                raise LoopyError(f"the strides of '{array.label}' may give two elements one place.")
            knl = knl.with_variables(replace(array, strides=strides))
    return knl


def _keeps_apart(strides: Sequence[Affine], shape: Sequence[Affine], knl: Kernel) -> bool:
    """Whether each stride passes over all of the axis that has the next smaller one."""
    axes = [(step, n) for step, n in zip(strides, shape, strict=True) if n != constant(1)]
    axes.sort(key=lambda axis: (axis[0].expr.size, axis[0].const))
    nested = pairwise([(constant(1), constant(1)), *axes])
    return all(implies(knl.facts, step - inner * n) for (inner, n), (step, _) in nested)


def _nesting(tags: list[str]) -> list[str]:
    plain = [axis for axis, tag in enumerate(tags) if tag not in ("vec", "sep")]
    kinds = {tags[axis].lower() for axis in plain}
    if kinds <= {"c"} or kinds == {"f"}:
        fastest_first = plain if kinds == {"f"} else plain[::-1]
    elif all(re.fullmatch(r"n\d+", kind) for kind in kinds) and len(plain) < len(tags):
        fastest_first = sorted(plain, key=lambda axis: int(tags[axis][1:]))
    else:
        return tags
    vectors, separate = ([a for a, tag in enumerate(tags) if tag == t] for t in ("vec", "sep"))
    order = [*vectors, *fastest_first, *reversed(separate)]
    return [f"N{order.index(axis)}" for axis in range(len(tags))]
