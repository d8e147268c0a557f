"""The time and the memory of a jaxpr with its regions, by which its rewrites are compared."""

import itertools

from jax import lax
from jax.extend import core

from jax_sbgemm._compat import jaxprs
from jax_sbgemm._ir import Processor
from jax_sbgemm._jaxprs import baseline
from jax_sbgemm._jaxprs.baseline.fusion import is_apart
from jax_sbgemm._jaxprs.dataflow import Dataflow, count_bytes, variables
from jax_sbgemm._kernels.calibration import overheads
from jax_sbgemm._regions.primitive import region_p

# On an H100, the fused work around scans of small matrices takes 2.4 to 7 times its floor.
_FUSED_OVER_FLOOR = 2.5


def saved_traffic(old: core.Jaxpr, new: core.Jaxpr, processor: Processor) -> float:
    """Returns the time saved in XLA's kernels and in reading scans' operands, before regions."""

    def traffic(jaxpr: core.Jaxpr) -> float:
        arrays = (x for each in jaxpr.eqns if each.primitive is lax.scan_p for x in each.invars)
        fused = sum(cost.seconds for cost in baseline.costs(jaxpr, processor))
        return _FUSED_OVER_FLOOR * fused + sum(map(count_bytes, arrays)) / processor.bandwidth

    return traffic(old) - traffic(new)


def region_seconds(jaxpr: core.Jaxpr, processor: Processor) -> float:
    calls = (each.params for each in jaxpr.eqns if each.primitive is region_p)
    return sum(each["plan"].seconds(each["problems"], processor) for each in calls)


def seconds(jaxpr: core.Jaxpr, processor: Processor) -> float:
    """Leaves out what is within calls and while loops, which no rewrite changes."""
    total = region_seconds(jaxpr, processor)
    for equation, cost in zip(jaxpr.eqns, baseline.costs(jaxpr, processor), strict=True):
        if equation.primitive is lax.scan_p:
            step = baseline.total(jaxprs.body(equation).jaxpr, processor).seconds
            total += baseline.count_steps(equation) * max(step, overheads(processor).fastest_step)
        elif equation.primitive is not region_p:
            total += cost.seconds * (1 if is_apart(equation) else _FUSED_OVER_FLOOR)
    return total


def peak_bytes(jaxpr: core.Jaxpr) -> int:
    """Counts the arrays that go into or come out of what XLA does not fuse, while they live."""
    dataflow, changes = Dataflow(jaxpr), [0] * (len(jaxpr.eqns) + 2)
    apart = (x for x in jaxpr.eqns if x.primitive is region_p or is_apart(x))
    stored = {*variables(x for each in apart for x in (*each.invars, *each.outvars))}
    for each in stored.union(variables(jaxpr.outvars)).intersection(dataflow.defined_at):
        first = dataflow.defined_at[each]
        changes[first] += count_bytes(each)
        changes[max(dataflow.used_at[each], default=first) + 1] -= count_bytes(each)
    return max(itertools.accumulate(changes))
