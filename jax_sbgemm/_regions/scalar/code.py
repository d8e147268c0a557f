"""The instructions of one lane, and the builder that writes them.

The builder gives equal expressions one number, and works out arithmetic on real constants. A
target's compiler would do both, but the code would then look longer than it is. Forward
derivatives are full of such arithmetic, as they start from an identity.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jax_sbgemm._ir import dtypes
from jax_sbgemm._regions.scalar.opcodes import Opcode
from jax_sbgemm._regions.scalar.semantics import SEMANTICS

BOOL, INDEX = np.dtype(bool), np.dtype(np.int32)
# No kernel is this long, so writing it out can stop.
_MOST_INSTRUCTIONS = 30_000
_REALS = np.dtype(np.float32), np.dtype(np.float64)
_FOLDED = {
    *(Opcode.ADD, Opcode.SUB, Opcode.MUL, Opcode.DIV, Opcode.NEG, Opcode.SQUARE, Opcode.FMA),
    *(Opcode.LT, Opcode.GT, Opcode.SQRT, Opcode.SIN, Opcode.COS, Opcode.EXP),
}
# As XLA works them out, for a result in bf16.
_ROUGHLY = {Opcode.DIV: Opcode.APPROXIMATE_DIV, Opcode.EXP: Opcode.APPROXIMATE_EXP}


class TooLong(Exception):
    """The region is too large for one kernel."""


@dataclass(eq=False)
class Buffer:
    """An array in a team's own memory, `stride` elements after the last team's."""

    number: int
    dtype: np.dtype
    row: int
    pitch: int
    size: int  # With its rows' padding.
    stride: int
    has_repeats: bool = False  # Whether a store's idle lanes have their elements' values too.

    @property
    def count(self) -> int:
        """The number of its elements, without padding."""
        return self.size // self.pitch * self.row

    def address(self, at: np.ndarray) -> np.ndarray:
        return at if self.pitch == self.row else at // self.row * self.pitch + at % self.row


@dataclass(eq=False, slots=True)
class Scalar:
    """An instruction, which also stands for its value."""

    code: "Code"
    opcode: Opcode
    dtype: np.dtype
    operands: Sequence["Scalar"]
    immediates: tuple[int, ...]
    repeats: float  # How often it runs, in the loops around it.
    constant: Any = None  # Its value, if that is known.
    is_zero_or_nan: bool = False
    block: Sequence["Scalar"] = ()  # A loop's body.
    buffer: Buffer | None = None
    bases: tuple[int, ...] = ()  # Each lane's base address, as far as it is known when compiling.

    def __add__(self, other: "Scalar") -> "Scalar":
        return self.code.apply(Opcode.ADD, self.dtype, self, other)

    def __sub__(self, other: "Scalar") -> "Scalar":
        return self.code.apply(Opcode.SUB, self.dtype, self, other)

    def __mul__(self, other: "Scalar") -> "Scalar":
        """The other factor of a complex number may be real."""
        return self.code.apply(Opcode.MUL, self.dtype, self, other)

    def __neg__(self) -> "Scalar":
        return self.code.apply(Opcode.NEG, self.dtype, self)

    def __abs__(self) -> "Scalar":
        """Takes a real number."""
        return self.code.apply(Opcode.ABS, self.dtype, self)

    def __lt__(self, other: "Scalar") -> "Scalar":
        return self.code.apply(Opcode.LT, BOOL, self, other)

    def __gt__(self, other: "Scalar") -> "Scalar":
        return self.code.apply(Opcode.GT, BOOL, self, other)

    def __or__(self, other: "Scalar") -> "Scalar":
        for known, rest in (self, other), (other, self):
            if known.constant is not None:
                return known if known.constant else rest
        return self.code.apply(Opcode.EITHER, BOOL, self, other)

    def __and__(self, other: "Scalar") -> "Scalar":
        for known, rest in (self, other), (other, self):
            if known.constant is not None:
                return rest if known.constant else known
        return self.code.apply(Opcode.BOTH, BOOL, self, other)

    def equals(self, other: "Scalar | int") -> "Scalar":
        if isinstance(other, int):
            other = self.code.constant(other, self.dtype)
        if self.constant is not None and other.constant is not None:
            return self.code.constant(self.constant == other.constant, BOOL)
        return self.code.apply(Opcode.EQ, BOOL, self, other)

    def select(self, if_true: "Scalar", if_false: "Scalar") -> "Scalar":
        if self.constant is not None or if_true is if_false:
            return if_true if self.constant else if_false
        return self.code.apply(Opcode.SELECT, if_true.dtype, self, if_true, if_false)

    def plus_product(self, x: "Scalar", y: "Scalar") -> "Scalar":
        return self.code.apply(Opcode.FMA, self.dtype, self, x, y)

    def minus_product(self, x: "Scalar", y: "Scalar") -> "Scalar":
        return self.code.apply(Opcode.FMS, self.dtype, self, x, y)

    def minus_product_if(self, when: "Scalar", x: "Scalar", y: "Scalar") -> "Scalar":
        """A run of these is one branch, where selects would double the instructions."""
        return self.code.apply(Opcode.FMS_IF, self.dtype, when, self, x, y)

    def conjugated(self, it_is: bool = True) -> "Scalar":
        is_needed = it_is and self.dtype.kind == "c"
        return self.code.apply(Opcode.CONJ, self.dtype, self) if is_needed else self

    def converted(self, dtype: np.dtype) -> "Scalar":
        if dtype == self.dtype:
            return self
        code, single = self.code, _REALS[0]
        names = (self.dtype.name, dtype.name) if code.is_for_gpu else None
        if names == ("float32", "bfloat16") and (rough := _ROUGHLY.get(self.opcode)):
            return code.apply(Opcode.CONVERT, dtype, code.apply(rough, single, *self.operands))
        is_rounded = self.opcode is Opcode.CONVERT and self.operands[0].dtype == single
        if names == ("bfloat16", "float32") and is_rounded:
            return code.apply(Opcode.NEAREST_BF16, single, *self.operands)
        return code.apply(Opcode.CONVERT, dtype, self)


# From a loop's counter and what it carries, to what the next step gets.
Body = Callable[[Scalar, list[Scalar]], Sequence[Scalar]]


class Address(NamedTuple):
    """A place in a buffer: a register, which many accesses share, and an offset from it."""

    base: Scalar
    offset: int
    bases: tuple[int, ...]


class Program(NamedTuple):
    """The inputs' buffers are full when the body starts, and the results' when it ends."""

    lanes: int
    body: Sequence[Scalar]
    inputs: list[Buffer]
    outputs: list[Buffer]
    sums: list[Buffer]  # They start as zeros, and the body adds its problem's terms.
    places: dict[Buffer, Buffer]  # For an output that is scattered, where its runs start.


class Code:
    def __init__(self, is_for_gpu: bool = False) -> None:
        self.is_for_gpu = is_for_gpu
        self.block: list[Scalar] = []  # The one that is being written.
        self._numbered: dict[tuple, Scalar] = {}
        self._repeats: float = 1
        self._count = 0

    def apply(
        self, opcode: Opcode, dtype: np.dtype, *operands: Scalar, immediates: tuple[int, ...] = ()
    ) -> Scalar:
        """Returns a pure function of the operands."""
        key = opcode, dtype, operands, immediates
        if (scalar := self._numbered.get(key)) is None:
            if not (scalar := self._simplified(opcode, dtype, operands)):
                scalar = self._append(*key)
                scalar.is_zero_or_nan = dtype in _REALS and _gives_zero_or_nan(opcode, operands)
            self._numbered[key] = scalar
        return scalar

    def constant(self, value: Any, dtype: np.dtype) -> Scalar:
        """Returns a constant, whose immediates are its bits."""
        with np.errstate(over="ignore"):
            array = np.asarray(value).astype(dtype)
        scalar = self.apply(Opcode.CONSTANT, dtype, immediates=_bits(array))
        scalar.constant = array.item()
        scalar.is_zero_or_nan = dtype in _REALS and scalar.constant == 0
        return scalar

    def load(self, buffer: Buffer, at: Address) -> Scalar:
        return self._access(Opcode.LOAD, buffer, (at.base,), (at.offset,), at.bases)

    def store(self, buffer: Buffer, at: Address, value: Scalar, when: Scalar) -> None:
        if when.constant is not False:
            self._access(Opcode.STORE, buffer, (when, at.base, value), (at.offset,), at.bases)

    def shuffle(self, value: Scalar, width: int, source: Scalar) -> Scalar:
        """Returns the value that lane `source` has, within each run of `width` lanes."""
        return self._append(Opcode.SHUFFLE, value.dtype, (value, source), (width,))

    def mma(self, sums: Sequence[Scalar], a: Sequence[Scalar], b: Sequence[Scalar]) -> list[Scalar]:
        """Multiplies tiles that a warp's lanes hold between them."""
        dtype = sums[0].dtype
        tile = self._append(Opcode.MMA, np.dtype((dtype, len(sums))), (*sums, *a, *b))
        return [self.apply(Opcode.ELEMENT, dtype, tile, immediates=(x,)) for x in range(len(sums))]

    def barrier(self) -> None:
        self._append(Opcode.BARRIER, BOOL, ())

    def warp_barrier(self) -> None:
        """Orders a warp's own accesses. No buffer may take another's place after it."""
        self._append(Opcode.WARP_BARRIER, BOOL, ())

    def any_in_block(self, condition: Scalar) -> Scalar:
        """The vote is a barrier too, so a loop that it skips takes away none that is needed."""
        return self._append(Opcode.VOTE, BOOL, (condition,))

    def any_in_warp(self, condition: Scalar) -> Scalar:
        """A loop that ends by this vote may have only the warp's barriers."""
        return self._append(Opcode.WARP_VOTE, BOOL, (condition,))

    def break_unless(self, condition: Scalar) -> None:
        """Leaves the loop, which keeps what it carried into this step."""
        self._append(Opcode.BREAK_UNLESS, BOOL, (condition,))

    def look_up(self, table: np.ndarray, at: Scalar) -> Scalar:
        return self.apply(Opcode.TABLE, table.dtype, at, immediates=_bits(table))

    def copy_in(self, buffers: Sequence[Buffer], step: Scalar) -> None:
        """Starts the copies. Lanes see them after `await_copies`, and then a barrier."""
        for buffer in buffers:
            self._access(Opcode.COPY_IN, buffer, (step,))

    def fetch_window(self, buffer: Buffer, at: Scalar, table: int, offsets: Sequence[int]) -> None:
        self._access(Opcode.FETCH_WINDOW, buffer, (at,), (table, *offsets))

    def await_copies(self) -> None:
        self._append(Opcode.AWAIT_COPIES, BOOL, ())

    def copy_out(self, buffer: Buffer, step: Scalar) -> None:
        self._access(Opcode.COPY_OUT, buffer, (step,))

    def loop(
        self, count: int | Scalar | None, initial: Sequence[Scalar], body: Body, mean: float = 1
    ) -> list[Scalar]:
        """Returns what the loop carries in the end. No other scalar of the body outlives it.

        A count that is not known is the same for all of the block, and `mean` estimates it. With
        none, the body has to break. If it has barriers, it may touch no buffer before the first.
        """
        variables = [self._append(Opcode.VARIABLE, x.dtype, (x,)) for x in initial]

        def current() -> list[Scalar]:
            return [self._append(Opcode.READ, each.dtype, (each,)) for each in variables]

        outside = self.block, dict(self._numbered), self._repeats
        if isinstance(count, int):
            mean, count = count, self.constant(count, INDEX)
        self._repeats *= mean
        loop = self._append(Opcode.LOOP, INDEX, (count,) if count else ())
        self.block = loop.block = []
        for pair in zip(variables, body(loop, current()), strict=True):
            self._append(Opcode.ASSIGN, pair[0].dtype, pair)
        self.block, self._numbered, self._repeats = outside
        return current()

    def finish(self) -> list[Scalar]:
        """Returns the instructions and lets go of them, so that they form no reference cycle."""
        block, self.block, self._numbered = self.block, [], {}
        return block

    def _simplified(
        self, opcode: Opcode, dtype: np.dtype, operands: Sequence[Scalar]
    ) -> Scalar | None:
        """Applies only rules that hold for NaN and for signed zeros. So `0 * x` stays."""
        if opcode not in _FOLDED:
            return None
        if opcode is Opcode.NEG and operands[0].opcode is Opcode.NEG:
            return operands[0].operands[0]
        values = [each.constant for each in operands]
        if values.count(None) == len(values) or any(x.dtype not in _REALS for x in operands):
            return None
        if None not in values:
            with np.errstate(all="ignore"):
                return self.constant(SEMANTICS[opcode](*map(np.float64, values)), dtype)
        if opcode in (Opcode.MUL, Opcode.FMA):
            *total, x, y = operands
            if y.constant is None:
                x, y = y, x
            if y.constant in (1, -1):
                term = x if y.constant == 1 else self.apply(Opcode.NEG, dtype, x)
                return total[0] + term if total else term
        return None

    def _access(
        self,
        opcode: Opcode,
        buffer: Buffer,
        operands: Sequence[Scalar],
        immediates: tuple[int, ...] = (),
        bases: tuple[int, ...] = (),
    ) -> Scalar:
        access = self._append(opcode, buffer.dtype, operands, immediates)
        access.buffer, access.bases = buffer, bases
        return access

    def _append(
        self,
        opcode: Opcode,
        dtype: np.dtype,
        operands: Sequence[Scalar],
        immediates: tuple[int, ...] = (),
    ) -> Scalar:
        self._count += 1
        if self._count > _MOST_INSTRUCTIONS:
            raise TooLong
        self.block.append(
            scalar := Scalar(self, opcode, dtype, operands, immediates, self._repeats)
        )
        return scalar


def _gives_zero_or_nan(opcode: Opcode, operands: Sequence[Scalar]) -> bool:
    are = [each.is_zero_or_nan for each in operands]
    match opcode:
        case Opcode.ADD | Opcode.SUB | Opcode.NEG:
            return all(are)
        case Opcode.MUL:
            return any(are)
        case Opcode.FMA:
            return are[0] and any(are[1:])
    return False


def bits_type(dtype: np.dtype) -> np.dtype:
    """Returns the type of a constant's immediates. A complex one has two."""
    return np.dtype(f"u{dtype.itemsize // dtypes.count_parts(dtype)}")


def _bits(array: np.ndarray) -> tuple[int, ...]:
    return tuple(np.ravel(array).view(bits_type(array.dtype)).tolist())


def walk(block: Sequence[Scalar]) -> Iterator[Scalar]:
    """Yields the instructions in order, with each loop before its body."""
    for each in block:
        yield each
        if each.block:
            yield from walk(each.block)


@functools.cache
def count_words(dtype: np.dtype) -> int:
    """Returns the number of 32-bit registers that one such scalar takes."""
    return max(dtype.itemsize // 4, 1)
