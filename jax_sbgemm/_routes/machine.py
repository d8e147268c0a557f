"""Describes this machine to the planner, and remembers the routes that it has lost."""

import warnings

from jax_sbgemm._compat import versions
from jax_sbgemm._cuda import runtime
from jax_sbgemm._cuda.libraries import CudaError
from jax_sbgemm._ir import Device
from jax_sbgemm._routes.route import NATIVE_ROUTES

_lost: dict[str, str] = {}
_warned: set[str] = set()


def describe(platform: str) -> Device:
    if platform != "cuda":
        return Device(platform, loops_over_dots=platform == "cpu" and versions.CPU_LOOPS_OVER_DOTS)
    gpu = None
    for route in NATIVE_ROUTES:
        if route not in _lost:
            try:
                gpu = runtime.gpu()
                runtime.prepare(route)
            except CudaError as error:
                lose(route, error)
    return Device(platform, gpu, tuple(_lost.items()))


def for_export(platform: str) -> Device:
    reason = "jax.export takes plain StableHLO only"
    return Device(platform, unavailable=tuple((route, reason) for route in NATIVE_ROUTES))


def lose(route: str, error: CudaError) -> None:
    _lost[route] = str(error)


def warn_of_losses(route: str, device: Device) -> None:
    """Once for each cause. A route asked for by name raises instead."""
    if route != "auto":
        return
    for cause in sorted({cause for _, cause in _lost.items() & device.unavailable} - _warned):
        _warned.add(cause)
        routes = " and ".join(repr(each) for each in _lost if _lost[each] == cause)
        warnings.warn(
            f"jax_sbgemm goes on without route {routes}, and may be slower: {cause}. "
            "`sbgemm doctor` says more.",
            RuntimeWarning,
            stacklevel=1,
        )
