"""f16 and bf16 with Hopper's wgmma, which reads swizzled tiles from shared memory itself."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from jax_sbgemm._ir import Formula, Gpu, dtypes
from jax_sbgemm._kernels.common.hardware import WARP, WGMMA_CAPABILITY
from jax_sbgemm._kernels.common.layout import Layout
from jax_sbgemm._kernels.common.problem import Problem, TileShape
from jax_sbgemm._kernels.engines.engine import Engine, ThreadLayout
from jax_sbgemm._kernels.engines.float_engine import FloatEngine


def wgmma_macros(width: int) -> list[str]:
    """See wgmma.cuh."""
    sums = range(width // 2)
    numbers = ", ".join(f"%{nth}" for nth in sums)
    return [
        f'#define WIDTH "{width:d}"',
        f'#define SUMS "{numbers}"',
        f"#define EACH_SUM(as, d) {', '.join(f'as(d[{nth}])' for nth in sums)}",
        *(f'#define INPUT_{nth} "%{len(sums) + nth}"' for nth in range(6)),
    ]


@dataclass(frozen=True)
class WarpgroupEngine(Engine):
    """It has no fragments. `rows` and `columns` lay out one warp's sums."""

    warps: int

    header, on_tensor_cores = "warpgroup_engine", True

    @classmethod
    def takes(cls, problem: Problem, tile: TileShape, gpu: Gpu) -> bool:
        is_half = dtypes.is_half(problem.buffers["A"].dtype)
        is_hopper = gpu.capability == WGMMA_CAPABILITY
        return is_hopper and is_half and FloatEngine.takes(problem, tile, gpu)

    @classmethod
    def candidates(cls, tile: TileShape, layouts: dict[str, Layout]) -> Iterator[Self]:
        m, n, _ = tile.mnk
        rows, columns = ThreadLayout(8, 2, 1), ThreadLayout(4, n // 4, 2)
        yield cls(rows, columns, ThreadLayout(1, 16, 16), warps=m // rows.span)

    @property
    def threads_per_matrix(self) -> int:
        return self.warps * WARP

    def period(self, role: str) -> int:
        return self.threads_per_matrix

    def coordinate(self, rank: int, role: str) -> tuple[int, int, int]:
        return rank // 4, rank % 4, 0 * rank

    @property
    def macros(self) -> list[str]:
        return wgmma_macros(self.columns.span)

    def step_events(self, formula: Formula, elements: float, gpu: Gpu) -> dict[str, float]:
        return {"instruction": 1}

    def fragment_registers(self, formula: Formula, loaded: int, pipelined: bool) -> int:
        return 0

    def accesses(self, role: str, layout: Layout) -> tuple[int, int]:
        return (0, 16) if layout.swizzled else super().accesses(role, layout)
