"""A kernel's scratch memory. An element of a buffer there is a vector, or two if it is complex.

That of a shared buffer is a single number.
"""

import collections
import math
from collections.abc import Sequence

import numpy as np

from jax_sbgemm._ir import dtypes, round_up
from jax_sbgemm._regions.cpu.conversions import convert_real
from jax_sbgemm._regions.cpu.vectors import BOOL, I32, I64, Function, Vector, element_type
from jax_sbgemm._regions.scalar import allocation
from jax_sbgemm._regions.scalar.code import Buffer, Program, walk
from jax_sbgemm._regions.scalar.opcodes import READS, WRITES

LINE_BYTES = 64
# With more choices, a gather or a scatter is as quick, and shorter.
_MOST_SELECTS_TO_LOAD, _MOST_SELECTS_TO_STORE = 16, 8
_CYCLES_OF_A_LANE = 3  # In a gather or a scatter.


def stored_type(dtype: np.dtype) -> np.dtype:
    """Returns that of one part."""
    if dtypes.is_complex(dtype):
        return np.finfo(dtype).dtype
    return np.dtype(np.uint8) if dtype == BOOL else dtype


class Scratch:
    def __init__(self, program: Program, width: int) -> None:
        accesses = [each for each in walk(program.body) if each.buffer]
        self._written = {each.buffer for each in accesses if each.opcode in WRITES}
        self._unchanged = {*program.inputs} - self._written
        self._width, lives = width, allocation.lives_of_buffers(program, READS | WRITES)
        lives |= dict.fromkeys(self._unchanged, (0, math.inf))  # LLVM may load these at any time.

        def size(buffer: Buffer) -> int:
            # The further element takes what a scatter is not to store.
            nbytes = (buffer.size + 1) * buffer.dtype.itemsize * self.width_of(buffer)
            return round_up(nbytes, LINE_BYTES)

        self.offsets, self.nbytes = allocation.place(lives, size, lambda _: LINE_BYTES)

    def width_of(self, buffer: Buffer) -> int:
        return self._width if buffer.stride else 1

    def load(self, buffer: Buffer, at: Vector, offset: int, choices: Sequence[int]) -> list[Vector]:
        """Returns the parts of element `at + offset`."""
        f, dtype, width = at.function, stored_type(buffer.dtype), self.width_of(buffer)
        choices = [each for each in choices if 0 <= each + offset < buffer.size]
        if at.width <= 1:
            # LLVM loads an invariant again, where it would else spill it.
            note = self._aligned(buffer) + ", !invariant.load !{}" * (buffer in self._unchanged)
            parts = [f.load(x, dtype, width, note) for x in self._pointers(buffer, at, offset)]
        elif 0 < len(choices) <= _MOST_SELECTS_TO_LOAD:
            parts = self.load(buffer, at.like(choices[0]), offset, ())
            for each in choices[1:]:
                others = self.load(buffer, at.like(each), offset, ())
                parts = [*map(at.equals(each).select, others, parts)]
        else:
            parts = [_gather(x, dtype) for x in self._lane_pointers(buffer, at + offset)]
        return [convert_real(x, BOOL) for x in parts] if buffer.dtype == BOOL else parts

    def store(
        self,
        buffer: Buffer,
        at: Vector,
        offset: int,
        choices: Sequence[int],
        parts: Sequence[Vector],
        when: Vector | None,
    ) -> None:
        f, dtype = at.function, stored_type(buffer.dtype)
        choices = [each for each in choices if 0 <= each + offset < buffer.size]
        if at.width <= 1:
            if when:  # Where it is false for all, the address may lie outside.
                at = (at + offset).bits("u").call("umin", buffer.size) - offset if at.width else at
                parts = [*map(when.select, parts, self.load(buffer, at.bits(), offset, ()))]
            for pointer, part in zip(self._pointers(buffer, at.bits(), offset), parts, strict=True):
                f.store(pointer, convert_real(part, dtype), self._width, self._aligned(buffer))
        elif 0 < len(choices) <= _MOST_SELECTS_TO_STORE:
            for each in choices:
                is_there = at.equals(each) & when if when else at.equals(each)
                self.store(buffer, at.like(each), offset, (), parts, is_there)
        else:
            at = when.select(at + offset, buffer.size) if when else at + offset
            for pointers, part in zip(self._lane_pointers(buffer, at), parts, strict=True):
                _scatter(pointers, convert_real(part, dtype))

    def _aligned(self, buffer: Buffer) -> str:
        return f"align {min(self._bytes_of_part(buffer), LINE_BYTES)}"

    def _bytes_of_part(self, buffer: Buffer) -> int:
        return stored_type(buffer.dtype).itemsize * self.width_of(buffer)

    def _pointers(self, buffer: Buffer, at: Vector, offset: int) -> list[str]:
        f, step, count = at.function, self._bytes_of_part(buffer), dtypes.count_parts(buffer.dtype)
        if at.width:
            start = f.offset("%scratch", (convert_real(at, I64) * (step * count)).first())
        else:
            start, offset = "%scratch", offset + int(at.name)
        first = self.offsets[buffer] + offset * count * step
        return [f.offset(start, first + nth * step) for nth in range(count)]

    def _lane_pointers(self, buffer: Buffer, at: Vector) -> list[Vector]:
        f, step, count = at.function, self._bytes_of_part(buffer), dtypes.count_parts(buffer.dtype)
        at, dtype = at * (count * self.width_of(buffer)), stored_type(buffer.dtype)
        if buffer.stride:
            at += lane_numbers(f, self._width)
        starts = (f.offset("%scratch", self.offsets[buffer] + nth * step) for nth in range(count))
        return [_elements(each, dtype, at) for each in starts]


def lane_numbers(f: Function, width: int) -> Vector:
    return f.constants(np.arange(width, dtype=I32))


def look_up(table: np.ndarray, at: Vector, choices: Sequence[int]) -> Vector:
    """Takes a table of real numbers."""
    f, choices = at.function, [each for each in choices if 0 <= each < len(table)]
    entries = {each: f.constant(table[each], table.dtype) for each in choices}
    counts = collections.Counter(each.name for each in entries.values())
    if not choices or len(choices) - max(counts.values()) > _MOST_SELECTS_TO_LOAD:
        dtype = stored_type(table.dtype)
        start = f.table(table.astype(dtype))
        if at.width > 1:
            return convert_real(_gather(_elements(start, dtype, at), dtype), table.dtype)
        pointer = f.offset(start, (convert_real(at, I64) * dtype.itemsize).first())
        return convert_real(f.load(pointer, dtype, 1), table.dtype)
    found = usual = max(entries.values(), key=lambda each: counts[each.name])
    for each, entry in entries.items():
        found = found if entry.name == usual.name else at.equals(each).select(entry, found)
    return found


def _elements(start: str, dtype: np.dtype, at: Vector) -> Vector:
    text = f"getelementptr {element_type(dtype)}, ptr {start}, {at.typed()}"
    return at.function.emit(I64, at.width or 1, text, 0)


def _masked(name: str, pointers: Vector, dtype: np.dtype) -> tuple[str, str, str, str]:
    """Returns an intrinsic's name, its data's type, and its further parameters and arguments."""
    width, element = pointers.width, element_type(dtype)
    suffix = {"float": "f32", "double": "f64"}.get(element, element)
    return (
        f"@llvm.masked.{name}.v{width}{suffix}.v{width}p0",
        f"<{width} x {element}>",
        f"<{width} x ptr>, i32, <{width} x i1>",
        f"<{width} x ptr> {pointers.name}, i32 1, <{width} x i1> splat (i1 1)",
    )


def _gather(pointers: Vector, dtype: np.dtype) -> Vector:
    f, (name, data, parameters, arguments) = pointers.function, _masked("gather", pointers, dtype)
    f.module[name] = f"declare {data} {name}({parameters}, {data})"
    text = f"call {data} {name}({arguments}, {data} poison)"
    return Vector(f, f.run(text, _CYCLES_OF_A_LANE * pointers.width), dtype, pointers.width)


def _scatter(pointers: Vector, value: Vector) -> None:
    f, width = pointers.function, pointers.width
    name, data, parameters, arguments = _masked("scatter", pointers, value.dtype)
    f.module[name] = f"declare void {name}({data}, {parameters})"
    f.do(f"call void {name}({value.typed(width)}, {arguments})", _CYCLES_OF_A_LANE * width)
