"""A product whose rows lie in groups, each with a matrix of its own.

It is a formula's `a * b`, with only those terms in which the row lies in the group. Two labels
have a fixed meaning, and each array has at most one of them:

    [#n] = [#k] * [@kn]     each group's rows times its matrix
    [@kn] = [#k] * [#n]     the sum over each group's rows, which is the gradient by the matrices

An array may also be read, or written, through a lookup: row `m` is then its row `lookup[m]`.
"""

import itertools
import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from jax_sbgemm._ir.formula import ArrayType, Formula, Operand, Term, without

ROWS, GROUPS = "#", "@"
INDEX = np.dtype(np.int32)


@dataclass(frozen=True)
class RaggedFormula:
    a: Operand
    b: Operand
    sizes: Operand  # Of the groups, which lie one after another. Its last label is GROUPS.
    labels: str
    dtype: np.dtype
    accumulator: np.dtype
    precision: Hashable = "highest"
    route: str = "auto"
    # For `a`, `b` and the result. The result's is a permutation. ROWS is such an array's first.
    lookups: tuple[Any, Any, Any] = (None, None, None)

    def __repr__(self) -> str:
        product = f"[{self.labels}] = [{self.a.labels}]*[{self.b.labels}]"
        return f"{product} by [{self.sizes.labels}], precision={self.precision}, route={self.route}"

    @property
    def operands(self) -> tuple[Operand, Operand, Operand]:
        return self.a, self.b, self.sizes

    @property
    def extents(self) -> dict[str, int]:
        """Of each label. An array with a lookup may have any number of rows itself."""
        own = (zip(each.labels, each.value.shape, strict=True) for each in self.operands)
        looked_up = [(ROWS, each.shape[0]) for each in self.lookups if each is not None]
        return dict(itertools.chain(*own, looked_up))

    def shape(self, labels: str) -> tuple[int, ...]:
        extents = self.extents
        return tuple(extents[label] for label in labels)

    def extent(self, labels: str) -> int:
        return math.prod(self.shape(labels))

    @property
    def result(self) -> Operand:
        return Operand(ArrayType(self.shape(self.labels), self.dtype), self.labels)

    @property
    def sums_rows(self) -> bool:
        return ROWS not in self.labels

    @property
    def has_work(self) -> bool:
        return 0 not in self.extents.values()

    @property
    def dense(self) -> Formula:
        """The product of types that one group with all of the rows would be."""
        kept = without(self.labels, without(self.sizes.labels, self.a.labels + self.b.labels))
        factors = tuple(
            Operand(ArrayType(self.shape(labels), each.value.dtype), labels)
            for each in (self.a, self.b)
            for labels in [without(each.labels, GROUPS)]
        )
        labels = without(kept, GROUPS)
        return Formula((Term(factors),), labels, self.dtype, self.accumulator, self.precision)

    def swapped(self) -> Self:
        of_a, of_b, of_result = self.lookups
        return replace(self, a=self.b, b=self.a, lookups=(of_b, of_a, of_result))

    def with_values(self, values: Iterable[Any]) -> Self:
        a, b, sizes = (replace(x, value=y) for x, y in zip(self.operands, values, strict=True))
        return replace(self, a=a, b=b, sizes=sizes)

    def with_types(self) -> Self:
        """The hashable form that the planner takes."""
        typed = self.with_values(_type_of(each.value) for each in self.operands)
        return replace(typed, lookups=tuple(map(_type_of, self.lookups)))  # type: ignore[arg-type]


def _type_of(value: Any) -> ArrayType | None:
    return None if value is None else ArrayType(value.shape, value.dtype)
