"""Shared memory in which each lane stores only its own entries, and so needs few barriers."""

from collections.abc import Callable, Sequence

import numpy as np

from jax_sbgemm._ir import ArrayType, ceil_divide, round_up
from jax_sbgemm._regions.ir import CHUNK_BYTES
from jax_sbgemm._regions.lower.spectral.subteam import Rows, Subteam, in_loop
from jax_sbgemm._regions.lower.team import Store
from jax_sbgemm._regions.scalar.code import INDEX, Buffer, Scalar

Index = int | np.ndarray  # One for all lanes, or each lane's own.


class Private:
    """Holds `count` entries of `width` elements. The lanes' entries are interleaved."""

    def __init__(
        self, lanes: Subteam, count: int, width: int, dtype: np.dtype, over: Buffer | None = None
    ) -> None:
        self._team, self._lane, self._width = lanes.team, lanes.lane, width
        self._pitch = width * lanes.team.lanes
        self.buffer = over or lanes.team.allocate(ArrayType((count * self._pitch,), dtype)).buffer

    def load(
        self, i: Index, part: Index, shift: Scalar | None = None, lane: Index | None = None
    ) -> Scalar:
        """`shift` is added to `i` at run time. Another `lane` must have stored before a barrier."""
        address, shift = self._place(i, part, shift)
        if lane is not None:
            address += (lane - self._lane) * self._width
        return self._team.load(self.buffer, address, shift)

    def store(
        self, i: int, part: int, x: Scalar, when: Scalar, shift: Scalar | None = None
    ) -> None:
        address, shift = self._place(i, part, shift)
        self._team.overwrite(Store(self.buffer, address, x, when, shift), when)

    def _place(
        self, i: Index, part: Index, shift: Scalar | None
    ) -> tuple[np.ndarray, Scalar | None]:
        address = np.arange(0, self._pitch, self._width, dtype=INDEX) + i * self._pitch + part
        return address, shift and shift * shift.code.constant(self._pitch, INDEX)


class StoredRows:
    """A square matrix whose rows are dealt out in turn."""

    def __init__(self, lanes: Subteam, n: int) -> None:
        self._lanes, self._n, self._rows = lanes, n, ceil_divide(n, lanes.lanes)
        self._width = CHUNK_BYTES // lanes.dtype.itemsize
        self._chunks = ceil_divide(n, self._width)  # Of a row.
        self.memory = Private(lanes, self._rows * self._chunks, self._width, lanes.dtype)

    def store(self, rows: Rows, when: Scalar, shift: Scalar | None = None) -> None:
        for i, row in enumerate(rows):
            for j, each in enumerate(row):
                chunk, part = divmod(j, self._width)
                self.memory.store(i * self._chunks + chunk, part, each, when, shift)

    def load(self, i: Index, j: Index, shift: Scalar | None = None) -> Scalar:
        nth, lane = divmod(i, self._lanes.lanes)
        return self.memory.load(nth * self._chunks + j // self._width, j % self._width, shift, lane)

    def own_row(self, nth: int, shift: Scalar | None = None) -> list[Scalar]:
        i = nth * self._lanes.lanes + self._lanes.lane
        return [self.load(i, j, shift) for j in range(self._n)]

    def change(self, change: Callable[[list[Scalar]], list[Scalar]]) -> None:
        """Changes each row, and needs registers for only one at a time."""
        team = self._lanes.team

        def step(nth: Scalar, _: Rows) -> Rows:
            shift = nth * team.code.constant(self._chunks, INDEX)
            self.store([change(self.own_row(0, shift))], team.always, shift)
            return []

        in_loop(team, self._rows, [], step)


class Exchange:
    """Among many lanes, takes fewer instructions than the subteam's methods of these names.

    The two are called in turns, so the barrier of each lets the other overwrite its entries.
    """

    def __init__(self, lanes: Subteam, own_terms: int, own_scalars: int) -> None:
        self._lanes, self._own_terms, chunk = lanes, own_terms, CHUNK_BYTES // lanes.dtype.itemsize
        # An odd number of chunks keeps the lanes in different banks.
        width = round_up(own_terms * lanes.lanes, 2 * chunk) + chunk
        self._terms, self._scalars = (
            Private(lanes, 1, x, lanes.dtype) for x in (width, own_scalars)
        )

    def totals_for_owners(self, terms: Rows) -> Rows:
        lanes, count = self._lanes, self._own_terms
        padding = [lanes.zero] * (count * lanes.lanes - len(terms))
        self._publish(self._terms, [each for (each,) in terms] + padding)
        places = [lanes.lane * count + nth for nth in range(count)]
        return [
            [_sum([self._terms.load(0, j, lane=x) for x in range(lanes.lanes)])] for j in places
        ]

    def from_owners(self, own: Sequence[Scalar], count: int) -> list[Scalar]:
        self._publish(self._scalars, own)
        return [self._scalars.load(0, j % len(own), lane=j // len(own)) for j in range(count)]

    def _publish(self, memory: Private, own: Sequence[Scalar]) -> None:
        for part, each in enumerate(own):
            memory.store(0, part, each, self._lanes.team.always)
        self._lanes.code.warp_barrier()


def _sum(terms: list[Scalar]) -> Scalar:
    half = len(terms) // 2
    return _sum(terms[:half]) + _sum(terms[half:]) if half else terms[0]
