"""Writes a kernel that takes one problem at a time, with its team's lanes in a vector.

Nothing is transposed, and the code is a vector's width shorter. But every address has to be known
when compiling: a load is a shuffle of the vectors that were stored, or read from the array.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_sbgemm._ir import dtypes, floor_power_of_two, round_up
from jax_sbgemm._regions.cpu import kernel, ports
from jax_sbgemm._regions.cpu.arithmetic import Arithmetic, parts, whole
from jax_sbgemm._regions.cpu.conversions import convert_real
from jax_sbgemm._regions.cpu.kernel import Kernel
from jax_sbgemm._regions.cpu.memory import LINE_BYTES, stored_type
from jax_sbgemm._regions.cpu.shuffles import Pattern, Sources
from jax_sbgemm._regions.cpu.vectors import BOOL, Function, Vector
from jax_sbgemm._regions.ir import Region
from jax_sbgemm._regions.scalar.code import Buffer, Program, Scalar, TooLong
from jax_sbgemm._regions.scalar.lanes import lane_values
from jax_sbgemm._regions.scalar.opcodes import BARRIERS, Opcode

_OF_LANES = (Opcode.LANE_MASK, Opcode.LANE_FIELDS, Opcode.LANE_TABLE)
_KEPT_VECTORS, _FEWEST_EARLY_VECTORS = 16, 8
# Of its cycles, beside those of a kernel that transposes. With no loops, long code is decoded anew.
_WEIGHT_IF_SHORT, _WEIGHT_IF_LONG, _CACHED_INSTRUCTIONS = 0.75, 1.5, 8000


def write_kernel(region: Region, program: Program, cycles_of_shuffle: float) -> Kernel:
    f, pairs = Function({}), zip(region.buffers(), region.inputs + region.outputs, strict=True)
    arrays = [ports.Array(f, kernel.array(f, nth), access, "0") for nth, access in pairs]
    with f.loop("%groups") as (group, _, _):
        problem = ports.argument(f, "%start") + ports.argument(f, group)
        writer = _Writer(f, program, arrays, problem, cycles_of_shuffle)
        f.cycles = 0  # Addresses are worked out beside the vectors.
        writer.write_body()
        for buffer in program.outputs:
            writer.finish(buffer)
    weight = min(_WEIGHT_IF_SHORT + f.cycles / _CACHED_INSTRUCTIONS, _WEIGHT_IF_LONG)
    return kernel.finished(f, writer.scratch_bytes, f.cycles * weight)


class _Writer:
    """The parts of complex elements count as elements."""

    def __init__(
        self,
        f: Function,
        program: Program,
        arrays: Sequence[ports.Array],
        problem: Vector,
        cycles_of_shuffle: float,
    ) -> None:
        self._f, self._program, self._width, self.scratch_bytes = f, program, program.lanes, 0
        self._arrays = dict(zip(program.inputs + program.outputs, arrays, strict=True))
        self._starts = {buffer: x.problems(problem)[0] for buffer, x in self._arrays.items()}
        self._sources = {
            x.buffer: Sources(self._width, cycles_of_shuffle) for x in program.body if x.buffer
        }
        self._patterns = {each: dict[Pattern, None]() for each in self._sources}
        self._slot = functools.cache(self._spill)
        self._read = functools.lru_cache(_KEPT_VECTORS)(self._read_anew)
        self._unwritten = {x: self._blocks(x) for x in program.outputs}
        self._written = {x: set[int]() for x in program.outputs}
        self._early = {x: self._diverted(x) for x in program.outputs if self._goes_early(x)}
        for each in program.body:
            if each.buffer and each.opcode is Opcode.LOAD:
                self._patterns[each.buffer] |= dict.fromkeys(_patterns(each))
        for buffer in (each for each in program.inputs if each in self._sources):
            for block in self._blocks(buffer):
                pointer, dtype = self._pointer(buffer, block[0]), stored_type(buffer.dtype)
                read = functools.partial(self._read, pointer, dtype, len(block))
                self._sources[buffer].add_whole(read, block)

    def write_body(self) -> None:
        f, values, read = self._f, dict[Scalar, Any](), set[Any]()
        arithmetic = Arithmetic(f.module, self._program)
        for each in (x for x in self._program.body if x.opcode not in BARRIERS):
            operands = [values[x] for x in each.operands]
            if each.opcode is Opcode.LOAD:
                read.add(each.buffer)
                values[each] = whole([self._load(each, x) for x in _patterns(each)])
            elif each.opcode is Opcode.STORE and each.buffer not in read:
                self._store(each, parts(operands[-1]))
            elif each.opcode in _OF_LANES:
                values[each] = f.constants(lane_values(each, self._width))
            elif each.buffer or each.opcode in (Opcode.LOOP, Opcode.VARIABLE, Opcode.SHUFFLE):
                raise TooLong
            else:
                values[each] = arithmetic.write(f, each, operands)
            f.check_length()

    def finish(self, buffer: Buffer) -> None:
        """A result may lie over an operand, so only now may it reach that memory."""
        self._copy_out(buffer)
        if buffer in self._early:
            is_diverted, start = self._early[buffer]
            with self._f.only_if(is_diverted):
                ports.copy_bytes(self._f, start, self._starts[buffer], self._nbytes(buffer))

    def _goes_early(self, buffer: Buffer) -> bool:
        """Says whether each part leaves once it is known, so that stores overlap with work."""
        is_packed = self._arrays[buffer].even_stride() == self._nbytes(buffer)
        is_whole = is_packed and self._is_one_piece(buffer, slice(None))
        return is_whole and len(self._unwritten[buffer]) >= _FEWEST_EARLY_VECTORS

    def _diverted(self, buffer: Buffer) -> tuple[str, str]:
        """Sends it to scratch if it lies over an operand. Returns that test, and its start."""
        f, start, is_over = self._f, self._starts[buffer], "false"
        for each in self._program.inputs:
            arrays = (self._arrays[x].pointer for x in (buffer, each))
            is_same = f.run(f"icmp eq ptr {', '.join(arrays)}")
            is_over = f.run(f"or i1 {is_over}, {is_same}")
        own = self._scratch(self._nbytes(buffer))
        self._starts[buffer] = f.run(f"select i1 {is_over}, ptr {own}, ptr {start}")
        return is_over, start

    def _copy_out(self, buffer: Buffer) -> None:
        """Writes the blocks whose elements are all known."""
        sources, written = self._sources[buffer], self._written[buffer]
        left = self._unwritten[buffer] = [x for x in self._unwritten[buffer] if {*x} - written]
        blocks = [each for each in left if sources.places.keys() >= {*each}]
        for block, vector in zip(blocks, sources.gathered(blocks), strict=True):
            self._write(buffer, block, vector)

    def _write(self, buffer: Buffer, block: Pattern, vector: Vector) -> None:
        self._f.store(self._pointer(buffer, block[0]), vector)
        self._written[buffer].update(block)

    def _load(self, load: Scalar, pattern: Pattern) -> Vector:
        buffer: Any = load.buffer
        if len({*pattern}) == 1:
            vector = self._one_element(buffer, pattern[0])
        elif self._is_in_array(buffer, pattern):
            pointer = self._pointer(buffer, pattern[0])
            vector = self._read(pointer, stored_type(buffer.dtype), self._width)
        else:
            if not self._sources[buffer].is_near(pattern):
                self._transpose(buffer)
            vector = self._sources[buffer].shuffled(pattern)
        return convert_real(vector, BOOL) if buffer.dtype == BOOL else vector

    def _transpose(self, buffer: Buffer) -> None:
        """Gathers all that will be loaded from many vectors at once, to share the shuffles."""
        sources, patterns = self._sources[buffer], self._patterns[buffer]
        far = [x for x in patterns if not (sources.is_near(x) or self._is_in_array(buffer, x))]
        for pattern, vector in zip(far, sources.gathered(far), strict=True):
            sources.add(functools.partial(vector.widened, self._width), {}, pattern)
            if len(far) > _KEPT_VECTORS:
                self._keep_in_scratch(buffer)

    def _one_element(self, buffer: Buffer, element: int) -> Vector:
        """A load broadcasts it for nothing, where a shuffle would take an FMA's turn."""
        f, dtype = self._f, stored_type(buffer.dtype)
        if buffer in self._program.inputs:
            return f.load(self._pointer(buffer, element), dtype, 1)
        source, lane = self._sources[buffer].places[element]
        return f.load(f.offset(self._slot(buffer, source), lane * dtype.itemsize), dtype, 1)

    def _store(self, store: Scalar, stored: Sequence[Vector]) -> None:
        buffer: Any = store.buffer
        when, sources = store.operands[0], self._sources[buffer]
        if when.constant is None and when.opcode is not Opcode.LANE_MASK:
            raise TooLong
        lanes = np.flatnonzero(lane_values(when, self._width)).tolist()
        for pattern, part in zip(_patterns(store), stored, strict=True):
            if not sources.places.keys().isdisjoint(own := {pattern[x]: x for x in lanes}):
                raise TooLong
            vector = convert_real(part, stored_type(buffer.dtype))
            whole = pattern if buffer.has_repeats else None
            sources.add(functools.partial(vector.widened, self._width), own, whole)
            if whole and buffer in self._early and self._is_one_piece(buffer, [*whole]):
                self._write(buffer, whole, sources.vectors[-1]())
            is_kept = buffer not in self._early or self._patterns[buffer]
            if is_kept and buffer.size * len(stored) > _KEPT_VECTORS * self._width:
                self._keep_in_scratch(buffer)
        if buffer in self._early:
            self._copy_out(buffer)

    def _keep_in_scratch(self, buffer: Buffer) -> None:
        """Frees the register of its latest vector."""
        vectors, dtype = self._sources[buffer].vectors, stored_type(buffer.dtype)
        slot = self._slot(buffer, len(vectors) - 1)
        vectors[-1] = functools.partial(self._read, slot, dtype, self._width)

    def _spill(self, buffer: Buffer, source: int) -> str:
        vector = self._sources[buffer].vectors[source]()
        self._f.store(slot := self._scratch(vector.dtype.itemsize * self._width), vector)
        return slot

    def _scratch(self, nbytes: int) -> str:
        start = self._f.offset("%scratch", self.scratch_bytes)
        self.scratch_bytes += round_up(nbytes, LINE_BYTES)
        return start

    def _nbytes(self, buffer: Buffer) -> int:
        return buffer.size * buffer.dtype.itemsize

    def _is_in_array(self, buffer: Buffer, pattern: Pattern) -> bool:
        return buffer in self._program.inputs and self._is_one_piece(buffer, [*pattern])

    def _is_one_piece(self, buffer: Buffer, elements: list[int] | slice) -> bool:
        return bool((np.diff(self._arrays[buffer].places.offsets[elements]) == 1).all())

    def _blocks(self, buffer: Buffer) -> list[Pattern]:
        """Cuts its array's runs into vectors. A run's last two may overlap."""
        blocks = []
        for run in self._arrays[buffer].places.runs:
            size = min(floor_power_of_two(len(run)), self._width)
            starts = (min(at, len(run) - size) for at in range(0, len(run), size))
            blocks += [tuple(run[at : at + size].tolist()) for at in starts]
        return blocks

    def _read_anew(self, pointer: str, dtype: np.dtype, count: int) -> Vector:
        """If tiles of a product shared their loads, LLVM would interleave them and spill."""
        return self._f.load(pointer, dtype, count, is_volatile=True).widened(self._width)

    def _pointer(self, buffer: Buffer, element: int) -> str:
        place = self._arrays[buffer].places.offsets[element] * stored_type(buffer.dtype).itemsize
        return self._f.offset(self._starts[buffer], place)


def _patterns(access: Scalar) -> list[Pattern]:
    count, offset = dtypes.count_parts(access.dtype), access.immediates[0]
    return [tuple((x + offset) * count + nth for x in access.bases) for nth in range(count)]
