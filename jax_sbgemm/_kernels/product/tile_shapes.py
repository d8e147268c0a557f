"""How both kernels arrive at the shapes of their tiles."""

import itertools
import math
from collections.abc import Iterator, Sequence

from jax_sbgemm._ir import ceil_divide, floor_power_of_two, round_up
from jax_sbgemm._kernels.common.hardware import SECTOR_BYTES
from jax_sbgemm._kernels.common.problem import COLUMN, GROUP, NONE, ROW, K, Problem, TileShape

# A block of the small kernel moves between half of this and all of it, if its matrices allow.
BLOCK_BYTES = 24 << 10
MATRICES = ("A", "B", "C", "D")
_CUT_SIZES, _PAGE_CUT_SIZES = (32, 64, 128, 160), (16, 32)
# The limb engine counts its steps in unrolled code, which a longer K would swell.
_LONGEST_WHOLE_K = 4096


def has_one_k_tile(problem: Problem) -> bool:
    short = problem.extents[K] <= _LONGEST_WHOLE_K and problem.is_matrix_axis(K)
    return short and not problem.geometry.summed


def has_small_matrices(problem: Problem) -> bool:
    """Whether a block can take whole matrices, several at a time."""
    fixed = problem.is_matrix_axis(ROW) and problem.is_matrix_axis(COLUMN)
    fits = problem.tile_bytes((*problem.extents[:3], 1), MATRICES) <= BLOCK_BYTES
    return fixed and fits and has_one_k_tile(problem)


def is_paged(problem: Problem) -> bool:
    """Where the group is innermost, it alone makes the runs in memory long."""
    innermost = any(problem.buffers[role].strides[GROUP] == 1 for role in "ABD")
    return innermost and math.prod(problem.extents[:3]) > 1


def page_cuts(problem: Problem) -> Iterator[tuple[int, ...]]:
    """Rows and columns of enough pages to fill a sector or two, where whole pages are too large."""
    sector = SECTOR_BYTES // problem.buffers["A"].dtype.itemsize
    large = problem.tile_bytes((*problem.extents[:3], 2 * sector), MATRICES) > 2 * BLOCK_BYTES
    if is_paged(problem) and not problem.group_is_summed and large:
        for rows, columns in cuts(problem, _PAGE_CUT_SIZES):
            for group in sector, 2 * sector:
                yield clamped(problem, rows, columns, problem.extents[K], group)


def cuts(problem: Problem, near: Sequence[int] = _CUT_SIZES) -> Iterator[tuple[int, int]]:
    """Rows and columns that cut a matrix evenly, near each size that suits a block."""

    def along(axis: int) -> list[int]:
        if not problem.is_matrix_axis(axis):
            return list(near[:3])
        extent = problem.extents[axis]
        even = (ceil_divide(extent, ceil_divide(extent, most)) for most in near)
        return list(dict.fromkeys(min(extent, round_up(size, 8)) for size in even))

    return itertools.product(along(ROW), along(COLUMN))


def shape(problem: Problem, sizes: Sequence[int], merged_axis: int = NONE) -> TileShape:
    whole = (sizes[x] == problem.extents[x] and problem.is_matrix_axis(x) for x in range(GROUP))
    return TileShape(tuple(sizes), (*whole, not problem.group), merged_axis)


def clamped(problem: Problem, rows: int, columns: int, k: int, group: int) -> tuple[int, ...]:
    sizes = (
        min(size, problem.extents[axis]) if problem.is_matrix_axis(axis) else size
        for axis, size in enumerate((rows, columns, k))
    )
    return (*sizes, min(group, floor_power_of_two(2 * problem.extents[GROUP] - 1)))


def mergeable_axis(problem: Problem, members: int) -> int:
    a, b = (problem.buffers[role].strides[GROUP] for role in "AB")
    if problem.group_is_summed or members == 1 or bool(a) == bool(b):
        return NONE
    return ROW if a else COLUMN


def filling(problem: Problem, sizes: Sequence[int], axis: int, roles: str, budget: int) -> int:
    """The power of two along `axis` at which the tiles that have it just fit the budget."""
    shapes = ((*sizes[:axis], size, *sizes[axis + 1 :]) for size in (1, 2))
    one, two = (problem.tile_bytes(each, {*roles}) for each in shapes)
    return floor_power_of_two(budget / (two - one)) if two > one else 1
