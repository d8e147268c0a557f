"""Lists the sensible tilings of a product, and takes the one estimated fastest."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from jax_sbgemm._plan import dtypes, precision
from jax_sbgemm._plan.device import Gpu
from jax_sbgemm._plan.formula import Formula
from jax_sbgemm._plan.geometry import Geometry, find_geometry
from jax_sbgemm._plan.splitting import is_worth_splitting, partial_sums
from jax_sbgemm._plan.staging import avoid_conflicts, plain_layout
from jax_sbgemm._plan.tile_cost import estimate_seconds, registers, resident_blocks
from jax_sbgemm._plan.tiling import (
    COLUMN,
    DEPTH,
    GROUP,
    ROW,
    WARP,
    Block,
    Call,
    Deal,
    Engine,
    Layout,
    Tiling,
    ceil_divide,
    floor_power_of_two,
    round_up,
)

# A block of the small kernel moves between half of this and all of it, if its matrices allow.
_BLOCK_BYTES = 24 << 10
_LARGEST_BLOCK_BYTES = 72 << 10
_STAGE_BYTES = 16 << 10
_STAGES = 3
# Of the 255 that a thread may have; the estimate is rough, and spills are slow.
_MOST_REGISTERS = 224
# A longer depth would overflow the limb engine's count of steps, and the unrolled code.
_LONGEST_SMALL_DEPTH = 4096
_MOST_SCRATCH_BYTES = 32 << 20
# Counting bank conflicts is slow, so only the best few by the rough estimate get it.
_FINALISTS = 6


@lru_cache(maxsize=1024)
def best_tiling(formula: Formula, gpu: Gpu, may_split: bool = True) -> tuple[Tiling, float]:
    """The tiling of an oriented formula of types, and its estimated seconds."""
    rough = sorted(
        candidates(formula, gpu, may_split),
        key=lambda tiling: estimate_seconds(tiling, gpu, count_conflicts=False),
    )
    finalists = [_padded_if_it_fits(tiling, gpu) for tiling in rough[:_FINALISTS]]
    timed = ((tiling, estimate_seconds(tiling, gpu)) for tiling in finalists)
    return min(timed, key=lambda pair: pair[1])


def candidates(formula: Formula, gpu: Gpu, may_split: bool = True) -> Iterator[Tiling]:
    yield from _tilings(formula, gpu, split=False)
    if may_split and is_worth_splitting(formula):
        for tiling in _tilings(partial_sums(formula), gpu, split=True):
            if (parts := _parts(tiling, gpu)) > 1:
                yield replace(tiling, parts=parts)


def _tilings(formula: Formula, gpu: Gpu, split: bool) -> Iterator[Tiling]:
    for call in _calls(find_geometry(formula), split):
        for block in dict.fromkeys(_blocks(call)):
            layouts = {
                role: plain_layout(buffer, block, call.extents)
                for role, buffer in call.buffers.items()
            }
            for engine in _engines(call, block, layouts):
                tiling = _staffed(Tiling(call, block, engine, layouts, threads=0))
                if tiling and _fits(tiling, gpu) and registers(tiling) <= _MOST_REGISTERS:
                    yield tiling


def _fits(tiling: Tiling, gpu: Gpu) -> bool:
    return tiling.shared_bytes <= gpu.shared_bytes - 1024


def _padded_if_it_fits(tiling: Tiling, gpu: Gpu) -> Tiling:
    padded = avoid_conflicts(tiling)
    return padded if _fits(padded, gpu) else tiling


def _calls(geometry: Geometry, split: bool) -> Iterator[Call]:
    """A block groups along the innermost batch axis, the longest, or the longest summed one."""
    longest = sorted(geometry.batch, key=geometry.extent)[-1:]
    for group in dict.fromkeys((*geometry.batch[:1], *longest)):
        yield Call(geometry, group, group_is_summed=False, split=split)
    if geometry.summed:
        yield Call(geometry, geometry.summed[0], group_is_summed=True, split=split)
    elif not geometry.batch:
        yield Call(geometry, "", group_is_summed=False, split=split)


def _tile_bytes(call: Call, sizes: tuple[int, ...], roles: str) -> int:
    return sum(
        buffer.dtype.itemsize
        * math.prod(size for size, on in zip(sizes, buffer.strides, strict=False) if on)
        for role, buffer in call.buffers.items()
        if role in roles
    )


def _fill(call: Call, sizes: tuple[int, ...], axis: int, roles: str, budget: int) -> int:
    """The power of two along `axis` at which the tiles that have it just fit the budget."""
    one, two = (_tile_bytes(call, (*sizes[:axis], n, *sizes[axis + 1 :]), roles) for n in (1, 2))
    return floor_power_of_two(budget / (two - one)) if two > one else 1


def _is_fixed(call: Call, axis: int) -> bool:
    """Whether an axis is a matrix's own, and so worth compiling for, not a batch merged into it."""
    if call.geometry.batch or call.geometry.summed or len(call.axes[axis]) <= 1:
        return True
    return call.extents[axis] < max(call.extents[:3])


def _cuts(call: Call, axis: int) -> list[int]:
    """Tile sizes that cut an axis evenly, near each size that suits a block."""
    extent = call.extents[axis]
    if not _is_fixed(call, axis):
        return [32, 64, 128]
    cuts = (
        min(extent, round_up(ceil_divide(extent, ceil_divide(extent, most)), 8))
        for most in (32, 64, 128, 160)
    )
    return list(dict.fromkeys(cuts))


def _blocks(call: Call) -> Iterator[Block]:
    m, n, k = call.extents[:3]

    def block(kernel: str, *sizes: int) -> Block:
        rows, columns, depth = (
            min(size, call.extents[axis]) if _is_fixed(call, axis) else size
            for axis, size in enumerate(sizes[:3])
        )
        group = sizes[GROUP]
        # A lone batch axis keeps its full group, so that one kernel serves every batch size.
        if kernel == "deep" or len(call.geometry.batch) != 1:
            group = min(group, floor_power_of_two(2 * call.extents[GROUP] - 1))
        whole = [
            size == call.extents[axis] and _is_fixed(call, axis)
            for axis, size in enumerate((rows, columns, depth))
        ]
        return Block(kernel, (rows, columns, depth, group), (*whole, not call.group))  # type: ignore[arg-type]

    shapes = list(itertools.product(_cuts(call, ROW), _cuts(call, COLUMN)))
    if not call.geometry.summed and k <= _LONGEST_SMALL_DEPTH and _is_fixed(call, DEPTH):
        tall = (_fill(call, (1, n, k, 1), ROW, "ACD", _BLOCK_BYTES), n)
        wide = (m, _fill(call, (m, 1, k, 1), COLUMN, "BCD", _BLOCK_BYTES))
        whole = block("small", m, n, k, 1)
        fits_whole = _tile_bytes(call, whole.sizes, "ABCD") <= _BLOCK_BYTES and all(whole.whole[:3])
        paged = any(call.buffers[role].strides[GROUP] == 1 for role in "ABD") and m * n * k > 1
        for rows, columns in [(m, n)] if fits_whole else [(m, n), tall, wide, *shapes]:
            if (rows == m and not _is_fixed(call, ROW)) or (
                columns == n and not _is_fixed(call, COLUMN)
            ):
                continue
            sizes = block("small", rows, columns, k, 1).sizes
            group = _fill(call, sizes, GROUP, "ABCD", _BLOCK_BYTES)
            # Where the group is innermost, it alone makes the runs in memory long.
            for members in (group, 2 * group, 4 * group) if paged else (group, 2 * group):
                if _tile_bytes(call, (*sizes[:3], members), "ABCD") <= _LARGEST_BLOCK_BYTES:
                    yield block("small", *sizes[:3], members)
        if fits_whole:
            return

    for rows, columns in shapes:
        for budget in (_STAGE_BYTES, 2 * _STAGE_BYTES):
            sizes = block("deep", rows, columns, 1, 1).sizes
            depth = _fill(call, sizes, DEPTH, "AB", budget)
            sizes = block("deep", rows, columns, depth, 1).sizes
            group = _fill(call, sizes, GROUP, "AB", budget)
            if not call.group_is_summed:
                group = min(group, floor_power_of_two(1024 / (rows * columns)), 128)
            yield block("deep", *sizes[:3], group)


def _run(held: int, widest: int) -> int:
    return math.gcd(held, widest)


def _engines(call: Call, block: Block, layouts: dict[str, Layout]) -> Iterator[Engine]:
    m, n, k, group = block.sizes
    a, b, d = (layouts[role] for role in "ABD")
    row_vector = a.vector_along(ROW)
    column_vector = b.vector_along(COLUMN) if b.pitch(DEPTH) != 1 else 1
    column_vector = column_vector if k > 1 else max(column_vector, d.vector_along(COLUMN))
    depth_vector = max(a.vector_along(DEPTH), b.vector_along(DEPTH))

    name = _tensor_engine(call)
    if name and min(m, n) > 4 and k > 4:
        held = 8 if name == "limb" else 16 // a.item_bytes // 2
        # Short runs keep the four lanes of a row on different banks where the depth is strided.
        run = min(held // 2, 4 if a.item_bytes == 1 else 2)
        for down, across in itertools.product(_tight(m, 16, (1, 2, 4)), _tight(n, 8, (2, 4, 8))):
            rows = Deal(8 * ceil_divide(m, 16 * down), 2 * down, _run(2 * down, row_vector))
            columns = Deal(8 * ceil_divide(n, 8 * across), across, _run(across, column_vector))
            yield Engine(name, rows, columns, Deal(4, held, run))
        if min(m, n, k) >= 32:
            return

    counts = (4, 8) if m * n > 2048 else (1, 2, 4, 8)
    for down, across in itertools.product(_tight(m, 1, counts), _tight(n, 1, counts)):
        rows = Deal(ceil_divide(m, down), down, _run(down, row_vector))
        columns = Deal(ceil_divide(n, across), across, _run(across, column_vector))
        held = min(depth_vector, 4 if down * across <= 32 else 2)
        yield Engine("fma", rows, columns, Deal(1, held, held))
        # Where the results are too few to employ a block, lanes share the depth.
        idle = 128 // (rows.threads * columns.threads * group)
        lanes = floor_power_of_two(min(idle, WARP, k // (2 * held)))
        if lanes > 1:
            yield Engine("fma", rows, columns, Deal(lanes, held, held))
            if held > 1:
                yield Engine("fma", rows, columns, Deal(lanes, 1, 1))


def _tight(size: int, unit: int, counts: tuple[int, ...]) -> list[int]:
    """Each count of units, lowered as far as it takes no more threads to cover the size."""
    units = ceil_divide(size, unit)
    tightest = [ceil_divide(units, ceil_divide(units, count)) for count in counts]
    return list(dict.fromkeys([*tightest, *(count for count in counts if count < units)]))


def _tensor_engine(call: Call) -> str | None:
    formula = call.geometry.formula
    a, b = (call.buffers[role].dtype for role in "AB")
    if "Weight" in call.buffers:
        return None
    if dtypes.is_integer(formula.accumulator):
        return "limb"
    if a != b or formula.accumulator.name != "float32":
        return None
    tf32 = a.name == "float32" and precision.permits_tf32(formula)
    return "float" if tf32 or dtypes.is_half(a) else None


def _staffed(tiling: Tiling) -> Tiling | None:
    tasks = tiling.kept_members * tiling.engine.workers
    if tiling.block.kernel == "small":
        large = tiling.shared_bytes > 1.5 * _BLOCK_BYTES
        passes = ceil_divide(tasks, 256 if large else 128)
        return replace(tiling, threads=max(128, round_up(ceil_divide(tasks, passes), WARP)))
    if tasks > 512:
        return None
    pieces = tiling.steps * tiling.block.sizes[GROUP] // tiling.kept_members
    slices = floor_power_of_two(min(128 // tasks, pieces))
    threads = max(128, round_up(tasks * slices, WARP))
    staffed = replace(tiling, threads=threads, slices=slices, stages=_STAGES)
    # Registers come in eights, and warps in fours.
    available = 65536 // round_up(threads, 4 * WARP) // 8 * 8
    return staffed if registers(staffed) + 24 <= available else None


def _parts(tiling: Tiling, gpu: Gpu) -> int:
    """As many as fill the GPU once, while each keeps enough turns to fill its stages."""
    formula = tiling.call.geometry.formula
    return min(
        resident_blocks(tiling, gpu) * gpu.multiprocessors // tiling.blocks,
        tiling.turns // _STAGES,
        _MOST_SCRATCH_BYTES // (formula.extent(formula.labels) * formula.dtype.itemsize),
    )
