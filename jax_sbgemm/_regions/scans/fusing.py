"""Makes one scan of two, if the second takes the first's ys as it makes them.

A small batch's step mostly waits for memory, and now does so once.
"""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

from jax import lax
from jax.extend import core

from jax_sbgemm._jaxprs.dataflow import Dataflow, variables, without_dead_equations
from jax_sbgemm._regions.scans.editing import Equations, Scan, is_editable
from jax_sbgemm._regions.scans.legality import count_problems


def fuse_scans(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """Looks only at scans that follow one another, and fuses each at most once."""
    dataflow, equations = Dataflow(jaxpr), list[Any](jaxpr.eqns)
    positions, done = [x for x in dataflow.positions if is_editable(equations[x])], -1
    for first, last in itertools.pairwise(positions):
        if first > done and (fused := _fused(jaxpr.eqns[first : last + 1], dataflow)):
            equations[first : last + 1], done = [None, *fused], last  # As many as before.
    if done < 0:
        return jaxpr
    return without_dead_equations(jaxpr.replace(eqns=[*filter(None, equations)]))


def _fused(equations: Sequence[Any], dataflow: Dataflow) -> Equations | None:
    """Takes the two scans with all that lies between them, and returns what replaces that."""
    early, *between, late = equations
    if any(early.params[x] != late.params[x] for x in ("length", "reverse")):
        return None
    before, after, dependent = Equations(), Equations(), {*early.outvars}
    for each in between:
        is_dependent = not dependent.isdisjoint(variables(each.invars))
        (after if is_dependent else before).append(each)
        dependent.update(each.outvars if is_dependent else ())
    first, second = Scan.of(early), Scan.of(late)
    passed = {x: y for x, y in second.xs.items() if isinstance(y, core.Var) and y in first.ys}
    xs = {x: stack for x, stack in second.xs.items() if x not in passed}
    others = [*second.constants.values(), *(x.initial for x in second.carry), *xs.values()]
    if not passed or dependent.intersection(variables(others)) or any(x.effects for x in between):
        return None

    first.body += [first.copy(first.ys[y], x) for x, y in passed.items()]
    known = {_identity(stack, dataflow): x for x, stack in first.xs.items()}
    for x, stack in xs.items():
        if same := known.get(_identity(stack, dataflow)):
            first.body.append(first.copy(same, x))
        else:
            first.xs[x] = stack
    first.body += second.body
    first.carry += second.carry
    first.constants |= second.constants
    first.ys |= second.ys
    first.prune(lambda y: any(each is not late for each in dataflow.consumers(y)))
    scan = first.equation()
    is_legal = count_problems(scan) == count_problems(early) == count_problems(late) > 0
    return [*before, scan, *after] if is_legal else None


def _identity(stack: Any, dataflow: Dataflow) -> Hashable:
    """Under `vmap`, each scan has a transpose of its own of the same array."""
    producer = dataflow.producer(stack)
    if producer and producer.primitive is lax.transpose_p:
        return id(producer.invars[0]), tuple(producer.params["permutation"])
    return id(stack)
