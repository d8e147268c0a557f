"""A sweep of Jacobi's one-sided method, whose rotations make the columns of A V orthogonal."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from jax_sbgemm._ir import ceil_divide
from jax_sbgemm._regions.lower.spectral import jacobi
from jax_sbgemm._regions.lower.spectral.private import Exchange
from jax_sbgemm._regions.lower.spectral.roots import (
    approximate_reciprocal,
    reciprocal_root,
    rough_reciprocal,
)
from jax_sbgemm._regions.lower.spectral.subteam import (
    MOST_WORDS,
    Rows,
    Subteam,
    column,
    parts,
    transposed,
)
from jax_sbgemm._regions.scalar.code import Scalar, count_words

# Each step may double a column's squared length. Any scaling leaves room for so many steps.
_HARMLESS_STEPS = 16
_FEWEST_TO_EXCHANGE = 8  # Of lanes, and of pairs.


class Sweep:
    """The state has whether the matrix still needs sweeps, a lane's rows of A V, and those of V.

    Within a sweep the columns grow. The lane that works out a pair's rotation has, for each of the
    two, its true squared length and the factor by which that has grown. Those move on with them.
    """

    def __init__(self, lanes: Subteam, m: int, n: int) -> None:
        self._lanes, self._n, self._count = lanes, n, ceil_divide(m, lanes.lanes)
        self._limits = limits = np.finfo(lanes.real)
        self._rounding = float(limits.eps) ** 2 * max(m / 4, 2.25)  # Of a squared cosine.
        self._least = lanes.number(float(limits.tiny) ** (1 / 3))
        self.spare_bits = max(n + 1 - _HARMLESS_STEPS, 0) // 2
        self._paired = paired = 2 * ceil_divide(n // 2, lanes.lanes)
        self._places = [divmod(j, paired) for j in range(n - n % 2)] + [(0, paired)] * (n % 2)
        is_wide = min(lanes.lanes, n // 2) >= _FEWEST_TO_EXCHANGE
        self._among = Exchange(lanes, paired // 2, paired) if is_wide else lanes

    def run(self, state: Rows) -> Rows:
        lanes, n, ((is_active,), *rows) = self._lanes, self._n, state
        squares = [lanes.squares(column(rows[: self._count], j)) for j in range(n)]
        pairs = lanes.totals_for_owners([squares[j : j + 2] for j in range(0, n - 1, 2)])
        squares = [x for pair in pairs for x in pair] + [*map(lanes.total, squares[n - n % 2 :])]
        # The steps carry the sums of their squared cosines and tangents too.
        state = [[lanes.number(0)] * 2, *([x, lanes.number(1)] for x in squares)]
        # With two steps in its body, a loop moves no registers. One that spills gains nothing.
        run = 2 if len(rows) * n * count_words(lanes.dtype) <= MOST_WORDS else 1
        step = functools.partial(self._step, is_active)
        sums, *state = jacobi.sweep(lanes, n, state + rows, step, run)
        # A sweep leaves behind at most about the product of its cosines' norm and its tangents'.
        cosines, tangents = map(lanes.total, sums)
        goes_on = cosines * (cosines + tangents) > lanes.number(
            float(n / 2 * self._limits.eps) ** 2
        )
        own = [reciprocal_root(x) for _, x in state[: len(squares)]]
        scales = [lanes.take(own[nth], lane) for lane, nth in self._places]
        rows = [[*map(Scalar.__mul__, row, scales)] for row in state[len(squares) :]]
        return [[is_active & goes_on], *rows]

    def has_lost_a_direction(self, squares: Sequence[Scalar]) -> Scalar:
        """Says whether a column is so short that `_step` cannot see its cosines."""
        ratio = self._lanes.number(math.sqrt(self._limits.tiny))
        least = self._least.plus_product(functools.reduce(Scalar.__add__, squares), ratio)
        return functools.reduce(Scalar.__or__, (each < least for each in squares))

    def _step(self, is_active: Scalar, state: Rows) -> Rows:
        lanes, n, (sums, *state) = self._lanes, self._n, state
        own, rows = state[: self._paired + n % 2], state[self._paired + n % 2 :]
        columns, rotations = transposed(rows[: self._count]), []
        products = [[lanes.dot(*columns[j : j + 2])] for j in range(0, n - 1, 2)]
        for nth, (g,) in enumerate(self._among.totals_for_owners(products)):
            pair = slice(2 * nth, 2 * nth + 2)
            rotation, own[pair], squares = self._rotation(is_active, own[pair], g)
            rotations.append(rotation)
            sums = [*map(Scalar.__add__, sums, squares)]
        rotations = jacobi.from_owners(self._among, rotations, n)
        rows = [jacobi.moved_on(jacobi.rotated(row, rotations)) for row in rows]
        return [sums, *jacobi.moved_among_lanes(lanes, self._places, own), *rows]

    def _rotation(
        self, is_active: Scalar, pair: Rows, g: Scalar
    ) -> tuple[jacobi.FastRotation, Rows, list[Scalar]]:
        """Also returns the pair's new lengths and growths, and its squared cosine and tangent."""
        lanes, ((x, of_x), (y, of_y)) = self._lanes, pair
        # Their squares might overflow. After cancellation, x and y may be far too small to bound g.
        total = sum(map(abs, (x, y, *parts(g))), self._least)
        scale = approximate_reciprocal(total)
        shrunk = g * scale * rough_reciprocal(of_x * of_y)
        square = lanes.number(float(self._limits.tiny))  # It keeps `ratio` finite.
        for pair_of_parts in zip(parts(shrunk), parts(g * scale), strict=True):
            square = square.plus_product(*pair_of_parts)
        gram = x * scale, y * scale, square
        floor = lanes.number(64 * float(self._limits.tiny) / self._rounding)
        cosine = gram[2] * approximate_reciprocal(floor + abs(gram[0] * gram[1]))
        rotates = is_active & (cosine > lanes.number(self._rounding))
        # Each step waits for `ratio`, so it is the last factor.
        signed = rotates.select((gram[1] < gram[0]).select(-shrunk, shrunk), lanes.zero)
        ratio = jacobi.tangent_over_g(lanes, *gram)
        rotation = jacobi.FastRotation(signed * of_x * ratio, signed * of_y * ratio)
        fall, growth = _real_dot(lanes, signed, g) * ratio, _real_dot(lanes, *rotation)
        of_x, of_y = (each.plus_product(each, growth) for each in (of_x, of_y))
        return rotation, [[x - fall, of_x], [y + fall, of_y]], [cosine, growth]


def _real_dot(lanes: Subteam, x: Scalar, y: Scalar) -> Scalar:
    return lanes.dot(parts(x), parts(y))
