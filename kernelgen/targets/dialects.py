"""How C, CUDA and OpenCL spell the same things."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from kernelgen.ir.dtypes import DTYPES


@dataclass(frozen=True)
class Dialect:
    """The defaults are C's."""

    name: str
    inline: str = "static inline"
    """What a helper function starts with."""
    long_suffix: str = "LL"
    single_suffix: str = "f"
    """What the float32 version of a math function ends with."""
    restrict: str = "restrict"
    pointer_spaces: Mapping[str, str] = field(default_factory=dict)
    block_index: Sequence[str] = ()
    thread_index: Sequence[str] = ()
    """Along each axis."""
    block_count: str = ""
    """Along the first."""

    def type(self, dtype: str) -> str:
        spelling: str = getattr(DTYPES[dtype].spelling, self.name)
        return spelling


C = Dialect("c")
CUDA = Dialect(
    "cuda",
    inline="__device__ inline",
    restrict="__restrict__",
    block_index=[f"blockIdx.{axis}" for axis in "xyz"],
    thread_index=[f"threadIdx.{axis}" for axis in "xyz"],
    block_count="gridDim.x",
)
OPENCL = Dialect(
    "opencl",
    long_suffix="L",
    single_suffix="",
    pointer_spaces={"global": "__global ", "local": "__local "},
    block_index=[f"get_group_id({axis})" for axis in range(3)],
    thread_index=[f"get_local_id({axis})" for axis in range(3)],
    block_count="get_num_groups(0)",
)
