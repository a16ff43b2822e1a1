"""Quantised weights on tensor cores, at sizes that fit no tile. All the sums here are exact."""

import numpy as np
import pytest
from support import assert_same

import kernelgen as kg
from kernelgen.ir.dtypes import numpy_dtype

DOMAIN = "{[i,j,k]: 0<=i<M and 0<=j<N and 0<=k<128*G}"
BFLOAT16 = numpy_dtype("bfloat16")


def product(weights, dtype, result="bfloat16"):
    knl = kg.make_kernel(DOMAIN, f"y[i,j] = sum(k, x[i,k]*{weights})")
    floats = {name: "bfloat16" for name in ("x", "scale", "zero") if name in knl.named}
    return kg.add_dtypes(knl, floats | {"q": dtype, "y": result})


@pytest.mark.slow
def test_weights_are_decoded_in_registers(gpu):
    draw, j, k = np.random.default_rng(0).integers, np.arange(72)[:, None], np.arange(384)
    x, zero, scale = draw(-2, 3, (13, 384)), draw(16, size=(72, 3)), 2 ** draw(3, size=(72, 3))
    q, codes = draw(-(2**31), 2**31, (48, 72), "int32"), draw(-128, 128, (72, 384), "int8")
    knl = kg.make_kernel(
        DOMAIN,
        """
        code(j,k) := bfloat16(q[k//8,j] >> 4*(k%8) & 15)
        y[i,j] = sum(k, x[i,k]*(code(j,k) - zero[j,k//128])*scale[j,k//128])
        z[i,j] = sum(k, codes[j,k]*x[i,k]*t[j])
        """,
    )
    knl = kg.add_dtypes(knl, {"x,zero,scale,t,y,z": "bfloat16", "q": "int32", "codes": "int8"})
    knl = kg.autoschedule(knl, "cuda", {"M": 8, "N": 16384, "G": 8})
    assert kg.generate_source(knl, "cuda").count("_from_registers(&") == 2
    floats = {"x": x, "zero": zero, "scale": scale, "t": scale[:, 0]}
    got = kg.compile(knl, gpu)(
        q=q, codes=codes, **{n: a.astype(BFLOAT16) for n, a in floats.items()}
    )
    nibbles = ((q[k // 8, j] >> 4 * (k % 8) & 15) - zero[j, k // 128]) * scale[j, k // 128]
    sums = x @ nibbles.T, x @ codes.T * scale[:, 0]
    assert_same(got, tuple(each.astype("float32").astype(BFLOAT16) for each in sums))


def test_a_sum_over_bytes_and_their_halves_gets_one_loop():
    text = "y[i,j] = sum((k, h), x[i,2*k+h]*(q[j,k] >> 4*h & 15))"
    knl = kg.make_kernel("{[i,j,k,h]: 0<=i,j<2 and 1<=k<n and 0<=h<2}", text)
    knl = kg.round_weights(kg.add_dtypes(knl, {"x": "bfloat16", "q": "uint8", "y": "float32"}))
    x, q = np.arange(12).reshape(2, 6), np.uint8([[1, 0x32, 0x54], [2, 0x76, 0xF0]])
    assert "h" not in knl.inames
    expected = np.float32(x[:, 2:] @ np.array([[2, 3, 4, 5], [6, 7, 0, 15]]).T)
    assert_same(kg.interpret(knl, x=x.astype(BFLOAT16), q=q), expected)


@pytest.mark.parametrize(
    ("weights", "dtype", "result", "factor"),
    [
        ("q[j,k]", "int8", "float32", "*bfloat16(q[j, k])"),
        ("(q[j,k] - 8)*scale[j,k//128]", "uint8", "bfloat16", "(bfloat16(q[j, k] - 8)*scale["),
        ("(q[j,k] & 15)*scale[j,k//128]", "int32", "float32", None),
        ("(q[j,k] & 15)*scale[j,k//128]", "int32", "bfloat16", None),
        ("q[j,k]", "int16", "float32", None),
        ("float64(q[j,k])", "int8", "bfloat16", None),
    ],
)
def test_a_wider_factor_is_rounded_only_for_16_bit_results(weights, dtype, result, factor):
    knl = product(weights, dtype, result)
    rounded = kg.round_weights(knl)
    assert factor in str(rounded) if factor else rounded is knl
