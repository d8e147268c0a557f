"""What every NVIDIA GPU from sm_80 has in common: occupancy and shared memory's banks."""

from functools import lru_cache

from jax_sbgemm._ir import Gpu, round_up

WARP, WARPGROUP = 32, 128
SCHEDULERS = 4  # Of an SM.
SECTOR_BYTES = 32
LINE_BYTES = 128  # Of the caches, and of one pass over the banks of shared memory.
L1_STEP_BYTES = 32 << 10  # Shared memory gives way to the L1 cache in steps of about this much.
WGMMA_CAPABILITY = 90  # Only Hopper has the instruction, on the target sm_90a.
_BANKS = 32
_REGISTERS_PER_SCHEDULER = 512  # For each lane.
_FEWEST_REGISTERS, MOST_REGISTERS = 64, 255
_RESERVED_SHARED_BYTES = 1024  # For each block.


def mma_shape(item_bytes: int) -> tuple[int, int, int]:
    """The m, n and k of a warp's product on the tensor cores: see `mma` in ptx.cuh."""
    return 16, 8, 32 // min(item_bytes, 4)


def occupancy(threads: int, registers: int, shared_bytes: int, gpu: Gpu) -> int:
    """How many such blocks an SM holds at once, which may be 0."""
    needed = max(registers, _FEWEST_REGISTERS)
    if needed > MOST_REGISTERS:
        return 0
    warps = SCHEDULERS * (_REGISTERS_PER_SCHEDULER // round_up(needed, 8))
    by_memory = gpu.shared_bytes // (shared_bytes + _RESERVED_SHARED_BYTES)
    return min(warps // (threads // WARP), by_memory, gpu.most_blocks)


@lru_cache(maxsize=4096)
def wavefronts_of_access(addresses: tuple[int, ...], width: int) -> int:
    """Wide accesses go a half or quarter warp at a time; twice that if neighbours share them."""
    lanes = WARP * 4 // max(width, 4)
    swapped = (tuple(addresses[lane ^ bit] for lane in range(WARP)) for bit in (1, 2))
    if lanes < WARP and addresses in swapped:
        lanes *= 2
    total = 0
    for first in range(0, WARP, lanes):
        banks = [word % _BANKS for word in {each // 4 for each in addresses[first : first + lanes]}]
        total += max(map(banks.count, banks))
    return total
