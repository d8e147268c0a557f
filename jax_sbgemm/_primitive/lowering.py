"""Lowering: the planner runs here, once vmap has fixed the shapes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jax.interpreters import mlir

from jax_sbgemm._compat import spmd
from jax_sbgemm._ir import Device, Formula
from jax_sbgemm._primitive import pair
from jax_sbgemm._primitive.sharding import per_shard
from jax_sbgemm._primitive.sharding.partitioning import partitioned
from jax_sbgemm._routes import dispatch, machine
from jax_sbgemm._routes.choice import choose
from jax_sbgemm._routes.route import NATIVE_ROUTES


def lower(
    ctx: spmd.RuleContext, *operands: Any, formula: Formula, platform: str, stacked: bool = False
) -> Sequence[Any]:
    typed = formula.with_values(ctx.avals_in)
    device = replace(device_for(ctx.module_context, typed, platform), stacks_result=stacked)
    if device.partition and per_shard.takes(typed):
        route = choose(typed.with_types(), device).route
        if route in NATIVE_ROUTES:
            return per_shard.lower(ctx, operands, typed.with_types(), route, device)
    return spmd.lower_unsharded(
        lambda *values: dispatch.compute(formula.with_values(values), device), ctx, *operands
    )


def lower_pair(
    ctx: spmd.RuleContext, *operands: Any, formulas: Sequence[Formula], added: bool, platform: str
) -> Sequence[Any]:
    device = device_for(ctx.module_context, pair.with_values(formulas, ctx.avals_in)[0], platform)

    def compute(*values: Any) -> Sequence[Any]:
        if added or not device.alone:
            return pair.take_apart(*values, formulas=formulas, added=added)
        return dispatch.compute_all(pair.with_values(formulas, values), device)

    return mlir.lower_fun(compute, multiple_results=True)(ctx, *operands)


def device_for(module: mlir.ModuleContext, formula: Formula, platform: str) -> Device:
    """For a formula of abstract values."""
    if spmd.is_export(module):
        return machine.for_export(platform)
    alone = not spmd.is_partitioned(module)
    if formula.route in ("xla", "fused"):
        return Device(platform, alone=alone)
    device = machine.describe(platform)
    return replace(device, alone=True) if alone else partitioned(device, formula)
