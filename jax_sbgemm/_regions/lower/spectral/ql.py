"""The QL method, for a real tridiagonal matrix."""

import functools

import numpy as np

from jax_sbgemm._regions.lower.elementwise import apply
from jax_sbgemm._regions.lower.spectral.jacobi import Rotation, tangent
from jax_sbgemm._regions.lower.spectral.private import Private
from jax_sbgemm._regions.lower.spectral.roots import reciprocal_root
from jax_sbgemm._regions.lower.spectral.subteam import Rows, Subteam, in_loop, larger
from jax_sbgemm._regions.scalar.code import INDEX, Scalar

DIAGONAL, BESIDE = 0, 1  # The parts of a band's entry.
_MOST_SWEEPS, _USUAL_SWEEPS = 30, 1.8  # For each value. The first is LAPACK's limit.
_ROTATIONS_OF_A_BRANCH = 4


def new_band(lanes: Subteam, n: int) -> Private:
    """Each lane has a copy, to index at run time. Zeros after it let a lane look ahead."""
    band = Private(lanes, n + 2, 2, lanes.real)
    for i, part in (n - 1, BESIDE), (n, DIAGONAL), (n, BESIDE), (n + 1, DIAGONAL):
        band.store(i, part, lanes.number(0), lanes.team.always)
    return band


class Ql:
    """Sweeps with Wilkinson's shift, from the last row up to the first that is not yet found.

    Matrices differ in that row. A warp runs each rotation that one of its matrices needs.
    """

    def __init__(self, lanes: Subteam, band: Private, n: int) -> None:
        self._lanes, self._band, self._n = lanes, band, n
        self._last = lanes.code.constant(n - 1, INDEX)
        sizes = (abs(band.load(i, DIAGONAL)) + abs(band.load(i, BESIDE)) for i in range(n))
        largest = functools.reduce(larger, sizes)
        self._negligible = largest * lanes.number(float(np.finfo(lanes.real).eps) / 2)

    def run(self, vectors: Rows) -> tuple[Scalar, Rows]:
        """Returns whether it gave up, and the turned vectors. The band then has the values."""
        team, n, code = self._lanes.team, self._n, self._lanes.code
        most, corner = code.constant(_MOST_SWEEPS * n, INDEX), self._band.load
        state = [self._next_sweep(code.constant(0, INDEX), corner(0, DIAGONAL), corner(0, BESIDE))]
        (first, *_), *vectors = in_loop(team, most, state + vectors, self._sweep, _USUAL_SWEEPS * n)
        return first < self._last, vectors

    def _next_sweep(self, first: Scalar, x: Scalar, g: Scalar) -> list[Scalar]:
        """Takes the first row that was not found, with its entries.

        Returns the one that is not found now, the sweep's top row, and its shift.
        """
        lanes, code = self._lanes, self._lanes.code
        places = (1, DIAGONAL), (1, BESIDE), (2, DIAGONAL)
        y, h, z = (self._band.load(*place, first) for place in places)
        stays, after = abs(g) > self._negligible, first + code.constant(1, INDEX)
        first = stays.select(first, apply("min", INDEX, after, self._last))
        x, y, g = map(stays.select, (x, y, g), (y, z, h))
        is_coupled = abs(g) > self._negligible
        shift = x.minus_product(g, tangent(lanes, x, y, g, is_coupled))
        return [first, is_coupled.select(first, code.constant(self._n, INDEX)), shift]

    def _sweep(self, _: Scalar, state: Rows) -> Rows:
        lanes, band, n, code = self._lanes, self._band, self._n, self._lanes.code
        (first, top, shift), *vectors = state
        code.break_unless(code.any_in_warp(first < self._last))
        carried = [band.load(n - 1, DIAGONAL) - shift, lanes.number(1), lanes.number(0)]
        for end in range(n - 1, 0, -_ROTATIONS_OF_A_BRANCH):
            own = slice(start := max(end - _ROTATIONS_OF_A_BRANCH, 0), end + 1)
            rotate = functools.partial(self._rotate, start, top, shift)
            touched = [carried, *(row[own] for row in vectors)]
            if end == n - 1:
                carried, *touched = rotate(top, touched)
            else:
                is_needed = code.any_in_warp(top < code.constant(end, INDEX))
                carried, *touched = in_loop(lanes.team, is_needed, touched, rotate, end / n)
            for row, new in zip(vectors, touched, strict=True):
                row[own] = new
        # A matrix that sat the sweep out has a sine of 0, and its first row is found.
        pivot, cosine, sine = carried
        x, g = shift.plus_product(cosine, pivot), sine * pivot
        following = self._next_sweep(first, x, g)
        band.store(0, DIAGONAL, x, top < self._last, first)
        band.store(0, BESIDE, g, top < self._last, first)
        return [following, *vectors]

    def _rotate(self, start: int, top: Scalar, shift: Scalar, _: Scalar, state: Rows) -> Rows:
        """Takes the vectors' columns from `start` on. Above `top`, it changes nothing."""
        lanes, band, ((pivot, cosine, sine), *vectors) = self._lanes, self._band, state
        zero, one = lanes.number(0), lanes.number(1)
        for i in reversed(range(start, start + len(vectors[0]) - 1)):
            is_wanted = top < lanes.code.constant(i + 1, INDEX)
            d, e = band.load(i, DIAGONAL), band.load(i, BESIDE)
            inverse = reciprocal_root(square := lanes.squares([e, pivot]))
            turns = is_wanted & (square > lanes.least_square)
            c, inverse = turns.select(pivot * inverse, one), turns.select(inverse, zero)
            s = e * inverse
            following = (c * (d - shift)).minus_product(s, cosine * e)
            # The trace does not change.
            new = d.minus_product(c, following).plus_product(cosine, pivot)
            band.store(i + 1, DIAGONAL, new, is_wanted)
            band.store(i + 1, BESIDE, sine * (square * inverse), is_wanted)
            pivot, cosine, sine = map(is_wanted.select, (following, c, s), (pivot, cosine, sine))
            for row in vectors:
                pair = slice(i - start, i - start + 2)
                row[pair] = Rotation(c, s).turned(*row[pair])
        return [[pivot, cosine, sine], *vectors]
