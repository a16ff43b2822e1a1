"""The CPU on the suites and at shapes that nobody chose: geometric means and the worst cases."""

import copy
import os
import sys
from functools import partial
from importlib import import_module
from time import perf_counter

import numpy as np

import kernelgen as kg
from benchmarks import polybench, science
from benchmarks.functions import timed
from benchmarks.measure import check, optional
from benchmarks.shapes import drawn, summary
from benchmarks.suites import agree, fastest
from benchmarks.turns import Failure, apart, in_turns
from benchmarks.workloads import random

NUMBA = "`science.py`, beside the faster of Numba's serial and parallel code"
TEXT = "`science.py` under `kg.jit`, beside its text form"
PLAIN = "`science.py` and PolyBench, beside no schedule"
ML = "`ml.py`, beside no schedule"
_BOUNDARIES = {
    "periodic": "u[p % n, q % m]",
    "clamped": "u[min(max(p, 0), n - 1), min(max(q, 0), m - 1)]",
    "zero": "u[p,q] if 0 <= p < n and 0 <= q < m else 0",
}


def _scheduled(knl, args):
    return kg.compile(kg.autoschedule(knl, "cpu", args), "cpu")


def _speedup(ours, peer):
    """Untimed calls go before each, so that its threads are awake and the other's asleep."""

    def woken(function):
        def wake():
            end = perf_counter() + 2e-3
            while perf_counter() < end:
                function()
            return {}

        return function, wake

    times = fastest({"ours": woken(ours), "peer": woken(peer)}, seconds=0.5)
    return times["peer"] / times["ours"]


def _science(entry, scale):
    import numba

    inputs = entry.inputs(scale)
    functions = {
        "numba": numba.njit(entry.loops),
        "parallel": numba.njit(entry.loops, parallel=True),
        "text": _scheduled(entry.kernel(), inputs),
        "jit": kg.jit(entry.loops, "cpu"),
        "plain": kg.compile(entry.kernel(), "cpu"),
    }
    results = {name: copy.deepcopy(inputs) for name in functions}
    for name, function in functions.items():
        function(**results[name])
    if not all(agree(results[name], results["numba"]) for name in ("text", "jit", "plain")):
        raise ValueError(f"{entry.name} is wrong.")

    def measure():
        times = fastest({n: (f, partial(copy.deepcopy, inputs)) for n, f in functions.items()})
        return {
            NUMBA: min(times["numba"], times["parallel"]) / times["text"],
            TEXT: times["text"] / times["jit"],
            PLAIN: times["plain"] / times["text"],
        }

    return measure


def _algorithm(algorithm, side):
    arguments = algorithm.arguments(side)
    functions = {"ours": kg.jit(algorithm.function, "cpu")}
    functions["plain"] = kg.jit(algorithm.function, "cpu", schedule=None)
    results = [timed(function, arguments)[1] for function in functions.values()]
    for got, wanted in zip(*results, strict=True):
        check(algorithm.function.__name__, got, wanted, 1e-9)

    def measure():
        def fresh():
            return {"given": copy.deepcopy(arguments)}

        calls = {n: (lambda given, f=f: f(*given), fresh) for n, f in functions.items()}
        times = fastest(calls, seconds=0.5)
        return {PLAIN: times["plain"] / times["ours"]}

    return measure


def _ml(name, scale):
    case = next(case for case in import_module("benchmarks.ml").CASES if case.name == name)
    inputs = case.inputs("cpu", scale)
    functions = {
        "ours": _scheduled(case.kernel(), inputs),
        "plain": kg.compile(case.kernel(), "cpu"),
    }
    results = (f(**copy.deepcopy(inputs)) for f in (*functions.values(), case.reference))
    for *got, wanted in zip(*(r if isinstance(r, tuple) else (r,) for r in results), strict=True):
        for each in got:
            check(name, each.float().numpy(), wanted.float().numpy(), 2e-2)
    return lambda: {ML: _speedup(*(partial(f, **inputs) for f in functions.values()))}


def _product(dtype, m, n, k):
    args = {"a": random(m, k, dtype=dtype), "b": random(k, n, dtype=dtype)}
    ours = partial(_scheduled(kg.make_einsum("ik,kj->ij", ("a", "b")), args), **args)
    peer = partial(np.matmul, *args.values())
    check("a product", ours(), peer(), 1e-4 if dtype == "float32" else 1e-10)
    return lambda: {f"{dtype} products, beside numpy": _speedup(ours, peer)}


def _stencil(boundary, dtype, side):
    def function(domain, element):
        terms = "u[i,j] + at(i-1, j) + at(i+1, j) + at(i, j-1) + at(i, j+1)"
        text = f"at(p, q) := {element}\nv[i,j] = 0.2*({terms})"
        knl = kg.make_kernel(domain, text, [kg.GlobalArg("u,v", dtype, "n, m"), ...])
        return partial(_scheduled(knl, args), **args)

    args = {name: random(side, side, dtype=dtype) for name in "uv"}
    interior = function("{[i,j]: 1<=i<n-1 and 1<=j<m-1}", "u[p,q]")
    whole = function("{[i,j]: 0<=i<n and 0<=j<m}", _BOUNDARIES[boundary])
    u = np.pad(args["u"], 1, {"periodic": "wrap", "clamped": "edge", "zero": "constant"}[boundary])
    wanted = 0.2 * (args["u"] + u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    check(f"the {boundary} stencil", whole(), wanted, 1e-5)
    interior()
    group = "a 5-point stencil with a boundary, beside its interior"
    return lambda: {group: _speedup(whole, interior)}


def _ml_names():
    """For another process: one that has imported torch has threads, and must not fork."""
    return [case.name for case in import_module("benchmarks.ml").CASES] if optional("torch") else []


def tasks(small):
    """By label, what gets ready to measure some ratios."""
    found = {f"`{e.name}`": partial(_science, e, 0.01 if small else 2) for e in science.ENTRIES}
    for name, each in polybench.ALGORITHMS.items():
        found[f"PolyBench's `{name}`"] = partial(_algorithm, each, 9 if small else each.side)
    for name in apart(_ml_names):
        found[f"`{name}`"] = partial(_ml, name, 0 if small else 0.5)
    for shape in drawn(5, 20, 3, 4096, lambda m, n, k: 1 << 20 <= m * n * k <= 1 << 32):
        for dtype in ("float32", "float64"):
            found[f"{' x '.join(map(str, shape))}, {dtype}"] = partial(_product, dtype, *shape)
    for boundary in _BOUNDARIES:
        for dtype, side in (("float32", 512), ("float64", 2000)):
            found[f"{boundary}, {dtype}, {side}"] = partial(_stencil, boundary, dtype, side)
    return dict(list(found.items())[:: 30 if small else 1])


def figures(small):
    groups = {}
    for label, ratios in in_turns(tasks(small), 2 * len(os.sched_getaffinity(0))):
        print(label, ratios, file=sys.stderr, flush=True)
        for group, ratio in ({PLAIN: ratios} if isinstance(ratios, Failure) else ratios).items():
            groups.setdefault(group, {})[label] = ratio
    name = apart(lambda: kg.device_info("cpu").name)
    return f"{name}, OMP_NUM_THREADS={os.environ['OMP_NUM_THREADS']}.\n\n{summary(groups)}"
