"""Attention and its kin, from their formulas to one launch, against numpy in float64."""

import numpy as np
import pytest
from emulator import EmulatedGpu
from ml_dtypes import bfloat16
from support import need, script_kernel

import kernelgen as kg
from kernelgen.schedule import chains

H, T = 2, 150
ROW, COLUMN = np.indices((T, T))
DOT = "sum(d, q[h,i,d]*k[h,j,d])"
FORMULA = """
    for h, i
        <float32> s[j] = {score}
        top = max(j, s[j])
        total = sum(j, exp(s[j] - top))
        o[h,i,e] = sum(j, exp(s[j] - top)/total*{v})
    end"""
NESTS = """
    for h, i, d; <bfloat16> doubled[h,i,d] = 2*k[h,i,d]; end
    for h, i, j; <float32> s[h,i,j] = sum(d, q[h,i,d]*doubled[h,j,d])*0.0625; end
    for h, i
        top = max(j, s[h,i,j])
        total = sum(j, exp(s[h,i,j] - top))
        <bfloat16> p[h,i,j] = exp(s[h,i,j] - top)/total
    end
    for h, i, e; o[h,i,e] = sum(j, p[h,i,j]*v[h,j,e]); end"""
PAIR = f"for h, i; <> hidden[j] = max({DOT}, 0)/64; o[h,i,e] = sum(j, hidden[j]*v[h,j,e]); end"


def softmax(scores, kept=True):
    scores = np.where(kept, scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def formula(score=f"{DOT}/8", v="v[h,j,e]"):
    return FORMULA.format(score=score, v=v)


UNROUNDED = """
    for h, i, d
        <> part[h,i,d] = k[h,i,d]/7
        <bfloat16> values[h,i,d] = v[h,i,d] + float32(part[h,i,d]) - k[h,i,d]/7
    end""" + formula("sum(d, q[h,i,d]*part[h,j,d])", "values[h,j,e]")
CASES = {
    "causal": ("j<=i", formula(), lambda s, a: softmax(s / 8, COLUMN <= ROW)),
    "window_with_cap": (
        "i-70<j<=i",
        formula(f"3*tanh({DOT}/24) + (j - i)/48"),
        lambda s, a: softmax(
            3 * np.tanh(s / 24) + (COLUMN - ROW) / 48, (COLUMN <= ROW) & (COLUMN > ROW - 70)
        ),
    ),
    "masked_tiles_near_200": (
        "j<T",
        formula(f"200 + {DOT}/8 + bias[i,j] if j > 130 or j == i else -inf"),
        lambda s, a: softmax(s / 8 + a["bias"], (COLUMN > 130) | (COLUMN == ROW)),
    ),
    "mask_and_negative_scale": (
        "j<T",
        formula(f"{DOT}*-4 if j >= i else -inf"),
        lambda s, a: softmax(-4 * s, COLUMN >= ROW),
    ),
    "nests": ("j<=i", NESTS, lambda s, a: softmax(s / 8, COLUMN <= ROW)),
    "unrounded_keys": ("j<=i", UNROUNDED, lambda s, a: softmax(s / 7, COLUMN <= ROW)),
    "pair": ("j<T", PAIR, lambda s, a: np.maximum(s, 0) / 64),
}


def kernel(bounds, text, dtype, head=64):
    domain = f"{{[h,i,j,d,e]: 0<=h<H and 0<=i<T and 0<=j and {bounds} and 0<=d,e<{head}}}"
    shapes = {"q": f"H, T, {head}", "k": f"H, T, {head}", "bias": "T, T"}
    declared = (kg.GlobalArg(n, shape=shape) for n, shape in shapes.items() if f"{n}[" in text)
    knl = kg.make_kernel(domain, text, [*declared, ...])
    return kg.add_dtypes(knl, {a.name: dtype for a in knl.args if a.name not in knl.sizes})


def arguments(knl, dtype, head=64):
    rng = np.random.default_rng(0)
    args = {name: rng.normal(size=(H, T, head)).astype(dtype) for name in "qkv"}
    return args | ({"bias": rng.normal(size=(T, T)).astype(dtype)} if "bias" in knl.named else {})


def expected(weights, args):
    wide = {name: np.asarray(value, float) for name, value in args.items()}
    return weights(wide["q"] @ wide["k"].mT, wide) @ wide["v"]


def assert_close(got, want):
    tolerance = 3e-5 if got.dtype == np.float32 else 2e-2
    np.testing.assert_allclose(got.astype(float), want, tolerance, tolerance)


@pytest.mark.mostly_slow(quick_every=6)
@pytest.mark.parametrize("name", [*reversed(CASES)])
def test_on_tensor_cores_in_one_launch(name, gpu):
    bounds, text, weights = CASES[name]
    knl = kernel(bounds, text, "bfloat16")
    fast = kg.autoschedule(knl, gpu)
    source = kg.generate_source(fast, "cuda")
    assert (
        source.count("__global__") == 1 + (name in ("nests", "unrounded_keys"))
        and "ptx::pack_bf16" in source
    )
    args = arguments(knl, bfloat16)
    assert_close(kg.compile(fast, gpu)(**args), expected(weights, args))


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "head"), [(80, 40), (90, "D")])
def test_older_gpus_and_other_head_sizes(capability, head):
    need("emulator")
    bounds, text, weights = CASES["causal"]
    device, knl = EmulatedGpu(capability), kernel(bounds, text, "float16", head)
    fast = kg.autoschedule(knl, device, {"D": 32} if head == "D" else {})
    assert all(s.mma.instruction.capability == capability for s in fast.statements if s.mma)
    args = arguments(knl, np.float16, 40 if head == "D" else head)
    assert_close(kg.compile(fast, device)(**args), expected(weights, args))


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_float32_and_what_a_mask_hides(device):
    need(device)
    bounds, text, weights = CASES["causal"]
    knl = kernel(bounds, text, "float32", 20)
    fast, args = kg.autoschedule(knl, device), arguments(knl, np.float32, 20)
    assert not any(extent.terms for t in fast.temporaries for extent in t.shape)
    want = expected(weights, args)
    args["k"][0, 100], args["v"][1, 70, 3] = np.nan, np.inf
    want[0, 100:], want[1, 70:, 3] = np.nan, np.inf
    assert_close(kg.compile(fast, device)(**args), want)


@pytest.mark.slow
def test_the_script_takes_any_scale_and_hides_what_is_masked(gpu):
    function = kg.compile(script_kernel("attention"), gpu)
    args = {name: a[:1] for name, a in arguments(function.kernel, bfloat16, 128).items()}
    for scale in (0, 1e9, 0.1):
        want = expected(lambda s, a: softmax(s * scale, COLUMN <= ROW), args)  # noqa: B023
        if scale == 0.1:
            args["v"][0, 140, 3] = want[0, 140:, 3] = np.nan
        assert_close(function(**args, scale=scale), want)


@pytest.mark.slow
def test_shared_key_heads_and_array_statements():
    @kg.jit
    def attend(q, k, v):
        s = np.einsum("hid,hjd->hij", q * 0.125, k)
        s = np.where(np.arange(T) <= np.arange(T)[:, None] + 1, s, -np.inf)
        s[:, np.arange(T) > np.arange(T)[:, None]] = -np.inf
        s -= s.max(-1, keepdims=True)
        p = np.exp(s)
        return p @ v / p.sum(-1, keepdims=True)

    args = arguments(attend.plain(*np.ones((3, H, T, 64))), np.float16)
    text = formula("sum(d, q[h,i,d]*k[h//4,j,d])", "v[h//4,j,e]").replace("k[h//4", "keys[h//4")
    text = text.replace("o[h,i,e]", "o[i,64*h+e]")
    for knl in (attend.plain(**args), kernel("j<T", text, "bfloat16")):
        source = kg.generate_source(kg.autoschedule(knl, "cuda"), "cuda")
        assert source.count("__global__") == 1 and "wait_for_products<1>" in source
    args = {name: array.astype(np.float32) for name, array in args.items()}
    assert_close(attend(**args), expected(CASES["causal"][2], args))


@pytest.mark.slow
def test_paged_decoding_reads_no_page_beyond_a_length(gpu):
    knl = kg.make_kernel(
        "{[b,h,t,d,e]: 0<=b<B and 0<=h<3*G and 0<=t<16*P and 0<=d,e<64}",
        """
        for b, h
            <float32> s[t] = (sum(d, q[b,h,d]*k[table[b,t//16],t%16,h//3,d])/8
                              if t < length[b] else -inf)
            top = max(t, s[t])
            total = sum(t, exp(s[t] - top))
            o[b,h,e] = sum(t, exp(s[t] - top)/total*v[table[b,t//16],t%16,h//3,e]
                              if t < length[b] else 0)
        end""",
    )
    fast = kg.autoschedule(
        kg.add_dtypes(knl, {"q,k,v,o": "bfloat16", "table,length": "int32"}), gpu
    )
    source = kg.generate_source(fast, "cuda")
    assert "t_piece = blockIdx" in source and "ptx::copy_16_bytes" in source
    rng, length = np.random.default_rng(0), np.array([301, 7, 0], np.int32)
    q, k, v = (rng.normal(size=s).astype(bfloat16) for s in [(3, 6, 64), *2 * [(60, 16, 2, 64)]])
    table = rng.permutation(60).astype(np.int32).reshape(3, 20)
    table[1, 1:] = table[2] = -1
    function, want = kg.compile(fast, gpu), np.zeros(q.shape)
    for b, h in np.ndindex(2, 6):
        keys, values = (x[table[b], :, h // 3].reshape(-1, 64)[: length[b]] for x in (k, v))
        want[b, h] = softmax(keys.astype(float) @ q[b, h].astype(float) / 8) @ values.astype(float)
    assert_close(function(q=q, k=k, v=v, table=table, length=length), want)
    table[0, 3] = 60
    with pytest.raises(kg.BoundsError):
        function(q=q, k=k, v=v, table=table, length=length)


@pytest.mark.slow
def test_attention_stays_fused_before_a_projection():
    def block(q, k, v, w):
        scores = q @ k.T
        weights = np.exp(scores - scores.max(1, keepdims=True))
        heads = weights / weights.sum(1, keepdims=True) @ v
        return heads @ w

    plain = kg.jit(block).plain(*np.ones((4, 64, 64), np.float16))
    sizes = {name: 8192 if name.endswith("0") or "w" in name else 128 for name in plain.sizes}
    assert any("running_max" in t.name for t in kg.autoschedule(plain, "cuda", sizes).temporaries)


def test_a_long_row_is_read_once(gpu):
    text = "top = max(k, float32(x[i,k])); y[i] = top + log(sum(k, exp(x[i,k] - top)))"
    knl = kg.make_kernel("{[i,k]: 0<=i<m and 0<=k<n}", f"for i; {text}; end")
    fast = kg.autoschedule(kg.add_dtypes(knl, {"x": "bfloat16"}), gpu, {"m": 4096, "n": 100000})
    assert "running_max" in fast.named
    x = np.random.default_rng(0).normal(200, 2, (2, 9000)).astype(bfloat16)
    x[0, :8500] = -np.inf
    assert_close(kg.compile(fast, gpu)(x=x), np.logaddexp.reduce(x.astype(float), 1))


def test_no_pass_is_planned_inside_a_time_loop(monkeypatch):
    step = formula().replace("o[h,i,e]", "<> o[h,i,e]")
    knl = kg.make_kernel(
        "{[t,h,i,j,d,e]: 0<=t<n and 0<=h<H and 0<=i,j<T and 0<=d,e<16}",
        f"for t {step}\n for h, i, e; q[h,i,e] = o[h,i,e]; end; end",
    )
    monkeypatch.setattr(chains, "plan_fusion", lambda *args: pytest.fail("it was planned"))
    assert not list(chains.chains_in(knl, {"n": 10, "H": H, "T": T}))
