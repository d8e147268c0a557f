"""The route through our own kernels."""

import math
from collections.abc import Sequence

import jax

from jax_sbgemm import _kernels
from jax_sbgemm._ir import Device, Formula, Gpu
from jax_sbgemm._kernels.calibration import KERNEL_CALL
from jax_sbgemm._kernels.plan import Plan
from jax_sbgemm._routes import estimates, on_cpu, partition
from jax_sbgemm._routes.aliasing import guard_result
from jax_sbgemm._routes.route import Route, native_refusal

OLDEST_CAPABILITY = 80  # The first with cp.async and the tensor-core shapes in use.


def best_plan(formulas: Sequence[Formula], gpu: Gpu) -> Plan | None:
    """For one launch."""
    return _kernels.family_of(formulas).best_plan(formulas, gpu)


def apply_together(formulas: Sequence[Formula], device: Device) -> list[jax.Array]:
    if device.cpu:
        return [guard_result(on_cpu.apply(each, device.cpu), device) for each in formulas]
    assert device.gpu
    plan = best_plan([formula.with_types() for formula in formulas], device.gpu)
    results = _kernels.family_of(formulas).run(plan, formulas, device.gpu)
    return [guard_result(each, device) for each in results]


def seconds(formulas: Sequence[Formula], gpu: Gpu) -> float:
    plan = best_plan(formulas, gpu)
    return plan.seconds(gpu) + KERNEL_CALL if plan else math.inf


def _refusal(formula: Formula, device: Device) -> str:
    if reason := native_refusal("kernel", formula, device, takes_cpu=True):
        return reason
    if not (gpu := device.gpu):
        return on_cpu.refusal(formula)
    if gpu.capability < OLDEST_CAPABILITY:
        return f"it needs sm_{OLDEST_CAPABILITY} or later, and the GPU is sm_{gpu.capability}"
    return _kernels.family_of([formula]).refusal([formula], gpu) if formula.has_work else ""


def _objection(formula: Formula, device: Device) -> str:
    if reason := partition.objection(formula, device):
        return reason
    if device.cpu:
        return on_cpu.objection(formula, device.cpu)
    gpu = device.gpu
    assert gpu
    # A weighted sum stays with the kernel, as a library would need its factors copied.
    is_unproven = not gpu.is_measured and formula.is_product and not formula.is_weighted
    if is_unproven and estimates.suits_libraries(formula, gpu):
        return "it is bound by arithmetic, on a kind of GPU where the kernels have not been timed"
    return _kernels.family_of([formula]).objection([formula], gpu)


ROUTE = Route(
    apply=lambda formula, device: apply_together([formula], device)[0],
    seconds=lambda formula, gpu: seconds([formula], gpu),
    refusal=_refusal,
    objection=_objection,
)
