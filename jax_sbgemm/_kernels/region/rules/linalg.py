"""Cholesky, LU and triangular solves. A lane keeps its rows in registers throughout."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from jax_sbgemm._ir import ArrayType
from jax_sbgemm._ir.region import Step
from jax_sbgemm._kernels.common.hardware import WARP
from jax_sbgemm._kernels.region.code import BOOL, INDEX, WORD, Scalar, count_words
from jax_sbgemm._kernels.region.team import CHUNK_BYTES, Share, Team, Value, numbered

# Of the pivot's row. More would take more registers.
_COLUMNS_AT_ONCE = 8
# With fewer, so many lanes of a warp would store a pivot's row that shuffles are faster.
_FEWEST_LANES_TO_STORE = 16


def _cholesky(team: Team, _: Step, a: Value) -> Value:
    """Column by column. What lies above the diagonal is unspecified, as it is in JAX."""
    code, n, real = team.code, a.shape[-1], _real(a.dtype)
    nan = code.constant(complex(math.nan, math.nan) if real != a.dtype else math.nan, a.dtype)
    lines, shares, scalars = team.rows(n, team.lanes), [], []
    for first in range(0, a.table.size, n * n):
        rows = [[team.read(a, first + i.at * n + j) for j in range(i.at.max() + 1)] for i in lines]
        is_positive = team.always
        for j in range(n):
            below = [(i, row) for i, row in zip(lines, rows, strict=True) if j < len(row)]
            column = team.vector(n, a.dtype)
            for i, row in below:
                team.write(column, i.at, row[j], team.per_lane(i.owned))
            team.barrier()
            pivot = team.read(column, team.everywhere(j)).converted(real)
            is_positive &= code.apply("{} > 0", BOOL, pivot)
            root = code.apply("sqrt({})", real, pivot, cost=8 * count_words(real))
            inverse = code.apply("1 / {}", real, root, cost=8 * count_words(real))
            for i, row in below:
                factor = row[j] * inverse
                multiplier = factor * inverse
                row[j] = team.per_lane(i.at == j).select(root.converted(a.dtype), factor)
                for k in range(j + 1, len(row)):
                    other = team.read(column, team.everywhere(k)).conjugated()
                    row[k] = row[k].plus_product(multiplier, other, negated=True)
        for i, row in zip(lines, rows, strict=True):
            row += [code.constant(0, a.dtype)] * (n - len(row))
            shares += [Share(first + i.at * n + j, i.owned) for j in range(n)]
            scalars += [is_positive.select(each, nan) for each in row]
    return team.stored(a.type, shares, scalars)


def _lu(team: Team, step: Step, a: Value) -> list[Value]:
    """Rows stay in their lanes and only trade positions, until they are stored."""
    code, (m, n), lines = team.code, a.shape[-2:], team.rows(a.shape[-2], team.lanes)
    factors, pivots, permutation = results = [*map(team.allocate, step.results)]
    pitch = code.constant(np.diff(factors.buffer.address(np.array([0, n])))[0], INDEX)
    for nth in range(a.table.size // (m * n)):
        rows = [[team.read(a, (nth * m + i.at) * n + j) for j in range(n)] for i in lines]
        # A lane that owns no row has one past the end.
        positions = [team.per_lane(np.where(i.owned, i.at, m).astype(INDEX)) for i in lines]
        swaps = [_eliminate(team, rows, positions, j, m) for j in range(min(n, m - 1))]
        swaps += [code.constant(m - 1, INDEX)] * (m <= n)
        team.barrier()
        for j, swap in enumerate(swaps, nth * len(swaps)):
            team.write(pivots, team.everywhere(j), swap, team.per_lane(np.arange(team.lanes) == 0))
        for i, row, position in zip(lines, rows, positions, strict=True):
            is_owned = team.per_lane(i.owned)
            for k, each in enumerate(row, nth * m * n):
                team.write(factors, team.everywhere(k), each, is_owned, position * pitch)
            team.write(
                permutation, team.everywhere(nth * m), team.per_lane(i.at), is_owned, position
            )
    team.barrier()
    return results


def _eliminate(
    team: Team, rows: list[list[Scalar]], positions: list[Scalar], j: int, m: int
) -> Scalar:
    """Updates the rows and their positions for column j. Returns the pivot's position."""
    code, dtype = team.code, rows[0][0].dtype
    chosen, lane = _pivot(team, [row[j] for row in rows], positions, j, m)
    are_pivots = [each.equals(chosen) for each in positions]
    above = _pivot_row(team, rows, are_pivots, lane, j)
    pivot, are_below = above(j), []
    # LAPACK leaves the column of a zero pivot as it is.
    scale, inverse = _divisor(pivot.equals(0).select(code.constant(1, dtype), pivot))
    for slot, row in enumerate(rows):
        displaced = positions[slot].equals(j).select(chosen, positions[slot])
        positions[slot] = are_pivots[slot].select(code.constant(j, INDEX), displaced)
        are_below.append(code.apply(f"{{}} > {j}", BOOL, positions[slot]))
        row[j] = are_below[slot].select(row[j] * scale * inverse, row[j])
    for first in range(j + 1, len(rows[0]), _COLUMNS_AT_ONCE):
        columns = {k: above(k) for k in range(first, len(rows[0]))[:_COLUMNS_AT_ONCE]}
        for row, is_below in zip(rows, are_below, strict=True):
            for k, each in columns.items():
                row[k] = row[k].minus_product_if(is_below, row[j], each)
    return chosen


def _pivot_row(
    team: Team, rows: list[list[Scalar]], are_pivots: list[Scalar], lane: Scalar, j: int
) -> Callable[[int], Scalar]:
    """Gives all lanes its entry in any column from j on."""

    def shuffled(k: int) -> Scalar:
        own = rows[0][k]
        for row, is_pivot in zip(rows[1:], are_pivots[1:], strict=True):
            own = is_pivot.select(row[k], own)
        return team.code.shuffle(own, team.lanes, lane) if team.lanes > 1 else own

    if team.lanes < _FEWEST_LANES_TO_STORE:
        return shuffled
    stored = team.vector(len(rows[0]), rows[0][0].dtype)
    first = j - j % (CHUNK_BYTES // stored.dtype.itemsize)
    for row, is_pivot in zip(rows, are_pivots, strict=True):
        for k, each in enumerate(row[first:], first):
            team.write(stored, team.everywhere(k), each, is_pivot)
    team.barrier()
    return lambda k: team.read(stored, team.everywhere(k))


def _pivot(
    team: Team, column: list[Scalar], positions: list[Scalar], j: int, m: int
) -> tuple[Scalar, Scalar]:
    """The position and the lane of the first largest entry, from position j on."""
    code, bits = team.code, np.dtype(f"u{_real(column[0].dtype).itemsize}")
    form, pairs = f"op::pivot_key({{}}, {{}}, {j}, {m})", zip(column, positions, strict=True)
    keys = [code.apply(form, bits, *pair, cost=4 * count_words(bits)) for pair in pairs]
    largest, nothing, lanes = _largest(team, keys), code.constant(0, WORD), team.lanes
    ranks = [
        key.equals(largest).select(code.apply(f"({m} - {{}}) * {lanes} + lane", WORD, at), nothing)
        for key, at in zip(keys, positions, strict=True)
    ]
    best = _largest(team, ranks)
    return code.apply(f"{m} - {{}} / {lanes}", INDEX, best), code.apply(
        f"{{}} % {lanes}", INDEX, best
    )


def _largest(team: Team, keys: list[Scalar]) -> Scalar:
    """Of unsigned keys, over all lanes."""
    code, (largest, *others), lanes = team.code, keys, min(team.lanes, WARP)
    for other in others:
        largest = code.apply("greatest({}, {})", other.dtype, largest, other)
    if lanes > 1:
        cost = (2 if lanes == WARP else 3 * math.log2(lanes)) * count_words(largest.dtype)
        largest = code.apply(f"op::team_maximum<{lanes}>({{}})", largest.dtype, largest, cost=cost)
    if team.lanes > WARP:
        warp, lane = np.divmod(np.arange(team.lanes, dtype=INDEX), WARP)
        of_warps = team.allocate(ArrayType((2,), largest.dtype))
        team.write(of_warps, warp, largest, team.per_lane(lane == 0))
        team.barrier()
        largest = code.apply(
            "greatest({}, {})", largest.dtype, largest, team.read(of_warps, 1 - warp)
        )
    return largest


def _triangular_solve(
    team: Team,
    _: Step,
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

    a = team.settled(a).moved(lambda table: oriented(table, is_transposed)[..., order])
    places = oriented(numbered(b.shape), not left_side)
    divisors = [] if unit_diagonal else _divisors_of_diagonal(team, a, conjugate_a)
    x = team.allocate(b.type)
    for nth, place in enumerate(places):
        own = [each.moved(operator.itemgetter(nth)) for each in (a, *divisors)]
        _substitute(team, own[0], conjugate_a, own[1:], b, x, place)
    team.barrier()
    return x


def _substitute(
    team: Team,
    a: Value,
    conjugate: bool,
    divisors: list[Value],
    b: Value,
    x: Value,
    place: np.ndarray,
) -> None:
    """With one lower triangle. `place` has the elements of b and x, by row and right-hand side."""
    n, sides = place.shape
    # Lanes share out the right-hand sides. Those that are left over share out the rows too.
    column_lanes = min(team.lanes, 1 << (sides - 1).bit_length())
    row_lanes = team.lanes // column_lanes
    lines, columns = team.rows(n, row_lanes), team.columns(sides, column_lanes, b.dtype)
    rows = [[team.read(b, place[i.at, j.at]) for j in columns] for i in lines]
    solved: list[list[Scalar]] = []
    team.barrier()

    def eliminate(slot: int, ks: range) -> None:
        for k in ks:
            entry = team.read(a, lines[slot].at * n + k).conjugated(conjugate)
            pairs = zip(rows[slot], solved[k], strict=True)
            rows[slot] = [each.plus_product(entry, known, negated=True) for each, known in pairs]

    # A few columns of `a` at a time, so that one load brings them all.
    block = CHUNK_BYTES // b.dtype.itemsize if row_lanes == 1 else 1
    for first in range(0, n, block):
        for k in range(first, last := min(first + block, n)):
            eliminate(slot := k // row_lanes, range(first, k))
            row = rows[slot]
            for divisor in divisors:
                row = [each * team.read(divisor, team.everywhere(k)) for each in row]
            is_own = lines[slot].owned & (lines[slot].at == k)
            for j, each in zip(columns, row, strict=True):
                team.write(x, place[k, j.at], each, team.per_lane(is_own & j.owned))
            if row_lanes > 1 and team.lanes <= WARP:
                owner = team.per_lane(
                    k % row_lanes * column_lanes + numbered([team.lanes]) % column_lanes
                )
                row = [team.code.shuffle(each, team.lanes, owner) for each in row]
            elif row_lanes > 1:
                team.barrier()
                row = [team.read(x, place[k, j.at]) for j in columns]
            solved.append(row)
        for slot in range(last // row_lanes, len(lines)):
            eliminate(slot, range(first, last))


def _divisors_of_diagonal(team: Team, a: Value, conjugate: bool) -> list[Value]:
    diagonal = a.moved(lambda table: table.diagonal(axis1=1, axis2=2))
    shares = team.share_out(diagonal.type)
    parts = zip(
        *(_divisor(team.read(diagonal, x.at).conjugated(conjugate)) for x in shares), strict=True
    )
    return [team.stored(ArrayType(diagonal.shape, part[0].dtype), shares, part) for part in parts]


def _divisor(x: Scalar) -> tuple[Scalar, Scalar]:
    """Two factors that together divide by x. The reciprocal alone might overflow."""
    scale = x.code.apply("op::scale_of({})", _real(x.dtype), x, cost=2)
    return scale, x.code.apply(
        "op::reciprocal({})", x.dtype, x * scale, cost=8 * count_words(x.dtype)
    )


def _real(dtype: np.dtype) -> np.dtype:
    return np.finfo(dtype).dtype


RULES: dict[str, Callable[..., Any]] = {
    "cholesky": _cholesky,
    "lu": _lu,
    "triangular_solve": _triangular_solve,
}
