"""The launch of total.cuh, which adds up the partial sums of long groups."""

import jax

from jax_sbgemm._ir import Gpu, ceil_divide
from jax_sbgemm._ir.geometry import axis_of_dimension
from jax_sbgemm._ir.ragged import GROUPS, INDEX, RaggedFormula
from jax_sbgemm._kernels.common import stub
from jax_sbgemm._kernels.plan import Launch, call_kernel
from jax_sbgemm._kernels.ragged.cut import Cut
from jax_sbgemm._kernels.ragged.problem import ENDS, PARTIALS

_THREADS = 256
_BYTES_OF_BLOCK = 32 * _THREADS  # Of one partial sum: see `share` in total.cuh.
_OWN_AXES = 7  # Those of `TotalAxis`.


def source(ragged: RaggedFormula) -> str:
    axes = _OWN_AXES + ragged.labels.index(GROUPS)
    dtypes = {"Unfinished": ragged.dtype, "Partials": ragged.accumulator, ENDS: INDEX}
    constants = stub.constants("int", axis_count=axes, threads=_THREADS)
    own = stub.accumulator(ragged.accumulator), *constants
    return stub.without_tiles("total", axes, dtypes | {"D": ragged.dtype}, *own)


def add_partials(ragged: RaggedFormula, cut: Cut, operands: list[jax.Array], gpu: Gpu) -> jax.Array:
    """In place. `operands` are the result with its short groups, the partial sums and the ends."""
    outer, _, inner = ragged.labels.partition(GROUPS)
    axes = (inner, PARTIALS, GROUPS, "", "", "", "", *outer)
    labels = ragged.labels, outer + PARTIALS + inner, ragged.sizes.labels, ragged.labels
    sum_bytes = max(ragged.accumulator.itemsize, 4)
    per_boundary = ceil_divide(ragged.extent(inner) * sum_bytes, _BYTES_OF_BLOCK)
    given = cut.size, cut.longest_short, per_boundary, cut.stretches - 1
    launch = Launch(
        [ragged.result.value],
        _THREADS,
        _BYTES_OF_BLOCK,
        axis_of_dimension(axes, labels),
        [each.dtype.itemsize for each in (*operands, operands[0])],
        fixed_extents=[0, 0, 0, *given, *[0] * len(outer)],
        block_extents=[0, 0, 0, 0, 0, 1, 1, *[1] * len(outer)],
        aliases=[(0, 0)],
    )
    return call_kernel(source(ragged), lambda _: launch, operands, gpu)[0]
