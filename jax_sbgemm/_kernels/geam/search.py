"""How the kernel for `geam` cuts up a sum, and when XLA's loop is as good."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial

from jax_sbgemm._ir import Formula, Gpu, Operand, ceil_divide, round_up, within
from jax_sbgemm._ir.geometry import Geometry, find_axes, long_labels
from jax_sbgemm._kernels.common.hardware import LINE_BYTES, SECTOR_BYTES, occupancy
from jax_sbgemm._kernels.common.layout import plain_layout
from jax_sbgemm._kernels.common.problem import COLUMN, GROUP, ROW, Buffer, Problem, TileShape
from jax_sbgemm._kernels.common.tiling import limit_passed
from jax_sbgemm._kernels.geam.tiling import GeamTiling, is_open
from jax_sbgemm._kernels.plan import Family

_TILE_AXES = (COLUMN, ROW, GROUP)
_THREADS, _REGISTERS = 256, 64
# A block moves between half of this and all of it, or up to twice as much for one whole matrix.
_BLOCK_BYTES = 49 << 10
# Below this, a launch of its own costs as much as XLA's loop can lose.
_FEWEST_BYTES = 8 << 20
# XLA's loop moves vectors only if they divide the result.
_VECTOR_OF_XLA = 4


def objection(formula: Formula, gpu: Gpu) -> str:
    if sum(each.nbytes for each in (*formula.operands, formula.result)) < _FEWEST_BYTES:
        return "the sum is too small to pay for a launch of its own"
    if not _transposed(formula) and formula.extent(formula.labels) % _VECTOR_OF_XLA == 0:
        return "with nothing large to transpose, XLA's loop runs at memory speed"
    tiling = best_tiling(formula, gpu)
    runs = (_run(tiling.problem, each, tiling.tile.sizes)[0] for each in _streams(tiling.problem))
    return "its tiles would lie in short runs" if min(runs) < LINE_BYTES // 2 else ""


def find_geometry(formula: Formula) -> Geometry:
    axes = find_axes(formula)[::-1]
    innermost = [axis for label in _transposed(formula) for axis in axes if label in axis]
    column, row, *_ = (*dict.fromkeys((*axes[:1], *innermost, *axes)), "", "")
    batch = tuple(axis for axis in axes if axis not in (row, column))
    return Geometry(formula, row, column, "", batch, ())


def _is_large(formula: Formula, operand: Operand) -> bool:
    return 4 * formula.extent(operand.labels) >= formula.extent(formula.labels)


def _streams(problem: Problem) -> list[Buffer]:
    """The buffers that are large enough to matter, the result's first."""
    buffers = reversed(problem.buffers.values())
    return [each for each in buffers if _is_large(problem.geometry.formula, each.operand)]


def _transposed(formula: Formula) -> list[str]:
    """The innermost label of each large operand that has another one in the result."""
    large = (each for each in formula.operands if _is_large(formula, each))
    layouts = (long_labels(formula, each.labels) for each in large)
    return [own[-1] for own in layouts if own[-1:] != within(formula.labels, own)[-1:]]


@lru_cache(maxsize=1024)
def best_tiling(formula: Formula, gpu: Gpu, block_bytes: int = _BLOCK_BYTES) -> GeamTiling:
    """A block groups along the innermost batch axis, unless only the longest can fill it."""
    geometry = find_geometry(formula)
    for group in (geometry.batch or ("",))[0], max(geometry.batch, key=geometry.extent, default=""):
        problem = Problem(geometry, group)
        sizes = _tile_sizes(problem, block_bytes)
        if problem.tile_bytes(sizes) >= block_bytes // 8:
            break
    tiling = _tiling_of(problem, sizes, gpu)
    return tiling if tiling.blocks_per_sm > 1 else best_tiling(formula, gpu, block_bytes // 2)


def _tiling_of(problem: Problem, sizes: Sequence[int], gpu: Gpu) -> GeamTiling:
    extents = problem.extents
    whole = (size == extents[x] and not is_open(problem, x) for x, size in enumerate(sizes))
    tile = TileShape(tuple(sizes), tuple(whole))
    layouts = {role: plain_layout(x, tile, extents, False) for role, x in problem.buffers.items()}
    # Misaligned lines take more instructions to copy.
    misaligned = not layouts["D"].flat and (layouts["D"].skewed or layouts["D"].copy_bytes < 16)
    threads = _THREADS * (2 if misaligned else 1)
    # Patches divide the tile, and have at most 16 bytes of sums a side.
    longest = 16 // max(4, problem.geometry.formula.accumulator.itemsize)
    rows, columns = ([n for n in (1, 2, 4) if n <= longest and x % n == 0] for x in sizes[:2])
    tiling = partial(GeamTiling, problem=problem, tile=tile, layouts=layouts, threads=threads)
    patches = itertools.product(rows, columns)
    candidates = (tiling(patch=patch, slope=slope) for patch in patches for slope in range(3))
    best = min(candidates, key=lambda each: each.cycles_an_element)
    return replace(best, blocks_per_sm=occupancy(threads, _REGISTERS, best.shared_bytes, gpu))


def _tile_sizes(problem: Problem, block_bytes: int) -> list[int]:
    """Doubles the axis that cuts the runs in memory shortest, until the block is full."""
    matrix = [*problem.extents[:GROUP], 1]
    is_fixed = not is_open(problem, ROW) and not is_open(problem, COLUMN)
    if is_fixed and block_bytes < problem.tile_bytes(matrix) <= 2 * block_bytes:
        return matrix
    sizes = [1] * len(matrix)
    while short := [axis for axis in _TILE_AXES if sizes[axis] < problem.extents[axis]]:
        runs = [_run(problem, buffer, sizes) for buffer in _streams(problem)]
        axis = max(short, key=lambda axis: sum(length**-2 for length, cut in runs if cut == axis))
        grown = sizes.copy()
        most = 2 * sizes[axis] if is_open(problem, axis) else problem.extents[axis]
        grown[axis] = min(2 * sizes[axis], most)
        if problem.tile_bytes(grown) > block_bytes:
            break
        sizes = grown
    return [_evened(problem, axis, size) for axis, size in enumerate(sizes)]


def _evened(problem: Problem, axis: int, size: int) -> int:
    """As many tiles, with less of the last one empty."""
    if is_open(problem, axis):
        return size
    extent = problem.extents[axis]
    narrowest = min(each.dtype.itemsize for each in _streams(problem))
    even = ceil_divide(extent, ceil_divide(extent, size))
    return min(size, round_up(even, SECTOR_BYTES // narrowest))


def _run(problem: Problem, buffer: Buffer, sizes: Sequence[int]) -> tuple[int, int | None]:
    """The bytes of a tile that lie together in memory, and the axis whose size ends them."""
    length = 1
    for axis in sorted(_TILE_AXES, key=buffer.strides.__getitem__):
        if buffer.strides[axis] == length:
            length *= sizes[axis]
            if sizes[axis] < problem.extents[axis]:
                return length * buffer.dtype.itemsize, axis
    return length * buffer.dtype.itemsize, None


GEAM = Family(
    takes=lambda formulas: [each.is_product for each in formulas] == [False],
    best_plan=lambda formulas, gpu: best_tiling(formulas[0], gpu),
    refusal=lambda each, gpu: limit_passed(find_geometry(*each), partial(best_tiling, *each, gpu)),
    objection=lambda formulas, gpu: objection(formulas[0], gpu),
)
