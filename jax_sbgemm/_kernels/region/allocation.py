"""What a team's code needs of barriers, shared memory and registers."""

import itertools
import math

from jax_sbgemm._ir import round_up
from jax_sbgemm._kernels.common.hardware import LINE_BYTES
from jax_sbgemm._kernels.region.code import Buffer, Kind, Scalar, count_words
from jax_sbgemm._kernels.region.emitter import Emitted
from jax_sbgemm._kernels.region.team import CHUNK_BYTES


def without_idle_barriers(lines: list[Scalar]) -> list[Scalar]:
    """A barrier stays if it parts a store from another access. So does the first."""
    stretches: list[list[Scalar]] = []
    for line in lines:
        if line.kind is Kind.BARRIER:
            stretches.append([])
        if stretches:
            stretches[-1].append(line)
    kept = [*itertools.takewhile(lambda line: line.kind is not Kind.BARRIER, lines)]
    before = {Kind.STORE}  # The copies from global memory.
    for stretch in stretches:
        after = {line.kind for line in stretch} & {Kind.LOAD, Kind.STORE}
        is_needed = before and after and Kind.STORE in before | after
        if is_needed or stretch is stretches[-1]:
            kept.append(stretch[0])
            before = set()
        kept += stretch[1:]
        before |= after
    return kept


def place_buffers(emitted: Emitted, teams: int) -> tuple[dict[Buffer, int], int]:
    """Their offsets, and the bytes of all. Two may overlap only if a barrier parts their uses."""
    lives: dict[Buffer, tuple[float, float]] = dict.fromkeys(emitted.inputs, (0, 0))
    barriers = 0
    for line in emitted.lines:
        barriers += line.kind is Kind.BARRIER
        if line.buffer:
            lives[line.buffer] = lives.get(line.buffer, (barriers,))[0], barriers
    lives |= {each: (lives[each][0], math.inf) for each in emitted.outputs}
    lives |= dict.fromkeys(emitted.sums, (0, math.inf))

    def size(buffer: Buffer) -> int:
        return (buffer.stride * (teams - 1) + buffer.size) * buffer.dtype.itemsize

    offsets: dict[Buffer, int] = {}
    for buffer in sorted(lives, key=size, reverse=True):
        (first, last), offset = lives[buffer], 0
        rivals = (each for each in offsets if lives[each][0] <= last and first <= lives[each][1])
        alignment = LINE_BYTES if buffer in emitted.inputs else CHUNK_BYTES
        for rival in sorted(rivals, key=offsets.__getitem__):
            if offset + size(buffer) > offsets[rival]:
                offset = max(offset, round_up(offsets[rival] + size(rival), alignment))
        offsets[buffer] = offset
    return offsets, max(offset + size(buffer) for buffer, offset in offsets.items())


def most_alive(lines: list[Scalar]) -> int:
    """In registers, with the lines in this order. Masks and addresses are cheap to make again."""
    from_memory = set[Scalar]()
    for line in lines:
        if line.kind is Kind.LOAD or not from_memory.isdisjoint(line.operands):
            from_memory.add(line)
    alive, words, most = set[Scalar](), 0, 0
    for line in reversed(lines):
        words -= count_words(line.dtype) * (line in alive)
        for operand in from_memory.intersection(line.operands) - alive:
            alive.add(operand)
            words += count_words(operand.dtype)
        most = max(most, words)
    return most
