"""Runs steps on a team: a region's own, and those in its loops."""

import collections
from collections.abc import Sequence

from jax_sbgemm._ir import ArrayType
from jax_sbgemm._ir.region import Loop, Step
from jax_sbgemm._kernels.region.code import INDEX, Scalar
from jax_sbgemm._kernels.region.rules import RULES
from jax_sbgemm._kernels.region.team import Team, Value, computed

# Elements are worked out by recursion, so a longer chain of steps is stored on the way.
_LONGEST_CHAIN = 24


def run(
    team: Team, operands: Sequence[Value], steps: Sequence[Step], wanted: Sequence[int]
) -> list[Value]:
    """Returns the values with the numbers that are `wanted`."""
    values, chains = list(operands), [0] * len(operands)
    readers = collections.Counter(each for step in steps for each in set(step.operands))
    readers.update(wanted)
    for step in steps:
        rule = _scan if step.name == "scan" else RULES[step.name]
        results = rule(team, step, *(values[each] for each in step.operands), **dict(step.params))
        for value in results if isinstance(results, list) else [results]:
            chain = 1 + max((chains[each] for each in step.operands), default=0)
            if chain > _LONGEST_CHAIN and callable(value.source):
                value = team.copied(value)
            elif readers[len(values)] > 1:
                value = team.settled(value)
            values.append(value)
            chains.append(chain if callable(value.source) else 0)
    return [values[each] for each in wanted]


def _scan(team: Team, _: Step, *operands: Value, loop: Loop) -> list[Value]:
    """The lanes carry their shares in registers. Stacks pass through a slice at a time."""
    constants = [x if x.is_cheap else team.copied(x) for x in operands[: loop.carry.start]]
    initial, slices = operands[loop.carry.start : loop.carry.stop], operands[loop.carry.stop :]
    shares = [team.share_out(each.type, is_product=True) for each in initial]
    stacked: list[Value] = []

    def scalars_of(carry: Sequence[Value]) -> list[Scalar]:
        pairs = zip(carry, shares, strict=True)
        return [team.read(value, each.at) for value, own in pairs for each in own]

    def values_of(scalars: Sequence[Scalar]) -> list[Value]:
        rest, pairs = iter(scalars), zip(initial, shares, strict=True)
        return [team.stored(value.type, own, [next(rest) for _ in own]) for value, own in pairs]

    def body(counter: Scalar, carried: list[Scalar]) -> list[Scalar]:
        index = team.code.constant(loop.length - 1, INDEX) - counter if loop.reverse else counter
        team.barrier()
        team.code.copy_in([each.buffer for each in slices], index)
        team.barrier()
        numbered = computed(ArrayType((), INDEX), lambda _: index, is_cheap=True)
        arguments = [numbered, *constants, *values_of(carried), *slices]
        results = run(team, arguments, loop.steps, loop.results)
        stacked.extend(map(team.copied, results[len(initial) :]))
        carry = scalars_of(results[: len(initial)])
        for each in stacked:
            team.code.copy_out(each.buffer, index)
        return carry

    return values_of(team.loop(loop.length, scalars_of(initial), body)) + stacked
