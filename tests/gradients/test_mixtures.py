"""The gradient of attention, which stores no scores, against torch's in float64."""

from functools import partial

import numpy as np
import pytest
from gradients.differences import assert_matches_differences
from support import imported

import kernelgen as kg
from kernelgen.ir.evaluate import evaluate
from kernelgen.lower.host import Variant
from kernelgen.lower.lower import lower
from kernelgen.lower.machine import MACHINES

H, T = 2, 70
FORMULA = """
    {before}
    for h, i
        <> s[j] = {score}
        top = max(j, s[j])
        total = sum(j, exp(s[j] - top))
        o[h,i,e] = sum(j, exp(s[j] - top)/total*{column})
    end"""
DOT = "sum(d, q[h,i,d]*k[h,j,d])"
CASES = {
    "causal": ("j<=i", "", f"{DOT}/4", "v[h,j,e]", lambda a: (a.q @ a.k.mT / 4, a.v)),
    "bias_and_cap": (
        "j<T",
        "",
        f"3*tanh({DOT}*scale[h]) + bias[i,j] if j <= i else -inf",
        "v[h,j,e]",
        lambda a: (3 * (a.q @ a.k.mT * a.scale[:, None, None]).tanh() + a.bias, a.v),
    ),
    "shared_keys_as_values": (
        "j<=i",
        "for h, i, d; <> twice[h,i,d] = 2*q[h,i,d]; end",
        "sum(d, twice[h,i,d]*k[0,j,d])/8",
        "k[0,j,e]",
        lambda a: (a.q @ a.k[0].mT / 4, a.k[0]),
    ),
}


def case(name, dtype, head):
    bounds, before, score, column, _ = CASES[name]
    text = FORMULA.format(before=before, score=score, column=column)
    shapes = {
        "q": (H, T, head),
        "k": (H, T, head),
        "v": (H, T, head),
        "bias": (T, T),
        "scale": (H,),
    }
    shapes = {name: shape for name, shape in shapes.items() if f"{name}[" in text}
    declared = [
        kg.GlobalArg(name, dtype, [{H: "H", T: "T"}.get(n, n) for n in shape])
        for name, shape in shapes.items()
    ]
    domain = f"{{[h,i,j,d,e]: 0<=h<H and 0<=i<T and 0<=j and {bounds} and 0<=d,e<{head}}}"
    rng = np.random.default_rng(0)
    args = {name: rng.normal(size=shape).astype(dtype) for name, shape in shapes.items()}
    seed = rng.normal(size=(H, T, head)).astype(dtype)
    return kg.make_kernel(domain, text, [*declared, ...]), args, seed


def by_torch(name, args, seed):
    torch = imported("torch")
    leaves = {n: torch.tensor(array.astype(float), requires_grad=True) for n, array in args.items()}
    scores, columns = CASES[name][-1](type("Arguments", (), leaves))
    kept = torch.ones(T, T, dtype=bool).tril()
    result = scores.masked_fill(~kept, -np.inf).softmax(-1) @ columns
    return torch.autograd.grad(result, list(leaves.values()), torch.tensor(seed.astype(float)))


def assert_close(got, want, tolerance):
    for one, other in zip(got, want, strict=True):
        one, other = np.asarray(one, float), np.asarray(other)
        assert np.linalg.norm(one - other) <= tolerance * np.linalg.norm(other)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_scratch_is_linear_in_the_length(name):
    knl, args, seed = case(name, np.float64, 5)
    backward = kg.grad(knl, list(args))
    assert all(sum("T" in n.names for n in t.shape) < 2 for t in backward.temporaries)
    got = kg.compile(backward, "cpu")(**args, d_o=seed)
    assert_close([getattr(got, f"d_{n}") for n in args], by_torch(name, args, seed), 1e-12)


@pytest.mark.mostly_slow(quick_every=5)
@pytest.mark.parametrize(
    ("score", "column"),
    [
        (DOT, "w[i,j]*v[h,j,e]"),
        (DOT, "v[h,j,e]/w[0,j]"),
        (f"{DOT} + w[i,j]", "w[i,j]*v[h,j,e]"),
        (f"{DOT} + (w[0,i-j] if j <= i else 0)", "v[h,j,e]"),
        ("sum(d, q[h,i,d]*k[h,j-1,d]) if j > 0 else 0", "w[i,j]*v[h,j,e]"),
    ],
)
def test_gates_and_subscripts_that_need_their_tests(score, column):
    shapes = {"q": (1, 3, 2), "k": (1, 3, 2), "v": (1, 3, 2), "w": (3, 3)}
    knl = kg.make_kernel(
        "{[h,i,j,d,e]: 0<=h<1 and 0<=i,j<T and 0<=d,e<2}",
        FORMULA.format(before="", score=score, column=column),
        [kg.GlobalArg(n, float, [{3: "T"}.get(e, e) for e in s]) for n, s in shapes.items()]
        + [...],
    )
    rng = np.random.default_rng(0)
    args = {name: rng.uniform(0.5, 1.5, shape) for name, shape in shapes.items()}
    assert_matches_differences(knl, list(args), args)


def test_a_masked_key_may_be_nan():
    text = FORMULA.format(before="", score=f"{DOT} if keep[j] else -inf", column="v[h,j,e]")
    text = text.replace("k[h,j,d]", "k[0,j,d]")
    knl = kg.make_kernel("{[h,i,j,d,e]: 0<=h<H and 0<=i,j<T and 0<=d,e<2}", text)
    args = dict(zip("qkv", np.random.default_rng(0).normal(size=(3, 1, 3, 2)), strict=True))
    args["k"][0, 1], args["keep"] = np.nan, np.array([True, False, True])
    knl = kg.add_dtypes(knl, {name: array.dtype for name, array in args.items()})
    assert_matches_differences(knl, ["q", "k"], args)


def attend_by_rows(q, k, v, first, last):
    o = np.zeros((len(q) + 1, v.shape[1]))
    if first:
        o[-1] = v[0]
    for i in range(len(q)):
        s = k @ q[i]
        weights = np.exp(s - s.max())
        o[i] = weights @ v / weights.sum()
    if last:
        o[0] = 0
    return o


@pytest.mark.mostly_slow(quick_every=3)
@pytest.mark.parametrize(("first", "last"), [(False, False), (True, False), (False, True)])
def test_other_stores_to_the_output(first, last):
    torch = imported("torch")
    arrays = np.random.default_rng(0).normal(size=(3, 3, 2))
    leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
    attend = partial(kg.jit(attend_by_rows, schedule=None), first=first, last=last)
    assert np.allclose(attend(*leaves).detach(), attend_by_rows(*arrays, first, last))
    assert torch.autograd.gradcheck(attend, leaves, fast_mode=True)


@pytest.mark.slow
def test_each_pass_runs_on_tensor_cores(gpu):
    knl, args, seed = case("shared_keys_as_values", np.float16, 32)
    backward = kg.autoschedule(kg.grad(knl, "q,k"), gpu, group=128)
    assert sum(bool(statement.mma) for statement in backward.statements) == 2 + 3 + 4
    # A matrix is fetched once, however many products read it. The last pass takes vectors too.
    assert len(backward.pipelines) == 1 + 1 + 2 + 3
    got = kg.compile(backward, gpu)(**args, d_o=seed)
    assert_close([got.d_q, got.d_k], by_torch("shared_keys_as_values", args, seed), 2e-3)
    # Only the tensor cores' own sums count as long, and not those that mend them after a NaN.
    long_sums = lower(backward, MACHINES["cuda"], Variant()).long_sums
    assert not any(evaluate(is_long, {"H": H, "T": 1 << 15}) for is_long in long_sums.values())


@pytest.mark.slow
def test_through_torch_with_the_rows_statistics_saved():
    torch = imported("torch")
    knl, args, seed = case("causal", np.float64, 5)
    leaves = {name: torch.tensor(array, requires_grad=True) for name, array in args.items()}
    result = kg.to_torch(knl)(**leaves)
    got = torch.autograd.grad(result, list(leaves.values()), torch.tensor(seed))
    assert_close(got, by_torch("causal", args, seed), 1e-12)
    small = [leaf[:1, :3].detach().requires_grad_() for leaf in leaves.values()]
    plain = kg.to_torch(knl, schedule=lambda knl, device, sizes: knl)
    assert torch.autograd.gradgradcheck(lambda q, k, v: plain(q=q, k=k, v=v), small, fast_mode=True)


@pytest.mark.mostly_slow(quick_every=4)
@pytest.mark.parametrize(
    ("top", "weight", "is_fused"),
    [
        ("max(most, w[i])", "exp(s[j] - top)/(total + exp(w[i] - top))", True),
        ("max(most, w[i])", "exp(s[j] - top)/total", True),
        ("max(most, w[i])", "exp(s[j] - (top + log(total)))", True),
        ("most", "exp(s[j] - top)/(total + exp(w[i]))", False),
    ],
)
def test_sinks_and_other_spellings_of_the_softmax(top, weight, is_fused):
    text = FORMULA.format(before="", score=DOT, column="v[h,j,e]")
    text = text.replace("top = max(j, s[j])", f"most = max(j, s[j]); top = {top}")
    knl = kg.make_kernel(
        "{[h,i,j,d,e]: 0<=h<1 and 0<=i,j<T and 0<=d,e<2}",
        text.replace("exp(s[j] - top)/total", weight),
    )
    rng = np.random.default_rng(0)
    args = {name: rng.normal(size=3 if name == "w" else (1, 3, 2)) for name in "qkvw"}
    knl = kg.add_dtypes(knl, {"q,k,v,w": "float64"})
    assert ("row_offset" in kg.grad(knl, "q").named) == is_fused
    assert_matches_differences(knl, list(args), args)
