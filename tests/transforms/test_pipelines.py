"""Pipelines, swizzles, zero-filled tiles and block orders, each by itself."""

import numpy as np
import pytest
from support import check

import kernelgen as kg

WAYS = ("registers", "async", "tma")


def stencil(shift=0):
    """Each block walks down a strip, a tile at a time."""
    knl = kg.make_kernel(
        "{[i,j]: 0<=i<m and 0<=j<n}",
        f"y[i,j] = x[i,j+{shift}+1] + x[i+1,j+{shift}] + x[i+1,j+{shift}+2] + x[i+2,j+{shift}+1]",
    )
    knl = kg.split_iname(kg.add_dtypes(knl, {"x": "float32"}), "i", 4, inner_tag="l.1")
    knl = kg.split_iname(knl, "j", 32, outer_tag="g.0", inner_tag="l.0")
    return kg.add_prefetch(knl, "x", "i_inner,j_inner")


def stencil_of(x):
    return x[:-2, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:] + x[2:, 1:-1]


@pytest.mark.parametrize("via", WAYS)
@pytest.mark.parametrize("stages, ahead", [(2, None), (4, None), (4, 2)])
def test_a_stencil(via, stages, ahead, rng):
    knl = kg.pipeline(stencil(), "x_fetch", stages, via=via, ahead=ahead)
    marks = {"async": "cp.async.ca", "tma": "cp.async.bulk.tensor"}
    assert marks.get(via, "x_fetch_next") in kg.generate_source(knl)
    for shape in ((3, 3), (45, 72), (30, 71)):
        check(knl, stencil_of(x := rng.random(shape, np.float32)), x=x)


@pytest.mark.parametrize("via", WAYS)
def test_a_pipeline_that_starts_many_times(via, rng):
    knl = kg.make_kernel(
        "{[h,i,k]: 0<=h<m and 0<=i<64 and 0<=k<n}", "y[h,i] = sum(k, x[h,k]*(i + 1))"
    )
    knl = kg.tag_inames(kg.add_dtypes(knl, {"x": "float64"}), "i:l.0")
    knl = kg.add_prefetch(kg.split_iname(knl, "k", 16), "x", "k_inner")
    x = rng.random((5, 70))
    check(kg.pipeline(knl, "x_fetch", 3, via=via), np.outer(x.sum(1), np.arange(1, 65)), x=x)


@pytest.mark.parametrize("via", ["async", "tma"])
def test_a_source_that_the_loop_writes_is_copied_at_once(via, rng):
    knl = kg.make_kernel("{[i,j]: 0<=i<n and 0<=j<32}", "x[i,j] = 2*x[i,j]")
    knl = kg.add_prefetch(kg.tag_inames(kg.add_dtypes(knl, {"x": "float32"}), "j:l.0"), "x", "j")
    knl = kg.pipeline(knl, "x_fetch", 2, via=via)
    assert "cp.async" not in kg.generate_source(knl)
    check(knl, x=rng.random((5, 32), np.float32))


@pytest.mark.parametrize("threads, columns", [(256, 32), (32, 64)])
def test_a_stage_is_refilled_only_when_ordinary_reads_of_it_have_ended(threads, columns, gpu, rng):
    """Each thread reads its own row, so on a GPU bank conflicts keep the loads in flight."""
    domain = f"{{[b,j,k]: 0<=b<m and 0<=j<{threads} and 0<=k<{columns}*n}}"
    knl = kg.tag_inames(kg.make_kernel(domain, "y[b,j] = sum(k, x[j,k])"), "b:g.0,j:l.0")
    knl = kg.add_prefetch(kg.split_iname(knl, "k", columns, inner_tag="unr"), "x", "j,k_inner")
    run = kg.compile(kg.pipeline(knl, "x_fetch", 2, via="tma"), gpu)
    blocks, steps = (4096, 64) if gpu == "cuda" else (2, 5)
    x = rng.integers(0, 1000, (threads, columns * steps)).astype(np.float32)
    assert (run(x=x, m=blocks, n=steps) == x.sum(1)).all()
    assert "cp.async.bulk" in run.source


@pytest.mark.parametrize("dtype", ["int8", "float16", "complex64", "complex128"])
@pytest.mark.parametrize("rows", [1, 3])
def test_tma_copies_elements_of_any_size(dtype, rows, gpu, rng):
    domain = f"{{[i,j,k]: 0<=i<32 and 0<=j<{rows} and 0<=k<n}}"
    knl = kg.make_kernel(domain, "y[i] = sum((k,j), complex128(x[j,k])*(i + j))")
    knl = kg.tag_inames(kg.add_dtypes(knl, {"x": dtype}), "i:l.0")
    knl = kg.add_prefetch(kg.split_iname(knl, "k", 32), "x", "j,k_inner")
    run = kg.compile(kg.pipeline(knl, "x_fetch", 3, via="tma"), gpu)
    x = rng.integers(-9, 9, (rows, 144)).astype(dtype)
    x *= 1 + 2j if "complex" in dtype else 1
    np.testing.assert_array_equal(run(x=x), kg.interpret(knl, x=x))
    assert "cp.async.bulk" in run.source


@pytest.mark.parametrize("via", ["async", "tma"])
def test_rings_that_do_not_fit_local_memory_together(via, gpu, rng):
    domain = "{[b,i,j,k]: 0<=b<2 and 0<=i<64 and 0<=j<128 and 0<=k<n}"
    knl = kg.make_kernel(domain, "y[b,i] = sum((k,j), u[k,63-i,j]*v[k,63-i,j])")
    knl = kg.tag_inames(knl, "b:g.0, i:l.0")
    knl = kg.add_prefetch(kg.add_prefetch(knl, "u", "i,j"), "v", "i,j")
    u, v = rng.integers(0, 9, (2, 3, 64, 128))
    y = kg.compile(kg.pipeline(knl, "u_fetch,v_fetch", via=via), gpu)(u=u, v=v)
    assert (y == (u * v).sum((0, 2))[::-1]).all()


def tiles_for_all_steps(knl):
    """The fill of `a_fetch` gets a loop over the steps to itself, so every tile is kept."""
    return kg.duplicate_inames(knl, "k_outer", within="writes:a_fetch")


def product_with_a_swizzled_tile():
    knl = kg.make_kernel(
        "{[b,i,j,k]: 0<=b<2 and 0<=i,j<16 and 0<=k<n}", "c[b,i,j] = sum(k, a[b,i,k]*x[k,j])"
    )
    knl = kg.split_iname(kg.tag_inames(kg.add_dtypes(knl, {"a,x": "float16"}), "b:g.0"), "k", 16)
    knl = kg.add_prefetch(kg.add_prefetch(knl, "a", "i,j,k_inner"), "x", "i,j,k_inner")
    return kg.swizzle(knl, "a_fetch")


def test_a_swizzled_tile_that_is_kept_for_all_steps(rng):
    knl = tiles_for_all_steps(kg.tag_inames(product_with_a_swizzled_tile(), "i:l.1, j:l.0"))
    a, x = (rng.integers(0, 3, shape).astype(np.float16) for shape in ((2, 16, 40), (40, 16)))
    check(knl, a @ x, a=a, x=x)
    with pytest.raises(kg.ScheduleError, match="number of tiles that is not fixed"):
        kg.verify(tiles_for_all_steps(kg.tensorize(product_with_a_swizzled_tile(), "i,j,k_inner")))


def test_reading_ahead_of_a_write_is_refused():
    knl = kg.make_kernel("{[i,j]: 0<=i<n and 0<=j<32}", "x[i+1,j] = x[i,31-j]")
    knl = kg.add_prefetch(kg.tag_inames(knl, "j:l.0"), "x", "j")
    with pytest.raises(kg.ScheduleError) as refusal:
        kg.verify(kg.pipeline(knl, "x_fetch", 2, via="async"))
    assert refusal.value.witness.fault == "order"


def test_tma_says_what_it_cannot_copy():
    with pytest.raises(kg.ScheduleError, match="multiples of 16 bytes"):
        kg.verify(kg.pipeline(stencil(shift=1), "x_fetch", via="tma"))
    turned = kg.tag_array_axes(stencil(), "x_fetch", "N0,N1")
    with pytest.raises(kg.ScheduleError, match="in the same order"):
        kg.verify(kg.pipeline(turned, "x_fetch", via="tma"))


@pytest.mark.parametrize("width, chunk", [(None, 4), (128, 16), (64, 8), (32, 16)])
def test_a_swizzled_transpose(width, chunk, rng):
    knl = kg.make_kernel("{[i,j]: 0<=i<m and 0<=j<n}", "y[j,i] = x[i,j]")
    knl = kg.map_to_grid(kg.add_dtypes(knl, {"x": "float32"}), "j,i", (20, 32))
    knl = kg.split_iname(
        kg.add_prefetch(knl, "x", "i_inner,j_inner"), "x_dim_1", 4, inner_tag="vec"
    )
    x = rng.random((70, 44), np.float32)
    check(kg.swizzle(knl, "x_fetch", width, chunk), x.T, x=x)


def test_zeros_are_added_only_where_they_change_nothing(rng):
    for domain in ("0<=k<n", "0<=k<=i and i<n", "3<=k<n"):
        knl = kg.make_kernel(f"{{[i,k]: 0<=i<m and {domain}}}", "y[i] = sum(k, a[i,k]*x[k])")
        knl = kg.split_iname(kg.map_to_grid(knl, "i", 4), "k", 4)
        knl = kg.add_prefetch(kg.add_prefetch(knl, "a", "i_inner,k_inner"), "x", "k_inner")
        a, x = rng.random((7, 7)), rng.random(7)
        x[6] = np.inf
        check(kg.zero_fill(knl, "a_fetch,x_fetch"), a=a, x=x, m=7, n=7)


def test_zeros_do_not_make_integers_of_a_tile_of_bools():
    knl = kg.make_kernel("{[i]: 0<=i<n}", "big(k) := x[k] > 2\ny[i] = float32(big(i) + big(i))")
    knl = kg.precompute(kg.map_to_grid(knl, "i", 4), "big", "i_inner")
    x = np.arange(6.0)
    check(kg.zero_fill(knl, "big_values"), np.float32(x > 2), x=x)


@pytest.mark.parametrize("rows, resident", [(3, 0), (1, 1), (4, 2)])
def test_every_tile_is_taken_once(rows, resident):
    knl = kg.make_kernel("{[h,i,j]: 1<=h<3 and 2<=i<m and 0<=j<n}", "y[h,i,j] += x[n - 1 - j]")
    knl = kg.split_iname(
        kg.tag_inames(knl, "h:g.2, i:g.1"), "j", 32, outer_tag="g.0", inner_tag="l.0"
    )
    knl = kg.group_blocks(kg.add_prefetch(knl, "x", "j_inner"), rows)
    knl = kg.persistent_blocks(knl, resident) if resident else knl
    for m, n in ((133, 70), (1, 5), (4, 1)):
        y, x = np.zeros((3, m, n), np.int32), np.arange(1, n + 1, dtype=np.int32)
        expected = y.copy()
        expected[1:, 2:] = x[::-1]
        check(knl, expected, x=x, y=y)
