"""A product's sums on the tensor cores. A team is a warp or several, and each takes whole tiles.

Lane 4g + q has row g of a tile, and terms 2q and 2q + 1 of every eight, which lie side by side as
its sums do. So a warp's rows of one product are the first factor of the next, where they are.
A complex tile takes half as many rows and terms, as a real one of this form:

    | re a   -im a |   | re b |   | re d |
    | im a    re a | @ | im b | = | im d |
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from jax_sbgemm._ir import Gpu, ceil_divide, dtypes, round_up
from jax_sbgemm._kernels.calibration import H100
from jax_sbgemm._kernels.common.hardware import WARP, mma_shape
from jax_sbgemm._regions.lower.elementwise import apply
from jax_sbgemm._regions.lower.fma_sums import Factor
from jax_sbgemm._regions.lower.team import Share, Team
from jax_sbgemm._regions.scalar.code import INDEX, Scalar

_F32, _F64, _C128 = map(np.dtype, (np.float32, np.float64, np.complex128))
_MOST_PADDING_ON_H100, _MOST_PADDING_OF_NARROW, _MOST_PADDING_IF_WIDENED = 8, 4, 2
# Up to here, FMAs keep an f32 product near its floor, at full precision.
_LONGEST_SIDE_BY_FMA, _SHORTEST_SIDE = 32, 8


def most_padding(gpu: Gpu) -> float:
    """Padding spares loads from shared memory, and costs more the slower f64's tensor cores are."""
    return max(_MOST_PADDING_ON_H100 * gpu.rates.double / H100.rates.double, 1)


def narrow_type(
    factors: Sequence[np.dtype], accumulator: np.dtype, mnk: Sequence[int], permits_tf32: bool
) -> np.dtype | None:
    """Returns the type in which a product of under 64 bits may go to the tensor cores, if any.

    f32 stands for TF32. Widened to f64, single precision loses nothing.
    """
    if accumulator.kind not in "fc" or dtypes.is_double(accumulator) or min(mnk) < _SHORTEST_SIDE:
        return None
    if accumulator == _F32 and factors[0] == factors[1] and dtypes.is_half(factors[0]):
        return factors[0]
    if max(mnk) <= _LONGEST_SIDE_BY_FMA:
        return None
    return _C128 if dtypes.is_complex(accumulator) else _F32 if permits_tf32 else _F64


def paying_type(
    team: Team, places: np.ndarray, a: Factor, b: Factor, permits_tf32: bool
) -> np.dtype | None:
    """`places` has the result's elements, as a stack of matrices."""
    m, n, k = *places.shape[1:], a.terms
    dtype = narrow_type((a.value.dtype, b.value.dtype), a.accumulator, (m, n, k), permits_tf32)
    if dtypes.is_double(a.accumulator):
        dtype, most = a.accumulator, team.most_padding
    elif dtype and dtypes.is_double(dtype):
        most = _MOST_PADDING_IF_WIDENED * (team.most_padding >= _MOST_PADDING_ON_H100 / 2)
    else:
        most = _MOST_PADDING_OF_NARROW
    if dtype is None or team.lanes < WARP or min(m, n, k) == 1:
        return None
    padded = min(_padded((m, n, k), dtype), _padded((n, m, k), dtype))
    return dtype if padded <= most * m * n * k else None


def sums(
    team: Team, places: np.ndarray, a: Factor, b: Factor, dtype: np.dtype
) -> tuple[list[Share], list[Scalar]]:
    (count, m, n), (tile_m, tile_n, tile_k) = places.shape, _tile(dtype)
    # Rows that stay in registers are worth some padding.
    saving = 1 if dtypes.is_double(a.accumulator) else 1.5
    if saving * _padded((n, m, a.terms), dtype) < _padded((m, n, a.terms), dtype):
        return sums(team, places.swapaxes(1, 2), b, a, dtype)
    warp, lane = np.divmod(np.arange(team.lanes, dtype=INDEX), WARP)
    g, q = np.divmod(lane, 4)
    corners = np.array([*itertools.product(range(count), range(0, m, tile_m), range(0, n, tile_n))])
    each_has, across = ceil_divide(len(corners), team.lanes // WARP), ceil_divide(n, tile_n)
    if not dtypes.is_double(a.accumulator) and each_has > across / 2:
        each_has = round_up(each_has, across)

    def place(matrix: np.ndarray, i: np.ndarray | int, j: np.ndarray | int) -> np.ndarray:
        return places[matrix, np.minimum(i, m - 1), np.minimum(j, n - 1)]

    def term(factor: Factor, of_result: np.ndarray, k: np.ndarray) -> Scalar:
        if (k >= a.terms).all():
            return team.code.constant(0, dtype)
        at = factor.elements[of_result, np.minimum(k, a.terms - 1)]
        element = team.read(factor.value, at).conjugated(factor.conjugate).converted(dtype)
        return team.per_lane(k < a.terms).select(element, team.code.constant(0, dtype))

    tiles, shares = [], []
    for nth in (warp * each_has + own for own in range(each_has)):
        # A warp with none left repeats another's.
        matrix, i, j = corners[nth % len(corners)].T
        rows = [i + g + first for first in range(0, tile_m, 8)]
        tiles.append(([place(matrix, row, 0) for row in rows], place(matrix, 0, j + g)))
        shares += [
            Share(place(matrix, row, column), (nth < len(corners)) & (row < m) & (column < n))
            for row, column in itertools.product(rows, (j + 2 * q, j + 2 * q + 1))
        ]
    totals = [[team.code.constant(0, _F64 if dtypes.is_double(dtype) else _F32)] * 4 for _ in tiles]
    for ks in np.reshape(_terms(q, round_up(a.terms, tile_k)), (-1, tile_k // 4, team.lanes)):
        for own, (of_a, of_b) in enumerate(tiles):
            left, right = [term(a, x, k) for k in ks for x in of_a], [term(b, of_b, k) for k in ks]
            totals[own] = team.code.mma(totals[own], *_as_real(left, right))
    if dtypes.is_complex(dtype):
        totals = [[apply("complex", dtype, *x[j::2]) for j in (0, 1)] for x in totals]
    return shares, [each.converted(a.accumulator) for tile in totals for each in tile]


def _tile(dtype: np.dtype) -> tuple[int, int, int]:
    m, n, k = mma_shape(dtype.itemsize // (parts := dtypes.count_parts(dtype)))
    return m // parts, n, k // parts


def _padded(mnk: Sequence[int], dtype: np.dtype) -> int:
    return math.prod(map(round_up, mnk, _tile(dtype)))


def _terms(q: np.ndarray, count: int) -> list[np.ndarray]:
    """Returns the terms that each lane holds, of `count`, which is a multiple of four."""
    pairs = [first + 2 * q + odd for first in range(0, count - 4, 8) for odd in (0, 1)]
    return pairs + [count - 4 + q] * (count % 8 > 0)


def _as_real(a: list[Scalar], b: list[Scalar]) -> tuple[list[Scalar], list[Scalar]]:
    if not dtypes.is_complex(a[0].dtype):
        return a, b
    a, b = ([apply(part, _F64, x) for part in ("real", "imag")] for (x,) in (a, b))
    return [*a, apply("neg", _F64, a[1]), a[0]], b
