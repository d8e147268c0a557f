"""The tilings of small.cuh, whose blocks hold the whole of K."""

from collections.abc import Iterator
from typing import Self

from jax_sbgemm._ir import ceil_divide, round_up
from jax_sbgemm._kernels.common.hardware import WARP
from jax_sbgemm._kernels.common.problem import COLUMN, GROUP, NONE, ROW, Problem, TileShape
from jax_sbgemm._kernels.product import tile_shapes as shapes
from jax_sbgemm._kernels.product.plan import USUAL_THREADS, ProductPlan
from jax_sbgemm._kernels.product.tile_shapes import BLOCK_BYTES, MATRICES

_LARGEST_BLOCK_BYTES = 75 << 10  # Three fit on an H100's SM.


class SmallTiling(ProductPlan):
    header = "small"

    @staticmethod
    def tile_shapes(problem: Problem) -> Iterator[TileShape]:
        if shapes.has_one_k_tile(problem):
            pages = (shapes.shape(problem, sizes) for sizes in shapes.page_cuts(problem))
            for tile in (*_grouped(problem), *pages):
                if problem.tile_bytes(tile.sizes, MATRICES) <= _LARGEST_BLOCK_BYTES:
                    yield tile

    def with_threads(self) -> Iterator[Self]:
        tasks, large = self.tasks, self.shared_bytes > 1.5 * BLOCK_BYTES
        passes = ceil_divide(tasks, 2 * USUAL_THREADS if large else USUAL_THREADS)
        threads = max(USUAL_THREADS, round_up(ceil_divide(tasks, passes), WARP))
        yield self.variant(threads=threads)
        # Fewer warps, in a number that lets each keep its fragments of a shared factor.
        period = min(map(self.engine.period, "AB"))
        fewer = max(1, USUAL_THREADS // period) * period
        if self.engine.on_tensor_cores and fewer != threads and fewer <= 2 * USUAL_THREADS:
            yield self.variant(threads=fewer)

    def reuses_fragments(self, role: str) -> bool:
        if role not in ("A", "B") or self.layouts[role].pitch(GROUP):
            return False
        return not self.members_interleave and self.threads % self.engine.period(role) == 0


def _grouped(problem: Problem) -> Iterator[TileShape]:
    """Whole matrices, or else strips or cuts of them, in groups that about fill a block."""
    m, n, k = problem.extents[:3]
    whole = problem.is_matrix_axis(ROW) and problem.is_matrix_axis(COLUMN)
    sides = [(m, n)] * whole
    if not shapes.has_small_matrices(problem):
        # Without a group to enlarge, the strips themselves come in larger sizes.
        larger = () if problem.group else (2 * BLOCK_BYTES, _LARGEST_BLOCK_BYTES)
        for budget in (BLOCK_BYTES, *larger):
            sides.append((shapes.filling(problem, (1, n, k, 1), ROW, "ACD", budget), n))
            sides.append((m, shapes.filling(problem, (m, 1, k, 1), COLUMN, "BCD", budget)))
        sides += shapes.cuts(problem)
    # A larger group has longer runs of pages, or more use for each load of a shared factor. With
    # narrow elements it has too many tasks to a warp.
    wide = problem.buffers["A"].dtype.itemsize >= 8
    gains_by_size = shapes.is_paged(problem) or (wide and shapes.mergeable_axis(problem, 2) != NONE)
    for rows, columns in sides:
        one = shapes.clamped(problem, rows, columns, k, 1)
        group = shapes.filling(problem, one, GROUP, "ABCD", BLOCK_BYTES)
        for members in (group, 2 * group, 4 * group)[: 3 if gains_by_size else 2]:
            sizes = shapes.clamped(problem, rows, columns, k, members)
            yield shapes.shape(problem, sizes, shapes.mergeable_axis(problem, sizes[GROUP]))
            yield shapes.shape(problem, sizes)
