"""Each opcode that depends only on its operands, in vectors. It takes its immediates after them."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from jax_sbgemm._regions.cpu import angles, complexes, error_functions, exponentials
from jax_sbgemm._regions.cpu.complexes import Complex
from jax_sbgemm._regions.cpu.conversions import convert_real
from jax_sbgemm._regions.cpu.vectors import F32, I32, I64, Vector
from jax_sbgemm._regions.scalar.opcodes import Opcode
from jax_sbgemm._regions.scalar.semantics import NUMBERS


def _divide(x: Vector, y: Vector) -> Vector:
    if x.dtype.kind == "f":
        return x / y
    if x.dtype.kind == "u":
        return y.equals(0).select(-1, x / y.equals(0).select(1, y))
    quotient = x / (y.equals(0) | y.equals(-1)).select(1, y)
    return y.equals(0).select(-1, y.equals(-1).select(-x, quotient))


def _remainder(x: Vector, y: Vector) -> Vector:
    return x.by_c_library("fmod", y) if x.dtype.kind == "f" else x - _divide(x, y) * y


def _maximum(x: Vector, y: Vector) -> Vector:
    return x.call("maximum", y) if x.dtype.kind == "f" else (x > y).select(x, y)


def _minimum(x: Vector, y: Vector) -> Vector:
    return x.call("minimum", y) if x.dtype.kind == "f" else (x < y).select(x, y)


def _total_order(x: Vector) -> Vector:
    bits = x.bits()
    return (bits < 0).select(bits ^ np.iinfo(bits.dtype).max, bits)


def _shift(kind: str, shift: Callable[[Vector, Vector], Vector]) -> Callable[..., Vector]:
    """A shift by all of its bits, or more, is defined."""

    def shifted(x: Vector, by: Vector) -> Vector:
        most = 8 * x.dtype.itemsize - 1
        is_short = by.bits("u") <= most
        value = shift(x.bits(kind), is_short.select(by, most))
        return (value if kind == "i" else is_short.select(value, 0)).cast("bitcast", x.dtype)

    return shifted


def _is_within(index: Vector, most: int) -> Vector:
    wide = convert_real(index, I32 if index.dtype.itemsize <= I32.itemsize else I64)
    return wide.bits("u") <= most


def _clamp_index(index: Vector, most: int) -> Vector:
    inside = convert_real(index, I32)
    return _is_within(index, most).select(inside, (index < 0).select(0, inside.like(most)))


def _is_beyond(x: Vector, best: Vector, is_largest: int = 1) -> Vector:
    is_beyond = x > best if is_largest else x < best
    return is_beyond | (x.is_nan() & ~best.is_nan()) if x.dtype.kind == "f" else is_beyond


def _swapped(row: Vector, other: Vector, one: int, rows: int) -> Vector:
    swapped = row.equals(one).select(other, row.equals(other).select(one, row))
    return _is_within(other, rows - 1).select(swapped, row)


def _find_pivot(*operands: Any) -> Vector:
    """The rows are in their order, from the pivot's place on."""
    count = len(operands) // 2 - 1
    entries, (chosen, *positions) = operands[:count], operands[count : 2 * count]
    largest, *sizes = (abs(x) if isinstance(x, Vector) else abs(x[0]) + abs(x[1]) for x in entries)
    for size, position in zip(sizes, positions, strict=True):
        largest, chosen = map((size > largest).select, (size, position), (largest, chosen))
    return chosen


def _multiplier_for(d: Vector) -> Vector:
    return (abs(d) > 2.0 ** (90 if d.dtype == F32 else 960)).select(2.0**-70, d.like(1))


def _high_reciprocal(x: Vector) -> Vector:
    """It falls short by only a few ulps: a tiny number's product with the low part is flushed."""
    return (1 - 2 * float(np.finfo(x.dtype).eps)) / x


def _low_reciprocal(x: Vector, high: Vector) -> Vector:
    error = (-x).fma(high, 1)
    return error.is_nan().select(high, high * error)


def _same(x: Vector, *_: int) -> Vector:
    return x


def _call(intrinsic: str, flags: str = "") -> Callable[[Vector], Vector]:
    return lambda x: x.call(intrinsic, flags=flags)


def _from(module: Any, names: str) -> dict[Opcode, Any]:
    return {Opcode(name): getattr(module, name) for name in names.split()}


ON_REALS: dict[Opcode, Callable[..., Any]] = {
    **_from(operator, "add sub mul neg abs lt le gt ge xor"),
    **_from(exponentials, "exp exp2 expm1 log log2 log1p cbrt sinh cosh tanh asinh acosh atanh"),
    **_from(angles, "sin cos tan asin acos atan2"),
    **_from(error_functions, "erf erfc erf_inv"),
    **dict.fromkeys((Opcode.AND, Opcode.BOTH), operator.and_),
    **dict.fromkeys((Opcode.OR, Opcode.EITHER), operator.or_),
    **dict.fromkeys((Opcode.RSQRT, Opcode.APPROXIMATE_RSQRT), lambda x: 1 / x.sqrt()),
    **dict.fromkeys((Opcode.VOTE, Opcode.WARP_VOTE), Vector.any),
    Opcode.DIV: _divide,
    Opcode.REM: _remainder,
    Opcode.SIGN: lambda x: (x > 0).select(1, (x < 0).select(-1, x)),
    Opcode.MAX: _maximum,
    Opcode.MIN: _minimum,
    Opcode.CLAMP: lambda low, x, high: _minimum(_maximum(low, x), high),
    Opcode.SQUARE: lambda x: x * x,
    Opcode.ONE_MINUS_SQUARE: lambda x: (1 - x) * (1 + x),
    Opcode.EQ: Vector.equals,
    Opcode.NE: lambda x, y: ~x.equals(y),
    Opcode.LT_TO: lambda x, y: _total_order(x) < _total_order(y),
    Opcode.LE_TO: lambda x, y: _total_order(x) <= _total_order(y),
    Opcode.IS_FINITE: Vector.is_finite,
    Opcode.NOT: operator.invert,
    Opcode.SHIFT_LEFT: _shift("u", operator.lshift),
    Opcode.SHIFT_RIGHT_LOGICAL: _shift("u", operator.rshift),
    Opcode.SHIFT_RIGHT_ARITHMETIC: _shift("i", operator.rshift),
    Opcode.COMPLEX: Complex,
    Opcode.SQRT: Vector.sqrt,
    Opcode.LOGISTIC: lambda x: 1 / (1 + exponentials.exp(-x)),
    Opcode.POW: exponentials.power,
    Opcode.FLOOR: _call("floor"),
    Opcode.CEIL: _call("ceil"),
    Opcode.ROUND: _call("round"),
    Opcode.RINT: _call("rint"),
    Opcode.ATAN: lambda x: angles.atan2(x, x.like(1)),
    Opcode.LGAMMA: lambda x: x.by_c_library("lgamma"),
    Opcode.POPULATION_COUNT: _call("ctpop"),
    Opcode.CLZ: _call("ctlz", flags="i1 0"),
    Opcode.BITCAST: lambda x, nth: x.cast("bitcast", NUMBERS[nth]),
    Opcode.ROTATE_LEFT: lambda x, bits: x.call("fshl", x, bits),
    Opcode.SELECT: Vector.select,
    Opcode.FMA: lambda total, x, y: x.fma(y, total),
    Opcode.FMS: lambda total, x, y: (-x).fma(y, total),
    Opcode.DOT_OF_BYTES: Vector.plus_dots,
    Opcode.APPROXIMATE_RECIPROCAL: lambda x: 1 / x,
    Opcode.MULTIPLIER_FOR: _multiplier_for,
    Opcode.HIGH_RECIPROCAL: _high_reciprocal,
    Opcode.LOW_RECIPROCAL: _low_reciprocal,
    Opcode.TIMES_RECIPROCAL: lambda x, high, low: x.fma(high, x * low),
    Opcode.SCALE: operator.mul,
    Opcode.ALIGNED_BASE: _same,
    Opcode.CLAMP_INDEX: _clamp_index,
    Opcode.IS_WITHIN: _is_within,
    Opcode.SWAPPED: _swapped,
    Opcode.IS_POSITIVE_OR_NAN: lambda x: ~(x <= 0),
    Opcode.IS_BEYOND: _is_beyond,
    Opcode.SORTS_BEFORE: lambda x, y, if_tied: _is_beyond(y, x) | (if_tied & ~_is_beyond(x, y)),
    Opcode.FIND_PIVOT: _find_pivot,
}


def _on_parts(opcode: Opcode) -> Callable[..., Complex]:
    def apply(*operands: Vector | Complex) -> Complex:
        pairs = (each if isinstance(each, Complex) else (each, each) for each in operands)
        return Complex(*map(ON_REALS[opcode], *pairs))

    return apply


# These apply if any operand is complex.
ON_COMPLEX: dict[Opcode, Callable[..., Any]] = {
    **{
        Opcode(x): _on_parts(Opcode(x)) for x in ("add", "sub", "neg", "select", "times_reciprocal")
    },
    **_from(complexes, "square sign exp log sqrt multiplier_for"),
    Opcode.MUL: complexes.multiply,
    Opcode.DIV: complexes.divide,
    Opcode.ABS: complexes.absolute,
    Opcode.POW: complexes.power,
    Opcode.EQ: complexes.equal,
    Opcode.NE: lambda z, w: ~complexes.equal(z, w),
    Opcode.REAL: lambda z: z.real,
    Opcode.IMAG: lambda z: z.imag,
    Opcode.CONJ: lambda z: Complex(z.real, -z.imag),
    Opcode.FMA: complexes.plus_product,
    Opcode.FMS: lambda total, z, w: complexes.plus_product(total, Complex(-z.real, -z.imag), w),
    Opcode.FIND_PIVOT: _find_pivot,
}
