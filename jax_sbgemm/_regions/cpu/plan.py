"""A region as a kernel for a CPU: its source, its call and its time."""

import enum
import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from jax_sbgemm import _cache
from jax_sbgemm._cpu import runtime
from jax_sbgemm._ir import Cpu, ceil_divide, dtypes
from jax_sbgemm._kernels.calibration import CPU_CALL, CPU_CLOCK, vector_rate
from jax_sbgemm._regions.cpu import by_rows, kernel
from jax_sbgemm._regions.ir import Op, Region
from jax_sbgemm._regions.lower.blocks import lower
from jax_sbgemm._regions.lower.team import Style
from jax_sbgemm._regions.ops import count_elements, count_terms, is_heavy
from jax_sbgemm._regions.scalar.code import Program, TooLong, walk

_MOST_TERMS = 300_000
_MOST_ELEMENTS = 18_000  # Each takes a few instructions, and it is slow to find that out.
_FEWEST_NUMBERS_TO_LOOP = 64  # Of a region's largest value.
_LONGEST_DENSE, _LONGEST_SPARSE = 500, 6000  # In elements. Longer straight code loses to loops.
_MOST_BIAS = 1.4  # Long code takes more than its count of cycles: it spills, and misses the cache.
_MOST_ELEMENTS_BY_ROWS = 5000  # Longer code by rows loses.
_MOST_FMAS_BY_ROWS = 4096  # It writes each one out.
_BYTES, _SHORTS, _LONGS = ({np.dtype(f"i{n}"), np.dtype(f"u{n}")} for n in (1, 2, 8))
_CYCLES_OF_A_SHUFFLE = 3  # Without AVX-512, which has one instruction for any.
_MOST_SCRATCH_BYTES = 1 << 20  # A core's own cache holds about that.
_L1_BYTES = 48 << 10  # From the next cache, a core loads about one vector in a cycle.
# A thread takes a part of the batch at a time. A briefer part is not worth waking one.
_BRIEFEST_PART, _MOST_PARTS = 1e-5, 256


class Kind(enum.Enum):
    """The first two have a problem in each lane of a vector."""

    STRAIGHT = enum.auto()  # Written out, so known zeros cost nothing.
    LOOPED = enum.auto()  # With loops over large values, so it is short and compiles quickly.
    BY_ROWS = enum.auto()


@dataclass(frozen=True, eq=False)
class CpuPlan:
    region: Region
    kind: Kind
    width: int
    stub: str
    scratch_bytes: int
    cycles: float
    is_long = is_teamed = False

    @property
    def cost(self) -> float:
        """In cycles for each problem."""
        return self.cycles / self.width

    def __str__(self) -> str:
        if self.kind is Kind.BY_ROWS:
            return "a problem's rows in vectors"
        return f"{self.width} problems to a vector" if self.width > 1 else "one problem at a time"

    def __repr__(self) -> str:
        return f"<a region of {len(self.region.body.ops)} ops, {self}>"

    def seconds(self, problems: int, cpu: Cpu) -> float:
        """Estimates its time on one core, so that no result depends on how many there are."""
        rate = vector_rate(cpu) if self.scratch_bytes <= _L1_BYTES else CPU_CLOCK
        computing = ceil_divide(problems, self.width) * self.cycles / rate
        return CPU_CALL + math.hypot(computing, self.region.moved_bytes(problems) / cpu.bandwidth)

    def compile(self, cpu: Cpu) -> None:
        runtime.loaded(self.stub, cpu)

    def call(
        self,
        operands: Sequence[jax.Array],
        shapes: Sequence[tuple[int, ...]],
        problems: int,
        cpu: Cpu,
        aliases: Sequence[tuple[int, int]],
    ) -> Sequence[jax.Array]:
        """It reshapes nothing, since XLA may copy an array that gains or loses an axis of 1."""
        region, groups = self.region, ceil_divide(problems, self.width)
        seconds = self.seconds(problems, cpu)
        briefest = _BRIEFEST_PART + 8 * sum(x.nbytes for x in region.sums) / cpu.bandwidth
        of_part = ceil_divide(groups, min(math.ceil(seconds / briefest), _MOST_PARTS))
        parts = [each.flat_shape(ceil_divide(groups, of_part)) for each in region.sums]
        pairs = zip([*shapes, *parts], region.results, strict=True)
        results = [jax.ShapeDtypeStruct(shape, access.type.dtype) for shape, access in pairs]
        accesses = [*region.operands, *region.results]
        flat = [x.flat_shape(problems) for x in accesses[: len(accesses) - len(parts)]] + parts
        sizes = [math.prod(x) * y.type.dtype.itemsize for x, y in zip(flat, accesses, strict=True)]
        under = {result: operand for operand, result in aliases}
        return jax.ffi.ffi_call(runtime.TARGET, results, input_output_aliases=dict(aliases))(
            *operands,
            **runtime.loaded(self.stub, cpu)._asdict(),
            numbers=np.array([problems, self.width, of_part, self.scratch_bytes], np.int64),
            sizes=np.array(sizes, np.int64),
            overwritten=np.array([under.get(nth, -1) for nth in range(len(results))], np.int64),
        )


def best_plan(region: Region, cpu: Cpu, problems: int) -> CpuPlan | None:
    """Returns None if no kernel holds the region. A batch of a few gets narrower vectors."""
    return _best_plan(region, cpu, min(1 << (problems - 1).bit_length(), cpu.vector_bytes // 4))


@_cache.remembered
def _best_plan(region: Region, cpu: Cpu, most_width: int) -> CpuPlan | None:
    elements, terms = count_elements(region.body), count_terms(region.body)
    if terms > _MOST_TERMS or elements > _MOST_ELEMENTS:
        return None
    write = functools.partial(draft, region, cpu, most_width)
    is_large = _largest(region.body.walk()) >= _FEWEST_NUMBERS_TO_LOOP
    may_be_sparse = _largest(x for x in region.body.walk() if x.kind in ("constant", "iota")) > 1
    longest = _LONGEST_SPARSE if may_be_sparse else _LONGEST_DENSE
    plan = None if is_large and elements + terms / 4 > longest else write(Kind.STRAIGHT)
    if (is_large or not plan) and (looped := write(Kind.LOOPED)):
        plan = plan if plan and _beats(plan, looped) else looped
    if elements <= _MOST_ELEMENTS_BY_ROWS and (rows := write(Kind.BY_ROWS)):
        plan = plan if plan and plan.cost <= rows.cost else rows
    return plan


def _beats(straight: CpuPlan, looped: CpuPlan) -> bool:
    bias = min(math.sqrt(len(straight.stub) / len(looped.stub)), _MOST_BIAS)
    return straight.cost * bias < looped.cost


def draft(region: Region, cpu: Cpu, most_width: int, kind: Kind) -> CpuPlan | None:
    """Returns None if no kernel of that kind holds the region."""
    try:
        is_by_rows = kind is Kind.BY_ROWS
        plan = _by_rows(region, cpu) if is_by_rows else _by_problems(region, cpu, most_width, kind)
    except TooLong:
        return None
    return plan if plan.scratch_bytes <= _MOST_SCRATCH_BYTES else None


def _by_problems(region: Region, cpu: Cpu, most_width: int, kind: Kind) -> CpuPlan:
    style = Style(math.inf, False, 0, vector_registers=cpu.registers, is_looped=kind is Kind.LOOPED)
    program = lower(region, 1, style)
    width = min(
        most_width,
        cpu.vector_bytes // (8 if _is_mostly_double(program) else _least_bytes(region, cpu)),
    )
    return CpuPlan(region, kind, width, *kernel.write_kernel(region, program, width))


def _by_rows(region: Region, cpu: Cpu) -> CpuPlan:
    types = [each.type for op in region.body.ops for each in op.results]
    largest = max((math.prod(each.shape) for each in types), default=1)
    is_straight = not any(is_heavy(x.kind) and x.kind != "product" for x in region.body.ops)
    is_straight &= not (region.sums or region.tables)
    if not is_straight or largest == 1 or any(x.is_shared for x in region.outputs):
        raise TooLong
    arrays = {each.dtype for each in types if math.prod(each.shape) > 1}
    has_doubles = any(dtypes.is_double(each.dtype) for each in types)
    item = 8 if has_doubles else _least_bytes(region, cpu)
    item = 2 if arrays <= _SHORTS | _BYTES else item
    lanes = min(1 << (largest - 1).bit_length(), cpu.vector_bytes // item)
    style = Style(0, False, 0, vector_registers=cpu.registers)
    products = {op.type.dtype for op in region.body.ops if op.kind == "product"}
    if cpu.dots_bytes and products and lanes >= 4 and products | arrays <= _BYTES:
        lanes, style = min(4 * lanes, cpu.vector_bytes), style._replace(dots_bytes=True)
    if count_terms(region.body) > _MOST_FMAS_BY_ROWS * lanes:
        raise TooLong
    shuffle = 1 if cpu.has_avx512 else _CYCLES_OF_A_SHUFFLE
    source, scratch_bytes, cycles = by_rows.write_kernel(
        region, lower(region, lanes, style), shuffle
    )
    # A core runs about twice as many instructions on half a vector, or less.
    cycles /= 1 + (2 * largest * item <= cpu.vector_bytes)
    return CpuPlan(region, Kind.BY_ROWS, 1, source, scratch_bytes, cycles)


def _largest(ops: Iterable[Op]) -> int:
    """Counts the real numbers of their largest result."""
    types = (each.type for op in ops for each in op.results)
    return max((math.prod(x.shape) * dtypes.count_parts(x.dtype) for x in types), default=0)


def _least_bytes(region: Region, cpu: Cpu) -> int:
    """Of a lane. With few registers, a product's 64-bit sums cannot have two each."""
    products = (op.type.dtype for op in region.body.walk() if op.kind == "product")
    return 8 if cpu.registers < 32 and not _LONGS.isdisjoint(products) else 4


def _is_mostly_double(program: Program) -> bool:
    doubles = [dtypes.is_double(x.dtype) for x in walk(program.body) if x.dtype.kind in "fc"]
    return 4 * sum(doubles) > len(doubles)
