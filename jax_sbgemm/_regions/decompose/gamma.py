"""The derivatives of log-gamma, and Hurwitz's zeta function.

Each adds up the first terms of its series, and takes the rest from Euler and Maclaurin's formula.
"""

import functools
import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_sbgemm._compat.elementwise import DIGAMMA_OF_ZERO

# Digamma's positive root, to more digits than two doubles hold.
_ROOT = Fraction("1.4616321449683623412626595423257213284682")
# By the size of the dtype: how many terms are added up, and how many correct for the rest.
_TERMS = {4: (4, 4), 8: (9, 9)}
# Like XLA's, it is right only while q is well above minus the first number.
_TERMS_OF_ZETA = 10, 12


@functools.cache
def _bernoulli(n: int) -> Fraction:
    earlier = (math.comb(n + 1, k) * _bernoulli(k) for k in range(n))
    return -sum(earlier, Fraction()) / (n + 1) if n else Fraction(1)


def digamma(x: jax.Array) -> jax.Array:
    """Reflects a negative x. As in XLA, the poles there give NaN."""
    is_reflected = x < 0
    positive = _positive_digamma(jnp.where(is_reflected, 1 - x, x))
    # This is exact, and keeps the angle within a quarter turn of 0.
    part = x - jnp.round(x)
    cotangent = jnp.sin(np.pi * (0.5 - abs(part))) / jnp.sin(np.pi * part)
    value = jnp.where(is_reflected, positive - np.pi * cotangent, positive)
    value = jnp.where(x == 0, DIGAMMA_OF_ZERO, jnp.where(x == np.inf, x, value))
    return jnp.where(is_reflected & (part == 0), np.nan, value)


def _positive_digamma(x: jax.Array) -> jax.Array:
    """Takes each term less its value at the root r, so that no digits cancel near there.

    digamma(x) = sum(1 / (r + k) - 1 / (x + k) for k < n) + log(v / u) - (p(u) - p(v)),
    where u = 1 / (x + n), v = 1 / (r + n), and p(u) = u / 2 + sum(B(2 k) / (2 k) * u ** (2 k)).
    """
    count, corrections = _TERMS[x.dtype.itemsize]
    root = float(x.dtype.type(_ROOT))
    gap = x - root - float(_ROOT - Fraction(root))
    u, v = 1 / (x + count), 1 / (_ROOT + count)
    # Horner's rule at v gives the coefficients of (p(u) - p(v)) / (u - v).
    slope, coefficient = jnp.zeros_like(x), Fraction()
    for n in range(2 * corrections, 0, -1):
        coefficient = coefficient * v + (_bernoulli(n) / n if n > 1 else Fraction(1, 2))
        slope = slope * u + float(coefficient)
    total = gap * u * float(v) * slope
    for k in reversed(range(count)):
        total += gap * float(1 / (_ROOT + k)) / (x + k)
    return total + jnp.log1p(gap * float(v))


def zeta(s: jax.Array, q: jax.Array) -> jax.Array:
    """Returns sum((q + k) ** -s for k >= 0)."""
    count, corrections = _TERMS_OF_ZETA
    end = q + count
    last, series = lax.pow(end, -s), jnp.zeros_like(s)
    for n in range(2 * corrections, 0, -2):
        growth = (s + (n - 1)) * (s + n) / (end * end)
        series = series * growth + float(_bernoulli(n) / math.factorial(n))
    # Where the terms vanish, the corrections may overflow.
    rest = jnp.where(last == 0, 0, last * (0.5 + s / end * series)) + lax.pow(end, 1 - s) / (s - 1)
    total = sum(lax.pow(q + k, -s) for k in range(count)) + rest
    total = jnp.where((s < 1) | ((q <= 0) & (s != jnp.floor(s))), np.nan, total)
    at_pole = jnp.where(s / 2 == jnp.floor(s / 2), np.inf, np.nan)
    total = jnp.where((q <= 0) & (q == jnp.floor(q)), at_pole, total)
    return jnp.where(s == 1, np.inf, total)


def polygamma(n: jax.Array, x: jax.Array) -> jax.Array:
    size = jnp.round(jnp.exp(lax.lgamma(n + 1))) * zeta(n + 1, x)
    value = jnp.where(n == 0, digamma(x), jnp.where(n / 2 == jnp.floor(n / 2), -size, size))
    return jnp.where((n < 0) | (n != jnp.floor(n)), np.nan, value)
