"""A product with a factor that is gathered by index, or a result that is added up by index.

`W[i] @ x` is `[bmn] = [$mk]*[bkn]`, with a pick for the first factor whose indices are `[b]`.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from jax_sbgemm._ir.formula import ArrayType, Formula, Operand, unique

TABLE = "$"  # The label of the axis that indices point into. Its size is each array's own.


class Pick(NamedTuple):
    indices: Operand
    column: int  # Their place along the last axis of the array that holds them.
    table_rows: int
    # What an index out of range means. By default it is clamped.
    fill: Any = None  # A factor's row then holds this number.
    drops: bool = False  # Nothing is then added to the result.


@dataclass(frozen=True)
class IndexedFormula:
    # Of the arrays as they are multiplied: with the indices' labels, and with no table.
    dense: Formula
    # The two factors, and the result's labels. One that has a pick has TABLE.
    factors: tuple[Operand, Operand]
    labels: str
    picks: tuple[Pick | None, Pick | None, Pick | None]

    @property
    def rows(self) -> str:
        """The labels along which any index varies."""
        return unique("".join(each.indices.labels for each in self.picks if each))

    @property
    def row_count(self) -> int:
        return self.dense.extent(self.rows)

    @property
    def result(self) -> Operand:
        sizes = self.dense.sizes | {TABLE: self.picks[2].table_rows if self.picks[2] else 0}
        return Operand(
            ArrayType(tuple(sizes[x] for x in self.labels), self.dense.dtype), self.labels
        )

    @property
    def operands(self) -> list[Operand]:
        return [*self.factors, *(each.indices for each in self.picks if each)]

    @property
    def gathered_bytes(self) -> int:
        """Of the arrays that the picks spare."""
        arrays = zip((*self.dense.terms[0].factors, self.dense.result), self.picks, strict=True)
        return sum(each.nbytes for each, pick in arrays if pick)

    def with_values(self, values: list[Any]) -> Self:
        a, b, *indices = (replace(x, value=y) for x, y in zip(self.operands, values, strict=True))
        of_a, of_b, of_result = (x and x._replace(indices=indices.pop(0)) for x in self.picks)
        return replace(self, factors=(a, b), picks=(of_a, of_b, of_result))
