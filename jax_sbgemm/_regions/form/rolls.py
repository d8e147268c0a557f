"""Moves a roll ahead of the products whose result it rolls, so that no region has to end there.

Their operands are rolled instead, which a region reads in place.
"""

import functools
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jax_sbgemm._jaxprs import views
from jax_sbgemm._jaxprs.dataflow import Dataflow, without_dead_equations
from jax_sbgemm._jaxprs.flattening import append_traced
from jax_sbgemm._regions import ops

_DEEPEST = 16
_READ_IN_PLACE = ("slice", "concatenate", "stack", "pad", "rev", "reshape")


def hoist_rolls(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """Returns the very same jaxpr if it has no such roll."""
    dataflow, equations, has_changed = Dataflow(jaxpr), list[Any](), False
    for each in jaxpr.eqns:
        own = list[Any]()
        if roll := _as_roll(each, dataflow):
            source, shift = roll
            rolled = _rolled(own, dataflow, each, source, each.params["dimension"], shift, _DEEPEST)
        if any(x.primitive is lax.dot_general_p or x.primitive.name == "sbgemm" for x in own):
            equations += *own, each.replace([rolled], each.outvars, lax.copy_p, {})
            has_changed = True
        else:
            equations.append(each)
    return without_dead_equations(jaxpr.replace(eqns=equations)) if has_changed else jaxpr


def _as_roll(equation: Any, dataflow: Dataflow) -> tuple[core.Var, int] | None:
    """Returns its array, if nothing else reads that, and its shift."""
    if equation.primitive is not lax.concatenate_p or not ops.operation_of(equation):
        return None
    parts: Any = [*map(dataflow.producer, equation.invars)]
    if len(parts) != 2 or not all(
        x and views.window(x) and dataflow.only_consumer(*x.outvars) for x in parts
    ):
        return None
    source, axis = parts[0].invars[0], equation.params["dimension"]
    is_own = (
        isinstance(source, core.Var)
        and parts[1].invars[0] is source
        and len(dataflow.consumers(source)) == 2
    )
    if not is_own or source.aval.shape != equation.outvars[0].aval.shape:
        return None
    whole, cut = views.whole(source), parts[1].outvars[0].aval.shape[axis]
    tail = [*whole[:axis], (cut, 1), *whole[axis + 1 :]]
    return (source, -cut) if [*map(views.window, parts)] == [tail, whole] else None


def _rolled(
    equations: list[Any],
    dataflow: Dataflow,
    roll: Any,
    atom: Any,
    axis: int,
    shift: int,
    depth: int,
) -> Any:
    """Appends the equations that make a rolled array, and returns that."""
    producer: Any = dataflow.producer(atom)
    is_own = producer and (depth == _DEEPEST or dataflow.only_consumer(atom))
    operation = is_own and depth and len(producer.outvars) == 1 and ops.operation_of(producer)
    is_passed = operation and operation.kind not in _READ_IN_PLACE
    if operation and is_passed and (label := operation.labels[-1][axis]) is not None:
        pairs = zip(producer.invars, map(list, operation.labels), strict=False)
        places = [(x, own.index(label) if label in own else None) for x, own in pairs]
        size = atom.aval.shape[axis]
        if all(at is None or x.aval.shape[at] == size for x, at in places):
            operands = [
                x if at is None else _rolled(equations, dataflow, roll, x, at, shift, depth - 1)
                for x, at in places
            ]
            equations.append(producer.replace(operands, [result := core.Var(atom.aval)]))
            return result
    return append_traced(equations, roll, functools.partial(jnp.roll, shift=shift, axis=axis), atom)
