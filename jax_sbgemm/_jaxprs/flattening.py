"""Inlines the calls that only wrap a jaxpr, as XLA will, so that a product sees its neighbours."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend import core

from jax_sbgemm._compat import jaxprs, platforms, sources, tags
from jax_sbgemm._primitive import gemm_p

# Nested calls can hold exponentially many equations, so a longer body stays a call.
_LONGEST_BODY = 2000


class Opened(NamedTuple):
    """What can take an equation's place."""

    body: core.Jaxpr
    arguments: Sequence[Any]
    constants: Sequence[Any] = ()


class Flattener:
    def __init__(self, open_equation: Callable[[core.JaxprEqn], Opened | None]) -> None:
        self._open = open_equation
        # None stands for the jaxpr itself, which as a value would keep its own entry alive.
        self._by_platform = defaultdict[str, Any](weakref.WeakKeyDictionary)

    def flatten(self, jaxpr: core.Jaxpr) -> core.Jaxpr:
        """With its calls inlined, to any depth."""
        if jaxpr not in (flattened := self._by_platform[platforms.planned()]):
            bodies = [*map(self.inlined, jaxpr.eqns)]
            flattened[jaxpr] = self._inline(jaxpr, bodies) if any(bodies) else None
        return flattened[jaxpr] or jaxpr

    def inlined(self, equation: core.JaxprEqn) -> Opened | None:
        opened = self._open(equation)
        return opened if opened and len(self.flatten(opened.body).eqns) <= _LONGEST_BODY else None

    def _inline(self, jaxpr: core.Jaxpr, bodies: Sequence[Opened | None]) -> core.Jaxpr:
        equations, results_of_calls = list[core.JaxprEqn](), dict[core.Var, Any]()
        for call, opened in zip(jaxpr.eqns, bodies, strict=True):
            if not opened:
                equations.append(call.replace(invars=substituted(call.invars, results_of_calls)))
                continue
            arguments = substituted(opened.arguments, results_of_calls)
            flat = Opened(self.flatten(opened.body), arguments, opened.constants)
            results = append_copy(equations, call, flat)
            results_of_calls.update(zip(call.outvars, results, strict=True))
        return jaxpr.replace(eqns=equations, outvars=substituted(jaxpr.outvars, results_of_calls))


def append_copy(equations: list[core.JaxprEqn], call: core.JaxprEqn, opened: Opened) -> list[Any]:
    """Returns its results. A body may be inlined many times, so each copy has its own variables."""
    body = opened.body
    renamed: dict[core.Var, Any] = dict(zip(body.invars, opened.arguments, strict=True))
    for variable, value in zip(body.constvars, opened.constants, strict=True):
        renamed[variable] = core.Var(variable.aval)
        literal = core.Literal(value, variable.aval)
        equations.append(call.replace([literal], [renamed[variable]], lax.copy_p, {}))
    for inner in body.eqns:
        renamed |= {each: core.Var(each.aval) for each in inner.outvars}
        invars, outvars = substituted(inner.invars, renamed), [renamed[x] for x in inner.outvars]
        source = sources.inlined_source(inner, call)
        equations.append(inner.replace(invars=invars, outvars=outvars, source_info=source))
    return substituted(body.outvars, renamed)


def append_all(
    equations: list[core.JaxprEqn], source: core.JaxprEqn, f: Callable[..., Any], *atoms: Any
) -> list[Any]:
    """Appends the equations of `f(*atoms)`, in the context of `source`. Returns its results."""
    with source.ctx.manager, jax.enable_x64():
        closed = jaxprs.traced(f, *(each.aval for each in atoms))
    return append_copy(equations, source, Opened(closed.jaxpr, atoms, closed.consts))


def append_traced(
    equations: list[core.JaxprEqn], source: core.JaxprEqn, f: Callable[..., Any], *atoms: Any
) -> Any:
    """Like `append_all`, for a function with one result."""
    return append_all(equations, source, f, *atoms)[0]


def _open_call(equation: core.JaxprEqn) -> Opened | None:
    body = jaxprs.plain_body(equation) if tags.is_tagged(equation) else None
    return body and Opened(body, equation.invars)


_CALLS = Flattener(_open_call)
flatten = _CALLS.flatten


def inlined_body(equation: core.JaxprEqn) -> core.Jaxpr | None:
    """The jaxpr that `flatten` puts in an equation's place, if it does."""
    opened = _CALLS.inlined(equation)
    return opened.body if opened else None


def has_products(jaxpr: core.Jaxpr) -> bool:
    """Among its own equations and those that `flatten` would bring in."""
    bodies = (flatten(body) for body in map(inlined_body, jaxpr.eqns) if body)
    products = (lax.dot_general_p.name, gemm_p.name, sources.RAGGED_DOT)
    return any(each.primitive.name in products for own in (jaxpr, *bodies) for each in own.eqns)


def substituted(atoms: Any, replacements: dict[core.Var, Any]) -> list[Any]:
    return [replacements.get(each, each) if isinstance(each, core.Var) else each for each in atoms]
