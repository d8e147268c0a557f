"""The primitive, and the one way to bind it."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import xla

from jax_sbgemm import _compat
from jax_sbgemm._plan.formula import Formula, Operand

gemm_p = Primitive("sbgemm")
gemm_p.def_impl(partial(xla.apply_primitive, gemm_p))


def evaluate(formula: Formula) -> jax.Array:
    """Binds a formula of arrays. Each of the result's labels must be some operand's."""
    first = formula.terms[0]
    if formula.summed and not formula.is_product:
        # As a product with 1, a plain sum gets the native routes' fixed order.
        one = Operand(np.ones((), formula.accumulator), "")
        formula = replace(formula, terms=(replace(first, factors=(*first.factors, one)),))

    # In shard_map, this cast is what transposes into the sum over devices.
    values = [operand.value for operand in formula.operands]
    varying = frozenset().union(*map(_compat.varying_axes, values))
    values = [vary(value, varying) for value in values]
    return gemm_p.bind(*values, formula=formula.with_values([None] * len(values)))


def vary(value: jax.Array, axes: frozenset) -> jax.Array:
    missing = axes - _compat.varying_axes(value)
    return lax.pcast(value, tuple(sorted(missing, key=str)), to="varying") if missing else value
