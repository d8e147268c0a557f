"""Finds the pieces of arrays that are joined: by a concatenation, an interleaving or an update."""

import itertools
from typing import Any, NamedTuple

import numpy as np
from jax.extend import core

from jax_sbgemm._jaxprs import views
from jax_sbgemm._jaxprs.dataflow import Dataflow
from jax_sbgemm._jaxprs.views import Window
from jax_sbgemm._regions import ops


class Join(NamedTuple):
    pieces: list[tuple[Any, Window]]
    base: Any = None  # The array that they update, unless they fill the result.
    adds_zero: bool = False  # It then turns -0 into 0.


def join_of(equation: Any, dataflow: Dataflow) -> Join | None:
    rule = _RULES.get(equation.primitive.name)
    join = rule(equation, dataflow) if rule and ops.operation_of(equation) else None
    return join if join and all(isinstance(x, core.Var) for x, _ in join.pieces) else None


def _along(atom: Any, axis: int, start: int, step: int = 1) -> tuple[Any, Window]:
    return atom, [(start, step) if x == axis else (0, 1) for x in range(atom.aval.ndim)]


def _concatenation(equation: Any, _: Dataflow) -> Join:
    axis = equation.params["dimension"]
    starts = itertools.accumulate((x.aval.shape[axis] for x in equation.invars), initial=0)
    return Join([_along(x, axis, start) for x, start in zip(equation.invars, starts, strict=False)])


def _interleaving(total: Any, dataflow: Dataflow) -> Join | None:
    """`associative_scan` adds two arrays, each padded with zeros where the other lies."""
    pieces, shape = [], total.outvars[0].aval.shape
    for term in total.invars:
        pad: Any = dataflow.producer(term)
        if not pad or pad.primitive.name != "pad" or not dataflow.only_consumer(term):
            return None
        (piece, filling), config = pad.invars, pad.params["padding_config"]
        is_zero = isinstance(filling, core.Literal) and not any(np.asarray(filling.val).tobytes())
        is_whole = term.aval.shape == shape and ops.operation_of(pad)
        if not (is_zero and is_whole) or min(map(min, config), default=0) < 0:
            return None
        pieces.append((piece, [(int(low), int(gap) + 1) for low, _, gap in config]))
    pieces.sort(key=lambda each: each[1])
    (even, _), (odd, _) = pieces
    takes_turns = any(
        pieces == [_along(even, x, 0, 2), _along(odd, x, 1, 2)] for x in range(len(shape))
    )
    is_filled = even.aval.size + odd.aval.size == total.outvars[0].aval.size
    return Join(pieces, adds_zero=True) if takes_turns and is_filled else None


def _update(scatter: Any, dataflow: Dataflow) -> Join | None:
    """Takes `x.at[first:end].set(piece)`, along one axis."""
    (base, indices, piece), numbers = scatter.invars, scatter.params["dimension_numbers"]
    start = views.source(indices, dataflow, views.WHOLE)
    is_known = isinstance(start, core.Literal) and indices.aval.shape == (1,)
    if not is_known or len(numbers.update_window_dims) != base.aval.ndim:
        return None
    (axis,), first = numbers.scatter_dims_to_operand_dims, int(np.asarray(start.val).item())
    fits = 0 <= first <= base.aval.shape[axis] - piece.aval.shape[axis]
    return Join([_along(piece, axis, first)], base) if fits else None


_RULES = {
    "concatenate": _concatenation,
    "add": _interleaving,
    "add_any": _interleaving,
    "scatter": _update,
}
