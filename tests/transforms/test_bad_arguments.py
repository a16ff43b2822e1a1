"""Whatever is passed to a transform, it gives a sound kernel or a KernelgenError."""

import contextlib
import inspect

import numpy as np
import pytest

import kernelgen as kg

KERNEL = kg.add_dtypes(
    kg.make_kernel(
        "{[i,j,k,p]: 0<=i<n and 0<=j<4 and 0<=k<=i and 0<=p<3}",
        """
        f(q) := 2*x[q]
        <> t[j] = f(i) + alpha*w[j] {id=first}
        y[i,j] = t[j] {id=second}
        s[i] = sum(k, x[k])
        r[i] = sum((j,p), w[j]*p)
        """,
    ),
    {"x,w,alpha": "float32"},
)
GOOD = {
    "add_dtypes": [{"t": "float32"}],
    "add_padding": ["y", 0, 32],
    "add_prefetch": ["w", "j"],
    "affine_map_inames": ["j", "b", "b = 3 - j"],
    "assignment_to_subst": ["t"],
    "assume": ["n >= 1"],
    "assume_independent": ["i"],
    "buffer_array": ["y", "j"],
    "chunk_iname": ["j", 2],
    "duplicate_inames": ["j", "id:second"],
    "expand_subst": [],
    "extract_subst": ["g", "alpha*w[q]", "q"],
    "fuse_loops": ["j"],
    "fuse_reductions": ["j"],
    "join_inames": ["j,p", "jp", None, "writes:r"],
    "map_to_grid": ["i"],
    "pad_array": ["t", 1],
    "parallel_scan": ["i"],
    "partition_iname": ["i", "i < 2"],
    "precompute": ["f"],
    "prioritize_loops": ["i,j"],
    "privatize_temporaries_with_inames": ["i"],
    "rename_argument": ["x", "z"],
    "rename_iname": ["j", "b"],
    "sequential_scan": ["i"],
    "set_temporary_address_space": ["t", "private"],
    "split_array_axis": ["w", 0, 2],
    "split_iname": ["j", 2],
    "split_reduction_inward": ["p"],
    "split_reduction_outward": ["p"],
    "cache_updates": ["y"],
    "hoist_reduction": ["p", "i"],
    "push_terms": ["k", "i"],
    "defer_loops": ["j", "i"],
    "tag_array_axes": ["y", "N0,N1"],
    "tag_inames": ["j:unr"],
    "tile": ["j", 2],
    "to_batched": ["count", "x,y"],
    "untag_inames": ["j"],
}
PRODUCT = kg.add_dtypes(
    kg.make_kernel("{[i,j,k]: 0<=i<m and 0<=j<n and 0<=k<l}", "c[i,j] = sum(k, x[i,k]*y[k,j])"),
    {"x,y": "float16"},
)
STAGED = kg.tag_inames(kg.tile(PRODUCT, "i,j,k", (16, 16, 16)), "i_outer:g.1, j_outer:g.0")
for factor in "xy":
    STAGED = kg.add_prefetch(STAGED, factor, "i_inner,j_inner,k_inner")
GOOD_WHEN_STAGED = {
    "group_blocks": [],
    "persistent_blocks": [],
    "specialize_sizes": [{"m": 16}],
    "pipeline": ["x_fetch", 2],
    "swizzle": ["x_fetch"],
    "tensorize": ["i_inner,j_inner,k_inner", "mma"],
    "zero_fill": ["x_fetch,y_fetch"],
}
ODD = [
    *(None, True, 0, -1, 1.5, 2**70, b"i", object(), ..., np.arange(3)),
    *("", " ", "nothing", "i", "n", "x", "alpha", "i,i", "i,j", "x,y", "a b", "1x", "x[", "f("),
    *([], [1], [None], ["i", 2], [[]], [("i",)], {}, {1: 2}, {"i": []}, (0, "a"), {"i"}),
]


@pytest.mark.parametrize("name", GOOD | GOOD_WHEN_STAGED)
def test_odd_values_for_each_argument(name):
    transform = getattr(kg, name)
    knl, table = (KERNEL, GOOD) if name in GOOD else (STAGED, GOOD_WHEN_STAGED)
    if name == "fuse_reductions":
        text = "for i; <> top = max(j, x[i,j]); y[i] = sum(j, exp(x[i,j] - top)); end"
        knl = kg.make_kernel("{[i,j]: 0<=i,j<n}", text)
    if name == "cache_updates":
        knl = kg.make_kernel("{[i]: 0<=i<n}", "y[i % 8] += x[i] {atomic}")
    good = inspect.signature(transform).bind(knl, *table[name]).arguments
    assert isinstance(transform(**good), kg.Kernel)
    crashes = []
    for parameter, declared in inspect.signature(transform).parameters.items():
        for value in (False, True) if declared.annotation is bool else ODD:
            try:
                with contextlib.suppress(kg.KernelgenError):
                    hash(transform(**{**good, parameter: value}))
            except Exception as error:
                crashes.append(f"{parameter}={value!r}: {error!r}")
    assert not crashes, "\n".join(crashes)


@pytest.mark.parametrize("value", ODD, ids=range(len(ODD)))
def test_odd_values_elsewhere(value):
    for call in (kg.fuse_kernels, kg.count, kg.fix_parameters, lambda v: kg.fuse_kernels([v])):
        with pytest.raises(kg.KernelgenError):
            call(value)
    for call in (
        lambda: kg.fuse_kernels([KERNEL, KERNEL], value),
        lambda: kg.fuse_kernels([KERNEL, KERNEL], None, value),
        lambda: kg.fix_parameters(KERNEL, n=value),
        lambda: kg.fix_parameters(KERNEL, alpha=value),
    ):
        with contextlib.suppress(kg.KernelgenError):
            assert isinstance(call(), kg.Kernel)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda k: kg.split_iname(k, "ii", 2), "no loop 'ii'. Did you mean 'i'"),
        (lambda k: kg.tile(kg.tile(k, "j", 2), "j", 2), "It became j_outer, j_inner"),
        (lambda k: kg.split_iname(k, "j", 0), "at least 1"),
        (lambda k: kg.tag_inames(k, "j:unroled"), "no tag 'unroled'"),
        (lambda k: kg.tile(k, "j", 2, "id:secnd"), "Did you mean 'second'"),
        (lambda k: kg.tile(k, "i,j", (2, 2, 2)), "2 loops cannot take"),
        (lambda k: kg.map_to_grid(k, "i,j,k,p"), "one to three loops"),
        (lambda k: kg.rename_argument(k, "alfa", "b"), "Did you mean 'alpha'"),
        (lambda k: kg.rename_argument(kg.tile(k, "j", 2), "n", "j"), "already in use"),
        (lambda k: kg.rename_argument(k, "x", "s", existing_ok=True), "one is written"),
        (lambda k: kg.extract_subst(k, "g", "w[q]", "q,v"), "'v' does not occur"),
        (lambda k: kg.extract_subst(k, "g", "sin(w[q])", "q"), "nothing .* looks like"),
        (lambda k: kg.extract_subst(k, "f", "w[q]", "q"), "a rule 'f' already"),
        (lambda k: kg.affine_map_inames(k, "j", "b", "2*b = j"), "no values of b"),
        (lambda k: kg.to_batched(k, "x", "y"), "already in use"),
        (lambda k: kg.fuse_kernels([k, k], None, [("y", 0, 1), ("y", 1, 0)]), "circle"),
    ],
)
def test_the_error_names_the_cause(call, message):
    with pytest.raises(kg.TransformError, match=message):
        call(KERNEL)
