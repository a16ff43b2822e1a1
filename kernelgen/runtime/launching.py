"""Running the host's part of a program: the loops around its launches on a GPU."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import groupby, islice
from math import prod
from typing import Any, NamedTuple

import numpy as np

from kernelgen.errors import DeviceError
from kernelgen.ir.dtypes import INDEX, c_dtype, numpy_dtype
from kernelgen.ir.evaluate import evaluate
from kernelgen.ir.expr import Expr
from kernelgen.lower.program import (
    ERROR_FLAG,
    Body,
    DoWhile,
    For,
    HardwareLoop,
    Launch,
    Node,
    Program,
    counts_of,
    descendants,
    expressions,
    host_nodes,
)
from kernelgen.runtime.device import DEFAULT_STREAM, Device, Executable, Options, Resources, Runner
from kernelgen.targets.gpu import local_layout
from kernelgen.targets.writer import Style

Shape = tuple[int, int, int]
_Reader = Callable[[str, int], int]
"""Reads an element of the device's memory, for the loops that depend on data."""


class _Step(NamedTuple):
    launch: Launch
    grid: Shape
    block: Shape
    indices: list[int]
    """The values of the host's loops."""


_GRID_LIMITS = (2**31 - 1, 65535, 65535)
_MOST_PLANNED = 1 << 15
_FORMATS = {"complex64": "0f8s", "complex128": "0d16s"}


class Launcher(ABC):
    """The compiled code of one launch."""

    @abstractmethod
    def runner(self, grid: Shape, block: Shape, sizes: Mapping[str, int]) -> Runner:
        """The result takes a stream, the program's parameters, and then the host's loops."""

    @abstractmethod
    def resources(self, block: Shape) -> Resources: ...


class GpuExecutable(Executable):
    def __init__(self, device: Device, program: Program, options: Options) -> None:
        self.device, self.program, self.options = device, program, options
        self._launchers = cache(self.build)
        self.with_while_loops = {each for each in program.launches if has_while_loop(each.body)}

    @abstractmethod
    def build(self, style: Style) -> list[Launcher]:
        """A function for each launch."""

    def parameter_formats(self, launch: Launch) -> list[str]:
        """Each parameter's type, as the module `struct` spells it."""
        index = "q" if self.program.needs_wide_indices else "i"
        formats = []
        for buffer in (self.program.buffers[name] for name in self.program.parameters):
            if buffer.space:
                formats.append("P")
            elif buffer.dtype == INDEX:
                formats.append(index)
            else:
                formats.append(_FORMATS.get(buffer.dtype) or c_dtype(buffer.dtype).char)
        return formats + [index] * len(launch.indices)

    def check_local_memory(self, room: int) -> None:
        needs = (local_layout(self.program, launch)[1] for launch in self.program.launches)
        if (need := max(needs, default=0)) > room:
            raise DeviceError(
                f"a block needs {need} bytes of local memory, but {self.device.id} has {room}. "
                "Use smaller tiles."
            )

    def resources(self, sizes: Mapping[str, int]) -> list[Resources]:
        at_first_step = defaultdict(int, sizes)
        launchers = zip(self.program.launches, self._launchers(self._style_for(sizes)), strict=True)
        return [each.resources(_shape(launch.block, at_first_step)) for launch, each in launchers]

    def _style_for(self, sizes: Mapping[str, int], is_flat: bool = False) -> Style:
        special = self.program.special_sizes
        is_special = bool(special) and all(sizes[name] == value for name, value in special)
        return Style(flat_grid=is_flat, specialized=is_special)

    def bind(self, sizes: Mapping[str, int]) -> Runner:
        return self._planned(self.program.body, sizes)

    def in_turn(self, runners: Sequence[Runner]) -> Runner:
        """One runner for launches that always follow each other."""
        return _one_after_another(runners)

    def _planned(self, body: Body, sizes: Mapping[str, int]) -> Runner:
        """Launches are made ready in advance, unless data decides them or they are too many."""
        runners: list[Runner] = []
        for is_open, group in groupby(body, _depends_on_data):
            nodes = tuple(group)
            if is_open:
                runners += (self._open_loop(node, sizes) for node in nodes)
                continue
            steps = list(islice(_steps(nodes, dict(sizes)), _MOST_PLANNED))
            if len(steps) < _MOST_PLANNED:
                runners.append(self.in_turn([self._runner(step, sizes) for step in steps]))
            else:
                runners.append(partial(self._run_step_by_step, nodes, sizes))
        return _one_after_another(runners)

    def _open_loop(self, loop: Node, sizes: Mapping[str, int]) -> Runner:
        if not isinstance(loop, DoWhile):
            return partial(self._run_step_by_step, (loop,), sizes)
        iteration = self._planned(loop.body, sizes)

        def run(stream: int, *args: Any) -> None:
            iteration(stream, *args)
            while _goes_on(loop, sizes, partial(self._element, stream, args)):
                iteration(stream, *args)

        return run

    def _element(self, stream: int, args: Sequence[Any], name: str, offset: int) -> int:
        program = self.program
        if name not in program.parameters:
            return 0
        cell = np.empty(1, numpy_dtype(program.buffers[name].dtype))
        handle = args[program.parameters.index(name)]
        self.device.download(cell, handle + offset * cell.nbytes, stream)
        return int(cell[0])

    def _run_step_by_step(
        self, body: Body, sizes: Mapping[str, int], stream: int, *args: Any
    ) -> None:
        for step in _steps(body, dict(sizes), partial(self._element, stream, args)):
            self._runner(step, sizes)(stream, *args)

    def _runner(self, step: _Step, sizes: Mapping[str, int]) -> Runner:
        launch, grid, block, indices = step
        if launch.resident:
            grid = min(grid[0], launch.resident * self.device.multiprocessors), 1, 1
        is_flat = any(count > limit for count, limit in zip(grid, _GRID_LIMITS, strict=True))
        if is_flat and prod(grid) > _GRID_LIMITS[0]:
            raise DeviceError(
                f"a grid of {prod(grid):,} blocks is too large. Give each block more work."
            )
        launcher = self._launchers(self._style_for(sizes, is_flat))[launch.number]
        run = launcher.runner((prod(grid), 1, 1) if is_flat else grid, block, sizes)
        if launch in self.with_while_loops:
            run = partial(self._run_while_loop, run)
        return (lambda *args: run(*args, *indices)) if indices else run

    def _run_while_loop(self, run: Runner, stream: int, *args: Any) -> None:
        run(stream, *args)
        if stream == DEFAULT_STREAM:
            self.device.may_run_for_ever = True


def has_while_loop(body: Body) -> bool:
    return any(isinstance(node, DoWhile) for node in descendants(body))


def _one_after_another(runners: Sequence[Runner]) -> Runner:
    def run_all(*args: Any) -> None:
        for run in runners:
            run(*args)

    return runners[0] if len(runners) == 1 else run_all


def _depends_on_data(node: Node) -> bool:
    loops = (each for each in host_nodes((node,)) if not isinstance(each, Launch))
    return any(expr.arrays for loop in loops for expr in expressions(loop))


def _value(expr: Expr, values: Mapping[str, int], element: _Reader) -> int:
    return evaluate(
        expr, values, lambda at: element(at.array, _value(at.index[0], values, element))
    )


def _goes_on(loop: DoWhile, values: Mapping[str, int], element: _Reader) -> bool:
    # A statement that a guard has skipped might be the one that ends the loop.
    return bool(_value(loop.condition, values, element)) and not element(ERROR_FLAG, 0)


def _steps(body: Body, values: dict[str, int], element: _Reader = lambda *_: 0) -> Iterator[_Step]:
    for node in body:
        if isinstance(node, For):
            start, stop = (_value(end, values, element) for end in (node.start, node.stop))
            for value in range(start, stop):
                values[node.iname] = value
                yield from _steps(node.body, values, element)
        elif isinstance(node, DoWhile):
            yield from _steps(node.body, values, element)
            while _goes_on(node, values, element):
                yield from _steps(node.body, values, element)
        elif isinstance(node, Launch):
            grid, block = _shape(node.grid, values), _shape(node.block, values)
            if min(*grid, *block) > 0:
                yield _Step(node, grid, block, [values[iname] for iname in node.indices])


def _shape(loops: tuple[HardwareLoop, ...], values: Mapping[str, int]) -> Shape:
    x, y, z = (evaluate(count, values) for count in counts_of(loops))
    return x, y, z
