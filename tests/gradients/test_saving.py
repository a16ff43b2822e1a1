"""What a forward pass saves, and what a gradient then neither repeats nor stores."""

import numpy as np
import pytest
from gradients.differences import assert_matches_differences, outputs_of, passes_of

import kernelgen as kg

ROWS, PRODUCT = "{[i,j,k]: 0<=i<m and 0<=j,k<n}", "{[i,j,k]: 0<=i<m and 0<=j<n and 0<=k<l}"
TOP = "for i; top = max(k, x[i,k]); total = sum(k, exp({0}*(x[i,k] - top))); {1}; end"


def updates_in(knl):
    return [statement.update for statement in knl.statements if statement.update]


@pytest.mark.parametrize(
    ("scale", "last", "is_a_shift"),
    [
        ("1", "y[i,j] = exp(x[i,j] - top)/total", True),
        ("c", "y[i,j] = top + log(total)/c - x[i,j]", True),
        ("c", "y[i,j] = top + log(total) - x[i,j]", False),
        ("1", "y[i,j] = exp(x[i,j] - top)/(total + 1)", False),
        ("1", "y[i,j] = exp(x[i,j] - top)/total**2", False),
        ("1", "y[i,j] = log(total) if j > 0 else -top + 2*top", False),
        ("1", "<> t[i] = total; y[i,j] = exp(x[i,j] - top)/t[max(i - 1, 0)]", False),
    ],
)
def test_only_a_maximum_that_cancels_gets_no_gradient(scale, last, is_a_shift, rng):
    knl = kg.make_kernel(ROWS, TOP.format(scale, last))
    args = {"x": rng.normal(size=(3, 4))} | ({"c": 0.5} if scale == "c" else {})
    assert_matches_differences(knl, ["x"], args)
    assert ("ties" not in str(kg.grad(knl, "x"))) == is_a_shift


def test_a_cross_entropy_is_one_pass_with_no_scratch(rng):
    knl = kg.make_kernel(
        "{[i,k]: 0<=i<m and 0<=k<n}", TOP.format(1, "y[i] = top + log(total) - x[i,at[i]]")
    )
    knl = kg.add_dtypes(knl, {"x": "float64", "at": "int64"})
    forward, backward, saved = passes_of(knl, ["x"])
    assert not updates_in(backward) and not any(t.shape for t in backward.temporaries)
    args = {"x": rng.normal(size=(3, 4)), "at": np.array([2, 0, 3])}
    outputs = outputs_of(forward, kg.interpret(forward, **args))
    assert np.array_equal(outputs["y"], kg.interpret(knl, **args))
    given = assert_matches_differences(knl, ["x"], args)
    got = kg.interpret(backward, **given, **{name: outputs[name] for name in saved})
    np.testing.assert_allclose(got, kg.interpret(kg.grad(knl, "x"), **given))


@pytest.mark.parametrize(
    ("first", "saved"),
    [
        ("r = rsqrt(sum(k, x[i,k]**2)/n)", ("saved_r",)),
        ("r = log(sum(k, x[i,k]**2) + i)", ("saved_sum_k", "saved_r")),
        ("r = w[0]*sum(k, x[i,k]**2)", ("saved_sum_k",)),
    ],
)
def test_what_a_row_makes_of_a_total_alone_is_saved(first, saved, rng):
    knl = kg.make_kernel(ROWS, f"for i; {first}; y[i,j] = x[i,j]*r*w[j]; end")
    knl, args = kg.add_dtypes(knl, {"x,w": "float64"}), {"x": rng.random((3, 4)), "w": np.ones(4)}
    passes = passes_of(knl, ["x", "w"])
    assert passes.saved == saved
    outputs = outputs_of(passes.forward, kg.interpret(passes.forward, **args))
    assert np.array_equal(outputs.pop("y"), kg.interpret(knl, **args))
    args["d_y"] = rng.random((3, 4))
    got, want = (
        kg.interpret(passes.backward, **args, **outputs),
        kg.interpret(kg.grad(knl, "x,w"), **args),
    )
    for name in ("d_x", "d_w"):
        np.testing.assert_allclose(getattr(got, name), getattr(want, name))


def test_a_product_is_not_repeated_and_its_gradients_have_narrow_factors():
    knl = kg.make_kernel(PRODUCT, "y[i,j] = tanh(float32(sum(k, x[i,k]*w[k,j])))")
    backward = passes_of(kg.add_dtypes(knl, {"x,w,y": "bfloat16"}), ["x", "w"]).backward
    assert updates_in(backward) == ["add", "add"]
    assert [t.dtype for t in backward.temporaries if t.shape] == ["bfloat16"]


def test_the_gradient_of_a_bias_adds_up_the_narrow_factor(rng):
    knl = kg.make_kernel(PRODUCT, "y[i,j] = tanh(float32(sum(k, x[i,k]*w[k,j])) + b[j])")
    backward = kg.grad(kg.add_dtypes(knl, {"x,w,b,y": "float16"}), "b,w")
    assert [t.dtype for t in backward.temporaries if t.shape] == ["float16"]
    shapes = {"x": (3, 4), "w": (4, 5), "b": 5, "d_y": (3, 5)}
    args = {name: rng.normal(size=shape).astype("float16") for name, shape in shapes.items()}
    want = kg.interpret(kg.grad(knl, "b"), **{n: a.astype(float) for n, a in args.items()})
    np.testing.assert_allclose(kg.interpret(backward, **args).d_b, want, atol=4e-3)


def test_a_maximum_that_terms_are_compared_with_is_not_saved():
    knl = kg.make_kernel(ROWS, "y[i,j] = x[i,j]*max(k, exp(x[i,k]))")
    assert passes_of(kg.add_dtypes(knl, {"x": "float32"}), ["x"]).saved == ()
