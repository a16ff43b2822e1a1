"""Tensor maps: the descriptions of arrays that TMA works from."""

import ctypes
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

from kernelgen.ir.evaluate import evaluate
from kernelgen.lower.program import TensorMap
from kernelgen.runtime.cuda_context import bindings, checked

TENSOR_MAP_BYTES = 128


def encoder(each: TensorMap, sizes: Mapping[str, int]) -> Callable[[int], bytes]:
    """A function from the array's address to its map. It needs a current context."""
    size, extents, strides = geometry_of(each, sizes)
    return lru_cache(256)(partial(_encoded, size, extents, strides[1:], each.box, each.swizzle))


def geometry_of(
    each: TensorMap, sizes: Mapping[str, int]
) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    """The size of an element, the extents, and the strides in bytes."""
    size = each.element_bytes
    extents = tuple(evaluate(extent, sizes) for extent in each.extents)
    return size, extents, tuple(size * evaluate(stride, sizes) for stride in each.strides)


@lru_cache(maxsize=1 << 12)
def _encoded(
    size: int,
    extents: tuple[int, ...],
    outer_strides: tuple[int, ...],
    box: tuple[int, ...],
    swizzle: int,
    address: int,
) -> bytes:
    cu = bindings()
    swizzling = f"{swizzle}B" if swizzle else "NONE"
    encoded: Any = checked(
        cu.cuTensorMapEncodeTiled(
            getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * size}"),
            len(extents),
            address,
            [cu.cuuint64_t(extent) for extent in extents],
            # The driver wants an array here even if there is only one axis.
            [cu.cuuint64_t(stride) for stride in outer_strides or (0,)],
            [cu.cuuint32_t(side) for side in box],
            [cu.cuuint32_t(1) for _ in box],
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzling}"),
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return ctypes.string_at(encoded.getPtr(), TENSOR_MAP_BYTES)
