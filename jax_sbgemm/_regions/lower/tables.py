"""Lowers the reads and writes of global memory at places that are known only at run time."""

import math
from collections.abc import Sequence

import numpy as np

from jax_sbgemm._ir import ArrayType, ceil_divide
from jax_sbgemm._kernels.common.hardware import LINE_BYTES, WARP
from jax_sbgemm._regions.ir import Op
from jax_sbgemm._regions.lower.moves import joined
from jax_sbgemm._regions.lower.team import Team, Value, computed, numbered
from jax_sbgemm._regions.scalar.code import Scalar
from jax_sbgemm._regions.scalar.opcodes import Opcode


def lower_problem(team: Team, op: Op) -> Value:
    return computed(op.type, lambda _: team.code.apply(Opcode.PROBLEM, op.type.dtype), True)


def lower_fetch(
    team: Team, op: Op, first: Value, *, table: int, start: int, steps: Sequence[int], slope: int
) -> Value:
    """An element lies at `start + first`, and a step further for each place along an axis."""
    (shape, dtype), first = op.type, team.materialized(first)
    places = start + _distances(shape, steps)
    if team.vector_registers:
        return _by_windows(team, op.type, first, table, places)
    first = first.moved(lambda own: np.broadcast_to(own, shape))

    def element(at: np.ndarray) -> Scalar:
        own, base = places.ravel()[at], team.read(first, at)
        if (of_lanes := own - own.min()).any():
            base += team.per_lane(of_lanes.astype(first.dtype))
        rows = first.table.ravel()[at]
        lines = _count_lines(team.lanes, rows, own * dtype.itemsize, slope * dtype.itemsize)
        return team.code.apply(Opcode.FETCH, dtype, base, immediates=(table, int(own.min()), lines))

    return computed(op.type, element)


def places_of_runs(team: Team, shape: Sequence[int], first: Value, steps: Sequence[int]) -> Value:
    """Returns where each run of a scatter's neighbouring elements starts, if it is not dropped."""
    first = team.materialized(first).moved(lambda own: np.broadcast_to(own, shape))
    distances, rows = _distances(shape, steps).ravel(), first.table.ravel()
    ends = np.flatnonzero((np.diff(distances) != 1) | (np.diff(rows) != 0)) + 1
    run = math.gcd(rows.size, *ends.tolist())

    def element(at: np.ndarray) -> Scalar:
        own, zero = team.read(first, at * run), team.code.constant(0, first.dtype)
        if not distances[at * run].any():
            return own
        return (own < zero).select(own, own + team.per_lane(distances[at * run].astype(own.dtype)))

    return computed(ArrayType((rows.size // run,), first.dtype), element)


def _distances(shape: Sequence[int], steps: Sequence[int]) -> np.ndarray:
    return np.tensordot(np.array(steps, np.int64), np.indices(shape), 1)


def _count_lines(lanes: int, rows: np.ndarray, addresses: np.ndarray, slope: int) -> int:
    """Estimates the cache lines that a warp's load touches."""
    teams = max(WARP // lanes, 1)
    of_team = len({*zip(rows[:WARP].tolist(), (addresses // LINE_BYTES).tolist(), strict=False)})
    return of_team * max(min(teams, ceil_divide(teams * slope, LINE_BYTES)), 1)


def _by_windows(
    team: Team, result: ArrayType, first: Value, table: int, places: np.ndarray
) -> Value:
    """A CPU transposes the elements that share a `first`, which is quicker than gathering them."""
    rows = np.broadcast_to(numbered(first.shape), result.shape)
    windows, order, count = [], np.empty_like(rows), 0
    for row in range(first.table.size):
        own, which = np.unique(places[rows == row], return_inverse=True)
        windows.append(window := team.allocate(ArrayType(own.shape, result.dtype)))
        at = team.read(first, team.everywhere(row))
        team.code.fetch_window(window.buffer, at, table, own.tolist())
        order[rows == row], count = count + which, count + own.size
    return joined(team, windows).moved(lambda flat: flat[order])
