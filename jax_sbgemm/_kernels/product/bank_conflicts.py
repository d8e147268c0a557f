"""Counts a warp's bank conflicts in shared memory, and pads and lays out a tiling to avoid them."""

import itertools
import math
from dataclasses import replace
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from jax_sbgemm._ir import ceil_divide
from jax_sbgemm._kernels.calibration import PADDING_BYTE, PADDING_REQUEST, PADDING_SPLIT_SECTOR
from jax_sbgemm._kernels.common.hardware import WARP, wavefronts_of_access
from jax_sbgemm._kernels.common.layout import Layout, l2_requests, paddings, split_sectors
from jax_sbgemm._kernels.common.problem import GROUP, RESULTS
from jax_sbgemm._kernels.engines.engine import Engine, ThreadLayout
from jax_sbgemm._kernels.product.tiling import ProductTiling

_Tiling = TypeVar("_Tiling", bound=ProductTiling)


def avoid_conflicts(tiling: _Tiling) -> _Tiling:
    known: dict[object, tuple[float, Layout]] = {}

    def padded(engine: Engine) -> tuple[float, Engine, dict[str, Layout]]:
        changed, total, layouts = tiling.variant(engine=engine), 0.0, dict(tiling.layouts)
        for role in (role for role in (*"ABC", *RESULTS) if role in layouts):
            key = role, engine.axes_of(role)
            if key not in known:
                known[key] = _best_padding(changed, role)
            cost, layouts[role] = known[key]
            total += cost
        return total, engine, layouts

    _, engine, layouts = min(map(padded, _with_other_runs(tiling)), key=lambda each: each[0])
    return replace(tiling, engine=engine, layouts=layouts)


def _with_other_runs(tiling: ProductTiling) -> list[Engine]:
    """Where rows cannot be padded freely, other runs may spread the lanes instead."""
    engine, a, b = tiling.engine, tiling.layouts["A"], tiling.layouts["B"]
    is_odd = any(x.skewed or x.dimensions[2].size * x.item_bytes % 16 for x in (a, b))
    if engine.has_fixed_runs or not is_odd:
        return [engine]
    along_k = [each for each in _other_runs(engine.k) if engine.allows_k_run(each.run, a)]
    runs = itertools.product(_other_runs(engine.rows), _other_runs(engine.columns), along_k)
    return [type(engine)(*each) for each in runs]


def _other_runs(layout: ThreadLayout) -> list[ThreadLayout]:
    threads, share, run = layout
    runs = dict.fromkeys((run, 1, share // 2, share) if threads > 1 else (run,))
    return [ThreadLayout(threads, share, each) for each in runs if each and share % each == 0]


def _best_padding(tiling: ProductTiling, role: str) -> tuple[float, Layout]:
    uses: float = ceil_divide(tiling.separate_members * tiling.engine.threads_per_matrix, WARP)
    uses *= (tiling.stage_steps if role in "AB" else 1) * share_of_accesses(tiling, role)
    best, least_cost = tiling.layouts[role], math.inf
    fewest = uses * tiling.engine.accesses(role, best)[0]
    for cost, layout in _priced_paddings(best, is_fetched=role not in RESULTS):
        if cost + fewest < least_cost:
            cost += uses * wavefronts(tiling, role, layout)
            if cost < least_cost:
                best, least_cost = layout, cost
    return least_cost * (tiling.k_tiles if role in "AB" else 1), best


@lru_cache(maxsize=256)
def _priced_paddings(plain: Layout, is_fetched: bool) -> list[tuple[float, Layout]]:
    """What each costs in room and in traffic, whoever reads it."""
    priced = []
    for layout in [plain] if plain.from_leader or plain.swizzled else paddings(plain):
        cost = layout.shared_bytes * PADDING_BYTE
        if is_fetched:
            cost += l2_requests(layout) * PADDING_REQUEST
            cost += split_sectors(layout) * PADDING_SPLIT_SECTOR
        priced.append((cost, layout))
    return priced


def share_of_tasks(tiling: ProductTiling, role: str) -> float:
    """Of a thread's tasks, those for which it loads the tile. One step's fragment can be kept."""
    is_kept = tiling.steps == 1 and tiling.reuses_fragments(role)
    return min(1, tiling.threads / tiling.tasks) if is_kept else 1


def share_of_accesses(tiling: ProductTiling, role: str) -> float:
    """The compiler drops those that lie past the tile for every thread, or that repeat."""
    share = share_of_tasks(tiling, role)
    for axis, layout in tiling.engine.axes_of(role)[role in "AB" :]:
        share *= _share_inside(tiling.tile.merged_size(axis), layout)
    return share


@lru_cache(maxsize=4096)
def _share_inside(size: int, layout: ThreadLayout) -> float:
    runs, rest = divmod(size, layout.threads * layout.run)
    inside = runs * layout.run + min(rest, layout.run)
    return inside / (ceil_divide(size, layout.span) * layout.share)


def wavefronts(tiling: ProductTiling, role: str, layout: Layout) -> int:
    """The cycles of shared memory that a warp's accesses to the tile take in one step."""
    count, width = tiling.engine.accesses(role, layout)
    (first, _), (second, _) = tiling.engine.axes_of(role)
    sizes, _, axis = tiling.tile
    merged = (axis, sizes[axis]) if axis in (first, second) else None
    engine, interleave = tiling.engine, tiling.members_interleave
    lanes = _first_indices(engine, sizes[GROUP], interleave, merged, role)
    pitches = [layout.pitch(x) * (x in (first, second, GROUP)) for x in range(GROUP + 1)]
    addresses = np.dot(pitches, lanes) * layout.item_bytes
    return count * wavefronts_of_access(tuple(addresses.tolist()), width)


@lru_cache(maxsize=256)
def _first_indices(
    engine: Engine, group: int, interleave: bool, merged: tuple[int, int] | None, role: str
) -> np.ndarray:
    """The first row, column, k and member of each lane of a block's first warp."""
    lanes: Any = np.arange(WARP)
    member, rank = divmod(lanes, engine.threads_per_matrix)
    if interleave:
        rank, member = divmod(lanes, group)
    row, column, k = engine.coordinate(rank, role)
    indices = [row * engine.rows.run, column * engine.columns.run, k * engine.k.run, member % group]
    if merged:
        axis, size = merged
        indices[GROUP], indices[axis] = divmod(indices[axis], size)
    return np.array(indices)
