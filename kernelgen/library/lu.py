"""LU factorisation with partial pivoting, in scipy's convention, and solving with the factors."""

from math import prod
from typing import Any

import numpy as np

import kernelgen.api as kg
from kernelgen.library.entries import Entry, Job, box, recipe
from kernelgen.library.operands import (
    Array,
    common_dtype,
    device_for,
    dtype_among,
    dtype_of,
    job_for,
    on_host,
    operand,
    reshaped,
)

_DTYPES = ("float32", "float64")
_SMALL = 32
"""A matrix up to this size is factored whole."""
_PANEL = 32
_LARGE, _FEW = 512, 4
"""For so few matrices of this size, a CUDA graph with a launch for each column beats one block."""


class SingularMatrixError(kg.KernelgenError, np.linalg.LinAlgError):
    """A pivot is exactly zero."""


def _declarations(dtype: str) -> list[Any]:
    return [
        kg.GlobalArg("a,lu", dtype, "count, n, n"),
        kg.GlobalArg("piv", "int32", "count, n"),
        kg.GlobalArg("zero_pivots", "int32", 1),
    ]


@recipe
def small_lu(dtype: str, n: int) -> kg.Kernel:
    knl = kg.make_kernel(
        [box(b="count"), box(k="n"), box(u="n", v="n"), "{[r]: k<=r<n}", "{[i,j]: k<i,j<n}"],
        """
        for b
          work[u,v] = a[b,u,v]
          for k
            p = argmax(r, abs(work[r,k]))
            piv[b,k] = p
            for v
              held = work[p,v]
              work[p,v] = work[k,v]
              work[k,v] = held
            end
            if work[k,k] == 0
              zero_pivots[0] = zero_pivots[0] + 1 {atomic}
            end
            for i
              factor = where(work[k,k] == 0, 0, work[i,k] / work[k,k])
              work[i,k] = factor
              work[i,j] = work[i,j] - factor*work[k,j]
            end
          end
          lu[b,u,v] = work[u,v]
        end
        """,
        [*_declarations(dtype), kg.TemporaryVariable("work", dtype, "n, n")],
        name="lu_factor",
    )
    return kg.fix_parameters(knl, n=n)


# Right-looking over panels of columns, and in Crout's order within a panel. The panel is factored
# in a transposed copy, where its columns are contiguous.
_BLOCKED = f"""
    for b
      lu[b,u,v] = a[b,u,v]
      for s
        first = {_PANEL}*s
        after = {_PANEL}*s + {_PANEL}
        panel[c_copy,r_copy] = lu[b, r_copy, first+c_copy]
        for d
          panel[d,r] = panel[d,r] - sum(t, panel[t,r] * panel[d, first+t])
          p = argmax(r, abs(panel[d,r]))
          piv[b, first+d] = p
          for c
            held = panel[c,p]
            panel[c,p] = panel[c, first+d]
            panel[c, first+d] = held
          end
          for c
            if c > d
              panel[c, first+d] -= sum(t, panel[t, first+d] * panel[c, first+t])
            end
          end
          pivot = panel[d, first+d]
          if pivot == 0
            zero_pivots[0] = zero_pivots[0] + 1 {{atomic}}
          end
          for r
            if r > first + d
              panel[d,r] = panel[d,r] / where(pivot == 0, 1, pivot)
            end
          end
        end
        lu[b, r_copy, first+c_copy] = panel[c_copy,r_copy]
        for d
          row = piv[b, first+d]
          for left
            on_left = lu[b,row,left]
            lu[b,row,left] = lu[b, first+d, left]
            lu[b, first+d, left] = on_left
          end
          for right
            on_right = lu[b,row,right]
            lu[b,row,right] = lu[b, first+d, right]
            lu[b, first+d, right] = on_right
          end
        end
        for right, e
          lu[b, first+e, right] -= sum(f, panel[f, first+e] * lu[b, first+f, right]) {{id=solve}}
        end
        lu[b, after+i, after+j] -= sum(k, lu[b, after+i, first+k] * lu[b, first+k, after+j])
      end
    end
"""


@recipe
def blocked_lu(dtype: str) -> kg.Kernel:
    first, after = f"{_PANEL}*s", f"({_PANEL}*s + {_PANEL})"
    domains = [
        *(box(b="count"), box(u="n", v="n"), box(k=_PANEL), box(e=_PANEL)),
        f"{{[s]: 0 <= {first} < n}}",
        *(f"{{[{x}]: 0 <= {x} < {_PANEL} and {first} + {x} < n}}" for x in ("d", "c", "c_copy")),
        f"{{[r_copy]: {first} <= r_copy < n}}",
        f"{{[r]: {first} + d <= r < n}}",
        f"{{[right]: {after} <= right < n}}",
        *(box(left=first), box(t="d"), box(f="e"), box(i=f"n - {after}", j=f"n - {after}")),
    ]
    panel = kg.TemporaryVariable("panel", dtype, (_PANEL, "n"))
    return kg.make_kernel(domains, _BLOCKED, [*_declarations(dtype), panel], name="lu_factor")


# For a whole GPU. A column's step is one pass over a transposed panel, from one copy to the other.
# The other columns then take the panel's exchanges of rows all at once.
_WIDE = """
    for b
      lu[b,u,v] = a[b,u,v]
      for s
        panel[0,c,r] = lu[b, FIRST+r, FIRST+c]
        for d
          p = argmax(later, abs(panel[d%2,d,later]))
          piv[b, FIRST+d] = FIRST + p
          pivot = panel[d%2,d,p]
          for c, r
            top = panel[d%2,c,p]
            own = panel[d%2,c,r]
            displaced = panel[d%2,c,d]
            own_lead = panel[d%2,d,r]
            displaced_lead = panel[d%2,d,d]
            old = where(r == d, top, where(r == p, displaced, own))
            factor = where(r == p, displaced_lead, own_lead) / where(pivot == 0, 1, pivot)
            updated = old - factor*top
            panel[(d+1)%2,c,r] = where(r <= d or c < d, old, where(c == d, factor, updated))
          end
          if pivot == 0
            zero_pivots[0] = zero_pivots[0] + 1 {atomic}
          end
        end
        for side, c
          row = where(side == 0, piv[b, FIRST+c], FIRST+c)
          for back
            step = min(FIRST + WIDTH, n) - 1 - back
            other = piv[b, step]
            row = where(row == step, other, where(row == other, step, row))
          end
          origin[side,c] = row
        end
        moved[side,c,v] = lu[b, origin[side,c], v]
        for v, c
          lu[b, piv[b, FIRST+c], v] = moved[0,c,v]
        end
        for c, v
          lu[b, FIRST+c, v] = moved[1,c,v]
        end
        lu[b, FIRST+r, FIRST+c] = panel[min(WIDTH, n - FIRST)%2, c, r]
        for half
          lu[b, HALF+e, right] -= sum(g, lu[b, HALF+e, FIRST+g] * lu[b, FIRST+g, right])
          for right, e
            lu[b, HALF+e, right] -= sum(f, lu[b, HALF+e, HALF+f] * lu[b, HALF+f, right])
          end
        end
        lu[b, AFTER+i, AFTER+j] -= sum(k, lu[b, AFTER+i, FIRST+k] * lu[b, FIRST+k, AFTER+j])
      end
    end
"""


@recipe
def wide_lu(dtype: str, width: int = 2 * _PANEL) -> kg.Kernel:
    first, after = f"{width}*s", f"({width}*s + {width})"
    domains = [
        *(box(b="count"), box(u="n"), box(v="n"), box(k=width), box(e=_PANEL), box(f="e")),
        *(box(side=2), box(half=width // _PANEL), box(g=f"{_PANEL}*half")),
        f"{{[s]: 0 <= {first} < n}}",
        *(f"{{[{x}]: 0 <= {x} < {width} and {first} + {x} < n}}" for x in ("d", "c", "back")),
        box(r=f"n - {first}"),
        f"{{[later]: d <= later < n - {first}}}",
        f"{{[right]: {after} <= right < n}}",
        box(i=f"n - {after}", j=f"n - {after}"),
    ]
    text = _WIDE.replace("HALF", f"FIRST+{_PANEL}*half").replace("WIDTH", str(width))
    temporaries = [
        kg.TemporaryVariable("panel", dtype, (2, width, "n")),
        kg.TemporaryVariable("moved", dtype, (2, width, "n")),
        kg.TemporaryVariable("origin", "int32", (2, width)),
    ]
    text = text.replace("FIRST", first).replace("AFTER", after)
    return kg.make_kernel(domains, text, [*_declarations(dtype), *temporaries], name="lu_factor")


def _square(given: Any, name: str) -> tuple[Array, tuple[int, ...], int]:
    """The matrices along one batch axis, the shape of the batch, and their size."""
    a = operand(given, name, least_ndim=2)
    if isinstance(a, np.ndarray) and a.dtype.kind in "biu":
        a = a.astype(np.float64)
    dtype_among(a, name, _DTYPES)
    *batch, rows, n = a.shape
    if rows != n:
        raise kg.ArgumentError(f"'{name}' has shape {a.shape}, but must be square.")
    return reshaped(a, (prod(batch), n, n)), tuple(batch), n


@Entry
def lu_factor(a: Array, check_singular: bool = True, device: Any = None) -> Job:
    """`(lu, piv)` as from `scipy.linalg.lu_factor`, for a square matrix or a stack of them.

    A zero pivot raises `SingularMatrixError`. Finding that out waits for the device;
    `check_singular=False` returns at once, and leaves the zero on the diagonal.
    """
    a, batch, n = _square(a, "a")

    def finish(result: Any) -> tuple[Array, Array]:
        lu = reshaped(result.lu, (*batch, n, n))
        if check_singular and on_host(result.zero_pivots)[0]:
            *which, column = np.argwhere(on_host(lu).diagonal(0, -2, -1) == 0)[0].tolist()
            matrix = f"the matrix a{which}" if which else "the matrix"
            raise SingularMatrixError(f"{matrix} is singular: the pivot of column {column} is 0.")
        return lu, reshaped(result.piv, (*batch, n))

    device = device_for(device, a)
    if 1 < n <= _SMALL:
        knl = small_lu(dtype_of(a), n)
    elif n >= _LARGE and prod(batch) <= _FEW and kg.device_info(device).id.startswith("cuda"):
        knl = wide_lu(dtype_of(a))
    else:
        knl = blocked_lu(dtype_of(a))
    return Job(knl, {"a": a}, device, finish)


@recipe
def substitution(dtypes: tuple[str, str, str]) -> kg.Kernel:
    """`dtypes` are those of lu, piv and the right-hand sides."""
    return kg.make_kernel(
        [box(b="count", j="sides"), box(u="n"), box(i="n"), box(k="i"), "{[l]: n-i<=l<n}"],
        """
        for b, j
          x[b,u,j] = rhs[b,u,j]
          for i
            held = x[b, piv[b,i], j]
            x[b, piv[b,i], j] = x[b,i,j]
            x[b,i,j] = held
          end
        end
        for b, j, i
          x[b,i,j] = x[b,i,j] - sum(k, lu[b,i,k] * x[b,k,j])
        end
        for b, j, i
          x[b,n-1-i,j] = (x[b,n-1-i,j] - sum(l, lu[b,n-1-i,l] * x[b,l,j])) / lu[b,n-1-i,n-1-i]
        end
        """,
        [
            kg.GlobalArg("lu", dtypes[0], "count, n, n"),
            kg.GlobalArg("piv", dtypes[1], "count, n"),
            kg.GlobalArg("rhs", dtypes[2], "count, n, sides"),
            kg.GlobalArg("x", common_dtype(*dtypes[::2]), "count, n, sides"),
        ],
        name="lu_solve",
    )


@Entry
def lu_solve(
    lu_and_piv: tuple[Array, Array], b: Array, out: Array = None, device: Any = None
) -> Job:
    """The `x` of `a @ x = b`, given `lu_factor(a)`. Each matrix has a vector or a matrix in `b`."""
    if not isinstance(lu_and_piv, tuple | list) or len(lu_and_piv) != 2:
        raise kg.ArgumentError("'lu_and_piv' must be the pair that lu_factor returns.")
    lu, batch, n = _square(lu_and_piv[0], "lu")
    piv, b = operand(lu_and_piv[1], "piv"), operand(b, "b")
    if piv.shape != (*batch, n):
        raise kg.ArgumentError(f"'piv' has shape {piv.shape}, but must have {(*batch, n)}.")
    if piv.shape not in (b.shape, b.shape[:-1]):
        raise kg.ArgumentError(
            f"'b' has shape {b.shape}, but must have {piv.shape} or one axis more."
        )
    view = prod(batch), n, prod(b.shape[piv.ndim :])
    dtypes = dtype_of(lu), dtype_among(piv, "piv", ["int32", "int64"]), dtype_of(b)
    piv, rhs = reshaped(piv, view[:2]), reshaped(b, view)
    return job_for(substitution(dtypes), view, b.shape, out, device, lu=lu, piv=piv, rhs=rhs)
