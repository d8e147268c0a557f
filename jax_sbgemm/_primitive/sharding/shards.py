"""Divides a formula among devices, as nearly as it can the way its arrays already lie.

A grid is an array of device numbers, with an axis for each of an array's dimensions and a last one
for its replicas. A team is the devices of one instance of a shard_map, or all where there is none;
a grid numbers them within their team.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jax_sbgemm._ir import ArrayType, Formula, ceil_divide, within


@dataclass(frozen=True)
class Shards:
    formula: Formula
    teams: np.ndarray
    numbers: dict[str, np.ndarray]  # Of each split label: the shard that each device works on.

    def count(self, label: str) -> int:
        return int(self.numbers[label].max()) + 1 if label in self.numbers else 1

    def cells(self, labels: str) -> np.ndarray:
        """For each device, the row-major number of the part that it holds of such an array."""
        cells = np.zeros(self.teams.shape[1], int)
        for label in labels:
            cells = cells * self.count(label) + self.numbers.get(label, 0)
        return cells

    def grid(self, labels: str) -> np.ndarray:
        return np.argsort(self.cells(labels), kind="stable").reshape(*map(self.count, labels), -1)

    @property
    def local(self) -> Formula:
        """One device's formula. XLA pads a shard that falls short."""
        sizes = self.formula.sizes
        return self.formula.with_values(
            ArrayType(
                tuple(ceil_divide(sizes[label], self.count(label)) for label in operand.labels),
                operand.value.dtype,
            )
            for operand in self.formula.operands
        )

    @property
    def summands(self) -> int:
        """How many devices hold a part of each sum."""
        return math.prod(map(self.count, self.formula.summed))

    @property
    def sum_groups(self) -> np.ndarray:
        """Each row is a set of devices whose results add up."""
        grid = self.grid(self.formula.labels + self.formula.summed)
        groups = grid.reshape(-1, self.summands, grid.shape[-1]).swapaxes(1, 2)
        return np.sort(self.teams[:, groups].reshape(-1, self.summands))

    @property
    def is_sound(self) -> bool:
        """Whether every part has equally many devices, and no sum takes in padding."""
        labels = "".join(self.numbers)
        workers = np.bincount(self.cells(labels), minlength=math.prod(map(self.count, labels)))
        summed = within(labels, self.formula.summed)
        padded = any(self.formula.extent(label) % self.count(label) for label in summed)
        # XLA does not tell which of a team's devices has which number, unless there is one team.
        groups_known = len(self.teams) == 1 or self.summands in (1, self.teams.shape[1])
        return bool(workers.min() == workers.max()) and not padded and groups_known


def divide(
    formula: Formula, grids: Sequence[np.ndarray | None], teams: np.ndarray, only: str | None = None
) -> Shards:
    """`grids` are those of the operands and the result. Where they clash, the largest stays put.

    `only` has the labels that may be split, if not all may.
    """
    arrays = sorted(
        zip((*formula.operands, formula.result), grids, strict=True),
        key=lambda pair: -formula.extent(pair[0].labels) * pair[0].value.dtype.itemsize,
    )
    shards = Shards(formula, teams, {})
    for array, grid in arrays:
        splits = {} if grid is None else _shard_numbers(array.labels, grid)
        splits = {label: x for label, x in splits.items() if only is None or label in only}
        # All at once first, since a sum over two mesh axes may be sound where that over one is not.
        for more in (splits, *({label: numbers} for label, numbers in splits.items())):
            if (finer := Shards(formula, teams, more | shards.numbers)).is_sound:
                shards = finer
    return shards


def _shard_numbers(labels: str, grid: np.ndarray) -> dict[str, np.ndarray]:
    places = np.unravel_index(np.argsort(grid, axis=None), grid.shape)
    return {label: place for label, place in zip(labels, places[:-1], strict=True) if place.any()}
