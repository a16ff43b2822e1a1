"""`kernel`: a function's plain kernel, with no call to go by."""

import ast
import inspect
import re
from collections.abc import Callable
from typing import Any

from kernelgen.errors import ParseError
from kernelgen.frontend.syntax import items_of
from kernelgen.ir.dtypes import DTYPES, dtype_name
from kernelgen.ir.kernel import Kernel
from kernelgen.python.definitions import FunctionNode, definition_of, python_function
from kernelgen.python.reading import Parameter, read

_ARRAY = re.compile(r"\s*(?:\w+\.)?(\w*)\s*\[(.*)\]\s*")
_PYTHONS = {"int": "int", "float": "float", "complex": "complex", "bool": "boolean"}


def kernel(function: Callable[..., Any] | str) -> Kernel:
    """A decorator that gives the plain `Kernel` of a function. Its loops keep their names.

    An argument's rank follows from its subscripts, or from an annotation like `"float32[:, :]"`.
    Dtypes that no annotation gives come from the call.

    >>> @kg.kernel
    ... def matvec(a, x, y):
    ...     m, n = a.shape
    ...     for i in range(m):
    ...         y[i] = sum(a[i, k] * x[k] for k in range(n))
    >>> matvec.inames
    ('i', 'k')
    """
    plain = python_function(function, inspect.currentframe())
    node = definition_of(plain).node
    ranks, arguments = _ranks_in(node), dict[str, Any]()
    for name, parameter in inspect.signature(plain, follow_wrapped=False).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise ParseError(f"kg.kernel needs each argument by name, not *{name}. Use kg.jit.")
        dtype, rank = _annotated(name, parameter.annotation)
        is_number = type(parameter.default) in (int, float, complex)
        if parameter.default is parameter.empty or is_number or rank is not None:
            arguments[name] = Parameter(name, dtype, ranks.get(name) if rank is None else rank)
        else:
            arguments[name] = parameter.default
    try:
        return read(plain, arguments, None).kernel
    except ParseError as error:
        passed = (each for each in arguments.values() if isinstance(each, Parameter))
        if scalars := [each.name for each in passed if each.rank is None]:
            error.add_note(
                f"Taken for numbers: {', '.join(scalars)}. If one is an array, annotate it, as in "
                f'{scalars[0]}: "float32[:, :]", or use kg.jit, which sees the arguments.'
            )
        raise


def _annotated(name: str, annotation: Any) -> tuple[str | None, int | None]:
    """The dtype and the rank that an annotation gives, if it gives them."""
    if hasattr(annotation, "ndim") and hasattr(annotation, "layout"):
        return dtype_name(str(annotation.dtype), f"'{name}'"), annotation.ndim
    text = annotation if isinstance(annotation, str) else getattr(annotation, "__name__", "")
    text = text.strip("\"'")
    if (array := _ARRAY.fullmatch(text)) and (not array[1] or array[1] in (*DTYPES, *_PYTHONS)):
        dtype = dtype_name(array[1], f"'{name}'") if array[1] else None
        return dtype, len([axis for axis in array[2].split(",") if axis.strip()])
    text = text.rpartition(".")[2]
    return _PYTHONS.get(text) or (text if text in DTYPES else None), None


def _ranks_in(function: FunctionNode) -> dict[str, int]:
    """The fewest axes that each name must have for its subscripts and its shape."""
    ranks: dict[str, int] = {}

    def needs(node: ast.expr, rank: int) -> None:
        if isinstance(node, ast.Name):
            ranks[node.id] = max(rank, ranks.get(node.id, 0))
        elif isinstance(node, ast.Subscript):
            items = items_of(node.slice)
            axes = [item for item in items if ast.unparse(item) not in ("None", "...")]
            kept = sum(isinstance(item, ast.Slice) for item in items) + len(items) - len(axes)
            needs(node.value, len(axes) + max(rank - kept, 0))

    for node in ast.walk(function):
        match node:
            case ast.Subscript(value=ast.Attribute(attr="shape") as shape, slice=ast.Constant()):
                needs(shape.value, node.slice.value + 1)  # type: ignore[attr-defined]
            case ast.Subscript():
                needs(node, 0)
            case ast.Assign(
                targets=[ast.Tuple() as names], value=ast.Attribute(attr="shape") as shape
            ):
                needs(shape.value, len(names.elts))
            case ast.Call(func=ast.Name(id="len" | "enumerate" | "zip" | "reversed")):
                for operand in node.args[: None if node.func.id == "zip" else 1]:  # type: ignore[attr-defined]
                    needs(operand, 1)
            case ast.For() | ast.comprehension():
                needs(node.iter, 1)
            case ast.Attribute(attr="shape" | "size"):
                needs(node.value, 1)
    return ranks
