"""Functions of complex numbers, which overflow only where their results do.

The inverse ones follow Kahan's "Branch cuts for complex elementary functions", 1987. But XLA takes
a zero of either sign for +0 where it picks the side of a cut, and so do they.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Array = jax.Array


def _times_i(z: Array) -> Array:
    return lax.complex(-z.imag, z.real)


def _over_i(z: Array) -> Array:
    return lax.complex(z.imag, -z.real)


def _signed(size: Array, like: Array) -> Array:
    return jnp.where(like < 0, -size, size)


def _zero(like: Array) -> Array:
    return jnp.copysign(jnp.zeros_like(like), like)


def _scaled(z: Array, factor: float) -> Array:
    return lax.complex(z.real * factor, z.imag * factor)


def _hyperbolic(function: Callable[[Array], Array], x: Array, factor: Array) -> Array:
    """Returns sinh(x) or cosh(x) times a sine or a cosine, which may bring it back into range."""
    whole, half = function(x), jnp.exp(abs(x) / 2)
    product = jnp.where(jnp.isinf(whole), _signed(half, whole) / 2 * factor * half, whole * factor)
    return jnp.where((factor == 0) & ~jnp.isfinite(whole), _signed(factor, whole), product)


def _sinh_or_cosh(
    own: Callable[[Array], Array], other: Callable[[Array], Array], z: Array
) -> Array:
    """As in C, an infinite real part gives an infinite result, whatever the angle."""
    x, y = z.real, z.imag
    cosine = jnp.where(jnp.isinf(x) & ~jnp.isfinite(y), 1, jnp.cos(y))
    return lax.complex(_hyperbolic(own, x, cosine), _hyperbolic(other, x, jnp.sin(y)))


def sinh(z: Array) -> Array:
    return _sinh_or_cosh(jnp.sinh, jnp.cosh, z)


def cosh(z: Array) -> Array:
    return _sinh_or_cosh(jnp.cosh, jnp.sinh, z)


def tanh(z: Array) -> Array:
    """(sinh x cosh x + i sin y cos y) / (sinh(x) ** 2 + cos(y) ** 2), in which nothing cancels."""
    x, y = z.real, z.imag
    hyperbolic, sine, cosine = jnp.sinh(x), jnp.sin(y), jnp.cos(y)
    size, is_far = hyperbolic * hyperbolic + cosine * cosine, abs(x) > 20
    is_flat = is_far & (jnp.isinf(x) | jnp.isfinite(y))
    real = jnp.where(is_flat, jnp.sign(x), hyperbolic * jnp.cosh(x) / size)
    imaginary = sine * cosine * jnp.where(is_far, 4 * jnp.exp(-2 * abs(x)), 1 / size)
    imaginary = jnp.where(jnp.isinf(x) & ~jnp.isfinite(y), 0, imaginary)
    return lax.complex(real, jnp.where(y == 0, y, imaginary))


def expm1(z: Array) -> Array:
    x, y, whole = z.real, z.imag, jnp.exp(z)
    near = jnp.expm1(x) * jnp.cos(y) - 2 * jnp.square(jnp.sin(y / 2))
    return lax.complex(jnp.where(abs(x) < 1, near, whole.real - 1), whole.imag)


def _square(x: Array) -> tuple[Array, Array]:
    """Returns x * x, and what rounding took from it, by Dekker's split."""
    spread = x * (2.0 ** (jnp.finfo(x.dtype).nmant // 2 + 1) + 1)
    low = x - (high := spread - (spread - x))
    return x * x, high * high - x * x + 2 * high * low + low * low


def log1p(z: Array) -> Array:
    """Near the circle |1 + z| = 1, it adds up 2 x + x * x + y * y in twice the precision."""
    x, y, whole = z.real, z.imag, jnp.log(lax.complex(1 + z.real, z.imag))
    excess, lost = 2 * x, jnp.zeros_like(x)
    for terms in zip(_square(y), _square(x), strict=True):
        for term in terms:
            before, excess = excess, excess + term
            lost += (before - (excess - (excess - before))) + (term - (excess - before))
    real = jnp.where(abs(excess) < 0.5, jnp.log1p(excess + lost) / 2, whole.real)
    return lax.complex(real, whole.imag)


def _is_huge(z: Array) -> Array:
    """Says whether 1 is nothing beside it."""
    limit = 4 / float(jnp.finfo(z.dtype).eps)
    return (abs(z.real) > limit) | (abs(z.imag) > limit)


def _arcs(z: Array) -> tuple[Array, Array]:
    """Returns a and b, where asin(z) = atan2(x, a) + i b, up to the sign of b."""
    x, y = abs(z.real), abs(z.imag)
    below, above = jnp.sqrt(lax.complex(1 - x, y)), jnp.sqrt(lax.complex(1 + x, y))
    side = below.real * above.real + below.imag * above.imag
    height = jnp.arcsinh(below.real * above.imag + below.imag * above.real)
    far = jnp.where(jnp.isinf(x) | jnp.isinf(y), np.inf, jnp.log(z).real + math.log(2))
    return jnp.where(_is_huge(z), y, side), jnp.where(_is_huge(z), far, height)


def asin(z: Array) -> Array:
    side, height = _arcs(z)
    return lax.complex(lax.atan2(z.real, side), _signed(height, z.imag))


def acos(z: Array) -> Array:
    side, height = _arcs(z)
    return lax.complex(lax.atan2(side, z.real), -_signed(height, z.imag))


def acosh(z: Array) -> Array:
    side, height = _arcs(z)
    return lax.complex(height, _signed(lax.atan2(side, z.real), z.imag))


def atanh(z: Array) -> Array:
    x, y = abs(z.real), z.imag
    real = jnp.log1p(4 * x / ((1 - x) * (1 - x) + y * y)) / 4
    # Beside the pole, y * y may underflow.
    is_at_pole = (x == 1) & (abs(y) < jnp.finfo(z.dtype).eps)
    real = jnp.where(is_at_pole, (math.log(2) - jnp.log(abs(y))) / 2, real)
    size = abs(_scaled(z, 0.5))
    far = jnp.where(jnp.isinf(size), 0, x / size / size / 4)
    angle = lax.atan2(2 * y, (1 - x) * (1 + x) - y * y)
    angle = jnp.where(_is_huge(z) & (y == y), _signed(lax.full_like(y, np.pi), y), angle)
    return lax.complex(_signed(jnp.where(_is_huge(z), far, real), z.real), angle / 2)


def rsqrt(z: Array) -> Array:
    """Here XLA does heed the sign of a zero."""
    size = abs(root := jnp.sqrt(z))
    value = lax.complex(root.real / size / size, jnp.copysign(root.imag / size / size, -z.imag))
    zero = lax.complex(jnp.where(z.real == -np.inf, -0.0, jnp.zeros_like(size)), _zero(-z.imag))
    value = jnp.where(jnp.isinf(z.real) | jnp.isinf(z.imag), zero, value)
    return jnp.where(size == 0, complex(np.inf, np.nan), value)


def atan2(y: Array, x: Array) -> Array:
    return _over_i(jnp.log((x + _times_i(y)) / jnp.sqrt(x * x + y * y)))


def _is_before(x: Array, y: Array) -> Array:
    return jnp.where(x.real == y.real, x.imag < y.imag, x.real < y.real)


FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{each.__name__: each for each in (sinh, cosh, tanh, asin, acos, acosh, atanh)},
    **{each.__name__: each for each in (expm1, log1p, rsqrt, atan2)},
    "sin": lambda z: _over_i(sinh(_times_i(z))),
    "cos": lambda z: cosh(_times_i(z)),
    "tan": lambda z: _over_i(tanh(_times_i(z))),
    "asinh": lambda z: _over_i(asin(_times_i(z))),
    "atan": lambda z: _over_i(atanh(_times_i(z))),
    "exp2": lambda z: jnp.exp(_scaled(z, math.log(2))),
    "log2": lambda z: _scaled(jnp.log(z), 1 / math.log(2)),
    "logistic": lambda z: 1 / (1 + jnp.exp(-z)),
    "max": lambda x, y: jnp.where(_is_before(y, x), x, y),
    "min": lambda x, y: jnp.where(_is_before(x, y), x, y),
}
