"""The launch of clear.cuh, which finishes a library's product for a single group."""

import jax

from jax_sbgemm._ir import Gpu, ceil_divide
from jax_sbgemm._ir.geometry import axis_of_dimension
from jax_sbgemm._ir.ragged import GROUPS, INDEX, ROWS, RaggedFormula
from jax_sbgemm._kernels.common import stub
from jax_sbgemm._kernels.plan import Launch, call_kernel
from jax_sbgemm._kernels.ragged.problem import ENDS

_THREADS, _BLOCKS_PER_SM = 256, 8


def source(ragged: RaggedFormula) -> str:
    dtypes = {"Unfinished": ragged.dtype, ENDS: INDEX, "D": ragged.dtype}
    return stub.without_tiles("clear", 4, dtypes, *stub.constants("int", threads=_THREADS))


def clear_other_rows(
    ragged: RaggedFormula, product: jax.Array, ends: jax.Array, gpu: Gpu
) -> jax.Array:
    """In place. The rows are the product's first axis."""
    axes = ragged.labels.removeprefix(ROWS), ROWS, GROUPS, ""
    blocks = min(ceil_divide(product.size, _THREADS), _BLOCKS_PER_SM * gpu.sm_count)
    launch = Launch(
        [ragged.result.value],
        _THREADS,
        0,
        axis_of_dimension(axes, (ragged.labels, GROUPS, ragged.labels)),
        [each.dtype.itemsize for each in (product, ends, product)],
        fixed_extents=[0, 0, 0, blocks],
        block_extents=[0, 0, 0, 1],
        aliases=[(0, 0)],
    )
    return call_kernel(source(ragged), lambda _: launch, [product, ends], gpu)[0]
