"""A product, with any scalars and addend of ours."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from jax_sbgemm._ir import dtypes, without
from jax_sbgemm._regions.ir import Op, Role
from jax_sbgemm._regions.lower import fma_sums, mma_sums, tiled_sums
from jax_sbgemm._regions.lower.fma_sums import Factor
from jax_sbgemm._regions.lower.splitting import Split
from jax_sbgemm._regions.lower.team import Share, Team, Value, numbered
from jax_sbgemm._regions.scalar.code import INDEX, Scalar


def lower_product(
    team: Team, op: Op, *operands: Value, roles: Sequence[Role], kept: str, tf32: bool = False
) -> Value:
    """`kept` has the result's labels, and `tf32` says whether that is permitted."""
    operands = (*map(team.materialized, operands[:2]), *operands[2:])
    result, (sizes, (a, b, *others)) = op.type, _factors(op, operands, roles, kept)
    # The result's elements as a stack of matrices.
    rows, columns = without(kept, roles[1].labels), without(kept, roles[0].labels)
    groups = without(kept, rows + columns), rows, without(columns, rows)
    places = numbered(result.shape).transpose([kept.index(x) for x in "".join(groups)])
    places = places.reshape([math.prod(sizes[x] for x in each) for each in groups])

    def finished(shares: list[Share], totals: list[Scalar]) -> list[Scalar]:
        pairs = zip(totals, shares, strict=True)
        scalars = [_finished(team, [total], share, others, roles[2:]) for total, share in pairs]
        return [each.converted(result.dtype) for each in scalars]

    def in_a_loop(total: Callable[[Share], list[Scalar]]) -> Value:
        def element(at: np.ndarray) -> Scalar:
            share = Share(at, np.ones(len(at), bool))
            return finished([share], total(share))[0]

        return team.fill(team.allocate(result), element)

    if team.dots_bytes:
        (shares, totals), finish = tiled_sums.by_dots(team, places, a, b), team.stored
    elif team.is_vector:
        tiles = tiled_sums.by_rows(team, result, a, b)
        return team.stored_in_turn(result, ((x, finished(x, totals)) for x, totals in tiles))
    elif team.vector_registers and tiled_sums.is_long(team, places, a):
        sums = tiled_sums.in_loops(team, result, places, a, b)
        if not others and sums.dtype == result.dtype:
            return sums
        if team.loops_over(places.size):
            return in_a_loop(lambda x: [team.read(sums, x.at)])
        shares, finish = team.share_out(result), team.stored
        totals = [team.read(sums, each.at) for each in shares]
    elif min(*places.shape[1:], a.terms) == 1 and team.loops_over(places.size, a.terms):
        return in_a_loop(lambda x: fma_sums.sums(team, [x], a, b))
    elif team.vector_registers:
        (shares, totals), finish = tiled_sums.unrolled(team, places, a, b), team.stored
    elif split := Split.of(team, len(a.elements), a.terms, a.value.dtype):
        shares, finish = [split.result], team.gathered
        totals = [fma_sums.split_sum(team, split, a, b)]
    elif dtype := mma_sums.paying_type(team, places, a, b, tf32):
        (shares, totals), finish = mma_sums.sums(team, places, a, b, dtype), team.stored
        team.has_rows_in_quads |= not dtypes.is_double(a.accumulator)
    else:
        shares, finish = team.share_out(result, is_product=True), team.gathered
        totals = fma_sums.sums(team, shares, a, b)
    return finish(result, shares, finished(shares, totals))


def suits_tensor_cores(op: Op) -> bool:
    """Says whether it is a product of under 64 bits that they may take."""
    if op.kind != "product" or dtypes.is_integer(op.type.dtype):
        return False
    pairs = [*zip(op.attribute("roles")[:2], op.operands, strict=False)]
    a, b = (dict(zip(role.labels, x.type.shape, strict=True)) for role, x in pairs)
    m, n = (math.prod(x[y] for y in x.keys() - other.keys()) for x, other in ((a, b), (b, a)))
    k = math.prod(a[x] for x in a if x not in op.attribute("kept"))
    factors = [x.type.dtype for _, x in pairs]
    accumulator = dtypes.float_accumulator(op.type.dtype, factors)
    return mma_sums.narrow_type(factors, accumulator, (m, n, k), False) is not None


def lower_geam(team: Team, op: Op, *operands: Value, roles: Sequence[Role], kept: str) -> Value:
    """Adds terms that have one factor each."""
    (_, factors), shares = _factors(op, operands, roles, kept), team.share_out(op.type)
    scalars = (_finished(team, [], share, factors, roles) for share in shares)
    return team.stored(op.type, shares, [each.converted(op.type.dtype) for each in scalars])


def _factors(
    op: Op, operands: Sequence[Value], roles: Sequence[Role], kept: str
) -> tuple[dict[str, int], list[Factor]]:
    """Also returns the size of each label."""
    accumulator, pairs = op.type.dtype, [*zip(operands, roles, strict=True)]
    if not dtypes.is_integer(accumulator):
        types = (x.dtype for x, role in pairs if not role.is_scale)
        accumulator = dtypes.float_accumulator(accumulator, types)
    sizes = {x: n for each, role in pairs for x, n in zip(role.labels, each.shape, strict=True)}
    order = kept + without("".join(sizes), kept)

    def elements(operand: Value, role: Role) -> np.ndarray:
        """Numbers the operand's elements, by the result's element and the term of its sum."""
        strides = {x: math.prod(operand.shape[nth + 1 :]) for nth, x in enumerate(role.labels)}
        parts = [np.arange(sizes[x], dtype=INDEX) * strides.get(x, 0) for x in order]
        table = functools.reduce(np.add.outer, parts, np.zeros((), INDEX))
        return table.reshape(math.prod(op.type.shape), -1)

    return sizes, [Factor(x, elements(x, role), role.conjugate, accumulator) for x, role in pairs]


def _finished(
    team: Team, terms: list[Scalar], share: Share, others: Sequence[Factor], roles: Sequence[Role]
) -> Scalar:
    """Each of the others is a further term, or scales the one before."""
    for other, role in zip(others, roles, strict=True):
        scalar = other.read(team, other.elements[share.at, 0])
        terms.append(_scaled(terms.pop(), scalar, role.is_real) if role.is_scale else scalar)
    return functools.reduce(Scalar.__add__, terms)


def _scaled(term: Scalar, scale: Scalar, is_real: bool) -> Scalar:
    """As in BLAS, a zero ignores NaN. An imaginary 0 would turn an infinite part into NaN."""
    if is_real and dtypes.is_complex(scale.dtype):
        scale = scale.converted(np.finfo(scale.dtype).dtype)
    return scale.equals(0).select(term.code.constant(0, term.dtype), term * scale)
