"""Intrinsics as CUDA: a call of one small function for each, in the namespace `ptx`."""

from dataclasses import dataclass
from textwrap import dedent, fill, indent

from kernelgen.ir.expr import Access, Expr
from kernelgen.lower.intrinsics import (
    AcquireStage,
    AsyncCopy,
    CommitGroup,
    ConsumerBarrier,
    FmaPair,
    InitStages,
    LoadMatrices,
    MaskPair,
    Multiply,
    Pack,
    PickBytes,
    ProxyFence,
    Queue,
    RefillStage,
    RegisterFence,
    ReleaseStage,
    SetRegisters,
    TmaCopy,
    TransposeQuad,
    WaitGroup,
    WgmmaFence,
)
from kernelgen.lower.program import Intrinsic
from kernelgen.targets.expressions import Expressions


@dataclass(frozen=True)
class _Definition:
    name: str
    text: str
    needs: "tuple[_Definition, ...]" = ()


def _function(
    name: str,
    parameters: str,
    body: str,
    *needs: _Definition,
    result: str = "void",
    is_template: bool = False,
) -> _Definition:
    """A template takes a constant `N`."""
    head = f"__device__ inline {result} {name}({parameters})"
    if is_template:
        head = f"template <int N> {head}"
    return _Definition(name, f"{head} {{\n{indent(dedent(body).strip(), '  ')}\n}}", needs)


def _instruction(name: str, ptx: str) -> _Definition:
    return _function(name, "", f'asm volatile("{ptx};" ::: "memory");')


def _counted_instruction(name: str, ptx: str) -> _Definition:
    return _function(name, "", f'asm volatile("{ptx} %0;" :: "n"(N) : "memory");', is_template=True)


def _placeholders(start: int, count: int) -> str:
    return "{" + ", ".join(f"%{at}" for at in range(start, start + count)) + "}"


_SHARED = _function(
    "shared",
    "const void *pointer",
    "return (unsigned)__cvta_generic_to_shared(pointer);",
    result="unsigned",
)

# Waits and fences

_COMMIT = {
    Queue.CP_ASYNC: _instruction("commit_copies", "cp.async.commit_group"),
    Queue.WGMMA: _instruction("commit_products", "wgmma.commit_group.sync.aligned"),
}
_WAIT = {
    Queue.CP_ASYNC: _counted_instruction("wait_for_copies", "cp.async.wait_group"),
    Queue.WGMMA: _counted_instruction("wait_for_products", "wgmma.wait_group.sync.aligned"),
}
_PROXY_FENCE = _instruction("fence_proxy_async", "fence.proxy.async.shared::cta")
_WGMMA_FENCE = _instruction("fence_products", "wgmma.fence.sync.aligned")
_CONSUMER_BARRIER = _counted_instruction("barrier_of", "bar.sync 1,")
_SET_REGISTERS = {
    True: _counted_instruction("take_registers", "setmaxnreg.inc.sync.aligned.u32"),
    False: _counted_instruction("give_up_registers", "setmaxnreg.dec.sync.aligned.u32"),
}
_SUM_CONSTRAINTS = {"float32": "f", "float64": "d", "int32": "r"}


def _register_fence(dtype: str, c_type: str) -> _Definition:
    name, letter = "hold" if dtype == "float32" else f"hold_{dtype}", _SUM_CONSTRAINTS[dtype]
    body = f"""
    #pragma unroll
    for (int at = 0; at < N; ++at) asm volatile("" : "+{letter}"(sums[at]) :: "memory");"""
    return _function(name, f"{c_type} *sums", body, is_template=True)


# Copies into local memory

_MBARRIER = "unsigned long long *"
_TENSOR_MAP = _Definition(
    "TensorMap", "struct __align__(64) TensorMap { unsigned long long opaque[16]; };"
)
_INIT_STAGES = _function(
    "set_up_stages",
    f"{_MBARRIER}barriers, int stages, int warps",
    """
    for (int at = 0; at < 2*stages; ++at)
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
        :: "r"(shared(barriers + at)), "r"(at < stages ? 1 : warps) : "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");""",
    _SHARED,
)
_AWAIT_PHASE = _function(
    "await_phase",
    f"{_MBARRIER}barrier, unsigned parity",
    """
    asm volatile("{ .reg .pred done; retry: "
      "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra retry; }"
      :: "r"(shared(barrier)), "r"(parity) : "memory");""",
    _SHARED,
)
_ACQUIRE = _function(
    "acquire",
    f"{_MBARRIER}full, unsigned *phases, int stage",
    """
    await_phase(full, *phases >> stage & 1);
    *phases ^= 1u << stage;""",
    _AWAIT_PHASE,
)
_RELEASE = _function(
    "release",
    f"{_MBARRIER}empty",
    """
    __syncwarp();
    if (threadIdx.x % 32 == 0)
      asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];"
        :: "r"(shared(empty)) : "memory");""",
    _SHARED,
)
_REFILL = _function(
    "refill",
    f"{_MBARRIER}empty, unsigned *phases, int stage, {_MBARRIER}full, unsigned bytes",
    """
    await_phase(empty, ~*phases >> stage & 1);
    *phases ^= 1u << stage;
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
      :: "r"(shared(full)), "r"(bytes) : "memory");""",
    _AWAIT_PHASE,
)


def _cp_async(nbytes: int) -> _Definition:
    cache = "cg" if nbytes == 16 else "ca"
    body = f"""
    asm volatile("cp.async.{cache}.shared.global [%0], [%1], {nbytes};"
      :: "r"(shared(to)), "l"(__cvta_generic_to_global(from)) : "memory");"""
    return _function(f"copy_{nbytes}_bytes", "void *to, const void *from", body, _SHARED)


def _tma_copy(rank: int) -> _Definition:
    corner = [f"x{axis}" for axis in range(rank)]
    inputs = ", ".join(f'"r"({x})' for x in corner)
    body = f"""
    asm volatile("cp.async.bulk.tensor.{rank}d.shared::cluster.global"
      ".mbarrier::complete_tx::bytes [%0], [%1, {_placeholders(3, rank)}], [%2];"
      :: "r"(shared(to)), "l"(map), "r"(shared(full)), {inputs} : "memory");"""
    parameters = f"void *to, const TensorMap *map, {_MBARRIER}full, int {', int '.join(corner)}"
    return _function(f"copy_box_{rank}d", parameters, body, _SHARED, _TENSOR_MAP)


# Fragments and tensor cores

_PACK = _function(
    "pack", "unsigned *word, unsigned low, unsigned high", "*word = low | high << 16;"
)
_PACK_BYTES = _function(
    "pack_bytes",
    f"unsigned *word, {', '.join(f'unsigned char {byte}' for byte in 'abcd')}",
    "*word = a | b << 8 | c << 16 | (unsigned)d << 24;",
)
_PICK_BYTES = _function(
    "pick_bytes",
    "unsigned *word, unsigned low, unsigned high, int selector",
    'asm("prmt.b32 %0, %1, %2, %3;" : "=r"(*word) : "r"(low), "r"(high), "r"(selector));',
)
_MASK_PAIR = _function(
    "mask_pair",
    "unsigned *word, unsigned mask, unsigned bits",
    'asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(*word) : "r"(mask*0x10001), "r"(bits*0x10001));',
)
_TRANSPOSE_QUAD = _function(
    "transpose_quad",
    "void *pairs",
    """
    unsigned *words = (unsigned *)pairs;
    #pragma unroll
    for (int step = 0; step < 4; ++step) {
      const int distance = 1 + step/2, low = step % 2*(2/distance), high = low + distance;
      const bool is_high = threadIdx.x & distance;
      const unsigned got = __shfl_xor_sync(~0u, is_high ? words[low] : words[high], distance);
      words[low] = is_high ? got : words[low];
      words[high] = is_high ? words[high] : got;
    }""",
)
_DESCRIBE = _function(
    "describe",
    "const void *tile, unsigned long long layout",
    """
    // As a distance from the start, the address folds into one addition.
    const unsigned units = (unsigned)((const char *)tile - kg_shared)/16 + shared(kg_shared)/16;
    return layout >> 32 << 32 | ((unsigned)layout + units);""",
    _SHARED,
    result="unsigned long long",
)
_CONSTRAINTS = {
    "uint32": '"r"({})',
    "float32": '"r"(__float_as_uint({}))',
    "float64": '"d"({})',
}
"""How `asm` takes a fragment's register of each dtype."""


def _rounded_pack(dtype: str) -> _Definition:
    short = "f16" if dtype == "float16" else "bf16"
    body = f'asm volatile("cvt.rn.{short}x2.f32 %0, %1, %2;" : "=r"(*word) : "f"(high), "f"(low));'
    return _function(f"pack_{short}", "unsigned *word, float low, float high", body)


def _fma_pair(dtype: str) -> _Definition:
    short = "f16" if dtype == "float16" else "bf16"
    body = f"""
    asm("fma.rn.{short}x2 %0, %0, %1, %2;"
      : "+r"(*word) : "r"(a0 | a1 << 16), "r"(b0 | b1 << 16));"""
    halves = ", ".join(f"unsigned {name}" for name in ("a0", "a1", "b0", "b1"))
    return _function(f"fma_{short}", f"unsigned *word, {halves}", body)


def _ldmatrix(count: int, transposed: bool) -> _Definition:
    suffix, modifier = ("_transposed", ".trans") if transposed else ("", "")
    ptx = f"ldmatrix.sync.aligned.m8n8.x{count}{modifier}.shared.b16"
    words = ", ".join(f'"=r"(to[{at}])' for at in range(count))
    body = f"""
    asm volatile("{ptx} {_placeholders(0, count)}, [%{count}];"
      : {words} : "r"(shared(row)) : "memory");"""
    name = f"load_matrices_x{count}{suffix}"
    return _function(name, "unsigned *to, const void *row", body, _SHARED)


def _product(name: str, node: Multiply, show: Expressions) -> _Definition:
    instruction = node.instruction
    letter = _SUM_CONSTRAINTS[instruction.accumulator]
    sums = [f'"+{letter}"(d[{offset}])' for offset in node.offsets]
    parameters = [f"{show.type(instruction.accumulator)} *d"]
    fields: dict[str, object] = {"d": _placeholders(0, len(sums))}
    factors: list[str] = []
    for matrix in "ab":
        descriptor, first = node.descriptors.get(matrix), len(sums) + len(factors)
        fields[f"{matrix}_transposed"] = int(bool(descriptor and descriptor.transposed))
        if descriptor:
            parameters.append(f"const void *{matrix}")
            factors.append(f'"l"(describe({matrix}, {descriptor.bits:#x}))')
            fields[matrix] = f"%{first}"
        else:
            dtype = instruction.register_dtype
            count = instruction.registers(matrix) // instruction.packing
            parameters.append(f"const {show.type(dtype)} *{matrix}")
            factors += (_CONSTRAINTS[dtype].format(f"{matrix}[{at}]") for at in range(count))
            fields[matrix] = _placeholders(first, count)
    ptx = instruction.ptx.format(**fields, adds="adds" if node.adds else 1)
    if node.adds:
        ptx = f"{{ .reg .pred adds; setp.ne.b32 adds, %{len(sums) + len(factors)}, 0; {ptx} }}"
        parameters.append("int adds")
        factors.append('"r"(adds)')
    statement = _wrapped_asm(ptx, sums, factors)
    if node.descriptors:
        return _function(name, ", ".join(parameters), f'{statement} : "memory");', _DESCRIBE)
    return _function(name, ", ".join(parameters), f"{statement});")


def _wrapped_asm(ptx: str, outputs: list[str], inputs: list[str]) -> str:
    """An `asm` statement in short lines, but for its end."""
    text = fill(ptx, 90, break_long_words=False, break_on_hyphens=False).replace("\n", ' "\n  "')
    lines = [f'asm volatile("{text}"']
    for operands in (", ".join(outputs), ", ".join(inputs)):
        lines.append(fill(operands, 96, initial_indent="  : ", subsequent_indent="    "))
    return "\n".join(lines)


class Ptx:
    """Spells intrinsics, and keeps the functions that they need in the prelude."""

    def __init__(self, show: Expressions) -> None:
        self.show = show
        self._defined: dict[str, str] = {}
        self._products: dict[object, _Definition] = {}

    def statement(self, node: Intrinsic) -> str:
        call, at = self._call, self._address
        match node:
            case CommitGroup(queue):
                return call(_COMMIT[queue])
            case WaitGroup(queue, pending):
                return call(_WAIT[queue], constant=pending)
            case ProxyFence():
                return call(_PROXY_FENCE)
            case WgmmaFence():
                return call(_WGMMA_FENCE)
            case RegisterFence(registers, count):
                dtype = self.show.program.type_of(registers)
                fence = _register_fence(dtype, self.show.type(dtype))
                return call(fence, at(registers), constant=count)
            case ConsumerBarrier(threads):
                return call(_CONSUMER_BARRIER, constant=threads)
            case AsyncCopy(target, source, nbytes):
                return call(_cp_async(nbytes), at(target), at(source))
            case InitStages(mbarriers, stages, warps):
                return call(_INIT_STAGES, at(mbarriers), stages, warps)
            case AcquireStage(full, phases, stage):
                return call(_ACQUIRE, at(full), at(phases), stage)
            case ReleaseStage(empty):
                return call(_RELEASE, at(empty))
            case RefillStage(empty, phases, stage, full, nbytes):
                return call(_REFILL, at(empty), at(phases), stage, at(full), nbytes)
            case TmaCopy(target, name, full, corner):
                tensor_map = f"&{self.show.names[name]}"
                return call(_tma_copy(len(corner)), at(target), tensor_map, at(full), *corner)
            case LoadMatrices(fragment, row, count, transposed):
                return call(_ldmatrix(count, transposed), at(fragment), at(row))
            case Pack(register, elements) if len(elements) == 4:
                return call(_PACK_BYTES, at(register), *elements)
            case Pack(register, elements, _, rounding):
                return call(_rounded_pack(rounding) if rounding else _PACK, at(register), *elements)
            case PickBytes(register, words, selector):
                return call(_PICK_BYTES, at(register), *words, selector)
            case MaskPair(register, mask, bits):
                return call(_MASK_PAIR, at(register), hex(mask), hex(bits))
            case FmaPair(register, factors, addends, dtype):
                return call(_fma_pair(dtype), at(register), *factors, *addends)
            case SetRegisters(count, is_more):
                return call(_SET_REGISTERS[is_more], constant=count)
            case TransposeQuad(words):
                return call(_TRANSPOSE_QUAD, at(words))
        assert isinstance(node, Multiply)
        adds = [node.adds] if node.adds else []
        return call(self._product_for(node), at(node.sums), *map(at, node.factors), *adds)

    def _address(self, element: Access) -> str:
        return f"&{self.show(element)}"

    def _call(
        self, function: _Definition, *args: Expr | str | int, constant: int | None = None
    ) -> str:
        texts = [self.show(arg) if isinstance(arg, Expr) else str(arg) for arg in args]
        self._define(function)
        template = "" if constant is None else f"<{constant}>"
        return f"ptx::{function.name}{template}({', '.join(texts)});"

    def _define(self, definition: _Definition) -> None:
        if definition.name not in self._defined:
            for needed in definition.needs:
                self._define(needed)
            self._defined[definition.name] = definition.text
            self.show.prelude["ptx"] = "\n".join(["namespace ptx {", *self._defined.values(), "}"])

    def _product_for(self, node: Multiply) -> _Definition:
        key = node.instruction, node.offsets, bool(node.adds), *node.descriptors.items()
        if key not in self._products:
            name = node.instruction.name
            if not name.startswith(("mma_", "wgmma_")):
                # A user's name for an instruction could be that of another function here.
                name = f"mma_{name}"
            while name in self._defined:
                name += f"_{len(self._products)}"
            self._products[key] = _product(name, node, self.show)
        return self._products[key]
