"""A region in a program that XLA splits over devices, by the means of per_shard.py.

Only batch axes are split, so each device runs the same kernel on its own problems.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

from jax_sbgemm import _cache
from jax_sbgemm._compat import spmd
from jax_sbgemm._ir import Device, Formula, Operand, Processor, Term, without
from jax_sbgemm._ir.formula import alphabet
from jax_sbgemm._primitive.sharding import per_shard
from jax_sbgemm._primitive.sharding.all_reduce import all_reduce
from jax_sbgemm._primitive.sharding.partitioning import partitioned
from jax_sbgemm._primitive.sharding.shards import Shards, divide
from jax_sbgemm._regions import primitive
from jax_sbgemm._regions.ir import Placement
from jax_sbgemm._regions.primitive import region_p


def takes(avals: Sequence[Any], placements: Sequence[Placement], processor: Processor) -> bool:
    """Says whether a region with these operands and results can be split as they are."""
    arrays = _labelled(avals, placements)
    partition = partitioned(Device.of(processor), arrays).partition
    return bool(
        partition and not partition.obstacle and not without(partition.split, arrays.labels)
    )


def lower(
    ctx: spmd.RuleContext, *operands: Any, placements: Sequence[Placement], **params: Any
) -> Sequence[Any]:
    if not spmd.is_partitioned(ctx.module_context):
        return primitive.lower(ctx, *operands, **params)
    arrays = _labelled([*ctx.avals_in, *ctx.avals_out], placements).with_types()
    teams, count = spmd.device_teams(ctx.module_context), len(operands)
    key = _cache.key(
        arrays.operands,
        params["plan"].stub,
        params["processor"],
        teams.tolist(),
        _cache.source_digest(),
    )
    partition = functools.partial(
        _partition, arrays, teams, ctx.module_context.platforms[0], params
    )
    results = per_shard.placeholder(
        ctx, operands, key, partition, arrays.operands[:count], arrays.operands[count:]
    )
    return [spmd.with_declared_sharding(ctx, each, nth)[0] for nth, each in enumerate(results)]


def _labelled(avals: Sequence[Any], placements: Sequence[Placement]) -> Formula:
    """Returns a formula that only labels the arrays. Its own labels are the batch's."""
    names = alphabet()
    batch = "".join(next(names) for _ in placements[0])

    def labels(aval: Any, at: Placement) -> str:
        return "".join(batch[at.index(x)] if x in at else next(names) for x in range(aval.ndim))

    arrays = tuple(Operand(x, labels(x, at)) for x, at in zip(avals, placements, strict=True))
    return Formula((Term(arrays),), batch, np.dtype(bool), np.dtype(bool))


def _partition(
    arrays: Formula,
    teams: np.ndarray,
    platform: str,
    params: dict[str, Any],
    grids: Sequence[np.ndarray | None],
) -> tuple[Any, list[np.ndarray]]:
    summing = replace(arrays, labels="") if params["plan"].region.sums else arrays
    shards = divide(summing, [*grids, None], teams, only=arrays.labels)
    lowered = _lower_shard(shards, arrays.labels, platform, params)
    return lowered, [shards.grid(each.labels) for each in arrays.operands]


def _lower_shard(shards: Shards, batch: str, platform: str, params: dict[str, Any]) -> Any:
    accesses, local = params["plan"].region, shards.local
    avals = [each.value for each in local.operands[len(accesses.inputs) :]]

    def program(*values: jax.Array) -> list[jax.Array]:
        own: dict[str, Any] = {"problems": math.prod(local.shape(batch)), "avals": avals}
        own["storage"] = primitive.Storage()  # A shard's arrays may be copies.
        results, first_sum = primitive.compute(*values, **params | own), len(accesses.outputs)
        if shards.summands > 1:
            results[first_sum:] = (all_reduce(x, shards.sum_groups) for x in results[first_sum:])
        return results

    return per_shard.lower_alone(program, local.operands[: len(accesses.inputs)], platform)


mlir.register_lowering(region_p, lower)
spmd.leave_partitioning_to_xla(region_p)
