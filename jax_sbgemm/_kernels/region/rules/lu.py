"""LU with partial pivoting. A lane keeps its rows in registers."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from jax_sbgemm._ir.region import Step
from jax_sbgemm._kernels.common.hardware import WARP
from jax_sbgemm._kernels.region.code import BOOL, INDEX, Scalar
from jax_sbgemm._kernels.region.rules.pivots import Swap, multiplier, swap_rows
from jax_sbgemm._kernels.region.team import Team, Value

Rows = list[list[Scalar]]

# Written out, a larger matrix's columns would overflow the instruction cache.
_LONGEST_UNROLLED_SIDE = 32
# A loop's steps are all as wide as its first, so more columns to a loop waste more FMAs.
_COLUMNS_OF_A_LOOP = 4
# Of the pivot's row. More take more registers, and with fewer the compiler selects for a branch.
_COLUMNS_AT_ONCE = 8


def _lu(team: Team, step: Step, a: Value) -> list[Value]:
    (m, n), lines = a.shape[-2:], team.rows(a.shape[-2], team.lanes)
    results = [*map(team.allocate, step.results)]
    is_unrolled = team.lanes <= WARP and max(m, n) <= _LONGEST_UNROLLED_SIDE
    for nth in range(a.table.size // (m * n)):
        rows = [[team.read(a, (nth * m + i.at) * n + j) for j in range(n)] for i in lines]
        # A lane that owns no row has one past the end.
        positions = [team.per_lane(np.where(i.owned, i.at, m).astype(INDEX)) for i in lines]
        own = _Factors(team, results, nth)
        positions = (_unrolled if is_unrolled else _in_loops)(team, own, rows, positions)
        for i, position in zip(lines, positions, strict=True):
            at, is_owned = team.everywhere(nth * m), team.per_lane(i.owned)
            team.write(results[2], at, team.per_lane(i.at), is_owned, position)
    team.barrier()
    return results


class _Factors:
    """Those of one matrix, in shared memory, by positions that are known only at run time."""

    def __init__(self, team: Team, results: list[Value], nth: int) -> None:
        self._team, self._nth, (self._matrices, self._pivots, _) = team, nth, results
        self.m, self.n = self._matrices.shape[-2:]
        self._first = nth * self.m * self.n
        pitch = np.diff(self._matrices.buffer.address(np.array([0, self.n])))[0]
        self.pitch = team.code.constant(pitch, INDEX)

    def load(self, columns: np.ndarray, shift: Scalar) -> Scalar:
        buffer = self._matrices.buffer
        return self._team.load(buffer, buffer.address(self._first + columns), shift)

    def store(self, columns: np.ndarray, shift: Scalar, entry: Scalar, when: Scalar) -> None:
        self._team.write(self._matrices, self._first + columns, entry, when, shift)

    def store_pivot(self, j: int, chosen: Scalar, shift: Scalar | None = None) -> None:
        team, at = self._team, self._team.everywhere(self._nth * min(self.m, self.n) + j)
        team.write(self._pivots, at, chosen, team.per_lane(np.arange(team.lanes) == 0), shift)


def _unrolled(team: Team, factors: _Factors, rows: Rows, positions: list[Scalar]) -> list[Scalar]:
    """The pivot's row goes round by shuffles. Returns the rows' last positions."""
    code, m, n, pivots = team.code, factors.m, factors.n, []
    for j in range(min(n, m - 1)):
        swap = swap_rows(team, [row[j] for row in rows], positions, code.constant(j, INDEX), m)
        pivot, pairs = _from_pivot(team, rows, swap, j), [*zip(rows, swap.are_below, strict=True)]
        for row, is_below in pairs:
            row[j] = is_below.select(multiplier(row[j], pivot), row[j])
        for first in range(j + 1, n, _COLUMNS_AT_ONCE):
            above = {
                k: _from_pivot(team, rows, swap, k) for k in range(first, n)[:_COLUMNS_AT_ONCE]
            }
            for (row, is_below), k in itertools.product(pairs, above):
                row[k] = row[k].minus_product_if(is_below, row[j], above[k])
        positions = swap.positions
        pivots.append(swap.chosen)
    team.barrier()
    for j, chosen in enumerate(pivots + [code.constant(m - 1, INDEX)] * (m <= n)):
        factors.store_pivot(j, chosen)
    for i, row, position in zip(team.rows(m, team.lanes), rows, positions, strict=True):
        for k, each in enumerate(row):
            factors.store(
                team.everywhere(k), position * factors.pitch, each, team.per_lane(i.owned)
            )
    return positions


def _from_pivot(team: Team, rows: Rows, swap: Swap, column: int) -> Scalar:
    own, code = rows[0][column], team.code
    for row, is_pivot in zip(rows[1:], swap.are_pivots[1:], strict=True):
        own = is_pivot.select(row[column], own)
    has_it = functools.reduce(lambda x, y: code.apply("{} || {}", BOOL, x, y), swap.are_pivots)
    lane = code.apply(f"op::first_lane<{team.lanes}>({{}})", INDEX, has_it, cost=4)
    return code.shuffle(own, team.lanes, lane) if team.lanes > 1 else own


def _in_loops(team: Team, factors: _Factors, rows: Rows, positions: list[Scalar]) -> list[Scalar]:
    """Each step moves the rows one register to the left, so that the next runs the same code.

    It stores a row of U and a column of L. What a row holds after its turn as pivot is not used.
    """
    code, count, dtype = team.code, len(rows), rows[0][0].dtype

    def step(first: int, counter: Scalar, carried: list[Scalar]) -> list[Scalar]:
        rows = [carried[count + nth :: count] for nth in range(count)]
        j, line = counter + code.constant(first, INDEX), team.vector(len(rows[0]), dtype)
        team.barrier()
        swap = swap_rows(team, [row[0] for row in rows], carried[:count], j, factors.m)
        for row, is_pivot in zip(rows, swap.are_pivots, strict=True):
            for k, each in enumerate(row):
                team.write(line, team.everywhere(k), each, is_pivot)
        _store_pivot_row(team, factors, line, j, swap.chosen)
        factors.store_pivot(first, swap.chosen, counter)
        pivot = team.read(line, team.everywhere(0))
        multipliers = [multiplier(row[0], pivot) for row in rows]
        for each, position, is_below in zip(
            multipliers, swap.positions, swap.are_below, strict=True
        ):
            is_row = is_below & code.apply(f"{{}} < {factors.m}", BOOL, position)
            factors.store(team.everywhere(0), position * factors.pitch + j, each, is_row)
        updated = [
            row[k].plus_product(each, team.read(line, team.everywhere(k)), negated=True)
            for k in range(1, len(rows[0]))
            for row, each in zip(rows, multipliers, strict=True)
        ]
        return swap.positions + updated + carried[-count:]

    carried = positions + [each for column in zip(*rows, strict=True) for each in column]
    for first in range(0, last := min(factors.m, factors.n), _COLUMNS_OF_A_LOOP):
        steps = min(_COLUMNS_OF_A_LOOP, last - first)
        carried = team.loop(steps, carried, functools.partial(step, first))[: -steps * count]
    return carried[:count]


def _store_pivot_row(team: Team, factors: _Factors, line: Value, j: Scalar, chosen: Scalar) -> None:
    """Left of column j, two rows of L trade places. The rest is in `line`, after a barrier."""
    shares, shifts = team.rows(factors.n, team.lanes), (j * factors.pitch, chosen * factors.pitch)
    entries = [[factors.load(each.at, shift) for shift in shifts] for each in shares]
    team.barrier()
    for share, (displaced, own) in zip(shares, entries, strict=True):
        column, is_owned = team.per_lane(share.at), team.per_lane(share.owned)
        is_left = team.code.apply("{} < {}", BOOL, column, j)
        of_u = team.load(line.buffer, team.everywhere(0), is_left.select(j, column) - j)
        factors.store(share.at, shifts[1], displaced, is_owned & is_left)
        factors.store(share.at, shifts[0], is_left.select(own, of_u), is_owned)


RULES: dict[str, Callable[..., Any]] = {"lu": _lu}
