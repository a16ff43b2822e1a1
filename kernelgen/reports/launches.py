"""`report`: what each launch takes and wastes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby, islice
from math import prod
from textwrap import fill
from typing import Any

from kernelgen.analysis.arguments import require_kernel
from kernelgen.ir.dtypes import itemsize
from kernelgen.ir.evaluate import evaluate
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.tags import AUTO, THREAD_AXES
from kernelgen.lower.lower import lower
from kernelgen.lower.machine import MACHINES
from kernelgen.lower.program import Program
from kernelgen.reports.findings import Finding, findings_in
from kernelgen.reports.offline import resources_on_h100
from kernelgen.reports.sequential import SequentialLine, find_sequential_lines
from kernelgen.reports.warps import Sample, WarpTrace
from kernelgen.runtime.compiled import CompiledKernel
from kernelgen.runtime.device import Resources
from kernelgen.runtime.devices import device_info
from kernelgen.targets.gpu import fixed_block
from kernelgen.targets.writer import entry_name
from kernelgen.tuning.calls import sizes_from, with_dtypes_of


@dataclass(frozen=True)
class LaunchReport:
    """One of a kernel's launches. In a host loop, the grid is that of an early step."""

    name: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    """Both are empty if the launch was not seen to run at these sizes."""
    registers: int | None
    spilled_bytes: int | None
    """A thread's private memory that is not in registers."""
    shared_bytes: int
    occupancy: float | None
    findings: tuple[Finding, ...]

    def lines(self) -> Iterator[str]:
        rows = {
            "grid": self.grid and " x ".join(map(str, self.grid)) + " blocks",
            "block": self.block and " x ".join(map(str, self.block)) + " threads",
            "registers": self.registers is not None and f"{self.registers} a thread",
            "spills": self.spilled_bytes is not None and f"{self.spilled_bytes} bytes a thread",
            "shared memory": f"{self.shared_bytes:,} bytes a block",
            "occupancy": self.occupancy is not None and f"{self.occupancy:.0%}",
        }
        yield self.name
        yield from (f"  {label:<15}{text or 'not known'}" for label, text in rows.items())
        for line, findings in groupby(self.findings, lambda finding: finding.line):
            yield str(line)
            for finding in findings:
                yield fill(str(finding), 96, initial_indent=" " * 4, subsequent_indent=" " * 6)


@dataclass(frozen=True, repr=False)
class Report:
    hardware: str
    launches: tuple[LaunchReport, ...]
    scratch_bytes: int
    """The global memory that a call takes beside its arguments."""
    sequential: tuple[SequentialLine, ...]
    is_cpu: bool = False
    """If so, of each launch only the name and the grid are known."""

    @property
    def findings(self) -> tuple[Finding, ...]:
        return tuple(finding for launch in self.launches for finding in launch.findings)

    def __repr__(self) -> str:
        count = f"{len(self.launches)} launch{'' if len(self.launches) == 1 else 'es'}"
        lines = [f"On {self.hardware}: {count} and {self.scratch_bytes:,} bytes of scratch."]
        lines += (
            text
            for launch in self.launches
            for text in islice(launch.lines(), 2 if self.is_cpu else None)
        )
        if self.sequential:
            lines.append("In one thread:")
            lines += (text for each in self.sequential for text in each.lines())
        if not (self.findings or self.is_cpu):
            lines.append("No uncoalesced access or bank conflict was found.")
        return "\n".join(lines)


def report(knl: CompiledKernel | Kernel, args: Mapping[str, Any] | None = None) -> Report:
    """Each launch's grid, block, registers, spills, shared memory, occupancy and slow accesses.

    A compiled kernel is judged by its latest call, or by `args`: the arguments of a call, or just
    its sizes. A call that ran on a CUDA device is reported for it, and so is one on the CPU with no
    thread loops. Anything else is compiled for an H100, which takes no GPU.
    """
    if isinstance(knl, CompiledKernel) and args is None:
        call = knl.latest_call()
        if call.device.target == "cuda":
            name = device_info(call.device).name
            return _report(name, call.plan.knl, call.plan.program, call.sizes, knl.resources)
        typed, sizes = call.plan.knl, call.sizes
        if call.device.target == "c" and {*THREAD_AXES, AUTO}.isdisjoint(typed.tags.values()):
            return _report_for_cpu(device_info(call.device).name, typed, call.plan.program, sizes)
    else:
        plain = knl.kernel if isinstance(knl, CompiledKernel) else require_kernel(knl)
        sizes = sizes_from(plain, args := {} if args is None else args)
        typed = with_dtypes_of(plain, args)
    program = lower(typed, MACHINES["cuda"])
    return _report("an H100, by the compiler alone", typed, program, sizes, None)


def _report(
    hardware: str,
    knl: Kernel,
    program: Program,
    sizes: Mapping[str, int],
    resources: list[Resources] | None,
) -> Report:
    # The start of every loop may be an edge or be empty, so its middle is looked at too.
    samples: list[list[Sample]] = [[] for _ in program.launches]
    for progress in (0, 0.5):
        for sample in WarpTrace(program, progress).samples(sizes):
            samples[program.launches.index(sample.launch)].append(sample)
    if resources is None:
        blocks = (
            seen[0].block if seen else fixed_block(launch) or ()
            for launch, seen in zip(program.launches, samples, strict=True)
        )
        resources = resources_on_h100(program, [prod(block) for block in blocks])
    launches = (
        LaunchReport(
            used.name,
            seen[0].grid if seen else (),
            seen[0].block if seen else (),
            used.registers,
            None if used.registers is None else used.spilled_bytes,
            used.shared_bytes,
            used.occupancy,
            findings_in(program, (request for sample in seen for request in sample.requests)),
        )
        for used, seen in zip(resources, samples, strict=True)
    )
    scratch = _scratch_bytes(program, sizes)
    return Report(hardware, tuple(launches), scratch, find_sequential_lines(knl, sizes))


def _report_for_cpu(name: str, knl: Kernel, program: Program, sizes: Mapping[str, int]) -> Report:
    launches = []
    for launch in program.launches:
        counts = [loop.count for loop in launch.grid]
        is_known = all(count.names <= sizes.keys() and not count.arrays for count in counts)
        grid = (tuple(evaluate(count, sizes) for count in counts) or (1,)) if is_known else ()
        launches.append(
            LaunchReport(entry_name(program, launch), grid, (), None, None, 0, None, ())
        )
    scratch, sequential = _scratch_bytes(program, sizes), find_sequential_lines(knl, sizes)
    return Report(name, tuple(launches), scratch, sequential, is_cpu=True)


def _scratch_bytes(program: Program, sizes: Mapping[str, int]) -> int:
    buffers = (program.buffers[name] for name in program.parameters)
    return sum(evaluate(b.count, sizes) * itemsize(b.dtype) for b in buffers if b.count)
