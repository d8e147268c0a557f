"""Checks a result against NumPy."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_sbgemm._ir import dtypes

_TF32_EPSILON = 2.0**-10


def apply_op(matrices: Any, op: str) -> Any:
    """For NumPy, JAX and torch alike."""
    matrices = matrices if op == "N" else matrices.mT
    return matrices.conj() if op == "C" else matrices


def agrees(
    result: Any,
    a: Any,
    b: Any,
    c: Any = 0,
    *,
    alpha: float = 1,
    beta: float = 1,
    transpose: str = "NN",
    tf32: bool = False,
) -> bool:
    """Integers must be exact. Floats may be off by a few roundings of each term's size."""
    result = np.asarray(result)
    integer = dtypes.is_integer(result.dtype)
    wide = np.uint64 if integer else np.complex128 if dtypes.is_complex(result.dtype) else float
    a, b, c = (np.asarray(each).astype(wide) for each in (a, b, c))
    a, b = apply_op(a, transpose[0]), apply_op(b, transpose[1])
    expected = alpha * (a @ b) + beta * c
    if integer:
        return np.array_equal(result, expected.astype(result.dtype))

    epsilon = float(jnp.finfo(result.dtype).eps)
    summing = _TF32_EPSILON if tf32 else min(epsilon, 2.0**-23) * (4 + a.shape[-1] ** 0.5)
    terms = abs(alpha) * (abs(a) @ abs(b))
    bound = summing * (terms + abs(beta * c)) + 2 * epsilon * (abs(expected) + abs(beta * c))
    bound += float(jnp.finfo(result.dtype).tiny)
    result = result.astype(wide)
    return result.shape == expected.shape and bool((abs(result - expected) <= bound).all())
