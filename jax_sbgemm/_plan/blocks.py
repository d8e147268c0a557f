"""The tiles that are worth trying for one block of a kernel."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from jax_sbgemm._plan.geometry import Geometry
from jax_sbgemm._plan.tiling import (
    COLUMN,
    DEPTH,
    GROUP,
    NONE,
    ROW,
    SECTOR_BYTES,
    Block,
    Call,
    ceil_divide,
    floor_power_of_two,
    round_up,
)

# A block of the small kernel moves between half of this and all of it, if its matrices allow.
BLOCK_BYTES = 24 << 10
_LARGEST_BLOCK_BYTES = 75 << 10  # Three fit on an H100's multiprocessor.
_STAGE_BYTES = 16 << 10
_CUT_SIZES, _PAGE_CUT_SIZES = (32, 64, 128, 160), (16, 32)
# The limb engine counts its steps in unrolled code, which a longer depth would swell.
_LONGEST_SMALL_DEPTH = 4096


def calls(geometry: Geometry, split: bool) -> Iterator[Call]:
    """A block groups along the innermost batch axis, the longest, or the longest summed one."""
    longest = sorted(geometry.batch, key=geometry.extent)[-1:]
    for group in dict.fromkeys((*geometry.batch[:1], *longest)):
        yield Call(geometry, group, group_is_summed=False, split=split)
    if geometry.summed:
        yield Call(geometry, geometry.summed[0], group_is_summed=True, split=split)
    elif not geometry.batch:
        yield Call(geometry, "", group_is_summed=False, split=split)


def blocks(call: Call) -> list[Block]:
    deep = [] if has_small_matrices(call) else _deep_blocks(call)
    return list(dict.fromkeys((*_small_blocks(call), *deep, *_paged_blocks(call))))


def has_small_matrices(call: Call) -> bool:
    """Whether a block can take whole matrices, several at a time."""
    fixed = all(call.is_fixed(axis) for axis in (ROW, COLUMN, DEPTH))
    fits = _tile_bytes(call, (*call.extents[:3], 1), "ABCD") <= BLOCK_BYTES
    return fixed and fits and _fits_small_kernel(call)


def _fits_small_kernel(call: Call) -> bool:
    short = call.extents[DEPTH] <= _LONGEST_SMALL_DEPTH and call.is_fixed(DEPTH)
    return short and not call.geometry.summed


def _small_blocks(call: Call) -> Iterator[Block]:
    if not _fits_small_kernel(call):
        return
    m, n, k = call.extents[:3]
    shapes = [(m, n)]
    if not has_small_matrices(call):
        # Without a group to enlarge, the strips themselves come in larger sizes.
        larger = () if call.group else (2 * BLOCK_BYTES, _LARGEST_BLOCK_BYTES)
        for budget in (BLOCK_BYTES, *larger):
            shapes.append((_fill(call, (1, n, k, 1), ROW, "ACD", budget), n))
            shapes.append((m, _fill(call, (m, 1, k, 1), COLUMN, "BCD", budget)))
        shapes += itertools.product(_cuts(call, ROW), _cuts(call, COLUMN))
    # A larger group has longer runs of pages, or more use for each load of a shared factor. With
    # narrow elements it has too many tasks to a warp.
    wide = call.buffers["A"].dtype.itemsize >= 8
    gains_by_size = _is_paged(call) or (wide and _foldable(call, (m, n, k, 2)) != NONE)
    for rows, columns in shapes[not (call.is_fixed(ROW) and call.is_fixed(COLUMN)) :]:
        sizes = _clamped(call, rows, columns, k, 1)
        group = _fill(call, sizes, GROUP, "ABCD", BLOCK_BYTES)
        for members in (group, 2 * group, 4 * group)[: 3 if gains_by_size else 2]:
            sizes = _clamped(call, rows, columns, k, members)
            if _tile_bytes(call, sizes, "ABCD") <= _LARGEST_BLOCK_BYTES:
                for folded in (_foldable(call, sizes), NONE):
                    yield _block(call, "small", sizes, folded)


def _deep_blocks(call: Call) -> Iterator[Block]:
    shapes = itertools.product(_cuts(call, ROW), _cuts(call, COLUMN))
    for (rows, columns), budget in itertools.product(shapes, (_STAGE_BYTES, 2 * _STAGE_BYTES)):
        group = 1
        if (folded := _foldable(call, (rows, columns, 1, 2))) != NONE:
            group = max(1, 128 // (rows, columns)[folded])
        sizes = _clamped(call, rows, columns, 1, group)
        sizes = _clamped(call, rows, columns, _fill(call, sizes, DEPTH, "AB", budget), group)
        if folded == NONE:
            group = _fill(call, sizes, GROUP, "AB", budget)
            if not call.group_is_summed:
                group = min(group, floor_power_of_two(1024 / (rows * columns)), 128)
            sizes = _clamped(call, rows, columns, sizes[DEPTH], group)
        yield _block(call, "deep", sizes, _foldable(call, sizes))
    # Fits any GPU, whatever the layout.
    yield _block(call, "deep", _clamped(call, 16, 16, 16, 1), NONE)


def _is_paged(call: Call) -> bool:
    """Where the group is innermost, it alone makes the runs in memory long."""
    innermost = any(call.buffers[role].strides[GROUP] == 1 for role in "ABD")
    return innermost and math.prod(call.extents[:3]) > 1


def _paged_blocks(call: Call) -> Iterator[Block]:
    """Parts of enough pages to fill a sector or two, where whole pages would be too few."""
    sector = SECTOR_BYTES // call.buffers["A"].dtype.itemsize
    if not _is_paged(call) or call.group_is_summed:
        return
    if _tile_bytes(call, (*call.extents[:3], 2 * sector), "ABCD") <= 2 * BLOCK_BYTES:
        return
    cuts = (_cuts(call, axis, _PAGE_CUT_SIZES) for axis in (ROW, COLUMN))
    for rows, columns, group in itertools.product(*cuts, (sector, 2 * sector)):
        sizes = _clamped(call, rows, columns, call.extents[DEPTH], group)
        if _fits_small_kernel(call) and _tile_bytes(call, sizes, "ABCD") <= _LARGEST_BLOCK_BYTES:
            yield _block(call, "small", sizes, NONE)
        depth = _fill(call, sizes, DEPTH, "AB", _STAGE_BYTES)
        yield _block(call, "deep", _clamped(call, rows, columns, depth, group), NONE)


def _block(call: Call, kernel: str, sizes: Sequence[int], folded: int) -> Block:
    whole = (sizes[axis] == call.extents[axis] and call.is_fixed(axis) for axis in range(3))
    return Block(kernel, tuple(sizes), (*whole, not call.group), folded)


def _clamped(call: Call, rows: int, columns: int, depth: int, group: int) -> tuple[int, ...]:
    sizes = (
        min(size, call.extents[axis]) if call.is_fixed(axis) else size
        for axis, size in enumerate((rows, columns, depth))
    )
    return (*sizes, min(group, floor_power_of_two(2 * call.extents[GROUP] - 1)))


def _foldable(call: Call, sizes: Sequence[int]) -> int:
    a, b = (call.buffers[role].strides[GROUP] for role in "AB")
    if call.group_is_summed or sizes[GROUP] == 1 or bool(a) == bool(b):
        return NONE
    return ROW if a else COLUMN


def _cuts(call: Call, axis: int, near: Sequence[int] = _CUT_SIZES) -> list[int]:
    """Tile sizes that cut an axis evenly, near each size that suits a block."""
    if not call.is_fixed(axis):
        return list(near[:3])
    extent = call.extents[axis]
    even = (ceil_divide(extent, ceil_divide(extent, most)) for most in near)
    return list(dict.fromkeys(min(extent, round_up(size, 8)) for size in even))


def _tile_bytes(call: Call, sizes: Sequence[int], roles: str) -> int:
    return sum(buffer.bytes_within(sizes) for role, buffer in call.buffers.items() if role in roles)


def _fill(call: Call, sizes: Sequence[int], axis: int, roles: str, budget: int) -> int:
    """The power of two along `axis` at which the tiles that have it just fit the budget."""
    one, two = (_tile_bytes(call, (*sizes[:axis], n, *sizes[axis + 1 :]), roles) for n in (1, 2))
    return floor_power_of_two(budget / (two - one)) if two > one else 1
