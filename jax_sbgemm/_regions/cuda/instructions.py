"""How CUDA spells each opcode, and how many machine instructions it takes."""

import math
from typing import NamedTuple

import numpy as np

from jax_sbgemm._ir import dtypes
from jax_sbgemm._kernels.common.hardware import WARP
from jax_sbgemm._regions.scalar.code import Scalar, count_words
from jax_sbgemm._regions.scalar.opcodes import Opcode


class Form(NamedTuple):
    """`text` calls the headers beside this file, and CUDA's own functions.

    Its braces take the operands. `i` has the immediates, `T` the dtype and `b` the buffer's number.
    """

    text: str
    instructions: float = 1
    is_per_word: bool = True  # Whether that count is for each 32 bits of the data.


def _calls(names: str, instructions: float) -> dict[Opcode, Form]:
    return {Opcode(name): Form(f"{name}({{}})", instructions) for name in names.split()}


FORMS = {
    Opcode.ADD: Form("op::add({}, {})"),
    Opcode.SUB: Form("op::subtract({}, {})"),
    Opcode.MUL: Form("op::multiply({}, {})"),
    Opcode.DIV: Form("op::divide({}, {})", 10),
    Opcode.REM: Form("op::remainder({}, {})", 20),
    Opcode.NEG: Form("op::negate({})", 0),
    Opcode.ABS: Form("op::absolute({})", 2),
    Opcode.SIGN: Form("op::sign({})", 3),
    Opcode.MAX: Form("op::maximum({}, {})", 3),
    Opcode.MIN: Form("op::minimum({}, {})", 3),
    Opcode.CLAMP: Form("op::minimum(op::maximum({}, {}), {})", 6),
    Opcode.SQUARE: Form("op::square({})"),
    Opcode.ONE_MINUS_SQUARE: Form("(1 - {0}) * (1 + {0})", 3),
    Opcode.EQ: Form("op::equal({}, {})"),
    Opcode.NE: Form("!op::equal({}, {})"),
    Opcode.LT: Form("{} < {}"),
    Opcode.LE: Form("{} <= {}"),
    Opcode.GT: Form("{} > {}"),
    Opcode.GE: Form("{} >= {}"),
    Opcode.LT_TO: Form("op::total_order({}) < op::total_order({})", 5),
    Opcode.LE_TO: Form("op::total_order({}) <= op::total_order({})", 5),
    Opcode.IS_FINITE: Form("isfinite({})"),
    Opcode.AND: Form("{} & {}"),
    Opcode.OR: Form("{} | {}"),
    Opcode.XOR: Form("{} ^ {}"),
    Opcode.NOT: Form("op::invert({})"),
    Opcode.SHIFT_LEFT: Form("op::shift_left({}, {})", 2),
    Opcode.SHIFT_RIGHT_LOGICAL: Form("op::shift_right<false>({}, {})", 2),
    Opcode.SHIFT_RIGHT_ARITHMETIC: Form("op::shift_right<true>({}, {})", 2),
    Opcode.REAL: Form("{}.real", 0),
    Opcode.IMAG: Form("{}.imaginary", 0),
    Opcode.COMPLEX: Form("op::complex({}, {})", 0),
    Opcode.CONJ: Form("conjugate_if<true>({})", 0),
    Opcode.LOGISTIC: Form("1 / (1 + exp(-{}))", 20),
    Opcode.POW: Form("pow({}, {})", 80),
    Opcode.ATAN2: Form("atan2({}, {})", 50),
    **_calls("floor ceil round rint", 1),
    **_calls("rsqrt", 5),
    **_calls("sqrt exp", 10),
    **_calls("log", 25),
    Opcode.SIN: Form("op::sine_or_cosine<true>({})", 35),
    Opcode.COS: Form("op::sine_or_cosine<false>({})", 35),
    **_calls("tan asin acos atan sinh cosh tanh asinh acosh atanh", 35),
    **_calls("exp2 expm1 log2 log1p cbrt erf erfc", 35),
    Opcode.ERF_INV: Form("erfinv({})", 25),
    Opcode.LGAMMA: Form("lgamma({})", 100),
    Opcode.POPULATION_COUNT: Form("op::population_count({})"),
    Opcode.CLZ: Form("op::leading_zeros({})", 2),
    Opcode.CONSTANT: Form("op::from_bits<{T}>({bits})", 0),
    Opcode.CONVERT: Form("op::cast<{T}>({})", 2, False),
    Opcode.BITCAST: Form("bit_cast<{T}>({})", 0),
    Opcode.ROTATE_LEFT: Form("rotate_left({}, {i[0]})"),
    Opcode.SELECT: Form("{} ? {} : {}"),
    Opcode.BOTH: Form("{} && {}"),
    Opcode.EITHER: Form("{} || {}"),
    Opcode.FMA: Form("op::plus_product({}, {}, {})"),
    Opcode.FMS: Form("op::minus_product({}, {}, {})"),
    Opcode.FMS_IF: Form("op::minus_product({1}, {2}, {3})"),
    Opcode.APPROXIMATE_RECIPROCAL: Form("approximate_reciprocal({})"),
    Opcode.APPROXIMATE_RSQRT: Form("approximate_rsqrt({})"),
    Opcode.APPROXIMATE_DIV: Form("approximate_quotient({}, {})", 3),
    Opcode.APPROXIMATE_EXP: Form("approximate_exp2({} * 1.442695041f)", 5),
    Opcode.NEAREST_BF16: Form("bit_cast<f32>(round_to_bf16s(0, {}))"),
    Opcode.MULTIPLIER_FOR: Form("op::multiplier_for({})", 4, False),
    Opcode.HIGH_RECIPROCAL: Form("op::high_reciprocal({})", 2),
    Opcode.LOW_RECIPROCAL: Form("op::low_reciprocal({}, {})", 5),
    Opcode.TIMES_RECIPROCAL: Form("op::times_reciprocal({}, {}, {})", 2),
    Opcode.TABLE: Form("from_table<{T}, {bits}>({})", 3, False),
    Opcode.SCALE: Form("{} * {i[0]}"),
    Opcode.ALIGNED_BASE: Form("as_base<{i[0]}>({})", 0),
    Opcode.CLAMP_INDEX: Form("op::clamp_index({}, {i[0]})", 2, False),
    Opcode.IS_WITHIN: Form("op::is_within({}, {i[0]})", 1, False),
    Opcode.IS_BETWEEN: Form("{i[0]} <= {0} && {0} < {i[1]}"),
    Opcode.SWAPPED: Form("op::swapped({}, {i[0]}, {}, {i[1]})", 5),
    Opcode.IS_POSITIVE_OR_NAN: Form("!({} <= 0)", 1, False),
    Opcode.IS_BEYOND: Form("op::is_beyond<{i[0]}>({}, {})", 2, False),
    Opcode.SORTS_BEFORE: Form("op::sorts_before({}, {}, {})", 3, False),
    Opcode.PIVOT_KEY: Form("op::pivot_key({}, {}, {}, {i[0]})", 6, False),
    Opcode.PIVOT_WINS: Form("{0} > {1} || ({0} == {1} && {2} < {3})", 4, False),
    Opcode.LANE_MASK: Form("is_among<{bits}>(lane)", 2),
    Opcode.LANE_TABLE: Form("look_up<{numbers}>(lane)", 3),
    Opcode.HAS_PROBLEM: Form("group.has_problem()"),
    Opcode.PROBLEM: Form("group.problem()", 2),
    Opcode.FETCH: Form("fetch<Table{i[0]}>(arguments, {}, {i[1]})", 1, False),
    Opcode.SHUFFLE: Form("op::from_lane<{i[0]}>({}, {})"),
    Opcode.WARP_VOTE: Form("warp_ballot({})"),
    Opcode.FIRST_LANE: Form("op::first_lane<{i[0]}>({})", 4),
    Opcode.MMA: Form("op::mma({all})", 1, False),
    Opcode.ELEMENT: Form("{}.element[{i[0]}]", 0),
    # Accesses are counted apart, as the compiler merges them: see bank_conflicts.py.
    Opcode.LOAD: Form("b{b}[{} + {i[0]}]", 0),
    Opcode.STORE: Form("b{b}[{1} + {i[0]}] = {2}", 0),
    Opcode.COPY_IN: Form("group.start_loading<In{b}>(arguments, {})", 0),
    Opcode.AWAIT_COPIES: Form("finish_loading()", 0),
    Opcode.COPY_OUT: Form("group.store<Out{b}>(arguments, {})", 0),
    Opcode.BARRIER: Form("synchronize_block()"),
    Opcode.WARP_BARRIER: Form("synchronize_warp()"),
    Opcode.VOTE: Form("any_in_block({})"),
    Opcode.LOOP: Form("", 3),  # stub.py spells it.
    Opcode.BREAK_UNLESS: Form("if (!{}) break"),
    Opcode.VARIABLE: Form("{}", 0),
    Opcode.READ: Form("{}", 0),
    Opcode.ASSIGN: Form("{} = {}", 0),
}
_INSTRUCTIONS_OF_AN_MMA = 4  # With the packing or the rounding of its factors.
_PRODUCTS = {Opcode.MUL, Opcode.FMA, Opcode.FMS, Opcode.FMS_IF}


def render(instruction: Scalar, operands: list[str]) -> str:
    """Returns its expression, given the names of its operands."""
    opcode, immediates, buffer = instruction.opcode, instruction.immediates, instruction.buffer
    if opcode is Opcode.LANE_FIELDS:
        fields = zip(immediates[1::3], immediates[2::3], immediates[3::3], strict=True)
        terms = (f"(lane >> {low} & {mask}) * {weight}" for low, mask, weight in fields)
        return " + ".join([*terms, str(immediates[0])])
    if opcode is Opcode.FIND_PIVOT:
        (*column, step), (lanes, rows) = operands, immediates
        kind = f"op::Column<{dtypes.short_name(instruction.operands[0].dtype)}, {len(column) // 2}>"
        return f"op::find_pivot<{lanes}>({kind}{{{', '.join(column)}, }}, {step}, {rows})"
    return FORMS[opcode].text.format(
        *operands,
        i=immediates,
        all=", ".join(operands),
        numbers=", ".join(map(str, immediates)),
        bits=", ".join(map(hex, immediates)),
        T=dtypes.short_name(instruction.dtype.base),
        b=buffer and buffer.number,
    )


def count_instructions(instruction: Scalar) -> float:
    """An instruction on 64 bits counts twice."""
    opcode, operands = instruction.opcode, instruction.operands
    if opcode is Opcode.LANE_FIELDS:
        return 2 * (len(instruction.immediates) // 3)
    if opcode is Opcode.FIND_PIVOT:
        lanes = instruction.immediates[0]
        reduction = 0 if lanes == 1 else 16 if lanes == WARP else 16 + 4 * math.log2(lanes)
        # A position that is a constant needs no checks.
        return (14 if operands[-2].constant is None else 7) * (len(operands) // 2) + reduction
    _, count, is_per_word = FORMS[opcode]
    if opcode is Opcode.MULTIPLIER_FOR and dtypes.is_complex(instruction.dtype):
        count *= 3
    if opcode in (Opcode.DIV, Opcode.REM) and instruction.dtype.kind in "iu":
        count = count if operands[1].constant is None else 3  # The compiler multiplies.
    if opcode in (Opcode.MAX, Opcode.MIN) and instruction.dtype == np.float32:
        count = 1
    if opcode is Opcode.CONVERT and any(dtypes.is_half(x.dtype) for x in (instruction, *operands)):
        count = 1
    if opcode is Opcode.MMA and not dtypes.is_double(operands[0].dtype):
        count = _INSTRUCTIONS_OF_AN_MMA
    if opcode in _PRODUCTS and dtypes.is_complex(operands[-1].dtype):
        count *= 2
    if not is_per_word or not operands:
        return count
    return count * max(count_words(operands[0].dtype), count_words(instruction.dtype))
