"""Moves into a scan's body what computes its xs step by step, so that they are never stored.

Such an equation keeps its axes there, with a size of 1 for the steps.
"""

import heapq
from collections.abc import Container
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jax_sbgemm._compat import scans
from jax_sbgemm._jaxprs import views
from jax_sbgemm._jaxprs.dataflow import Dataflow
from jax_sbgemm._regions import ops
from jax_sbgemm._regions.scans.editing import Equations, Scan, with_each_scan
from jax_sbgemm._regions.scans.legality import count_problems

# For each array of an equation, operands first, the axis of the steps. None if it lacks that.
Axes = list[int | None]

# The parameters that have a size for each axis: of the result (-1), or of the first operand.
_SIZES = {
    "broadcast_in_dim": ("shape", -1),
    "iota": ("shape", -1),
    "empty": ("shape", -1),
    "reshape": ("new_sizes", -1),
    "slice": ("limit_indices", -1),
    "dynamic_slice": ("slice_sizes", -1),
    "gather": ("slice_sizes", 0),
}
_FREE = (*views.RESHAPES, "transpose")  # Moving only these would gain nothing.


def sink_producers(jaxpr: core.Jaxpr, kept_out: Container[str] = ()) -> core.Jaxpr:
    """`kept_out` names primitives that stay outside, with all that they depend on."""

    def rewrite(scan: Scan, dataflow: Dataflow) -> Equations | None:
        has_producers = scan.length > 1 and any(map(dataflow.producer, scan.xs.values()))
        if not has_producers or not (problems := count_problems(scan.source)):
            return None
        sunk = _stepwise(scan, dataflow, problems, kept_out)
        if all(dataflow.equations[nth].primitive.name in _FREE for nth in sunk):
            return None
        equations = _sink(scan, [(dataflow.equations[x], sunk[x]) for x in sorted(sunk)])
        return equations if count_problems(equations[-1]) == problems else None

    return with_each_scan(jaxpr, rewrite)


def _stepwise(
    scan: Scan, dataflow: Dataflow, problems: int, kept_out: Container[str]
) -> dict[int, Axes]:
    """Finds the equations to move, by position. Only a view may be needed outside as well."""
    sunk, wanted, waiting = dict[int, Axes](), dict[int, tuple[Any, int]](), list[int]()
    end = dataflow.defined_at[scan.source.outvars[0]]

    def want(atom: Any, axis: int | None) -> None:
        if axis is not None and dataflow.producer(atom):
            if (nth := dataflow.defined_at[atom]) not in wanted:
                heapq.heappush(waiting, -nth)
            wanted[nth] = atom, axis

    for stack in scan.xs.values():
        want(stack, 0)
    while waiting:
        equation = dataflow.equations[nth := -heapq.heappop(waiting)]
        name, (result, axis) = equation.primitive.name, wanted[nth]
        is_own = all(x in sunk or x == end for x in dataflow.consumers_of(nth))
        # What all problems share is best computed once.
        is_batched = result.aval.size >= problems * scan.length
        may_move = name in views.WHOLE or (is_own and is_batched and name not in kept_out)
        if may_move and (axes := _axes(equation, result, axis, scan.length)):
            sunk[nth] = axes
            for operand, own in zip(equation.invars, axes, strict=False):
                want(operand, own)
    return sunk


def _axes(equation: Any, result: Any, axis: int, length: int) -> Axes | None:
    """Returns None unless the equation does the same at every place along that axis."""
    operation, count = ops.operation_of(equation), len(equation.invars)
    atoms: list[Any] = [*equation.invars, *equation.outvars]
    if not operation or result.aval.sharding.spec[axis]:
        return None
    label = operation.labels[count + equation.outvars.index(result)][axis]
    places = [[x for x, each in enumerate(own) if each == label] for own in operation.labels]
    fits = all(
        len(own) == 1 and x.aval.shape[own[0]] == length and isinstance(x, core.Var)
        for x, own in zip(atoms, places, strict=True)
        if own
    )
    is_stepwise = label is not None and fits and all(places[count:])
    return [own[0] if own else None for own in places] if is_stepwise else None


def _sink(scan: Scan, sunk: list[tuple[Any, Axes]]) -> Equations:
    before, body, xs = Equations(), Equations(), scan.xs
    inner = dict[tuple[core.Var, int | None], core.Var]()
    scan.xs = {}

    def within(atom: Any, axis: int | None) -> Any:
        """Returns a step's part of an array, which becomes an operand if the body lacks it."""
        if isinstance(atom, core.Var) and (atom, axis) not in inner:
            if axis is None:
                inner[atom, axis] = part = core.Var(atom.aval)
                scan.constants[part] = atom
            else:
                stack = scan.trace(before, lambda x: jnp.moveaxis(x, axis, 0), atom)
                scan.xs[part := core.Var(scans.sliced(stack.aval))] = stack
                inner[atom, axis] = scan.trace(body, lambda x: lax.expand_dims(x, [axis]), part)
        return inner[atom, axis] if isinstance(atom, core.Var) else atom

    for equation, axes in sunk:
        operands = [*map(within, equation.invars, axes)]
        for result, axis in zip(equation.outvars, axes[len(operands) :], strict=True):
            shape = _of_one_step(result.aval.shape, axis)
            inner[result, axis] = core.Var(result.aval.update(shape=shape))
        params = dict(equation.params)
        if sizes := _SIZES.get(equation.primitive.name):
            params[sizes[0]] = _of_one_step(params[sizes[0]], axes[sizes[1]])
        results = [inner[x] for x in zip(equation.outvars, axes[len(operands) :], strict=True)]
        body.append(equation.replace(operands, results, params=params))
    for x, stack in xs.items():
        if isinstance(stack, core.Var) and (stack, 0) in inner:
            part = scan.trace(body, lambda y: lax.squeeze(y, [0]), inner[stack, 0])
            body.append(scan.copy(part, x))
        else:
            scan.xs[x] = stack
    scan.body[:0] = body
    return [*before, scan.equation()]


def _of_one_step(sizes: Any, axis: int | None) -> tuple[int, ...]:
    return tuple(1 if nth == axis else size for nth, size in enumerate(sizes))
