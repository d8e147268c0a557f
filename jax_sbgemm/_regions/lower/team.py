"""The lanes that work on one problem, and the values that they read and write.

All lanes run the same code, each on elements of its own. So an index, `at`, is an array that has
each lane's element number, and it is known when compiling. A team of one lane is a thread. If it
has the registers, it keeps all that it stores, so that its values never leave them.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jax_sbgemm._ir import ArrayType, ceil_divide, dtypes, round_up
from jax_sbgemm._kernels.common.hardware import LINE_BYTES
from jax_sbgemm._regions.ir import CHUNK_BYTES
from jax_sbgemm._regions.scalar.code import (
    BOOL,
    INDEX,
    Address,
    Body,
    Buffer,
    Code,
    Scalar,
    TooLong,
    count_words,
)
from jax_sbgemm._regions.scalar.lanes import per_lane, per_step
from jax_sbgemm._regions.scalar.opcodes import Opcode

SHORTEST_LOOPED_SIDE = 12  # Of a matrix that compact code factors in loops.
_KEPT_IN_A_WHILE = 128
_FEWEST_STEPS, _FEWEST_TERMS = 3, 32  # Of a loop over elements, and of all its steps.
_MOST_UNROLLED_FMAS = 500  # Of a CPU's factorization or solve. Straight code has thrice that.


class Store(NamedTuple):
    buffer: Buffer
    address: np.ndarray
    scalar: Scalar
    when: Scalar
    shift: Scalar | None = None


@dataclass(eq=False)
class Value:
    """One problem's array. Element `i` is element `table[i]` of its source."""

    source: Buffer | np.ndarray | Callable[[np.ndarray], Scalar]  # An array is a flat constant.
    table: np.ndarray
    dtype: np.dtype
    is_cheap: bool = True  # Whether reading an element again costs no more than a load.
    # If it is an array with one window replaced: that array, and the stores that do so to a copy.
    update: "tuple[Value, Callable[[Value], list[Store]]] | None" = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.table.shape

    @property
    def type(self) -> ArrayType:
        return ArrayType(self.shape, self.dtype)

    @property
    def known(self) -> np.ndarray | None:
        """Its elements, if it is a constant."""
        return np.asarray(self.source[self.table]) if isinstance(self.source, np.ndarray) else None

    @property
    def buffer(self) -> Buffer:
        assert isinstance(self.source, Buffer)
        return self.source

    def moved(self, move: Callable[[np.ndarray], np.ndarray]) -> "Value":
        return Value(
            self.source, np.asarray(move(self.table), order="C"), self.dtype, self.is_cheap
        )

    def placed(self, places: np.ndarray, shape: Sequence[int]) -> "Value":
        """Returns the value of that shape whose elements at `places` are these."""
        return self.moved(lambda table: table.ravel()[np.argsort(places.ravel())].reshape(shape))


def numbered(shape: Sequence[int]) -> np.ndarray:
    return np.arange(math.prod(shape), dtype=INDEX).reshape(shape)


def constant(array: np.ndarray) -> Value:
    return Value(np.ravel(array), numbered(np.shape(array)), array.dtype)


def computed(
    result: ArrayType, element: Callable[[np.ndarray], Scalar], is_cheap: bool = False
) -> Value:
    """Returns a value whose elements are worked out where they are read."""
    return Value(element, numbered(result.shape), result.dtype, is_cheap)


def fills_buffer(value: Value) -> bool:
    buffer = value.source
    return isinstance(buffer, Buffer) and np.array_equal(
        value.table.ravel(), numbered([buffer.count])
    )


class Share(NamedTuple):
    """One element for each lane. A lane that has none left repeats another's, and owns nothing."""

    at: np.ndarray
    owned: np.ndarray

    def of_lanes(self, lanes: np.ndarray) -> "Share":
        """Each lane gets what the one that it names had."""
        return Share(self.at[lanes], self.owned[lanes])


Tile = tuple[list[Share], list[Scalar]]


class Style(NamedTuple):
    most_kept: float  # In words: a lane need not load again what it has stored that lately.
    is_compact: bool  # Whether solves run in loops, which shortens the code but adds work.
    most_padding: float  # For the f64 tensor cores: whole tiles' terms, over those that count.
    prefetches: bool = False  # Whether a scan fetches its next slices during a step.
    # A CPU's. There a team of one lane has a vector of problems, and a larger team is a vector.
    vector_registers: int = 0
    dots_bytes: bool = False  # Whether products take four lanes for a sum, and DOT_OF_BYTES.
    is_looped: bool = False  # Whether a CPU's one lane takes a large value's elements in a loop.


class Team:
    def __init__(self, lanes: int, style: Style, has_while: bool = False) -> None:
        self.lanes, self.has_while, self.code = lanes, has_while, Code(not style.vector_registers)
        self._most_kept, self.is_compact, self.most_padding, self.prefetches = style[:4]
        self.vector_registers, self.dots_bytes = style.vector_registers, style.dots_bytes
        self.is_looped = style.is_looped
        self.is_vector = lanes > 1 and bool(style.vector_registers)
        if has_while:  # Its state fills shared memory, so the few warps have registers to spare.
            self._most_kept = max(self._most_kept, _KEPT_IN_A_WHILE)
        self.has_rows_in_quads = False  # Whether the tensor cores have laid out a value.
        self.keeps_all = math.isinf(style.most_kept)
        self.always = self.code.constant(True, BOOL)
        self._buffers = 0
        self._counter: Scalar | None = None  # Of the loop in `fill`.
        self._per_lane: dict[tuple[np.dtype, bytes], Scalar] = {}
        self._cached: dict[tuple[int, bytes], Scalar] = {}
        self._sources: list[object] = []  # Kept, so that no other takes their ids.
        self._kept: list[dict[tuple[int, bytes], Scalar]] = []
        self._are_shifted: dict[Buffer, bool] = {}
        self._shares: dict[tuple[int, int], list[Share]] = {}

    def everywhere(self, number: int) -> np.ndarray:
        """Returns the index of one element that all lanes read."""
        return np.full(self.lanes, number, INDEX)

    def read(self, value: Value, at: np.ndarray) -> Scalar:
        source, at = value.source, value.table.take(at)
        key = id(source), at.tobytes()
        if (scalar := self._cached.get(key)) is None:
            if isinstance(source, Buffer):
                scalar = self.load(source, source.address(at))
            elif isinstance(source, np.ndarray):
                scalar = self.per_lane(source[at])
            else:
                scalar = source(at)
            self._cached[key] = scalar
            self._sources.append(source)
        return scalar

    def load(self, buffer: Buffer, address: np.ndarray, shift: Scalar | None = None) -> Scalar:
        """`shift` is added to the address at run time."""
        return self.code.load(buffer, self._address(buffer, address, shift))

    def write(
        self,
        value: Value,
        at: np.ndarray,
        scalar: Scalar,
        when: Scalar,
        shift: Scalar | None = None,
    ) -> None:
        """Writes to a value from `allocate`. Other lanes see it after the next barrier."""
        buffer = value.buffer
        if self.keeps_all:
            was_shifted = self._are_shifted.setdefault(buffer, bool(shift))
            assert was_shifted == bool(shift), "a shifted store may outdate a kept one"
        if self.keeps_all and not shift:
            # Of several that may write an element, the first needs no condition.
            key = id(buffer), at.tobytes()
            scalar = self._cached[key] = when.select(scalar, self._cached.get(key, scalar))
            when = self.always
        self.code.store(buffer, self._address(buffer, buffer.address(at), shift), scalar, when)

    def overwrite(self, store: Store, when: Scalar) -> None:
        """Writes to a loop's carry. No lane keeps what it wrote, as the next step reads it."""
        address = self._address(store.buffer, store.address, store.shift)
        self.code.store(store.buffer, address, store.scalar, store.when & when)

    def forget(self, buffer: Buffer) -> None:
        """Drops what the lanes have of a buffer that is about to be overwritten."""
        self._cached, *self._kept = (
            {key: x for key, x in each.items() if key[0] != id(buffer)}
            for each in (self._cached, *self._kept)
        )

    def barrier(self) -> None:
        """A team frees its registers of what it has read, and keeps only what it stored last."""
        self.code.barrier()
        if not self.keeps_all:
            self._cached = {key: x for value in self._kept for key, x in value.items()}

    def loop(
        self, count: int | Scalar | None, initial: Sequence[Scalar], body: Body, mean: float = 1
    ) -> list[Scalar]:
        outside = dict(self._per_lane), dict(self._cached), list(self._kept)
        final = self.code.loop(count, initial, body, mean)
        self._per_lane, self._cached, self._kept = outside
        return final

    def allocate(self, result: ArrayType, is_shared: bool = False) -> Value:
        """Rows get a further chunk where neighbouring lanes' rows would meet in a bank."""
        size, item = math.prod(result.shape), result.dtype.itemsize
        row = _columns(result.shape) if self.lanes > 1 and not self.is_vector else size
        meet = (
            row * item % (2 * CHUNK_BYTES) == 0 and min(self.lanes * row, size) * item > LINE_BYTES
        )
        pitch = row + CHUNK_BYTES // item * (meet and row < size)
        size = size // row * pitch
        buffer = Buffer(self._buffers, result.dtype, row, pitch, size, size * (not is_shared))
        self._buffers += 1
        self._sources.append(buffer)
        return Value(buffer, numbered(result.shape), result.dtype)

    def vector(self, count: int, dtype: np.dtype) -> Value:
        """Allocates whole chunks, so that each team's vector starts on one."""
        return self.allocate(ArrayType((round_up(count, CHUNK_BYTES // dtype.itemsize),), dtype))

    def stored(self, result: ArrayType, shares: list[Share], scalars: Sequence[Scalar]) -> Value:
        """Stores what the lanes have computed. It may take the place of what they have read."""
        value, pairs = self.allocate(result), [*zip(shares, scalars, strict=True)]
        self.barrier()
        for share, scalar in pairs:
            self.write(value, share.at, scalar, self.per_lane(share.owned))
        if not self.keeps_all:
            self._kept.append({(id(value.source), share.at.tobytes()): x for share, x in pairs})
        while (
            sum(count_words(x.dtype) for each in self._kept[:-1] for x in each.values())
            > self._most_kept
        ):
            del self._kept[0]
        self.barrier()
        self._shares[value.table.size, _columns(result.shape)] = shares
        return value

    def stored_in_turn(self, result: ArrayType, tiles: Iterable[Tile]) -> Value:
        """Stores each tile before the next is worked out, which then has all the registers."""
        value, all_shares = self.allocate(result), []
        value.buffer.has_repeats = True
        for shares, scalars in tiles:
            for share, scalar in zip(shares, scalars, strict=True):
                self.write(value, share.at, scalar, self.per_lane(share.owned))
            all_shares += shares
            self.barrier()
        self._shares[value.table.size, _columns(result.shape)] = all_shares
        return value

    def gathered(self, result: ArrayType, shares: list[Share], scalars: Sequence[Scalar]) -> Value:
        """Like `stored`, for shares from `share_out`. A lone element is in every lane already.

        It stays there in a while loop, whose control is mostly such scalars.
        """
        if self.has_while and math.prod(result.shape) == 1:
            return computed(result, lambda _: scalars[0], is_cheap=True)
        return self.stored(result, shares, scalars)

    def shares_like(self, value: Value) -> list[Share]:
        """Distributes it like the last value of its shape that was stored."""
        shares = self._shares.get((value.table.size, _columns(value.shape)))
        return shares or self.share_out(value.type)

    def loops_over(self, count: int, terms: int = 1) -> bool:
        """Says whether it takes so many elements in a loop, if each has so many terms."""
        return self.is_looped and count >= _FEWEST_STEPS and count * terms >= _FEWEST_TERMS

    def eliminates_in_loops(self, terms: float, dtype: np.dtype) -> bool:
        """Says whether a CPU's lane takes a factorization or a solve of so many terms in loops."""
        most = _MOST_UNROLLED_FMAS * (1 if self.is_looped else 3)
        is_long = terms * dtypes.count_parts(dtype) ** 2 > most
        return is_long and bool(self.vector_registers) and not self.is_vector

    def fill(self, target: Value, element: Callable[[np.ndarray], Scalar]) -> Value:
        """Writes it in a loop. The steps stand in for lanes, so `at` has an entry for each."""
        assert not self._counter, "an index would be the outer loop's"

        def step(counter: Scalar, _: object) -> list[Scalar]:
            self._counter, at = counter, numbered([target.table.size])
            self.write(target, target.table.ravel(), element(at), self.always)
            self._counter = None
            return []

        self.loop(target.table.size, [], step)
        return target

    def copy(self, value: Value, target: Value) -> None:
        """Copies it to a part of a buffer. The team has one lane."""
        if self.loops_over(value.table.size):
            self.fill(target, lambda at: self.read(value, at))
        else:
            for at, to in enumerate(target.table.flat):
                scalar = self.read(value, self.everywhere(at))
                self.write(target, self.everywhere(to), scalar, self.always)

    def variable(self, value: Value) -> Value:
        """Copies it to a buffer that may be overwritten."""
        self.forget((copy := self.copied(value)).buffer)
        return copy

    def copied(self, value: Value) -> Value:
        """Copies it to a new buffer."""
        if self.loops_over(value.table.size):
            return self.fill(self.allocate(value.type), lambda at: self.read(value, at))
        shares = self.shares_like(value)
        return self.stored(value.type, shares, [self.read(value, each.at) for each in shares])

    def evaluated(self, value: Value) -> Value:
        """Works out its elements here, once."""
        if value.table.size > 1 or not self.has_while:
            return self.copied(value)
        return self.gathered(value.type, [], [self.read(value, self.everywhere(0))])

    def materialized(self, value: Value) -> Value:
        """Stores a value that will be read more than once, unless reading it again is cheap."""
        is_kept = self.keeps_all and not self.is_looped
        return value if value.is_cheap or is_kept else self.evaluated(value)

    def per_lane(self, values: np.ndarray) -> Scalar:
        key = values.dtype, values.tobytes()
        if key not in self._per_lane:
            if self._counter and len(values) > 1:
                self._per_lane[key] = per_step(self._counter, values)
            else:
                self._per_lane[key] = per_lane(self.code, values)
        return self._per_lane[key]

    def share_out(self, result: ArrayType, is_product: bool = False) -> list[Share]:
        """Gives each lane a tile. A product wants it square, so as to load less of its factors."""
        columns = _columns(result.shape)
        rows = math.prod(result.shape) // columns
        if self.is_vector:
            return [x for each in self.runs(result, is_product) for x in each]

        def work(row_lanes: int) -> float:
            tile = ceil_divide(rows, row_lanes), ceil_divide(columns, self.lanes // row_lanes)
            return math.prod(tile) + 0.75 * is_product * sum(tile)

        row_lanes = min((self.lanes >> shift for shift in range(self.lanes.bit_length())), key=work)
        # A wide load is twice as fast if lanes that differ in bit 0, or in bit 1, share addresses.
        # So bit 1 trades places with the lowest bit of the rows, and each factor gets one of them.
        lane, row_bit = np.arange(self.lanes), self.lanes // row_lanes
        if 2 < row_bit < self.lanes:
            lane ^= (lane // 2 + lane // row_bit) % 2 * (2 + row_bit)
        return [
            Share(i.at * columns + j.at, i.owned & j.owned).of_lanes(lane)
            for i in self.rows(rows, row_lanes)
            for j in self.columns(columns, self.lanes // row_lanes, result.dtype)
        ]

    def rows(self, count: int, lanes: int) -> list[Share]:
        """Dealt out in turn to so many lanes, by the high bits of their numbers."""
        own = np.arange(self.lanes, dtype=INDEX) // (self.lanes // lanes)
        rows = (own + first for first in range(0, count, lanes))
        return [Share(np.minimum(each, count - 1), each < count) for each in rows]

    def columns(self, count: int, lanes: int, dtype: np.dtype) -> list[Share]:
        """Dealt out a chunk at a time to so many lanes, by the low bits of their numbers."""
        own, tile = np.arange(self.lanes, dtype=INDEX) % lanes, ceil_divide(count, lanes)
        width = math.gcd(tile, CHUNK_BYTES // dtype.itemsize)
        columns = ((nth // width * lanes + own) * width + nth % width for nth in range(tile))
        return [Share(np.where(j < count, j, j % width), j < count) for j in columns]

    def runs(self, result: ArrayType, keeps_rows: bool) -> list[list[Share]]:
        """Cuts it into vectors: for each some whole rows, or for each row its parts.

        A row's last part overlaps the one before, so that it too lies in one piece.
        """
        size, lane = math.prod(result.shape), np.arange(self.lanes, dtype=INDEX)
        row = _columns(result.shape) if keeps_rows else size
        block = max(self.lanes // row, 1) * row

        def run(start: int, first: int, end: int) -> Share:
            at = max(min(first, end - self.lanes), start) + lane
            return Share(np.minimum(at, end - 1), (first <= at) & (at < end))

        blocks = ((start, min(start + block, size)) for start in range(0, size, block))
        return [[run(x, first, end) for first in range(x, end, self.lanes)] for x, end in blocks]

    def _address(self, buffer: Buffer, address: np.ndarray, shift: Scalar | None) -> Address:
        of_lanes = address - (offset := min(address.tolist()))
        if self.is_vector:  # It shuffles by the lanes' addresses, so they have to be known.
            if shift:
                raise TooLong
            return Address(self.code.constant(0, INDEX), offset, tuple(of_lanes.tolist()))
        base = self.per_lane(of_lanes) + shift if shift else self.per_lane(of_lanes)
        if base.constant is None:
            chunk = CHUNK_BYTES // buffer.dtype.itemsize
            base = self.code.apply(Opcode.ALIGNED_BASE, INDEX, base, immediates=(chunk,))
        return Address(base, offset, tuple(of_lanes.tolist()))


def _columns(shape: Sequence[int]) -> int:
    return next((size for size in reversed(shape) if size > 1), 1)
