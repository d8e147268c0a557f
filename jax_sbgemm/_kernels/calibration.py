"""Every fitted or hand-set rate. A GPU's are an H100's, which others scale by their peak rates."""

from collections.abc import Mapping
from typing import NamedTuple

from jax_sbgemm._ir.device import KNOWN_GPUS, Cpu, Processor

H100 = KNOWN_GPUS["sm_90"]


class Costs(NamedTuple):
    """The terms of product/cost.py. They rank tilings well, but are no rates to quote.

    `python -m benchmarks.calibration.fit --write` sets them, from benchmarks/h100/tilings.csv.
    """

    # Warp instructions for each event, beyond those counted.
    instructions: Mapping[str, float] = {
        "task": 25,
        "merged_line": 29.8,
        "result": 1.88,
        "addend": 6.74,
        "widening": 5.58,
        "limb_packing": 1.89,
        "line_copy": 6.11,
        "skewed_store": 281,
    }
    # Cycles of an SM's multipliers, for a warp instruction.
    arithmetic: Mapping[str, float] = {
        "fma": 0.134,
        "wide_fma": 0.526,
        "mma": 2.4,
        "short_mma": 1.32,
        "double_mma": 8.6,
    }
    # Cycles of an SM's path to the L2 cache, for each event.
    traffic: Mapping[str, float] = {
        "request": 1.7,
        "byte": 0.0205,
        "split_sector": 0.57,
        "partial_write": 7.73,
        "narrow_copy": 4.33,
    }
    launch: float = 3940  # Cycles, as are the next four.
    latency: float = 1400  # Of a copy from global memory.
    barrier: float = 862
    issue: float = 0.31  # Of a warp instruction, among enough warps.
    lone_issue: float = 2.7  # The same for a warp on its own.
    lone_arithmetic: float = 6.22  # How many times longer the multipliers then take.
    queueing: float = 0.652  # How many times longer a block's bytes take among others'.
    straddling: float = 0.205  # Memory's loss on k-tiles that straddle cache lines.
    # Exponents. Limits add up as a norm: the higher its order, the better they overlap.
    sm_overlap: float = 3.44
    gpu_overlap: float = 5.4
    latency_overlap: float = 3.57
    imbalance: float = 0.601  # For warps that do not fill the schedulers evenly.
    idleness: float = 0.0519  # For a pipelined pair's warps that wait with no task.


COSTS = Costs()


class SplittingCosts(NamedTuple):
    """The terms of product/splitting.py, in cycles. They fit 32 shapes to 8% on average."""

    start: float = 3000  # Of a block, until its first k-tile has landed.
    tile: float = 1300
    result_byte: float = 0.048
    result_copy: float = 0.093
    with_c: float = 1.4  # A factor on those three, for the wait for C.
    k_tile: float = 280
    multiplying: float = 1.09  # A factor on the tensor cores' least time.
    total: float = 0.0047  # For each sum that is added to its total.
    copy: float = 0.06
    load_of_a: float = 0.137
    load_of_b: float = 0.034


SPLITTING = SplittingCosts()


class RegionCosts(NamedTuple):
    """The terms of _regions/cuda/cost.py, in cycles unless they say otherwise.

    `python -m benchmarks.calibration.fit_regions` prints them.
    """

    latency: float = 690  # Of a block's copies, in and out.
    block: float = 142  # Between the starts of two blocks on an SM.
    barrier: float = 113
    issue: float = 0.248  # Of a warp instruction, among enough warps.
    lone_issue: float = 2.62  # The same for a warp on its own.
    miss: float = 0.666  # Of an instruction that the cache lacks.
    cached_length: float = 10400  # From so many instructions, it lacks them all.
    wavefront: float = 1.13
    byte: float = 0.00687  # Copied between global and shared memory.
    gap: float = 0.0733
    mma: float = 23.7  # In instructions.
    lockstep: float = 0.205  # The growth in time with one block on an SM.
    one_warp: float = 0.0868  # The growth in a block's own time if it has one warp.
    # Exponents.
    onset: float = 0.647  # Of the misses.
    sharing: float = 0.946  # Of a block's warps, in the misses.
    overlap: float = 3.82  # Of the norm in which limits add up.
    # The rest are set by hand.
    launch: float = 4000
    fetch: float = 4  # Of an instruction that no warp of the SM has run yet.
    strided: float = 0.5  # For an element that is copied alone.
    spill: float = 36  # In instructions, for each register that a thread lacks.


REGION = RegionCosts()

# The rest are set by hand, from `sbgemm bench` and the other benchmarks.

SECOND_LAUNCH_CYCLES = 6000  # For the total of split-K.
SHORT_PART = 0.6  # What each group of a ragged product adds to the number of its parts.
# A block of a ragged sum also waits for its group's ends, and for each byte of its result to leave.
RAGGED_SUM_CYCLES, RAGGED_SUM_BYTE = 2000, 0.067
# With wgmma, an SM's cycles for each byte that it fetches, and for a lone block's each result.
WGMMA_BYTE, WGMMA_RESULT = 0.0245, 0.21
# What padding costs, in wavefronts: by the room that it takes, and by the copies that it cuts.
PADDING_BYTE, PADDING_REQUEST, PADDING_SPLIT_SECTOR = 1 / 64, 1, 1.5
# Before bank conflicts are counted: an access's least wavefronts, and its bytes a lane for each.
ROUGH_WAVEFRONTS, ROUGH_FMA_BYTES, ROUGH_MMA_BYTES = 1.2, 6, 4
GEAM_PATCH_CYCLES = 3  # For a thread to find its patch.

# The other routes, in seconds.
FUSED_LAUNCH, FUSED_STEP = 2.9e-6, 1.6e-8
LOOP_STEP = 8e-8  # Of a sum in XLA's own loop.
LIBRARY_LAUNCH, LIBRARY_TILE = 3.5e-6, 2.5e-9
# However small its matrix. The second is for f32 or halves whose rows do not start on 16 bytes.
TRITON_BLOCK = 6e-10, 1.2e-9
HOST_LAUNCH, HOST_WAIT = 2e-6, 1e-5  # The second is for a while loop's test.
SORT_LAUNCHES, SORT_ROW = 5e-5, 3e-11  # XLA's sort of indices, and the search for their groups.
KERNEL_CALL = 5.5e-7  # What our call takes in a program, beyond a bare launch.
CUBLAS_CALL = 8e-6  # What the host spends more on our call than on XLA's own.
SOLVER_CALL = 1e-5  # JAX's call of a factorization or a triangular solve, with its copies.
USUAL_STEPS = 6  # What is assumed of a while loop.
# What XLA takes over a brief step of a scan. Any change to the step can tip it either way.
FASTEST_SCAN_STEP, SLOWEST_SCAN_STEP = 6e-6, 25e-6

# JAX's solvers on a batch: the seconds for each row of a matrix, or else so many floors if more.
STOCK_SOLVERS = {
    "cholesky": (5.5e-10, 9),
    "lu": (1e-10, 5),
    "triangular_solve": (2.7e-10, 7),
    "eigh": (3.7e-9, 90),
    "svd": (4.5e-8, 230),
    "qr": (8e-10, 45),
    "geqrf": (5e-10, 25),
    "householder_product": (3e-10, 20),
    **dict.fromkeys(("eig", "schur"), (1e-6, 1000)),  # A guess, as they run on the host.
}

# Real multiply-adds a second. The libraries' are for rows that start on 16 bytes, and for others.
FUSED_RATE = 3e12
LIBRARY_RATES = {
    "integer": (1e12, 1e12),
    "single": (2.7e13, 2.35e13),
    "double": (3.05e13, 2.2e13),
    "half": (3.5e14, 6.8e13),
    "tf32": (1.7e14, 4.2e13),
}
LIBRARY_TILE_OVERHEAD = 32  # Starting and finishing a tile takes as long as this much more K.
TERMS_OF_A_WARP_SUM = 90  # A sum across a warp takes as long as this many more terms.

# Times the memory floor, at best.
FUSED_TRAFFIC, LIBRARY_TRAFFIC = 1.15, 1.04
SOLVER_TRAFFIC = 2, 5  # For one matrix, and for a batch of them.
XLA_OVER_FUSED = 1.2
L2_OVER_MEMORY, L2_BYTES = 1.7, 50e6  # The first is in bandwidth.

# One core of a CPU. LAPACK's times are in seconds: for each matrix, and for each of its elements.
CPU_CLOCK, CPU_CALL = 3e9, 4e-7
CPU_ELEMENT = 5  # Cycles to move a vector of one element between an array and scratch memory.
# XLA's products: the cycles for each matrix, and the 32-bit multiply-adds in a cycle.
CPU_LOOP, CPU_OLDER_LOOP, CPU_LIBRARY, CPU_COMPLEX_LIBRARY = (8, 4), (8, 2), (100, 16), (350, 12)
CPU_XLA_VECTOR_BYTES = 32  # XLA uses no wider ones.
CPU_NARROW_ROW = 20  # Cycles for each row of one large product with a short sum, in an older XLA.
LAPACK = {
    "cholesky": (4e-8, 3e-9),
    "lu": (5e-8, 6e-9),
    "triangular_solve": (5e-8, 1.5e-9),
    "eigh": (2e-7, 7e-8),
    "svd": (8e-7, 1e-7),
    "qr": (2e-7, 2.5e-8),
    **dict.fromkeys(("geqrf", "householder_product"), (1e-7, 1.2e-8)),
    **dict.fromkeys(("eig", "schur"), (1e-6, 2e-7)),
}


def vector_rate(cpu: Cpu) -> float:
    """Returns a core's vector instructions in a second. It has more units for narrower vectors."""
    return CPU_CLOCK * (1 if cpu.has_avx512 else 2)


class Overheads(NamedTuple):
    """What a stock program spends on other things than its work."""

    launch: float
    wait: float
    fastest_step: float
    slowest_step: float
    cache_bytes: float
    cache_speedup: float


def overheads(processor: Processor) -> Overheads:
    if isinstance(processor, Cpu):
        return Overheads(3e-8, 5e-8, 1e-8, 0, 1e6, 1)
    steps = FASTEST_SCAN_STEP, SLOWEST_SCAN_STEP
    return Overheads(HOST_LAUNCH, HOST_WAIT, *steps, L2_BYTES, L2_OVER_MEMORY)
