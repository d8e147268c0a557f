"""The route through XLA's own product."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_sbgemm._plan import dtypes
from jax_sbgemm._plan.device import Device
from jax_sbgemm._plan.formula import Formula, within
from jax_sbgemm._routes import elementwise


def apply(formula: Formula, device: Device) -> jax.Array:
    formula = elementwise.absorb_weight(formula)
    a, b = formula.terms[0].factors
    labels = within(formula.labels, a.labels + b.labels)
    dtype = _operand_dtype(formula, device)
    precision: Any = formula.precision
    product = jnp.einsum(
        f"{a.labels},{b.labels}->{labels}",
        elementwise.load(a, dtype),
        elementwise.load(b, dtype),
        precision=precision,
        preferred_element_type=formula.accumulator,
    )
    return elementwise.finish_product(formula, product, labels)


def _operand_dtype(formula: Formula, device: Device) -> np.dtype:
    """Narrow floats stay narrow for the matrix units. XLA's CPU backend lacks some such dots."""
    a, b = (factor.value.dtype for factor in formula.terms[0].factors)
    narrow = dtypes.is_half(a) or not dtypes.is_standard(a)
    if a == b and narrow and formula.accumulator == np.float32 and device.platform != "cpu":
        return a if jnp.issubdtype(a, jnp.floating) else formula.accumulator
    return formula.accumulator
