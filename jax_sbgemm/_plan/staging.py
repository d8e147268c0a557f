"""Lays a tile out in shared memory, for wide copies in and few bank conflicts out."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from jax_sbgemm._plan.tiling import (
    COLUMN,
    DEPTH,
    GROUP,
    NONE,
    ROW,
    WARP,
    Block,
    Buffer,
    Deal,
    Dimension,
    Engine,
    Layout,
    Tiling,
    ceil_divide,
    round_up,
)

_WIDEST_COPY = 16
_NARROWEST_ASYNC_COPY = 4
_BANKS = 32
# How many bytes of padding are worth one wavefront less.
_PADDING_PER_WAVEFRONT = 64


def plain_layout(buffer: Buffer, block: Block, extents: tuple[int, ...]) -> Layout:
    """The tile in the buffer's own order, with the widest copy that its alignment allows."""
    item, strides = buffer.dtype.itemsize, buffer.strides
    spanned = [axis for axis, size in enumerate(block.sizes) if size > 1 and strides[axis]]
    spanned.sort(key=strides.__getitem__, reverse=True)
    axes = [NONE] * (3 - len(spanned)) + spanned
    sizes = [1 if axis == NONE else block.sizes[axis] for axis in axes]
    dense = [sizes[1] * sizes[2], sizes[2], 1]

    def layout(pitches: list[int], copy_bytes: int, vector_bytes: int, **kind: bool) -> Layout:
        outer, middle, inner = (
            Dimension(axis, size, 0 if axis == NONE else pitch)
            for axis, size, pitch in zip(axes, sizes, pitches, strict=True)
        )
        return Layout((outer, middle, inner), item, copy_bytes, vector_bytes // item, **kind)

    line_alignment = math.gcd(_WIDEST_COPY, sizes[2] * item)
    if not spanned or strides[axes[2]] != 1:
        return layout(dense, item, line_alignment, flat=False, skewed=False)

    tile_steps = (
        stride * (block.sizes[axis] if axis <= GROUP else 1)
        for axis, stride in enumerate(strides)
        if axis > GROUP or not block.whole[axis]
    )
    start_alignment = math.gcd(_WIDEST_COPY, math.gcd(*tile_steps) * item)
    is_dense = all(
        axis == NONE or strides[axis] == pitch for axis, pitch in zip(axes, dense, strict=True)
    )
    if is_dense and all(block.whole[axis] for axis in spanned[1:]):
        vector_bytes = math.gcd(line_alignment, start_alignment)
        skewed = start_alignment < _WIDEST_COPY
        return layout(dense, _WIDEST_COPY, vector_bytes, flat=True, skewed=skewed)

    line_strides = [0 if axis == NONE else strides[axis] for axis in axes[:2]]
    alignment = math.gcd(
        start_alignment, line_alignment, math.gcd(*line_strides, extents[axes[2]]) * item
    )
    if alignment >= _NARROWEST_ASYNC_COPY:
        return layout(dense, alignment, line_alignment, flat=False, skewed=False)

    # Each pitch leaves room for the skew, and equals its stride modulo the copy's width.
    width = _WIDEST_COPY // item
    middle = round_up(sizes[2] + width - 1, width) + line_strides[1] % width
    outer = round_up(sizes[1] * middle, width) + line_strides[0] % width
    return layout([outer, middle, 1], _WIDEST_COPY, alignment, flat=False, skewed=True)


def avoid_conflicts(tiling: Tiling) -> Tiling:
    """Pads the tiles. Where rows cannot be padded, deals them out in other runs first."""
    if any(_is_rigid(tiling.layouts[role]) for role in "AB"):
        name, rows, columns, depths = tiling.engine
        # A's registers alternate between two rows, so a longer vector would need moving apart.
        longest = depths.held // 2 if name != "fma" and tiling.layouts["A"].vector > 2 else WARP
        depth_runs = [deal for deal in _other_runs(depths) if deal.run <= longest]
        runs = itertools.product(_other_runs(rows), _other_runs(columns), depth_runs)
        redealt = (replace(tiling, engine=Engine(name, *deals)) for deals in runs)
        tiling = min(redealt, key=_wavefronts_of_task)
    padded = {role: _best_padding(tiling, role) for role in "ABCD" if role in tiling.layouts}
    return replace(tiling, layouts=tiling.layouts | padded)


def _is_rigid(layout: Layout) -> bool:
    return layout.skewed or layout.dimensions[2].size * layout.item_bytes % _WIDEST_COPY != 0


def _other_runs(deal: Deal) -> list[Deal]:
    runs = (deal.run, 1, deal.held // 2, deal.held) if deal.threads > 1 else (deal.run,)
    return [deal._replace(run=run) for run in dict.fromkeys(runs) if run and deal.held % run == 0]


def _wavefronts_of_task(tiling: Tiling) -> int:
    return sum(
        wavefronts(tiling, role, tiling.layouts[role]) * (tiling.steps if role in "AB" else 1)
        for role in "ABD"
    )


def _best_padding(tiling: Tiling, role: str) -> Layout:
    uses = ceil_divide(tiling.block.sizes[GROUP] * tiling.engine.workers, WARP)
    uses *= tiling.steps if role in "AB" else 1
    best, least_cost = tiling.layouts[role], math.inf
    fewest = uses * accesses(tiling, role, best)[0]
    for layout in _paddings(best):
        cost = layout.shared_bytes / _PADDING_PER_WAVEFRONT
        if cost + fewest < least_cost:
            cost += uses * wavefronts(tiling, role, layout)
            if cost < least_cost:
                best, least_cost = layout, cost
    return best


def _paddings(layout: Layout) -> Iterator[Layout]:
    """Padding must keep copies and vectors aligned, and may not split a flat run's chunks."""
    outer, middle, inner = layout.dimensions
    unit = max(layout.copy_bytes // layout.item_bytes, layout.vector)
    line_pads, plane_pads = (0, 1, 2, 3, 4), (0, 1, 2, 4)
    if layout.flat:
        splits_lines = layout.skewed or inner.size % unit
        splits_planes = layout.skewed or inner.size * middle.size % unit
    else:
        splits_lines = splits_planes = False
    for line_pad, plane_pad in itertools.product(
        line_pads[: 1 if splits_lines or middle.axis == NONE else None],
        plane_pads[: 1 if splits_planes or outer.axis == NONE else None],
    ):
        line_pitch = middle.pitch + line_pad * unit
        plane_pitch = outer.pitch + (line_pad * middle.size + plane_pad) * unit
        padded_outer = outer if outer.axis == NONE else outer._replace(pitch=plane_pitch)
        yield layout._replace(dimensions=(padded_outer, middle._replace(pitch=line_pitch), inner))


def _deals(tiling: Tiling, role: str) -> tuple[tuple[int, Deal], tuple[int, Deal]]:
    _, rows, columns, depths = engine = tiling.engine
    if role == "A":
        return (ROW, rows), (DEPTH, depths)
    if role == "B":
        return (COLUMN, columns), (DEPTH, depths)
    if engine.name != "fma":
        columns = Deal(columns.threads // 2, 2 * columns.held, 2 * columns.run)
    return (ROW, rows._replace(run=1)), (COLUMN, columns)


def accesses(tiling: Tiling, role: str, layout: Layout) -> tuple[int, int]:
    """How many shared accesses a thread makes to the tile in one step, and their bytes."""
    (first_axis, first), (second_axis, second) = _deals(tiling, role)
    vector = math.gcd(layout.vector_along(first_axis), first.run)
    vector *= math.gcd(layout.vector_along(second_axis), second.run)
    return first.held * second.held // vector, vector * layout.item_bytes


def wavefronts(tiling: Tiling, role: str, layout: Layout) -> int:
    """The cycles of shared memory that a warp's accesses to the tile take in one step."""
    count, width = accesses(tiling, role, layout)
    (first, _), (second, _) = _deals(tiling, role)
    pitches = [layout.pitch(axis) * layout.item_bytes for axis in (first, second, GROUP)]
    group = tiling.block.sizes[GROUP]
    seats = _first_indices(tiling.engine, group, tiling.members_interleave, second == COLUMN)
    addresses = tuple(
        seat[first] * pitches[0] + seat[second] * pitches[1] + seat[GROUP] * pitches[2]
        for seat in seats
    )
    return count * _wavefronts_of_access(addresses, width)


@lru_cache(maxsize=256)
def _first_indices(
    engine: Engine, group: int, interleave: bool, is_result: bool
) -> list[tuple[int, int, int, int]]:
    """The first row, column, depth and member of each lane of a block's first warp."""
    name, rows, columns, depths = engine
    indices = []
    for lane in range(WARP):
        member, worker = divmod(lane, engine.workers)
        if interleave:
            worker, member = divmod(lane, group)
        line, depth = divmod(worker, depths.threads)
        if name == "fma":
            row, column = divmod(line, columns.threads)
        else:
            row, column = line, 2 * depth if is_result else line
        indices.append((row * rows.run, column * columns.run, depth * depths.run, member % group))
    return indices


@lru_cache(maxsize=4096)
def _wavefronts_of_access(addresses: tuple[int, ...], width: int) -> int:
    """Wide accesses go a half or quarter warp at a time; twice that if neighbours share them."""
    lanes = WARP * 4 // max(width, 4)
    if any(all(addresses[lane] == addresses[lane ^ bit] for lane in range(WARP)) for bit in (1, 2)):
        lanes = min(2 * lanes, WARP)
    total = 0
    for first in range(0, WARP, lanes):
        banks = [word % _BANKS for word in {each // 4 for each in addresses[first : first + lanes]}]
        total += max(map(banks.count, banks))
    return total
