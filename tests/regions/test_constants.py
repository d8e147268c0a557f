"""Arithmetic on constants, which is worked out when a region is compiled."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import region_forcing
from hard_values import assert_identical, scattered, special
from jax import lax
from region_forcing import assert_close, on_cpu, run

import jax_sbgemm as sb

pytestmark = pytest.mark.usefixtures("planned_for_gpu")
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.3, -1e30, np.inf, np.nan]


def arithmetic(x, y):
    functions = [lax.add, lax.sub, lax.mul, lax.div, lax.lt, lax.gt]
    results = [f(x, y).astype(x.dtype) for f in functions]
    return results + [f(x) for f in (lax.neg, lax.square, lax.sqrt, lax.exp, lambda x: -lax.neg(x))]


def assert_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-6)
        np.testing.assert_array_equal(*(np.signbit(x) & (x == x) for x in (result, wanted)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("constants", ["x", "y", "xy"])
def test_special_values(dtype, constants):
    """The reference has them as arguments, so that XLA cannot simplify."""
    grids = np.meshgrid(*[np.array(SPECIAL, dtype)] * 2)
    x, y = (np.stack([each] * 3) for each in grids)

    def table(other, axis):
        scalars = [jnp.full_like(other[:, :1, :1], each) for each in SPECIAL]
        return jnp.broadcast_to(jnp.concatenate(scalars, axis), other.shape)

    def f(x, y):
        own = table(x, 2) if "x" in constants else x, table(y, 1) if "y" in constants else y
        return jnp.stack([*arithmetic(*own), x + y], 1)

    with region_forcing.forced(1, len(x)) as regions:
        results = jax.jit(sb.accelerate(f))(x, y)
    (found,) = regions
    assert {"div", "sqrt"} <= {op.kind for op in found.plan.region.body.ops}
    assert_same(results.swapaxes(0, 1)[:-1], on_cpu(arithmetic, x, y))


@pytest.mark.parametrize("lanes", [1, 4])
def test_a_constant_zero_in_a_product_keeps_nan(lanes):
    x = oracle.random((70, 3, 3), "float64")
    x[0, 0, 0], x[1, 1, 2] = np.nan, np.inf
    results = run(lambda x: x @ (-jnp.eye(3) @ jnp.tri(3)) + 1, x, lanes=lanes)
    with np.errstate(invalid="ignore"):
        expected = (x[..., None] * -np.tri(3)[None, None]).sum(-2) + 1
    np.testing.assert_allclose(results, expected, rtol=1e-12)


def test_masked_factors_share_their_zero_terms_and_keep_nan():
    def f(x, y):
        return (jnp.tri(6)[None] * x).mT @ (jnp.tri(6)[None] * y)

    x, y = oracle.random((2, 216, 6, 6), "float64")
    for nth, (array, value) in enumerate([(x, np.inf), (y, np.inf), (x, np.nan), (y, -np.inf)]):
        array.reshape(6, 36, 36)[nth, range(36), range(36)] = value
    with region_forcing.forced(1) as regions:
        results = jax.jit(sb.accelerate(f))(x, y)
    with np.errstate(invalid="ignore"):
        expected = ((np.tri(6) * x)[..., None] * (np.tri(6) * y)[:, :, None]).sum(1)
    np.testing.assert_allclose(results, expected, atol=1e-13)
    assert regions[0].plan.stub.count("plus_product") < 6**3 * 0.6


@pytest.mark.parametrize("lanes", [1, 4])
def test_a_forward_derivative_at_zero_takes_its_constants_into_the_kernel(lanes):
    def turn(v):
        skew, size = jnp.cross(jnp.eye(3), v[None]), v @ v
        return jnp.where(size < 1e-3, jnp.eye(3) + skew + skew @ skew / 2, skew @ skew @ skew)

    def f(a):
        jacobian = jax.jacfwd(lambda v: jnp.sin(a @ turn(v) @ a).ravel())(jnp.zeros(3))
        return jacobian.T @ jacobian

    a = oracle.random((70, 3, 3), "float64")
    with region_forcing.forced(lanes) as regions:
        results = jax.jit(sb.accelerate(jax.vmap(f)))(a)
    assert_close(results, on_cpu(jax.vmap(f), a))
    assert [len(each.plan.region.inputs) for each in regions] == [1]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@np.errstate(all="ignore")
def test_a_quotient_by_a_constant_is_that_of_a_division(dtype):
    divisors = np.array([3, -7, 12, 49, 0.1, 0.25, 1e-4, 6e4, 0, np.inf], dtype)
    rng = np.random.default_rng(0)
    x = np.concatenate([special(dtype), scattered(dtype, 2000, rng), 49 * np.arange(99)])
    x = x.astype(dtype)[:, None]
    results = run(lambda x: [x / each for each in divisors], x, any_start=True, holds=["div"])
    for result, exact in zip(results, (x / each for each in divisors), strict=True):
        is_tiny = (exact != 0) & (abs(exact) < np.finfo(dtype).tiny * 2.0**20)
        assert_identical(result[~is_tiny], exact[~is_tiny])
        np.testing.assert_array_max_ulp(result[is_tiny], exact[is_tiny], 1)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_a_real_constant_divides_each_part_of_a_complex_number(dtype):
    x, divisors = oracle.random((500, 1), dtype), [2, 3, -0.1]
    results = run(lambda x: [x / each for each in divisors], x, any_start=True, holds=["div"])
    for result, divisor in zip(results, np.array(divisors, x.real.dtype), strict=True):
        assert_identical(result.real, x.real / divisor)
        assert_identical(result.imag, x.imag / divisor)
