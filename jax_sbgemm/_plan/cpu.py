"""Where the fused form beats XLA's own product on a CPU, as `sbgemm bench` measures it."""

import numpy as np

from jax_sbgemm._plan import dtypes
from jax_sbgemm._plan.device import Device
from jax_sbgemm._plan.formula import Formula, without
from jax_sbgemm._plan.geometry import find_geometry

# The fused form's speed jumps from one size to the next, so it keeps to classes with a wide lead.
_LONGEST_UNROLLED_SUM, _LONGEST_VECTOR_SUM = 8, 7
_LONGEST_SHARED_SUM, _LONGEST_TRANSPOSED_SUM = 3, 6
_LONGEST_SIDE = 24
# Where XLA's own product is a loop, which vectorises along a longer side.
_LONGEST_SIDE_AGAINST_LOOP = 11
# Multiplications for one matrix.
_MOST_HALF_TERMS, _MOST_FLOAT_TERMS, _MOST_COMPLEX_TERMS = 128, 400, 512
# XLA calls a library once the sum and the longer side both reach the first, and either the second.
_LIBRARY_SIZES = 4, 8


def unrolls(formula: Formula) -> bool:
    """XLA is slow at short reductions, but for complex or integer ones that fill its vectors."""
    length = formula.extent(formula.summed)
    short = isinstance(length, int) and length <= _LONGEST_UNROLLED_SUM
    return short and (formula.accumulator.kind == "f" or length % 4 != 0)


def fused_objection(formula: Formula, device: Device) -> str:
    """Why `auto` will not take the fused form; empty if it may."""
    geometry, length = find_geometry(formula), formula.extent(formula.summed)
    dtype, batch = formula.dtype, "".join(geometry.batch)
    # With no batch axis, the longer side is the batch, and shares the other factor.
    short, long = sorted(geometry.mnk[:2]) if batch else (1, min(geometry.mnk[:2]))
    # XLA transposes the other factor and the result to make one product of these.
    transposes = any(without(batch, each.labels) for each in formula.terms[0].factors)
    terms = short * long * length

    if (transposes or not batch) and length > _longest_shared_sum(dtype, transposes):
        return "XLA makes one large product of a shared factor"
    if dtypes.is_complex(dtype):
        small = terms <= _MOST_COMPLEX_TERMS or (length <= _LONGEST_UNROLLED_SUM and not transposes)
        matched = False
    else:
        most_terms = _MOST_HALF_TERMS if dtypes.is_half(dtype) else _MOST_FLOAT_TERMS
        few = dtypes.is_integer(dtype) or terms <= most_terms
        small = few and length <= (_LONGEST_VECTOR_SUM if short == 1 else _LONGEST_UNROLLED_SUM)
        matched = _xla_keeps_up(formula, short, long, transposes, device.loops_over_dots)
    if matched or length == 1:
        return "XLA does much the same by itself"
    return "" if small and long <= _LONGEST_SIDE else "on a CPU it suits only smaller matrices"


def _longest_shared_sum(dtype: np.dtype, transposes: bool) -> int:
    """With a shared factor, the fused form gains most where XLA's one product needs copies."""
    if dtype.itemsize < 4:
        return 0
    return _LONGEST_TRANSPOSED_SUM if transposes else _LONGEST_SHARED_SUM * (dtype.kind in "fc")


def _xla_keeps_up(
    formula: Formula, short: int, long: int, transposes: bool, fuses_loops: bool
) -> bool:
    """For a real product. The fused form's large gains are over a library call for each matrix."""
    dtype, length = formula.dtype, formula.extent(formula.summed)
    if fuses_loops and dtype.name in ("uint32", "bfloat16"):
        return True
    if transposes:
        return fuses_loops and (long > _LONGEST_SIDE_AGAINST_LOOP or formula.addend is not None)
    if short == 1:
        return fuses_loops
    integer, (both, either) = dtypes.is_integer(dtype), _LIBRARY_SIZES
    if integer and dtype.name != "int32":
        return True
    looped = min(long, length) < both or (fuses_loops and max(long, length) < either)
    return looped and (fuses_loops or integer or long > _LONGEST_SIDE_AGAINST_LOOP)
