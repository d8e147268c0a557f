"""A formula as a kernel sees it: numbered axes, and buffers named by their roles."""

import itertools
import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from jax_sbgemm._ir import Operand
from jax_sbgemm._ir.geometry import Geometry

# A tile spans the first four axes. GROUP is the batch axis along which a block takes several
# matrices, its members. SPLIT numbers the partial sums of split-K. Other batch axes follow.
NONE, ROW, COLUMN, K, GROUP, SPLIT = range(-1, 5)
# A weight is an alpha that varies within the sum. A ragged sum writes some blocks' results as
# partial sums, in place of D.
PARTIAL = "Partial"
RESULTS = ("D", PARTIAL)
ROLES = ("A", "B", "Weight", "Alpha", "C", "Beta", *RESULTS)


def lookup_of(role: str) -> str:
    """The role of the indices through which another is read or written."""
    return f"LookupOf{role}"


class Buffer(NamedTuple):
    operand: Operand
    dtype: np.dtype
    strides: tuple[int, ...]  # Along each axis, and 0 along those that it lacks.
    ragged_axis: int = NONE  # Along it, a tile may start anywhere.
    table_axis: int = NONE  # If its rows along that axis are looked up: the one that they lie on.

    def bytes_within(self, sizes: Sequence[int]) -> int:
        return self.dtype.itemsize * math.prod(itertools.compress(sizes, self.strides))


class TileShape(NamedTuple):
    sizes: tuple[int, ...]  # Along ROW, COLUMN, K and GROUP.
    whole: tuple[bool, ...]  # For each, whether the kernel may rely on that being the whole axis.
    # Where the members share one factor, the other's may be joined into one tall or wide matrix.
    merged_axis: int = NONE

    def merged_size(self, axis: int) -> int:
        return self.sizes[axis] * (self.sizes[GROUP] if axis == self.merged_axis else 1)

    @property
    def mnk(self) -> tuple[int, int, int]:
        return self.merged_size(ROW), self.merged_size(COLUMN), self.sizes[K]


@dataclass(frozen=True)
class Problem:
    geometry: Geometry
    group: str  # The labels of GROUP.
    split: bool = False  # Whether D has a leading SPLIT axis.

    ragged_axis: ClassVar[int] = NONE

    @cached_property
    def axes(self) -> tuple[str, ...]:
        """The labels of each."""
        geometry = self.geometry
        others = (axis for axis in (*geometry.batch, *geometry.summed) if axis != self.group)
        return (geometry.row, geometry.column, geometry.k, self.group, "", *others)

    @cached_property
    def extents(self) -> tuple[int, ...]:
        return tuple(map(self.geometry.extent, self.axes))

    @property
    def group_is_summed(self) -> bool:
        return self.group in self.geometry.summed

    def is_matrix_axis(self, axis: int) -> bool:
        """As against a matrix's axis that a batch has merged with, whose extent may be anything."""
        if self.geometry.batch or self.geometry.summed or len(self.axes[axis]) <= 1:
            return True
        return self.extents[axis] < max(self.extents[:3])

    @property
    def roles(self) -> tuple[str, ...]:
        """Of all of a launch's buffers, be they tiled or not."""
        return tuple(self.buffers)

    @cached_property
    def buffers(self) -> dict[str, Buffer]:
        """By role, in the order of the formula's operands, then its result."""
        formula = self.geometry.formula
        factors = "AB" if formula.is_product else "A"
        first = (*factors, "Weight" if formula.is_weighted else "Alpha")
        terms = zip((first, ("C", "Beta")), formula.terms, strict=False)
        named = [pair for roles, term in terms for pair in zip(roles, term.operands, strict=False)]
        buffers = {}
        for role, operand in [*named, ("D", formula.result)]:
            strides = [self.geometry.stride(operand, axis) for axis in self.axes]
            if role == "D" and self.split:
                strides[SPLIT] = formula.extent(formula.labels)
            buffers[role] = Buffer(operand, operand.value.dtype, tuple(strides))
        return buffers

    def tile_bytes(self, sizes: Sequence[int], roles: Container[str] = ROLES) -> int:
        return sum(each.bytes_within(sizes) for role, each in self.buffers.items() if role in roles)

    def moved_bytes(self, roles: Container[str]) -> int:
        """To or from the GPU's memory."""
        return self.tile_bytes(self.extents, roles)
