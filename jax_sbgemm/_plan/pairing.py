"""Both gradients of a product, in one launch that copies the cotangent in once."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, replace
from functools import cache, lru_cache

from jax_sbgemm._plan import blocks, lending, tile_store
from jax_sbgemm._plan.device import Gpu
from jax_sbgemm._plan.formula import Formula, without
from jax_sbgemm._plan.geometry import find_geometry
from jax_sbgemm._plan.launch import Launch
from jax_sbgemm._plan.tile_cost import estimate_seconds, unique_bytes
from jax_sbgemm._plan.tile_search import calls_of, count_parts, tilings_of
from jax_sbgemm._plan.tiling import GROUP, NONE, PART, WARP, Block, Tiling, round_up

# A smaller operand stays in the L2 cache from one launch to the next.
FEWEST_STREAMED_BYTES = 16 << 20
# For each length of a stretch, the best few of each gradient alone are tried together.
_PARTNERS, _FINALISTS = 6, 6
# Each part of a sum is written and read again: together, at most this share of the leader's bytes.
_SHARE_OF_PARTS = 1 / 20
_MOST_WAVES, _FEWEST_TURNS = 8, 6
_ENOUGH_BLOCKS, _COST_OF_LACKING_BLOCK, _EXPONENT_OF_IDLENESS = 3, 0.02, 0.15


def may_pair_gradients(formula: Formula) -> bool:
    """Whether a product's two gradients are plain products that each read a large cotangent."""
    (a, b), labels = formula.terms[0].factors, formula.labels
    own_labels = without(a.labels, b.labels + labels) + without(b.labels, a.labels + labels)
    plain = not own_labels and not without(labels, a.labels + b.labels)
    # Its labels must tell the cotangent from the factors.
    plain = plain and labels not in (a.labels, b.labels)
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

    @cache
    def search() -> Sequence[Tiling | None]:
        rough = sorted(_candidates(first, second, gpu), key=lambda each: _rank(each, gpu, False))
        # Padding may cost more in room than it saves in bank conflicts.
        finalists = [lending.padded(each, gpu) for each in rough[:_FINALISTS]] + rough[:_FINALISTS]
        best = min(finalists, key=lambda each: _rank(each, gpu), default=None)
        return _in_waves(best, gpu).tilings if best else (None, None)

    leader = tile_store.recall(first, gpu, ("leading", astuple(second)), lambda: search()[0])
    follower = tile_store.recall(second, gpu, ("following", astuple(first)), lambda: search()[1])
    return Launch((leader, follower)) if leader and follower else None


def seconds(launch: Launch, gpu: Gpu, count_conflicts: bool = True) -> float:
    return estimate_seconds(launch.leader, gpu, count_conflicts, follower=launch.tilings[1])


def _rank(launch: Launch, gpu: Gpu, count_conflicts: bool = True) -> float:
    """Adds the waits at a deep leader's barriers: for its busiest warp, with few blocks at hand."""
    estimate = seconds(launch, gpu, count_conflicts)
    if not launch.leader.call.split:
        return estimate
    lacking = max(0, _ENOUGH_BLOCKS - launch.leader.resident)
    idleness = math.prod(
        round_up(each.tasks, each.threads) / round_up(each.tasks, WARP) for each in launch.tilings
    )
    return estimate * (1 + _COST_OF_LACKING_BLOCK * lacking) * idleness**_EXPONENT_OF_IDLENESS


def _candidates(first: Formula, second: Formula, gpu: Gpu) -> Iterator[Launch]:
    by_stream: dict[tuple[str, int], list[Tiling]] = {}
    for leader in _leaders(first, gpu):
        by_stream.setdefault(_stream(leader), []).append(leader)
    for stream, leaders in by_stream.items():
        followers = _best_alone(_followers(second, *stream, gpu), gpu)
        for leader in _best_alone(leaders, gpu):
            yield from filter(None, (lending.joined(leader, each, gpu) for each in followers))


def _best_alone(tilings: Iterable[Tiling], gpu: Gpu) -> list[Tiling]:
    return sorted(tilings, key=lambda each: estimate_seconds(each, gpu, False))[:_PARTNERS]


def _leaders(formula: Formula, gpu: Gpu) -> Iterator[Tiling]:
    """Each turn must come up in one block alone. The follower takes room, so some are halved."""
    for call in calls_of(formula):
        streaming = [
            _resized(block, axis, max(1, block.sizes[axis] // shrink))
            for block in blocks.blocks(call)
            if block.whole.count(False) == 1 and (block.kernel == "deep") == call.split
            for axis in [block.whole.index(False)]
            for shrink in (1, 2)
        ]
        for block in dict.fromkeys(streaming):
            for tiling in tilings_of(call, block, gpu):
                if _stream(tiling)[0] and not call.split:
                    yield tiling
                elif _stream(tiling)[0] and tiling.grid_axes == (PART,):
                    yield replace(tiling, parts=max(1, count_parts(tiling, gpu)))


def _followers(formula: Formula, labels: str, size: int, gpu: Gpu) -> Iterator[Tiling]:
    """Those that cover the same stretch of the stream as a tile of the leader."""
    for call in blocks.calls(find_geometry(formula), split=False):
        if labels not in call.axes[:PART]:
            continue
        axis = call.axes.index(labels)
        resized = (
            _resized(block, axis, size)
            for block in blocks.blocks(call)
            if block.kernel == "small" and not block.whole[axis]
        )
        for block in dict.fromkeys(resized):
            yield from (t for t in tilings_of(call, block, gpu) if _stream(t) == (labels, size))


def _resized(block: Block, axis: int, size: int) -> Block:
    sizes = (*block.sizes[:axis], size, *block.sizes[axis + 1 :])
    return block._replace(sizes=sizes, folded=block.folded if sizes[GROUP] > 1 else NONE)


def _stream(tiling: Tiling) -> tuple[str, int]:
    """The labels of the one axis that the tiles run along, if there is one, and a tile's size."""
    axes = [axis for axis in (*tiling.grid_axes, *tiling.loop_axes) if axis != PART]
    return (tiling.call.axes[axes[0]], tiling.tile_size(axes[0])) if len(axes) == 1 else ("", 1)


def _in_waves(launch: Launch, gpu: Gpu) -> Launch:
    """Blocks that live as long as the launch end unevenly, so a long sum takes more parts."""
    leader, follower = launch.tilings
    if not leader.call.split:
        return launch
    sums = leader.call.geometry.formula
    wave_bytes = leader.parts * sums.extent(sums.labels) * sums.dtype.itemsize
    affordable = int(_SHARE_OF_PARTS * unique_bytes(leader) / wave_bytes)
    waves = min(_MOST_WAVES, leader.turns // _FEWEST_TURNS, affordable)
    parts = max(leader.parts, count_parts(leader, gpu, waves))
    return Launch((replace(leader, parts=parts), follower))
