"""Runs a region's steps on a team, which writes out its code."""

import collections
from typing import NamedTuple

import numpy as np

from jax_sbgemm._ir.region import Region
from jax_sbgemm._kernels.region.code import BOOL, Buffer, Scalar
from jax_sbgemm._kernels.region.rules import RULES
from jax_sbgemm._kernels.region.team import Team, Value, numbered

# Elements are worked out by recursion, so a longer chain of steps is stored on the way.
_LONGEST_CHAIN = 24


class Emitted(NamedTuple):
    lines: list[Scalar]
    inputs: list[Buffer]
    outputs: list[Buffer]
    sums: list[Buffer]


def emit(region: Region, lanes: int) -> Emitted:
    team = Team(lanes)
    values = [team.allocate(port.type, port.is_shared) for port in region.inputs]
    inputs, chains = [*map(_buffer, values)], [0] * len(values)
    team.barrier()

    readers = collections.Counter(each for step in region.steps for each in set(step.operands))
    readers.update(port.value for port in region.outputs + region.sums)
    for step in region.steps:
        operands = [values[each] for each in step.operands]
        results = RULES[step.name](team, step, *operands, **dict(step.params))
        for value in results if isinstance(results, list) else [results]:
            chain = 1 + max((chains[each] for each in step.operands), default=0)
            if chain > _LONGEST_CHAIN and callable(value.source):
                value = team.copied(value)
            elif readers[len(values)] > 1:
                value = team.settled(value)
            values.append(value)
            chains.append(chain if callable(value.source) else 0)

    sums = [_add_to_sum(team, values[port.value]) for port in region.sums]
    outputs: list[Buffer] = []
    for port in region.outputs:
        value = values[port.value]
        is_ready = _fills_buffer(value) and value.source not in (*inputs, *outputs)
        outputs.append(_buffer(value if is_ready else team.copied(value)))
    team.barrier()
    return Emitted(team.code.needed_lines(outputs + sums), inputs, outputs, sums)


def _add_to_sum(team: Team, term: Value) -> Buffer:
    total, shares = team.allocate(term.type), team.share_out(term.type)
    scalars = [team.read(total, each.at) + team.read(term, each.at) for each in shares]
    has_problem = team.code.apply("group.has_problem()", BOOL)
    team.barrier()
    for share, scalar in zip(shares, scalars, strict=True):
        team.write(total, share.at, scalar, has_problem & team.per_lane(share.owned))
    return _buffer(total)


def _fills_buffer(value: Value) -> bool:
    buffer = value.source
    return isinstance(buffer, Buffer) and np.array_equal(
        value.table.ravel(), numbered([buffer.size // buffer.pitch * buffer.row])
    )


def _buffer(value: Value) -> Buffer:
    assert isinstance(value.source, Buffer)
    return value.source
