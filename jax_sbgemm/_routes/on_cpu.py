"""The kernel route on a CPU, where a formula runs as a region of one op, and when that pays."""

import math
from collections.abc import Callable

import jax

from jax_sbgemm._compat import versions
from jax_sbgemm._ir import Cpu, Formula, ceil_divide, dtypes, round_up, unique, within, without
from jax_sbgemm._ir.geometry import Geometry, find_geometry, long_labels
from jax_sbgemm._kernels import calibration
from jax_sbgemm._kernels.calibration import CPU_CALL, CPU_CLOCK, CPU_ELEMENT, vector_rate

MOST_NUMBERS = 1024  # Of one problem in an array. A complex element counts twice.
_MOST_SHARED_NUMBERS = 4096  # Of an operand that all problems share. It takes no vectors.
_MOST_TERMS_BY_ROWS = 16**3  # Up to here, a kernel with rows for vectors keeps pace with its FMAs.
_LEAST_LEAD = 1.2  # The estimates are rough.
_LIBRARY_TILE, _LONGEST_NARROW_SIDE, _VECTORS_OF_A_LONG_ROW = 16, 6, 8


# The region compiler builds on the routes, so it adds itself here. It takes the batch's labels too.
compilers: list[Callable[[Formula, str, Cpu], jax.Array]] = []


def apply(formula: Formula, cpu: Cpu) -> jax.Array:
    batch = batch_of(formula.with_types())
    assert batch is not None
    return compilers[0](formula, batch, cpu)


def batch_of(formula: Formula) -> str | None:
    """Returns the labels whose problems go to a vector's lanes, or None if none would fit.

    They are all the result's, or all summed over.
    """
    kept, summed = (long_labels(formula, x) for x in (formula.labels, formula.summed))
    if formula.is_product:
        own = within(kept, "".join(find_geometry(formula).batch))
        # The larger factor's labels come first, so that the problems share the other.
        larger = max((each.labels for each in formula.terms[0].factors), key=formula.extent)
        orders = [unique(own + within(kept, larger) + kept)]
    else:
        scalars = "".join(term.scale.labels for term in formula.terms if term.scale)
        own = within(kept, formula.labels[:-2] + scalars)
        orders = [unique(own + kept)]
    if not own and formula.extent(summed) > formula.extent(kept):
        orders.insert(0, summed)
    for order in orders:
        for count in range(len(own), len(order) + 1):
            if _fits(formula, batch := order[:count]):
                is_counted = formula.extent(batch) < 1 << 31
                return within(kept + summed, batch) if is_counted else None
    return None


def refusal(formula: Formula) -> str:
    if formula.has_work and batch_of(formula) is None:
        return f"on a CPU it takes matrices of up to {MOST_NUMBERS:,} numbers, with short sums"
    return ""


def objection(formula: Formula, cpu: Cpu) -> str:
    if (batch := batch_of(formula)) is None or not formula.has_product:
        return "on a CPU, XLA's own loop is as fast"
    is_faster = dot_seconds(formula, cpu) > _LEAST_LEAD * _seconds(formula, batch, cpu)
    return "" if is_faster else "XLA's own product is about as fast"


def dot_seconds(formula: Formula, cpu: Cpu) -> float:
    """Returns the least that XLA's own product takes on one core."""
    geometry, loops_well = find_geometry(formula), versions.CPU_LOOPS_OVER_DOTS
    (m, n, k), factors = geometry.mnk, formula.terms[0].factors
    # XLA joins a batch axis that one factor lacks to the other's rows or columns.
    batch = [x for x in geometry.batch if all(geometry.stride(each, x) for each in factors)]
    fmas = _count_fmas(formula) * _words(formula)
    if dtypes.is_complex(formula.accumulator):
        of_matrix, rate = calibration.CPU_COMPLEX_LIBRARY
    elif min(m, n, k) == 1:
        of_matrix, rate = calibration.CPU_LOOP
        if k == 1 or (m == n == 1 and dtypes.is_integer(formula.dtype)):
            of_matrix = 0  # XLA makes it elementwise, with the batch in vectors.
        vectors = n * formula.accumulator.itemsize / calibration.CPU_XLA_VECTOR_BYTES
        if k == 1 and (vectors.is_integer() or vectors > _VECTORS_OF_A_LONG_ROW):
            fmas = 0
        is_gemv = not batch and n == 1 and geometry.stride(factors[0], geometry.k) == 1
        if is_gemv and formula.dtype.kind == "f":
            fmas //= _LIBRARY_TILE  # Its sums run along vectors.
    elif batch and (max(m, n, k) < 8 if loops_well else min(m, n, k) < 4):
        of_matrix, rate = calibration.CPU_LOOP if loops_well else calibration.CPU_OLDER_LOOP
    else:
        of_matrix, rate = calibration.CPU_LIBRARY
        if not dtypes.is_integer(formula.dtype):
            rate //= 1 + _is_turned(geometry)
        elif formula.dtype.itemsize > 2 or n % calibration.CPU_XLA_VECTOR_BYTES:
            rate //= 2  # Only whole vectors of narrow integers keep the pace of floats.
        fmas = fmas // n * round_up(n, _LIBRARY_TILE) if batch else fmas
    cycles = geometry.extent(*batch) * of_matrix + fmas / rate
    if not batch and k > m * n and len(long_labels(formula, formula.summed)) > 1:
        # It transposes for a long sum over two axes, such as a shared factor's gradient.
        cycles += sum(formula.extent(each.labels) for each in factors)
    if not (batch or loops_well or k == 1) and 1 < max(min(m, n), k) <= _LONGEST_NARROW_SIDE:
        cycles += formula.extent(formula.labels) / min(m, n) * calibration.CPU_NARROW_ROW
    # XLA converts narrow types in passes of their own.
    passes = 4 if dtypes.is_half(formula.dtype) and fmas else 1
    return passes * _moving_seconds(formula, cpu) + cycles / CPU_CLOCK


def _is_turned(geometry: Geometry) -> bool:
    """Says whether XLA has to transpose a stack of matrices for its library."""
    a, b = geometry.formula.terms[0].factors
    has_a, has_b = (any(geometry.stride(x, axis) for axis in geometry.batch) for x in (a, b))
    return (
        geometry.stride(a, geometry.k) > 1
        if has_a
        else has_b and geometry.stride(b, geometry.k) > 1
    )


def _seconds(formula: Formula, batch: str, cpu: Cpu) -> float:
    problems, width = formula.extent(batch), cpu.vector_bytes // (4 * _words(formula))
    # A shared operand is read in place, but a narrow one is widened for each vector of problems.
    moved = (x for x in formula.operands if within(x.labels, batch) or x.value.dtype.itemsize < 4)
    arrays = (*moved, formula.result)
    numbers = sum(formula.extent(without(x.labels, batch)) for x in arrays) * _parts(formula)
    fmas = _count_fmas(formula) / problems
    cycles = ceil_divide(problems, width) * (fmas + CPU_ELEMENT * numbers)
    moving = _moving_seconds(formula, cpu)
    seconds = math.hypot(cycles / vector_rate(cpu), moving)
    geometry = find_geometry(formula)
    # A batch that is cut from the columns of one large product leaves only short runs to write.
    is_own = not without(batch, "".join(geometry.batch))
    is_stacked = is_own or long_labels(formula, formula.labels).startswith(batch)
    if is_stacked and fmas <= _MOST_TERMS_BY_ROWS * _parts(formula) ** 2:
        m, n, k = geometry.mnk
        row = n if n > 1 else m
        width *= 1 + (formula.accumulator.itemsize < 4)
        used = width // row * row or row / ceil_divide(row, width)  # Of a vector's lanes.
        cycles = problems * (fmas / min(used, m * n) + k + numbers / width)
        seconds = min(seconds, max(cycles / vector_rate(cpu), moving))
    return CPU_CALL + seconds


def _fits(formula: Formula, batch: str) -> bool:
    def numbers(labels: str) -> int:
        return formula.extent(without(labels, batch)) * _parts(formula)

    for operand in formula.operands:
        is_shared = batch and not within(operand.labels, batch)
        if numbers(operand.labels) > (_MOST_SHARED_NUMBERS if is_shared else MOST_NUMBERS):
            return False
    return numbers(formula.labels) <= MOST_NUMBERS


def _count_fmas(formula: Formula) -> int:
    return formula.term_count * _parts(formula) ** 2


def _parts(formula: Formula) -> int:
    return dtypes.count_parts(formula.accumulator)


def _words(formula: Formula) -> int:
    """Counts the 32-bit words of a part of the accumulator."""
    return max(formula.accumulator.itemsize // _parts(formula) // 4, 1)


def _moving_seconds(formula: Formula, cpu: Cpu) -> float:
    return sum(each.nbytes for each in (*formula.operands, formula.result)) / cpu.bandwidth
