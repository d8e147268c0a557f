"""A product's sums where a scalar is a vector, so that only a small tile fits in registers."""

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from jax_sbgemm._ir import ArrayType, ceil_divide, dtypes
from jax_sbgemm._regions.lower import fma_sums, shifted
from jax_sbgemm._regions.lower.fma_sums import Factor
from jax_sbgemm._regions.lower.team import Share, Team, Tile, Value
from jax_sbgemm._regions.scalar.code import INDEX, Scalar
from jax_sbgemm._regions.scalar.opcodes import Opcode

_MOST_UNROLLED_FMAS = 600
_FEWEST_SUMS = 8  # That keep two FMA units busy.
_LONGEST_UNROLLED_SUM, _TERMS_OF_A_STEP = 16, 4
_FEWEST_TERMS_OF_A_VECTOR = 8


def share(team: Team, place: int) -> Share:
    return Share(team.everywhere(place), np.ones(1, bool))


def is_long(team: Team, places: np.ndarray, a: Factor) -> bool:
    fmas = a.terms * (4 if dtypes.is_complex(a.accumulator) else 1)
    if team.is_looped and min(places.shape[1:]) == 1:  # Else one sum would run at a time.
        return max(places.shape[1:]) > 1 and a.terms >= _FEWEST_TERMS_OF_A_VECTOR
    return places.size * fmas > _MOST_UNROLLED_FMAS and min(*places.shape[1:], a.terms) > 1


def unrolled(team: Team, places: np.ndarray, *factors: Factor) -> tuple[list[Share], list[Scalar]]:
    """`places` has the result's elements, as a stack of matrices."""
    (height, width), (count, m, n) = _tile(team, factors[0]), places.shape
    shares, totals = [], []
    for nth, i, j in itertools.product(range(count), range(0, m, height), range(0, n, width)):
        shares += (own := [share(team, x) for x in places[nth, i : i + height, j : j + width].flat])
        totals += fma_sums.sums(team, own, *factors)
    return shares, totals


def by_rows(team: Team, result: ArrayType, *factors: Factor) -> Iterator[Tile]:
    """For a team that is a vector. It converts each element once, and not each term."""
    dtype, runs = factors[0].accumulator, team.runs(result, keeps_rows=True)
    wide = dtype if dtype.itemsize > 1 else np.dtype(np.int16)  # No vector multiplies bytes.
    a, b = (x._replace(value=_converted(team, x.value, wide), accumulator=wide) for x in factors)
    count = max(math.prod(_tile(team, a)), _FEWEST_SUMS // dtypes.count_parts(dtype))
    for parts in _evenly(len(runs[0]), 3 if len(runs[0]) == 3 else 2):
        for rows in _evenly(len(runs), count // len(parts)):
            shares = [runs[i][j] for i in rows for j in parts]
            yield shares, [each.converted(dtype) for each in fma_sums.sums(team, shares, a, b)]


def _converted(team: Team, value: Value, dtype: np.dtype) -> Value:
    if value.dtype == dtype:
        return value
    wide = ArrayType(value.shape, dtype)
    runs = team.runs(wide, keeps_rows=min(value.shape[-1:], default=1) > team.lanes)
    tiles = (([x], [team.read(value, x.at).converted(dtype)]) for run in runs for x in run)
    return team.stored_in_turn(wide, tiles)


def by_dots(team: Team, places: np.ndarray, *factors: Factor) -> tuple[list[Share], list[Scalar]]:
    """For a vector of bytes. It holds a square of sums, whose factors serve other squares too."""
    (count, m, n), terms = places.shape, factors[0].terms
    place, term = np.divmod(np.arange(team.lanes, dtype=INDEX), 4)
    width = min(n, max(math.isqrt(team.lanes // 4), team.lanes // 4 // m))
    height, zero = team.lanes // 4 // width, team.code.constant(0, factors[0].accumulator)
    shares, totals = [], []
    for nth, top, left in itertools.product(range(count), range(0, m, height), range(0, n, width)):
        i, j, total = top + place // width, left + place % width, zero
        at = places[nth, np.minimum(i, m - 1), np.minimum(j, n - 1)]
        for k in (first + term for first in range(0, terms, 4)):
            x, y = (
                each.read(team, each.elements[at, np.minimum(k, terms - 1)]) for each in factors
            )
            x = team.per_lane(k < terms).select(x, zero)
            total = team.code.apply(Opcode.DOT_OF_BYTES, zero.dtype, total, x, y)
        shares.append(Share(at, (i < min(m, top + height)) & (j < n) & (term == 0)))
        totals.append(total)
    return shares, totals


def in_loops(team: Team, result: ArrayType, places: np.ndarray, a: Factor, b: Factor) -> Value:
    """Returns the sums, in the accumulator's type."""
    (height, width), (count, m, n) = _tile(team, a), places.shape
    # A narrow result gets as many sums at a time.
    height, width = height * max(width // n, 1), width * max(height // m, 1)
    left, right = _as_stack(team, a, places[:, :, 0]), _as_stack(team, b, places[:, 0])
    sums, zero = team.allocate(ArrayType(places.shape, a.accumulator)), team.code.constant(0, INDEX)

    def tile(
        nth: range, of_stack: Scalar, rows: range, down: Scalar, own: range, on: Scalar
    ) -> None:
        def added(ks: range, along: Scalar, totals: list[Scalar]) -> list[Scalar]:
            for k in ks:
                xs, ys = (
                    [
                        x.as_term(
                            shifted.load(team, stack, ([nth[0]], i, k), (of_stack, by, along))
                        )
                        for i in lines
                    ]
                    for x, stack, lines, by in ((a, left, rows, down), (b, right, own, on))
                )
                pairs = zip(totals, itertools.product(xs, ys), strict=True)
                totals = [total.plus_product(*pair) for total, pair in pairs]
            return totals

        totals = [team.code.constant(0, a.accumulator)] * (len(rows) * len(own))
        step = a.terms if a.terms <= _LONGEST_UNROLLED_SUM else _TERMS_OF_A_STEP
        if team.is_looped:  # The shortest code, with no terms left over.
            step = max(x for x in (1, 2, 3) if a.terms % x == 0)
        totals = shifted.in_blocks(team, a.terms, step, added, totals)
        shift = shifted.offset(sums, (of_stack, down, on))
        for (i, j), total in zip(itertools.product(rows, own), totals, strict=True):
            team.write(sums, sums.table[[nth[0]], i, j], total, team.always, shift or zero)

    def nested(extents: list[tuple[int, int]], *outer: range | Scalar | list) -> list[Scalar]:
        given = [each for each in outer if not isinstance(each, list)]
        if extents:
            shifted.in_blocks(team, *extents[0], functools.partial(nested, extents[1:], *given), [])
        else:
            tile(*given)  # type: ignore[arg-type]
        return []

    nested([(count, 1), (m, height), (n, width)])
    return sums.placed(places, result.shape)


def _tile(team: Team, factor: Factor) -> tuple[int, int]:
    """Its sums take half of the registers. An integer sum counts twice, for its next term."""
    sums = team.vector_registers // (2 if factor.accumulator.kind == "f" else 4)
    return (height := 4 if sums >= 16 else 2), sums // height


def _evenly(count: int, most: int) -> list[range]:
    parts = ceil_divide(count, most)
    return [range(count * nth // parts, count * (nth + 1) // parts) for nth in range(parts)]


def _as_stack(team: Team, factor: Factor, lines: np.ndarray) -> Value:
    """Returns it by matrix, by row or column of the result, and by term."""
    stack = factor.value.moved(lambda table: table.ravel()[factor.elements[lines]])
    return shifted.evenly_spaced(team, stack)
