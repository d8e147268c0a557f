"""Places a program's buffers in shared memory, and counts the registers that it needs."""

import math
from collections.abc import Sequence

from jax_sbgemm._ir import dtypes, round_up
from jax_sbgemm._kernels.common.hardware import LINE_BYTES
from jax_sbgemm._regions.ir import CHUNK_BYTES
from jax_sbgemm._regions.scalar.code import Buffer, Program, Scalar, count_words, walk
from jax_sbgemm._regions.scalar.opcodes import Opcode

Lives = dict[Buffer, tuple[float, float]]  # Each is a range of barriers' numbers.
_SOURCES = {Opcode.LOAD, Opcode.FETCH, Opcode.VARIABLE}


def lives_of_buffers(program: Program) -> Lives:
    """Two buffers may overlap only if a barrier parts their uses."""
    copies = Opcode.COPY_IN, Opcode.COPY_OUT
    stacked = {x.buffer for x in walk(program.body) if x.opcode in copies}
    lives: Lives = {x: (0, 0) for x in program.inputs if x not in stacked}
    loops = []

    def follow(block: Sequence[Scalar], barriers: int) -> int:
        for each in block:
            barriers += each.opcode is Opcode.BARRIER
            if each.buffer:
                lives[each.buffer] = lives.get(each.buffer, (barriers,))[0], barriers
            elif each.opcode is Opcode.LOOP:
                loops.append((barriers + 1, barriers := follow(each.block, barriers)))
        return barriers

    follow(program.body, 0)
    last = (x for x in (*program.outputs, *program.places.values()) if x not in stacked)
    lives |= {x: (lives[x][0], math.inf) for x in last}
    # What a loop shares with the code before or after it lasts through all its steps.
    for start, end in loops:
        shared = {x: (a, z) for x, (a, z) in lives.items() if a < start <= z or a <= end < z}
        lives |= {x: (min(a, start), max(z, end)) for x, (a, z) in shared.items()}
    return lives | dict.fromkeys(program.sums, (0, math.inf))


def place(program: Program, lives: Lives, teams: int) -> tuple[dict[Buffer, int], int]:
    """Returns the buffers' offsets, and the bytes of all."""

    def size(buffer: Buffer) -> int:
        return (buffer.stride * (teams - 1) + buffer.size) * buffer.dtype.itemsize

    offsets: dict[Buffer, int] = {}
    for buffer in sorted(lives, key=size, reverse=True):
        (first, last), offset = lives[buffer], 0
        rivals = (each for each in offsets if lives[each][0] <= last and first <= lives[each][1])
        alignment = LINE_BYTES if buffer in program.inputs else CHUNK_BYTES
        for rival in sorted(rivals, key=offsets.__getitem__):
            if offset + size(buffer) > offsets[rival]:
                offset = max(offset, round_up(offsets[rival] + size(rival), alignment))
        offsets[buffer] = offset
    return offsets, max(offset + size(buffer) for buffer, offset in offsets.items())


def most_alive(body: Sequence[Scalar]) -> int:
    """Counts registers, with the code in this order. Masks and addresses are cheap to remake."""
    from_memory: dict[Scalar, int] = {}  # With their places among the events.
    events: list[tuple[Scalar | None, Sequence[Scalar]]] = []  # What each defines, and may use.

    def follow(block: Sequence[Scalar]) -> None:
        for each in block:
            start, opcode, used = len(events), each.opcode, each.operands
            events.append((used[0], used[1:]) if opcode is Opcode.ASSIGN else (each, used))
            if opcode in _SOURCES or not from_memory.keys().isdisjoint(used):
                from_memory[each] = start
            if opcode is Opcode.LOOP:
                follow(each.block)
                # What a loop takes from before it lasts through all its steps.
                read = (x for _, uses in events[start:] for x in uses)
                older = (x for x in read if from_memory.get(x, start) < start)
                events.append((None, [x for x in older if x.opcode is not Opcode.VARIABLE]))

    follow(body)
    alive, words, most = set[Scalar](), 0.0, 0.0
    for defined, used in reversed(events):
        if defined in alive:
            alive.remove(defined)
            words -= _registers(defined)
        for each in used:
            if each not in alive and each in from_memory:
                alive.add(each)
                words += _registers(each)
        most = max(most, words)
    return math.ceil(most)


def _registers(scalar: Scalar) -> float:
    """The compiler packs about half of the 16-bit floats in pairs."""
    return 0.75 if dtypes.is_half(scalar.dtype) else count_words(scalar.dtype)
