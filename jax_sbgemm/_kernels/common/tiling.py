"""A plan that gives each block of the grid a tile. docs/architecture.md has a diagram."""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from jax_sbgemm._ir import ArrayType, Gpu, Operand, ceil_divide
from jax_sbgemm._ir.geometry import Geometry, axis_of_dimension, sliced_dimensions
from jax_sbgemm._kernels.common.hardware import L1_STEP_BYTES
from jax_sbgemm._kernels.common.layout import Layout
from jax_sbgemm._kernels.common.problem import (
    COLUMN,
    GROUP,
    RESULTS,
    ROW,
    SPLIT,
    Problem,
    TileShape,
)
from jax_sbgemm._kernels.plan import Launch, Plan

UNKNOWN = -1  # An extent or a stride that the kernel reads from its arguments.
_MOST_TILES_TOGETHER = 64
_MOST_BLOCKS = 2**31 - 1
_MOST_AXES = 32  # Keeps a kernel's parameter within CUDA's 4 KiB.

_Tiling = TypeVar("_Tiling", bound="Tiling")
_Fact = TypeVar("_Fact")


def once_per_tile(work_out: Callable[[_Tiling], _Fact]) -> Callable[[_Tiling], _Fact]:
    """For what a tiling's problem, tile and layouts settle. Dozens of its variants will ask."""
    name = work_out.__qualname__

    @functools.wraps(work_out)
    def recall(tiling: _Tiling) -> _Fact:
        if name not in tiling.tile_facts:
            tiling.tile_facts[name] = work_out(tiling)
        return tiling.tile_facts[name]

    return recall


@dataclass(frozen=True, kw_only=True)
class Tiling(Plan):
    problem: Problem
    tile: TileShape
    layouts: dict[str, Layout]  # By role.
    threads: int = 0  # Of a block, that copy; 0 until the search has chosen.
    consumers: int = 0  # Further threads, which then do the arithmetic.
    blocks_per_sm: int = 1  # The occupancy that the compiler is held to.
    splits: int = 1  # The extent of SPLIT.
    tile_facts: dict[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def variant(self, **changes: Any) -> Self:
        """As `replace`, but keeps what is known `once_per_tile`."""
        assert changes.keys().isdisjoint(("problem", "tile", "layouts"))
        variant = object.__new__(type(self))
        vars(variant).update(vars(self), **changes)
        return variant

    @abstractmethod
    def has_fixed_extent(self, axis: int) -> bool:
        """Whether a matrix axis is compiled in. If not, the kernel serves any size of it."""

    @property
    @abstractmethod
    def offsets(self) -> dict[str, int]:
        """Where each role's tile starts in shared memory."""

    @property
    @abstractmethod
    def shared_bytes(self) -> int: ...

    def tile_size(self, axis: int) -> int:
        return self.tile.sizes[axis] if axis <= GROUP else 1

    def is_whole(self, axis: int) -> bool:
        """Whether one tile covers the axis, at every size that this kernel serves."""
        return axis <= GROUP and self.tile.whole[axis]

    def known_extent(self, axis: int) -> int:
        is_known = self.is_whole(axis) or (axis < GROUP and self.has_fixed_extent(axis))
        return self.problem.extents[axis] if is_known else UNKNOWN

    def known_strides(self, role: str) -> list[int]:
        """A stride is compiled in, unless an axis inside it has a run-time extent."""
        strides = self.problem.buffers[role].strides
        varying = (each for axis, each in enumerate(strides) if self.known_extent(axis) == UNKNOWN)
        first_varying = min(filter(None, varying), default=math.inf)
        return [stride if stride <= first_varying else UNKNOWN for stride in strides]

    def tiles_along(self, axis: int) -> int:
        extent = self.splits if axis == SPLIT else self.problem.extents[axis]
        return ceil_divide(extent, self.tile_size(axis))

    @property
    @once_per_tile
    def grid_axes(self) -> tuple[int, ...]:
        """The axes that blockIdx runs over, fastest first, in the order of D's strides.

        The tiles of one matrix read the same operands, so they run together if they are few.
        """
        strides = self.problem.buffers["D"].strides
        kept = (axis for axis, stride in enumerate(strides) if stride and not self.is_whole(axis))
        together = self.tiles_along(ROW) * self.tiles_along(COLUMN) <= _MOST_TILES_TOGETHER
        return tuple(sorted(kept, key=lambda axis: (together and axis >= GROUP, strides[axis])))

    @property
    def blocks(self) -> int:
        return self.result_tiles * (self.splits if SPLIT in self.grid_axes else 1)

    @property
    @once_per_tile
    def result_tiles(self) -> int:
        return math.prod(self.tiles_along(axis) for axis in self.grid_axes if axis != SPLIT)

    def stays_in_l1(self, role: str) -> bool:
        """Whether a small buffer is the same along the batch, or else the longest grid axis."""
        batch_axes = [axis for axis in self.grid_axes if axis >= GROUP and axis != SPLIT]
        longest = sorted(self.grid_axes, key=self.tiles_along)[-1:]
        buffer = self.problem.buffers[role]
        varies = any(buffer.strides[axis] for axis in batch_axes or longest)
        return not varies and buffer.bytes_within(self.problem.extents) <= L1_STEP_BYTES

    def as_compiled(self, registers: int, shared_bytes: int, gpu: Gpu) -> Self:
        """Adjusted to the registers that the compiler really used."""
        return self

    def launch(self, registers: int, gpu: Gpu) -> Launch:
        return launch_of([self.as_compiled(registers, self.shared_bytes, gpu)], self.shared_bytes)


def limit_passed(geometry: Geometry, best_tiling: Callable[[], Tiling]) -> str:
    """Why no kernel can be launched, or nothing. Only a huge result needs a search to tell."""
    if (axes := len(geometry.batch) + len(geometry.summed)) > _MOST_AXES:
        return f"it takes {_MOST_AXES} batch axes that do not merge, and there are {axes}"
    is_huge = geometry.extent(geometry.formula.labels) > _MOST_BLOCKS
    if is_huge and (blocks := best_tiling().blocks) > _MOST_BLOCKS:
        return f"a grid holds {_MOST_BLOCKS} blocks, and it would need {blocks}"
    return ""


def buffer_order(tilings: Sequence[Tiling]) -> list[tuple[int, str]]:
    """Each buffer of a launch as a tiling's number and a role: every operand, then every result."""
    named = [(nth, role) for nth, each in enumerate(tilings) for role in each.problem.roles]
    return sorted(named, key=lambda each: each[1] in RESULTS)


def operands_of(tilings: Sequence[Tiling]) -> list[Operand]:
    return [operand for each in tilings for operand in each.problem.geometry.formula.operands]


def launch_of(tilings: Sequence[Tiling], shared_bytes: int) -> Launch:
    """Its axes are those of each tiling, one after another. The grid is that of the first."""
    first, results, of_operands, of_results = tilings[0], [], [], []
    fixed_extents: list[int] = []
    for tiling in tilings:
        problem, formula = tiling.problem, tiling.problem.geometry.formula
        axes = ("",) * len(fixed_extents) + problem.axes  # Blanks for the earlier tilings' axes.
        shape = (tiling.splits,) * problem.split + formula.shape(formula.labels)
        results.append(ArrayType(shape, formula.dtype))
        of_operands += axis_of_dimension(axes, (each.labels for each in formula.operands))
        of_results += [SPLIT] * problem.split + axis_of_dimension(axes, [formula.labels])
        fixed_extents += (max(tiling.known_extent(axis), 0) for axis in range(len(problem.axes)))
    item_sizes = [tilings[nth].layouts[role].item_bytes for nth, role in buffer_order(tilings)]
    block_extents = [first.tile_size(x) * (x in first.grid_axes) for x in range(len(fixed_extents))]
    buffers, extents = (of_operands + of_results, item_sizes), (fixed_extents, block_extents)
    slices = sliced_dimensions(operands_of(tilings))
    return Launch(
        results, first.threads + first.consumers, shared_bytes, *buffers, *extents, slices
    )
