"""A ragged formula as the product kernels see it: one group's product, and a few more axes."""

import math
from collections.abc import Container
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from jax_sbgemm._ir import ArrayType, Formula, Operand, Term, without
from jax_sbgemm._ir.geometry import find_geometry
from jax_sbgemm._ir.ragged import GROUPS, INDEX, ROWS, RaggedFormula
from jax_sbgemm._kernels.common.problem import NONE, PARTIAL, Buffer, Problem, lookup_of

# The labels of the further axes. The second and third only carry a `Cut`'s sizes.
PARTS, STRETCH, SHORT, PARTIALS = "*", "^", "<", "+"
TABLES = {"A": "1", "B": "2", "D": "3"}  # The rows that an array with a lookup has itself.
ENDS = "Ends"  # The role of where each group ends.
_FEWEST_PARTIALS = 8
_LARGEST_CACHED_BYTES = 24 << 20  # Half of an H100's L2.


@dataclass(frozen=True, kw_only=True)
class RaggedProblem(Problem):
    """Its geometry is that of the formula which was planned. `ragged` may have other rows."""

    ragged: RaggedFormula
    has_partials: bool  # Whether a group's sum may be taken in several parts.

    @cached_property
    def axes(self) -> tuple[str, ...]:
        tables = (TABLES[role] for role in self.looked_up)
        return (*super().axes, GROUPS, PARTS, STRETCH, SHORT, PARTIALS, *tables)

    @cached_property
    def ragged_axis(self) -> int:  # type: ignore[override]
        return self.axes.index(ROWS)

    @cached_property
    def looked_up(self) -> list[str]:
        return [role for role, x in zip("ABD", self.ragged.lookups, strict=True) if x is not None]

    @cached_property
    def extents(self) -> tuple[int, ...]:
        """With the rows of an average group."""
        rows, groups = self.ragged.shape(ROWS + GROUPS)
        sizes = self.geometry.sizes | {ROWS: max(rows // groups, 2), GROUPS: groups}
        return tuple(math.prod(sizes.get(label, 1) for label in axis) for axis in self.axes)

    def is_matrix_axis(self, axis: int) -> bool:
        return axis != self.ragged_axis

    @cached_property
    def buffers(self) -> dict[str, Buffer]:
        formula, buffers = self.geometry.formula, {}
        for role, operand in zip("ABD", (*formula.terms[0].factors, formula.result), strict=True):
            strides = tuple(self.geometry.stride(operand, axis) for axis in self.axes)
            ragged_axis = self.ragged_axis if ROWS in operand.labels else NONE
            table_axis = self.axes.index(TABLES[role]) if role in self.looked_up else NONE
            buffers[role] = Buffer(operand, operand.value.dtype, strides, ragged_axis, table_axis)
        if self.has_partials:
            by_axis = dict(enumerate(buffers["D"].strides))
            by_axis[self.axes.index(PARTIALS)] = by_axis.pop(self.axes.index(GROUPS))
            strides = tuple(by_axis.get(axis, 0) for axis in range(len(self.axes)))
            buffers[PARTIAL] = Buffer(formula.result, formula.accumulator, strides)
        return buffers

    @property
    def roles(self) -> tuple[str, ...]:
        return (*self.buffers, ENDS, *map(lookup_of, self.looked_up))

    def labels_and_dtype(self, role: str) -> tuple[str, np.dtype]:
        """Of a buffer, as the handler sees it."""
        if role not in self.buffers:
            return self.ragged.sizes.labels if role == ENDS else ROWS, INDEX
        labels, dtype = self.buffers[role].operand.labels, self.buffers[role].dtype
        if role in self.looked_up:
            return labels.replace(ROWS, TABLES[role]), dtype
        return labels.replace(GROUPS, PARTIALS) if role == PARTIAL else labels, dtype

    def moved_bytes(self, roles: Container[str]) -> int:
        arrays = zip("ABD", (self.ragged.a, self.ragged.b, self.ragged.result), strict=True)
        return sum(self._moved_bytes(each) for role, each in arrays if role in roles)

    def _moved_bytes(self, array: Operand) -> int:
        """A row that is looked up again comes from the cache, if the whole table fits there."""
        viewed = self.ragged.extent(array.labels) * array.value.dtype.itemsize
        return min(viewed, array.nbytes) if array.nbytes <= _LARGEST_CACHED_BYTES else viewed


def partial_bytes(ragged: RaggedFormula) -> int:
    """Of one partial sum."""
    return ragged.extent(without(ragged.labels, GROUPS)) * ragged.accumulator.itemsize


def most_partials(ragged: RaggedFormula) -> int:
    """So that they take no more than half as much memory as the factors."""
    return (ragged.a.nbytes + ragged.b.nbytes) // 2 // partial_bytes(ragged)


def labelled(ragged: RaggedFormula) -> Formula:
    """For its geometry. As a scale's, the sizes' labels cannot run within a matrix."""
    extents = ragged.extents
    extents |= {label: max(extents[label], 2) for label in (ROWS, GROUPS)}
    a, b, sizes = (
        replace(x, value=ArrayType(tuple(map(extents.__getitem__, x.labels)), x.value.dtype))
        for x in ragged.operands
    )
    product = Term((a, b), sizes)
    return Formula((product,), ragged.labels, ragged.dtype, ragged.accumulator, ragged.precision)


def problem_of(ragged: RaggedFormula) -> RaggedProblem:
    """The rows are a matrix's own if they can be, and else the axis that a block groups along."""
    geometry = find_geometry(labelled(ragged), apart=ROWS + GROUPS)
    batch, summed = (tuple(x for x in y if x != GROUPS) for y in (geometry.batch, geometry.summed))
    return RaggedProblem(
        replace(geometry, batch=batch, summed=summed),
        ROWS * (ROWS in batch + summed),
        ragged=ragged,
        has_partials=ragged.sums_rows and most_partials(ragged) >= _FEWEST_PARTIALS,
    )
