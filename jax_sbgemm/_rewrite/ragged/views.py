"""Follows an array through the equations that only reorder its axes, or add or drop ones of size 1.

So axes of size 1 have no labels here.
"""

from typing import Any

from jax import lax

from jax_sbgemm._ir import Operand
from jax_sbgemm._rewrite.dataflow import Dataflow

_RESHAPES = (lax.reshape_p, lax.squeeze_p, lax.broadcast_in_dim_p)


def long_axes(atom: Any) -> list[int]:
    return [axis for axis, size in enumerate(atom.aval.shape) if size != 1]


def long_shape(atom: Any) -> tuple[int, ...]:
    return tuple(size for size in atom.aval.shape if size != 1)


def source(operand: Operand, dataflow: Dataflow) -> Operand:
    """The array that it is a view of."""
    atom, labels = operand.value, operand.labels
    while (maker := dataflow.maker(atom)) and (order := _order(maker)) is not None:
        atom, labels = (
            maker.invars[0],
            "".join(x for _, x in sorted(zip(order, labels, strict=True))),
        )
    return Operand(atom, labels, operand.conjugate)


def last_view(operand: Operand, dataflow: Dataflow) -> Operand:
    """The first view of it that is read otherwise, or more than once."""
    atom, labels = operand.value, operand.labels
    while (reader := dataflow.only_reader(atom)) and (order := _order(reader)) is not None:
        atom, labels = reader.outvars[0], "".join(labels[axis] for axis in order)
    return Operand(atom, labels)


def _order(equation: Any) -> list[int] | None:
    """For each long axis of a view: which of its operand's it is."""
    if equation.primitive is lax.transpose_p:
        axes = long_axes(equation.invars[0])
        return [axes.index(each) for each in equation.params["permutation"] if each in axes]
    if equation.primitive not in _RESHAPES or len(equation.invars) > 1:
        return None
    is_reordered = equation.primitive is lax.reshape_p and equation.params["dimensions"]
    shape = long_shape(equation.invars[0])
    return (
        [*range(len(shape))]
        if shape == long_shape(equation.outvars[0]) and not is_reordered
        else None
    )
