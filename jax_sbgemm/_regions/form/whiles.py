"""Rearranges the while loops that are no regions as they stand.

Some become one, once uncoupling.py has rewritten them. In the others, the test moves to the end of
the step, where a region can take it in. The host waits for the test in every step, so each launch
counts. Under `vmap`, JAX would also work out the flags twice a step.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jax_sbgemm._compat import jaxprs, spmd
from jax_sbgemm._jaxprs import faults
from jax_sbgemm._jaxprs.dataflow import Dataflow, Place, count_bytes, without_dead_equations
from jax_sbgemm._jaxprs.flattening import Opened, append_copy, append_traced
from jax_sbgemm._kernels.calibration import overheads
from jax_sbgemm._regions import ops
from jax_sbgemm._regions.form import opening, starts, uncoupling
from jax_sbgemm._regions.form.choice import Search, choose
from jax_sbgemm._regions.form.graph import Graph
from jax_sbgemm._regions.form.growth import Growth
from jax_sbgemm._regions.form.loops import jaxpr_of, like, live_carry, while_loop
from jax_sbgemm._regions.form.proofs.stopping import Loop


def rearrange(graph: Graph, place: Place, search: Search) -> core.Jaxpr | None:
    """Rewrites the loops that then are regions, or have them. Returns None if there are none."""
    flat, replacements = graph.jaxpr, {}
    for nth in (x for x in graph.positions if jaxprs.is_plain_while(flat.eqns[x])):
        with faults.costing_a_region():
            if not _is_region(graph, nth, search):
                own = _uncoupled(graph, nth, search)
                replacements[nth] = own or _with_test_in_step(graph, nth, place, search)
    if not any(replacements.values()):
        return None
    equations = (replacements.get(nth) or [each] for nth, each in enumerate(flat.eqns))
    return flat.replace(eqns=[x for each in equations for x in each])


def _is_region(graph: Graph, nth: int, search: Search) -> bool:
    batches = starts.batches(graph, nth) if graph.operation(nth) else []
    chosen = (
        choose(graph, Growth.of(graph, nth, each, not search.is_split), search) for each in batches
    )
    return any(each and each.plan.stub not in search.broken for each in chosen)


def _uncoupled(graph: Graph, nth: int, search: Search) -> list[Any] | None:
    equation, flat = graph.equations[nth], graph.jaxpr
    if graph.operation(nth) or not ops.is_ordinary(equation, equation.outvars):
        return None
    if not (loop := Loop.of(equation, graph)).is_reduced:
        return None
    if own := uncoupling.with_own_counts(loop, graph):
        trial = Graph(flat.replace(eqns=[*flat.eqns[:nth], *own, *flat.eqns[nth + 1 :]]))
        at = next(x for x, each in enumerate(own, nth) if each.primitive is lax.while_p)
        if _is_region(trial, at, search):
            return own
    if not (outer := uncoupling.in_phases(loop, graph)):
        return None
    found = search.in_loop(jaxprs.body(outer).jaxpr)
    kinds = (x.operation.kind for each in found for x in each.members.values())
    return [outer] if "while" in kinds else None


def _with_test_in_step(graph: Graph, nth: int, place: Place, search: Search) -> list[Any] | None:
    if search.is_split or not _waits_for_arrays(graph.equations[nth]):
        return None
    own, processor = _rotated(graph.equations[nth], graph), search.processor
    if not (found := search.in_loop(step := jaxprs.body(own[-1]).jaxpr)):
        return None
    seconds = sum(x.plan.seconds(x.problems, processor) for x in found)
    is_brief = (
        seconds + sum(map(count_bytes, step.invars)) / processor.bandwidth
        < overheads(processor).wait
    )
    # What a region could take always ends, and does nothing but give its results.
    if place is Place.LOOP and is_brief and all(map(ops.operation_of, step.eqns)):
        own[-1:] = _peeled(own[-1])
    return own


def _waits_for_arrays(loop: Any) -> bool:
    """If its test reads only scalars, XLA may count the steps, and then waits for none."""
    if not ops.is_ordinary(loop, loop.invars):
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

    firsts, finals = flags + initial, like(flags) + loop.outvars
    # XLA cannot drop a region's unused results.
    kept = live_carry(
        step, {0, *(nth for nth, each in enumerate(finals) if outside.consumers(each))}
    )
    firsts, finals, carry, results = (
        [each[nth] for nth in kept] for each in (firsts, finals, step.invars[count:], step.outvars)
    )
    step = jaxpr_of(step, step.invars[:count] + carry, step.eqns, results)
    test = jaxpr_of(step, step.invars, [], carry[:1])
    return [*before, while_loop(loop, test, step, constants + firsts, finals)]


def _peeled(rotated: Any) -> list[core.JaxprEqn]:
    """Runs the first step without waiting for the test, and keeps it only if the test held."""
    count, before = rotated.params["body_nconsts"], list[core.JaxprEqn]()
    old = rotated.invars[count:]
    new = append_copy(before, rotated, Opened(jaxprs.body(rotated).jaxpr, rotated.invars))
    carry = [append_traced(before, rotated, _where, old[0], *x) for x in zip(new, old, strict=True)]
    return [*before, rotated.replace(rotated.invars[:count] + carry)]


def _step(loop: Any, flags: Sequence[Any], tables: Sequence[Any]) -> core.Jaxpr:
    """Builds the body and then the test. Known constants become literals, for regions to fold."""
    arguments, old_flags, old = like(loop.invars[: len(tables)]), like(flags), like(loop.outvars)
    constants = [like([x])[0] if table else x for x, table in zip(arguments, tables, strict=True)]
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
    return opening.simplified(jaxpr_of(body, arguments + old_flags + old, equations, results))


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
