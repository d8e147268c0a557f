"""The trigonometric functions and their inverses."""

import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from jax_sbgemm._regions.cpu.exponentials import nearest_whole
from jax_sbgemm._regions.cpu.polynomials import fitted, series
from jax_sbgemm._regions.cpu.vectors import Vector

_HALF_PI = Fraction("1.57079632679489661923132169163975144209858469968755291048747")
# By the dtype's size. Three floats hold too little of pi to reduce a larger angle.
_LARGEST_ANGLE = {4: 1e5, 8: 1e9}
# (sin(r) - r) / r^3 and (cos(r) - 1) / r^2, by r^2.
_SINE_TAIL = series(lambda k: -((-1) ** k) / np.longdouble(math.factorial(2 * k + 3)))
_COSINE_TAIL = series(lambda k: -((-1) ** k) / np.longdouble(math.factorial(2 * k + 2)))


def _reduced(x: Vector) -> tuple[Vector, Vector, Vector]:
    """Returns its quarter turns, and the sine and the cosine of what is left."""
    (whole, turns), r, rest = nearest_whole(x, 2 / math.pi), x, _HALF_PI
    for _ in range(3):
        part = float(x.dtype.type(rest))
        r, rest = whole.fma(-part, r), rest - Fraction(part)
    z = r * r
    sine = x.equals(0).select(x, (r * z).fma(fitted(_SINE_TAIL, 0, 0.63, z, 0.7), r))
    return turns, sine, z.fma(fitted(_COSINE_TAIL, 0, 0.63, z), 1)


def _turned(turns: Vector, sine: Vector, cosine: Vector) -> Vector:
    value = (turns & 1).equals(0).select(sine, cosine)
    return (turns & 2).equals(0).select(value, -value)


def _for_any_angle(name: str, moderate: Callable[..., Vector]) -> Callable[[Vector], Vector]:
    def function(x: Vector) -> Vector:
        is_large = abs(x) > _LARGEST_ANGLE[x.dtype.itemsize]
        return x.function.rarely(is_large, lambda: x.by_c_library(name), moderate(*_reduced(x)))

    return function


sin = _for_any_angle("sin", _turned)
cos = _for_any_angle("cos", lambda turns, *parts: _turned(turns + 1, *parts))
tan = _for_any_angle("tan", lambda n, *parts: _turned(n, *parts) / _turned(n + 1, *parts))


def _arc_tail(z: np.ndarray) -> np.ndarray:
    """Returns (atan(t) - t) / t^3 for z = t^2."""
    near = series(lambda k: -((-1) ** k) / np.longdouble(2 * k + 3))
    return np.where(z < 0.3, near(z), (np.arctan(np.sqrt(z)) / np.sqrt(z) - 1) / z)


def atan2(y: Vector, x: Vector) -> Vector:
    is_steep = abs(y) > abs(x)
    small, large = is_steep.select(abs(x), abs(y)), is_steep.select(abs(y), abs(x))
    t = small.equals(large).select(small.equals(0).select(small, 1), small / large)
    angle = (t * (z := t * t)).fma(fitted(_arc_tail, 0, 1, z), t)
    angle = is_steep.select(math.pi / 2 - angle, angle)
    return (x.bits() < 0).select(math.pi - angle, angle).with_sign_of(y)


def asin(x: Vector) -> Vector:
    return atan2(x, (-x).fma(x, 1).sqrt())


def acos(x: Vector) -> Vector:
    return atan2((-x).fma(x, 1).sqrt(), x)
