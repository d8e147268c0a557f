"""Lets our calls in a loop write straight into its stacked outputs, and regions into its carry.

A result otherwise gets a buffer of its own, and XLA copies it from there: see _routes/aliasing.py.
Nothing within a scan can read its stacked outputs, so they are safe.
"""

from collections.abc import Callable, Sequence
from typing import Any

from jax import lax
from jax.extend import core
from jax.extend.core.primitives import jit_p

from jax_sbgemm._compat import jaxprs
from jax_sbgemm._jaxprs import views
from jax_sbgemm._jaxprs.dataflow import Dataflow, Place, variables
from jax_sbgemm._primitive import gemm_p, stacked_gemm_p
from jax_sbgemm._regions.primitive import region_p

# Turns a jaxpr's dots into products of ours.
Reroute = Callable[[core.Jaxpr, Place], core.Jaxpr]


def rewrite_loops(jaxpr: core.Jaxpr, reroute: Reroute) -> core.Jaxpr:
    """Reroutes each loop's body here, where it is known to be one, and marks our calls in it."""
    rewritten = {}
    for loop in (each for each in jaxpr.eqns if each.primitive in (lax.while_p, lax.scan_p)):
        body = reroute(jaxprs.body(loop).jaxpr, Place.LOOP)
        stacked = _are_stacked(loop.outvars, body.outvars)
        count = len(body.invars)
        # A while's condition has operands too, which come first.
        end = count - sum(_are_stacked(loop.invars[len(loop.invars) - count :], body.invars))
        carry = body.invars[end - stacked.count(False) : end]
        body = _carried_in_place(body, dict(zip(carry, body.outvars, strict=False)))
        if any(stacked) and _loops(**loop.params):
            body = _marked(body, stacked, reroute)
        rewritten[id(loop)] = _with_body(loop, body)
    return _replaced(jaxpr, rewritten) if rewritten else jaxpr


def _loops(length: Any, unroll: int, **_: Any) -> bool:
    """XLA does away with a loop of one step, and JAX concatenates the steps that it unrolls."""
    return isinstance(length, int) and length > 1 and unroll == 1


def _are_stacked(outer: Sequence[Any], inner: Sequence[Any]) -> list[bool]:
    """A token has no shape."""
    ranks = ([len(getattr(x.aval, "shape", ())) for x in each] for each in (outer, inner))
    return [x > y for x, y in zip(*ranks, strict=True)]


def _carried_in_place(body: core.Jaxpr, next_of: dict[core.Var, Any]) -> core.Jaxpr:
    """A block loads its problems before it stores any, and no other block reads them.

    Only regions may read such a carry, as any other consumer might be a view of its buffer.
    """
    dataflow, marked = Dataflow(body), {}
    for call in (each for each in body.eqns if each.primitive is region_p):
        region, aliases = call.params["plan"].region, {}
        results = {x: nth for nth, x in enumerate(call.outvars[: -len(region.sums) or None])}
        for nth, old in enumerate(call.invars):
            if not isinstance(old, core.Var):
                continue
            consumers, new = dataflow.consumers(old), next_of.get(old)
            are_regions = all(each and each.primitive is region_p for each in consumers)
            is_last = consumers[-1] is call and call.invars.count(old) == 1
            if are_regions and is_last and isinstance(new, core.Var) and new in results:
                accesses = region.operands[nth], region.results[results[new]]
                if not any(access.strides or access.total or access.steps for access in accesses):
                    aliases[nth] = results.pop(new)
        marked[id(call)] = _with_storage(call, aliases=tuple(aliases.items()))
    return _replaced(body, marked)


def _with_storage(call: core.JaxprEqn, **fields: Any) -> core.JaxprEqn:
    return call.replace(params=call.params | {"storage": call.params["storage"]._replace(**fields)})


def _marked(body: core.Jaxpr, stacked: Sequence[bool], reroute: Reroute) -> core.Jaxpr:
    """`stacked` says which results of a scan's body, or of a jit in one, go only into a stack."""
    if not any(stacked):
        return body
    dataflow = Dataflow(body)
    ends = variables(each for each, it_is in zip(body.outvars, stacked, strict=True) if it_is)
    bound = {each for each in ends if len(dataflow.consumers(each)) == 1}

    marked = {}
    for equation in reversed(body.eqns):
        flags = [each in bound for each in equation.outvars]
        if equation.primitive is jit_p and any(flags):
            inner = reroute(jaxprs.body(equation).jaxpr, Place.CALL)
            if (with_marks := _marked(inner, flags, reroute)) is not inner:
                marked[id(equation)] = _with_body(equation, with_marks)
        elif equation.primitive is gemm_p and all(flags):
            marked[id(equation)] = equation.replace(primitive=stacked_gemm_p)
        elif equation.primitive is region_p and any(flags):
            results = tuple(nth for nth, it_is in enumerate(flags) if it_is)
            marked[id(equation)] = _with_storage(equation, stacked=results)
        elif equation.primitive.name in views.RESHAPES and all(flags):
            bound.update(
                each for each in variables(equation.invars) if dataflow.only_consumer(each)
            )
    return _replaced(body, marked)


def _with_body(call: core.JaxprEqn, body: core.Jaxpr) -> core.JaxprEqn:
    closed = jaxprs.body(call)
    is_same = body is closed.jaxpr
    return call if is_same else jaxprs.with_body(call, core.ClosedJaxpr(body, closed.consts))


def _replaced(jaxpr: core.Jaxpr, replacements: dict[int, core.JaxprEqn]) -> core.Jaxpr:
    """The very same jaxpr if nothing changes, so that JAX's caches still know it."""
    equations = [replacements.get(id(each), each) for each in jaxpr.eqns]
    is_same = all(new is old for new, old in zip(equations, jaxpr.eqns, strict=True))
    return jaxpr if is_same else jaxpr.replace(eqns=equations)
