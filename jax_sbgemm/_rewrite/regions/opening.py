"""Inlines what a region sees through: calls, linear solves and switches on the platform."""

from typing import Any

import jax
from jax import lax

from jax_sbgemm._compat import jaxprs, tags
from jax_sbgemm._rewrite.flattening import Flattener, Opened
from jax_sbgemm._rewrite.regions.axes import LONGEST_SIDE


def _open(equation: Any) -> Opened | None:
    if not tags.allows_regions(equation) or equation.effects:
        return None
    if equation.primitive is lax.dot_general_p:
        return _open_empty_sum(equation)
    closed, arguments = jaxprs.what_runs_on_cuda(equation)
    if not closed or not all(map(_is_small_table, closed.consts)):
        return None
    return Opened(closed.jaxpr, arguments, closed.consts)


def _open_empty_sum(dot: Any) -> Opened | None:
    """Libraries multiply by an empty matrix for a term that a model lacks. No region takes one."""
    result = dot.outvars[0].aval
    if all(dot.invars[0].aval.shape):
        return None
    with dot.ctx.manager, jax.enable_x64():
        zeros = jax.make_jaxpr(lambda: lax.full(result.shape, 0, result.dtype))()
    return Opened(zeros.jaxpr, ()) if zeros.out_avals == [result] and not zeros.consts else None


def _open_in_kernel(equation: Any) -> Opened | None:
    """A checkpoint's barrier saves global memory, which a loop in a kernel does not use."""
    body = tags.allows_regions(equation) and jaxprs.checkpointed(equation)
    return Opened(body, equation.invars) if body else _open(equation)


def _is_small_table(constant: Any) -> bool:
    """One on a device stays where it is."""
    is_on_host = hasattr(constant, "__array__") and not isinstance(constant, jax.Array)
    return is_on_host and constant.size <= LONGEST_SIDE**2


flatten = Flattener(_open).flatten
flatten_for_kernel = Flattener(_open_in_kernel).flatten
