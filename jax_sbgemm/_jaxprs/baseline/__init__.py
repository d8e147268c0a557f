"""The model of stock XLA: the time and the launches that it takes for each equation.

`kernels.py` finds the kernels that it fuses, and `fusion.py` what it fuses into a dot. This file
gives the times to expect, and `least.py` the bounds that a region has to beat. `on_cpu.py` adds
the arithmetic, which a GPU hides.
"""

import math
from typing import Any, NamedTuple

from jax import lax
from jax.extend import core

from jax_sbgemm._compat import jaxprs
from jax_sbgemm._ir import Cpu, Formula, Processor
from jax_sbgemm._jaxprs.baseline import on_cpu
from jax_sbgemm._jaxprs.baseline.fusion import is_apart
from jax_sbgemm._jaxprs.baseline.kernels import Kernel, fused_kernels
from jax_sbgemm._jaxprs.dataflow import Dataflow, count_bytes
from jax_sbgemm._jaxprs.dots import formula_of_dot, types
from jax_sbgemm._kernels import calibration
from jax_sbgemm._kernels.calibration import overheads
from jax_sbgemm._routes.on_cpu import dot_seconds as cpu_dot_seconds
from jax_sbgemm._routes.xla import least_dot_seconds
from jax_sbgemm._routes.xla.dots import Fuses, fuses


class Cost(NamedTuple):
    seconds: float = 0
    launches: float = 0

    def plus(self, other: "Cost") -> "Cost":
        return Cost(self.seconds + other.seconds, self.launches + other.launches)

    def times(self, count: float) -> "Cost":
        return Cost(self.seconds * count, self.launches * count)


def costs(jaxpr: core.Jaxpr, processor: Processor) -> list[Cost]:
    """Returns each equation's. A fused kernel's last equation bears the cost of all of it.

    That of a loop or a call leaves out the equations within it.
    """
    own = [
        cost_apart(each, processor) if is_apart(each) else Cost(arithmetic_seconds(each, processor))
        for each in jaxpr.eqns
    ]
    for kernel in fused_kernels(dataflow := Dataflow(jaxpr), dataflow.positions):
        own[kernel.root] = own[kernel.root].plus(kernel_cost(kernel, processor))
    return own


def arithmetic_seconds(fused: Any, processor: Processor) -> float:
    return on_cpu.arithmetic_seconds(fused) if isinstance(processor, Cpu) else 0


def kernel_cost(kernel: Kernel, processor: Processor) -> Cost:
    seconds = kernel.launches * overheads(processor).launch + kernel.nbytes / processor.bandwidth
    return Cost(seconds, kernel.launches)


def total(jaxpr: core.Jaxpr, processor: Processor) -> Cost:
    """Counts one step of each while loop, and every branch of a `cond`."""
    result = Cost()
    for equation, own in zip(jaxpr.eqns, costs(jaxpr, processor), strict=True):
        result = result.plus(own)
        for inner in jaxprs.inner_jaxprs(equation):
            result = result.plus(total(inner, processor).times(count_steps(equation)))
    return result


def count_steps(equation: Any) -> int:
    """Returns how often the jaxprs within it run, or 1 if that is not known."""
    length = equation.params.get("length")
    return length if equation.primitive is lax.scan_p and isinstance(length, int) else 1


def count_launched_steps(scan: Any) -> int:
    """Returns how often XLA's loop goes round. It fuses the steps that JAX unrolls."""
    rounds = count_steps(scan) // (scan.params["unroll"] or math.inf)
    return int(rounds) if rounds > 1 else 0


def of_fused_steps(step: Cost, loop: Any, processor: Processor) -> Cost:
    """Returns the cost of fused work in all of a loop's steps. Unrolled steps share launches."""
    steps = count_steps(loop)
    rounds = max(count_launched_steps(loop), 1) if loop.primitive is lax.scan_p else 1
    spared = step.launches * (steps - rounds) * overheads(processor).launch
    return Cost(step.seconds * steps - spared, step.launches * rounds)


def dot_cost(formula: Formula, processor: Processor) -> Cost:
    if formula.is_symbolic or not formula.has_product:
        return Cost(overheads(processor).launch, 1)
    if isinstance(processor, Cpu):
        return Cost(cpu_dot_seconds(formula, processor), 1)
    return Cost(least_dot_seconds(formula, processor, fuses(formula) is Fuses.ANYTHING), 1)


def cost_apart(equation: Any, processor: Processor) -> Cost:
    if equation.primitive is lax.dot_general_p:
        return dot_cost(types(formula_of_dot(equation)), processor)
    if equation.primitive is lax.scan_p:
        return Cost(overheads(processor).launch, 1).times(count_launched_steps(equation))
    if equation.primitive in (lax.while_p, lax.cond_p):
        return Cost(overheads(processor).wait, 1)
    if equation.primitive.name == "optimization_barrier" or any(jaxprs.inner_jaxprs(equation)):
        return Cost()
    floor = sum(map(count_bytes, (*equation.invars, *equation.outvars))) / processor.bandwidth
    if not (rates := calibration.STOCK_SOLVERS.get(equation.primitive.name)):
        return Cost(overheads(processor).launch + floor, 1)
    if isinstance(processor, Cpu):
        return Cost(floor + on_cpu.solver_seconds(equation) if floor else 0, 1)
    (of_row, floors), matrices = rates, equation.invars[0]
    rows = count_bytes(matrices) and math.prod(matrices.aval.shape[:-1])
    return Cost(calibration.SOLVER_CALL + max(rows * of_row, floors * floor), 3)
