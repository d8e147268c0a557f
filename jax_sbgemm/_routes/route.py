"""What a route provides. Only `apply` takes a formula of traced values; the rest take types."""

from collections.abc import Callable
from typing import NamedTuple

import jax

from jax_sbgemm._ir import Device, Formula, Gpu, dtypes, precision

NATIVE_ROUTES = ("kernel", "cublas")


class Route(NamedTuple):
    apply: Callable[[Formula, Device], jax.Array]
    # For an oriented product on a GPU: its estimated time, and what a small call waits for the
    # host beyond one launch. In a CUDA graph that is nothing.
    seconds: Callable[[Formula, Gpu], float]
    host_seconds: Callable[[Formula], float] = lambda _: 0
    # Why it cannot run a formula at all, and why `auto` will not take it. Empty if no reason.
    refusal: Callable[[Formula, Device], str] = lambda *_: ""
    objection: Callable[[Formula, Device], str] = lambda *_: ""


def only_xla_can(formula: Formula) -> str:
    for operand in (*formula.operands, formula.result):
        if not dtypes.is_standard(operand.value.dtype):
            return f"only XLA multiplies {operand.value.dtype.name}"
    if formula.is_product and precision.needs_xla(formula):
        return f"only XLA has the dot algorithm {formula.precision}"
    return ""


def native_refusal(route: str, formula: Formula, device: Device, takes_cpu: bool = False) -> str:
    if reason := dict(device.unavailable).get(route):
        return reason
    if not (device.processor if takes_cpu else device.gpu):
        needed = "an NVIDIA GPU" + " or a CPU" * takes_cpu
        return f"it needs {needed}, and the platform is {device.platform}"
    return "it needs known shapes" if formula.is_symbolic else only_xla_can(formula)
