"""f64 and c128 on the tensor cores, and f32 and c64 widened to them."""

from jax_sbgemm._ir import Formula, Gpu, dtypes
from jax_sbgemm._kernels.calibration import H100
from jax_sbgemm._kernels.common.hardware import mma_shape
from jax_sbgemm._kernels.common.layout import Layout
from jax_sbgemm._kernels.engines.engine import ThreadLayout
from jax_sbgemm._kernels.engines.warp_tile import WarpTile


class DoubleEngine(WarpTile):
    header, widens = "double_engine", True

    @staticmethod
    def takes_types(formula: Formula, gpu: Gpu) -> bool:
        if dtypes.is_double(formula.accumulator):
            return gpu.double_slowdown <= 2
        # Widening pays only where f64 on the tensor cores keeps up with the f32 units.
        return not dtypes.is_integer(formula.accumulator) and gpu.rates.double >= gpu.rates.single

    @staticmethod
    def k_layouts(k: int, item_bytes: int) -> list[ThreadLayout]:
        return [ThreadLayout(4, mma_shape(8)[2] // 4, 1)]

    def allows_k_run(self, run: int, a: Layout) -> bool:
        return a.vector <= 2 or run == 1

    def registers_per_sum(self, formula: Formula) -> int:
        return 4 if dtypes.is_complex(formula.accumulator) else 2

    def step_events(self, formula: Formula, elements: float, gpu: Gpu) -> dict[str, float]:
        reals = 2 if dtypes.is_complex(formula.accumulator) else 1
        count = self.products * reals**2
        return {
            "instruction": count,
            "widening": 0 if dtypes.is_double(formula.accumulator) else elements * reals,
            "double_mma": count * H100.rates.double / gpu.rates.double,
        }
