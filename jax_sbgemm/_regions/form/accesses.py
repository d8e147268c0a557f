"""Where a region's problems lie in the arrays that it reads and writes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.extend import core

from jax_sbgemm._jaxprs import views
from jax_sbgemm._jaxprs.baseline.fusion import is_apart
from jax_sbgemm._jaxprs.dataflow import count_bytes
from jax_sbgemm._regions.form.graph import Graph, is_packed
from jax_sbgemm._regions.form.member import Member
from jax_sbgemm._regions.ir import Access, Digit, Placement, Strides
from jax_sbgemm._regions.ops import operation_of

Placed = tuple[Any, Placement]  # An array, with where its batch axes are.

_SECTOR_BYTES = 32


def access_of(member: Member, array: Placed) -> Access:
    (aval, placement), own = member.on_chip(*array), member.type_of(*array)
    steps = array[0].aval.shape[0] if array[0] in member.operation.stacks else 0
    access = Access(own, total=math.prod(aval.shape) * (None in placement), steps=int(steps))
    return access_by_strides(access, aval, placement, member.extents)


def access_by_strides(
    access: Access, aval: Any, placement: Placement, extents: Sequence[int]
) -> Access:
    """Adds the strides, unless whole problems follow one another or all share the array."""
    if is_packed(aval, placement, extents) or all(axis is None for axis in placement):
        return access
    return access._replace(strides=_strides(access, placement, extents, units(aval.shape)))


def access_by_window(
    access: Access,
    placement: Placement,
    extents: Sequence[int],
    shape: Sequence[int],
    window: views.Window,
) -> Access:
    """Returns the access to a slice, within an array of that shape."""
    pairs = [*zip(units(shape), window, strict=True)]
    strides = _strides(access, placement, extents, [unit * step for unit, (_, step) in pairs])
    strides = strides._replace(start=sum(unit * first for unit, (first, _) in pairs))
    return access._replace(strides=strides, total=math.prod(shape), is_sliced=True)


def in_place(
    graph: Graph, access: Access, member: Member, array: Placed
) -> tuple[Access, core.Var]:
    """Returns an input's access and array.

    A slice of whole problems, or a transposed stack, is read from its source.
    """
    variable, placement = array
    if access.steps:
        source, order = variable, [*range(variable.aval.ndim)]
        for _ in range(views.MOST_IN_A_ROW):
            producer: Any = graph.producer(source)
            if not _transposes(producer):
                break
            source, order = producer.invars[0], [producer.params["permutation"][x] for x in order]
        return _transposed(access, member, array, source, order)
    equation = graph.slice_behind(variable)
    if not equation or access.total:
        return access, variable
    source, window = equation.invars[0], views.window(equation)
    assert window
    sliced = access_by_window(access, placement, member.extents, source.aval.shape, window)
    # A shorter piece would leave most of what memory delivers unused.
    is_long = access.nbytes >= _SECTOR_BYTES or 4 * count_bytes(variable) >= count_bytes(source)
    return (sliced, source) if sliced.chunk and is_long else (access, variable)


def in_final_place(
    graph: Graph, access: Access, member: Member, array: Placed
) -> tuple[Access, core.Var]:
    """Returns an output's access and array. A stack that XLA would only transpose is written so."""
    consumer: Any = graph.only_consumer(array[0])
    if not access.steps or not _transposes(consumer):
        return access, array[0]
    # XLA fuses a transpose into any other consumer for free, and two in a row cancel.
    if not any(not each or is_apart(each) for each in graph.consumers(consumer.outvars[0])):
        return access, array[0]
    order = np.argsort(consumer.params["permutation"]).tolist()
    return _transposed(access, member, array, consumer.outvars[0], order)


def _transposes(equation: Any) -> bool:
    is_transpose = equation and equation.primitive is lax.transpose_p and operation_of(equation)
    return bool(is_transpose) and isinstance(equation.invars[0], core.Var)


def _transposed(
    access: Access, member: Member, stack: Placed, stored: Any, order: Sequence[int]
) -> tuple[Access, core.Var]:
    """Takes `stored` for the stack, if that pays. `order` has its axis for each of the stack's."""
    if order == sorted(order):
        return access, stored
    step, *others = (units(stored.aval.shape)[axis] for axis in order)
    strides = _strides(access, member.on_chip(*stack)[1], member.extents, others)
    strided = access._replace(strides=strides._replace(step=step))
    is_long = strided.chunk and access.nbytes >= _SECTOR_BYTES and not access.total
    return (strided, stored) if is_long else (access, stack[0])


def _strides(
    access: Access, placement: Placement, batch: Sequence[int], of_axes: Sequence[int]
) -> Strides:
    shape = access.type.shape
    of_batch = [0 if axis is None else of_axes[axis] * shape[axis] for axis in placement]
    return Strides(_digits(batch, of_batch), _digits(shape, of_axes))


def _digits(extents: Sequence[int], strides: Sequence[int]) -> tuple[Digit, ...]:
    """Neighbouring axes share a digit where the one continues the other."""
    digits: list[Digit] = []
    for unit, extent, stride in zip(units(extents), extents, strides, strict=True):
        if stride and extent > 1:
            if digits and (digits[-1].unit, digits[-1].stride) == (extent * unit, extent * stride):
                extent *= digits.pop().extent
            digits.append(Digit(unit, extent, stride))
    return tuple(digits)


def units(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
