"""Products with a matrix in compressed sparse rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np

import kernelgen.api as kg
from kernelgen.library.entries import Entry, Job, box, recipe
from kernelgen.library.operands import (
    Array,
    common_dtype,
    dtype_among,
    dtype_of,
    job_for,
    on_host,
    operand,
)

ROW_ENTRIES = "{[k]: indptr[i] <= k < indptr[i+1]}"


@dataclass(frozen=True, eq=False)
class CsrMatrix:
    """The arrays of a matrix in scipy's CSR format, on the host or on a device."""

    data: Array
    indices: Array
    indptr: Array
    shape: tuple[int, int]

    @classmethod
    def of(cls, matrix: Any) -> "CsrMatrix":
        """From any of scipy's sparse matrices, or from a dense one. CSR is not copied."""
        if hasattr(matrix, "tocsr"):
            matrix = matrix.tocsr()
        elif not isinstance(matrix, CsrMatrix):
            dense = on_host(operand(matrix, "a", 2))
            rows, columns = np.nonzero(dense)
            starts = np.searchsorted(rows, np.arange(len(dense) + 1))
            matrix = cls(dense[rows, columns], columns, starts, dense.shape)
        if len(matrix.shape) != 2:
            raise kg.ArgumentError(f"'a' has shape {matrix.shape}, but must have 2 axes.")
        parts = (operand(getattr(matrix, part), part, 1) for part in ("data", "indices", "indptr"))
        return cls(next(parts), next(parts), next(parts), matrix.shape)

    def to_device(self, device: Any = None) -> "CsrMatrix":
        """A copy that stays on the device from one call to the next."""
        moved = {name: kg.to_device(array, device) for name, array in self.arrays.items()}
        return CsrMatrix(**moved, shape=self.shape)

    @property
    def arrays(self) -> dict[str, Array]:
        return {"data": self.data, "indices": self.indices, "indptr": self.indptr}

    @property
    def dtypes(self) -> tuple[str, ...]:
        whole = ("int32", "int64")
        indices = dtype_among(self.indices, "indices", whole)
        return dtype_of(self.data), indices, dtype_among(self.indptr, "indptr", whole)


def csr_arguments(dtypes: tuple[str, ...]) -> list[kg.GlobalArg]:
    """The declarations of a matrix with `m` rows."""
    return [
        kg.GlobalArg("data", dtypes[0], "entries"),
        kg.GlobalArg("indices", dtypes[1], "entries"),
        kg.GlobalArg("indptr", dtypes[2], "m + 1"),
    ]


@recipe
def sparse_product_kernel(matrix_dtypes: tuple[str, ...], dtype: str, columns: bool) -> kg.Kernel:
    j, width = (",j", ", l") if columns else ("", "")
    return kg.make_kernel(
        [box(i="m", j="l") if columns else box(i="m"), ROW_ENTRIES],
        f"y[i{j}] = sum(k, data[k] * x[indices[k]{j}])",
        [
            *csr_arguments(matrix_dtypes),
            kg.GlobalArg("x", dtype, f"n{width}"),
            kg.GlobalArg("y", common_dtype(matrix_dtypes[0], dtype), f"m{width}"),
        ],
        name="spmm" if columns else "spmv",
    )


def _product(a: Any, x: Array, out: Array, device: Any) -> Job:
    matrix = CsrMatrix.of(a)
    if matrix.shape[1] != x.shape[0]:
        raise kg.ArgumentError(f"the shapes {matrix.shape} and {x.shape} cannot be multiplied.")
    knl = sparse_product_kernel(matrix.dtypes, dtype_of(x), x.ndim == 2)
    shape = matrix.shape[0], *x.shape[1:]
    return job_for(knl, shape, shape, out, device, **matrix.arrays, x=x, m=int(shape[0]))


@Entry
def spmv(a: Any, x: Array, out: Array = None, device: Any = None) -> Job:
    """`a @ x` for a sparse matrix and a vector."""
    return _product(a, operand(x, "x", 1), out, device)


@Entry
def spmm(a: Any, x: Array, out: Array = None, device: Any = None) -> Job:
    """`a @ x` for a sparse matrix and a dense one."""
    return _product(a, operand(x, "x", 2), out, device)
