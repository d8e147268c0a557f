"""The tilings of pipelined.cuh with the splitting engine, for large products on Hopper."""

import itertools
import math
from collections.abc import Iterator
from typing import Self

from jax_sbgemm._ir import Gpu, ceil_divide, dtypes, round_up
from jax_sbgemm._kernels.calibration import COSTS, SECOND_LAUNCH_CYCLES, SPLITTING
from jax_sbgemm._kernels.common.hardware import WARPGROUP, occupancy
from jax_sbgemm._kernels.common.layout import plain_layouts
from jax_sbgemm._kernels.common.problem import (
    COLUMN,
    NONE,
    RESULTS,
    ROW,
    SPLIT,
    K,
    Problem,
    TileShape,
)
from jax_sbgemm._kernels.compiler import MAY_SPILL
from jax_sbgemm._kernels.engines.splitting_engine import SplittingEngine, limbs_of
from jax_sbgemm._kernels.plan import Launch
from jax_sbgemm._kernels.product import cost
from jax_sbgemm._kernels.product import tile_shapes as shapes
from jax_sbgemm._kernels.product.pipelined import PipelinedTiling
from jax_sbgemm._kernels.product.tiling import STREAMED

_ROWS = 128  # For two warpgroups of consumers, which take turns.
# The most columns whose sums fit in registers, and the lengths of a k-tile.
_SIZES = {
    "int8": (256, (64, 128)),
    "int16": (128, (64, 128)),
    "int32": (128, (32, 64)),
    "int64": (64, (32,)),
    "float32": (128, (32,)),
    "complex64": (64, (16, 32)),
}
_MOST_STAGES = 4


class SplittingTiling(PipelinedTiling):
    engine: SplittingEngine

    def __str__(self) -> str:
        return f"{super().__str__()}, in limbs by wgmma"

    @staticmethod
    def tile_shapes(problem: Problem) -> Iterator[TileShape]:
        """Those of which the matrices fill over half, each way."""
        dtype, extents = problem.buffers["A"].dtype, problem.extents
        if (name := dtype.name.removeprefix("u")) not in _SIZES or shapes.is_paged(problem):
            return
        widest, lengths = _SIZES[name]
        fewest, unit = ceil_divide(extents[COLUMN], widest), 16 // dtypes.count_parts(dtype)
        widths = (round_up(ceil_divide(extents[COLUMN], x), unit) for x in (fewest, fewest + 1))
        for n, k in itertools.product(widths, lengths):
            if 2 * extents[ROW] > _ROWS and 4 * n >= widest and 2 * extents[K] > k:
                yield shapes.shape(problem, (_ROWS, n, k, 1))

    @classmethod
    def with_engines(cls, problem: Problem, tile: TileShape, gpu: Gpu) -> Iterator[Self]:
        if SplittingEngine.takes(problem, tile, gpu):
            realigned, skewed = (plain_layouts(problem, tile, skew) for skew in (False, True))
            for layouts in (realigned, skewed)[: 1 + (skewed != realigned)]:
                engine = SplittingEngine.of(tile, layouts["B"], problem.buffers["A"].dtype)
                yield cls(problem=problem, tile=tile, layouts=layouts, engine=engine)

    def with_threads(self) -> Iterator[Self]:
        """`with_occupancy` drops the stages that do not fit."""
        is_persistent = not self.problem.split and self.problem.ragged_axis == NONE
        is_wide = dtypes.is_integer(self.engine.dtype) and self.engine.dtype.itemsize >= 4
        roles = self.variant(threads=WARPGROUP, consumers=self.tasks, producers_split=is_wide)
        yield roles.variant(stages=_MOST_STAGES, is_persistent=is_persistent)

    def with_occupancy(self, gpu: Gpu) -> Self:
        for stages in range(self.stages, 1, -1):
            if occupancy(WARPGROUP, 0, (own := self.variant(stages=stages)).shared_bytes, gpu):
                return own
        return self.variant(blocks_per_sm=0)

    @property
    def offsets(self) -> dict[str, int]:
        """A persistent block's stages are never idle, so its epilogue lies over B's limbs."""
        start = self.stages * self.stage_bytes * self.is_persistent
        return {role: x + start * (role not in STREAMED) for role, x in super().offsets.items()}

    @property
    def limb_bytes(self) -> int:
        """Of one k-tile of B."""
        (_, n, k), dtype = self.tile.mnk, self.engine.dtype
        return n * k * math.prod(limbs_of(dtype)) * dtypes.count_parts(dtype) ** 2

    @property
    def shared_bytes(self) -> int:
        results = (each.shared_bytes for role, each in self.layouts.items() if role in RESULTS)
        limbs_end = self.stages * self.stage_bytes + 2 * self.limb_bytes
        return max(limbs_end, self.offsets["D"] + max(results))

    def seconds(self, gpu: Gpu, rough: bool = False) -> float:
        (m, n, k), engine, work = self.tile.mnk, self.engine, self.work(gpu, rough=True)
        (limbs, size), parts = limbs_of(engine.dtype), dtypes.count_parts(engine.dtype)
        a, b, d = (self.layouts[role] for role in "ABD")
        products = m * n * k * limbs * (limbs + 1) / 2 * parts**2
        totals = m * n * (limbs - 1 if dtypes.is_integer(engine.dtype) else parts)
        rates = SPLITTING
        k_tile = (
            rates.k_tile
            + rates.multiplying * products * size / (2 * gpu.rates.half)
            + rates.total * totals
            + rates.copy * sum(x.elements * x.item_bytes / x.copy_bytes for x in (a, b))
            + rates.load_of_a * a.elements / min(a.vector_along(K), engine.k.run)
            + rates.load_of_b * b.elements / max(b.vector_along(K), engine.columns.run)
        )
        storing = d.elements * d.item_bytes * (rates.result_byte + rates.result_copy / d.copy_bytes)
        tile = rates.tile + storing
        busy = work.blocks * (work.k_tiles * k_tile + tile + rates.start * (not self.is_persistent))
        launches = COSTS.launch + rates.start + SECOND_LAUNCH_CYCLES * self.problem.split
        # An SM has one block, so all of it waits for C's tile.
        waiting = work.blocks * tile * rates.with_c * ("C" in self.layouts)
        overlapped = cost.overlap(COSTS.gpu_overlap, work.memory, busy)
        return (launches + waiting + overlapped) / gpu.clock

    def stub(self) -> str:
        """Its one block has all the registers already, so compiling again would gain none."""
        return MAY_SPILL + super().stub()

    def least_seconds(self, gpu: Gpu) -> float:
        return self.seconds(gpu)

    def as_compiled(self, registers: int, shared_bytes: int, gpu: Gpu) -> Self:
        return self

    def launch(self, registers: int, gpu: Gpu) -> Launch:
        launch = super().launch(registers, gpu)
        if not self.is_persistent:
            return launch
        extents = list(launch.fixed_extents)
        extents[SPLIT] = min(self.blocks, gpu.sm_count)
        grid = [int(axis == SPLIT) for axis in range(len(extents))]
        return launch._replace(fixed_extents=extents, block_extents=grid)
