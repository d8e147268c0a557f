"""A native route in a program that XLA splits over devices.

Lowering leaves a placeholder that declares the formula's labels. Once XLA has settled the
shardings, it calls back, and gets the route's ordinary program for the shard's own shapes.
"""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.mlir import ir

from jax_sbgemm import _cache
from jax_sbgemm._compat import spmd
from jax_sbgemm._ir import Device, Formula, within
from jax_sbgemm._primitive.sharding.all_reduce import all_reduce
from jax_sbgemm._primitive.sharding.shards import Shards, divide
from jax_sbgemm._routes import dispatch, elementwise, machine

_TARGET = "jax_sbgemm_per_shard"


class _Placeholder(NamedTuple):
    formula: Formula
    route: str
    device: Device
    teams: np.ndarray


# A lowered program may be compiled at any later time, so none is ever dropped.
_placeholders: dict[str, _Placeholder] = {}


def obstacle(formula: Formula) -> str:
    """Why XLA cannot split a formula of abstract values; empty if it can."""
    if any(spmd.is_unreduced(operand.value) for operand in formula.operands):
        return "an operand's type is unreduced or reduced"
    return _install()


def takes(formula: Formula) -> bool:
    return 0 not in formula.sizes.values() and not obstacle(formula)


def lower(
    ctx: spmd.RuleContext, operands: Sequence[Any], formula: Formula, route: str, device: Device
) -> Sequence[Any]:
    machine.warn_of_losses(formula.route, device)
    device, teams = replace(device, partition=None), spmd.device_teams(ctx.module_context)
    # JAX's persistent cache sees only this key, so it covers whatever shapes the shard's program.
    key = _cache.key(astuple(formula), route, device, teams.tolist(), _cache.source_digest())
    _placeholders[key] = _Placeholder(formula, route, device, teams)
    rule = {"sdy.sharding_rule": _sharding_rule(formula)}
    call = jax.ffi.ffi_lowering(_TARGET, api_version=2, backend_config=key, extra_attributes=rule)
    return spmd.with_declared_sharding(ctx, call(ctx, *operands)[0])


@functools.cache
def _install() -> str:
    try:
        spmd.register_partitioner(_TARGET, _partition)
    except (ImportError, AttributeError, TypeError) as error:
        return f"this version of JAX cannot split a native call ({error})"
    return ""


def _sharding_rule(formula: Formula) -> Any:
    """Has Shardy carry shardings along the labels. It names its factors i to z, z_1, z_2 and on."""
    names = {
        label: chr(ord("i") + nth) if nth < 18 else f"z_{nth - 17}"
        for nth, label in enumerate(formula.sizes)
    }
    *operands, result = (
        f"[{', '.join(names[label] for label in array.labels)}]"
        for array in (*formula.operands, formula.result)
    )
    sizes = ", ".join(f"{names[label]}={size}" for label, size in formula.sizes.items())
    rule = f"({', '.join(operands)})->({result})" + f" {{{sizes}}}" * bool(sizes)
    return ir.Attribute.parse(f"#sdy.op_sharding_rule<{rule}, custom>")


def _partition(key: str, grids: Sequence[np.ndarray | None]) -> tuple[Any, list[np.ndarray]]:
    formula, route, device, teams = _placeholders[key]
    shards = divide(formula, grids, teams)
    # A new thread is free of the caller's mesh, and of every other context of JAX's.
    with ThreadPoolExecutor(1) as thread:
        lowered = thread.submit(_lower_shard, shards, route, device).result()
    return lowered, [shards.grid(array.labels) for array in (*formula.operands, formula.result)]


def _lower_shard(shards: Shards, route: str, device: Device) -> Any:
    def program(*values: jax.Array) -> jax.Array:
        formula = shards.formula.with_values(values)
        if shards.summands == 1:
            return dispatch.compute(formula, device, route)
        # The devices' parts add up before C joins them, and before the one rounding.
        product, *rest = formula.terms
        labels = within(formula.labels, product.labels)
        part = replace(formula, terms=(product,), labels=labels, dtype=formula.accumulator)
        total = all_reduce(dispatch.compute(part, device, route), shards.sum_groups)
        aligned = elementwise.align(total, labels, formula.labels)
        return elementwise.finish(formula, aligned, tuple(rest))

    with jax.enable_x64():
        types = [jax.ShapeDtypeStruct(*operand.value) for operand in shards.local.operands]
        traced = jax.jit(program, keep_unused=True).trace(*types)
        return traced.lower(lowering_platforms=(device.platform,))
