"""Diagonalizes a Hermitian matrix by reflectors to a real tridiagonal one, and then by QL.

It takes a sixth of the work of Jacobi's method, but its errors are relative to the largest value.
"""

import functools
import math
from collections.abc import Sequence

from jax_sbgemm._ir import dtypes
from jax_sbgemm._regions.lower.elementwise import apply
from jax_sbgemm._regions.lower.spectral import ql
from jax_sbgemm._regions.lower.spectral.private import Private, Vectors
from jax_sbgemm._regions.lower.spectral.reflectors import (
    Masks,
    for_columns,
    groups_of_columns,
    reflector,
)
from jax_sbgemm._regions.lower.spectral.roots import reciprocal_root
from jax_sbgemm._regions.lower.spectral.subteam import (
    Rows,
    Step,
    Subteam,
    mirrored,
    parts,
    transposed,
)
from jax_sbgemm._regions.lower.team import Share
from jax_sbgemm._regions.scalar.code import INDEX, Scalar, count_words

_MOST_INSTRUCTIONS = 2400  # For the reflectors.


def diagonalized(
    lanes: Subteam, lines: Sequence[Share], state: Rows, vectors: Vectors, is_wanted: Scalar
) -> tuple[Scalar, list[Scalar], Rows]:
    """Returns whether it gave up, all the values, and `vectors` times the eigenvectors.

    The state has a lane's neighbouring `lines`, and then what `vectors` carries. Unless it
    `is_wanted`, the matrix counts as diagonal.
    """
    team, n, count = lanes.team, len(state[0]), len(lines)
    # It holds the matrix backwards. QL takes fewer sweeps from the end with the smaller entries.
    band = ql.new_band(lanes, n)
    per_entry = 5 * count * (4 if dtypes.is_complex(lanes.dtype) else 1)
    per_entry += 2 * count_words(lanes.dtype) * (lanes.lanes > 1)
    groups = groups_of_columns(n - 1, lambda k: (n - k) * per_entry, _MOST_INSTRUCTIONS)
    step = functools.partial(_reflect, lanes, lines, band, vectors, is_wanted)
    state = for_columns(lanes, groups, state, step)
    for j in range(n):
        lane, nth = divmod(j, count)
        band.store(n - 1 - j, ql.DIAGONAL, lanes.take(parts(state[nth][j])[0], lane), team.always)
    rows = [row[::-1] for row in vectors.in_registers(state[count:])]
    gave_up, rows = ql.Ql(lanes, band, n).run(rows)
    values = [band.load(j, ql.DIAGONAL) for j in reversed(range(n))]
    return gave_up, values, _normalized(lanes, [row[::-1] for row in rows])


def _normalized(lanes: Subteam, vectors: Rows) -> Rows:
    """Gives each vector a length of 1 again, and a positive product with one that has no pattern.

    One sweep more can flip a sign, so the rounding of a recomputed matrix would often decide it.
    """
    golden, n = (math.sqrt(5) - 1) / 2, len(vectors[0])
    numbers = (i.owned * (0.5 + i.at**2 * golden % 1) for i in lanes.rows(n))
    weights, factors = [lanes.team.per_lane(each.astype(lanes.dtype)) for each in numbers], []
    terms = [[lanes.dot(each, weights), lanes.squares(each)] for each in transposed(vectors)]
    for product, length in lanes.totals_for_owners(terms):
        scale = reciprocal_root(length)
        if dtypes.is_complex(lanes.dtype):
            square = lanes.squares([product])
            phase = product * reciprocal_root(square)
            factors.append((square > lanes.least_square).select(phase, lanes.one) * scale)
        else:
            factors.append((product < lanes.zero).select(-scale, scale))
    factors = lanes.from_owners(factors, n)
    return [[*map(Scalar.__mul__, row, factors)] for row in vectors]


def _reflect(
    lanes: Subteam,
    lines: Sequence[Share],
    band: Private,
    vectors: Vectors,
    is_wanted: Scalar,
    step: Step,
    state: Rows,
) -> Rows:
    """Clears the step's column from both sides. The state's rows start at column k."""
    count, k, head = len(lines), step.first, step._replace(first=step.first + 1)
    rows = state[:k] + mirrored(state[k:count]) if lanes.lanes == 1 else state[:count]
    owner = apply("div", INDEX, head.number(), lanes.code.constant(count, INDEX))
    # Adding 0 drops a zero's sign, which waiting for a graded neighbour may have changed.
    x = [is_wanted.select(x + lanes.zero, lanes.zero) for x in lanes.column_of_all(rows, step)]
    tau, beta, v = reflector(lanes, x, [Masks.of(i, head) for i in lines], owner)
    steps_left = step.shift and lanes.code.constant(step.steps - 1, INDEX) - step.shift
    band.store(len(rows[0]) - 1 - step.steps, ql.BESIDE, beta, lanes.team.always, steps_left)
    if tau.constant == 0:
        return state

    def whole(own: Sequence[Scalar]) -> list[Scalar]:
        """Returns all lanes' entries after the kth, conjugated."""
        return [each.conjugated() for each in lanes.from_owners(own, k + len(rows[0]))[k + 1 :]]

    def less(row: list[Scalar], factor: Scalar, others: Sequence[Scalar]) -> list[Scalar]:
        pairs = zip(row[1:], others, strict=True)
        return (
            row
            if factor.constant == 0
            else [row[0], *(y.minus_product(factor, z) for y, z in pairs)]
        )

    # H^H A H = A - v w^H - w v^H, where p = tau A v and w = p - tau (p^H v) v / 2.
    all_v = whole(v)

    def reflected(row: list[Scalar]) -> list[Scalar]:
        return less(row, tau * lanes.dot(all_v, row[1:]), all_v)

    carried = vectors.changed(state[count:], reflected, k)
    p = [tau * lanes.dot(all_v, row[1:]) for row in rows]
    half = tau * lanes.total(lanes.dot(p, v)) * lanes.number(0.5)
    w = [y.minus_product(half, z) for y, z in zip(p, v, strict=True)]
    rows = [less(row, y, all_v) for row, y in zip(rows, w, strict=True)]
    all_w = whole(w)
    return [less(row, y, all_w) for row, y in zip(rows, v, strict=True)] + carried
