"""Partitions a jaxpr: takes the regions that pay, one after another."""

from typing import Any, NamedTuple

from jax.extend import core

from jax_sbgemm._compat import tags
from jax_sbgemm._ir import Device, Gpu
from jax_sbgemm._jaxprs import faults
from jax_sbgemm._jaxprs.baseline.fusion import is_apart
from jax_sbgemm._jaxprs.baseline.kernels import ends_kernel
from jax_sbgemm._jaxprs.dataflow import Place, without_dead_equations
from jax_sbgemm._kernels.calibration import SLOWEST_SCAN_STEP
from jax_sbgemm._regions.form import alternative, opening, starts
from jax_sbgemm._regions.form.choice import Found, Search, choose
from jax_sbgemm._regions.form.graph import Graph
from jax_sbgemm._regions.form.growth import Growth
from jax_sbgemm._regions.ops import PRIMITIVES, is_factorization
from jax_sbgemm._regions.primitive import Storage, region_p
from jax_sbgemm._routes.kernel import OLDEST_CAPABILITY

UNPAID = "no region that holds it fits and is estimated to be faster"


class Partition(NamedTuple):
    jaxpr: core.Jaxpr  # The very same as was given, if nothing changes.
    regions: dict[int, Found]  # By the `id` of each call's parameters.
    refusals: dict[core.Var, str]  # By a start's first result: why it is in no region.


def usable_gpu(device: Device) -> Gpu | None:
    """Returns the device's GPU if regions can run on it."""
    gpu, is_lost = device.gpu, "kernel" in dict(device.unavailable)
    is_usable = device.platform == "cuda" and not is_lost
    return gpu if gpu and is_usable and gpu.capability >= OLDEST_CAPABILITY else None


def may_have_regions(jaxpr: core.Jaxpr) -> bool:
    """Says quickly, and without a GPU, whether a search could find any."""

    def may_start_one(equation: Any) -> bool:
        is_taken = equation.primitive.name in (*PRIMITIVES, "scan", "while", "cond")
        return is_taken and ends_kernel(equation)

    equations = opening.flatten_for_kernel(jaxpr).eqns
    return any(may_start_one(each) for each in equations if tags.allows_regions(each))


def with_regions(jaxpr: core.Jaxpr, place: Place, search: Search) -> Partition:
    gpu = search.gpu
    flat = opening.simplified(jaxpr)
    graph, found, refusals = Graph(flat), dict[int, Found](), dict[core.Var, str]()
    if place is Place.LOOP and _waits_for_launches(graph, gpu):
        return Partition(jaxpr, {}, {})
    tried = set[int]()  # By `id`. Growing from these again would only find the same.
    for start in [flat.eqns[nth] for nth in starts.in_order(graph)]:
        if (nth := graph.position(start)) is None or (id(start) in tried and not is_apart(start)):
            continue
        with faults.costing_a_region():
            growths = [Growth.of(graph, nth, each) for each in starts.batches(graph, nth)]
            chosen = filter(None, (choose(graph, each, search) for each in growths))
            best = max(chosen, key=lambda x: x.saved_seconds, default=None)
            if best and best.plan.stub not in search.broken:
                graph.merge(best.members, call := _call(best, start, gpu))
                found[id(call.params)] = best
            else:
                tried.update(id(x.equation) for each in growths for x in each.members().values())
                obstacles = (each.obstacles.get(nth) for each in growths)
                refusals[start.outvars[0]] = next(obstacles, "its arrays are too large") or UNPAID
    rewritten = without_dead_equations(flat.replace(eqns=graph.equations)) if found else jaxpr
    return Partition(rewritten, found, refusals)


def _waits_for_launches(step: Graph, gpu: Gpu) -> bool:
    """A loop with such a step can get slower from any change to it."""
    calls = (step.equations[nth].primitive.name for nth in alternative.library_calls(step))
    seconds = alternative.least_seconds(step, step.positions, gpu, with_fused=True)
    return seconds < SLOWEST_SCAN_STEP and not any(map(is_factorization, calls))


def _call(found: Found, start: Any, gpu: Gpu) -> core.JaxprEqn:
    _, operands, results, placements = found.description
    params = {"plan": found.plan, "problems": found.problems, "gpu": gpu, "placements": placements}
    params["avals"] = tuple(each.aval for each in results)
    params["storage"] = Storage()
    return start.replace(primitive=region_p, invars=operands, outvars=results, params=params)
