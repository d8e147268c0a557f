"""Reads a value at indices to which a loop adds at run time."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_sbgemm._regions.lower.team import Store, Team, Value
from jax_sbgemm._regions.scalar.code import INDEX, Buffer, Scalar

Shifts = tuple[Scalar | None, ...]  # What is added to the index of each axis.


class Matrix(NamedTuple):
    """One of an evenly spaced stack. Its rows and columns are picked at run time."""

    team: Team
    stack: Value
    nth: int
    of_stack: Scalar | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stack.shape[1:]

    @property
    def dtype(self) -> np.dtype:
        return self.stack.dtype

    def load(self, i: Scalar, across: Scalar | None, columns: range) -> list[Scalar]:
        shifts = self.of_stack, i, across
        return [load(self.team, self.stack, ([self.nth], 0, k), shifts) for k in columns]

    def store(
        self, i: Scalar, across: Scalar | None, columns: range, row: Sequence[Scalar]
    ) -> list[Scalar]:
        """Returns an empty carry."""
        buffer, always = self.stack.buffer, self.team.always
        shift = offset(self.stack, (self.of_stack, i, across))
        for k, entry in zip(columns, row, strict=True):
            address = buffer.address(self.stack.table[[self.nth], 0, k])
            self.team.overwrite(Store(buffer, address, entry, always, shift), always)
        return []


def read(team: Team, value: Value, index: Any, shifts: Shifts) -> Scalar:
    if any(shifts):
        return load(team, value, index, shifts)
    return team.read(value, np.ravel_multi_index(index, value.shape))


def load(team: Team, value: Value, index: Any, shifts: Shifts) -> Scalar:
    address = value.buffer.address(value.table[index])
    return team.load(value.buffer, address, offset(value, shifts))


def offset(value: Value, shifts: Shifts) -> Scalar | None:
    """Returns what the shifts add to an address in the value's buffer, if it is evenly spaced."""
    total = None
    for axis, shift in enumerate(shifts):
        if shift and shift.constant == 0:
            total = total or shift
        elif shift:
            pair = value.table[*(slice(2) if x == axis else 0 for x in range(len(shifts)))]
            term = shift * shift.code.constant(np.diff(value.buffer.address(pair))[0], INDEX)
            total = total + term if total else term
    return total


def evenly_spaced(team: Team, value: Value) -> Value:
    """Copies it, unless it lies in a buffer with a stride for each axis."""
    if isinstance(value.source, Buffer):
        addresses = value.source.address(value.table)
        if all(len(np.unique(np.diff(addresses, axis=x))) <= 1 for x in range(addresses.ndim)):
            return value
    return team.copied(value)


def in_blocks(
    team: Team, count: int, size: int, step: Callable[..., list[Scalar]], carried: list[Scalar]
) -> list[Scalar]:
    """Calls `step` with a block's indices, what is added to them at run time, and the carry."""
    code, (blocks, rest) = team.code, divmod(count, size)
    if blocks > 1:
        scale = code.constant(size, INDEX)
        carried = team.loop(blocks, carried, lambda nth, x: step(range(size), nth * scale, x))
    elif blocks:
        carried = step(range(size), None, carried)
    return step(range(count - rest, count), None, carried) if rest else carried
