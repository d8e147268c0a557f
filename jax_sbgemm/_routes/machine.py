"""Describes this machine to the planner, and remembers the routes that it has lost."""

import collections
import warnings

from jax_sbgemm._cpu import runtime as cpu_runtime
from jax_sbgemm._cuda import runtime
from jax_sbgemm._extension import NativeError
from jax_sbgemm._ir import Device
from jax_sbgemm._routes.route import NATIVE_ROUTES

_lost = collections.defaultdict[str, dict[str, str]](dict)  # By platform, and then by route.
_warned: set[str] = set()


def describe(platform: str) -> Device:
    gpu, cpu, lost = None, None, _lost[platform]
    if platform == "cpu" and not lost:
        try:
            cpu = cpu_runtime.prepare()
        except NativeError as error:
            lose(platform, "kernel", error)
    for route in (each for each in NATIVE_ROUTES if platform == "cuda" and each not in lost):
        try:
            gpu = runtime.gpu()
            runtime.prepare(route)
        except NativeError as error:
            lose(platform, route, error)
    return Device(platform, gpu, tuple(lost.items()), cpu=cpu)


def for_export(platform: str) -> Device:
    reason = "jax.export takes plain StableHLO only"
    return Device(platform, unavailable=tuple((route, reason) for route in NATIVE_ROUTES))


def lose(platform: str, route: str, error: NativeError) -> None:
    _lost[platform][route] = str(error)


def warn_of_losses(route: str, device: Device) -> None:
    """Once for each cause. A route asked for by name raises instead."""
    if route != "auto":
        return
    lost = _lost[device.platform]
    for cause in sorted({cause for _, cause in lost.items() & device.unavailable} - _warned):
        _warned.add(cause)
        routes = " and ".join(repr(each) for each in lost if lost[each] == cause)
        warnings.warn(
            f"jax_sbgemm goes on without route {routes}, and may be slower: {cause}. "
            "`sbgemm doctor` says more.",
            RuntimeWarning,
            stacklevel=1,
        )
