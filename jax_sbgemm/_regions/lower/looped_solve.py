"""Forward substitution in loops, for a CPU. A few right-hand sides of a row are in registers."""

import functools
from collections.abc import Sequence

from jax_sbgemm._ir import ceil_divide, dtypes
from jax_sbgemm._regions.lower import shifted
from jax_sbgemm._regions.lower.division import Divisor
from jax_sbgemm._regions.lower.team import Team, Value
from jax_sbgemm._regions.scalar.code import Scalar

_MOST_WORDS = 12  # AVX2 has four more registers.


def solve(team: Team, a: Value, b: Value, conjugate: bool, has_diagonal: bool) -> Value:
    """Takes stacks of lower triangles and of right-hand sides."""
    count, n, sides = b.shape
    a, b, x = shifted.evenly_spaced(team, a), shifted.evenly_spaced(team, b), team.allocate(b.type)
    width = ceil_divide(sides, ceil_divide(sides, _MOST_WORDS // dtypes.count_parts(b.dtype)))

    def rows(
        matrices: Sequence[shifted.Matrix], columns: range, across: Scalar | None, _: object
    ) -> list[Scalar]:
        a, b, x = matrices

        def entry(i: Scalar, k: Scalar) -> Scalar:
            return a.load(i, k, range(1))[0].conjugated(conjugate)

        def eliminated(i: Scalar, k: Scalar, row: list[Scalar]) -> list[Scalar]:
            factor, pairs = entry(i, k), zip(row, x.load(k, across, columns), strict=True)
            return [own.minus_product(factor, solved) for own, solved in pairs]

        def row(i: Scalar, _: object) -> list[Scalar]:
            divisor = Divisor.of(entry(i, i)) if has_diagonal else None
            own = b.load(i, across, columns)
            own = team.loop(i, own, functools.partial(eliminated, i), mean=(n - 1) / 2)
            return x.store(i, across, columns, [*map(divisor.divide, own)] if divisor else own)

        return team.loop(n, [], row)

    def one(own: range, of_stack: Scalar | None, _: object) -> list[Scalar]:
        matrices = [shifted.Matrix(team, each, own[0], of_stack) for each in (a, b, x)]
        return shifted.in_blocks(team, sides, width, functools.partial(rows, matrices), [])

    shifted.in_blocks(team, count, 1, one, [])
    return x
