"""The launch of total.cuh, which adds up the partial sums of long groups."""

import jax

from jax_sbgemm._ir import Gpu, ceil_divide
from jax_sbgemm._ir.geometry import axis_of_dimension
from jax_sbgemm._ir.ragged import GROUPS, INDEX, ROWS, RaggedFormula
from jax_sbgemm._kernels.common import stub
from jax_sbgemm._kernels.plan import Launch, call_kernel
from jax_sbgemm._kernels.ragged.problem import ENDS, PARTIALS

_THREADS = 256
_ELEMENTS_OF_BLOCK = 8 * _THREADS  # Of one partial sum.
_OWN_AXES = 6  # Those of `TotalAxis`.


def source(ragged: RaggedFormula) -> str:
    axes = _OWN_AXES + ragged.labels.index(GROUPS)
    dtypes = {"Unfinished": ragged.dtype, "Partials": ragged.accumulator, ENDS: INDEX}
    buffers = enumerate((dtypes | {"D": ragged.dtype}).items())
    lines = [
        stub.include("layout"),
        f"using Arguments = ArgumentsFor<{axes}, 4>;",
        "namespace plan {",
        stub.accumulator(ragged.accumulator),
        *stub.constants("int", axis_count=axes, threads=_THREADS),
        *(stub.plain_operand(role, dtype, number, [0]) for number, (role, dtype) in buffers),
        "}",
        stub.include("total"),
    ]
    return "\n".join([*lines, ""])


def add_partials(
    ragged: RaggedFormula, part_size: int, operands: list[jax.Array], gpu: Gpu
) -> jax.Array:
    """In place. `operands` are the result with its short groups, the partial sums and the ends."""
    outer, _, inner = ragged.labels.partition(GROUPS)
    axes = (inner, PARTIALS, GROUPS, "", "", "", *outer)
    labels = ragged.labels, outer + PARTIALS + inner, ragged.sizes.labels, ragged.labels
    shares = ceil_divide(ragged.extent(inner), _ELEMENTS_OF_BLOCK)
    multiples = ceil_divide(ragged.extent(ROWS), part_size)
    launch = Launch(
        [ragged.result.value],
        _THREADS,
        _THREADS * max(ragged.accumulator.itemsize, 4),
        axis_of_dimension(axes, labels),
        [each.dtype.itemsize for each in (*operands, operands[0])],
        fixed_extents=[0, 0, 0, part_size, shares, multiples, *[0] * len(outer)],
        block_extents=[0, 0, 0, 0, 1, 1, *[1] * len(outer)],
        aliases=[(0, 0)],
    )
    return call_kernel(source(ragged), lambda _: launch, operands, gpu)[0]
