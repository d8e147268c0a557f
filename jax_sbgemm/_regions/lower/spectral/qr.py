"""Householder's QR, with LAPACK's signs. A grid of lanes keeps the matrix in registers."""

import math
from collections.abc import Sequence

import numpy as np

from jax_sbgemm._ir import ArrayType, ceil_divide, dtypes, round_up
from jax_sbgemm._regions.ir import CHUNK_BYTES, Op
from jax_sbgemm._regions.lower.spectral.reflectors import (
    Masks,
    for_columns,
    groups_of_columns,
    reflector,
)
from jax_sbgemm._regions.lower.spectral.subteam import (
    MOST_WORDS,
    MOST_WORDS_IN_A_WARP,
    Matrix,
    Rows,
    Step,
    Subteam,
    fewest_lanes,
    transposed,
)
from jax_sbgemm._regions.lower.team import Share, Team, Value, numbered
from jax_sbgemm._regions.scalar.code import Scalar, count_words

_MOST_INSTRUCTIONS = 3600  # For R and Q together.
_MOST_IF_RARE = 1000
# Shared memory holds few large matrices. More lanes for each then hide their reflectors' waits.
_LONGEST_SMALL_SIDE, _MOST_WORDS_IF_LARGE = 16, 96
_INSTRUCTIONS_OF_A_ROW = 4  # To make its entry of a reflector.


def count_lanes(a: ArrayType, q: ArrayType, *_: ArrayType) -> int:
    m, n = a.shape[-2], max(a.shape[-1], q.shape[-1])

    def elements(lanes: int) -> int:
        return _count_elements(m, n, _lanes_down(m, n, a.dtype, lanes), lanes)

    most = _MOST_WORDS_IF_LARGE if min(m, n) > _LONGEST_SMALL_SIDE else MOST_WORDS
    return fewest_lanes(elements, a.dtype, min(a.shape[-2:]), most)


def lower_qr(team: Team, op: Op, a: Value) -> list[Value]:
    results = [team.allocate(each.type) for each in op.results]
    for matrices in zip(*map(Matrix.all_of, (a, *results)), strict=True):
        Householder(team, *matrices).run()
    return results


def _lanes_down(m: int, n: int, dtype: np.dtype, lanes: int) -> int:
    """With more, each has less of a reflector to make, but their sums take more shuffles."""

    def rank(down: int) -> tuple[bool, int]:
        words = _count_elements(m, n, down, lanes) * count_words(dtype)
        return words > MOST_WORDS_IN_A_WARP, _length(m, n + n, dtype, down, lanes // down)

    return min((lanes >> x for x in range(lanes.bit_length())), key=rank)


def _count_elements(m: int, n: int, down: int, lanes: int) -> int:
    """Counts a lane's, of the matrix and of a reflector."""
    return ceil_divide(m, down) * (ceil_divide(n, lanes // down) + 1)


def _length(m: int, n: int, dtype: np.dtype, down: int, across: int) -> int:
    """Estimates the instructions that make a reflector, and apply it to so many columns."""
    rows, words = ceil_divide(m, down), count_words(dtype)
    of_column = (8 if dtypes.is_complex(dtype) else 2) * rows + 2 * int(math.log2(down)) * words
    return (ceil_divide(n, across) + 2) * of_column + _INSTRUCTIONS_OF_A_ROW * rows * words


class Householder:
    """Without `r`, it gives the Q that goes with a positive diagonal.

    With `when`, which is taken to be rare, Q is left as it is unless that holds.
    """

    def __init__(
        self,
        team: Team,
        a: Matrix,
        q: Matrix,
        r: Matrix | None = None,
        fewest: int = 1,
        when: Scalar | None = None,
    ) -> None:
        (m, n), width, dtype = a.places.shape, q.places.shape[1], a.value.dtype
        total = max(count_lanes(ArrayType((m, n), dtype), ArrayType((m, width), dtype)), fewest)
        down = _lanes_down(m, max(n, width), dtype, total)
        self._lanes = lanes = Subteam(team, down, dtype, total // down)
        self._team, self._a, self._q, self._r, self._lines = team, a, q, r, lanes.rows(m)
        self._when = when or team.always
        self._vectors, self._taus = self._room_for_reflectors(m, min(m, n))
        self._groups = groups_of_columns(
            min(m, n),
            lambda k: _length(m - k, n + width - 2 * k, dtype, lanes.lanes, lanes.across),
            _MOST_INSTRUCTIONS if self._when is team.always else _MOST_IF_RARE,
        )

    def run(self) -> None:
        lanes, team, rows = self._lanes, self._team, self._lanes.read(self._a)
        team.barrier()
        state = [[lanes.number(1) for _ in rows[0]], *rows]
        diagonal, *rows = for_columns(lanes, self._groups, state, self._factor)
        q = lanes.identity(*self._q.places.shape)
        if self._r:
            lanes.write_all(self._r, self._upper(diagonal, rows), team.always)
        else:
            signs = [(x < lanes.number(0)).select(-lanes.one, lanes.one) for x in diagonal]
            q = [[*map(_times, row, signs), *row[len(signs) :]] for row in q]
        team.barrier()
        q = for_columns(lanes, self._groups, q, self._apply, reverse=True)
        team.barrier()
        lanes.write_all(self._q, q, self._when)
        team.barrier()

    def _room_for_reflectors(self, m: int, count: int) -> tuple[Matrix, Matrix]:
        """A lane's entries of each are neighbours, so that one access moves several."""
        lanes, own = self._lanes, len(self._lines)
        pitch = round_up(own * lanes.lanes + 1, CHUNK_BYTES // lanes.dtype.itemsize)
        room = self._team.allocate(ArrayType((count * pitch,), lanes.dtype))
        nth, lane = np.divmod(np.arange(m), lanes.lanes)
        places = numbered((count, pitch)).T
        return Matrix(room, places[lane * own + nth]), Matrix(room, places[-1:])

    def _factor(self, step: Step, state: Rows) -> Rows:
        """Makes a column's reflector. The state has R's diagonal, and then the rows."""
        lanes, done = self._lanes, step.first // self._lanes.lanes
        diagonal, lines, rows = state[0], self._lines[done:], state[1 + done :]
        x, first = lanes.column_of_all(rows, step), step.first // lanes.across
        masks = [Masks.of(i, step) for i in lines]
        own = [(a | b).select(y, lanes.zero) for y, (a, b) in zip(x, masks, strict=True)]
        factor, inverse = lanes.scaling(lanes.size(own))
        tau, beta, v = reflector(lanes, [each * factor for each in x], masks, step.number())
        for i, each in zip(lines, v, strict=True):
            lanes.write(self._vectors, i, step.first, each, step.shift)
        lanes.write(self._taus, lanes.first_row, step.first, tau, step.shift)
        numbers = [j.at for j in lanes.columns(self._a.places.shape[1])[first:]]
        diagonal = [
            step.is_at(j).select(beta * inverse, each)
            for j, each in zip(numbers, diagonal, strict=True)
        ]
        rows = _reflected(lanes, rows, v, tau.conjugated(), [*map(step.is_before, numbers)])
        return [diagonal, *state[1 : 1 + done], *rows]

    def _apply(self, step: Step, rows: Rows) -> Rows:
        """Multiplies by a column's reflector."""
        lanes, team, done = self._lanes, self._team, step.first // self._lanes.lanes
        v = [
            team.per_lane(i.owned).select(
                lanes.load(self._vectors, i.at, step.first, step.shift), lanes.zero
            )
            for i in self._lines[done:]
        ]
        tau = lanes.load(self._taus, lanes.first_row.at, step.first, step.shift)
        return rows[:done] + _reflected(lanes, rows[done:], v, tau, [team.always] * len(rows[0]))

    def _upper(self, diagonal: Sequence[Scalar], rows: Rows) -> Rows:
        lanes, per_lane = self._lanes, self._team.per_lane

        def entry(i: Share, j: Share, beta: Scalar, above: Scalar) -> Scalar:
            rest = per_lane(i.at < j.at).select(above, lanes.zero)
            return per_lane(i.at == j.at).select(beta.converted(lanes.dtype), rest)

        columns = lanes.columns(self._a.places.shape[1])
        return [
            [entry(i, *each) for each in zip(columns, diagonal, row, strict=True)]
            for i, row in zip(self._lines, rows, strict=True)
        ]


def _times(x: Scalar, y: Scalar) -> Scalar:
    return x if x.constant == 0 else x * y


def _reflected(
    lanes: Subteam, rows: Rows, v: Sequence[Scalar], tau: Scalar, wanted: Sequence[Scalar]
) -> Rows:
    """Multiplies the `wanted` columns by I - tau v v^H. NaN spares the others' finished rows."""

    def of_column(entries: Sequence[Scalar], is_wanted: Scalar) -> Sequence[Scalar]:
        if tau.constant == 0 or is_wanted.constant is False:
            return entries
        weight = is_wanted.select(tau * lanes.total(lanes.dot(v, entries)), lanes.zero)
        pairs = zip(entries, v, strict=True)
        return [x if own.constant == 0 else x.minus_product(own, weight) for x, own in pairs]

    return transposed(map(of_column, transposed(rows), wanted))
