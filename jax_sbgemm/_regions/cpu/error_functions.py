"""The error function, its complement and its inverse."""

import math

import numpy as np

from jax_sbgemm._regions.cpu import exponentials
from jax_sbgemm._regions.cpu.polynomials import PI, fitted, series
from jax_sbgemm._regions.cpu.vectors import Vector

_ROOT_OF_PI = np.sqrt(PI)
# erf(x) / x, by x^2.
_ERF = series(
    lambda k: (-1) ** k * 2 / _ROOT_OF_PI / np.longdouble(math.factorial(k)) / (2 * k + 1)
)
# t = (x - _CENTRE) / (x + _CENTRE) takes x from [0, _LARGEST] to a short range. Beyond, erfc is 0.
_CENTRE, _LARGEST = 3, 28
_TAIL = 6  # Of -log(1 - x^2), from where the inverse has a polynomial of its own.


def _scaled_erfc(x: np.ndarray) -> np.ndarray:
    """Returns exp(x^2) erfc(x), by Laplace's continued fraction unless x is small."""
    fraction = x
    for k in range(400, 0, -1):
        fraction = x + k / 2 / fraction
    return np.where(x < 1.2, np.exp(x * x) * (1 - x * _ERF(x * x)), 1 / _ROOT_OF_PI / fraction)


def _flattened_erfc(t: np.ndarray) -> np.ndarray:
    x = _CENTRE * (1 + t) / (1 - t)
    return (1 + 2 * x) * _scaled_erfc(x)


def _positive_erfc(x: Vector) -> Vector:
    x = (x > _LARGEST).select(_LARGEST, x)
    top = (_LARGEST - _CENTRE) / (_LARGEST + _CENTRE)
    flat = fitted(_flattened_erfc, -1, top, (x - _CENTRE) / (x + _CENTRE))
    return flat / x.fma(2, 1) * exponentials.exp(*exponentials.product(-x, x))


def erfc(x: Vector) -> Vector:
    value = _positive_erfc(abs(x))
    return (x < 0).select(2 - value, value)


def erf(x: Vector) -> Vector:
    far = (1 - _positive_erfc(abs(x))).with_sign_of(x)
    return (abs(x) < 1).select(x * fitted(_ERF, 0, 1, x * x), far)


def _inverse_over_x(w: np.ndarray) -> np.ndarray:
    """Takes w = -log(1 - x^2), and solves log(erfc(y)) = log(1 - x) by Newton's method."""
    x, y = np.sqrt(-np.expm1(-w)), np.sqrt(w)
    for _ in range(9):
        scaled = _scaled_erfc(y)
        y = y + (np.log(scaled) - y * y + w + np.log1p(x)) * scaled * _ROOT_OF_PI / 2
    return y / x


def _in_tail(root: np.ndarray) -> np.ndarray:
    return _inverse_over_x(root * root)


def erf_inv(x: Vector) -> Vector:
    w, longest = -exponentials.log((-x).fma(x, 1)), math.sqrt(-math.log(np.finfo(x.dtype).eps / 2))

    def tail() -> Vector:
        ratio = fitted(_in_tail, math.sqrt(_TAIL), longest, w.sqrt(), weight=0.5)
        return w.is_inf().select(w, ratio)

    return x * x.function.rarely(w > _TAIL, tail, fitted(_inverse_over_x, 0, _TAIL, w))
