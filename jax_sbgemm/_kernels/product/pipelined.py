"""The tilings of pipelined.cuh, whose blocks stream k-tiles through a ring of stages."""

import itertools
from collections.abc import Iterator
from typing import Self

from jax_sbgemm._ir import Gpu, ceil_divide, floor_power_of_two, round_up
from jax_sbgemm._kernels.common.hardware import WARP, occupancy
from jax_sbgemm._kernels.common.problem import GROUP, NONE, K, Problem, TileShape
from jax_sbgemm._kernels.product import tile_shapes as shapes
from jax_sbgemm._kernels.product.plan import USUAL_THREADS, ProductPlan

_STAGE_BYTES = 16 << 10


class PipelinedTiling(ProductPlan):
    header, is_pipelined = "pipelined", True

    @staticmethod
    def tile_shapes(problem: Problem) -> Iterator[TileShape]:
        if not shapes.has_small_matrices(problem):
            budgets = _STAGE_BYTES, 2 * _STAGE_BYTES
            for sides, budget in itertools.product(shapes.cuts(problem), budgets):
                yield _filled(problem, *sides, budget)
            # Fits any GPU, whatever the layout.
            yield shapes.shape(problem, shapes.clamped(problem, 16, 16, 16, 1))
        for sizes in shapes.page_cuts(problem):
            k = shapes.filling(problem, sizes, K, "AB", _STAGE_BYTES)
            rows, columns, _, group = sizes
            yield shapes.shape(problem, shapes.clamped(problem, rows, columns, k, group))

    def with_threads(self) -> Iterator[Self]:
        # A warp with one narrow strip of a wider tile uses each fragment of A too little.
        columns = self.engine.columns
        is_narrow = self.engine.on_tensor_cores and columns.share == 1 and columns.threads > 8
        if self.tasks <= 4 * USUAL_THREADS and not is_narrow:
            k_slices = floor_power_of_two(min(USUAL_THREADS // self.tasks, self.stage_steps))
            threads = max(USUAL_THREADS, round_up(self.tasks * k_slices, WARP))
            for stages in (2, 3):
                yield self.variant(threads=threads, k_slices=k_slices, stages=stages)

    def as_compiled(self, registers: int, shared_bytes: int, gpu: Gpu) -> Self:
        """K is split to fill the GPU. Blocks that do not fit as planned would run alone."""
        waves = ceil_divide(self.blocks, self.blocks_per_sm * gpu.sm_count)
        room = waves * occupancy(self.threads, registers, shared_bytes, gpu) * gpu.sm_count
        return self.variant(splits=max(1, min(self.splits, room * self.splits // self.blocks)))


def _filled(problem: Problem, rows: int, columns: int, budget: int) -> TileShape:
    """With as much of K, and then as many members, as a stage of `budget` bytes holds."""
    merged_axis = shapes.mergeable_axis(problem, 2)
    group = 1 if merged_axis == NONE else max(1, 128 // (rows, columns)[merged_axis])
    k = shapes.filling(problem, shapes.clamped(problem, rows, columns, 1, group), K, "AB", budget)
    sizes = shapes.clamped(problem, rows, columns, k, group)
    if merged_axis == NONE:
        group = shapes.filling(problem, sizes, GROUP, "AB", budget)
        if not problem.group_is_summed:
            group = min(group, floor_power_of_two(1024 / (rows * columns)), 128)
        sizes = shapes.clamped(problem, rows, columns, k, group)
    return shapes.shape(problem, sizes, shapes.mergeable_axis(problem, sizes[GROUP]))
