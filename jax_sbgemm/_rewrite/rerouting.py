"""Carries out the pipeline's decisions on a jaxpr that is about to be lowered.

By then every transformation has run, so shapes are final and derivatives are products like any
other. A dot that the planner leaves to XLA is not touched, and neither are its neighbours.
"""

import functools
import os
import weakref
from collections.abc import MutableMapping
from concurrent.futures import ThreadPoolExecutor

import jax
from jax.extend import core
from jax.interpreters import mlir

from jax_sbgemm._compat import jaxprs, spmd, tags
from jax_sbgemm._extension import NativeError
from jax_sbgemm._ir import ArrayType, Device, Formula
from jax_sbgemm._jaxprs import faults
from jax_sbgemm._jaxprs.dataflow import Place, without_dead_equations
from jax_sbgemm._jaxprs.dots import types
from jax_sbgemm._jaxprs.flattening import has_products, inlined_body
from jax_sbgemm._kernels.plan import compile_all
from jax_sbgemm._primitive import device_for, gemm_p, indexed_p, pair, pair_p, ragged, ragged_p
from jax_sbgemm._regions import primitive
from jax_sbgemm._regions.primitive import region_p
from jax_sbgemm._rewrite.allocation import without_fills
from jax_sbgemm._rewrite.pipeline import Decisions, Pipeline, Target
from jax_sbgemm._rewrite.stacking import rewrite_loops
from jax_sbgemm._routes import dispatch, machine
from jax_sbgemm._routes.precompiling import precompile
from jax_sbgemm._routes.ragged import kernel as ragged_kernel

_untagged_bodies: MutableMapping[core.Jaxpr, core.ClosedJaxpr] = weakref.WeakKeyDictionary()


class Rerouter:
    """Kernels are compiled, and routes traced, while the program can still do without them."""

    def __init__(self, module: mlir.ModuleContext) -> None:
        self._module, self._platform = module, module.platforms[0]
        target = Target(self._platform, spmd.is_partitioned(module), self._device, self._device_of)
        self._pipeline = Pipeline(target)

    def rewrite(self, jaxpr: core.Jaxpr, place: Place) -> core.Jaxpr:
        jaxpr = self._reroute(jaxpr, place)
        if not spmd.is_partitioned(self._module):
            jaxpr = without_fills(jaxpr)
        return rewrite_loops(jaxpr, self._reroute)

    def _reroute(self, jaxpr: core.Jaxpr, place: Place) -> core.Jaxpr:
        """Carries out the decisions for one jaxpr, and takes its tags off."""
        if not any(map(tags.is_tagged, jaxpr.eqns)):
            return jaxpr
        # An export for several platforms would need several plans.
        if len(self._module.platforms) > 1:
            return _untagged(jaxpr)
        decisions = self._pipeline.plan(jaxpr, place)
        if decisions.obstacle:
            return _untagged(jaxpr)
        if not self._compile_ragged(decisions):
            self._pipeline.avoid(set())
            decisions = self._pipeline.plan(jaxpr, place)
        plans = {each.plan.stub: each.plan for each in decisions.all_regions()}
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for plan in plans.values():  # A fault here recurs in that region's rehearsal.
                pool.submit(plan.compile, self._device().processor)
            rewritten = self._with_products(decisions)
            if plans and decisions.loops:  # Meanwhile their products get their kernels too.
                rewritten = rewrite_loops(rewritten, self._reroute)
        calls = (each for each in decisions.jaxpr.eqns if id(each.params) in decisions.regions)
        if failed := {each.params["plan"].stub for each in calls if not _can_lower(each)}:
            self._pipeline.avoid(failed)
            return self._reroute(jaxpr, place)
        return _untagged(rewritten if decisions.changes_anything else jaxpr)

    def _device(self) -> Device:
        describe = machine.for_export if spmd.is_export(self._module) else machine.describe
        machine.warn_of_losses("auto", device := describe(self._platform))
        return device

    def _device_of(self, _: core.JaxprEqn, formula: Formula) -> Device:
        avals = [operand.value.aval for operand in formula.operands]
        device = device_for(self._module, formula.with_values(avals), self._platform)
        machine.warn_of_losses(formula.route, device)
        return device

    def _compile_ragged(self, decisions: Decisions) -> bool:
        """Returns whether it could. If not, the machine has lost our kernels."""
        if not decisions.ragged:
            return True
        device = ragged.device_for(self._module, self._platform)
        assert device.gpu
        formulas = map(ragged.formula_of, decisions.ragged)
        try:
            compile_all(
                [x for each in formulas for x in ragged_kernel.stubs(each, device.gpu)], device.gpu
            )
        except NativeError as error:
            machine.lose(self._platform, "kernel", error)
            return False
        for each in decisions.ragged:
            ragged.rehearse(each, device)
        return True

    def _with_products(self, decisions: Decisions) -> core.Jaxpr:
        jaxpr, calls, were_dots = decisions.jaxpr, {}, []
        for nth, (formula, _, last) in decisions.products.items():
            if last:
                calls[id(last)] = _call(formula, last)
                if jaxpr.eqns[nth].primitive is not gemm_p:
                    were_dots.append((types(formula), self._device_of(last, formula)))
        if calls:
            equations = [calls.get(id(each), each) for each in jaxpr.eqns]
            jaxpr = without_dead_equations(jaxpr.replace(eqns=equations))
        bound = ((each, formulas) for each in jaxpr.eqns if (formulas := _formulas(each)))
        precompile(([*map(types, own)], self._device_of(each, own[0])) for each, own in bound)
        for each in were_dots:
            _rehearse(*each)
        return jaxpr


def _can_lower(call: core.JaxprEqn) -> bool:
    with faults.costing_a_region():
        primitive.rehearse(call)
        return True
    return False


def _untagged(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """Takes the tags off, also within calls whose products have been planned."""
    equations = [
        jaxprs.with_body(each, _untagged_body(body))
        if (body := inlined_body(each)) and has_products(body)
        else each
        for each in jaxpr.eqns
    ]
    return tags.untag(jaxpr.replace(eqns=equations), gemm_p, pair_p, region_p, ragged_p, indexed_p)


def _untagged_body(body: core.Jaxpr) -> core.ClosedJaxpr:
    """Returns the same copy each time, so that a function called twice is lowered once."""
    if body not in _untagged_bodies:
        _untagged_bodies[body] = core.ClosedJaxpr(_untagged(body), [])
    return _untagged_bodies[body]


def _formulas(equation: core.JaxprEqn) -> list[Formula]:
    """Returns the formulas that an equation of ours is lowered as, unless it is an added pair."""
    if equation.primitive is gemm_p:
        return [equation.params["formula"].with_values(equation.invars)]
    if equation.primitive is pair_p and not equation.params["added"]:
        return pair.with_values(equation.params["formulas"], equation.invars)
    return []


def _call(formula: Formula, replaced: core.JaxprEqn) -> core.JaxprEqn:
    expected: jax.core.ShapedArray = replaced.outvars[0].aval  # type: ignore[assignment]
    if types(formula).result.value != ArrayType(expected.shape, expected.dtype):
        raise TypeError(f"{formula} does not give {expected}")
    values = [operand.value for operand in formula.operands]
    params = {"formula": formula.with_values([None] * len(values))}
    return replaced.replace(primitive=gemm_p, invars=values, params=params)


@functools.lru_cache(maxsize=1024)
def _rehearse(formula: Formula, device: Device) -> None:
    """Traces the route, so that whatever is wrong with it shows while the dot is still there."""
    if device.partition:
        return
    operands = [jax.ShapeDtypeStruct(*operand.value) for operand in formula.operands]
    with spmd.without_mesh(), jax.enable_x64():
        jax.eval_shape(lambda *xs: dispatch.compute(formula.with_values(xs), device), *operands)
