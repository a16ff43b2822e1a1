"""What `numba.njit` changes about the meaning of a helper: its signature, and its integers."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from kernelgen.errors import ParseError
from kernelgen.ir.dtypes import WEAK, strong
from kernelgen.python.arithmetic import astype, dtype_from
from kernelgen.python.emitter import Emitter
from kernelgen.python.values import Array, is_scalar, like_tuple


def is_numbas(value: object) -> bool:
    return type(value).__module__.startswith("numba.")


def declared_signature(emitter: Emitter, dispatcher: Any, values: Sequence[Any]) -> Any:
    """The signature that Numba converts the arguments to. None if it compiles for any types."""
    if dispatcher.locals:
        raise ParseError("a helper's `locals=` is not read. Write its conversions, as np.int32(x).")
    if dispatcher._can_compile:
        return None
    signatures = dispatcher.nopython_signatures
    if len(signatures) > 1:
        has_type = partial(_has_type, emitter)
        signatures = [each for each in signatures if all(map(has_type, values, each.args))]
    if not signatures:
        raise ParseError(
            f"no signature of '{dispatcher.__name__}' has just these types. Convert its arguments."
        )
    return signatures[0]


def _has_type(emitter: Emitter, value: Any, numba_type: Any) -> bool:
    if not (is_scalar(value) or isinstance(value, Array)):
        return True
    rank = value.ndim if isinstance(value, Array) else 0
    wanted = getattr(numba_type, "ndim", 0), dtype_from(getattr(numba_type, "dtype", numba_type))
    return (rank, strong(emitter.type_of(value) or "float")) == wanted


def converted(emitter: Emitter, value: Any, numba_type: Any) -> Any:
    """An argument or a result as a signature has it. Numba converts no arrays."""
    if isinstance(value, tuple) and hasattr(numba_type, "types"):
        pairs = zip(value, numba_type.types, strict=True)
        return like_tuple(value, [converted(emitter, *pair) for pair in pairs])
    # An optional number's type is inside.
    dtype = getattr(numba_type, "type", numba_type)
    return astype(emitter, value, dtype) if is_scalar(value) else value


def as_machine_integers(emitter: Emitter, left: Any, right: Any) -> tuple[Any, Any]:
    """Numba computes on integers in 64 bits, unless they are in arrays."""
    if not (is_scalar(left) and is_scalar(right)):
        return left, right
    kinds = {emitter.kind_of(left), emitter.kind_of(right)}
    if not kinds <= {"i", "u"}:
        return left, right
    dtype = "uint64" if kinds == {"u"} else "int64"

    def widened(side: Any) -> Any:
        is_wide = emitter.type_of(side) in (*WEAK, "int64", "uint64")
        return side if is_wide else astype(emitter, side, dtype)

    return widened(left), widened(right)
