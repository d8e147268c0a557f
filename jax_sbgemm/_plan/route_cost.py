"""Estimates each route's time on a GPU. The rates are an H100's, scaled by each GPU's peak."""

from __future__ import annotations

import math

from jax_sbgemm._plan import blas, dtypes, precision
from jax_sbgemm._plan.device import KNOWN_GPUS, Gpu
from jax_sbgemm._plan.formula import Formula, Operand
from jax_sbgemm._plan.geometry import Geometry, find_geometry, long_labels, orient
from jax_sbgemm._plan.tile_search import best_tiling
from jax_sbgemm._plan.tiling import ceil_divide, round_up

_H100 = KNOWN_GPUS["sm_90"]

# Seconds.
_FUSED_LAUNCH, _FUSED_STEP = 2.9e-6, 1.6e-8
_LOOP_STEP = 8e-8
_LIBRARY_LAUNCH, _LIBRARY_TILE = 3.5e-6, 2.5e-9
_CUBLAS_CALL = 8e-6  # What the host spends more on our call than on XLA's own.
_HOST_LAUNCH = 2e-6
_TIE = 1e-7
_TRITON_BLOCK = 6e-10  # However small its matrix.

# Real multiply-adds a second. The tensor cores need rows that start on 16 bytes for their best.
_FUSED_RATE = 3e12
_SINGLE_RATE, _MISALIGNED_SINGLE_RATE = 2.7e13, 2.35e13
_DOUBLE_RATE, _MISALIGNED_DOUBLE_RATE = 3.05e13, 2.2e13
_INTEGER_RATE = 1e12
_HALF_RATE, _MISALIGNED_HALF_RATE = 3.5e14, 6.8e13
_TF32_RATE, _MISALIGNED_TF32_RATE = 1.7e14, 4.2e13

# The libraries work in tiles, and starting and finishing one takes as long as this much more k.
_TILE, _DEPTH_OF_OVERHEAD = 64, 32
_TRITON_TILE = 32

# Times the memory floor, at best.
_FUSED_TRAFFIC, _LIBRARY_TRAFFIC = 1.15, 1.04
_XLA_OVER_FUSED = 1.2

# From this size XLA's reduction multiplies a matrix by a vector at memory speed, or, in
# elements of under 8 bytes, close to it.
_SMALLEST_STREAMED = 64

# XLA gives a sum of up to this length to one thread. A longer one takes a warp, which costs as
# much as the second number of further terms, and C is then added in a kernel of its own.
_LONGEST_THREAD_SUM, _TERMS_OF_A_WARP_SUM = 32, 90
# Up to this size, or this many terms in all, XLA reads a factor as it lies.
_LARGEST_UNTRANSPOSED, _MOST_UNTRANSPOSED_TERMS = 8, 300_000


def estimate_seconds(route: str, formula: Formula, gpu: Gpu | None) -> float:
    formula, gpu = orient(formula), gpu or _H100
    if route == "kernel":
        return best_tiling(formula, gpu)[1]
    if route == "fused":
        return _fused_seconds(formula, gpu)
    launches, copied = _extra_work(route, formula)
    seconds = (
        bare_library_seconds(formula, gpu) + launches * _LIBRARY_LAUNCH + copied / gpu.bandwidth
    )
    if route == "cublas":
        return seconds + _CUBLAS_CALL
    if formula.dtype.name == "float32" or dtypes.is_integer(formula.dtype):
        # XLA turns small products of these types into multiplies and a sum by itself.
        seconds = min(seconds, _looped_seconds(formula, gpu))
    if _is_streamed(formula):
        traffic = 1 if formula.dtype.itemsize >= 8 else _LIBRARY_TRAFFIC
        seconds = min(seconds, _LIBRARY_LAUNCH + traffic * _floor(formula, gpu))
    return seconds


def host_seconds(route: str, formula: Formula) -> float:
    """What a small call waits for the host, beyond one launch. In a CUDA graph it is nothing."""
    geometry = find_geometry(formula := orient(formula))
    if route == "fused":
        return _HOST_LAUNCH * _further_fused_launches(geometry)
    if route != "xla" or _is_one_loop(geometry):
        return 0
    library = 2 if dtypes.is_complex(formula.accumulator) else 1
    return _HOST_LAUNCH * (_further_fused_launches(geometry) + library)


def _further_fused_launches(geometry: Geometry) -> int:
    """XLA may transpose a factor in a kernel of its own, or add C in one."""
    formula, (m, n, k) = geometry.formula, geometry.mnk
    a, b = (geometry.stride(factor, geometry.depth) for factor in formula.terms[0].factors)
    by_warps = k > _LONGEST_THREAD_SUM
    # A warp reads both factors along k, and a thread reads B along n.
    crosswise = min(m, n, k) > 1 and (a > 1 or (b > 1) == by_warps)
    large = max(m, n, k) > _LARGEST_UNTRANSPOSED and formula.term_count > _MOST_UNTRANSPOSED_TERMS
    return (crosswise and large) + (by_warps and formula.addend is not None)


def _is_one_loop(geometry: Geometry) -> bool:
    """Whether XLA's own product is a single kernel, with no library, transpose or sum after it."""
    formula = geometry.formula
    tiny = formula.dtype.name == "float32" and max(geometry.mnk) < _LARGEST_UNTRANSPOSED
    shared = any(
        not geometry.stride(f, x) for f in formula.terms[0].factors for x in geometry.batch
    )
    looped = (tiny or dtypes.is_integer(formula.dtype)) and not shared
    return not formula.addend and (looped or min(geometry.mnk) == 1)


def _fused_seconds(formula: Formula, gpu: Gpu, slowdown: float = 1) -> float:
    length = formula.extent(formula.summed)
    steps = length + _TERMS_OF_A_WARP_SUM * (length > _LONGEST_THREAD_SUM)
    computing = formula.extent(formula.labels) * steps / _loop_rate(formula, gpu)
    waiting = _FUSED_LAUNCH + _FUSED_STEP * min(length, _LONGEST_THREAD_SUM)
    return waiting + slowdown * (_FUSED_TRAFFIC * _floor(formula, gpu) + computing)


def _looped_seconds(formula: Formula, gpu: Gpu) -> float:
    serial = _serial_seconds(find_geometry(formula))
    return _fused_seconds(formula, gpu, _XLA_OVER_FUSED) + serial - _TIE


def _serial_seconds(geometry: Geometry) -> float:
    """XLA's own loop spreads a long sum over a warp only in a product with a vector."""
    m, n, k = geometry.mnk
    return _LOOP_STEP * max(0, k - _LONGEST_THREAD_SUM) * (min(m, n) > 1)


def _is_streamed(formula: Formula) -> bool:
    geometry = find_geometry(formula)
    m, n, k = geometry.mnk
    plain = formula.dtype.itemsize > 1 and not geometry.summed and not formula.is_weighted
    return plain and min(m, n) == 1 and min(max(m, n), k) >= _SMALLEST_STREAMED


def bare_library_seconds(formula: Formula, gpu: Gpu | None) -> float:
    """The product alone, as if every copy around it were fused away."""
    geometry, gpu = find_geometry(formula), gpu or _H100
    m, n, k = geometry.mnk
    narrow = _TILE // 2 if formula.accumulator.itemsize == 16 else _TILE
    tiles = geometry.extent(*geometry.batch) * min(
        ceil_divide(x, _TILE) * ceil_divide(y, narrow) for x, y in ((m, n), (n, m))
    )
    padded = tiles * _TILE * narrow * (k * geometry.extent(*geometry.summed) + _DEPTH_OF_OVERHEAD)
    computing = max(padded / _library_rate(formula, gpu), tiles * _LIBRARY_TILE)
    if dtypes.is_integer(formula.accumulator):
        # No library takes integers, so XLA loops.
        computing = max(computing, _serial_seconds(geometry))
    return _LIBRARY_LAUNCH + (computing**4 + (_LIBRARY_TRAFFIC * _floor(formula, gpu)) ** 4) ** 0.25


def least_dot_seconds(formula: Formula, gpu: Gpu, is_loop: bool) -> float:
    """The best that XLA's own dot is seen to do: as a fused loop, by Triton or by cuBLAS."""
    formula = orient(formula)
    geometry, floor = find_geometry(formula), _floor(formula, gpu)
    m, n, k = geometry.mnk
    computing = formula.term_count / (_loop_rate if is_loop else _library_rate)(formula, gpu)
    if dtypes.is_complex(formula.accumulator) and not is_loop:
        seconds = bare_library_seconds(formula, gpu) - _LIBRARY_LAUNCH
    elif not is_loop:
        tiles = ceil_divide(m, _TRITON_TILE) * ceil_divide(n, _TRITON_TILE)
        seconds = max(floor, computing, tiles * geometry.extent(*geometry.batch) * _TRITON_BLOCK)
    else:
        # Only a product with a vector hides its arithmetic behind the memory.
        seconds = floor + computing if min(m, n, k) > 1 else max(floor, computing)
    arrays = zip("ABD", (*formula.terms[0].factors, formula.result), strict=True)
    transposed = _transposed_by_xla(formula)
    copies = (round_trip_seconds(_bytes(each), gpu) for role, each in arrays if role in transposed)
    return _FUSED_LAUNCH + seconds + sum(copies)


def round_trip_seconds(size: int, gpu: Gpu) -> float:
    """Of a further launch that writes so many bytes, which are then read again."""
    return _HOST_LAUNCH + 2 * size / gpu.bandwidth


def _floor(formula: Formula, gpu: Gpu) -> float:
    return _bytes(*formula.operands, formula.result) / gpu.bandwidth


def suits_libraries(formula: Formula, gpu: Gpu) -> bool:
    """Whether its arithmetic outlasts its traffic, and fills at least half of their tiles."""
    m, n, _ = find_geometry(formula := orient(formula)).mnk
    filled = m * n / (round_up(m, _TILE) * round_up(n, _TILE))
    computing = formula.term_count / _library_rate(formula, gpu)
    is_float = not dtypes.is_integer(formula.accumulator)
    return is_float and filled >= 0.5 and computing > _floor(formula, gpu)


def _speed(formula: Formula, gpu: Gpu, unit: str) -> float:
    """Of one of `Rates`, relative to an H100 on real numbers."""
    own, of_h100 = (x.multiprocessors * x.clock * getattr(x.rates, unit) for x in (gpu, _H100))
    return own / of_h100 / (4 if dtypes.is_complex(formula.accumulator) else 1)


def _loop_rate(formula: Formula, gpu: Gpu) -> float:
    slowdown = gpu.double_slowdown / 2 if dtypes.is_double(formula.accumulator) else 1
    return _FUSED_RATE * _speed(formula, gpu, "single") / slowdown


def _bytes(*operands: Operand) -> int:
    return sum(math.prod(each.value.shape) * each.value.dtype.itemsize for each in operands)


def _library_rate(formula: Formula, gpu: Gpu) -> float:
    factors = formula.terms[0].factors
    aligned = all(
        each.value.shape[-1] * each.value.dtype.itemsize % 16 == 0
        for each in (*factors, formula.result)
        if each.labels
    )
    if dtypes.is_integer(formula.accumulator):
        unit, rate = "single", _INTEGER_RATE
    elif dtypes.is_double(formula.accumulator):
        unit, rate = "double", _DOUBLE_RATE if aligned else _MISALIGNED_DOUBLE_RATE
    elif all(dtypes.is_half(factor.value.dtype) for factor in factors):
        unit, rate = "half", _HALF_RATE if aligned else _MISALIGNED_HALF_RATE
    elif precision.permits_tf32(formula):
        unit, rate = "half", _TF32_RATE if aligned else _MISALIGNED_TF32_RATE
    else:
        unit, rate = "single", _SINGLE_RATE if aligned else _MISALIGNED_SINGLE_RATE
    return rate * _speed(formula, gpu, unit)


def _extra_work(route: str, formula: Formula) -> tuple[int, float]:
    """The further launches, and the bytes moved around the product itself.

    XLA calls cuBLAS too, and needs the same copies and its own transposes.
    """
    call = blas.fit(formula)
    transposed = _transposed_by_xla(formula) if route == "xla" else ""
    factors = zip("AB", formula.terms[0].factors, (call.a, call.b), strict=True)
    copies: list[float] = [
        2 * _bytes(factor)
        for role, factor, fit in factors
        if fit.copied or formula.is_weighted or role in transposed
    ]
    result = _bytes(formula.result)
    widened = formula.accumulator.itemsize / formula.dtype.itemsize
    if not call.complete or (route == "xla" and widened > 1):
        copies.append(2 * widened * result)
    elif formula.addend or "D" in transposed or call.labels != long_labels(formula, formula.labels):
        copies.append(2 * result)
    calls = formula.extent("".join(call.axes[4:])) if route == "cublas" else 1
    return calls - 1 + len(copies), sum(copies)


def _transposed_by_xla(formula: Formula) -> str:
    """XLA joins a batch axis that one factor lacks to the other's rows or columns.

    These are the roles of the arrays in which a third axis lies between the two.
    """
    geometry, (a, b) = find_geometry(formula), formula.terms[0].factors
    row, column, depth, stride = geometry.row, geometry.column, geometry.depth, geometry.stride

    def is_parted(array: Operand, shared: Operand, line: str, third: str) -> bool:
        return any(
            0 < stride(array, line) < stride(array, third) < stride(array, axis)
            for axis in geometry.batch
            if not stride(shared, axis)
        )

    parted = {
        "A": is_parted(a, b, row, depth),
        "B": is_parted(b, a, column, depth),
        "D": is_parted(formula.result, a, column, row),
    }
    return "".join(role for role in parted if parted[role])
