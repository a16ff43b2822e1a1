"""Kernels as plain Python functions, whose syntax trees are run on symbolic values."""

from kernelgen.python.annotations import kernel
from kernelgen.python.extras import stop_gradient, with_gradient
from kernelgen.python.jitting import jit
from kernelgen.python.reducer import Reducer

__all__ = ["Reducer", "jit", "kernel", "stop_gradient", "with_gradient"]
