"""How a kernel cuts up a product. kernels/layout.cuh has the same vocabulary in C++."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jax_sbgemm._plan.formula import Operand
from jax_sbgemm._plan.geometry import Geometry

NONE, ROW, COLUMN, DEPTH, GROUP, PART = range(-1, 5)
UNKNOWN = -1
WARP = 32
SECTOR_BYTES = 32
LINE_BYTES = 128  # Of the caches, and of one pass over the banks of shared memory.
L1_STEP_BYTES = 32 << 10  # Shared memory gives way to the L1 cache in steps of about this much.
_MOST_TILES_TOGETHER = 64


def ceil_divide(x: int, y: int) -> int:
    return -(-x // y)


def round_up(x: int, multiple: int) -> int:
    return ceil_divide(x, multiple) * multiple


def floor_power_of_two(x: float) -> int:
    return 1 << max(int(x).bit_length() - 1, 0)


class Buffer(NamedTuple):
    dtype: np.dtype
    strides: tuple[int, ...]
    conjugate: bool
    nonzero: bool = False
    real: bool = False

    def bytes_within(self, sizes: Sequence[int]) -> int:
        """Of a part with these sizes along the axes. An axis that it lacks adds nothing."""
        return self.dtype.itemsize * math.prod(itertools.compress(sizes, self.strides))


@dataclass(frozen=True)
class Call:
    """A product as a kernel sees it: numbered axes, and buffers by their role."""

    geometry: Geometry
    group: str
    group_is_summed: bool
    split: bool  # Whether D has a leading PART axis.

    @cached_property
    def axes(self) -> tuple[str, ...]:
        geometry = self.geometry
        others = (axis for axis in (*geometry.batch, *geometry.summed) if axis != self.group)
        return (geometry.row, geometry.column, geometry.depth, self.group, "", *others)

    @cached_property
    def extents(self) -> tuple[int, ...]:
        return tuple(map(self.geometry.extent, self.axes))

    def is_fixed(self, axis: int) -> bool:
        """Whether an axis is a matrix's own, and not a batch merged into it."""
        if self.geometry.batch or self.geometry.summed or len(self.axes[axis]) <= 1:
            return True
        return self.extents[axis] < max(self.extents[:3])

    @cached_property
    def summed_axes(self) -> tuple[int, ...]:
        summed = self.geometry.summed
        return (DEPTH, *(nth for nth, axis in enumerate(self.axes) if axis in summed))

    @cached_property
    def buffers(self) -> dict[str, Buffer]:
        """In the order of the call's operands, then its result."""
        formula = self.geometry.formula
        product, addend = formula.terms[0], formula.addend
        roles: dict[str, Operand | None] = dict(zip("AB", product.factors, strict=True))
        if product.scale:
            roles["Weight" if formula.is_weighted else "Alpha"] = product.scale
        if addend:
            roles |= {"C": addend.factors[0], "Beta": addend.scale}
        roles["D"] = formula.result

        buffers: dict[str, Buffer] = {}
        for role, operand in roles.items():
            if operand:
                strides = [self.geometry.stride(operand, axis) for axis in self.axes]
                if role == "D" and self.split:
                    strides[PART] = formula.extent(formula.labels)
                flags = operand.conjugate, operand.nonzero, operand.real
                buffers[role] = Buffer(operand.value.dtype, tuple(strides), *flags)
        return buffers

    def buffer_bytes(self, role: str) -> int:
        return self.buffers[role].bytes_within(self.extents)


class Block(NamedTuple):
    """What one tile covers of ROW, COLUMN, DEPTH and GROUP."""

    kernel: str  # "small" or "deep".
    sizes: tuple[int, ...]
    whole: tuple[bool, ...]  # Whether the kernel may rely on that being all.
    folded: int = NONE  # The axis along which the group's members are dealt out as one.

    def dealt_size(self, axis: int) -> int:
        return self.sizes[axis] * (self.sizes[GROUP] if axis == self.folded else 1)


class Deal(NamedTuple):
    threads: int
    held: int  # `count` in C++.
    run: int

    @property
    def span(self) -> int:
        return self.threads * self.held


class Engine(NamedTuple):
    name: str  # "fma", or on the tensor cores "float", "double" or "limb".
    rows: Deal
    columns: Deal
    depths: Deal

    @property
    def workers(self) -> int:
        """The threads that work on one matrix."""
        seats = self.rows.threads * self.columns.threads
        return seats * self.depths.threads if self.name == "fma" else seats // 2

    def period(self, role: str) -> int:
        """Workers this far apart have the same part of a factor."""
        down_first = self.name != "fma" and self.rows.threads < self.columns.threads
        if down_first != (role == "A"):
            return self.workers
        other = self.columns if down_first else self.rows
        return self.workers // (other.threads if self.name == "fma" else other.threads // 8)

    @property
    def sums(self) -> int:
        """The results that one thread holds."""
        return self.rows.held * self.columns.held * (1 if self.name == "fma" else 2)


class Dimension(NamedTuple):
    axis: int
    size: int
    pitch: int


class Layout(NamedTuple):
    dimensions: tuple[Dimension, Dimension, Dimension]  # Outer, middle, inner.
    item_bytes: int
    copy_bytes: int
    vector: int
    flat: bool
    skewed: bool
    strides: tuple[int, int]  # Of the outer and middle dimensions, in global memory.
    borrowed: bool = False  # From the leader of a pair, so that it takes no copy and no room.

    @property
    def elements(self) -> int:
        return math.prod(dimension.size for dimension in self.dimensions)

    @property
    def shared_bytes(self) -> int:
        if self.borrowed:
            return 0
        elements = max(1, *(dimension.size * dimension.pitch for dimension in self.dimensions))
        return round_up(elements * self.item_bytes + SECTOR_BYTES * self.skewed, LINE_BYTES)

    def pitch(self, axis: int) -> int:
        return sum(dimension.pitch for dimension in self.dimensions if dimension.axis == axis)

    def vector_along(self, axis: int) -> int:
        return self.vector if self.dimensions[2].axis == axis else 1


STREAMED = ("A", "B", "Weight")


@dataclass(frozen=True)
class Tiling:
    call: Call
    block: Block
    engine: Engine
    layouts: dict[str, Layout]
    threads: int
    slices: int = 1
    stages: int = 1
    parts: int = 1
    resident: int = 1  # The blocks that one multiprocessor should hold at once.

    def __str__(self) -> str:
        m, n, k, group = self.block.sizes
        units = "FMA units" if self.engine.name == "fma" else "tensor cores"
        parts = f", summed in up to {self.parts} parts" * (self.parts > 1)
        return f"{self.block.kernel} kernel on {units}, {group} x {m}x{n}x{k} a tile{parts}"

    def tile_size(self, axis: int) -> int:
        return self.block.sizes[axis] if axis <= GROUP else 1

    def is_whole(self, axis: int) -> bool:
        return axis <= GROUP and self.block.whole[axis]

    def known_extent(self, axis: int) -> int:
        """What the kernel is compiled for. Without a batch axis, the longest may stand for one."""
        call = self.call
        batched = call.geometry.batch or call.geometry.summed
        is_own = axis < GROUP and (batched or call.extents[axis] < max(call.extents[:3]))
        return call.extents[axis] if is_own or self.is_whole(axis) else UNKNOWN

    def known_strides(self, role: str) -> list[int]:
        """A stride is known if the extent of every axis within it is."""
        strides = self.call.buffers[role].strides
        varying = (each for axis, each in enumerate(strides) if self.known_extent(axis) == UNKNOWN)
        longest = min(filter(None, varying), default=math.inf)
        return [stride if stride <= longest else UNKNOWN for stride in strides]

    def tiles_along(self, axis: int) -> int:
        extent = self.parts if axis == PART else self.call.extents[axis]
        return ceil_divide(extent, self.tile_size(axis))

    @cached_property
    def loop_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in self.call.summed_axes if not self.is_whole(axis))

    @cached_property
    def grid_axes(self) -> tuple[int, ...]:
        """The fastest first, so that neighbouring blocks touch neighbouring memory.

        The tiles of one matrix read the same operands, so they run together if they are few.
        """
        strides = self.call.buffers["D"].strides
        kept = (axis for axis, stride in enumerate(strides) if stride and not self.is_whole(axis))
        together = self.tiles_along(ROW) * self.tiles_along(COLUMN) <= _MOST_TILES_TOGETHER
        return tuple(sorted(kept, key=lambda axis: (together and axis >= GROUP, strides[axis])))

    @property
    def blocks(self) -> int:
        return math.prod(map(self.tiles_along, self.grid_axes))

    @property
    def turns(self) -> int:
        """How many tiles of A and B one block takes in turn."""
        return ceil_divide(math.prod(map(self.tiles_along, self.loop_axes)), self.parts)

    @property
    def steps(self) -> int:
        """How many steps of the engine cross the depth of a tile."""
        return ceil_divide(self.block.sizes[DEPTH], self.engine.depths.span)

    @property
    def pieces(self) -> int:
        """How many steps of the engine take in one tile of A and B."""
        return self.steps * (self.block.sizes[GROUP] if self.call.group_is_summed else 1)

    @property
    def separate_members(self) -> int:
        """The members of the group that have workers of their own."""
        together = self.call.group_is_summed or self.block.folded != NONE
        return 1 if together else self.block.sizes[GROUP]

    @property
    def tasks(self) -> int:
        return self.separate_members * self.engine.workers * self.slices

    def is_common(self, role: str) -> bool:
        """Whether a buffer serves block after block, and is small enough to stay in L1."""
        batch_axes = [axis for axis in self.grid_axes if axis >= GROUP and axis != PART]
        longest = sorted(self.grid_axes, key=self.tiles_along)[-1:]
        strides = self.call.buffers[role].strides
        varies = any(strides[axis] for axis in batch_axes or longest)
        return not varies and self.call.buffer_bytes(role) <= L1_STEP_BYTES

    @cached_property
    def members_interleave(self) -> bool:
        """Whether neighbouring threads take neighbouring matrices, as they lie in memory."""
        engine = self.engine
        along_group = sum(self.layouts[role].pitch(GROUP) == 1 for role in "ABD")
        alone = engine.name == "fma" and engine.depths.threads == 1
        return along_group >= 2 and alone and self.separate_members > 1

    @property
    def keeps_seat(self) -> bool:
        """Whether a thread of the small kernel does the same part of every matrix."""
        return not self.members_interleave and self.threads % self.engine.workers == 0

    def repeats(self, role: str) -> bool:
        """Whether it needs the same part of a shared factor in every task."""
        shared = role in ("A", "B") and not self.layouts[role].pitch(GROUP)
        if not shared or self.block.kernel != "small" or self.members_interleave:
            return False
        return self.threads % self.engine.period(role) == 0

    def holds(self, role: str) -> bool:
        """Whether it then loads that part only once."""
        return self.steps == 1 and self.repeats(role)

    @cached_property
    def stage_bytes(self) -> int:
        return sum(self.layouts[role].shared_bytes for role in STREAMED if role in self.layouts)

    @cached_property
    def offsets(self) -> dict[str, int]:
        """The deep kernel's epilogue reuses the stages' memory; the small one's lies after it."""
        offsets = {}
        ends = {True: 0, False: self.stage_bytes if self.block.kernel == "small" else 0}
        for role, layout in self.layouts.items():
            offsets[role] = ends[role in STREAMED]
            ends[role in STREAMED] += layout.shared_bytes
        return offsets

    @cached_property
    def shared_bytes(self) -> int:
        sum_bytes = max(4, self.call.geometry.formula.accumulator.itemsize)
        mailbox = self.tasks // 2 * self.engine.sums * sum_bytes * (self.slices > 1)
        epilogue_end = self.offsets["D"] + self.layouts["D"].shared_bytes
        return max(self.stages * self.stage_bytes, epilogue_end, mailbox)
