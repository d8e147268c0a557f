"""A labelled product seen as a batch of matrix products.

An axis here is a run of labels that lie side by side in every operand that has them, so that
one stride steps through them all. An absent axis is the empty run.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from jax_sbgemm._ir.formula import Formula, Operand, unique, within, without


@dataclass(frozen=True)
class Geometry:
    formula: Formula
    row: str
    column: str
    k: str
    batch: tuple[str, ...]  # The result's other axes, innermost first.
    summed: tuple[str, ...]  # The summed axes other than K, longest first.

    @cached_property
    def sizes(self) -> dict[str, int]:
        return self.formula.sizes

    def extent(self, *axes: str) -> int:
        return math.prod(self.sizes[label] for axis in axes for label in axis)

    def stride(self, operand: Operand, axis: str) -> int:
        if not axis or axis[-1] not in operand.labels:
            return 0
        if operand.slices:
            return operand.stride(axis[-1])
        return self.extent(operand.labels.partition(axis[-1])[2])

    @property
    def mnk(self) -> tuple[int, int, int]:
        return self.extent(self.row), self.extent(self.column), self.extent(self.k)


def long_labels(formula: Formula, labels: str) -> str:
    """The labels whose size is not 1."""
    sizes = formula.sizes
    return "".join(label for label in labels if sizes[label] != 1)


def orient(formula: Formula) -> Formula:
    """Orders the factors so that the second holds the result's innermost matrix axis."""
    product = formula.terms[0]
    a, b = product.factors
    free = without(long_labels(formula, formula.labels), within(a.labels, b.labels))
    rows, columns = within(free, a.labels), within(free, b.labels)
    if rows and columns and free.index(rows[-1]) > free.index(columns[-1]):
        return replace(formula, terms=(replace(product, factors=(b, a)), *formula.terms[1:]))
    return formula


def find_geometry(formula: Formula, apart: str = "") -> Geometry:
    """The labels in `apart` merge with no other."""
    a, b = formula.terms[0].factors
    # A scalar is one number per matrix, so its labels cannot run within one.
    scalar_labels = "".join(term.scale.labels for term in formula.terms if term.scale)
    axes = find_axes(formula, apart)
    kept = [axis for axis in axes if axis[0] in formula.labels]
    summed = [axis for axis in axes if axis[0] not in formula.labels]

    def innermost(candidates: list[str], has: str, lacks: str, order: str) -> str:
        fitting = (axis for axis in candidates if axis[0] in has and axis[0] not in lacks)
        return min(fitting, key=lambda axis: len(order) - order.index(axis[0]), default="")

    row = innermost(kept, a.labels, b.labels + scalar_labels, formula.labels)
    column = innermost(kept, b.labels, a.labels + scalar_labels, formula.labels)
    k = innermost(summed, within(a.labels, b.labels), scalar_labels, a.labels)
    batch = [axis for axis in reversed(kept) if axis not in (row, column)]
    others = sorted((axis for axis in summed if axis != k), key=formula.extent, reverse=True)
    return Geometry(formula, row, column, k, tuple(batch), tuple(others))


def find_axes(formula: Formula, apart: str = "") -> list[str]:
    """The result's first, in its order."""
    layouts = [
        long_labels(formula, labels)
        for labels in (formula.labels, *(operand.labels for operand in formula.operands))
    ]

    def adjoin(first: str, second: str) -> bool:
        both = first + second
        if within(both, apart):
            return False
        if not all(both in layout or not within(layout, both) for layout in layouts):
            return False
        sliced = (each for each in formula.operands if each.slices and first in each.labels)
        return all(x.stride(first) == x.stride(second) * formula.extent(second) for x in sliced)

    runs: list[str] = []
    for label in unique("".join(layouts)):
        if runs and adjoin(runs[-1][-1], label):
            runs[-1] += label
        else:
            runs.append(label)
    return runs


def axis_of_dimension(axes: Sequence[str], buffers: Iterable[str]) -> list[int]:
    """For the handlers: the index in `axes` of each label of each buffer, or -1."""
    index = {label: nth for nth, axis in enumerate(axes) for label in axis}
    return [index.get(label, -1) for labels in buffers for label in labels]


def sliced_dimensions(operands: Sequence[Operand]) -> list[int]:
    """For the kernel's handler: each one's number among all dimensions, start, step and size."""
    dimensions = [(operand, label) for operand in operands for label in operand.labels]
    return [
        number
        for nth, (operand, label) in enumerate(dimensions)
        for each in operand.slices
        if each.label == label
        for number in (nth, each.start, each.step, each.size)
    ]
