"""A Hermitian matrix's eigenvalues and vectors.

Jacobi's two-sided method takes the smallest matrices, and the graded ones, whose small values it
finds to their own precision. The others go to tridiagonal.py. A lane keeps pairs of neighbouring
rows, with the diagonal apart. A step rotates the columns, transposes, and rotates them again.
"""

import functools

import numpy as np

from jax_sbgemm._ir import ArrayType, ceil_divide, round_up
from jax_sbgemm._regions.ir import CHUNK_BYTES, Op
from jax_sbgemm._regions.lower.elementwise import apply
from jax_sbgemm._regions.lower.spectral import jacobi, tridiagonal
from jax_sbgemm._regions.lower.spectral.subteam import Matrix, Rows, Subteam, fewest_lanes, parts
from jax_sbgemm._regions.lower.splitting import over_lanes
from jax_sbgemm._regions.lower.team import Share, Team, Value, computed
from jax_sbgemm._regions.scalar.code import BOOL, Scalar

_LONGEST_SIDE_FOR_JACOBI = 5
_GRADING = 5  # A matrix is graded if its rows' sizes differ by more than this factor.


def count_lanes(a: ArrayType, *_: ArrayType) -> int:
    n = a.shape[-1]

    def elements(lanes: int) -> int:
        # A thread keeps only one triangle.
        rows = ceil_divide(n, 2) if lanes == 1 else 2 * jacobi.count_own_pairs(n, lanes)
        return (rows + ceil_divide(n, lanes)) * n

    return fewest_lanes(elements, a.dtype)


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
    """Its state lists the diagonal entries of a lane's rows, those rows, and its rows of V."""

    def __init__(self, lanes: Subteam, n: int) -> None:
        self._lanes, self._n, self._per_lane = lanes, n, lanes.team.per_lane
        self._tolerance = float(np.finfo(lanes.real).eps) / 2
        self._count = count = 2 * jacobi.count_own_pairs(n, lanes.lanes)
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
        state = [[x * factor for x in row] for row in (diagonal, *rows)] + lanes.identity(n, n)
        is_small, usual = n <= _LONGEST_SIDE_FOR_JACOBI, jacobi.usual_sweeps(n, lanes.dtype)
        is_graded = team.always if is_small else self._is_graded(sizes)
        team.barrier()
        gave_up, (diagonal, *state) = jacobi.converged(
            lanes,
            [[is_graded], *state],
            functools.partial(self._sweep, is_graded),
            team.code.any_in_warp if lanes.lanes == 1 else team.code.any_in_block,
            usual if is_small else 0,
        )
        keys, rows, own = self._whole(diagonal), state[: self._count], state[self._count :]
        if not is_small:
            rows = [
                [
                    self._per_lane(i.at == j).select(x.converted(lanes.dtype), y)
                    for j, y in enumerate(row)
                ]
                for i, x, row in zip(self._lines[:n], diagonal, self._mirrored(rows), strict=False)
            ]
            is_even = apply("not", BOOL, is_graded)
            has_failed, keys, own = tridiagonal.diagonalized(
                lanes, self._lines[:n], rows, own, is_even
            )
            gave_up |= has_failed
        order, fault = jacobi.ranks(lanes, keys), jacobi.fault_of(lanes, gave_up, scaling)
        team.barrier()
        jacobi.store_sorted(lanes, values, [[each * inverse for each in keys]], order, fault)
        jacobi.store_sorted(lanes, vectors, own, order, fault)
        team.barrier()

    def _is_graded(self, sizes: list[Scalar]) -> Scalar:
        lanes, larger = self._lanes, functools.partial(apply, "max", self._lanes.real)
        largest = over_lanes(lanes.team, lanes.lanes, functools.reduce(larger, sizes), larger)
        are_small = (each * lanes.number(_GRADING) < largest for each in sizes)
        return lanes.any(functools.reduce(Scalar.__or__, are_small))

    def _sweep(self, is_wanted: Scalar, state: Rows) -> Rows:
        lanes = self._lanes
        state = jacobi.sweep(lanes, self._n, state[1:], functools.partial(self._step, is_wanted))
        keys, goes_on = self._whole(state[0]), lanes.code.constant(False, BOOL)
        for i, x, row in zip(self._lines, state[0], state[1:], strict=False):
            for j in range(i.at[0] + 1 if lanes.lanes == 1 else 0, self._n):
                is_coupled = jacobi.is_coupled(lanes, x, keys[j], row[j], self._tolerance)
                goes_on |= is_coupled & self._per_lane(i.owned)
        return [[is_wanted & goes_on], *state]

    def _step(self, is_wanted: Scalar, state: Rows) -> Rows:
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
                t = jacobi.tangent(
                    lanes, x, y, g, jacobi.is_coupled(lanes, x, y, g, self._tolerance)
                )
                fall = parts(lanes.dot([t], [g]))[0]
                diagonal[p], diagonal[p + 1] = x - fall, y + fall
                own.append(jacobi.rotation(lanes, t))
        rotations = jacobi.from_owners(lanes, own, n)
        vectors = jacobi.moved_on(jacobi.rotated(state[1 + self._count :], rotations))
        rows = jacobi.rotated(rows, rotations)
        if lanes.lanes > 1:
            diagonal, rows = self._transposed_and_moved_on(diagonal, rows)
            return [diagonal, *jacobi.moved_on(jacobi.rotated(rows, rotations)), *vectors]
        rows = [[x.conjugated() for x in each] for each in zip(*rows[:n], strict=True)]
        rows, order = self._mirrored(jacobi.rotated(rows, rotations)), [*jacobi.sources(n)]
        order += order[-1:] * (n % 2)
        return [[diagonal[i] for i in order], *jacobi.moved_on([rows[i] for i in order]), *vectors]

    def _mirrored(self, rows: Rows) -> Rows:
        """Returns a copy. A thread's has only what follows from the upper triangle."""
        if self._lanes.lanes > 1:
            return [[*row] for row in rows]
        zero = self._lanes.zero
        return [
            [*(x[i].conjugated() for x in rows[:i]), zero, *row[i + 1 :]] if i < self._n else row
            for i, row in enumerate(rows)
        ]

    def _transposed_and_moved_on(
        self, diagonal: list[Scalar], rows: Rows
    ) -> tuple[list[Scalar], Rows]:
        lanes, team, n = self._lanes, self._lanes.team, self._n
        width = round_up(n, CHUNK_BYTES // lanes.dtype.itemsize)
        (matrix,) = Matrix.all_of(team.allocate(ArrayType((n, width), lanes.dtype)))
        (vector,) = Matrix.all_of(team.vector(n, lanes.real), rank=1)
        team.barrier()
        for j in range(n):
            for i, row in zip(self._lines, rows, strict=True):
                lanes.write(matrix.transposed(), i, j, row[j].conjugated())
        for i, each in zip(self._lines, diagonal, strict=True):
            lanes.write(vector.transposed(), i, 0, each)
        team.barrier()
        lines = [jacobi.sources(n)[i.at] for i in self._lines]
        rows = [[lanes.load(matrix, i, j) for j in range(n)] for i in lines]
        return [lanes.load(vector.transposed(), i, 0) for i in lines], rows

    def _whole(self, diagonal: list[Scalar]) -> list[Scalar]:
        places = (divmod(j, self._count) for j in range(self._n))
        return [self._lanes.take(diagonal[nth], lane) for lane, nth in places]
