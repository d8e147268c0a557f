"""The equation that stands for a region. It is made while lowering, so nothing transforms it."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core
from jax.interpreters import mlir

from jax_sbgemm._compat import spmd
from jax_sbgemm._ir import Device, Gpu
from jax_sbgemm._kernels.region.plan import RegionPlan
from jax_sbgemm._routes.aliasing import guard_result

region_p = core.Primitive("sbgemm_region")
region_p.multiple_results = True
region_p.def_abstract_eval(lambda *_, avals, **__: avals)


def compute(
    *operands: jax.Array, plan: RegionPlan, problems: int, gpu: Gpu, avals: Sequence[Any]
) -> list[jax.Array]:
    results = list(plan.call(operands, problems, gpu))
    first_sum = len(plan.region.outputs)
    results[first_sum:] = (lax.reduce_sum(parts, [0]) for parts in results[first_sum:])
    # The guard comes last. Else a fusion may get one buffer in both shapes, take it for two, and
    # overwrite the one while it still reads the other.
    shaped = (lax.reshape(x, aval.shape) for x, aval in zip(results, avals, strict=True))
    return [guard_result(each, Device("cuda", gpu)) for each in shaped]


def lower(ctx: spmd.RuleContext, *operands: Any, **params: Any) -> Sequence[Any]:
    with spmd.without_mesh(), jax.enable_x64():
        return mlir.lower_fun(compute)(spmd.with_plain_operands(ctx), *operands, **params)
