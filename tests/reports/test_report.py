import numpy as np
import pytest
from support import need, script_kernel

import kernelgen as kg

SIZES = {"m": 256, "n": 256}


def transpose():
    knl = kg.make_kernel("{[i,j]: 0<=i<m and 0<=j<n}", "y[j,i] = x[i,j]")
    return kg.map_to_grid(kg.add_dtypes(knl, {"x": "float32"}), "j,i", (32, 32))


def found(knl):
    return [(f.kind, f.array, f.line.number, f.factor) for f in kg.report(knl, SIZES).findings]


def test_each_cure_removes_its_finding():
    assert found(transpose()) == [("uncoalesced", "x", 1, 8)]
    staged = kg.add_prefetch(transpose(), "x", "i_inner,j_inner")
    assert found(staged) == [("bank conflict", "x_fetch", 1, 32)]
    assert not found(kg.pad_array(staged, "x_fetch", 1))
    assert not found(kg.swizzle(staged, "x_fetch", chunk=4))
    assert found(kg.group_blocks(staged)) == found(kg.persistent_blocks(staged)) == found(staged)


def test_a_compiled_kernel_is_judged_by_its_latest_call(device):
    need("nvrtc")
    run = kg.compile(kg.add_prefetch(transpose(), "x", "i_inner,j_inner"), device)
    with pytest.raises(kg.ArgumentError, match="not been called"):
        kg.report(run)
    run(x=np.ones((70, 33), np.float32))
    (launch,) = (report := kg.report(run)).launches
    assert (launch.grid, launch.block, launch.shared_bytes) == ((3, 2), (32, 32), 4096)
    assert (launch.spilled_bytes, launch.occupancy) == (0, 1) and 8 <= launch.registers <= 32
    assert "line 1 | y[j,i] = x[i,j]" in repr(report)


def test_tensor_cores():
    need("nvrtc")
    report = kg.report(script_kernel("matmul_tensor_cores"), {"m": 512, "n": 512, "l": 512})
    (launch,) = report.launches
    assert (launch.block, launch.spilled_bytes, launch.findings) == ((288,), 0, ())


def test_scratch_and_the_reason_for_a_sequential_nest():
    need("nvrtc")
    knl = kg.make_kernel(
        "{[i,j]: 0<=i<n and 1<=j<n}", "<> t[i] = exp(x[i])\ny[j] = y[j-1]*t[n-1-j] + t[j]"
    )
    knl = kg.map_to_grid(kg.add_dtypes(knl, {"x,y": "float32"}), "i", 256)
    report = kg.report(knl, {"n": 1000})
    assert "2 launches and 4,000 bytes of scratch" in str(report)
    (sequential,) = report.sequential
    assert sequential.reasons == ("'j' writes y[j], and later reads y[j - 1].",)
    run = kg.compile(kg.untag_inames(knl, "i_inner"), "cpu")
    run(x=np.ones(1000, np.float32), y=np.ones(1000, np.float32))
    report = kg.report(run)
    assert [launch.grid for launch in report.launches] == [(4,), (1,)]
    assert (report.scratch_bytes, report.sequential) == (4000, (sequential,))
    assert "registers" not in str(report)


def test_an_atomic_update_that_keeps_the_old_value():
    knl = kg.make_kernel("{[i]: 0<=i<n}", "y[i] = atomic_add(counts[32*i], x[i])")
    knl = kg.map_to_grid(kg.add_dtypes(knl, {"counts,x": "int32"}), "i")
    findings = kg.report(knl, {"n": 1000}).findings
    assert [(each.kind, each.array) for each in findings] == [("uncoalesced", "counts")]
