"""A Hermitian matrix's eigenvalues and vectors.

Jacobi's method takes the smallest matrices, and the graded ones. The others become tridiagonal and
go to QL. That takes a sixth of the work, but its errors are relative to the largest value.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from jax_sbgemm._ir import ArrayType, dtypes
from jax_sbgemm._regions.ir import Op
from jax_sbgemm._regions.lower.elementwise import apply
from jax_sbgemm._regions.lower.spectral import jacobi, ql
from jax_sbgemm._regions.lower.spectral.private import StoredRows
from jax_sbgemm._regions.lower.spectral.roots import reciprocal_root
from jax_sbgemm._regions.lower.spectral.subteam import (
    Matrix,
    Rows,
    Subteam,
    fewest_lanes,
    in_loop,
    larger,
    mirrored,
    parts,
    transposed,
)
from jax_sbgemm._regions.lower.spectral.tridiagonal import Reduction
from jax_sbgemm._regions.lower.spectral.two_sided import TwoSided
from jax_sbgemm._regions.lower.splitting import over_lanes
from jax_sbgemm._regions.lower.team import Share, Team, Value, computed
from jax_sbgemm._regions.scalar.code import BOOL, Scalar, count_words

# Whether the method gave up, all the values, and the vectors that a lane is dealt.
Spectrum = tuple[Scalar, list[Scalar], Rows]

_LONGEST_SIDE_FOR_JACOBI = {"f": 4, "c": 3}
# By an element's words. Larger ones spill so much that cuSOLVER is about as fast.
_LONGEST_SIDE = {1: 64, 2: 40, 4: 32}
_GRADING = 5  # A matrix is graded if its rows' sizes differ by more than this factor.
_RARELY = 1 / 32  # The estimated share of blocks that have such a matrix.


def count_lanes(a: ArrayType, *_: ArrayType) -> int:
    n = a.shape[-1]

    def elements(lanes: int) -> int:
        return min(2 * jacobi.count_own_pairs(n, lanes), n) * n

    return fewest_lanes(elements, a.dtype, n) if n <= _LONGEST_SIDE[count_words(a.dtype)] else 0


def lower_eigh(team: Team, op: Op, a: Value, *, lower: bool) -> list[Value]:
    lanes = Subteam(team, count_lanes(a.type), a.dtype)
    vectors, values = (team.allocate(each.type) for each in op.results)
    hermitian = _from_triangle(lanes, team.materialized(a), lower)
    results = Matrix.all_of(vectors), Matrix.all_of(values, rank=1)
    for matrix, *own in zip(Matrix.all_of(hermitian), *results, strict=True):
        _decompose(lanes, matrix, *own)
    return [vectors, values]


def _from_triangle(lanes: Subteam, a: Value, lower: bool) -> Value:
    """The other triangle is never read, nor the diagonal's imaginary parts."""
    n = a.shape[-1]

    def element(at: np.ndarray) -> Scalar:
        i, j = at // n % n, at % n
        is_mirrored = i < j if lower else i > j
        entry = lanes.team.read(a, np.where(is_mirrored, at + (j - i) * (n - 1), at))
        entry = lanes.team.per_lane(is_mirrored).select(entry.conjugated(), entry)
        return lanes.team.per_lane(i == j).select(parts(entry)[0].converted(a.dtype), entry)

    return computed(a.type, element)


def _decompose(lanes: Subteam, a: Matrix, vectors: Matrix, values: Matrix) -> None:
    team, n, rows = lanes.team, len(a.places), lanes.read(a)
    sizes = [*map(lanes.size, rows)]
    factor, inverse = scaling = lanes.scaling(functools.reduce(Scalar.__add__, sizes))
    rows = [[each * factor for each in row] for row in rows]
    team.barrier()
    if is_small := n <= _LONGEST_SIDE_FOR_JACOBI[lanes.dtype.kind]:
        gave_up, keys, own = TwoSided(lanes, n, lambda i, j: rows[i[0]][j[0]], team.always).run()
        own = transposed(own)
    else:
        gave_up, keys, own = _by_either_method(lanes, rows, _is_graded(lanes, sizes, n))
    ranks = jacobi.own_ranks(lanes, keys, fault := jacobi.fault_of(lanes, gave_up, scaling))
    own = [
        [jacobi.with_fault(x, fault) for x in each] if is_small else _normalized(lanes, each, fault)
        for each in own
    ]
    team.barrier()
    unscaled = [lanes.pick(keys, share) * inverse for share in lanes.rows(n)]
    jacobi.store_values(lanes, values, unscaled, ranks, fault)
    for share, rank, vector in zip(lanes.rows(n), ranks, own, strict=True):
        for i, each in enumerate(vector):
            lanes.write(vectors, Share(team.everywhere(i), share.owned), 0, each, rank)
    team.barrier()


def _is_graded(lanes: Subteam, sizes: Sequence[Scalar], n: int) -> Scalar:
    largest = over_lanes(lanes.team, lanes.lanes, functools.reduce(larger, sizes), larger)
    are_small = (
        (size * lanes.number(_GRADING) < largest) & lanes.team.per_lane(i.owned)
        for i, size in zip(lanes.rows(n), sizes, strict=True)
    )
    return lanes.any(functools.reduce(Scalar.__or__, are_small))


def _by_either_method(lanes: Subteam, rows: Rows, is_graded: Scalar) -> Spectrum:
    """A block skips Jacobi's method unless one of its matrices is graded.

    That matrix's vectors then wait in `stored`, and its values in the band. The others wait there
    while it is at work.
    """
    team, n, code = lanes.team, len(rows[0]), lanes.code
    stored, band = StoredRows(lanes, n), ql.new_band(lanes, n)

    def by_jacobi(_: Scalar, carried: Rows) -> Rows:
        team.barrier()
        stored.store(carried[1:] if lanes.lanes > 1 else mirrored(carried[1:]), team.always)
        team.barrier()
        method = TwoSided(lanes, n, stored.load, is_graded, stored)
        team.barrier()
        gave_up, values = method.run()[:2]
        for j, each in enumerate(reversed(values)):
            band.store(j, ql.DIAGONAL, each, team.always)
        others = [*map(stored.own_row, range(len(rows)))]
        team.barrier()
        return [[gave_up], *others]

    def with_jacobis(_: Scalar, columns: Rows) -> Rows:
        return [
            [is_graded.select(stored.load(i, j.at), each) for i, each in enumerate(column)]
            for j, column in zip(lanes.rows(n), columns, strict=True)
        ]

    state, any_is_graded = [[code.constant(False, BOOL)], *rows], code.any_in_block(is_graded)
    state = in_loop(team, any_is_graded, state, by_jacobi, _RARELY)
    q = Reduction(lanes, n, band, stored.memory.buffer, apply("not", BOOL, is_graded))
    q.reduce(state[1:])
    identity = Subteam(team, lanes.lanes, lanes.real).identity(n, n)
    has_failed, rows = ql.Ql(lanes, band, n).run([row[::-1] for row in identity])
    columns = lanes.own_columns([row[::-1] for row in rows])
    columns = q.times([[x.converted(lanes.dtype) for x in each] for each in columns])
    columns = in_loop(team, any_is_graded, columns, with_jacobis, _RARELY)
    values = [band.load(j, ql.DIAGONAL) for j in reversed(range(n))]
    return state[0][0] | has_failed, values, columns


def _normalized(lanes: Subteam, vector: list[Scalar], fault: Scalar) -> list[Scalar]:
    """Gives it a length of 1 again, and a positive product with a vector that has no pattern.

    One sweep more can flip a sign, so the rounding of a recomputed matrix would often decide it.
    """
    golden, scale = (math.sqrt(5) - 1) / 2, reciprocal_root(lanes.squares(vector))
    weights = [lanes.number(0.5 + i**2 * golden % 1) for i in range(len(vector))]
    product = [lanes.dot(weights, each) for each in transposed(map(parts, vector))]
    if dtypes.is_complex(lanes.dtype):
        square = lanes.squares(product)
        phase = apply("complex", lanes.dtype, *product).conjugated() * reciprocal_root(square)
        factor = (square > lanes.least_square).select(phase, lanes.one) * scale
    else:
        factor = (product[0] < lanes.zero).select(-scale, scale)
    return [fault.converted(lanes.dtype).plus_product(each, factor) for each in vector]
