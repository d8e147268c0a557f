"""The least time that equations take outside a region, where our routes may run their products."""

import math
from collections.abc import Collection
from typing import Any

from jax.extend import core

from jax_sbgemm._ir import Cpu, Processor
from jax_sbgemm._jaxprs import views
from jax_sbgemm._jaxprs.baseline import arithmetic_seconds, cost_apart, dot_cost, kernel_cost
from jax_sbgemm._jaxprs.baseline.fusion import is_apart
from jax_sbgemm._jaxprs.baseline.kernels import Kernel, fused_kernels, is_scatter
from jax_sbgemm._jaxprs.dataflow import Dataflow, count_bytes, variables
from jax_sbgemm._jaxprs.dots import formula_of, is_product, types
from jax_sbgemm._kernels import calibration
from jax_sbgemm._routes.estimates import floor_seconds
from jax_sbgemm._routes.xla import least_dot_seconds
from jax_sbgemm._routes.xla.dots import Fuses, fuses

_FOLDED = (*views.ALL, "conj", "neg")  # Into a product, from before it.


def seconds_apart(dataflow: Dataflow, nth: int, processor: Processor) -> float:
    """Prices an equation that XLA does not fuse, other than a loop."""
    equation = dataflow.equations[nth]
    sources = {
        x: views.source(x, dataflow, (*views.WHOLE, "rev")) for x in variables(equation.invars)
    }
    read = {id(source): min(count_bytes(x), count_bytes(source)) for x, source in sources.items()}
    if is_product(equation):
        moved = sum(read.values()) + _written_bytes(dataflow, equation)
        least = calibration.overheads(processor).launch + moved / processor.bandwidth
        if isinstance(processor, Cpu):
            return max(least, dot_cost(types(formula_of(equation)), processor).seconds)
        return least
    if equation.primitive.name not in calibration.STOCK_SOLVERS or isinstance(processor, Cpu):
        return cost_apart(equation, processor).seconds
    floor = (sum(read.values()) + sum(map(count_bytes, equation.outvars))) / processor.bandwidth
    is_batched = math.prod(equation.invars[0].aval.shape[:-2]) > 1
    return calibration.SOLVER_CALL + floor * calibration.SOLVER_TRAFFIC[is_batched]


def fused_seconds(dataflow: Dataflow, positions: Collection[int], processor: Processor) -> float:
    """Prices the fused kernels of some equations, less those that a neighbour might absorb."""

    def seconds(kernel: Kernel) -> float:
        own, root = kernel_cost(kernel, processor).seconds, dataflow.equations[kernel.root]
        # No call absorbs a reduction, a scatter or a concatenation.
        last = dataflow.producer(views.source(root.outvars[0], dataflow, _FOLDED))
        is_joined = last and last.primitive.name == "concatenate"
        if kernel.ends_at_reduction or is_scatter(root) or is_joined or isinstance(processor, Cpu):
            return own
        producers = (dataflow.defined_at.get(each, -1) for each in kernel.reads)
        if any(x in positions and _may_absorb(dataflow.equations[x]) for x in producers):
            return 0
        consumers = (
            dataflow.equations[x] for x in dataflow.consumers_of(kernel.root) if x in positions
        )
        if not (calls := [*filter(_may_absorb, consumers)]):
            return own
        products = [types(formula_of(each)) for each in calls if is_product(each)]
        if not products or views.source(root.outvars[0], dataflow, _FOLDED) in kernel.reads:
            return 0
        # Our kernel needs a factor written out. XLA's Triton product may compute it on the fly.
        fusing = (x for x in products if fuses(x) is Fuses.ELEMENTWISE)
        excess = (
            least_dot_seconds(x, processor, False) - floor_seconds(x, processor) for x in fusing
        )
        return min([kernel.nbytes / processor.bandwidth, *excess])

    fused = (dataflow.equations[x] for x in positions if not is_apart(dataflow.equations[x]))
    computing = sum(arithmetic_seconds(each, processor) for each in fused)
    return computing + sum(map(seconds, fused_kernels(dataflow, positions)))


def boundary_bytes(dataflow: Dataflow, positions: Collection[int]) -> int:
    """Counts the bytes that enter or leave some equations, where XLA would have fused them."""

    def is_fused(nth: int) -> bool:
        return nth < len(dataflow.equations) and not is_apart(dataflow.equations[nth])

    crossing = set[core.Var]()
    for nth in filter(is_fused, positions):
        equation = dataflow.equations[nth]
        for variable in variables(equation.invars):
            producer = dataflow.defined_at.get(variable, len(dataflow.equations))
            is_outside = producer not in positions and is_fused(producer)
            if is_outside and dataflow.equations[producer].primitive.name not in views.ALL:
                crossing.add(variable)
        for variable in equation.outvars:
            if any(is_fused(x) for x in dataflow.used_at[variable] if x not in positions):
                crossing.add(variable)
    return sum(map(count_bytes, crossing))


def _may_absorb(equation: Any) -> bool:
    """Says whether it is a call that might take in the work around it. Control flow cannot."""
    return is_apart(equation) and equation.primitive.name not in ("scan", "while", "cond")


def _written_bytes(dataflow: Dataflow, product: Any) -> int:
    """Counts what a product writes. It folds a sum over batch axes, but not a trace."""
    last = product
    while last and (last is product or last.primitive.name in ("transpose", "conj", "mul")):
        consumers = dataflow.consumers(last.outvars[0])
        last = consumers[0] if len({*map(id, consumers)}) == 1 else None
    is_sum = last and last.primitive.name == "reduce_sum"
    is_folded = is_sum and max(last.params["axes"], default=0) < last.invars[0].aval.ndim - 2
    return count_bytes((last if is_folded else product).outvars[0])
