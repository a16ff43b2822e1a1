"""Compiling CUDA with NVRTC. It needs neither a GPU nor the CUDA toolkit."""

from functools import cache
from typing import Any

from kernelgen.errors import DeviceError
from kernelgen.runtime.cache import cached_binary, kept_source
from kernelgen.runtime.ptx_loads import has_stale_loads


@cache
def _nvrtc() -> tuple[Any, str]:
    """The library and its version."""
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except Exception as error:
        raise DeviceError(
            f"NVRTC cannot be loaded ({str(error).splitlines()[0]}). "
            "Install it with `pip install cuda-bindings nvidia-cuda-nvrtc`."
        ) from None
    return nvrtc, f"{major}.{minor}"


def nvrtc_version() -> str:
    return _nvrtc()[1]


def architecture_for(capability: int, arch_specific: bool = False) -> str:
    """What to compile for. A GPU that NVRTC does not know gets PTX, which its driver compiles."""
    nvrtc, version = _nvrtc()
    known = nvrtc.nvrtcGetSupportedArchs()[1]
    if capability in known:
        return f"sm_{capability}a" if arch_specific else f"sm_{capability}"
    if capability < min(known):
        raise DeviceError(
            f"This GPU has compute capability {capability / 10}, and NVRTC {version} needs "
            f"{min(known) / 10} or more. Use it through OpenCL."
        )
    return f"compute_{max(each for each in known if each < capability)}"


def compile_cuda(
    source: str, architecture: str, fast_math: bool = False, debug: bool = False, fma: bool = True
) -> bytes:
    """The cubin for an `architecture` like "sm_90", or the PTX for one like "compute_90".

    With `debug`, profilers can show its lines.
    """
    options, name = [], "kernel.cu"
    if fast_math:
        options.append("--use_fast_math")
    if not fma:
        options.append("--fmad=false")
    if debug:
        options.append("--generate-line-info")
        # Profilers read the lines from the file that the code names.
        name = kept_source(source, ".cu") or name
    kind = "PTX" if architecture.startswith("compute_") else "CUBIN"
    return _product(kind, source, architecture, options, name)


def ptx_of(source: str, architecture: str, debug: bool = False) -> str:
    options = ["--generate-line-info"] if debug else []
    return _product("PTX", source, architecture, options).decode().rstrip("\0")


def assembler_log(source: str, architecture: str) -> str:
    """What ptxas says of each function's registers, spills and shared memory."""
    # It does not run when NVRTC's own cache has the code.
    options = ["--ptxas-options=-v", "--no-cache"]
    return _product("ProgramLog", source, architecture, options).decode(errors="replace")


def _product(
    kind: str, source: str, architecture: str, options: list[str], name: str = "kernel.cu"
) -> bytes:
    """`kind` is as in the name of the function that fetches it, such as `nvrtcGetCUBIN`."""
    nvrtc, version = _nvrtc()
    options = [f"--gpu-architecture={architecture}", "-w", *options]

    def fetch(program: Any, kind: str) -> bytes:
        content = bytearray(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{kind}")(program, content)
        return bytes(content)

    def build(*more: str) -> bytes:
        _, program = nvrtc.nvrtcCreateProgram(source.encode(), name.encode(), 0, [], [])
        try:
            given = [option.encode() for option in (*options, *more)]
            (failed,) = nvrtc.nvrtcCompileProgram(program, len(given), given)
            if failed:
                lines = fetch(program, "ProgramLog").decode(errors="replace").splitlines() or [""]
                reason = next((line for line in lines if "error" in line), lines[0])
                raise DeviceError(
                    f"NVRTC {version} cannot build this kernel for {architecture}.\n{reason}"
                )
            if not more and has_stale_loads(fetch(program, "PTX").decode()):
                return build("-D__restrict__=")
            return fetch(program, kind)
        finally:
            nvrtc.nvrtcDestroyProgram(program)

    return cached_binary((source, "checked nvrtc", version, kind, name, *options), build)
