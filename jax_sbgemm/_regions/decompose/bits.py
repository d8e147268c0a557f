"""Elementwise functions on the bits of numbers. Their results are XLA's to the bit."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")


def _sign_bit(x: jax.Array) -> np.ndarray:
    return np.asarray(1 << (8 * x.dtype.itemsize - 1), f"u{x.dtype.itemsize}")


def nextafter(x: jax.Array, y: jax.Array) -> jax.Array:
    """Floats of one sign are ordered as their bits are."""
    bits, goal, sign = _bits(x), _bits(y), _sign_bit(x)
    moved = lax.select((x < y) == (bits < sign), bits + 1, bits - 1)
    moved = lax.select(x == 0, goal & sign | 1, moved)
    result = lax.select(x == y, y, lax.bitcast_convert_type(moved, x.dtype))
    return lax.select((x != x) | (y != y), lax.full_like(x, np.nan), result)


def eq_to(x: jax.Array, y: jax.Array) -> jax.Array:
    return _bits(x) == _bits(y) if jnp.issubdtype(x.dtype, jnp.floating) else x == y


def reduce_precision(x: jax.Array, *, exponent_bits: int, mantissa_bits: int) -> jax.Array:
    """Rounds to nearest even. What is out of the narrow range becomes Inf, or 0 if subnormal."""
    limits, bits, sign = jnp.finfo(x.dtype), _bits(x), _sign_bit(x)
    word = bits.dtype.type
    if (dropped := limits.nmant - mantissa_bits) > 0:
        bits += word((1 << (dropped - 1)) - 1) + (bits >> dropped & 1)
        bits = bits >> dropped << dropped
    if exponent_bits < limits.nexp:
        bias, narrow = (1 << (limits.nexp - 1)) - 1, (1 << (exponent_bits - 1)) - 1
        infinity = word((2 * bias + 1) << limits.nmant)
        exponent, zero = (bits & infinity) >> limits.nmant, bits & sign
        bits = lax.select(exponent > bias + narrow, zero | infinity, bits)
        bits = lax.select(exponent <= bias - narrow, zero, bits)
    return lax.select(x != x, x, lax.bitcast_convert_type(bits, x.dtype))


def mulhi(x: jax.Array, y: jax.Array) -> jax.Array:
    """Returns the high half of the product."""
    if (width := 8 * x.dtype.itemsize) < 64:
        wide = f"{x.dtype.kind}{2 * x.dtype.itemsize}"
        return (x.astype(wide) * y.astype(wide) >> width).astype(x.dtype)
    # By halves. The high ones keep the sign, and no partial sum overflows.
    a, b, c, d = x >> 32, x & 0xFFFFFFFF, y >> 32, y & 0xFFFFFFFF
    middle = a * d + lax.shift_right_logical(b * d, lax.full_like(x, 32))
    return a * c + (middle >> 32) + (b * c + (middle & 0xFFFFFFFF) >> 32)
