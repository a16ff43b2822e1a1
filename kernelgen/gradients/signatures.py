"""The names and dtypes of a derivative's arguments."""

from collections.abc import Sequence
from itertools import count

from kernelgen.analysis.types import infer_dtypes
from kernelgen.errors import TransformError
from kernelgen.ir.dtypes import kind
from kernelgen.ir.expr import Access, Expr, Op
from kernelgen.ir.kernel import Kernel
from kernelgen.transforms.lookup import Names, find_variables


def find_inputs(knl: Kernel, wrt: Names) -> list[str]:
    if not (inputs := find_variables(knl, wrt, ("array", "value"), "argument")):
        raise TransformError("`wrt` must name at least one input.")
    return [each.name for each in inputs]


def derivative_names(knl: Kernel, names: Sequence[str]) -> dict[str, str]:
    """`d_<name>` for each. If the kernel has one of those, `d2_<name>` for each, and so on."""
    taken = knl.namer().taken
    prefixes = (f"d{order}_" if order > 1 else "d_" for order in count(1))
    prefix = next(p for p in prefixes if taken.isdisjoint(p + name for name in names))
    return {name: prefix + name for name in names}


def dual(value: Expr, like: Access, dtype: str | None) -> Expr:
    """Converts between a gradient by `like` as torch has it, and as the chain rule passes it on.

    The chain rule has the conjugate. For a real variable, it leaves the imaginary part undefined.
    """
    if dtype is None:
        return Op("dual", (value, like))
    return Op("conjugate" if kind(dtype) == "c" else "real", (value,))


def certain_dtypes(knl: Kernel) -> dict[str, str]:
    """While an input has no dtype, any that is inferred may yet widen."""
    read = frozenset().union(*(statement.reads for statement in knl.statements))
    if all(arg.dtype for arg in knl.args if arg.name in read and arg.name not in knl.written):
        return infer_dtypes(knl)
    return {v.name: v.dtype for v in knl.variables if v.dtype}
