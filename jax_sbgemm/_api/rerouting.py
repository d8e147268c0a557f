"""Plans the tagged products of a jaxpr that is about to be lowered, and rewrites it to match.

By then every transformation has run, so shapes are final and derivatives are products like any
other. A dot that the planner leaves to XLA is not touched, and neither are its neighbours.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import mlir

from jax_sbgemm import _compat
from jax_sbgemm._api.dots import dot_formula
from jax_sbgemm._api.folding import Neighbours, variables
from jax_sbgemm._plan import dtypes
from jax_sbgemm._plan.choice import Choice, choose, has_product
from jax_sbgemm._plan.device import Device
from jax_sbgemm._plan.formula import Formula
from jax_sbgemm._primitive import device_for, gemm_p, pair_p
from jax_sbgemm._routes import machine

# XLA fuses a dot with its neighbours and calls cuBLAS itself, so only a clear lead replaces one.
_LEAST_LEAD = 1.1

DeviceOf = Callable[[core.JaxprEqn, Formula], Device]


class Product(NamedTuple):
    formula: Formula  # Of the jaxpr's variables and literals.
    choice: Choice
    last: core.JaxprEqn | None  # The equation that the formula replaces; None if the dot stays.


@functools.cache
def install() -> str:
    """Has tagged products rerouted from now on. Returns why that cannot be, or nothing."""
    try:
        _compat.rewrite_tagged_jaxprs(_rewrite)
    except (ImportError, AttributeError, TypeError) as error:
        return str(error)
    return ""


def plan_tagged_products(jaxpr: core.Jaxpr, device_of: DeviceOf) -> dict[int, Product]:
    """By the place of each product's equation."""
    neighbours, products = Neighbours(jaxpr), {}
    for nth, equation in enumerate(jaxpr.eqns):
        if bare := _tagged_product(equation):
            product = products[nth] = _plan(equation, bare, neighbours, device_of)
            neighbours.settle(product.last or equation, in_memory=product.choice.route != "fused")
    return products


def types(formula: Formula) -> Formula:
    return formula.with_types(operand.value.aval for operand in formula.operands)


def _plan(
    equation: core.JaxprEqn, bare: Formula, neighbours: Neighbours, device_of: DeviceOf
) -> Product:
    is_dot = equation.primitive is lax.dot_general_p
    if is_dot and (reason := _why_untouchable(equation, bare)):
        return Product(bare, Choice("xla", reason, ()), None)
    # A batch sum makes it another problem. Where XLA would get that one, try without the sum.
    longest = {formula.summed: (formula, last) for formula, last in neighbours.fold(equation, bare)}
    for formula, last in reversed(longest.values()):
        choice = choose(types(formula), device_of(equation, formula))
        if not is_dot or (choice.route != "xla" and choice.lead >= _LEAST_LEAD):
            return Product(formula, choice, last)
    if choice.route != "xla":
        choice = Choice("xla", f"{choice.route} would gain too little to replace the dot", ())
    return Product(bare, choice, None)


def _tagged_product(equation: Any) -> Formula | None:
    """The formula of a tagged `dot_general`, or of a tagged product of ours with no alpha or C."""
    if not _compat.is_tagged(equation):
        return None
    if equation.primitive is gemm_p:
        formula = equation.params["formula"].with_values(equation.invars)
        return formula if formula.is_product and len(formula.operands) == 2 else None
    if equation.primitive is not lax.dot_general_p:
        return None
    lhs, rhs = (atom.aval for atom in equation.invars)
    precision = _compat.resolve_precision(equation.params["precision"] or "default")
    dtype = equation.outvars[0].aval.dtype
    formula = dot_formula(lhs, rhs, equation.params["dimension_numbers"], dtype, precision)
    return formula.with_values(equation.invars)


def _why_untouchable(equation: Any, formula: Formula) -> str:
    """What a `dot_general` means that its formula does not; empty if nothing."""
    if not _compat.is_plain(equation, ["dimension_numbers", "precision", "preferred_element_type"]):
        return "it asks for an order of summation, or for an unreduced result"
    if _compat.needs_partitioning_rule(equation):
        return "jax_partitioning has no rule for another product"
    if not has_product(types(formula)):
        return "there is nothing to multiply"
    avals = [atom.aval for atom in (*equation.invars, *equation.outvars)]
    for kind in (jnp.inexact, jnp.complexfloating):
        lhs, rhs, result = (jnp.issubdtype(aval.dtype, kind) for aval in avals)
        if (lhs or rhs) and not result:
            return f"only XLA converts such operands to {dtypes.short_name(formula.dtype)}"
    return ""


def _rewrite(jaxpr: core.Jaxpr, module: mlir.ModuleContext) -> core.Jaxpr:
    # An export for several platforms would need several plans.
    rerouted = _reroute(jaxpr, module) if len(module.platforms) == 1 else jaxpr
    return _compat.untag(rerouted, gemm_p, pair_p)


def _reroute(jaxpr: core.Jaxpr, module: mlir.ModuleContext) -> core.Jaxpr:
    def device_of(_: core.JaxprEqn, formula: Formula) -> Device:
        avals = [operand.value.aval for operand in formula.operands]
        device = device_for(module, formula.with_values(avals), module.platforms[0])
        if formula.route == "auto":
            machine.warn_of_losses(device)
        return device

    calls = {
        id(product.last): _call(product.formula, product.last)
        for product in plan_tagged_products(jaxpr, device_of).values()
        if product.last
    }
    if not calls:
        return jaxpr
    # Backwards, to drop the folded equations that nothing reads any more.
    equations, live = [], set(variables(jaxpr.outvars))
    for equation in reversed(jaxpr.eqns):
        equation = calls.get(id(equation), equation)
        if equation.effects or live.intersection(equation.outvars):
            equations.append(equation)
            live.update(variables(equation.invars))
    return jaxpr.replace(eqns=equations[::-1])


def _call(formula: Formula, replaced: core.JaxprEqn) -> core.JaxprEqn:
    values = [operand.value for operand in formula.operands]
    params = {"formula": formula.with_values([None] * len(values))}
    return replaced.replace(primitive=gemm_p, invars=values, params=params)
