"""Estimates a tiling's time from what a block asks of each part of a multiprocessor."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from jax_sbgemm._plan import dtypes
from jax_sbgemm._plan.banks import accesses, share_of_accesses, share_of_tasks, wavefronts
from jax_sbgemm._plan.device import KNOWN_GPUS, Gpu
from jax_sbgemm._plan.occupancy import RESERVED_SHARED_BYTES, SCHEDULERS
from jax_sbgemm._plan.staging import pieces, split_sectors
from jax_sbgemm._plan.tiling import (
    DEPTH,
    L1_STEP_BYTES,
    LINE_BYTES,
    NONE,
    SECTOR_BYTES,
    STREAMED,
    WARP,
    Tiling,
    ceil_divide,
    round_up,
)


class Costs(NamedTuple):
    """In cycles of one multiprocessor, fitted to an H100: see docs/architecture.md."""

    launch: float = 5050
    second_launch: float = 6000
    # Of issuing one warp instruction: with enough warps, and for a warp on its own.
    issue: float = 0.162
    lone_issue: float = 0.852
    # Of the units that multiply, for one warp instruction.
    fma: float = 0.346
    integer_fma: float = 0.57
    double_fma: float = 0.579
    mma: float = 2.67
    limb_mma: float = 2.05
    double_mma: float = 7.89
    packing: float = 0.541
    wavefront: float = 0.901
    # How many times longer a warp on its own takes over them, with one scheduler's share.
    lone_arithmetic: float = 7.27
    lone_limb_arithmetic: float = 4
    # Of the path to the L2 cache.
    request: float = 1.52
    byte: float = 0.00915
    split_sector: float = 0.279
    partial_write: float = 4.42
    narrow_copy: float = 3.9
    # The share by which memory is slower for rows that come 128 bytes a turn: if those are one
    # cache line, and if they straddle two.
    piecemeal: float = 0.03
    straddling: float = 0.15
    # How many times longer a stream of narrow copies takes where it finds no room in the L1 cache.
    cramped: float = 1.27
    first_wait: float = 1550
    later_wait: float = 2020
    limb_wait: float = 25
    barrier: float = 528
    # How many times longer a block waits for its own bytes, among those of the others.
    queueing: float = 2.12
    # Instructions beside the products and their loads.
    start: float = 12
    turn: float = 199
    task: float = 31.7
    seat: float = 6.89
    fold: float = 43.9
    widening: float = 4.23
    limb_packing: float = 4.57
    result: float = 4.87
    addend: float = 7.06
    flat_copy: float = 24.2
    line_copy: float = 34
    skewed_copy: float = 63.6
    skewed_store: float = 258
    # The exponents with which limits add up; the larger, the better they overlap.
    core_overlap: float = 2.53
    overlap: float = 5.66
    latency_overlap: float = 3.68
    # The exponent with which it hurts that a block's warps do not fill the schedulers evenly.
    unevenness: float = 0.452
    # The exponent with which it hurts that they share schedulers, in a deep block that widens f32.
    crowding: float = 0.25
    # The exponent with which a limb product of half the depth is quicker.
    half_step: float = 0.497


COSTS = Costs()
_FITTED_RATES = KNOWN_GPUS["sm_90"].rates


@dataclass
class _Work:
    instructions: float = 0
    arithmetic: float = 0
    wavefronts: float = 0
    traffic: float = 0
    lone: float = 0  # Cycles, for a block on its own.

    def add(self, times: float, other: _Work) -> None:
        self.instructions += times * other.instructions
        self.arithmetic += times * other.arithmetic
        self.wavefronts += times * other.wavefronts
        self.traffic += times * other.traffic
        self.lone += times * other.lone


def estimate_seconds(
    tiling: Tiling,
    gpu: Gpu,
    count_conflicts: bool = True,
    costs: Costs = COSTS,
    follower: Tiling | None = None,
) -> float:
    work = _timed_work(tiling, gpu, count_conflicts, costs)
    moved = unique_bytes(tiling) + sum(_lost_bytes(tiling, role, costs) for role in "AB")
    if follower:
        work.add(tiling.turns, _timed_work(follower, gpu, count_conflicts, costs))
        moved += unique_bytes(follower)
    limits = work.instructions * costs.issue, work.arithmetic, work.wavefronts * costs.wavefront
    busy = _overlap(limits, costs.core_overlap)
    blocks = ceil_divide(tiling.blocks, gpu.multiprocessors)

    # One block alone waits for memory, then runs as fast as its few warps can issue.
    computing = max(busy, work.lone) + tiling.turns * costs.barrier
    waiting = costs.later_wait * (tiling.turns - 1) / max(tiling.stages - 1, 1)
    filling = costs.first_wait + costs.queueing * work.traffic / tiling.turns
    lifetime = filling + _overlap((computing, waiting), costs.core_overlap)

    memory = moved / gpu.bandwidth * gpu.clock
    waves = max(1, blocks / tiling.resident)
    rates = _overlap((memory, blocks * work.traffic, blocks * busy), costs.overlap)
    cycles = _overlap((rates, waves * lifetime), costs.latency_overlap)
    if _is_cramped(tiling, gpu):
        cycles *= costs.cramped
    return (cycles + costs.launch + costs.second_launch * tiling.call.split) / gpu.clock


def _timed_work(tiling: Tiling, gpu: Gpu, count_conflicts: bool, costs: Costs) -> _Work:
    """A block's work, with what comes of how its warps share it."""
    work = _block_work(tiling, gpu, count_conflicts, costs)
    slowdown = costs.lone_limb_arithmetic if tiling.engine.name == "limb" else costs.lone_arithmetic
    work.lone = max(work.instructions * costs.lone_issue, work.arithmetic * slowdown)
    work.lone /= ceil_divide(tiling.tasks, WARP)
    if tiling.engine.name == "limb" and tiling.block.kernel == "small":
        # The products of one place wait for one another, and for the loads before them.
        work.lone += costs.limb_wait * tiling.layouts["A"].item_bytes
    work.lone *= ceil_divide(tiling.tasks, tiling.threads)
    warps = ceil_divide(min(tiling.tasks, tiling.threads), WARP)
    work.arithmetic *= (round_up(warps, SCHEDULERS) / warps) ** costs.unevenness
    widens = tiling.engine.name == "double" and tiling.layouts["A"].item_bytes == 4
    if widens and tiling.block.kernel == "deep":
        work.arithmetic *= ceil_divide(warps, SCHEDULERS) ** costs.crowding
    return work


def _is_cramped(tiling: Tiling, gpu: Gpu) -> bool:
    """Copies of under 16 bytes pass through the L1 cache, which has what shared memory leaves."""
    narrow = all(tiling.layouts[role].copy_bytes < 16 for role in "AB")
    taken = tiling.resident * (tiling.shared_bytes + RESERVED_SHARED_BYTES)
    return narrow and tiling.turns > 1 and taken > gpu.shared_bytes - L1_STEP_BYTES


def _overlap(limits: tuple[float, ...], exponent: float) -> float:
    return sum(limit**exponent for limit in limits) ** (1 / exponent)


def unique_bytes(tiling: Tiling) -> int:
    call = tiling.call
    return sum(
        call.buffer_bytes(role) * (2 * tiling.parts if role == "D" and call.split else 1)
        for role in call.buffers
        if not tiling.layouts[role].borrowed
    )


def _lost_bytes(tiling: Tiling, role: str, costs: Costs) -> float:
    """Memory is slower at a factor whose rows are spread over several turns."""
    layout = tiling.layouts[role]
    axis, size, _ = layout.dimensions[2]
    if layout.flat or axis not in tiling.loop_axes or tiling.tiles_along(axis) == 1:
        return 0
    straddles = layout.strides[1] * layout.item_bytes % LINE_BYTES
    share = costs.straddling if straddles else costs.piecemeal
    return share * tiling.call.buffer_bytes(role) * min(1, LINE_BYTES / (size * layout.item_bytes))


def _block_work(tiling: Tiling, gpu: Gpu, count_conflicts: bool, costs: Costs) -> _Work:
    engine = tiling.engine

    def shared_work(role: str) -> _Work:
        count, width = accesses(engine, role, tiling.layouts[role])
        if count_conflicts:
            cycles: float = wavefronts(tiling, role, tiling.layouts[role])
        else:
            cycles = count * max(1.2, width / (6 if engine.name == "fma" else 4))
        share = share_of_accesses(tiling, role)
        return _Work(count * share, wavefronts=cycles * share)

    step = _arithmetic(tiling, gpu, costs)
    step.add(1, shared_work("A"))
    step.add(1, shared_work("B"))

    shuffles = engine.sums * math.log2(engine.depths.threads) if engine.name == "fma" else 0
    words = tiling.layouts["D"].item_bytes if engine.name == "limb" else 1
    results = engine.sums * words * share_of_accesses(tiling, "D")
    each = costs.result + costs.addend * ("C" in tiling.layouts)
    task = _Work(costs.task + each * results + 2 * shuffles, wavefronts=shuffles)
    if not tiling.keeps_seat:
        task.instructions += costs.seat
    if tiling.block.folded != NONE:
        task.instructions += costs.fold * (engine.rows, engine.columns)[tiling.block.folded].held
    for role in {"C", "D"} & tiling.layouts.keys():
        task.add(1, shared_work(role))

    warps = ceil_divide(tiling.tasks, WARP)
    turns = tiling.turns if tiling.block.kernel == "deep" else 0
    work = _Work(tiling.threads // WARP * (costs.start + costs.turn * turns))
    # The last stage stops short of its depth, but still copies and waits as a whole one.
    filled = tiling.call.extents[DEPTH] / tiling.block.sizes[DEPTH] / tiling.tiles_along(DEPTH)
    steps = tiling.turns * ceil_divide(tiling.pieces, tiling.slices) * (1 + filled) / 2
    work.add(warps * steps, step)
    work.add(warps, task)
    for role in tiling.layouts:
        work.add(tiling.turns if role in STREAMED else 1, _copy(tiling, role, costs))
    return work


def _copy(tiling: Tiling, role: str, costs: Costs) -> _Work:
    layout = tiling.layouts[role]
    if layout.borrowed:
        return _Work()
    line = layout.elements if layout.flat else layout.dimensions[2].size
    line_bytes = line * layout.item_bytes + 16 * layout.skewed
    lines, line_stride = layout.elements // line, layout.strides[1] * layout.item_bytes
    copies = ceil_divide(lines * ceil_divide(line_bytes, layout.copy_bytes), WARP)
    each = costs.flat_copy if layout.flat else costs.line_copy
    if layout.skewed and not layout.flat:
        each = costs.skewed_store if role == "D" else costs.skewed_copy
    requests = pieces(layout)
    if tiling.call.buffers[role].strides[layout.dimensions[2].axis] > 1 and line > 1:
        requests = lines = layout.elements
        line_bytes = layout.item_bytes
    traffic = requests * costs.request + lines * max(line_bytes, SECTOR_BYTES) * costs.byte
    if role != "D":
        traffic += split_sectors(layout) * costs.split_sector
        traffic += copies * costs.narrow_copy * (layout.copy_bytes < 16)
    elif not layout.flat and (line_bytes < SECTOR_BYTES or line_stride % SECTOR_BYTES):
        traffic += lines * costs.partial_write
    return _Work(copies * each, wavefronts=copies * max(2, layout.copy_bytes / 4), traffic=traffic)


def _arithmetic(tiling: Tiling, gpu: Gpu, costs: Costs) -> _Work:
    """One warp's step, loads apart."""
    name, rows, columns, depths = tiling.engine
    formula = tiling.call.geometry.formula
    accumulator = formula.accumulator
    a_bytes, b_bytes = (tiling.layouts[role].item_bytes for role in "AB")
    # A factor that is held is unpacked once.
    lines = rows.held * share_of_tasks(tiling, "A") + columns.held * share_of_tasks(tiling, "B")
    elements = lines * depths.held
    real_products = 4 if dtypes.is_complex(accumulator) else 1
    if name == "fma":
        count = rows.held * columns.held * depths.held * real_products
        slowdown = _FITTED_RATES.single / gpu.rates.single
        each = costs.fma * slowdown
        if dtypes.is_integer(accumulator):
            count, each = count * (4 if accumulator.itemsize == 8 else 1), costs.integer_fma
        elif dtypes.is_double(accumulator):
            each = costs.double_fma * slowdown * gpu.double_slowdown / 2
        unpacking = elements if min(a_bytes, b_bytes) < 4 else 0
        return _Work(count + unpacking, arithmetic=count * each)

    count = rows.held // 2 * columns.held * real_products
    if name == "double":
        widening = 0 if dtypes.is_double(accumulator) else elements * math.isqrt(real_products)
        each = costs.double_mma * _FITTED_RATES.double / gpu.rates.double
        return _Work(count + costs.widening * widening, arithmetic=count * each)
    if name == "limb":
        places = formula.dtype.itemsize
        count *= sum(p + q < places for p in range(a_bytes) for q in range(b_bytes))
    each = costs.limb_mma * (depths.held / 8) ** costs.half_step if name == "limb" else costs.mma
    # The kernels use the older instructions, which no later GPU is known to run faster.
    each *= max(1, _FITTED_RATES.half / gpu.rates.half)
    packing = elements * max(a_bytes, b_bytes) / (2 if name == "limb" else 4)
    issued = packing * (costs.limb_packing if name == "limb" else 1)
    return _Work(count + issued, arithmetic=max(count * each, packing * costs.packing))
