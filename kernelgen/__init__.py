"""Loops over integer sets, reshaped by checked transforms, as CUDA, OpenCL or C."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

import kernelgen.api as _api
from kernelgen.api import *
from kernelgen.errors import did_you_mean as _did_you_mean

__version__ = "0.1.0"

_MODULES = "atomic", "library", "plot", "random"
_LOADED_ON_USE = {
    "exporting": ["export"],
    "gradients": ["grad", "jvp"],
    "interop": ["from_loopy", "to_dask", "to_jax", "to_loopy", "to_torch"],
    "python": ["Reducer", "jit", "kernel", "stop_gradient", "with_gradient"],
    "reports": ["Report", "report"],
    "schedule": ["autoschedule"],
    "tuning": ["Benchmark", "Tuned", "benchmark", "tune"],
}

if TYPE_CHECKING:
    from kernelgen import atomic as atomic, library as library, plot as plot, random as random
    from kernelgen.exporting import *
    from kernelgen.gradients import *
    from kernelgen.interop import *
    from kernelgen.python import *
    from kernelgen.reports import *
    from kernelgen.schedule import autoschedule as autoschedule
    from kernelgen.tuning import (
        Benchmark as Benchmark,
        Tuned as Tuned,
        benchmark as benchmark,
        tune as tune,
    )
else:
    _HOMES = {name: home for home, names in _LOADED_ON_USE.items() for name in names}
    __all__ = sorted([*(name for name in vars(_api) if name[0] != "_"), *_HOMES, *_MODULES])

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            return _import_module(f"kernelgen.{name}")
        if name not in _HOMES:
            hint = _did_you_mean(name, __all__)
            raise AttributeError(f"module 'kernelgen' has no attribute '{name}'.{hint}")
        return getattr(_import_module(f"kernelgen.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
