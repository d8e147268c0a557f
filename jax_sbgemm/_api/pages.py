"""MATLAB's `gpucoder.stridedMatrixMultiply` and `gpucoder.stridedMatrixMultiplyAdd`."""

import functools
import warnings
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jax_sbgemm._api.arguments import options
from jax_sbgemm._api.arguments.page_labelling import PageLabelling
from jax_sbgemm._api.multiply_add import multiply_add
from jax_sbgemm._ir import dtypes


def strided_matrix_multiply_add(
    A: ArrayLike,
    B: ArrayLike,
    C: ArrayLike,
    *,
    alpha: ArrayLike = 1,
    beta: ArrayLike = 1,
    transpose: str = "NN",
    route: options.Route = "auto",
) -> jax.Array:
    """Computes `D[:, :, p] = alpha * op(A[:, :, p]) @ op(B[:, :, p]) + beta * C[:, :, p]`.

    Args:
        A, B, C: Arrays of shape `(rows, columns, *pages)`. A page axis that is missing or of
            size 1 is shared by all pages.
        alpha, beta: Numbers, 1x1 arrays, or one number for each page. A zero ignores what it
            scales, NaN included.
        transpose, route: As in `gemm`.

    Example:
        >>> import jax.numpy as jnp, jax_sbgemm as sb
        >>> A, B, C = jnp.ones((12, 14, 10)), jnp.ones((14, 16, 10)), jnp.ones((12, 16, 10))
        >>> D = sb.strided_matrix_multiply_add(A, B, C, alpha=0.5, beta=2)
        >>> D.shape, D[0, 0, 0].item()
        ((12, 16, 10), 9.0)
    """
    if C is None:
        raise TypeError("C must be an array, got None. Without one, call strided_matrix_multiply.")
    return _multiply_pages(A, B, C, alpha, beta, transpose, route)


def strided_matrix_multiply(
    A: ArrayLike,
    B: ArrayLike,
    *,
    alpha: ArrayLike = 1,
    transpose: str = "NN",
    route: options.Route = "auto",
) -> jax.Array:
    """Computes `D[:, :, p] = alpha * op(A[:, :, p]) @ op(B[:, :, p])`.

    The arguments are those of `strided_matrix_multiply_add`.

    Example:
        >>> import jax.numpy as jnp, jax_sbgemm as sb
        >>> pages, shared = jnp.ones((4, 3, 100)), jnp.ones((4, 5))
        >>> sb.strided_matrix_multiply(pages, shared, transpose="TN").shape
        (3, 5, 100)
    """
    return _multiply_pages(A, B, None, alpha, 1, transpose, route)


def _multiply_pages(
    a: Any, b: Any, c: Any, alpha: Any, beta: Any, transpose: str, route: str
) -> jax.Array:
    if any(map(_is_narrowed_double, (a, b, c))):
        _warn_of_narrowing()
    return multiply_add(PageLabelling, a, b, c, _unbox(alpha), _unbox(beta), transpose, route)


def _unbox(scalar: Any) -> Any:
    """`loadmat` gives a number as a 1x1 array."""
    return scalar.reshape(()) if isinstance(scalar, np.ndarray) and scalar.size == 1 else scalar


def _is_narrowed_double(value: Any) -> bool:
    is_double = isinstance(value, np.ndarray) and dtypes.is_double(value.dtype)
    return is_double and jax.dtypes.canonicalize_dtype(np.float64) != np.float64


@functools.cache
def _warn_of_narrowing() -> None:
    warnings.warn(
        "Doubles are narrowed to single precision, as jax_enable_x64 is off. To compute in double "
        'precision as MATLAB does, call jax.config.update("jax_enable_x64", True) first.',
        stacklevel=4,
    )
