"""Turns an equation on threefry keys into one on their data, which has a last axis of two words.

JAX lowers keys the same way, so XLA gets the same program if no region takes the result.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from jax_sbgemm._compat import jaxprs, keys, spmd
from jax_sbgemm._jaxprs.flattening import append_traced

# Of one key. More are a batch's, and a region reads their bits for less than their two counters.
_MOST_DRAWS = 4096
_GENERATORS = ("random_seed", "random_split", "random_fold_in", "random_bits", "raw_bits")
_UNCHANGED = ("copy", "pvary", "squeeze", "rev", "concatenate", "split", "stack", "unstack")
# What these parameters get for the words' axis.
_APPENDED = {
    "slice": {"start_indices": 0, "limit_indices": 2, "strides": 1},
    "tile": {"reps": 1},
    "reshape": {"new_sizes": 2},
    "broadcast_in_dim": {"shape": 2},
    "dynamic_slice": {"slice_sizes": 2},
    "gather": {"slice_sizes": 2},
}


def on_data(equation: Any) -> Callable[..., Sequence[jax.Array]] | None:
    """Returns a function that unwraps the equation's keys, does its work, and wraps its results."""
    avals = [each.aval for each in (*equation.invars, *equation.outvars)]
    sizes = [size for each in avals for size in getattr(each, "shape", ())]
    if not any(map(keys.is_key, avals)) or not all(isinstance(x, int | np.integer) for x in sizes):
        return None
    if not (function := _function(equation)):
        return None

    def same(*operands: jax.Array) -> list[jax.Array]:
        # JAX would widen a 32-bit seed, if it might.
        with jax.enable_x64(any(_is_wide(each) for each in avals)):
            data = jax.tree.leaves(function(*map(_unwrapped, operands)))
        return [_as_type(x, result.aval) for x, result in zip(data, equation.outvars, strict=True)]

    return same


def counters(equation: Any) -> Callable[[], Sequence[jax.Array]] | None:
    """Returns the high and the low words of an `iota_2x32_shape`."""
    shape = equation.params["shape"]
    if not isinstance(count := math.prod(shape), int | np.integer) or count > _MOST_DRAWS:
        return None
    return lambda: [lax.full(shape, 0, np.uint32), lax.iota(np.uint32, int(count)).reshape(shape)]


def _as_type(data: jax.Array, aval: Any) -> jax.Array:
    """Within `shard_map`, threefry's own primitive forgets along which axes its keys vary."""
    if lost := spmd.varying_axes(aval) - spmd.varying_axes(data):
        data = lax.pcast(data, (*lost,), to="varying")
    return keys.wrap(data) if keys.is_key(aval) else data


def _is_wide(aval: Any) -> bool:
    dtype = getattr(aval, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.itemsize >= 8


def _unwrapped(x: jax.Array) -> jax.Array:
    return jax.random.key_data(x) if keys.is_key(jax.typeof(x)) else x


def _function(equation: Any) -> Callable[..., Any] | None:
    name, bind = equation.primitive.name, equation.primitive.bind
    if name in _GENERATORS:
        is_short = math.prod(equation.params.get("shape", ())) <= _MOST_DRAWS
        return keys.generator(equation) if is_short else None
    if name in ("random_clone", "stop_gradient"):
        return lambda x: x
    if jaxprs.is_undefined_scalar(equation):
        return lambda: lax.full((2,), 0, np.uint32)
    if name == "select_n":
        return _select
    if name in ("eq", "ne"):
        return functools.partial(_compare, bind, lax.reduce_and if name == "eq" else lax.reduce_or)
    if (params := _parameters(equation)) is None:
        return None
    if name in ("dynamic_slice", "dynamic_update_slice"):
        dtype = equation.invars[-1].aval.dtype if equation.invars[0].aval.ndim else np.int32
        return lambda *operands: bind(*operands, np.zeros((), dtype), **params)
    return functools.partial(bind, **params)


def _select(which: jax.Array, *cases: jax.Array) -> jax.Array:
    if which.ndim:
        which = lax.broadcast_in_dim(which, cases[0].shape, range(which.ndim))
    return lax.select_n(which, *cases)


def _compare(compare: Any, reduce: Any, *operands: jax.Array) -> jax.Array:
    rank = max(each.ndim for each in operands)
    return reduce(compare(*(lax.broadcast_to_rank(x, rank) for x in operands)), [rank - 1])


def _parameters(equation: Any) -> dict[str, Any] | None:
    """Returns those with which its own primitive takes the data, if it can."""
    name, params = equation.primitive.name, dict(equation.params)
    if name in ("scan", "while", "cond"):
        return keys.map_bodies(params, functools.partial(_body_on_data, equation))
    for key, value in _APPENDED.get(name, {}).items():
        params[key] = None if params[key] is None else (*params[key], value)
    rank = equation.outvars[0].aval.ndim if equation.outvars else 0
    numbers: Any = params.get("dimension_numbers")
    match name:
        case "transpose":
            params["permutation"] = (*params["permutation"], rank)
        case "broadcast_in_dim":
            params["broadcast_dimensions"] = (*params["broadcast_dimensions"], rank)
        case "gather":
            params["dimension_numbers"] = numbers._replace(offset_dims=(*numbers.offset_dims, rank))
        case "scatter" if params["update_jaxpr"] is None:
            axes = (*numbers.update_window_dims, equation.invars[2].aval.ndim)
            params["dimension_numbers"] = numbers._replace(update_window_dims=axes)
        case _ if name not in (*_UNCHANGED, *_APPENDED, "dynamic_update_slice"):
            return None
    return params


def _body_on_data(owner: Any, closed: Any) -> Any:
    """Wraps its arguments and unwraps its results. Those cancel once the body is opened too."""
    body, equations = closed.jaxpr, list[core.JaxprEqn]()
    arguments = [
        core.Var(keys.data_type(x.aval)) if keys.is_key(x.aval) else x for x in body.invars
    ]
    for data, key in zip(arguments, body.invars, strict=True):
        if data is not key:
            append_traced(equations, owner, keys.wrap, data)
            equations[-1] = equations[-1].replace(outvars=[key])
    equations += body.eqns
    results = [
        append_traced(equations, owner, jax.random.key_data, x) if keys.is_key(x.aval) else x
        for x in body.outvars
    ]
    whole = body.replace(invars=arguments, eqns=equations, outvars=results)
    return core.ClosedJaxpr(whole, closed.consts)
