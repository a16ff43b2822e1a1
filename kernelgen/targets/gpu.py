"""What CUDA and OpenCL share: a kernel for each launch, and a comment on how to launch them."""

from abc import abstractmethod
from collections.abc import Iterator

from kernelgen.ir.dtypes import INDEX, itemsize
from kernelgen.ir.expr import Access, Const, Expr
from kernelgen.lower.building import arithmetic, number
from kernelgen.lower.program import (
    Atomic,
    Barrier,
    Body,
    Buffer,
    Declare,
    DoWhile,
    For,
    HardwareLoop,
    Intrinsic,
    Launch,
    Node,
    Program,
    Store,
    VectorCopy,
    VectorStore,
    counts_of,
    descendants,
    expressions,
)
from kernelgen.targets.expressions import PREFIX, SUM
from kernelgen.targets.writer import Lines, Writer, entry_name, indented

_STATIC_SHARED_BYTES = 48 << 10
"""CUDA gives a block more than this only as dynamic shared memory."""


def local_layout(program: Program, launch: Launch) -> tuple[dict[str, int], int]:
    """Where each local array starts, in bytes, and how many they take together."""
    offsets, end = {}, 0
    for buffer in sorted(_local_buffers(program, launch), key=lambda buffer: -buffer.alignment):
        offsets[buffer.name] = end = end + -end % buffer.alignment
        end += buffer.element_count * itemsize(buffer.dtype)
    return offsets, end + -end % 16


def _local_buffers(program: Program, launch: Launch) -> list[Buffer]:
    declared = (program.buffers[node.name] for node in launch.body if isinstance(node, Declare))
    return [buffer for buffer in declared if buffer.space == "local"]


def dynamic_bytes(program: Program, launch: Launch) -> int:
    """The shared memory that a CUDA launch has to ask for: all that it uses, or none."""
    total = local_layout(program, launch)[1]
    placed = any(buffer.alignment > 16 for buffer in _local_buffers(program, launch))
    return total if placed or total > _STATIC_SHARED_BYTES else 0


def exposed_to_stale_loads(program: Program, launch: Launch) -> set[str]:
    """The arrays that a launch only loads from, if it also loads from one that it stores to.

    With `restrict`, they are what the fault in `runtime/ptx_loads.py` takes.
    """
    loaded, stored = set[str](), set[str]()
    for node in descendants(launch.body):
        parts = expressions(node)
        if isinstance(node, Store | Atomic | VectorCopy | VectorStore):
            stored.add(node.target.array)
            parts = (*node.target.index, *(part for part in parts if part is not node.target))
        loaded.update(*(part.arrays for part in parts))
    return loaded - stored if (loaded & stored).intersection(program.parameters) else set()


def fixed_block(launch: Launch) -> tuple[int, ...] | None:
    """The threads along the three axes, unless they depend on the sizes."""
    block = [int(count.value.real) for count in counts_of(launch.block) if isinstance(count, Const)]
    return tuple(block) if len(block) == 3 else None


class GpuWriter(Writer):
    launch: Launch
    """The one that is being written."""
    copied_wide: frozenset[str]
    """Those of its arrays that must be aligned for vectors."""

    @abstractmethod
    def kernel_head(self) -> Lines:
        """The attributes and the signature."""

    @abstractmethod
    def barrier(self) -> str: ...

    @abstractmethod
    def vector_type(self, dtype: str, count: int) -> str:
        """A type through which so many elements may be copied."""

    def opening(self) -> Lines:
        """What a kernel's body starts with."""
        yield from ()

    def header(self, code: str) -> Lines:
        yield from (f"// {line}" for line in self._host_code(self.program.body))
        yield from self.notes()
        if any(isinstance(node, VectorCopy | Intrinsic) for node in descendants(self.program.body)):
            yield "// Arrays start on multiples of 16 bytes."

    def _host_code(self, body: Body) -> Lines:
        for node in body:
            if isinstance(node, Launch):
                name, grid, block = entry_name(self.program, node), node.grid, node.block
                yield f"{name}: ({self._shape(grid)}) blocks of ({self._shape(block)}) threads"
                yield from indented(self.launch_notes(node))
            elif isinstance(node, For):
                yield self.loop_head(node)
                yield from indented(self._host_code(node.body))
            elif isinstance(node, DoWhile):
                yield "do"
                yield from indented(self._host_code(node.body))
                yield f"while ({self.show(node.condition)})"

    def _shape(self, loops: tuple[HardwareLoop, ...]) -> str:
        counts = {loop.axis: self.show(loop.count) for loop in loops}
        return ", ".join(counts.get(axis, "1") for axis in range(max(counts, default=0) + 1))

    def launch_notes(self, launch: Launch) -> Lines:
        if launch.resident:
            yield f"The blocks stride over the grid, so {launch.resident} a multiprocessor will do."

    def functions(self) -> Lines:
        for launch in self.program.launches:
            if launch.number > 0:
                yield ""
            yield from self._kernel(launch)

    def _kernel(self, launch: Launch) -> Lines:
        nodes = list(descendants(launch.body))
        copies = (node for node in nodes if isinstance(node, VectorCopy))
        self.launch = launch
        self.copied_wide = frozenset(end.array for c in copies for end in (c.target, c.source))
        used = frozenset().union(*(expr.names for node in nodes for expr in expressions(node)))
        yield from self.kernel_head()
        yield "{"
        for size, value in self.program.special_sizes if self.style.specialized else ():
            if size in used:
                yield f"  {self.names[size]} = {value};"
        yield from indented(self.opening())
        for loop, place in self._places():
            if loop.iname in used:
                yield f"  {self.definition(loop.iname, self._from_start(loop, place))}"
        yield from indented(self.lines(launch.body))
        yield "}"

    def _places(self) -> Iterator[tuple[HardwareLoop, str]]:
        """Each hardware loop, with the code that counts its iterations from zero."""
        stride: Expr | None = None
        for loop in self.launch.grid:
            if not self.style.flat_grid:
                yield loop, self.dialect.block_index[loop.axis]
                continue
            place = f"({self.show.type(INDEX)}){self.dialect.block_index[0]}"
            if stride:
                place += f" / {self.show(stride, PREFIX)}"
            yield loop, f"{place} % {self.show(loop.count, PREFIX)}"
            stride = arithmetic("multiply", stride, loop.count) if stride else loop.count
        for loop in self.launch.block:
            yield loop, self.dialect.thread_index[loop.axis]

    def _from_start(self, loop: HardwareLoop, place: str) -> str:
        if loop.start is number(0):
            return place
        return f"{self.show(loop.start, SUM)} + ({self.show.type(INDEX)})({place})"

    def loop_pragma(self, loop: For) -> Lines:
        if loop.kind in ("unrolled", "simd"):
            yield "#pragma unroll"

    def loop_step(self, loop: For) -> str:
        if loop.kind == "strided":
            return f"{self.names[loop.iname]} += {self.dialect.block_count}"
        return super().loop_step(loop)

    def special(self, node: Node) -> Lines:
        match node:
            case Barrier():
                yield self.barrier()
            case VectorCopy(target, source, count):
                yield f"{self._vector(target, count)} = {self._vector(source, count, 'const ')};"
            case _:
                raise NotImplementedError(f"{self.dialect.name} has no {type(node).__name__}")

    def _vector(self, first: Access, count: int, qualifier: str = "") -> str:
        buffer = self.program.buffers[first.array]
        space = self.dialect.pointer_spaces.get(str(buffer.space), "")
        return f"*({space}{qualifier}{self.vector_type(buffer.dtype, count)} *)&{self.show(first)}"
