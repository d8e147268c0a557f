"""Lets a product in a scan write straight into the scan's stacked output.

A product's result otherwise gets a buffer of its own, and XLA copies it from there: see
_routes/aliasing.py. Nothing within a scan can read its stacked outputs, so they are safe.
"""

from collections.abc import Callable, Sequence
from typing import Any

from jax import lax
from jax.extend import core
from jax.extend.core.primitives import jit_p

from jax_sbgemm._compat import jaxprs
from jax_sbgemm._primitive import gemm_p, stacked_gemm_p
from jax_sbgemm._rewrite.dataflow import Dataflow, variables
from jax_sbgemm._rewrite.planning import Place

# Turns a jaxpr's dots into products of ours.
Reroute = Callable[[core.Jaxpr, Place], core.Jaxpr]


def rewrite_loops(jaxpr: core.Jaxpr, reroute: Reroute) -> core.Jaxpr:
    """Reroutes each loop's body here, where it is known to be one, and marks a scan's products."""
    rewritten = {}
    for loop in (each for each in jaxpr.eqns if each.primitive is lax.while_p):
        rewritten[id(loop)] = _with_body(loop, reroute(jaxprs.body(loop).jaxpr, Place.LOOP))
    for scan in (each for each in jaxpr.eqns if each.primitive is lax.scan_p):
        body, loops = reroute(jaxprs.body(scan).jaxpr, Place.LOOP), _loops(**scan.params)
        pairs = zip(scan.outvars, body.outvars, strict=True)
        stacked = [loops and _rank(outer.aval) > _rank(inner.aval) for outer, inner in pairs]
        rewritten[id(scan)] = _with_body(scan, _marked(body, stacked, reroute))
    return _replaced(jaxpr, rewritten) if rewritten else jaxpr


def _loops(length: Any, unroll: int, **_: Any) -> bool:
    """XLA does away with a loop of one step, and JAX concatenates the steps that it unrolls."""
    return isinstance(length, int) and length > 1 and unroll == 1


def _rank(aval: Any) -> int:
    """A token has no shape."""
    return len(getattr(aval, "shape", ()))


def _marked(body: core.Jaxpr, stacked: Sequence[bool], reroute: Reroute) -> core.Jaxpr:
    """`stacked` says which results of a scan's body, or of a jit in one, go only into a stack."""
    if not any(stacked):
        return body
    dataflow = Dataflow(body)
    results = variables(each for each, it_is in zip(body.outvars, stacked, strict=True) if it_is)
    bound = {each for each in results if len(dataflow.readers(each)) == 1}

    marked = {}
    for equation in reversed(body.eqns):
        flags = [each in bound for each in equation.outvars]
        if equation.primitive is jit_p and any(flags):
            inner = reroute(jaxprs.body(equation).jaxpr, Place.CALL)
            if (with_marks := _marked(inner, flags, reroute)) is not inner:
                marked[id(equation)] = _with_body(equation, with_marks)
        elif equation.primitive is gemm_p and all(flags):
            marked[id(equation)] = equation.replace(primitive=stacked_gemm_p)
        elif equation.primitive in (lax.reshape_p, lax.squeeze_p) and all(flags):
            bound.update(each for each in variables(equation.invars) if dataflow.only_reader(each))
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
