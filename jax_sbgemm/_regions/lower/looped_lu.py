"""LU in loops, for a CPU. Each problem of a vector has its own pivots, so selects trade rows."""

import functools

import numpy as np

from jax_sbgemm._ir import dtypes
from jax_sbgemm._regions.lower import shifted
from jax_sbgemm._regions.lower.pivots import find_pivot, multiplier
from jax_sbgemm._regions.lower.team import Team, Value, constant
from jax_sbgemm._regions.scalar.code import INDEX, Body, Scalar

# Of a row, that a loop keeps in registers.
_WORDS_TO_TRADE, _WORDS_TO_UPDATE = 6, 4


def factor(team: Team, a: Value) -> list[Value]:
    """Returns the factors, the pivots and the permutation. A matrix has at least two rows."""
    (*stack, m, n), width = a.shape, _WORDS_TO_UPDATE // dtypes.count_parts(a.dtype)
    a = a.moved(lambda table: table.reshape(-1, m, n))
    count, padding = a.shape[0], [(0, 0), (0, 0), (0, width - 1)]

    def numbers(length: int) -> Value:
        return constant(np.tile(np.arange(length, dtype=INDEX)[:, None], (count, 1, 1)))

    # An update runs past the end of a row, so that all its steps are equally wide.
    padded = a.moved(lambda table: np.pad(table, padding, mode="edge"))
    factors, pivots, origins = map(team.variable, (padded, numbers(min(m, n)), numbers(m)))

    def one(own: range, of_stack: Scalar | None, _: object) -> list[Scalar]:
        matrices = (shifted.Matrix(team, x, own[0], of_stack) for x in (factors, pivots, origins))
        team.loop(min(n, m - 1), [], _Elimination(team, *matrices, width=width).step)
        return []

    shifted.in_blocks(team, count, 1, one, [])
    vectors = (x.moved(lambda table: table.reshape(*stack, -1)) for x in (pivots, origins))
    return [factors.moved(lambda table: table[..., :n].reshape(*stack, m, n)), *vectors]


class _Elimination:
    def __init__(self, team: Team, *matrices: shifted.Matrix, width: int) -> None:
        self._team, (self._a, self._pivots, self._origins), self._width = team, matrices, width
        self._m, self._n = self._a.shape[0], self._a.shape[1] - width + 1

    def step(self, j: Scalar, _: object) -> list[Scalar]:
        team, a = self._team, self._a
        chosen = self._find_pivot(j)
        self._pivots.store(j, None, range(1), [chosen])

        def trade(*_: object) -> list[Scalar]:
            size = _WORDS_TO_TRADE // dtypes.count_parts(a.dtype)
            shifted.in_blocks(team, self._n, size, functools.partial(self._trade, a, j, chosen), [])
            return self._trade(self._origins, j, chosen, range(1), None, [])

        team.loop(team.code.any_in_block(chosen > j), [], trade)
        (pivot,) = a.load(j, j, range(1))

        def divide(i: Scalar, _: object) -> list[Scalar]:
            return a.store(i, j, range(1), [multiplier(x, pivot) for x in a.load(i, j, range(1))])

        self._below(j, [], divide)
        blocks = (self._n - np.arange(self._n, dtype=INDEX) + self._width - 2) // self._width
        update = functools.partial(self._update, j)
        # The first steps, which have the most blocks, also have the most rows.
        return team.loop(team.code.look_up(blocks, j), [], update, mean=2 / 3 * blocks[0])

    def _find_pivot(self, j: Scalar) -> Scalar:
        def better(i: Scalar, carried: list[Scalar]) -> list[Scalar]:
            (best, chosen), (entry,) = carried, self._a.load(i, j, range(1))
            chosen = find_pivot(self._team, [best, entry], [chosen, i], chosen, self._m)
            return [chosen.equals(i).select(entry, best), chosen]

        return self._below(j, [*self._a.load(j, j, range(1)), j], better)[1]

    def _trade(
        self,
        matrix: shifted.Matrix,
        j: Scalar,
        chosen: Scalar,
        columns: range,
        across: Scalar | None,
        _: object,
    ) -> list[Scalar]:
        def with_row(i: Scalar, found: list[Scalar]) -> list[Scalar]:
            row, select = matrix.load(i, across, columns), chosen.equals(i).select
            matrix.store(i, across, columns, [*map(select, found, row)])
            return [*map(select, row, found)]

        found = self._below(j, matrix.load(j, across, columns), with_row)
        return matrix.store(j, across, columns, found)

    def _update(self, j: Scalar, block: Scalar, _: object) -> list[Scalar]:
        a, columns = self._a, range(1, 1 + self._width)
        across = j + block * self._team.code.constant(self._width, INDEX)
        above = a.load(j, across, columns)

        def row(i: Scalar, _: object) -> list[Scalar]:
            (factor,) = a.load(i, j, range(1))
            pairs = zip(a.load(i, across, columns), above, strict=True)
            return a.store(i, across, columns, [x.minus_product(factor, y) for x, y in pairs])

        return self._below(j, [], row)

    def _below(self, j: Scalar, initial: list[Scalar], body: Body) -> list[Scalar]:
        """Loops over the rows below j."""
        first = j + self._team.code.constant(1, INDEX)
        count = self._team.code.constant(self._m, INDEX) - first
        mean = self._m - (1 + min(self._n, self._m - 1)) / 2
        return self._team.loop(count, initial, lambda nth, x: body(first + nth, x), mean)
