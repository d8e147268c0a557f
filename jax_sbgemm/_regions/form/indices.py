"""Arithmetic on the places of a problem's elements in an array, as ops of the array IR."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from jax_sbgemm._ir import ArrayType
from jax_sbgemm._regions.form.builder import Builder
from jax_sbgemm._regions.ir import Var

BOOL = np.dtype(bool)
SCATTERED = 1 << 20  # A slope that is not known.


@dataclass(frozen=True)
class Index:
    """It is `start + variable`, and a step further for each place along the problem's own axes."""

    steps: tuple[int, ...]
    start: int = 0
    variable: Var | None = None  # It broadcasts to the problem's shape.
    slope: int = 0  # What it usually gains from one problem to the next.

    def replaced_by(self, variable: Var) -> "Index":
        return Index((0,) * len(self.steps), 0, variable, self.slope)

    def shifted(self, by: int) -> "Index":
        return replace(self, start=self.start + by)


class Indices:
    """All have one dtype."""

    def __init__(self, body: Builder, dtype: np.dtype) -> None:
        self._body, self.dtype = body, dtype

    def apply(self, kind: str, *operands: Var | int, dtype: np.dtype | None = None) -> Var:
        """A Python integer takes the dtype of the last variable."""
        own = [each for each in operands if isinstance(each, Var)][-1].type.dtype
        given = [x if isinstance(x, Var) else self.constant(x, own) for x in operands]
        shape = np.broadcast_shapes(*(each.type.shape for each in given))
        return self._body.append(kind, given, [ArrayType(shape, dtype or own)])[0]

    def constant(self, value: int, dtype: np.dtype | None = None) -> Var:
        return self._body.constant(np.asarray(value, dtype or self.dtype))

    def converted(self, x: Var, dtype: np.dtype | None = None) -> Var:
        dtype = dtype or self.dtype
        return x if x.type.dtype == dtype else self.apply("convert_element_type", x, dtype=dtype)

    def digit(self, unit: int, extent: int, is_first: bool) -> Var:
        """Returns the problem's place along one of the batch's axes."""
        (number,) = self._body.append("problem", (), [ArrayType((), np.dtype(np.uint32))])
        number = self.apply("div", number, unit) if unit > 1 else number
        return self.converted(number if is_first else self.apply("rem", number, extent))

    def whole(self, index: Index, shape: Sequence[int] = ()) -> Var:
        """Its steps count only if the problem's shape is given."""
        pairs = zip(index.steps, np.indices(shape, sparse=True), strict=False)
        known = sum((step * places for step, places in pairs if step), np.asarray(index.start))
        if index.variable and not known.any():
            return index.variable
        own = self._body.constant(known.astype(self.dtype))
        return self.apply("add", index.variable, own) if index.variable else own

    def scaled(self, index: Index, factor: int) -> Index:
        variable = index.variable
        variable = self.apply("mul", variable, factor) if variable and factor != 1 else variable
        steps = tuple(each * factor for each in index.steps)
        return Index(steps, index.start * factor, variable, index.slope * factor)

    def total(self, first: Index, others: Sequence[Index]) -> Index:
        for other in others:
            x, y = first.variable, other.variable
            first = Index(
                tuple(map(sum, zip(first.steps, other.steps, strict=True))),
                first.start + other.start,
                self.apply("add", x, y) if x and y else x or y,
                first.slope + other.slope,
            )
        return first

    def clamped(self, index: Var, most: int) -> tuple[Var, Var]:
        """Takes one of any dtype. Also returns whether it was within 0 and `most` already."""
        most = min(most, int(np.iinfo(index.type.dtype).max))
        clamped = self.apply("min", self.apply("max", index, 0), most)
        return self.converted(clamped), self.apply("eq", clamped, index, dtype=BOOL)
