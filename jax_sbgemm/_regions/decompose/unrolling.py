"""Writes out a scan's steps."""

from typing import Any

import jax
from jax import lax
from jax.extend import core

from jax_sbgemm._compat import jaxprs, tags
from jax_sbgemm._jaxprs.baseline.kernels import ends_kernel
from jax_sbgemm._jaxprs.dataflow import rank

_MOST_EQUATIONS = 200  # Of all its steps.


def is_unrolled_by_jax(scan: Any) -> bool:
    """Says so of a short elementwise scan over scalars, such as `jnp.polyval`'s."""
    if not jaxprs.is_plain_scan(scan) or not isinstance(length := scan.params["length"], int):
        return False
    body, rounds = jaxprs.body(scan).jaxpr, scan.params["unroll"] or length
    if not 0 < length <= rounds or length * len(body.eqns) > _MOST_EQUATIONS:
        return False
    if any(ends_kernel(each) or not tags.allows_regions(each) for each in body.eqns):
        return False
    xs, ys = _stacks(scan.invars, body.invars), _stacks(scan.outvars, body.outvars)
    return {*map(rank, xs)} == {1} and not ys


def run_unrolled(scan: Any, *operands: jax.Array) -> list[jax.Array]:
    body, length = jaxprs.body(scan), scan.params["length"]
    end = len(operands) - len(_stacks(scan.invars, body.jaxpr.invars))
    count = len(scan.outvars) - len(_stacks(scan.outvars, body.jaxpr.outvars))
    xs = [lax.split(each, [1] * length) if length > 1 else [each] for each in operands[end:]]
    constants, carry, ys = operands[: end - count], operands[end - count : end], {}
    for step in sorted(range(length), reverse=scan.params["reverse"]):
        slices = (lax.squeeze(each[step], [0]) for each in xs)
        results = core.jaxpr_as_fun(body)(*constants, *carry, *slices)
        carry, ys[step] = results[:count], [lax.expand_dims(x, [0]) for x in results[count:]]
    stacks = zip(*(ys[step] for step in range(length)), strict=True)
    return [*carry, *(lax.concatenate(each, 0) for each in stacks)]


def _stacks(outer: Any, inner: Any) -> list[Any]:
    return [x for x, own in zip(outer, inner, strict=True) if rank(x) > rank(own)]
