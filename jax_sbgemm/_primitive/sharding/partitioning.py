"""Tells the planner what the operands' types show of their sharding."""

from dataclasses import replace

from jax_sbgemm._compat import spmd
from jax_sbgemm._ir import Device, Formula, unique
from jax_sbgemm._ir.device import Partition
from jax_sbgemm._primitive.sharding import per_shard


def partitioned(device: Device, formula: Formula) -> Device:
    """The device as one of several, over which XLA will split a formula of abstract values."""
    if device.processor is None:
        return device
    mesh = spmd.common_mesh([operand.value for operand in formula.operands])
    long_axes = {name for name, size in mesh.shape.items() if size > 1}
    splits = [
        (label, axes)
        for operand in formula.operands
        for label, entry in zip(operand.labels, operand.value.sharding.spec, strict=True)
        if (axes := tuple(name for name in spmd.mesh_axes(entry) if name in long_axes))
    ]

    used = [name for _, axes in set(splits) for name in axes]
    free_axes = long_axes - set(mesh.manual_axes)
    if len(used) > len(set(used)) or len(set(splits)) > len(dict(splits)):
        obstacle = "the operands are split in different ways"
    elif long_axes != free_axes and len(free_axes) > 1:
        obstacle = "the shard_map around it leaves several mesh axes to the compiler"
    elif not spmd.uses_shardy():
        obstacle = "only the Shardy partitioner keeps a native call's result split"
    else:
        obstacle = per_shard.obstacle(formula)
    split = unique("".join(label for label, _ in splits))
    hidden = mesh.empty or bool(long_axes.intersection(mesh.auto_axes))
    return replace(device, partition=Partition(split, hidden, obstacle))
