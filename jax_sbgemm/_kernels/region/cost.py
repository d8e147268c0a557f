"""Counts what a warp of a region's kernel does, and estimates the kernel's time from that."""

from typing import NamedTuple

from jax_sbgemm._ir import Gpu, ceil_divide, dtypes
from jax_sbgemm._ir.region import Region
from jax_sbgemm._kernels.calibration import REGION, RegionCosts
from jax_sbgemm._kernels.common.hardware import MOST_REGISTERS, WARP
from jax_sbgemm._kernels.region import allocation, bank_conflicts
from jax_sbgemm._kernels.region.code import Kind
from jax_sbgemm._kernels.region.emitter import Emitted

# Beyond the values that are alive: for addresses, masks, and loads that start early.
_SPARE_REGISTERS, _REGISTER_SLACK = 32, 1.1


class Work(NamedTuple):
    single: float  # Instructions on 32 bits.
    double: float  # And on 64.
    accesses: int  # To shared memory, and shuffles.
    wavefronts: int
    barriers: int
    registers: int  # It may be more than a thread can have.
    # Copied between global and shared memory: for each problem, and for all of a block's.
    own_bytes: int
    common_bytes: int
    gaps: int  # Where padding breaks a problem's copies.
    strided: int  # Its elements that are copied one by one.

    @property
    def length(self) -> float:
        return self.single + self.double + self.accesses


class Blocks(NamedTuple):
    lanes: int
    threads: int
    occupancy: int


def count_work(region: Region, emitted: Emitted, lanes: int) -> Work:
    """Also spaces the buffers."""
    lines = emitted.lines
    traffic = bank_conflicts.space_buffers(lines, lanes)
    shuffles = int(sum(each.instructions for each in lines if each.kind is Kind.SHUFFLE))
    arithmetic = [each for each in lines if each.kind in (Kind.ARITHMETIC, Kind.UPDATE)]
    double = sum(each.instructions for each in arithmetic if dtypes.is_double(each.dtype))
    copied = (each for each in emitted.inputs + emitted.outputs if each.stride)
    ports = region.inputs + region.outputs
    return Work(
        single=sum(each.instructions for each in arithmetic) - double,
        double=double / 2,
        accesses=traffic.instructions + shuffles,
        wavefronts=traffic.wavefronts + shuffles,
        barriers=sum(each.kind is Kind.BARRIER for each in lines),
        own_bytes=sum(x.nbytes for x in ports if not x.is_shared),
        common_bytes=sum(x.nbytes for x in ports if x.is_shared),
        strided=sum(x.size for x in ports if x.strides),
        gaps=sum(x.size // x.pitch if x.pitch > x.row else x.stride > x.size for x in copied),
        registers=round(_SPARE_REGISTERS + _REGISTER_SLACK * allocation.most_alive(lines)),
    )


def seconds(
    work: Work, block: Blocks, problems: int, moved: int, gpu: Gpu, costs: RegionCosts = REGION
) -> float:
    """`moved` is in bytes of global memory."""
    teams, warps = block.threads // block.lanes, block.threads // WARP
    blocks = ceil_divide(ceil_divide(problems, teams), gpu.sm_count)  # Of one SM.
    length = work.length * (1 + costs.spill * max(work.registers / MOST_REGISTERS - 1, 0))
    issued = length + work.double * (gpu.double_slowdown - 1)
    of_problem = costs.byte * work.own_bytes + costs.strided * work.strided + costs.gap * work.gaps
    copying = teams * of_problem + costs.byte * work.common_bytes
    waiting = costs.latency + costs.barrier * work.barriers
    alone = waiting + costs.lone_issue * issued + costs.lone_access * work.accesses
    # Long code misses the instruction cache. A block's warps keep in step, and share the misses.
    missing = length * min(length / costs.cached_length, 1) ** costs.onset
    limits = (
        moved / gpu.bandwidth * gpu.clock,
        blocks * costs.block,
        blocks * warps * issued * costs.issue,
        blocks * warps**costs.sharing * missing * costs.miss,
        blocks * (warps * work.wavefronts * costs.wavefront + copying),
        max(blocks / block.occupancy, 1) * alone,
    )
    cycles = sum(each**costs.overlap for each in limits) ** (1 / costs.overlap)
    return (costs.launch + costs.fetch * length + cycles) / gpu.clock
