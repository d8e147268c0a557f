"""Counts what a warp of a region's kernel does, and estimates the kernel's time from that."""

import collections
from typing import NamedTuple

from jax_sbgemm._ir import Gpu, ceil_divide, dtypes
from jax_sbgemm._kernels.calibration import H100, REGION, RegionCosts
from jax_sbgemm._kernels.common.hardware import MOST_REGISTERS, WARP
from jax_sbgemm._regions.cuda import allocation, bank_conflicts
from jax_sbgemm._regions.cuda.instructions import count_instructions
from jax_sbgemm._regions.ir import Region
from jax_sbgemm._regions.scalar.code import Buffer, Program, walk
from jax_sbgemm._regions.scalar.opcodes import Opcode

# Beyond the values that are alive: for addresses, masks, and loads that start early.
_SPARE_REGISTERS = 16
# The fitted costs cover the copies of so many arrays. Each has code of its own, which runs once, so
# with many more a warp mostly waits for instructions.
_USUAL_ARRAYS, _INSTRUCTIONS_OF_A_COPY = 36, 160
_LINES_OF_A_WAVEFRONT = 2  # Of the L1 cache, which shares its time with shared memory.
# A block waits for its slowest warp. Only longer code gains more from warps that share its misses.
_WAIT_FOR_SLOWEST, _LONGEST_FOR_ONE_WARP = 1.08, 5000
# What runs the instructions that are no arithmetic.
_UNITS = {
    Opcode.SHUFFLE: "shuffle",
    Opcode.VOTE: "shuffle",
    Opcode.WARP_VOTE: "shuffle",
    Opcode.MMA: "mma",
    Opcode.BARRIER: "barrier",
}


class Work(NamedTuple):
    """What a warp runs for one group of problems, through all its loops."""

    single: float  # Instructions on 32 bits.
    double: float  # And on 64.
    mma: float
    accesses: float  # To shared memory, and shuffles.
    wavefronts: float
    barriers: float
    length: float  # Of the code, in instructions.
    registers: int  # It may be more than a thread can have.
    # Copied between global and shared memory: for each problem, and for all of a block's.
    own_bytes: int
    common_bytes: int
    gaps: int  # Where padding breaks a problem's copies.
    strided: int  # Its copies that each work out their own address.
    waits: int  # For those copies.
    is_uneven: bool = False  # Whether a block's warps leave a loop at different times.


class Blocks(NamedTuple):
    lanes: int
    threads: int
    occupancy: int


def count_work(region: Region, program: Program) -> Work:
    """Counts as if no access had strides. Also spaces the buffers."""
    traffic = bank_conflicts.space_buffers(program.body, program.lanes)
    counts: dict[str, float] = collections.defaultdict(float)
    length = 0.0
    for each in walk(program.body):
        unit = _UNITS.get(each.opcode) or ("double" if dtypes.is_double(each.dtype) else "single")
        if unit == "mma" and not dtypes.is_double(each.dtype.base):
            unit = "single"
        instructions = count_instructions(each) / (2 if unit == "double" else 1)
        counts[unit] += instructions * each.repeats
        length += instructions
        if each.opcode is Opcode.FETCH:
            counts["fetched"] += max(each.immediates[2] / _LINES_OF_A_WAVEFRONT, 1) * each.repeats
    accesses = region.inputs + region.outputs
    copies = _INSTRUCTIONS_OF_A_COPY * max(len(accesses) - _USUAL_ARRAYS, 0)
    counts["single"] += copies
    length += copies
    waits = max((x.steps for x in region.inputs), default=0)
    if any(each.opcode is Opcode.COPY_IN for each in program.body):
        # A step's work hides as much of the next one's wait.
        issued = counts["single"] + counts["double"] + traffic.instructions
        waits = max(waits - int(issued * REGION.lone_issue / REGION.latency), 0)
    copied = zip(accesses, program.inputs + program.outputs, strict=True)
    return Work(
        single=counts["single"],
        double=counts["double"],
        mma=counts["mma"],
        accesses=traffic.instructions + counts["shuffle"],
        wavefronts=traffic.wavefronts + counts["shuffle"] + counts["fetched"],
        barriers=counts["barrier"],
        length=length + traffic.written,
        registers=_SPARE_REGISTERS + allocation.most_alive(program.body),
        own_bytes=sum(x.nbytes * x.slices for x in accesses if not x.is_shared),
        common_bytes=sum(x.nbytes * x.slices for x in accesses if x.is_shared),
        gaps=sum(_count_gaps(buffer) * access.slices for access, buffer in copied if buffer.stride),
        strided=0,
        waits=1 + waits + bool(region.tables),
        is_uneven=any(each.opcode is Opcode.WARP_VOTE for each in walk(program.body)),
    )


def with_strides(work: Work, region: Region) -> Work:
    accesses = (each for each in region.inputs + region.outputs if each.strides)
    return work._replace(strided=sum(x.size // (x.chunk or 1) * x.slices for x in accesses))


def _count_gaps(buffer: Buffer) -> int:
    return buffer.size // buffer.pitch if buffer.pitch > buffer.row else buffer.stride > buffer.size


def seconds(
    work: Work, block: Blocks, problems: int, moved: int, gpu: Gpu, costs: RegionCosts = REGION
) -> float:
    """`moved` is in bytes of global memory."""
    teams, warps = block.threads // block.lanes, block.threads // WARP
    blocks = ceil_divide(ceil_divide(problems, teams), gpu.sm_count)  # Of one SM.
    growth = 1 + costs.spill * max(work.registers - MOST_REGISTERS, 0) / work.length
    length, run = work.length * growth, (work.single + work.double + work.accesses) * growth
    mma = costs.mma * H100.rates.double / gpu.rates.double
    issued = run + work.double * (gpu.double_slowdown - 1) + work.mma * mma
    of_problem = costs.byte * work.own_bytes + costs.strided * work.strided + costs.gap * work.gaps
    copying = teams * of_problem + costs.byte * work.common_bytes
    waiting = costs.latency * work.waits + costs.barrier * work.barriers
    alone = waiting + costs.lone_issue * issued
    # Long code misses the instruction cache. A block's warps keep in step, and share the misses.
    missing = length * min(length / costs.cached_length, 1) ** costs.onset
    limits = (
        moved / gpu.bandwidth * gpu.clock,
        blocks * costs.block,
        blocks * warps * issued * costs.issue,
        blocks * warps**costs.sharing * missing * costs.miss,
        blocks * (warps * work.wavefronts * costs.wavefront + copying),
        max(blocks / block.occupancy, 1) * alone * (1 + costs.one_warp * (warps == 1)),
    )
    cycles = sum(each**costs.overlap for each in limits) ** (1 / costs.overlap)
    # A block's warps all wait at the same times, and few blocks cannot fill each other's waits.
    cycles *= 1 + costs.lockstep / block.occupancy**2
    if work.is_uneven and warps > 1 and work.length < _LONGEST_FOR_ONE_WARP:
        cycles *= _WAIT_FOR_SLOWEST
    return (costs.launch + costs.fetch * length + cycles) / gpu.clock
