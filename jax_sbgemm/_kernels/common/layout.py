"""How an operand's tile lies in shared memory, so that it can be copied in wide, aligned chunks.

A line is a run along the innermost dimension, and a plane is the lines along the middle one.
layout.cuh explains each field for the kernels.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from jax_sbgemm._ir import ceil_divide, round_up
from jax_sbgemm._kernels.common.hardware import LINE_BYTES, SECTOR_BYTES
from jax_sbgemm._kernels.common.problem import GROUP, NONE, Buffer, Problem, TileShape

_WIDEST_COPY = 16
_NARROWEST_ASYNC_COPY = 4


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
    for_follower: bool = False
    from_leader: bool = False
    lines_adjoin: bool = False  # Whether each plane of a slice is one run in global memory.
    swizzled: bool = False

    @property
    def is_joined(self) -> bool:
        """Whether each plane is copied as one line."""
        return self.lines_adjoin and self.dimensions[1].pitch == self.dimensions[2].size

    @property
    def elements(self) -> int:
        outer, middle, inner = self.dimensions
        return outer.size * middle.size * inner.size

    @property
    def shared_bytes(self) -> int:
        if self.from_leader:
            return 0
        elements = max(1, *[size * pitch for _, size, pitch in self.dimensions])
        return round_up(elements * self.item_bytes + SECTOR_BYTES * self.skewed, LINE_BYTES)

    def pitch(self, axis: int) -> int:
        for dimension in self.dimensions:
            if dimension.axis == axis:
                return dimension.pitch
        return 0

    def vector_along(self, axis: int) -> int:
        return self.vector if self.dimensions[2].axis == axis else 1


def plain_layout(buffer: Buffer, tile: TileShape, extents: tuple[int, ...], skew: bool) -> Layout:
    """The tile in the buffer's own order, with the widest copy that its alignment allows.

    Lines off 16 bytes are either copied in narrower chunks, which realigns them, or keep their
    `skew`. There is no asynchronous copy of under 4 bytes.
    """
    item, strides = buffer.dtype.itemsize, buffer.strides
    spanned = [axis for axis, size in enumerate(tile.sizes) if size > 1 and strides[axis]]
    spanned.sort(key=strides.__getitem__, reverse=True)
    # Rows that are looked up lie anywhere, so each is a line, or several, with its own alignment.
    is_looked_up = buffer.table_axis != NONE and buffer.ragged_axis in spanned
    has_one_element_rows = is_looked_up and len(spanned) == 1
    axes = [NONE, *spanned, NONE] if has_one_element_rows else [NONE] * (3 - len(spanned)) + spanned
    sizes = [1 if axis == NONE else tile.sizes[axis] for axis in axes]
    dense = [sizes[1] * sizes[2], sizes[2], 1]
    line_strides = strides[axes[0]] * (axes[0] != NONE), strides[axes[1]] * (axes[1] != NONE)

    def layout(pitches: list[int], copy_bytes: int, vector_bytes: int, **kind: bool) -> Layout:
        outer, middle, inner = (
            Dimension(axis, size, 0 if axis == NONE else pitch)
            for axis, size, pitch in zip(axes, sizes, pitches, strict=True)
        )
        dimensions, vector = (outer, middle, inner), vector_bytes // item
        return Layout(dimensions, item, copy_bytes, vector, strides=line_strides, **kind)

    line_alignment = math.gcd(_WIDEST_COPY, sizes[2] * item)
    if axes[2] == NONE or strides[axes[2]] != 1:
        return layout(dense, item, line_alignment, flat=False, skewed=False)

    tile_steps = (
        stride * (tile.sizes[axis] if axis <= GROUP and axis != buffer.ragged_axis else 1)
        for axis, stride in enumerate(strides)
        if axis > GROUP or not tile.whole[axis]
    )
    start_alignment = math.gcd(SECTOR_BYTES, math.gcd(buffer.operand.start, *tile_steps) * item)
    is_dense = all(
        axis == NONE or strides[axis] == pitch for axis, pitch in zip(axes, dense, strict=True)
    )
    if is_dense and not is_looked_up and all(tile.whole[axis] for axis in spanned[1:]):
        vector_bytes = math.gcd(line_alignment, start_alignment)
        skewed = start_alignment < SECTOR_BYTES
        return layout(dense, _WIDEST_COPY, vector_bytes, flat=True, skewed=skewed)

    # A slice or a lookup along the batch parts its matrices, but not their lines.
    are_whole = len(spanned) == 3 and tile.whole[axes[1]] and tile.whole[axes[2]]
    adjoin = (
        (is_looked_up or bool(buffer.operand.slices)) and are_whole and line_strides[1] == sizes[2]
    )
    run = sizes[1] * sizes[2] if adjoin else sizes[2]
    run_steps = line_strides[:1] if adjoin else (*line_strides, extents[axes[2]])
    alignment = math.gcd(start_alignment, _WIDEST_COPY, math.gcd(run, *run_steps) * item)
    kind = {"flat": False, "lines_adjoin": adjoin}
    # Room for a skew would dwarf a short line.
    is_short = run * item < SECTOR_BYTES
    if is_short or is_looked_up or alignment >= (_WIDEST_COPY if skew else _NARROWEST_ASYNC_COPY):
        copy_bytes = alignment if alignment >= _NARROWEST_ASYNC_COPY else item
        return layout(dense, copy_bytes, line_alignment, skewed=False, **kind)

    # Each pitch leaves room for the skew, and equals its stride modulo a sector.
    width, sector = _WIDEST_COPY // item, SECTOR_BYTES // item
    room = round_up(run + width - 1, width)
    middle = sizes[2] if adjoin else room + (line_strides[1] - room) % sector
    outer = room if adjoin else round_up(sizes[1] * middle, width)
    outer += (line_strides[0] - outer) % sector
    vector_bytes = math.gcd(alignment, line_alignment)
    return layout([outer, middle, 1], _WIDEST_COPY, vector_bytes, skewed=True, **kind)


def plain_layouts(problem: Problem, tile: TileShape, skew: bool) -> dict[str, Layout]:
    return {
        role: plain_layout(buffer, tile, problem.extents, skew and role in ("A", "B"))
        for role, buffer in problem.buffers.items()
    }


def swizzled(plain: Layout) -> Layout | None:
    """If the tile is one matrix, whose lines are whole panels and start on a chunk."""
    outer, middle, inner = plain.dimensions
    is_aligned = plain.copy_bytes == plain.vector * plain.item_bytes == _WIDEST_COPY
    is_matrix = outer.axis == NONE and middle.axis != NONE
    if not is_aligned or not is_matrix or inner.size * plain.item_bytes % LINE_BYTES:
        return None
    return plain._replace(flat=False, skewed=False, swizzled=True)


def paddings(layout: Layout) -> Iterator[Layout]:
    """Padding must keep copies and vectors aligned, and may not split a flat run's chunks."""
    outer, middle, inner = layout.dimensions
    unit = max(layout.copy_bytes // layout.item_bytes, layout.vector)
    line_pads, plane_pads = (0, 1, 2, 3, 4), (0, 1, 2, 4)
    splits_lines = (layout.flat or layout.lines_adjoin) and (layout.skewed or inner.size % unit)
    splits_planes = layout.flat and (layout.skewed or inner.size * middle.size % unit)
    for line_pad, plane_pad in itertools.product(
        line_pads[: 1 if splits_lines or middle.axis == NONE else None],
        plane_pads[: 1 if splits_planes or outer.axis == NONE else None],
    ):
        line_pitch = middle.pitch + line_pad * unit
        plane_pitch = outer.pitch + (line_pad * middle.size + plane_pad) * unit
        padded_outer = outer if outer.axis == NONE else outer._replace(pitch=plane_pitch)
        yield layout._replace(dimensions=(padded_outer, middle._replace(pitch=line_pitch), inner))


def l2_requests(layout: Layout) -> int:
    """Of one copy. Padding cuts a request short, as a line's end does."""
    outer, middle, inner = layout.dimensions
    run = inner.size * (middle.size if layout.is_joined else 1)
    if layout.flat and middle.pitch in (0, run):
        run *= middle.size
        run *= outer.size if outer.pitch in (0, run) else 1
    run_bytes = run * layout.item_bytes
    return layout.elements // run * ceil_divide(run_bytes + 16 * layout.skewed, LINE_BYTES)


def split_sectors(layout: Layout) -> float:
    """How many sectors land across two of shared memory's, and so are fetched twice."""
    pairs = zip(layout.dimensions, layout.strides, strict=False)
    drifts = any((each.pitch - stride) * layout.item_bytes % SECTOR_BYTES for each, stride in pairs)
    if not drifts or layout.copy_bytes < _WIDEST_COPY:
        return 0
    return layout.elements * layout.item_bytes / SECTOR_BYTES / 2
