"""The small and the pipelined kernel's tilings, with a block for each part of a group's rows."""

import math
from collections.abc import Iterable, Iterator
from typing import Self

from jax_sbgemm._ir import ArrayType, Gpu, floor_power_of_two
from jax_sbgemm._ir.geometry import axis_of_dimension
from jax_sbgemm._ir.ragged import GROUPS, INDEX, ROWS
from jax_sbgemm._kernels import calibration
from jax_sbgemm._kernels.common import stub
from jax_sbgemm._kernels.common.hardware import L1_STEP_BYTES, occupancy
from jax_sbgemm._kernels.common.problem import GROUP, NONE, Problem, TileShape
from jax_sbgemm._kernels.common.tiling import UNKNOWN, buffer_order, once_per_tile
from jax_sbgemm._kernels.compiler import MAY_SPILL
from jax_sbgemm._kernels.plan import Launch
from jax_sbgemm._kernels.product import tile_shapes as shapes
from jax_sbgemm._kernels.product.cost import Work
from jax_sbgemm._kernels.product.pipelined import PipelinedTiling
from jax_sbgemm._kernels.product.plan import ProductPlan
from jax_sbgemm._kernels.product.small import SmallTiling
from jax_sbgemm._kernels.product.splitting import SplittingTiling
from jax_sbgemm._kernels.product.warpgroup import WarpgroupTiling
from jax_sbgemm._kernels.ragged.cut import Cut, cut_rows, filling_stretches
from jax_sbgemm._kernels.ragged.problem import (
    ENDS,
    PARTIALS,
    PARTS,
    SHORT,
    STRETCH,
    RaggedProblem,
    most_partials,
    partial_bytes,
)

_FEWEST_ROWS = 8  # Of a tile, along a side of the matrix.


class RaggedTiling(ProductPlan):
    problem: RaggedProblem
    cut = Cut(0, 0, 0)  # Of a sum over rows. `sized_for` sets it.

    def __str__(self) -> str:
        looked_up = ", rows looked up" * bool(self.problem.looked_up)
        return f"ragged {super().__str__()}{looked_up}"

    def has_fixed_extent(self, axis: int) -> bool:
        return axis != self.problem.ragged_axis

    def known_strides(self, role: str) -> list[int]:
        """With a lookup, it is not the rows that step through the array, but its table's."""
        strides, buffer = super().known_strides(role), self.problem.buffers[role]
        if buffer.table_axis != NONE:
            strides[buffer.table_axis], strides[buffer.ragged_axis] = strides[buffer.ragged_axis], 0
        return strides

    def stays_in_l1(self, role: str) -> bool:
        """Neighbouring blocks read the same group's matrix, or the same small table."""
        ragged, buffer = self.problem.ragged, self.problem.buffers[role]
        if role not in ("A", "B") or (buffer.ragged_axis != NONE and buffer.table_axis == NONE):
            return False
        array = ragged.a if role == "A" else ragged.b
        groups = ragged.extent(GROUPS) if GROUPS in array.labels else 1
        return array.nbytes // groups <= L1_STEP_BYTES

    @property
    @once_per_tile
    def grid_axes(self) -> tuple[int, ...]:
        """The parts come after the tiles of one matrix, which read the same rows."""
        axes = self.problem.axes
        others = [x for x in super().grid_axes if axes[x] not in (ROWS, GROUPS)]
        within = [x for x in others if x < GROUP]
        return (*within, axes.index(PARTS), *(x for x in others if x not in within))

    @property
    def tile_rows(self) -> int:
        return self.tile.sizes[self.problem.ragged_axis]

    def expected_parts(self, size: int) -> float:
        """A group's last part is short, and many groups are shorter than one."""
        rows, groups = self.problem.ragged.shape(ROWS + GROUPS)
        parts = rows / size + calibration.SHORT_PART * min(groups, rows)
        return max(parts, groups if self.problem.ragged.sums_rows else 1)

    @property
    def parts(self) -> float:
        return self.expected_parts(self.cut.size or self.tile_rows)

    @property
    def blocks(self) -> int:
        return math.ceil(self.result_tiles * self.parts)

    @property
    def k_tiles(self) -> float:
        if not self.problem.ragged.sums_rows:
            return self.all_k_tiles
        others = self.all_k_tiles // self.tiles_along(self.problem.ragged_axis)
        return others * max(1, self.expected_parts(self.tile_rows) / self.parts)

    def sized_for(self, blocks_per_sm: int, gpu: Gpu) -> Self:
        ragged = self.problem.ragged
        if not ragged.sums_rows:
            return self
        wanted = filling_stretches(self.result_tiles, blocks_per_sm * gpu.sm_count)
        partials = most_partials(ragged) * self.problem.has_partials
        shortest = 2 * self.stages * self.tile_rows
        return self.variant(cut=cut_rows(ragged.extent(ROWS), wanted, partials, shortest))

    def with_occupancy(self, gpu: Gpu) -> Self:
        sized = super().with_occupancy(gpu)
        return sized.sized_for(max(sized.blocks_per_sm, 1), gpu)

    @property
    def part_numbers(self) -> int:
        """See `having_part` in segments.cuh, and `sum_rows` in ragged.cuh."""
        rows, groups = self.problem.ragged.shape(ROWS + GROUPS)
        sums_rows = self.problem.ragged.sums_rows
        return groups + (self.cut.stretches if sums_rows else rows // self.tile_rows + 1)

    def work(self, gpu: Gpu, rough: bool = False) -> Work:
        """Stretches share a sum evenly among the SMs, however many parts there are."""
        work = super().work(gpu, rough)
        evenly = max(1, self.blocks / gpu.sm_count)
        return work._replace(blocks=evenly) if self.cut.stretches else work

    def seconds(self, gpu: Gpu, rough: bool = False) -> float:
        seconds, ragged = super().seconds(gpu, rough), self.problem.ragged
        if not self.cut.stretches:
            return seconds
        # About half of the room is used, written and read again.
        adding = self.cut.partials * partial_bytes(ragged) / gpu.bandwidth
        return seconds + calibration.SECOND_LAUNCH_CYCLES / gpu.clock + adding

    def stub(self) -> str:
        problem, numbers = self.problem, [role for _, role in buffer_order([self])]
        named = {"groups": GROUPS, "parts": PARTS, "partials": PARTIALS}
        named |= {"stretch": STRETCH, "short": SHORT}
        axes = {f"{name}_axis": problem.axes.index(label) for name, label in named.items()}
        outer = problem.ragged.sizes.labels[:-1]
        strides = [UNKNOWN * bool(axis and axis[0] in outer) for axis in problem.axes]
        own = [
            *stub.constants("int", **axes, result_bytes=self.layouts["D"].shared_bytes),
            *stub.constants("bool", sums_rows=problem.ragged.sums_rows),
            stub.plain_operand(ENDS, INDEX, numbers.index(ENDS), strides),
        ]
        # The block's rows take a few registers more than the planner counts.
        lines = self.definition([self], 0, own=own)
        return MAY_SPILL + stub.source([self], *lines, stub.include("ragged"))

    def as_compiled(self, registers: int, shared_bytes: int, gpu: Gpu) -> Self:
        return self.sized_for(
            occupancy(self.threads + self.consumers, registers, shared_bytes, gpu) or 1, gpu
        )

    def launch(self, registers: int, gpu: Gpu) -> Launch:
        """Of a tiling that is `as_compiled` already."""
        problem, ragged, axes = self.problem, self.problem.ragged, self.problem.axes
        buffers = (problem.labels_and_dtype(role) for _, role in buffer_order([self]))
        labels, dtypes = zip(*buffers, strict=True)
        results = [ragged.result.value]
        if problem.has_partials:
            extents = ragged.extents | {GROUPS: self.cut.partials}
            results.append(ArrayType(tuple(extents[x] for x in ragged.labels), ragged.accumulator))

        given = {PARTS: self.part_numbers, STRETCH: self.cut.size, SHORT: self.cut.longest_short}
        return Launch(
            results,
            self.threads + self.consumers,
            self.shared_bytes,
            axis_of_dimension(axes, labels),
            [dtype.itemsize for dtype in dtypes],
            [given.get(label, max(self.known_extent(x), 0)) for x, label in enumerate(axes)],
            [self.tile_size(x) * (x in self.grid_axes) for x in range(len(axes))],
        )


class RaggedSmallTiling(RaggedTiling, SmallTiling):
    @staticmethod
    def tile_shapes(problem: Problem) -> Iterator[TileShape]:
        return _with_fewer_rows(problem, SmallTiling.tile_shapes(problem))


class RaggedPipelinedTiling(RaggedTiling, PipelinedTiling):
    @staticmethod
    def tile_shapes(problem: Problem) -> Iterator[TileShape]:
        return _with_fewer_rows(problem, PipelinedTiling.tile_shapes(problem))

    def seconds(self, gpu: Gpu, rough: bool = False) -> float:
        """Most of a sum's blocks have few rows, and little else to do while they wait."""
        waves = self.blocks / (self.blocks_per_sm * gpu.sm_count) * self.problem.ragged.sums_rows
        leaving = self.layouts["D"].shared_bytes * calibration.RAGGED_SUM_BYTE
        waiting = waves * (calibration.RAGGED_SUM_CYCLES + leaving)
        return super().seconds(gpu, rough) + waiting / gpu.clock


class RaggedWarpgroupTiling(RaggedTiling, WarpgroupTiling):
    """Its tiles have 64 rows or more, so none is cut down for short groups."""


class RaggedSplittingTiling(RaggedPipelinedTiling, SplittingTiling):
    """Its blocks are not persistent, as each has to find its rows."""

    tile_shapes = staticmethod(SplittingTiling.tile_shapes)


def _with_fewer_rows(problem: Problem, tiles: Iterable[TileShape]) -> Iterator[TileShape]:
    """Each tile, and the same cut down to about the rows of a short group."""
    axis = problem.ragged_axis
    average = floor_power_of_two(problem.extents[axis])
    fewest = 1 if axis == GROUP else _FEWEST_ROWS
    for tile in tiles:
        yield tile
        for rows in (max(each, fewest) for each in (2 * average, average, average // 2)):
            if rows < tile.sizes[axis]:
                sizes = (*tile.sizes[:axis], rows, *tile.sizes[axis + 1 :])
                yield shapes.shape(problem, sizes, tile.merged_axis if sizes[GROUP] > 1 else NONE)
