"""Counts a warp's accesses to shared memory, and spaces the teams' buffers to keep them few."""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

from jax_sbgemm._kernels.common.hardware import LINE_BYTES, WARP, wavefronts_of_access
from jax_sbgemm._regions.ir import CHUNK_BYTES
from jax_sbgemm._regions.scalar.code import Buffer, Scalar, walk
from jax_sbgemm._regions.scalar.opcodes import BARRIERS, Opcode

# For each kind of access, by its lanes' elements and its width in elements: how many there are.
Accesses = collections.Counter[tuple[tuple[int, ...], int]]


class Traffic(NamedTuple):
    written: int  # Instructions in the code.
    instructions: int  # And those that run.
    wavefronts: int


def space_buffers(body: Sequence[Scalar], lanes: int) -> Traffic:
    """Sets each buffer's stride. Returns what the accesses then take."""
    instructions = wavefronts = 0
    by_buffer, written = _accesses(body)
    for buffer, accesses in by_buffer.items():
        item, strides = buffer.dtype.itemsize, [buffer.stride]
        # A copy from global memory needs whole chunks. It is faster for having no gaps.
        if buffer.stride * item % CHUNK_BYTES == 0 and buffer.stride and lanes < WARP:
            strides = [
                buffer.size + gap // item for gap in range(0, LINE_BYTES // 2 + 1, CHUNK_BYTES)
            ]
        counts = {stride: _wavefronts(accesses, stride, item, lanes) for stride in strides}
        buffer.stride = min(
            strides, key=lambda x: counts[x] + (x - buffer.size) * item / CHUNK_BYTES
        )
        instructions += accesses.total()
        wavefronts += counts[buffer.stride]
    return Traffic(written, instructions, wavefronts)


def _accesses(body: Sequence[Scalar]) -> tuple[dict[Buffer, Accesses], int]:
    """Returns the accesses that run, and the number in the code.

    Between two barriers, the compiler merges the accesses to neighbouring elements.
    """
    runs: dict[tuple, set[int]] = collections.defaultdict(set)
    barriers = written = 0
    for each in walk(body):
        barriers += each.opcode in BARRIERS
        if each.bases:
            base = each.operands[each.opcode is Opcode.STORE]
            run = runs[each.buffer, each.bases, each.repeats, barriers, each.opcode, base]
            run.add(each.immediates[0])
    accesses: dict[Buffer, Accesses] = collections.defaultdict(Accesses)
    for (buffer, of_lanes, repeats, *_), offsets in runs.items():
        width = math.gcd(CHUNK_BYTES // buffer.dtype.itemsize, buffer.stride, *of_lanes)
        while offsets:
            whole = [
                x for x in offsets if x % width == 0 and offsets.issuperset(range(x, x + width))
            ]
            accesses[buffer][of_lanes, width] += len(whole) * repeats
            written += len(whole)
            offsets = offsets.difference(*(range(x, x + width) for x in whole))
            width //= 2
    return accesses, written


def _wavefronts(accesses: Accesses, stride: int, item: int, lanes: int) -> int:
    total = 0
    for (of_lanes, width), count in (+accesses).items():
        addresses = ((nth // lanes * stride + of_lanes[nth % lanes]) * item for nth in range(WARP))
        total += count * wavefronts_of_access(tuple(addresses), width * item)
    return total
