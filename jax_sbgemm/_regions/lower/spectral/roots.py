"""Roots and reciprocals of scaled, positive numbers, which need no branch for special values."""

from jax_sbgemm._ir import dtypes
from jax_sbgemm._regions.scalar.code import Scalar
from jax_sbgemm._regions.scalar.opcodes import Opcode


def approximate_reciprocal(x: Scalar) -> Scalar:
    """It has about single precision, whatever the dtype."""
    return x.code.apply(Opcode.APPROXIMATE_RECIPROCAL, x.dtype, x)


def rough_reciprocal(x: Scalar) -> Scalar:
    """It may be two ulps off."""
    y, one = approximate_reciprocal(x), x.code.constant(1, x.dtype)
    for _ in range(2 * dtypes.is_double(x.dtype)):
        y = y.plus_product(y, one.minus_product(x, y))
    return y


def reciprocal_root(x: Scalar, is_exact: bool = True) -> Scalar:
    """Refines it by Newton's steps. Unless it `is_exact`, it may be two ulps off."""
    y = x.code.apply(Opcode.APPROXIMATE_RSQRT, x.dtype, x)
    half, one = (x.code.constant(each, x.dtype) for each in (0.5, 1))
    for _ in range(2 if dtypes.is_double(x.dtype) else int(is_exact)):
        y = y.plus_product(y * half, one.minus_product(x * y, y))
    return y


def root(x: Scalar) -> Scalar:
    """A root that is exact comes out so."""
    inverse = reciprocal_root(x, is_exact=False)
    y = x * inverse
    return y.plus_product(x.minus_product(y, y), inverse * x.code.constant(0.5, x.dtype))
