"""Products, reductions and running totals."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jax_sbgemm._ir import ArrayType, ceil_divide, dtypes, without
from jax_sbgemm._ir.region import Step
from jax_sbgemm._kernels.region.code import BOOL, INDEX
from jax_sbgemm._kernels.region.rules.elementwise import apply, widened
from jax_sbgemm._kernels.region.team import Team, Value, numbered

# The elementwise function that each repeats.
REDUCTIONS = {
    "reduce_sum": "add",
    "reduce_prod": "mul",
    **{f"reduce_{name}": name for name in ("max", "min", "and", "or", "xor")},
}
RUNNING = {"cumsum": "add", "cumprod": "mul", "cummax": "max", "cummin": "min"}
_FEWEST_TERMS_TO_SPLIT = 8


def _product(
    team: Team, step: Step, *factors: Value, labels: Sequence[str], conjugate: Sequence[bool]
) -> Value:
    """`labels` name the axes of both factors and of the result, as in einsum."""
    (result,), (*own_labels, kept) = step.results, labels
    sizes = {
        x: n
        for own, f in zip(own_labels, factors, strict=True)
        for x, n in zip(own, f.shape, strict=True)
    }
    order = kept + without("".join(sizes), kept)
    accumulator = result.dtype
    if not dtypes.is_integer(accumulator):
        accumulator = dtypes.float_accumulator(accumulator, [each.dtype for each in factors])

    def terms_of(factor: Value, own: str) -> np.ndarray:
        """The factor's element, by the result's element and the term."""
        strides = {x: math.prod(factor.shape[nth + 1 :]) for nth, x in enumerate(own)}
        parts = [np.arange(sizes[x], dtype=INDEX) * strides.get(x, 0) for x in order]
        table = functools.reduce(np.add.outer, parts, np.zeros((), INDEX))
        return table.reshape(math.prod(result.shape), -1)

    factors = tuple(map(team.settled, factors))
    shares = team.share_out(result, is_product=True)
    # Elements in one row of a lane's tile read the same run of the first factor, and so on.
    runs: dict[tuple[int, bytes], np.ndarray] = {}
    pairs: list[list[tuple[int, bytes]]] = [[] for _ in shares]
    for nth, table in enumerate(map(terms_of, factors, own_labels)):
        for pair, share in zip(pairs, shares, strict=True):
            pair.append(key := (nth, table[share.at, 0].tobytes()))
            if key not in runs:
                runs[key] = table[share.at].T
    sums = [team.code.constant(0, accumulator)] * len(shares)
    for k in range(table.shape[1]):
        term = {
            key: team.read(factors[key[0]], run[k])
            .conjugated(conjugate[key[0]])
            .converted(accumulator)
            for key, run in runs.items()
        }
        sums = [x.plus_product(term[a], term[b]) for x, (a, b) in zip(sums, pairs, strict=True)]
    return team.stored(result, shares, [each.converted(result.dtype) for each in sums])


def _reduce(team: Team, step: Step, operand: Value, *, axes: Sequence[int]) -> Value:
    (result,), name = step.results, REDUCTIONS[step.name]
    terms = _terms(operand, axes)
    count, length = terms.shape
    if length == 1:
        return operand.moved(lambda table: table.reshape(result.shape))
    # Lanes that would be idle take a part of the terms each.
    parts = min(team.lanes // count, math.isqrt(length))
    if length >= _FEWEST_TERMS_TO_SPLIT and parts > 1:
        longest = ceil_divide(length, parts)
        parts = ceil_divide(length, longest)
        padded = np.pad(terms, [(0, 0), (0, parts * longest - length)], constant_values=-1)
        by_part = padded.reshape(count, longest, parts).swapaxes(1, 2).reshape(-1, longest)
        wide = np.dtype(np.float32) if dtypes.is_half(result.dtype) else result.dtype
        operand = _fold(team, name, ArrayType((count * parts,), wide), operand, by_part)
        terms = numbered((count, parts))
    return _fold(team, name, result, operand, terms)


def _fold(team: Team, name: str, result: ArrayType, operand: Value, terms: np.ndarray) -> Value:
    """`terms` has a row of the operand's elements for each of the result's, padded with -1."""
    shares, totals = team.share_out(result), []
    for share in shares:
        first, *others = terms[share.at].T
        total = widened(team.read(operand, first))
        if name == "add":  # So that, as in XLA, a sum of negative zeros is positive.
            total = team.code.constant(0, total.dtype) + total
        for at in others:
            term = team.read(operand, np.where(at < 0, first, at))
            total = team.per_lane(at >= 0).select(apply(name, total.dtype, total, term), total)
        totals.append(total.converted(result.dtype))
    return team.stored(result, shares, totals)


def _place_of_extreme(team: Team, step: Step, operand: Value, *, axes: Sequence[int]) -> Value:
    """The first NaN, or else the first of the extremes."""
    (result,), terms = step.results, _terms(operand, axes)
    form = f"op::is_beyond<{int(step.name == 'argmax')}>({{}}, {{}})"
    shares, places = team.share_out(result), []
    for share in shares:
        best, *others = (widened(team.read(operand, at)) for at in terms[share.at].T)
        place = team.code.constant(0, result.dtype)
        for nth, other in enumerate(others, 1):
            is_better = team.code.apply(form, BOOL, other, best, cost=2)
            best = is_better.select(other, best)
            place = is_better.select(team.code.constant(nth, result.dtype), place)
        places.append(place)
    return team.stored(result, shares, places)


def _running(team: Team, step: Step, operand: Value, *, axis: int, reverse: bool) -> Value:
    terms = _terms(operand, [axis])[:, :: -1 if reverse else 1]
    shares, totals = [], []
    for line in team.rows(len(terms), team.lanes):
        total = None
        for at in terms[line.at].T:
            term = widened(team.read(operand, at))
            total = apply(RUNNING[step.name], term.dtype, total, term) if total else term
            shares.append(line._replace(at=at))
            totals.append(total.converted(operand.dtype))
    return team.stored(operand.type, shares, totals)


def _terms(operand: Value, axes: Sequence[int]) -> np.ndarray:
    """A row of element numbers for each place along the other axes."""
    table = np.moveaxis(numbered(operand.shape), axes, range(-len(axes), 0))
    return table.reshape(-1, math.prod(operand.shape[axis] for axis in axes))


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(REDUCTIONS, _reduce),
    **dict.fromkeys(("argmax", "argmin"), _place_of_extreme),
    **dict.fromkeys(RUNNING, _running),
    "product": _product,
}
