"""What Jacobi's methods for eigh and the SVD share: rotations, sweeps and sorting.

A step rotates columns 0 and 1, 2 and 3, and so on. Then the columns move on around a ring:

    0 <- 2 <- 4        With six columns, 5 stays. With five, 4 sits the step out.
    v         ^        After five steps all pairs have met, and each column is back in its place.
    1 -> 3 -> '
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jax_sbgemm._ir import ceil_divide, dtypes
from jax_sbgemm._regions.lower.elementwise import apply
from jax_sbgemm._regions.lower.spectral.subteam import (
    Matrix,
    Rows,
    Scaling,
    Subteam,
    in_loop,
    parts,
)
from jax_sbgemm._regions.scalar.code import BOOL, INDEX, Scalar
from jax_sbgemm._regions.scalar.opcodes import Opcode

# A matrix that needs more gets NaN. LAPACK's Jacobi method allows 30.
_MOST_SWEEPS = 60
_MOST_UNROLLED_STEPS = 3


class Rotation(NamedTuple):
    cosine: Scalar
    sine: Scalar

    def turned(self, x: Scalar, y: Scalar) -> tuple[Scalar, Scalar]:
        if x.constant == 0 and y.constant == 0:
            return x, y
        if self.sine.dtype != x.dtype:  # A real rotation turns each part alone.
            pairs = zip(*map(self.turned, parts(x), parts(y)), strict=True)
            x, y = (apply("complex", x.dtype, *each) for each in [*pairs])
            return x, y
        first = (x * self.cosine).minus_product(y, self.sine.conjugated())
        return first, (y * self.cosine).plus_product(x, self.sine)


def is_coupled(lanes: Subteam, x: Scalar, y: Scalar, g: Scalar, tolerance: float) -> Scalar:
    """Says whether g counts in [[x, g], [g*, y]]. Small x and y so keep their own digits."""
    least = lanes.number(64 * float(np.finfo(lanes.real).tiny))
    return lanes.squares([g]) > least.plus_product(abs(x * y), lanes.number(tolerance**2))


def tangent(lanes: Subteam, x: Scalar, y: Scalar, g: Scalar, when: Scalar) -> Scalar:
    """Returns that of the smaller rotation that makes [[x, g], [g*, y]] diagonal, or else 0."""
    half = (y - x) * lanes.number(0.5)
    square = lanes.squares([half, g])
    sum_of_sides = abs(half).plus_product(square, reciprocal_root(lanes, square, is_exact=False))
    scale = lanes.code.apply(Opcode.APPROXIMATE_RECIPROCAL, lanes.real, sum_of_sides)
    for _ in range(2 * dtypes.is_double(lanes.real)):
        scale = scale.plus_product(scale, lanes.number(1).minus_product(sum_of_sides, scale))
    return when.select(g * (y < x).select(-scale, scale), lanes.code.constant(0, g.dtype))


def rotation(lanes: Subteam, t: Scalar) -> Rotation:
    """A tangent of 0 gives exactly the identity."""
    cosine = reciprocal_root(lanes, lanes.squares([t], lanes.number(1)), is_exact=True)
    return Rotation(cosine, t * cosine)


def reciprocal_root(lanes: Subteam, x: Scalar, is_exact: bool) -> Scalar:
    """Refines it by Newton's steps. Unless it `is_exact`, it may be two ulps off."""
    y = lanes.code.apply(Opcode.APPROXIMATE_RSQRT, lanes.real, x)
    for _ in range(2 if dtypes.is_double(lanes.real) else int(is_exact)):
        y = y.plus_product(y * lanes.number(0.5), lanes.number(1).minus_product(x * y, y))
    return y


def count_own_pairs(n: int, lanes: int) -> int:
    """Each lane works out so many neighbouring rotations."""
    return ceil_divide(ceil_divide(n, 2), lanes)


def from_owners(lanes: Subteam, own: Sequence[Rotation], n: int) -> list[Rotation]:
    """Gives every lane all of a step's rotations."""
    places = (divmod(pair, len(own)) for pair in range(n // 2))
    return [Rotation(*(lanes.take(x, lane) for x in own[nth])) for lane, nth in places]


def rotated(rows: Rows, rotations: Sequence[Rotation]) -> Rows:
    def of_row(row: list[Scalar]) -> list[Scalar]:
        pairs = map(Rotation.turned, rotations, row[::2], row[1::2])
        return [each for pair in pairs for each in pair] + row[2 * len(rotations) :]

    return [*map(of_row, rows)]


def sources(n: int) -> np.ndarray:
    """Returns where each column was before a step."""
    ring, places = [*range(0, n, 2), *reversed(range(1, n - 1, 2))], np.arange(n, dtype=INDEX)
    places[ring] = np.roll(ring, -1)
    return places


def moved_on(rows: Rows) -> Rows:
    return [[row[j] for j in sources(len(row))] for row in rows]


def sweep(lanes: Subteam, n: int, state: Rows, step: Callable[[Rows], Rows]) -> Rows:
    if (steps := n - 1 + n % 2) > _MOST_UNROLLED_STEPS:
        return in_loop(lanes.team, steps, state, lambda _, carried: step(carried))
    for _ in range(steps):
        state = step(state)
    return state


def usual_sweeps(n: int, dtype: np.dtype) -> float:
    return 1 if n <= 2 else 2.5 + math.log2(n) + dtypes.is_double(dtype)


def converged(
    lanes: Subteam,
    state: Rows,
    one_sweep: Callable[[Rows], Rows],
    vote: Callable[[Scalar], Scalar],
    usual: float,
) -> tuple[Scalar, Rows]:
    """Sweeps while the state's first scalar says so. Returns whether it gave up, and the rest.

    A matrix that is done waits for its neighbours, so further sweeps must not change its values.
    """

    def body(_: Scalar, carried: Rows) -> Rows:
        lanes.code.break_unless(vote(carried[0][0]))
        return one_sweep(carried)

    most = lanes.code.constant(_MOST_SWEEPS, INDEX)
    (goes_on,), *state = in_loop(lanes.team, most, state, body, usual)
    return lanes.any(goes_on), state


def fault_of(lanes: Subteam, gave_up: Scalar, scaling: Scaling) -> Scalar:
    """Returns NaN if the method gave up or an entry is not finite, and else 0."""
    return gave_up.select(lanes.number(math.nan), scaling.factor - scaling.factor)


def ranks(lanes: Subteam, keys: Sequence[Scalar], descending: bool = False) -> list[Scalar]:
    """Returns the place of each in a stable order. All lanes have all the keys."""
    per_lane, own_ranks = lanes.team.per_lane, []
    for share in lanes.rows(len(keys)):
        own, rank = keys[share.at[0]], lanes.code.constant(0, INDEX)
        for nth in np.unique(share.at)[1:]:
            own = per_lane(share.at == nth).select(keys[nth], own)
        for nth, other in enumerate(keys):
            if other is not own or (share.at != nth).any():
                pair = (own, other) if descending else (other, own)
                is_before = lanes.code.apply(
                    Opcode.SORTS_BEFORE, BOOL, *pair, per_lane(nth < share.at)
                )
                rank += is_before.converted(INDEX)
        own_ranks.append(rank)
    places = (divmod(nth, lanes.lanes) for nth in range(len(keys)))
    return [lanes.take(own_ranks[nth], lane) for nth, lane in places]


def store_sorted(
    lanes: Subteam, matrix: Matrix, rows: Rows, order: Sequence[Scalar], fault: Scalar
) -> None:
    """Adding `fault` also makes a zero positive. Idle rotations may have changed its sign."""
    for i, row in zip(lanes.rows(len(matrix.places)), rows, strict=True):
        for each, rank in zip(row, order, strict=True):
            lanes.write(matrix, i, 0, each + fault.converted(each.dtype), rank)
