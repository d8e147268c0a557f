"""LU with partial pivoting. A lane keeps its rows in registers throughout."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jax_sbgemm._ir import ArrayType, dtypes
from jax_sbgemm._ir.region import Step
from jax_sbgemm._kernels.common.hardware import WARP
from jax_sbgemm._kernels.region.code import BOOL, INDEX, Scalar, count_words
from jax_sbgemm._kernels.region.team import CHUNK_BYTES, Team, Value

# Of the pivot's row. More would take more registers.
_COLUMNS_AT_ONCE = 8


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
    chosen = _find_pivot(team, [row[j] for row in rows], positions, j, m)
    are_pivots = [each.equals(chosen) for each in positions]
    above = _pivot_row(team, rows, are_pivots, j)
    pivot, are_below = above(j), []
    # LAPACK leaves the column of a zero pivot as it is.
    scale, inverse = divisor_of(pivot.equals(0).select(code.constant(1, dtype), pivot))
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


def _find_pivot(
    team: Team, column: list[Scalar], positions: list[Scalar], j: int, m: int
) -> Scalar:
    """The position of the first largest entry, from position j on."""
    code, dtype, lanes = team.code, column[0].dtype, min(team.lanes, WARP)
    kind, each = f"op::Column<{dtypes.short_name(dtype)}, {len(column)}>", "{}, " * len(column)
    form = f"op::find_pivot<{lanes}>({kind}{{{{{each}{each}}}}}, {j}, {m})"
    cost = 8 * len(column) + (4 + 2 * math.log2(lanes) if 1 < lanes < WARP else 5 * (lanes > 1))
    chosen = code.apply(form, INDEX, *column, *positions, cost=cost)
    if team.lanes <= WARP:
        return chosen
    # A lane has one row. Each warp offers its best, or a key of 0 if it has no row left.
    (entry,), (position,) = column, positions
    bits = np.dtype(f"u{np.finfo(dtype).dtype.itemsize}")
    key = code.apply(f"op::pivot_key({{}}, {{}}, {j}, {m})", bits, entry, position, cost=6)
    source = code.apply("op::first_lane<32>({})", INDEX, position.equals(chosen), cost=3)
    warp, lane = np.divmod(np.arange(team.lanes, dtype=INDEX), WARP)
    offers = [team.allocate(ArrayType((2,), x)) for x in (bits, INDEX)]
    for offer, own in zip(offers, (code.shuffle(key, WARP, source), chosen), strict=True):
        team.write(offer, warp, own, team.per_lane(lane == 0))
    team.barrier()
    keys, places = ([team.read(x, team.everywhere(nth)) for nth in (0, 1)] for x in offers)
    is_first = code.apply("{0} > {1} || ({0} == {1} && {2} < {3})", BOOL, *keys, *places, cost=4)
    return is_first.select(*places)


def _pivot_row(
    team: Team, rows: list[list[Scalar]], are_pivots: list[Scalar], j: int
) -> Callable[[int], Scalar]:
    """Gives all lanes its entry in any column from j on."""
    if team.lanes > WARP:
        (row,), (is_pivot,) = rows, are_pivots
        stored = team.vector(len(row), row[0].dtype)
        for k in range(j - j % (CHUNK_BYTES // stored.dtype.itemsize), len(row)):
            team.write(stored, team.everywhere(k), row[k], is_pivot)
        team.barrier()
        return lambda k: team.read(stored, team.everywhere(k))

    has_it = functools.reduce(lambda x, y: team.code.apply("{} || {}", BOOL, x, y), are_pivots)
    lane = team.code.apply(f"op::first_lane<{team.lanes}>({{}})", INDEX, has_it, cost=4)

    def shuffled(k: int) -> Scalar:
        own = rows[0][k]
        for row, is_pivot in zip(rows[1:], are_pivots[1:], strict=True):
            own = is_pivot.select(row[k], own)
        return team.code.shuffle(own, team.lanes, lane) if team.lanes > 1 else own

    return shuffled


def divisor_of(x: Scalar) -> tuple[Scalar, Scalar]:
    """Two factors that together divide by x. The reciprocal alone might overflow."""
    scale = x.code.apply("op::scale_of({})", np.finfo(x.dtype).dtype, x, cost=4)
    cost = 6 * count_words(x.dtype)
    return scale, x.code.apply("op::reciprocal({})", x.dtype, x * scale, cost=cost)


RULES: dict[str, Callable[..., Any]] = {"lu": _lu}
