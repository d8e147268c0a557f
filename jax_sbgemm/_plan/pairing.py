"""Two products that stream the same operand, in one launch that fetches it from memory once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from jax_sbgemm._plan import blocks, tile_store
from jax_sbgemm._plan.device import Gpu
from jax_sbgemm._plan.formula import Formula, without
from jax_sbgemm._plan.geometry import find_geometry
from jax_sbgemm._plan.launch import Launch
from jax_sbgemm._plan.occupancy import blocks_that_fit, registers, registers_per_sum
from jax_sbgemm._plan.tile_cost import unique_bytes
from jax_sbgemm._plan.tile_search import best_of, best_tiling, candidates, count_parts, tilings_of
from jax_sbgemm._plan.tiling import PART, Tiling

# A smaller operand stays in the L2 cache from one launch to the next.
FEWEST_STREAMED_BYTES = 16 << 20
# Of each of the two, so that several blocks still fit on a multiprocessor.
_MOST_SHARED_BYTES = 1.5 * blocks.BLOCK_BYTES
# Times the memory floor. A product that takes longer is not waiting for memory.
_SLOWEST = 1.35
# What a deep leader keeps beside its sums while the follower runs.
_LOOP_REGISTERS = 24


def may_pair_gradients(formula: Formula) -> bool:
    """Whether a product's two gradients are plain products that each read a large cotangent."""
    (a, b), labels = formula.terms[0].factors, formula.labels
    own_labels = without(a.labels, b.labels + labels) + without(b.labels, a.labels + labels)
    plain = not own_labels and not without(labels, a.labels + b.labels)
    cotangent_bytes = formula.extent(labels) * formula.dtype.itemsize
    large = isinstance(cotangent_bytes, int) and cotangent_bytes >= FEWEST_STREAMED_BYTES
    alike = a.value.dtype == b.value.dtype == formula.dtype
    return plain and large and alike and formula.route in ("auto", "kernel")


def leader_first(formulas: Sequence[Formula]) -> list[int]:
    """Their places in a launch. The smaller result leads, since a follower cannot sum the batch."""
    return sorted((0, 1), key=lambda nth: formulas[nth].extent(formulas[nth].labels))


@lru_cache(maxsize=256)
def best_pair(first: Formula, second: Formula, gpu: Gpu) -> Launch | None:
    """For oriented formulas of types, of which only the first may sum over the streamed axis."""
    leader = _best(first, gpu, "leading", _leaders(first, gpu))
    if leader is None:
        return None
    stream = _stream(leader)
    follower = _best(second, gpu, ("following", stream), _followers(second, *stream, gpu))
    return _housed(leader, follower, gpu) if follower else None


def waits_for_memory(formula: Formula, gpu: Gpu) -> bool:
    tiling, seconds = best_tiling(formula, gpu)
    return seconds <= _SLOWEST * unique_bytes(tiling) / gpu.bandwidth


def _best(formula: Formula, gpu: Gpu, purpose: object, tilings: Iterator[Tiling]) -> Tiling | None:
    compact = (each for each in tilings if each.shared_bytes <= _MOST_SHARED_BYTES)
    return tile_store.recall(formula, gpu, purpose, lambda: best_of(compact, gpu))


def _leaders(formula: Formula, gpu: Gpu) -> Iterator[Tiling]:
    """Each turn must come up in one block alone."""
    for tiling in candidates(formula, gpu):
        if _stream(tiling)[0] and (tiling.block.kernel == "small" or tiling.grid_axes == (PART,)):
            yield tiling


def _followers(formula: Formula, labels: str, size: int, gpu: Gpu) -> Iterator[Tiling]:
    """Those that cover the same stretch of the stream as a tile of the leader."""
    for call in blocks.calls(find_geometry(formula), split=False):
        if labels not in call.axes[:PART]:
            continue
        axis = call.axes.index(labels)
        resized = (
            block._replace(sizes=(*block.sizes[:axis], size, *block.sizes[axis + 1 :]))
            for block in blocks.blocks(call)
            if block.kernel == "small" and not block.whole[axis]
        )
        for block in dict.fromkeys(resized):
            yield from (t for t in tilings_of(call, block, gpu) if _stream(t) == (labels, size))


def _stream(tiling: Tiling) -> tuple[str, int]:
    """The labels of the one axis that the tiles run along, if there is one, and a tile's size."""
    axes = [axis for axis in (*tiling.grid_axes, *tiling.loop_axes) if axis != PART]
    return (tiling.call.axes[axes[0]], tiling.tile_size(axes[0])) if len(axes) == 1 else ("", 1)


def _housed(leader: Tiling, follower: Tiling, gpu: Gpu) -> Launch | None:
    deep = leader.block.kernel == "deep"
    threads = leader.threads if deep else max(leader.threads, follower.threads)
    kept = leader.engine.sums * registers_per_sum(leader) + _LOOP_REGISTERS if deep else 0
    needed = max(registers(leader), registers(follower) + kept)
    resident = blocks_that_fit(threads, needed, Launch((leader, follower)).shared_bytes, gpu)
    if not resident:
        return None
    leader, follower = (replace(t, threads=threads, resident=resident) for t in (leader, follower))
    if deep:
        leader = replace(leader, parts=count_parts(leader, gpu))
    return Launch((leader, follower))
