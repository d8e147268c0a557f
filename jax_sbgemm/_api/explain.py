"""`explain`: asks the planner about every product of a function."""

from collections.abc import Callable
from typing import Any

import jax

from jax_sbgemm._api.arguments.tracing import on_arrays
from jax_sbgemm._api.explanation.page import Findings, Plans
from jax_sbgemm._api.explanation.walk import Walk, spans_devices
from jax_sbgemm._compat import backends, jaxprs, platforms, tags
from jax_sbgemm._ir import Device, Formula
from jax_sbgemm._ir.device import KNOWN_GPUS
from jax_sbgemm._jaxprs.dataflow import Place
from jax_sbgemm._primitive import partitioned
from jax_sbgemm._routes import machine


def explain(f: Callable[..., Any], target: str | None = None) -> Callable[..., Plans]:
    """Returns a function that takes `f`'s arguments and gives the plans of `f`'s products.

    Nothing runs, so `jax.ShapeDtypeStruct`s will do for arrays. Each plan has a `.route` and a
    `.reason`. The products are this library's own, and every `dot_general` under `accelerate`. A
    region with no product has one plan.

    Printed, they are a page. It leads with the estimated time and launches, before and after. Then
    comes what is left to XLA, the most costly first, with its source line and what keeps it out.
    Last are the plans, and what each region holds.

    Args:
        f: Any function that `jax.jit` can trace, transformed or not.
        target: `"cpu"` or a GPU such as `"sm_90"`, which need not be present. By default, JAX's
            default device.

    Example:
        >>> import jax.numpy as jnp, jax_sbgemm as sb
        >>> a = jnp.ones((100_000, 16, 16), jnp.int32)
        >>> [plan.route for plan in sb.explain(sb.gemm, target="sm_90")(a, a)]
        ['kernel']
    """
    if not callable(f):
        raise TypeError(
            f"explain takes a function, got {type(f).__name__}. Call explain(f)(*args)."
        )
    if target not in (None, "cpu", *KNOWN_GPUS):
        names = ", ".join(map(repr, ("cpu", *KNOWN_GPUS)))
        raise ValueError(f"target must be None or one of {names}, got {target!r}.")

    def plans(*args: Any, **kwargs: Any) -> Plans:
        device = _device(target)
        call, arrays = on_arrays(f, args, kwargs)
        jaxpr = jaxprs.live_jaxpr(jaxprs.traced(call, arrays))
        shardings = [*map(_sharding, jax.tree.leaves((args, kwargs))), *jaxprs.shardings(jaxpr)]
        spread = any(getattr(each, "num_devices", 1) > 1 for each in shardings)

        def device_of(equation: Any, formula: Formula) -> Device:
            if not spans_devices([equation.outvars[0].aval.sharding.mesh], spread):
                return device
            return partitioned(device, formula.with_values(x.value.aval for x in formula.operands))

        is_accelerated = any(map(tags.is_tagged, jaxprs.all_equations(jaxpr)))
        walk = Walk(device_of, device, spread)
        with platforms.planning_for(device.platform):
            entries = walk.entries(jaxpr, Place.PROGRAM)
        return Plans.of(Findings(entries, is_accelerated, bool(device.processor), walk.obstacles))

    return plans


def _device(target: str | None) -> Device:
    if target in KNOWN_GPUS:
        return Device("cuda", KNOWN_GPUS[target])
    return machine.describe(target or backends.default_platform())


def _sharding(leaf: Any) -> Any:
    return None if isinstance(leaf, jax.core.Tracer) else getattr(leaf, "sharding", None)
