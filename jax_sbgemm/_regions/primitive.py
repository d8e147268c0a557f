"""The equation that stands for a region. It is made while lowering, so nothing transforms it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend import core
from jax.interpreters import mlir

from jax_sbgemm._compat import spmd
from jax_sbgemm._ir import Device, Processor
from jax_sbgemm._regions.targets import Plan
from jax_sbgemm._routes.aliasing import guard_overwritten, guard_result

region_p = core.Primitive("sbgemm_region")
region_p.multiple_results = True
region_p.def_abstract_eval(lambda *_, avals, **__: avals)


class Storage(NamedTuple):
    """Where results go in a loop's body, which XLA would otherwise copy there."""

    aliases: tuple[tuple[int, int], ...] = ()  # A carry's operand, and the result that replaces it.
    stacked: tuple[int, ...] = ()  # The results that go only into a scan's stacks.


def compute(
    *operands: jax.Array,
    plan: Plan,
    problems: int,
    processor: Processor,
    avals: Sequence[Any],
    storage: Storage,
) -> list[jax.Array]:
    aliases = [*storage.aliases, *plan.region.aliases]
    overwritten = {nth: operands[nth] for nth, _ in aliases}
    overwritten = overwritten and guard_overwritten(overwritten)
    guarded = [overwritten.get(nth, x) for nth, x in enumerate(operands)]
    first_sum = len(avals) - len(plan.region.sums)
    shapes = [each.shape for each in avals[:first_sum]]
    results = list(plan.call(guarded, shapes, problems, processor, aliases))
    results[first_sum:] = (lax.reduce_sum(parts, [0]) for parts in results[first_sum:])
    # The guard comes last. Else a fusion may get one buffer in both shapes, take it for two, and
    # overwrite the one while it still reads the other.
    shaped = (lax.reshape(x, aval.shape) for x, aval in zip(results, avals, strict=True))
    return [
        guard_result(each, replace(Device.of(processor), stacks_result=nth in storage.stacked))
        for nth, each in enumerate(shaped)
    ]


def rehearse(equation: Any) -> None:
    """Compiles the kernel, and traces what lowering will."""
    params = {x: value for x, value in equation.params.items() if x != "placements"}
    operands = (jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in equation.invars)
    with spmd.without_mesh(), jax.enable_x64():
        jax.eval_shape(lambda *values: compute(*values, **params), *operands)


def lower(ctx: spmd.RuleContext, *operands: Any, **params: Any) -> Sequence[Any]:
    with spmd.without_mesh(), jax.enable_x64():
        return mlir.lower_fun(compute)(spmd.with_plain_operands(ctx), *operands, **params)
