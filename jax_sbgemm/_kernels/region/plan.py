"""A region as a kernel with so many lanes to a problem: its source, its launch and its time."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
from jax import lax

from jax_sbgemm._ir import ArrayType, Gpu, ceil_divide
from jax_sbgemm._ir.region import Port, Region
from jax_sbgemm._kernels.calibration import REGION
from jax_sbgemm._kernels.common.hardware import SCHEDULERS, WARP, occupancy
from jax_sbgemm._kernels.plan import Launch, call_kernel
from jax_sbgemm._kernels.region import allocation
from jax_sbgemm._kernels.region.code import Kind, count_words
from jax_sbgemm._kernels.region.emitter import emit
from jax_sbgemm._kernels.region.stub import write_stub

_MOST_REGISTERS = 255
_MOST_BLOCKS = 32  # On an SM.
_MOST_THREADS = 256
# The blocks of an SM must have this much in flight, or memory idles.
_FEWEST_BYTES_OF_A_BLOCK = 2048
# A block of a sum takes at least this many groups, unless SMs would go without a block.
_GROUPS_OF_A_PART = 16


@dataclass(frozen=True, eq=False)
class RegionPlan:
    region: Region
    lanes: int
    threads: int
    shared_bytes: int
    registers: int  # An estimate, which may be more than a thread can have.
    # Of one warp's code.
    instructions: float
    wavefronts: float
    barriers: int
    stub: str

    def __str__(self) -> str:
        team = f"{self.lanes} lanes" if self.lanes > 1 else "a thread"
        return f"{team} to a problem"

    def __repr__(self) -> str:
        return f"<a region of {len(self.region.steps)} steps, {self}>"

    def occupancy(self, gpu: Gpu) -> int:
        registers = min(self.registers, _MOST_REGISTERS)
        return min(occupancy(self.threads, registers, self.shared_bytes, gpu), _MOST_BLOCKS)

    def seconds(self, problems: int, gpu: Gpu) -> float:
        """An estimate."""
        region, teams, warps = self.region, self.threads // self.lanes, self.threads // WARP
        blocks = ceil_divide(problems, teams)
        blocks_of_an_sm = ceil_divide(blocks, gpu.sm_count)
        spills = max(self.registers - _MOST_REGISTERS, 0) / _MOST_REGISTERS
        instructions = self.instructions * (1 + REGION.spill * spills)
        if any(each.dtype.name in ("float64", "complex128") for each in region.types):
            instructions *= gpu.double_slowdown / 2

        ports = region.inputs + region.outputs
        staged = sum(x.nbytes * (1 if x.is_shared else teams) for x in ports)
        strided = sum(x.size * teams / WARP for x in ports if x.strides)
        alone = REGION.latency + instructions * REGION.lone_issue + self.barriers * REGION.barrier
        limits = (
            region.moved_bytes(problems) / gpu.bandwidth * gpu.clock,
            blocks_of_an_sm * warps * instructions * REGION.issue / SCHEDULERS,
            blocks_of_an_sm
            * (warps * self.wavefronts + staged * REGION.byte + strided * REGION.strided),
            max(blocks_of_an_sm / self.occupancy(gpu), 1) * alone,
        )
        cycles = sum(each**REGION.overlap for each in limits) ** (1 / REGION.overlap)
        return (REGION.launch + REGION.fetch * instructions + cycles) / gpu.clock

    def launch(self, problems: int, gpu: Gpu) -> Launch:
        """The handler sees a row for each problem, or a flat array if a batch axis is lacking."""
        region, teams = self.region, self.threads // self.lanes
        groups = ceil_divide(problems, teams)
        parts = max(min(groups, gpu.sm_count), groups // _GROUPS_OF_A_PART)
        parts = min(parts, gpu.sm_count * self.occupancy(gpu))
        sizes = fixed_sizes(region)

        def axes(port: Port, first: int) -> list[int]:
            return [first] * (not port.total) + [2 + sizes.index(port.total or port.size)]

        ports = [(x, 0) for x in region.inputs + region.outputs] + [(x, 1) for x in region.sums]
        results = ports[len(region.inputs) :]
        return Launch(
            results=[
                ArrayType(((problems, parts)[axis], x.size), x.type.dtype) for x, axis in results
            ],
            threads=self.threads,
            shared_bytes=self.shared_bytes,
            axis_of_dimension=[axis for each in ports for axis in axes(*each)],
            item_sizes=[port.type.dtype.itemsize for port, _ in ports],
            fixed_extents=[0, 0, *sizes],
            block_extents=([0, 1] if region.sums else [teams, 0]) + [0] * len(sizes),
        )

    def call(self, operands: Sequence[jax.Array], problems: int, gpu: Gpu) -> Sequence[jax.Array]:
        """The outputs, and then each block's part of the sums. Only their sizes are right."""
        flat = [
            lax.reshape(each, [port.total] if port.total else [problems, port.size])
            for each, port in zip(operands, self.region.inputs, strict=True)
        ]
        return call_kernel(self.stub, lambda _: self.launch(problems, gpu), flat, gpu)


def fixed_sizes(region: Region) -> list[int]:
    """The handler's axes, after those of the problems and of the sums' parts."""
    return sorted({x.total or x.size for x in region.inputs + region.outputs + region.sums})


def make_plan(region: Region, lanes: int) -> RegionPlan:
    emitted = emit(region, lanes)
    emitted = emitted._replace(lines=allocation.without_idle_barriers(emitted.lines))
    moved = sum(x.nbytes for x in region.inputs + region.outputs if not x.is_shared)
    threads = max(lanes, WARP)
    while threads < _MOST_THREADS and threads // lanes * moved < _FEWEST_BYTES_OF_A_BLOCK:
        threads *= 2
    offsets, shared_bytes = allocation.place_buffers(emitted, threads // lanes)

    accesses = [x for x in emitted.lines if x.buffer]
    words = sum(count_words(each.dtype) for each in accesses)
    axes = 2 + len(fixed_sizes(region))
    return RegionPlan(
        region,
        lanes,
        threads,
        shared_bytes,
        registers=REGION.spare_registers + allocation.most_alive(emitted.lines),
        instructions=sum(each.instructions for each in emitted.lines) + words * REGION.access,
        wavefronts=words * (REGION.own_word if lanes == 1 else REGION.team_word),
        barriers=sum(each.kind is Kind.BARRIER for each in emitted.lines),
        stub=write_stub(
            region, emitted, offsets, axes=axes, lanes=lanes, threads=threads, blocks=1
        ),
    )
