"""The opcodes of the scalar IR. `semantics.py` and `evaluator.py` define them, in NumPy."""

from enum import StrEnum

Opcode = StrEnum(
    "Opcode",
    # JAX's elementwise primitives, by their own names. ROUND and RINT differ in their ties.
    "ADD SUB MUL DIV REM NEG ABS SIGN MAX MIN CLAMP SQUARE ONE_MINUS_SQUARE "
    "EQ NE LT LE GT GE LT_TO LE_TO IS_FINITE AND OR XOR NOT "
    "SHIFT_LEFT SHIFT_RIGHT_LOGICAL SHIFT_RIGHT_ARITHMETIC REAL IMAG COMPLEX CONJ "
    "SQRT RSQRT CBRT LOGISTIC EXP EXP2 EXPM1 LOG LOG2 LOG1P POW ERF ERFC FLOOR CEIL ROUND RINT "
    "SIN COS TAN ASIN ACOS ATAN ATAN2 SINH COSH TANH ASINH ACOSH ATANH "
    "ERF_INV LGAMMA POPULATION_COUNT CLZ "
    # Further arithmetic. FMA is `sum + x * y`, and FMS `sum - x * y`.
    "CONSTANT CONVERT BITCAST ROTATE_LEFT SELECT BOTH EITHER FMA FMS FMS_IF "
    # These have at least 20 good bits, for normal numbers.
    "APPROXIMATE_RECIPROCAL APPROXIMATE_RSQRT "
    # For an f32 that is about to lose half of its bits. The last rounds an f32 and stays one.
    "APPROXIMATE_DIV APPROXIMATE_EXP NEAREST_BF16 "
    # The steps of a division by a pivot.
    "MULTIPLIER_FOR HIGH_RECIPROCAL LOW_RECIPROCAL TIMES_RECIPROCAL "
    # Indices and orderings. TABLE picks among constants, whose bits are its immediates.
    "TABLE SCALE ALIGNED_BASE CLAMP_INDEX IS_WITHIN IS_BETWEEN SWAPPED "
    "IS_POSITIVE_OR_NAN IS_BEYOND SORTS_BEFORE PIVOT_KEY PIVOT_WINS "
    # What differs from lane to lane, or passes between lanes.
    "LANE_MASK LANE_TABLE LANE_FIELDS HAS_PROBLEM SHUFFLE WARP_VOTE FIRST_LANE FIND_PIVOT "
    "MMA ELEMENT "
    # An FMA of bytes that sums each four lanes' products into the first. Only a CPU has it.
    "DOT_OF_BYTES "
    # FETCH reads a table in global memory. FETCH_WINDOW copies some of its elements to a buffer.
    "PROBLEM FETCH FETCH_WINDOW "
    # A team's buffers. COPY_IN and COPY_OUT move one step's slice of a stacked array.
    "LOAD STORE COPY_IN AWAIT_COPIES COPY_OUT BARRIER WARP_BARRIER VOTE "
    # A loop's value is its counter. It carries variables, which its block reads and assigns.
    "LOOP BREAK_UNLESS VARIABLE READ ASSIGN",
)

READS = {Opcode.LOAD, Opcode.COPY_OUT}
WRITES = {Opcode.STORE, Opcode.COPY_IN, Opcode.AWAIT_COPIES, Opcode.FETCH_WINDOW}
BARRIERS = {Opcode.BARRIER, Opcode.WARP_BARRIER}
WITHOUT_VALUE = {*WRITES, *BARRIERS, Opcode.COPY_OUT, Opcode.ASSIGN, Opcode.BREAK_UNLESS}
# These do nothing unless their first operand is true. FMS_IF then gives its second.
PREDICATED = {Opcode.STORE, Opcode.FMS_IF}
