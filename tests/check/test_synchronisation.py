"""Barriers and launches are derived: enough of them, and no more."""

import numpy as np
import pytest
from support import check, need

import kernelgen as kg


def barriers_and_launches(knl):
    source = kg.generate_source(kg.add_dtypes(knl, {a.name: "int32" for a in knl.args}), "cuda")
    return source.count("__syncthreads"), source.count("__global__")


def tiled_product():
    knl = kg.make_kernel(
        "{[i,j,k]: 0<=i<m and 0<=j<n and 0<=k<l}", "c[i,j] = sum(k, a[i,k]*b[k,j])"
    )
    knl = kg.split_iname(knl, "i", 16, outer_tag="g.1", inner_tag="l.1")
    knl = kg.split_iname(knl, "j", 16, outer_tag="g.0", inner_tag="l.0")
    knl = kg.split_iname(knl, "k", 16)
    return kg.add_prefetch(kg.add_prefetch(knl, "a", "i_inner,k_inner"), "b", "k_inner,j_inner")


@pytest.mark.parametrize(("stages", "barriers"), [(None, 2), (1, 2), (2, 1), (3, 1)])
def test_a_tiled_product_and_its_pipelines(stages, barriers, rng):
    knl = kg.pipeline(tiled_product(), "a_fetch,b_fetch", stages) if stages else tiled_product()
    assert barriers_and_launches(knl) == (barriers, 1)
    a, b = rng.integers(-9, 9, (19, 70)), rng.integers(-9, 9, (70, 33))
    check(knl, a @ b, a=a, b=b)


@pytest.mark.parametrize(
    ("read", "tags", "expected"),
    [
        ("y[j]", "l.0", (0, 1)),
        ("y[7-j]", "l.0", (1, 1)),
        ("y[j]", "g.0", (0, 1)),
        ("y[7-j]", "g.0", (0, 2)),
    ],
)
def test_two_phases(read, tags, expected):
    knl = kg.make_kernel("{[i,j]: 0<=i,j<8}", f"y[i] = 2*x[i]; z[j] = {read}")
    knl = kg.tag_inames(knl, {"i,j": tags})
    assert barriers_and_launches(knl) == expected
    check(knl, x=np.arange(8))


def test_a_statement_outside_the_threads_runs_once_and_all_see_it():
    knl = kg.make_kernel("{[i]: 0<=i<n}", "count[0] = count[0] + 1; y[i] = x[i] + count[0]")
    knl = kg.split_iname(knl, "i", 8, outer_tag="g.0", inner_tag="l.0")
    check(knl, (np.array([6]), np.arange(20) + 6), count=np.array([5]), x=np.arange(20))


def test_a_private_value_that_must_outlive_a_launch_moves_to_global_memory():
    knl = kg.make_kernel(
        "{[i]: 0<=i<n}", "<> first = a[0]; a[i] = a[i] - first", assumptions="n>=1"
    )
    knl = kg.split_iname(knl, "i", 8, outer_tag="g.0", inner_tag="l.0")
    assert barriers_and_launches(knl)[1] == 2
    check(knl, np.arange(30), a=np.arange(30) + 7)


def test_iteration_to_convergence_around_launches(rng):
    text = """
        <> change = 1.0
        while change > 1e-3
          new[i] = (u[i] + u[(i+1) % 40]) / 2
          change = max(j, abs(new[j] - u[j]))
          u[k] = new[k]
        end
    """
    knl = kg.make_kernel("{[i,j,k]: 0<=i,j,k<40}", text)
    for iname in "ijk":
        knl = kg.split_iname(knl, iname, 16, outer_tag="g.0", inner_tag="l.0")
    check(knl, u=rng.random(40) / 20)


def test_a_blocked_elimination_with_a_launch_for_each_step(rng):
    text = "for k; a[r,k] = a[r,k] / a[k,k]; a[i,j] = a[i,j] - a[i,k]*a[k,j]; end"
    knl = kg.make_kernel(["{[k]: 0<=k<n}", "{[r,i,j]: k<r,i,j<n}"], text)
    knl = kg.split_iname(knl, "r", 8, outer_tag="g.0", inner_tag="l.0")
    knl = kg.split_iname(knl, "i", 4, outer_tag="g.1", inner_tag="l.1")
    knl = kg.split_iname(knl, "j", 8, outer_tag="g.0", inner_tag="l.0")
    check(knl, a=rng.random((19, 19)) + 19 * np.eye(19))


def test_nests_of_different_shapes_get_a_launch_each(rng):
    knl = kg.make_kernel("{[i,j,k]: 0<=i,j,k<n}", "y[k] = 2*x[k]; b[i,j] = a[j,i]")
    knl = kg.split_iname(knl, "k", 256, outer_tag="g.0", inner_tag="l.0")
    knl = kg.split_iname(knl, "i", 16, outer_tag="g.1", inner_tag="l.1")
    knl = kg.split_iname(knl, "j", 16, outer_tag="g.0", inner_tag="l.0")
    assert barriers_and_launches(knl) == (0, 2)
    x, a = rng.random(20), rng.random((20, 20))
    check(knl, (2 * x, a.T), x=x, a=a)


def test_no_block_fills_its_copy_of_a_buffer_after_another_has_stored_it():
    knl = kg.make_kernel(
        "{[i]: 0<=i<n}",
        "x[0] = 2*x[0] {id=double}; <> t = x[0] {id=double_too}; y[i] = t",
    )
    knl = kg.buffer_array(kg.tag_inames(knl, "i:g.0"), "x", within="id:double*")
    x = np.ones(1)
    need("cpu")
    np.testing.assert_array_equal(kg.compile(knl, "cpu")(x=x, n=9).y, np.full(9, 2.0))
