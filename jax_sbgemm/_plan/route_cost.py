"""Estimates each route's time. Every threshold that `auto` goes by stands here."""

from __future__ import annotations

import math

from jax_sbgemm._plan import dtypes, precision
from jax_sbgemm._plan.device import KNOWN_GPUS, Device, Gpu
from jax_sbgemm._plan.formula import Formula
from jax_sbgemm._plan.geometry import find_geometry, orient
from jax_sbgemm._plan.tile_search import best_tiling
from jax_sbgemm._plan.tiling import round_up

LAUNCH_SECONDS = 2e-6
# The longest sum that the fused form writes out term by term on a CPU.
LONGEST_UNROLLED_SUM = 8


def estimate_seconds(route: str, formula: Formula, device: Device) -> float:
    formula = orient(formula)
    if device.platform != "cuda":
        return _cpu_seconds(route, formula)
    gpu = device.gpu or KNOWN_GPUS["sm_90"]
    if route == "kernel":
        return best_tiling(formula, gpu)[1]
    return _library_seconds(route, formula, gpu)


def _moved_bytes(formula: Formula) -> int:
    operands = (*formula.operands, formula.result)
    return sum(math.prod(each.value.shape) * each.value.dtype.itemsize for each in operands)


def _cpu_seconds(route: str, formula: Formula) -> float:
    m, n, _ = find_geometry(formula).mnk
    tiny = formula.extent(formula.summed) <= LONGEST_UNROLLED_SUM and max(m, n) <= 8
    return 1.0 if route == "xla" else 0.5 if tiny else 2.0


def _library_seconds(route: str, formula: Formula, gpu: Gpu) -> float:
    m, n, k = find_geometry(formula).mnk
    floor = _moved_bytes(formula) / gpu.bandwidth
    products = formula.extent(formula.labels + formula.summed) / (m * n * k)
    if route == "fused":
        return LAUNCH_SECONDS + 1.1 * floor + products * m * n * k / 3e12
    half = all(dtypes.is_half(factor.value.dtype) for factor in formula.terms[0].factors)
    rate = 3e14 if half else 1.5e14 if precision.permits_tf32(formula) else 2.5e13
    rate /= 4 if dtypes.is_complex(formula.accumulator) else 1
    rate /= 20 if dtypes.is_integer(formula.accumulator) else 1
    padded = products * round_up(m, 32) * round_up(n, 32) * round_up(k, 16)
    return 2 * LAUNCH_SECONDS + max(1.05 * floor, padded / rate) * (1.1 if route == "xla" else 1)
