"""Triangular solves. Lanes share out the right-hand sides, and keep their rows in registers."""

import math
import operator

import numpy as np

from jax_sbgemm._ir import ArrayType, dtypes
from jax_sbgemm._kernels.common.hardware import WARP
from jax_sbgemm._regions.ir import CHUNK_BYTES, Op
from jax_sbgemm._regions.lower import looped_solve, shifted
from jax_sbgemm._regions.lower.division import Divisor
from jax_sbgemm._regions.lower.shifted import Shifts
from jax_sbgemm._regions.lower.team import Share, Team, Value, computed, numbered
from jax_sbgemm._regions.scalar.code import INDEX, Scalar

Rows = list[list[Scalar]]  # A lane's rows, by right-hand side.


# In the body of a loop, whose first loads a warp has to wait for.
_FEWEST_FMAS = 64
_FEWEST_LOOPED_SIDES = 3  # With fewer, each term of a CPU's loop would wait for the last.


def lower_triangular_solve(
    team: Team,
    _: Op,
    a: Value,
    b: Value,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> Value:
    """Every case is forward substitution, once rows are transposed or reversed to make it so."""
    is_transposed = transpose_a == left_side
    order = slice(None, None, 1 if lower != is_transposed else -1)

    def oriented(table: np.ndarray, transposed: bool) -> np.ndarray:
        matrices = table.reshape(-1, *table.shape[-2:])
        return (matrices.swapaxes(1, 2) if transposed else matrices)[:, order]

    a = team.materialized(a).moved(lambda table: oriented(table, is_transposed)[..., order])
    places = oriented(numbered(b.shape), not left_side)
    n, sides = places.shape[1:]
    is_wide = n > 1 and sides >= _FEWEST_LOOPED_SIDES
    if is_wide and team.eliminates_in_loops(places.size * n / 2, b.dtype):
        oriented_b = b.moved(lambda table: table.ravel()[places])
        x = looped_solve.solve(team, a, oriented_b, conjugate_a, not unit_diagonal)
        return x.placed(places, b.shape)
    divisors = [] if unit_diagonal else _divisors_of_diagonal(team, a, conjugate_a)
    x = team.allocate(b.type)
    for nth, place in enumerate(places):
        own = [each.moved(operator.itemgetter(nth)) for each in (a, *divisors)]
        _Substitution(team, own[0], conjugate_a, own[1:], x, place).run(b)
    team.barrier()
    return x


class _Substitution:
    """Solves with one lower triangle. `place` numbers b and x, by row and right-hand side."""

    def __init__(
        self,
        team: Team,
        a: Value,
        conjugate: bool,
        divisors: list[Value],
        x: Value,
        place: np.ndarray,
    ) -> None:
        self._team, self._a, self._conjugate, self._divisors = team, a, conjugate, divisors
        self._x, self._place, self._oriented_x = x, place, x.moved(lambda _: place)
        # Lanes that are left over from the right-hand sides share out the rows too, but only
        # within a warp. So here the lanes of two warps are numbered in turn.
        self._warps, lane = max(team.lanes // WARP, 1), np.arange(team.lanes, dtype=INDEX)
        self._number, sides = lane % WARP * self._warps + lane // WARP, place.shape[1]
        self._column_lanes = min(team.lanes, max(1 << (sides - 1).bit_length(), self._warps))
        self._row_lanes = team.lanes // self._column_lanes
        shares = team.columns(sides, self._column_lanes, x.dtype)
        self._columns = [each.of_lanes(self._number) for each in shares]

    def run(self, b: Value) -> None:
        # A thread that keeps all in registers cannot update them in place at run time.
        if self._team.is_compact and not self._team.keeps_all and (size := self._block_size()):
            self._in_loops(b, size)
        else:
            self._first_rows(b, len(self._place))

    def _first_rows(self, b: Value, count: int) -> None:
        team, lines = self._team, self._lines(0, count)
        rows = [[team.read(b, self._place[i.at, j.at]) for j in self._columns] for i in lines]
        team.barrier()
        self._solve_diagonal(rows, range(count), None)

    def _in_loops(self, b: Value, size: int) -> None:
        """Solves a block of rows at a time, in place in x. Rows that fill no block come first."""
        team, (blocks, head) = self._team, divmod(len(self._place), size)
        self._a, width = shifted.evenly_spaced(team, self._a), len(self._columns)
        lines, rest = self._lines(head, size), self._place[head:]
        shares = team.share_out(ArrayType(rest.shape, b.dtype))
        scalars = [team.read(b, rest.reshape(-1)[each.at]) for each in shares]
        if head:
            self._first_rows(b, head)
        else:
            team.barrier()
        for share, scalar in zip(shares, scalars, strict=True):
            team.write(self._x, rest.reshape(-1)[share.at], scalar, team.per_lane(share.owned))

        def load(rows: np.ndarray, shift: Scalar | None) -> list[Scalar]:
            return [
                shifted.load(team, self._oriented_x, (rows, j.at), (shift, None))
                for j in self._columns
            ]

        def eliminated(flat: list[Scalar], ks: range, shifts: Shifts) -> list[Scalar]:
            solved = {k: load(team.everywhere(k), shifts[1]) for k in ks}
            rows = zip(lines, _parted(flat, width), strict=True)
            return [x for i, row in rows for x in self._eliminated(row, i, solved, shifts)]

        def block(counter: Scalar, _: list[Scalar]) -> list[Scalar]:
            def earlier(nth: Scalar, flat: list[Scalar]) -> list[Scalar]:
                return eliminated(flat, range(head, head + size), (down, nth * step))

            down = counter * (step := team.code.constant(size, INDEX))
            team.barrier()
            flat = eliminated(
                [x for i in lines for x in load(i.at, down)], range(head), (down, None)
            )
            flat = team.loop(counter, flat, earlier, mean=(blocks - 1) / 2)
            team.barrier()
            self._solve_diagonal(_parted(flat, width), range(head, head + size), down)
            return []

        team.loop(blocks, [], block)

    def _block_size(self) -> int:
        """Returns the size that gives the shortest code, or 0 if none is worth a loop."""
        n, dtype = len(self._place), self._x.dtype
        unit = math.lcm(CHUNK_BYTES // dtype.itemsize, self._row_lanes)
        fmas = len(self._columns) * (4 if dtypes.is_complex(dtype) else 1) / self._row_lanes
        sizes = (x for x in range(unit, n // 3 + 1, unit) if x * x * fmas >= _FEWEST_FMAS)
        return min(sizes, key=lambda x: 2 * x * x + (x + n % x) ** 2, default=0)

    def _lines(self, first: int, count: int) -> list[Share]:
        shares = (x.of_lanes(self._number) for x in self._team.rows(count, self._row_lanes))
        return [Share(first + each.at, each.owned) for each in shares]

    def _solve_diagonal(self, rows: Rows, own: range, shift: Scalar | None) -> None:
        """The columns of `a` before these rows' own are eliminated already."""
        lines, shifts = self._lines(own.start, len(own)), (shift, shift)
        # A few columns at a time, so that one load brings them all.
        count = CHUNK_BYTES // self._x.dtype.itemsize if self._row_lanes == 1 else 1
        for first in range(0, len(own), count):
            solved: dict[int, list[Scalar]] = {}
            for nth in range(first, last := min(first + count, len(own))):
                slot, owner = divmod(nth, self._row_lanes)
                row = self._eliminated(rows[slot], lines[slot], solved, shifts)
                solved[own[nth]] = self._finished(row, own[nth], owner, shift)
            for slot in range(last // self._row_lanes, len(lines)):
                rows[slot] = self._eliminated(rows[slot], lines[slot], solved, shifts)

    def _eliminated(
        self, row: list[Scalar], line: Share, solved: dict[int, list[Scalar]], shifts: Shifts
    ) -> list[Scalar]:
        for k, known in solved.items():
            entry = shifted.read(self._team, self._a, (line.at, k), shifts).conjugated(
                self._conjugate
            )
            row = [x.minus_product(entry, y) for x, y in zip(row, known, strict=True)]
        return row

    def _finished(
        self, row: list[Scalar], k: int, owner: int, shift: Scalar | None
    ) -> list[Scalar]:
        """Stores row k of x, and returns it to all lanes."""
        team, number, column_lanes = self._team, self._number, self._column_lanes
        if self._divisors:
            parts = (
                shifted.read(team, each, (team.everywhere(k),), (shift,)) for each in self._divisors
            )
            row = [*map(Divisor(*parts).divide, row)]
        if self._row_lanes > 1:
            source = team.per_lane((owner * column_lanes + number % column_lanes) // self._warps)
            row = [team.code.shuffle(x, team.lanes // self._warps, source) for x in row]
        offset = shifted.offset(self._oriented_x, (shift, None))
        for j, each in zip(self._columns, row, strict=True):
            when = team.per_lane((number < column_lanes) & j.owned)
            team.write(self._x, self._place[k, j.at], each, when, offset)
        return row


def _parted(flat: list[Scalar], width: int) -> Rows:
    return [flat[first : first + width] for first in range(0, len(flat), width)]


def _divisors_of_diagonal(team: Team, a: Value, conjugate: bool) -> list[Value]:
    """Returns a value for each field of `Divisor`."""
    diagonal = a.moved(lambda table: table.diagonal(axis1=1, axis2=2))

    def divisor(at: np.ndarray) -> Divisor:
        return Divisor.of(team.read(diagonal, at).conjugated(conjugate))

    real = np.finfo(a.dtype).dtype
    fields = [ArrayType(diagonal.shape, each) for each in (a.dtype, real, real)]
    if team.lanes == 1 and not team.is_compact:  # No other lane needs them.
        return [computed(x, lambda at, nth=nth: divisor(at)[nth]) for nth, x in enumerate(fields)]  # type: ignore[misc]
    shares = team.share_out(diagonal.type)
    parts = zip(*(divisor(each.at) for each in shares), strict=True)
    return [team.stored(x, shares, part) for x, part in zip(fields, parts, strict=True)]
