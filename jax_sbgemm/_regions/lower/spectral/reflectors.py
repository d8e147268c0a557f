"""Householder's reflectors I - tau v v^H, with LAPACK's signs, and the loops over them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jax_sbgemm._regions.lower.division import Divisor, reciprocal, times_reciprocal
from jax_sbgemm._regions.lower.spectral.subteam import Rows, Subteam, in_loop, parts
from jax_sbgemm._regions.lower.team import Share
from jax_sbgemm._regions.scalar.code import BOOL, INDEX, Scalar
from jax_sbgemm._regions.scalar.opcodes import Opcode

# Takes a column's number, what a loop adds to that at run time, and what the loop carries.
Step = Callable[[int, Scalar | None, Rows], Rows]

_INSTRUCTIONS_OF_A_REFLECTOR = 60


class Reflector(NamedTuple):
    """Its adjoint takes a column to `beta` times a unit vector."""

    tau: Scalar
    beta: Scalar
    v: list[Scalar]  # A lane's entries.


class Masks(NamedTuple):
    """Where one of a lane's rows lies in a reflector's column."""

    is_head: Scalar
    is_below: Scalar

    @classmethod
    def of(cls, lanes: Subteam, i: Share, head: int, shift: Scalar | None) -> "Masks":
        per_lane, distance = lanes.team.per_lane, np.where(i.owned, i.at - head, -1).astype(INDEX)
        if not shift:
            return cls(per_lane(distance == 0), per_lane(distance > 0))
        return cls(per_lane(distance).equals(shift), per_lane(distance) > shift)


def reflector(
    lanes: Subteam, x: Sequence[Scalar], masks: Sequence[Masks], owner: int | Scalar
) -> Reflector:
    """`x` is a lane's part of a scaled column, whose head is in lane `owner`."""
    alpha = x[0]
    for each, (is_head, _) in zip(x, masks, strict=True):
        alpha = is_head.select(each, alpha)
    tail = [mask.is_below.select(each, lanes.zero) for each, mask in zip(x, masks, strict=True)]
    real, *imaginary = parts(alpha := lanes.take(alpha, owner))
    own = [each for each in tail if each.constant != 0]
    tau, beta = lanes.zero, real
    if own or imaginary:
        others = lanes.squares(imaginary, lanes.total(lanes.squares(own)))
        is_idle = others < lanes.least_square
        length = lanes.code.apply(Opcode.SQRT, lanes.real, lanes.squares([real], others))
        is_negative = lanes.code.apply(Opcode.LT_TO, BOOL, real, lanes.number(0))  # As -0 is too.
        beta = is_idle.select(real, is_negative.select(length, -length))
        gap = is_idle.select(lanes.one, alpha - beta.converted(lanes.dtype))
        tau = is_idle.select(lanes.zero, times_reciprocal(-gap, *reciprocal(beta)))
        tail = [each if each.constant == 0 else Divisor.of(gap).divide(each) for each in tail]
    v = [mask.is_head.select(lanes.one, each) for each, mask in zip(tail, masks, strict=True)]
    return Reflector(tau, beta, v)


class Groups:
    """Splits the columns among loops, as many as fit in so many instructions.

    All steps of a loop are as wide as its first. With one column to each there are no loops.
    """

    def __init__(self, lanes: Subteam, count: int, length: Callable[[int], int], most: int) -> None:
        def fits(size: int) -> bool:
            steps = range(0, count, size)
            return sum(_INSTRUCTIONS_OF_A_REFLECTOR + length(k) for k in steps) <= most

        size = next(filter(fits, (1 << x for x in range(count.bit_length()))), count)
        self.all = [range(count)[first : first + size] for first in range(0, count, size)]
        self._lanes, self.has_loops = lanes, size > 1

    def run(self, group: range, rows: Rows, step: Step, reverse: bool = False) -> Rows:
        if not self.has_loops:
            return step(group.start, None, rows)
        last = self._lanes.code.constant(len(group) - 1, INDEX)

        def body(counter: Scalar, carried: Rows) -> Rows:
            return step(group.start, last - counter if reverse else counter, carried)

        return in_loop(self._lanes.team, len(group), rows, body)
