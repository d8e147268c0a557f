"""How XLA runs a plain dot on a GPU, and whether another route should take its place.

XLA cannot fuse across a native call. So an array that XLA's own dot would have computed, or used
up, on the fly must be written out and read again, and the native route has to win that back.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto

from jax_sbgemm._plan import dtypes, precision, route_cost
from jax_sbgemm._plan.choice import NATIVE_ROUTES, Choice, has_product, is_symbolic
from jax_sbgemm._plan.device import Gpu
from jax_sbgemm._plan.formula import Formula, within, without
from jax_sbgemm._plan.geometry import long_labels

# The estimates are rough, so only a clear lead replaces a dot.
_LEAST_LEAD = 1.15
# XLA takes from 6 us to this long over a step of a loop, and any change to the step can tip it.
_SLOWEST_LOOP_STEP = 25e-6
# Below this many elements in its two factors, an f32 product goes to neither Triton nor cuBLAS.
_FEWEST_FOR_A_LIBRARY = 100


class Fuses(Enum):
    """What XLA fuses with a dot."""

    ANYTHING = auto()  # It turns the dot into multiplies and a sum.
    ELEMENTWISE = auto()  # Triton's product takes in slices and elementwise neighbours.
    SLICES = auto()  # In f64, it takes in slices alone.
    NOTHING = auto()


def fuses(dot: Formula) -> Fuses:
    """For a product of types."""
    rows, columns, summed, batch = _labels(dot)
    if not (rows and columns and summed) or (dot.dtype.name == "int32" and batch):
        return Fuses.ANYTHING
    types = [factor.value.dtype for factor in dot.terms[0].factors]
    if any(map(dtypes.is_complex, types)) or dtypes.is_integer(dot.dtype) or _is_tiny(dot):
        return Fuses.NOTHING
    return Fuses.SLICES if any(map(dtypes.is_double, types)) else Fuses.ELEMENTWISE


def may_call_cublas(dot: Formula) -> bool:
    """Whether XLA may do so for a product of types. Of integers, cuBLAS takes only bytes."""
    wide = any(factor.value.dtype.itemsize > 1 for factor in dot.terms[0].factors)
    is_own_loop = (dtypes.is_integer(dot.dtype) and wide) or _is_tiny(dot)
    return fuses(dot) is not Fuses.ANYTHING and not is_own_loop


def why_it_stays(
    formula: Formula, choice: Choice, gpu: Gpu | None, fused: Fuses, written_out: Sequence[int]
) -> str:
    """Empty if `choice` should replace the dot. `written_out` has each such array's bytes."""
    if choice.lead < _LEAST_LEAD:
        return f"{choice.route} would gain too little to replace the dot"
    if choice.seconds is None:
        return ""
    is_loop = fused is Fuses.ANYTHING
    if choice.route not in NATIVE_ROUTES:
        return "XLA makes multiplies and a sum of it by itself" if is_loop else ""
    if not is_loop and not written_out:
        return ""
    assert gpu
    ours = choice.seconds + sum(route_cost.round_trip_seconds(each, gpu) for each in written_out)
    if route_cost.least_dot_seconds(formula, gpu, is_loop) >= _LEAST_LEAD * ours:
        return ""
    if written_out:
        return f"XLA fuses it with neighbours that {choice.route} would have to write out"
    return "XLA's own loop may be as fast"


def is_brief_step(dots: Sequence[Formula], gpu: Gpu) -> bool:
    """Whether a loop with these products, as types, waits for its launches and not for them."""
    known = (each for each in dots if has_product(each) and not is_symbolic(each))
    seconds = (route_cost.least_dot_seconds(x, gpu, fuses(x) is Fuses.ANYTHING) for x in known)
    return sum(seconds) < _SLOWEST_LOOP_STEP


def _labels(dot: Formula) -> tuple[str, str, str, str]:
    """Those of the rows, the columns, the sum and the batch. A size of 1 counts as none."""
    a, b = (long_labels(dot, factor.labels) for factor in dot.terms[0].factors)
    kept, both = dot.labels, within(a, b)
    rows, columns = within(without(a, b), kept), within(without(b, a), kept)
    return rows, columns, without(both, kept), within(both, kept)


def _is_tiny(dot: Formula) -> bool:
    rows, columns, summed, _ = map(dot.extent, _labels(dot))
    elements = (rows + columns) * summed
    is_single = all(each.value.dtype.name == "float32" for each in dot.terms[0].factors)
    plain = is_single and dot.accumulator.name == "float32" and dot.precision in precision.LEVELS
    return plain and isinstance(elements, int) and elements < _FEWEST_FOR_A_LIBRARY
