"""Time the kernels that generate a token, which only stream their bytes, beside a copy of as many.

Results are checked against float64. Times are the GPU's, and no two calls in a row share weights.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

import kernelgen as kg
from benchmarks import ml
from benchmarks.measure import check

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROWS, GROUP = 16, 128
SHAPES = [(8192, 8192), (28672, 8192)] if DEVICE == "cuda" else [(64, 256)]
_CACHE_BYTES = 64 << 20 if DEVICE == "cuda" else 0


class Weights(NamedTuple):
    """`formula` gives w[j,k] to kernelgen and, with tensors for `j` and `k`, to torch."""

    formula: str
    dtype: torch.dtype
    packing: int = 1
    is_transposed: bool = False


WEIGHTS = {
    "int8, a scale for each row": Weights("bfloat16(q[j,k])*scale[j]", torch.int8),
    "int8, group scales": Weights("bfloat16(q[j,k])*scale[j,k//128]", torch.int8),
    "int4 in bytes": Weights(
        "(bfloat16((q[j,k//2] >> 4*(k%2)) & 15) - 8)*scale[j,k//128]", torch.uint8, 2
    ),
    "int4 in words, zero points": Weights(
        "(bfloat16((q[j,k//8] >> 4*(k%8)) & 15) - zero[j,k//128])*scale[j,k//128]", torch.int32, 8
    ),
    "int4 in words, zero points, [k,n]": Weights(
        "(bfloat16((q[k//8,j] >> 4*(k%8)) & 15) - zero[k//128,j])*scale[k//128,j]",
        torch.int32,
        8,
        is_transposed=True,
    ),
}


class Work(NamedTuple):
    kernel: kg.Kernel
    args: dict
    in_float64: Callable
    needed_bytes: int


def quantised(weights, n, depth, rows=ROWS):
    def laid_out(array):
        return array.T.contiguous() if weights.is_transposed else array

    limits, shape = torch.iinfo(weights.dtype), (n, depth // weights.packing)
    groups = (n, depth // GROUP) if f"//{GROUP}" in weights.formula else (n,)
    args = {
        "x": torch.randn(rows, depth, device=DEVICE).bfloat16(),
        "q": laid_out(
            torch.randint(limits.min, limits.max, shape, device=DEVICE).to(weights.dtype)
        ),
        "scale": laid_out(torch.rand(groups, device=DEVICE).bfloat16()),
    }
    if "zero" in weights.formula:
        args["zero"] = laid_out(torch.randint(16, groups, device=DEVICE).bfloat16())

    def in_float64():
        j, k = torch.arange(n, device=DEVICE)[:, None], torch.arange(depth, device=DEVICE)
        names = args | {"bfloat16": torch.Tensor.double, "k": k}
        parts = (eval(weights.formula, names | {"j": part}) for part in j.split(2048))
        return torch.cat([args["x"].double() @ part.T for part in parts], 1)

    domain = f"{{[i,j,k]: 0<=i<M and 0<=j<N and 0<=k<{GROUP}*G}}"
    knl = kg.make_kernel(domain, f"y[i,j] = sum(k, x[i,k]*({weights.formula}))", name="quantised")
    dtypes = {name: str(array.dtype).removeprefix("torch.") for name, array in args.items()}
    needed = sum(array.nbytes for array in args.values()) + 2 * rows * n
    return Work(kg.add_dtypes(knl, dtypes | {"y": "bfloat16"}), args, in_float64, needed)


def paged():
    case = next(case for case in ml.CASES if case.name == "paged_decode")
    args = case.inputs(DEVICE, int(DEVICE == "cuda"))
    needed = 2 * int(args["length"].sum()) * args["kc"][0, 0].nbytes + 2 * args["q"].nbytes

    def in_float64():
        caches = {name: args[name].double() for name in ("kc", "vc")}
        rows = zip(*(args[name].split(1) for name in ("q", "table", "length")), strict=True)
        return torch.cat([case.reference(q.double(), *caches.values(), *rest) for q, *rest in rows])

    return Work(case.kernel(), args, in_float64, needed)


WORK = {"paged decoding": paged} | {
    f"{name}, {n} x {depth}": partial(quantised, weights, n, depth)
    for name, weights in WEIGHTS.items()
    for n, depth in SHAPES
}


def gpu_seconds(calls):
    """For each of these calls, when the host is far ahead: the least of a few turns."""
    start, end, times = torch.cuda.Event(True), torch.cuda.Event(True), []
    calls = calls * -(-12 // len(calls))
    for _ in range(5):
        torch.cuda._sleep(2_000_000)
        start.record()
        for call in calls:
            call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3 / len(calls))
    return min(times)


def prepared(name, work, **choices):
    """Calls of ours and of a copy, on enough arrays that none stays in the cache."""
    function = kg.compile(kg.autoschedule(work.kernel, DEVICE, work.args, **choices), DEVICE)
    turns, output = range(1 + 3 * _CACHE_BYTES // work.needed_bytes), work.kernel.outputs[0]
    wanted = work.in_float64()
    args = work.args | {output: torch.empty_like(wanted, dtype=torch.bfloat16)}
    sets = [{name: array.clone() for name, array in args.items()} for _ in turns]
    function(**sets[0])
    check(name, sets[0][output].double(), wanted, 2**-7)
    halves = torch.randn(len(turns), 2, work.needed_bytes // 2048 * 256, device=DEVICE)
    return [partial(function, **args) for args in sets], [partial(a.copy_, b) for a, b in halves]


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.decoding", description=__doc__)
    parser.add_argument("--only", default="", metavar="SUBSTRING")
    wanted = parser.parse_args().only
    for name in (name for name in WORK if wanted in name):
        ours, copy = map(gpu_seconds, prepared(name, WORK[name]()))
        print(f"{name}: {ours * 1e6:.1f} µs, {copy / ours:.2f} of a copy", flush=True)


if __name__ == "__main__":
    main()
