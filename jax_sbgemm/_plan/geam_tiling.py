"""How the kernel for `geam` cuts up a sum, and when that beats XLA's loop.

The two operands take the roles of A and C. A tile spans three axes: COLUMN is the result's
innermost, ROW is a transposed operand's, and GROUP fills the block.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from jax_sbgemm._plan.banks import wavefronts_of_access
from jax_sbgemm._plan.device import Gpu
from jax_sbgemm._plan.formula import Formula, Operand, within
from jax_sbgemm._plan.geometry import Geometry, find_axes, long_labels
from jax_sbgemm._plan.occupancy import RESERVED_SHARED_BYTES
from jax_sbgemm._plan.staging import plain_layout
from jax_sbgemm._plan.tiling import (
    COLUMN,
    GROUP,
    LINE_BYTES,
    ROW,
    SECTOR_BYTES,
    UNKNOWN,
    WARP,
    Block,
    Buffer,
    Call,
    Deal,
    Engine,
    Tiling,
    ceil_divide,
    round_up,
)

_TILE_AXES = (COLUMN, ROW, GROUP)
_THREADS = 256
# A block moves between half of this and all of it, or up to twice as much for one whole matrix.
_BLOCK_BYTES = 49 << 10
_RESIDENT_THREADS = 1024  # Leaves each 64 registers.
_CYCLES_TO_FIND_PATCH = 3

# Below this, a launch of its own costs as much as XLA's loop can lose.
_FEWEST_BYTES = 8 << 20
# XLA's loop moves vectors only if they divide the result.
_VECTOR_OF_XLA = 4


@dataclass(frozen=True)
class GeamCall(Call):
    @cached_property
    def buffers(self) -> dict[str, Buffer]:
        formula = self.geometry.formula
        names = zip((("A", "Alpha"), ("C", "Beta")), formula.terms, strict=False)
        roles = [pair for own, term in names for pair in zip(own, term.operands, strict=False)]
        return {
            role: Buffer(
                operand.value.dtype,
                tuple(self.geometry.stride(operand, axis) for axis in self.axes),
                operand.conjugate,
                operand.nonzero,
                operand.real,
            )
            for role, operand in [*roles, ("D", formula.result)]
        }

    @cached_property
    def streams(self) -> list[Buffer]:
        """The buffers that are large enough to matter, the result's first."""
        formula = self.geometry.formula
        pairs = zip(self.buffers.values(), (*formula.operands, formula.result), strict=True)
        return [buffer for buffer, operand in pairs if _is_large(formula, operand)][::-1]

    def is_open(self, axis: int) -> bool:
        """Whether it is outermost everywhere, so that no kernel need be compiled for its extent."""
        strides = [buffer.strides for buffer in self.buffers.values()]
        return bool(self.axes[axis]) and all(each[axis] in (0, max(each)) for each in strides)


@dataclass(frozen=True)
class GeamTiling(Tiling):
    """The engine deals each thread a patch. kernels/geam.cuh explains `slope`."""

    call: GeamCall
    slope: int = 0

    def __str__(self) -> str:
        rows, columns, _, group = self.block.sizes
        return f"geam kernel, {group} x {rows}x{columns} a tile"

    def known_extent(self, axis: int) -> int:
        is_own = axis < GROUP and not self.call.is_open(axis)
        return self.call.extents[axis] if is_own or self.is_whole(axis) else UNKNOWN

    @cached_property
    def members_interleave(self) -> bool:
        return False

    @cached_property
    def offsets(self) -> dict[str, int]:
        sizes = (layout.shared_bytes for layout in self.layouts.values())
        return dict(zip(self.layouts, itertools.accumulate(sizes, initial=0), strict=False))

    @cached_property
    def shared_bytes(self) -> int:
        return sum(layout.shared_bytes for layout in self.layouts.values())


def verdict(formula: Formula, gpu: Gpu) -> tuple[bool, str]:
    """Whether `auto` should take the kernel, and why."""
    operands = (*formula.operands, formula.result)
    moved = sum(formula.extent(each.labels) * each.value.dtype.itemsize for each in operands)
    if moved < _FEWEST_BYTES:
        return False, "the sum is too small to pay for a launch of its own"
    if _transposed(formula):
        reason = "XLA's loop is slow at transposes"
    elif formula.extent(formula.labels) % _VECTOR_OF_XLA:
        reason = f"XLA's loop is slow unless {_VECTOR_OF_XLA} divides the number of elements"
    else:
        return False, "with nothing large to transpose, XLA's loop runs at memory speed"
    tiling = best_tiling(formula, gpu)
    call, sizes = tiling.call, tiling.block.sizes
    if min(_run(call, buffer, sizes)[0] for buffer in call.streams) < LINE_BYTES // 2:
        return False, "its tiles would lie in short runs"
    return True, reason


def find_geometry(formula: Formula) -> Geometry:
    axes = find_axes(formula)[::-1]
    innermost = [axis for label in _transposed(formula) for axis in axes if label in axis]
    column, row, *_ = (*dict.fromkeys((*axes[:1], *innermost, *axes)), "", "")
    batch = tuple(axis for axis in axes if axis not in (row, column))
    return Geometry(formula, row, column, "", batch, ())


def _is_large(formula: Formula, operand: Operand) -> bool:
    return 4 * formula.extent(operand.labels) >= formula.extent(formula.labels)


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
        call = GeamCall(geometry, group, group_is_summed=False, split=False)
        sizes = _tile_sizes(call, block_bytes)
        if _tile_bytes(call, sizes) >= block_bytes // 8:
            break
    tiling = _tiling_of(call, sizes, gpu)
    return tiling if tiling.resident > 1 else best_tiling(formula, gpu, block_bytes // 2)


def _tiling_of(call: GeamCall, sizes: Sequence[int], gpu: Gpu) -> GeamTiling:
    whole = [
        size == call.extents[axis] and not call.is_open(axis) for axis, size in enumerate(sizes)
    ]
    block = Block("geam", tuple(sizes), tuple(whole))
    layouts = {
        role: plain_layout(each, block, call.extents, skew=False)
        for role, each in call.buffers.items()
    }
    # Misaligned lines take more instructions to copy.
    misaligned = not layouts["D"].flat and (layouts["D"].skewed or layouts["D"].copy_bytes < 16)
    threads = _THREADS * (2 if misaligned else 1)
    dealt = (
        GeamTiling(call, block, engine, layouts, threads, slope=slope)
        for engine in _engines(call, sizes)
        for slope in range(3)
    )
    tiling = min(dealt, key=_cycles)
    room = gpu.shared_bytes // (tiling.shared_bytes + RESERVED_SHARED_BYTES)
    return replace(tiling, resident=min(_RESIDENT_THREADS // threads, room))


def _tile_sizes(call: GeamCall, block_bytes: int) -> list[int]:
    """Doubles the axis that cuts the runs in memory shortest, until the block is full."""
    matrix = [*call.extents[:GROUP], 1]
    if (
        block_bytes < _tile_bytes(call, matrix) <= 2 * block_bytes
        and not call.is_open(ROW)
        and not call.is_open(COLUMN)
    ):
        return matrix
    sizes = [1] * len(matrix)
    while short := [axis for axis in _TILE_AXES if sizes[axis] < call.extents[axis]]:
        runs = [_run(call, buffer, sizes) for buffer in call.streams]
        axis = max(short, key=lambda axis: sum(length**-2 for length, cut in runs if cut == axis))
        grown = sizes.copy()
        grown[axis] = (
            2 * sizes[axis] if call.is_open(axis) else min(2 * sizes[axis], call.extents[axis])
        )
        if _tile_bytes(call, grown) > block_bytes:
            break
        sizes = grown
    return [_evened(call, axis, size) for axis, size in enumerate(sizes)]


def _evened(call: GeamCall, axis: int, size: int) -> int:
    """As many tiles, with less of the last one empty."""
    if call.is_open(axis):
        return size
    extent, narrowest = call.extents[axis], min(each.dtype.itemsize for each in call.streams)
    even = ceil_divide(extent, ceil_divide(extent, size))
    return min(size, round_up(even, SECTOR_BYTES // narrowest))


def _run(call: Call, buffer: Buffer, sizes: Sequence[int]) -> tuple[int, int | None]:
    """The bytes of a tile that lie together in memory, and the axis whose size ends them."""
    length = 1
    for axis in sorted(_TILE_AXES, key=buffer.strides.__getitem__):
        if buffer.strides[axis] == length:
            length *= sizes[axis]
            if sizes[axis] < call.extents[axis]:
                return length * buffer.dtype.itemsize, axis
    return length * buffer.dtype.itemsize, None


def _tile_bytes(call: Call, sizes: Sequence[int]) -> int:
    return sum(buffer.bytes_within(sizes) for buffer in call.buffers.values())


def _engines(call: Call, sizes: Sequence[int]) -> Iterator[Engine]:
    """Patches that divide the tile, with at most 16 bytes of sums a side."""
    longest = 16 // max(4, call.geometry.formula.accumulator.itemsize)
    deals = (
        [Deal(size // run, run, run) for run in (1, 2, 4) if run <= longest and size % run == 0]
        for size in sizes[: COLUMN + 1]
    )
    for rows, columns in itertools.product(*deals):
        yield Engine("patch", rows, columns, Deal(1, 1, 1))


def _cycles(tiling: GeamTiling) -> float:
    """What a warp spends on an element, its bank conflicts included."""
    _, rows, columns, _ = tiling.engine
    corners = [
        {
            GROUP: lane // (rows.threads * columns.threads),
            ROW: (lane // columns.threads + lane % columns.threads * tiling.slope)
            % rows.threads
            * rows.run,
            COLUMN: lane % columns.threads * columns.run,
        }
        for lane in range(WARP)
    ]
    cycles = _CYCLES_TO_FIND_PATCH / (rows.run * columns.run)
    for layout in (each for role, each in tiling.layouts.items() if role in ("A", "C", "D")):
        vector = math.gcd(layout.vector_along(ROW), rows.run) * math.gcd(
            layout.vector_along(COLUMN), columns.run
        )
        addresses = tuple(
            sum(layout.pitch(axis) * index for axis, index in corner.items()) * layout.item_bytes
            for corner in corners
        )
        cycles += wavefronts_of_access(addresses, vector * layout.item_bytes) / vector
    return cycles
