"""Builds while loops from their parts."""

from collections.abc import Collection, Sequence
from typing import Any

from jax.extend import core

from jax_sbgemm._compat import jaxprs
from jax_sbgemm._jaxprs.dataflow import Dataflow, without_dead_equations


def like(atoms: Sequence[Any]) -> list[core.Var]:
    return [core.Var(each.aval) for each in atoms]


def jaxpr_of(source: core.Jaxpr, arguments: Any, equations: Any, results: Any) -> core.Jaxpr:
    return without_dead_equations(jaxprs.rebuilt(source, arguments, equations, results))


def while_loop(
    source: Any, test: core.Jaxpr, step: core.Jaxpr, operands: Sequence[Any], results: Sequence[Any]
) -> core.JaxprEqn:
    """The test and the step both take all the operands. Each gets the constants that it reads."""
    count, constants, closed = len(operands) - len(results), [], []
    for jaxpr in test, step:
        dataflow = Dataflow(jaxpr)
        read = [nth for nth in range(count) if dataflow.used_at[jaxpr.invars[nth]]]
        arguments = [*(jaxpr.invars[nth] for nth in read), *jaxpr.invars[count:]]
        constants.append([operands[nth] for nth in read])
        closed.append(core.ClosedJaxpr(jaxpr_of(jaxpr, arguments, jaxpr.eqns, jaxpr.outvars), []))
    params: dict[str, Any] = {"cond_jaxpr": closed[0], "cond_nconsts": len(constants[0])}
    params |= {"body_jaxpr": closed[1], "body_nconsts": len(constants[1])}
    return source.replace([*constants[0], *constants[1], *operands[count:]], results, params=params)


def live_carry(step: core.Jaxpr, wanted: Collection[int]) -> list[int]:
    """Lists the carry that `wanted` depends on."""
    carry = step.invars[-len(step.outvars) :]
    while True:
        results = [step.outvars[nth] for nth in wanted]
        dataflow = Dataflow(jaxpr_of(step, step.invars, step.eqns, results))
        needed = {*wanted, *(nth for nth, each in enumerate(carry) if dataflow.consumers(each))}
        if len(needed) == len(wanted):
            return sorted(needed)
        wanted = needed
