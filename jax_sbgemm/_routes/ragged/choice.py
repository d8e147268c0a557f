"""Which route takes a ragged formula, and its value by that route."""

import math
from dataclasses import replace
from functools import lru_cache

import jax
import jax.numpy as jnp

from jax_sbgemm._extension import NativeError
from jax_sbgemm._ir import Device
from jax_sbgemm._ir.ragged import RaggedFormula
from jax_sbgemm._routes import machine
from jax_sbgemm._routes.choice import Choice
from jax_sbgemm._routes.ragged import cublas, kernel, xla

_APPLY = {"kernel": kernel.apply, "cublas": cublas.apply, "xla": xla.apply}
# Of the kernel over cuBLAS, which loses less when the GPU reaches its power limit.
_LEAST_LEAD = 1.1


@lru_cache(maxsize=1024)
def choose(ragged: RaggedFormula, device: Device) -> Choice:
    """For a formula of types. A named route that cannot run raises NotImplementedError."""
    refusals = {
        "kernel": kernel.refusal(ragged, device),
        "cublas": cublas.refusal(ragged, device),
        "xla": "",
        "fused": "it has no ragged product",
    }
    seconds = None
    if (route := ragged.route) != "auto":
        if refusals[route]:
            raise NotImplementedError(
                f"route={route!r} cannot run this ragged product: {refusals[route]}. "
                "Use route='auto' to take one that can."
            )
        reason, otherwise = "asked for by name", "not asked for"
    elif not ragged.has_work:
        route, reason, otherwise = "xla", "there is nothing to multiply", "not needed"
    elif refusals["kernel"]:
        route, reason, otherwise = "xla", "no other route suits", "it suits few groups only"
    else:
        assert device.gpu
        times = {"kernel": kernel.seconds(ragged, device.gpu)}
        refusals["cublas"] = refusals["cublas"] or cublas.objection(ragged, device.gpu)
        if not refusals["cublas"]:
            times["cublas"] = cublas.seconds(ragged, device)
        has_lead = _LEAST_LEAD * times["kernel"] < times.get("cublas", math.inf)
        route = "kernel" if has_lead else "cublas"
        reason, otherwise, seconds = "estimated fastest", "estimated slower", times[route]
        if seconds > times["kernel"]:
            reason, otherwise = "estimated about as fast as the kernel", "it has no clear lead"
        refusals["xla"] = "it multiplies every row with every group, and spreads NaN among them"
    if route == "kernel" and device.gpu and ragged.has_work:
        reason += f": {kernel.best_tiling(ragged, device.gpu)}"
    others = tuple((each, why or otherwise) for each, why in refusals.items() if each != route)
    return Choice(route, reason, others, seconds=seconds)


def compute(ragged: RaggedFormula, device: Device) -> jax.Array:
    """Of traced values. If a kernel fails to compile, the formula is planned again."""
    route = choose(ragged.with_types(), device).route
    machine.warn_of_losses(ragged.route, device)
    if not ragged.has_work:
        return jnp.zeros(*ragged.result.value)
    try:
        return _APPLY[route](ragged, device)
    except NativeError as error:
        machine.lose(device.platform, route, error)
        return compute(
            ragged, replace(device, unavailable=(*device.unavailable, (route, str(error))))
        )
