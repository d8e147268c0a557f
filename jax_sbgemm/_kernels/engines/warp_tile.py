"""What the tensor-core engines share: each warp has a grid of 16 x 8 products."""

import itertools
from abc import abstractmethod
from collections.abc import Iterator
from typing import Self

from jax_sbgemm._ir import Formula, Gpu, ceil_divide
from jax_sbgemm._kernels.calibration import H100
from jax_sbgemm._kernels.common.layout import Layout
from jax_sbgemm._kernels.common.problem import COLUMN, ROW, Problem, TileShape
from jax_sbgemm._kernels.engines.engine import Engine, ThreadLayout, tight_counts, vectorised


class WarpTile(Engine):
    on_tensor_cores = True
    widens = False  # Whether each element becomes an f64.

    @staticmethod
    @abstractmethod
    def takes_types(formula: Formula, gpu: Gpu) -> bool: ...

    @staticmethod
    @abstractmethod
    def k_layouts(k: int, item_bytes: int) -> list[ThreadLayout]:
        """Short runs keep the four lanes of a row on different banks where K is strided."""

    @classmethod
    def takes(cls, problem: Problem, tile: TileShape, gpu: Gpu) -> bool:
        m, n, k = tile.mnk
        is_large = min(m, n, k) > (8 if m * n < 64 else 2)
        unweighted = "Weight" not in problem.buffers
        return is_large and unweighted and cls.takes_types(problem.geometry.formula, gpu)

    @classmethod
    def candidates(cls, tile: TileShape, layouts: dict[str, Layout]) -> Iterator[Self]:
        (m, n, k), a, b = tile.mnk, layouts["A"], layouts["B"]
        counts = tight_counts(m, 16, (1, 2, 4)), tight_counts(n, 8, (1, 2, 4, 8))
        for down, across in itertools.product(*counts):
            rows = vectorised(8 * ceil_divide(m, 16 * down), 2 * down, a.vector_along(ROW))
            columns = vectorised(8 * ceil_divide(n, 8 * across), across, b.vector_along(COLUMN))
            yield from (cls(rows, columns, each) for each in cls.k_layouts(k, a.item_bytes))

    @property
    def threads_per_matrix(self) -> int:
        return self.rows.threads * self.columns.threads // 2

    def period(self, role: str) -> int:
        """Warps are numbered along the shorter side, so only that side's factor repeats early."""
        is_wide = self.rows.threads < self.columns.threads
        short, long = ("A", self.columns) if is_wide else ("B", self.rows)
        return self.threads_per_matrix // (long.threads // 8 if role == short else 1)

    def coordinate(self, rank: int, role: str) -> tuple[int, int, int]:
        line, k = divmod(rank, self.k.threads)
        return line, line if role in "AB" else 2 * k, k

    @property
    def result_columns(self) -> ThreadLayout:
        threads, share, run = self.columns
        return ThreadLayout(threads // 2, 2 * share, 2 * run)

    @property
    def products(self) -> int:
        """Of 16 x 8, in a step."""
        return self.rows.share // 2 * self.columns.share

    def fragment_registers(self, formula: Formula, loaded: int, pipelined: bool) -> int:
        if pipelined and formula.accumulator.name == "float32":
            # The short loop packs or widens fragments as they arrive, and uses them up as it goes.
            return self.rows.share + self.columns.share
        return super().fragment_registers(formula, loaded, pipelined) if self.widens else loaded


def mma_slowdown(gpu: Gpu) -> float:
    """The kernels use the older instructions, which no later GPU is known to run faster."""
    return max(1, H100.rates.half / gpu.rates.half)
