"""Shared memory that one lane has to itself, with no barriers, and eigenvectors that wait in it."""

from collections.abc import Callable

import numpy as np

from jax_sbgemm._ir import ArrayType, ceil_divide
from jax_sbgemm._regions.ir import CHUNK_BYTES
from jax_sbgemm._regions.lower.spectral.subteam import MOST_WORDS, Rows, Subteam, in_loop
from jax_sbgemm._regions.lower.team import Store, Team
from jax_sbgemm._regions.scalar.code import INDEX, Scalar, count_words

Change = Callable[[list[Scalar]], list[Scalar]]


class Private:
    """Holds `count` entries of `width` elements. The lanes' entries are interleaved."""

    def __init__(self, team: Team, count: int, width: int, dtype: np.dtype) -> None:
        self._team, self._width, self._pitch = team, width, width * team.lanes
        self._buffer = team.allocate(ArrayType((count * self._pitch,), dtype)).buffer

    def load(self, i: int, part: int, shift: Scalar | None = None) -> Scalar:
        """`shift` is added to `i` at run time."""
        return self._team.load(self._buffer, *self._place(i, part, shift))

    def store(
        self, i: int, part: int, x: Scalar, when: Scalar, shift: Scalar | None = None
    ) -> None:
        address, shift = self._place(i, part, shift)
        self._team.overwrite(Store(self._buffer, address, x, when, shift), when)

    def _place(self, i: int, part: int, shift: Scalar | None) -> tuple[np.ndarray, Scalar | None]:
        address = np.arange(part, self._pitch, self._width, dtype=INDEX) + i * self._pitch
        return address, shift and shift * shift.code.constant(self._pitch, INDEX)


class Vectors:
    """A lane's rows of V, which starts as the identity. Loops carry them in registers."""

    def __init__(self, lanes: Subteam, n: int) -> None:
        self.first_carried = lanes.identity(n, n)

    def changed(self, carried: Rows, change: Change, first: int) -> Rows:
        """Changes each row, from column `first` on."""
        return [*map(change, carried)]

    def changed_in_turn(self, carried: Rows, change: Change) -> Rows:
        """Changes whole rows, and needs registers for only one at a time."""
        return self.changed(carried, change, 0)

    def in_registers(self, carried: Rows) -> Rows:
        return carried


class _StoredVectors(Vectors):
    """They wait in shared memory, so loops carry nothing."""

    def __init__(self, lanes: Subteam, n: int) -> None:
        self._team, self._n, self._rows = lanes.team, n, ceil_divide(n, lanes.lanes)
        self._width = CHUNK_BYTES // lanes.dtype.itemsize
        self._chunks = ceil_divide(n, self._width)  # Of a row.
        self._memory = Private(lanes.team, self._rows * self._chunks, self._width, lanes.dtype)
        self.first_carried = []
        for i, row in enumerate(lanes.identity(n, n)):
            self._store(i, 0, row)

    def changed(self, carried: Rows, change: Change, first: int) -> Rows:
        start = first - first % self._width  # Whole chunks take the fewest accesses.
        for i in range(self._rows):
            row = self._load(i, start)
            self._store(i, start, row[: first - start] + change(row[first - start :]))
        return []

    def changed_in_turn(self, carried: Rows, change: Change) -> Rows:
        def step(i: Scalar, _: Rows) -> Rows:
            shift = i * i.code.constant(self._chunks, INDEX)
            self._store(0, 0, change(self._load(0, 0, shift)), shift)
            return []

        return in_loop(self._team, self._rows, [], step)

    def in_registers(self, carried: Rows) -> Rows:
        return [self._load(i, 0) for i in range(self._rows)]

    def _load(self, i: int, start: int, shift: Scalar | None = None) -> list[Scalar]:
        return [self._memory.load(*self._place(i, j), shift) for j in range(start, self._n)]

    def _store(self, i: int, start: int, row: list[Scalar], shift: Scalar | None = None) -> None:
        for j, each in enumerate(row, start):
            self._memory.store(*self._place(i, j), each, self._team.always, shift)

    def _place(self, i: int, j: int) -> tuple[int, int]:
        return i * self._chunks + j // self._width, j % self._width


def new_vectors(lanes: Subteam, n: int) -> Vectors:
    """They stay in registers if those hold the matrix too."""
    words = 2 * ceil_divide(n, lanes.lanes) * n * count_words(lanes.dtype)
    return Vectors(lanes, n) if words <= MOST_WORDS else _StoredVectors(lanes, n)
