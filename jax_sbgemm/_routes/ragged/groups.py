"""What the groups' sizes mean, on every route. It is traced with 64-bit types on."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_sbgemm._ir import Operand, within
from jax_sbgemm._ir.ragged import INDEX, ROWS, RaggedFormula
from jax_sbgemm._routes import elementwise

_LARGEST_INDEX, _LARGEST_SIZE = np.iinfo(INDEX).max, 1 << 40


def ends(ragged: RaggedFormula) -> jax.Array:
    """Of each group's rows. A negative size counts as 0, and no group passes the last row."""
    rows, sizes = ragged.extent(ROWS), ragged.sizes.value
    most = min(jnp.iinfo(sizes.dtype).max, rows if _fits(rows) else _LARGEST_SIZE)
    totals = jnp.cumsum(jnp.clip(sizes, 0, most), -1, dtype=_counter(rows * sizes.shape[-1]))
    return jnp.minimum(totals, rows).astype(_counter(rows))


def _fits(count: Any) -> bool:
    """A symbolic one may not."""
    return isinstance(count, int) and count <= _LARGEST_INDEX


def _counter(count: Any) -> np.dtype:
    return INDEX if _fits(count) else np.dtype(np.int64)


def starts(ends: jax.Array) -> jax.Array:
    return jnp.concatenate([jnp.zeros_like(ends[..., :1]), ends[..., :-1]], axis=-1)


def membership(start: jax.Array, end: jax.Array, rows: int) -> jax.Array:
    """Whether each row lies between them, along a new last axis."""
    row = jax.lax.broadcasted_iota(start.dtype, (*[1] * start.ndim, rows), start.ndim)
    return (start[..., None] <= row) & (row < end[..., None])


def masked(operand: Operand, mask: Operand, otherwise: jax.Array | None = None) -> Operand:
    """Where the mask is false it is 0, NaN or not. It gains the labels that only the mask has."""
    labels = "".join(x for x in mask.labels if x not in operand.labels) + operand.labels
    kept, value = (elementwise.align(x.value, x.labels, labels) for x in (mask, operand))
    other = jnp.zeros((), value.dtype) if otherwise is None else otherwise
    return Operand(jnp.where(kept, value, other), labels)


def arranged(operand: Operand, order: str) -> jax.Array:
    return elementwise.align(operand.value, operand.labels, within(order, operand.labels))
