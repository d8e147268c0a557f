"""What each opcode that depends only on its own lane's operands means, in NumPy.

A function takes the operands, and then the immediates. Its result is rounded to the instruction's
dtype. A target may differ in the last bits of a float, as two implementations of `sin` do.
"""

import math
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np

from jax_sbgemm._ir import dtypes
from jax_sbgemm._regions.scalar.opcodes import Opcode

# BITCAST's immediate is the place of its dtype among these.
NUMBERS = tuple(map(np.dtype, dtypes.SHORT_NAMES))


def convert(x: Any, dtype: np.dtype) -> np.ndarray:
    """Converts as XLA does: a float saturates as it becomes an integer, and NaN becomes 0."""
    x = np.asarray(x)
    if dtypes.is_half(x.dtype):
        x = x.astype(np.float32)
    if x.dtype.kind == "c" and dtype.kind != "c":
        x = x.real
    if x.dtype.kind == "f" and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        inside = np.where((x > limits.min) & (x < limits.max), x, 0).astype(dtype)
        x = np.where(x >= limits.max, limits.max, np.where(x <= limits.min, limits.min, inside))
    return x.astype(dtype)


def pivot_key(entry: Any, position: Any, step: Any, rows: int) -> np.ndarray:
    """Orders a column's entries. It is 0 for a row that cannot be the pivot."""
    size = abs(entry.real) + abs(entry.imag)
    counts = (position == step) | ((position > step) & (position < rows) & (size == size))
    return np.where(counts, _unsigned(size) + 1, 0)


def _wide(x: Any) -> Any:
    return x.astype(np.promote_types(x.dtype, np.longdouble)) if x.dtype.kind in "fc" else x


def _unsigned(x: Any) -> Any:
    return x.view(f"u{x.itemsize}")


def _complex(real: Any, imaginary: Any) -> np.ndarray:
    result = np.array(real, np.promote_types(real.dtype, np.complex64))
    result.imag = imaginary
    return result


def _multiply(x: Any, y: Any) -> Any:
    """A real factor scales each part alone, so that an infinite part spoils no other."""
    if np.iscomplexobj(x) and not np.iscomplexobj(y):
        return _complex(x.real * y, x.imag * y)
    return x * y


def _divide(x: Any, y: Any) -> Any:
    if x.dtype.kind in "fc":
        return x / y
    return np.where(y == 0, ~np.zeros_like(x), (x - np.fmod(x, y)) // y)


def _total_order(x: Any) -> Any:
    bits = x.view(f"i{x.itemsize}")
    return np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _maximum(x: Any, y: Any) -> Any:
    return np.where(x == y, np.where(np.signbit(x), y, x), np.maximum(x, y))


def _minimum(x: Any, y: Any) -> Any:
    return np.where(x == y, np.where(np.signbit(x), x, y), np.minimum(x, y))


def _is_beyond(x: Any, best: Any, is_largest: int = 1) -> Any:
    return (x > best if is_largest else x < best) | ((x != x) & (best == best))


def _multiplier_for(d: Any) -> Any:
    """Any factor would do that makes `d` real, and neither tiny nor huge."""
    size = np.clip(np.nan_to_num(abs(_wide(d))), np.finfo(d.dtype).tiny, np.finfo(d.dtype).max)
    scale = np.ldexp(np.longdouble(1), -np.frexp(size)[1] // 2)
    return np.where(d == 0, 1, np.conj(d) / size * scale) if d.dtype.kind == "c" else scale


def _swapped(row: Any, other: Any, one: int, rows: int) -> Any:
    swapped = np.where(row == one, other, np.where(row == other, one, row))
    return np.where((other >= 0) & (other < rows), swapped, row)


def _round_away(x: Any) -> Any:
    return np.where(abs(x - np.trunc(x)) == 0.5, x + np.copysign(0.5, x), np.rint(x))


def _erf_inv(x: float) -> float:
    if not 0 < abs(x) < 1:
        return x if x == 0 else x * math.inf if abs(x) == 1 else math.nan
    y = math.copysign(statistics.NormalDist().inv_cdf((1 - abs(x)) / 2) / math.sqrt(2), x)
    # A step of Newton's restores what 1 - |x| lost.
    return y - (math.erf(y) - x) * math.exp(y * y) * math.sqrt(math.pi) / 2 if abs(x) < 0.5 else y


def _lgamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):
        return math.inf


def _leading_zeros(x: Any) -> Any:
    return sum(_unsigned(x) >> shift == 0 for shift in range(8 * x.itemsize))


_AS_IN_NUMPY = (
    "add abs square conj real imag sqrt cbrt exp exp2 expm1 log log2 log1p pow floor ceil rint "
    "sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh"
)

SEMANTICS: dict[Opcode, Callable[..., Any]] = {
    **{Opcode(name): getattr(np, name) for name in _AS_IN_NUMPY.split()},
    Opcode.SUB: np.subtract,
    Opcode.MUL: _multiply,
    Opcode.DIV: _divide,
    Opcode.REM: lambda x, y: np.where((y == 0) & (x.dtype.kind != "f"), x, np.fmod(x, y)),
    Opcode.NEG: np.negative,
    Opcode.SIGN: lambda x: np.where(x == 0, x, np.sign(x)),
    Opcode.MAX: _maximum,
    Opcode.MIN: _minimum,
    Opcode.CLAMP: lambda low, x, high: _minimum(_maximum(low, x), high),
    Opcode.ONE_MINUS_SQUARE: lambda x: (1 - x) * (1 + x),
    Opcode.EQ: np.equal,
    Opcode.NE: np.not_equal,
    Opcode.LT: np.less,
    Opcode.LE: np.less_equal,
    Opcode.GT: np.greater,
    Opcode.GE: np.greater_equal,
    Opcode.LT_TO: lambda x, y: _total_order(x) < _total_order(y),
    Opcode.LE_TO: lambda x, y: _total_order(x) <= _total_order(y),
    Opcode.IS_FINITE: np.isfinite,
    Opcode.AND: np.bitwise_and,
    Opcode.OR: np.bitwise_or,
    Opcode.XOR: np.bitwise_xor,
    Opcode.NOT: np.invert,
    Opcode.SHIFT_LEFT: lambda x, by: _unsigned(x) << _unsigned(by),
    Opcode.SHIFT_RIGHT_LOGICAL: lambda x, by: _unsigned(x) >> _unsigned(by),
    Opcode.SHIFT_RIGHT_ARITHMETIC: lambda x, by: (
        x.view(f"i{x.itemsize}") >> np.minimum(_unsigned(by), 8 * x.itemsize - 1).astype(np.int8)
    ),
    Opcode.COMPLEX: _complex,
    Opcode.RSQRT: lambda x: 1 / np.sqrt(x),
    Opcode.LOGISTIC: lambda x: 1 / (1 + np.exp(-x)),
    Opcode.ERF: np.vectorize(math.erf),
    Opcode.ERFC: np.vectorize(math.erfc),
    Opcode.ERF_INV: np.vectorize(_erf_inv, [float]),
    Opcode.LGAMMA: np.vectorize(_lgamma, [float]),
    Opcode.POPULATION_COUNT: lambda x: np.bitwise_count(_unsigned(x)),
    Opcode.CLZ: _leading_zeros,
    Opcode.ROUND: _round_away,
    Opcode.CONVERT: lambda x: x,
    Opcode.BITCAST: lambda x, nth: x.view(NUMBERS[nth]),
    Opcode.ROTATE_LEFT: lambda x, bits: x << bits | x >> (32 - bits),
    Opcode.SELECT: np.where,
    Opcode.BOTH: np.logical_and,
    Opcode.EITHER: np.logical_or,
    Opcode.FMA: lambda total, x, y: total + _wide(x) * y,
    Opcode.FMS: lambda total, x, y: total - _wide(x) * y,
    Opcode.FMS_IF: lambda when, total, x, y: np.where(when, total - _wide(x) * y, total),
    Opcode.APPROXIMATE_RECIPROCAL: np.reciprocal,
    Opcode.APPROXIMATE_RSQRT: lambda x: 1 / np.sqrt(x),
    Opcode.APPROXIMATE_DIV: np.divide,
    Opcode.APPROXIMATE_EXP: np.exp,
    Opcode.NEAREST_BF16: lambda x: x.astype("bfloat16").astype(x.dtype),
    Opcode.MULTIPLIER_FOR: _multiplier_for,
    Opcode.HIGH_RECIPROCAL: lambda x: (1 - 2.0**-18) / x,
    Opcode.LOW_RECIPROCAL: lambda x, high: np.where(
        np.isfinite(x * high), 1 / _wide(x) - high, high
    ),
    Opcode.TIMES_RECIPROCAL: lambda x, high, low: _multiply(x, _wide(high) + low),
    Opcode.SCALE: np.multiply,
    Opcode.ALIGNED_BASE: lambda index, _: index,
    Opcode.CLAMP_INDEX: lambda index, most: np.clip(index.astype(float), 0, most),
    Opcode.IS_WITHIN: lambda index, most: (index >= 0) & (index.astype(float) <= most),
    Opcode.IS_BETWEEN: lambda index, first, end: (first <= index) & (index < end),
    Opcode.SWAPPED: _swapped,
    Opcode.IS_POSITIVE_OR_NAN: lambda x: ~(x <= 0),
    Opcode.IS_BEYOND: _is_beyond,
    Opcode.SORTS_BEFORE: lambda x, y, if_tied: _is_beyond(y, x) | (if_tied & ~_is_beyond(x, y)),
    Opcode.PIVOT_KEY: pivot_key,
    Opcode.PIVOT_WINS: lambda key, rival, at, rival_at: (
        (key > rival) | ((key == rival) & (at < rival_at))
    ),
    Opcode.ELEMENT: lambda tile, nth: tile[..., nth],
    Opcode.VARIABLE: lambda first: first,
    Opcode.READ: lambda variable: variable,
}
