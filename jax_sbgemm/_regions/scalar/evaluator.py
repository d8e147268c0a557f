"""Runs the scalar IR in NumPy, so that a lowering rule is tested without a compiler.

All problems form one block, and all lanes run in step. So it cannot find a missing barrier.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_sbgemm._regions.scalar.code import Buffer, Program, Scalar, bits_type
from jax_sbgemm._regions.scalar.lanes import lane_values
from jax_sbgemm._regions.scalar.opcodes import WITHOUT_VALUE, Opcode
from jax_sbgemm._regions.scalar.semantics import SEMANTICS, convert, pivot_key


def evaluate(
    program: Program, problems: int, inputs: Sequence[np.ndarray], tables: Sequence[np.ndarray] = ()
) -> list[np.ndarray]:
    """Returns the outputs, then each problem's term of each sum, and then the scatters' places.

    A table is flat. Other arrays have the axes (slice, problem, element), and only a loop's stack
    has several slices.
    """
    machine = _Machine(program, problems, inputs, tables)
    with np.errstate(all="ignore"):
        machine.run(program.body)
    return [*map(machine.result, [*program.outputs, *program.sums, *program.places.values()])]


class _Machine:
    """Each value has the axes (problem, lane)."""

    def __init__(
        self,
        program: Program,
        problems: int,
        inputs: Sequence[np.ndarray],
        tables: Sequence[np.ndarray],
    ) -> None:
        self._shape, self._tables = (problems, program.lanes), tables
        self._problem, self._lane = np.indices(self._shape)
        self._inputs = dict(zip(program.inputs, inputs, strict=True))
        self._slices: dict[Buffer, dict[int, np.ndarray]] = {}
        self._values: dict[Scalar, np.ndarray] = {}
        self._memory: dict[Buffer, np.ndarray] = {}
        for buffer in program.inputs:
            self._copy_in(buffer, 0)
        for buffer in program.sums:
            self._contents(buffer)[:] = 0

    def run(self, block: Sequence[Scalar]) -> bool:
        """Returns False if it breaks."""
        for each in block:
            operands = [self._values[x] for x in each.operands]
            if each.opcode is Opcode.LOOP:
                for step in range(np.unique(operands[0]).item()) if operands else itertools.count():
                    self._values[each] = np.full(self._shape, step, each.dtype)
                    if not self.run(each.block):
                        break
            elif each.opcode is Opcode.BREAK_UNLESS:
                if not np.unique(operands[0]).item():
                    return False
            elif each.opcode in WITHOUT_VALUE:
                self._act(each, *operands)
            elif each.opcode is Opcode.MMA:
                self._values[each] = _mma(*operands)
            else:
                value = convert(self._compute(each, *operands), each.dtype)
                self._values[each] = np.broadcast_to(value, self._shape)
        return True

    def result(self, buffer: Buffer) -> np.ndarray:
        slices = self._slices.get(buffer) or {0: self._copy_out(buffer)}
        return np.stack([slices[step] for step in range(len(slices))])

    def _compute(self, instruction: Scalar, *operands: np.ndarray) -> Any:
        lane, immediates = self._lane, instruction.immediates
        match instruction.opcode:
            case Opcode.CONSTANT | Opcode.TABLE:
                table = np.array(immediates, bits_type(instruction.dtype)).view(instruction.dtype)
                return table[operands]
            case Opcode.HAS_PROBLEM:
                return True
            case Opcode.LANE_MASK | Opcode.LANE_TABLE | Opcode.LANE_FIELDS:
                return lane_values(instruction, self._shape[1])
            case Opcode.PROBLEM:
                return self._problem
            case Opcode.FETCH:
                return self._tables[immediates[0]][operands[0] + immediates[1]]
            case Opcode.LOAD:
                assert instruction.buffer
                return self._contents(instruction.buffer)[
                    self._problem, operands[0] + immediates[0]
                ]
            case Opcode.VOTE | Opcode.WARP_VOTE:
                return operands[0].any()
            case Opcode.SHUFFLE:
                (width,), (value, source) = immediates, operands
                return value[self._problem, lane // width * width + source % width]
            case Opcode.FIRST_LANE:
                return _over_lanes(np.argmax, operands[0], immediates[0])
            case Opcode.FIND_PIVOT:
                return _find_pivot(operands, *immediates)
        return SEMANTICS[instruction.opcode](*operands, *immediates)

    def _act(self, instruction: Scalar, *operands: np.ndarray) -> None:
        buffer: Any = instruction.buffer
        match instruction.opcode:
            case Opcode.ASSIGN:
                self._values[instruction.operands[0]] = operands[1]
            case Opcode.STORE:
                when, base, value = operands
                address = base[when] + instruction.immediates[0]
                self._contents(buffer)[self._problem[when], address] = value[when]
            case Opcode.COPY_IN:
                self._copy_in(buffer, operands[0][0, 0])
            case Opcode.COPY_OUT:
                self._slices.setdefault(buffer, {})[operands[0][0, 0]] = self._copy_out(buffer)

    def _contents(self, buffer: Buffer) -> np.ndarray:
        """What was never stored has all its bits set, which is NaN in a float."""
        if buffer not in self._memory:
            bits = np.full((self._shape[0], buffer.size * buffer.dtype.itemsize), 0xFF, np.uint8)
            self._memory[buffer] = bits.view(buffer.dtype)
        return self._memory[buffer]

    def _copy_in(self, buffer: Buffer, step: int) -> None:
        addresses = buffer.address(np.arange(buffer.count))
        self._contents(buffer)[:, addresses] = self._inputs[buffer][step]

    def _copy_out(self, buffer: Buffer) -> np.ndarray:
        return self._contents(buffer)[:, buffer.address(np.arange(buffer.count))]


def _over_lanes(reduce: Any, values: np.ndarray, width: int) -> np.ndarray:
    """Gives each lane the reduction over its run of `width` lanes."""
    return np.repeat(reduce(values.reshape(len(values), -1, width), -1), width, 1)


def _find_pivot(operands: Sequence[np.ndarray], width: int, rows: int) -> np.ndarray:
    count = len(operands) // 2
    entries, positions = np.stack(operands[:count]), np.stack(operands[count:-1])
    keys = pivot_key(entries, positions, operands[-1], rows)
    is_largest = keys == _over_lanes(np.max, keys.max(0), width)
    return _over_lanes(np.min, np.where(is_largest, positions, rows).min(0), width)


def _mma(*operands: np.ndarray) -> np.ndarray:
    """Adds a product to each warp's 16x8 sums. lower/mma_sums.py has the layout."""
    lanes = np.stack(operands, -1, dtype=float, casting="unsafe").reshape(-1, 8, 4, len(operands))
    sums, a, b = np.split(lanes, [4, 4 + 2 * (terms := len(operands) // 3 - 1)], -1)
    a = a.reshape(-1, 8, 4, terms, 2)
    product = np.einsum("wgqkh,wnqk->wgnh", a, b).reshape(-1, 8, 4, 2, 2).swapaxes(-1, -2)
    total = sums + product.reshape(sums.shape)
    return total.reshape(*operands[0].shape, 4).astype(operands[0].dtype)
