"""A region as a kernel with so many lanes to a problem: its source, its launch and its time."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
from jax import lax

from jax_sbgemm._ir import ArrayType, Gpu, ceil_divide
from jax_sbgemm._kernels.common.hardware import MOST_REGISTERS, WARP, occupancy
from jax_sbgemm._kernels.plan import Launch, call_kernel, compile_all
from jax_sbgemm._regions.cuda import allocation, cost
from jax_sbgemm._regions.cuda.cost import Work
from jax_sbgemm._regions.cuda.stub import write_stub
from jax_sbgemm._regions.ir import Access, Region
from jax_sbgemm._regions.lower import mma_sums
from jax_sbgemm._regions.lower.blocks import lower
from jax_sbgemm._regions.lower.product import suits_tensor_cores
from jax_sbgemm._regions.lower.team import Style
from jax_sbgemm._regions.scalar.allocation import lives_of_buffers
from jax_sbgemm._regions.scalar.code import Buffer, Program, TooLong
from jax_sbgemm._regions.scalar.opcodes import Opcode

THREADS = (32, 64, 128, 256)
_MOST_BYTES_OF_A_THREAD = 1800  # With more in shared memory, an SM has under four warps of them.
# By our count, which is up to a tenth above the compiler's, as that reorders the code.
_REGISTERS_THAT_FIT = 280
TOLERABLE_REGISTERS = 450  # Some spills are better than a cut.
_AT_FLOOR = 1.04  # An estimate, over the memory floor.
# With its copies, such code about fills the 128 KB of an H100's instruction cache.
LONG_CODE = 6000
LARGE_BATCH = 1 << 20
_BUSY_SMS = 3 / 4  # Blocks are smaller if they would keep a lesser share busy.
# The blocks' parts of a sum add at most this much traffic, unless SMs would go without a block.
_SHARE_OF_PARTS = 1 / 32


@dataclass(frozen=True, eq=False)
class RegionPlan:
    region: Region
    lanes: int
    threads: int
    shared_bytes: int
    work: Work
    stub: str = ""

    def __str__(self) -> str:
        team = f"{self.lanes} lanes" if self.lanes > 1 else "a thread"
        return f"{team} to a problem"

    def __repr__(self) -> str:
        return f"<a region of {len(self.region.body.ops)} ops, {self}>"

    @property
    def is_long(self) -> bool:
        """Long code misses the instruction cache, and needs more lanes than would be best."""
        return self.lanes > 1 and self.work.length >= LONG_CODE

    @property
    def is_teamed(self) -> bool:
        return self.lanes > 1

    def compile(self, gpu: Gpu) -> None:
        compile_all([self.stub], gpu)

    def occupancy(self, gpu: Gpu) -> int:
        registers = min(self.work.registers, MOST_REGISTERS)
        return occupancy(self.threads, registers, self.shared_bytes, gpu)

    def blocks(self, gpu: Gpu) -> cost.Blocks:
        return cost.Blocks(self.lanes, self.threads, self.occupancy(gpu))

    def seconds(self, problems: int, gpu: Gpu) -> float:
        """Estimates the kernel's time."""
        if not (block := self.blocks(gpu)).occupancy:
            return math.inf
        return cost.seconds(self.work, block, problems, self.region.moved_bytes(problems), gpu)

    def launch(self, problems: int, gpu: Gpu) -> Launch:
        region, teams = self.region, self.threads // self.lanes
        groups = ceil_divide(problems, teams)
        part_bytes = sum(each.nbytes for each in region.sums) or 1
        affordable = _SHARE_OF_PARTS * region.moved_bytes(problems) / part_bytes
        parts = min(groups, max(int(affordable), gpu.sm_count), gpu.sm_count * self.occupancy(gpu))
        sizes = fixed_sizes(region)

        def axes(access: Access, first: int) -> list[int]:
            return [first] * (not access.total) + [2 + sizes.index(_row_size(access))]

        accesses = [(x, 0) for x in region.operands + region.results]
        accesses[len(accesses) - len(region.sums) :] = ((x, 1) for x in region.sums)
        results = accesses[len(region.operands) :]
        return Launch(
            results=[
                ArrayType(x.flat_shape((problems, parts)[axis]), x.type.dtype)
                for x, axis in results
            ],
            threads=self.threads,
            shared_bytes=self.shared_bytes,
            axis_of_dimension=[axis for each in accesses for axis in axes(*each)],
            item_sizes=[access.type.dtype.itemsize for access, _ in accesses],
            fixed_extents=[problems, 0, *sizes],
            block_extents=([0, 1] if region.sums else [teams, 0]) + [0] * len(sizes),
        )

    def call(
        self,
        operands: Sequence[jax.Array],
        _: object,
        problems: int,
        gpu: Gpu,
        aliases: Sequence[tuple[int, int]],
    ) -> Sequence[jax.Array]:
        flat = [
            lax.reshape(each, access.flat_shape(problems))
            for each, access in zip(operands, self.region.operands, strict=True)
        ]
        launch = self.launch(problems, gpu)._replace(aliases=aliases)
        return call_kernel(self.stub, lambda _: launch, flat, gpu)


def fixed_sizes(region: Region) -> list[int]:
    """Lists the sizes of the handler's axes, after the problems' and the sums' parts'."""
    return sorted(set(map(_row_size, region.operands + region.results)))


def _row_size(access: Access) -> int:
    return access.flat_shape(1)[-1]


class Draft(NamedTuple):
    """A plan that still lacks its stub, which takes a while to write."""

    plan: RegionPlan
    program: Program
    offsets: dict[Buffer, int]
    is_compact: bool
    problems: int  # The batch for which it is ranked.

    def seconds(self, gpu: Gpu) -> float:
        return self.plan.seconds(self.problems, gpu)

    def finished(self, gpu: Gpu) -> RegionPlan:
        plan, region = self.plan, self.plan.region
        floor = region.moved_bytes(self.problems) / gpu.bandwidth
        stub = write_stub(
            region,
            self.program,
            self.offsets,
            is_at_floor=self.seconds(gpu) < _AT_FLOOR * floor,
            axes=2 + len(fixed_sizes(region)),
            lanes=plan.lanes,
            threads=plan.threads,
            blocks=max(plan.occupancy(gpu), 1),
        )
        return replace(plan, stub=stub)


def draft(
    region: Region,
    lanes: int,
    gpu: Gpu,
    threads: Sequence[int] = THREADS,
    is_compact: bool = False,
    problems: int = LARGE_BATCH,
    prefetches: bool = False,
) -> Draft:
    """Lowers the region, and picks the size of block that is estimated fastest."""
    drafts, threads = list[Draft](), [x for x in threads if x >= lanes]
    threads[1:] = (x for x in threads[1:] if problems * lanes / x > gpu.sm_count * _BUSY_SMS)
    for most_kept in _amounts_to_keep(region, lanes):
        style = Style(most_kept, is_compact, mma_sums.most_padding(gpu), prefetches)
        try:
            program, work = _written(_without_strides(region), lanes, style)
        except TooLong:  # Keeping less makes longer code. The drafts so far still hold.
            if drafts:
                break
            raise
        work, lives = cost.with_strides(work, region), lives_of_buffers(program, [Opcode.BARRIER])
        for count in threads:
            offsets, size = allocation.place(program, lives, count // lanes)
            plan = RegionPlan(region, lanes, count, size, work)
            drafts.append(Draft(plan, program, offsets, is_compact, problems))
        if work.registers <= _REGISTERS_THAT_FIT:
            break
    return min(drafts, key=lambda x: (x.plan.work.registers > TOLERABLE_REGISTERS, x.seconds(gpu)))


@functools.lru_cache(maxsize=16)
def _written(region: Region, lanes: int, style: Style) -> tuple[Program, Work]:
    program = lower(region, lanes, style)
    return program, cost.count_work(region, program)


def _without_strides(region: Region) -> Region:
    """Drops the strides, so that the levels of an associative scan share their code."""

    def plain(access: Access) -> Access:
        return Access(
            access.type, total=access.total if access.is_shared else 0, steps=access.steps
        )

    return region._replace(
        inputs=(*map(plain, region.inputs),), outputs=(*map(plain, region.outputs),)
    )


def _amounts_to_keep(region: Region, lanes: int) -> list[float]:
    """Lists how many words a lane may keep in registers. Those after the first that fits lose."""
    if lanes >= WARP and any(map(suits_tensor_cores, region.body.walk())):
        return [160, 32]
    if lanes > 1:
        return [32]
    own_bytes = sum(x.nbytes for x in region.inputs + region.outputs if not x.is_shared)
    return [math.inf, 360, 120] if own_bytes <= _MOST_BYTES_OF_A_THREAD else [math.inf]
