"""Writes a region's code as a module of LLVM's IR. Only integers and fixed names go in.

ffi_src/cpu_handler.cc calls its one function for each part of the batch.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax_sbgemm._ir import dtypes
from jax_sbgemm._kernels.calibration import CPU_ELEMENT
from jax_sbgemm._regions.cpu import analysis, memory, ports
from jax_sbgemm._regions.cpu.arithmetic import Arithmetic, parts, whole
from jax_sbgemm._regions.cpu.conversions import convert, convert_real
from jax_sbgemm._regions.cpu.memory import Scratch, stored_type
from jax_sbgemm._regions.cpu.vectors import I32, I64, Function, Vector
from jax_sbgemm._regions.ir import Region
from jax_sbgemm._regions.scalar.code import Buffer, Program, Scalar
from jax_sbgemm._regions.scalar.opcodes import BARRIERS, Opcode

_COMMON = "ptr %buffers, ptr noalias dereferenceable({}) %scratch, i32 %problems"
# A frame of spilled vectors may span many pages.
_ATTRIBUTES = 'attributes #0 = { noinline nounwind "probe-stack"="inline-asm" }'
_CYCLES_OF_A_COPY = 15
_CYCLES_OF_AN_INDEX = 0.1  # Other units work it out, beside those for vectors.
_BYTES_OF_A_WAY = 4096  # Problems that lie so far apart evict one another from the cache.


class Kernel(NamedTuple):
    source: str
    scratch_bytes: int
    cycles: float  # For one group of problems, with its arrays in the cache.


def write_kernel(region: Region, program: Program, width: int) -> Kernel:
    writer = _Writer(region, program, width)
    body, main = Function(writer.module), Function(writer.module)
    body.index_cycles = _CYCLES_OF_AN_INDEX if width > 1 else 1
    writer.write_block(body, program.body)
    name = body.define(f"{_COMMON.format(writer.scratch.nbytes)}, i32 %first")
    # Only this function copies the inputs, so that the body can take them for invariant.
    for buffer in program.sums:
        writer.clear(main, buffer)
    with main.loop("%groups") as (group, _, _):
        main.do(f"%first = add i32 %start, {main.run(f'mul i32 {group}, {width}')}")
        writer.copy_whole(main, program.inputs)
        main.do(f"call void {name}(ptr %buffers, ptr %scratch, i32 %problems, i32 %first)")
        writer.copy_whole(main, program.outputs)
    for buffer in program.sums:
        writer.add_up(main, buffer)
    return finished(main, writer.scratch.nbytes, body.cycles + main.cycles)


def array(f: Function, nth: int) -> str:
    return f.run(f"load ptr, ptr {f.offset('%buffers', 8 * nth)}", 0)


def finished(main: Function, scratch_bytes: int, cycles: float) -> Kernel:
    parameters = f"{_COMMON.format(scratch_bytes or 1)}, i32 %part, i32 %start, i32 %groups"
    main.define(parameters, name="@sbgemm")
    return Kernel("\n".join([*main.module.values(), _ATTRIBUTES]), scratch_bytes, cycles)


class _Writer:
    def __init__(self, region: Region, program: Program, width: int) -> None:
        self.module, self.scratch, self._width = dict[str, str](), Scratch(program, width), width
        self._inputs, self._values = program.inputs, dict[Scalar, Any]()
        self._varying, self._arithmetic = (
            analysis.varying(program),
            Arithmetic(self.module, program),
        )
        buffers = [*program.inputs, *program.outputs, *program.sums]
        accesses = zip(region.buffers(), region.inputs + region.outputs + region.sums, strict=False)
        self._tables = region.buffers()[len(buffers) :]
        self._arrays = dict(zip(buffers, accesses, strict=True))
        self._copy_function = functools.cache(functools.partial(ports.define_copy, self.module))
        self._fetch_function = functools.cache(functools.partial(ports.define_fetch, self.module))

    def write_block(self, f: Function, block: Sequence[Scalar]) -> None:
        for each in (x for x in block if x.opcode not in (*BARRIERS, Opcode.AWAIT_COPIES)):
            f.check_length()
            f.repeats = each.repeats
            if each.opcode is Opcode.LOOP:
                self._loop(f, each)
            elif each.opcode is not Opcode.ASSIGN:
                self._values[each] = self._write(f, each, *(self._values[x] for x in each.operands))

    def copy_whole(self, f: Function, buffers: Sequence[Buffer]) -> None:
        """A loop copies the slices of its stacks itself."""
        for buffer in (each for each in buffers if not self._arrays[each][1].steps):
            self._copy(f, buffer, "0")

    def clear(self, f: Function, buffer: Buffer) -> None:
        self.module["memset"] = "declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)"
        own, nbytes = self._own(f, buffer), buffer.size * buffer.dtype.itemsize * self._width
        f.do(f"call void @llvm.memset.p0.i64(ptr {own}, i8 0, i64 {nbytes}, i1 0)")

    def add_up(self, f: Function, buffer: Buffer) -> None:
        """Stores the sum of the lanes, as this part's term of the sum over the batch."""
        dtype, count = stored_type(buffer.dtype), buffer.size * dtypes.count_parts(buffer.dtype)
        part = ports.argument(f, "%part").cast("sext", I64) * (count * dtype.itemsize)
        terms = f.offset(self._array(f, buffer), part.first())
        with f.loop(str(count)) as (counter, _, _):
            at = ports.argument(f, counter).cast("sext", I64) * dtype.itemsize
            own = f.offset(self._own(f, buffer), (at * self._width).first())
            total = f.load(own, dtype, self._width)
            while half := total.width // 2:
                low, high = (f.shuffled([total], range(x, x + half)) for x in (0, half))
                total = low + high
            f.store(f.offset(terms, at.first()), total)

    def _write(self, f: Function, instruction: Scalar, *operands: Any) -> Any:
        buffer: Any = instruction.buffer
        immediates = instruction.immediates
        match instruction.opcode:
            case Opcode.VARIABLE | Opcode.READ:
                return operands[0]
            case Opcode.HAS_PROBLEM:
                left = ports.argument(f, "%problems") - ports.argument(f, "%first")
                return memory.lane_numbers(f, self._width) < left
            case Opcode.PROBLEM:
                first, problems = (ports.argument(f, x) for x in ("%first", "%problems"))
                return ports.problem_numbers(first, problems, self._width)
            case Opcode.FETCH_WINDOW:
                return self._fetch(f, buffer, operands[0], *immediates)
            case Opcode.LOAD:
                choices = self._choices_of(instruction.operands[0])
                return whole(self.scratch.load(buffer, operands[0], immediates[0], choices))
            case Opcode.STORE:
                (when, at, value), (condition, index, _) = operands, instruction.operands
                stored = parts(value), None if condition.constant else when
                return self.scratch.store(
                    buffer, at, immediates[0], self._choices_of(index), *stored
                )
            case Opcode.COPY_IN | Opcode.COPY_OUT:
                return self._copy(f, buffer, operands[0].first())
            case Opcode.BREAK_UNLESS:
                return f.leave_unless(operands[0].first())
        return self._arithmetic.write(f, instruction, operands)

    def _loop(self, f: Function, loop: Scalar) -> None:
        values, assigned = (
            self._values,
            [x.operands for x in loop.block if x.opcode is Opcode.ASSIGN],
        )
        count = convert(values[loop.operands[0]], I32).first() if loop.operands else None  # type: ignore[union-attr]
        initial = [(x, part) for x, _ in assigned for part in parts(values[x])]
        widths = [self._width if x in self._varying else 1 for x, _ in initial]
        with f.loop(count, [part for _, part in initial], widths) as (counter, carried, following):
            rest, values[loop] = iter(carried), ports.argument(f, counter)
            for variable, _ in assigned:
                values[variable] = whole([next(rest) for _ in parts(values[variable])])
            self.write_block(f, loop.block)
            following += (part for _, new in assigned for part in parts(values[new]))

    def _choices_of(self, index: Scalar) -> list[int]:
        return sorted(self._arithmetic.choices.of(index))

    def _copy(self, f: Function, buffer: Buffer, step: str) -> None:
        access = self._arrays[buffer][1]
        name = self._copy_function(access, self._width, buffer in self._inputs)
        pointers = f"ptr {self._array(f, buffer)}, ptr {self._own(f, buffer)}"
        elements = (
            buffer.size * dtypes.count_parts(buffer.dtype) / (1 if buffer.stride else self._width)
        )
        elements *= 3 if buffer.stride and access.nbytes % _BYTES_OF_A_WAY == 0 else 1
        cycles = _CYCLES_OF_A_COPY + CPU_ELEMENT * elements
        f.do(f"call void {name}({pointers}, i32 {step}, i32 %first, i32 %problems)", cycles)

    def _fetch(self, f: Function, buffer: Buffer, at: Vector, table: int, *offsets: int) -> None:
        name = self._fetch_function(buffer.dtype, offsets, self._width)
        pointers = f"ptr {array(f, self._tables[table])}, ptr {self._own(f, buffer)}"
        cycles = (
            _CYCLES_OF_A_COPY
            + self._width
            + CPU_ELEMENT * buffer.size * dtypes.count_parts(buffer.dtype)
        )
        f.do(f"call void {name}({pointers}, {convert_real(at, I64).typed(self._width)})", cycles)

    def _array(self, f: Function, buffer: Buffer) -> str:
        return array(f, self._arrays[buffer][0])

    def _own(self, f: Function, buffer: Buffer) -> str:
        return f.offset("%scratch", self.scratch.offsets[buffer])
