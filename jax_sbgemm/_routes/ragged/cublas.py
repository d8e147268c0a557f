"""A ragged formula as one product of all the rows for each group. It suits one or two groups."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_sbgemm._ir import Device, Gpu, Operand
from jax_sbgemm._ir.geometry import orient
from jax_sbgemm._ir.ragged import GROUPS, ROWS, RaggedFormula
from jax_sbgemm._kernels import calibration
from jax_sbgemm._kernels.ragged.clear import clear_other_rows
from jax_sbgemm._routes import cublas, dispatch
from jax_sbgemm._routes.aliasing import guard_result
from jax_sbgemm._routes.cublas.gemm import workspace_bytes
from jax_sbgemm._routes.ragged import groups, kernel

_MOST_UNROLLED = 4


def _is_one_product(ragged: RaggedFormula, device: Device) -> bool:
    """Then a small kernel can clear the rows after the group, and no pass masks the others."""
    is_plain = ragged.extent(GROUPS) == 1 and ragged.labels.startswith(ROWS)
    return is_plain and not kernel.refusal(ragged.with_types(), device)


def refusal(ragged: RaggedFormula, device: Device) -> str:
    if ragged.sizes.labels != GROUPS:
        return "it takes one set of group sizes, and these are mapped over"
    return cublas.ROUTE.refusal(ragged.dense, device)


def objection(ragged: RaggedFormula, gpu: Gpu) -> str:
    """Why `auto` should not take it, if so. A sum masks both factors, so it always has one."""
    operands = ragged.a.nbytes + ragged.b.nbytes
    products = (min(ragged.extent(GROUPS), _MOST_UNROLLED) - 1) * ragged.result.nbytes
    extra = workspace_bytes(gpu) + (operands if ragged.sums_rows else products)
    return "it would store more than the operands' size" * (extra > operands)


def seconds(ragged: RaggedFormula, device: Device) -> float:
    """Of one that has no objection."""
    gpu, count = device.gpu, ragged.extent(GROUPS)
    assert gpu
    # Unrolled, XLA masks for all groups in one pass.
    passes = count + 1 if count <= _MOST_UNROLLED else 2 * count
    masked = 0 if _is_one_product(ragged, device) else passes * ragged.result.nbytes
    launches = 2 * calibration.LIBRARY_LAUNCH  # To find the ends, and to apply them.
    products = count * cublas.ROUTE.seconds(orient(ragged.dense), gpu)
    return products + masked / gpu.bandwidth + launches


def apply(ragged: RaggedFormula, device: Device) -> jax.Array:
    dense, count = replace(ragged.dense, route="cublas"), ragged.extent(GROUPS)
    ends = groups.ends(ragged)
    starts = groups.starts(ends)

    def factor(operand: Operand, group: Any, mask: Operand) -> jax.Array:
        if GROUPS in operand.labels:
            axis = operand.labels.index(GROUPS)
            return lax.dynamic_index_in_dim(operand.value, group, axis, keepdims=False)
        return groups.masked(operand, mask).value if ragged.sums_rows else operand.value

    def add_group(group: Any, result: jax.Array) -> jax.Array:
        mask = Operand(groups.membership(starts[group], ends[group], ragged.extent(ROWS)), ROWS)
        factors = (factor(each, group, mask) for each in (ragged.a, ragged.b))
        product = dispatch.compute(dense.with_values(factors), device)
        if device.gpu and _is_one_product(ragged, device):
            cleared = clear_other_rows(ragged.with_types(), product, ends, device.gpu)
            return guard_result(cleared, device)
        if not ragged.sums_rows:
            return groups.masked(Operand(product, ragged.labels), mask, otherwise=result).value
        return lax.dynamic_update_index_in_dim(result, product, group, ragged.labels.index(GROUPS))

    zeros = jnp.zeros(*ragged.result.value)
    if count <= _MOST_UNROLLED:
        return functools.reduce(lambda result, group: add_group(group, result), range(count), zeros)
    return lax.fori_loop(0, count, add_group, zeros)
