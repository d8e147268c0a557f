"""The ways in which a block's threads can multiply a tile. `engine.py` has their interface."""

from collections.abc import Iterator

from jax_sbgemm._ir import Gpu
from jax_sbgemm._kernels.common.layout import Layout
from jax_sbgemm._kernels.common.problem import Problem, TileShape
from jax_sbgemm._kernels.engines.double_engine import DoubleEngine
from jax_sbgemm._kernels.engines.engine import Engine
from jax_sbgemm._kernels.engines.float_engine import FloatEngine
from jax_sbgemm._kernels.engines.fma_engine import FmaEngine
from jax_sbgemm._kernels.engines.limb_engine import LimbEngine

ENGINES: tuple[type[Engine], ...] = (LimbEngine, FloatEngine, DoubleEngine, FmaEngine)
_LEAST_SIDE_OF_CLEAR_LEAD = 32


def candidates(
    problem: Problem, tile: TileShape, layouts: dict[str, Layout], gpu: Gpu
) -> Iterator[Engine]:
    """Those of the first engine that takes the tile, and of the last unless it has no chance."""
    first, *others = (engine for engine in ENGINES if engine.takes(problem, tile, gpu))
    yield from first.candidates(tile, layouts)
    if others and not (first.outruns_fma and min(tile.mnk) >= _LEAST_SIDE_OF_CLEAR_LEAD):
        yield from others[-1].candidates(tile, layouts)
