"""JAX's own handling of precision, weak types and einsum."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_sbgemm._compat.spmd import without_mesh

_resolved_precisions: dict[tuple[str, str | None], Hashable] = {}


def resolve_precision(precision: Any) -> Hashable:
    """As JAX resolves it, except that nothing at all means full precision."""
    config: Any = jax.config
    key = repr(precision), config.jax_default_matmul_precision
    if key not in _resolved_precisions:
        _resolved_precisions[key] = _precision_of_dot(precision)
    return _resolved_precisions[key]


def _precision_of_dot(precision: Any) -> Hashable:
    vector = jax.ShapeDtypeStruct((1,), np.float32)
    with without_mesh():
        dot = jax.make_jaxpr(lambda x: jax.lax.dot(x, x, precision=precision))(vector)
    (resolved,) = (each.params["precision"] for each in dot.eqns if "precision" in each.params)
    if resolved is None:
        return "highest"
    if type(resolved) in (tuple, list):  # A DotAlgorithm is a named one.
        return max(resolved, key=lambda level: level.value).name.lower()
    if isinstance(resolved, jax.lax.DotAlgorithmPreset):
        return "default" if resolved.name == "DEFAULT" else resolved.name
    return resolved


def weaken(value: jax.Array) -> jax.Array:
    """The same value, promoting as a Python number does."""
    convert = jax.lax.convert_element_type_p
    return convert.bind(value, new_dtype=value.dtype, weak_type=True, sharding=None)


def einsum_with(dot_general: Callable[..., jax.Array], *args: Any, **options: Any) -> jax.Array:
    """`jnp.einsum`, with a hashable function of our own for each product."""
    return jnp.einsum(*args, _dot_general=dot_general, **options)
