"""Polynomials that follow a function to a float's precision. They are fitted in long doubles."""

import functools
from collections.abc import Callable

import numpy as np
from numpy.polynomial import chebyshev

from jax_sbgemm._regions.cpu.vectors import Vector

PI = 4 * np.arctan(np.longdouble(1))
_NODES, _TERMS_OF_A_SERIES = 64, 40

Reference = Callable[[np.ndarray], np.ndarray]


def series(coefficient: Callable[[int], np.longdouble]) -> Reference:
    """Returns the sum of a power series."""
    return lambda x: sum(coefficient(k) * x**k for k in reversed(range(_TERMS_OF_A_SERIES)))  # type: ignore[return-value]


def fitted(reference: Reference, low: float, high: float, x: Vector, weight: float = 1) -> Vector:
    """Evaluates it for x in that range. Its error counts for `weight` in the caller's result."""
    centre = (low + high) / 2 if high > 0.75 else 0
    *others, last = _coefficients(reference, low, high, centre, x.dtype, weight)
    x, total = x - centre if centre else x, x.like(last)
    for each in reversed(others):
        total = total.fma(x, each)
    return total


@functools.cache
def _coefficients(
    reference: Reference, low: float, high: float, centre: float, dtype: np.dtype, weight: float
) -> list[float]:
    """Interpolates at Chebyshev's nodes, and drops the terms that the dtype would not show."""
    angles = PI * (np.arange(_NODES) + 0.5) / _NODES
    middle, half = (np.longdouble(high) + low) / 2, (np.longdouble(high) - low) / 2
    values = reference(middle + half * np.cos(angles))
    terms = np.cos(np.outer(np.arange(_NODES), angles)) @ values * 2 / _NODES
    terms[0] /= 2
    count = np.flatnonzero(abs(terms) * weight > np.finfo(dtype).eps / 8)[-1] + 1
    result = np.zeros(1, np.longdouble)
    for each in chebyshev.cheb2poly(terms[:count])[::-1]:
        result = np.convolve(result, [(centre - middle) / half, 1 / half])
        result[0] += each
    return [*result[:count]]
