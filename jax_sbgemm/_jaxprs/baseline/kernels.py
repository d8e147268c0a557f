"""Finds the kernels into which XLA fuses equations, and the fewest bytes that they move.

A kernel ends where its result must lie in memory, and at a reduction whose result is broadcast.
Kernels on one level do not wait for each other, so XLA may merge them and read an array only once.
`x = tanh(A @ x)`, twice over, has two levels, and reads A on each.

The exception is a normalization of rows, such as a softmax. XLA gives that to Triton, whose kernel
may then take in all the reductions of rows around it. In newer versions, any axis counts.
"""

import collections
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from jax.extend import core

from jax_sbgemm._compat import versions
from jax_sbgemm._jaxprs import views
from jax_sbgemm._jaxprs.baseline.fusion import is_apart
from jax_sbgemm._jaxprs.dataflow import Dataflow, count_bytes, variables

_REDUCTIONS = (
    *("reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "reduce_and", "reduce_or"),
    *("argmax", "argmin", "dot_general", "sbgemm"),
)
_PARTIAL_READS = ("slice", "dynamic_slice", "gather", "split", "unstack")
_JOINS = ("concatenate", "stack", "pad")
_MOST_OPERANDS = 96  # Of one of XLA's kernels.
# Random numbers take longer to draw than to store. These are the fewest instructions for each byte
# of a result, and an H100 runs ten of them in the time that it moves a byte.
_INSTRUCTIONS, _INSTRUCTIONS_TO_A_BYTE = {"threefry2x32": 18, "erf_inv": 6}, 10


class Kernel(NamedTuple):
    root: int  # The position of its last equation.
    nbytes: int  # Or as many as take the time of its costly arithmetic.
    launches: int  # 0 if it shares the launch of another on its level.
    reads: Iterable[core.Var]
    ends_at_reduction: bool


class _Value(NamedTuple):
    """How a kernel gets an array."""

    level: int
    reads: Mapping[core.Var, int]  # The arrays in memory that it is computed from, with the bytes.
    written: int = 0  # The bytes to store it, or 0 if it lies in memory.
    is_reduced: bool = False
    are_rows_reduced: bool = False


def is_reduction(equation: Any) -> bool:
    """Says so of a product with a vector too, if it has a sum."""
    if equation.primitive.name not in _REDUCTIONS:
        return False
    return max(map(_size, equation.invars)) > _size(equation.outvars[0])


def ends_kernel(equation: Any) -> bool:
    """Says whether one of XLA's kernels may have to end at it."""
    return is_apart(equation) or is_reduction(equation)


def fused_kernels(dataflow: Dataflow, positions: Collection[int]) -> list[Kernel]:
    """Returns the kernels of some equations. What XLA would fuse from outside costs nothing."""
    kernels = [*(walk := _Walk(dataflow, fuses_rows=False)).kernels(positions)]
    return [*_Walk(dataflow, fuses_rows=True).kernels(positions)] if walk.normalizes else kernels


class _Walk:
    def __init__(self, dataflow: Dataflow, fuses_rows: bool) -> None:
        self._fuses_rows, self.normalizes = fuses_rows, False
        self._dataflow, self._values = dataflow, dict[core.Var, _Value]()
        self._read = collections.defaultdict[int, dict[core.Var, int]](dict)  # On each level.
        self._written = set[core.Var]()

    def kernels(self, positions: Iterable[int]) -> Iterator[Kernel]:
        for nth in positions:
            equation = self._dataflow.equations[nth]
            operands = [*variables(equation.invars)]
            if is_apart(equation):
                level = 1 + max((self._value(each).level for each in operands), default=0)
                self._values |= {x: _Value(level, {x: count_bytes(x)}) for x in equation.outvars}
                continue
            if count := _INSTRUCTIONS.get(equation.primitive.name):
                as_bytes = count * count_bytes(equation.outvars[0]) // _INSTRUCTIONS_TO_A_BYTE
                yield Kernel(nth, as_bytes, launches=0, reads=(), ends_at_reduction=False)
            for each in operands:
                if self._value(each).is_reduced and _is_broadcast(each, equation):
                    self.normalizes |= self._is_normalization(each, equation)
                    yield self._store(each, ends_at_reduction=True)
            level = max((self._value(each).level for each in operands), default=0)
            for each in operands:
                # On a later level, it is read if that moves less than computing it again.
                value = self._value(each)
                if value.level < level and 0 < 2 * value.written < sum(value.reads.values()):
                    yield self._store(each, ends_at_reduction=False)
            for result in equation.outvars:
                self._values[result] = value = self._fused(equation, result)
                consumers = self._dataflow.consumers(result)
                is_needed = any(not each or is_apart(each) for each in consumers)
                is_full = len(value.reads) >= _MOST_OPERANDS
                if value.written and (is_needed or is_full or is_scatter(equation)):
                    yield self._store(result, ends_at_reduction=False)

    def _value(self, variable: core.Var) -> _Value:
        if variable in self._values:
            return self._values[variable]
        source: Any = views.source(variable, self._dataflow, views.ALL)
        # Our kernels read a slice in place, so the array behind one is written out.
        is_whole = source is views.source(variable, self._dataflow, views.WHOLE)
        producer = is_whole and self._dataflow.producer(source)
        if isinstance(source, core.Literal) or (producer and not is_apart(producer)):
            return _Value(0, {})
        return _Value(0, {source: min(count_bytes(source), count_bytes(variable))})

    def _fused(self, equation: Any, result: core.Var) -> _Value:
        name, written = equation.primitive.name, count_bytes(result)
        values = [*map(self._value, variables(equation.invars))]
        if name in views.RESHAPES and values and not values[0].written:
            return values[0]
        level = max((each.level for each in values), default=0)
        if _is_update(equation) and not (values and values[0].written):
            values, written = values[1:], max(map(count_bytes, equation.invars[1:]))
        reads: dict[core.Var, int] = {}
        for array, nbytes in (pair for each in values for pair in each.reads.items()):
            read = min(nbytes, written) if name in _PARTIAL_READS else nbytes
            reads[array] = max(read, reads.get(array, 0))
        reduces = is_reduction(equation)
        of_rows = reduces and _is_of_rows(equation)
        is_reduced = reduces and not (of_rows and self._fuses_rows)
        is_reduced |= any(each.is_reduced for each in values)
        of_rows |= any(each.are_rows_reduced for each in values)
        return _Value(level, reads, written, is_reduced, of_rows)

    def _is_normalization(self, reduced: core.Var, equation: Any) -> bool:
        """Says whether the reduced rows meet an array that comes from the same ones as they do."""
        if equation.primitive.name == "broadcast_in_dim":
            equation = self._dataflow.only_consumer(equation.outvars[0]) or equation
        value, size = self._values[reduced], _size(equation.outvars[0])
        rows = (self._value(x) for x in variables(equation.invars) if _size(x) == size)
        others = (each for each in rows if each is not value)
        return value.are_rows_reduced and any(x.reads.keys() == value.reads.keys() for x in others)

    def _store(self, variable: core.Var, ends_at_reduction: bool) -> Kernel:
        level, reads, written, _, are_rows_reduced = self._values[variable]
        # Views of one reduction share its array.
        array = views.source(variable, self._dataflow, views.WHOLE if ends_at_reduction else ())
        written *= array not in self._written
        self._written.add(array)
        launches, before = int(level not in self._read), self._read[level]
        fresh = {x: nbytes for x, nbytes in reads.items() if nbytes > before.get(x, 0)}
        nbytes = written + sum(nbytes - before.get(x, 0) for x, nbytes in fresh.items())
        before |= fresh
        self._values[variable] = _Value(level + 1, {array: count_bytes(variable)})
        root = self._dataflow.defined_at[variable]
        return Kernel(
            root,
            nbytes,
            launches,
            reads,
            ends_at_reduction or (are_rows_reduced and self._fuses_rows),
        )


def _is_broadcast(operand: core.Var, equation: Any) -> bool:
    """Says whether the equation uses each of the operand's elements several times."""
    if equation.primitive.name in _JOINS or _is_update(equation):
        return False
    return _size(operand) < max(map(_size, (*equation.invars, *equation.outvars)))


def _is_of_rows(reduction: Any) -> bool:
    last = reduction.invars[0].aval.ndim - 1
    axes = [*reduction.params.get("axes", [last])]
    return len(axes) == 1 if versions.XLA_NORMALIZES_ANY_AXIS else axes == [last]


def _is_update(equation: Any) -> bool:
    return equation.primitive.name.startswith(("scatter", "dynamic_update_slice"))


def is_scatter(equation: Any) -> bool:
    """XLA turns a scatter to one place into an update of a slice, which it can fuse."""
    if not equation.primitive.name.startswith("scatter"):
        return False
    return any(size != 1 for size in equation.invars[1].aval.shape[:-1])


def _size(atom: Any) -> int:
    return count_bytes(atom) and atom.aval.size
