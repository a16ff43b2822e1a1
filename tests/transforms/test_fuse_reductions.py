"""One pass for a maximum and the sums behind it, against the source in float64."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support import check

import kernelgen as kg

LOG_SUM_EXP = "<> top = max(j, x[i,j]); y[i] = top + log(sum(j, exp(x[i,j] - top)))"
ROWS = "{[i,j]: 0<=i<m and 0<=j<n}"
HEADS = "{[i,j,d,e]: 0<=i<m and 0<=j<n and 0<=d<8 and 0<=e<6 %s}"
ATTENTION = """
    for i
        <> s[j] = %s
        top = max(j, s[j])
        total = sum(j, exp(s[j] - top))
        o[i,e] = sum(j, exp(s[j] - top)/total*v[j,e])
    end"""
DOT = "sum(d, q[i,d]*k[j,d])"
NESTS = f"""
    for i, j; <> s[i,j] = {DOT}/3; end
    for i; <> top[i] = max(j, s[i,j]); end
    for i, j; s[i,j] = exp2(0.5*(s[i,j] - top[i])); end
    for i; <> total[i] = sum(j, s[i,j]); end
    for e, i; <> mixed[e,i] = sum(j, s[i,j]*v[j,e]); end
    for i, e; o[i,e] = mixed[e,i]/total[i]; end"""
BY_LOGARITHM = f"""
    for i
        <> s[j] = {DOT}
        top = max(j, s[j])
        lse[i] = top + log(sum(j, exp(s[j] - top)))
        <> kept = top + log(sum(j, exp(s[j] - top)))
        o[i,e] = sum(j, exp(s[j] - kept)*bias[i,j]*v[j,e])
    end"""
CLAMPED = f"""
    for i
        <> s[j] = {DOT} if bias[i,j] > 0.5 else -inf
        top = max(max(j, s[j]), -1e30)
        total = sum(j, exp(s[j] - top) if j > 0 else 0)
        o[i,e] = sum(j, exp(s[j] - top)*v[j,e] if j > 0 else 0)/(total + 1e-9)
    end"""
PAIR = f"for i; <> hidden[j] = max({DOT}, 0); o[i,e] = sum(j, hidden[j]*v[j,e]); end"
SHAPES = {"q": "m, 8", "k": "n, 8", "v": "n, 6", "bias": "m, n"}
DECLARED = [kg.GlobalArg(name, shape=shape) for name, shape in SHAPES.items()]


def inputs(knl, m=11, n=19, dtype=np.float64):
    rng = np.random.default_rng(0)
    shapes = {"x": (m, n), "q": (m, 8), "k": (n, 8), "v": (n, 6), "bias": (m, n)}
    args = {name: rng.normal(size=shape).astype(dtype) for name, shape in shapes.items()}
    args |= {"label": rng.integers(0, max(n, 1), m), "stop": np.array([n - 5]), "m": m, "n": n}
    return {name: value for name, value in args.items() if name in knl.named}


def assert_agrees(knl, fused, args):
    assert fused.source == knl.source
    with np.errstate(all="ignore"):
        want = kg.interpret(knl, **args)
    got = kg.compile(fused, "cpu")(**args)
    for one, other in zip(
        *((r if isinstance(r, tuple) else [r]) for r in (got, want)), strict=True
    ):
        assert one.dtype == other.dtype
        np.testing.assert_allclose(one, other, 1e-11, 1e-11)


def scratch_is_fixed(knl):
    return not any(extent.terms for t in knl.temporaries for extent in t.shape)


@pytest.mark.mostly_slow(quick_every=2)
@pytest.mark.parametrize(
    ("domain", "text", "options"),
    [
        (ROWS, f"for i; {LOG_SUM_EXP}; end", {"pieces": 3}),
        (ROWS, f"for i; {LOG_SUM_EXP} - x[i,label[i]]; end", {}),
        (HEADS % "and j<=i", ATTENTION % DOT, {"across": {"i": 4}}),
        (HEADS % "and i-6<j<=i-2", ATTENTION % f"tanh({DOT}) + bias[i,j]", {"across": {"i": 3}}),
        (HEADS % "", ATTENTION % f"{DOT} if j > i + 9 else -inf", {"across": {"i": 4, "e": 4}}),
        (HEADS % "", ATTENTION % f"200 + {DOT} if bias[i,j] > 0.5 else -inf", {"pieces": 2}),
        (HEADS % "and j<stop[0]", ATTENTION % "-sum(d, (q[i,d] - k[j,d])**2)", {}),
        (HEADS % "and j//3<=i//3", CLAMPED, {"across": {"i": 4}}),
        (HEADS % "", NESTS, {"across": {"i": 4}}),
        (HEADS % "and j<=i", BY_LOGARITHM, {"across": {"i": 4}}),
        (HEADS % "", PAIR, {"across": {"i": 4}}),
    ],
    ids="lse entropy causal window masked near_200 length clamped nests logarithm pair".split(),
)
def test_one_pass_gives_what_the_formula_does(domain, text, options):
    knl = kg.make_kernel(domain, text, [*(a for a in DECLARED if f"{a.name}[" in text), ...])
    fused = kg.fuse_reductions(knl, "j", 4, **options)
    assert scratch_is_fixed(fused)
    assert_agrees(knl, fused, inputs(knl))


def test_each_score_is_read_once_and_odd_rows_keep_their_meaning():
    knl = kg.make_kernel(ROWS, f"for i; {LOG_SUM_EXP}; end")
    fused = kg.fuse_reductions(knl, "j", 4)
    counts = kg.count(kg.add_dtypes(kg.fix_parameters(fused, m=3, n=16), {"x": "float32"}))
    assert counts.loaded["x"]() == 3 * 16 * 4
    x = inputs(knl)["x"]
    x[0], x[1, :9], x[2, 5], x[3, 7], x[4] = -np.inf, -np.inf, np.nan, np.inf, x[4] * 1e30
    for each in (x, x[:, :0]):
        assert_agrees(knl, fused, {"x": each})


def test_a_long_float32_sum_stays_accurate():
    knl = kg.fuse_reductions(kg.make_kernel(ROWS, f"for i; {LOG_SUM_EXP}; end"), "j", 16)
    x = np.linspace(0, 3, 1 << 21, dtype=np.float32)[None]
    got = kg.compile(knl, "cpu")(x=x)
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, np.log(np.exp(x.astype(float)).sum(1)), 2e-7)


def test_types_are_the_sources_and_pieces_run_on_blocks():
    text = ATTENTION.replace("exp(s[j] - top)/total", "bfloat16(exp(s[j] - top)/total)")
    knl = kg.make_kernel(HEADS % "", text % f"float32({DOT})")
    fused = kg.fuse_reductions(knl, "j", 4, pieces=2)
    args = inputs(knl, dtype=bfloat16)
    assert check(kg.tag_inames(fused, "j_piece:g.0, i:g.1"), **args).dtype == bfloat16


def test_what_others_need_is_still_stored():
    text = f"""
        for i
            <> s[j] = {DOT}
            top = max(j, s[j])
            total = sum(j, exp(s[j] - top))
            x[i,j] = exp(s[j] - top)/total
        end
        y[0] = sum((i,j), x[i,j]*bias[i,j])"""
    knl = kg.make_kernel("{[i,j,d]: 0<=i<m and 0<=j<n and 0<=d<8}", text)
    fused = kg.fuse_reductions(knl, "j", 4)
    assert sum("q" in statement.reads for statement in fused.statements) == 1
    assert_agrees(knl, fused, {name: a for name, a in inputs(knl).items() if name != "x"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<> top = max(j, x[i,j]); y[i] = sum(j, (x[i,j] - top)**2)", "is not like exp"),
        ("<> top = max(j, x[i,j]); y[i] = sum(j, exp(top - x[i,j]))", "must fall"),
        ("<> t = max(j, x[i,j]); y[i] = sum(j, exp(x[i,j] - t)*exp(t - x[i,j]))", "must fall"),
        ("<> t = max(j, x[i,j]); y[i] = sum(j, exp(2*(x[i,j] - t))/exp(x[i,j] - t))", "must fall"),
        ("<> top = max(j, x[i,j]); y[i] = sum(j, exp(c*(x[i,j] - top)))", "is not like exp"),
        ("<> top = max(j, x[i,j]); y[i] = sum(w, exp(x[i,w] - top))", "beyond those"),
        ("<> top = max(j, x[i,j]); x[i,0] = 1; y[i] = sum(j, exp(x[i,j] - top))", "no sum over"),
        ("y[i] = min(j, x[i,j])", "not the one loop of"),
    ],
)
def test_other_forms_are_refused(text, message):
    knl = kg.make_kernel("{[i,j,w]: 0<=i<m and 0<=j<n and 0<=w<=n and n>0}", f"for i; {text}; end")
    with pytest.raises(kg.TransformError, match=message):
        kg.fuse_reductions(knl, "j")


def test_it_comes_before_other_transforms_and_their_faults_are_still_found():
    knl = kg.make_kernel(ROWS, f"for i; {LOG_SUM_EXP}; end")
    with pytest.raises(kg.TransformError, match="before the transforms"):
        kg.fuse_reductions(kg.split_iname(knl, "i", 4), "j")
    fused = kg.fuse_reductions(knl, "j")
    with pytest.raises(kg.TransformError, match="before fuse_reductions"):
        kg.to_batched(fused, "count", "x,y")
    with pytest.raises(kg.ScheduleError, match="cannot run in parallel"):
        kg.verify(kg.tag_inames(fused, "j_outer:g.0"))
