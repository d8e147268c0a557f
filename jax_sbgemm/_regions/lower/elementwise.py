"""Lowers the ops whose every element depends on the same element of each operand."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from jax_sbgemm._ir import dtypes
from jax_sbgemm._jaxprs.simplifying.literals import ON_INTEGERS
from jax_sbgemm._regions.ir import Op
from jax_sbgemm._regions.lower.division import over_constant
from jax_sbgemm._regions.lower.team import Team, Value, computed, constant
from jax_sbgemm._regions.scalar.code import BOOL, INDEX, Scalar
from jax_sbgemm._regions.scalar.opcodes import Opcode
from jax_sbgemm._regions.scalar.semantics import NUMBERS

_F32 = np.dtype(np.float32)
# Widening a 16-bit NaN would lose its sign.
_ON_BITS = {Opcode.LT_TO, Opcode.LE_TO}
# These only rename or relabel their operand, so reading them again costs nothing.
_FREE = {Opcode.NEG, Opcode.REAL, Opcode.IMAG, Opcode.COMPLEX, Opcode.CONJ}

# The dtypes that each function takes: b for bool, i for any integer, f for float and c for complex.
FUNCTIONS = {
    name: kinds
    for kinds, names in {
        "bifc": "eq ne",
        "bif": "max min lt le gt ge",
        "bi": "and or xor not",
        "ifc": "add sub mul div neg abs sign square",
        "if": "rem clamp",
        "i": "shift_left shift_right_logical shift_right_arithmetic population_count clz",
        "fc": "sqrt exp log pow",
        "c": "real imag conj",
        "f": "complex one_minus_square lt_to le_to is_finite floor ceil round rint rsqrt cbrt "
        "logistic exp2 expm1 log2 log1p erf erfc erf_inv "
        "sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh",
    }.items()
    for name in names.split()
}


def kind_of(dtype: np.dtype) -> str:
    return "f" if dtypes.is_half(dtype) else dtype.kind.replace("u", "i")


def takes(name: str, operands: Sequence[np.dtype]) -> bool:
    """Says whether it is one of `FUNCTIONS`, for operands of these types."""
    return len({*operands}) == 1 and kind_of(operands[0]) in FUNCTIONS.get(name, "")


def widened(scalar: Scalar) -> Scalar:
    """There is no arithmetic on 16-bit floats."""
    return scalar.converted(_F32) if dtypes.is_half(scalar.dtype) else scalar


def apply(name: str, dtype: np.dtype, *operands: Scalar) -> Scalar:
    """Applies one of `FUNCTIONS`, with a result of that type."""
    opcode = Opcode(name)
    if opcode not in _ON_BITS:
        operands = tuple(map(widened, operands))
    wide = _F32 if dtypes.is_half(dtype) else dtype
    if opcode is Opcode.DIV and wide.kind in "fc" and (quotient := over_constant(*operands)):
        return quotient.converted(dtype)
    return operands[0].code.apply(opcode, wide, *operands).converted(dtype)


def mapped(
    team: Team,
    op: Op,
    operands: Sequence[Value],
    element: Callable[..., Scalar],
    is_cheap: bool = False,
) -> Value:
    """Operands broadcast where they have a size of 1."""
    result = op.type
    materialized = (x if x.shape == result.shape else team.materialized(x) for x in operands)
    whole = [x.moved(lambda table: np.broadcast_to(table, result.shape)) for x in materialized]
    # So an address stays in registers. A while loop has its own way of keeping scalars there.
    is_cheap |= not team.has_while and math.prod(result.shape) == 1 and result.dtype.kind in "biu"
    is_cheap &= all(each.is_cheap for each in whole)
    return computed(result, lambda at: element(*(team.read(x, at) for x in whole)), is_cheap)


def lower_function(team: Team, op: Op, *operands: Value) -> Value:
    opcode, dtype = Opcode(op.kind), op.type.dtype
    # Constant integers make masks and indices.
    if op.kind in ON_INTEGERS and (known := _known_integers(operands)):
        with np.errstate(over="ignore"):
            return constant(np.asarray(ON_INTEGERS[op.kind](*known), dtype))
    element = functools.partial(apply, op.kind, dtype)
    return mapped(team, op, operands, element, is_cheap=opcode in _FREE)


def lower_convert(team: Team, op: Op, operand: Value) -> Value:
    dtype = op.type.dtype
    if dtype == operand.dtype:
        return operand
    if (known := _known_integers([operand])) and not dtypes.is_half(dtype):
        return constant(known[0].astype(dtype))
    return mapped(team, op, [operand], lambda x: x.converted(dtype))


def lower_select(team: Team, op: Op, *operands: Value) -> Value:
    known = [each.known for each in operands]
    if operands[0].dtype == BOOL and len(known) == 3 and all(x is not None for x in known):
        return constant(np.where(known[0], known[2], known[1]))  # type: ignore[arg-type]
    return mapped(team, op, operands, select)


def select(which: Scalar, chosen: Scalar, *cases: Scalar) -> Scalar:
    if which.dtype == BOOL:
        return which.select(cases[0], chosen) if cases else chosen
    index = case_of(which, 1 + len(cases))
    for nth, case in enumerate(cases, 1):
        chosen = index.equals(nth).select(case, chosen)
    return chosen


def case_of(which: Scalar, count: int) -> Scalar:
    """Returns the case that a select takes. As in JAX, an index out of range takes the nearest."""
    if which.constant is not None:
        return which.code.constant(min(max(which.constant, 0), count - 1), INDEX)
    return which.code.apply(Opcode.CLAMP_INDEX, INDEX, which, immediates=(count - 1,))


def lower_power(team: Team, op: Op, operand: Value, *, y: int) -> Value:
    return mapped(team, op, [operand], lambda x: power(x, y))


def power(x: Scalar, y: int) -> Scalar:
    """Squares and multiplies in JAX's order, and rounds where that does."""
    multiply = functools.partial(apply, "mul", x.dtype)
    one, factors = x.code.constant(1, x.dtype), []
    for bit in reversed(f"{abs(y):b}"):
        if bit == "1":
            factors.append(x)
        x = multiply(x, x)
    product = functools.reduce(multiply, factors) if y else one
    return apply("div", x.dtype, one, product) if y < 0 else product


def bitcast(x: Scalar, dtype: np.dtype) -> Scalar:
    """Both types have one size."""
    if x.dtype == dtype:
        return x
    return x.code.apply(Opcode.BITCAST, dtype, x, immediates=(NUMBERS.index(dtype),))


def lower_bitcast(team: Team, op: Op, operand: Value) -> Value:
    """The narrower type has a last axis for the parts of the wider, the lowest first."""
    dtype, before, after = op.type.dtype, operand.dtype.itemsize, op.type.dtype.itemsize
    if before == after:
        return mapped(team, op, [operand], lambda x: bitcast(x, dtype), is_cheap=True)
    narrow, wide = (np.dtype(f"u{size}") for size in sorted((before, after)))
    count, bits = wide.itemsize // narrow.itemsize, 8 * narrow.itemsize
    source = team.materialized(operand) if after < before else operand

    def part(at: np.ndarray) -> Scalar:
        whole = bitcast(team.read(source, at // count), wide)
        shift = team.per_lane((at % count * bits).astype(wide))
        return bitcast(apply("shift_right_logical", wide, whole, shift).converted(narrow), dtype)

    def whole(at: np.ndarray) -> Scalar:
        parts = (bitcast(team.read(source, at * count + nth), narrow) for nth in range(count))
        shifted = (
            apply("shift_left", wide, x.converted(wide), team.code.constant(nth * bits, wide))
            for nth, x in enumerate(parts)
        )
        return bitcast(functools.reduce(functools.partial(apply, "or", wide), shifted), dtype)

    return computed(op.type, part if after < before else whole)


def _known_integers(operands: Sequence[Value]) -> list[np.ndarray]:
    """Returns the operands' elements if all are constant integers or bools, and else nothing."""
    known = [each.known for each in operands if each.dtype.kind in "biu"]
    arrays = [each for each in known if each is not None]
    return arrays if len(arrays) == len(operands) else []
