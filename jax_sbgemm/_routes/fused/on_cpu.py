"""Where the fused form beats XLA's own product on a CPU, as `sbgemm bench` measures it.

XLA runs a batched dot as a library call for each matrix, which is slow for tiny ones, or as a loop.
The fused form wins against the calls. Its speed jumps from one size and processor to the next, so
it keeps to the classes with a wide lead. Every size here is a measured crossover. `xla_loops` says
that XLA makes a good loop of a small real dot, as it does from jax 0.12.2.
"""

import numpy as np

from jax_sbgemm._ir import Device, Formula, dtypes, without
from jax_sbgemm._ir.geometry import find_geometry

_LONGEST_UNROLLED_SUM = 8
_LONGEST_SIDE = 24


def unrolls(formula: Formula) -> bool:
    """Whether to spell the sum out. Only complex or integer reductions of 4n terms are quick."""
    k = formula.extent(formula.summed)
    short = isinstance(k, int) and k <= _LONGEST_UNROLLED_SUM
    return short and (formula.accumulator.kind == "f" or k % 4 != 0)


def objection(formula: Formula, device: Device) -> str:
    """Why `auto` will not take the fused form; empty if it may."""
    geometry, k = find_geometry(formula), formula.extent(formula.summed)
    batch, dtype, xla_loops = "".join(geometry.batch), formula.dtype, device.loops_over_dots
    # The sides of one result. With no batch axis, it counts as a batch of matrix-vector products.
    short, long = sorted(geometry.mnk[:2]) if batch else (1, min(geometry.mnk[:2]))
    # XLA makes one large product of a factor that the batch shares, if need be by transposing.
    shared = any(without(batch, each.labels) for each in formula.terms[0].factors)

    if shared or not batch:
        if not _beats_one_large_product(dtype, long, k, shared, xla_loops):
            return "XLA makes one large product of a shared factor"
        wins = True
    elif short == 1:
        wins = _beats_matrix_vector_products(dtype, long, k, xla_loops)
    else:
        wins = _beats_matrix_products(dtype, long, k, xla_loops)
    if k == 1 or not wins:
        return "XLA does much the same by itself"
    is_small = long <= _LONGEST_SIDE and _is_little_work(dtype, short * long, k, shared)
    return "" if is_small else "on a CPU it suits only smaller matrices"


def _beats_one_large_product(
    dtype: np.dtype, side: int, k: int, shared: bool, xla_loops: bool
) -> bool:
    if dtypes.is_complex(dtype):
        return k <= 3 and (dtype.name == "complex128" if shared else side <= 4)
    is_float = dtype.name in ("float32", "float64")
    return is_float and not xla_loops and k <= (6 if shared else 3)


def _beats_matrix_vector_products(dtype: np.dtype, side: int, k: int, xla_loops: bool) -> bool:
    """Only while they are too short for XLA to fill the processor's vectors."""
    is_float = not dtypes.is_integer(dtype) and not dtypes.is_complex(dtype)
    if (side == 1 and not is_float) or dtype.name in ("int64", "uint64"):
        return False
    if dtypes.is_complex(dtype):
        return not xla_loops or max(side, k) <= 4
    return not xla_loops and max(side, k) <= 7


def _beats_matrix_products(dtype: np.dtype, side: int, k: int, xla_loops: bool) -> bool:
    if dtypes.is_complex(dtype):
        return True
    is_integer = dtypes.is_integer(dtype)
    if (is_integer and dtype.name != "int32") or (xla_loops and dtype.name == "bfloat16"):
        return False
    calls_library = min(side, k) >= 4 and (not xla_loops or max(side, k) >= 8)
    # The loop of an older XLA vectorises only along a longer side.
    loop_is_slow = not xla_loops and not is_integer and side <= 11
    return calls_library or loop_is_slow


def _is_little_work(dtype: np.dtype, results: int, k: int, shared: bool) -> bool:
    """For one matrix."""
    terms, unrolled = results * k, k <= _LONGEST_UNROLLED_SUM
    if dtypes.is_complex(dtype):
        return terms <= 512 or (unrolled and not shared)
    most_terms = 128 if dtypes.is_half(dtype) else 400
    return unrolled and (dtypes.is_integer(dtype) or terms <= most_terms)
