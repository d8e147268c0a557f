"""The array IR: the small computation that every problem of a batch goes through.

Its types are one problem's. They keep their rank, with a size of 1 for each batch axis, so the
axes in an op's attributes are those of JAX's equation. `ops.py` has a record for each kind of op,
but for these five:

    load    Reads the problem's part of input `array`. In a loop, an operand picks a step's slice.
    store   Writes output `array` likewise. If it `adds`, it adds to a sum over the batch.
            With `steps`, it is a scatter-add. Its second operand then has the places, as a fetch's.
    for     Runs its block `length` times. The block sees only its arguments: the step's number
            and the op's operands. Its results replace the last operands in the next step.
    while   Has a test and a step, which both take its operands. A problem takes steps until its
            test fails. If the loop `is_uniform`, that is at the same time for all problems.
    switch  Gives the results of the block that its first operand picks. Its blocks see earlier
            values, and may take its operands. It `is_uniform` if all problems pick the same.
"""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from jax_sbgemm._ir import ArrayType

CHUNK_BYTES = 16  # What one instruction moves at most.
_SHORTEST_ROW_BYTES = 64
CONTROL_FLOW = ("for", "while", "switch")

# For each batch axis of a region, the axis of an array that it is. None if the array lacks it.
Placement = tuple[int | None, ...]


class Var(NamedTuple):
    number: int
    type: ArrayType


class Op(NamedTuple):
    kind: str
    operands: tuple[Var, ...]
    results: tuple[Var, ...]
    attributes: tuple[tuple[str, Hashable], ...] = ()
    blocks: tuple["Block", ...] = ()

    @property
    def type(self) -> ArrayType:
        """The type of its first result."""
        return self.results[0].type

    def attribute(self, name: str) -> Any:
        return dict(self.attributes).get(name)


class Block(NamedTuple):
    arguments: tuple[Var, ...]
    ops: tuple[Op, ...]
    results: tuple[Var, ...]

    def walk(self) -> Iterator[Op]:
        """Yields its ops in order, each before those of its blocks."""
        for op in self.ops:
            yield op
            for block in op.blocks:
                yield from block.walk()


class Role(NamedTuple):
    """Describes a product's operand. They come in a formula's order: a, b, alpha, c and beta."""

    labels: str
    conjugate: bool
    is_scale: bool
    is_real: bool  # Whether a scale is known to have no imaginary part.


class Digit(NamedTuple):
    """A problem's or an element's number adds `number // unit % extent * stride` to an address."""

    unit: int
    extent: int
    stride: int


class Strides(NamedTuple):
    """Where an element of a problem lies in its array."""

    problem: tuple[Digit, ...]
    element: tuple[Digit, ...]
    start: int = 0
    step: int = 0  # From one slice of a stack to the next, unless whole slices follow one another.


class Access(NamedTuple):
    """How the problems lie in an array in global memory.

    For an array that a loop reads or stacks, all fields but `steps` describe one step's slice.
    """

    type: ArrayType
    strides: Strides | None = None  # None if whole problems follow one another, or it is shared.
    total: int = 0  # The size of an array that lacks a batch axis or is sliced, and otherwise 0.
    steps: int = 0
    is_sliced: bool = False  # Whether the problems are only a part of the array.
    target: int | None = None  # The region's, if it lies in one and has no buffer of its own.

    @property
    def slices(self) -> int:
        return self.steps or 1

    @property
    def size(self) -> int:
        return math.prod(self.type.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.type.dtype.itemsize

    @property
    def is_shared(self) -> bool:
        return bool(self.total) and not self.strides and self.target is None

    @property
    def chunk(self) -> int:
        """The elements of a strided array that one aligned copy can move, or 0 if scattered."""
        if not self.strides:
            return 0
        (problem, element, start, step), item = self.strides, self.type.dtype.itemsize
        starts = start, step, *(each.stride for each in problem)
        chunk = math.gcd(CHUNK_BYTES // item, self.size, self.total, *starts)
        if all(each.stride == each.unit for each in element):
            return chunk
        # Long rows will do too, such as those of one of a layer's heads.
        *outer, row = element
        chunk = math.gcd(chunk, row.extent, *(each.stride for each in outer))
        is_long = row.stride == row.unit == 1 and row.extent * item >= _SHORTEST_ROW_BYTES
        return chunk if is_long and chunk * item == CHUNK_BYTES else 0

    def flat_shape(self, rows: int) -> tuple[int, ...]:
        """A handler sees a row for each problem, or a flat array if a batch axis is lacking."""
        return (self.total * self.slices,) if self.total else (rows, self.size * self.slices)

    def moved_bytes(self, problems: int) -> int:
        count = min(self.size * problems, self.total or math.inf)
        return int(count) * self.slices * self.type.dtype.itemsize


class Region(NamedTuple):
    body: Block
    inputs: tuple[Access, ...]
    outputs: tuple[Access, ...]
    sums: tuple[Access, ...] = ()  # Results that are added up over the batch.
    tables: tuple[Access, ...] = ()  # Whole arrays, from which it fetches.
    targets: tuple[Access, ...] = ()  # Whole arrays that it updates in place.

    @property
    def operands(self) -> list[Access]:
        """Those of its call."""
        return [*(x for x in self.inputs if x.target is None), *self.tables, *self.targets]

    @property
    def results(self) -> list[Access]:
        return [*(x for x in self.outputs if x.target is None), *self.targets, *self.sums]

    @property
    def aliases(self) -> list[tuple[int, int]]:
        """Each target's operand and result."""
        ends = len(self.operands), len(self.results) - len(self.sums)
        return [(ends[0] - nth, ends[1] - nth) for nth in range(len(self.targets), 0, -1)]

    def buffers(self) -> list[int]:
        """Returns the call's buffer for each input, output and sum, and then for each table."""
        count, targets = len(self.operands), [result for _, result in self.aliases]
        operands, results = itertools.count(), itertools.count(count)

        def numbers(accesses: Sequence[Access], own: Iterator[int]) -> list[int]:
            return [next(own) if x.target is None else count + targets[x.target] for x in accesses]

        ports = numbers(self.inputs, operands) + numbers(self.outputs, results)
        sums = [next(results) + len(self.targets) for _ in self.sums]
        return ports + sums + numbers(self.tables, operands)

    def moved_bytes(self, problems: int) -> int:
        return sum(each.moved_bytes(problems) for each in self.inputs + self.outputs + self.tables)
