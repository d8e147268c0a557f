"""Runs a function's region on the scalar IR's evaluator, with no compiler."""

import jax
import numpy as np
from region_forcing import forced

import jax_sbgemm as sb
from jax_sbgemm._ir.device import KNOWN_GPUS
from jax_sbgemm._regions.lower.blocks import lower
from jax_sbgemm._regions.lower.team import Style
from jax_sbgemm._regions.primitive import region_p
from jax_sbgemm._regions.scalar.checks import verify
from jax_sbgemm._regions.scalar.evaluator import evaluate
from jax_sbgemm._rewrite.pipeline import plan_for


def rewritten(f, *arguments):
    """The closed jaxpr, with regions wherever there can be some."""
    closed = jax.make_jaxpr(sb.accelerate(f))(*arguments)
    with forced(64, len(arguments[0])):
        jaxpr = plan_for(KNOWN_GPUS["sm_90"], closed.jaxpr).jaxpr
    return jaxpr, closed.consts


def evaluated(f, *arguments, lanes, compact=False):
    """Returns f's flat results, and the kinds of op that the evaluator ran. JAX runs the rest."""
    (jaxpr, constants), kinds = rewritten(f, *arguments), set()
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(atom):
        return atom.val if isinstance(atom, jax.extend.core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        operands, params = [*map(read, equation.invars)], equation.params
        if equation.primitive is region_p:
            region = params["plan"].region
            kinds.update(op.kind for op in region.body.walk())
            verify(program := lower(region, lanes, Style(np.inf if lanes == 1 else 32, compact, 8)))
            flat = _run(region, program, params["problems"], operands)
            results = [x.reshape(y.shape) for x, y in zip(flat, params["avals"], strict=True)]
        else:
            results = equation.primitive.bind(*operands, **params)
            results = results if equation.primitive.multiple_results else [results]
        values.update(zip(equation.outvars, results, strict=True))
    return [np.asarray(read(each)) for each in jaxpr.outvars], kinds


def _run(region, program, problems, operands):
    flat, count = [*map(np.ravel, operands)], len(region.inputs)
    inputs = [x[_places(access, problems)] for x, access in zip(flat, region.inputs, strict=False)]
    results = iter(evaluate(program, problems, inputs, flat[count:]))
    outputs, sums = ([next(results) for _ in each] for each in (region.outputs, region.sums))
    for access, result in zip(region.outputs, outputs, strict=True):
        if access.target is None:
            at = _places(access, problems)
            target = np.zeros(at.max() + 1, result.dtype)
            target[at] = result
        else:
            starts, target = next(results).ravel(), flat[region.aliases[access.target][0]].copy()
            runs = result.reshape(starts.size, -1)[starts >= 0]
            np.add.at(target, starts[starts >= 0, None] + np.arange(runs.shape[1]), runs)
        yield target
    yield from (terms.sum((0, 1), terms.dtype) for terms in sums)


def _places(access, problems):
    """Of a flat array's elements, by slice, problem and element."""
    problem, element = np.indices((problems, access.size))
    if access.strides:
        parts = (problem, access.strides.problem), (element, access.strides.element)
        digits = (n // x.unit % x.extent * x.stride for n, own in parts for x in own)
        at = sum(digits, np.full_like(problem, access.strides.start))
    else:
        at = element if access.is_shared else problem * access.size + element
    return np.arange(access.slices)[:, None, None] * (access.total or at.size) + at
