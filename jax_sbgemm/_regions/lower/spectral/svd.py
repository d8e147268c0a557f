"""The SVD, by Jacobi's one-sided method. A lane keeps rows of A V and of V in registers.

Rotations make the columns of A V orthogonal, and their lengths are then the singular values. U
comes from their QR, so that it is orthonormal at any rank. A wide matrix is transposed first.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from jax_sbgemm._ir import ArrayType, ceil_divide
from jax_sbgemm._regions.ir import Op
from jax_sbgemm._regions.lower.spectral import jacobi, qr
from jax_sbgemm._regions.lower.spectral.subteam import Matrix, Rows, Subteam, column, fewest_lanes
from jax_sbgemm._regions.lower.team import Team, Value
from jax_sbgemm._regions.scalar.code import BOOL, Scalar
from jax_sbgemm._regions.scalar.opcodes import Opcode

_LONGEST_BATCHED_SIDE, _FEWEST_LARGE_MATRICES = 32, 8


def stays_with_cusolver(a: ArrayType, has_vectors: bool) -> bool:
    """It is faster for a few large matrices. The batch may not decide whose signs a matrix gets."""
    is_few = math.prod(a.shape[:-2]) < _FEWEST_LARGE_MATRICES
    return (is_few or has_vectors) and min(a.shape[-2:]) > _LONGEST_BATCHED_SIDE


def count_lanes(a: ArrayType, _: ArrayType, *vectors: ArrayType) -> int:
    n, m = sorted(a.shape[-2:])
    counts = [_lanes_to_rotate(m, n, a.dtype, bool(vectors))]
    if vectors:
        columns = max(min(each.shape[-2:]) for each in vectors)
        counts.append(qr.count_lanes(*(ArrayType((m, x), a.dtype) for x in (n, columns))))
    return max(counts) if all(counts) else 0


def lower_svd(team: Team, op: Op, a: Value) -> list[Value]:
    values, *vectors = results = [team.allocate(each.type) for each in op.results]
    n, m = sorted(a.shape[-2:])
    lanes = Subteam(team, _lanes_to_rotate(m, n, a.dtype, bool(vectors)), a.dtype)
    matrices = Matrix.all_of(values, rank=1), *map(Matrix.all_of, (a, *vectors))
    for s, matrix, *own in zip(*matrices, strict=True):
        own[1:] = (each.transposed() for each in own[1:])
        if a.shape[-2] < m:
            matrix, own = matrix.transposed(), own[::-1]
        _decompose(lanes, matrix, s, *own)
    return results


def _lanes_to_rotate(m: int, n: int, dtype: np.dtype, has_vectors: bool) -> int:
    def elements(lanes: int) -> int:
        return (ceil_divide(m, lanes) + ceil_divide(n if has_vectors else 0, lanes)) * n

    return fewest_lanes(elements, dtype)


def _decompose(lanes: Subteam, a: Matrix, values: Matrix, *vectors: Matrix) -> None:
    """`vectors` are U and the conjugate of V, if they are wanted."""
    team, (m, n), rows = lanes.team, a.places.shape, lanes.read(a)
    factor, inverse = scaling = lanes.scaling(lanes.size(x for row in rows for x in row))
    count, rows = len(rows), [[each * factor for each in row] for row in rows]
    state = [[team.always], *rows, *(lanes.identity(n, n) if vectors else ())]
    one_sweep = functools.partial(_sweep, lanes, m, count)
    usual = jacobi.usual_sweeps(n, lanes.dtype)
    gave_up, rows = jacobi.converged(lanes, state, one_sweep, team.code.any_in_warp, usual)
    fault = jacobi.fault_of(lanes, gave_up, scaling)
    squares = [lanes.total(lanes.squares(column(rows[:count], j))) for j in range(n)]
    order = jacobi.ranks(lanes, squares, descending=True)
    lengths = [lanes.code.apply(Opcode.SQRT, lanes.real, each) * inverse for each in squares]
    team.barrier()
    jacobi.store_sorted(lanes, values, [lengths], order, fault)
    if vectors:
        (columns,) = Matrix.all_of(team.allocate(ArrayType((m, n), lanes.dtype)))
        jacobi.store_sorted(lanes, columns, rows[:count], order, fault)
        conjugates = [[each.conjugated() for each in row] for row in rows[count:]]
        jacobi.store_sorted(lanes, vectors[1], conjugates, order, fault)
        team.barrier()
        qr.Householder(team, columns, vectors[0]).run()
    team.barrier()


def _sweep(lanes: Subteam, m: int, count: int, state: Rows) -> Rows:
    """The state has whether the matrix still needs sweeps, `count` rows of A V, and those of V."""
    (is_active,), *rows = state
    n, limits = len(rows[0]), np.finfo(lanes.real)
    # Below the first, a cosine is rounding. Cosines and tangents below the second leave no more.
    tolerance, small = float(limits.eps) * max(math.sqrt(m) / 2, 1.5), math.sqrt(limits.eps / n)
    least = lanes.number(float(limits.tiny) ** (1 / 3))

    def step(carried: Rows) -> Rows:
        (goes_on,), *rows = carried
        own = []
        for x, y, g in _own_grams(lanes, rows[:count]):
            # They are squares already, and their own squares might overflow.
            scale = lanes.code.apply(Opcode.APPROXIMATE_RECIPROCAL, lanes.real, x + y + least)
            gram = x * scale, y * scale, g * scale
            rotates = is_active & jacobi.is_coupled(lanes, *gram, tolerance)
            own.append(jacobi.rotation(lanes, t := jacobi.tangent(lanes, *gram, rotates)))
            is_wide = lanes.squares([t]) > lanes.number(small**2)
            goes_on |= is_wide | jacobi.is_coupled(lanes, *gram, small)
        rotations = jacobi.from_owners(lanes, own, n)
        return [[goes_on], *jacobi.moved_on(jacobi.rotated(rows, rotations))]

    (goes_on,), *rows = jacobi.sweep(lanes, n, [[lanes.code.constant(False, BOOL)], *rows], step)
    return [[is_active & lanes.any(goes_on)], *rows]


def _own_grams(lanes: Subteam, rows: Rows) -> list[Sequence[Scalar]]:
    """Returns the squared lengths and the inner product of each of a lane's pairs of columns.

    The lanes add up their parts in rounds. In each, a lane passes on half of the pairs it has left.
    """
    columns = [*zip(*rows, strict=True)]
    pairs = zip(columns[::2], columns[1::2], strict=False)
    grams: list[Sequence[Scalar]] = [(*map(lanes.squares, x), lanes.dot(*x)) for x in pairs]
    zeros = lanes.number(0), lanes.number(0), lanes.zero
    grams += [zeros] * (-len(grams) % lanes.lanes)
    for bit in reversed(range(lanes.lanes.bit_length() - 1)):
        is_upper, partner = lanes.team.per_lane(lanes.lane >> bit & 1 == 1), lanes.lane ^ 1 << bit
        grams = [
            [
                is_upper.select(y, x) + lanes.take(is_upper.select(x, y), partner)
                for x, y in zip(lower, upper, strict=True)
            ]
            for lower, upper in zip(grams, grams[len(grams) // 2 :], strict=False)
        ]
    return grams
