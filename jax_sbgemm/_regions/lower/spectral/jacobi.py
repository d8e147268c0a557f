"""What Jacobi's methods for eigh and the SVD share: rotations, sweeps and sorting.

A step rotates columns 0 and 1, 2 and 3, and so on. Then the columns move on around a ring:

    0 <- 2 <- 4        With six columns, 5 stays. With five, 4 sits the step out.
    v         ^        After five steps all pairs have met, and each column is back in its place.
    1 -> 3 -> '
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from jax_sbgemm._ir import ceil_divide, dtypes
from jax_sbgemm._regions.lower.spectral.private import Exchange
from jax_sbgemm._regions.lower.spectral.roots import reciprocal_root, rough_reciprocal
from jax_sbgemm._regions.lower.spectral.subteam import (
    Matrix,
    Rows,
    Scaling,
    Subteam,
    in_loop,
)
from jax_sbgemm._regions.lower.team import Share
from jax_sbgemm._regions.scalar.code import INDEX, Scalar

# A matrix that needs more gets NaN. LAPACK's Jacobi method allows 30.
_MOST_SWEEPS = 60
_MOST_UNROLLED_STEPS = 3


class Rotation(NamedTuple):
    cosine: Scalar
    sine: Scalar

    def turned(self, x: Scalar, y: Scalar) -> tuple[Scalar, Scalar]:
        if x.constant == 0 and y.constant == 0:
            return x, y
        first = (x * self.cosine).minus_product(y, self.sine.conjugated())
        return first, (y * self.cosine).plus_product(x, self.sine)


class FastRotation(NamedTuple):
    """Leaves out the factor of the cosine, which halves the work but lengthens both columns."""

    of_y: Scalar
    of_x: Scalar

    def turned(self, x: Scalar, y: Scalar) -> tuple[Scalar, Scalar]:
        return x.minus_product(y, self.of_y.conjugated()), y.plus_product(x, self.of_x)


Turn = TypeVar("Turn", Rotation, FastRotation)


def tangent(lanes: Subteam, x: Scalar, y: Scalar, g: Scalar, when: Scalar) -> Scalar:
    """Returns that of the smaller rotation that makes [[x, g], [g*, y]] diagonal, or else 0."""
    ratio = tangent_over_g(lanes, x, y, lanes.squares([g]))
    return g * when.select((y < x).select(-ratio, ratio), lanes.number(0))


def tangent_over_g(lanes: Subteam, x: Scalar, y: Scalar, square: Scalar) -> Scalar:
    """Returns its size, from the square of g's."""
    half = (y - x) * lanes.number(0.5)
    square = square.plus_product(half, half)
    sum_of_sides = abs(half).plus_product(square, reciprocal_root(square, is_exact=False))
    return rough_reciprocal(sum_of_sides)


def rotation(lanes: Subteam, t: Scalar) -> Rotation:
    """A tangent of 0 gives exactly the identity."""
    cosine = reciprocal_root(lanes.squares([t], lanes.number(1)))
    return Rotation(cosine, t * cosine)


def count_own_pairs(n: int, lanes: int) -> int:
    """Each lane works out so many neighbouring rotations."""
    return ceil_divide(ceil_divide(n, 2), lanes)


def from_owners(lanes: Subteam | Exchange, own: Sequence[Turn], n: int) -> list[Turn]:
    """Gives every lane all of a step's rotations."""
    fields = lanes.from_owners([x for each in own for x in each], n // 2 * 2)
    return [type(own[0])(*fields[j : j + 2]) for j in range(0, len(fields), 2)]


def rotated(row: list[Scalar], rotations: Sequence[Turn]) -> list[Scalar]:
    pairs = (each.turned(*row[2 * nth : 2 * nth + 2]) for nth, each in enumerate(rotations))
    return [each for pair in pairs for each in pair] + row[2 * len(rotations) :]


def sources(n: int) -> np.ndarray:
    """Returns where each column was before a step."""
    ring, places = [*range(0, n, 2), *reversed(range(1, n - 1, 2))], np.arange(n, dtype=INDEX)
    places[ring] = np.roll(ring, -1)
    return places


def moved_on(row: list[Scalar]) -> list[Scalar]:
    return [row[j] for j in sources(len(row))]


def moved_among_lanes(lanes: Subteam, places: Sequence[tuple[int, int]], own: Rows) -> Rows:
    """Moves on what belongs to each column. `places` has its lane, and where in `own` it is."""
    origins, moved = dict(zip(places, (places[j] for j in sources(len(places))), strict=True)), []
    for nth, kept in enumerate(own):
        wanted = [origins.get((lane, nth), (lane, nth)) for lane in range(lanes.lanes)]
        owners, rows = np.array(wanted, INDEX)[lanes.lane].T
        for count, row in enumerate(np.unique(rows)):
            is_local = (owners == lanes.lane)[rows == row].all()
            taken = [x if is_local else lanes.take(x, owners) for x in own[row]]
            is_it = lanes.team.per_lane((rows == row) | (count == 0))
            kept = [*map(is_it.select, taken, kept)]
        moved.append(kept)
    return moved


def sweep(lanes: Subteam, n: int, state: Rows, step: Callable[[Rows], Rows], run: int = 1) -> Rows:
    """Its loop has a `run` of steps, between which columns move on with no instruction."""

    def repeated(count: int, carried: Rows) -> Rows:
        for _ in range(count):
            carried = step(carried)
        return carried

    if (steps := n - 1 + n % 2) > _MOST_UNROLLED_STEPS:
        state = in_loop(lanes.team, steps // run, state, lambda _, x: repeated(run, x))
        steps %= run
    return repeated(steps, state)


def usual_sweeps(n: int, dtype: np.dtype) -> float:
    return 1 if n <= 2 else 2.5 + math.log2(n) + dtypes.is_double(dtype)


def converged(
    lanes: Subteam,
    state: Rows,
    one_sweep: Callable[[Rows], Rows],
    usual: float,
) -> tuple[Scalar, Rows]:
    """Sweeps while the state's first scalar says so. Returns whether it gave up, and the rest.

    A matrix that is done waits for its neighbours, so further sweeps must not change its values.
    """

    def body(_: Scalar, carried: Rows) -> Rows:
        lanes.code.break_unless(lanes.code.any_in_warp(carried[0][0]))
        return one_sweep(carried)

    most = lanes.code.constant(_MOST_SWEEPS, INDEX)
    (goes_on,), *state = in_loop(lanes.team, most, state, body, usual)
    return lanes.any(goes_on), state


def fault_of(lanes: Subteam, gave_up: Scalar, scaling: Scaling) -> Scalar:
    """Returns NaN if the method gave up or an entry is not finite, and else 0."""
    return gave_up.select(lanes.number(math.nan), scaling.factor - scaling.factor)


def with_fault(x: Scalar, fault: Scalar) -> Scalar:
    """It also makes a zero positive. Idle rotations may have changed its sign."""
    return x + fault.converted(x.dtype)


def own_ranks(lanes: Subteam, keys: Sequence[Scalar], fault: Scalar) -> list[Scalar]:
    """Returns the places in a stable, ascending order of the keys that a lane is dealt."""
    per_lane, ranks = lanes.team.per_lane, []
    keys = [each + fault for each in keys]  # If all are NaN, they keep their places.
    for share in lanes.rows(len(keys)):
        own, rank = lanes.pick(keys, share), per_lane(share.at)
        for nth, other in enumerate(keys):
            if (nth > share.at).any():
                rank += (per_lane(nth > share.at) & (other < own)).converted(INDEX)
            if (nth < share.at).any():
                rank -= (per_lane(nth < share.at) & (own < other)).converted(INDEX)
        ranks.append(rank)
    return ranks


def store_values(
    lanes: Subteam, values: Matrix, own: Sequence[Scalar], ranks: Sequence[Scalar], fault: Scalar
) -> None:
    for share, each, rank in zip(lanes.rows(values.places.size), own, ranks, strict=True):
        row = Share(lanes.team.everywhere(0), share.owned)
        lanes.write(values, row, 0, with_fault(each, fault), rank)
