"""Each entry against numpy or scipy. The "opencl" and "cuda" devices run the GPU schedules."""

import os
import pickle
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import scipy.special
import support
from support import assert_same, need

import kernelgen as kg
from benchmarks import references
from kernelgen import library


def whole(*shape, dtype="float32"):
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def pixels(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def dense(x, weights, bias, activation):
    z = x @ weights + bias
    return scipy.special.expit(z) if activation == "sigmoid" else np.maximum(z, 0)


def attention(q, k, v, causal):
    k, v = (np.repeat(each, q.shape[-3] // k.shape[-3], -3) for each in (k, v))
    kept = np.tri(q.shape[-2], k.shape[-2], dtype=bool) | (not causal)
    return scipy.special.softmax(np.where(kept, q @ k.mT / 2, -np.inf), -1) @ v


def half_planes(images, *_):
    return references.preprocess(images).astype(np.float16)


DEFAULTS = references.MEAN, references.STD
EVERYWHERE = {
    "add": (library.add, np.add, whole(5001), whole(5001)[::-1]),
    "add_broadcast": (library.add, np.add, whole(3, 1, 5, 7), whole(4, 1, 7, dtype="int32")),
    "apply_mask": (library.apply_mask, np.multiply, whole(3, 9, 82).view("c8"), whole(9, 41) > 0),
    "brightness": (library.brightness, references.brightness, pixels(70, 71), 1.5, -20),
    "transpose": (library.transpose, np.transpose, whole(3, 130, 70), (0, 2, 1)),
    "concat": (library.concat, np.concatenate, [whole(30, 7, 4), whole(30, 2, 4)], 1),
    "sum": (library.sum, np.sum, whole(3, 30001)),
    "sum_rows": (library.sum, np.sum, pixels(20, 501), -1),
    "sum_columns": (library.sum, np.sum, whole(2, 600, 51), 1),
    "cumsum": (library.cumsum, np.cumsum, whole(70001)),
    "softmax": (library.softmax, scipy.special.softmax, 1000 + whole(9, 2001), 1),
    "preprocess": (library.preprocess, references.preprocess, pixels(2, 40, 52, 3)),
    "matmul": (library.matmul, np.matmul, whole(3, 70, 150), whole(150, 45)),
    "dense": (library.dense, dense, whole(70, 9), whole(9, 45), whole(45), "sigmoid"),
    "jacobi_step": (library.jacobi_step, references.jacobi_step, whole(41, 600)),
}
# These only vary the shapes, or take PoCL long to build. So the C compiler runs both schedules.
THROUGH_C = {
    "attention": (
        library.attention,
        attention,
        whole(2, 4, 30, 4),
        whole(2, 2, 21, 4),
        whole(2, 2, 21, 7),
        True,
    ),
    "add_scalar": (library.add, np.add, pixels(4, 5), 200),
    "add_empty": (library.add, np.add, whole(0, 3), whole(3)),
    "transpose_rows": (library.transpose, np.transpose, whole(5, 1, 13, 70), (2, 1, 0, 3)),
    "concat_many": (library.concat, np.concatenate, [whole(n % 3, 2) for n in range(18)]),
    "sum_nothing": (library.sum, np.sum, whole(3, 0), 1),
    "cumsum_rows": (library.cumsum, np.cumsum, pixels(5, 1001), 1),
    "cumsum_columns": (library.cumsum, np.cumsum, whole(10, 101), 0),
    "softmax_long": (library.softmax, scipy.special.softmax, whole(2, 9001), 1),
    "softmax_columns": (library.softmax, scipy.special.softmax, whole(9, 201), 0),
    "preprocess_half": (library.preprocess, half_planes, pixels(7, 9, 3), *DEFAULTS, np.float16),
    "matmul_large_tiles": (library.matmul, np.matmul, whole(96, 130, 20), whole(96, 20, 131)),
    "matmul_broadcast": (library.matmul, np.matmul, whole(2, 1, 5, 4), whole(3, 4, 6, dtype="f8")),
    "matmul_vectors": (library.matmul, np.matmul, whole(9, dtype="i4"), whole(9, dtype="i4")),
    "matmul_complex": (library.matmul, np.matmul, 1j * whole(5, 7, dtype="f8"), whole(7, 3)),
    "dense_relu": (library.dense, dense, whole(2, 7, 9), whole(9, 5), whole(5), "relu"),
    "conv2d": (library.conv2d, references.conv2d, whole(2, 9, 13, 37), whole(35, 9, 3, 3), 1, 1),
    "conv2d_strided": (library.conv2d, references.conv2d, whole(1, 3, 9, 8), whole(33, 3, 4, 1), 2),
    "conv2d_one_filter": (library.conv2d, references.conv2d, whole(2, 5, 4, 3), whole(1, 5, 1, 1)),
    "conv2d_one_channel": (library.conv2d, references.conv2d, whole(1, 1, 9, 8), whole(3, 1, 1, 2)),
    "jacobi_step_thin": (library.jacobi_step, references.jacobi_step, whole(5, 1)),
}


@pytest.mark.parametrize("case", EVERYWHERE)
def test_entry_equals_its_reference(case, device):
    entry, reference, *arguments = EVERYWHERE[case]
    assert_same(entry(*arguments, device=device), reference(*arguments))


@pytest.mark.mostly_slow(quick_every=3)
@pytest.mark.parametrize("case", THROUGH_C)
def test_both_schedules_take_any_shape(case):
    support.need("cpu")
    entry, reference, *arguments = THROUGH_C[case]
    job, expected = entry.prepare(*arguments, device="cpu"), reference(*arguments)
    assert_same(job.run(), expected)
    assert_same(job.run(kg.autoschedule(job.plain, "cuda", job.arguments)), expected)
    if "cuda" in support.working_devices():
        assert_same(entry(*arguments, device="cuda"), expected)


@pytest.mark.parametrize("case", EVERYWHERE)
def test_gpu_schedule_compiles_as_cuda(case):
    support.need("nvrtc")
    entry, _, *arguments = EVERYWHERE[case]
    job = entry.prepare(*arguments)
    support.assert_cuda_compiles(kg.autoschedule(job.plain, "cuda"))


@pytest.mark.parametrize(("groups", "dilation"), [(1, (2, 1)), (2, 1), (6, 2)])
def test_conv2d_takes_groups_and_dilation(groups, dilation):
    torch = support.imported("torch")
    x, w = whole(2, 6, 9, 11), whole(12, 6 // groups, 3, 2)
    expected = torch.conv2d(torch.tensor(x), torch.tensor(w), None, (1, 2), 1, dilation, groups)
    job = library.conv2d.prepare(x, w, (1, 2), 1, device="cpu", dilation=dilation, groups=groups)
    assert_same(job.run(), expected.numpy())
    large = kg.autoschedule(job.plain, "cuda", {"count": 64, "height": 28, "width": 56})
    assert_same(job.run(large), expected.numpy())


def test_device_arrays_stay_on_their_device(device):
    a, b = whole(6, 10), whole(10, 6)
    total = library.add(kg.to_device(a, device), kg.to_device(b, device).T)
    assert isinstance(total, kg.DeviceArray)
    assert_same(total.get(), a + b.T)


@pytest.mark.parametrize("step", [1, 2])
def test_out_is_filled_and_returned(device, step):
    a, expected = whole(6, 10), np.zeros((6, 20), np.float32)
    expected[:, ::step][:, :10] = a + a
    for whole_array in (np.zeros_like(expected), kg.zeros((6, 20), "float32", device)):
        out = whole_array[:, ::step][:, :10]
        assert library.add(a, a, out, device) is out
        assert_same(whole_array, expected)


def test_an_entry_hands_over_its_kernels():
    a = whole(5, 5)
    plain, scheduled = library.matmul.plain(a, a), library.matmul.kernel(a, a)
    assert not plain.tags
    assert scheduled.tags
    assert_same(kg.interpret(plain, a=a, b=a), a @ a)
    assert pickle.loads(pickle.dumps(library.matmul)) is library.matmul


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: library.add(whole(3), whole(4)), "do not broadcast"),
        (lambda: library.add(pixels(3), 300), "'b' does not fit"),
        (lambda: library.add(["x"], whole(1)), "'a' must hold numbers"),
        (lambda: library.add(whole(3), whole(3), whole(4)), r"'out' has shape \(4,\)"),
        (lambda: library.add(whole(3), whole(3), pixels(3)), "'out' is uint8"),
        (lambda: library.brightness(whole(3)), "must be uint8"),
        (lambda: library.brightness(pixels(3), np.nan), "'gain' must be a finite"),
        (lambda: library.transpose(whole(2, 2), (0, 0)), "each of 2 axes once"),
        (lambda: library.concat([whole(2, 2), whole(3, 3)]), "may differ only in axis 0"),
        (lambda: library.sum(whole(2), 1), "no axis 1"),
        (lambda: library.preprocess(pixels(2, 2, 4)), "3 channels"),
        (lambda: library.preprocess(pixels(2, 2, 3), std=0), "cannot be zero"),
        (lambda: library.matmul(whole(2, 3), whole(4, 2)), "3 columns meet 4 rows"),
        (lambda: library.dense(whole(1), whole(1, 1), whole(1), "rellu"), "Did you mean 'relu'"),
        (lambda: library.conv2d(whole(1, 1, 2, 2), whole(1, 1, 3, 3)), "does not fit"),
        (lambda: library.conv2d(whole(1, 4, 2, 2), whole(3, 2, 1, 1), groups=2), "2 equal groups"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(kg.KernelgenError, match=message):
        call()


def test_repeated_calls_take_the_new_arrays(device, rng):
    for _ in range(3):
        a, b = rng.random((2, 3, 4, 4), np.float32)
        left, right, out = (kg.to_device(x, device) for x in (a, b, a))
        assert_same(library.add(left, left).get(), a + a)
        assert_same(library.add(left, right).get(), a + b)
        assert_same(library.add(left[:, ::2], right[:, ::2]).get(), (a + b)[:, ::2])
        assert_same(library.matmul(left.transpose(0, 2, 1), b=right).get(), a.mT @ b)
        assert library.add(left, right, out) is out
        assert_same(out.get(), a + b)


def test_a_repeated_call_tells_the_zeros_apart(device):
    ones = kg.to_device(np.ones(3), device)
    for zero in (0.0, 0.0, -0.0, -0.0, 0.0):
        assert (np.signbit(library.apply_mask(ones, zero).get()) == np.signbit(zero)).all()


def test_long_sums_round_about_as_little_as_numpy():
    support.need("cpu")
    x = np.full(1 << 22, 0.1, np.float32)
    job = library.sum.prepare(x, device="cpu")
    np.testing.assert_allclose(job.run(), x.sum(dtype=np.float64), rtol=2e-6)


@pytest.mark.slow
def test_a_device_with_groups_of_256_threads():
    need("opencl")
    code = """
        import numpy as np
        import kernelgen as kg
        from kernelgen import library

        assert kg.device_info("opencl").max_threads <= 256, "not PoCL"
        assert library.sum(np.ones(1 << 17, np.float32), device="opencl") == 1 << 17
        lu, piv = library.lu_factor(2 * np.eye(40), device="opencl")
        assert np.array_equal(lu, 2 * np.eye(40))
        factors = 2 * np.eye(1100), np.arange(1100)
        assert (library.lu_solve(factors, np.ones(1100), device="opencl") == 0.5).all()
    """
    env = os.environ | {"POCL_MAX_WORK_GROUP_SIZE": "256"}
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)], env=env, capture_output=True, text=True
    )
    if "not PoCL" in done.stderr:
        pytest.skip("only PoCL can be told to take smaller groups")
    assert done.returncode == 0, done.stderr


def test_dtypes_are_promoted_all_at_once():
    pieces = [np.full(1, 100, dtype) for dtype in ["int8", "uint8"] * 8 + ["float16"]]
    joined = library.concat(pieces, device="cpu")
    np.testing.assert_array_equal(joined, np.concatenate(pieces), strict=True)
    data = np.ones(3, "complex64")
    halved = library.apply_mask(data, 0.5, device="cpu")
    np.testing.assert_array_equal(halved, data * 0.5, strict=True)
