"""Places a program's buffers, so that those that are never needed together share their bytes."""

import math
from collections.abc import Callable, Container, Sequence

from jax_sbgemm._ir import round_up
from jax_sbgemm._regions.scalar.code import Buffer, Program, Scalar, walk
from jax_sbgemm._regions.scalar.opcodes import Opcode

Lives = dict[Buffer, tuple[float, float]]  # Each is a range of fences' numbers.


def lives_of_buffers(program: Program, fences: Container[Opcode]) -> Lives:
    """Two buffers may overlap only if one of the `fences` parts their uses."""
    copies = Opcode.COPY_IN, Opcode.COPY_OUT
    stacked = {x.buffer for x in walk(program.body) if x.opcode in copies}
    lives: Lives = {x: (0, 0) for x in program.inputs if x not in stacked}
    loops = []

    def follow(block: Sequence[Scalar], passed: int) -> int:
        for each in block:
            passed += each.opcode in fences
            if each.buffer:
                lives[each.buffer] = lives.get(each.buffer, (passed,))[0], passed
            elif each.opcode is Opcode.LOOP:
                loops.append((passed + 1, passed := follow(each.block, passed)))
        return passed

    follow(program.body, 0)
    last = (x for x in (*program.outputs, *program.places.values()) if x not in stacked)
    lives |= {x: (lives[x][0], math.inf) for x in last}
    # What a loop shares with the code before or after it lasts through all its steps.
    for start, end in loops:
        shared = {x: (a, z) for x, (a, z) in lives.items() if a < start <= z or a <= end < z}
        lives |= {x: (min(a, start), max(z, end)) for x, (a, z) in shared.items()}
    return lives | dict.fromkeys(program.sums, (0, math.inf))


def place(
    lives: Lives, size: Callable[[Buffer], int], alignment: Callable[[Buffer], int]
) -> tuple[dict[Buffer, int], int]:
    """Returns the buffers' offsets, and the bytes of all."""
    offsets: dict[Buffer, int] = {}
    for buffer in sorted(lives, key=size, reverse=True):
        (first, last), offset = lives[buffer], 0
        rivals = (each for each in offsets if lives[each][0] <= last and first <= lives[each][1])
        for rival in sorted(rivals, key=offsets.__getitem__):
            if offset + size(buffer) > offsets[rival]:
                offset = max(offset, round_up(offsets[rival] + size(rival), alignment(buffer)))
        offsets[buffer] = offset
    return offsets, max(offset + size(buffer) for buffer, offset in offsets.items())
