"""Finding, in PTX, a fault of NVIDIA's compiler that gives stale values.

It merges the loads of `test ? x[i] : y[j]` into one, from a choice of two addresses. If `x` is
`__restrict__` and read-only, that load is `ld.global.nc`, which does not see the stores to `y`.
"""

import re
from collections import defaultdict

_WIDE_RESULT = re.compile(r"^\s*(?:@\S+\s+)?([\w.:]+)\s+(%rd\d+), ([^;]*);", re.MULTILINE)
_READ_ONLY_LOAD = re.compile(r"\bld\.global\.nc\S*\s[^;\[]*\[(%rd\d+)")
_STORE = re.compile(r"\b(?:st|atom|red)\.\S*\s[^;\[]*\[(%rd\d+)")


def has_stale_loads(ptx: str) -> bool:
    """Whether a function's load through the read-only cache may be of an array that it writes."""
    return any(map(_is_stale, ptx.split(".entry")))


def _is_stale(function: str) -> bool:
    loads, stores = set(_READ_ONLY_LOAD.findall(function)), set(_STORE.findall(function))
    parameters, pointers, users = set(), set(), defaultdict(set)
    for name, result, operands in _WIDE_RESULT.findall(function) if loads else ():
        if name.startswith("ld.param"):
            parameters.add(operands)
            users[operands].add(result)
        elif not name.startswith(("ld", "atom")):
            for operand in re.findall(r"%rd\d+", operands):
                users[operand].add(result)
        if name.startswith("cvta.to.global"):
            pointers.add(result)
    for parameter in parameters:
        derived, pending = set[str](), [parameter]
        while pending:
            pending += (new := users[pending.pop()] - derived)
            derived |= new
        if derived & pointers and derived & loads and derived & stores:
            return True
    return False
