"""Inlines what a region sees through: calls, linear solves, platform switches and pairs.

Another library's primitive is inlined too, if JAX would lower it by tracing a function. Keys become
their data, and operands of size 0 go.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from jax_sbgemm._compat import jaxprs, platforms, registries, spmd, tags, versions
from jax_sbgemm._ir.geometry import find_geometry
from jax_sbgemm._jaxprs.dataflow import without_dead_equations
from jax_sbgemm._jaxprs.dots import types
from jax_sbgemm._jaxprs.flattening import Flattener, Opened, substituted
from jax_sbgemm._jaxprs.simplifying.literals import fold
from jax_sbgemm._jaxprs.simplifying.simplifier import simplify
from jax_sbgemm._primitive import pair, pair_p
from jax_sbgemm._regions.decompose import keys
from jax_sbgemm._regions.decompose.empty import without_empty_operands
from jax_sbgemm._regions.decompose.unrolling import is_unrolled_by_jax, run_unrolled
from jax_sbgemm._regions.form.axes import LONGEST_SIDE
from jax_sbgemm._regions.form.solves import with_longer_axes_first

# A region would seldom take a larger product's two gradients, which have their own kernel.
_LONGEST_SIDE_OF_A_PAIR = 32
_LARGEST_TABLE = LONGEST_SIDE**2
_COPIES = ("copy", "stop_gradient")
_for_kernel = defaultdict[str, Any](weakref.WeakKeyDictionary)  # By platform.


def _open(equation: Any) -> Opened | None:
    if not tags.allows_regions(equation) or equation.effects:
        return None
    if equation.primitive is pair_p and _is_small_pair(equation):
        apart = functools.partial(pair.take_apart, **equation.params)
        with jax.enable_x64():
            return _traced(equation, apart, equation.invars)
    is_foreign = equation.primitive not in tags.primitives_of_jax()
    if is_foreign and (function := registries.function_behind(equation.primitive)):
        return _traced(equation, functools.partial(function, **equation.params), equation.invars)
    closed, arguments = jaxprs.what_runs(equation)
    if closed:
        return _with_tables(closed, arguments)
    if not is_foreign and (function := _simpler(equation)):
        with jax.enable_x64():
            return _traced(equation, function, equation.invars)
    return None


def _simpler(equation: Any) -> Callable[..., Any] | None:
    """Returns a function that does the same with what regions take, and costs XLA no more."""
    if equation.primitive.name == "iota_2x32_shape":
        return keys.counters(equation)
    if jaxprs.puts_nowhere(equation):
        return lambda *operands: operands
    if equation.primitive is lax.reshape_p and (order := equation.params["dimensions"]):
        return lambda x: lax.reshape(lax.transpose(x, order), equation.outvars[0].aval.shape)
    if equation.primitive is lax.gather_p and _narrows_its_indices(equation):
        return lambda x, at: lax.gather_p.bind(x, at.astype(np.int32), **equation.params)
    if is_unrolled_by_jax(equation):
        return functools.partial(run_unrolled, equation)
    return keys.on_data(equation) or without_empty_operands(equation)


def _narrows_its_indices(gather: Any) -> bool:
    operand, indices = (each.aval for each in gather.invars)
    is_short = all(isinstance(size, int) and size < 1 << 31 for size in operand.shape)
    fills = versions.GATHER_WRAPS_INDICES and gather.params["mode"].name == "FILL_OR_DROP"
    return fills and indices.dtype.itemsize > 4 and is_short


def _traced(equation: Any, same: Callable[..., Any], operands: Sequence[Any]) -> Opened | None:
    """`same` gives the equation's results. On a mesh, it may not give their types."""
    with equation.ctx.manager:
        closed = jaxprs.traced(same, *(each.aval for each in operands))
    fits = spmd.are_alike(closed.out_avals, [each.aval for each in equation.outvars])
    return _with_tables(closed, operands) if fits and not closed.effects else None


def _with_tables(closed: Any, arguments: Sequence[Any]) -> Opened | None:
    """JAX too would fetch its constants from their device, to write them into the program."""
    if not all(map(_is_small_table, closed.consts)):
        return None
    return Opened(closed.jaxpr, arguments, jax.device_get(list(closed.consts)))


def _is_small_pair(equation: Any) -> bool:
    formulas = pair.with_values(equation.params["formulas"], equation.invars)
    sides = (side for each in formulas for side in find_geometry(types(each)).mnk)
    return all(isinstance(side, int) and side <= _LONGEST_SIDE_OF_A_PAIR for side in sides)


def _open_outside(equation: Any) -> Opened | None:
    """Keeps a lone seed. What follows would count as constant, and every problem would draw it."""
    is_shared = equation.primitive.name == "random_seed" and not equation.invars[0].aval.shape
    return None if is_shared else _open(equation)


def _open_in_kernel(equation: Any) -> Opened | None:
    """A checkpoint's barrier saves global memory, which a loop in a kernel does not use."""
    body = tags.allows_regions(equation) and jaxprs.checkpointed(equation)
    return Opened(body, equation.invars) if body else _open(equation)


def _is_small_table(constant: Any) -> bool:
    is_plain = isinstance(getattr(constant, "dtype", None), np.dtype)
    is_at_hand = not isinstance(constant, jax.Array) or len(constant.devices()) == 1
    return is_plain and is_at_hand and constant.size <= _LARGEST_TABLE


def simplified(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """Returns the inlined and simplified jaxpr in which regions are sought."""
    folded = fold(_without_copies(flatten(jaxpr)), flatten)
    return simplify(without_dead_equations(with_longer_axes_first(folded)), platforms.planned())


def simplified_for_kernel(body: core.Jaxpr) -> core.Jaxpr:
    """Keeps the copies in a loop's body, so that a branch stores the carry only if it runs."""
    if body not in (known := _for_kernel[platforms.planned()]):
        folded = fold(flatten_for_kernel(body), flatten_for_kernel)
        known[body] = simplify(without_dead_equations(folded), platforms.planned())
    return known[body]


def _without_copies(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """XLA drops them too, and then sees what a loop leaves unchanged. A region would hide that."""
    equations, originals = [], dict[core.Var, Any]()
    for equation in jaxpr.eqns:
        operands, name = substituted(equation.invars, originals), equation.primitive.name
        first = operands[0] if name in _COPIES else None
        is_same = isinstance(first, core.Var) and first.aval == equation.outvars[0].aval
        if is_same and tags.allows_regions(equation):
            originals[equation.outvars[0]] = first
        else:
            equations.append(equation.replace(invars=operands))
    return jaxpr.replace(eqns=equations, outvars=substituted(jaxpr.outvars, originals))


flatten = Flattener(_open_outside).flatten
flatten_for_kernel = Flattener(_open_in_kernel).flatten
