"""A product's tiling as a plan. Each kernel has a subclass, which lists its candidates."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar, Self, TypeVar

from jax_sbgemm._ir import Gpu, ceil_divide, floor_power_of_two
from jax_sbgemm._kernels import engines
from jax_sbgemm._kernels.common import stub
from jax_sbgemm._kernels.common.layout import plain_layouts
from jax_sbgemm._kernels.common.problem import Problem, TileShape
from jax_sbgemm._kernels.product import cost, events
from jax_sbgemm._kernels.product.tiling import ProductTiling

USUAL_THREADS = 128
# More instructions than this in one unrolled loop cost compile time and gain nothing.
_MOST_UNROLLED = 1024


class ProductPlan(ProductTiling):
    header: ClassVar[str]

    @staticmethod
    @abstractmethod
    def tile_shapes(problem: Problem) -> Iterator[TileShape]:
        """Those that are worth trying."""

    @classmethod
    def with_engines(cls, problem: Problem, tile: TileShape, gpu: Gpu) -> Iterator[Self]:
        """The engines that are worth trying on a tile, each with its layouts."""
        realigned, skewed = (plain_layouts(problem, tile, skew) for skew in (False, True))
        options = list(engines.candidates(problem, tile, realigned, gpu))
        bare = [
            cls(problem=problem, tile=tile, layouts=layouts, engine=options[0])
            for layouts in (realigned, skewed)[: 1 + (skewed != realigned)]
        ]
        for engine in options:
            # The tensor cores' loads are narrow anyway, so a skew costs them little.
            for tiling in bare if engine.on_tensor_cores else bare[:1]:
                yield tiling.variant(engine=engine)

    @abstractmethod
    def with_threads(self) -> Iterator[Self]:
        """The block sizes, and whatever goes with them, that are worth trying."""

    def __str__(self) -> str:
        m, n, k, group = self.tile.sizes
        units = "tensor cores" if self.engine.on_tensor_cores else "FMA units"
        split = f", K split up to {self.splits} ways" * (self.splits > 1)
        return f"{self.header} kernel on {units}, {group} x {m}x{n}x{k} a tile{split}"

    def work(self, gpu: Gpu, rough: bool = False) -> cost.Work:
        """A `rough` count leaves out bank conflicts, which are slow to find."""
        return events.work([self], gpu, rough)

    def seconds(self, gpu: Gpu, rough: bool = False) -> float:
        return cost.cycles(self.work(gpu, rough)) / gpu.clock

    def least_seconds(self, gpu: Gpu) -> float:
        """Of its copies alone, which is quick to find and the same with any engine."""
        return cost.cycles(events.copying(self, gpu)) / gpu.clock

    def stub(self) -> str:
        return stub.source([self], *self.definition([self], 0), stub.include("single"))

    def definition(
        self, tilings: Sequence[ProductTiling], nth: int, offset: int = 0, own: Sequence[str] = ()
    ) -> list[str]:
        """Its lines in a stub, as the nth of a launch's tilings, with its entry point's `own`."""
        engine = self.engine
        most = min(floor_power_of_two(_MOST_UNROLLED / engine.code_size(self.formula)), 16)
        unroll = min(ceil_divide(self.stage_steps, self.k_slices), most)
        layouts = {"rows": engine.rows, "columns": engine.columns, "k_layout": engine.k}
        lines = [
            *own,
            stub.axis_list("LoopAxes", self.loop_axes),
            *stub.constants("int", k_slices=self.k_slices, stages=self.stages, lag=self.lag),
            *stub.constants("int", stage_bytes=self.stage_bytes, unroll=unroll),
            *stub.constants("bool", members_interleave=self.members_interleave),
            *stub.constants(
                "bool", is_persistent=self.is_persistent, producers_split=self.producers_split
            ),
            *stub.constants("ThreadLayout", **layouts),
        ]
        plan = stub.plan_namespace(tilings, nth, lines, offset)
        chosen = f"using Engine = {type(engine).__name__};"
        return [
            plan,
            *engine.macros,
            stub.include(engine.header),
            chosen,
            stub.include(self.header),
        ]


AnyPlan = TypeVar("AnyPlan", bound=ProductPlan)
