"""What `autoschedule` does to a kernel before its recipes, and what it leaves alone."""

from copy import deepcopy

import numpy as np
import pytest
from support import assert_same

import kernelgen as kg

rng = np.random.default_rng(0)
EACH, GRID = "{[i]: 0<=i<n}", "{[i,j]: 0<=i<n and 0<=j<m}"
FLOYD = "{[k,i,j]: 0<=k,i,j<n}", "p[i,j] = min(p[i,j], p[i,k] + p[k,j])"
CASES = {
    "inlined": (
        "{[i,j]: 0<=i,j<n}",
        "<> t[i] = 2*x[i]; y[j] = t[j] + 1",
        {"x": rng.random(9)},
        "assignment_to_subst",
    ),
    "dear_producer": (
        "{[i,j]: 0<=i<n and 1<=j<n}",
        "<> t[i] = exp(x[i]); y[j-1] = t[j] - t[j-1]",
        {"x": rng.random(9)},
        "!assignment_to_subst !rename_iname",
    ),
    "fused": (
        "{[i,j]: 0<=i,j<n}",
        "y[i] = 2*x[i]; z[j] = y[j] + x[j]",
        {"x": rng.random(9)},
        "rename_iname",
    ),
    "hindering": (
        "{[i]: 1<=i<n}",
        "for i; y[i] = 2*x[i]; z[i] = y[i-1] + y[i]; end",
        {"x": rng.random(9), "y": rng.random(9), "z": rng.random(9)},
        "duplicate_inames g.0",
    ),
    "error_beside_a_store": (
        GRID,
        "for i, j; y[i,j] = 2*x[i,j]; e[0] = max(e[0], x[i,j]) {atomic}; end",
        {"x": rng.random((5, 37)), "e": np.zeros(1)},
        "privatize_updates g.0",
    ),
    "pivot": (*FLOYD, {"p": rng.integers(-2, 9, (7, 7))}, "partition_iname g.0"),
    "scalar_for_all_blocks": (
        "{[i,j,k]: 0<=i,j,k<n}",
        "t = sum(k, tanh(a[k,k])); y[i,j] = a[i,j] + t",
        {"a": rng.random((6, 6))},
        "g.0",
    ),
}
SWEEPS = {
    "seidel": (
        "{[t,i,j]: 0<=t<steps and 1<=i,j<n-1}",
        "for t; a[i,j] = (a[i-1,j+1] + a[i,j-1] + a[i+1,j-1] + a[i+1,j+1])/4; end",
        {"a": rng.random((7, 7)), "steps": 3},
        "t_lane i_lane l.0",
    ),
    "columns": (
        "{[i,j]: 1<=i<n and 0<=j<m}",
        "x[i,j] = 0.5*x[i-1,j] + x[i,j]",
        {"x": rng.random((5, 9))},
        "prioritize_loops j_thread !i_wave",
    ),
    "folding": (
        "{[r,j,k]: 1<=r<n and n-1-r<j<n and n-1-r<=k<j}",
        "b[n-1-r,j] = 1 + max(k, b[n-1-r,k] + b[k+1,j])",
        {"b": rng.integers(0, 4, (7, 7))},
        "r_lane l.0",
    ),
}


def check(case, target, capsys):
    domain, text, args, words = case
    plain = kg.make_kernel(domain, text)
    scheduled = kg.autoschedule(plain, target, show=True)
    script = capsys.readouterr().out
    for word in words.split():
        assert (word.lstrip("!") in script) != word.startswith("!"), script
    exec(script, scope := {"kg": kg, "knl": plain})
    assert scope["knl"] == scheduled
    assert_same(
        kg.compile(scheduled, "cpu")(**deepcopy(args)), kg.interpret(plain, **deepcopy(args))
    )


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CASES)
def test_the_steps_and_the_result(name, target, capsys):
    check(CASES[name], target, capsys)


@pytest.mark.parametrize("name", SWEEPS)
def test_a_sweep_gets_threads_on_a_gpu(name, capsys):
    check(SWEEPS[name], "cuda", capsys)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["error_beside_a_store", "pivot", *SWEEPS])
def test_the_cuda_is_right(name, gpu):
    domain, text, args, _ = (CASES | SWEEPS)[name]
    plain = kg.make_kernel(domain, text)
    got = kg.compile(kg.autoschedule(plain, "cuda"), gpu)(**deepcopy(args))
    assert_same(got, kg.interpret(plain, **deepcopy(args)))


def test_reductions_that_do_not_wait_for_each_other_share_a_pass_on_a_gpu(capsys):
    text = """
    for i
        a = sum(j, x[i,j]); b = sum(j, a*x[i,j]**3)
        y[i] = max(k, b + x[i,k]) + min(j, x[i,j]) + sum(h, x[i,h])
    end
    """
    domain, x = "{[i,j,k,h]: 0<=i<n and 0<=j,k<m and 1<=h<m}", rng.random((5, 37))
    check((domain, text, {"x": x}, "fuse_loops"), "cuda", capsys)
    knl = kg.autoschedule(kg.make_kernel(domain, text), "cuda", {"n": 4096, "m": 4096})
    assert len({s.loops for s in knl.statements if s.update}) == 4


def test_a_long_scalar_is_not_computed_by_each_block(capsys):
    domain, text, *_ = CASES["scalar_for_all_blocks"]
    kg.autoschedule(kg.make_kernel(domain, text), "cpu", {"n": 2000}, show=True)
    assert 'set_temporary_address_space(knl, "t", "global")' in capsys.readouterr().out


def test_a_temporary_that_allows_an_update_in_place_is_kept():
    knl = kg.make_kernel(
        "{[i,j]: 0<=i<n and 1<=j<n}",
        "<> t[i] = x[i]; y[j] = t[j] - t[j-1]",
        [kg.GlobalArg("x,y", None, "n"), ...],
    )
    x = np.arange(9.0) ** 2
    kg.compile(kg.autoschedule(knl, "cpu", {"x": x, "y": x}), "cpu")(x=x, y=x)
    assert_same(x[1:], 2 * np.arange(8.0) + 1)


def test_only_work_that_earns_the_cores_gets_them():
    def tags(text):
        knl = kg.make_kernel("{[t,i]: 0<=t<steps and 0<=i<n}", text)
        return set(kg.autoschedule(knl, "cpu", {"n": 20_000, "steps": 1000}).tags.values())

    assert "g.0" not in tags("x[i] = x[i] + 1")
    assert "g.0" in tags("x[i] = sin(x[i])")


def test_a_short_strided_reduction_stays_scalar():
    domain, text, *_ = SWEEPS["folding"]
    args = {"b": np.zeros((300, 300), np.int32)}
    assert not kg.autoschedule(kg.make_kernel(domain, text), "cpu", args).tags


def test_the_dtypes_of_a_typical_call_decide_the_lanes():
    knl = kg.make_kernel(GRID, "y[i] = sum(j, x[i,j])")
    narrow, wide = (kg.autoschedule(knl, "cpu", {"x": np.ones((9, 256), t)}) for t in "fd")
    assert narrow != wide
