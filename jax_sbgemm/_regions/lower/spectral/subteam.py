"""The lanes that run a decomposition, whose number depends only on the matrix's type.

Its sums then have one order in every kernel, so a matrix always gets the same vectors. The further
lanes of a larger team repeat the work, and store nothing.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jax_sbgemm._ir import dtypes
from jax_sbgemm._kernels.common.hardware import WARP
from jax_sbgemm._regions.lower.elementwise import apply, bitcast
from jax_sbgemm._regions.lower.splitting import over_lanes
from jax_sbgemm._regions.lower.team import Share, Team, Value, numbered
from jax_sbgemm._regions.scalar.code import INDEX, Scalar, TooLong, count_words

Rows = list[list[Scalar]]

# Words of a lane's matrices. A whole warp may take more, and spill some.
MOST_WORDS, MOST_WORDS_IN_A_WARP = 160, 290
# With no more columns a warp may spill any number, as cuSOLVER takes such tall matrices in turn.
_NARROW = 32
_SHRINKING = 2.0**-14


def fewest_lanes(
    elements: Callable[[int], int], dtype: np.dtype, columns: int, most: int = MOST_WORDS
) -> int:
    """`elements` counts a lane's, among so many lanes. Returns 0 if a warp cannot hold them."""
    words = {1 << x: elements(1 << x) * count_words(dtype) for x in range(WARP.bit_length())}
    otherwise = WARP * (words[WARP] <= MOST_WORDS_IN_A_WARP or columns <= _NARROW)
    return next((lanes for lanes in words if words[lanes] <= most), otherwise)


class Matrix(NamedTuple):
    value: Value
    places: np.ndarray  # The value's element at each row and column.

    @classmethod
    def all_of(cls, value: Value, rank: int = 2) -> list["Matrix"]:
        """With a rank of 1, each has a single row."""
        places = numbered(value.shape).reshape(-1, *(1, *value.shape[-rank:])[-2:])
        return [cls(value, each) for each in places]

    def transposed(self) -> "Matrix":
        return Matrix(self.value, self.places.T)

    def shift(self, columns: Scalar | None) -> Scalar | None:
        """Returns what so many further columns add to an address."""
        step = np.diff(self.value.buffer.address(self.places[0, :2])).sum()
        return columns and columns * columns.code.constant(step, INDEX)


class Scaling(NamedTuple):
    """A power of two after which squares neither overflow nor needlessly underflow."""

    factor: Scalar  # NaN if an entry is not finite.
    inverse: Scalar


class Step(NamedTuple):
    """Works on column `first + shift`, where `shift` counts so many `steps` at run time."""

    team: Team
    first: int
    steps: int
    shift: Scalar | None  # None without a loop.

    def is_before(self, numbers: np.ndarray) -> Scalar:
        """Compares its column's number with each lane's own."""
        distance = (numbers - self.first).astype(INDEX)
        if not self.shift or ((distance <= 0) | (distance >= self.steps)).all():
            return self.team.per_lane(distance > 0)
        return self.shift < self.team.per_lane(distance)

    def is_at(self, numbers: np.ndarray) -> Scalar:
        distance = (numbers - self.first).astype(INDEX)
        if not self.shift or ((distance < 0) | (distance >= self.steps)).all():
            return self.team.per_lane(distance == 0)
        return self.shift.equals(self.team.per_lane(distance))

    def number(self) -> Scalar:
        first = self.team.code.constant(self.first, INDEX)
        return first + self.shift if self.shift else first


class Subteam:
    """`lanes` share a column's rows. So many such sets `across` share the columns."""

    def __init__(self, team: Team, lanes: int, dtype: np.dtype, across: int = 1) -> None:
        if team.vector_registers:
            lanes = across = 1
        if team.lanes < lanes * across:
            raise TooLong
        self.team, self.lanes, self.across, self.code = team, lanes, across, team.code
        self.dtype, self.real = dtype, np.finfo(dtype).dtype
        self.zero, self.one = (team.code.constant(x, dtype) for x in (0, 1))
        self.lane = np.arange(team.lanes, dtype=INDEX) % lanes
        self.column_lane = np.arange(team.lanes, dtype=INDEX) // lanes % across
        self.first_row = Share(team.everywhere(0), self.lane == 0)
        # A smaller sum of squares has lost digits, and is nothing beside a scaled matrix.
        self.least_square = self.number(float(np.finfo(dtype).tiny / np.finfo(dtype).eps))

    def number(self, value: float) -> Scalar:
        return self.code.constant(value, self.real)

    def rows(self, count: int) -> list[Share]:
        return _in_turn(self.lane, self.lanes, count)

    def columns(self, count: int) -> list[Share]:
        return _in_turn(self.column_lane, self.across, count)

    def read(self, matrix: Matrix) -> Rows:
        """A lane that has no row or column left gets zeros."""

        def entry(i: Share, j: Share) -> Scalar:
            found = self.team.read(matrix.value, matrix.places[i.at, j.at])
            return self.team.per_lane(i.owned & j.owned).select(found, self.zero)

        m, n = matrix.places.shape
        return [[entry(i, j) for j in self.columns(n)] for i in self.rows(m)]

    def identity(self, m: int, n: int) -> Rows:
        def entry(i: Share, j: Share) -> Scalar:
            return self.team.per_lane((i.owned & j.owned & (i.at == j.at)).astype(self.dtype))

        return [[entry(i, j) for j in self.columns(n)] for i in self.rows(m)]

    def load(self, matrix: Matrix, i: np.ndarray, j: int, shift: Scalar | None = None) -> Scalar:
        """Reads column `j + shift`. Unless that is None, it does so anew each time."""
        value, at = matrix.value, matrix.places[i, j]
        if not shift:
            return self.team.read(value, at)
        return self.team.load(value.buffer, value.buffer.address(at), matrix.shift(shift))

    def write(
        self, matrix: Matrix, i: Share, j: int, entry: Scalar, shift: Scalar | None = None
    ) -> None:
        team = self.team
        when = team.per_lane(i.owned & (np.arange(team.lanes) < self.lanes))
        team.write(matrix.value, matrix.places[i.at, j], entry, when, matrix.shift(shift))

    def write_all(self, matrix: Matrix, rows: Rows, when: Scalar) -> None:
        """Undoes `read`. With a condition, it replaces what was stored with shifts."""
        team, (m, n) = self.team, matrix.places.shape
        is_first = np.arange(team.lanes) < self.lanes * self.across
        shift = None if when is team.always else self.code.constant(0, INDEX)
        for i, row in zip(self.rows(m), rows, strict=False):
            for j, entry in zip(self.columns(n), row, strict=True):
                is_own = team.per_lane(i.owned & j.owned & is_first)
                team.write(matrix.value, matrix.places[i.at, j.at], entry, is_own & when, shift)

    def take(self, own: Scalar, lane: int | np.ndarray | Scalar) -> Scalar:
        """Returns what that lane has. Its number counts modulo the lanes."""
        if self.lanes == 1:
            return own
        if not isinstance(lane, Scalar):
            lane = self.team.per_lane(np.full_like(self.lane, lane))
        return self.code.shuffle(own, self.lanes, lane)

    def column_of_all(self, rows: Rows, step: Step) -> list[Scalar]:
        """Gives all lanes their rows of the step's column. `rows` start at its loop's first."""
        first, last = (x // self.across for x in (step.first, step.first + step.steps - 1))
        entries = column(rows, 0)
        for j in range(first + 1, last + 1):
            is_earlier = step.is_before(self.team.everywhere(j * self.across))
            entries = [*map(is_earlier.select, entries, column(rows, j - first))]
        if self.across == 1:
            return entries
        source = self.team.per_lane(self.lane + step.first % self.across * self.lanes)
        if step.shift:
            source += step.shift * self.code.constant(self.lanes, INDEX)
        return [self.code.shuffle(x, self.lanes * self.across, source) for x in entries]

    def total(self, own: Scalar) -> Scalar:
        return over_lanes(self.team, self.lanes, own, Scalar.__add__)

    def totals_for_owners(self, terms: Rows) -> Rows:
        """Takes a lane's terms for all things, and returns the sums for its own, neighbouring ones.

        The lanes add them up in rounds. In each, a lane passes on half of what it has left.
        """
        zeros = [self.code.constant(0, x.dtype) for each in terms[:1] for x in each]
        terms = terms + [zeros] * (-len(terms) % self.lanes)
        for bit in reversed(range(self.lanes.bit_length() - 1)):
            is_upper, partner = self.team.per_lane(self.lane >> bit & 1 == 1), self.lane ^ 1 << bit
            terms = [
                [
                    is_upper.select(y, x) + self.take(is_upper.select(x, y), partner)
                    for x, y in zip(lower, upper, strict=True)
                ]
                for lower, upper in zip(terms, terms[len(terms) // 2 :], strict=False)
            ]
        return terms

    def from_owners(self, own: Sequence[Scalar], count: int) -> list[Scalar]:
        """Gives every lane the first so many of all lanes' scalars."""
        places = (divmod(j, len(own)) for j in range(count))
        return [self.take(own[nth], lane) for lane, nth in places]

    def dealt_totals(self, terms: list[Scalar]) -> list[Scalar]:
        """Like `totals_for_owners`, for things that are dealt out in turn."""
        terms = terms + [self.code.constant(0, terms[0].dtype)] * (-len(terms) % self.lanes)
        by_owner = [[x] for lane in range(self.lanes) for x in terms[lane :: self.lanes]]
        return column(self.totals_for_owners(by_owner), 0)

    def from_dealt(self, own: Sequence[Scalar], numbers: range) -> list[Scalar]:
        """Gives every lane these of the scalars that are dealt out in turn."""
        return [self.take(own[j // self.lanes], j % self.lanes) for j in numbers]

    def pick(self, scalars: Sequence[Scalar], share: Share) -> Scalar:
        """Returns a lane's own of those that all lanes have."""
        own = scalars[share.at[0]]
        for nth in np.unique(share.at)[1:]:
            own = self.team.per_lane(share.at == nth).select(scalars[nth], own)
        return own

    def own_columns(self, rows: Rows) -> Rows:
        """Trades a lane's rows of a square for its columns. Each round swaps one bit of the two."""
        n, zero = len(rows[0]), self.code.constant(0, rows[0][0].dtype)
        rows = [row + [zero] * (-n % self.lanes) for row in rows]
        for bit in (1 << x for x in range(self.lanes.bit_length() - 1)):
            is_upper = self.team.per_lane(self.lane & bit != 0)
            for row in rows:
                for j in (j for j in range(len(row)) if not j & bit):
                    x, y = row[j], row[j + bit]
                    taken = self.take(is_upper.select(x, y), self.lane ^ bit)
                    row[j], row[j + bit] = is_upper.select(taken, x), is_upper.select(y, taken)
        firsts = range(0, n, self.lanes)
        return [[rows[i // self.lanes][j + i % self.lanes] for i in range(n)] for j in firsts]

    def any(self, condition: Scalar) -> Scalar:
        return over_lanes(self.team, self.lanes, condition, Scalar.__or__)

    def size(self, entries: Iterable[Scalar]) -> Scalar:
        """Adds up one lane's absolute values, in a unit that keeps the sum finite."""
        total = self.number(0)
        for part in (x for each in entries if each.constant != 0 for x in parts(each)):
            total = total.plus_product(abs(part), self.number(_SHRINKING))
        return total

    def scaling(self, size: Scalar, spare_bits: int = 0) -> Scaling:
        """Brings the sum of all lanes' sizes near the root of the largest number."""
        limits, total, bits = (
            np.finfo(self.real),
            self.total(size),
            np.dtype(f"u{self.real.itemsize}"),
        )
        wanted = 2.0 ** (limits.maxexp // 2 - 9 - spare_bits) * _SHRINKING
        least = self.number(2 * wanted * float(limits.tiny))
        exponent = bitcast((total > least).select(total, least), bits)
        exponent = apply("and", bits, exponent, bitcast(self.number(math.inf), bits))
        inverse = bitcast(exponent, self.real) * self.number(1 / wanted)
        # A power of two's reciprocal has the negated exponent.
        twice_one = self.code.constant(2 * int(self.real.type(1).view(bits)), bits)
        factor = bitcast(twice_one - bitcast(inverse, bits), self.real)
        return Scaling(factor + (total - total), inverse)

    def dot(self, xs: Sequence[Scalar], ys: Sequence[Scalar]) -> Scalar:
        """Returns one lane's part of x^H y."""
        pairs = [(x.conjugated(), y) for x, y in zip(xs, ys, strict=True) if y.constant != 0]
        total = times(*pairs[0]) if pairs else self.zero
        for x, y in pairs[1:]:
            total = total.plus_product(x, y)
        return total

    def squares(self, entries: Iterable[Scalar], total: Scalar | None = None) -> Scalar:
        """Adds up one lane's squared absolute values."""
        for part in (x for each in entries for x in parts(each)):
            total = total.plus_product(part, part) if total else part * part
        return total or self.number(0)


def _in_turn(lane: np.ndarray, lanes: int, count: int) -> list[Share]:
    dealt = (lane + first for first in range(0, count, lanes))
    return [Share(np.minimum(each, count - 1), each < count) for each in dealt]


def larger(x: Scalar, y: Scalar) -> Scalar:
    """It is quicker than a maximum that heeds NaN and the sign of a zero."""
    return (y > x).select(y, x)


def times(x: Scalar, y: Scalar) -> Scalar:
    """With FMAs, a complex product takes four instructions, for six."""
    return x.code.constant(0, x.dtype).plus_product(x, y) if dtypes.is_complex(y.dtype) else x * y


def parts(entry: Scalar) -> list[Scalar]:
    """Returns the real part, and the imaginary if it has one."""
    if not dtypes.is_complex(entry.dtype):
        return [entry]
    return [apply(name, np.finfo(entry.dtype).dtype, entry) for name in ("real", "imag")]


def column(rows: Rows, j: int) -> list[Scalar]:
    return [row[j] for row in rows]


def transposed(rows: Iterable[Sequence[Scalar]]) -> Rows:
    return [[*each] for each in zip(*rows, strict=True)]


def mirrored(rows: Rows) -> Rows:
    """Remakes a square from its upper triangle, so that nothing need compute or keep the other."""
    return [[*(x[i].conjugated() for x in rows[:i]), *row[i:]] for i, row in enumerate(rows)]


def in_loop(
    team: Team,
    count: int | Scalar,
    rows: Rows,
    step: Callable[[Scalar, Rows], Rows],
    mean: float = 1,
) -> Rows:
    """Runs a loop that carries lists of scalars."""

    def parted(flat: Sequence[Scalar]) -> Rows:
        rest = iter(flat)
        return [[next(rest) for _ in row] for row in rows]

    def body(counter: Scalar, flat: list[Scalar]) -> list[Scalar]:
        return [each for row in step(counter, parted(flat)) for each in row]

    return parted(team.loop(count, [each for row in rows for each in row], body, mean))
