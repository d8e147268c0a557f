"""Rids equations of their operands of size 0, which no region holds.

Libraries pass those for a term that a model lacks, and `x[...]` has an index with no parts.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

_REDUCTIONS: dict[str, Any] = {"reduce_sum": 0, "reduce_or": 0, "reduce_prod": 1, "dot_general": 0}


def without_empty_operands(equation: Any) -> Callable[..., list[jax.Array]] | None:
    """Returns a function of all its operands, which reads only those that have elements."""
    shapes = [getattr(each.aval, "shape", ()) for each in equation.invars]
    if equation.primitive.name == "split" and _is_empty(equation.params["sizes"]):
        return functools.partial(_sliced, **equation.params)
    if not any(map(_is_empty, shapes)) or len(equation.outvars) != 1:
        return None
    name, params, result = equation.primitive.name, equation.params, equation.outvars[0].aval
    if name in _REDUCTIONS:
        return lambda *_: [lax.full(result.shape, _REDUCTIONS[name], result.dtype)]
    if _is_empty(getattr(result, "shape", [0])):
        return None
    if name == "concatenate":
        axis = params["dimension"]
        return lambda *parts: [lax.concatenate([x for x in parts if not _is_empty(x.shape)], axis)]
    if name == "pad":
        return lambda _, filling: [lax.broadcast(filling, result.shape)]
    is_scatter = name.startswith("scatter")
    if (is_scatter or name == "dynamic_update_slice") and _is_empty(shapes[1 + is_scatter]):
        return lambda x, *_: [x]
    if (is_scatter or name == "gather") and _is_empty(shapes[1][-1:]):
        numbers = params["dimension_numbers"]
        axes = [x for x in range(len(shapes[0])) if x not in numbers.operand_batching_dims]
        indexed = "scatter_dims_to_operand_dims" if is_scatter else "start_index_map"
        own = params | {"dimension_numbers": numbers._replace(**{indexed: tuple(axes[-1:])})}
        bind = functools.partial(equation.primitive.bind, **own)
        return functools.partial(_at_zero, bind) if axes else None
    return None


def _is_empty(shape: Any) -> bool:
    return any(isinstance(size, int | np.integer) and not size for size in shape)


def _sliced(x: jax.Array, *, sizes: Sequence[int], axis: int) -> list[jax.Array]:
    ends = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [lax.slice_in_dim(x, start, end, axis=axis) for start, end in ends]


def _at_zero(bind: Any, x: jax.Array, indices: jax.Array, *updates: jax.Array) -> list[jax.Array]:
    """An index with no parts starts each axis at 0, and so does a 0 for any one of them."""
    return [bind(x, lax.full((*indices.shape[:-1], 1), 0, np.int32), *updates)]
