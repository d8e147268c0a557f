"""Division by a pivot or a constant, as two multiplications by its reciprocal: see division.cuh."""

from fractions import Fraction
from typing import NamedTuple

import numpy as np

from jax_sbgemm._regions.scalar.code import Scalar
from jax_sbgemm._regions.scalar.opcodes import Opcode


class Divisor(NamedTuple):
    multiplier: Scalar
    high: Scalar
    low: Scalar

    @classmethod
    def of(cls, pivot: Scalar) -> "Divisor":
        multiplier = pivot.code.apply(Opcode.MULTIPLIER_FOR, pivot.dtype, pivot)
        real = (pivot * multiplier).converted(np.finfo(pivot.dtype).dtype)
        return cls(multiplier, *reciprocal(real))

    def divide(self, x: Scalar) -> Scalar:
        return times_reciprocal(x * self.multiplier, self.high, self.low)


def reciprocal(x: Scalar) -> tuple[Scalar, Scalar]:
    """Returns its high and low parts. `x` is real, and neither tiny nor huge."""
    high = x.code.apply(Opcode.HIGH_RECIPROCAL, x.dtype, x)
    return high, x.code.apply(Opcode.LOW_RECIPROCAL, x.dtype, x, high)


def over_constant(x: Scalar, y: Scalar) -> Scalar | None:
    """Returns x / y in two instructions a part, if y alone is a real constant of moderate size."""
    if x.constant is not None or y.constant is None or y.constant.imag:
        return None
    if not 2.0**-60 < abs(divisor := y.constant.real) < 2.0**60:
        return None
    real = np.finfo(x.dtype).dtype
    exact, high = 1 / Fraction(divisor), real.type(1 / divisor)
    if abs(Fraction(high.item())) > abs(exact):  # So that `low` has the same sign.
        high = np.nextafter(high, real.type(0))
    low, constant = float(exact - Fraction(high.item())), x.code.constant
    if not low:
        return x * constant(high, real)
    return times_reciprocal(x, constant(high, real), constant(low, real))


def times_reciprocal(x: Scalar, high: Scalar, low: Scalar) -> Scalar:
    return x.code.apply(Opcode.TIMES_RECIPROCAL, x.dtype, x, high, low)
