"""Goes through a program as lowering would, and lists the pipeline's decisions."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import lax
from jax.extend import core

from jax_sbgemm._api.explanation import entries, left
from jax_sbgemm._api.explanation.entries import Entry
from jax_sbgemm._compat import jaxprs, spmd, tags
from jax_sbgemm._ir import Device
from jax_sbgemm._jaxprs import baseline, faults
from jax_sbgemm._jaxprs.dataflow import Place, without_dead_equations
from jax_sbgemm._jaxprs.dots import formula_of_dot, types
from jax_sbgemm._kernels.calibration import H100
from jax_sbgemm._primitive import gemm_p, indexed_p, pair, pair_p, ragged, ragged_p
from jax_sbgemm._regions.primitive import region_p
from jax_sbgemm._rewrite import hook
from jax_sbgemm._rewrite.pipeline import Decisions, Pipeline, Target
from jax_sbgemm._rewrite.planning import DeviceOf, Product
from jax_sbgemm._routes.choice import Choice, choose, choose_one_launch


def spans_devices(meshes: Sequence[Any], is_spread: bool) -> bool:
    """Without a mesh in its types, a program is split if any of its shardings is."""
    mesh = next((each for each in meshes if not each.empty), None)
    return is_spread if mesh is None else spmd.spans_devices(mesh, mesh.manual_axes)


class Walk:
    """Visits each jaxpr once, however often it is called."""

    def __init__(self, device_of: DeviceOf, device: Device, is_spread: bool) -> None:
        self._device_of, self._device, self._is_spread = device_of, device, is_spread
        self._processor = device.processor or H100  # Without one, its rates still rank the entries.
        self._pipelines = {
            is_split: Pipeline(Target(device.platform, is_split, lambda: device, device_of))
            for is_split in (False, True)
        }
        self._region_numbers = itertools.count(1)
        self._failure = ""
        self.obstacles: list[str] = []  # Why whole jaxprs are left to XLA.
        self.entries = functools.cache(lambda *where: entries.merged(self._entries(*where)))

    def _entries(self, given: core.Jaxpr, place: Place) -> Iterator[Entry]:
        decisions = self._plan(given, place)
        jaxpr, processor = decisions.jaxpr, self._processor
        within = hook.place_within(jaxpr if decisions.changes_anything else given, place)
        reasons = left.Reasons(decisions, self._device)
        # A product becomes an opaque call, so that what it folds costs nothing more.
        calls = {
            id(last): last.replace([x.value for x in formula.operands], primitive=region_p)
            for formula, _, last in decisions.products.values()
            if last
        }
        run = without_dead_equations(jaxpr.replace(eqns=[calls.get(id(x), x) for x in jaxpr.eqns]))
        costs = dict(zip(map(id, run.eqns), baseline.costs(run, processor), strict=True))
        for nth, equation in enumerate(jaxpr.eqns):
            cost = costs.get(id(equation), baseline.Cost())
            is_loop, loop = equation.primitive in (lax.scan_p, lax.while_p), None
            if product := decisions.products.get(nth):
                entry = entries.of_product(
                    equation, types(product.formula), product.choice, processor
                )
                yield entry if product.last else replace(entry, cost=cost, stock=cost, is_left=True)
            elif equation.primitive in (gemm_p, pair_p, region_p, ragged_p, indexed_p):
                yield from self._of_ours(equation, decisions)
            elif cost.seconds or is_loop:
                entry = left.entry(equation, cost, reasons.of(equation))
                loop = entry.row if is_loop else None
                if cost.seconds:
                    yield entry
            step = jaxprs.body(equation).jaxpr if is_loop else None
            inner = jaxprs.inner_jaxprs(equation)
            listed = (self.entries(x, Place.LOOP if x is step else within) for x in inner)
            yield from (each.within(equation, loop, processor) for own in listed for each in own)

    def _plan(self, jaxpr: core.Jaxpr, place: Place) -> Decisions:
        """Where lowering would rewrite nothing, the dots stay, and their plans say why."""
        decisions = Decisions(jaxpr, place)
        if not any(map(tags.is_tagged, jaxpr.eqns)):
            return decisions
        if not self._failure and not self._hook_obstacle:
            try:
                decisions = self._pipelines[self._is_split(jaxpr)].plan(jaxpr, place)
            except Exception as error:
                self._failure = f"the rewrite failed with {error!r}"
                faults.warn_of_failure(error)
        if not (obstacle := self._failure or self._hook_obstacle or decisions.obstacle):
            return decisions
        self.obstacles.append(obstacle)
        products = {
            nth: Product(formula_of_dot(each), Choice("xla", obstacle, ()), None)
            for nth, each in enumerate(jaxpr.eqns)
            if each.primitive is lax.dot_general_p and tags.is_tagged(each)
        }
        return Decisions(jaxpr, place, products=products, obstacle=obstacle)

    def _of_ours(self, equation: core.JaxprEqn, decisions: Decisions) -> Iterator[Entry]:
        if equation.primitive is region_p:
            found, number = decisions.regions[id(equation.params)], next(self._region_numbers)
            yield entries.of_region(found, number, decisions.jaxpr, self._processor)
        elif equation.primitive is pair_p:
            yield from self._of_pair(equation)
        elif equation.primitive is gemm_p:
            bound = equation.params["formula"].with_values(equation.invars)
            if (formula := types(bound)).is_product or formula.is_geam:
                choice = choose(formula, self._device_of(equation, bound))
                yield entries.of_product(equation, formula, choice, self._processor)
        else:
            device = ragged.with_splits(self._device, self._is_split(decisions.jaxpr))
            yield entries.of_ragged(equation, ragged.choice_of(equation, device), self._processor)

    def _is_split(self, jaxpr: core.Jaxpr) -> bool:
        avals: Any = (each.aval for each in jaxpr.invars)
        meshes = [aval.sharding.mesh for aval in avals if hasattr(aval, "sharding")]
        return spans_devices(meshes, self._is_spread)

    @functools.cached_property
    def _hook_obstacle(self) -> str:
        return hook.remedy(obstacle) if (obstacle := hook.obstacle()) else ""

    def _of_pair(self, equation: core.JaxprEqn) -> list[Entry]:
        bound = pair.with_values(equation.params["formulas"], equation.invars)
        formulas = [*map(types, bound)]
        device = self._device_of(equation, bound[0])
        if not equation.params["added"] and (choice := choose_one_launch(formulas, device)):
            return [
                entries.of_product(equation, formula, choice, self._processor)
                for formula in formulas
            ]
        apart = jax.make_jaxpr(functools.partial(pair.take_apart, **equation.params))
        return self.entries(apart(*(each.aval for each in equation.invars)).jaxpr, Place.CALL)
