"""Splits a few long reductions among all lanes, which then combine their parts by shuffles.

Every lane of a run ends with the total, so a lone result needs no buffer and no barrier.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jax_sbgemm._kernels.common.hardware import WARP
from jax_sbgemm._regions.lower.team import Share, Team
from jax_sbgemm._regions.scalar.code import INDEX, Scalar

FEWEST_TERMS = 8


class Split(NamedTuple):
    parts: int  # So many neighbouring lanes share a result.
    result: Share
    terms: list[Share]

    @classmethod
    def of(cls, team: Team, count: int, length: int, dtype: np.dtype) -> "Split | None":
        """Plans `count` reductions of `length` terms. Only a while loop's code is written so."""
        longest = 1 << (length // 2).bit_length() >> 1
        parts = min(team.lanes >> (count - 1).bit_length(), longest, WARP)
        if not team.has_while or length < FEWEST_TERMS or parts < 2:
            return None
        nth, part = np.divmod(np.arange(team.lanes, dtype=INDEX), parts)
        result = Share(np.minimum(nth, count - 1), (nth < count) & (part == 0))
        return cls(parts, result, team.columns(length, parts, dtype))


def over_lanes(
    team: Team, lanes: int, own: Scalar, combine: Callable[[Scalar, Scalar], Scalar]
) -> Scalar:
    """Reduces over each run of `lanes`. `combine` is commutative, so that all get the same bits."""
    lane = np.arange(team.lanes, dtype=INDEX)
    word = own.dtype if own.dtype.itemsize >= INDEX.itemsize else INDEX
    for bit in range(lanes.bit_length() - 1):
        other = team.code.shuffle(
            own.converted(word), lanes, team.per_lane((lane ^ 1 << bit) % lanes)
        )
        own = combine(own, other.converted(own.dtype))
    return own
