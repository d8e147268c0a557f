"""Householder's QR, with LAPACK's signs. A lane keeps its rows in registers.

A large matrix's columns go through loops, a few to each. A step of one moves the rows a register to
the left, so that the next step runs the same code.
"""

import math
from collections.abc import Sequence

import numpy as np

from jax_sbgemm._ir import ArrayType, ceil_divide, dtypes
from jax_sbgemm._regions.ir import Op
from jax_sbgemm._regions.lower.spectral.reflectors import Groups, Masks, reflector
from jax_sbgemm._regions.lower.spectral.subteam import (
    Matrix,
    Rows,
    Subteam,
    column,
    fewest_lanes,
)
from jax_sbgemm._regions.lower.team import Share, Team, Value
from jax_sbgemm._regions.scalar.code import INDEX, Scalar, count_words

_MOST_INSTRUCTIONS = 3600  # For R and Q together.


def count_lanes(a: ArrayType, q: ArrayType, *_: ArrayType) -> int:
    m, n = a.shape[-2], max(a.shape[-1], q.shape[-1])
    return fewest_lanes(lambda lanes: ceil_divide(m, lanes) * (n + 1), a.dtype)


def lower_qr(team: Team, op: Op, a: Value) -> list[Value]:
    results = [team.allocate(each.type) for each in op.results]
    for matrices in zip(*map(Matrix.all_of, (a, *results)), strict=True):
        Householder(team, *matrices).run()
    return results


class Householder:
    """Without `r`, it gives the Q that goes with a positive diagonal."""

    def __init__(self, team: Team, a: Matrix, q: Matrix, r: Matrix | None = None) -> None:
        types = (ArrayType(each.places.shape, a.value.dtype) for each in (a, q))
        self._lanes = lanes = Subteam(team, count_lanes(*types), a.value.dtype)
        self._team, self._a, self._q, self._r = team, a, q, r
        m, count = len(a.places), min(a.places.shape)
        self._lines = lanes.rows(m)
        (self._vectors,), (self._taus,), (self._diagonal,) = (
            Matrix.all_of(team.allocate(ArrayType((rows, count), dtype)))
            for rows, dtype in ((m, lanes.dtype), (1, lanes.dtype), (1, lanes.real))
        )
        self._groups = Groups(lanes, count, self._length, _MOST_INSTRUCTIONS)

    def run(self) -> None:
        lanes, (m, n), count = self._lanes, self._a.places.shape, self._taus.places.size
        rows = lanes.read(self._a)
        self._team.barrier()
        for group in self._groups.all:
            rows = [x[: n - group.stop] for x in self._groups.run(group, rows, self._factor)]
        for j in range(count, n):
            self._store_r(j, self._no_shift(), column(rows, j - count))
        self._team.barrier()
        rows = lanes.identity(m, self._q.places.shape[1])
        if not self._r:
            rows = [self._with_sign(i, row) for i, row in zip(self._lines, rows, strict=True)]
        for group in reversed(self._groups.all):
            right = self._groups.run(group, [x[group.start :] for x in rows], self._apply, True)
            rows = [x[: group.start] + y for x, y in zip(rows, right, strict=True)]
        self._team.barrier()
        for i, row in zip(self._lines, rows, strict=True):
            for j, each in enumerate(row):
                lanes.write(self._q, i, j, each)
        self._team.barrier()

    def _factor(self, k: int, shift: Scalar | None, rows: Rows) -> Rows:
        """Turns the rows' first column into a reflector and a column of R."""
        lanes, first, x = self._lanes, k // self._lanes.lanes, column(rows, 0)
        masks = [Masks.of(lanes, i, k, shift) for i in self._lines[first:]]
        own = [(a | b).select(y, lanes.zero) for y, (a, b) in zip(x[first:], masks, strict=True)]
        factor, inverse = lanes.scaling(lanes.size(own))
        owner = lanes.code.constant(k, INDEX) + shift if shift else k % lanes.lanes
        tau, beta, v = reflector(lanes, [each * factor for each in x[first:]], masks, owner)
        beta *= inverse
        for nth, (is_head, is_below) in enumerate(masks, first):
            x[nth] = is_head.select(
                beta.converted(lanes.dtype), is_below.select(lanes.zero, x[nth])
            )
        self._store_r(k, shift, x)
        for i, each in zip(self._lines[first:], v, strict=True):
            lanes.write(self._vectors, i, k, each, shift)
        lanes.write(self._taus, lanes.first_row, k, tau, shift)
        lanes.write(self._diagonal, lanes.first_row, k, beta, shift)
        rest = [row[1:] for row in rows]
        rest[first:] = _reflected(lanes, rest[first:], v, tau.conjugated())
        return [[*new, old[-1]] for new, old in zip(rest, rows, strict=True)]

    def _apply(self, k: int, shift: Scalar | None, rows: Rows) -> Rows:
        """Multiplies by a reflector."""
        lanes, first = self._lanes, k // self._lanes.lanes
        v = [
            self._team.per_lane(i.owned).select(
                lanes.load(self._vectors, i.at, k, shift), lanes.zero
            )
            for i in self._lines[first:]
        ]
        tau = lanes.load(self._taus, lanes.first_row.at, k, shift)
        return rows[:first] + _reflected(lanes, rows[first:], v, tau)

    def _store_r(self, j: int, shift: Scalar | None, entries: Sequence[Scalar]) -> None:
        if self._r:
            for i, each in zip(self._lanes.rows(len(self._r.places)), entries, strict=False):
                self._lanes.write(self._r, i, j, each, shift)

    def _no_shift(self) -> Scalar | None:
        """A thread has to store all of a buffer with shifts, or none of it."""
        return self._lanes.code.constant(0, INDEX) if self._groups.has_loops else None

    def _with_sign(self, i: Share, row: list[Scalar]) -> list[Scalar]:
        """Takes a row of the identity. The sign is NaN if R's diagonal is."""
        lanes, (value, (places,)) = self._lanes, self._diagonal
        beta = self._team.read(value, places[np.minimum(i.at, len(places) - 1)])
        sign = (beta < lanes.number(0)).select(lanes.number(-1), lanes.number(1)) + (beta - beta)
        return [each if each.constant == 0 else each * sign for each in row]

    def _length(self, k: int) -> int:
        """Estimates the instructions that apply reflector k."""
        lanes, (m, n), columns = self._lanes, self._a.places.shape, self._q.places.shape[1]
        of_row = 8 if dtypes.is_complex(lanes.dtype) else 2
        of_total = 2 * int(math.log2(lanes.lanes)) * count_words(lanes.dtype)
        return (n + columns - 2 * k + 6) * (of_row * ceil_divide(m - k, lanes.lanes) + of_total)


def _reflected(lanes: Subteam, rows: Rows, v: Sequence[Scalar], tau: Scalar) -> Rows:
    """Multiplies by I - tau v v^H."""
    if tau.constant == 0:
        return rows
    weights = [tau * lanes.total(lanes.dot(v, each)) for each in zip(*rows, strict=True)]
    return [
        row if own.constant == 0 else [*map(Scalar.minus_product, row, [own] * len(row), weights)]
        for row, own in zip(rows, v, strict=True)
    ]
