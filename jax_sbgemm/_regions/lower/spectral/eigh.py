"""A Hermitian matrix's eigenvalues and vectors.

Jacobi's two-sided method takes the smallest matrices, and the graded ones, whose small values it
finds to their own precision. The others go to tridiagonal.py. A lane keeps pairs of neighbouring
rows, with the diagonal apart. In a step it rotates all pairs of columns, and its pairs of rows.
"""

import functools

import numpy as np

from jax_sbgemm._ir import ArrayType
from jax_sbgemm._regions.ir import Op
from jax_sbgemm._regions.lower.elementwise import apply
from jax_sbgemm._regions.lower.spectral import jacobi, tridiagonal
from jax_sbgemm._regions.lower.spectral.private import Vectors, new_vectors
from jax_sbgemm._regions.lower.spectral.subteam import (
    Matrix,
    Rows,
    Subteam,
    fewest_lanes,
    larger,
    mirrored,
    parts,
    transposed,
)
from jax_sbgemm._regions.lower.splitting import over_lanes
from jax_sbgemm._regions.lower.team import Share, Team, Value, computed
from jax_sbgemm._regions.scalar.code import BOOL, Scalar, count_words

_LONGEST_SIDE_FOR_JACOBI = 5
# By an element's words. Larger ones spill so much that cuSOLVER is about as fast.
_LONGEST_SIDE = {1: 64, 2: 40, 4: 32}
_GRADING = 5  # A matrix is graded if its rows' sizes differ by more than this factor.


def count_lanes(a: ArrayType, *_: ArrayType) -> int:
    n = a.shape[-1]

    def elements(lanes: int) -> int:
        return min(2 * jacobi.count_own_pairs(n, lanes), n) * n

    return fewest_lanes(elements, a.dtype) if n <= _LONGEST_SIDE[count_words(a.dtype)] else 0


def lower_eigh(team: Team, op: Op, a: Value, *, lower: bool) -> list[Value]:
    lanes = Subteam(team, count_lanes(a.type), a.dtype)
    vectors, values = (team.allocate(each.type) for each in op.results)
    hermitian = _from_triangle(lanes, team.materialized(a), lower)
    results = Matrix.all_of(vectors), Matrix.all_of(values, rank=1)
    for matrix, *own in zip(Matrix.all_of(hermitian), *results, strict=True):
        _TwoSided(lanes, a.shape[-1]).run(matrix, *own)
    return [vectors, values]


def _from_triangle(lanes: Subteam, a: Value, lower: bool) -> Value:
    """The other triangle is never read."""
    n = a.shape[-1]

    def element(at: np.ndarray) -> Scalar:
        i, j = at // n % n, at % n
        is_mirrored = i < j if lower else i > j
        entry = lanes.team.read(a, np.where(is_mirrored, at + (j - i) * (n - 1), at))
        return lanes.team.per_lane(is_mirrored).select(entry.conjugated(), entry)

    return computed(a.type, element)


class _TwoSided:
    """Its state lists the diagonal entries of a lane's rows, those rows, and what V carries."""

    def __init__(self, lanes: Subteam, n: int) -> None:
        self._lanes, self._n, self._per_lane = lanes, n, lanes.team.per_lane
        self._count = count = 2 * jacobi.count_own_pairs(n, lanes.lanes)
        self._places = [divmod(j, count) for j in range(n)]
        rows = (lanes.lane * count + nth for nth in range(count))
        self._lines = [Share(np.minimum(each, n - 1), each < n) for each in rows]

    def run(self, a: Matrix, vectors: Matrix, values: Matrix) -> None:
        lanes, team, n = self._lanes, self._lanes.team, self._n
        diagonal = [parts(team.read(a.value, a.places[i.at, i.at]))[0] for i in self._lines]
        rows = [
            [
                self._per_lane(i.at == j).select(lanes.zero, team.read(a.value, a.places[i.at, j]))
                for j in range(n)
            ]
            for i in self._lines
        ]
        sizes = [lanes.size([x, *row]) for x, row in zip(diagonal, rows, strict=True)][:n]
        factor, inverse = scaling = lanes.scaling(functools.reduce(Scalar.__add__, sizes))
        state = [[x * factor for x in row] for row in (diagonal, *rows)]
        is_small, usual = n <= _LONGEST_SIDE_FOR_JACOBI, jacobi.usual_sweeps(n, lanes.dtype)
        is_graded = team.always if is_small else self._is_graded(sizes)
        team.barrier()
        turns = new_vectors(lanes, n)
        state = [[is_graded], *state, *turns.first_carried]
        sweep = functools.partial(self._sweep, turns, is_graded)
        gave_up, (diagonal, *state) = jacobi.converged(lanes, state, sweep, usual * is_small)
        keys, rows, own = lanes.from_owners(diagonal, n), state[: self._count], state[self._count :]
        if is_small:
            own = turns.in_registers(own)
        else:
            rows = [
                [
                    self._per_lane(i.at == j).select(x.converted(lanes.dtype), y)
                    for j, y in enumerate(row)
                ]
                for i, x, row in zip(self._lines[:n], diagonal, self._mirrored(rows), strict=False)
            ]
            is_even = apply("not", BOOL, is_graded)
            has_failed, keys, own = tridiagonal.diagonalized(
                lanes, self._lines[:n], rows + own, turns, is_even
            )
            gave_up |= has_failed
        order = jacobi.ranks(lanes, keys, fault := jacobi.fault_of(lanes, gave_up, scaling))
        team.barrier()
        jacobi.store_sorted(lanes, values, [[each * inverse for each in keys]], order, fault)
        jacobi.store_sorted(lanes, vectors, own, order, fault)
        team.barrier()

    def _is_graded(self, sizes: list[Scalar]) -> Scalar:
        lanes = self._lanes
        largest = over_lanes(lanes.team, lanes.lanes, functools.reduce(larger, sizes), larger)
        are_small = (each * lanes.number(_GRADING) < largest for each in sizes)
        return lanes.any(functools.reduce(Scalar.__or__, are_small))

    def _sweep(self, turns: Vectors, is_wanted: Scalar, state: Rows) -> Rows:
        lanes, step = self._lanes, functools.partial(self._step, turns, is_wanted)
        state = jacobi.sweep(lanes, self._n, state[1:], step)
        keys, goes_on = lanes.from_owners(state[0], self._n), lanes.code.constant(False, BOOL)
        for i, x, row in zip(self._lines, state[0], state[1:], strict=False):
            for j in range(i.at[0] + 1 if lanes.lanes == 1 else 0, self._n):
                goes_on |= self._is_coupled(x, keys[j], row[j]) & self._per_lane(i.owned)
        return [[is_wanted & goes_on], *state]

    def _is_coupled(self, x: Scalar, y: Scalar, g: Scalar) -> Scalar:
        """Says whether g counts in [[x, g], [g*, y]]. Small x and y so keep their own digits."""
        lanes, limits = self._lanes, np.finfo(self._lanes.real)
        least, tolerance = lanes.number(64 * float(limits.tiny)), float(limits.eps / 2) ** 2
        return lanes.squares([g]) > least.plus_product(abs(x) * lanes.number(tolerance), abs(y))

    def _step(self, turns: Vectors, is_wanted: Scalar, state: Rows) -> Rows:
        lanes, n, diagonal, own = self._lanes, self._n, [*state[0]], []
        rows = self._mirrored(state[1 : 1 + self._count])
        for p in range(0, self._count, 2):
            x, y, g = diagonal[p], diagonal[p + 1], lanes.zero
            for j in range(p, n - 1, self._count):
                is_own = is_wanted & self._per_lane(lanes.lane == j // self._count)
                g = is_own.select(rows[p][j + 1], g)
                rows[p][j + 1] = is_own.select(lanes.zero, rows[p][j + 1])
                rows[p + 1][j] = is_own.select(lanes.zero, rows[p + 1][j])
            if g is not lanes.zero:
                t = jacobi.tangent(lanes, x, y, g, self._is_coupled(x, y, g))
                fall = parts(lanes.dot([t], [g]))[0]
                diagonal[p], diagonal[p + 1] = x - fall, y + fall
                own.append(jacobi.rotation(lanes, t))
        rotations = jacobi.from_owners(lanes, own, n)
        vectors = turns.changed_in_turn(
            state[1 + self._count :], lambda row: jacobi.moved_on(jacobi.rotated(row, rotations))
        )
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
