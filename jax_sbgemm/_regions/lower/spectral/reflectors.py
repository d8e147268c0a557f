"""Householder's reflectors I - tau v v^H, with LAPACK's signs, and the loops over them."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jax_sbgemm._regions.lower.division import Divisor, reciprocal, times_reciprocal
from jax_sbgemm._regions.lower.spectral.roots import root
from jax_sbgemm._regions.lower.spectral.subteam import Rows, Step, Subteam, in_loop, parts
from jax_sbgemm._regions.lower.team import Share
from jax_sbgemm._regions.scalar.code import BOOL, INDEX, Scalar
from jax_sbgemm._regions.scalar.opcodes import Opcode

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
    def of(cls, i: Share, head: Step) -> "Masks":
        at = np.where(i.owned, i.at, -1)
        return cls(head.is_at(at), head.is_before(at))


def reflector(
    lanes: Subteam, x: Sequence[Scalar], masks: Sequence[Masks], owner: Scalar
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
        length = root(lanes.squares([real], others))
        is_negative = lanes.code.apply(Opcode.LT_TO, BOOL, real, lanes.number(0))  # As -0 is too.
        beta = is_idle.select(real, is_negative.select(length, -length))
        gap = is_idle.select(lanes.one, alpha - beta.converted(lanes.dtype))
        tau = is_idle.select(lanes.zero, times_reciprocal(-gap, *reciprocal(beta)))
        # A real gap is of a moderate size, so it needs no multiplier.
        by = Divisor.of(gap) if imaginary else Divisor(lanes.one, *reciprocal(gap))
        tail = [each if each.constant == 0 else by.divide(each) for each in tail]
    v = [mask.is_head.select(lanes.one, each) for each, mask in zip(tail, masks, strict=True)]
    return Reflector(tau, beta, v)


def groups_of_columns(count: int, length: Callable[[int], int], most: int) -> list[range]:
    """Splits them among loops, as many as fit in so many instructions.

    All steps of a loop are as wide as its first. With one column to each there are no loops.
    """

    def fits(size: int) -> bool:
        return sum(_INSTRUCTIONS_OF_A_REFLECTOR + length(k) for k in range(0, count, size)) <= most

    size = next(filter(fits, (1 << x for x in range(count.bit_length()))), count)
    return [range(count)[first : first + size] for first in range(0, count, size)]


def for_columns(
    lanes: Subteam,
    groups: Sequence[range],
    state: Rows,
    step: Callable[[Step, Rows], Rows],
    reverse: bool = False,
) -> Rows:
    """Runs the steps. Each loop carries a lane's columns from its first step's on."""

    def body(group: range, counter: Scalar | None, carried: Rows) -> Rows:
        if counter and reverse:
            counter = lanes.code.constant(len(group) - 1, INDEX) - counter
        return step(Step(lanes.team, group.start, len(group), counter), carried)

    for group in reversed(groups) if reverse else groups:
        first, own = group.start // lanes.across, functools.partial(body, group)
        right = [row[first:] for row in state]
        has_loops = len(groups[0]) > 1
        right = in_loop(lanes.team, len(group), right, own) if has_loops else own(None, right)
        state = [row[:first] + new for row, new in zip(state, right, strict=True)]
    return state
