"""f16, bf16 and permitted TF32 on the tensor cores."""

from jax_sbgemm._ir import Formula, Gpu, dtypes, precision
from jax_sbgemm._kernels.common.hardware import mma_shape
from jax_sbgemm._kernels.common.layout import Layout
from jax_sbgemm._kernels.engines.engine import ThreadLayout
from jax_sbgemm._kernels.engines.warp_tile import WarpTile, mma_slowdown


class FloatEngine(WarpTile):
    header, outruns_fma = "float_engine", True

    @staticmethod
    def takes_types(formula: Formula, gpu: Gpu) -> bool:
        a, b = (each.value.dtype for each in formula.terms[0].factors)
        tf32 = a.name == "float32" and precision.permits_tf32(formula)
        return a == b and formula.accumulator.name == "float32" and (tf32 or dtypes.is_half(a))

    @staticmethod
    def k_layouts(k: int, item_bytes: int) -> list[ThreadLayout]:
        *_, step = mma_shape(item_bytes)
        return [ThreadLayout(4, step // 4, step // 8)]

    def allows_k_run(self, run: int, a: Layout) -> bool:
        """A's registers go in row by row, so a longer vector would need moving apart."""
        return min(run, a.vector) <= self.k.share // 2

    def step_events(self, formula: Formula, elements: float, gpu: Gpu) -> dict[str, float]:
        words = elements * formula.terms[0].factors[0].value.dtype.itemsize / 4
        return {"instruction": self.products + words, "mma": self.products * mma_slowdown(gpu)}
