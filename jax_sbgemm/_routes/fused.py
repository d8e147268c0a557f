"""The route of multiplies and a sum, which XLA fuses with their neighbours."""

import jax
import jax.numpy as jnp

from jax_sbgemm._ir import Device, Formula, Gpu, within, without
from jax_sbgemm._ir.geometry import Geometry, find_geometry, long_labels
from jax_sbgemm._kernels import calibration
from jax_sbgemm._routes import elementwise
from jax_sbgemm._routes.estimates import LONGEST_THREAD_SUM, floor_seconds, loop_rate
from jax_sbgemm._routes.route import Route, only_xla_can

_LONGEST_SUM = 64
# A small problem may have longer ones. XLA can take minutes to compile a large one's.
_MOST_TERMS_OF_SMALL, _LONGEST_SUM_OF_SMALL = 4 * 10**6, 512
# In elements: a factor, and the rows or columns of the result that all read it.
_LARGEST_SHARED, _FEWEST_SHARING = 64, 4096
# Up to this size, or this many terms in all, XLA reads a factor as it lies.
LARGEST_UNTRANSPOSED, _MOST_UNTRANSPOSED_TERMS = 8, 300_000


def _apply(formula: Formula, device: Device) -> jax.Array:
    product, summed = formula.terms[0], formula.summed
    # Rows, sum, columns: the order of two plain factors, which XLA then need not transpose.
    columns = without(formula.labels[-1:], product.factors[0].labels)
    labels = without(formula.labels, columns) + summed + columns
    a, b = (elementwise.load_aligned(each, formula.accumulator, labels) for each in product.factors)
    weighted = formula.is_weighted
    terms = elementwise.scaled(a * b, product.scale if weighted else None, labels)

    total = jnp.sum(terms, [*map(labels.index, summed)], dtype=formula.accumulator)
    total = elementwise.scaled(total, None if weighted else product.scale, formula.labels)
    return elementwise.finish(formula, total, formula.terms[1:])


def fused_seconds(formula: Formula, gpu: Gpu, slowdown: float = 1) -> float:
    length = formula.extent(formula.summed)
    steps = length + calibration.TERMS_OF_A_WARP_SUM * (length > LONGEST_THREAD_SUM)
    computing = formula.extent(formula.labels) * steps / loop_rate(formula, gpu)
    waiting = calibration.FUSED_LAUNCH + calibration.FUSED_STEP * min(length, LONGEST_THREAD_SUM)
    moving = calibration.FUSED_TRAFFIC * floor_seconds(formula, gpu)
    return waiting + slowdown * (moving + computing)


def further_launches(geometry: Geometry) -> int:
    """XLA may transpose a factor in a kernel of its own, and adds C to a warp's sum in another."""
    formula, (m, n, k) = geometry.formula, geometry.mnk
    a, b = (geometry.stride(factor, geometry.k) for factor in formula.terms[0].factors)
    by_warps = k > LONGEST_THREAD_SUM
    # A warp reads both factors along k, and a thread reads B along n.
    crosswise = min(m, n, k) > 1 and (a > 1 or (b > 1) == by_warps)
    large = max(m, n, k) > LARGEST_UNTRANSPOSED and formula.term_count > _MOST_UNTRANSPOSED_TERMS
    return (crosswise and large) + (by_warps and formula.addend is not None)


def _objection(formula: Formula, device: Device) -> str:
    if formula.is_geam:
        return ""
    if device.platform != "cuda":
        return "XLA's own product suits this platform"
    small = formula.term_count <= _MOST_TERMS_OF_SMALL
    longest = _LONGEST_SUM_OF_SMALL if small else _LONGEST_SUM
    if (length := formula.extent(formula.summed)) > longest:
        return f"here it suits sums of up to {longest} terms, and these have {length}"
    if not small and device.gpu and not device.partition and _shares_a_matrix(formula):
        return "XLA takes up to 20 s to tune so large a sum with a shared factor"
    return ""


def _shares_a_matrix(formula: Formula) -> bool:
    """XLA's autotuner then tries Triton tiles that hold the whole of it for every row."""
    a, b = (long_labels(formula, factor.labels) for factor in formula.terms[0].factors)
    shared, other = sorted((a, b), key=formula.extent)
    is_batched = within(within(a, b), formula.labels)
    is_matrix = within(shared, other) and without(shared, other)
    is_large = formula.extent(shared) > _LARGEST_SHARED
    has_many_rows = formula.extent(without(other, shared)) >= _FEWEST_SHARING
    return bool(is_matrix and is_large and has_many_rows and not is_batched)


ROUTE = Route(
    apply=_apply,
    seconds=fused_seconds,
    host_seconds=lambda formula: calibration.HOST_LAUNCH * further_launches(find_geometry(formula)),
    refusal=lambda formula, _: only_xla_can(formula),
    objection=_objection,
)
