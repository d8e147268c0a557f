"""Inlines an elementwise scan over scalars that JAX would unroll whole, such as `jnp.polyval`'s."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend import core

from jax_sbgemm._compat import jaxprs, tags
from jax_sbgemm._jaxprs.baseline.kernels import ends_kernel

_MOST_EQUATIONS = 200  # Of all its steps.


def unrolled(scan: Any) -> Callable[..., list[jax.Array]] | None:
    """Returns its steps as one function, if it stacks no result. XLA gets no loop for it either."""
    if not jaxprs.is_plain_scan(scan) or not isinstance(length := scan.params["length"], int):
        return None
    body, rounds = jaxprs.body(scan), scan.params["unroll"] or length
    if not 0 < length <= rounds or length * len(body.eqns) > _MOST_EQUATIONS:
        return None
    if any(ends_kernel(each) or not tags.allows_regions(each) for each in body.eqns):
        return None
    outer, inner = [*scan.invars, *scan.outvars], [*body.jaxpr.invars, *body.jaxpr.outvars]
    stacks = [nth for nth, x in enumerate(outer) if _rank(x) > _rank(inner[nth])]
    if not stacks or any(nth >= len(scan.invars) or _rank(outer[nth]) > 1 for nth in stacks):
        return None
    first = stacks[0] - len(scan.outvars)

    def steps(*operands: jax.Array) -> list[jax.Array]:
        carry = [*operands[first : stacks[0]]]
        for step in range(length)[:: -1 if scan.params["reverse"] else 1]:
            scalars = (lax.index_in_dim(operands[nth], step, keepdims=False) for nth in stacks)
            carry = core.jaxpr_as_fun(body)(*operands[:first], *carry, *scalars)
        return carry

    return steps


def _rank(atom: Any) -> int:
    return len(getattr(atom.aval, "shape", ()))
