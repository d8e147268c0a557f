"""A product, with any scalars and addend of ours."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from jax_sbgemm._ir import dtypes, without
from jax_sbgemm._regions.ir import Op, Role
from jax_sbgemm._regions.lower import fma_sums, mma_sums
from jax_sbgemm._regions.lower.fma_sums import Factor
from jax_sbgemm._regions.lower.splitting import Split
from jax_sbgemm._regions.lower.team import Team, Value, numbered
from jax_sbgemm._regions.scalar.code import INDEX, Scalar


def lower_product(team: Team, op: Op, *operands: Value, roles: Sequence[Role], kept: str) -> Value:
    """`kept` has the result's labels."""
    result, accumulator = op.type, op.type.dtype
    if not dtypes.is_integer(accumulator):
        factors = (x.dtype for x, role in zip(operands, roles, strict=True) if not role.is_scale)
        accumulator = dtypes.float_accumulator(accumulator, factors)
    operands = (*map(team.materialized, operands[:2]), *operands[2:])
    sizes = {
        x: n
        for role, each in zip(roles, operands, strict=True)
        for x, n in zip(role.labels, each.shape, strict=True)
    }
    order = kept + without("".join(sizes), kept)

    def elements(operand: Value, role: Role) -> np.ndarray:
        """Numbers the operand's elements, by the result's element and the term of its sum."""
        strides = {x: math.prod(operand.shape[nth + 1 :]) for nth, x in enumerate(role.labels)}
        parts = [np.arange(sizes[x], dtype=INDEX) * strides.get(x, 0) for x in order]
        table = functools.reduce(np.add.outer, parts, np.zeros((), INDEX))
        return table.reshape(math.prod(result.shape), -1)

    a, b, *others = (
        Factor(each, elements(each, role), role.conjugate, accumulator)
        for each, role in zip(operands, roles, strict=True)
    )
    # The result's elements as a stack of matrices.
    rows, columns = without(kept, roles[1].labels), without(kept, roles[0].labels)
    groups = without(kept, rows + columns), rows, without(columns, rows)
    places = numbered(result.shape).transpose([kept.index(x) for x in "".join(groups)])
    places = places.reshape([math.prod(sizes[x] for x in each) for each in groups])
    if split := Split.of(team, len(a.elements), a.terms, a.value.dtype):
        shares, finish = [split.result], team.gathered
        totals = [fma_sums.split_sum(team, split, a, b)]
    elif mma_sums.pays(team, places, a):
        (shares, totals), finish = mma_sums.sums(team, places, a, b), team.stored
    else:
        shares, finish = team.share_out(result, is_product=True), team.gathered
        totals = fma_sums.sums(team, shares, a, b)
    for index, share in enumerate(shares):
        terms = [totals[index]]
        for other, role in zip(others, roles[2:], strict=True):
            scalar = other.read(team, other.elements[share.at, 0])
            terms.append(_scaled(terms.pop(), scalar, role.is_real) if role.is_scale else scalar)
        totals[index] = functools.reduce(Scalar.__add__, terms).converted(result.dtype)
    return finish(result, shares, totals)


def _scaled(term: Scalar, scale: Scalar, is_real: bool) -> Scalar:
    """As in BLAS, a zero ignores NaN. An imaginary 0 would turn an infinite part into NaN."""
    if is_real and dtypes.is_complex(scale.dtype):
        scale = scale.converted(np.finfo(scale.dtype).dtype)
    return scale.equals(0).select(term.code.constant(0, term.dtype), term * scale)
