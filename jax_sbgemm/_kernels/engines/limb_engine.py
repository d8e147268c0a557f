"""Integers of any width on the 8-bit tensor cores. A limb is one byte of an integer."""

from jax_sbgemm._ir import Formula, Gpu, dtypes
from jax_sbgemm._kernels.common.layout import Layout
from jax_sbgemm._kernels.engines.engine import ThreadLayout
from jax_sbgemm._kernels.engines.warp_tile import WarpTile, mma_slowdown


class LimbEngine(WarpTile):
    header, outruns_fma = "limb_engine", True

    @staticmethod
    def takes_types(formula: Formula, gpu: Gpu) -> bool:
        return dtypes.is_integer(formula.accumulator)

    @staticmethod
    def k_layouts(k: int, item_bytes: int) -> list[ThreadLayout]:
        # Half a step pads a short K less, and leaves wide integers more registers.
        half, full = (ThreadLayout(4, share, 4 if item_bytes == 1 else 2) for share in (4, 8))
        return [half] if k <= half.span else [half, full] if k < 2 * full.span else [full]

    def allows_k_run(self, run: int, a: Layout) -> bool:
        return min(run, a.vector) <= 4

    def registers_per_sum(self, formula: Formula) -> int:
        return formula.dtype.itemsize

    def code_size(self, formula: Formula) -> int:
        return super().code_size(formula) * formula.terms[0].factors[0].value.dtype.itemsize

    def step_events(self, formula: Formula, elements: float, gpu: Gpu) -> dict[str, float]:
        a, b = (each.value.dtype.itemsize for each in formula.terms[0].factors)
        pairs = sum(p + q < formula.dtype.itemsize for p in range(a) for q in range(b))
        count, unit = self.products * pairs, "mma" if self.k.share == 8 else "short_mma"
        packing = elements * max(a, b) / 2
        return {"instruction": count, "limb_packing": packing, unit: count * mma_slowdown(gpu)}

    def finish_events(self, results: float, result_bytes: int) -> dict[str, float]:
        return {"result": results * result_bytes}
