"""Lists the ways to pair two gradients, and takes the one estimated fastest.

Both must stream along one axis of the cotangent, with tiles of one size along it.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

import jax

from jax_sbgemm import _cache
from jax_sbgemm._ir import Formula, Gpu, without
from jax_sbgemm._ir.geometry import orient
from jax_sbgemm._kernels.common.problem import GROUP, NONE, SPLIT, TileShape
from jax_sbgemm._kernels.engines import ENGINES
from jax_sbgemm._kernels.pair.plan import Pair, can_share_tile, share_tile
from jax_sbgemm._kernels.plan import Family
from jax_sbgemm._kernels.product.events import moved_bytes
from jax_sbgemm._kernels.product.pipelined import PipelinedTiling
from jax_sbgemm._kernels.product.plan import ProductPlan
from jax_sbgemm._kernels.product.ranking import fastest_first
from jax_sbgemm._kernels.product.search import count_splits, problems, run_oriented, tilings_of
from jax_sbgemm._kernels.product.small import SmallTiling

# A smaller operand stays in the L2 cache from one launch to the next.
FEWEST_STREAMED_BYTES = 16 << 20
# For each stream, the best few of each gradient alone are tried together.
_PARTNERS, _FINALISTS = 6, 6
# Partial sums are written and read again: together, at most this share of the leader's bytes.
_SHARE_OF_PARTIAL_SUMS = 1 / 20
_MOST_WAVES, _FEWEST_K_TILES = 8, 6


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


def leader_first(formulas: Sequence[Formula]) -> tuple[tuple[Formula, Formula], int]:
    """Oriented, and -1 if reversed. The smaller leads, as a follower cannot sum the batch."""
    first, second = map(orient, formulas)
    is_larger = first.extent(first.labels) > second.extent(second.labels)
    return ((second, first), -1) if is_larger else ((first, second), 1)


@_cache.remembered
def best_pair(first: Formula, second: Formula, gpu: Gpu) -> Pair | None:
    best = min(finalists(first, second, gpu), key=lambda each: each.seconds(gpu), default=None)
    return best and in_waves(best, gpu)


def finalists(first: Formula, second: Formula, gpu: Gpu, count: int = _FINALISTS) -> list[Pair]:
    """Both padded and not, since padding may cost more in room than it saves in bank conflicts."""
    best = sorted(_candidates(first, second, gpu), key=lambda x: x.seconds(gpu, rough=True))[:count]
    return [each.padded(gpu) for each in best] + best


def _candidates(first: Formula, second: Formula, gpu: Gpu) -> Iterator[Pair]:
    by_stream: dict[tuple[str, int], list[ProductPlan]] = {}
    for leader in _leaders(first, gpu):
        by_stream.setdefault(_stream(leader), []).append(leader)
    for stream, leaders in by_stream.items():
        followers = _best_alone(_followers(second, *stream, gpu), gpu)
        for leader in _best_alone(leaders, gpu):
            pairs = (share_tile(leader, each) for each in followers if can_share_tile(leader, each))
            yield from filter(None, (pair.with_occupancy(gpu) for pair in pairs))


def _best_alone(tilings: Iterable[ProductPlan], gpu: Gpu) -> list[ProductPlan]:
    """Those of each engine, since the best alone may not be the best together."""
    listed = list(tilings)
    by_engine = ([each for each in listed if type(each.engine) is engine] for engine in ENGINES)
    return [each for own in by_engine for each in islice(fastest_first(own, gpu), _PARTNERS)]


def _leaders(formula: Formula, gpu: Gpu) -> Iterator[ProductPlan]:
    """Just one block may copy each tile in. The follower takes room, so some tiles are halved."""
    for problem in problems(formula):
        kernel = PipelinedTiling if problem.split else SmallTiling
        tiles = [
            _resized(tile, axis, max(1, tile.sizes[axis] // shrink))
            for tile in kernel.tile_shapes(problem)
            if tile.whole.count(False) == 1
            for axis in [tile.whole.index(False)]
            for shrink in (1, 2)
        ]
        for tile in dict.fromkeys(tiles):
            for tiling in tilings_of(kernel, problem, tile, gpu):
                if _stream(tiling)[0] and not problem.split:
                    yield tiling
                elif _stream(tiling)[0] and tiling.grid_axes == (SPLIT,):
                    yield tiling.variant(splits=max(1, count_splits(tiling, gpu)))


def _followers(formula: Formula, labels: str, size: int, gpu: Gpu) -> Iterator[ProductPlan]:
    for problem in (x for x in problems(formula, may_split=False) if labels in x.axes[:SPLIT]):
        axis = problem.axes.index(labels)
        tiles = (tile for tile in SmallTiling.tile_shapes(problem) if not tile.whole[axis])
        for tile in dict.fromkeys(_resized(tile, axis, size) for tile in tiles):
            tilings = tilings_of(SmallTiling, problem, tile, gpu)
            yield from (each for each in tilings if _stream(each) == (labels, size))


def _resized(tile: TileShape, axis: int, size: int) -> TileShape:
    sizes = (*tile.sizes[:axis], size, *tile.sizes[axis + 1 :])
    return TileShape(sizes, tile.whole, tile.merged_axis if sizes[GROUP] > 1 else NONE)


def _stream(tiling: ProductPlan) -> tuple[str, int]:
    """The labels of the one axis that the tiles run along, if there is one, and a tile's size."""
    axes = [axis for axis in (*tiling.grid_axes, *tiling.loop_axes) if axis != SPLIT]
    return (tiling.problem.axes[axes[0]], tiling.tile_size(axes[0])) if len(axes) == 1 else ("", 1)


def in_waves(pair: Pair, gpu: Gpu) -> Pair:
    """Blocks that live as long as the launch end unevenly, so a long K is split further."""
    leader, sums = pair.leader, pair.leader.formula
    if not leader.problem.split:
        return pair
    wave_bytes = leader.splits * sums.extent(sums.labels) * sums.dtype.itemsize
    affordable = int(_SHARE_OF_PARTIAL_SUMS * moved_bytes(leader) / wave_bytes)
    waves = min(_MOST_WAVES, int(leader.k_tiles) // _FEWEST_K_TILES, affordable)
    splits = max(leader.splits, count_splits(leader, gpu, waves))
    return replace(pair, leader=replace(leader, splits=splits))


def _run(plan: Pair, formulas: Sequence[Formula], gpu: Gpu) -> Sequence[jax.Array]:
    ordered, step = leader_first(formulas)
    return run_oriented(plan, plan.leader.problem.split, ordered, gpu)[::step]


PAIR = Family(
    takes=lambda formulas: [each.is_product for each in formulas] == [True, True],
    best_plan=lambda formulas, gpu: best_pair(*leader_first(formulas)[0], gpu),
    run=_run,
)
