"""Rows in groups with weights of their own, where groups may be empty, overlap, or leave gaps."""

import numpy as np
import pytest
from support import assert_same

import kernelgen as kg

DOMAINS = ["{[g,j,k]: 0<=g<G and 0<=j<N and 0<=k<K}", "{[i]: offsets[g] <= i < offsets[g+1]}"]
OFFSETS = np.array([3, 70, 70, 20, 50])
OWNED = {0: [*range(3, 20), *range(50, 70)], 3: range(20, 50)}


def gradient(value, dtype):
    declared = [kg.GlobalArg("x", dtype, "M,K"), kg.GlobalArg("y", dtype, "M,N"), ...]
    knl = kg.make_kernel(DOMAINS, f"for g, i, j; y[i,j] = {value}; end", declared)
    return kg.grad(kg.add_dtypes(knl, {"w": dtype, "offsets": "int64"}), "x,w")


def arguments(dtype, n, k):
    shapes = {"x": (75, k), "w": (4, k, n), "d_y": (75, n)}
    draw = np.random.default_rng(0).integers
    args = {name: draw(-2, 3, shape).astype(dtype) for name, shape in shapes.items()}
    args["x"][70:] = args["d_y"][:3] = np.nan
    return args | {"offsets": OFFSETS}


def expected(slope, x, w, d_y, offsets):
    d_x, d_w = np.zeros_like(x), np.zeros_like(w)
    for g, rows in OWNED.items():
        seed = d_y[rows] * slope(x[rows] @ w[g])
        d_x[rows], d_w[g] = seed @ w[g].T, x[rows].T @ seed
    return d_x, d_w


def test_a_row_counts_for_its_last_group_only():
    knl, args = gradient("sum(k, x[i,k]*w[g,k,j])**2", "float64"), arguments("float64", 2, 3)
    assert_same(kg.interpret(knl, **args), expected(lambda z: 2 * z, **args))


@pytest.mark.slow
def test_both_products_are_on_tensor_cores_with_no_copies(gpu):
    plain, args = gradient("sum(k, x[i,k]*w[g,k,j])", "float16"), arguments("float16", 24, 16)
    assert [t.name for t in plain.source.temporaries] == ["owner"]
    knl = kg.autoschedule(plain, "cuda", {"G": 8, "M": 1024, "N": 256, "K": 256})
    assert sum(bool(statement.mma) for statement in knl.statements) == 2
    assert_same(kg.compile(knl, gpu)(**args), expected(np.ones_like, **args))
