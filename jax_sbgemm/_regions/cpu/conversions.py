"""Converts between dtypes as XLA does."""

import numpy as np

from jax_sbgemm._ir import dtypes
from jax_sbgemm._regions.cpu.complexes import Complex
from jax_sbgemm._regions.cpu.vectors import BOOL, F32, F64, I32, Vector


def convert(x: Vector | Complex, dtype: np.dtype) -> Vector | Complex:
    if dtypes.is_complex(dtype):
        parts = (
            x if isinstance(x, Complex) else (x, x.function.constant(0, dtype.type().real.dtype))
        )
        return Complex(*(convert_real(each, np.finfo(dtype).dtype) for each in parts))
    return convert_real(x.real if isinstance(x, Complex) else x, dtype)


def convert_real(x: Vector, dtype: np.dtype) -> Vector:
    if x.dtype == dtype:
        return x
    if dtypes.is_half(x.dtype):
        return convert_real(_widened(x), dtype)
    if dtypes.is_half(dtype):
        return _narrowed(_rounded_to_odd(x), dtype)
    if dtype == BOOL:
        return ~x.equals(0)
    is_wider = dtype.itemsize > x.dtype.itemsize or x.dtype == BOOL
    match x.dtype.kind, dtype.kind:
        case "f", "f":
            return x.cast("fpext" if is_wider else "fptrunc", dtype)
        case "f", _:
            return _saturated(x, dtype)
        case kind, "f":
            return x.cast("sitofp" if kind == "i" else "uitofp", dtype)
    return x.cast(("sext" if x.dtype.kind == "i" else "zext") if is_wider else "trunc", dtype)


def _saturated(x: Vector, dtype: np.dtype) -> Vector:
    """NaN becomes 0."""
    limits = np.iinfo(dtype)
    end = float(limits.max + 1)
    inside = ((x > limits.min) & (x < end)).select(x, 0)
    whole = inside.cast("fptosi" if limits.min else "fptoui", dtype)
    return (x >= end).select(limits.max, (x <= limits.min).select(limits.min, whole))


def _widened(x: Vector) -> Vector:
    if x.dtype != np.float16:
        return (x.cast("zext", I32) << 16).cast("bitcast", F32)
    width, emit = x.width or 1, x.function.emit
    halves = emit(x.dtype, width, f"bitcast {x.typed()} to <{width} x half>", 0)
    return emit(F32, width, f"fpext <{width} x half> {halves.name} to <{width} x float>")


def _narrowed(x: Vector, dtype: np.dtype) -> Vector:
    if dtype != np.float16:
        bits = x.bits("u")
        rounded = x.is_nan().select(bits | 1 << 22, bits + 0x7FFF + (bits >> 16 & 1))
        return (rounded >> 16).cast("trunc", dtype)
    width, emit = x.width or 1, x.function.emit
    halves = emit(dtype, width, f"fptrunc {x.typed()} to <{width} x half>")
    return emit(dtype, width, f"bitcast <{width} x half> {halves.name} to <{width} x i16>", 0)


def _rounded_to_odd(x: Vector) -> Vector:
    """Returns an f32 whose last bit is set if it is inexact, so that it can be rounded again."""
    if x.dtype == F32 or x.dtype.itemsize < 4:
        return convert_real(x, F32)
    if dtypes.is_integer(x.dtype) and x.dtype.itemsize == 8:
        is_long = abs(convert_real(x, F64)) >= 2.0**53
        x = (is_long & ~(x & 2047).equals(0)).select(x & -2048 | 2048, x)
    x = convert_real(x, F64)
    nearest = convert_real(x, F32)
    back, bits = convert_real(nearest, F64), nearest.bits()
    odd = ((abs(back) > abs(x)).select(bits - 1, bits) | 1).cast("bitcast", F32)
    return ((back < x) | (back > x)).select(odd, nearest)
