"""Under `vmap`, JAX merges the mapped axis into a solve's right-hand sides, as their minor part.

A batch can only be the major part of an axis. The sides are independent, so they can trade places.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jax_sbgemm._compat import tags
from jax_sbgemm._jaxprs.dataflow import Dataflow
from jax_sbgemm._jaxprs.flattening import append_traced


def with_longer_axes_first(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """Leaves dead equations behind."""
    dataflow, equations = Dataflow(jaxpr), list[Any]()
    for each in jaxpr.eqns:
        if found := _merged_solve(each, dataflow):
            solve, sides = found
            same = functools.partial(_solve, params=solve.params)
            append_traced(equations, solve, same, solve.invars[0], sides)
            equations[-1] = equations[-1].replace(outvars=each.outvars)
        else:
            equations.append(each)
    return jaxpr.replace(eqns=equations)


def _merged_solve(split: Any, dataflow: Dataflow) -> tuple[Any, Any] | None:
    """Returns the solve whose result it splits again, and the sides before they were merged."""
    if split.primitive is not lax.reshape_p or not tags.allows_regions(split):
        return None
    solve: Any = dataflow.producer(split.invars[0])
    if not solve or solve.primitive is not lax.linalg.triangular_solve_p:
        return None
    merge: Any = dataflow.producer(solve.invars[1])
    if (
        not merge
        or merge.primitive is not lax.reshape_p
        or not dataflow.only_consumer(*solve.outvars)
    ):
        return None
    sides, flat = merge.invars[0].aval, solve.invars[1].aval.shape
    first = len(flat) - (1 if solve.params["left_side"] else 2)
    is_known = all(isinstance(size, int) for size in sides.shape) and not any(sides.sharding.spec)
    if not is_known or sides.shape != split.outvars[0].aval.shape or sides.ndim != len(flat) + 1:
        return None
    major, minor = sides.shape[first : first + 2]
    is_it = flat == (*sides.shape[:first], major * minor, *sides.shape[first + 2 :])
    return (solve, merge.invars[0]) if is_it and 1 < major < minor else None


def _solve(a: jax.Array, b: jax.Array, params: dict[str, Any]) -> jax.Array:
    first = a.ndim - (1 if params["left_side"] else 2)
    b = jnp.swapaxes(b, first, first + 1)
    x = lax.linalg.triangular_solve_p.bind(a, lax.collapse(b, first, first + 2), **params)
    return jnp.swapaxes(x.reshape(b.shape), first, first + 1)
