"""Abstract evaluation."""

from typing import Any

from jax.core import ShapedArray
from jax.sharding import NamedSharding, PartitionSpec

from jax_sbgemm._ir import Formula


def abstract_eval(*avals: ShapedArray, formula: Formula) -> ShapedArray:
    formula = formula.with_values(avals)
    # `update` keeps the varying axes, which every operand shares.
    return avals[0].update(
        shape=formula.shape(formula.labels),
        dtype=formula.dtype,
        weak_type=False,
        sharding=_result_sharding(formula),
    )


def _result_sharding(formula: Formula) -> NamedSharding:
    """Each label is split as the first operand splits it, and each mesh axis is used once."""
    shardings = [operand.value.sharding for operand in formula.operands]
    mesh = next((each.mesh for each in shardings if not each.mesh.empty), shardings[0].mesh)
    splits: dict[str, Any] = {}
    used: set[Any] = set()
    for operand, sharding in zip(formula.operands, shardings, strict=True):
        for label, split in zip(operand.labels, sharding.spec, strict=True):
            names = set(split) if isinstance(split, tuple) else {split}
            if split and label in formula.labels and label not in splits and not names & used:
                splits[label] = split
                used |= names
    return NamedSharding(mesh, PartitionSpec(*map(splits.get, formula.labels)))
