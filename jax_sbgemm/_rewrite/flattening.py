"""Inlines the calls that only wrap a jaxpr, as XLA will, so that a product sees its neighbours."""

import weakref
from collections.abc import Iterator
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
        _flattened[jaxpr] = None if is_flat else _Inliner().inline(jaxpr)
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


class _Inliner:
    def __init__(self) -> None:
        self._results_of_calls: dict[core.Var, Any] = {}

    def inline(self, jaxpr: core.Jaxpr) -> core.Jaxpr:
        equations = [each for equation in jaxpr.eqns for each in self._expand(equation)]
        outvars = _substituted(jaxpr.outvars, self._results_of_calls)
        return jaxpr.replace(eqns=equations, outvars=outvars)

    def _expand(self, call: core.JaxprEqn) -> Iterator[core.JaxprEqn]:
        arguments = _substituted(call.invars, self._results_of_calls)
        if not (called := inlined_body(call)):
            yield call.replace(invars=arguments)
            return
        body = flatten(called)
        # A body may be inlined many times, so each copy gets variables of its own.
        renamed: dict[core.Var, Any] = dict(zip(body.invars, arguments, strict=True))
        for equation in body.eqns:
            invars = _substituted(equation.invars, renamed)
            renamed |= {each: core.Var(each.aval) for each in equation.outvars}
            names = call.source_info.name_stack + equation.source_info.name_stack
            yield equation.replace(
                invars=invars,
                outvars=_substituted(equation.outvars, renamed),
                source_info=equation.source_info.replace(name_stack=names),
            )
        results = _substituted(body.outvars, renamed)
        self._results_of_calls.update(zip(call.outvars, results, strict=True))


def _substituted(atoms: Any, replacements: dict[core.Var, Any]) -> list[Any]:
    return [replacements.get(each, each) if isinstance(each, core.Var) else each for each in atoms]
