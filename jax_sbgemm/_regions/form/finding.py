"""Partitions a jaxpr: takes the regions that pay, one after another."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend import core

from jax_sbgemm._compat import tags
from jax_sbgemm._ir import Device, Processor
from jax_sbgemm._jaxprs import faults, views
from jax_sbgemm._jaxprs.baseline.fusion import is_apart
from jax_sbgemm._jaxprs.baseline.kernels import ends_kernel
from jax_sbgemm._jaxprs.dataflow import Place, count_bytes, without_dead_equations
from jax_sbgemm._kernels.calibration import overheads
from jax_sbgemm._regions.form import alternative, opening, starts, whiles
from jax_sbgemm._regions.form.assembling import assemble
from jax_sbgemm._regions.form.choice import Found, Search, call_of, choose
from jax_sbgemm._regions.form.graph import Graph
from jax_sbgemm._regions.form.growth import Growth
from jax_sbgemm._regions.form.narrowing import narrow
from jax_sbgemm._regions.form.rolls import hoist_rolls
from jax_sbgemm._regions.ops import PRIMITIVES, is_factorization
from jax_sbgemm._regions.primitive import region_p
from jax_sbgemm._regions.scans import estimates
from jax_sbgemm._regions.scans.editing import is_editable
from jax_sbgemm._regions.scans.rewrites import STAGES, Stage
from jax_sbgemm._routes.kernel import OLDEST_CAPABILITY

UNPAID = "no region that holds it fits and is estimated to be faster"
# What a rewrite of the scans must save: as a share of the regions' time, and in seconds.
_UNCERTAINTY, _LEAST_SAVING = 0.05, 2e-5
_SMALL_BYTES = 1 << 16


class Partition(NamedTuple):
    jaxpr: core.Jaxpr  # The very same as was given, if nothing changes.
    regions: dict[int, Found]  # By the `id` of each call's parameters.
    refusals: dict[core.Var, str]  # By a start's first result: why it is in no region.


class _Trial(NamedTuple):
    """The search of a rewritten jaxpr. It ends at the first new product or loop that is refused."""

    is_new: Callable[[Any], bool]
    refusals: Mapping[core.Var, str]  # Those of the search before, which are not tried again.


def usable_processor(device: Device) -> Processor | None:
    """Returns the device's GPU or CPU if regions can run on it."""
    if "kernel" in dict(device.unavailable):
        return None
    gpu = device.gpu if device.platform == "cuda" else None
    return gpu if gpu and gpu.capability >= OLDEST_CAPABILITY else device.cpu


def may_have_regions(jaxpr: core.Jaxpr) -> bool:
    """Says quickly, and without a device, whether a search could find any."""

    def may_start_one(equation: Any) -> bool:
        is_taken = equation.primitive.name in (*PRIMITIVES, "scan", "while", "cond")
        return is_taken and ends_kernel(equation)

    equations = opening.flatten_for_kernel(jaxpr).eqns
    return any(may_start_one(each) for each in equations if tags.allows_regions(each))


def with_regions(jaxpr: core.Jaxpr, place: Place, search: Search) -> Partition:
    graph = Graph(opening.simplified(jaxpr))
    with faults.costing_a_region():
        if not search.is_split and (narrowed := narrow(graph.jaxpr)) is not graph.jaxpr:
            graph = Graph(opening.simplified(narrowed))
    if rearranged := whiles.rearrange(graph, place, search):
        graph = Graph(jaxpr := opening.simplified(rearranged))
    if place is Place.LOOP and _waits_for_launches(graph, search.processor):
        return Partition(jaxpr, {}, {})
    best = _partition(graph, search)
    stages: Sequence[Stage] = STAGES if any(map(is_editable, graph.jaxpr.eqns)) else ()
    with faults.costing_a_region():
        if not search.is_split:
            stages = (Stage([hoist_rolls]), *stages)
        best = _rewritten(graph.jaxpr, best, search, stages)
        if best.regions and not search.is_split:
            best = Partition(*assemble(best.jaxpr, best.regions, search), best.refusals)
    return best if best.regions else best._replace(jaxpr=jaxpr)


def _rewritten(
    flat: core.Jaxpr, best: Partition, search: Search, stages: Sequence[Stage]
) -> Partition:
    """Keeps each rewrite that saves time, costs no memory, and leaves XLA no part of a scan."""
    known = {id(each.params) for each in flat.eqns}

    def is_new_work(equation: Any) -> bool:
        return id(equation.params) not in known and _is_work(equation)

    processor, originals = search.processor, (flat, best.jaxpr)
    for alternatives, saves_only_traffic in stages:
        if not (rewritten := [new for each in alternatives if (new := each(flat)) is not flat]):
            continue
        if (seconds := estimates.seconds(best.jaxpr, processor)) < 2 * _LEAST_SAVING:
            break
        margin = max(_UNCERTAINTY * estimates.region_seconds(best.jaxpr, processor), _LEAST_SAVING)
        old, wanted = flat, seconds - margin
        for new in map(opening.simplified, rewritten):
            if (
                saves_only_traffic
                and seconds - estimates.saved_traffic(old, new, processor) > wanted
            ):
                continue
            partition = _partition(Graph(new), search, _Trial(is_new_work, best.refusals))
            if any(map(is_new_work, partition.jaxpr.eqns)):
                continue
            own = estimates.seconds(partition.jaxpr, processor)
            most_bytes = max(map(estimates.peak_bytes, originals))
            if own < wanted and estimates.peak_bytes(partition.jaxpr) <= most_bytes:
                flat, best, wanted = new, partition, own
    return best


def _is_work(equation: Any) -> bool:
    """Says whether XLA would do more for it than move data, or compute something small."""
    if equation.primitive.name in (region_p.name, *views.ALL, "split", "concatenate"):
        return False
    return is_apart(equation) or max(map(count_bytes, equation.outvars)) > _SMALL_BYTES


def _partition(graph: Graph, search: Search, trial: _Trial | None = None) -> Partition:
    flat, found, refusals = graph.jaxpr, dict[int, Found](), dict[core.Var, str]()
    # By `id` and number of problems. Growing from these again would only find the same.
    tried = set[tuple[int, int]]()
    waiting = [flat.eqns[nth] for nth in reversed(starts.in_order(graph))]
    while waiting:
        if (nth := graph.position(start := waiting.pop())) is None:
            continue
        if trial and not trial.is_new(start) and start.outvars[0] in trial.refusals:
            refusals[start.outvars[0]] = trial.refusals[start.outvars[0]]
            continue
        with faults.costing_a_region():
            batches, sizes = starts.batches(graph, nth), graph.sizes(nth)
            if batches and not is_apart(start):
                counts = (math.prod(sizes[x] for x in each) for each in batches)
                if not (
                    batches := [
                        x
                        for x, n in zip(batches, counts, strict=True)
                        if (id(start), n) not in tried
                    ]
                ):
                    continue
            growths = [Growth.of(graph, nth, each, not search.is_split) for each in batches]
            chosen = filter(None, (choose(graph, each, search) for each in growths))
            best = max(chosen, key=lambda x: x.saved_seconds, default=None)
            if best and best.plan.stub not in search.broken:
                # It may also write what a transpose of one of its stacks would.
                makers = (graph.defined_at[each] for each in best.description.results)
                graph.merge(
                    {*best.members, *makers}, call := call_of(best, start, search.processor)
                )
                found[id(call.params)] = best
                waiting.append(start)  # A nested region may have left it out.
            else:
                for each in growths:
                    tried.update(
                        (id(x.equation), math.prod(each.extents)) for x in each.members().values()
                    )
                obstacles = (each.obstacles.get(nth) for each in growths)
                refusals[start.outvars[0]] = next(obstacles, "its arrays are too large") or UNPAID
                if trial and is_apart(start) and trial.is_new(start):
                    break
    return Partition(without_dead_equations(flat.replace(eqns=graph.equations)), found, refusals)


def _waits_for_launches(step: Graph, processor: Processor) -> bool:
    """A loop with such a step can get slower from any change to it."""
    calls = (step.equations[nth].primitive.name for nth in alternative.library_calls(step))
    seconds = alternative.least_seconds(step, step.positions, processor, with_fused=True)
    return seconds < overheads(processor).slowest_step and not any(map(is_factorization, calls))
