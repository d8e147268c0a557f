"""An equation in a region: where the batch lies in its arrays, and what one problem has of them."""

import functools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jax.extend import core

from jax_sbgemm._ir import ArrayType, dtypes
from jax_sbgemm._jaxprs.dataflow import variables
from jax_sbgemm._regions.form.axes import LONGEST_SIDE, LONGEST_SIDE_OF_A_PRODUCT, Operation
from jax_sbgemm._regions.ir import Placement
from jax_sbgemm._regions.ops import is_factorization

_MOST_ELEMENTS = 2 * LONGEST_SIDE**2  # Of one problem's array.
_MOST_STAGED_ELEMENTS = 256  # Of a shared table that each block copies, to gather from it on chip.
_READING = ("gather", "slice", "dynamic_slice")
_MOST_MATRICES = 4  # That a problem factors in one step. It takes them in turn.


@dataclass(frozen=True, eq=False)
class Member:
    """An equation in a region."""

    equation: Any
    operation: Operation
    batch: Sequence[Hashable]  # The operation's label for each batch axis.
    extents: Sequence[int]  # Of the batch. An axis may be longer, and each problem has a part.
    placements: dict[int, Placement]  # By the place of an array among its operands and results.
    may_address: bool = False  # Whether a problem may reach all of an array in global memory.
    outer: Mapping[core.Var, core.Var] = field(
        default_factory=dict
    )  # A block's tables, outside it.

    @classmethod
    def of(
        cls,
        equation: Any,
        operation: Operation,
        batch: Sequence[Hashable],
        extents: Sequence[int],
        **fields: Any,
    ) -> "Member":
        labels = enumerate(map(list, operation.labels))
        placements = {
            nth: tuple(x.index(b) if b in x else None for b in batch) for nth, x in labels
        }
        return cls(equation, operation, batch, extents, placements, **fields)

    @functools.cached_property
    def tables(self) -> dict[int, core.Var]:
        """The operands that stay in global memory, by their places."""
        operands, found = self.equation.invars, {}
        if self.operation.kind == "scatter-add":
            is_across = None in self.placements[0] and None not in self.placements[2]
            return (
                {0: operands[0]}
                if self.may_address and is_across and isinstance(operands[0], core.Var)
                else {}
            )
        for nth in (
            _only_gathered(self.equation, self.operation) if self.may_address or self.outer else ()
        ):
            most = _MOST_STAGED_ELEMENTS if None in self.placements[nth] else _MOST_ELEMENTS
            size = math.prod(self.type_of(operands[nth], self.placements[nth]).shape)
            # Outside a block, a slice is a view of an input.
            is_table = self.may_address and size > most and "slice" not in self.operation.kind
            if is_table or operands[nth] in self.outer:
                found[nth] = self.outer.get(operands[nth], operands[nth])
        return found

    @property
    def is_scatter(self) -> bool:
        """Whether it adds to other problems' elements."""
        return self.operation.kind == "scatter-add" and bool(self.tables)

    @functools.cached_property
    def skipped(self) -> set[int]:
        return self.operation.skipped.union(self.tables)

    @functools.cached_property
    def operands(self) -> list[tuple[Any, Placement]]:
        """The operands that a kernel has on chip, with their placements."""
        operands = enumerate(self.equation.invars)
        return [(atom, self.placements[nth]) for nth, atom in operands if nth not in self.skipped]

    @functools.cached_property
    def results(self) -> list[tuple[core.Var, Placement]]:
        results = enumerate(self.equation.outvars, len(self.equation.invars))
        return [(variable, self.placements[nth]) for nth, variable in results]

    @functools.cached_property
    def lacks_batch(self) -> bool:
        """Whether it is a constant, or a sum over the batch."""
        return all(None in placement for _, placement in self.results)

    @functools.cached_property
    def is_sum(self) -> bool:
        if self.operation.kind == "scatter-add":
            return self.is_scatter
        has_terms = any(None not in each for _, each in self.operands)
        return self.lacks_batch and has_terms and not self.operation.body

    @functools.cached_property
    def blocks(self) -> list[list["Member"]]:
        """The equations of each of its blocks."""
        blocks = []
        for it in self.operation.body.blocks if self.operation.body else ():
            outer = {it.jaxpr.invars[nth]: each for nth, each in self.tables.items()}
            batches = ([_label_on(x, lines) for x in self.batch] for lines in it.lines)
            within = zip(it.jaxpr.eqns, it.operations, batches, strict=True)
            blocks.append([Member.of(*each, self.extents, outer=outer) for each in within])
        return blocks

    @functools.cached_property
    def is_divided(self) -> bool:
        """Whether each problem has an equal part of its arrays, and of those in its blocks."""
        return all(map(all, self.shapes)) and all(x.is_divided for y in self.blocks for x in y)

    @functools.cached_property
    def is_small(self) -> bool:
        shapes = self.shapes
        matrices = math.prod(shapes[0][:-2]) if is_factorization(self.operation.kind) else 1
        arrays = self.operands + ([] if self.is_scatter else self.results)
        fits = all(_fits(self.type_of(*each)) for each in arrays) and matrices <= _MOST_MATRICES
        return fits and all(x.is_small for block in self.blocks for x in block)

    @functools.cached_property
    def shapes(self) -> list[tuple[int, ...]]:
        """One problem's, of the arrays that are on chip."""
        arrays = self.operands + ([] if self.is_scatter else self.results)
        return [self.type_of(*each).shape for each in arrays]

    def on_chip(self, atom: Any, placement: Placement) -> tuple[Any, Placement]:
        """The type and the placement of one of its arrays, or of a stack's slice."""
        if isinstance(atom, core.Literal) or atom not in self.operation.stacks:
            return atom.aval, placement
        aval = ArrayType(atom.aval.shape[1:], atom.aval.dtype)
        return aval, tuple(axis and axis - 1 for axis in placement)

    def type_of(self, atom: Any, placement: Placement) -> ArrayType:
        """Returns one problem's type of an array. A size is 0 if the batch does not divide it."""
        aval, placement = self.on_chip(atom, placement)
        return ArrayType(_part(aval.shape, placement, (*self.extents,)), aval.dtype)

    def walk(self) -> Iterator["Member"]:
        """Yields itself, and all that is within it."""
        yield self
        yield from (x for block in self.blocks for each in block for x in each.walk())


def _fits(array: ArrayType) -> bool:
    sides = [each for each in array.shape if each > 1]
    is_matrix = len(sides) == 2 and max(sides) <= LONGEST_SIDE_OF_A_PRODUCT
    return is_matrix or math.prod(sides) <= _MOST_ELEMENTS * (1 + dtypes.is_half(array.dtype))


@functools.lru_cache(maxsize=4096)
def _part(shape: Sequence[int], placement: Placement, extents: Sequence[int]) -> tuple[int, ...]:
    of_axes = dict(zip(placement, extents, strict=True))
    parts = (divmod(int(size), of_axes.get(axis, 1)) for axis, size in enumerate(shape))
    return tuple(0 if rest else size for size, rest in parts)


def _only_gathered(equation: Any, operation: Operation) -> list[int]:
    """Lists the operands that only gathers and slices read, and that no step changes."""
    places = [nth for nth, x in enumerate(equation.invars) if isinstance(x, core.Var)]
    if not (body := operation.body):
        return [0] if operation.kind in _READING and 0 in places else []
    whole = [
        x
        for x, atom in enumerate(equation.invars)
        if x not in body.counters and not (x in places and atom in body.stacks)
    ]
    carried = (
        0 if operation.kind == "switch" else sum(x not in body.stacks for x in equation.outvars)
    )
    found = {*whole[operation.kind == "switch" : len(whole) - carried]}.intersection(
        places
    ) - body.skipped
    for block in body.blocks:
        read = {*variables(block.jaxpr.outvars)}
        for each, own in zip(block.jaxpr.eqns, block.operations, strict=True):
            harmless = own.skipped.union(_only_gathered(each, own))
            read.update(variables(x for nth, x in enumerate(each.invars) if nth not in harmless))
        found = {nth for nth in found if block.jaxpr.invars[nth] not in read}
    return sorted(found)


def _label_on(line: Hashable, lines: dict[Hashable, int]) -> Hashable:
    return next((label for label in lines if lines[label] == line), object())
