"""Counts a warp's bank conflicts in shared memory, and pads and deals a tiling to avoid them."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from functools import lru_cache

from jax_sbgemm._plan.staging import paddings, pieces, split_sectors
from jax_sbgemm._plan.tiling import (
    COLUMN,
    DEPTH,
    GROUP,
    ROW,
    WARP,
    Deal,
    Engine,
    Layout,
    Tiling,
    ceil_divide,
)

_BANKS = 32
# What padding costs, in wavefronts: by the room that it takes, and by the copies that it cuts.
_COST_OF_BYTE = 1 / 64
_COST_OF_PIECE = 1
_COST_OF_SPLIT_SECTOR = 1.5


def avoid_conflicts(tiling: Tiling) -> Tiling:
    known: dict[object, tuple[float, Layout]] = {}

    def padded(engine: Engine) -> tuple[float, Tiling]:
        dealt, total, layouts = replace(tiling, engine=engine), 0.0, dict(tiling.layouts)
        for role in {"A", "B", "C", "D"} & layouts.keys():
            key = role, _deals(engine, role)
            if key not in known:
                known[key] = _best_padding(dealt, role)
            cost, layouts[role] = known[key]
            total += cost
        return total, replace(dealt, layouts=layouts)

    return min(map(padded, _redealt(tiling)), key=lambda pair: pair[0])[1]


def _redealt(tiling: Tiling) -> list[Engine]:
    """Where rows cannot be padded freely, other runs may spread the lanes instead."""
    factors = tiling.layouts["A"], tiling.layouts["B"]
    if not any(each.skewed or each.dimensions[2].size * each.item_bytes % 16 for each in factors):
        return [tiling.engine]
    name, rows, columns, depths = tiling.engine
    # The tensor cores take A's registers row by row, so a longer vector would need moving apart.
    in_register = 4 if name == "limb" else depths.held // 2
    is_free = name == "fma" or factors[0].vector <= (2 if name == "double" else in_register)
    depth_runs = [deal for deal in _other_runs(depths) if is_free or deal.run <= in_register]
    runs = itertools.product(_other_runs(rows), _other_runs(columns), depth_runs)
    return [Engine(name, *deals) for deals in runs]


def _other_runs(deal: Deal) -> list[Deal]:
    runs = (deal.run, 1, deal.held // 2, deal.held) if deal.threads > 1 else (deal.run,)
    return [deal._replace(run=run) for run in dict.fromkeys(runs) if run and deal.held % run == 0]


def _best_padding(tiling: Tiling, role: str) -> tuple[float, Layout]:
    uses: float = ceil_divide(tiling.separate_members * tiling.engine.workers, WARP)
    uses *= tiling.pieces if role in "AB" else 1
    weight = tiling.turns if role in "AB" else 1
    best, least_cost = tiling.layouts[role], math.inf
    uses *= share_of_accesses(tiling, role)
    fewest = uses * accesses(tiling.engine, role, best)[0]
    for layout in [best] if best.borrowed else paddings(best):
        cost = layout.shared_bytes * _COST_OF_BYTE
        if role != "D":
            cost += pieces(layout) * _COST_OF_PIECE + split_sectors(layout) * _COST_OF_SPLIT_SECTOR
        if cost + fewest < least_cost:
            cost += uses * wavefronts(tiling, role, layout)
            if cost < least_cost:
                best, least_cost = layout, cost
    return weight * least_cost, best


def _deals(engine: Engine, role: str) -> tuple[tuple[int, Deal], tuple[int, Deal]]:
    name, rows, columns, depths = engine
    if role == "A":
        return (ROW, rows), (DEPTH, depths)
    if role == "B":
        return (COLUMN, columns), (DEPTH, depths)
    if name != "fma":
        columns = Deal(columns.threads // 2, 2 * columns.held, 2 * columns.run)
    return (ROW, rows), (COLUMN, columns)


def accesses(engine: Engine, role: str, layout: Layout) -> tuple[int, int]:
    """How many shared accesses a thread makes to the tile in one step, and their bytes."""
    (first_axis, first), (second_axis, second) = _deals(engine, role)
    vector = math.gcd(layout.vector_along(second_axis), second.run)
    if second_axis == DEPTH:
        vector *= math.gcd(layout.vector_along(first_axis), first.run)
    return first.held * second.held // vector, vector * layout.item_bytes


def share_of_tasks(tiling: Tiling, role: str) -> float:
    """Of a thread's tasks, those for which it loads the tile."""
    return min(1, tiling.threads / tiling.tasks) if tiling.holds(role) else 1


def share_of_accesses(tiling: Tiling, role: str) -> float:
    """The compiler drops those that lie past the tile for every thread, or that repeat."""
    share = share_of_tasks(tiling, role)
    for axis, deal in _deals(tiling.engine, role)[role in "AB" :]:
        size = tiling.block.dealt_size(axis)
        runs, rest = divmod(size, deal.threads * deal.run)
        share *= (runs * deal.run + min(rest, deal.run)) / (
            ceil_divide(size, deal.span) * deal.held
        )
    return share


def wavefronts(tiling: Tiling, role: str, layout: Layout) -> int:
    """The cycles of shared memory that a warp's accesses to the tile take in one step."""
    count, width = accesses(tiling.engine, role, layout)
    (first, _), (second, _) = _deals(tiling.engine, role)
    block = tiling.block
    indices = _first_indices(
        tiling.engine,
        block.sizes[GROUP],
        tiling.members_interleave,
        (block.folded, block.sizes[block.folded]) if block.folded in (first, second) else None,
        is_result=second == COLUMN,
    )
    x, y, z = (layout.pitch(axis) * layout.item_bytes for axis in (first, second, GROUP))
    addresses = tuple(each[first] * x + each[second] * y + each[GROUP] * z for each in indices)
    return count * wavefronts_of_access(addresses, width)


@lru_cache(maxsize=256)
def _first_indices(
    engine: Engine, group: int, interleave: bool, fold: tuple[int, int] | None, is_result: bool
) -> list[list[int]]:
    """The first row, column, depth and member of each lane of a block's first warp."""
    name, rows, columns, depths = engine
    lanes = []
    for lane in range(WARP):
        member, worker = divmod(lane, engine.workers)
        if interleave:
            worker, member = divmod(lane, group)
        line, depth = divmod(worker, depths.threads)
        if name == "fma":
            row, column = divmod(line, columns.threads)
        else:
            row, column = line, 2 * depth if is_result else line
        indices = [row * rows.run, column * columns.run, depth * depths.run, member % group]
        if fold:
            axis, size = fold
            indices[GROUP], indices[axis] = divmod(indices[axis], size)
        lanes.append(indices)
    return lanes


@lru_cache(maxsize=4096)
def wavefronts_of_access(addresses: tuple[int, ...], width: int) -> int:
    """Wide accesses go a half or quarter warp at a time; twice that if neighbours share them."""
    lanes = WARP * 4 // max(width, 4)
    if lanes < WARP and any(addresses == _swapped(addresses, bit) for bit in (1, 2)):
        lanes *= 2
    total = 0
    for first in range(0, WARP, lanes):
        banks = [word % _BANKS for word in {each // 4 for each in addresses[first : first + lanes]}]
        total += max(map(banks.count, banks))
    return total


def _swapped(addresses: tuple[int, ...], bit: int) -> tuple[int, ...]:
    return tuple(addresses[lane ^ bit] for lane in range(WARP))
