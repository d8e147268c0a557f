"""Finds the values that differ between problems, and the few that an index can have."""

import functools
import itertools
import operator
from collections.abc import Callable

from jax_sbgemm._regions.scalar.code import BOOL, Program, Scalar, walk
from jax_sbgemm._regions.scalar.opcodes import Opcode

_SAME_FOR_ALL = {Opcode.VOTE, Opcode.WARP_VOTE, Opcode.LOOP}
_OWN = {Opcode.HAS_PROBLEM, Opcode.PROBLEM}
_MOST_CHOICES = 64
_ON_CHOICES: dict[Opcode, Callable[..., int]] = {
    Opcode.ADD: operator.add,
    Opcode.SUB: operator.sub,
    Opcode.MUL: operator.mul,
    Opcode.FMA: lambda total, x, y: total + x * y,
    Opcode.ALIGNED_BASE: int,
}


def varying(program: Program) -> set[Scalar]:
    """A loop's variable varies if anything that it is assigned does."""
    found, instructions = set[Scalar](), [*walk(program.body)]
    while True:
        is_final = True
        for each in instructions:
            is_own = each.opcode in _OWN or (each.buffer and each.buffer.stride)
            if (is_own or not found.isdisjoint(each.operands)) and each.opcode not in _SAME_FOR_ALL:
                if each.opcode is Opcode.ASSIGN and each.operands[0] not in found:
                    found.add(each.operands[0])
                    is_final = False
                found.add(each)
        if is_final:
            return found


class Choices:
    """A few selects among neighbouring vectors are quicker than a gather."""

    def __init__(self) -> None:
        self.of = functools.cache(self._of)

    def _of(self, index: Scalar) -> frozenset[int]:
        """Returns all the values that it may have, or none if there may be many."""
        if index.constant is not None:
            return frozenset([index.constant])
        if index.opcode is Opcode.CONVERT and index.operands[0].dtype == BOOL:
            return frozenset([0, 1])
        if index.opcode is Opcode.CLAMP_INDEX:
            values = frozenset(range(min(index.immediates[0], _MOST_CHOICES) + 1))
        elif function := _ON_CHOICES.get(index.opcode):
            combinations = itertools.product(*map(self.of, index.operands))
            values = frozenset(itertools.starmap(function, combinations))
        else:
            values = frozenset()
        return values if len(values) <= _MOST_CHOICES else frozenset()
