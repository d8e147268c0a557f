"""Prints the scalar IR, and verifies that it is well formed."""

import itertools
from collections.abc import Iterator, Sequence

from jax_sbgemm._ir import dtypes
from jax_sbgemm._regions.scalar.code import BOOL, INDEX, Buffer, Program, Scalar, walk
from jax_sbgemm._regions.scalar.opcodes import PREDICATED, READS, WITHOUT_VALUE, WRITES, Opcode

_ON_ONE_DTYPE = {Opcode.ADD, Opcode.SUB, Opcode.FMA, Opcode.FMS, Opcode.READ, Opcode.ASSIGN}


def show(program: Program) -> str:
    """Constants are written where they are used."""
    names, numbers = dict[Scalar, str](), itertools.count()
    for each in walk(program.body):
        if each.opcode not in WITHOUT_VALUE:
            names[each] = f"%{next(numbers)}" if each.constant is None else str(each.constant)

    def lines(block: Sequence[Scalar], indent: str) -> Iterator[str]:
        for each in (x for x in block if x.constant is None):
            parts = [*map(names.__getitem__, each.operands), *(f"#{x}" for x in each.immediates)]
            if each.buffer:
                parts.insert(0, f"b{each.buffer.number}")
            dtype = dtypes.short_name(each.dtype.base)
            result = f"{names[each]}: {dtype} = " if each in names else ""
            yield f"{indent}{result}{each.opcode} {', '.join(parts)}".rstrip()
            yield from lines(each.block, indent + "  ")

    def listed(buffers: Sequence[Buffer]) -> str:
        return ", ".join(f"b{x.number}: {dtypes.short_name(x.dtype)}[{x.count}]" for x in buffers)

    signature = f"({listed(program.inputs)}) -> ({listed(program.outputs + program.sums)})"
    return "\n".join([f"{program.lanes} lanes {signature}", *lines(program.body, "  ")])


def verify(program: Program) -> None:
    """Raises ValueError, with the first instruction that is malformed."""
    stored = {*program.inputs, *program.sums}
    stored.update(x.buffer for x in walk(program.body) if x.buffer and x.opcode in WRITES)

    def check(block: Sequence[Scalar], visible: set[Scalar]) -> None:
        for each in block:
            if fault := _fault(each, visible, stored):
                raise ValueError(f"{each.opcode} {fault}")
            if each.block:
                check(each.block, visible | {each})
            elif each.opcode not in WITHOUT_VALUE:
                visible.add(each)

    check(program.body, set())
    if not stored.issuperset(program.outputs):
        raise ValueError("an output is never stored")


def _fault(instruction: Scalar, visible: set[Scalar], stored: set[Buffer]) -> str:
    opcode, dtype, buffer = instruction.opcode, instruction.dtype, instruction.buffer
    types = [each.dtype for each in instruction.operands]
    if not visible.issuperset(instruction.operands):
        return "uses a value that is not defined there"
    if opcode in (*PREDICATED, Opcode.SELECT, Opcode.BREAK_UNLESS) and types[0] != BOOL:
        return "has a condition that is no bool"
    values = types if opcode in _ON_ONE_DTYPE else []
    values = {Opcode.SELECT: types[1:], Opcode.STORE: types[2:]}.get(opcode, values)
    if any(each != dtype for each in values):
        return "mixes dtypes"
    if opcode in (Opcode.READ, Opcode.ASSIGN) and instruction.operands[0].opcode != Opcode.VARIABLE:
        return "needs a variable"
    if opcode in READS and buffer not in stored:
        return "reads a buffer that is never stored"
    if buffer and instruction.bases:
        last = max(instruction.bases) + instruction.immediates[0]
        if types[opcode is Opcode.STORE] != INDEX or last >= buffer.size:
            return "has a bad address"
    return ""
