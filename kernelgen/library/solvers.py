"""Iterative solvers for sparse systems. The whole iteration is one kernel."""

from typing import Any, NamedTuple

import numpy as np

import kernelgen.api as kg
from kernelgen.library.entries import Entry, Job, box, recipe
from kernelgen.library.operands import (
    Array,
    common_dtype,
    device_for,
    dtype_of,
    on_host,
    operand,
    real_number,
    whole_number,
)
from kernelgen.library.sparse import ROW_ENTRIES, CsrMatrix, csr_arguments

# Each method solves `a @ d = r`. It updates `r` by a recurrence, with its squared norm in `error`.
_JACOBI = """
    for i
      diagonal[i] = sum(k, where(indices[k] == i, entry(k), 0))
    end
    while error > goal and rounds < most
      for i
        p[i] = r[i] / diagonal[i]
        d[i] = d[i] + p[i]
      end
      for i
        r[i] = r[i] - sum(k, entry(k) * p[indices[k]])
      end
      error = sum(j, r[j] * r[j])
      rounds = rounds + 1
    end
"""
_CG = """
    for i
      p[i] = r[i]
    end
    while error > goal and rounds < most
      for i
        q[i] = sum(k, entry(k) * p[indices[k]])
      end
      step = error / sum(j, p[j] * q[j])
      for i
        d[i] = d[i] + step * p[i]
        r[i] = r[i] - step * q[i]
      end
      previous = error
      error = sum(j, r[j] * r[j])
      for i
        p[i] = r[i] + error / previous * p[i]
      end
      rounds = rounds + 1
    end
"""
_METHODS = {"jacobi": (_JACOBI, "r,d,p,diagonal"), "cg": (_CG, "r,d,p,q")}

# The terms of `b - a @ x` cancel, so the rounding errors of their sum are kept in `lost`. In
# float32, `head` also cuts each factor in two, and the product of two heads is exact.
_TRUE_RESIDUAL = """
    for i
      rest = {dtype}(b[i])
      lost = {dtype}(0)
      for k
        factor = x[indices[k]]
        term = head(entry(k)) * head(factor)
        tails = (entry(k) - head(entry(k))) * head(factor) + entry(k) * (factor - head(factor))
        after = rest - term
        change = after - rest
        lost = lost + (((rest - (after - change)) - (term + change)) - tails)
        rest = after
      end
      r[i] = rest + lost
    end
    r_scale = max(max(j, abs(r[j])), {tiny})
    error = sum(j, (r[j] / r_scale)**2)
    residual = where(error == 0, 0, r_scale / b_scale * sqrt(error / b_squares))
"""

# A recurrence drifts away from the true residual, so the method is restarted from that for as long
# as this helps. It sees a right-hand side of about 1, whose squares neither vanish nor overflow.
_REFINEMENT = """
    entry(at) := {dtype}(data[at])
    head(value) := {head}
    b_scale = max(max(j, abs({dtype}(b[j]))), {tiny})
    b_squares = sum(j, ({dtype}(b[j]) / b_scale)**2)
    for i
      x[i] = where(b_squares == 0, 0, start[i])
    end
    {true_residual}
    <int64> rounds = 0
    improves = True
    while residual > rtol and improves and rounds < most
      reduction = max(min(rtol / residual, where(rounds == 0, 0.5, 0.1)), {epsilon})
      goal = error * reduction**2
      for i
        r[i] = r[i] / r_scale
        d[i] = 0
      end
      {method}
      for i
        x[i] = x[i] + r_scale * d[i]
      end
      before = residual
      {true_residual}
      improves = residual < 0.9 * before
    end
    iterations[()] = rounds
    reached[()] = residual
"""


class Solution(NamedTuple):
    x: Array
    iterations: int
    residual: float
    """The norm of `b - a @ x` over that of `b`."""


class ConvergenceError(kg.KernelgenError):
    """The iteration stopped short of its tolerance. `solution` is where it got to."""

    def __init__(self, message: str, solution: Solution | None = None) -> None:
        super().__init__(message)
        self.solution = solution


@recipe
def solver_kernel(name: str, matrix_dtypes: tuple[str, ...], dtype: str) -> kg.Kernel:
    method, vectors = _METHODS[name]
    limits = np.finfo(dtype)
    constants = {"dtype": dtype, "tiny": float(limits.tiny), "epsilon": float(limits.eps)}
    text = _REFINEMENT.format(
        head="tf32(value)" if dtype == "float32" else "value",
        true_residual=_TRUE_RESIDUAL.format(**constants),
        method=method,
        **constants,
    )
    return kg.make_kernel(
        [box(i="m"), box(j="m"), ROW_ENTRIES],
        text,
        [
            *csr_arguments(matrix_dtypes),
            kg.GlobalArg("b,start", shape="m"),
            kg.GlobalArg("x", dtype, "m"),
            kg.GlobalArg("iterations", "int64", ()),
            kg.GlobalArg("reached", dtype, ()),
            kg.ValueArg("rtol", dtype),
            kg.ValueArg("most", "int64"),
            kg.TemporaryVariable(vectors, dtype, "m"),
        ],
        name=name,
    )


def _solve(method: str, a: Any, b: Array, x0: Array, rtol: float, maxiter: Any, device: Any) -> Job:
    matrix, b = CsrMatrix.of(a), operand(b, "b", 1)
    (m,) = b.shape
    dtype = common_dtype(dtype_of(matrix.data), dtype_of(b), "float32")
    if dtype not in ("float32", "float64"):
        raise kg.DTypeError(f"{method} solves real systems, not {dtype} ones.")
    start = np.zeros(m, dtype) if x0 is None else operand(x0, "x0", 1)
    if tuple(matrix.shape) != (m, m) or start.shape != (m,):
        raise kg.ArgumentError(
            f"'b' has {m} elements, so 'a' must have shape {(m, m)} and 'x0' {(m,)}, "
            f"not {matrix.shape} and {start.shape}."
        )
    if real_number(rtol, "rtol") < 0:
        raise kg.ArgumentError(f"'rtol' cannot be negative, as {rtol} is.")
    most = max(10 * m, 1000) if maxiter is None else whole_number(maxiter, "maxiter", 0)

    def finish(result: Any) -> Solution:
        residual = on_host(result.reached)[()]
        solution = Solution(result.x, int(on_host(result.iterations)), float(residual))
        if np.isfinite(residual) and residual <= float(rtol):
            return solution
        need = "diagonally dominant" if method == "jacobi" else "symmetric positive definite"
        if solution.iterations == most:
            cure = f"Raise maxiter, or check that the matrix is {need}."
        elif np.isfinite(residual):
            cure = f"If the matrix is {need}, {dtype} can come no closer; raise rtol."
        else:
            cure = f"Check that the data are finite, and that the matrix is {need}."
        raise ConvergenceError(
            f"{method} did not converge: after {solution.iterations} iterations the relative "
            f"residual is {solution.residual:.3g}, not {rtol:g}. {cure}",
            solution,
        )

    arguments = {**matrix.arrays, "b": b, "start": start, "rtol": float(rtol), "most": most}
    device = device_for(device, *arguments.values())
    return Job(solver_kernel(method, matrix.dtypes, dtype), arguments, device, finish)


@Entry
def jacobi(
    a: Any,
    b: Array,
    x0: Array = None,
    rtol: float = 1e-5,
    maxiter: int | None = None,
    device: Any = None,
) -> Job:
    """Solve `a @ x = b` by Jacobi's method, until the residual is at most `rtol` times `b`."""
    return _solve("jacobi", a, b, x0, rtol, maxiter, device)


@Entry
def cg(
    a: Any,
    b: Array,
    x0: Array = None,
    rtol: float = 1e-5,
    maxiter: int | None = None,
    device: Any = None,
) -> Job:
    """Solve `a @ x = b` by conjugate gradients, until the residual is at most `rtol` times `b`."""
    return _solve("cg", a, b, x0, rtol, maxiter, device)
