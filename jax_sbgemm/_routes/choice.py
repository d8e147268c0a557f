"""The planner: which route takes a product, and why not the others."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from jax_sbgemm._ir import Device, Formula
from jax_sbgemm._ir.geometry import find_geometry, orient
from jax_sbgemm._kernels.calibration import H100
from jax_sbgemm._routes import cublas, estimates, fused, kernel, xla
from jax_sbgemm._routes.xla.dots import Fuses, fuses, may_call_cublas

ROUTES = {"kernel": kernel.ROUTE, "cublas": cublas.ROUTE, "xla": xla.ROUTE, "fused": fused.ROUTE}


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
    refusals = {x: ROUTES[x].refusal(_seen_by(x, formula), device) for x in ROUTES}
    if formula.route != "auto":
        if refusal := refusals[formula.route]:
            noun = "sum" if formula.is_geam else "product"
            raise NotImplementedError(
                f"route={formula.route!r} cannot run this {noun}: {refusal}. "
                "Use route='auto' to take one that can."
            )
        reason = "asked for by name" + _detail(formula.route, formula, device)
        return _choice(formula.route, reason, refusals, "not asked for")
    if formula.is_symbolic:
        return _choice("xla", "the shapes are symbolic", refusals, "needs known shapes")
    if not formula.has_work:
        return _choice("fused", "there is nothing to multiply", refusals, "not needed")

    objections = {
        x: refusals[x] or ROUTES[x].objection(_seen_by(x, formula), device) for x in ROUTES
    }
    suitable = [name for name in ROUTES if not objections[name]]
    if formula.is_geam and "kernel" in suitable:
        reason = "XLA's loop is slow with a transpose, or a size that 4 does not divide"
        return _choice("kernel", reason + _detail("kernel", formula, device), objections, reason)
    if formula.is_geam:
        reason = "XLA can fuse it with its neighbours"
        return _choice(suitable[-1], reason, objections, "it would do the same")
    if device.cpu and "kernel" in suitable:
        reason = "XLA's own product is slow for a batch of such small matrices"
        return _choice("kernel", reason, objections, reason)
    if len(suitable) < 2:
        return _choice("xla", "no other route suits", objections, "")
    return _fastest(suitable, orient(formula), device, objections)


def _seen_by(route: str, formula: Formula) -> Formula:
    """Only the kernel reads a slice in place."""
    return formula if route == "kernel" else formula.with_slices_copied()


def _fastest(
    names: list[str], formula: Formula, device: Device, objections: dict[str, str]
) -> Choice:
    gpu = device.gpu or H100
    copies = dict.fromkeys(ROUTES, 0.0) | {"cublas": estimates.slice_copy_seconds(formula, gpu)}
    if fuses(formula) is Fuses.NOTHING and may_call_cublas(formula):
        copies["xla"] = copies["cublas"]
    seconds = {x: ROUTES[x].seconds(_seen_by(x, formula), gpu) + copies[x] for x in names}
    waited = {x: seconds[x] + ROUTES[x].host_seconds(_seen_by(x, formula)) for x in names}
    best = min(waited, key=waited.__getitem__)
    slower = {x: f"estimated at {waited[x] / waited[best]:.2f} times the time" for x in names}
    reason = "estimated fastest" + _detail(best, formula, device)
    choice = _choice(best, reason, objections | slower, "")
    formula = _seen_by("xla", formula)
    dot = estimates.bare_library_seconds(formula, gpu) + copies["xla"]
    # XLA fuses a product with a vector. Any other dot stands alone, as a kernel would.
    if best != "kernel" or min(find_geometry(formula).mnk) == 1:
        dot = min(dot, seconds["xla"])
    return replace(choice, lead=dot / seconds[best], seconds=seconds[best])


def choose_one_launch(formulas: Sequence[Formula], device: Device) -> Choice | None:
    """For several formulas of types, if a kernel takes them together and that pays."""
    if device.gpu is None or device.partition or not all(each.has_work for each in formulas):
        return None
    if any(choose(formula, device).route != "kernel" for formula in formulas):
        return None
    plan = kernel.best_plan(formulas, device.gpu)
    apart = sum(kernel.seconds([formula], device.gpu) for formula in formulas)
    return Choice("kernel", str(plan), ()) if kernel.seconds(formulas, device.gpu) < apart else None


def _detail(route: str, formula: Formula, device: Device) -> str:
    if route == "kernel" and device.gpu and formula.has_work:
        return f": {kernel.best_plan([formula], device.gpu)}"
    return ""


def _choice(route: str, reason: str, objections: dict[str, str], otherwise: str) -> Choice:
    others = tuple((other, objections[other] or otherwise) for other in ROUTES if other != route)
    return Choice(route, reason, others)
