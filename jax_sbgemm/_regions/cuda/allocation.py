"""Places a program's buffers in shared memory, and counts the registers that it needs."""

import math
from collections.abc import Sequence

from jax_sbgemm._ir import dtypes
from jax_sbgemm._kernels.common.hardware import LINE_BYTES
from jax_sbgemm._regions.ir import CHUNK_BYTES
from jax_sbgemm._regions.scalar import allocation
from jax_sbgemm._regions.scalar.allocation import Lives
from jax_sbgemm._regions.scalar.code import Buffer, Program, Scalar, count_words
from jax_sbgemm._regions.scalar.opcodes import Opcode

_SOURCES = {Opcode.LOAD, Opcode.FETCH, Opcode.VARIABLE}


def place(program: Program, lives: Lives, teams: int) -> tuple[dict[Buffer, int], int]:
    """Returns the buffers' offsets, and the bytes of all."""
    return allocation.place(
        lives,
        size=lambda x: (x.stride * (teams - 1) + x.size) * x.dtype.itemsize,
        alignment=lambda x: LINE_BYTES if x in program.inputs else CHUNK_BYTES,
    )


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
