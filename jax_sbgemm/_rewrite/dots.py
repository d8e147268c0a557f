"""A `dot_general` as a formula."""

import itertools
from collections.abc import Hashable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_sbgemm._compat import numerics
from jax_sbgemm._ir import Formula, Operand, Term, dtypes, without
from jax_sbgemm._ir.formula import alphabet


def dot_formula(
    lhs: Any,
    rhs: Any,
    dimension_numbers: lax.DotDimensionNumbers,
    dtype: np.dtype,
    precision: Hashable,
    route: str = "auto",
) -> Formula:
    """The operands are anything with a shape and a dtype."""
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = dimension_numbers
    names = alphabet()
    left = "".join(itertools.islice(names, len(lhs.shape)))
    partner = dict(zip((*rhs_summed, *rhs_batch), (*lhs_summed, *lhs_batch), strict=True))
    right = "".join(
        left[partner[axis]] if axis in partner else next(names) for axis in range(len(rhs.shape))
    )
    labels = "".join(left[axis] for axis in lhs_batch) + without(left, right) + without(right, left)

    accumulator = dtype
    if jnp.issubdtype(dtype, jnp.inexact):
        accumulator = dtypes.float_accumulator(dtype, (lhs.dtype, rhs.dtype))
    product = Term((Operand(lhs, left), Operand(rhs, right)))
    return Formula((product,), labels, dtype, accumulator, precision, route)


def formula_of_dot(equation: Any) -> Formula:
    """Its operands' values are the equation's variables and literals."""
    lhs, rhs = (atom.aval for atom in equation.invars)
    precision = numerics.resolve_precision(equation.params["precision"] or "default")
    dtype = equation.outvars[0].aval.dtype
    formula = dot_formula(lhs, rhs, equation.params["dimension_numbers"], dtype, precision)
    return formula.with_values(equation.invars)


def types(formula: Formula) -> Formula:
    """The planner's form of a formula of variables and literals."""
    return formula.with_types(operand.value.aval for operand in formula.operands)
