"""Writes a product as elementwise multiplies and a sum."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np

from jax_sbgemm._ir import Device, Formula, within, without
from jax_sbgemm._routes import elementwise
from jax_sbgemm._routes.fused import on_cpu


def apply(formula: Formula, device: Device) -> jax.Array:
    product, summed = formula.terms[0], formula.summed
    # Rows, sum, columns: the order of two plain factors, which XLA then need not transpose.
    columns = without(formula.labels[-1:], product.factors[0].labels)
    labels = without(formula.labels, columns) + summed + columns
    a, b = (elementwise.load_aligned(each, formula.accumulator, labels) for each in product.factors)
    weighted = product.scale is not None and bool(within(product.scale.labels, summed))
    terms = elementwise.scaled(a * b, product.scale if weighted else None, labels)

    if device.platform == "cpu" and on_cpu.unrolls(formula):
        indices = np.ndindex(*formula.shape(summed))
        each = (terms[(..., *index, *[slice(None)] * len(columns))] for index in indices)
        total = functools.reduce(operator.add, each)
    else:
        total = jnp.sum(terms, [*map(labels.index, summed)], dtype=formula.accumulator)
    total = elementwise.scaled(total, None if weighted else product.scale, formula.labels)
    return elementwise.finish(formula, total, formula.terms[1:])
