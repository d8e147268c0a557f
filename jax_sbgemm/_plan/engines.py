"""The ways in which a block's threads can share the multiplication of a tile."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from jax_sbgemm._plan import dtypes, precision
from jax_sbgemm._plan.device import Gpu
from jax_sbgemm._plan.tiling import (
    COLUMN,
    DEPTH,
    GROUP,
    NONE,
    ROW,
    WARP,
    Block,
    Call,
    Deal,
    Engine,
    Layout,
    ceil_divide,
    floor_power_of_two,
)


def engines(call: Call, block: Block, layouts: dict[str, Layout], gpu: Gpu) -> Iterator[Engine]:
    m, n, k = block.dealt_size(ROW), block.dealt_size(COLUMN), block.sizes[DEPTH]
    name = _tensor_engine(call, gpu) if min(m, n, k) > (8 if m * n < 64 else 2) else None
    if name:
        yield from _tensor_engines(name, block, layouts)
    if name in (None, "double") or min(m, n, k) < 32:
        yield from _fma_engines(block, layouts)


def _tensor_engine(call: Call, gpu: Gpu) -> str | None:
    formula = call.geometry.formula
    a, b = (call.buffers[role].dtype for role in "AB")
    if "Weight" in call.buffers:
        return None
    if dtypes.is_integer(formula.accumulator):
        return "limb"
    if a == b and formula.accumulator.name == "float32":
        tf32 = a.name == "float32" and precision.permits_tf32(formula)
        if tf32 or dtypes.is_half(a):
            return "float"
    if dtypes.is_double(formula.accumulator):
        return "double" if gpu.double_slowdown <= 2 else None
    # Widening pays only where f64 on the tensor cores keeps up with the f32 units.
    return "double" if gpu.rates.double >= gpu.rates.single else None


def _tensor_engines(name: str, block: Block, layouts: dict[str, Layout]) -> Iterator[Engine]:
    m, n, k = block.dealt_size(ROW), block.dealt_size(COLUMN), block.sizes[DEPTH]
    a, b = layouts["A"], layouts["B"]
    counts = (1, 2, 4, 8) if block.kernel == "small" else (2, 4, 8)
    for down, across in itertools.product(_tight(m, 16, (1, 2, 4)), _tight(n, 8, counts)):
        rows = _deal(8 * ceil_divide(m, 16 * down), 2 * down, a.vector_along(ROW))
        columns = _deal(8 * ceil_divide(n, 8 * across), across, b.vector_along(COLUMN))
        for depths in _tensor_depths(name, k, a.item_bytes):
            yield Engine(name, rows, columns, depths)


def _tensor_depths(name: str, k: int, item_bytes: int) -> list[Deal]:
    """Short runs keep the four lanes of a row on different banks where the depth is strided."""
    if name != "limb":
        held = 2 if name == "double" else 8 // item_bytes
        return [Deal(4, held, held // 2)]
    # Half a step pads a short depth less, and leaves wide integers more registers.
    half, full = (Deal(4, held, 4 if item_bytes == 1 else 2) for held in (4, 8))
    return [half] if k <= half.span else [half, full] if k < 2 * full.span else [full]


def _fma_engines(block: Block, layouts: dict[str, Layout]) -> Iterator[Engine]:
    m, n, k = block.dealt_size(ROW), block.dealt_size(COLUMN), block.sizes[DEPTH]
    members = block.sizes[GROUP] if block.folded == NONE else 1
    a, b, d = (layouts[role] for role in "ABD")
    column_vector = max(b.vector_along(COLUMN), d.vector_along(COLUMN) if k == 1 else 1)
    depth_vector = max(a.vector_along(DEPTH), b.vector_along(DEPTH))
    counts = (4, 8) if m * n > 2048 else (1, 2, 4, 8)
    for down, across in itertools.product(_tight(m, 1, counts), _tight(n, 1, counts)):
        rows = _deal(ceil_divide(m, down), down, a.vector_along(ROW))
        columns = _deal(ceil_divide(n, across), across, column_vector)
        held = min(depth_vector, 4 if down * across <= 32 else 2)
        yield Engine("fma", rows, columns, Deal(1, held, held))
        # Where the results are too few to employ a block, lanes share the depth.
        idle = 128 // (rows.threads * columns.threads * members)
        lanes = floor_power_of_two(min(idle, WARP, k // (2 * held)))
        for run in {1, held} if lanes > 1 else ():
            yield Engine("fma", rows, columns, Deal(lanes, run, run))


def _deal(threads: int, held: int, vector: int) -> Deal:
    return Deal(threads, held, math.gcd(held, vector))


def _tight(size: int, unit: int, counts: tuple[int, ...]) -> list[int]:
    """Each count of units, and the least that takes no more threads to cover the size."""
    units = ceil_divide(size, unit)
    tightest = [ceil_divide(units, ceil_divide(units, count)) for count in counts]
    return list(dict.fromkeys([*tightest, *(count for count in counts if count < units)]))
