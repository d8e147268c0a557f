"""The SVD, by Jacobi's one-sided method. A lane keeps rows of A V and of V in registers.

Rotations make the columns of A V orthogonal. Their lengths are then the singular values, and their
directions U. If one is too short to have a direction, U comes from their QR. A wide matrix is
transposed first.
"""

import math
from collections.abc import Sequence

import numpy as np

from jax_sbgemm._ir import ArrayType, ceil_divide
from jax_sbgemm._regions.ir import Op
from jax_sbgemm._regions.lower.division import reciprocal, times_reciprocal
from jax_sbgemm._regions.lower.spectral import jacobi, qr
from jax_sbgemm._regions.lower.spectral.one_sided import Sweep
from jax_sbgemm._regions.lower.spectral.subteam import (
    Matrix,
    Rows,
    Subteam,
    column,
    fewest_lanes,
    in_loop,
    transposed,
)
from jax_sbgemm._regions.lower.team import Team, Value
from jax_sbgemm._regions.scalar.code import Scalar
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

    return fewest_lanes(elements, dtype, n)


def _decompose(lanes: Subteam, a: Matrix, values: Matrix, *vectors: Matrix) -> None:
    """`vectors` are U and the conjugate of V, if they are wanted."""
    team, (m, n), rows = lanes.team, a.places.shape, lanes.read(a)
    size, sweep = lanes.size(x for row in rows for x in row), Sweep(lanes, m, n)
    factor, inverse = scaling = lanes.scaling(size, sweep.spare_bits)
    count, rows = len(rows), [[each * factor for each in row] for row in rows]
    state = [[team.always], *rows, *(lanes.identity(n, n) if vectors else ())]
    gave_up, rows = jacobi.converged(lanes, state, sweep.run, jacobi.usual_sweeps(n, lanes.dtype))
    fault = jacobi.fault_of(lanes, gave_up, scaling)
    own = lanes.dealt_totals([lanes.squares(column(rows[:count], j)) for j in range(n)])
    squares = lanes.from_dealt(own, range(n))
    ranks = jacobi.own_ranks(lanes, [-each for each in squares], fault)
    lengths = [lanes.code.apply(Opcode.SQRT, lanes.real, each) for each in own]
    team.barrier()
    jacobi.store_values(lanes, values, [each * inverse for each in lengths], ranks, fault)
    if vectors:
        u, v = vectors
        order, *scales = (
            lanes.from_dealt(each, range(n))
            for each in [ranks, *transposed(map(_inverse, lengths))]
        )
        units = [[*map(times_reciprocal, row, *scales)] for row in rows[:count]]
        is_thin = u.places.shape == (m, n)
        (thin,) = [u] if is_thin else Matrix.all_of(team.allocate(ArrayType((m, n), lanes.dtype)))
        _store_sorted(lanes, thin, units, order, fault)
        _complete(lanes, thin, u, sweep.has_lost_a_direction(squares) if is_thin else team.always)
        conjugates = [[each.conjugated() for each in row] for row in rows[count:]]
        _store_sorted(lanes, v, conjugates, order, fault)
    team.barrier()


def _store_sorted(
    lanes: Subteam, matrix: Matrix, rows: Rows, order: Sequence[Scalar], fault: Scalar
) -> None:
    for i, row in zip(lanes.rows(len(matrix.places)), rows, strict=True):
        for each, rank in zip(row, order, strict=True):
            lanes.write(matrix, i, 0, jacobi.with_fault(each, fault), rank)


def _inverse(length: Scalar) -> tuple[Scalar, Scalar]:
    """A column of zeros stays so."""
    return reciprocal(length.equals(0).select(length.code.constant(1, length.dtype), length))


def _complete(lanes: Subteam, columns: Matrix, u: Matrix, when: Scalar) -> None:
    """Makes U orthonormal. A block skips the work if none of its matrices needs it."""
    team = lanes.team

    def by_qr(*_: object) -> Rows:
        team.barrier()
        qr.Householder(team, columns, u, fewest=lanes.lanes, when=when).run()
        return []

    if when is team.always:
        by_qr()
    else:
        in_loop(team, team.code.any_in_block(when), [], by_qr, 0)
    team.barrier()
