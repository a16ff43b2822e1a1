"""What the generated code looks like."""

import re

import numpy as np
import pytest
from support import check, working_devices

import kernelgen as kg


def scaled(assumptions=None):
    knl = kg.make_kernel("{[i]: 0<=i<n}", "y[i] = 2*x[i]", assumptions=assumptions, name="double")
    return kg.add_dtypes(knl, {"x": "float32"})


def test_a_small_kernel_reads_as_if_written_by_hand():
    knl = kg.split_iname(scaled(), "i", 256, outer_tag="g.0", inner_tag="l.0")
    body = kg.generate_source(knl, "cuda").partition("\n{\n")[2]
    assert body.splitlines() == [
        "  const int i_outer = blockIdx.x;",
        "  const int i_inner = threadIdx.x;",
        "  if (256*i_outer + i_inner < n)",
        "    y[256*i_outer + i_inner] = 2.0f*x[256*i_outer + i_inner];",
        "}",
    ]


def test_an_assumption_removes_the_guard():
    knl = kg.split_iname(scaled("n mod 256 = 0"), "i", 256, outer_tag="g.0", inner_tag="l.0")
    assert "if" not in kg.generate_source(knl, "cuda")


def test_full_tiles_get_wide_accesses_and_no_guards():
    knl = kg.split_iname(scaled(), "i", 1024, outer_tag="g.0")
    knl = kg.split_iname(knl, "i_inner", 4, outer_tag="l.0", inner_tag="vec")
    full, edge, last = kg.generate_source(knl, "cuda").split("} else {")
    assert (full.count("float4 *)&"), full.count("if (")) == (4, 1)
    assert "float4" in edge and "if (" in edge
    assert "float4" not in last and "if (" in last
    assert re.search(r"f32x4 \*\)&y\[", kg.generate_source(knl, "c"))
    x = np.arange(2051, dtype=np.float32)
    check(knl, 2 * x, x=x)


def test_a_default_prefetch_is_shared_and_coalesced():
    knl = kg.make_kernel("{[i,j]: 0<=i,j<n}", "y[i,j] = x[j,i]")
    knl = kg.split_iname(knl, "i", 16, outer_tag="g.1", inner_tag="l.1")
    knl = kg.split_iname(knl, "j", 16, outer_tag="g.0", inner_tag="l.0")
    source = kg.generate_source(kg.add_dtypes(kg.add_prefetch(knl, "x"), {"x": "float32"}), "cuda")
    assert "__shared__ float x_fetch[16][16];" in source
    assert (
        "x_fetch[i_inner][j_inner] = x[(16*j_outer + i_inner)*n + 16*i_outer + j_inner];" in source
    )


def test_local_memory_beyond_what_cuda_declares_statically(rng):
    knl = kg.make_kernel("{[i,j]: 0<=i,j<8000}", "<> t[i] = x[i]; y[j] = t[7999-j]")
    knl = kg.split_iname(kg.split_iname(knl, "i", 64, inner_tag="l.0"), "j", 64, inner_tag="l.0")
    assert "extern __shared__" in kg.generate_source(kg.add_dtypes(knl, {"x": "float64"}), "cuda")
    x = rng.random(8000)
    check(knl, x[::-1], x=x)


def test_a_prefetch_of_rows_whose_ends_are_data(rng):
    knl = kg.make_kernel("{[i,k]: 0<=i<n and ptr[i]<=k<ptr[i+1]}", "y[i] = sum(k, val[k])")
    knl = kg.add_prefetch(kg.split_iname(knl, "k", 4), "val", "k_inner")
    check(knl, ptr=np.array([0, 0, 7, 8, 19]), val=rng.random(19))


def test_vectors_across_a_loop_whose_ends_are_data(rng):
    domain = "{[i,j,k]: 0<=i<n and 0<=j<m and ptr[i]<=k<ptr[i+1]}"
    knl = kg.split_iname(kg.make_kernel(domain, "y[i,j] = sum(k, x[k,j])"), "j", 4, inner_tag="vec")
    check(knl, ptr=np.array([0, 0, 7, 9]), x=rng.random((9, 10)))


ROWS = "{[i,k]: 0<=i<n and ptr[i]<=k<ptr[i+1]}"


@pytest.mark.mostly_slow(quick_every=7)
@pytest.mark.parametrize("tag", ["ilp", "vec"])
@pytest.mark.parametrize(
    ("domain", "text", "more"),
    [
        (ROWS, "y[i] = sum(k, x[k])", lambda knl: knl),
        (ROWS, "y[()] = sum((i,k), x[k]*i)", lambda knl: knl),
        (ROWS, "x[k] += i", lambda knl: knl),
        (ROWS, "y[i] = max(k, x[k])", lambda knl: kg.split_iname(knl, "k", 2, inner_tag="ilp")),
        (ROWS, "y[i] = sum(k, x[k])", lambda knl: kg.split_iname(knl, "k", 32, inner_tag="l.0")),
        (
            ROWS,
            "y[i] = sum(k, x[k])",
            lambda knl: kg.split_iname(knl, "i_outer", 2, outer_tag="g.0", inner_tag="l.0"),
        ),
        (
            ROWS,
            "y[i] = sum(k, x[k])",
            lambda knl: kg.add_prefetch(kg.split_iname(knl, "k", 4), "x", "k_inner"),
        ),
        ("{[i,k]: 0<=i<n and 0<=k<ptr[i+1] - 2*i}", "y[i] = sum(k, x[k])", lambda knl: knl),
        (
            "{[i,k,j]: 0<=i<n and i<=k<i+2 and 0<=j<ptr[k]}",
            "y[i] = sum((k,j), x[j])",
            lambda knl: knl,
        ),
        (
            "{[i,k,j]: 0<=i<n and 0<=k<2 and k<=j<ptr[i+k]}",
            "y[i] = sum((k,j), x[j])",
            lambda knl: kg.tag_inames(knl, "k:ilp"),
        ),
    ],
)
def test_lanes_around_a_loop_whose_ends_they_pick_from_data(domain, text, more, tag):
    knl = more(kg.split_iname(kg.make_kernel(domain, text), "i", 4, inner_tag=tag))
    check(knl, ptr=np.array([0, 1, 7, 8, 19, 19, 20]), x=np.arange(20), n=6)


def test_many_loops_of_different_lengths_share_a_grid():
    nests = range(16)
    domains = [f"{{[i{s}]: 0<=i{s}<n{s}}}" for s in nests]
    knl = kg.make_kernel(domains, [f"y{s}[i{s}] = x{s}[i{s}] + 1" for s in nests])
    for s in nests:
        knl = kg.split_iname(knl, f"i{s}", 4, outer_tag="g.0", inner_tag="l.0")
    inputs = {f"x{s}": np.arange(3 * s) for s in nests}
    check(knl, tuple(x + 1 for x in inputs.values()), **inputs)


@pytest.mark.parametrize("subscript", ["(i+1) % n", "max(i-1, 0)", "min(i+1, n-1)"])
def test_a_prefetch_across_a_periodic_or_clamped_edge(subscript):
    args = [kg.GlobalArg("u", shape="n"), ...]
    knl = kg.make_kernel("{[i]: 0<=i<n}", f"y[i] = u[{subscript}] - 3*u[i]", args)
    knl = kg.split_iname(knl, "i", 4, outer_tag="g.0", inner_tag="l.0")
    check(kg.add_prefetch(knl, "u"), u=np.arange(11) ** 2)


def test_a_prefetch_through_a_flattened_subscript():
    knl = kg.make_kernel("{[i,j]: 0<=i<n and 0<=j<m}", "y[i,j] = a[i*m + j]")
    knl = kg.add_prefetch(kg.split_iname(knl, "j", 4), "a", "j_inner")
    check(knl, np.arange(35).reshape(5, 7), a=np.arange(35), n=5, m=7)


def test_slabs_take_the_guards_out_of_the_middle():
    knl = kg.split_iname(scaled(), "i", 4, inner_tag="unr", slabs=(0, 1))
    _, middle, last = kg.generate_source(knl, "c").split("for (int32_t i_outer")
    assert "if (" not in middle and "if (" in last


def test_slabs_never_change_the_order(rng):
    knl = kg.make_kernel("{[t,i]: 0<=t<8 and 1<=i<n-1}", "for t,i; a[i] = a[i-1] - a[i+1]; end")
    knl = kg.split_iname(kg.affine_map_inames(knl, "i", "s", "s = i + t"), "t", 3)
    knl = kg.split_iname(knl, "s", 4, slabs=(1, 1))
    check(kg.prioritize_loops(knl, "t_outer,s_outer,t_inner,s_inner"), a=rng.integers(0, 9, 14))


def test_a_lone_thread_runs_its_code_once(rng):
    """PoCL ran the guarded loop's step twice here, and never left it."""
    knl = kg.make_kernel(
        ["{[i]: n<=i<n+6}", "{[j,t]: 0<=j,t<m}", "{[k]: 0<=k<n}"],
        """
        for i
          a[i-n,j] = 2*x[j] + 3*sum(k, 2*x[k] + 3*(i - n))
        end
        b[t] = 2*b[t]
        """,
        [kg.GlobalArg("x", "int64", "m + n"), ...],
        assumptions="m >= 0 and n >= 0",
    )
    knl = kg.split_iname(knl, "j", 3, inner_tag="unr")
    check(knl, x=rng.integers(9, size=12), b=np.arange(7), m=7, n=5)


def test_a_block_divides_by_a_size_only_once(rng):
    knl = kg.make_kernel("{[i,j,k]: 0<=i<m and 0<=j<n and 0<=k<l}", "y[i,j,k] = x[j,i,k] + 1")
    knl = kg.join_inames(kg.add_dtypes(knl, {"x": "int32"}), "i,j", tag="g.0")
    knl = kg.split_iname(knl, "k", 4, inner_tag="unr")
    body = kg.generate_source(knl, "cuda").partition("\n{\n")[2]
    assert len(re.findall(r"(?:div|mod)_i32\(|[/%] ?n\b", body)) == 2
    for shape in ((3, 5, 7), (0, 5, 7), (3, 0, 7)):
        check(knl, x=rng.integers(0, 9, shape, np.int32))


def test_a_loop_keeps_the_bounds_that_it_has_through_a_joined_loop():
    knl = kg.make_kernel("{[i,j,k]: 0<=i<m and 0<=j<=k<n}", "y[i,j] = sum(k, x[k])")
    knl = kg.split_iname(knl, "i", 2)
    knl = kg.join_inames(knl, "i_inner,j")
    check(knl, np.tile([10, 10, 9, 7, 4], (3, 1)), x=np.arange(5), m=3)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_choice_of_half_precision_values_is_rounded_once(dtype):
    knl = kg.make_kernel("{[i]: 0<=i<n}", "y[i] = where(i > 0, x[i], 0.1)")
    knl = kg.add_dtypes(knl, {"x": dtype, "y": "float16"})
    x = np.array([5, 1 + 2**-11 + 2**-40, np.nan, -np.inf], dtype)
    for device in working_devices():
        got = kg.compile(knl, device)(x=x)
        np.testing.assert_array_equal(got, np.float16([0.1, *x[1:]]))
    assert dtype != "float16" or "from_f16(x" not in kg.generate_source(knl, "cuda")


@pytest.mark.parametrize(
    ("dtype", "lanes"), [("int16", 2), ("uint8", 4), ("int8", 16), ("int64", 2), ("complex64", 2)]
)
def test_a_wide_store_is_seen_by_a_later_read_of_one_element(dtype, lanes):
    text = f"for t\n a[t] = y[p]\n y[{lanes}*t+v] = x[{lanes}*t+v] + 1\n b[t] = y[p]\nend"
    knl = kg.make_kernel(f"{{[t,v]: 0<=t<n and 0<=v<{lanes}}}", text, assumptions=f"0<=p<{lanes}*n")
    x = np.arange(4 * lanes).astype(dtype)
    expected = check(kg.tag_inames(knl, "v:vec"), x=x, y=np.zeros_like(x), p=lanes + 1)
    assert expected.b.tolist() == [0, *[lanes + 2] * 3]


@pytest.mark.parametrize("name", ["doubled", "double", "double4", "redouble"])
def test_a_name_does_not_ask_for_float64(name):
    knl = kg.make_kernel("{[i]: 0<=i<n}", f"{name}[i] = 2*x[i]", name=name)
    for dtype in ("float32", "float64"):
        source = kg.generate_source(kg.add_dtypes(knl, {"x": dtype}), "opencl")
        assert ("cl_khr_fp64" in source) == (dtype == "float64")


@pytest.mark.parametrize("cells", ["<> h[j] = 0", "h[j] = 0"], ids=["temporary", "argument"])
def test_lanes_may_update_one_cell_atomically(cells):
    text = f"{cells}\nh[bin[k]] += x[k] {{atomic}}\ny[p] = h[p]"
    knl = kg.make_kernel(
        "{[j,k,p]: 0<=j,p<4 and 0<=k<64}", text, [kg.GlobalArg("bin", "int32"), ...]
    )
    knl = kg.split_iname(knl, "k", 16, inner_tag="vec")
    args = {"bin": np.arange(64, dtype=np.int32) // 32, "x": np.ones(64, np.float32)}
    run = kg.compile(knl, "cpu", check_bounds=False)
    assert np.ravel(run(**args))[-4:].tolist() == [32, 32, 0, 0]
    assert "omp simd" not in run.source


def test_vector_statements_share_one_test_at_an_edge_and_need_no_register_bound(rng):
    steps = "; ".join(f"t{at + 1} = t{at}*x[i] - x[i]" for at in range(12))
    knl = kg.make_kernel("{[i]: 0<=i<n}", f"for i; t0 = x[i]; {steps}; y[i] = t12; end")
    knl = kg.split_iname(kg.add_dtypes(knl, {"x": "float64"}), "i", 512, outer_tag="g.0")
    knl = kg.split_iname(knl, "i_inner", 2, outer_tag="l.0", inner_tag="vec")
    source = kg.generate_source(knl, "cuda")
    after_first_test = source.split("+ 1 < n")[1]
    assert "&y[" in after_first_test and "__launch_bounds__(256)" in source
    check(knl, x=rng.random(601))
