"""Finds the pivot of a column, and divides by it. Rows stay in their lanes and trade positions."""

from typing import NamedTuple

import numpy as np

from jax_sbgemm._ir import ArrayType
from jax_sbgemm._kernels.common.hardware import WARP
from jax_sbgemm._regions.lower.division import Divisor
from jax_sbgemm._regions.lower.team import Team
from jax_sbgemm._regions.scalar.code import BOOL, INDEX, Scalar
from jax_sbgemm._regions.scalar.opcodes import Opcode


class Swap(NamedTuple):
    chosen: Scalar  # The position that the pivot's row had.
    # For each of a lane's rows.
    are_pivots: list[Scalar]
    positions: list[Scalar]
    are_below: list[Scalar]


def swap_rows(team: Team, column: list[Scalar], positions: list[Scalar], j: Scalar, m: int) -> Swap:
    """Brings the pivot of column j, of m rows, to position j."""
    chosen = find_pivot(team, column, positions, j, m)
    are_pivots = [each.equals(chosen) for each in positions]
    pairs = zip(are_pivots, positions, strict=True)
    positions = [it_is.select(j, x.equals(j).select(chosen, x)) for it_is, x in pairs]
    are_below = [each > j for each in positions]
    return Swap(chosen, are_pivots, positions, are_below)


def multiplier(entry: Scalar, pivot: Scalar) -> Scalar:
    """LAPACK leaves the column of a zero pivot as it is."""
    one = pivot.code.constant(1, pivot.dtype)
    return Divisor.of(pivot.equals(0).select(one, pivot)).divide(entry)


def find_pivot(
    team: Team, column: list[Scalar], positions: list[Scalar], j: Scalar, m: int
) -> Scalar:
    """Returns the position of the first largest entry, from position j on."""
    code, dtype, lanes = team.code, column[0].dtype, min(team.lanes, WARP)
    chosen = code.apply(Opcode.FIND_PIVOT, INDEX, *column, *positions, j, immediates=(lanes, m))
    if team.lanes <= WARP:
        return chosen
    # A lane has one row. Each warp offers its best, or a key of 0 if it has no row left.
    (entry,), (position,) = column, positions
    bits = np.dtype(f"u{np.finfo(dtype).dtype.itemsize}")
    key = code.apply(Opcode.PIVOT_KEY, bits, entry, position, j, immediates=(m,))
    source = code.apply(Opcode.FIRST_LANE, INDEX, position.equals(chosen), immediates=(WARP,))
    warp, lane = np.divmod(np.arange(team.lanes, dtype=INDEX), WARP)
    offers = [team.allocate(ArrayType((2,), x)) for x in (bits, INDEX)]
    for offer, own in zip(offers, (code.shuffle(key, WARP, source), chosen), strict=True):
        team.write(offer, warp, own, team.per_lane(lane == 0))
    team.barrier()
    keys, places = ([team.read(x, team.everywhere(nth)) for nth in (0, 1)] for x in offers)
    is_first = code.apply(Opcode.PIVOT_WINS, BOOL, *keys, *places)
    return is_first.select(*places)
