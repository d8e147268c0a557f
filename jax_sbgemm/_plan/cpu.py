"""Where the fused form beats XLA's own product on a CPU, as `sbgemm bench` measures it."""

from jax_sbgemm._plan import dtypes
from jax_sbgemm._plan.device import Device
from jax_sbgemm._plan.formula import Formula, without
from jax_sbgemm._plan.geometry import find_geometry

# The fused form's speed jumps from one size and processor to the next, so it keeps to classes
# with a wide lead.
_LONGEST_UNROLLED_SUM = 8
_LONGEST_SHARED_SUM, _LONGEST_TRANSPOSED_SUM = 3, 6
_LONGEST_SIDE = 24
# Where XLA's own product is a loop, which vectorises along a longer side.
_LONGEST_SIDE_AGAINST_LOOP = 11
# Beyond these sizes, XLA's own product of a matrix and a vector fills the processor's vectors.
_LARGEST_REAL_MATVEC, _LARGEST_COMPLEX_MATVEC = 7, 4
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
    dtype, batch, loops = formula.dtype, "".join(geometry.batch), device.loops_over_dots
    # With no batch axis, the longer side is the batch, and shares the other factor.
    short, long = sorted(geometry.mnk[:2]) if batch else (1, min(geometry.mnk[:2]))
    # XLA transposes the other factor and the result to make one product of these.
    transposes = any(without(batch, each.labels) for each in formula.terms[0].factors)
    shared = transposes or not batch
    gains = _gains_on_vectors if short == 1 else _gains_on_matrices

    if shared and not _gains_on_shared(formula, long, transposes, loops):
        return "XLA makes one large product of a shared factor"
    if length == 1 or not (shared or gains(formula, long, loops)):
        return "XLA does much the same by itself"

    terms, unrolled = short * long * length, length <= _LONGEST_UNROLLED_SUM
    if dtypes.is_complex(dtype):
        small = terms <= _MOST_COMPLEX_TERMS or (unrolled and not transposes)
    else:
        most_terms = _MOST_HALF_TERMS if dtypes.is_half(dtype) else _MOST_FLOAT_TERMS
        small = unrolled and (dtypes.is_integer(dtype) or terms <= most_terms)
    return "" if small and long <= _LONGEST_SIDE else "on a CPU it suits only smaller matrices"


def _gains_on_shared(formula: Formula, long: int, transposes: bool, fuses_loops: bool) -> bool:
    dtype, length = formula.dtype, formula.extent(formula.summed)
    if dtypes.is_complex(dtype):
        slow = dtype.name == "complex128" if transposes else long <= _LARGEST_COMPLEX_MATVEC
        return slow and length <= _LONGEST_SHARED_SUM
    longest = _LONGEST_TRANSPOSED_SUM if transposes else _LONGEST_SHARED_SUM
    return dtype.name in ("float32", "float64") and length <= longest and not fuses_loops


def _gains_on_vectors(formula: Formula, long: int, fuses_loops: bool) -> bool:
    length = formula.extent(formula.summed)
    if (long == 1 and formula.accumulator.kind != "f") or formula.dtype.name in ("int64", "uint64"):
        return False
    if dtypes.is_complex(formula.dtype):
        return not fuses_loops or max(long, length) <= _LARGEST_COMPLEX_MATVEC
    return not fuses_loops and max(long, length) <= _LARGEST_REAL_MATVEC


def _gains_on_matrices(formula: Formula, long: int, fuses_loops: bool) -> bool:
    """The large gains are over a library call for each matrix."""
    dtype, length = formula.dtype, formula.extent(formula.summed)
    if dtypes.is_complex(dtype):
        return True
    integer, (both, either) = dtypes.is_integer(dtype), _LIBRARY_SIZES
    if (integer and dtype.name != "int32") or (fuses_loops and dtype.name == "bfloat16"):
        return False
    looped = min(long, length) < both or (fuses_loops and max(long, length) < either)
    return not looped or not (fuses_loops or integer or long > _LONGEST_SIDE_AGAINST_LOOP)
