"""`ragged_dot`: each group of rows times a matrix of its own."""

import functools
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_sbgemm._api.arguments import operands, options
from jax_sbgemm._api.contract import OutSharding
from jax_sbgemm._compat import numerics, versions
from jax_sbgemm._ir import Operand, dtypes
from jax_sbgemm._ir.ragged import GROUPS, ROWS, RaggedFormula
from jax_sbgemm._primitive import ragged


def ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: ArrayLike,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
    out_sharding: OutSharding = None,
    *,
    route: options.Route = "auto",
) -> jax.Array:
    """Computes `out[i] = lhs[i] @ rhs[g]` for the rows `i` of each group `g`, as `lax` does.

    The groups lie one after another, and rows after the last are 0. A negative size counts as 0,
    and a group that would pass the last row ends there.

    Args:
        lhs: Of shape `(m, k)`.
        rhs: Of shape `(g, k, n)`.
        group_sizes: Integers of shape `(g,)`. They are read on the device, so new values compile
            nothing.
        precision: As in `gemm`. `None` means full precision.
        preferred_element_type: As in `gemm`.
        group_offset: Must be `None`, as in JAX.
        out_sharding: As in JAX.
        route: As in `gemm`, but there is no `"fused"`.

    Example:
        >>> import jax.numpy as jnp, jax_sbgemm as sb
        >>> rhs = jnp.array([[[2.0]], [[3.0]]])
        >>> sb.ragged_dot(jnp.ones((4, 1)), rhs, jnp.array([1, 2])).tolist()
        [[2.0], [3.0], [3.0], [0.0]]
    """
    options.check_route(route)
    if group_offset is not None:
        raise NotImplementedError(
            "group_offset must be None, as in JAX. Slice rhs and group_sizes instead."
        )
    given = {"lhs": lhs, "rhs": rhs, "group_sizes": group_sizes}
    lhs, rhs, group_sizes = (operands.check_array(*each) for each in given.items())
    preferred = preferred_element_type
    dtype = None if preferred is None else operands.parse_dtype(preferred)
    result = _ragged_dot(lhs, rhs, group_sizes, numerics.resolve_precision(precision), dtype, route)
    return result if out_sharding is None else jax.sharding.reshard(result, out_sharding)


@functools.partial(jax.jit, static_argnums=(3, 4, 5), inline=versions.INLINE)
def _ragged_dot(
    lhs: jax.Array, rhs: jax.Array, sizes: jax.Array, precision: Any, preferred: Any, route: str
) -> jax.Array:
    _check(lhs, rhs, sizes)
    arrays = {"lhs": lhs, "rhs": rhs}
    dtype = wanted = operands.result_dtype(arrays, preferred, complex_scalars=False)
    # The imaginary 0 given to each real factor would turn Inf into NaN.
    if dtypes.is_complex(dtype) and not any(dtypes.is_complex(x.dtype) for x in (lhs, rhs)):
        dtype = np.finfo(dtype).dtype
    labelled = Operand(lhs, ROWS + "k"), Operand(rhs, GROUPS + "kn"), Operand(sizes, GROUPS)
    accumulator = operands.accumulator_dtype(arrays, dtype)
    formula = RaggedFormula(*labelled, ROWS + "n", dtype, accumulator, precision, route)
    return ragged.evaluate(formula).astype(wanted)


def _check(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array) -> None:
    if not dtypes.is_integer(sizes.dtype):
        raise TypeError(
            f"group_sizes must hold integers, got {sizes.dtype.name}. Convert it with astype."
        )
    ranks = lhs.ndim, rhs.ndim, sizes.ndim
    if ranks != (2, 3, 1) or (*sizes.shape, lhs.shape[1]) != rhs.shape[:2]:
        raise ValueError(
            "ragged_dot takes lhs of shape (m, k), rhs of shape (g, k, n) and group_sizes of shape "
            f"(g,), got {lhs.shape}, {rhs.shape} and {sizes.shape}. Use jax.vmap for batch axes."
        )
