"""Constants, and steps that only move elements. NumPy moves their numbers, so no code runs."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jax_sbgemm._ir import ArrayType
from jax_sbgemm._regions.ir import Op
from jax_sbgemm._regions.lower.team import Team, Value, computed, constant, numbered
from jax_sbgemm._regions.scalar.code import INDEX, Scalar

Shape = tuple[int, ...]


def _broadcast(shape: Shape, x: np.ndarray, *, broadcast_dimensions: Shape) -> np.ndarray:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    in_order = x.transpose(np.argsort(np.array(broadcast_dimensions, int)))
    return np.broadcast_to(in_order.reshape([sizes.get(x, 1) for x in range(len(shape))]), shape)


def _slice(
    _: Shape, x: np.ndarray, *, start_indices: Shape, limit_indices: Shape, strides: Shape = ()
) -> np.ndarray:
    return x[*map(slice, start_indices, limit_indices, strides or [1] * x.ndim)]


def _pad(
    shape: Shape, x: np.ndarray, filling: np.ndarray, *, padding_config: Sequence[Shape]
) -> np.ndarray:
    for axis, (low, _, interior) in enumerate(padding_config):
        source, rest = np.divmod(np.arange(shape[axis]) - low, interior + 1)
        inside = (rest == 0) & (source >= 0) & (source < x.shape[axis])
        taken = np.moveaxis(x.take(source, axis, mode="clip"), axis, -1)
        x = np.moveaxis(np.where(inside, taken, filling), -1, axis)
    return x


# Each takes the shape of the step's first result, then its operands and parameters.
MOVES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "pad": _pad,
    "reshape": lambda shape, x: x.reshape(shape),
    "transpose": lambda _, x, permutation: x.transpose(permutation),
    "rev": lambda _, x, dimensions: np.flip(x, dimensions),
    "tile": lambda _, x, reps: np.tile(x, reps),
    "concatenate": lambda _, *xs, dimension: np.concatenate(xs, dimension),
    "stack": lambda _, *xs, axis: np.stack(xs, axis),
    "split": lambda _, x, sizes, axis: np.split(x, np.cumsum(sizes[:-1], dtype=int), axis),
    "unstack": lambda _, x, axis: list(np.moveaxis(x, axis, 0)),
}


def joined(team: Team, parts: Sequence[Value]) -> Value:
    """Returns a flat value with each part's elements in turn."""
    dtype, known = parts[0].dtype, [each.known for each in parts]
    if all(each is not None for each in known):
        return constant(np.concatenate([np.ravel(each) for each in known]))  # type: ignore[arg-type]
    if all(each.source is parts[0].source for each in parts):
        return parts[0].moved(lambda _: np.concatenate([each.table.ravel() for each in parts]))
    starts = np.cumsum([0, *(each.table.size for each in parts)], dtype=INDEX)
    whole = ArrayType((int(starts[-1]),), dtype)
    if team.loops_over(int(starts[-1])):  # Else each step would work out all of the parts.
        target = team.allocate(whole)
        for part, own in zip(parts, np.split(target.table, starts[1:-1]), strict=True):
            team.copy(part, Value(target.source, own, dtype))
        return target

    def element(at: np.ndarray) -> Scalar:
        owners, scalar = np.searchsorted(starts, at, "right") - 1, None
        for nth in np.unique(owners):
            # The other lanes read what the first of these does.
            is_own = owners == nth
            own = team.read(parts[nth], np.where(is_own, at, at[is_own][0]) - starts[nth])
            scalar = team.per_lane(is_own).select(own, scalar) if scalar else own
        assert scalar
        return scalar

    return computed(whole, element)


def lower_move(team: Team, op: Op, *operands: Value, **params: Any) -> list[Value]:
    move = functools.partial(MOVES[op.kind], op.type.shape, **params)
    if op.kind in ("broadcast_in_dim", "tile"):
        grows = operands[0].table.size < np.prod(op.type.shape)
        operands = (team.materialized(operands[0]),) if grows else operands
    starts = np.cumsum([0, *(each.table.size for each in operands)], dtype=INDEX)
    moved = move(*(start + numbered(x.shape) for start, x in zip(starts, operands, strict=False)))
    whole = joined(team, operands)
    tables = moved if isinstance(moved, list) else [moved]
    return [whole.moved(operator.itemgetter(each)) for each in tables]


def lower_iota(_: Team, op: Op, *, dimension: int) -> Value:
    shape, dtype = op.type
    return constant(np.indices(shape)[dimension].astype(dtype))


def lower_empty(_: Team, op: Op) -> Value:
    return constant(np.zeros(*op.type))


def lower_constant(_: Team, op: Op, *, content: bytes) -> Value:
    shape, dtype = op.type
    return constant(np.frombuffer(content, dtype).reshape(shape))
