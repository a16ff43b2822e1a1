"""CUDA C++, which needs no headers."""

import json
from math import prod

from kernelgen.ir.cached import cached
from kernelgen.ir.dtypes import itemsize
from kernelgen.ir.expr import Access, Const, Expr
from kernelgen.limits import THREADS_PER_BLOCK
from kernelgen.lower.program import ERROR_FLAG, Intrinsic, Launch, Node
from kernelgen.targets import dialects
from kernelgen.targets.gpu import (
    GpuWriter,
    dynamic_bytes,
    exposed_to_stale_loads,
    fixed_block,
    local_layout,
)
from kernelgen.targets.ptx import Ptx
from kernelgen.targets.writer import Lines, ascii_text, entry_name


class CudaWriter(GpuWriter):
    dialect = dialects.CUDA

    @cached
    def ptx(self) -> Ptx:
        return Ptx(self.show)

    def launch_notes(self, launch: Launch) -> Lines:
        yield from super().launch_notes(launch)
        if size := dynamic_bytes(self.program, launch):
            yield f"It takes {size} bytes of dynamic shared memory."
        for each in launch.tensor_maps:
            extents, box = ", ".join(map(self.show, each.extents)), ", ".join(map(str, each.box))
            yield (
                f"{self.names[each.name]} maps {self.names[each.array]} as ({extents}), in boxes "
                f"of ({box}) with a swizzle of {each.swizzle} bytes."
            )

    def kernel_head(self) -> Lines:
        launch, block = self.launch, fixed_block(self.launch)
        bounds = str(prod(block) if block else THREADS_PER_BLOCK)
        if launch.resident_blocks:
            bounds += f", {launch.resident_blocks}"
        linkage = "static" if self.style.static else 'extern "C"'
        yield f"{linkage} __global__ void __launch_bounds__({bounds})"
        maps = (self.names[each.name] for each in launch.tensor_maps)
        more = (f"const __grid_constant__ ptx::TensorMap {name}" for name in maps)
        start = entry_name(self.program, launch)
        exposed = () if self.style.checks_ptx else exposed_to_stale_loads(self.program, launch)
        yield from self.signature(start, launch.indices, launch.exchanged.union(exposed), more)

    def barrier(self) -> str:
        return "__syncthreads();"

    def vector_type(self, dtype: str, count: int) -> str:
        """NVIDIA's compiler draws no conclusions from types about what may alias."""
        if dtype in ("float32", "float64"):
            return f"{self.show.type(dtype)}{count}"
        size = count * itemsize(dtype)
        return self.show.type(f"uint{8 * size}") if size <= 4 else f"uint{size // 4}"

    def special(self, node: Node) -> Lines:
        if isinstance(node, Intrinsic):
            yield self.ptx.statement(node)
        else:
            yield from super().special(node)

    def assignment(self, target: Expr, value: Expr) -> str:
        is_failure = isinstance(target, Access) and target.array == ERROR_FLAG
        if self.style.asserts and is_failure and isinstance(value, Const):
            reason = self.program.failures[int(value.value.real) - 1].partition("\n")[0]
            # Knowing that it does not return, the compiler makes one test of several alike.
            failure = f"assert(!{json.dumps(ascii_text(reason))})"
            return f"{failure}, __trap(), __builtin_unreachable();"
        return super().assignment(target, value)

    def declaration(self, name: str) -> str:
        is_local = self.program.buffers[name].space == "local"
        if is_local and dynamic_bytes(self.program, self.launch):
            return self._in_dynamic_shared(name)
        text = super().declaration(name)
        if name in self.copied_wide:
            text = f"__align__(16) {text}"
        return f"__shared__ {text}" if is_local else text

    def _in_dynamic_shared(self, name: str) -> str:
        buffer, offset = (
            self.program.buffers[name],
            local_layout(self.program, self.launch)[0][name],
        )
        self.show.prelude["kg_shared"] = "extern __shared__ __align__(1024) char kg_shared[];"
        pointer = f"(*){self.extents(buffer)}" if buffer.shape else "*"
        array = f"*({self.show.type(buffer.dtype)} {pointer})&kg_shared[{offset}]"
        return f"auto &{self.names[name]} = {array}"
