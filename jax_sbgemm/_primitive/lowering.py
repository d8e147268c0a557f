"""Lowering: the planner runs here, once vmap has fixed the shapes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jax.interpreters import mlir

from jax_sbgemm import _compat
from jax_sbgemm._plan.choice import NATIVE_ROUTES
from jax_sbgemm._plan.device import Device
from jax_sbgemm._plan.formula import Formula
from jax_sbgemm._routes import dispatch, machine


def lower(
    ctx: mlir.LoweringRuleContext, *operands: Any, formula: Formula, platform: str
) -> Sequence[Any]:
    device = device_for(ctx.module_context, formula, platform)
    return _compat.lower_unsharded(
        lambda *values: dispatch.compute(formula.with_values(values), device), ctx, *operands
    )


def device_for(module: mlir.ModuleContext, formula: Formula, platform: str) -> Device:
    if _compat.is_export(module):
        reason = "jax.export takes plain StableHLO only"
        return Device(platform, unavailable=tuple((route, reason) for route in NATIVE_ROUTES))
    if formula.route in ("xla", "fused"):
        return Device(platform)
    return replace(machine.describe(platform), partitioned=_compat.is_partitioned(module))
