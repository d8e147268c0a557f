"""Estimates a tiling's time from the rates of an H100's multiprocessor, scaled to the GPU."""

from __future__ import annotations

import math
from dataclasses import dataclass

from jax_sbgemm._plan import dtypes
from jax_sbgemm._plan.device import Gpu
from jax_sbgemm._plan.staging import accesses, wavefronts
from jax_sbgemm._plan.tiling import GROUP, STREAMED, WARP, Layout, Tiling, ceil_divide

LAUNCH_SECONDS = 2e-6

# In cycles of one multiprocessor, unless the name says otherwise.
_MEMORY_LATENCY = 1400
_BLOCK_START = 60
_MMA = 1.5
_ISSUE = 0.27
_DEPENDENT_ISSUE = 2.0
_L2_BYTES_PER_CYCLE = 22
_SECTOR_BYTES = 32
# The larger, the better the limits below overlap.
_OVERLAP = 4

_REGISTERS = 65536
_RESIDENT_THREADS = 2048
_RESIDENT_BLOCKS = 32


@dataclass
class _Work:
    """A block's demands: warp instructions, and cycles of the arithmetic and of shared memory."""

    instructions: float = 0
    arithmetic: float = 0
    shared: float = 0
    traffic_bytes: float = 0

    def add(self, times: float, other: _Work) -> None:
        self.instructions += times * other.instructions
        self.arithmetic += times * other.arithmetic
        self.shared += times * other.shared
        self.traffic_bytes += times * other.traffic_bytes


def estimate_seconds(tiling: Tiling, gpu: Gpu, count_conflicts: bool = True) -> float:
    work = _block_work(tiling, gpu, count_conflicts)
    busy = _overlap(work.instructions * _ISSUE, work.arithmetic, work.shared) + _BLOCK_START
    blocks = ceil_divide(tiling.blocks, gpu.multiprocessors)

    # One block alone waits for memory, then runs as fast as its few warps can issue.
    tasks = tiling.kept_members * tiling.engine.workers * tiling.slices
    warps = ceil_divide(min(tasks, tiling.threads), WARP)
    computing = max(busy, work.instructions / warps * _DEPENDENT_ISSUE)
    waiting = _MEMORY_LATENCY * (tiling.turns - 1) / max(tiling.stages - 1, 1)
    lifetime = 1.5 * _MEMORY_LATENCY + max(computing, waiting)
    waves = max(1, blocks / resident_blocks(tiling, gpu))

    cycles = _overlap(
        _unique_bytes(tiling) / gpu.bandwidth * gpu.clock,
        tiling.blocks * work.traffic_bytes / gpu.multiprocessors / _L2_BYTES_PER_CYCLE,
        blocks * busy,
        waves * lifetime,
    )
    return cycles / gpu.clock + LAUNCH_SECONDS * (3 if tiling.parts > 1 else 1)


def registers(tiling: Tiling) -> int:
    """Roughly what a thread needs for its sums and one step's fragments."""
    name, rows, columns, depths = tiling.engine
    formula = tiling.call.geometry.formula
    words = ceil_divide(formula.accumulator.itemsize, 4)
    sums = rows.held * columns.held * words
    if name != "fma":
        sums = rows.held * columns.held * 2 * (formula.dtype.itemsize if name == "limb" else 1)
    fragments = 0
    for role in "AB":
        count, width = accesses(tiling, role, tiling.layouts[role])
        fragments += count * ceil_divide(width, 4)
    if name == "fma":
        fragments = max(fragments, (rows.held + columns.held) * min(depths.held, 2) * words)
    return sums + fragments + (28 if tiling.block.kernel == "small" else 44)


def _overlap(*limits: float) -> float:
    return sum(limit**_OVERLAP for limit in limits) ** (1 / _OVERLAP)


def resident_blocks(tiling: Tiling, gpu: Gpu) -> int:
    limits = (
        gpu.shared_bytes // (tiling.shared_bytes + 1024),
        _REGISTERS // (tiling.threads * registers(tiling)),
        _RESIDENT_THREADS // tiling.threads,
        _RESIDENT_BLOCKS,
    )
    return max(1, min(limits))


def _unique_bytes(tiling: Tiling) -> int:
    call, total = tiling.call, 0
    for role, buffer in call.buffers.items():
        extents = (
            extent for extent, stride in zip(call.extents, buffer.strides, strict=True) if stride
        )
        copies = 2 * tiling.parts if role == "D" and tiling.parts > 1 else 1
        total += math.prod(extents) * buffer.dtype.itemsize * copies
    return total


def _block_work(tiling: Tiling, gpu: Gpu, count_conflicts: bool) -> _Work:
    def shared_work(role: str) -> _Work:
        count, width = accesses(tiling, role, tiling.layouts[role])
        if count_conflicts:
            return _Work(count, shared=max(count, wavefronts(tiling, role, tiling.layouts[role])))
        return _Work(count, shared=count * max(1, width / 6))

    step = _arithmetic(tiling, gpu)
    step.add(1, shared_work("A"))
    step.add(1, shared_work("B"))

    _, rows, columns, depths = engine = tiling.engine
    sums = rows.held * columns.held * (1 if engine.name == "fma" else 2)
    shuffles = sums * math.log2(depths.threads) if engine.name == "fma" else 0
    finish = _Work(25 + 2 * sums + 2 * shuffles, shared=shuffles)
    for role in {"C", "D"} & tiling.layouts.keys():
        finish.add(1, shared_work(role))

    warps = tiling.threads // WARP
    tasks = tiling.kept_members * engine.workers * tiling.slices
    pieces = tiling.steps * tiling.block.sizes[GROUP] // tiling.kept_members
    work = _Work(instructions=warps * (80 + 60 * tiling.turns))
    work.add(ceil_divide(tasks, WARP) * tiling.turns * ceil_divide(pieces, tiling.slices), step)
    work.add(ceil_divide(tasks, WARP), finish)
    for role, layout in tiling.layouts.items():
        work.add(tiling.turns if role in STREAMED else 1, _copy(layout))
    return work


def _copy(layout: Layout) -> _Work:
    line = layout.elements if layout.flat else layout.dimensions[2].size
    line_bytes = line * layout.item_bytes + 16 * layout.skewed
    lines = layout.elements // line
    warp_copies = ceil_divide(lines * ceil_divide(line_bytes, layout.copy_bytes), WARP)
    return _Work(
        instructions=warp_copies * (8 if layout.flat else 22 if layout.skewed else 12),
        shared=warp_copies * max(2, layout.copy_bytes / 4),
        traffic_bytes=lines * max(line_bytes, _SECTOR_BYTES),
    )


def _arithmetic(tiling: Tiling, gpu: Gpu) -> _Work:
    """One warp's step, loads apart."""
    name, rows, columns, depths = tiling.engine
    formula = tiling.call.geometry.formula
    a_bytes, b_bytes = (tiling.layouts[role].item_bytes for role in "AB")
    elements = (rows.held + columns.held) * depths.held
    if name == "fma":
        accumulator = formula.accumulator
        count = rows.held * columns.held * depths.held
        wide = accumulator.itemsize >= (16 if dtypes.is_complex(accumulator) else 8)
        count *= 4 if dtypes.is_complex(accumulator) or (wide and accumulator.kind != "f") else 1
        slowdown = 2 if dtypes.is_integer(accumulator) else gpu.double_slowdown if wide else 1
        unpacking = elements if min(a_bytes, b_bytes) < 4 else 0
        return _Work(count + unpacking, arithmetic=count * slowdown / 4)

    count = rows.held // 2 * columns.held
    if name == "limb":
        places = formula.dtype.itemsize
        count *= sum(p + q < places for p in range(a_bytes) for q in range(b_bytes))
    packing = elements * max(a_bytes, b_bytes) / (2 if name == "limb" else 4)
    return _Work(count + packing, arithmetic=max(count * _MMA, packing / 2))
