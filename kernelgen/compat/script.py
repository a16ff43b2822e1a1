"""A kernel as a Python script that makes it again."""

from dataclasses import fields
from enum import Enum
from types import EllipsisType
from typing import Any

import numpy as np

from kernelgen.compat.declarations import Declaration, auto
from kernelgen.compat.errors import LoopyError
from kernelgen.compat.targets import Options, TargetBase
from kernelgen.compat.unit import TranslationUnit, require_unit
from kernelgen.ir.kernel import Namer


def t_unit_to_python(
    t_unit: TranslationUnit,
    var_name: str = "t_unit",
    return_preamble_and_body_separately: bool = False,
) -> str | tuple[str, str]:
    """Python that sets `var_name` to this kernel, by the calls that made it."""
    script = _Script(var_name)
    script.add(require_unit(t_unit))
    preamble, body = "import numpy as np\n\nimport kernelgen.compat as lp\n", "".join(script.lines)
    return (preamble, body) if return_preamble_and_body_separately else f"{preamble}\n{body}"


class _Script:
    def __init__(self, stem: str) -> None:
        self.stem, self.namer = stem, Namer(())
        self.lines: list[str] = []

    def add(self, unit: TranslationUnit) -> str:
        """Returns the variable that holds the unit."""
        variable = self.namer.name(self.stem)
        for position, (function, args, kwargs) in enumerate(unit.history):
            words = list(map(self._literal, args))
            words += (f"{key}={self._literal(value)}" for key, value in kwargs.items())
            if position and function != "copy":
                words.insert(0, variable)
            owner = variable if function == "copy" else "lp"
            self.lines.append(f"{variable} = {owner}.{function}({', '.join(words)})\n")
        return variable

    def _literal(self, value: Any) -> str:
        if isinstance(value, TranslationUnit):
            return self.add(value)
        if isinstance(value, Declaration):
            given = ((f.name, getattr(value, f.name), f.default) for f in fields(value))
            args = (f"{name}={self._literal(v)}" for name, v, usual in given if v is not usual)
            return f"lp.{type(value).__name__}({', '.join(args)})"
        if isinstance(value, list | tuple | set | frozenset):
            return f"({''.join(f'{self._literal(item)}, ' for item in value).rstrip()})"
        if isinstance(value, dict):
            return f"{{{', '.join(f'{k!r}: {self._literal(item)}' for k, item in value.items())}}}"
        if value is auto:
            return "lp.auto"
        if isinstance(value, Enum):
            return f"lp.AddressSpace.{value.name}"
        if isinstance(value, TargetBase | Options):
            return f"lp.{value!r}"
        if isinstance(value, np.ndarray):
            return f"np.array({value.tolist()!r}, {value.dtype.name!r})"
        if isinstance(value, type | np.dtype):
            return repr(np.dtype(value).name)
        if type(value).__module__.startswith("islpy"):
            return repr(str(value))
        if isinstance(value, str | int | float | complex | np.generic | EllipsisType | None):
            return repr(value)
        raise LoopyError(f"{value!r:.60} cannot be written as Python.")
