"""Writes a function in LLVM's IR, by arithmetic on vectors with an element for each problem.

A vector of width 1 is the same for all problems. It is broadcast where it meets a wider one.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from jax_sbgemm._ir import dtypes
from jax_sbgemm._regions.scalar.code import TooLong

BOOL, I32, I64 = map(np.dtype, (bool, np.int32, np.int64))
F32, F64 = np.dtype(np.float32), np.dtype(np.float64)
Operand: TypeAlias = "Vector | float"

_CYCLES_OF_A_DIVISION, _CYCLES_OF_A_CALL = 8, 50
_MOST_INSTRUCTIONS = 36_000  # LLVM takes about a second for 10,000.
_LONGEST_BLOCK = 1000  # Its time to schedule one grows with the square of this.
_RARELY = '!prof !{!"branch_weights", i32 1, i32 1000}'


@functools.cache
def element_type(dtype: np.dtype) -> str:
    """A 16-bit float is kept as its bits."""
    return {BOOL: "i1", F32: "float", F64: "double"}.get(dtype) or f"i{8 * dtype.itemsize}"


@functools.cache
def vector_type(dtype: np.dtype, width: int) -> str:
    return f"<{width} x {element_type(dtype)}>"


def integer_like(dtype: np.dtype, kind: str = "i") -> np.dtype:
    return np.dtype(f"{kind}{dtype.itemsize}")


def literal(number: np.ndarray) -> str:
    if number.dtype in (F32, F64):
        return f"0x{number.astype(F64).view(np.uint64):016X}"
    return str(number.view(integer_like(number.dtype)))


@dataclass(eq=False, slots=True)
class Vector:
    function: "Function"
    name: str
    dtype: np.dtype
    width: int  # 0 for a constant, which fits any.

    def spelled(self, width: int) -> str:
        if self.width == width:
            return self.name
        if not self.width:
            return f"splat ({element_type(self.dtype)} {self.name})"
        return self.function.shuffled([self], [0] * width, cycles=0).name

    def typed(self, width: int = 0) -> str:
        width = width or self.width or 1
        return f"{vector_type(self.dtype, width)} {self.spelled(width)}"

    def widened(self, width: int) -> "Vector":
        """Repeats its elements."""
        if self.width > 1:
            return self.function.shuffled([self], [x % self.width for x in range(width)], cycles=0)
        return Vector(self.function, self.spelled(width), self.dtype, width)

    def like(self, other: Operand) -> "Vector":
        return other if isinstance(other, Vector) else self.function.constant(other, self.dtype)

    def __add__(self, other: Operand) -> "Vector":
        return self.binary("fadd", "add", "add", other)

    def __sub__(self, other: Operand) -> "Vector":
        return self.binary("fsub", "sub", "sub", other)

    def __mul__(self, other: Operand) -> "Vector":
        return self.binary("fmul", "mul", "mul", other)

    def __truediv__(self, other: Operand) -> "Vector":
        """An integer's divisor may be neither 0 nor -1."""
        is_scalar = self.dtype.kind != "f" and self.like(other).width
        self.function.spend(_CYCLES_OF_A_DIVISION * (is_scalar or 1))
        return self.binary("fdiv", "sdiv", "udiv", other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: float) -> "Vector":
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> "Vector":
        return self.like(other) / self

    def __and__(self, other: Operand) -> "Vector":
        return self.binary("", "and", "and", other)

    def __or__(self, other: Operand) -> "Vector":
        return self.binary("", "or", "or", other)

    def __xor__(self, other: Operand) -> "Vector":
        return self.binary("", "xor", "xor", other)

    def __lshift__(self, other: Operand) -> "Vector":
        return self.binary("", "shl", "shl", other)

    def __rshift__(self, other: Operand) -> "Vector":
        return self.binary("", "ashr", "lshr", other)

    def __invert__(self) -> "Vector":
        return self ^ -1

    def __neg__(self) -> "Vector":
        if self.dtype.kind != "f":
            return 0 - self
        return self.function.emit(self.dtype, self.width or 1, f"fneg {self.typed()}", cycles=0)

    def __abs__(self) -> "Vector":
        return self.call("fabs") if self.dtype.kind == "f" else (self < 0).select(-self, self)

    def __lt__(self, other: Operand) -> "Vector":
        return self._compare("lt", other)

    def __le__(self, other: Operand) -> "Vector":
        return self._compare("le", other)

    def __gt__(self, other: Operand) -> "Vector":
        return self._compare("gt", other)

    def __ge__(self, other: Operand) -> "Vector":
        return self._compare("ge", other)

    def equals(self, other: Operand) -> "Vector":
        return self.binary("fcmp oeq", "icmp eq", "icmp eq", other, BOOL)

    def is_nan(self) -> "Vector":
        return ~self.equals(self)

    def is_inf(self) -> "Vector":
        return abs(self).equals(np.inf)

    def is_finite(self) -> "Vector":
        return abs(self) < np.inf

    def select(self, if_true: Operand, if_false: Operand) -> "Vector":
        """One of the two is a vector."""
        model: Any = if_true if isinstance(if_true, Vector) else if_false
        operands = self, model.like(if_true), model.like(if_false)
        width = max(each.width for each in operands) or 1
        text = f"select {', '.join(each.typed(width) for each in operands)}"
        return self.function.emit(model.dtype, width, text)

    def fma(self, factor: Operand, addend: Operand) -> "Vector":
        if self.dtype.kind == "f":
            return self.call("fma", factor, addend)
        total = self * factor + addend
        words, rest = divmod(total.width * total.dtype.itemsize, F32.itemsize)
        if rest or total.width == 1:
            return total
        # Without the fence, LLVM would put off a long sum's additions, and spill its terms.
        fenced = total.viewed(F32, words).call("arithmetic.fence", cycles=0)
        return fenced.viewed(total.dtype, total.width)

    def plus_dots(self, x: "Vector", y: "Vector") -> "Vector":
        """Adds the products of each four bytes to the first of them, by AVX-512's VNNI."""
        width = max(x.width, y.width, self.width)
        words = [each.widened(width).viewed(I32, width // 4) for each in (self, x, y)]
        own, name = vector_type(I32, width // 4), f"@llvm.x86.avx512.vpdpbusd.{8 * width}"
        self.function.module[name] = f"declare {own} {name}({own}, {own}, {own})"
        text = f"call {own} {name}({', '.join(each.typed() for each in words)})"
        return self.function.emit(I32, width // 4, text).viewed(self.dtype, width)

    def sqrt(self) -> "Vector":
        self.function.spend(_CYCLES_OF_A_DIVISION)
        return self.call("sqrt")

    def with_sign_of(self, other: "Vector") -> "Vector":
        return self.call("copysign", other)

    def bits(self, kind: str = "i") -> "Vector":
        return self.cast("bitcast", integer_like(self.dtype, kind))

    def viewed(self, dtype: np.dtype, width: int) -> "Vector":
        text = f"bitcast {self.typed()} to {vector_type(dtype, width)}"
        return self.function.emit(dtype, width, text, cycles=0)

    def cast(self, instruction: str, dtype: np.dtype) -> "Vector":
        if element_type(dtype) == element_type(self.dtype):
            return Vector(self.function, self.name, dtype, self.width)
        width, cycles = self.width or 1, instruction != "bitcast"
        text = f"{instruction} {self.typed()} to {vector_type(dtype, width)}"
        return self.function.emit(dtype, width, text, cycles)

    def first(self) -> str:
        """Returns the name of its first element."""
        return self.function.emit(self.dtype, 1, f"extractelement {self.typed()}, i32 0", 0).name

    def any(self) -> "Vector":
        width = self.width or 1
        packed = self.function.emit(BOOL, 1, f"bitcast {self.typed()} to <1 x i{width}>")
        text = f"icmp ne <1 x i{width}> {packed.name}, zeroinitializer"
        return self.function.emit(BOOL, 1, text)

    def call(
        self, intrinsic: str, *others: Operand, flags: str = "", cycles: float = 1
    ) -> "Vector":
        operands = self, *map(self.like, others)
        width = max(each.width for each in operands) or 1
        own, arguments = vector_type(self.dtype, width), [each.typed(width) for each in operands]
        name = f"@llvm.{intrinsic}.v{width}{dtypes.short_name(self.dtype).replace('u', 'i')}"
        types = ", ".join([own] * len(operands) + ["i1"] * bool(flags))
        self.function.module[name] = f"declare {own} {name}({types})"
        listed = ", ".join(arguments + [flags] * bool(flags))
        return self.function.emit(self.dtype, width, f"call {own} {name}({listed})", cycles)

    def by_c_library(self, name: str, *others: "Vector") -> "Vector":
        """Calls the function for each element in turn."""
        width, element = max(each.width for each in (self, *others)) or 1, element_type(self.dtype)
        name, own = name + "f" * (self.dtype == F32), vector_type(self.dtype, width)
        loop, count = Function(self.function.module), 1 + len(others)
        loop.module[name] = f"declare {element} @{name}({', '.join([element] * count)})"
        with loop.loop(str(width), [self.like(0)], [width]) as (at, (results,), following):
            taken = (loop.run(f"extractelement {own} %x{nth}, i32 {at}") for nth in range(count))
            result = loop.run(
                f"call {element} @{name}({', '.join(f'{element} {x}' for x in taken)})"
            )
            text = f"insertelement {results.typed()}, {element} {result}, i32 {at}"
            following.append(loop.emit(self.dtype, width, text))
        callee = loop.define(", ".join(f"{own} %x{nth}" for nth in range(count)), results)
        arguments = ", ".join(each.typed(width) for each in (self, *others))
        text = f"call {own} {callee}({arguments})"
        return self.function.emit(self.dtype, width, text, _CYCLES_OF_A_CALL * width)

    def binary(
        self, of_floats: str, signed: str, unsigned: str, other: Operand, dtype: Any = None
    ) -> "Vector":
        other, kind = self.like(other), self.dtype.kind
        width = max(self.width, other.width) or 1
        instruction = of_floats if kind == "f" else signed if kind == "i" else unsigned
        text = f"{instruction} {self.typed(width)}, {other.spelled(width)}"
        return self.function.emit(self.dtype if dtype is None else dtype, width, text)

    def _compare(self, how: str, other: Operand) -> "Vector":
        return self.binary(f"fcmp o{how}", f"icmp s{how}", f"icmp u{how}", other, BOOL)


class Function:
    """`module` has the text of each declaration and definition, under any key."""

    def __init__(self, module: dict[str, str]) -> None:
        self.module, self.lines, self.cycles = module, ["entry:"], 0.0
        self.repeats: float = 1  # How often the present instruction runs.
        self.index_cycles: float = 1  # Of arithmetic on one integer.
        self._names, self._block, self._block_start = dict[str, str](), "entry", 0

    def constant(self, value: Any, dtype: np.dtype) -> Vector:
        with np.errstate(over="ignore"):
            return Vector(self, literal(np.asarray(value).astype(dtype)), dtype, 0)

    def constants(self, numbers: np.ndarray) -> Vector:
        entries = ", ".join(f"{element_type(numbers.dtype)} {literal(x)}" for x in numbers)
        return Vector(self, f"<{entries}>", numbers.dtype, len(numbers))

    def check_length(self) -> None:
        """Also ends a long block, by a branch that LLVM cannot see through."""
        if len(self.lines) > _MOST_INSTRUCTIONS:
            raise TooLong
        if len(self.lines) > self._block_start + _LONGEST_BLOCK:
            label = f"b{len(self.lines)}"
            self._start_block(label, f'callbr void asm "", ""() to label %{label} []')

    def emit(self, dtype: np.dtype, width: int, text: str, cycles: float = 1) -> Vector:
        """Returns the value of a pure instruction, which is written only once."""
        if (name := self._names.get(text)) is None:
            cycles *= self.index_cycles if width == 1 and dtype.kind != "f" else 1
            name = self._names[text] = self.run(text, cycles)
        return Vector(self, name, dtype, width)

    def run(self, text: str, cycles: float = 1) -> str:
        """Writes an instruction, and returns the name of its value."""
        self.do(f"%v{len(self.lines)} = {text}", cycles)
        return f"%v{len(self.lines) - 1}"

    def do(self, text: str, cycles: float = 1) -> None:
        self.lines.append(text)
        self.spend(cycles)

    def spend(self, cycles: float) -> None:
        self.cycles += cycles * self.repeats

    def offset(self, pointer: str, nbytes: int | str) -> str:
        return self.emit(I64, 1, f"getelementptr i8, ptr {pointer}, i64 {nbytes}", 0).name

    def load(
        self, pointer: str, dtype: np.dtype, width: int, note: str = "", is_volatile: bool = False
    ) -> Vector:
        kind = "volatile " * is_volatile + vector_type(dtype, width)
        text = f"load {kind}, ptr {pointer}, {note or 'align 1'}"
        return Vector(self, self.run(text, 0.5), dtype, width)

    def store(self, pointer: str, value: Vector, width: int = 0, note: str = "") -> None:
        self.do(f"store {value.typed(width)}, ptr {pointer}, {note or 'align 1'}")

    def shuffled(
        self, vectors: Sequence[Vector], order: Sequence[int], cycles: float = 1
    ) -> Vector:
        """Picks from the elements of one or two vectors."""
        first, second = vectors[0], vectors[-1]
        if [*order] == [*range(first.width)]:
            return first
        mask = f"<{len(order)} x i32> <{', '.join(f'i32 {each}' for each in order)}>"
        text = f"shufflevector {first.typed()}, {second.typed()}, {mask}"
        return self.emit(first.dtype, len(order), text, cycles)

    def table(self, numbers: np.ndarray) -> str:
        entries = self.constants(numbers).name[1:-1]
        text = f"private constant [{len(numbers)} x {element_type(numbers.dtype)}] [{entries}]"
        return self._add_global(lambda name: f"{name} = {text}")

    def define(self, parameters: str, result: Vector | None = None, name: str = "") -> str:
        """Adds the function to the module, and returns its name. Without one it is private."""
        kind = vector_type(result.dtype, result.width) if result else "void"
        body = "\n".join([*self.lines, f"ret {result.typed() if result else 'void'}"])
        linkage = "" if name else "internal "
        return self._add_global(
            lambda x: f"define {linkage}{kind} {name or x}({parameters}) #0 {{\n{body}\n}}"
        )

    @contextlib.contextmanager
    def loop(
        self, count: str | None, initial: Sequence[Vector] = (), widths: Sequence[int] = ()
    ) -> Iterator[tuple[str, list[Vector], list[Vector]]]:
        """Gives its i32 counter, the carried values, and a list for their next values.

        After the loop they are as it carried them into its last step. `leave_unless` ends it early.
        """
        firsts = ["0", *(x.spelled(width) for x, width in zip(initial, widths, strict=True))]
        types = ["i32", *map(vector_type, (each.dtype for each in initial), widths)]
        before, header = self._block, self._start_block()
        first_line = len(self.lines)
        counter, *names = (self.run("", 0) for _ in types)
        carried = [*map(Vector, [self] * len(names), names, (x.dtype for x in initial), widths)]
        outer, self._exit = getattr(self, "_exit", ""), f"{header}.exit"
        with self._scope():
            if count is not None:
                self.leave_unless(self.run(f"icmp slt i32 {counter}, {count}"))
            yield counter, carried, (following := list[Vector]())
            nexts = [self.run(f"add i32 {counter}, 1"), *map(Vector.spelled, following, widths)]
        for nth, (kind, first, last) in enumerate(zip(types, firsts, nexts, strict=True)):
            self.lines[first_line + nth] += (
                f"phi {kind} [{first}, %{before}], [{last}, %{self._block}]"
            )
        self._start_block(self._exit, f"br label %{header}")
        self._exit = outer

    def leave_unless(self, condition: str) -> None:
        label = f"b{len(self.lines)}"
        self._start_block(label, f"br i1 {condition}, label %{label}, label %{self._exit}")

    @contextlib.contextmanager
    def only_if(self, condition: str, note: str = "") -> Iterator[None]:
        label = f"b{len(self.lines)}"
        branch = f"br i1 {condition}, label %{label}, label %{label}.end"
        self._start_block(label, f"{branch}, {note}" if note else branch)
        with self._scope():
            yield
        self._start_block(f"{label}.end")

    def rarely(self, mask: Vector, rare: Callable[[], Vector], usual: Vector) -> Vector:
        """Selects by the mask, and works out `rare` only if some problem needs it."""
        width, condition = max(mask.width, usual.width), mask.any().first()
        skipped, cycles = f"[{usual.spelled(width)}, %{self._block}]", self.cycles
        with self.only_if(condition, _RARELY):
            taken = f"[{mask.select(rare(), usual).name}, %{self._block}]"
        self.cycles = cycles
        text = f"phi {vector_type(usual.dtype, width)} {skipped}, {taken}"
        return Vector(self, self.run(text), usual.dtype, width)

    @contextlib.contextmanager
    def _scope(self) -> Iterator[None]:
        """Forgets the values of blocks that may not run."""
        known = len(self._names)
        yield
        while len(self._names) > known:
            self._names.popitem()

    def _start_block(self, label: str = "", branch: str = "") -> str:
        self._block, self._block_start = label or f"b{len(self.lines)}", len(self.lines)
        self.lines += branch or f"br label %{self._block}", f"{self._block}:"
        return self._block

    def _add_global(self, text: Callable[[str], str]) -> str:
        """Equal ones share their name."""
        self.module.setdefault(key := text(""), text(f"@g{len(self.module)}"))
        return f"@g{[*self.module].index(key)}"
