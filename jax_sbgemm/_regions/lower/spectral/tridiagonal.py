"""Diagonalizes a Hermitian matrix by reflectors to a real tridiagonal one, and then by QL.

It takes a sixth of the work of Jacobi's method, but its errors are relative to the largest value.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from jax_sbgemm._ir import ArrayType, dtypes
from jax_sbgemm._regions.lower.elementwise import apply
from jax_sbgemm._regions.lower.spectral.jacobi import Rotation, reciprocal_root, tangent
from jax_sbgemm._regions.lower.spectral.reflectors import Groups, Masks, reflector
from jax_sbgemm._regions.lower.spectral.subteam import Rows, Subteam, column, in_loop, parts
from jax_sbgemm._regions.lower.team import Share, Store
from jax_sbgemm._regions.scalar.code import INDEX, Scalar, count_words

_MOST_INSTRUCTIONS = 2400  # For the reflectors.
_MOST_SWEEPS, _USUAL_SWEEPS = 30, 2.1  # For each value. The first is LAPACK's limit.
_ROTATIONS_OF_A_BRANCH = 4
_DIAGONAL, _BESIDE = 0, 1


class _Band:
    """Each lane has a copy in shared memory, which it can index at run time with no barrier."""

    def __init__(self, lanes: Subteam, n: int) -> None:
        self._team = team = lanes.team
        self._buffer = team.allocate(ArrayType((2 * team.lanes * (n + 1),), lanes.real)).buffer

    def load(self, part: int, i: int, shift: Scalar | None = None) -> Scalar:
        return self._team.load(self._buffer, *self._place(part, i, shift))

    def store(
        self, part: int, i: int, x: Scalar, when: Scalar, shift: Scalar | None = None
    ) -> None:
        address, shift = self._place(part, i, shift)
        self._team.overwrite(Store(self._buffer, address, x, when, shift), when)

    def _place(self, part: int, i: int, shift: Scalar | None) -> tuple[np.ndarray, Scalar | None]:
        pitch = 2 * self._team.lanes
        address = np.arange(part, pitch, 2, dtype=INDEX) + i * pitch
        return address, shift and shift * shift.code.constant(pitch, INDEX)


def diagonalized(
    lanes: Subteam, lines: Sequence[Share], rows: Rows, vectors: Rows, is_wanted: Scalar
) -> tuple[Scalar, list[Scalar], Rows]:
    """Returns whether it gave up, all the values, and `vectors` times the eigenvectors.

    A lane has neighbouring `lines`. Unless it `is_wanted`, the matrix counts as diagonal.
    """
    team, n, count = lanes.team, len(rows[0]), len(rows)
    band, state = _Band(lanes, n), rows + vectors
    per_entry = (3 * count + 2 * len(vectors)) * (4 if dtypes.is_complex(lanes.dtype) else 1)
    per_entry += 2 * count_words(lanes.dtype) * (lanes.lanes > 1)
    groups = Groups(lanes, n - 1, lambda k: (n - k) * per_entry, _MOST_INSTRUCTIONS)
    team.barrier()
    for group in groups.all:
        step = functools.partial(_reflect, lanes, lines, band, is_wanted, len(group))
        right = groups.run(group, [row[group.start :] for row in state], step)
        state = [row[: group.start] + own for row, own in zip(state, right, strict=True)]
    for j in range(n):
        lane, nth = divmod(j, count)
        band.store(_DIAGONAL, j, lanes.take(parts(state[nth][j])[0], lane), team.always)
    for part, i in (_BESIDE, n - 1), (_DIAGONAL, n):
        band.store(part, i, lanes.number(0), team.always)
    gave_up, vectors = _Ql(lanes, band, n).run(state[count:])
    return gave_up, [band.load(_DIAGONAL, j) for j in range(n)], _with_fixed_signs(lanes, vectors)


def _with_fixed_signs(lanes: Subteam, vectors: Rows) -> Rows:
    """Gives each vector a positive product with one that has no pattern.

    One sweep more can flip a sign, so the rounding of a recomputed matrix would often decide it.
    """
    golden, n = (math.sqrt(5) - 1) / 2, len(vectors[0])
    numbers = (i.owned * (0.5 + i.at**2 * golden % 1) for i in lanes.rows(n))
    weights, phases = [lanes.team.per_lane(each.astype(lanes.dtype)) for each in numbers], []
    for j in range(n):
        product = lanes.total(lanes.dot(column(vectors, j), weights))
        if dtypes.is_complex(lanes.dtype):
            square = lanes.squares([product])
            phase = product * reciprocal_root(lanes, square, is_exact=True)
            phases.append((square > lanes.least_square).select(phase, lanes.one))
        else:
            phases.append((product < lanes.zero).select(-lanes.one, lanes.one))
    return [[*map(Scalar.__mul__, row, phases)] for row in vectors]


def _reflect(
    lanes: Subteam,
    lines: Sequence[Share],
    band: _Band,
    is_wanted: Scalar,
    steps: int,
    k: int,
    shift: Scalar | None,
    state: Rows,
) -> Rows:
    """Clears column `k + shift` from both sides. The state's rows start at column k."""
    count, code = len(lines), lanes.code
    rows, vectors, x = state[:count], state[count:], [row[0] for row in state[:count]]
    owner: int | Scalar = (k + 1) // count
    if shift:
        for nth in range(1, steps):
            x = [
                shift.equals(nth).select(row[nth], each) for row, each in zip(rows, x, strict=True)
            ]
        owner = apply(
            "div", INDEX, shift + code.constant(k + 1, INDEX), code.constant(count, INDEX)
        )
    masks = [Masks.of(lanes, i, k + 1, shift) for i in lines]
    # Adding 0 drops a zero's sign, which waiting for a graded neighbour may have changed.
    x = [is_wanted.select(each + lanes.zero, lanes.zero) for each in x]
    tau, beta, v = reflector(lanes, x, masks, owner)
    band.store(_BESIDE, k, beta, lanes.team.always, shift)
    if tau.constant == 0:
        return state

    def whole(own: Sequence[Scalar]) -> list[Scalar]:
        """Returns all lanes' entries after the kth, conjugated."""
        places = (divmod(j, count) for j in range(k + 1, k + len(rows[0])))
        return [lanes.take(own[nth], lane).conjugated() for lane, nth in places]

    def less(row: list[Scalar], factor: Scalar, others: Sequence[Scalar]) -> list[Scalar]:
        pairs = zip(row[1:], others, strict=True)
        return (
            row
            if factor.constant == 0
            else [row[0], *(y.minus_product(factor, z) for y, z in pairs)]
        )

    # H^H A H = A - v w^H - w v^H, where p = tau A v and w = p - tau (p^H v) v / 2.
    all_v = whole(v)
    p = [tau * lanes.dot(all_v, row[1:]) for row in state]
    half = tau * lanes.total(lanes.dot(p[:count], v)) * lanes.number(0.5)
    all_w = whole(w := [y.minus_product(half, z) for y, z in zip(p, v, strict=False)])
    rows = [less(less(row, y, all_w), z, all_v) for row, y, z in zip(rows, v, w, strict=True)]
    return rows + [less(row, y, all_v) for row, y in zip(vectors, p[count:], strict=True)]


class _Ql:
    """Sweeps with Wilkinson's shift, from the last row up to the first that is not yet found.

    Matrices differ in that row. A warp runs each rotation that one of its matrices needs.
    """

    def __init__(self, lanes: Subteam, band: _Band, n: int) -> None:
        self._lanes, self._band, self._n = lanes, band, n
        self._last = lanes.code.constant(n - 1, INDEX)
        sizes = (abs(band.load(_DIAGONAL, i)) + abs(band.load(_BESIDE, i)) for i in range(n))
        largest = functools.reduce(lambda x, y: (y > x).select(y, x), sizes)
        self._negligible = largest * lanes.number(float(np.finfo(lanes.real).eps) / 2)

    def run(self, vectors: Rows) -> tuple[Scalar, Rows]:
        team, n, code = self._lanes.team, self._n, self._lanes.code
        most, start = code.constant(_MOST_SWEEPS * n, INDEX), [[code.constant(0, INDEX)], *vectors]
        (first,), *vectors = in_loop(team, most, start, self._sweep, _USUAL_SWEEPS * n)
        return first < self._last, vectors

    def _sweep(self, _: Scalar, state: Rows) -> Rows:
        lanes, band, n, code = self._lanes, self._band, self._n, self._lanes.code
        (first,), *vectors = state
        code.break_unless(code.any_in_warp(first < self._last))
        is_coupled = abs(band.load(_BESIDE, 0, first)) > self._negligible
        first = is_coupled.select(
            first, apply("min", INDEX, first + code.constant(1, INDEX), self._last)
        )
        x, y, g = (
            band.load(part, i, first) for part, i in ((_DIAGONAL, 0), (_DIAGONAL, 1), (_BESIDE, 0))
        )
        is_coupled = abs(g) > self._negligible
        shift = x.minus_product(g, tangent(lanes, x, y, g, is_coupled))
        top = is_coupled.select(first, code.constant(n, INDEX))
        carried = [band.load(_DIAGONAL, n - 1) - shift, lanes.number(1), lanes.number(0)]
        for end in range(n - 1, 0, -_ROTATIONS_OF_A_BRANCH):
            own = slice(start := max(end - _ROTATIONS_OF_A_BRANCH, 0), end + 1)
            rotate = functools.partial(self._rotate, start, top, shift)
            is_needed = code.any_in_warp(top < code.constant(end, INDEX))
            touched = [carried, *(row[own] for row in vectors)]
            carried, *touched = in_loop(lanes.team, is_needed, touched, rotate, end / n)
            for row, new in zip(vectors, touched, strict=True):
                row[own] = new
        pivot, cosine, sine = carried
        band.store(_DIAGONAL, 0, shift.plus_product(cosine, pivot), is_coupled, first)
        band.store(_BESIDE, 0, sine * pivot, is_coupled, first)
        return [[first], *vectors]

    def _rotate(self, start: int, top: Scalar, shift: Scalar, _: Scalar, state: Rows) -> Rows:
        """Takes the vectors' columns from `start` on. Above `top`, it changes nothing."""
        lanes, band, ((pivot, cosine, sine), *vectors) = self._lanes, self._band, state
        zero, one = lanes.number(0), lanes.number(1)
        for i in reversed(range(start, start + len(vectors[0]) - 1)):
            is_wanted = top < lanes.code.constant(i + 1, INDEX)
            d, e = band.load(_DIAGONAL, i) - shift, band.load(_BESIDE, i)
            inverse = reciprocal_root(lanes, square := lanes.squares([e, pivot]), is_exact=True)
            turns = is_wanted & (square > lanes.least_square)
            c, s = turns.select(pivot * inverse, one), turns.select(e * inverse, zero)
            g, length = cosine * e, (c * pivot).plus_product(s, e)
            new = shift.plus_product(cosine, pivot).plus_product(s, (c * g).plus_product(s, d))
            band.store(_DIAGONAL, i + 1, new, is_wanted)
            band.store(_BESIDE, i + 1, sine * length, is_wanted)
            pivot = is_wanted.select((c * d).minus_product(s, g), pivot)
            cosine, sine = is_wanted.select(c, cosine), is_wanted.select(s, sine)
            for row in vectors:
                row[i - start : i - start + 2] = Rotation(c, s).turned(
                    *row[i - start : i - start + 2]
                )
        return [[pivot, cosine, sine], *vectors]
