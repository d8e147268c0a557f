"""Chooses how many lanes work on a problem."""

import contextlib
import math
from collections.abc import Iterator, Sequence

from jax_sbgemm import _cache
from jax_sbgemm._ir import Gpu
from jax_sbgemm._kernels.common.hardware import WARP
from jax_sbgemm._regions.cuda.plan import (
    LARGE_BATCH,
    LONG_CODE,
    THREADS,
    TOLERABLE_REGISTERS,
    Draft,
    RegionPlan,
    draft,
    fixed_sizes,
)
from jax_sbgemm._regions.ir import Region
from jax_sbgemm._regions.lower.product import suits_tensor_cores
from jax_sbgemm._regions.lower.team import SHORTEST_LOOPED_SIDE
from jax_sbgemm._regions.ops import count_terms, fewest_lanes, is_decomposition
from jax_sbgemm._regions.scalar.code import TooLong

LANES = (1, 2, 4, 8, 16, 32, 64)
_LANES_OF_TENSOR_CORES = (32, 64, 128, 256)
# A kernel's parameter has room for so many words.
_MOST_ARGUMENTS = 512
# Longer code takes over ten seconds to compile. A thread's has few accesses, which take longest.
_MOST_INSTRUCTIONS, _MOST_OF_A_THREAD = 9000, 11_000
# A decomposition may take nearly all of that alone. With this, its neighbours still join it.
_BESIDE_A_DECOMPOSITION = 1500
_MOST_BYTES_OF_A_LANE = 768  # Of one value.
_MOST_CANDIDATES = 4
# Compact code waits at the top of its loops. On an H100 its solves take 1.1 to 1.4 estimates.
_WAITS_IN_LOOPS = 1.25
_SPEEDUP_OF_A_PREFETCH = 1.05
_SMALL_BATCH = 256  # No block of a smaller one waits for another.


def best_plan(region: Region, gpu: Gpu, problems: int = LARGE_BATCH) -> RegionPlan | None:
    """Returns the plan that is estimated fastest, or None if no kernel holds the region.

    Without a loop, one kernel serves every batch size. With one, a batch that does not fill the GPU
    waits for each step in turn, so it may be faster with more lanes.
    """
    has_loop = any(op.kind in ("for", "while") for op in region.body.walk())
    rounded = min(max(1 << (problems - 1).bit_length(), _SMALL_BATCH), LARGE_BATCH)
    return _best_plan(region, gpu, rounded if has_loop else LARGE_BATCH)


@_cache.remembered
def _best_plan(region: Region, gpu: Gpu, problems: int) -> RegionPlan | None:
    def rank(each: Draft) -> float:
        return each.seconds(gpu) * (_WAITS_IN_LOOPS if each.is_compact else 1)

    best = min(candidates(region, gpu, problems), key=rank, default=None)
    if best and any(each.steps for each in region.inputs):
        with contextlib.suppress(TooLong):
            lanes, threads = best.plan.lanes, _block_sizes(region, best.plan.lanes)
            other = draft(region, lanes, gpu, threads, best.is_compact, problems, prefetches=True)
            best = other if rank(other) * _SPEEDUP_OF_A_PREFETCH < rank(best) else best
    return best.finished(gpu) if best else None


def candidates(region: Region, gpu: Gpu, problems: int = LARGE_BATCH) -> Iterator[Draft]:
    buffers, axes = len(region.operands + region.results), 2 + len(fixed_sizes(region))
    if axes + buffers * (1 + axes) > _MOST_ARGUMENTS or not region.outputs + region.sums:
        return
    terms = count_terms(region.body)
    types = [each.type for op in region.body.walk() for each in op.results]
    largest = max(math.prod(each.shape) * each.dtype.itemsize for each in types)
    fewest = max(terms / _MOST_INSTRUCTIONS, largest / _MOST_BYTES_OF_A_LANE)
    fewest = max(fewest, fewest_lanes(region.body))
    longest = max(max(each.shape, default=1) for each in types)
    suitable = [x for x in LANES if x >= fewest and x <= max(4 * longest, 2 * fewest)]
    tried = suitable[:_MOST_CANDIDATES]
    if any(map(suits_tensor_cores, region.body.walk())):
        fewest = max(largest / _MOST_BYTES_OF_A_LANE, fewest_lanes(region.body))
        tried = sorted({*tried, *(x for x in _LANES_OF_TENSOR_CORES if fewest <= x < 4 * longest)})
    ops = [op.kind for op in region.body.ops if op.kind not in ("load", "store")]
    if len(ops) == 1 and is_decomposition(ops[0]):  # It has to have a kernel, however slow.
        yield draft(region, fewest_lanes(region.body), gpu, THREADS, False, problems)
        return
    yield from _fitting(region, [x for x in reversed(tried) if x > 1], gpu, problems)
    # A thread's code may be shorter than a team's, as it shares all equal expressions.
    yield from _fitting(region, [x for x in tried if x == 1], gpu, problems)


def _fitting(region: Region, lanes: Sequence[int], gpu: Gpu, problems: int) -> Iterator[Draft]:
    """Yields drafts until one is too long, as `lanes` get fewer and their code longer."""
    is_compact, decomposes = False, any(is_decomposition(op.kind) for op in region.body.walk())
    most = _MOST_INSTRUCTIONS + _BESIDE_A_DECOMPOSITION * decomposes
    with contextlib.suppress(TooLong):
        for count in lanes:
            threads = _block_sizes(region, count)
            candidate = draft(region, count, gpu, threads, is_compact, problems)
            is_long = candidate.plan.work.length > LONG_CODE
            if is_long and not is_compact and count > 1 and _has_large_solve(region):
                candidate = draft(region, count, gpu, threads, is_compact := True, problems)
            work = candidate.plan.work
            if work.length > (most if count > 1 else _MOST_OF_A_THREAD):
                break
            if work.registers <= TOLERABLE_REGISTERS and candidate.plan.occupancy(gpu):
                yield candidate


def _block_sizes(region: Region, lanes: int) -> Sequence[int]:
    """A block runs until its slowest problem is done, so it then has as few of them as it can."""
    is_uneven = any(x.kind == "while" and not x.attribute("is_uniform") for x in region.body.walk())
    # On the tensor cores, a block of several teams takes up to 1.5 times as long for each.
    is_alone = lanes >= WARP and any(map(suits_tensor_cores, region.body.walk()))
    is_alone &= not any(each.is_shared and each.size > lanes for each in region.inputs)
    return [max(lanes, WARP)] if is_uneven or is_alone else THREADS


def _has_large_solve(region: Region) -> bool:
    solves = (op for op in region.body.walk() if op.kind in ("lu", "triangular_solve"))
    return any(op.operands[0].type.shape[-1] >= SHORTEST_LOOPED_SIDE for op in solves)
