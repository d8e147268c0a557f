"""Cholesky and triangular solves. A lane keeps its rows in registers throughout."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from jax_sbgemm._ir import ArrayType
from jax_sbgemm._ir.region import CHUNK_BYTES, Step
from jax_sbgemm._kernels.common.hardware import WARP
from jax_sbgemm._kernels.region.code import BOOL, INDEX, Scalar, count_words
from jax_sbgemm._kernels.region.rules.pivots import divisor_of
from jax_sbgemm._kernels.region.team import Share, Team, Value, numbered


def _cholesky(team: Team, _: Step, a: Value) -> Value:
    """Column by column. What lies above the diagonal is unspecified, as it is in JAX."""
    code, n, real = team.code, a.shape[-1], np.finfo(a.dtype).dtype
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
            inverse = code.apply("op::reciprocal({})", real, root, cost=6 * count_words(real))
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
    # Lanes share out the right-hand sides. Those that are left over share out the rows too, but
    # only within a warp. So here the lanes of two warps are numbered in turn.
    warps, lane = max(team.lanes // WARP, 1), np.arange(team.lanes, dtype=INDEX)
    number = lane % WARP * warps + lane // WARP
    column_lanes = min(team.lanes, max(1 << (sides - 1).bit_length(), warps))
    row_lanes = team.lanes // column_lanes
    lines, columns = (
        [each.of_lanes(number) for each in shares]
        for shares in (team.rows(n, row_lanes), team.columns(sides, column_lanes, b.dtype))
    )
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
            if row_lanes > 1:
                owner = (k % row_lanes * column_lanes + number % column_lanes) // warps
                row = [team.code.shuffle(x, team.lanes // warps, team.per_lane(owner)) for x in row]
            for j, each in zip(columns, row, strict=True):
                team.write(
                    x, place[k, j.at], each, team.per_lane((number < column_lanes) & j.owned)
                )
            solved.append(row)
        for slot in range(last // row_lanes, len(lines)):
            eliminate(slot, range(first, last))


def _divisors_of_diagonal(team: Team, a: Value, conjugate: bool) -> list[Value]:
    diagonal = a.moved(lambda table: table.diagonal(axis1=1, axis2=2))
    shares = team.share_out(diagonal.type)
    parts = zip(
        *(divisor_of(team.read(diagonal, x.at).conjugated(conjugate)) for x in shares), strict=True
    )
    return [team.stored(ArrayType(diagonal.shape, part[0].dtype), shares, part) for part in parts]


RULES: dict[str, Callable[..., Any]] = {
    "cholesky": _cholesky,
    "triangular_solve": _triangular_solve,
}
