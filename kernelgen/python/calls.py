"""The arguments of a call to a `jit` function, taken apart."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kernelgen.errors import ArgumentError
from kernelgen.ir.dtypes import dtype_name, weak_type
from kernelgen.ir.kernel import Namer
from kernelgen.python.outside import dtype_of, is_array
from kernelgen.python.reading import Parameter, is_passed_as_int
from kernelgen.python.sizes import roughly
from kernelgen.python.values import like_tuple

_SYMBOLS = {"SymInt": "int", "SymFloat": "float"}
"""What torch.compile passes for numbers that vary."""


def is_lazy(value: object) -> bool:
    return hasattr(value, "__dask_graph__")


def is_contiguous(array: Any) -> bool:
    """False too if its library does not say."""
    if hasattr(array, "flags"):
        return bool(array.flags.c_contiguous)
    answer = getattr(array, "is_contiguous", False)
    return bool(answer() if callable(answer) else answer)


class Call:
    """With `merges_twins`, an array that is passed twice is one argument of the kernel."""

    def __init__(self, arguments: Mapping[str, Any], merges_twins: bool = False) -> None:
        self.arguments, self._merges_twins = arguments, merges_twins
        self.twins: dict[str, str] = {}
        """For an array that was passed already, the name that it first had."""
        self._arrays: dict[int, Parameter] = {}
        self.passed: dict[str, Any] = {}
        """What the kernel takes."""
        self.extents: dict[str, int] = {}
        self.integers: dict[str, int] = {}
        self._namer = Namer(arguments)
        self._parameters = {name: self._parameter(name, value) for name, value in arguments.items()}

    @property
    def sizes(self) -> dict[str, int]:
        return self.extents | self.integers

    @property
    def parameters(self) -> dict[str, Any]:
        """For each argument: a `Parameter`, a constant, or a tuple of them."""
        return {name: _unwrapped(each) for name, each in self._parameters.items()}

    @property
    def key(self) -> Hashable:
        return *self._parameters.values(), *map(roughly, self.extents.values())

    def _parameter(self, name: str, value: Any) -> Any:
        if isinstance(value, tuple):
            names = (self._namer.name(f"{name}_{at}") for at in range(len(value)))
            return like_tuple(value, list(map(self._parameter, names, value)))
        if isinstance(value, list):
            raise ArgumentError(f"'{name}' is a list. Pass np.array({name}), or a tuple.")
        if is_array(value) or is_lazy(value):
            dtype = dtype_of(value, name)
            parameter = Parameter(name, dtype, len(value.shape), is_contiguous(value))
            if (first := self._arrays.setdefault(id(value), parameter)) is not parameter:
                self.twins[name] = first.name
                if self._merges_twins:
                    return first
            self.extents |= {parameter.extent(axis): n for axis, n in enumerate(value.shape)}
        elif isinstance(value, np.number) or type(value) in (int, float, complex):
            is_numpys = isinstance(value, np.number)
            dtype = dtype_name(value.dtype, f"'{name}'") if is_numpys else weak_type(value)
            parameter = Parameter(name, dtype)
            if is_passed_as_int(dtype):
                value = self.integers[name] = int(value)
        elif dtype_of_symbol := _SYMBOLS.get(type(value).__name__):
            parameter = Parameter(name, dtype_of_symbol)
            if dtype_of_symbol == "int":
                self.integers[name] = value
        else:
            is_plain = isinstance(value, bool | np.bool_ | str | np.dtype)
            return _Constant((type(value), value) if is_plain else id(value), value)
        self.passed[name] = value
        return parameter


@dataclass(frozen=True)
class _Constant:
    """An argument that is part of the kernel: None, a bool, a dtype, a function or any object."""

    key: object
    value: Any = field(compare=False)


def _unwrapped(parameter: Any) -> Any:
    if isinstance(parameter, tuple):
        return like_tuple(parameter, list(map(_unwrapped, parameter)))
    return parameter.value if isinstance(parameter, _Constant) else parameter
