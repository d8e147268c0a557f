"""Random operands, and the contract computed by NumPy in higher precision or Python integers."""

import jax.numpy as jnp
import numpy as np

FLOATS = ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
WIDE = ["float64", "complex128", "int64", "uint64"]
OPS = [a + b for a in "NTC" for b in "NTC"]


def random(shape, dtype, seed=0):
    """Integers cover their type's whole range."""
    rng, dtype = np.random.default_rng(seed), jnp.dtype(dtype)
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    values = rng.standard_normal(shape) + 1j * rng.standard_normal(shape)
    return np.asarray(values if dtype.kind == "c" else values.real).astype(dtype)


def operands(dtype, m, n, k, ops="NN", a_batch=(), b_batch=(), seed=0):
    a = random((*a_batch, *((m, k) if ops[0] == "N" else (k, m))), dtype, seed)
    return a, random((*b_batch, *((k, n) if ops[1] == "N" else (n, k))), dtype, seed + 1)


def apply_op(x, op):
    x = x if op == "N" or x.ndim < 2 else x.swapaxes(-1, -2)
    return x.conj() if op == "C" else x


def widen(x, integer=False):
    """uint64 wraps, and so is exact modulo every narrower power of two as well."""
    x = np.asarray(x)
    if integer:
        return np.asarray(x.astype(object) % 2**64).astype(np.uint64)
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def gemm(a, b, c=None, alpha=1, beta=1, transpose="NN", integer=False):
    a, b = apply_op(widen(a, integer), transpose[0]), apply_op(widen(b, integer), transpose[1])
    matrix_axes = (a.ndim > 1) + (b.ndim > 1)

    def scaled(scalar, x):
        scalar = widen(scalar, integer)[(..., *[None] * matrix_axes)]
        return np.where(scalar == 0, 0, scalar * x)

    with np.errstate(all="ignore"):
        product = scaled(alpha if a.shape[-1] else np.zeros_like(alpha), a @ b)
        return product if c is None else product + scaled(beta, widen(c, integer))


def assert_gemm(result, a, b, c=None, alpha=1, beta=1, transpose="NN", unit=None):
    """Integers must be exact. Floats get the bound of summing in f32 or f64, then one rounding."""
    result = np.asarray(result)
    integer = result.dtype.kind in "iu"
    expected = gemm(a, b, c, alpha, beta, transpose, integer)
    assert result.shape == expected.shape
    if integer:
        np.testing.assert_array_equal(result, expected.astype(result.dtype))
        return
    sizes = (None if x is None else np.abs(widen(x)) for x in (a, b, c, alpha, beta))
    terms = apply_op(np.asarray(a), transpose[0]).shape[-1]
    assert_close(result, expected, gemm(*sizes, transpose), terms, unit)


def geam(a, b=None, alpha=1, beta=1, transpose="NN", integer=False):
    matrix_axes = min(2, max(np.ndim(a), np.ndim(b)))

    def scaled(scalar, x, op):
        scalar = widen(scalar, integer)[(..., *[None] * matrix_axes)]
        return np.where(scalar == 0, 0, scalar * apply_op(widen(x, integer), op))

    with np.errstate(all="ignore"):
        first = scaled(alpha, a, transpose[0])
        return first if b is None else first + scaled(beta, b, transpose[1])


def assert_geam(result, a, b=None, alpha=1, beta=1, transpose="NN"):
    result = np.asarray(result)
    integer = result.dtype.kind in "iu"
    expected = geam(a, b, alpha, beta, transpose, integer)
    if integer:
        np.testing.assert_array_equal(result, expected.astype(result.dtype), strict=True)
        return
    sizes = (None if x is None else np.abs(widen(x)) for x in (a, b, alpha, beta))
    assert_close(result, expected, geam(*sizes, transpose), terms=1)


def assert_close(result, expected, magnitude, terms, unit=None):
    """`magnitude` is the sum of the terms' absolute values, and `unit` their relative error."""
    result = np.asarray(result)
    assert result.shape == expected.shape
    info = jnp.finfo(result.dtype)
    unit = unit or min(float(info.eps), 2.0**-23) * (4 + np.sqrt(terms))
    bound = (
        unit * magnitude + float(info.eps) / 2 * np.abs(expected) + float(info.smallest_subnormal)
    )
    error = np.abs(widen(result) - expected)
    assert (error <= bound).all(), f"off by {np.max(error / bound):.3g} times the bound"
