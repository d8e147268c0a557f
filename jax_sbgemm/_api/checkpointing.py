"""`dots_saveable`: JAX's own policy does not know our primitive."""

from typing import Any

import jax
from jax.extend.core import Primitive

from jax_sbgemm._primitive import gemm_p, ragged_p


def dots_saveable(primitive: Primitive, *avals: Any, **params: Any) -> bool:
    """A `jax.checkpoint` policy that saves products, JAX's and this library's, and nothing else.

    Example:
        >>> import jax, jax.numpy as jnp, jax_sbgemm as sb
        >>> def f(a):
        ...     return jnp.square(sb.matmul(a, a)).sum()
        >>> jax.grad(jax.checkpoint(f, policy=sb.dots_saveable))(jnp.eye(2)).tolist()
        [[4.0, 0.0], [0.0, 4.0]]
    """
    if primitive is gemm_p:
        return params["formula"].is_product
    return primitive is ragged_p or jax.checkpoint_policies.dots_saveable(
        primitive, *avals, **params
    )
