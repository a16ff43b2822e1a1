"""Time attention from its formula beside torch's back ends, on CUDA or else on the CPU."""

import argparse
import ctypes
import subprocess
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import process_time
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import kernelgen as kg
from benchmarks.measure import check, race
from kernelgen.lower.machine import MACHINES

DEVICE, DTYPE = ("cuda", "bfloat16") if torch.cuda.is_available() else ("cpu", "float32")
TOKENS = 16 * 16384 if DEVICE == "cuda" else 8192
FORMULA = """
for h, i
    <float32> s[j] = {score}
    top = max(j, s[j])
    total = sum(j, exp(s[j] - top))
    o[h,i,e] = sum(j, exp(s[j] - top)/total*v[h//{group},j,e])
end
"""


class Case(NamedTuple):
    length: int = 4096
    head: int = 128
    causal: bool = True
    window: int = 0
    score: str = "s"
    """In terms of the scaled product `s`, for kernelgen and for torch alike."""
    group: int = 1
    way: str = "call"

    @property
    def is_plain(self):
        return not self.window and self.score == "s" and self.group == 1

    def is_kept(self, i, j):
        return ((j <= i) | (not self.causal)) & ((j > i - self.window) | (not self.window))

    @property
    def score_mod(self):
        return eval(f"lambda s, b, h, i, j: {self.score}", {"tanh": torch.tanh})


ON_A_GPU = {
    "4096": Case(causal=False),
    "4096 causal": Case(),
    "16384": Case(16384, causal=False),
    "16384 causal": Case(16384),
    "head 64": Case(head=64, causal=False),
    "head 64 causal": Case(head=64),
    "4001": Case(4001, causal=False),
    "4001 causal": Case(4001),
    "window": Case(window=1024),
    "soft cap": Case(score="30*tanh(s/30)"),
    "position bias": Case(score="s + (j - i)/64"),
    "scores near 200": Case(window=1000, score="s + 200"),
    "shared key heads": Case(group=4),
    "training": Case(causal=False, way="backward"),
    "training causal": Case(way="backward"),
    "mma.sync": Case(causal=False, way="mma"),
    "exported": Case(way="export"),
}
ON_A_CPU = {"2048": Case(2048, causal=False), "2048 causal, head 64": Case(2048, 64)}
CASES = ON_A_GPU if DEVICE == "cuda" else ON_A_CPU


def kernel(case):
    bounds = "0<=j<=i" if case.causal else "0<=j<T"
    bounds += f" and j>i-{case.window}" if case.window else ""
    product = f"sum(d, q[h,i,d]*k[h//{case.group},j,d])*{case.head**-0.5}"
    score = case.score.replace("s", f"({product})", 1)
    domain = f"0<=h<{case.group}*H and 0<=i<T and {bounds} and 0<=d,e<{case.head}"
    text = FORMULA.format(score=score, group=case.group)
    knl = kg.make_kernel(f"{{[h,i,j,d,e]: {domain}}}", text, name="attention")
    return kg.add_dtypes(knl, {"q,k,v,o": DTYPE})


def in_float64(case, q, k, v, rows=256):
    """The last rows of the last head."""
    j = torch.arange(case.length, device=DEVICE)
    i = j[-rows:, None]
    s = case.score_mod(q[-1, -rows:].double() @ k[-1].double().T * case.head**-0.5, 0, 0, i, j)
    return s.masked_fill(~case.is_kept(i, j), -torch.inf).softmax(-1) @ v[-1].double()


def peers(case, q, k, v):
    def by(backend):
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(q[None], k[None], v[None], is_causal=case.causal)[0]

    if case.is_plain:
        flash = {"flash attention": partial(by, SDPBackend.FLASH_ATTENTION)}
        return (
            flash if DEVICE == "cpu" else {"cuDNN": partial(by, SDPBackend.CUDNN_ATTENTION)} | flash
        )
    sizes = (1, 1, case.length, case.length)
    mask = create_block_mask(lambda b, h, i, j: case.is_kept(i, j), *sizes, DEVICE)
    options = {"score_mod": case.score_mod, "block_mask": mask}
    flex = torch.compile(flex_attention, dynamic=False)
    return {"FlexAttention": partial(flex, q[None], k[None], v[None], enable_gqa=True, **options)}


def exported(knl, args):
    """A call of the library that nvcc builds from the kernel's files."""
    folder = Path(tempfile.mkdtemp())
    _, source, _ = kg.export(knl, folder, "cuda")
    flags = ["-gencode=arch=compute_90a,code=sm_90a", "-shared", "-Xcompiler", "-fPIC"]
    subprocess.run(["nvcc", *flags, source, "-o", folder / "attention.so"], check=True)
    function = ctypes.CDLL(str(folder / "attention.so")).attention
    values = dict(zip("HT", map(ctypes.c_int64, args["k"].shape), strict=False))
    values |= {name: ctypes.c_void_p(tensor.data_ptr()) for name, tensor in args.items()}
    return partial(function, *(values[arg.name] for arg in knl.args), None)


def measure(name, case):
    heads = TOKENS * 128 // case.head // case.length
    shapes = [(heads // group, case.length, case.head) for group in (1, case.group, case.group, 1)]
    q, k, v, o = (
        torch.randn(shape, device=DEVICE, dtype=getattr(torch, DTYPE)) for shape in shapes
    )
    args, start = {"q": q, "k": k, "v": v, "o": o}, process_time()
    machine = replace(MACHINES["cuda"], capability=80) if case.way == "mma" else DEVICE
    kg.generate_source(knl := kg.autoschedule(kernel(case), machine), "cuda" if q.is_cuda else "c")
    seconds, rivals = process_time() - start, peers(case, q, k, v)
    ours = partial(kg.compile(knl, DEVICE), **args)
    if case.way == "export":
        ours, rivals = exported(knl, args), {"the call from Python": ours}
    ours()
    check(name, o[-1, -256:].double(), in_float64(case, q, k, v), 2**-7 if q.is_cuda else 1e-5)
    if case.way == "backward":
        leaves, layer = [x.requires_grad_() for x in (q, k, v)], kg.to_torch(kernel(case))

        def trained(forward):
            return lambda: torch.autograd.grad(forward(), leaves, o)

        ours = trained(partial(layer, q=q, k=k, v=v))
        rivals = {rival: trained(forward) for rival, forward in rivals.items()}
        exact = torch.autograd.grad(in_float64(case, q, k, v, case.length), leaves, o[-1].double())
        for got, wanted in zip(ours(), exact, strict=True):
            check(name, got[-1], wanted[-1], 2**-6)
    ratios = (f"{race(ours, f, DEVICE).speedup:.2f} of {rival}" for rival, f in rivals.items())
    print(f"{name}: {', '.join(ratios)}; from text to source in {seconds:.1f} s", flush=True)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.attention", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    for name in parser.parse_args().only:
        measure(name, CASES[name])


if __name__ == "__main__":
    main()
