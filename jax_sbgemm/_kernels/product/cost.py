"""Turns what a launch asks of the GPU into cycles. The fit passes arrays for all of the numbers."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jax_sbgemm._kernels.calibration import COSTS, SECOND_LAUNCH_CYCLES, Costs


class BlockWork(NamedTuple):
    """One block's, for one product."""

    events: Mapping[str, float]  # Counts: by the names in `Costs`, "instruction" and "wavefront".
    warp_share: float  # The share of them that falls to the busiest warp.
    imbalance: float  # The busiest scheduler's warps over the mean.


class Work(NamedTuple):
    products: tuple[BlockWork, ...]
    blocks: float  # Of one SM, in all.
    blocks_per_sm: int
    k_tiles: float
    stages: int
    is_split: bool
    idleness: float  # The block's room for tasks, over its tasks.
    memory: float  # The cycles in which memory moves each buffer once.
    straddling: float  # Those of them for k-tiles that straddle cache lines.


def cycles(work: Work, costs: Costs = COSTS) -> float:
    """Those of the scarcest resource, or of the blocks' lifetimes, wave after wave."""
    demands = zip(*[_demands(each, costs) for each in work.products], strict=True)
    instructions, arithmetic, wavefronts, traffic, alone = map(sum, demands)
    busy = overlap(costs.sm_overlap, instructions * costs.issue, arithmetic, wavefronts)
    memory = work.memory + costs.straddling * work.straddling
    throughput = overlap(costs.gpu_overlap, memory, work.blocks * traffic, work.blocks * busy)

    # A block waits for its first k-tile. Then it computes, while the others arrive.
    filling = costs.latency + costs.queueing * traffic / work.k_tiles
    computing = _larger(busy, alone) + work.k_tiles * costs.barrier
    waiting = costs.latency * (work.k_tiles - 1) / _larger(work.stages - 1, 1)
    lifetime = filling + overlap(costs.sm_overlap, computing, waiting)
    waves = _larger(1, work.blocks / work.blocks_per_sm)

    launches = costs.launch + SECOND_LAUNCH_CYCLES * work.is_split
    running = overlap(costs.latency_overlap, throughput, waves * lifetime)
    return launches + running * work.idleness**costs.idleness


def _demands(block: BlockWork, costs: Costs) -> tuple[float, ...]:
    """Its instructions, then cycles: of arithmetic, shared memory and traffic, and if alone."""
    events = block.events
    instructions, arithmetic, traffic = (
        sum([price * events[name] for name, price in prices.items() if name in events])
        for prices in (costs.instructions, costs.arithmetic, costs.traffic)
    )
    instructions += events["instruction"]
    alone = _larger(instructions * costs.lone_issue, arithmetic * costs.lone_arithmetic)
    uneven = arithmetic * block.imbalance**costs.imbalance
    return instructions, uneven, events["wavefront"], traffic, alone * block.warp_share


def overlap(order: float, *limits: float) -> float:
    return sum([limit**order for limit in limits]) ** (1 / order)


def _larger(x: float, y: float) -> float:
    """NumPy's own is slow on plain numbers, and so is all that follows from its result."""
    is_plain = isinstance(x, (int, float)) and isinstance(y, (int, float))
    return max(x, y) if is_plain else np.maximum(x, y)
