"""The primitive, its result's type, and the one way to bind it."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import xla
from jax.sharding import NamedSharding, PartitionSpec

from jax_sbgemm._compat import spmd
from jax_sbgemm._ir import Formula, Operand, Term, dtypes, within, without
from jax_sbgemm._ir.ragged import RaggedFormula

gemm_p = Primitive("sbgemm")
gemm_p.def_impl(partial(xla.apply_primitive, gemm_p))
# Takes its place, at lowering, where the result goes only into a scan's stacked output.
stacked_gemm_p = Primitive("sbgemm_stacked")


def abstract_eval(*avals: ShapedArray, formula: Formula | RaggedFormula) -> ShapedArray:
    formula = formula.with_values(avals)
    # `update` keeps the varying axes, which every operand shares.
    return avals[0].update(
        shape=formula.shape(formula.labels),
        dtype=formula.dtype,
        weak_type=False,
        sharding=NamedSharding(spmd.common_mesh(avals), _result_spec(formula)),
    )


def _result_spec(formula: Formula | RaggedFormula) -> PartitionSpec:
    """Each label is split as the first operand splits it, and each mesh axis is used once."""
    splits: dict[str, Any] = {}
    used: set[Any] = set()
    for operand in formula.operands:
        for label, split in zip(operand.labels, operand.value.sharding.spec, strict=True):
            names = set(spmd.mesh_axes(split))
            if split and label in formula.labels and label not in splits and not names & used:
                splits[label] = split
                used |= names
    return PartitionSpec(*map(splits.get, formula.labels))


def evaluate(formula: Formula) -> jax.Array:
    """Binds a formula of arrays. Each of the result's labels must be some operand's."""
    if _has_real_product(formula):
        formula = _with_product_apart(formula)
    first = formula.terms[0]
    if formula.summed and not formula.is_product:
        # As a product with 1, a plain sum gets the native routes' fixed order.
        one = Operand(np.ones((), formula.accumulator), "")
        formula = replace(formula, terms=(replace(first, factors=(*first.factors, one)),))

    # In shard_map, this cast is what transposes into the sum over devices.
    values = [operand.value for operand in formula.operands]
    varying = frozenset().union(*map(spmd.varying_axes, values))
    values = [vary(value, varying) for value in values]
    return gemm_p.bind(*values, formula=formula.with_values([None] * len(values)))


def _has_real_product(formula: Formula) -> bool:
    """In a complex sum, where the imaginary 0 given to each factor would turn Inf into NaN."""
    real = not any(dtypes.is_complex(factor.value.dtype) for factor in formula.terms[0].factors)
    return formula.is_product and real and dtypes.is_complex(formula.accumulator)


def _with_product_apart(formula: Formula) -> Formula:
    """Multiplies in real numbers first. A complex scale that varies within the sum forbids that."""
    (a, b), scale = formula.terms[0].factors, formula.terms[0].scale
    # An empty sum is 0, whatever scales it.
    if (scale and within(scale.labels, formula.summed)) or formula.extent(formula.summed) == 0:
        return formula
    dtype = np.finfo(formula.accumulator).dtype
    labels = within(formula.labels, a.labels + b.labels)
    real = replace(formula, terms=(Term((a, b)),), labels=labels, dtype=dtype, accumulator=dtype)
    scaled = Term((Operand(evaluate(real), labels),), scale)
    return replace(formula, terms=(scaled, *formula.terms[1:]))


def evaluate_without_addend(formula: Formula) -> jax.Array:
    """For a beta known to be 0: C is not read, but still shapes and shards the result."""
    avals = [jax.typeof(operand.value) for operand in formula.operands]
    labels = within(formula.labels, formula.terms[0].labels)
    product = evaluate(replace(widened(formula, labels), terms=formula.terms[:1], labels=labels))
    product = vary(product, frozenset().union(*map(spmd.varying_axes, avals)))
    return as_type(Operand(product, labels), formula.labels, abstract_eval(*avals, formula=formula))


def as_array(value: Any) -> Any:
    """JAX may hand a rule a Python number, which has no shape."""
    return jnp.asarray(value) if isinstance(value, int | float | complex) else value


def widened(formula: Formula, labels: str) -> Formula:
    """For a value with only these labels: its broadcast transposes into a sum in its own type."""
    is_broadcast = formula.extent(without(formula.labels, labels)) != 1
    return replace(formula, dtype=formula.accumulator) if is_broadcast else formula


def vary(value: jax.Array, axes: frozenset) -> jax.Array:
    missing = axes - spmd.varying_axes(value)
    return lax.pcast(value, tuple(sorted(missing, key=str)), to="varying") if missing else value


def as_type(operand: Operand, labels: str, aval: ShapedArray) -> jax.Array:
    """Broadcasts over the labels that the operand lacks, then shards and rounds to the type."""
    value = operand.value
    if operand.labels == labels and jax.typeof(value).sharding.spec == aval.sharding.spec:
        return value
    sharding = NamedSharding(aval.sharding.mesh, PartitionSpec(*aval.sharding.spec))
    axes = [labels.index(label) for label in operand.labels]
    explicit = aval.sharding.mesh.explicit_axes
    value = lax.broadcast_in_dim(
        value, aval.shape, axes, out_sharding=sharding if explicit else None
    )
    return value if value.dtype == aval.dtype else lax.convert_element_type(value, aval.dtype)
