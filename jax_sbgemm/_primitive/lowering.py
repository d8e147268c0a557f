"""Lowering: the planner runs here, once vmap has fixed the shapes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jax.interpreters import mlir

from jax_sbgemm import _compat
from jax_sbgemm._plan.choice import NATIVE_ROUTES, choose
from jax_sbgemm._plan.device import Device
from jax_sbgemm._plan.formula import Formula
from jax_sbgemm._primitive import pair, per_shard
from jax_sbgemm._primitive.sharding import partitioned
from jax_sbgemm._routes import dispatch, machine


def lower(
    ctx: mlir.LoweringRuleContext,
    *operands: Any,
    formula: Formula,
    platform: str,
    stacked: bool = False,
) -> Sequence[Any]:
    typed = formula.with_values(ctx.avals_in)
    device = replace(device_for(ctx.module_context, typed, platform), stacks_result=stacked)
    if device.partition and per_shard.takes(typed):
        route = choose(typed.with_types(), device).route
        if route in NATIVE_ROUTES:
            return per_shard.lower(ctx, operands, typed.with_types(), route, device)
    return _compat.lower_unsharded(
        lambda *values: dispatch.compute(formula.with_values(values), device), ctx, *operands
    )


def lower_pair(
    ctx: mlir.LoweringRuleContext,
    *operands: Any,
    formulas: Sequence[Formula],
    added: bool,
    platform: str,
) -> Sequence[Any]:
    device = device_for(ctx.module_context, pair.with_values(formulas, ctx.avals_in)[0], platform)

    def compute(*values: Any) -> Sequence[Any]:
        if added or not device.alone:
            return pair.take_apart(*values, formulas=formulas, added=added)
        return dispatch.compute_pair(pair.with_values(formulas, values), device)

    return mlir.lower_fun(compute, multiple_results=True)(ctx, *operands)


def device_for(module: mlir.ModuleContext, formula: Formula, platform: str) -> Device:
    """For a formula of abstract values."""
    if _compat.is_export(module):
        reason = "jax.export takes plain StableHLO only"
        return Device(platform, unavailable=tuple((route, reason) for route in NATIVE_ROUTES))
    alone = not _compat.is_partitioned(module)
    if formula.route in ("xla", "fused"):
        return Device(platform, alone=alone)
    device = machine.describe(platform)
    return replace(device, alone=True) if alone else partitioned(device, formula)
