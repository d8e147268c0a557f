"""How many blocks of a tiling a multiprocessor holds at once."""

from dataclasses import replace

from jax_sbgemm._plan import dtypes
from jax_sbgemm._plan.banks import accesses
from jax_sbgemm._plan.device import Gpu
from jax_sbgemm._plan.launch import Launch
from jax_sbgemm._plan.tiling import GROUP, NONE, WARP, Tiling, ceil_divide, round_up

SCHEDULERS = 4
_REGISTERS_PER_SCHEDULER = 512  # For each lane.
_FEWEST_REGISTERS, _MOST_REGISTERS = 64, 255
# The compiler may load every step of a shared factor ahead of the tasks, and spill more than this.
_MOST_HOISTED = 96
RESERVED_SHARED_BYTES = 1024


def resident_blocks(tiling: Tiling, gpu: Gpu) -> int:
    """0 if not even one fits. The compiler is held to this count, so it must leave room."""
    return blocks_that_fit(tiling.threads, registers(tiling), tiling.shared_bytes, gpu)


def blocks_that_fit(threads: int, registers: int, shared_bytes: int, gpu: Gpu) -> int:
    needed = max(registers, _FEWEST_REGISTERS)
    if needed > _MOST_REGISTERS:
        return 0
    warps = SCHEDULERS * (_REGISTERS_PER_SCHEDULER // round_up(needed, 8))
    return min(
        warps // (threads // WARP), gpu.shared_bytes // (shared_bytes + RESERVED_SHARED_BYTES)
    )


def with_parts_that_fit(launch: Launch, registers: int, gpu: Gpu) -> Launch:
    """A sum is cut to fill the GPU. If fewer blocks fit than planned, the rest would run alone."""
    leader, *followers = launch.tilings
    if not leader.call.split:
        return launch
    resident = blocks_that_fit(leader.threads, registers, launch.shared_bytes, gpu)
    waves = ceil_divide(leader.blocks, leader.resident * gpu.multiprocessors)
    fitting = waves * resident * gpu.multiprocessors * leader.parts // leader.blocks
    return Launch((replace(leader, parts=max(1, min(leader.parts, fitting))), *followers))


def registers_per_sum(tiling: Tiling) -> int:
    formula = tiling.call.geometry.formula
    if tiling.engine.name == "limb":
        return formula.dtype.itemsize
    if tiling.engine.name == "double":
        return 4 if dtypes.is_complex(formula.accumulator) else 2
    return ceil_divide(formula.accumulator.itemsize, 4)


def registers(tiling: Tiling) -> int:
    """What a thread needs for its sums, one step's fragments and its addresses."""
    name, rows, columns, depths = engine = tiling.engine
    formula, words = tiling.call.geometry.formula, registers_per_sum(tiling)
    loaded = 0
    for role, lines in ("A", rows), ("B", columns):
        count, width = accesses(engine, role, tiling.layouts[role])
        step = count * ceil_divide(width, 4)
        whole = lines.threads == 1 and not tiling.layouts[role].pitch(GROUP)
        repeats = tiling.tasks > tiling.threads and (whole or tiling.repeats(role))
        hoisted = step * tiling.steps * repeats
        loaded += hoisted if hoisted > _MOST_HOISTED else step
    if name in ("fma", "double"):
        loaded = max(loaded, (rows.held + columns.held) * min(depths.held, 2) * words)
    if name != "fma" and formula.accumulator.name == "float32" and tiling.block.kernel == "deep":
        # Its short loop packs or widens fragments as they arrive, and uses them up as it goes.
        loaded = rows.held + columns.held
    # The parts of a c128 take more registers to pair up.
    addresses = 60 if formula.accumulator.itemsize == 16 else 40
    addresses += (rows, columns)[tiling.block.folded].held if tiling.block.folded != NONE else 0
    return engine.sums * words + loaded + addresses
