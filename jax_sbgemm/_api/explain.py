"""`explain`: asks the planner about every product of a function."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend import core
from tabulate import tabulate

from jax_sbgemm import _compat
from jax_sbgemm._api import rerouting
from jax_sbgemm._plan import dtypes
from jax_sbgemm._plan.choice import Choice, choose, choose_pair
from jax_sbgemm._plan.device import KNOWN_GPUS, Device
from jax_sbgemm._plan.formula import Formula, Operand
from jax_sbgemm._primitive import gemm_p, pair, pair_p, partitioned
from jax_sbgemm._routes import machine


@dataclass(frozen=True)
class Plan:
    """How one product runs. Only `route` and `reason` are here to stay."""

    route: str
    reason: str
    _shapes: str
    _others: str


class Plans(tuple[Plan, ...]):
    """A function's plans in program order, shown as a table."""

    def __repr__(self) -> str:
        return self._table("grid", maxcolwidths=[None, None, 28, 48])

    def _repr_html_(self) -> str:
        return f'<div style="white-space: pre-line">{self._table("html")}</div>'

    def _table(self, style: str, **options: Any) -> str:
        if not self:
            return "The function has no product of jax_sbgemm."
        rows = [(plan._shapes, plan.route, plan.reason, plan._others) for plan in self]
        return str(tabulate(rows, ("product", "route", "why", "why not"), style, **options))


def explain(f: Callable[..., Any], target: str | None = None) -> Callable[..., Plans]:
    """Returns a function that takes `f`'s arguments and gives the plans of `f`'s products.

    Nothing runs, so `jax.ShapeDtypeStruct`s will do for arrays. Each plan has a `.route` and a
    `.reason`; printed, the plans also show their shapes and why no other route was taken.
    The products are this library's own, and every `dot_general` under `accelerate`.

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
        shardings = [*map(_sharding, jax.tree.leaves((args, kwargs))), *_compat.shardings(jaxpr)]
        spread = any(getattr(each, "num_devices", 1) > 1 for each in shardings)

        def device_of(equation: Any, formula: Formula) -> Device:
            mesh = equation.outvars[0].aval.sharding.mesh
            if not (spread if mesh.empty else _compat.spans_devices(mesh, mesh.manual_axes)):
                return device
            avals = [operand.value.aval for operand in formula.operands]
            return partitioned(device, formula.with_values(avals))

        return Plans(_plans(jaxpr, device_of))

    return plans


def _device(target: str | None) -> Device:
    if target in KNOWN_GPUS:
        return Device("cuda", KNOWN_GPUS[target])
    return machine.describe(target or _compat.default_platform())


def _sharding(leaf: Any) -> Any:
    return None if isinstance(leaf, jax.core.Tracer) else getattr(leaf, "sharding", None)


def _trace(f: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> core.Jaxpr:
    """Arrays are traced. Numbers, strings and the like reach `f` as they are."""
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = {nth: _native_order(leaf) for nth, leaf in enumerate(leaves) if _is_array(leaf)}

    def call(traced: dict[int, Any]) -> Any:
        args, kwargs = jax.tree.unflatten(tree, (dict(enumerate(leaves)) | traced).values())
        return [leaf for leaf in jax.tree.leaves(f(*args, **kwargs)) if _is_array(leaf)]

    return _compat.live_jaxpr(jax.make_jaxpr(call)(arrays))


def _is_array(leaf: Any) -> bool:
    is_numpy = isinstance(leaf, np.ndarray) and leaf.ndim > 0
    return is_numpy or isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


def _native_order(leaf: Any) -> Any:
    return np.asarray(leaf, leaf.dtype.newbyteorder("=")) if isinstance(leaf, np.ndarray) else leaf


def _plans(jaxpr: core.Jaxpr, device_of: rerouting.DeviceOf) -> Iterator[Plan]:
    accelerated = rerouting.plan_tagged_products(jaxpr, device_of)
    for nth, equation in enumerate(jaxpr.eqns):
        if product := accelerated.get(nth):
            yield _plan(rerouting.types(product.formula), product.choice)
        elif equation.primitive is gemm_p:
            bound = equation.params["formula"].with_values(equation.invars)
            formula = rerouting.types(bound)
            if formula.is_product or formula.is_geam:
                yield _plan(formula, choose(formula, device_of(equation, bound)))
        elif equation.primitive is pair_p:
            yield from _plans_of_pair(equation, device_of)
        for inner in _compat.inner_jaxprs(equation):
            yield from _plans(inner, device_of)


def _plans_of_pair(equation: core.JaxprEqn, device_of: rerouting.DeviceOf) -> Iterator[Plan]:
    bound = pair.with_values(equation.params["formulas"], equation.invars)
    formulas = [*map(rerouting.types, bound)]
    if not equation.params["added"] and choose_pair(formulas, device_of(equation, bound[0])):
        reason = "both gradients share one launch, which reads the cotangent once"
        for formula in formulas:
            yield _plan(formula, Choice("kernel", reason, ()))
    else:
        apart = jax.make_jaxpr(functools.partial(pair.take_apart, **equation.params))
        yield from _plans(apart(*(each.aval for each in equation.invars)).jaxpr, device_of)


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
