"""OpenCL C."""

import re

from kernelgen.targets import dialects
from kernelgen.targets.gpu import GpuWriter, exposed_to_stale_loads, fixed_block
from kernelgen.targets.writer import Lines, entry_name


class OpenCLWriter(GpuWriter):
    dialect = dialects.OPENCL

    def header(self, code: str) -> Lines:
        yield from super().header(code)
        # No identifier is spelled like a type.
        if re.search(r"\bdouble\d*\b", code):
            yield "#pragma OPENCL EXTENSION cl_khr_fp64 : enable"

    def kernel_head(self) -> Lines:
        launch, block = self.launch, fixed_block(self.launch)
        yield f"__kernel __attribute__((reqd_work_group_size{block}))" if block else "__kernel"
        start = f"void {entry_name(self.program, launch)}"
        exposed = exposed_to_stale_loads(self.program, launch)
        yield from self.signature(start, launch.indices, launch.exchanged | exposed)

    def opening(self) -> Lines:
        # PoCL 7.1 can run a lone thread's code twice, unless it thinks that threads may differ.
        if self._has_one_thread():
            yield "if (get_local_id(0)) return;"
        for name, offset in self.offsets().items():
            yield f"{self.names[name]} += {offset} / sizeof *{self.names[name]};"

    def _has_one_thread(self) -> bool:
        return fixed_block(self.launch) == (1, 1, 1)

    def barrier(self) -> str:
        if self._has_one_thread():
            return "; // A barrier, of one thread."
        if self.launch.exchanged:
            return "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);"
        return "barrier(CLK_LOCAL_MEM_FENCE);"

    def vector_type(self, dtype: str, count: int) -> str:
        """By OpenCL's rules, a vector aliases only the type of its own elements."""
        if dtype == "complex64":
            return f"float{2 * count}"
        return f"{self.show.type(dtype)}{count}"

    def declaration(self, name: str) -> str:
        buffer, text = self.program.buffers[name], super().declaration(name)
        if name in self.copied_wide:
            text += " __attribute__((aligned(16)))"
        if buffer.space == "local":
            return f"__local {text}"
        # PoCL 7.1 can miscompile guarded, unrolled uses of an array that is only partly set.
        return f"{text} = {{0}}" if buffer.shape else text
