"""A ragged formula by our kernels."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from jax_sbgemm._ir import Device, Gpu, Operand, unique, without
from jax_sbgemm._ir.ragged import GROUPS, INDEX, ROWS, RaggedFormula
from jax_sbgemm._kernels import calibration
from jax_sbgemm._kernels.ragged import search
from jax_sbgemm._kernels.ragged.tiling import RaggedTiling
from jax_sbgemm._routes import kernel
from jax_sbgemm._routes.aliasing import guard_result
from jax_sbgemm._routes.ragged import groups
from jax_sbgemm._routes.route import native_refusal

# A row's number, and a part's, must fit 32 bits with room for a tile.
_MOST_ROWS = np.iinfo(INDEX).max // 2


def refusal(ragged: RaggedFormula, device: Device) -> str:
    dense = ragged.dense
    if reason := native_refusal("kernel", dense, device) or kernel.ROUTE.refusal(dense, device):
        return reason
    tables = (x.shape[0] for x in (ragged.a, ragged.b) if x.labels.startswith(ROWS))
    if (count := max(*ragged.shape(ROWS + GROUPS), *tables)) > _MOST_ROWS:
        return f"it takes {_MOST_ROWS} rows or groups, and there are {count}"
    return ""


def as_launched(ragged: RaggedFormula) -> RaggedFormula:
    """A block finds its group among one set of sizes. So several sets give a result each."""
    outer = ragged.sizes.labels[:-1]
    is_summed = bool(without(outer, ragged.labels))
    if not is_summed and not without(outer, ragged.labels.partition(GROUPS)[0]):
        return ragged
    dtype = ragged.accumulator if is_summed else ragged.dtype
    return replace(ragged, labels=unique(outer + ragged.labels), dtype=dtype)


def best_tiling(ragged: RaggedFormula, gpu: Gpu) -> RaggedTiling:
    return search.best_tiling(search.oriented(as_launched(ragged)), gpu)


def stubs(ragged: RaggedFormula, gpu: Gpu) -> list[str]:
    return search.stubs(as_launched(ragged), gpu)


def seconds(ragged: RaggedFormula, gpu: Gpu) -> float:
    return best_tiling(ragged, gpu).seconds(gpu) + calibration.KERNEL_CALL


def apply(ragged: RaggedFormula, device: Device) -> jax.Array:
    return apply_with_ends(ragged, groups.ends(ragged), device)


def apply_with_ends(ragged: RaggedFormula, ends: jax.Array, device: Device) -> jax.Array:
    assert device.gpu
    launched = as_launched(ragged)
    result = search.run(launched, ends, device.gpu, lambda x: guard_result(x, device))
    result = guard_result(result, device)
    summed = without(launched.labels, ragged.labels)
    ordered = groups.arranged(Operand(result, launched.labels), summed + ragged.labels)
    if not summed:
        return ordered
    return jnp.sum(ordered, [*range(len(summed))], dtype=launched.dtype).astype(ragged.dtype)
