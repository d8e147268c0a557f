"""Writes the instructions that touch no buffer and end no block."""

import collections
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_sbgemm._ir.dtypes import count_parts
from jax_sbgemm._regions.cpu import memory
from jax_sbgemm._regions.cpu.analysis import Choices
from jax_sbgemm._regions.cpu.complexes import Complex
from jax_sbgemm._regions.cpu.conversions import convert
from jax_sbgemm._regions.cpu.instructions import ON_COMPLEX, ON_REALS
from jax_sbgemm._regions.cpu.vectors import Function, Vector, vector_type
from jax_sbgemm._regions.scalar.code import Program, Scalar, bits_type, walk
from jax_sbgemm._regions.scalar.opcodes import Opcode

# A call spills every vector register. So a function has to be long, and to save many lines.
_SHORTEST_CALLED, _FEWEST_SAVED_LINES = 30, 3000
_CYCLES_OF_A_CALL = 10
_MAY_BE_LONG = {
    Opcode(name)
    for names in (
        "div abs sign sqrt cbrt pow exp exp2 expm1 log log2 log1p logistic erf erfc erf_inv",
        "sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh",
    )
    for name in names.split()
}


class Arithmetic:
    def __init__(self, module: dict[str, str], program: Program) -> None:
        self.choices, self._module = Choices(), module
        self._counts = collections.Counter((x.opcode, x.dtype) for x in walk(program.body))
        self._callee = functools.cache(self._define)

    def write(self, f: Function, instruction: Scalar, operands: Sequence[Any]) -> Any:
        match opcode := instruction.opcode:
            case Opcode.CONSTANT:
                return whole([f.constant(each[0], each.dtype) for each in _tables(instruction)])
            case Opcode.TABLE:
                own = sorted(self.choices.of(instruction.operands[0]))
                return whole([memory.look_up(x, operands[0], own) for x in _tables(instruction)])
            case Opcode.CONVERT:
                return convert(operands[0], instruction.dtype)
        if opcode not in _MAY_BE_LONG:
            return _inline(opcode, operands, instruction.immediates)
        given = [part for each in operands for part in parts(each)]
        width, types = max(x.width for x in given), tuple(x.dtype for x in instruction.operands)
        if not (callee := self._callee(opcode, instruction.dtype, types, width or 1)):
            return _inline(opcode, operands, ())
        name, result, cycles = callee
        arguments = ", ".join(each.typed(width) for each in given)
        text = f"call {vector_type(result.dtype, result.width)} {name}({arguments})"
        joined, size = f.emit(result.dtype, result.width, text, cycles), width or 1
        firsts = range(0, result.width, size)
        return whole([f.shuffled([joined], range(x, x + size), cycles=0) for x in firsts])

    def _define(
        self, opcode: Opcode, dtype: np.dtype, types: Sequence[np.dtype], width: int
    ) -> tuple[str, Vector, float] | None:
        """Returns the function's name, its result with any two parts joined, and its cycles."""
        f, names = Function(self._module), map("%x{}".format, itertools.count())
        operands = [
            [Vector(f, next(names), memory.stored_type(x), width) for _ in range(count_parts(x))]
            for x in types
        ]
        result = parts(_inline(opcode, [*map(whole, operands)], ()))
        length, count = len(f.lines), self._counts[opcode, dtype]
        if length < _SHORTEST_CALLED or length * count < _FEWEST_SAVED_LINES:
            return None
        joined = f.shuffled([x.widened(width) for x in result], range(width * len(result)))
        parameters = ", ".join(part.typed() for each in operands for part in each)
        return f.define(parameters, joined), joined, f.cycles + _CYCLES_OF_A_CALL


def _inline(opcode: Opcode, operands: Sequence[Any], immediates: Sequence[int]) -> Any:
    is_complex = any(isinstance(each, Complex) for each in operands)
    return (ON_COMPLEX if is_complex else ON_REALS)[opcode](*operands, *immediates)


def parts(value: Vector | Complex) -> list[Vector]:
    return [*value] if isinstance(value, Complex) else [value]


def whole(parts: Sequence[Vector]) -> Vector | Complex:
    return Complex(*parts) if len(parts) > 1 else parts[0]


def _tables(instruction: Scalar) -> Sequence[np.ndarray]:
    """Returns the constants in its immediates: their real parts, and any imaginary ones."""
    numbers = np.array(instruction.immediates, bits_type(instruction.dtype)).view(instruction.dtype)
    return (numbers.real, numbers.imag) if numbers.dtype.kind == "c" else (numbers,)
