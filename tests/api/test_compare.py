"""`compare`. Its times are only checked to be there: speed belongs in the benchmarks."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest

import jax_sbgemm as sb
from jax_sbgemm._compat import tags

A = oracle.random((50, 3, 3), "complex128")


def returning(stock, accelerated):
    """A function whose result depends on whether it is accelerated."""

    def f(x):
        is_accelerated = tags.is_tagged(jax.make_jaxpr(lambda: -x)().eqns[0])
        return "text", x, jnp.asarray(accelerated if is_accelerated else stock)

    return f


def test_it_reports_times_and_the_difference():
    def f(a, power, *, name):
        return {name: jnp.linalg.matrix_power(a, power), "key": jax.random.key(0)}

    result = sb.compare(f)(A, 3, name="cube")
    assert result.largest_difference < 1e-14
    assert result.speedup == result.stock_seconds / result.accelerated_seconds > 0
    assert min(result.stock_compile_seconds, result.accelerated_compile_seconds) > 0
    assert f"{result.speedup:.2f} times as fast" in repr(result)


@pytest.mark.parametrize(
    ("stock", "accelerated", "difference"),
    [
        ([4.0, 1, np.nan, np.inf], [4.0, 2, np.nan, np.inf], 0.25),
        ([2j, 0], [2j, 1], 0.5),
        ([1.0, 1], [1, np.nan], math.inf),
        ([1, np.inf], [1.0, 1], math.inf),
        ([0.0], [1.0], math.inf),
        (np.uint8([1, 4]), np.uint8([2, 4]), 0.25),
        ([2**60], [2**60 + 1], 2**-60),
        ([True, False], [True, True], 1),
        ([], [], 0),
    ],
)
def test_the_largest_difference(stock, accelerated, difference):
    assert sb.compare(returning(stock, accelerated))(jnp.ones(1)).largest_difference == difference


def test_a_modules_weights_are_arguments():
    class Checking(eqx.Module):
        weights: jax.Array

        def __call__(self, x):
            assert isinstance(self.weights, jax.core.Tracer)
            return self.weights @ x

    assert sb.compare(Checking(jnp.asarray(A)))(A).largest_difference < 1e-14


def test_errors():
    with pytest.raises(TypeError, match=r"Call compare\(f\)\(\*args\)"):
        sb.compare(A)
    with pytest.raises(TypeError, match="needs arrays, got ShapeDtypeStruct"):
        sb.compare(jnp.sin)(jax.ShapeDtypeStruct((), "float32"))
    with pytest.raises(TypeError, match="outside any transformation"):
        jax.jit(sb.compare(jnp.sin))(A)
    with pytest.raises(ValueError, match="Pass it without accelerate"):
        sb.compare(jax.jit(sb.accelerate(lambda a: a @ a)))(A)
