"""`geam`: the scaled sum of row-major matrices."""

import jax
from jax.typing import ArrayLike

from jax_sbgemm._api.arguments import options
from jax_sbgemm._api.arguments.labelling import GeamLabelling
from jax_sbgemm._api.multiply_add import multiply_add


def geam(
    a: ArrayLike,
    b: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 1,
    beta: ArrayLike = 1,
    transpose: str = "NN",
    route: options.Route = "auto",
) -> jax.Array:
    """Computes `alpha * op(a) + beta * op(b)` over a batch, in one pass over memory.

    Args:
        a, b: Matrices of shape `(*batch, rows, columns)`, or vectors. After their ops, they
            broadcast as in NumPy. The result's dtype is `jnp.result_type(a, b)`.
        alpha, beta: Numbers, or arrays that broadcast to the batch shape. A zero ignores what it
            scales, NaN included. Without `b`, `beta` and the second op have no effect.
        transpose: The ops of `a` and `b`: `N` (none), `T` (transpose), `C` or `H` (conjugate
            transpose).
        route: `"auto"`, or the one route to run: `"kernel"`, `"cublas"`, `"xla"` or `"fused"`.

    Example:
        >>> import jax.numpy as jnp, jax_sbgemm as sb
        >>> a = jnp.array([[1.0, 2.0], [4.0, 3.0]])
        >>> sb.geam(a, a, alpha=0.5, beta=0.5, transpose="NT").tolist()
        [[1.0, 3.0], [3.0, 3.0]]
    """
    return multiply_add(GeamLabelling, a, None, b, alpha, beta, transpose, route)
