"""An f32 in limbs on the tensor cores: only the clock may tell that from a sum of FMAs."""

from dataclasses import replace

import numpy as np
import oracle
import pytest
from variants import Variant, assert_formula, run_plan

from jax_sbgemm._ir.device import KNOWN_GPUS
from jax_sbgemm._kernels import family_of
from jax_sbgemm._kernels.product.splitting import SplittingTiling
from jax_sbgemm._routes import machine

M, N, K = 70, 32, 200


@pytest.fixture(params=["float32", "complex64"])
def dtype(request):
    return request.param


@pytest.fixture
def multiply(dtype, native):
    """All tests share one kernel. Its one block takes both matrices in turn."""
    gpu = replace(machine.describe("cuda").gpu, sm_count=1)
    variant = Variant(
        dtype, "xmk,xkn->xmn", f"x2 m{M} n{N} k{K}", kernel="pipelined", engine="splitting"
    )
    plan = variant.plan(gpu)

    def multiply(a, b, is_checked=False):
        a, b = np.broadcast_to(a, (2, M, K)), np.broadcast_to(np.conj(b), (2, K, N))
        formula = variant.formula().with_values([a.astype(dtype), b.astype(dtype)])
        (result,) = run_plan(plan, [formula], gpu)
        if is_checked:
            assert_formula(result, formula)
        return np.asarray(result)

    return multiply


def scaled(shape, dtype, least, most, seed=0):
    exponents = np.random.default_rng(seed).integers(least, most, shape)
    return (oracle.random(shape, dtype, seed) * 2.0**exponents).astype(dtype)


@pytest.mark.parametrize("most", [90, 125])
def test_the_identity_gives_every_bit_back(multiply, dtype, most):
    a = scaled((2, M, K), dtype, -150, most)
    np.testing.assert_array_equal(multiply(a, np.eye(K, N)), a[..., :N])
    b = scaled((2, K, N), dtype, -150, most)
    np.testing.assert_array_equal(multiply(np.eye(M, K), b), b[:, :M])


def test_positive_sums_do_not_drift(multiply, dtype):
    a, b = (abs(oracle.random(x, dtype, len(x))).astype("f4") + 1 for x in [(2, M, K), (K, N)])
    errors = multiply(a, b).real / (a.astype(float) @ b) - 1
    assert abs(errors).max() < 4 * 2.0**-23 and abs(errors.mean()) < 2.0**-23


@pytest.mark.parametrize(("least", "most"), [(-40, 40), (-60, -55), (55, 60)])
def test_badly_scaled_data_is_within_the_bound(multiply, dtype, least, most):
    multiply(scaled((2, M, K), dtype, least, most), scaled((K, N), dtype, least, most, 1), True)


def test_tiny_products_are_rounded_once(multiply, dtype):
    result = multiply(np.full((M, K), 2.0**-80), np.full((K, N), 3 * 2.0**-75))
    np.testing.assert_array_equal(result, np.float32(K * 3 * 2.0**-155))


@pytest.mark.parametrize("bits", [2, 8, 14])
def test_whole_numbers_are_exact(multiply, dtype, bits):
    rng = np.random.default_rng(0)
    a, b = rng.integers(2**bits, size=(M, K)), rng.integers(2**24 // K >> bits, size=(K, N))
    np.testing.assert_array_equal(multiply(a, b)[0], a @ b)
    a[:], b[:] = np.eye(M, K) * (2**bits - 1), (2**24 - 1) // (2**bits - 1)
    np.testing.assert_array_equal(multiply(a, b)[0], a @ b)


def test_inf_and_nan_reach_only_their_own_results(multiply, dtype):
    a, b = np.ones((2, M, K)), np.ones((2, K, N))
    a[0, 1, 2], a[0, 3, 199], b[0, 5, 6], b[0, 2, 7] = np.inf, -np.inf, np.nan, 0
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(multiply(a, b).real, a @ b)


def test_the_largest_numbers_may_cancel(multiply, dtype):
    a, largest = np.zeros((M, K)), float(np.finfo("float32").max)
    a[0, [0, 1, 100]], a[1, :2] = [largest, largest, -largest], largest
    np.testing.assert_array_equal(multiply(a, np.ones((K, N)))[0, :3, 0].real, [largest, np.inf, 0])


@pytest.mark.parametrize(
    ("gpu", "size"), [("sm_90", 512), ("sm_90", 24), ("sm_80", 512), ("sm_100", 512)]
)
def test_only_hoppers_large_products_are_split(dtype, gpu, size):
    formula = Variant(dtype, "xmk,xkn->xmn", "x2 m2 n2 k2").formula()
    types = [formula.with_values([np.empty((300, size, size), dtype)] * 2).with_types()]
    plan = family_of(types).best_plan(types, KNOWN_GPUS[gpu])
    assert isinstance(plan, SplittingTiling) == (gpu == "sm_90" and size == 512)


@pytest.mark.gpu
@pytest.mark.parametrize("k", [160, 192, 512])
@pytest.mark.parametrize("labels", ["xmk,xkn", "xmk,xnk", "xkm,xkn", "xkm,xnk"])
@pytest.mark.parametrize("dtype", ["float32", "int8", "int32"])
def test_the_last_k_tile_finds_its_own_limbs(dtype, labels, k):
    """The compiler's treatment of the loop's end depends on the layouts and on K."""
    sizes = f"x2 m128 n128 k{k}"
    Variant(dtype, f"{labels}->xmn", sizes, kernel="pipelined", engine="splitting").check()
