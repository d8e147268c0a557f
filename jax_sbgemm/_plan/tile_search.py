"""Lists the sensible tilings of a product, and takes the one estimated fastest."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache

from jax_sbgemm._plan import blocks, tile_store
from jax_sbgemm._plan.banks import avoid_conflicts
from jax_sbgemm._plan.device import Gpu
from jax_sbgemm._plan.engines import engines
from jax_sbgemm._plan.formula import ArrayType, Formula
from jax_sbgemm._plan.geometry import find_geometry
from jax_sbgemm._plan.occupancy import resident_blocks
from jax_sbgemm._plan.splitting import is_worth_splitting, partial_sums
from jax_sbgemm._plan.staging import plain_layout
from jax_sbgemm._plan.tile_cost import estimate_seconds
from jax_sbgemm._plan.tiling import (
    WARP,
    Block,
    Call,
    Layout,
    Tiling,
    ceil_divide,
    floor_power_of_two,
    round_up,
)

_THREADS = 128
_MOST_SCRATCH_BYTES = 32 << 20
# Counting bank conflicts is slow, so only the best few by the rough estimate get it.
_FINALISTS, _FINALISTS_PER_BLOCK = 8, 3
_LARGE_BATCH = 1 << 24


@lru_cache(maxsize=1024)
def best_tiling(formula: Formula, gpu: Gpu, may_split: bool = True) -> tuple[Tiling, float]:
    """The tiling of an oriented formula of types, and its estimated seconds."""
    call = next(blocks.calls(find_geometry(formula), split=False))
    if (large := _with_large_batch(call)) != formula:
        reused = replace(best_tiling(large, gpu)[0], call=call)
        return reused, estimate_seconds(reused, gpu)

    def search() -> Tiling:
        best_few = finalists(candidates(formula, gpu, may_split), gpu)
        return min(best_few, key=lambda each: estimate_seconds(each, gpu))

    tiling = tile_store.recall(formula, gpu, may_split, search)
    assert tiling
    return tiling, estimate_seconds(tiling, gpu)


def _with_large_batch(call: Call) -> Formula:
    """Small matrices are planned for one batch size, so that one kernel serves them all."""
    formula, batch = call.geometry.formula, call.geometry.batch
    layouts = (formula.labels, *(operand.labels for operand in formula.operands))
    if len(batch) != 1 or not blocks.has_small_matrices(call):
        return formula
    if any(
        call.geometry.extent(labels.split(batch[0][0])[0]) > 1
        for labels in layouts
        if batch[0][0] in labels
    ):
        return formula
    sizes = formula.sizes | dict.fromkeys(batch[0], 2) | {batch[0][0]: _LARGE_BATCH}
    return formula.with_values(
        ArrayType(tuple(sizes[label] for label in operand.labels), operand.value.dtype)
        for operand in formula.operands
    )


def finalists(tilings: Iterable[Tiling], gpu: Gpu, count: int = _FINALISTS) -> list[Tiling]:
    rough = sorted(tilings, key=lambda each: estimate_seconds(each, gpu, count_conflicts=False))
    taken: Counter[Block] = Counter()
    chosen: list[Tiling] = []
    for tiling in rough:
        taken[tiling.block] += 1
        if taken[tiling.block] <= _FINALISTS_PER_BLOCK and len(chosen) < count:
            padded = _housed(avoid_conflicts(tiling), gpu)
            chosen.append(padded if padded.resident else tiling)
    return chosen


def candidates(formula: Formula, gpu: Gpu, may_split: bool = True) -> Iterator[Tiling]:
    for call in calls_of(formula, may_split):
        for block in blocks.blocks(call):
            for tiling in tilings_of(call, block, gpu):
                if not call.split:
                    yield tiling
                elif (parts := count_parts(tiling, gpu)) > 1:
                    yield replace(tiling, parts=parts)


def calls_of(formula: Formula, may_split: bool = True) -> Iterator[Call]:
    yield from blocks.calls(find_geometry(formula), split=False)
    if may_split and is_worth_splitting(formula):
        yield from blocks.calls(find_geometry(partial_sums(formula)), split=True)


def tilings_of(call: Call, block: Block, gpu: Gpu) -> Iterator[Tiling]:
    realigned, skewed = (_layouts(call, block, skew) for skew in (False, True))
    for engine in engines(call, block, realigned, gpu):
        # The tensor cores' loads are narrow anyway, so a skew costs them little.
        may_skew = engine.name != "fma" and skewed != realigned
        for layouts in (realigned, skewed)[: 1 + may_skew]:
            for tiling in _staffed(Tiling(call, block, engine, layouts, threads=0)):
                if (housed := _housed(tiling, gpu)).resident:
                    yield housed


def _layouts(call: Call, block: Block, skew: bool) -> dict[str, Layout]:
    return {
        role: plain_layout(buffer, block, call.extents, skew and role in "AB")
        for role, buffer in call.buffers.items()
    }


def _staffed(tiling: Tiling) -> Iterator[Tiling]:
    tasks = tiling.tasks
    if tiling.block.kernel == "small":
        large = tiling.shared_bytes > 1.5 * blocks.BLOCK_BYTES
        passes = ceil_divide(tasks, 2 * _THREADS if large else _THREADS)
        threads = max(_THREADS, round_up(ceil_divide(tasks, passes), WARP))
        yield replace(tiling, threads=threads)
        if tiling.engine.name != "fma":
            # Fewer warps, in a number that lets each keep its part of a shared factor.
            period = min(map(tiling.engine.period, "AB"))
            fewer = max(1, _THREADS // period) * period
            if fewer != threads and fewer <= 2 * _THREADS:
                yield replace(tiling, threads=fewer)
    elif tasks <= 4 * _THREADS:
        slices = floor_power_of_two(min(_THREADS // tasks, tiling.pieces))
        threads = max(_THREADS, round_up(tasks * slices, WARP))
        for stages in (2, 3):
            yield replace(tiling, threads=threads, slices=slices, stages=stages)


def _housed(tiling: Tiling, gpu: Gpu) -> Tiling:
    return replace(tiling, resident=resident_blocks(tiling, gpu))


def count_parts(tiling: Tiling, gpu: Gpu, waves: int = 1) -> int:
    """As many as fill the GPU `waves` times, while each keeps enough turns to fill its stages."""
    formula, whole = tiling.call.geometry.formula, replace(tiling, parts=1)
    return min(
        waves * whole.resident * gpu.multiprocessors // whole.blocks,
        whole.turns // whole.stages,
        _MOST_SCRATCH_BYTES // (formula.extent(formula.labels) * formula.dtype.itemsize),
    )
