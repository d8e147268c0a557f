"""Moves a `while_loop`'s test to the end of its body, where a region can take it in.

The host waits for the test in every step, so each launch counts. Under `vmap` the test has a flag
for each problem. JAX would work that out twice a step, and select the whole carry by it.
"""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jax_sbgemm._compat import jaxprs, spmd
from jax_sbgemm._jaxprs.dataflow import Dataflow, Place, count_bytes, without_dead_equations
from jax_sbgemm._jaxprs.flattening import Opened, append_copy, append_traced
from jax_sbgemm._kernels.calibration import HOST_WAIT
from jax_sbgemm._regions import ops
from jax_sbgemm._regions.form import opening
from jax_sbgemm._regions.form.choice import Search


def rearrange(jaxpr: core.Jaxpr, place: Place, search: Search) -> core.Jaxpr | None:
    """Rotates the loops whose steps then have regions. Returns None if there are none."""

    def seconds_of(body: core.Jaxpr) -> float | None:
        """Returns the time of its regions, and of reading its arguments once more."""
        if not (found := search.in_loop(body)):
            return None
        reading = sum(map(count_bytes, body.invars)) / search.gpu.bandwidth
        return reading + sum(x.plan.seconds(x.problems, search.gpu) for x in found)

    if search.is_split or not any(map(jaxprs.is_plain_while, opening.flatten(jaxpr).eqns)):
        return None
    flat, is_in_loop = opening.simplified(jaxpr), place is Place.LOOP
    dataflow, equations, is_changed = Dataflow(flat), list[core.JaxprEqn](), False
    for each in flat.eqns:
        own = _rotated(each, dataflow) if _waits_for_arrays(each) else None
        if own and (seconds := seconds_of(step := jaxprs.body(own[-1]).jaxpr)):
            # What a region could take always ends, and does nothing but give its results.
            if is_in_loop and seconds < HOST_WAIT and all(map(ops.operation_of, step.eqns)):
                own[-1:] = _peeled(own[-1])
            equations += own
            is_changed = True
        else:
            equations.append(each)
    return opening.simplified(flat.replace(eqns=equations)) if is_changed else None


def _waits_for_arrays(loop: Any) -> bool:
    """If its test reads only scalars, XLA may count the steps, and then waits for none."""
    if not jaxprs.is_plain_while(loop) or not ops.is_ordinary(loop, loop.invars):
        return False
    if not spmd.common_mesh([each.aval for each in loop.invars]).empty:
        return False
    test: Any = without_dead_equations(loop.params["cond_jaxpr"].jaxpr)
    read = [*test.outvars, *(atom for each in test.eqns for atom in each.invars)]
    return any(each.aval.size > 1 for each in read)


def _rotated(loop: Any, outside: Dataflow) -> list[core.JaxprEqn]:
    """Returns the first test and the loop, whose carry starts with the test's flags."""
    count, before = len(loop.invars) - len(loop.outvars), list[core.JaxprEqn]()
    constants, initial = loop.invars[:count], loop.invars[count:]
    flags = _append_test(before, loop, constants, initial)
    step = _step(loop, flags, [_table(each, outside) for each in constants])

    firsts, finals = flags + initial, _like(flags) + loop.outvars
    kept = _live(step, {0, *(nth for nth, each in enumerate(finals) if outside.consumers(each))})
    firsts, finals, carry, results = (
        [each[nth] for nth in kept] for each in (firsts, finals, step.invars[count:], step.outvars)
    )
    step = _jaxpr(step, step.invars[:count] + carry, step.eqns, results)
    test = _jaxpr(step, carry, [], carry[:1])
    closed = {"cond_jaxpr": core.ClosedJaxpr(test, []), "body_jaxpr": core.ClosedJaxpr(step, [])}
    params = {**closed, "cond_nconsts": 0, "body_nconsts": count}
    return [*before, loop.replace(constants + firsts, finals, params=params)]


def _peeled(rotated: Any) -> list[core.JaxprEqn]:
    """Runs the first step without waiting for the test, and keeps it only if the test held."""
    count, before = rotated.params["body_nconsts"], list[core.JaxprEqn]()
    old = rotated.invars[count:]
    new = append_copy(before, rotated, Opened(jaxprs.body(rotated).jaxpr, rotated.invars))
    carry = [append_traced(before, rotated, _where, old[0], *x) for x in zip(new, old, strict=True)]
    return [*before, rotated.replace(rotated.invars[:count] + carry)]


def _step(loop: Any, flags: Sequence[Any], tables: Sequence[Any]) -> core.Jaxpr:
    """Builds the body and then the test. Known constants become literals, for regions to fold."""
    arguments, old_flags, old = _like(loop.invars[: len(tables)]), _like(flags), _like(loop.outvars)
    constants = [_like([x])[0] if table else x for x, table in zip(arguments, tables, strict=True)]
    pairs = zip(constants, tables, strict=True)
    equations = [loop.replace([table], [x], lax.copy_p, {}) for x, table in pairs if table]
    body = jaxprs.body(loop).jaxpr
    new = append_copy(equations, loop, Opened(body, constants[loop.params["cond_nconsts"] :] + old))
    if len(flags) > 1:
        new = [
            append_traced(equations, loop, _where, old_flags[1], *x)
            for x in zip(new, old, strict=True)
        ]
    results = _append_test(equations, loop, constants, new) + new
    return opening.simplified(_jaxpr(body, arguments + old_flags + old, equations, results))


def _live(step: core.Jaxpr, wanted: Collection[int]) -> list[int]:
    """Lists the carry that `wanted` depends on. XLA cannot drop a region's unused results."""
    carry = step.invars[-len(step.outvars) :]
    while True:
        dataflow = Dataflow(_jaxpr(step, step.invars, step.eqns, [step.outvars[x] for x in wanted]))
        needed = {*wanted, *(nth for nth, each in enumerate(carry) if dataflow.consumers(each))}
        if len(needed) == len(wanted):
            return sorted(needed)
        wanted = needed


def _append_test(
    equations: list[core.JaxprEqn], loop: Any, constants: Sequence[Any], carry: Sequence[Any]
) -> list[Any]:
    """Returns whether the loop goes on. Under `vmap`, also whether each problem does."""
    arguments = [*constants[: loop.params["cond_nconsts"]], *carry]
    (flag,) = append_copy(equations, loop, Opened(loop.params["cond_jaxpr"].jaxpr, arguments))
    return [append_traced(equations, loop, jnp.any, flag), flag] if flag.aval.ndim else [flag]


def _where(flags: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    return lax.select(lax.broadcast_in_dim(flags, old.shape, range(flags.ndim)), new, old)


def _table(atom: Any, dataflow: Dataflow) -> core.Literal | None:
    """Returns the atom's value, if that is written in the program."""
    producer = dataflow.producer(atom)
    source = producer.invars[0] if producer and producer.primitive is lax.copy_p else atom
    return source if isinstance(source, core.Literal) else None


def _like(atoms: Sequence[Any]) -> list[core.Var]:
    return [core.Var(each.aval) for each in atoms]


def _jaxpr(source: core.Jaxpr, arguments: Any, equations: Any, results: Any) -> core.Jaxpr:
    names = source.debug_info.with_unknown_names()
    whole = source.replace(invars=arguments, eqns=equations, outvars=results, debug_info=names)
    return without_dead_equations(whole)
