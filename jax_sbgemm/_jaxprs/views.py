"""Views: the equations whose result holds nothing but elements of their only operand."""

from collections.abc import Container
from numbers import Integral
from typing import Any

from jax_sbgemm._jaxprs.dataflow import Dataflow

# By the names of their primitives. Each tuple includes the one before it.
RESHAPES = ("reshape", "squeeze", "copy", "stop_gradient")  # The elements keep their order.
WHOLE = (*RESHAPES, "transpose", "broadcast_in_dim")  # None is left out.
ALL = (*WHOLE, "slice", "rev")
# Many equations may read one long chain of views, and would each follow it to its start.
MOST_IN_A_ROW = 16

Window = list[tuple[int, int]]  # A start and a step on each axis.


def long_axes(atom: Any) -> list[int]:
    return [axis for axis, size in enumerate(atom.aval.shape) if size != 1]


def result_axes(equation: Any) -> dict[int, int] | None:
    """Maps each axis of a whole view's operand to the result's. One of size 1 may have none.

    Returns None for another equation, and for a reshape that splits or merges axes.
    """
    name, params = equation.primitive.name, equation.params
    if name not in WHOLE or len(equation.invars) > 1:
        return None
    (operand,), (result,) = equation.invars, equation.outvars
    before, after = operand.aval.shape, result.aval.shape
    if name == "transpose":
        return {axis: at for at, axis in enumerate(params["permutation"])}
    if name == "broadcast_in_dim":
        places = enumerate(params["broadcast_dimensions"])
        return {axis: at for axis, at in places if before[axis] == after[at]}
    if name == "squeeze":
        kept = (axis for axis in range(len(before)) if axis not in params["dimensions"])
        return {axis: at for at, axis in enumerate(kept)}
    axes = [axis for axis in params.get("dimensions") or range(len(before)) if before[axis] != 1]
    keeps_axes = [before[axis] for axis in axes] == [after[at] for at in long_axes(result)]
    return dict(zip(axes, long_axes(result), strict=True)) if keeps_axes else None


def whole(atom: Any) -> Window:
    return [(0, 1)] * atom.aval.ndim


def within(outer: Window, inner: Window) -> Window:
    pairs = zip(outer, inner, strict=True)
    return [(start + step * first, step * stride) for (start, step), (first, stride) in pairs]


def window(equation: Any) -> Window | None:
    """Returns a slice's, or None unless it is one with known sizes."""
    if equation.primitive.name != "slice":
        return None
    shape, starts = equation.invars[0].aval.shape, equation.params["start_indices"]
    steps = equation.params["strides"] or [1] * len(shape)
    if not all(isinstance(each, Integral) for each in (*shape, *starts, *steps)):
        return None
    # A step that is never taken may be of any size.
    axes = zip(starts, steps, shape, strict=True)
    return [(int(start), int(step) if step < size else 1) for start, step, size in axes]


def source(atom: Any, dataflow: Dataflow, passed: Container[str]) -> Any:
    """Follows an array back through the equations whose primitives are `passed`."""
    for _ in range(MOST_IN_A_ROW):
        if not (producer := dataflow.producer(atom)) or producer.primitive.name not in passed:
            break
        atom = producer.invars[0]
    return atom
