"""Plans a formula of traced values, and computes it by the chosen route."""

from collections.abc import Sequence

import jax

from jax_sbgemm._cuda.libraries import CudaError
from jax_sbgemm._plan.choice import NATIVE_ROUTES, choose, choose_pair, has_addition, has_product
from jax_sbgemm._plan.device import Device
from jax_sbgemm._plan.formula import Formula
from jax_sbgemm._plan.geometry import orient
from jax_sbgemm._plan.pairing import leader_first
from jax_sbgemm._routes import cublas, elementwise, fused, geam, kernel, machine, xla
from jax_sbgemm._routes.aliasing import guard_loop, guard_result

_APPLY = {"kernel": kernel.apply, "cublas": cublas.apply, "xla": xla.apply, "fused": fused.apply}


def compute(formula: Formula, device: Device) -> jax.Array:
    route = choose(formula.with_types(), device).route
    if formula.route == "auto":
        machine.warn_of_losses(device)
    try:
        if has_addition(formula) and route in NATIVE_ROUTES:
            return geam.apply(formula, route, device)
        if not has_product(formula):
            return guard_loop(elementwise.apply_without_product(formula), device)
        result = _APPLY[route](formula, device)
        if route in NATIVE_ROUTES:
            return result
        # A CPU would fuse a chain of products, and compute each element of one again for every
        # use in the next. So a result that `auto` fuses is written out, as a dot's would be.
        return guard_loop(result, device, always=(formula.route, route) == ("auto", "fused"))
    except CudaError as error:
        # Some faults of a compiler show only once it is asked to compile.
        machine.lose(route, error)
        return compute(formula, device.lacking(route, str(error)))


def compute_pair(formulas: Sequence[Formula], device: Device) -> list[jax.Array]:
    if launch := choose_pair([formula.with_types() for formula in formulas], device):
        assert device.gpu
        order = leader_first(formulas)
        try:
            ordered = [orient(formulas[nth]) for nth in order]
            results = kernel.run_together(ordered, launch, device.gpu)
            return [guard_result(results[order.index(nth)], device) for nth in (0, 1)]
        except CudaError as error:
            machine.lose("kernel", error)
            device = device.lacking("kernel", str(error))
    return [compute(formula, device) for formula in formulas]
