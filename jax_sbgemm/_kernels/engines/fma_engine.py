"""Any type on the ordinary arithmetic units, with a register tile for each thread."""

import itertools
import math
from collections.abc import Iterator
from typing import Self

from jax_sbgemm._ir import Formula, Gpu, ceil_divide, dtypes, floor_power_of_two
from jax_sbgemm._kernels.calibration import H100
from jax_sbgemm._kernels.common.hardware import WARP
from jax_sbgemm._kernels.common.layout import Layout
from jax_sbgemm._kernels.common.problem import COLUMN, GROUP, NONE, ROW, K, TileShape
from jax_sbgemm._kernels.engines.engine import Engine, ThreadLayout, tight_counts, vectorised


class FmaEngine(Engine):
    header = "fma_engine"

    @classmethod
    def candidates(cls, tile: TileShape, layouts: dict[str, Layout]) -> Iterator[Self]:
        (m, n, k), (a, b, d) = tile.mnk, (layouts[role] for role in "ABD")
        members = tile.sizes[GROUP] if tile.merged_axis == NONE else 1
        column_vector = max(b.vector_along(COLUMN), d.vector_along(COLUMN) if k == 1 else 1)
        k_vector = max(a.vector_along(K), b.vector_along(K))
        counts = (4, 8) if m * n > 2048 else (1, 2, 4, 8)
        for down, across in itertools.product(*(tight_counts(x, 1, counts) for x in (m, n))):
            rows = vectorised(ceil_divide(m, down), down, a.vector_along(ROW))
            columns = vectorised(ceil_divide(n, across), across, column_vector)
            share = min(k_vector, 4 if down * across <= 32 else 2)
            yield cls(rows, columns, ThreadLayout(1, share, share))
            # Where the results are too few to employ a block, lanes share K.
            idle = 128 // (rows.threads * columns.threads * members)
            lanes = floor_power_of_two(min(idle, WARP, k // (2 * share)))
            for run in {1, share} if lanes > 1 else ():
                yield cls(rows, columns, ThreadLayout(lanes, run, run))

    @property
    def threads_per_matrix(self) -> int:
        return self.rows.threads * self.columns.threads * self.k.threads

    def period(self, role: str) -> int:
        return self.threads_per_matrix // (1 if role == "A" else self.rows.threads)

    def coordinate(self, rank: int, role: str) -> tuple[int, int, int]:
        line, k = divmod(rank, self.k.threads)
        return (*divmod(line, self.columns.threads), k)

    def step_events(self, formula: Formula, elements: float, gpu: Gpu) -> dict[str, float]:
        accumulator, slowdown = formula.accumulator, H100.rates.single / gpu.rates.single
        count = self.sums * self.k.share * (4 if dtypes.is_complex(accumulator) else 1)
        unit = "fma"
        if dtypes.is_integer(accumulator):
            unit, count, slowdown = "wide_fma", count * (4 if accumulator.itemsize == 8 else 1), 1
        elif dtypes.is_double(accumulator):
            unit, slowdown = "wide_fma", slowdown * gpu.double_slowdown / 2
        packed = any(each.value.dtype.itemsize < 4 for each in formula.terms[0].factors)
        return {"instruction": count + elements * packed, unit: count * slowdown}

    def finish_events(self, results: float, result_bytes: int) -> dict[str, float]:
        shuffles = self.sums * math.log2(self.k.threads)
        return {"result": results, "instruction": 2 * shuffles, "wavefront": shuffles}
