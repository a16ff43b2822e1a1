"""Blocks in clusters share the tiles that they all need, and only those."""

from dataclasses import replace

import numpy as np
import pytest
from support import check

import kernelgen as kg
from kernelgen.library.tensor_cores import Tiling, product_on_tensor_cores
from kernelgen.lower.lower import lower
from kernelgen.lower.machine import MACHINES


def rows_times_vector(domain="0<=k<n", x="x[k]"):
    knl = kg.make_kernel(f"{{[i,k]: 0<=i<m and {domain}}}", f"y[i] = sum(k, a[i,k]*{x})")
    knl = kg.split_iname(kg.map_to_grid(kg.add_dtypes(knl, {"a,x": "int32"}), "i", 32), "k", 16)
    knl = kg.add_prefetch(kg.add_prefetch(knl, "a", "i_inner,k_inner"), "x", "i_inner,k_inner")
    return kg.pipeline(knl, "a_fetch,x_fetch", 3, via="tma")


def product(band, resident=0):
    knl = kg.make_kernel(
        "{[i,j,k]: 0<=i<m and 0<=j<n and 0<=k<l}", "c[i,j] = sum(k, a[i,k]*b[k,j])"
    )
    tiling = Tiling("wgmma", (64, 128, 64), (1, 1), 3, "tma", resident, band)
    return product_on_tensor_cores(
        kg.add_dtypes(knl, {"a,b": "float16"}), "a", "b", "float16", tiling
    )


def shared_tiles(knl):
    lines = kg.generate_source(knl, "cuda").splitlines()
    copies = (line for line in lines if "ptx::copy_box" in line and "_in_cluster(&" in line)
    return {line.split("&")[1].split("[")[0] for line in copies}


@pytest.mark.parametrize("size, resident", [(2, 0), (8, 0), (4, 2)])
def test_a_vector_that_all_rows_read(size, resident, rng):
    knl = kg.cluster_blocks(rows_times_vector(), size)
    knl = kg.persistent_blocks(knl, resident) if resident else knl
    assert shared_tiles(knl) == {"x_fetch"}
    # These take whole clusters, smaller ones, lone blocks, and copies without the engine.
    for m, n in ((32 * 800 - 5, 100), (180, 52), (90, 16), (64, 37)):
        a, x = rng.integers(-9, 9, (m, n), np.int32), rng.integers(-9, 9, n, np.int32)
        check(knl, (a @ x).astype(np.int64), a=a, x=x)


@pytest.mark.parametrize(
    "band, size, resident, tile", [(1, 2, 0, "a_tile"), (8, 2, 1, "b_tile"), (6, 4, 0, "b_tile")]
)
def test_a_product(band, size, resident, tile, rng):
    knl = kg.cluster_blocks(product(band, resident), size)
    assert shared_tiles(knl) == {tile}
    for m, n, depth in ((760, 248, 264), (130, 264, 8)):
        a, b = (rng.integers(-3, 4, shape).astype("e") for shape in ((m, depth), (depth, n)))
        check(knl, (a.astype("f") @ b.astype("f")).astype("e"), a=a, b=b)


@pytest.mark.parametrize("domain, x", [("0<=k<=i and i<n", "x[k]"), ("0<=k<n", "x[i+k]")])
def test_blocks_that_fetch_differently_share_nothing(domain, x, rng):
    knl = kg.cluster_blocks(rows_times_vector(domain, x), 2)
    assert not shared_tiles(knl) and "cluster_dims" not in kg.generate_source(knl, "cuda")
    a, vector = rng.integers(-9, 9, (64, 64), np.int32), rng.integers(-9, 9, 127, np.int32)
    check(knl, a=a, x=vector[:64] if x == "x[k]" else vector, m=64, n=64)


@pytest.mark.parametrize("capability", [80, 100])
def test_other_gpus_run_the_blocks_alone(capability):
    machine = replace(MACHINES["cuda"], capability=capability)
    program = lower(kg.cluster_blocks(rows_times_vector(), 2), machine)
    assert not program.arch_specific and not program.launches[0].cluster


def test_what_is_refused():
    with pytest.raises(kg.TransformError, match="1, 2, 4 or 8 blocks, not 3"):
        kg.cluster_blocks(rows_times_vector(), 3)
    with pytest.raises(kg.TransformError, match='via="tma"'):
        kg.cluster_blocks(kg.map_to_grid(kg.make_kernel("{[i]: 0<=i<n}", "y[i] = i"), "i"))
