"""`explain`: asks the planner about every product of a function."""

import collections
import functools
import html
import itertools
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend import core
from tabulate import tabulate

from jax_sbgemm._api.arguments import operands
from jax_sbgemm._compat import backends, jaxprs, spmd, tags
from jax_sbgemm._ir import Device, Formula, Gpu, Operand, dtypes
from jax_sbgemm._ir.device import KNOWN_GPUS
from jax_sbgemm._ir.region import FACTORIZATIONS
from jax_sbgemm._primitive import gemm_p, pair, pair_p, partitioned, region_p
from jax_sbgemm._rewrite import hook
from jax_sbgemm._rewrite.dots import formula_of_dot, types
from jax_sbgemm._rewrite.flattening import flatten, has_products
from jax_sbgemm._rewrite.planning import DeviceOf, Place, Product, plan_tagged_products
from jax_sbgemm._rewrite.regions import finding
from jax_sbgemm._rewrite.regions.axes import formula_of
from jax_sbgemm._rewrite.regions.finding import Found
from jax_sbgemm._routes import machine
from jax_sbgemm._routes.choice import Choice, choose, choose_one_launch


@dataclass(frozen=True)
class Plan:
    """How one product runs. Only `route` and `reason` are here to stay."""

    route: str
    reason: str
    _shapes: str
    _others: str
    _region: str = ""  # What the region that it is in holds, and where that ends.


class Plans(tuple[Plan, ...]):
    """A function's plans in program order, shown as a table."""

    def __repr__(self) -> str:
        table = self._table("grid", maxcolwidths=[None, None, 28, 48])
        return "\n".join(
            [table, *(textwrap.fill(each, 100, subsequent_indent="  ") for each in self._regions())]
        )

    def _repr_html_(self) -> str:
        regions = "".join(f"<p>{html.escape(each)}</p>" for each in self._regions())
        return f'<div style="white-space: pre-line">{self._table("html")}{regions}</div>'

    def _regions(self) -> list[str]:
        return [*dict.fromkeys(plan._region for plan in self if plan._region)]

    def _table(self, style: str, **options: Any) -> str:
        if not self:
            return "The function has no product of jax_sbgemm."
        rows = [(plan._shapes, plan.route, plan.reason, plan._others) for plan in self]
        return str(tabulate(rows, ("product", "route", "why", "why not"), style, **options))


def explain(f: Callable[..., Any], target: str | None = None) -> Callable[..., Plans]:
    """Returns a function that takes `f`'s arguments and gives the plans of `f`'s products.

    Nothing runs, so `jax.ShapeDtypeStruct`s will do for arrays. Each plan has a `.route` and a
    `.reason`; printed, the plans also show their shapes and why no other route was taken.
    The products are this library's own, and every `dot_general` under `accelerate`. A region
    with no product has one plan. Printed, the plans end with what each region holds.

    Args:
        f: Any function that `jax.jit` can trace, transformed or not.
        target: `"cpu"` or a GPU such as `"sm_90"`, which need not be present. By default, JAX's
            default device.

    Example:
        >>> import jax.numpy as jnp, jax_sbgemm as sb
        >>> a = jnp.ones((100_000, 16, 16), jnp.int32)
        >>> [plan.route for plan in sb.explain(sb.gemm, target="sm_90")(a, a)]
        ['kernel']
    """
    if not callable(f):
        raise TypeError(
            f"explain takes a function, got {type(f).__name__}. Call explain(f)(*args)."
        )
    if target not in (None, "cpu", *KNOWN_GPUS):
        names = ", ".join(map(repr, ("cpu", *KNOWN_GPUS)))
        raise ValueError(f"target must be None or one of {names}, got {target!r}.")

    def plans(*args: Any, **kwargs: Any) -> Plans:
        device = _device(target)
        jaxpr = _trace(f, args, kwargs)
        shardings = [*map(_sharding, jax.tree.leaves((args, kwargs))), *jaxprs.shardings(jaxpr)]
        spread = any(getattr(each, "num_devices", 1) > 1 for each in shardings)

        def device_of(equation: Any, formula: Formula) -> Device:
            if not _spans_devices([equation.outvars[0].aval.sharding.mesh], spread):
                return device
            return partitioned(device, formula.with_values(x.value.aval for x in formula.operands))

        walk = _Walk(device_of, finding.usable_gpu(device), spread)
        return Plans(walk.plans(jaxpr, Place.PROGRAM))

    return plans


def _spans_devices(meshes: Sequence[Any], is_spread: bool) -> bool:
    """Without a mesh in its types, a program is split if any of its shardings is."""
    mesh = next((each for each in meshes if not each.empty), None)
    return is_spread if mesh is None else spmd.spans_devices(mesh, mesh.manual_axes)


def _device(target: str | None) -> Device:
    if target in KNOWN_GPUS:
        return Device("cuda", KNOWN_GPUS[target])
    return machine.describe(target or backends.default_platform())


def _sharding(leaf: Any) -> Any:
    return None if isinstance(leaf, jax.core.Tracer) else getattr(leaf, "sharding", None)


def _trace(f: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> core.Jaxpr:
    """Arrays are traced. Numbers, strings and the like reach `f` as they are."""
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = {nth: _native_order(leaf) for nth, leaf in enumerate(leaves) if _is_array(leaf)}

    def call(traced: dict[int, Any]) -> Any:
        args, kwargs = jax.tree.unflatten(tree, (dict(enumerate(leaves)) | traced).values())
        return [leaf for leaf in jax.tree.leaves(f(*args, **kwargs)) if _is_array(leaf)]

    return jaxprs.live_jaxpr(jax.make_jaxpr(call)(arrays))


def _is_array(leaf: Any) -> bool:
    is_numpy = isinstance(leaf, np.ndarray) and leaf.ndim > 0
    return is_numpy or isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


def _native_order(leaf: Any) -> Any:
    if not isinstance(leaf, np.ndarray):
        return leaf
    operands.refuse_long_double("an argument", leaf.dtype)
    return np.asarray(leaf, leaf.dtype.newbyteorder("="))


class _Walk:
    """Visits each jaxpr once, however often it is called."""

    def __init__(self, device_of: DeviceOf, gpu: Gpu | None, is_spread: bool) -> None:
        self._device_of, self._gpu, self._is_spread = device_of, gpu, is_spread
        self._region_numbers = itertools.count(1)
        self._failure = ""
        self.plans = functools.cache(self._list)

    def _list(self, jaxpr: core.Jaxpr, place: Place) -> list[Plan]:
        jaxpr, regions = self._with_regions(jaxpr, place)
        within = hook.place_within(jaxpr, place)
        jaxpr = flatten(jaxpr) if has_products(jaxpr) else jaxpr
        plans, tagged = [], self._tagged_products(jaxpr, place)
        for nth, equation in enumerate(jaxpr.eqns):
            if product := tagged.get(nth):
                plans.append(_plan(types(product.formula), product.choice))
            elif equation.primitive is gemm_p:
                bound = equation.params["formula"].with_values(equation.invars)
                if (formula := types(bound)).is_product or formula.is_geam:
                    plans.append(_plan(formula, choose(formula, self._device_of(equation, bound))))
            elif equation.primitive is region_p:
                plans += _of_region(regions[id(equation.params)], next(self._region_numbers))
            elif equation.primitive is pair_p:
                plans += self._of_pair(equation)
            is_loop = equation.primitive in (jax.lax.scan_p, jax.lax.while_p)
            step = jaxprs.body(equation).jaxpr if is_loop else None
            for inner in jaxprs.inner_jaxprs(equation):
                plans += self.plans(inner, Place.LOOP if inner is step else within)
        return plans

    def _with_regions(self, jaxpr: core.Jaxpr, place: Place) -> tuple[core.Jaxpr, dict[int, Found]]:
        avals: Any = (each.aval for each in jaxpr.invars)
        meshes = [aval.sharding.mesh for aval in avals if hasattr(aval, "sharding")]
        is_split = _spans_devices(meshes, self._is_spread)
        try:
            is_wanted = finding.may_have_regions(jaxpr) and not (self._failure or self._obstacle)
            if self._gpu and is_wanted:
                return finding.with_regions(jaxpr, self._gpu, place, is_split)
        except Exception as error:
            self._fail(error)
        return jaxpr, {}

    def _fail(self, error: Exception) -> None:
        self._failure = f"the rewrite failed with {error!r}"
        hook.warn_of_failure(error)

    def _tagged_products(self, jaxpr: core.Jaxpr, place: Place) -> dict[int, Product]:
        """Where lowering would rewrite nothing, the dots stay, and their plans say why."""
        tagged = {nth: each for nth, each in enumerate(jaxpr.eqns) if tags.is_tagged(each)}
        if tagged and not self._failure and not self._obstacle:
            try:
                return plan_tagged_products(jaxpr, self._device_of, place)
            except Exception as error:
                self._fail(error)
        if not (dots := [nth for nth in tagged if tagged[nth].primitive is jax.lax.dot_general_p]):
            return {}
        choice = Choice("xla", self._failure or self._obstacle, ())
        return {nth: Product(formula_of_dot(tagged[nth]), choice, None) for nth in dots}

    @functools.cached_property
    def _obstacle(self) -> str:
        return hook.remedy(obstacle) if (obstacle := hook.obstacle()) else ""

    def _of_pair(self, equation: core.JaxprEqn) -> list[Plan]:
        bound = pair.with_values(equation.params["formulas"], equation.invars)
        formulas = [*map(types, bound)]
        device = self._device_of(equation, bound[0])
        if not equation.params["added"] and (choice := choose_one_launch(formulas, device)):
            return [_plan(formula, choice) for formula in formulas]
        apart = jax.make_jaxpr(functools.partial(pair.take_apart, **equation.params))
        return self.plans(apart(*(each.aval for each in equation.invars)).jaxpr, Place.CALL)


def _of_region(found: Found, number: int) -> list[Plan]:
    members = [each for member in found.members.values() for each in member.walk()]
    counts = collections.Counter(each.operation.name for each in members)
    held = ", ".join(f"{count} {name}" for name, count in counts.most_common())
    ends = "; ".join(found.ends) or "the function's arguments and results"
    text = f"Region {number}, of {found.problems:,} problems, holds {held}. It ends at {ends}."
    products = (x.equation for x in members if x.operation.name == "product")
    solves = (x.equation for x in members if x.operation.name in FACTORIZATIONS)
    shapes = [_shapes(types(formula_of(each))) for each in products]
    shapes = shapes or [
        "\n".join(f"{x.primitive} {x.invars[-1].aval.str_short(True)}" for x in solves)
    ]
    reason = f"in region {number}, which is one kernel with {found.plan}"
    return [Plan("kernel", reason, each, "", text) for each in shapes]


def _plan(formula: Formula, choice: Choice) -> Plan:
    others = "\n".join(f"{route}: {reason}" for route, reason in choice.others)
    return Plan(choice.route, choice.reason, _shapes(formula), others)


def _shapes(formula: Formula) -> str:
    def show(operand: Operand) -> str:
        shape = ",".join(map(str, operand.value.shape))
        conjugate = " conjugated" * operand.conjugate
        return f"{dtypes.short_name(operand.value.dtype)}[{shape}] {operand.labels}{conjugate}"

    a, *b = map(show, formula.terms[0].factors)
    addend = [f"+ {show(formula.addend.factors[0])}"] if formula.addend else []
    return "\n".join([a, *(f"@ {each}" for each in b), *addend, f"= {show(formula.result)}"])
