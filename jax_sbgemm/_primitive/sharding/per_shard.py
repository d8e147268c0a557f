"""A native route in a program that XLA splits over devices.

Lowering leaves a placeholder that declares the formula's labels. Once XLA has settled the
shardings, it calls back, and gets the route's ordinary program for the shard's own shapes.
"""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, replace
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir

from jax_sbgemm import _cache
from jax_sbgemm._compat import spmd
from jax_sbgemm._ir import Device, Formula, Operand, within
from jax_sbgemm._primitive.sharding.all_reduce import all_reduce
from jax_sbgemm._primitive.sharding.shards import Shards, divide
from jax_sbgemm._routes import dispatch, elementwise, machine

_TARGET = "jax_sbgemm_per_shard"


# Takes the grids of a call's operands and results. Gives a shard's program, and the grids it needs.
Partitioner = Callable[[Sequence[np.ndarray | None]], tuple[Any, list[np.ndarray]]]

# A lowered program may be compiled at any later time, so none is ever dropped.
_placeholders: dict[str, Partitioner] = {}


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
    key = _cache.key(astuple(formula), route, device, teams.tolist(), _cache.source_digest())
    partition = functools.partial(_partition, formula, route, device, teams)
    (result,) = placeholder(ctx, operands, key, partition, formula.operands, [formula.result])
    return spmd.with_declared_sharding(ctx, result)


def placeholder(
    ctx: spmd.RuleContext,
    operands: Sequence[Any],
    key: str,
    partition: Partitioner,
    *arrays: Sequence[Operand],
) -> Sequence[Any]:
    """`arrays` label the operands, and then the results.

    JAX's persistent cache sees only the key, so that must cover whatever shapes a shard's program.
    """
    _placeholders[key] = partition
    rule = {"sdy.sharding_rule": _sharding_rule(*arrays)}
    call = jax.ffi.ffi_lowering(_TARGET, api_version=2, backend_config=key, extra_attributes=rule)
    return call(ctx, *operands)


def lower_alone(program: Callable[..., Any], operands: Sequence[Operand], platform: str) -> Any:
    """A shard's program, for operands of these types."""

    def lowered() -> Any:
        with jax.enable_x64():
            types = [jax.ShapeDtypeStruct(*operand.value) for operand in operands]
            traced = jax.jit(program, keep_unused=True).trace(*types)
            return traced.lower(lowering_platforms=(platform,))

    # A new thread is free of the caller's mesh, and of every other context of JAX's.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(lowered).result()


@functools.cache
def _install() -> str:
    try:
        spmd.register_partitioner(_TARGET, lambda key, grids: _placeholders[key](grids))
    except (ImportError, AttributeError, TypeError) as error:
        return f"this version of JAX cannot split a native call ({error})"
    return ""


def _sharding_rule(operands: Sequence[Operand], results: Sequence[Operand]) -> Any:
    """Has Shardy carry shardings along the labels. It names its factors i to z, z_1, z_2 and on."""
    sizes = {
        x: n
        for each in (*operands, *results)
        for x, n in zip(each.labels, each.value.shape, strict=True)
    }
    names = {
        label: chr(ord("i") + nth) if nth < 18 else f"z_{nth - 17}"
        for nth, label in enumerate(sizes)
    }
    before, after = (
        ", ".join(f"[{', '.join(names[label] for label in array.labels)}]" for array in arrays)
        for arrays in (operands, results)
    )
    extents = ", ".join(f"{names[label]}={size}" for label, size in sizes.items())
    rule = f"({before})->({after})" + f" {{{extents}}}" * bool(extents)
    return ir.Attribute.parse(f"#sdy.op_sharding_rule<{rule}, custom>")


def _partition(
    formula: Formula,
    route: str,
    device: Device,
    teams: np.ndarray,
    grids: Sequence[np.ndarray | None],
) -> tuple[Any, list[np.ndarray]]:
    shards = divide(formula, grids, teams)
    lowered = _lower_shard(shards, route, device)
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

    return lower_alone(program, shards.local.operands, device.platform)
