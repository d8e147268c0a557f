"""`gemm`: the scaled product of row-major matrices."""

import jax
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_sbgemm._api.arguments import options
from jax_sbgemm._api.arguments.labelling import Labelling
from jax_sbgemm._api.multiply_add import multiply_add


def gemm(
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 1,
    beta: ArrayLike = 1,
    transpose: str = "NN",
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    route: options.Route = "auto",
) -> jax.Array:
    """Computes `alpha * op(a) @ op(b) + beta * c` over a batch.

    Args:
        a, b: Matrices of shape `(*batch, rows, columns)`, or vectors as in `jnp.matmul`.
        c: Broadcasts to the result. Batch axes broadcast across all three.
        alpha, beta: Numbers, or arrays that broadcast to the batch shape. A zero ignores what it
            scales, NaN included. Without `c`, `beta` has no effect.
        transpose: The ops of `a` and `b`: `N` (none), `T` (transpose), `C` or `H` (conjugate
            transpose).
        precision: As in JAX, except that `None` means full precision.
        preferred_element_type: The result's dtype; by default `jnp.result_type(a, b, c)`.
        route: `"auto"`, or the one route to run: `"kernel"`, `"cublas"`, `"xla"` or `"fused"`.

    Example:
        >>> import jax.numpy as jnp, jax_sbgemm as sb
        >>> a = jnp.ones((1000, 3, 2))
        >>> d = sb.gemm(a, a, jnp.eye(3), alpha=0.5, transpose="NT")
        >>> d.shape, d[0, 0].tolist()
        ((1000, 3, 3), [2.0, 1.0, 1.0])
    """
    return multiply_add(
        Labelling, a, b, c, alpha, beta, transpose, route, precision, preferred_element_type
    )
