"""Tests, choices and operations on bits."""

from functools import reduce

import numpy as np

from kernelgen.ir.dtypes import WEAK, Signature, kind, promoted, ufunc_signature
from kernelgen.ir.primitives.record import Primitive


def _type_where(dtypes: tuple[str, ...]) -> Signature:
    result = promoted(dtypes[1], dtypes[2])
    return Signature(("bool", result, result), result)


def _type_one_operand(dtypes: tuple[str, ...]) -> Signature:
    result = reduce(promoted, sorted(dtypes, key=lambda dtype: dtype in WEAK))
    return Signature((result,) * len(dtypes), result)


def _type_truth(dtypes: tuple[str, ...]) -> Signature:
    return Signature(("bool",) * len(dtypes), "bool")


def _choice(name: str, in_atomic_update: str) -> Primitive:
    return Primitive(
        name,
        operands=2,
        is_public=False,
        typing=_type_one_operand,
        selects=True,
        c_integer=in_atomic_update,
        c_float=in_atomic_update,
    )


def _comparison(name: str, c_complex: str) -> Primitive:
    def typing(dtypes: tuple[str, ...]) -> Signature:
        result = "boolean" if all(dtype in WEAK for dtype in dtypes) else "bool"
        if "int" in dtypes and all(kind(dtype) in "biu" for dtype in dtypes):
            # A Python integer is compared by its value, whatever the other's dtype holds.
            return Signature(tuple(t if t == "uint64" else "int64" for t in dtypes), result)
        return Signature(ufunc_signature(getattr(np, name), dtypes).operands, result)

    return Primitive(name, typing=typing, derivative=(), c_complex=c_complex)


# One instruction in place of three.
_CUDA_MAXIMUM = """
    #if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
    return a;
    #else
    return a > b || a != a ? a : b;
    #endif"""


def _on_cpu(body: str) -> dict[tuple[str, str], str | None]:
    """In place of a branch or a call, which would keep a loop from being vectorised."""
    return {("c", "float32"): body, ("c", "float64"): body}


def _ordering(name: str, operator: str) -> Primitive:
    """Complex numbers go by their real and then their imaginary parts. Any NaN gives false."""
    return _comparison(
        name,
        f"""
        if (a.re == b.re) return a.im {operator} b.im;
        return a.re {operator[0]} b.re && a.im == a.im && b.im == b.im;""",
    )


PRIMITIVES = (
    # These three evaluate only the operands that they need.
    Primitive("where", operands=3, typing=_type_where, selects=True),
    _choice("and", "return a ? b : a;"),
    _choice("or", "return a ? a : b;"),
    Primitive(
        "not",
        is_public=False,
        typing=lambda dtypes: Signature(("bool",), "boolean"),
        value=np.logical_not,
        derivative=(),
    ),
    # The statement that stores it fails unless its operand is true.
    Primitive("require", is_public=False, typing=_type_truth, value=bool),
    Primitive("logical_and", typing=_type_truth, derivative=(), same_as={"b": "and"}),
    Primitive("logical_or", typing=_type_truth, derivative=(), same_as={"b": "or"}),
    Primitive("logical_xor", typing=_type_truth, derivative=(), same_as={"b": "not_equal"}),
    Primitive("logical_not", typing=_type_truth, derivative=(), same_as={"b": "not"}),
    _comparison("equal", "return a.re == b.re && a.im == b.im;"),
    _comparison("not_equal", "return a.re != b.re || a.im != b.im;"),
    _ordering("less", "<"),
    _ordering("less_equal", "<="),
    _ordering("greater", ">"),
    _ordering("greater_equal", ">="),
    Primitive(
        "minimum",
        ("min",),
        on_weak="python",
        selects=True,
        derivative=(
            "where(a > b, 0, where(a == b, g/2, g))",
            "where(b > a, 0, where(a == b, g/2, g))",
        ),
        same_as={"b": "and"},
        c_name="min",
        c_integer="return a < b ? a : b;",
        c_float="return a < b || a != a ? a : b;",
        c_special=_on_cpu("const $type less = a < b ? a : b; return a != a ? a : less;"),
        c_complex="return $complex_isnan(a) || $complex_less_equal(a, b) ? a : b;",
    ),
    Primitive(
        "maximum",
        ("max",),
        on_weak="python",
        selects=True,
        derivative=(
            "where(a < b, 0, where(a == b, g/2, g))",
            "where(b < a, 0, where(a == b, g/2, g))",
        ),
        same_as={"b": "or"},
        c_name="max",
        c_integer="return a > b ? a : b;",
        c_float="return a > b || a != a ? a : b;",
        c_special=_on_cpu("const $type more = a > b ? a : b; return a != a ? a : more;")
        | {("cuda", "float32"): _CUDA_MAXIMUM},
        c_complex="return $complex_isnan(a) || $complex_greater_equal(a, b) ? a : b;",
    ),
    Primitive(
        "fmin",
        selects=True,
        derivative=("where(not (a <= b or b != b), 0, g)", "where(a <= b or b != b, 0, g)"),
        same_as={"b": "and", "iu": "minimum"},
        c_special=_on_cpu("return a < b || b != b ? a : b;"),
        c_complex="return $complex_isnan(b) || $complex_less_equal(a, b) ? a : b;",
    ),
    Primitive(
        "fmax",
        selects=True,
        derivative=("where(not (a >= b or b != b), 0, g)", "where(a >= b or b != b, 0, g)"),
        same_as={"b": "or", "iu": "maximum"},
        c_special=_on_cpu("return a > b || b != b ? a : b;"),
        c_complex="return $complex_isnan(b) || $complex_greater_equal(a, b) ? a : b;",
    ),
    Primitive(
        "isnan",
        derivative=(),
        c_integer="return false;",
        c_float="return isnan(a) != 0;",
        c_complex="return a.re != a.re || a.im != a.im;",
    ),
    Primitive(
        "isinf",
        derivative=(),
        c_integer="return false;",
        c_float="return isinf(a) != 0;",
        c_complex="return isinf(a.re) || isinf(a.im);",
    ),
    Primitive(
        "isfinite",
        derivative=(),
        c_integer="return true;",
        c_float="return isfinite(a) != 0;",
        c_complex="return isfinite(a.re) && isfinite(a.im);",
    ),
    Primitive("signbit", derivative=(), c_float="return signbit(a) != 0;"),
    Primitive("bitwise_and", on_weak="python", derivative=()),
    Primitive("bitwise_or", on_weak="python", derivative=()),
    Primitive("bitwise_xor", on_weak="python", derivative=()),
    Primitive(
        "invert",
        ("bitwise_not", "bitwise_invert"),
        on_weak="python",
        derivative=(),
        same_as={"b": "not"},
    ),
    Primitive(
        "left_shift",
        ("bitwise_left_shift",),
        on_weak="arithmetic",
        derivative=(),
        # With no branch, a compiler can move a shift, and all that follows from it, out of a loop.
        c_integer="""
            const $unsigned kept = 0 - ($unsigned)(($unsigned)b < $bits);
            return ($type)((($unsigned)a << (b & ($bits - 1))) & kept);""",
    ),
    Primitive(
        "right_shift",
        ("bitwise_right_shift",),
        on_weak="arithmetic",
        derivative=(),
        c_integer="return a >> (($unsigned)b < $bits ? b : $bits - 1);",
        c_unsigned="return b < $bits ? a >> b : 0;",
    ),
    Primitive(
        "bitwise_count",
        derivative=(),
        c_integer="""
            int count = 0;
            for ($unsigned bits = a < 0 ? -($unsigned)a : a; bits; bits &= bits - 1) ++count;
            return count;""",
    ),
)
