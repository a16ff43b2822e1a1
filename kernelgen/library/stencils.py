"""One sweep of Jacobi's method on a grid."""

from typing import Any

import kernelgen.api as kg
from kernelgen.ir.dtypes import FLOATS
from kernelgen.library.entries import Entry, Job, box, recipe
from kernelgen.library.operands import Array, dtype_among, job_for, operand


@recipe
def jacobi_step_kernel(dtype: str) -> kg.Kernel:
    return kg.make_kernel(
        box(i="m", j="n"),
        """
        mean(p, q) := (u[p-1,q] + u[p+1,q] + u[p,q-1] + u[p,q+1]) * 0.25
        v[i,j] = where(0 < i < m - 1 and 0 < j < n - 1, mean(i, j), u[i,j])
        """,
        [kg.GlobalArg("u,v", dtype, "m, n")],
        name="jacobi_step",
    )


@Entry
def jacobi_step(u: Array, out: Array = None, device: Any = None) -> Job:
    """The grid `u` with each inner point replaced by the mean of its four neighbours."""
    u = operand(u, "u", 2)
    dtype = dtype_among(u, "u", FLOATS)
    return job_for(jacobi_step_kernel(dtype), u.shape, u.shape, out, device, u=u)
