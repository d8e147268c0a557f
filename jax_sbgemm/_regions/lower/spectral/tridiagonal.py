"""Reduces a Hermitian matrix to a real tridiagonal one, Q^H A Q, and multiplies by that Q."""

from collections.abc import Sequence

from jax_sbgemm._ir import dtypes
from jax_sbgemm._regions.lower.spectral import ql
from jax_sbgemm._regions.lower.spectral.private import Private
from jax_sbgemm._regions.lower.spectral.reflectors import (
    Masks,
    for_columns,
    groups_of_columns,
    reflector,
)
from jax_sbgemm._regions.lower.spectral.subteam import Rows, Step, Subteam, mirrored, parts, times
from jax_sbgemm._regions.scalar.code import INDEX, Buffer, Scalar, count_words

_MOST_INSTRUCTIONS = 2400  # To make the reflectors and to apply them.


class Reduction:
    """A matrix that is not wanted leaves `room` as it is, and the diagonal of `band`.

    Each reflector is an entry in `room`, with tau in the place of its first row, which is 0. The
    band holds the matrix backwards, as QL takes fewer sweeps from the end with the smaller entries.
    """

    def __init__(
        self, lanes: Subteam, n: int, band: Private, room: Buffer, is_wanted: Scalar
    ) -> None:
        self._lanes, self._n, self._band, self._is_wanted = lanes, n, band, is_wanted
        self._lines = lanes.rows(n)
        self._reflectors = Private(lanes, n - 1, len(self._lines), lanes.dtype, over=room)
        self._groups = groups_of_columns(n - 1, self._length, _MOST_INSTRUCTIONS)

    def reduce(self, rows: Rows) -> None:
        lanes, n = self._lanes, self._n
        rows = for_columns(lanes, self._groups, rows, self._reflect)
        for j in range(n):
            diagonal = lanes.take(parts(rows[j // lanes.lanes][j])[0], j % lanes.lanes)
            self._band.store(n - 1 - j, ql.DIAGONAL, diagonal, self._is_wanted)

    def times(self, columns: Rows) -> Rows:
        """Multiplies Q by whole columns, so that no sum passes between lanes."""
        self._lanes.team.barrier()
        return for_columns(self._lanes, self._groups, columns, self._apply, reverse=True)

    def _length(self, k: int) -> int:
        """Estimates a step's instructions. A thread updates only one triangle."""
        lanes, count = self._lanes, len(self._lines)
        fmas = (2 + (lanes.lanes > 1)) * (count - (k + 1) // lanes.lanes) + 2 * count
        shuffles = 2 * count_words(lanes.dtype) * (lanes.lanes > 1)
        return (self._n - k - 1) * (fmas * (4 if dtypes.is_complex(lanes.dtype) else 1) + shuffles)

    def _reflect(self, step: Step, state: Rows) -> Rows:
        """Clears the step's column from both sides. The state's rows start at column k."""
        lanes, k, head = self._lanes, step.first, step._replace(first=step.first + 1)
        done = head.first // lanes.lanes
        rows = mirrored(state[k:])[1:] if lanes.lanes == 1 else state[done:]
        # Adding 0 drops a zero's sign, which waiting for a graded neighbour may have changed.
        column = (each + lanes.zero for each in lanes.column_of_all(rows, step))
        x = [self._is_wanted.select(each, lanes.zero) for each in column]
        masks = [Masks.of(i, head) for i in self._lines[done:]]
        tau, beta, v = reflector(lanes, x, masks, head.number())
        steps_left = step.shift and lanes.code.constant(step.steps - 1, INDEX) - step.shift
        self._band.store(
            self._n - k - 1 - step.steps, ql.BESIDE, beta, lanes.team.always, steps_left
        )
        first = tau if done else lanes.team.per_lane(lanes.lane == 0).select(tau, v[0])
        for part, each in (dict(enumerate(v, done)) | {0: first}).items():
            self._reflectors.store(k, part, each, self._is_wanted, step.shift)
        if tau.constant == 0:
            return state

        def whole(own: list[Scalar]) -> list[Scalar]:
            """Returns all lanes' entries after the kth, conjugated."""
            entries = lanes.from_dealt([lanes.zero] * done + own, range(k + 1, self._n))
            return [each.conjugated() for each in entries]

        # H^H A H = A - v w^H - w v^H, where p = tau A v and w = p - tau (p^H v) v / 2.
        all_v = whole(v)
        p = [times(tau, lanes.dot(all_v, row[1:])) for row in rows]
        half = tau * lanes.total(lanes.dot(p, v)) * lanes.number(0.5)
        w = [y.minus_product(half, z) for y, z in zip(p, v, strict=True)]
        rows = [_less(row, y, all_v) for row, y in zip(rows, w, strict=True)]
        all_w = whole(w)
        return state[:done] + [_less(row, y, all_w) for row, y in zip(rows, v, strict=True)]

    def _apply(self, step: Step, columns: Rows) -> Rows:
        lanes = self._lanes
        places = (divmod(i, lanes.lanes) for i in (0, *range(step.first + 1, self._n)))
        tau, *v = (self._reflectors.load(step.first, nth, step.shift, x) for nth, x in places)
        if not step.shift:
            v[0] = lanes.one
        return [_less(each, times(tau, lanes.dot(v, each[1:])), v) for each in columns]


def _less(row: list[Scalar], factor: Scalar, others: Sequence[Scalar]) -> list[Scalar]:
    """Changes all entries but the first."""
    return [row[0], *(x.minus_product(factor, y) for x, y in zip(row[1:], others, strict=True))]
