"""Jacobi's two-sided method, which finds a graded matrix's small values to their own precision.

A lane keeps pairs of neighbouring rows, with the diagonal apart. In a step it rotates all pairs of
columns, and its pairs of rows.
"""

from collections.abc import Callable

import numpy as np

from jax_sbgemm._regions.lower.spectral import jacobi
from jax_sbgemm._regions.lower.spectral.private import StoredRows
from jax_sbgemm._regions.lower.spectral.subteam import Rows, Subteam, mirrored, parts, transposed
from jax_sbgemm._regions.lower.team import Share
from jax_sbgemm._regions.scalar.code import BOOL, Scalar


class TwoSided:
    """Its state lists the diagonal entries of a lane's rows, those rows, and V unless it is stored.

    A matrix that is not wanted gets only identities for rotations.
    """

    def __init__(
        self,
        lanes: Subteam,
        n: int,
        entry: Callable[[np.ndarray, np.ndarray], Scalar],
        is_wanted: Scalar,
        stored: StoredRows | None = None,
    ) -> None:
        self._lanes, self._n, self._per_lane = lanes, n, lanes.team.per_lane
        self._is_wanted, self._stored = is_wanted, stored
        self._count = count = 2 * jacobi.count_own_pairs(n, lanes.lanes)
        self._places = [divmod(j, count) for j in range(n)]
        rows = (lanes.lane * count + nth for nth in range(count))
        self._lines = [Share(np.minimum(each, n - 1), each < n) for each in rows]
        columns = [*map(lanes.team.everywhere, range(n))]
        self._first = [[parts(entry(i.at, i.at))[0] for i in self._lines]] + [
            [self._per_lane(i.at == j).select(lanes.zero, entry(i.at, j)) for j in columns]
            for i in self._lines
        ]

    def run(self) -> tuple[Scalar, list[Scalar], Rows]:
        """Returns whether it gave up, all the values, and a lane's rows of V if not stored."""
        lanes, n, vectors = self._lanes, self._n, self._lanes.identity(self._n, self._n)
        if self._stored:
            self._stored.store(vectors, self._is_wanted)
        state = [[self._is_wanted], *self._first, *(() if self._stored else vectors)]
        usual = jacobi.usual_sweeps(n, lanes.dtype)
        gave_up, (diagonal, *state) = jacobi.converged(lanes, state, self._sweep, usual)
        return gave_up, lanes.from_owners(diagonal, n), state[self._count :]

    def _sweep(self, state: Rows) -> Rows:
        lanes, state = self._lanes, jacobi.sweep(self._lanes, self._n, state[1:], self._step)
        keys, goes_on = lanes.from_owners(state[0], self._n), lanes.code.constant(False, BOOL)
        for i, x, row in zip(self._lines, state[0], state[1:], strict=False):
            for j in range(i.at[0] + 1 if lanes.lanes == 1 else 0, self._n):
                goes_on |= self._is_coupled(x, keys[j], row[j]) & self._per_lane(i.owned)
        return [[self._is_wanted & goes_on], *state]

    def _is_coupled(self, x: Scalar, y: Scalar, g: Scalar) -> Scalar:
        """Says whether g counts in [[x, g], [g*, y]]. Small x and y so keep their own digits."""
        lanes, limits = self._lanes, np.finfo(self._lanes.real)
        least, tolerance = lanes.number(64 * float(limits.tiny)), float(limits.eps / 2) ** 2
        return lanes.squares([g]) > least.plus_product(abs(x) * lanes.number(tolerance), abs(y))

    def _step(self, state: Rows) -> Rows:
        lanes, n, diagonal, own = self._lanes, self._n, [*state[0]], []
        rows = self._mirrored(state[1 : 1 + self._count])
        for p in range(0, self._count, 2):
            x, y, g = diagonal[p], diagonal[p + 1], lanes.zero
            for j in range(p, n - 1, self._count):
                is_own = self._is_wanted & self._per_lane(lanes.lane == j // self._count)
                g = is_own.select(rows[p][j + 1], g)
                rows[p][j + 1] = is_own.select(lanes.zero, rows[p][j + 1])
                rows[p + 1][j] = is_own.select(lanes.zero, rows[p + 1][j])
            if g is not lanes.zero:
                t = jacobi.tangent(lanes, x, y, g, self._is_coupled(x, y, g))
                fall = parts(lanes.dot([t], [g]))[0]
                diagonal[p], diagonal[p + 1] = x - fall, y + fall
                own.append(jacobi.rotation(lanes, t))
        rotations = jacobi.from_owners(lanes, own, n)

        def turned(row: list[Scalar]) -> list[Scalar]:
            return jacobi.moved_on(jacobi.rotated(row, rotations))

        if self._stored:
            self._stored.change(turned)
        vectors = [*map(turned, state[1 + self._count :])]
        rows = [jacobi.rotated(row, rotations) for row in rows]
        for p, (cosine, sine) in zip(range(0, self._count, 2), own, strict=False):
            adjoint = jacobi.Rotation(cosine, sine.conjugated())
            rows[p : p + 2] = transposed(map(adjoint.turned, *rows[p : p + 2]))
        rows = [
            [x, *jacobi.moved_on(y)] for x, y in zip(diagonal, self._mirrored(rows), strict=True)
        ]
        rows = jacobi.moved_among_lanes(lanes, self._places, rows)
        return [[row[0] for row in rows], *(row[1:] for row in rows), *vectors]

    def _mirrored(self, rows: Rows) -> Rows:
        """Returns a copy. A thread's has only what follows from the upper triangle."""
        if self._lanes.lanes > 1:
            return [[*row] for row in rows]
        square = mirrored(rows[: self._n])
        for i, row in enumerate(square):
            row[i] = self._lanes.zero
        return square + rows[self._n :]
