"""An indexed formula as a ragged one with lookups, with its rows as they come or sorted by index.

Sorted, the rows that pick one matrix are a group, so a block loads that matrix once for many. A
result that is added up by index always sorts, which gives its sums a fixed order. Only the indices
are sorted: the kernel reads and writes the rows where they lie.
"""

import functools
import operator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_sbgemm._ir import ArrayType, Device, Gpu, Operand, within, without
from jax_sbgemm._ir.indexed import TABLE, IndexedFormula, Pick
from jax_sbgemm._ir.ragged import GROUPS, INDEX, ROWS, RaggedFormula
from jax_sbgemm._kernels import calibration
from jax_sbgemm._routes import elementwise, estimates
from jax_sbgemm._routes.choice import Choice
from jax_sbgemm._routes.ragged import groups, kernel

_RESULT = 2  # Its place among the picks.


class Way(NamedTuple):
    sorted_by: int | None  # The place of a pick.
    ragged: RaggedFormula  # Of types.
    seconds: float


@functools.lru_cache(maxsize=1024)
def ways(indexed: IndexedFormula, device: Device) -> list[Way]:
    """Those that the kernel takes for a formula of types, the fastest by estimate first."""
    assert device.gpu
    orders: list[int | None] = [_RESULT] if indexed.picks[_RESULT] else [None]
    if not indexed.picks[_RESULT] and within(indexed.rows, indexed.labels):
        # Sorting spares loads of a factor only if some other array has the rows.
        orders += (x for x in (0, 1) if indexed.picks[x] and _leading(indexed, 1 - x))
    found = []
    for sorted_by in orders:
        if not kernel.refusal(ragged := _types(indexed, sorted_by), device):
            seconds = kernel.seconds(ragged, device.gpu) + _preparing_seconds(indexed, device.gpu)
            if sorted_by is not None:
                seconds += calibration.SORT_LAUNCHES + calibration.SORT_ROW * indexed.row_count
            found.append(Way(sorted_by, ragged, max(seconds, _lookup_seconds(ragged, device.gpu))))
    return sorted(found, key=lambda way: way.seconds)


def as_choice(way: Way, device: Device) -> Choice:
    assert device.gpu
    sorts = ", after sorting the indices" * (way.sorted_by is not None)
    reason = f"it spares a copy for each index{sorts}: {kernel.best_tiling(way.ragged, device.gpu)}"
    return Choice("kernel", reason, (), seconds=way.seconds)


def apply(indexed: IndexedFormula, way: Way, device: Device) -> jax.Array:
    """Of traced values."""
    a, b = (_with_rows_first(indexed, nth) for nth in (0, 1))
    lookups = [_lookup(indexed, nth) for nth in range(3)]
    ends = jnp.full(1, indexed.row_count, INDEX)
    if way.sorted_by is not None:
        order, ends = _sorted(lookups[way.sorted_by], way.ragged.extent(GROUPS))
        lookups = [
            order if x is None else x.at[order].get(mode="promise_in_bounds") for x in lookups
        ]
    wanted = zip(lookups, way.ragged.lookups, strict=True)
    of_a, of_b, of_result = (None if kind is None else each for each, kind in wanted)
    ragged = replace(way.ragged.with_values((a, b, ends)), lookups=(of_a, of_b, of_result))
    result = kernel.apply_with_ends(ragged, ends, device)

    labels = within(
        ragged.labels.replace(GROUPS, TABLE).replace(ROWS, indexed.rows), indexed.labels
    )
    sizes = dict(zip(indexed.labels, indexed.result.shape, strict=True))
    return groups.arranged(
        Operand(result.reshape([sizes[x] for x in labels]), labels), indexed.labels
    )


def column_of(starts: jax.Array, pick: Pick) -> jax.Array:
    """The other columns are starts along whole axes, where anything but 0 is out of range."""
    indices = starts[..., pick.column]
    if starts.shape[-1] == 1 or not (pick.drops or _fills(pick)):
        return indices
    others = (starts[..., x] for x in range(starts.shape[-1]) if x != pick.column)
    return jnp.where(functools.reduce(operator.or_, others) == 0, indices.astype(np.int64), -1)


def _leading(indexed: IndexedFormula, nth: int) -> str:
    """The labels of a factor that merge into its rows."""
    return within(TABLE + indexed.rows, indexed.factors[nth].labels)


def _fills(pick: Pick | None) -> bool:
    return pick is not None and pick.fill is not None


def _types(indexed: IndexedFormula, sorted_by: int | None) -> RaggedFormula:
    rows, dense = indexed.rows, indexed.dense
    factors, looks_up = [], []
    for nth, factor in enumerate(indexed.factors):
        leading, sizes = _leading(indexed, nth), dict(zip(factor.labels, factor.shape, strict=True))
        rest = without(factor.labels, leading)
        shape = tuple(sizes[label] for label in rest)
        if leading:
            count = int(np.prod([sizes[label] for label in leading])) + _fills(indexed.picks[nth])
            rest, shape = (GROUPS if nth == sorted_by else ROWS) + rest, (count, *shape)
        factors.append(replace(factor, value=ArrayType(shape, factor.value.dtype), labels=rest))
        looks_up.append(ROWS in rest and (leading != rows or sorted_by is not None))

    labels, count = without(indexed.labels, TABLE + rows), 1
    if sorted_by == _RESULT:
        labels, count = GROUPS + labels, indexed.result.shape[indexed.labels.index(TABLE)]
    elif within(rows, indexed.labels):
        labels, count = ROWS + labels, 1 if sorted_by is None else factors[sorted_by].shape[0]
    else:
        labels = GROUPS + labels
    looks_up.append(ROWS in labels and sorted_by is not None)

    lookup, sizes_of_groups = ArrayType((indexed.row_count,), INDEX), ArrayType((count,), INDEX)
    of_a, of_b, of_result = (lookup if each else None for each in looks_up)
    a, b = factors
    numbers = dense.dtype, dense.accumulator, dense.precision
    sized = Operand(sizes_of_groups, GROUPS)
    return RaggedFormula(a, b, sized, labels, *numbers, lookups=(of_a, of_b, of_result))


def _with_rows_first(indexed: IndexedFormula, nth: int) -> jax.Array:
    """If an index may be out of range, one more row holds what such an index gives."""
    factor, leading, pick = indexed.factors[nth], _leading(indexed, nth), indexed.picks[nth]
    if not leading:
        return factor.value
    value = groups.arranged(factor, leading + without(factor.labels, leading))
    value = value.reshape(-1, *value.shape[len(leading) :])
    if pick and _fills(pick):
        return jnp.concatenate([value, jnp.full((1, *value.shape[1:]), pick.fill, value.dtype)])
    return value


def _lookup(indexed: IndexedFormula, nth: int) -> Any:
    """For each row: the array's own. None if that is the same, or if the array has no rows."""
    rows, dense = indexed.rows, indexed.dense
    if pick := indexed.picks[nth]:
        own = replace(pick.indices, value=_in_range(pick))
    elif nth != _RESULT and (leading := _leading(indexed, nth)) not in ("", rows):
        own = Operand(lax.iota(INDEX, dense.extent(leading)).reshape(dense.shape(leading)), leading)
    else:
        return None
    return jnp.broadcast_to(
        elementwise.align(own.value, own.labels, rows), dense.shape(rows)
    ).ravel()


def _in_range(pick: Pick) -> jax.Array:
    """One that fills or is dropped names the row after the last."""
    indices = pick.indices.value
    clamped = jnp.clip(indices, 0, min(pick.table_rows - 1, jnp.iinfo(indices.dtype).max))
    if not (pick.drops or _fills(pick)):
        return clamped.astype(INDEX)
    return jnp.where(clamped == indices, clamped.astype(INDEX), INDEX.type(pick.table_rows))


def _sorted(indices: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The rows in the order of their indices, and where those of each index end."""
    # A radix sort makes a pass for each byte.
    keys = indices.astype(np.min_scalar_type(count))
    keys, order = lax.sort((keys, lax.iota(INDEX, len(keys))), num_keys=1, is_stable=True)
    ends = jnp.searchsorted(keys, lax.iota(keys.dtype, count), "right", method="scan_unrolled")
    return order, ends.astype(INDEX)


def _preparing_seconds(indexed: IndexedFormula, gpu: Gpu) -> float:
    """Of the indices' clamping, and of the copies that put rows first or add one."""
    arrays = [*indexed.factors, indexed.result]
    copied = [pick.indices for pick in indexed.picks if pick]
    for array, pick in zip(arrays, indexed.picks, strict=True):
        leading = within(TABLE + indexed.rows, array.labels)
        copied += [array] * (_fills(pick) or not array.labels.startswith(leading))
    return sum(estimates.round_trip_seconds(each.nbytes, gpu) for each in copied)


def _lookup_seconds(ragged: RaggedFormula, gpu: Gpu) -> float:
    """At least: rows that are looked up again still come from the L2 cache."""
    factors = (each for each in (ragged.a, ragged.b) if ROWS in each.labels)
    viewed = sum(ragged.extent(each.labels) * each.value.dtype.itemsize for each in factors)
    return viewed / (calibration.L2_OVER_MEMORY * gpu.bandwidth)
