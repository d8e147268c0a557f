"""The least time that a region's equations would take without it."""

import statistics
from collections.abc import Collection, Iterable

from jax import lax

from jax_sbgemm._ir import Processor
from jax_sbgemm._jaxprs import baseline
from jax_sbgemm._jaxprs.baseline import least
from jax_sbgemm._jaxprs.baseline.fusion import is_apart
from jax_sbgemm._jaxprs.dataflow import count_bytes
from jax_sbgemm._kernels.calibration import USUAL_STEPS, overheads
from jax_sbgemm._regions.form.graph import Graph
from jax_sbgemm._regions.ops import is_heavy


def library_calls(graph: Graph, positions: Iterable[int] | None = None) -> list[int]:
    """Lists the products of matrices, solves, loops and branches among those that regions take."""

    def is_call(nth: int) -> bool:
        operation, equation = graph.operation(nth), graph.equations[nth]
        if not operation or not is_heavy(operation.kind) or graph.is_constant(nth):
            return False
        if operation.kind == "for" and not baseline.count_launched_steps(equation):
            return any(map(library_calls, graph.blocks(nth)))
        return is_apart(equation)

    return [*filter(is_call, graph.positions if positions is None else positions)]


def least_seconds(
    graph: Graph,
    positions: Collection[int],
    processor: Processor,
    with_fused: bool,
    is_step: bool = False,
) -> float:
    """Prices the library calls, and `with_fused` the work around them too.

    A branch counts as its briefest case. In a loop's step, it counts as their mean.
    """
    _, wait, fastest_step, _, cache_bytes, cache_speedup = overheads(processor)
    total = least.fused_seconds(graph, positions, processor) if with_fused else 0
    sorts = [x for x in positions if with_fused and graph.equations[x].primitive.name == "sort"]
    for nth in library_calls(graph, positions) + sorts:
        blocks = graph.blocks(nth)
        if not blocks:
            total += least.seconds_apart(graph, nth, processor)
        elif (equation := graph.equations[nth]).primitive is lax.cond_p:
            cases = [least_seconds(x, x.positions, processor, with_fused, is_step) for x in blocks]
            total += wait + (statistics.fmean(cases) if is_step else min(cases))
        elif equation.primitive is lax.while_p:
            step = sum(least_seconds(x, x.positions, processor, True, is_step=True) for x in blocks)
            is_cached = sum(map(count_bytes, equation.invars)) < cache_bytes
            total += USUAL_STEPS * (wait + step / (cache_speedup if is_cached else 1))
        elif library_calls(body := blocks[0]):
            step = least_seconds(body, body.positions, processor, with_fused, is_step=True)
            total += equation.params["length"] * max(step, fastest_step)
        else:
            # What a step reads may still be in the cache.
            step = least_seconds(body, body.positions, processor, with_fused=True) / cache_speedup
            total += baseline.count_launched_steps(equation) * max(step, fastest_step)
    return total
