"""Recomputes in one scan what an earlier one stacks for it, as a gradient's residuals.

The earlier one then stacks only its carry, from which a step's other values follow.
"""

import collections

from jax.extend import core

from jax_sbgemm._jaxprs.dataflow import Dataflow, count_bytes, variables
from jax_sbgemm._regions.scans.editing import Scan, is_editable, replaced
from jax_sbgemm._regions.scans.legality import count_problems


def recompute_stacks(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """Each scan is rewritten at most once, so no body grows by more than one other."""
    dataflow, new = Dataflow(jaxpr), dict[int, list[core.JaxprEqn]]()
    for late in filter(is_editable, reversed(jaxpr.eqns)):
        producers = {id(x): x for x in map(dataflow.producer, late.invars) if x and is_editable(x)}
        for early in producers.values():
            if id(late) in new or id(early) in new:
                continue
            first, second = Scan.of(early), Scan.of(late)
            if _recompute(first, second, dataflow):
                pair = {id(early): [first.equation()], id(late): [second.equation()]}
                new |= pair if all(count_problems(x) for (x,) in pair.values()) else {}
    return replaced(jaxpr, new)


def _recompute(first: Scan, second: Scan, dataflow: Dataflow) -> bool:
    """Edits both, and returns whether that saves enough.

    It recomputes all that the second reads. Values that belong together, as factors and their
    pivots do, must come from one computation.
    """
    again = Scan.of(first.source)
    read = {x: y for x, y in second.xs.items() if isinstance(y, core.Var) and y in first.ys}
    needed = again.needed([again.ys[y] for y in read.values()], across_steps=False)
    uses = collections.Counter(read.values())
    freed = {y for y, count in uses.items() if len(dataflow.consumers(y)) == count}
    added = {x: stack for x, stack in again.xs.items() if x in needed}
    for own, copy in zip(first.carry, again.carry, strict=True):
        if copy.old in needed:
            added[copy.old] = first.stack(own.old)
    more = {*variables(added.values())}.difference(variables(second.xs.values()))
    freed.difference_update(variables(added.values()))
    if sum(map(count_bytes, freed)) <= sum(map(count_bytes, more)):
        return False
    second.body[:0] = [*again.body, *(second.copy(again.ys[y], x) for x, y in read.items())]
    second.constants |= {x: outer for x, outer in again.constants.items() if x in needed}
    second.xs = {x: stack for x, stack in second.xs.items() if x not in read} | added
    first.prune(lambda y: y in more or (y not in freed and dataflow.consumers(y)))
    return True
