"""Limbs on Hopper's wgmma: an f32's three bf16s, or an integer's bytes."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from jax_sbgemm._ir import Formula, Gpu, dtypes, precision
from jax_sbgemm._kernels.common.hardware import WGMMA_CAPABILITY, mma_shape
from jax_sbgemm._kernels.common.layout import Layout
from jax_sbgemm._kernels.common.problem import COLUMN, K, Problem, TileShape
from jax_sbgemm._kernels.engines.engine import Engine, ThreadLayout
from jax_sbgemm._kernels.engines.warpgroup_engine import wgmma_macros

_WIDEST_RUN, _RUN_BYTES = 4, 8


def limbs_of(dtype: np.dtype) -> tuple[int, int]:
    """Returns their number in a real number, and the bytes of each."""
    return (dtype.itemsize, 1) if dtypes.is_integer(dtype) else (3, 2)


@dataclass(frozen=True)
class SplittingEngine(Engine):
    """`rows` and `k` lay out A among the consumers, and `columns` is as for `WarpTile`."""

    dtype: np.dtype

    header, on_tensor_cores, has_fixed_runs = "splitting_engine", True, True

    @classmethod
    def takes(cls, problem: Problem, tile: TileShape, gpu: Gpu) -> bool:
        formula, (a, b) = problem.geometry.formula, (problem.buffers[x].dtype for x in "AB")
        if dtypes.is_integer(formula.accumulator):
            # A result that is wider than its factors would need the signs of their top limbs.
            fits = formula.dtype.itemsize == a.itemsize or (
                a.itemsize == 1 and formula.dtype.itemsize <= 4
            )
            fits &= dtypes.is_integer(a)
        else:
            is_tf32 = a.kind == "f" and precision.permits_tf32(formula)
            fits = a == formula.accumulator and not dtypes.is_double(a) and not is_tf32
        is_plain = a == b and "Weight" not in problem.buffers
        return gpu.capability == WGMMA_CAPABILITY and is_plain and fits

    @classmethod
    def of(cls, tile: TileShape, b: Layout, dtype: np.dtype) -> Self:
        (m, n, _), widest = tile.mnk, min(_RUN_BYTES // b.item_bytes, _WIDEST_RUN)
        step = mma_shape(limbs_of(dtype)[1])[2] // dtypes.count_parts(dtype)
        columns = ThreadLayout(8, n // 8, math.gcd(n // 8, b.vector_along(COLUMN), widest))
        return cls(
            ThreadLayout(m // 2, 2, 1), columns, ThreadLayout(4, step // 4, step // 8), dtype
        )

    @property
    def threads_per_matrix(self) -> int:
        return self.rows.threads * self.k.threads

    def period(self, role: str) -> int:
        return self.threads_per_matrix

    def coordinate(self, rank: int, role: str) -> tuple[int, int, int]:
        line, k = divmod(rank, self.k.threads)
        return (line, rank, 0 * k) if role == "B" else (line, 2 * k, k)

    @property
    def result_columns(self) -> ThreadLayout:
        return ThreadLayout(4, 2 * self.columns.share, 2 * self.columns.run)

    def axes_of(self, role: str) -> tuple[tuple[int, ThreadLayout], tuple[int, ThreadLayout]]:
        """A thread reads a run of B's columns, for one chunk of their limbs."""
        if role != "B":
            return super().axes_of(role)
        run, chunk = self.columns.run, 4 * self.k.run
        columns = ThreadLayout(self.columns.span // run, run, run)
        return (COLUMN, columns), (K, ThreadLayout(1, chunk, chunk))

    def step_events(self, formula: Formula, elements: float, gpu: Gpu) -> dict[str, float]:
        return {"instruction": 1}

    def code_size(self, formula: Formula) -> int:
        """The fallback's steps are not unrolled, as its f64 sums leave no registers for that."""
        return 1 << 20

    @property
    def macros(self) -> list[str]:
        return wgmma_macros(dtypes.count_parts(self.dtype) * self.columns.span)
