"""Meshes, shardings and XLA's partitioner."""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

from jax_sbgemm._compat.versions import private

RuleContext = mlir.LoweringRuleContext
_MLIR = "jax._src.interpreters.mlir"


def without_mesh() -> contextlib.AbstractContextManager:
    return jax.sharding.use_abstract_mesh(AbstractMesh((), ()))


def varying_axes(value: Any) -> frozenset[Hashable]:
    """The shard_map axes along which a value or an abstract value varies."""
    aval = value if isinstance(value, jax.core.ShapedArray) else jax.typeof(value)
    return aval.mat.varying


def common_mesh(avals: Sequence[Any]) -> Any:
    return max((aval.sharding.mesh for aval in avals), key=lambda mesh: not mesh.empty)


def are_alike(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Compares types. Another library's rule may leave out a mesh whose axes are all automatic."""

    def plain(aval: Any) -> Any:
        is_automatic = hasattr(aval, "sharding") and aval.sharding.mesh.are_all_axes_auto
        return aval.update(sharding=None) if is_automatic else aval

    with without_mesh():
        return [*map(plain, first)] == [*map(plain, second)]


def mesh_axes(entry: Any) -> tuple:
    """Those that one entry of a PartitionSpec names."""
    return entry if isinstance(entry, tuple) else (entry,)


def is_export(module: mlir.ModuleContext) -> bool:
    return module.lowering_parameters.for_export


def is_partitioned(module: mlir.ModuleContext) -> bool:
    """Whether the compiler will split this operation over devices, unlike within shard_map."""
    axes: Any = module.axis_context
    if hasattr(axes, "num_devices"):
        return axes.num_devices > 1
    return spans_devices(axes.mesh, axes.manual_axes)


def spans_devices(mesh: Any, manual_axes: Any) -> bool:
    return math.prod(size for name, size in mesh.shape.items() if name not in manual_axes) > 1


def device_teams(module: mlir.ModuleContext) -> np.ndarray:
    """A row of device numbers for each instance of the enclosing shard_map, or one of them all."""
    axes: Any = module.axis_context
    if hasattr(axes, "num_devices"):
        return np.arange(axes.num_devices)[None]
    devices = np.arange(axes.mesh.size).reshape(axes.mesh.axis_sizes)
    manual = [nth for nth, name in enumerate(axes.mesh.axis_names) if name in axes.manual_axes]
    devices = np.moveaxis(devices, manual, range(len(manual)))
    return devices.reshape(math.prod(devices.shape[: len(manual)]), -1)


def uses_shardy() -> bool:
    return getattr(jax.config, "jax_use_shardy_partitioner", True)


def register_partitioner(target: str, partition: Callable[..., tuple[Any, Any]]) -> None:
    """Has XLA replace each call to `target`, once it knows the shardings.

    `partition(key, grids)` returns what `jax.jit` lowered for one shard, and the grids that this
    needs. There is a grid for each operand and each result: its devices, with an axis for each
    dimension and a last one for replicas. One that is not split comes as None.

    `custom_partitioning` does the like, but its key is an address, which defeats JAX's persistent
    cache. Raises ImportError, AttributeError or TypeError if this JAX is built otherwise.
    """
    from jax._src import xla_bridge
    from jax._src.lib import xla_client

    sharding_type, replicated = xla_client.HloSharding, xla_client.OpSharding.Type.REPLICATED

    def to_grid(sharding: Any) -> np.ndarray | None:
        if not sharding.is_tiled():
            return None
        if sharding.subgroup_types():
            raise NotImplementedError(f"jax_sbgemm cannot split by {sharding}; use route='xla'.")
        grid = np.reshape(sharding.tile_assignment_devices(), sharding.tile_assignment_dimensions())
        return grid if sharding.replicate_on_last_tile_dim() else grid[..., None]

    def to_sharding(grid: np.ndarray) -> Any:
        if grid.size == grid.shape[-1]:
            return sharding_type.replicate()
        return sharding_type.subgroup_with_device_ordering(grid.astype(np.int64), [replicated])

    def on_partition(_: Any, operands: Any, shape: Any, result: Any, key: bytes) -> tuple:
        results = result.tuple_elements() if shape.is_tuple() else [result]
        if len(results) == 1 and shape.is_tuple():
            results *= len(shape.tuple_shapes())
        lowered, grids = partition(key.decode(), [*map(to_grid, (*operands, *results))])
        shardings = [*map(to_sharding, grids)]
        operands, results = shardings[: len(operands)], shardings[len(operands) :]
        result = sharding_type.tuple_sharding(shape, results) if shape.is_tuple() else results[0]
        return mlir.module_to_bytecode(lowered.compiler_ir()), operands, result

    register = functools.partial(
        xla_client.register_custom_call_partitioner,
        name=target,
        prop_user_sharding=lambda sharding, *_: sharding,
        partition=on_partition,
        infer_sharding_from_operands=lambda *_: None,
    )
    register()
    xla_bridge.register_plugin_callbacks(register)


def leave_partitioning_to_xla(primitive: core.Primitive) -> None:
    """Under jax 0.12's `jax_partitioning`, a primitive must say so to lower on an explicit mesh."""
    for home, name in (_MLIR, "shard_map_collective_rules"), ("jax._src.core", "collective_rules"):
        private(home, name, {})[primitive] = lambda *_, **__: None


def with_declared_sharding(ctx: RuleContext, result: Any, nth: int = 0) -> Sequence[Any]:
    """Without the constraint, the compiler finds a sharding, and the values are the same."""
    constrain = private(_MLIR, "lower_with_sharding_in_types", None)
    return [constrain(ctx, result, ctx.avals_out[nth]) if constrain else result]


def lower_unsharded(
    function: Callable[..., jax.Array], ctx: RuleContext, *operands: Any
) -> Sequence[Any]:
    """Lowers `function` as if there were no mesh, then gives the result its declared sharding.

    The primitive has settled the types, so the rules of the operations inside must not object.
    """
    with without_mesh():
        rule = mlir.lower_fun(function, multiple_results=False)
        (result,) = rule(with_plain_operands(ctx), *operands)
    return with_declared_sharding(ctx, result)


def with_plain_operands(ctx: RuleContext) -> RuleContext:
    """Their types say nothing of a mesh."""
    avals: Any = ctx.avals_in
    return ctx.replace(avals_in=[jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals])


def is_unreduced(aval: Any) -> bool:
    """Whether a value's type speaks of a sum over devices that is still to come."""
    return any(kind.unreduced or kind.reduced for kind in (aval.sharding.spec, aval.mat))


def needs_partitioning_rule(equation: Any) -> bool:
    """Under jax 0.12's `jax_partitioning`, only JAX's primitives lower on an explicit mesh."""
    with equation.ctx.manager:
        is_on = getattr(jax.config, "jax_partitioning", False)
        return is_on and bool(jax.sharding.get_abstract_mesh().explicit_axes)
