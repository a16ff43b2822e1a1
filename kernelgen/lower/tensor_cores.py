"""Tensorized statements on CUDA: loading fragments of the factors, and issuing the instructions."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import cast

import numpy as np

from kernelgen.check.checker import Proof
from kernelgen.check.fit import Fit, Operand
from kernelgen.errors import DeviceError
from kernelgen.ir.affine import Affine, affine, constant, substitution, variable
from kernelgen.ir.dtypes import itemsize
from kernelgen.ir.expr import Access, Const, Expr, Op, Var
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.tags import INNERMOST
from kernelgen.lower.building import number, unrolled
from kernelgen.lower.context import Context
from kernelgen.lower.environment import Environment
from kernelgen.lower.fragment_code import FragmentTask, fragment_code
from kernelgen.lower.intrinsics import Descriptor, LoadMatrices, Multiply, Pack
from kernelgen.lower.machine import WARP, Machine
from kernelgen.lower.program import Body, Launch, Node, Store
from kernelgen.lower.tree import JointTask, Repeat, Task, expand_placed, replace_tasks
from kernelgen.lower.values import Values

_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}
_DESCRIPTOR_UNIT = 16
"""The bytes in which a descriptor counts."""


@dataclass(frozen=True, eq=False, kw_only=True)
class TensorCoreTask(JointTask):
    """A product with its instruction's loops, and with the unrolled loops over its pieces."""

    fit: Fit

    @property
    def fragment_tiles(self) -> list[str]:
        """The tiles that the threads load into registers."""
        instruction, operands = self.fit.instruction, self.fit.operands
        return [each.corner.array for name, each in operands.items() if instruction.layout(name)]


def check_instructions(proof: Proof, machine: Machine) -> None:
    """Raise `DeviceError` if a CUDA device lacks an instruction, or the room for its factors."""
    placement = proof.placement
    for statement in placement.knl.statements if machine.capability else ():
        if not statement.mma:
            continue
        instruction = statement.mma.instruction
        needed = instruction.capability
        if machine.capability < needed or (instruction.exclusive and machine.capability != needed):
            raise DeviceError(
                f"{instruction.name} needs a GPU of compute capability {needed / 10}"
                f"{'' if instruction.exclusive else ' or more'}, but this one has "
                f"{machine.capability / 10}. Tensorize with another instruction, or not at all."
            )
        tiles = [placement.knl.named[name] for name in sorted(statement.value.arrays)]
        needs = sum(tile.element_count.const for tile in tiles) * itemsize(instruction.dtype)
        if needs > machine.local_bytes or any(placement.space(t.name) != "local" for t in tiles):
            raise DeviceError(
                f"{instruction.name} reads {' and '.join(repr(tile.label) for tile in tiles)} from "
                f"local memory, but they do not fit into this GPU's {machine.local_bytes} bytes. "
                "Use smaller tiles or fewer stages."
            )


def select_tensor_cores(env: Environment, launch: Launch) -> Launch:
    """Give each tensorized statement to its instruction. Other targets keep its scalar loops."""
    if not env.is_tensorized:
        return launch
    if not env.machine.capability:
        # Unrolled, an instruction's scalar meaning would take a compiler many seconds.
        return replace(launch, body=_without_unrolling(launch.body))

    def select(task: Task) -> Task:
        if task.statement.target.array in env.fragments:
            statement, tags = task.statement, env.knl.tags
            own = {iname for iname in statement.inames if tags.get(iname) in INNERMOST}
            loops = tuple(loop for loop in statement.loops if loop.iname not in own)
            domain = tuple(c for c in statement.domain if own.isdisjoint(c.names))
            outer = replace(statement, loops=loops, domain=domain)
            return FragmentTask(outer, position=task.position)
        # An integer sum that is too long for the instruction keeps its scalar loops.
        if not task.statement.mma or env.buffers[task.statement.target.array].dtype == "int64":
            return task
        return _tensor_core_task(env, task)

    return replace(launch, body=replace_tasks(launch.body, select))


def _without_unrolling(body: Body) -> Body:
    return tuple(
        replace(node, body=_without_unrolling(node.body), unrolled=False)
        if isinstance(node, Repeat)
        else node
        for node in body
    )


def _tensor_core_task(env: Environment, task: Task) -> TensorCoreTask:
    assert task.position is not None
    # `add_in_place` may have given it another target than its accumulator.
    fit = Fit(env.knl, replace(task.statement, target=env.knl.statements[task.position].target))
    for name in sorted(task.statement.value.arrays.difference(env.fragments)):
        env.symbols.align(name)
    inner = fit.inames.union(fit.pieces)
    loops = tuple(loop for loop in task.statement.loops if loop.iname not in inner)
    outer = replace(task.statement, loops=loops, domain=fit.domain)
    return TensorCoreTask(outer, position=task.position, fit=fit)


def emit_tensor_cores(env: Environment, launch: Launch) -> Launch:
    """Load each product's fragments for all its pieces, and then multiply piece by piece."""
    if not (env.is_tensorized and env.machine.capability):
        return launch
    body = expand_placed(launch.body, TensorCoreTask, partial(_product_code, env))
    return replace(launch, body=expand_placed(body, FragmentTask, partial(fragment_code, env)))


def _product_code(env: Environment, task: TensorCoreTask, context: Context) -> Body:
    fit = task.fit
    values = env.values(context.inside(fit.pieces))
    loads: list[Node] = []
    factors: dict[str, Access] = {}
    descriptors: dict[str, Descriptor] = {}
    for matrix, operand in fit.operands.items():
        if held := env.fragments.get(operand.corner.array):
            factors[matrix] = Access(held.tile, (*map(Var, held.loops), number(0)))
        elif fit.instruction.layout(matrix):
            in_digits = env.values(replace(values.context, in_digits=True))
            fragment = _Fragment(env, in_digits, fit, matrix)
            loads += fragment.by_ldmatrix() or unrolled(fragment.loops, fragment.loads())
            factors[matrix] = fragment.register(0)
        else:
            factors[matrix] = values.address(operand.corner)
            descriptors[matrix] = _descriptor(env, operand)
    sums = [_sum_at(task.statement.target, register) for register in fit.registers]
    multiply = Multiply(
        fit.instruction,
        values.address(sums[0]),
        (factors["a"], factors["b"]),
        tuple((values.offset(cell) - values.offset(sums[0])).const for cell in sums),
        descriptors,
        fit.statement.line,
    )
    return (*loads, *unrolled(fit.pieces, [multiply]))


def _sum_at(target: Access, register: dict[str, int]) -> Access:
    cell = substitution({iname: Const(at) for iname, at in register.items()})(target)
    assert isinstance(cell, Access)
    return cell


def _descriptor(env: Environment, operand: Operand) -> Descriptor:
    """The fields are those of the PTX manual's matrix descriptor."""
    tile, buffer = env.knl.named[operand.corner.array], env.buffers[operand.corner.array]
    assert tile.swizzle
    rows, columns = tile.axis_order[-2:]
    row_bytes = tile.swizzle.width * itemsize(buffer.dtype)
    transposed = operand.axis_along(columns) != "k"
    # Only a transposed factor reaches from one panel into the next.
    leading = tile.padded_shape[rows].const * row_bytes // _DESCRIPTOR_UNIT if transposed else 1
    stride = 8 * row_bytes // _DESCRIPTOR_UNIT
    return Descriptor(leading << 16 | stride << 32 | _SWIZZLE_MODES[row_bytes] << 62, transposed)


class _Fragment:
    """The registers in which a thread holds its part of a factor, for all the pieces."""

    def __init__(self, env: Environment, values: Values, fit: Fit, matrix: str) -> None:
        self.values, self.fit, self.matrix = values, fit, matrix
        self.operand, self.instruction = fit.operands[matrix], fit.instruction
        self.tile = env.knl.named[self.operand.corner.array]
        self.loops = {i: n for i, n in fit.pieces.items() if i in self.operand.corner.names}
        self.count = self.instruction.registers(matrix) // self.instruction.packing
        shape = (*(loop.stop for loop in self.loops.values()), self.count)
        self.name = env.symbols.add_buffer(
            f"{self.tile.name}_fragment", self.instruction.register_dtype, "private", *shape
        )

    def register(self, at: int) -> Access:
        return Access(self.name, (*map(Var, self.loops), number(at)))

    def loads(self) -> Iterator[Node]:
        packing, line = self.instruction.packing, self.fit.statement.line
        for at in range(self.count):
            elements = tuple(self._element(packing * at + part) for part in range(packing))
            if packing > 1:
                yield Pack(self.register(at), elements, line)
            else:
                yield Store(self.register(at), elements[0], line)

    def _element(self, at: int) -> Expr:
        position = self.instruction.position(self.matrix, self.fit.mma.thread, constant(at))
        element = self.values.address(self.operand.element(position))
        if rounding := self.instruction.rounding:
            return Op(rounding, (element,), self.instruction.dtype)
        return element

    def by_ldmatrix(self) -> Body | None:
        """Each eighth of a warp points at eight rows of 16 bytes, which must be aligned."""
        fastest = self.operand.axis_along(self.tile.axis_order[-1])
        suits = self.count in (1, 2, 4) and _suits_ldmatrix(self.instruction, self.matrix)
        packing, swizzle = self.instruction.packing, self.tile.swizzle
        run = 4 * packing
        # It transposes only elements of 16 bits.
        is_loadable = fastest == "k" or (fastest and packing == 2)
        if not (is_loadable and suits) or (swizzle and swizzle.chunk != run):
            return None
        lane = self.fit.mma.thread
        corner = self.instruction.position(self.matrix, Affine(), lane // 8 % self.count * packing)
        slowest = next(axis for axis in corner if axis != fastest)
        row = self.operand.element(corner | {slowest: corner[slowest] + lane % 8})
        column = affine(row.index[self.tile.axis_order[-1]])
        if column % run != Affine() or self.values.offset(row) % run != Affine():
            return None
        loops, first, count = dict(self.loops), self.register(0), self.count
        if count == 2 and loops and len(loops[last := [*loops][-1]]) % 2 == 0:
            # One instruction loads two pieces, for which each half of the warp points at one.
            loops[last], count, even = range(len(loops[last]) // 2), 4, 2 * variable(last)
            row = cast(Access, substitution({last: even + lane // (WARP // 2)})(row))
            first = Access(self.name, (*first.index[:-2], self.values.index(even), number(0)))
        line, transposed = self.fit.statement.line, fastest != "k"
        load = LoadMatrices(first, self.values.address(row), count, transposed, line)
        return unrolled(loops, [load])


@cache
def _suits_ldmatrix(instruction: Instruction, matrix: str) -> bool:
    """Whether each register of a warp is a matrix of 8 rows, each in four threads."""
    if (packing := instruction.packing) == 1 or instruction.threads != WARP:
        return False
    t, r = np.indices((WARP, instruction.registers(matrix)))
    held, corner = (instruction.position(matrix, *at) for at in ((t, r), (0 * t, r - r % packing)))
    steps = {axis: packing * (t % 4) + r % packing if axis == "k" else t // 4 for axis in held}
    return all(np.array_equal(held[axis], corner[axis] + steps[axis]) for axis in held)
