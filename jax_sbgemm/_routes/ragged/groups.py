"""What the groups' sizes mean, on every route. It is traced with 64-bit types on."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_sbgemm._ir import Operand, within
from jax_sbgemm._ir.ragged import INDEX, ROWS, RaggedFormula
from jax_sbgemm._routes import elementwise


def ends(ragged: RaggedFormula) -> jax.Array:
    """Of each group's rows. A negative size counts as 0, and no group passes the last row."""
    rows, sizes = ragged.extent(ROWS), ragged.sizes.value
    sizes = jnp.clip(sizes, 0, min(rows, jnp.iinfo(sizes.dtype).max))
    may_overflow = rows * sizes.shape[-1] > np.iinfo(INDEX).max
    totals = jnp.cumsum(sizes, axis=-1, dtype=np.int64 if may_overflow else INDEX)
    return jnp.minimum(totals, rows).astype(INDEX)


def starts(ends: jax.Array) -> jax.Array:
    return jnp.concatenate([jnp.zeros_like(ends[..., :1]), ends[..., :-1]], axis=-1)


def membership(start: jax.Array, end: jax.Array, rows: int) -> jax.Array:
    """Whether each row lies between them, along a new last axis."""
    row = jax.lax.broadcasted_iota(INDEX, (*[1] * start.ndim, rows), start.ndim)
    return (start[..., None] <= row) & (row < end[..., None])


def masked(operand: Operand, mask: Operand, otherwise: jax.Array | None = None) -> Operand:
    """Where the mask is false it is 0, NaN or not. It gains the labels that only the mask has."""
    labels = "".join(x for x in mask.labels if x not in operand.labels) + operand.labels
    kept, value = (elementwise.align(x.value, x.labels, labels) for x in (mask, operand))
    other = jnp.zeros((), value.dtype) if otherwise is None else otherwise
    return Operand(jnp.where(kept, value, other), labels)


def arranged(operand: Operand, order: str) -> jax.Array:
    return elementwise.align(operand.value, operand.labels, within(order, operand.labels))
