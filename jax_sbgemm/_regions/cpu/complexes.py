"""Complex numbers, as a vector for each part. They mean what cuda/scalar.cuh says."""

from typing import NamedTuple

import numpy as np

from jax_sbgemm._regions.cpu import angles, exponentials
from jax_sbgemm._regions.cpu.vectors import Vector


class Complex(NamedTuple):
    real: Vector
    imag: Vector


def select(mask: Vector, if_true: Complex, if_false: Complex) -> Complex:
    return Complex(*map(mask.select, if_true, if_false))


def scaled(z: Complex, factor: Vector) -> Complex:
    return Complex(z.real * factor, z.imag * factor)


def multiply(z: Complex, w: Complex | Vector) -> Complex:
    if isinstance(w, Vector):
        return scaled(z, w)
    return Complex(z.real * w.real - z.imag * w.imag, z.imag * w.real + z.real * w.imag)


def plus_product(total: Complex, z: Complex, w: Complex) -> Complex:
    real = (-z.imag).fma(w.imag, z.real.fma(w.real, total.real))
    return Complex(real, z.imag.fma(w.real, z.real.fma(w.imag, total.imag)))


def square(z: Complex) -> Complex:
    a, b = z
    return Complex((a.is_finite() & abs(a).equals(abs(b))).select(0, (a - b) * (a + b)), a * b * 2)


def equal(z: Complex, w: Complex) -> Vector:
    return z.real.equals(w.real) & z.imag.equals(w.imag)


def _clear_of_underflow(z: Complex, w: Complex) -> list[Complex]:
    """Scales both alike, so that no term of their quotient that matters is flushed to zero."""
    limits = np.finfo(w.real.dtype)
    least, scale = float(limits.tiny) / float(limits.eps) ** 2, 2.0 ** (limits.maxexp // 2 - 4)
    first, second = (abs(x.real).call("maxnum", abs(x.imag)) for x in (z, w))
    is_tiny = (first.call("minnum", second) < least) & (first < scale) & (second < 1)
    factor = is_tiny.select(scale, first.like(1))
    return [scaled(z, factor), scaled(w, factor)]


def divide(z: Complex, w: Complex) -> Complex:
    """Smith's way, and then C's rules for zeros and infinities."""
    (a, b), (c, d) = z, w = _clear_of_underflow(z, w)
    pick = (abs(c) >= abs(d)).select
    ratio = pick(d, c) / pick(c, d)
    size = pick(c, d) + pick(d, c) * ratio
    above = pick(a, b) + pick(b, a) * ratio, pick(b - a * ratio, b * ratio - a)
    quotient = Complex(*(each / size for each in above))

    def direction(x: Complex) -> Complex:
        return Complex(*(part.is_inf().select(1, part.like(0)).with_sign_of(part) for part in x))

    def is_beside_finite(x: Complex, y: Complex) -> Vector:
        return (x.real.is_inf() | x.imag.is_inf()) & y.real.is_finite() & y.imag.is_finite()

    def mended() -> Complex:
        inf, turned = c.like(np.inf), Complex(c, -d)
        vanishing = scaled(multiply(z, direction(turned)), c.like(0))
        value = select(is_beside_finite(w, z), vanishing, quotient)
        value = select(is_beside_finite(z, w), scaled(multiply(direction(z), turned), inf), value)
        return select(c.equals(0) & d.equals(0), scaled(z, inf.with_sign_of(c)), value)

    return select(quotient.real.is_nan() & quotient.imag.is_nan(), mended(), quotient)


def _sorted_sizes(z: Complex) -> tuple[Vector, Vector, Vector]:
    """Returns the larger part's size, the smaller's, and their ratio."""
    a, b = map(abs, z)
    large, small = a.call("maximum", b), a.call("minimum", b)
    return large, small, small.equals(large).select(1, small / large)


def absolute(z: Complex) -> Vector:
    large, _, ratio = _sorted_sizes(z)
    return (z.real.is_inf() | z.imag.is_inf()).select(np.inf, large * ratio.fma(ratio, 1).sqrt())


def sign(z: Complex) -> Complex:
    return select((size := absolute(z)).equals(0), z, Complex(z.real / size, z.imag / size))


def exp(z: Complex) -> Complex:
    x, y = z
    whole, half = exponentials.exp(x), exponentials.exp(x * 0.5)
    real, imag = (
        whole.is_inf().select(half * each * half, whole * each)
        for each in (angles.cos(y), angles.sin(y))
    )
    settled = Complex((x < 0).select(0, x), (x < 0).select(0, y - y))
    return select(x.is_inf() & ~y.is_finite(), settled, Complex(real, y.equals(0).select(0, imag)))


def log(z: Complex) -> Complex:
    large, small, ratio = _sorted_sizes(z)
    first, second = exponentials.product(large, large), exponentials.product(small, small)
    apart = (first.high - 0.5) + (second.high - 0.5), (first.high - 1) + second.high
    excess = (first.high < 0.5).select(*apart) + first.low + second.low
    is_near = abs(excess) < 0.5
    rest = exponentials.log1p(is_near.select(excess, ratio * ratio)) * 0.5
    return Complex(is_near.select(rest, exponentials.log(large) + rest), angles.atan2(*z[::-1]))


def sqrt(z: Complex) -> Complex:
    x, y = z
    extent = abs(x).call("maxnum", abs(y))
    scale = (extent > 2.0**100).select(0.25, (extent < 2.0**-100).select(2.0**30, x.like(1)))
    moderate = scaled(z, scale * scale)
    large = ((absolute(moderate) + abs(moderate.real)) * 0.5).sqrt() / scale
    small = large.equals(0).select(large, abs(y) / (large * 2))
    large, small = ((y.is_inf() & ~x.is_nan()).select(np.inf, each) for each in (large, small))
    imag = (x < 0).select(large, small)
    return Complex((x < 0).select(small, large), (y < 0).select(-imag, imag))


def power(z: Complex, w: Complex) -> Complex:
    zero, radius, angle = z.real.like(0), absolute(z), angles.atan2(*z[::-1])
    real_power = exponentials.power(radius, w.real)
    size = real_power * exponentials.exp(-w.imag * angle)
    turn = w.real * angle + w.imag * exponentials.log(radius)
    value = scaled(Complex(angles.cos(turn), angles.sin(turn)), size)
    is_plain = (z.real.equals(0) & (w.real > 0)) | (z.real.equals(np.inf) & ~w.real.is_nan())
    value = select(z.imag.equals(0) & w.imag.equals(0) & is_plain, Complex(real_power, zero), value)
    one = Complex(zero.like(1), zero)
    return select(equal(w, Complex(zero, zero)) | equal(z, one), one, value)


def multiplier_for(d: Complex) -> Complex:
    """See cuda/division.cuh."""
    most = 2.0 ** (100 if d.real.dtype.itemsize == 4 else 900)
    size = abs(d.real).call("maxnum", abs(d.imag)).call("maxnum", 1 / most).call("minnum", most)
    exponent = size.bits() & size.like(np.inf).bits()
    scale = (size.like(0.5).bits() * 2 - exponent).cast("bitcast", size.dtype)
    value, zero = scaled(scaled(Complex(d.real, -d.imag), scale), scale), size.like(0)
    value = select(d.real.equals(0), Complex(zero, scale), value)
    return select(d.imag.equals(0), Complex(scale, zero), value)
