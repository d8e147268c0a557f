"""What the tilings of the small and the pipelined kernel have in common.

A task is one thread's share of one matrix of the tile. A k-tile is one tile each of A and B.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, Self

from jax_sbgemm._ir import Formula, Gpu, ceil_divide
from jax_sbgemm._kernels.common.hardware import occupancy
from jax_sbgemm._kernels.common.problem import GROUP, NONE, PARTIAL, RESULTS, K
from jax_sbgemm._kernels.common.tiling import Tiling, once_per_tile
from jax_sbgemm._kernels.engines.engine import Engine

STREAMED = ("A", "B", "Weight")  # The roles that come anew with each k-tile.
# The compiler may hoist all of a shared factor's loads. Above this many registers, they all count.
_MOST_HOISTED = 96


@dataclass(frozen=True, kw_only=True)
class ProductTiling(Tiling):
    engine: Engine
    k_slices: int = 1  # The groups of threads that share a k-tile, in sliced-K.
    stages: int = 1  # The k-tiles in shared memory at once.
    lag: int = 0  # Those of them that an asynchronous engine may still read.
    producers_split: bool = False  # See splitting_engine.cuh.
    is_persistent: bool = False  # Whether the grid is one wave, whose blocks take several tiles.

    is_pipelined: ClassVar[bool] = False

    def reuses_fragments(self, role: str) -> bool:
        """Whether a thread needs the same fragments of a factor in each of its tasks."""
        return False

    @property
    def formula(self) -> Formula:
        return self.problem.geometry.formula

    def has_fixed_extent(self, axis: int) -> bool:
        """With no batch axis, the longest of M, N and K may be a merged batch, so it is not."""
        geometry, extents = self.problem.geometry, self.problem.extents
        return bool(geometry.batch or geometry.summed) or extents[axis] < max(extents[:3])

    @property
    @once_per_tile
    def loop_axes(self) -> tuple[int, ...]:
        """Those along which a block goes from one k-tile to the next."""
        axes, summed = self.problem.axes, self.problem.geometry.summed
        others = (nth for nth, labels in enumerate(axes) if labels in summed)
        return tuple(axis for axis in (K, *others) if not self.is_whole(axis))

    @property
    @once_per_tile
    def all_k_tiles(self) -> int:
        return math.prod(map(self.tiles_along, self.loop_axes))

    @property
    def k_tiles(self) -> float:
        """How many one block goes through, on average."""
        return ceil_divide(self.all_k_tiles, self.splits)

    @property
    def steps(self) -> int:
        """The engine's steps along a tile's K."""
        return ceil_divide(self.tile.sizes[K], self.engine.k.span)

    @property
    def stage_steps(self) -> int:
        """The engine's steps through a k-tile, which takes in every member of a summed group."""
        return self.steps * (self.tile.sizes[GROUP] if self.problem.group_is_summed else 1)

    @property
    def separate_members(self) -> int:
        """How many of the group's matrices have threads of their own."""
        together = self.problem.group_is_summed or self.tile.merged_axis != NONE
        return 1 if together else self.tile.sizes[GROUP]

    @property
    def tasks(self) -> int:
        return self.separate_members * self.engine.threads_per_matrix * self.k_slices

    @property
    @once_per_tile
    def has_members_innermost(self) -> bool:
        return sum(self.layouts[role].pitch(GROUP) == 1 for role in "ABD") >= 2

    @property
    def members_interleave(self) -> bool:
        """Whether neighbouring threads take neighbouring matrices, as they lie in memory."""
        may = self.has_members_innermost and self.engine.k.threads == 1
        return may and self.separate_members > 1

    @property
    @once_per_tile
    def stage_bytes(self) -> int:
        return sum(each.shared_bytes for role, each in self.layouts.items() if role in STREAMED)

    @property
    @once_per_tile
    def offsets(self) -> dict[str, int]:
        """The epilogue's tiles follow the one stage, or reuse the memory of a pipeline's."""
        offsets, streamed_end, epilogue_end = {}, 0, 0 if self.is_pipelined else self.stage_bytes
        for role, layout in self.layouts.items():
            if role in STREAMED:
                offsets[role], streamed_end = streamed_end, streamed_end + layout.shared_bytes
            elif role == PARTIAL:
                offsets[role] = offsets["D"]
            else:
                offsets[role], epilogue_end = epilogue_end, epilogue_end + layout.shared_bytes
        return offsets

    @property
    @once_per_tile
    def epilogue_end(self) -> int:
        results = (each for role, each in self.layouts.items() if role in RESULTS)
        return self.offsets["D"] + max(each.shared_bytes for each in results)

    @property
    def shared_bytes(self) -> int:
        tiles = max(self.stages * self.stage_bytes, self.epilogue_end)
        if self.k_slices == 1:
            return tiles
        # In sliced-K, half of the threads pass their sums to the others through shared memory.
        sum_bytes = max(4, self.formula.accumulator.itemsize)
        return max(tiles, self.tasks // 2 * self.engine.sums * sum_bytes)

    @property
    def sum_registers(self) -> int:
        return self.engine.sums * self.engine.registers_per_sum(self.formula)

    @property
    def registers(self) -> int:
        """An estimate of what a thread needs for its sums, one step's fragments and addresses."""
        engine, loaded, loops = self.engine, 0, self.tasks > self.threads
        for role, lines in ("A", engine.rows), ("B", engine.columns):
            count, width = engine.accesses(role, self.layouts[role])
            step = count * ceil_divide(width, 4)
            same_for_all = lines.threads == 1 and not self.layouts[role].pitch(GROUP)
            is_reused = loops and (same_for_all or self.reuses_fragments(role))
            hoisted = step * self.steps if is_reused else 0
            loaded += hoisted if hoisted > _MOST_HOISTED else step
        fragments = engine.fragment_registers(self.formula, loaded, self.is_pipelined)
        # The halves of a c128 take more registers to pair up.
        addresses = 60 if self.formula.accumulator.itemsize == 16 else 40
        return self.sum_registers + fragments + addresses + self.merged_lines

    @property
    def merged_lines(self) -> int:
        """A thread's rows or columns along the merged axis. Each needs an address of its own."""
        axis = self.tile.merged_axis
        return 0 if axis == NONE else (self.engine.rows, self.engine.columns)[axis].share

    def with_occupancy(self, gpu: Gpu) -> Self:
        blocks = occupancy(self.threads, self.registers, self.shared_bytes, gpu)
        return self.variant(blocks_per_sm=blocks)
