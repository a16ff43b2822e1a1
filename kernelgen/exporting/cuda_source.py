"""The source of a kernel that is exported for CUDA. It links with CUDA's runtime alone."""

from collections.abc import Iterator

from kernelgen.exporting.interface import Interface
from kernelgen.exporting.source import Source, call_of, describe_variant
from kernelgen.ir.dtypes import INDEX
from kernelgen.ir.expr import Access, Expr, Var, rewriter
from kernelgen.lower.host_plan import HostPlan
from kernelgen.lower.program import ERROR_FLAG, Body, DoWhile, For, Launch, TensorMap, counts_of
from kernelgen.targets.cuda import CudaWriter
from kernelgen.targets.expressions import PREFIX
from kernelgen.targets.gpu import dynamic_bytes
from kernelgen.targets.writer import Lines, Style, entry_name, indented

_HIGHEST_GRID = 65535
_START = """\
#include <cuda.h>
#include <cuda_runtime.h>
#include <stdio.h>

#pragma nv_diag_suppress declared_but_not_referenced, set_but_not_used
#define KG_COMPLEX(type, z) type{{z.real(), z.imag()}}
#define KG_TRY(call) do {{ if ((call) != cudaSuccess) return {error}; }} while (0)

template <typename T> static cudaError_t kg_read(T *value, const void *from, cudaStream_t stream)
{{
  const cudaError_t status = cudaMemcpyAsync(value, from, sizeof(T), cudaMemcpyDefault, stream);
  return status ? status : cudaStreamSynchronize(stream);
}}"""
_MULTIPROCESSORS = """\
static cudaError_t kg_count_multiprocessors(int *count)
{
  int device;
  const cudaError_t status = cudaGetDevice(&device);
  return status ? status : cudaDeviceGetAttribute(count, cudaDevAttrMultiProcessorCount, device);
}"""
_ENCODE = """\
static cudaError_t kg_encode(
    void *map, CUtensorMapDataType type, int rank, const void *array, const cuuint64_t *extents,
    const cuuint64_t *strides, const cuuint32_t *box, CUtensorMapSwizzle swizzle)
{
  // The driver's functions need a current context, which a new thread does not have yet.
  int device;
  cudaError_t status = cudaGetDevice(&device);
  if (status || (status = cudaSetDevice(device))) return status;
  void *found = NULL;
  status = cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, 0, NULL);
  if (status || !found) return cudaErrorNotSupported;
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  const CUresult result = ((decltype(&cuTensorMapEncodeTiled))found)(
      (CUtensorMap *)map, type, rank, (void *)array, extents, strides, box, steps,
      CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result ? cudaErrorInvalidValue : cudaSuccess;
}"""


class CudaSource(Source):
    def __init__(self, interface: Interface) -> None:
        super().__init__(interface)
        # The variants for large sizes also serve the grids that are too high.
        self._writers = [
            CudaWriter(plan.program, Style(flat_grid=plan.variant.wide_indices, static=True))
            for plan in self.plans
        ]

    def variants(self) -> list[str]:
        parts = [_START.format(error=self.interface.code("CUDA_ERROR"))]
        launches = [launch for plan in self.plans for launch in plan.program.launches]
        if any(launch.resident for launch in launches):
            parts.append(_MULTIPROCESSORS)
        if any(launch.tensor_maps for launch in launches):
            parts.append(_ENCODE)
        parts.append("namespace {")
        for number, (writer, plan) in enumerate(zip(self._writers, self.plans, strict=True)):
            start = f"// With {describe_variant(plan)}.\nnamespace kg_variant_{number} {{"
            parts.append(f"{start}\n{writer.text()}}}")
        return [*parts, "}", *self.helpers.values()]

    def serves(self, plan: HostPlan) -> Iterator[str]:
        if plan.variant.aligned and self.arrays:
            addresses = " | ".join(f"(uintptr_t){each.identifier}" for each in self.arrays)
            yield f"({addresses}) % 16 == 0"
        yield from super().serves(plan)
        if not plan.variant.wide_indices:
            yield from self.at_most(plan.grid_heights, _HIGHEST_GRID)

    def clear(self, pointer: str, size: str) -> str:
        return f"KG_TRY(cudaMemsetAsync({pointer}, 0, {size}, kg_stream));"

    def allocate_and_run(self, call: str) -> Lines:
        yield "void *kg_scratch = NULL;"
        yield "if (kg_bytes) {"
        yield "  const cudaError_t kg_status = cudaMallocAsync(&kg_scratch, kg_bytes, kg_stream);"
        yield "  if (kg_status == cudaErrorMemoryAllocation)"
        yield f"    return {self.interface.code('NO_MEMORY')};"
        yield "  KG_TRY(kg_status);"
        yield "}"
        yield f"kg_code = {call};"
        yield "if (kg_scratch) KG_TRY(cudaFreeAsync(kg_scratch, kg_stream));"
        yield "return kg_code;"

    def run(self, number: int, plan: HostPlan) -> Lines:
        return _Launches(self, plan, self._writers[number], f"kg_variant_{number}::").lines()


class _Launches:
    """The host's part of one variant."""

    def __init__(self, source: CudaSource, plan: HostPlan, writer: CudaWriter, scope: str) -> None:
        self.source, self.plan, self.writer, self.scope = source, plan, writer, scope
        self.program, self.show = plan.program, source.show
        self._reads = 0

    def lines(self) -> Lines:
        if any(launch.resident for launch in self.program.launches):
            yield "int kg_multiprocessors;"
            yield "KG_TRY(kg_count_multiprocessors(&kg_multiprocessors));"
        for launch in self.program.launches:
            if size := dynamic_bytes(self.program, launch):
                attribute = "cudaFuncAttributeMaxDynamicSharedMemorySize"
                yield f"KG_TRY(cudaFuncSetAttribute({self._kernel(launch)}, {attribute}, {size}));"
            for tensor_map in launch.tensor_maps:
                yield from self._encode(tensor_map, self._map_name(launch, tensor_map))
        yield from self._host_code(self.program.body)
        yield from self._read_failure()

    def _kernel(self, launch: Launch) -> str:
        return self.scope + entry_name(self.program, launch)

    def _map_name(self, launch: Launch, tensor_map: TensorMap) -> str:
        return f"kg_map_{launch.number}_{launch.tensor_maps.index(tensor_map)}"

    def _encode(self, tensor_map: TensorMap, name: str) -> Lines:
        size, swizzle = tensor_map.element_bytes, tensor_map.swizzle
        extents = (f"cuuint64_t({self.show(extent)})" for extent in tensor_map.extents)
        strides = [f"{size}*cuuint64_t({self.show(stride)})" for stride in tensor_map.strides[1:]]
        yield f"{self.scope}ptx::TensorMap {name};"
        yield f"const cuuint64_t {name}_extents[] = {{{', '.join(extents)}}};"
        yield f"const cuuint64_t {name}_strides[] = {{{', '.join(strides) or 0}}};"
        yield f"const cuuint32_t {name}_box[] = {{{', '.join(map(str, tensor_map.box))}}};"
        arguments = [
            f"&{name}",
            f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * size}",
            str(len(tensor_map.box)),
            self.source.pointer_to(tensor_map.array, self.plan),
            *(f"{name}_{part}" for part in ("extents", "strides", "box")),
            f"CU_TENSOR_MAP_SWIZZLE_{swizzle}B" if swizzle else "CU_TENSOR_MAP_SWIZZLE_NONE",
        ]
        yield from call_of("KG_TRY(kg_encode(", arguments, "));")

    def _read_failure(self) -> Lines:
        if self.program.failures:
            cell = self.source.pointer_to(ERROR_FLAG, self.plan)
            yield f"KG_TRY(kg_read(&kg_failure, {cell}, kg_stream));"

    def _with_data(self, *exprs: Expr) -> tuple[list[str], list[str]]:
        """The lines that read what `exprs` need from the device, and the expressions."""
        lines = []

        def read(node: Expr) -> Expr:
            if not isinstance(node, Access):
                return node
            self._reads += 1
            value = Var(f"{self._reads}")
            element = self.writer.show.type(self.program.buffers[node.array].dtype)
            address = f"({element} *){self.source.pointer_to(node.array, self.plan)}"
            address += f" + {self.show(node.index[0], PREFIX)}"
            lines.append(f"{element} kg_read_{self._reads};")
            lines.append(f"KG_TRY(kg_read(&kg_read_{self._reads}, {address}, kg_stream));")
            lines.append(f"const int64_t {self.show(value)} = kg_read_{self._reads};")
            return value

        rewrite = rewriter(read)
        return lines, [self.show(rewrite(expr), PREFIX) for expr in exprs]

    def _host_code(self, body: Body) -> Lines:
        for node in body:
            if isinstance(node, For):
                reads, (start, stop) = self._with_data(node.start, node.stop)
                iname = self.show(Var(node.iname))
                yield from reads
                yield f"for (int64_t {iname} = {start}; {iname} < {stop}; ++{iname}) {{"
                yield from indented(self._host_code(node.body))
                yield "}"
            elif isinstance(node, DoWhile):
                yield "while (true) {"
                yield from indented(self._host_code(node.body))
                reads, (goes_on,) = self._with_data(node.condition)
                # A statement that a guard has skipped might be the one that ends the loop.
                yield from indented([*reads, *self._read_failure()])
                yield f"  if (!{goes_on}{' || kg_failure' if self.program.failures else ''}) break;"
                yield "}"
            elif isinstance(node, Launch):
                yield "{"
                yield from indented(self._launch(node))
                yield "}"

    def _launch(self, launch: Launch) -> Lines:
        for name, loops in (("kg_grid", launch.grid), ("kg_block", launch.block)):
            yield f"int64_t {name}[] = {{{', '.join(map(self.show, counts_of(loops)))}}};"
        yield "if (kg_grid[0] > 0 && kg_grid[1] > 0 && kg_grid[2] > 0"
        yield "    && kg_block[0] > 0 && kg_block[1] > 0 && kg_block[2] > 0) {"
        if launch.resident:
            most = f"{launch.resident}*kg_multiprocessors"
            yield f"  if (kg_grid[0] > {most}) kg_grid[0] = {most};"
        grid = "kg_grid[0], kg_grid[1], kg_grid[2]"
        if self.writer.style.flat_grid:
            grid = "kg_grid[0]*kg_grid[1]*kg_grid[2]"
            yield f"  if ((double){grid} > INT32_MAX)"
            yield f"    return {self.source.interface.code('TOO_LARGE')};"
        index = self.writer.show.type(INDEX)
        arguments = [
            "&kg_config",
            self._kernel(launch),
            *self.source.launch_arguments(self.plan, self.writer.show, self.scope),
            *(f"({index}){self.show(Var(iname))}" for iname in launch.indices),
            *(self._map_name(launch, each) for each in launch.tensor_maps),
        ]
        yield f"  const cudaLaunchConfig_t kg_config = {{dim3({grid}),"
        yield "      dim3(kg_block[0], kg_block[1], kg_block[2]),"
        yield f"      {dynamic_bytes(self.program, launch)}, kg_stream, NULL, 0}};"
        yield from indented(call_of("KG_TRY(cudaLaunchKernelEx(", arguments, "));"))
        yield "}"
