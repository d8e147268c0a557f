"""A product, with any scalars and addend of ours. A lane sums a tile in registers."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jax_sbgemm._ir import dtypes, without
from jax_sbgemm._ir.region import Role, Step
from jax_sbgemm._kernels.region.code import INDEX, Scalar
from jax_sbgemm._kernels.region.team import Share, Team, Value


def _product(team: Team, step: Step, *operands: Value, roles: Sequence[Role], kept: str) -> Value:
    """`kept` has the result's labels."""
    (result,), accumulator = step.results, step.results[0].dtype
    if not dtypes.is_integer(accumulator):
        factors = (x.dtype for x, role in zip(operands, roles, strict=True) if not role.is_scale)
        accumulator = dtypes.float_accumulator(accumulator, factors)
    operands = (*map(team.settled, operands[:2]), *operands[2:])
    sizes = {
        x: n
        for role, each in zip(roles, operands, strict=True)
        for x, n in zip(role.labels, each.shape, strict=True)
    }
    order = kept + without("".join(sizes), kept)

    def elements(operand: Value, role: Role) -> np.ndarray:
        """By the result's element and the term of its sum."""
        strides = {x: math.prod(operand.shape[nth + 1 :]) for nth, x in enumerate(role.labels)}
        parts = [np.arange(sizes[x], dtype=INDEX) * strides.get(x, 0) for x in order]
        table = functools.reduce(np.add.outer, parts, np.zeros((), INDEX))
        return table.reshape(math.prod(result.shape), -1)

    def read(nth: int, at: np.ndarray) -> Scalar:
        return team.read(operands[nth], at).conjugated(roles[nth].conjugate).converted(accumulator)

    shares, tables = team.share_out(result, is_product=True), [*map(elements, operands, roles)]
    totals = _sums(shares, tables[:2], read, team.code.constant(0, accumulator))
    for index, share in enumerate(shares):
        terms = [totals[index]]
        for nth, role in enumerate(roles[2:], 2):
            scalar = read(nth, tables[nth][share.at, 0])
            terms.append(_scaled(terms.pop(), scalar, role.is_real) if role.is_scale else scalar)
        totals[index] = functools.reduce(Scalar.__add__, terms).converted(result.dtype)
    return team.stored(result, shares, totals)


def _sums(
    shares: list[Share],
    tables: list[np.ndarray],
    read: Callable[[int, np.ndarray], Scalar],
    zero: Scalar,
) -> list[Scalar]:
    """The elements in one row of a tile read the same run of the first factor, and so on."""
    runs: dict[tuple[int, bytes], np.ndarray] = {}
    pairs: list[list[tuple[int, bytes]]] = [[] for _ in shares]
    for nth, table in enumerate(tables):
        for pair, share in zip(pairs, shares, strict=True):
            pair.append(key := (nth, table[share.at, 0].tobytes()))
            if key not in runs:
                runs[key] = table[share.at].T
    sums = [zero] * len(shares)
    for k in range(tables[0].shape[1]):
        term = {key: read(key[0], run[k]) for key, run in runs.items()}
        if tables[0].shape[1] == 1:  # As in XLA, a lone term keeps the sign of its zero.
            return [term[a] * term[b] for a, b in pairs]
        sums = [x.plus_product(term[a], term[b]) for x, (a, b) in zip(sums, pairs, strict=True)]
    return sums


def _scaled(term: Scalar, scale: Scalar, is_real: bool) -> Scalar:
    """As in BLAS, a zero ignores NaN. An imaginary 0 would turn an infinite part into NaN."""
    if is_real and dtypes.is_complex(scale.dtype):
        scale = scale.converted(np.finfo(scale.dtype).dtype)
    return scale.equals(0).select(term.code.constant(0, term.dtype), term * scale)


RULES: dict[str, Callable[..., Any]] = {"product": _product}
