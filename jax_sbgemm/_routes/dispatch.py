"""Plans formulas of traced values, and computes them by the chosen routes."""

from collections.abc import Sequence
from dataclasses import replace

import jax

from jax_sbgemm._extension import NativeError
from jax_sbgemm._ir import Device, Formula, Operand
from jax_sbgemm._routes import elementwise, kernel, machine
from jax_sbgemm._routes.aliasing import guard_loop
from jax_sbgemm._routes.choice import ROUTES, choose, choose_one_launch
from jax_sbgemm._routes.route import NATIVE_ROUTES


def compute(formula: Formula, device: Device, route: str = "") -> jax.Array:
    """By `route`, if given. If that fails to compile, the formula is planned again."""
    return compute_all([formula], device, route)[0]


def compute_all(formulas: Sequence[Formula], device: Device, route: str = "") -> list[jax.Array]:
    """In one launch, if that pays."""
    (first, *others), types = formulas, [formula.with_types() for formula in formulas]
    if others and not choose_one_launch(types, device):
        return [compute(formula, device) for formula in formulas]
    route = route or choose(types[0], device).route
    machine.warn_of_losses(first.route, device)
    try:
        return kernel.apply_together(formulas, device) if others else [_apply(route, first, device)]
    except NativeError as error:
        # Some faults of a compiler show only once it is asked to compile.
        machine.lose(device.platform, route, error)
        unavailable = (*device.unavailable, (route, str(error)))
        return compute_all(formulas, replace(device, unavailable=unavailable))


def _apply(route: str, formula: Formula, device: Device) -> jax.Array:
    if route != "kernel":
        formula = formula.with_operands(map(_copied_out, formula.operands))
    if route in NATIVE_ROUTES and formula.has_work:
        return ROUTES[route].apply(formula, device)
    if not formula.has_product:
        return guard_loop(elementwise.apply_without_product(formula), device)
    return guard_loop(ROUTES[route].apply(formula, device), device)


def _copied_out(operand: Operand) -> Operand:
    if not operand.slices:
        return operand
    _, starts, steps, _ = zip(*operand.all_slices, strict=True)
    limits = [each.start + (each.size - 1) * each.step + 1 for each in operand.all_slices]
    return replace(operand, value=jax.lax.slice(operand.value, starts, limits, steps), slices=())
