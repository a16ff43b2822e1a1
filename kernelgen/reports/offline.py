"""A program's registers and occupancy on an H100, from the compiler alone."""

import re

from kernelgen.errors import DeviceError
from kernelgen.lower.machine import WARP
from kernelgen.lower.program import Launch, Program
from kernelgen.runtime.device import Resources
from kernelgen.runtime.nvrtc import assembler_log, nvrtc_version
from kernelgen.targets.generate import source_of
from kernelgen.targets.gpu import local_layout
from kernelgen.targets.writer import Style, entry_name

# One multiprocessor of compute capability 9.0. Each quarter has its own registers.
_MOST_WARPS, _MOST_BLOCKS, _QUARTERS = 64, 32, 4
_QUARTER_REGISTERS, _REGISTER_STEP = 16 << 10, 256
_SHARED_BYTES, _SHARED_STEP, _RESERVED_BYTES = 228 << 10, 128, 1 << 10


def resources_on_h100(program: Program, threads: list[int]) -> list[Resources]:
    """`threads` has each launch's block size. Without NVRTC, the registers are unknown."""
    try:
        nvrtc_version()
    except DeviceError:
        log = ""
    else:
        architecture = "sm_90a" if program.arch_specific else "sm_90"
        log = assembler_log(source_of(program, "cuda", Style(checks_ptx=True)), architecture)
    launches = zip(program.launches, threads, strict=True)
    return [_resources(program, launch, count, log) for launch, count in launches]


def _resources(program: Program, launch: Launch, threads: int, log: str) -> Resources:
    name, shared = entry_name(program, launch), local_layout(program, launch)[1]
    pattern = rf"properties for {name}\n.*?(\d+) bytes stack frame.*?Used (\d+) registers"
    if not (found := re.search(pattern, log, re.DOTALL)):
        return Resources(name, threads, shared, 0)
    stack, registers = map(int, found.groups())
    return Resources(name, threads, shared, stack, registers, occupancy(threads, registers, shared))


def occupancy(threads: int, registers: int, shared_bytes: int) -> float:
    warps = _rounded_up(threads, WARP) // WARP
    in_a_quarter = _QUARTER_REGISTERS // _rounded_up(max(registers, 1) * WARP, _REGISTER_STEP)
    blocks = min(
        _MOST_BLOCKS,
        min(_MOST_WARPS, in_a_quarter * _QUARTERS) // warps,
        _SHARED_BYTES // _rounded_up(shared_bytes + _RESERVED_BYTES, _SHARED_STEP),
    )
    return blocks * warps / _MOST_WARPS


def _rounded_up(count: int, step: int) -> int:
    return -(-count // step) * step
