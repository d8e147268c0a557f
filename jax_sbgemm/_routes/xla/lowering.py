"""Writes a product as a `jnp.einsum`."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_sbgemm._ir import Device, Formula, Operand, dtypes, precision, unique, within, without
from jax_sbgemm._routes import elementwise
from jax_sbgemm._routes.aliasing import guard_result
from jax_sbgemm._routes.xla.dots import may_call_cublas


def apply(formula: Formula, device: Device) -> jax.Array:
    if spreading := within(formula.labels_spread_by_weight, formula.labels):
        return _in_slices(formula, spreading[0], device)
    formula = elementwise.absorb_weight(formula)
    a, b = formula.terms[0].factors
    labels = within(formula.labels, a.labels + b.labels)
    if device.platform == "cpu":
        # There XLA can be many times slower at any other order than that of `jnp.matmul`.
        batch = within(labels, within(a.labels, b.labels))
        a = _ordered(a, batch + without(labels, b.labels) + formula.summed)
        b = _ordered(b, batch + without(labels, a.labels)[:-1] + formula.summed + labels)
    if rounded := _is_rounded_by_xla(formula, device):
        # XLA would sum in bf16 if it folded a transpose into the dot.
        a, b = (replace(x, value=lax.optimization_barrier(x.value)) for x in (a, b))
    narrow = rounded or stays_narrow(formula, device)
    allowed: Any = precision.effective(formula)
    # einsum reverses its operands, so this order gives the dot that `jnp.matmul` would.
    product = jnp.einsum(
        f"{b.labels},{a.labels}->{labels}",
        *(each.value if narrow else elementwise.load(each, formula.accumulator) for each in (b, a)),
        precision=allowed,
        preferred_element_type=formula.dtype if rounded else formula.accumulator,
    )
    result = elementwise.finish_product(formula, product, labels)
    if device.platform == "cuda" and may_call_cublas(formula.with_types()):
        return guard_result(result, device)
    return result


def _ordered(operand: Operand, order: str) -> Operand:
    labels = within(unique(order), operand.labels)
    value = jnp.transpose(operand.value, [*map(operand.labels.index, labels)])
    return replace(operand, value=value, labels=labels)


def _is_rounded_by_xla(formula: Formula, device: Device) -> bool:
    """On a CPU a bare bf16 dot of plain matrices sums in f32 too, and is several times as fast."""
    types = [each.value.dtype.name for each in (*formula.operands, formula.result)]
    a, b = formula.terms[0].factors
    columns, summed = without(b.labels, a.labels), within(a.labels, formula.summed)
    one_dot = not without(formula.summed, within(a.labels, b.labels)) and device.alone
    plain = formula.accumulator.name == "float32" and formula.precision in precision.LEVELS
    is_ordered = len(columns) == len(summed) == 1 and bool(without(a.labels, b.labels))
    return (
        device.platform == "cpu" and types == ["bfloat16"] * 3 and one_dot and plain and is_ordered
    )


def stays_narrow(formula: Formula, device: Device) -> bool:
    """The matrix units take halves and fp8 as they are. XLA's CPU backend lacks some such dots."""
    a, b = (factor.value.dtype for factor in formula.terms[0].factors)
    fp8 = all(each.name.startswith("float8") for each in (a, b))
    narrow = fp8 or (a == b and dtypes.is_half(a))
    return narrow and formula.accumulator.name == "float32" and device.platform != "cpu"


def _in_slices(formula: Formula, label: str, device: Device) -> jax.Array:
    """One index of a label at a time, so that no factor is copied out along it."""

    def sliced(operand: Operand, index: jax.Array) -> Operand:
        if label not in operand.labels:
            return operand
        axis = operand.labels.index(label)
        value = lax.dynamic_index_in_dim(operand.value, index, axis, keepdims=False)
        return replace(operand, value=value, labels=without(operand.labels, label))

    def at(index: jax.Array) -> jax.Array:
        one = formula.with_operands(sliced(operand, index) for operand in formula.operands)
        return apply(replace(one, labels=without(formula.labels, label)), device)

    stacked = lax.map(at, jnp.arange(formula.extent(label)))
    return jnp.moveaxis(stacked, 0, formula.labels.index(label))
