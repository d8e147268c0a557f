"""The scaled Bessel function of order 1, which JAX leaves to XLA before 0.12.2."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

# By the size of the dtype: where the asymptotic series takes over, and the terms of both series.
_SERIES = {4: (9, 16, 12), 8: (19, 34, 30)}


def bessel_i1e(x: jax.Array) -> jax.Array:
    (limit, near_terms, far_terms), size = _SERIES[x.dtype.itemsize], abs(x)
    ascending = [1 / (math.factorial(k) * math.factorial(k + 1)) for k in range(near_terms)]
    near = _horner(ascending, x * x / 4) * jnp.exp(-size) * (x / 2)
    asymptotic = [1 / math.sqrt(2 * math.pi)]
    for k in range(1, far_terms):
        asymptotic.append(asymptotic[-1] * ((2 * k - 1) ** 2 - 4) / (8 * k))
    far = _horner(asymptotic, 1 / size) / jnp.sqrt(size)
    return jnp.where(size < limit, near, jnp.sign(x) * far)


def _horner(coefficients: Sequence[float], x: jax.Array) -> jax.Array:
    *lower, highest = coefficients
    return functools.reduce(lambda y, c: y * x + c, lower[::-1], jnp.full_like(x, highest))
