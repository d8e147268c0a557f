"""Counts what a tiling asks of the GPU. No count depends on the fitted costs."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from jax_sbgemm._ir import Gpu, ceil_divide, round_up
from jax_sbgemm._kernels import calibration
from jax_sbgemm._kernels.common.hardware import LINE_BYTES, SCHEDULERS, SECTOR_BYTES, WARP
from jax_sbgemm._kernels.common.layout import l2_requests, split_sectors
from jax_sbgemm._kernels.common.problem import PARTIAL, RESULTS, K
from jax_sbgemm._kernels.common.tiling import once_per_tile
from jax_sbgemm._kernels.product.bank_conflicts import share_of_accesses, share_of_tasks, wavefronts
from jax_sbgemm._kernels.product.cost import BlockWork, Work
from jax_sbgemm._kernels.product.tiling import STREAMED, ProductTiling

# Each kind of work, after the number of times that a block's warps do it.
_Events = Iterator[tuple[float, dict[str, float]]]


def work(tilings: Sequence[ProductTiling], gpu: Gpu, rough: bool) -> Work:
    """Of a launch in which any further tilings take a tile for each k-tile of the first."""
    first, *others = tilings
    products = [_block_work(first, _events(first, gpu, rough))]
    products += (_block_work(each, _events(each, gpu, rough), first.k_tiles) for each in others)
    return _work(tilings, products, gpu)


def copying(tiling: ProductTiling, gpu: Gpu) -> Work:
    """Of a launch that only copies the tiles, and so takes less time with any engine."""
    copies = _copies(tiling).items()
    events = _total((tiling.k_tiles if role in STREAMED else 1, each) for role, each in copies)
    return _work([tiling], [BlockWork(events, warp_share=0, imbalance=1)], gpu)


def _work(tilings: Sequence[ProductTiling], products: Sequence[BlockWork], gpu: Gpu) -> Work:
    first, *others = tilings
    idleness = (round_up(x.tasks, x.threads) / round_up(x.tasks, WARP) for x in tilings)
    cycles_a_byte = gpu.clock / gpu.bandwidth
    return Work(
        tuple(products),
        ceil_divide(first.blocks, gpu.sm_count),
        first.blocks_per_sm,
        first.k_tiles,
        first.stages,
        first.problem.split,
        math.prod(idleness) if others and first.is_pipelined else 1,
        cycles_a_byte * sum(map(moved_bytes, tilings)),
        cycles_a_byte * _all_straddling_bytes(first),
    )


def moved_bytes(tiling: ProductTiling) -> int:
    """The partial sums of split-K are written and read again."""
    operands, result = _buffer_bytes(tiling)
    return operands + result * (2 * tiling.splits if tiling.problem.split else 1)


@once_per_tile
def _buffer_bytes(tiling: ProductTiling) -> tuple[int, int]:
    """Of the operands that it copies in, and of its result."""
    problem = tiling.problem
    copied = {role for role, each in tiling.layouts.items() if not each.from_leader} - {*RESULTS}
    return problem.moved_bytes(copied), problem.moved_bytes({"D"})


@once_per_tile
def _all_straddling_bytes(tiling: ProductTiling) -> float:
    return sum(_straddling_bytes(tiling, role) for role in "AB")


def _straddling_bytes(tiling: ProductTiling, role: str) -> float:
    """Of a factor whose rows come in several k-tiles, and start off the cache lines."""
    layout = tiling.layouts[role]
    axis, size, _ = layout.dimensions[2]
    is_cut = not layout.flat and axis in tiling.loop_axes and tiling.tiles_along(axis) > 1
    if not is_cut or layout.strides[1] * layout.item_bytes % LINE_BYTES == 0:
        return 0
    whole = tiling.problem.buffers[role].bytes_within(tiling.problem.extents)
    return whole * min(1, LINE_BYTES / (size * layout.item_bytes))


def _total(events: _Events, repeats: float = 1) -> dict[str, float]:
    total: dict[str, float] = defaultdict(float)
    for times, counts in events:
        for name, count in counts.items():
            total[name] += repeats * times * count
    return total


def _block_work(tiling: ProductTiling, events: _Events, repeats: float = 1) -> BlockWork:
    tasks, threads = tiling.tasks, tiling.threads
    warp_share = ceil_divide(tasks, threads) / ceil_divide(tasks, WARP)
    warps = ceil_divide(min(tasks, threads), WARP)
    return BlockWork(_total(events, repeats), warp_share, round_up(warps, SCHEDULERS) / warps)


def _events(tiling: ProductTiling, gpu: Gpu, rough: bool) -> _Events:
    engine, layouts, tasks = tiling.engine, tiling.layouts, ceil_divide(tiling.tasks, WARP)
    # The last k-tile stops short of its K, but still copies and waits as a whole one.
    filled = tiling.problem.extents[K] / tiling.tile.sizes[K] / tiling.tiles_along(K)
    k_tiles, copies = tiling.k_tiles, _copies(tiling)
    steps = k_tiles * ceil_divide(tiling.stage_steps, tiling.k_slices) * (1 + filled) / 2
    lines = engine.rows.share * share_of_tasks(tiling, "A")
    lines += engine.columns.share * share_of_tasks(tiling, "B")
    yield tasks * steps, engine.step_events(tiling.formula, lines * engine.k.share, gpu)

    results = engine.sums * share_of_accesses(tiling, "D")
    finish = engine.finish_events(results, layouts["D"].item_bytes)
    yield tasks, finish
    yield tasks, {"task": 1, "merged_line": tiling.merged_lines}
    yield tasks * ("C" in layouts), {"addend": finish["result"]}
    for role in layouts:
        if role in ("A", "B", "C", "D"):
            yield tasks * (steps if role in STREAMED else 1), _accesses(tiling, role, rough)
        if role in copies:
            yield k_tiles if role in STREAMED else 1, copies[role]


def _accesses(tiling: ProductTiling, role: str, rough: bool) -> dict[str, float]:
    layout, on_tensor_cores = tiling.layouts[role], tiling.engine.on_tensor_cores
    count, width = tiling.engine.accesses(role, layout)
    served = calibration.ROUGH_MMA_BYTES if on_tensor_cores else calibration.ROUGH_FMA_BYTES
    guess = count * max(calibration.ROUGH_WAVEFRONTS, width / served)
    cycles = guess if rough else wavefronts(tiling, role, layout)
    share = share_of_accesses(tiling, role)
    return {"instruction": count * share, "wavefront": cycles * share}


@once_per_tile
def _copies(tiling: ProductTiling) -> dict[str, dict[str, float]]:
    roles = (role for role, x in tiling.layouts.items() if not x.from_leader and role != PARTIAL)
    return {role: _copy(tiling, role) for role in roles}


def _copy(tiling: ProductTiling, role: str) -> dict[str, float]:
    """Of one tile, between global and shared memory."""
    layout = tiling.layouts[role]
    line = layout.elements if layout.flat else layout.dimensions[2].size
    line *= layout.dimensions[1].size if layout.is_joined else 1
    line_bytes, lines = line * layout.item_bytes + 16 * layout.skewed, layout.elements // line
    copies = ceil_divide(lines * ceil_divide(line_bytes, layout.copy_bytes), WARP)
    requests = l2_requests(layout)
    if tiling.problem.buffers[role].strides[layout.dimensions[2].axis] > 1 and line > 1:
        requests, lines, line_bytes = layout.elements, layout.elements, layout.item_bytes
    by_lines = "skewed_store" if layout.skewed and role == "D" else "line_copy"
    events: dict[str, float] = {
        "wavefront": copies * max(2, layout.copy_bytes / 4),
        "request": requests,
        "byte": lines * max(line_bytes, SECTOR_BYTES),
        by_lines: 0 if layout.flat else copies,
    }
    if role != "D":
        narrow = layout.copy_bytes < 16
        return events | {"split_sector": split_sectors(layout), "narrow_copy": copies * narrow}
    ragged = line_bytes < SECTOR_BYTES or layout.strides[1] * layout.item_bytes % SECTOR_BYTES > 0
    return events | {"partial_write": lines * (ragged and not layout.flat)}
