"""A `dot_general` as a formula."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax import lax

from jax_sbgemm._api import operands
from jax_sbgemm._plan.formula import Formula, Operand, Term, alphabet, without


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

    types = {
        "lhs": jax.ShapeDtypeStruct((), lhs.dtype),
        "rhs": jax.ShapeDtypeStruct((), rhs.dtype),
    }
    accumulator = operands.accumulator_dtype(types, dtype)
    product = Term((Operand(lhs, left), Operand(rhs, right)))
    return Formula((product,), labels, dtype, accumulator, precision, route)
