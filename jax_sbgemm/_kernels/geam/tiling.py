"""A tiling of geam.cuh. The two operands take the roles of A and C.

A tile spans three axes: COLUMN is the result's innermost, ROW is a transposed operand's, and GROUP
fills the block.
"""

import itertools
import math
from dataclasses import dataclass

from jax_sbgemm._ir import Gpu
from jax_sbgemm._kernels.calibration import COSTS, GEAM_PATCH_CYCLES
from jax_sbgemm._kernels.common import stub
from jax_sbgemm._kernels.common.hardware import WARP, wavefronts_of_access
from jax_sbgemm._kernels.common.problem import COLUMN, GROUP, ROW, Problem
from jax_sbgemm._kernels.common.tiling import Tiling


@dataclass(frozen=True, kw_only=True)
class GeamTiling(Tiling):
    patch: tuple[int, int]  # The rows and columns that a thread adds at a time.
    slope: int  # Of the diagonal that neighbouring threads follow: see geam.cuh.

    def __str__(self) -> str:
        rows, columns, _, group = self.tile.sizes
        return f"geam kernel, {group} x {rows}x{columns} a tile"

    def has_fixed_extent(self, axis: int) -> bool:
        return not is_open(self.problem, axis)

    @property
    def offsets(self) -> dict[str, int]:
        sizes = (layout.shared_bytes for layout in self.layouts.values())
        return dict(zip(self.layouts, itertools.accumulate(sizes, initial=0), strict=False))

    @property
    def shared_bytes(self) -> int:
        return sum(layout.shared_bytes for layout in self.layouts.values())

    def seconds(self, gpu: Gpu) -> float:
        moved = self.problem.tile_bytes(self.problem.extents)
        return COSTS.launch / gpu.clock + moved / gpu.bandwidth

    def stub(self) -> str:
        rows, columns = self.patch
        own = stub.constants("int", patch_rows=rows, patch_columns=columns, slope=self.slope)
        return stub.source([self], stub.plan_namespace([self], 0, own), stub.include("geam"))

    @property
    def cycles_an_element(self) -> float:
        """What a warp spends, its bank conflicts included."""
        rows, columns = self.patch
        down, across = self.tile.sizes[ROW] // rows, self.tile.sizes[COLUMN] // columns
        corners = [
            {
                GROUP: lane // (down * across),
                ROW: (lane // across + lane % across * self.slope) % down * rows,
                COLUMN: lane % across * columns,
            }
            for lane in range(WARP)
        ]
        cycles = GEAM_PATCH_CYCLES / (rows * columns)
        for layout in (each for role, each in self.layouts.items() if role in ("A", "C", "D")):
            vector = math.gcd(layout.vector_along(ROW), rows)
            vector *= math.gcd(layout.vector_along(COLUMN), columns)
            elements = (sum(layout.pitch(x) * at for x, at in each.items()) for each in corners)
            addresses = tuple(layout.item_bytes * each for each in elements)
            cycles += wavefronts_of_access(addresses, vector * layout.item_bytes) / vector
        return cycles


def is_open(problem: Problem, axis: int) -> bool:
    """Whether it is outermost everywhere, so that no kernel need be compiled for its extent."""
    strides = [buffer.strides for buffer in problem.buffers.values()]
    return bool(problem.axes[axis]) and all(each[axis] in (0, max(each)) for each in strides)
