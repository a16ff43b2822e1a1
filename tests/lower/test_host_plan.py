"""A host plan says what a call does for any sizes, with no array and no device."""

import pytest

import kernelgen as kg
from kernelgen.ir.evaluate import evaluate
from kernelgen.lower.host import Variant
from kernelgen.lower.host_plan import plan_host
from kernelgen.lower.machine import MACHINES

FLOATS = Variant(dtypes=(("x", "float32"),))


def planned(knl, variant=FLOATS):
    return plan_host(knl, MACHINES["cuda"], variant)


def test_requirements_and_allocations():
    text = "<> t[i] = 2*x[i]; y[2*j] = t[n - 1 - j]; z[j] = t[j]"
    knl = kg.make_kernel("{[i,j]: 0<=i,j<n}", text, assumptions="n % 2 == 0")
    plan = planned(kg.tag_inames(knl, "i:l.0, j:g.0"))

    def unmet(n):
        sizes = {"n": n, "y_shape_0": 2 * n}
        return [each.message for each in plan.requirements if not evaluate(each.condition, sizes)]

    assert not unmet(1024)
    assert "the assumption n % 2 == 0 fails" in unmet(1023)[0]
    assert ["threads, for 'i'" in message for message in unmet(1026)] == [True]
    assert [(each.name, evaluate(*each.shape, {"n": 6})) for each in plan.scratch] == [("t", 6)]
    assert (plan.output("y").zeroed, plan.output("z").zeroed) == (True, False)


def test_a_long_stride_takes_wide_indices():
    knl = kg.make_kernel("{[i]: 0<=i<n}", "y[i] = x[i]")
    plan = planned(knl, FLOATS._replace(strided=(("x", (False,)),)))
    assert plan.fallback({"n": 3, "x_stride_0": 1000}, ()) is None
    sizes = {"n": 3, "x_stride_0": -(2**30)}
    wide = planned(knl, plan.fallback(sizes, ()))
    assert wide.program.needs_wide_indices and wide.fallback(sizes, ()) is None


@pytest.mark.parametrize(
    ("n", "unaligned", "fits"),
    [(64, (), True), (64, ["y"], True), (64, ["x"], False), (63, (), False)],
)
def test_tma_needs_aligned_rows(n, unaligned, fits):
    knl = kg.make_kernel("{[j,k]: 0<=j<32 and 0<=k<n}", "y[j] = sum(k, x[j,k])")
    knl = kg.split_iname(kg.tag_inames(kg.add_dtypes(knl, {"x": "float32"}), "j:l.0"), "k", 32)
    plan = planned(kg.pipeline(kg.add_prefetch(knl, "x", "j,k_inner"), "x_fetch", 2, via="tma"))
    assert plan.mapped_arrays == {"x"}
    assert plan.fallback({"n": n}, unaligned) == (
        None if fits else FLOATS._replace(tensor_maps=False)
    )
