"""What the kernels, and their search, need to know of an engine.

A step is one call of its `multiply`: a thread loads a fragment each of A and B from shared memory,
and adds their product to the sums in its registers.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

from jax_sbgemm._ir import Formula, Gpu, ceil_divide
from jax_sbgemm._kernels.common.layout import Layout
from jax_sbgemm._kernels.common.problem import COLUMN, ROW, K, Problem, TileShape


class ThreadLayout(NamedTuple):
    """Each of `threads` has `share` indices along an axis, in runs: see layout.cuh."""

    threads: int
    share: int
    run: int

    @property
    def span(self) -> int:
        return self.threads * self.share


@dataclass(frozen=True)
class Engine(ABC):
    rows: ThreadLayout
    columns: ThreadLayout
    k: ThreadLayout

    header: ClassVar[str]
    on_tensor_cores: ClassVar[bool] = False
    outruns_fma: ClassVar[bool] = False
    has_fixed_runs: ClassVar[bool] = False

    @classmethod
    def takes(cls, problem: Problem, tile: TileShape, gpu: Gpu) -> bool:
        return True

    @classmethod
    def candidates(cls, tile: TileShape, layouts: dict[str, Layout]) -> Iterator[Self]:
        """The thread layouts that are worth trying, unless its tiling sets one."""
        return iter(())

    @property
    @abstractmethod
    def threads_per_matrix(self) -> int: ...

    @abstractmethod
    def period(self, role: str) -> int:
        """Threads this far apart load the same fragments of A, or of B."""

    @abstractmethod
    def coordinate(self, rank: int, role: str) -> tuple[int, int, int]:
        """A first warp's thread's place along ROW, COLUMN and K, in the tile of that role."""

    @abstractmethod
    def step_events(self, formula: Formula, elements: float, gpu: Gpu) -> dict[str, float]:
        """What a warp does in a step besides loading, if a thread unpacks so many elements."""

    def finish_events(self, results: float, result_bytes: int) -> dict[str, float]:
        """What a warp does to turn its sums into so many results a thread."""
        return {"result": results}

    @property
    def result_columns(self) -> ThreadLayout:
        return self.columns

    def registers_per_sum(self, formula: Formula) -> int:
        return ceil_divide(formula.accumulator.itemsize, 4)

    def fragment_registers(self, formula: Formula, loaded: int, pipelined: bool) -> int:
        """If the fragments take `loaded` registers as they come. Some engines convert them."""
        numbers = (self.rows.share + self.columns.share) * min(self.k.share, 2)
        return max(loaded, numbers * self.registers_per_sum(formula))

    def code_size(self, formula: Formula) -> int:
        """Roughly the instructions of one step."""
        words = max(1, formula.accumulator.itemsize // 4)
        return self.rows.share * self.columns.share * self.k.share * words

    def allows_k_run(self, run: int, a: Layout) -> bool:
        return True

    @property
    def macros(self) -> list[str]:
        """The lines that its header needs from the stub."""
        return []

    @property
    def sums(self) -> int:
        """The results that one thread holds."""
        return self.rows.share * self.result_columns.share

    def axes_of(self, role: str) -> tuple[tuple[int, ThreadLayout], tuple[int, ThreadLayout]]:
        if role in ("A", "B"):
            return (ROW, self.rows) if role == "A" else (COLUMN, self.columns), (K, self.k)
        return (ROW, self.rows), (COLUMN, self.result_columns)

    def accesses(self, role: str, layout: Layout) -> tuple[int, int]:
        """How many shared accesses a thread makes to a tile in one step, and the bytes of each."""
        (first_axis, first), (second_axis, second) = self.axes_of(role)
        vector = math.gcd(layout.vector_along(second_axis), second.run)
        if second_axis == K:
            vector *= math.gcd(layout.vector_along(first_axis), first.run)
        return first.share * second.share // vector, vector * layout.item_bytes


def vectorised(threads: int, share: int, vector: int) -> ThreadLayout:
    return ThreadLayout(threads, share, math.gcd(share, vector))


def tight_counts(size: int, unit: int, counts: tuple[int, ...]) -> list[int]:
    """Each count of units, and the least that takes no more threads to cover the size."""
    units = ceil_divide(size, unit)
    tightest = [ceil_divide(units, ceil_divide(units, count)) for count in counts]
    return list(dict.fromkeys([*tightest, *(count for count in counts if count < units)]))
