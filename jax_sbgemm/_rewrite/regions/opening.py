"""Inlines what a region sees through: calls, linear solves, platform switches, short scans."""

import weakref
from typing import Any

import jax
from jax import lax
from jax.extend import core

from jax_sbgemm._compat import jaxprs, tags
from jax_sbgemm._rewrite.dots import types
from jax_sbgemm._rewrite.flattening import Flattener, Opened
from jax_sbgemm._rewrite.regions.axes import LONGEST_SIDE, formula_of, operation_of

_MOST_STEPS = 16
_MOST_UNROLLED_EQUATIONS = 400

_unrolled: weakref.WeakKeyDictionary[core.Jaxpr, dict[Any, core.Jaxpr]] = (
    weakref.WeakKeyDictionary()
)


def _open(equation: Any) -> Opened | None:
    if not tags.allows_regions(equation) or equation.effects:
        return None
    if equation.primitive is lax.scan_p:
        return Opened(_unroll(equation), equation.invars) if _is_short(equation) else None
    closed, arguments = jaxprs.what_runs_on_cuda(equation)
    if not closed or not all(map(_is_small_table, closed.consts)):
        return None
    return Opened(closed.jaxpr, arguments, closed.consts)


def _is_small_table(constant: Any) -> bool:
    """One on a device stays where it is."""
    is_on_host = hasattr(constant, "__array__") and not isinstance(constant, jax.Array)
    return is_on_host and constant.size <= LONGEST_SIDE**2


flatten = Flattener(_open).flatten


def _is_short(scan: Any) -> bool:
    """Whether it only repeats a few steps on small matrices, as `expm` squares its result."""
    closed, length = jaxprs.body(scan), scan.params["length"]
    if closed.consts or not isinstance(length, int) or not 0 < length <= _MOST_STEPS:
        return False
    body = flatten(closed.jaxpr)
    operations = [*map(operation_of, body.eqns)]
    if not all(operations) or length * len(operations) > _MOST_UNROLLED_EQUATIONS:
        return False
    outer, inner = (
        [x.aval.shape for x in (*each.invars, *each.outvars)] for each in (scan, closed.jaxpr)
    )
    # It may scan over scalars, but stacks nothing.
    is_bare = all(
        x == y or (not y and nth < len(scan.invars))
        for nth, (x, y) in enumerate(zip(outer, inner, strict=True))
    )
    products = (
        formula_of(x)
        for x, it in zip(body.eqns, operations, strict=True)
        if it and it.name == "product"
    )
    return is_bare and all(types(x).extent(x.summed) <= LONGEST_SIDE for x in products)


def _unroll(scan: Any) -> core.Jaxpr:
    closed, steps = jaxprs.body(scan), range(scan.params["length"])
    steps = steps[::-1] if scan.params["reverse"] else steps
    scanned = sum(
        x.aval.shape != y.aval.shape for x, y in zip(scan.invars, closed.jaxpr.invars, strict=True)
    )
    end = len(scan.invars) - scanned
    start = end - len(scan.outvars)

    def unrolled(*operands: jax.Array) -> Any:
        carry = operands[start:end]
        for step in steps:
            scalars = (lax.index_in_dim(each, step, keepdims=False) for each in operands[end:])
            carry = core.jaxpr_as_fun(closed)(*operands[:start], *carry, *scalars)
        return carry

    known = _unrolled.setdefault(closed.jaxpr, {})
    if (key := (steps, start, end)) not in known:
        with scan.ctx.manager, jax.enable_x64():
            known[key] = jax.make_jaxpr(unrolled)(*(each.aval for each in scan.invars)).jaxpr
    return known[key]
