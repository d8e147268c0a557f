"""The tilings of pipelined.cuh with the warpgroup engine, for aligned f16 and bf16 on Hopper.

Only ragged products try them. `auto` has cuBLAS for a strided product that would gain.
"""

import math
from collections.abc import Iterator
from typing import Self

from jax_sbgemm._ir import Gpu
from jax_sbgemm._kernels.calibration import COSTS, WGMMA_BYTE, WGMMA_RESULT
from jax_sbgemm._kernels.common.layout import plain_layouts, swizzled
from jax_sbgemm._kernels.common.problem import COLUMN, GROUP, Problem, TileShape
from jax_sbgemm._kernels.engines.warpgroup_engine import WarpgroupEngine
from jax_sbgemm._kernels.product import cost
from jax_sbgemm._kernels.product import tile_shapes as shapes
from jax_sbgemm._kernels.product.pipelined import PipelinedTiling

_TILES = (64, 128, 32), (64, 128, 64), (128, 128, 64), (128, 256, 64), (192, 256, 64)


class WarpgroupTiling(PipelinedTiling):
    def __str__(self) -> str:
        return f"{super().__str__()}, by wgmma"

    @staticmethod
    def tile_shapes(problem: Problem) -> Iterator[TileShape]:
        """Those of which the matrices fill over half, each way."""
        sides = [axis for axis in range(GROUP) if problem.is_matrix_axis(axis)]
        for sizes in _TILES:
            if all(2 * problem.extents[axis] > sizes[axis] for axis in sides):
                yield shapes.shape(problem, (*sizes, 1))

    @classmethod
    def with_engines(cls, problem: Problem, tile: TileShape, gpu: Gpu) -> Iterator[Self]:
        if not WarpgroupEngine.takes(problem, tile, gpu):
            return
        layouts = plain_layouts(problem, tile, skew=False)
        a, b = (swizzled(layouts[role]) for role in "AB")
        if a and b:
            layouts |= {"A": a, "B": b}
            for engine in WarpgroupEngine.candidates(tile, layouts):
                yield cls(problem=problem, tile=tile, layouts=layouts, engine=engine)

    def with_threads(self) -> Iterator[Self]:
        """A block of the wider tiles has the SM to itself, so its own products must overlap."""
        lag = int(self.tile.sizes[COLUMN] > 128)
        yield self.variant(threads=self.tasks, stages=3 + lag, lag=lag)

    def seconds(self, gpu: Gpu, rough: bool = False) -> float:
        """The threads do next to nothing: the tensor cores and the tiles' traffic set the time."""
        work, (m, n, k) = self.work(gpu, rough=True), self.tile.mnk
        k_tile = math.hypot(m * n * k / gpu.rates.half, self.stage_bytes * WGMMA_BYTE)
        finishing = m * n * WGMMA_RESULT / min(work.blocks, work.blocks_per_sm) ** 0.5
        busy = work.blocks * (work.k_tiles * k_tile + finishing)
        return (COSTS.launch + cost.overlap(COSTS.gpu_overlap, work.memory, busy)) / gpu.clock

    def least_seconds(self, gpu: Gpu) -> float:
        return self.seconds(gpu)
