"""The least time that XLA takes on one core of a CPU, beyond that of moving the data."""

import math
from typing import Any

from jax_sbgemm._ir import dtypes
from jax_sbgemm._jaxprs import views
from jax_sbgemm._jaxprs.baseline.kernels import is_reduction
from jax_sbgemm._jaxprs.dataflow import count_bytes
from jax_sbgemm._kernels import calibration

# For a vector of results. Most other primitives take one cycle.
_CYCLES = {
    name: cycles
    for cycles, names in {
        6: "div sqrt rsqrt",
        15: "exp exp2 expm1 log log1p logistic tanh erf sin cos",
        40: "pow atan2 atan asin acos tan sinh cosh erfc erf_inv lgamma digamma rem cbrt",
        60: "threefry2x32",
    }.items()
    for name in names.split()
}
_CYCLES_OF_AN_ELEMENT = 0.7  # In a lookup or a short sum, for which XLA uses no vectors.
_SHORTEST_VECTORIZED_ROW = 64  # Of a reduction.


def arithmetic_seconds(equation: Any) -> float:
    """Prices an equation that XLA fuses."""
    name, nbytes = equation.primitive.name, max(map(count_bytes, equation.outvars), default=0)
    if name in views.ALL or not nbytes:
        return 0
    if name.startswith(("gather", "scatter")):
        moved = equation.outvars[0] if name == "gather" else equation.invars[2]
        return moved.aval.size * _CYCLES_OF_AN_ELEMENT / calibration.CPU_CLOCK
    if is_reduction(equation):
        terms = max((each.aval for each in equation.invars), key=lambda aval: aval.size)
        axes = equation.params.get("axes", ()) if name.startswith("reduce_") else ()
        if terms.ndim - 1 not in axes or terms.shape[-1] < _SHORTEST_VECTORIZED_ROW:
            return terms.size * _CYCLES_OF_AN_ELEMENT / calibration.CPU_CLOCK
        nbytes = terms.size * terms.dtype.itemsize
    return nbytes / calibration.CPU_XLA_VECTOR_BYTES * _CYCLES.get(name, 1) / calibration.CPU_CLOCK


def solver_seconds(equation: Any) -> float:
    """JAX calls LAPACK for each matrix."""
    of_matrix, of_element = calibration.LAPACK[equation.primitive.name]
    largest = max((each.aval for each in equation.invars), key=lambda aval: aval.size)
    *batch, m, n = equation.invars[-1].aval.shape if len(equation.invars) > 1 else largest.shape
    # Only a triangular solve is bound by its arithmetic, so that doubles take longer.
    is_solve = equation.primitive.name == "triangular_solve"
    size = largest.dtype.itemsize / 4 if is_solve else dtypes.count_parts(largest.dtype)
    return math.prod(batch) * (of_matrix + of_element * m * n * size)
