"""A product's sums by FMA. A lane keeps a tile of them in registers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jax_sbgemm._ir import dtypes
from jax_sbgemm._regions.ir import CHUNK_BYTES
from jax_sbgemm._regions.lower import zero_terms
from jax_sbgemm._regions.lower.splitting import Split, over_lanes
from jax_sbgemm._regions.lower.team import Share, Team, Value
from jax_sbgemm._regions.scalar.code import INDEX, Buffer, Scalar

# A loop keeps the code in the instruction cache, but a warp waits for the loads at its top. So it
# needs this many FMAs in its body, and this many k-tiles.
_FEWEST_FMAS, _FEWEST_K_TILES = 128, 4


class Factor(NamedTuple):
    value: Value
    elements: np.ndarray  # By the result's element and the term of its sum.
    conjugate: bool
    accumulator: np.dtype

    @property
    def terms(self) -> int:
        return self.elements.shape[1]

    def read(self, team: Team, at: np.ndarray) -> Scalar:
        return self.as_term(team.read(self.value, at))

    def as_term(self, element: Scalar) -> Scalar:
        return element.conjugated(self.conjugate).converted(self.accumulator)

    def addresses(self, at: np.ndarray) -> np.ndarray:
        return self.value.buffer.address(self.value.table.reshape(-1)[at])


def sums(team: Team, shares: list[Share], *factors: Factor) -> list[Scalar]:
    # The elements in one row of a tile read the same run of the first factor, and so on.
    runs: dict[tuple[int, bytes], np.ndarray] = {}
    pairs: list[list[tuple[int, bytes]]] = [[] for _ in shares]
    for nth, factor in enumerate(factors):
        for pair, share in zip(pairs, shares, strict=True):
            pair.append(key := (nth, factor.elements[share.at, 0].tobytes()))
            if key not in runs:
                runs[key] = factor.elements[share.at].T

    def added(
        totals: list[Scalar], ks: range, read: Callable[[int, np.ndarray], Scalar]
    ) -> list[Scalar]:
        totals, zeros = list(totals), [zero_terms.Terms() for _ in pairs]
        for k in ks:
            term = {key: read(key[0], run[k]) for key, run in runs.items()}
            if factors[0].terms == 1:  # As in XLA, a lone term keeps the sign of its zero.
                return [term[a] * term[b] for a, b in pairs]
            for nth, (a, b) in enumerate(pairs):
                if term[a].is_zero_or_nan or term[b].is_zero_or_nan:
                    zeros[nth][k] = term[a], term[b]
                else:
                    totals[nth] = totals[nth].plus_product(term[a], term[b])
        return zero_terms.added(totals, zeros) if any(zeros) else totals

    def k_tile(counter: Scalar, totals: list[Scalar]) -> list[Scalar]:
        shifts = [counter * team.code.constant(_step(each, size), INDEX) for each in factors]

        def load(nth: int, at: np.ndarray) -> Scalar:
            factor = factors[nth]
            return factor.as_term(team.load(factor.value.buffer, factor.addresses(at), shifts[nth]))

        return added(totals, range(size), load)

    totals, done = [team.code.constant(0, factors[0].accumulator)] * len(shares), 0
    if not (team.keeps_all or team.is_vector) and (sizes := _k_tile_sizes(factors, len(shares))):
        factors = tuple(
            x if isinstance(x.value.source, Buffer) else x._replace(value=team.copied(x.value))
            for x in factors
        )
        if size := next((x for x in sizes if None not in (_step(y, x) for y in factors)), 0):
            count = factors[0].terms // size
            totals, done = team.loop(count, totals, k_tile), count * size
    return added(totals, range(done, factors[0].terms), lambda nth, at: factors[nth].read(team, at))


def split_sum(team: Team, split: Split, *factors: Factor) -> Scalar:
    total = team.code.constant(0, factors[0].accumulator)
    for at, owned in split.terms:
        pair = (each.read(team, each.elements[split.result.at, at]) for each in factors)
        total = team.per_lane(owned).select(total.plus_product(*pair), total)
    return over_lanes(team, split.parts, total, Scalar.__add__)


def _k_tile_sizes(factors: Sequence[Factor], tile: int) -> list[int]:
    """Lists the sizes worth a loop, the smallest first. Whole chunks keep the loads wide."""
    chunk = CHUNK_BYTES // min(each.value.dtype.itemsize for each in factors)
    fmas = tile * (4 if dtypes.is_complex(factors[0].accumulator) else 1)
    return [
        x
        for x in range(chunk, factors[0].terms // _FEWEST_K_TILES + 1, chunk)
        if x * fmas >= _FEWEST_FMAS
    ]


def _step(factor: Factor, size: int) -> int | None:
    """Returns the distance in memory between terms `size` apart, or None if it varies."""
    addresses = factor.addresses(factor.elements)
    steps = addresses[:, size:] - addresses[:, :-size]
    return int(steps.flat[0]) if steps.min() == steps.max() else None
