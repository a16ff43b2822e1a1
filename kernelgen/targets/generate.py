"""`generate_source` and `show_passes`."""

from dataclasses import replace
from typing import Any

from kernelgen.errors import ArgumentError, did_you_mean
from kernelgen.ir.collector import collector_paused
from kernelgen.ir.kernel import Kernel
from kernelgen.lower.host import Variant
from kernelgen.lower.lower import lower, run_passes
from kernelgen.lower.machine import MACHINES, Machine
from kernelgen.lower.printing import format_program
from kernelgen.lower.program import Program
from kernelgen.lower.validation import validate
from kernelgen.targets.c import CWriter
from kernelgen.targets.cuda import CudaWriter
from kernelgen.targets.opencl import OpenCLWriter
from kernelgen.targets.writer import Style, Writer

WRITERS: dict[str, type[Writer]] = {"cuda": CudaWriter, "opencl": OpenCLWriter, "c": CWriter}


class Source(str):
    """Generated code. Notebooks show it highlighted."""

    def _repr_markdown_(self) -> str:
        return f"```cpp\n{self}```"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


@collector_paused()
def source_of(program: Program, target: str, style: Style) -> Source:
    return Source(WRITERS[target](program, style).text())


def generate_source(
    knl: Kernel,
    target: str = "cuda",
    *,
    check_bounds: bool = True,
    wide_indices: bool = False,
    long_sums: bool = False,
    debug: bool = False,
) -> Source:
    """The kernel as "cuda", "opencl" or "c", once the checker has passed it. No device is needed.

    Indices have 32 bits unless `wide_indices` is set. A float32 sum whose length depends on the
    sizes, or one of int8 on tensor cores, has one accumulator of 32 bits unless `long_sums` is set.
    `compile` sees to both by itself.
    With `debug`, `#line` directives name the kernel's own lines.
    """
    machine = machine_for(target)
    variant = Variant(check_bounds=check_bounds, wide_indices=wide_indices)
    program = lower(knl, machine, variant)
    if long_sums and program.long_sums:
        program = lower(knl, machine, variant._replace(long_sums=frozenset(program.long_sums)))
    if debug:
        program = replace(program, listing=f"{knl.name}.kg")
    return source_of(program, target, Style())


def show_passes(knl: Kernel, target: str = "cuda") -> dict[str, Source]:
    """The program after each pass of lowering, as text, by the passes' names and in their order.

    Each is also tested against the rules that a program must keep.
    """
    machine, texts = machine_for(target), {}
    for name, program in run_passes(knl, machine, Variant()):
        validate(program, machine, is_finished=False)
        texts[name] = Source(format_program(program))
    validate(program, machine)
    return texts


def machine_for(target: object) -> Machine:
    if not isinstance(target, str) or target not in WRITERS:
        raise ArgumentError(f"there is no target {target!r}.{did_you_mean(target, WRITERS)}")
    return MACHINES[target]
