"""LU with partial pivoting. A lane keeps its rows in registers."""

import functools
import itertools

import numpy as np

from jax_sbgemm._kernels.common.hardware import WARP
from jax_sbgemm._regions.ir import Op
from jax_sbgemm._regions.lower import looped_lu
from jax_sbgemm._regions.lower.pivots import Swap, find_pivot, multiplier, swap_rows
from jax_sbgemm._regions.lower.team import SHORTEST_LOOPED_SIDE, Team, Value
from jax_sbgemm._regions.scalar.code import BOOL, INDEX, Scalar
from jax_sbgemm._regions.scalar.opcodes import Opcode

Rows = list[list[Scalar]]

# Written out, a larger matrix's columns would overflow the instruction cache.
_LONGEST_UNROLLED_SIDE = 32
# A loop's steps are all as wide as its first, so more columns to a loop waste more FMAs.
_COLUMNS_OF_A_LOOP = 4
# Of the pivot's row. More take more registers, and with fewer the compiler selects for a branch.
_COLUMNS_AT_ONCE = 8
# With fewer, the rows' way through shared memory costs more than it saves.
_FEWEST_LANES_TO_REDISTRIBUTE = 16


def lower_lu(team: Team, op: Op, a: Value) -> list[Value]:
    m, n = a.shape[-2:]
    if min(m, n) > 1 and team.eliminates_in_loops(a.table.size * min(m, n) / 3, a.dtype):
        return looped_lu.factor(team, a)
    results = [team.allocate(each.type) for each in op.results]
    longest = SHORTEST_LOOPED_SIDE - 1 if team.is_compact else _LONGEST_UNROLLED_SIDE
    is_unrolled = team.lanes <= WARP and max(m, n) <= longest
    factor = _unrolled if is_unrolled else _in_loops
    if team.lanes == 1 and (is_unrolled or team.vector_registers):
        factor = _by_trading_rows
    for nth in range(a.table.size // (m * n)):
        lines, positions = _distributed(team, 0, m)
        rows = [[team.read(a, (nth * m + i) * n + j) for j in range(n)] for i in lines]
        factor(team, _Factors(team, results, nth), rows, positions)
    team.barrier()
    return results


def _distributed(team: Team, first: int, m: int) -> tuple[list[np.ndarray], list[Scalar]]:
    """Distributes the rows from `first` on. A lane without one gets a position past the end."""
    shares = team.rows(m - first, team.lanes)
    positions = (np.where(each.owned, first + each.at, m).astype(INDEX) for each in shares)
    return [first + each.at for each in shares], [*map(team.per_lane, positions)]


class _Factors:
    """One matrix's factors in shared memory, addressed by positions known only at run time."""

    def __init__(self, team: Team, results: list[Value], nth: int) -> None:
        self._team, self._nth = team, nth
        self._matrices, self._pivots, self._permutation = results
        self.m, self.n = self._matrices.shape[-2:]
        self._first = nth * self.m * self.n
        pitch = np.diff(self._matrices.buffer.address(np.array([0, self.n])))[0]
        self.pitch = team.code.constant(pitch, INDEX)

    def load(self, at: np.ndarray, shift: Scalar | None = None) -> Scalar:
        buffer = self._matrices.buffer
        return self._team.load(buffer, buffer.address(self._first + at), shift)

    def store(self, at: np.ndarray, shift: Scalar, entry: Scalar, when: Scalar) -> None:
        self._team.write(self._matrices, self._first + at, entry, when, shift)

    def store_rows(self, rows: Rows, positions: list[Scalar], first: int) -> None:
        """Their columns from `first` on, if their positions are too."""
        for row, position in zip(rows, positions, strict=True):
            is_there, shift = self.is_among(position, first), position * self.pitch
            for k, entry in enumerate(row, first):
                self.store(self._team.everywhere(k), shift, entry, is_there)

    def store_own_row(self, i: int, row: list[Scalar], origin: Scalar) -> None:
        team = self._team
        for k, entry in enumerate(row, self._first + i * self.n):
            team.write(self._matrices, team.everywhere(k), entry, team.always)
        team.write(self._permutation, team.everywhere(self._nth * self.m + i), origin, team.always)

    def store_pivot(self, j: int, chosen: Scalar, shift: Scalar | None = None) -> None:
        team, at = self._team, self._team.everywhere(self._nth * min(self.m, self.n) + j)
        team.write(self._pivots, at, chosen, team.per_lane(np.arange(team.lanes) == 0), shift)

    def load_origin(self, positions: np.ndarray) -> Scalar:
        buffer = self._permutation.buffer
        return self._team.load(buffer, buffer.address(self._nth * self.m + positions))

    def store_origins(self, origins: list[Scalar], positions: list[Scalar]) -> None:
        at = self._team.everywhere(self._nth * self.m)
        for origin, position in zip(origins, positions, strict=True):
            self._team.write(self._permutation, at, origin, self.is_among(position, 0), position)

    def is_among(self, position: Scalar, first: int) -> Scalar:
        """Says whether the position is that of a row from `first` on."""
        if first == 0 and self._team.lanes == 1:
            return self._team.always
        return self._team.code.apply(Opcode.IS_BETWEEN, BOOL, position, immediates=(first, self.m))


def _redistributed(
    team: Team,
    factors: _Factors,
    rows: Rows,
    positions: list[Scalar],
    origins: list[Scalar],
    first: int,
) -> tuple[Rows, list[Scalar], list[Scalar]]:
    """Redistributes the rows from `first` on, so that a lane has fewer."""
    columns = range(factors.n - len(rows[0]), factors.n)
    team.barrier()
    factors.store_rows(rows, positions, columns.start)
    factors.store_origins(origins, positions)
    team.barrier()
    lines, positions = _distributed(team, first, factors.m)
    rows = [[factors.load(i * factors.n + k) for k in columns] for i in lines]
    return rows, positions, [*map(factors.load_origin, lines)]


def _by_trading_rows(team: Team, factors: _Factors, rows: Rows, positions: list[Scalar]) -> None:
    """A thread swaps rows in its registers, so that it knows which are done when compiling."""
    m, n, pivots = factors.m, factors.n, positions[: min(factors.m, factors.n)]
    rows = [[*row, origin] for row, origin in zip(rows, positions, strict=True)]
    for j in range(min(n, m - 1)):
        pivots[j] = find_pivot(team, [row[j] for row in rows[j:]], positions[j:], positions[j], m)
        for i in range(j + 1, m):
            trade = pivots[j].equals(i).select
            rows[j], rows[i] = [*map(trade, rows[i], rows[j])], [*map(trade, rows[j], rows[i])]
        for row in rows[j + 1 :]:
            row[j] = multiplier(row[j], rows[j][j])
            row[j + 1 : n] = (row[k].minus_product(row[j], rows[j][k]) for k in range(j + 1, n))
    team.barrier()
    for j, chosen in enumerate(pivots):
        factors.store_pivot(j, chosen)
    for i, row in enumerate(rows):
        factors.store_own_row(i, row[:n], row[n])


def _unrolled(team: Team, factors: _Factors, rows: Rows, positions: list[Scalar]) -> None:
    """The pivot's row goes round by shuffles, and everything is stored at the end."""
    code, m, n, pivots, origins = team.code, factors.m, factors.n, [], positions
    for j in range(min(n, m - 1)):
        if m - j <= (len(rows) - 1) * team.lanes and team.lanes >= _FEWEST_LANES_TO_REDISTRIBUTE:
            rows, positions, origins = _redistributed(team, factors, rows, positions, origins, j)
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
    factors.store_rows(rows, positions, 0)
    factors.store_origins(origins, positions)


def _from_pivot(team: Team, rows: Rows, swap: Swap, column: int) -> Scalar:
    own, code = rows[0][column], team.code
    for row, is_pivot in zip(rows[1:], swap.are_pivots[1:], strict=True):
        own = is_pivot.select(row[column], own)
    has_it = functools.reduce(Scalar.__or__, swap.are_pivots)
    lane = code.apply(Opcode.FIRST_LANE, INDEX, has_it, immediates=(team.lanes,))
    return code.shuffle(own, team.lanes, lane)


def _in_loops(team: Team, factors: _Factors, rows: Rows, positions: list[Scalar]) -> None:
    """Each step moves the rows one register to the left, so that the next runs the same code."""
    m, n, origins = factors.m, factors.n, positions
    for first in range(0, min(m, n), _COLUMNS_OF_A_LOOP):
        if m - first <= (len(rows) - 1) * team.lanes:
            rows, positions, origins = _redistributed(
                team, factors, rows, positions, origins, first
            )
        steps, count = min(_COLUMNS_OF_A_LOOP, min(m, n) - first), len(rows)
        body = functools.partial(_step, team, factors, first, count)
        positions, rows = _parted(team.loop(steps, positions + _by_column(rows), body), count)
        rows = [row[:-steps] for row in rows]
    factors.store_origins(origins, positions)


def _by_column(rows: Rows) -> list[Scalar]:
    return [each for column in zip(*rows, strict=True) for each in column]


def _parted(carried: list[Scalar], count: int) -> tuple[list[Scalar], Rows]:
    """Splits a loop's carry into `count` positions and the rows."""
    return carried[:count], [carried[count + nth :: count] for nth in range(count)]


def _step(
    team: Team, factors: _Factors, first: int, count: int, counter: Scalar, carried: list[Scalar]
) -> list[Scalar]:
    """Stores a row of U and a column of L. What a row holds after its turn as pivot is not used."""
    positions, rows = _parted(carried, count)
    j = counter + team.code.constant(first, INDEX)
    line = team.vector(len(rows[0]), rows[0][0].dtype)
    team.barrier()
    swap = swap_rows(team, [row[0] for row in rows], positions, j, factors.m)
    for row, is_pivot in zip(rows, swap.are_pivots, strict=True):
        for k, each in enumerate(row):
            team.write(line, team.everywhere(k), each, is_pivot)
    _store_pivot_row(team, factors, line, j, swap.chosen)
    factors.store_pivot(first, swap.chosen, counter)
    multipliers = [multiplier(row[0], team.read(line, team.everywhere(0))) for row in rows]
    for each, position, is_below in zip(multipliers, swap.positions, swap.are_below, strict=True):
        is_row = is_below & factors.is_among(position, first)
        factors.store(team.everywhere(0), position * factors.pitch + j, each, is_row)
    updated = [
        row[k].minus_product(each, team.read(line, team.everywhere(k)))
        for k in range(1, len(rows[0]))
        for row, each in zip(rows, multipliers, strict=True)
    ]
    return swap.positions + updated + carried[-count:]


def _store_pivot_row(team: Team, factors: _Factors, line: Value, j: Scalar, chosen: Scalar) -> None:
    """Left of column j, two rows of L trade places. The rest is in `line`, after a barrier."""
    shares, shifts = team.rows(factors.n, team.lanes), (j * factors.pitch, chosen * factors.pitch)
    entries = [[factors.load(each.at, shift) for shift in shifts] for each in shares]
    team.barrier()
    for share, (displaced, own) in zip(shares, entries, strict=True):
        column, is_owned = team.per_lane(share.at), team.per_lane(share.owned)
        is_left = column < j
        of_u = team.load(line.buffer, team.everywhere(0), is_left.select(j, column) - j)
        factors.store(share.at, shifts[1], displaced, is_owned & is_left)
        factors.store(share.at, shifts[0], is_left.select(own, of_u), is_owned)
