"""Exponentials, logarithms and what is built on them. Subnormal numbers count as zeros."""

import math
from typing import NamedTuple

import numpy as np

from jax_sbgemm._regions.cpu.polynomials import fitted, series
from jax_sbgemm._regions.cpu.vectors import I32, Vector

_LN2 = np.log(np.longdouble(2))
# (exp(r) - 1 - r) / r^2, and (log((1 + s) / (1 - s)) - 2 s - 2 s^3 / 3) / s^5 by s^2.
_EXP_TAIL = series(lambda k: 1 / np.longdouble(math.factorial(k + 2)))
_LOG_TAIL = series(lambda k: 2 / np.longdouble(2 * k + 5))
_FLAT = 20  # From here on, exp(-x) is nothing beside exp(x).


class Precise(NamedTuple):
    """A number in twice the precision: the sum of the two."""

    high: Vector
    low: Vector


def split(number: np.longdouble, like: Vector) -> Precise:
    high = like.dtype.type(number)
    return Precise(like.like(high), like.like(float(number - high)))


def product(x: Vector, y: Vector) -> Precise:
    return Precise(high := x * y, x.fma(y, -high))


def _sum(larger: Vector, smaller: Vector) -> Precise:
    return Precise(high := larger + smaller, smaller - (high - larger))


def clamped(x: Vector, low: float, high: float) -> Vector:
    """NaN stays."""
    return (x < low).select(low, (x > high).select(high, x))


def nearest_whole(x: Vector, factor: float) -> tuple[Vector, Vector]:
    """Rounds their moderate product, to a float and to an integer."""
    magic = x.like(1.5 * 2.0 ** np.finfo(x.dtype).nmant)
    shifted = x.fma(factor, magic)
    return shifted - magic, shifted.bits() - magic.bits()


def _power_of_two(n: Vector, dtype: np.dtype) -> Vector:
    limits = np.finfo(dtype)
    return ((n + (limits.maxexp - 1)) << limits.nmant).cast("bitcast", dtype)


def _scaled(x: Vector, n: Vector) -> Vector:
    """Multiplies by 2^n, which may itself be out of range."""
    return x * _power_of_two(half := n >> 1, x.dtype) * _power_of_two(n - half, x.dtype)


def _small_expm1(r: Vector) -> Vector:
    return (r * r).fma(fitted(_EXP_TAIL, -0.35, 0.35, r, weight=0.35), r)


def _reduced(x: Vector) -> tuple[Vector, Vector]:
    """Returns r and n, where x = r + n log(2)."""
    (whole, n), (high, low) = nearest_whole(x, float(1 / _LN2)), split(-_LN2, x)
    return whole.fma(low, whole.fma(high, x)), n


def exp(x: Vector, low: Vector | None = None, halvings: int = 0) -> Vector:
    limit = np.finfo(x.dtype).maxexp
    r, n = _reduced(clamped(x, -limit, limit))
    if low:
        r += (abs(x) < limit).select(low, 0)
    return _scaled(_small_expm1(r) + 1, n - halvings if halvings else n)


def exp2(x: Vector) -> Vector:
    limit = 1.5 * np.finfo(x.dtype).maxexp
    whole, n = nearest_whole(x := clamped(x, -limit, limit), 1)
    return _scaled(_small_expm1((x - whole) * float(_LN2)) + 1, n)


def _moderate_expm1(x: Vector) -> Vector:
    r, n = _reduced(x)
    scale = _power_of_two(n, x.dtype)
    return scale.fma(_small_expm1(r), scale - 1)


def expm1(x: Vector) -> Vector:
    near = _moderate_expm1(clamped(x, -2 * _FLAT, 2 * _FLAT)).with_sign_of(x)
    return x.function.rarely(x > 2 * _FLAT, lambda: exp(x), near)


def sinh(x: Vector) -> Vector:
    less_one = _moderate_expm1(clamped(size := abs(x), 0, _FLAT))
    near = (less_one / (less_one + 1)).fma(0.5, less_one * 0.5)
    near = (size < np.finfo(x.dtype).eps).select(size, near)
    return x.function.rarely(size > _FLAT, lambda: exp(size, halvings=1), near).with_sign_of(x)


def cosh(x: Vector) -> Vector:
    return (half := exp(abs(x), halvings=1)) + 0.25 / half


def tanh(x: Vector) -> Vector:
    twice = abs(x) * 2
    less_one = _moderate_expm1((twice > 2 * _FLAT).select(2 * _FLAT, twice))
    return (less_one / (less_one + 2)).with_sign_of(x)


def _mantissa_and_exponent(x: Vector) -> tuple[Vector, Vector]:
    """The mantissa is within a factor of sqrt(2) of 1."""
    digits = np.finfo(x.dtype).nmant
    exponent = (x.bits() - x.like(math.sqrt(0.5)).bits()) >> digits
    mantissa = (x.bits() - (exponent << digits)).cast("bitcast", x.dtype)
    return mantissa, exponent.cast("trunc", I32).cast("sitofp", x.dtype)


def _log_of_mantissa(mantissa: Vector) -> Vector:
    f = mantissa - 1
    z = (s := f / (mantissa + 1)) * s
    tail = z.fma(fitted(_LOG_TAIL, 0, 0.03, z, weight=1e-3), 2 / 3)
    return s.fma(z.fma(tail, -f), f)


def _with_ends_of_log(x: Vector, value: Vector) -> Vector:
    at_ends = x.equals(0).select(-np.inf, (x < 0).select(np.nan, x))
    return ((x > 0) & (x < np.inf)).select(value, at_ends)


def log(x: Vector) -> Vector:
    (mantissa, exponent), (high, low) = _mantissa_and_exponent(x), split(_LN2, x)
    return _with_ends_of_log(x, exponent.fma(high, exponent.fma(low, _log_of_mantissa(mantissa))))


def log2(x: Vector) -> Vector:
    mantissa, exponent = _mantissa_and_exponent(x)
    return _with_ends_of_log(x, _log_of_mantissa(mantissa).fma(float(1 / _LN2), exponent))


def log1p(x: Vector) -> Vector:
    """Adds what rounding took from 1 + x."""
    value = log(rounded := x + 1)
    return value.is_finite().select((value + (x - (rounded - 1)) / rounded).with_sign_of(x), value)


def _precise_log(x: Vector) -> Precise:
    mantissa, exponent = _mantissa_and_exponent(x)
    f, above = mantissa - 1, mantissa + 1
    s = f / above
    s_low = (-s).fma(mantissa - (above - 1), (-s).fma(above, f)) / above
    square, (of_cube, of_cube_low) = product(s, s), split(np.longdouble(2) / 3, x)
    cube = product(square.high, s)
    third = product(cube.high, of_cube)
    rest = square.high.fma(fitted(_LOG_TAIL, 0, 0.03, square.high, weight=0.1), of_cube_low)
    low = cube.high.fma(rest, square.low.fma(s, cube.low).fma(of_cube, third.low))
    low = (s_low * 2).fma(square.high.fma(square.high + 1, 1), low)
    ln2, near = split(_LN2, x), _sum(s * 2, third.high)
    far = product(exponent, ln2.high)
    total = _sum(far.high, near.high)
    low = total.low + (near.low + low + exponent.fma(ln2.low, far.low))
    high, low = _sum(total.high, low)
    return Precise(_with_ends_of_log(x, high), low)


def power(x: Vector, y: Vector) -> Vector:
    """It has C's special cases."""
    logarithm = _precise_log(abs(x))
    high, low = product(y, logarithm.high)
    size = (y.equals(0) | abs(x).equals(1) & ~y.is_nan()).select(
        1, exp(high, y.fma(logarithm.low, low))
    )
    is_whole, half = y.call("floor").equals(y), y * 0.5
    value = (is_whole & ~half.call("floor").equals(half)).select(size.with_sign_of(x), size)
    return x.equals(1).select(1, ((x < 0) & x.is_finite() & ~is_whole).select(np.nan, value))


def cbrt(x: Vector) -> Vector:
    """A step of Newton's restores what the logarithm's rounding took."""
    y = exp(log(abs(x)) * (1 / 3)).with_sign_of(x)
    return (x.is_finite() & ~x.equals(0)).select((x / (y * y) - y).fma(1 / 3, y), x)


def _log1p_or_of_twice(near: Vector, x: Vector) -> Vector:
    """Returns log(2 x) for a huge x."""
    is_huge = x > 1 / np.finfo(x.dtype).eps
    value = log1p(is_huge.select(x, near))
    return is_huge.select(value + float(_LN2), value)


def asinh(x: Vector) -> Vector:
    near = abs(x) + x * x / (x.fma(x, 1).sqrt() + 1)
    return _log1p_or_of_twice(near, abs(x)).with_sign_of(x)


def acosh(x: Vector) -> Vector:
    return (x < 1).select(np.nan, _log1p_or_of_twice(x - 1 + ((x - 1) * (x + 1)).sqrt(), x))


def atanh(x: Vector) -> Vector:
    return (log1p(abs(x) * 2 / (1 - abs(x))) * 0.5).with_sign_of(x)
