"""Rewrites the while loops whose problems are coupled only in ways that can be taken outside."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jax_sbgemm._jaxprs.dataflow import Dataflow
from jax_sbgemm._jaxprs.flattening import Opened, append_copy, append_traced
from jax_sbgemm._regions.form import control_flow
from jax_sbgemm._regions.form.loops import jaxpr_of, like, live_carry, while_loop
from jax_sbgemm._regions.form.proofs import stopping
from jax_sbgemm._regions.form.proofs.stopping import Loop


def with_own_counts(loop: Loop, outside: Dataflow) -> list[core.JaxprEqn] | None:
    """Has each problem count its steps. A shared counter then ends at the largest count."""
    equation, step = loop.equation, loop.step
    increments = {
        nth: increment
        for nth, each in enumerate(equation.outvars)
        if outside.used_at[each] and (increment := stopping.increment(loop, nth, outside))
    }
    if not increments:
        return None
    equations, in_step = list[core.JaxprEqn](), list(step.eqns)
    first_flags = append_copy(equations, equation, Opened(loop.test, equation.invars))[0]
    zeros = append_traced(equations, equation, lambda x: jnp.zeros_like(x, "int32"), first_flags)
    old, counts = like([zeros] * 2)
    flags = append_copy(in_step, equation, Opened(loop.test, step.invars))[0]
    new = append_traced(in_step, equation, lambda x, n: jnp.where(x, n + 1, n), flags, old)
    step = jaxpr_of(step, [*step.invars, old], in_step, [*step.outvars, new])
    results = [
        core.Var(x.aval) if nth in increments else x for nth, x in enumerate(equation.outvars)
    ]
    test = _reduced(loop, [loop.test], [zeros])
    equations.append(
        while_loop(equation, test, step, [*equation.invars, zeros], [*results, counts])
    )
    for nth, increment in increments.items():
        final = functools.partial(_advanced, increment=increment)
        end = append_traced(equations, equation, final, equation.invars[loop.carry[nth]], counts)
        equations.append(equation.replace([end], [equation.outvars[nth]], lax.copy_p, {}))
    return equations


def in_phases(loop: Loop, outside: Dataflow) -> core.JaxprEqn | None:
    """Returns an outer loop that looks at the whole batch, around an inner one that does not.

    The outer one makes the loop's first test. It also answers each `any` over the batch in the
    step, if that stays false once it is. A solver may so ask whether some problem is at its first
    step. The inner loop takes one step if an answer is yes, and else all the rest.
    """
    step, source = loop.step, loop.equation
    questions = [each for each in step.eqns if _is_any(each, loop.flags.aval.shape)]
    answers, count = [each.outvars[0] for each in questions], len(questions)
    asked = jaxpr_of(step, step.invars, step.eqns, [each.invars[0] for each in questions])
    if not stopping.stays_clear(loop, asked, outside):
        return None
    rest = [each for each in step.eqns if not any(each is x for x in questions)]
    step = jaxpr_of(step, [*answers, *step.invars], rest, step.outvars)
    test = jaxpr_of(step, [*like(answers), *loop.test.invars], loop.test.eqns, loop.test.outvars)
    answered = Loop(source.replace([*like(answers), *source.invars]), test, step, is_reduced=True)
    own = stopping.own_test(answered, outside, has_begun=True)
    if not own or (not questions and own.outvars[0] is loop.flags):
        return None
    if not control_flow.while_with(answered, own):
        return None
    own = jaxpr_of(own, own.invars[count:], own.eqns, own.outvars)

    # The outer loop carries only what is read, so that the inner one may leave the rest unfinished.
    wanted = {nth for nth, each in enumerate(source.outvars) if outside.used_at[each]}
    for each in own, asked, loop.test:
        used_at = Dataflow(each).used_at
        wanted |= {nth for nth, at in enumerate(loop.carry) if used_at[each.invars[at]]}
    kept = live_carry(step, wanted)
    places = [*range(loop.carry.start), *(loop.carry[nth] for nth in kept)]

    def narrowed(jaxpr: core.Jaxpr, results: Sequence[Any], extra: int = 0) -> core.Jaxpr:
        arguments = [*jaxpr.invars[:extra], *(jaxpr.invars[extra + nth] for nth in places)]
        return jaxpr_of(jaxpr, arguments, jaxpr.eqns, results)

    own, asked, given = (narrowed(each, each.outvars) for each in (own, asked, loop.test))
    step = narrowed(step, [step.outvars[nth] for nth in kept], count)
    operands, results = [source.invars[x] for x in places], [source.outvars[x] for x in kept]
    outer = _phase(loop, own, asked, step, like(operands))
    return while_loop(source, _reduced(loop, [own, given], []), outer, operands, results)


def _phase(
    loop: Loop, own: core.Jaxpr, asked: core.Jaxpr, step: core.Jaxpr, arguments: Sequence[core.Var]
) -> core.Jaxpr:
    """Builds the outer loop's step. `step` takes the answers, and then what the others take."""
    source, equations, in_test = loop.equation, list[core.JaxprEqn](), list[core.JaxprEqn]()
    flags = append_copy(equations, source, Opened(asked, arguments))
    answers = [append_traced(equations, source, jnp.any, each) for each in flags]
    yes, no = (core.Literal(x, jax.typeof(x).update(weak_type=False)) for x in (True, False))
    operands = [*answers, *arguments, yes]

    taken, count = like(operands), len(answers)
    flag, *limits = append_copy(in_test, source, Opened(own, taken[count:-1]))
    limits.append(append_traced(in_test, source, _may_go_on, taken[-1], *taken[:count]))
    test = jaxpr_of(step, taken, in_test, [append_traced(in_test, source, _any, flag, *limits)])
    inner = jaxpr_of(step, [*step.invars, *like([yes])], step.eqns, [*step.outvars, no])
    results = like(inner.outvars)
    equations.append(while_loop(source, test, inner, operands, results))
    return jaxpr_of(step, arguments, equations, results[:-1])


def _reduced(loop: Loop, tests: Sequence[core.Jaxpr], further: Sequence[Any]) -> core.Jaxpr:
    """Returns the scalar test that JAX takes: that all of these hold. It ignores `further`."""
    arguments, equations, held = like(tests[0].invars), list[core.JaxprEqn](), list[Any]()
    for each in tests:
        parts = append_copy(equations, loop.equation, Opened(each, arguments))
        held = [append_traced(equations, loop.equation, _any, *parts, *held)]
    return jaxpr_of(tests[0], [*arguments, *like(further)], equations, held)


def _any(flags: jax.Array, *limits: jax.Array) -> jax.Array:
    return functools.reduce(jnp.bitwise_and, limits, jnp.any(flags))


def _may_go_on(is_first: jax.Array, *answers: jax.Array) -> jax.Array:
    return is_first | ~functools.reduce(jnp.bitwise_or, answers, jnp.bool(False))


def _advanced(first: jax.Array, counts: jax.Array, increment: int) -> jax.Array:
    return first + counts.max().astype(first.dtype) * np.asarray(increment, first.dtype)


def _is_any(equation: Any, shape: Sequence[int]) -> bool:
    if equation.primitive is not lax.reduce_or_p or equation.outvars[0].aval.shape:
        return False
    return (equation.invars[0].aval.shape, equation.invars[0].aval.dtype) == (shape, bool)
