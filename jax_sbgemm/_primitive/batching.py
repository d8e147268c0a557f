"""vmap: the mapped axis becomes one more label, so nothing moves."""

from collections.abc import Sequence
from dataclasses import replace

import jax

from jax_sbgemm._ir import Formula, Operand
from jax_sbgemm._primitive.core import as_array, evaluate


def batch(
    values: Sequence[jax.Array], axes: Sequence[int | None], *, formula: Formula
) -> tuple[jax.Array, int]:
    label = formula.fresh_label()

    def relabel(operand: Operand, axis: int | None) -> Operand:
        if axis is None:
            return operand
        return replace(operand, labels=operand.labels[:axis] + label + operand.labels[axis:])

    mapped = formula.with_operands(map(relabel, formula.operands, axes))
    mapped = mapped.with_values(map(as_array, values))
    return evaluate(replace(mapped, labels=label + formula.labels)), 0
