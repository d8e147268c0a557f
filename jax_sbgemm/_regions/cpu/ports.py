"""Moves a group of problems between their array and scratch memory, which transposes them.

A lane past the end of the batch repeats the last problem, so it also stores what that one does.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jax_sbgemm._ir import dtypes, floor_power_of_two
from jax_sbgemm._regions.cpu.conversions import convert_real
from jax_sbgemm._regions.cpu.memory import LINE_BYTES, lane_numbers, stored_type
from jax_sbgemm._regions.cpu.vectors import I32, I64, Function, Vector
from jax_sbgemm._regions.ir import CHUNK_BYTES, Access, Digit, Strides

PARAMETERS = "ptr %array, ptr %own, i32 %step, i32 %first, i32 %problems"
_LEAST_AHEAD = 2048  # In bytes, of a prefetch.


def argument(f: Function, name: str) -> Vector:
    return f.emit(I32, 1, f"bitcast i32 {name} to <1 x i32>", 0)


def problem_numbers(first: Vector, problems: Vector, width: int) -> Vector:
    return (first + lane_numbers(first.function, width)).bits("u").call("umin", problems - 1)


def copy_bytes(f: Function, to: str, source: str, nbytes: int) -> None:
    f.module["memcpy"] = "declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)"
    f.do(f"call void @llvm.memcpy.p0.p0.i64(ptr {to}, ptr {source}, i64 {nbytes}, i1 0)")


def define_fetch(
    module: dict[str, str], dtype: np.dtype, offsets: Sequence[int], width: int
) -> str:
    """Returns the name of a function that takes a table, a buffer, and each lane's place."""
    f, places = Function(module), Places.of(np.array(offsets), dtype)
    at = Vector(f, "%at", I64, width)
    _Copy(f, places, width, is_load=True).in_chunks(_pointers("%array", at * dtype.itemsize))
    return f.define(f"ptr %array, ptr %own, {at.typed()}")


def define_copy(module: dict[str, str], access: Access, width: int, is_load: bool) -> str:
    """Returns the name of a function that takes `PARAMETERS`."""
    array = Array(f := Function(module), "%array", access, "%step")
    copy = _Copy(f, array.places, width, is_load)
    first, problems = argument(f, "%first"), argument(f, "%problems")
    if access.is_shared and is_load:
        copy_bytes(f, "%own", array.start, access.nbytes)
    elif access.is_shared:
        with f.only_if(first.equals(0).first()):
            copy.in_chunks([array.start] * width)
    elif (stride := array.even_stride()) is None:
        copy.in_chunks(array.problems(problem_numbers(first, problems, width)))
    else:
        with f.only_if((is_full := problems - first >= width).first()):
            copy.evenly(array.problems(first)[0], stride)
        if width > 1:
            with f.only_if((~is_full).first()):
                copy.in_chunks(array.problems(problem_numbers(first, problems, width)))
    return f.define(PARAMETERS)


class Places(NamedTuple):
    """Where a problem's elements lie, from its start. A complex one counts as two real ones."""

    dtype: np.dtype
    offsets: np.ndarray
    runs: list[np.ndarray]  # Of the elements that are neighbours.

    @classmethod
    def of(cls, offsets: np.ndarray, dtype: np.dtype) -> "Places":
        parts = dtypes.count_parts(dtype)
        offsets = np.add.outer(offsets * parts, range(parts)).ravel()
        ends = np.flatnonzero(np.diff(offsets) != 1) + 1
        return cls(stored_type(dtype), offsets, np.split(np.arange(offsets.size), ends))


class Array:
    def __init__(self, f: Function, pointer: str, access: Access, step: str) -> None:
        self._access, self._item, size = access, access.type.dtype.itemsize, access.size
        packed = Strides((Digit(1, 1 << 31, size),), (Digit(1, size, 1),))
        self._digits, element, start, stride = access.strides or packed
        at = np.arange(size)
        offsets = sum((at // x.unit % x.extent * x.stride for x in element), 0 * at)
        self.places = Places.of(offsets, access.type.dtype)
        problems = convert_real(argument(f, "%problems"), I64)
        slices = convert_real(argument(f, step), I64) * (stride or access.total or problems * size)
        self.pointer = pointer
        self.start = f.offset(pointer, ((slices + start) * self._item).first())

    def even_stride(self) -> int | None:
        """Returns the bytes from each problem to the next, if they are always the same."""
        is_even = len(self._digits) == 1 and self._digits[0].unit == 1 and not self._access.total
        return self._digits[0].stride * self._item if is_even else None

    def problems(self, numbers: Vector) -> list[str]:
        """Returns where each starts."""
        if self._access.is_shared:
            return [self.start]
        at, numbers = numbers.function.constant(0, I64), numbers.bits("u")
        if (even := self.even_stride()) is not None:
            at = convert_real(numbers, I64) * even
        for unit, extent, stride in self._digits if even is None else ():
            digit = numbers / unit
            at += convert_real(digit - digit / extent * extent, I64) * (stride * self._item)
        return _pointers(self.start, at.widened(numbers.width))


def _pointers(start: str, at: Vector) -> list[str]:
    lanes = (f"extractelement {at.typed()}, i32 {x}" for x in range(at.width))
    return [at.function.offset(start, at.function.run(each, 0)) for each in lanes]


class _Copy:
    def __init__(self, f: Function, places: Places, width: int, is_load: bool) -> None:
        self._f, self._width, self._is_load = f, width, is_load
        self._dtype, self._places, self._runs = places

    def evenly(self, start: str, stride: int) -> None:
        run, item = len(self._runs[0]), self._dtype.itemsize
        if stride == run * item < CHUNK_BYTES and all(len(each) == run for each in self._runs):
            self._each(
                [each[0] for each in self._runs], run, lambda at: self._dense(start, at, run)
            )
        else:
            rows = [self._f.offset(start, lane * stride) for lane in range(self._width)]
            self.in_chunks(rows, is_packed=stride == len(self._places) * item)

    def in_chunks(self, rows: Sequence[str], is_packed: bool = False) -> None:
        """Moves a square of lanes and elements at a time. A run's last two may overlap."""
        f, width, item = self._f, self._width, self._dtype.itemsize
        size = floor_power_of_two(min(CHUNK_BYTES // item, width, *map(len, self._runs)))
        starts = [x[min(at, len(x) - size)] for x in self._runs for at in range(0, len(x), size)]

        def transfer(at: Vector, vectors: list[Vector] | None) -> list[Vector]:
            pointers = [f.offset(each, at.first()) for each in rows]
            if is_packed:
                self._prefetch(f.offset(rows[0], (at * width).first()), size * width * item)
            if vectors is None:
                pieces = [f.load(each, self._dtype, size) for each in pointers]
                return _transposed([_joined(pieces[nth::size]) for nth in range(size)])
            for nth, vector in enumerate(_transposed(vectors)):
                for first in range(0, width, size):
                    f.store(pointers[first + nth], f.shuffled([vector], range(first, first + size)))
            return []

        self._each(starts, size, lambda at: lambda vectors: transfer(at, vectors))

    def _dense(self, start: str, at: Vector, run: int) -> Callable[..., list[Vector]]:
        """The lanes' short runs follow one another."""
        f, count, pointer = self._f, run * self._width, self._f.offset(start, at.first())

        def transfer(vectors: list[Vector] | None) -> list[Vector]:
            if vectors is None:
                whole = f.load(pointer, self._dtype, count)
                return [f.shuffled([whole], range(nth, count, run)) for nth in range(run)]
            padded = vectors + vectors[: (1 << (run - 1).bit_length()) - run]
            order = np.arange(count).reshape(run, self._width).T.ravel().tolist()
            f.store(pointer, f.shuffled([_joined(padded)], order))
            return []

        return transfer

    def _each(self, starts: Sequence[int], size: int, transfer_at: Callable[..., Callable]) -> None:
        """Loops over the pieces of `size` elements that start at these."""
        f, item = self._f, self._dtype.itemsize
        step, pairs = self._width * item, np.array([[x, self._places[x]] for x in starts], I64)
        table = f.table((pairs * [step, item]).ravel())
        with f.loop(str(len(starts))) as (counter, _, _):
            entry = f.run(f"getelementptr [2 x i64], ptr {table}, i32 {counter}")
            own, at = (f.load(f.offset(entry, 8 * nth), I64, 1) for nth in range(2))
            pointers = [f.offset(f.offset("%own", own.first()), nth * step) for nth in range(size)]
            if self._is_load:
                for pointer, vector in zip(pointers, transfer_at(at)(None), strict=True):
                    f.store(pointer, vector)
            else:
                transfer_at(at)([f.load(each, self._dtype, self._width) for each in pointers])

    def _prefetch(self, pointer: str, nbytes: int) -> None:
        """Asks for as much of the next group. The hardware sees no stream in a group's accesses."""
        f, group = self._f, len(self._places) * self._width * self._dtype.itemsize
        f.module["prefetch"] = "declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"
        for line in range(0, nbytes, LINE_BYTES):
            ahead = f.offset(pointer, max(group, _LEAST_AHEAD) + line)
            f.do(f"call void @llvm.prefetch.p0(ptr {ahead}, i32 0, i32 2, i32 1)")


def _joined(vectors: Sequence[Vector]) -> Vector:
    if (half := len(vectors) // 2) == 0:
        return vectors[0]
    low, high = _joined(vectors[:half]), _joined(vectors[half:])
    return low.function.shuffled([low, high], range(2 * low.width))


def _transposed(vectors: list[Vector]) -> list[Vector]:
    """Transposes each square, of a piece from every vector, by rounds of interleaving."""
    size, width, f = len(vectors), vectors[0].width, vectors[0].function
    at = np.arange(width)
    lower = at - at % size + at % size // 2 + at % 2 * width
    for _ in range(size.bit_length() - 1):
        pairs = zip(vectors, vectors[size // 2 :], strict=False)
        vectors = [f.shuffled(x, (lower + y).tolist()) for x in pairs for y in (0, size // 2)]
    return vectors
