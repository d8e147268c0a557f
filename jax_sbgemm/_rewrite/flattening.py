"""Inlines the calls that only wrap a jaxpr, as XLA will, so that a product sees its neighbours."""

import weakref
from typing import Any

from jax import lax
from jax.extend import core

from jax_sbgemm._compat import jaxprs, tags
from jax_sbgemm._primitive import gemm_p

# Nested calls can hold exponentially many equations, so a longer body stays a call.
_LONGEST_BODY = 2000

# None stands for the jaxpr itself, which as a value would keep its own entry alive.
_flattened: weakref.WeakKeyDictionary[core.Jaxpr, core.Jaxpr | None] = weakref.WeakKeyDictionary()


def flatten(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """With its tagged calls inlined, to any depth."""
    if jaxpr not in _flattened:
        is_flat = not any(map(inlined_body, jaxpr.eqns))
        _flattened[jaxpr] = None if is_flat else _inline(jaxpr)
    return _flattened[jaxpr] or jaxpr


def inlined_body(equation: core.JaxprEqn) -> core.Jaxpr | None:
    """The jaxpr that `flatten` puts in an equation's place, if it does."""
    body = jaxprs.plain_body(equation) if tags.is_tagged(equation) else None
    return body if body and len(flatten(body).eqns) <= _LONGEST_BODY else None


def has_products(jaxpr: core.Jaxpr) -> bool:
    """Among its own equations and those that `flatten` would bring in."""
    bodies = (flatten(body) for body in map(inlined_body, jaxpr.eqns) if body)
    products = (lax.dot_general_p, gemm_p)
    return any(each.primitive in products for own in (jaxpr, *bodies) for each in own.eqns)


def _inline(jaxpr: core.Jaxpr) -> core.Jaxpr:
    equations, results_of_calls = [], dict[core.Var, Any]()
    for call in jaxpr.eqns:
        arguments = _substituted(call.invars, results_of_calls)
        if not (called := inlined_body(call)):
            equations.append(call.replace(invars=arguments))
            continue
        body = flatten(called)
        # A body may be inlined many times, so each copy gets variables of its own.
        renamed: dict[core.Var, Any] = dict(zip(body.invars, arguments, strict=True))
        for equation in body.eqns:
            renamed |= {each: core.Var(each.aval) for each in equation.outvars}
            invars = _substituted(equation.invars, renamed)
            outvars = [renamed[each] for each in equation.outvars]
            names = call.source_info.name_stack + equation.source_info.name_stack
            source = equation.source_info.replace(name_stack=names)
            equations.append(equation.replace(invars=invars, outvars=outvars, source_info=source))
        results_of_calls.update(zip(call.outvars, _substituted(body.outvars, renamed), strict=True))
    return jaxpr.replace(eqns=equations, outvars=_substituted(jaxpr.outvars, results_of_calls))


def _substituted(atoms: Any, replacements: dict[core.Var, Any]) -> list[Any]:
    return [replacements.get(each, each) if isinstance(each, core.Var) else each for each in atoms]
