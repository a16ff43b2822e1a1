import numpy as np
import pytest
import scipy.linalg
from support import need

import kernelgen as kg
from kernelgen import library
from kernelgen.library.lu import wide_lu


@pytest.mark.mostly_slow(quick_every=5)
@pytest.mark.parametrize("n", [0, 1, 7, 32, 64, 135])
def test_factors_are_scipys(device, rng, n):
    a = rng.standard_normal((3, n, n))
    lu, piv = library.lu_factor(a, device=device)
    for at in range(3):
        expected_lu, expected_piv = scipy.linalg.lu_factor(a[at])
        np.testing.assert_array_equal(piv[at], expected_piv)
        np.testing.assert_allclose(lu[at], expected_lu, atol=1e-11)


@pytest.mark.slow
def test_the_formula_for_a_whole_gpu(rng):
    need("cpu")
    a = rng.standard_normal((2, 135, 135))
    a[1, :, 70] = 0
    result = kg.compile(wide_lu("float64"), "cpu")(a=a)
    assert result.zero_pivots[0] == 1
    for at in range(2):
        expected_lu, expected_piv, _ = scipy.linalg.lapack.dgetrf(a[at])
        np.testing.assert_array_equal(result.piv[at], expected_piv)
        np.testing.assert_allclose(result.lu[at], expected_lu, atol=1e-11)


@pytest.mark.parametrize("n", [7, 70])
def test_a_singular_matrix_is_reported(device, rng, n):
    a = rng.standard_normal((3, n, n))
    a[1, :, 4] = 0
    with pytest.raises(library.SingularMatrixError, match=r"a\[1\] is singular.* column 4"):
        library.lu_factor(kg.to_device(a, device))
    lu, _ = library.lu_factor(a, check_singular=False, device=device)
    assert lu[1, 4, 4] == 0
    assert np.isfinite(lu).all()


@pytest.mark.parametrize("sides", [(), (3,), (40,)])
def test_solving_with_scipys_factors(device, rng, sides):
    a, b = rng.standard_normal((70, 70)), rng.standard_normal((70, *sides))
    x = library.lu_solve(scipy.linalg.lu_factor(a), b, device=device)
    np.testing.assert_allclose(x, np.linalg.solve(a, b), atol=1e-10)


@pytest.mark.mostly_slow(quick_every=3)
def test_a_batch_is_factored_and_solved_on_the_device(device, rng):
    a, b = rng.standard_normal((2, 3, 70, 70)), rng.standard_normal((2, 3, 70))
    x = library.lu_solve(library.lu_factor(kg.to_device(a, device)), kg.to_device(b, device))
    np.testing.assert_allclose(x.get(), np.linalg.solve(a, b[..., None])[..., 0], atol=1e-9)


def test_shapes_are_checked():
    with pytest.raises(kg.ArgumentError, match="must be square"):
        library.lu_factor(np.ones((2, 3)))
    with pytest.raises(kg.ArgumentError, match=r"'b' has shape \(3,\)"):
        library.lu_solve((np.eye(2), np.arange(2)), np.ones(3))
