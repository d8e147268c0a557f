"""Kinds of wrong answer that other libraries have shipped, each with its right value."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from conftest import takes
from numpy.testing import assert_array_equal
from oracle import assert_gemm, operands

import jax_sbgemm as sb


def concrete(f, *scalars):
    return f(*scalars)


def traced(f, *scalars):
    return jax.jit(f)(*scalars)


@pytest.mark.parametrize("dtype", ["float16", "complex64"])
@pytest.mark.parametrize("call", [concrete, traced])
def test_a_zero_scalar_ignores_nan(route, call, dtype):
    ones, nans = np.ones((1, 1, 1), dtype), np.full((1, 1, 1), np.nan, dtype)
    assert call(lambda beta: sb.gemm(ones, ones, nans, beta=beta, route=route), 0.0) == 1
    assert call(lambda x: sb.gemm(nans, ones, ones, alpha=x, beta=2, route=route), 0.0) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "complex128"])
def test_a_zero_alpha_ignores_nan_in_large_matrices(route, dtype):
    nans, c = np.full((2, 128, 128), np.nan, dtype), oracle.random((2, 128, 128), dtype)
    for call in (concrete, traced):
        d = call(lambda x: sb.gemm(nans, nans, c, alpha=x, beta=2, route=route), 0.0)
        assert_array_equal(d, c + c)


def test_zeros_of_per_batch_scalars_ignore_only_their_own_nan(route):
    nans = np.full((3, 2, 2), np.nan, np.float32)
    d = sb.gemm(nans, nans, nans, alpha=np.array([0, 1, 0]), beta=np.array([0, 0, 1]), route=route)
    assert_array_equal(d[:, 0, 0], [0, np.nan, np.nan])


def test_a_scalar_is_converted_before_the_zero_test(route):
    nans = np.full((1, 1, 1), np.nan, np.float32)
    for call in (concrete, traced):
        assert call(lambda x: sb.gemm(nans, nans, alpha=x, route=route), np.float64(1e-60)) == 0


def test_nan_and_inf_stay_in_their_own_results(route):
    a, b = np.ones((2, 5, 9, 11), np.float16)
    a[1, 2, 10], b[3, 4, 0] = np.nan, np.inf
    assert_array_equal(
        sb.gemm(a, b, transpose="NT", route=route), oracle.gemm(a, b, transpose="NT")
    )


def test_empty_shapes(route):
    c = np.ones((2, 1, 1))
    for call in (concrete, traced):
        empty = lambda x: sb.gemm(np.ones((2, 1, 0)), np.ones((2, 0, 1)), c, alpha=x, route=route)  # noqa: E731
        assert_array_equal(call(empty, np.nan), c)
    assert_array_equal(sb.gemm(np.ones((3, 0)), np.ones((0, 2)), route=route), np.zeros((3, 2)))
    assert sb.gemm(np.ones((0, 3, 4)), np.ones((4, 5)), route=route).shape == (0, 3, 5)
    assert sb.gemm(np.ones((2, 0, 4)), np.ones((4, 5)), np.ones(5), route=route).shape == (2, 0, 5)


def test_an_ignored_c_still_shapes_and_types_the_result(route):
    d = sb.gemm(
        np.ones((2, 3), "f4"), np.ones((3, 2), "f4"), np.ones((4, 1, 1)), beta=0, route=route
    )
    assert_array_equal(d, np.full((4, 2, 2), 3.0), strict=True)


def test_more_matrices_than_a_grid_dimension_holds(route):
    a, b = operands("float32", 1, 1, 1, a_batch=(100_000,), b_batch=(100_000,))
    assert_gemm(sb.gemm(a, b, route=route), a, b)


@pytest.mark.gpu
def test_more_matvecs_than_a_grid_dimension_holds(route):
    a, b = operands("float32", 225, 1, 4, a_batch=(65_536,), b_batch=(65_536,))
    assert_gemm(sb.gemm(a, b, route=route), a, b)


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["kernel", "cublas"], indirect=True)
@pytest.mark.parametrize("dtype", oracle.FLOATS)
@pytest.mark.parametrize(
    ("ops", "batches"), [("NN", [(), (70_001,)]), ("TN", [(70_001,), ()])], ids=["a", "b"]
)
def test_a_stride_of_0_over_more_matrices_than_a_grid_dimension_holds(route, dtype, ops, batches):
    """With these ops, the batch cannot fold into one tall or wide matrix."""
    a, b = operands(dtype, 4, 3, 5, ops, *batches)
    assert_gemm(sb.gemm(a, b, transpose=ops, route=route), a, b, transpose=ops)


@pytest.mark.gpu
def test_offsets_past_32_bits(route):
    a, b = operands("float32", 8209, 512, 1, a_batch=(512,), b_batch=(512,))
    assert_gemm(sb.gemm(a, b, route=route)[-1], a[-1], b[-1])


def test_matrices_that_start_18_bytes_apart(route):
    a, b = operands("float16", 3, 3, 3, a_batch=(6,), b_batch=(6,))
    d = jax.jit(lambda a, b: sb.gemm(a[1:], b[1:], route=route))(a, b)
    assert_gemm(d, a[1:], b[1:])


@pytest.mark.parametrize("size", [3, pytest.param(33, marks=pytest.mark.gpu)])
def test_bytes_at_odd_addresses(route, size):
    a, b = operands("int8", size, size, size, a_batch=(6,), b_batch=(6,))
    with takes(route, "int8"):
        product = jax.jit(lambda a, b: sb.gemm(a[1:], b[1:], np.int32(0), route=route))
        assert_gemm(product(a, b), a[1:], b[1:])


@pytest.mark.parametrize(
    ("ops", "sizes"),
    [
        pytest.param(ops, sizes, marks=[] if ops == without_gpu else pytest.mark.gpu)
        for sizes, without_gpu in [((1, 3, 2), "CT"), ((2, 1, 3), "TN"), ((2, 3, 1), "NC")]
        for ops in oracle.OPS
    ],
    ids=str,
)
def test_sizes_of_1_with_ops_and_their_gradients(route, ops, sizes):
    a, b = operands("complex128", *sizes, ops, (2,), (2,))
    cotangent = oracle.random((2, *sizes[:2]), "complex128", 2)

    @jax.jit
    def with_gradients(a, b, cotangent):
        d, pull_back = jax.vjp(lambda a, b: sb.gemm(a, b, transpose=ops, route=route), a, b)
        return d, *map(oracle.apply_op, pull_back(cotangent), ops)

    d, by_a, by_b = with_gradients(a, b, cotangent)
    assert_gemm(d, a, b, transpose=ops)
    assert_gemm(by_a, cotangent, oracle.apply_op(b, ops[1]).mT)
    assert_gemm(by_b, oracle.apply_op(a, ops[0]).mT, cotangent)


def test_no_silent_tf32(route):
    identity = np.broadcast_to(np.eye(128, dtype=np.float32), (4, 128, 128))
    a = np.float32(1 + 2**-12) * identity
    assert_array_equal(sb.gemm(a, identity, route=route), a)


@pytest.mark.parametrize("precision", ["default", "high", jax.lax.Precision.HIGHEST, "F32_F32_F32"])
def test_other_precisions(route, precision):
    a, b = operands("float32", 32, 32, 32, a_batch=(2,), b_batch=(2,))
    unit = 2.0**-10 if precision in ("default", "high") else None
    assert_gemm(sb.gemm(a, b, precision=precision, route=route), a, b, unit=unit)


def test_halves_sum_and_scale_in_single_precision(route):
    ones = np.ones((2, 4096), np.float16)
    assert_array_equal(sb.gemm(ones, ones, transpose="NT", route=route), np.full((2, 2), 4096))
    # The bare product, 2^18, overflows f16, and rounding it would lose the 1.
    a, c = np.full((1, 4), 256, np.float16), np.ones((1, 1), np.float16)
    assert sb.gemm(a, a, c, alpha=2.0**-8, transpose="NT", route=route) == 1025


@pytest.mark.parametrize(
    ("a", "b"),
    [((999,), (999,)), ((3, 999), (999,)), ((2, 17, 999), (999, 16)), ((50, 2, 5), (50, 5, 2))],
)
def test_a_bare_bfloat16_product_is_rounded_once(route, a, b):
    a, b = (np.random.default_rng(0).integers(100, size=shape) for shape in (a, b))
    d = sb.gemm(a.astype(jnp.bfloat16), b.astype(jnp.bfloat16), route=route)
    assert_array_equal(d, (a @ b).astype(np.float32).astype(jnp.bfloat16))


def test_integers_are_exact(route):
    def product(x, y, dtype, c=None):
        return sb.gemm(np.array([[x]], dtype), np.array([[y]], dtype), c, route=route)[0, 0].item()

    with takes(route, "int32"):
        assert product(100, 100, np.int8, np.zeros((1, 1), np.int32)) == 10000
        assert product(2**53 + 1, 1, np.int64) == 2**53 + 1
        assert product(65537, 65537, np.int32) == 131073


@pytest.mark.parametrize(("dtype", "k"), [("uint8", 70_000), ("int32", 12_000), ("uint64", 9000)])
def test_integer_sums_that_overflow_32_bits(route, dtype, k):
    a = np.full((9, k), -1).astype(dtype)
    result = "uint64" if dtype == "uint8" else dtype
    with takes(route, dtype):
        d = sb.gemm(a, a, transpose="NT", preferred_element_type=result, route=route)
        assert_gemm(d, a, a, transpose="NT")


@pytest.mark.parametrize(
    ("dtype", "alpha", "expected"),
    [
        ("uint8", -1, 250),
        ("int8", 2**70 + 1, 6),
        ("uint64", 2**63 + 1, 6),
        ("int64", 2**53 + 1, 6 * (2**53 + 1)),
        ("int32", 2.0, 12),
        ("uint32", np.float32(-1), 2**32 - 6),
    ],
)
def test_integer_scalars_wrap(dtype, alpha, expected):
    d = sb.gemm(np.array([2], dtype), np.array([3], dtype), alpha=alpha)
    assert (d.dtype, d.item()) == (dtype, expected)


def test_scalars_are_not_frozen_into_a_loop(route):
    a, b = operands("float32", 4, 4, 4, a_batch=(3,), b_batch=(3,))
    alphas = np.array([0.5, 0, -2, 3], np.float32)

    def step(c, alpha):
        for _ in range(6):  # Enough calls in a row for XLA to make a CUDA graph of them.
            c = sb.gemm(a, b, c, alpha=alpha, route=route)
        return c, None

    d, _ = jax.lax.scan(step, jnp.zeros((3, 4, 4), "float32"), alphas)
    assert_gemm(d, a, b, alpha=6 * alphas.sum(), unit=1e-5)


@pytest.mark.parametrize("route", ["auto", "xla", "fused"])
@pytest.mark.parametrize("k", [3, 12])
def test_mapped_matvecs_that_feed_a_sum(route, k):
    """On a CPU, jaxlib 0.10.2 gets the last of these wrong when they are written with `@`."""
    a, x = operands("float64", k, 16_385, k, "NT")
    squares = jax.jit(jax.vmap(lambda v: jnp.sum(sb.gemm(a, v, route=route) ** 2)))(x)
    np.testing.assert_allclose(squares, ((x @ a.T) ** 2).sum(1))


@pytest.mark.parametrize("algorithm", ["F32_F32_F32", "BF16_BF16_F32"])
def test_a_dot_algorithm_spares_integers_and_imaginary_parts(route, algorithm):
    ones = np.ones((9, 9), np.int32)
    with jax.default_matmul_precision(algorithm):
        assert sb.gemm(np.complex64(257j) * ones, ones, route=route)[0, 0] == 9 * 257j
        with takes(route, "int32"):
            assert sb.gemm((2**24 + 1) * ones, ones, route=route)[0, 0] == 9 * (2**24 + 1)


def test_a_number_as_c_with_jit_disabled():
    with jax.disable_jit():
        assert sb.gemm(np.ones(3), np.ones(3), 2.0, alpha=2) == 8


INFINITE = np.full((2, 1, 1), np.inf, np.float32)


@pytest.mark.parametrize("call", [concrete, traced])
@pytest.mark.parametrize("scalar", [1, 2.0])
def test_a_real_infinity_in_a_complex_sum_gets_no_nan(route, call, scalar):
    real, complex_ = np.ones_like(INFINITE), np.full(INFINITE.shape, 1j, np.complex64)

    def sums(x):
        options = {"route": route, "transpose": "TN"}
        return [
            sb.gemm(INFINITE, real, complex_, alpha=x, **options),
            sb.gemm(INFINITE, real, real, alpha=x, beta=1j, **options),
            sb.gemm(complex_, real, INFINITE, beta=x, **options),
            sb.geam(INFINITE, complex_, alpha=x, **options),
            sb.geam(complex_, INFINITE, beta=x, **options),
        ]

    for d in call(sums, scalar):
        assert_array_equal(np.real(d), INFINITE)
        assert_array_equal(np.imag(d), real)
