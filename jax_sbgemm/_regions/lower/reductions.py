"""Reductions and running totals."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from jax_sbgemm._ir import ArrayType, ceil_divide, dtypes
from jax_sbgemm._regions.ir import Op
from jax_sbgemm._regions.lower.elementwise import apply, widened
from jax_sbgemm._regions.lower.splitting import FEWEST_TERMS, Split, over_lanes
from jax_sbgemm._regions.lower.team import Share, Team, Value, numbered
from jax_sbgemm._regions.scalar.code import BOOL, INDEX, Scalar
from jax_sbgemm._regions.scalar.opcodes import Opcode

# The elementwise function that each repeats.
REDUCTIONS = {
    "reduce_sum": "add",
    "reduce_prod": "mul",
    **{f"reduce_{name}": name for name in ("max", "min", "and", "or", "xor")},
}
RUNNING = {"cumsum": "add", "cumprod": "mul", "cummax": "max", "cummin": "min"}
_LONGEST_UNROLLED = 32  # Of the terms in one step of a looped team.


def lower_reduce(team: Team, op: Op, operand: Value, *, axes: Sequence[int]) -> Value:
    result, name = op.type, REDUCTIONS[op.kind]
    terms = _terms(operand, axes)
    count, length = terms.shape
    if length == 1:
        return operand.moved(lambda table: table.reshape(result.shape))
    if name not in ("mul", "xor") and (rows := _rows_in_quads(team, operand, terms)):
        totals = [_fold_in_parts(team, name, operand, x.parts, x.terms) for x in rows]
        scalars = [each.converted(result.dtype) for each in totals]
        return team.stored(result, [each.result for each in rows], scalars)
    if name not in ("mul", "xor") and (split := Split.of(team, count, length, operand.dtype)):
        own = [each._replace(at=terms[split.result.at, each.at]) for each in split.terms]
        total = _fold_in_parts(team, name, operand, split.parts, own)
        return team.gathered(result, [split.result], [total.converted(result.dtype)])
    # Lanes that would be idle take a part of the terms each.
    parts = min(team.lanes // count, math.isqrt(length))
    if team.is_looped and length > _LONGEST_UNROLLED:
        parts = ceil_divide(length, min(math.isqrt(length), _LONGEST_UNROLLED))
    if length >= FEWEST_TERMS and parts > 1:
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

    def element(own: np.ndarray) -> Scalar:
        first, *others = terms[own].T
        total = widened(team.read(operand, first))
        if name == "add":  # So that, as in XLA, a sum of negative zeros is positive.
            total = team.code.constant(0, total.dtype) + total
        for at in others:
            term = team.read(operand, np.where(at < 0, first, at))
            total = team.per_lane(at >= 0).select(apply(name, total.dtype, total, term), total)
        return total.converted(result.dtype)

    if team.loops_over(*terms.shape):
        return team.fill(team.allocate(result), element)
    shares = team.share_out(result)
    return team.gathered(result, shares, [element(each.at) for each in shares])


def _rows_in_quads(team: Team, operand: Value, terms: np.ndarray) -> list[Split]:
    """Returns the reductions of what the lanes hold already, if each four have all of its terms."""
    if not team.has_rows_in_quads:
        return []
    result_of = np.argsort(terms.ravel()).astype(INDEX) // terms.shape[1]
    by_result, rows = dict[bytes, list[Share]](), []
    for share in team.shares_like(operand):
        by_result.setdefault(result_of[share.at].tobytes(), []).append(share)
    for shares in by_result.values():
        at, result = np.stack([x.at for x in shares], 1), result_of[shares[0].at]
        # Each quad's terms, of which some may be repeated.
        quads = at.reshape(team.lanes // 4, -1)
        is_first = np.zeros(quads.shape, bool)
        for flags, own in zip(is_first, quads, strict=True):
            flags[np.unique(own, return_index=True)[1]] = True
        if (is_first.sum(1) != terms.shape[1]).any() or np.ptp(result.reshape(-1, 4), 1).any():
            return []
        is_owned = np.any([x.owned for x in shares], 0) & (np.arange(team.lanes) % 4 == 0)
        rows.append(
            Split(4, Share(result, is_owned), [*map(Share, at.T, is_first.reshape(at.shape).T)])
        )
    owned = np.concatenate([x.result.at[x.result.owned] for x in rows])
    return rows if sorted(owned) == [*range(len(terms))] else []


def _fold_in_parts(
    team: Team, name: str, operand: Value, parts: int, terms: Sequence[Share]
) -> Scalar:
    """A term that a lane repeats counts only in a sum."""
    own = [widened(team.read(operand, each.at)) for each in terms]
    combine = functools.partial(apply, name, own[0].dtype)
    if name == "add":
        zero = team.code.constant(0, own[0].dtype)
        pairs = zip(terms, own, strict=True)
        own = [zero, *(team.per_lane(share.owned).select(x, zero) for share, x in pairs)]
    return over_lanes(team, parts, functools.reduce(combine, own), combine)


def lower_place_of_extreme(team: Team, op: Op, operand: Value, *, axes: Sequence[int]) -> Value:
    """Finds the first NaN, or else the first of the extremes."""
    result, terms = op.type, _terms(operand, axes)
    is_largest = int(op.kind == "argmax")
    shares, places = team.share_out(result), []
    for share in shares:
        best, *others = (widened(team.read(operand, at)) for at in terms[share.at].T)
        place = team.code.constant(0, result.dtype)
        for nth, other in enumerate(others, 1):
            is_better = team.code.apply(
                Opcode.IS_BEYOND, BOOL, other, best, immediates=(is_largest,)
            )
            best = is_better.select(other, best)
            place = is_better.select(team.code.constant(nth, result.dtype), place)
        places.append(place)
    return team.stored(result, shares, places)


def lower_running(team: Team, op: Op, operand: Value, *, axis: int, reverse: bool) -> Value:
    terms = _terms(operand, [axis])[:, :: -1 if reverse else 1]
    if terms.shape[1] == 1:
        return operand
    shares, totals = [], []
    for line in team.rows(len(terms), team.lanes):
        total = None
        for at in terms[line.at].T:
            term = widened(team.read(operand, at))
            if not total and op.kind == "cumsum":  # As in `_fold`.
                total = team.code.constant(0, term.dtype)
            total = apply(RUNNING[op.kind], term.dtype, total, term) if total else term
            shares.append(line._replace(at=at))
            totals.append(total.converted(operand.dtype))
    return team.stored(operand.type, shares, totals)


def _terms(operand: Value, axes: Sequence[int]) -> np.ndarray:
    """Returns a row of element numbers for each place along the other axes."""
    table = np.moveaxis(numbered(operand.shape), axes, range(-len(axes), 0))
    return table.reshape(-1, math.prod(operand.shape[axis] for axis in axes))
