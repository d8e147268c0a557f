"""The planner: which route takes a product, and why not the others."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from jax_sbgemm._plan import cpu, dtypes, geam_tiling, pairing, partition, precision, route_cost
from jax_sbgemm._plan.device import Device, Gpu
from jax_sbgemm._plan.formula import Formula, without
from jax_sbgemm._plan.geometry import find_geometry, long_labels, orient
from jax_sbgemm._plan.launch import Launch
from jax_sbgemm._plan.tile_search import best_tiling
from jax_sbgemm._plan.tiling import Tiling

ROUTES = ("kernel", "cublas", "xla", "fused")
NATIVE_ROUTES = ("kernel", "cublas")

_OLDEST_CAPABILITY = 80  # The first with cp.async and the tensor-core shapes in use.
_MOST_AXES = 32  # Keeps a kernel's parameter within CUDA's 4 KiB.
_MOST_BLOCKS = 2**31 - 1

_LONGEST_FUSED_SUM = {"cpu": 16, "cuda": 64}
# A small problem may have longer ones on a GPU. XLA can take minutes to compile a large one's.
_MOST_TERMS_OF_SMALL, _LONGEST_FUSED_SUM_OF_SMALL = 4 * 10**6, 512


@dataclass(frozen=True)
class Choice:
    route: str
    reason: str
    others: tuple[tuple[str, str], ...]  # Each other route, and why it was not taken.
    lead: float = math.inf  # The estimated time of a plain dot over its own, on a GPU.
    seconds: float | None = None  # Its own estimated time, if that is what decided.


@lru_cache(maxsize=4096)
def choose(formula: Formula, device: Device) -> Choice:
    """Plans a formula of types. A named route that cannot run raises NotImplementedError."""
    refusals = {route: _refusal(route, formula, device) for route in ROUTES}
    if formula.route != "auto":
        if refusal := refusals[formula.route]:
            raise NotImplementedError(
                f"route={formula.route!r} cannot run this {_noun(formula)}: {refusal}. "
                "Use route='auto' to take one that can."
            )
        reason = "asked for by name" + _detail(formula.route, formula, device)
        return _choice(formula.route, reason, refusals, "not asked for")
    if is_symbolic(formula):
        return _choice("xla", "the shapes are symbolic", refusals, "needs known shapes")
    if has_addition(formula):
        return _choose_for_geam(formula, device, refusals)
    if not has_product(formula):
        return _choice("fused", "there is nothing to multiply", refusals, "not needed")

    objections = {route: refusals[route] or _objection(route, formula, device) for route in ROUTES}
    suitable = [route for route in ROUTES if not objections[route]]
    if device.platform != "cuda" and "fused" in suitable:
        reason = "XLA's own product is slow at sums this short"
        return _choice("fused", reason, objections, reason)
    if len(suitable) < 2:
        return _choice("xla", "no other route suits", objections, "")

    seconds = {route: route_cost.estimate_seconds(route, formula, device.gpu) for route in suitable}
    waited = {route: seconds[route] + route_cost.host_seconds(route, formula) for route in suitable}
    best = min(waited, key=waited.__getitem__)
    for route in suitable:
        objections[route] = f"estimated at {waited[route] / waited[best]:.2f} times the time"
    choice = _choice(best, "estimated fastest" + _detail(best, formula, device), objections, "")
    dot = route_cost.bare_library_seconds(formula, device.gpu)
    # XLA fuses a product with a vector. Any other dot stands alone, as a kernel would.
    if best != "kernel" or min(find_geometry(formula).mnk) == 1:
        dot = min(dot, seconds["xla"])
    return replace(choice, lead=dot / seconds[best], seconds=seconds[best])


def choose_pair(formulas: Sequence[Formula], device: Device) -> Launch | None:
    """One launch for two formulas of types, in the order of `leader_first`, if that pays."""
    if device.gpu is None or device.partition or not all(map(has_product, formulas)):
        return None
    if any(choose(formula, device).route != "kernel" for formula in formulas):
        return None
    first, second = (orient(formulas[nth]) for nth in pairing.leader_first(formulas))
    launch = pairing.best_pair(first, second, device.gpu)
    apart = sum(best_tiling(formula, device.gpu)[1] for formula in (first, second))
    return launch if launch and pairing.seconds(launch, device.gpu) < apart else None


def _choose_for_geam(formula: Formula, device: Device, refusals: dict[str, str]) -> Choice:
    objections = {
        "kernel": refusals["kernel"] or _objection("kernel", formula, device),
        "cublas": refusals["cublas"] or "it takes one pair of matrices at a time",
        "xla": "",
        "fused": refusals["fused"],
    }
    if not objections["kernel"]:
        assert device.gpu
        pays, reason = geam_tiling.verdict(formula, device.gpu)
        if pays:
            return _choice(
                "kernel", reason + _detail("kernel", formula, device), objections, reason
            )
        objections["kernel"] = reason
    route = "xla" if objections["fused"] else "fused"
    return _choice(route, "XLA can fuse it with its neighbours", objections, "it would do the same")


def _detail(route: str, formula: Formula, device: Device) -> str:
    if route == "kernel" and device.gpu and (has_product(formula) or has_addition(formula)):
        return f": {_tiling(formula, device.gpu)}"
    return ""


def _tiling(formula: Formula, gpu: Gpu) -> Tiling:
    if formula.is_geam:
        return geam_tiling.best_tiling(formula, gpu)
    return best_tiling(orient(formula), gpu)[0]


def has_product(formula: Formula) -> bool:
    return formula.is_product and not any(size == 0 for size in formula.sizes.values())


def has_addition(formula: Formula) -> bool:
    return formula.is_geam and not any(size == 0 for size in formula.sizes.values())


def _noun(formula: Formula) -> str:
    return "sum" if formula.is_geam else "product"


def is_symbolic(formula: Formula) -> bool:
    return any(not isinstance(size, int) for size in formula.sizes.values())


def _choice(route: str, reason: str, objections: dict[str, str], otherwise: str) -> Choice:
    others = tuple((other, objections[other] or otherwise) for other in ROUTES if other != route)
    return Choice(route, reason, others)


def _refusal(route: str, formula: Formula, device: Device) -> str:
    """Why a route cannot run the formula at all; empty if it can."""
    if route == "xla":
        return ""
    if route in NATIVE_ROUTES:
        if reason := dict(device.unavailable).get(route):
            return reason
        if device.gpu is None:
            return f"it needs an NVIDIA GPU, and the platform is {device.platform}"
        if is_symbolic(formula):
            return "it needs known shapes"
    for operand in (*formula.operands, formula.result):
        if not dtypes.is_standard(operand.value.dtype):
            return f"only XLA multiplies {operand.value.dtype.name}"
    if formula.is_product and precision.needs_xla(formula):
        return f"only XLA has the dot algorithm {formula.precision}"
    if route == "cublas" and dtypes.is_integer(formula.accumulator):
        return f"cuBLAS has no general integer {_noun(formula)}"
    if route == "kernel":
        return _kernel_refusal(formula, device)
    return ""


def _kernel_refusal(formula: Formula, device: Device) -> str:
    assert device.gpu
    if device.gpu.capability < _OLDEST_CAPABILITY:
        return (
            f"it needs sm_{_OLDEST_CAPABILITY} or later, and the GPU is sm_{device.gpu.capability}"
        )
    if not has_product(formula) and not has_addition(formula):
        return ""
    geometry = (geam_tiling.find_geometry if formula.is_geam else find_geometry)(formula)
    if (axes := len(geometry.batch) + len(geometry.summed)) > _MOST_AXES:
        return f"it takes {_MOST_AXES} batch axes that do not merge, and there are {axes}"
    # A block holds at least one result, so most problems need no tiling to tell.
    if formula.extent(formula.labels) > _MOST_BLOCKS:
        blocks = _tiling(formula, device.gpu).blocks
        if blocks > _MOST_BLOCKS:
            return f"a grid holds {_MOST_BLOCKS} blocks, and it would need {blocks}"
    return ""


def _objection(route: str, formula: Formula, device: Device) -> str:
    """Why `auto` will not take a route that could run; empty if it may."""
    if route in NATIVE_ROUTES and device.platform != "cuda":
        return f"the platform is {device.platform}"
    if route in NATIVE_ROUTES and (reason := partition.objection(formula, device.partition)):
        return reason
    if route == "kernel" and _is_unproven(formula, device.gpu):
        return "it is bound by arithmetic, on a kind of GPU where the kernels have not been timed"
    if route == "cublas" and formula.labels_spread_by_weight:
        return "it would copy a broadcast operand out to apply alpha"
    if route == "cublas" and _has_one_sided_sum(formula):
        return "it would copy a broadcast operand out to sum over it"
    if route == "fused":
        return _fused_objection(formula, device)
    return ""


def _is_unproven(formula: Formula, gpu: Gpu | None) -> bool:
    """A weighted sum stays with the kernel, as a library would need its factors copied."""
    if gpu is None or gpu.is_measured or not formula.is_product or formula.is_weighted:
        return False
    return route_cost.suits_libraries(formula, gpu)


def _fused_objection(formula: Formula, device: Device) -> str:
    platform = device.platform
    if platform not in _LONGEST_FUSED_SUM:
        return "XLA's own product suits this platform"
    small = platform == "cuda" and formula.term_count <= _MOST_TERMS_OF_SMALL
    longest = _LONGEST_FUSED_SUM_OF_SMALL if small else _LONGEST_FUSED_SUM[platform]
    if (length := formula.extent(formula.summed)) > longest:
        return f"here it suits sums of up to {longest} terms, and these have {length}"
    return cpu.fused_objection(formula, device) if platform == "cpu" else ""


def _has_one_sided_sum(formula: Formula) -> bool:
    summed = long_labels(formula, formula.summed)
    return any(without(summed, factor.labels) for factor in formula.terms[0].factors)
