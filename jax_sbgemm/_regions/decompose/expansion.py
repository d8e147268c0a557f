"""Traces an elementwise function on scalars, and lowers it by following that trace.

So a decomposition exists only within a region. XLA gets its own primitive everywhere else.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jax_sbgemm._compat import jaxprs, spmd
from jax_sbgemm._compat.elementwise import has_usual_accuracy
from jax_sbgemm._jaxprs.dataflow import without_dead_equations
from jax_sbgemm._jaxprs.flattening import Flattener, Opened
from jax_sbgemm._regions.decompose.functions import PARAMETERS, decomposition
from jax_sbgemm._regions.ir import Op
from jax_sbgemm._regions.lower import elementwise
from jax_sbgemm._regions.lower.team import Team, Value
from jax_sbgemm._regions.scalar.code import Scalar

# Takes the result's dtype and the operands.
Step = Callable[..., Scalar]


@functools.cache
def expansion(name: str, dtypes: tuple[np.dtype, ...], **params: Any) -> core.Jaxpr | None:
    """Returns a primitive as a flat jaxpr of scalar instructions, or None if it has none."""
    if not (function := decomposition(name, dtypes)):
        return None
    scalars = (jax.ShapeDtypeStruct((), each) for each in dtypes)
    with spmd.without_mesh(), jax.enable_x64(), jax.numpy_dtype_promotion("standard"):
        closed = jaxprs.traced(functools.partial(function, **params), *scalars)
    flat = without_dead_equations(_flatten(closed.jaxpr))
    return flat if not closed.consts and all(map(_step, flat.eqns)) else None


def lower_expanded(team: Team, op: Op, *operands: Value, primitive: str, **params: Any) -> Value:
    jaxpr: Any = expansion(primitive, tuple(each.dtype for each in operands), **params)
    steps: list[Any] = [*map(_step, jaxpr.eqns)]

    def element(*arguments: Scalar) -> Scalar:
        values = dict(zip(jaxpr.invars, arguments, strict=True))

        def read(atom: Any) -> Scalar:
            is_literal = isinstance(atom, core.Literal)
            return team.code.constant(atom.val, atom.aval.dtype) if is_literal else values[atom]

        for equation, step in zip(jaxpr.eqns, steps, strict=True):
            (result,) = equation.outvars
            values[result] = step(result.aval.dtype, *map(read, equation.invars))
        return read(jaxpr.outvars[0])

    return elementwise.mapped(team, op, operands, element)


def _open(equation: Any) -> Opened | None:
    """Opens the calls in a decomposition, and the other decompositions that it uses."""
    if _step(equation):
        return None
    name, body = equation.primitive.name, jaxprs.plain_body(equation)
    if not body and jaxprs.is_plain(equation, known := PARAMETERS.get(name, ())):
        params = {key: value for key, value in equation.params.items() if key in known}
        body = expansion(name, tuple(each.aval.dtype for each in equation.invars), **params)
    return Opened(body, equation.invars) if body else None


def _step(equation: Any) -> Step | None:
    name, params = equation.primitive.name, equation.params
    avals: Sequence[Any] = [each.aval for each in (*equation.invars, *equation.outvars)]
    if any(each.shape for each in avals):
        return None
    match name:
        case "convert_element_type":
            return lambda dtype, x: x.converted(dtype)
        case "bitcast_convert_type":
            return lambda dtype, x: elementwise.bitcast(x, dtype)
        case "select_n":
            return lambda _, *operands: elementwise.select(*operands)
        case "integer_pow":
            return lambda _, x: elementwise.power(x, params["y"])
        case "fma" | "fmuladd" if avals[0].dtype.itemsize >= 4:
            return lambda _, x, y, addend: addend.plus_product(x, y)
        case "lgamma":
            return functools.partial(elementwise.apply, name)
        case "round":
            return functools.partial(
                elementwise.apply, ("round", "rint")[params["rounding_method"]]
            )
    is_taken = elementwise.takes(name, [each.aval.dtype for each in equation.invars])
    is_plain = is_taken and jaxprs.is_plain(equation, ["accuracy"]) and has_usual_accuracy(equation)
    return functools.partial(elementwise.apply, name) if is_plain else None


_flatten = Flattener(_open).flatten
