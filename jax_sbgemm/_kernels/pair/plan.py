"""Two tilings in one launch, with one tile in shared memory that both read.

Both gradients of a product have the cotangent as a factor. One of them, the leader, copies each
tile of it in. The other, the follower, is a small kernel that reads that same tile:

    global memory     shared memory
    cotangent  ---->  shared tile --+--> leader's product   ----> one gradient
                                    `--> follower's product ----> the other
"""

from dataclasses import dataclass, replace

from jax_sbgemm._ir import Gpu
from jax_sbgemm._kernels.common import stub
from jax_sbgemm._kernels.common.hardware import occupancy
from jax_sbgemm._kernels.common.problem import NONE
from jax_sbgemm._kernels.common.tiling import launch_of
from jax_sbgemm._kernels.plan import Launch, Plan
from jax_sbgemm._kernels.product import cost, events
from jax_sbgemm._kernels.product.bank_conflicts import avoid_conflicts
from jax_sbgemm._kernels.product.plan import ProductPlan
from jax_sbgemm._kernels.product.search import count_splits

# What a pipelined leader keeps beside its sums while the follower runs.
_LOOP_REGISTERS = 24


@dataclass(frozen=True)
class Pair(Plan):
    """The grid and the block are the leader's."""

    leader: ProductPlan
    follower: ProductPlan

    def __str__(self) -> str:
        return "both gradients share one launch, which reads the cotangent once"

    @property
    def follower_offset(self) -> int:
        """Where its tiles start. A pipelined leader's epilogue runs last, so may overlap them."""
        leader = self.leader
        return leader.stages * leader.stage_bytes if leader.is_pipelined else leader.shared_bytes

    @property
    def shared_bytes(self) -> int:
        return max(self.leader.shared_bytes, self.follower_offset + self.follower.shared_bytes)

    def work(self, gpu: Gpu, rough: bool = False) -> cost.Work:
        return events.work([self.leader, self.follower], gpu, rough)

    def seconds(self, gpu: Gpu, rough: bool = False) -> float:
        return cost.cycles(self.work(gpu, rough)) / gpu.clock

    def stub(self) -> str:
        both = [self.leader, self.follower]
        leader = "namespace leader {", *self.leader.definition(both, 0), "}"
        follower = "namespace follower {", *self.follower.definition(both, 1, self.follower_offset)
        return stub.source(both, *leader, *follower, "}", stub.include("pair"))

    def launch(self, registers: int, gpu: Gpu) -> Launch:
        leader = self.leader.as_compiled(registers, self.shared_bytes, gpu)
        return launch_of([leader, self.follower], self.shared_bytes)

    def padded(self, gpu: Gpu) -> "Pair":
        """Against bank conflicts, unless that leaves no room. The shared tile suits the leader."""
        pair = share_tile(avoid_conflicts(self.leader), self.follower)
        return replace(pair, follower=avoid_conflicts(pair.follower)).with_occupancy(gpu) or self

    def with_occupancy(self, gpu: Gpu) -> "Pair | None":
        """With one block size and one occupancy for both, or None if not even one block fits."""
        leader, follower = self.leader, self.follower
        threads = max(leader.threads, follower.threads)
        still_live = leader.sum_registers + _LOOP_REGISTERS if leader.is_pipelined else 0
        registers = max(leader.registers, follower.registers + still_live)
        if not (blocks := occupancy(threads, registers, self.shared_bytes, gpu)):
            return None
        leader = leader.variant(threads=threads, blocks_per_sm=blocks)
        follower = follower.variant(threads=threads, blocks_per_sm=blocks)
        splits = max(1, count_splits(leader, gpu)) if leader.problem.split else 1
        return Pair(leader.variant(splits=splits), follower)


def can_share_tile(leader: ProductPlan, follower: ProductPlan) -> bool:
    """Whether their tiles of the cotangent have the same labels and sizes, in the same order."""

    def spans(tiling: ProductPlan, other: ProductPlan) -> list[tuple[str, int]]:
        dimensions = tiling.layouts[_role_of_cotangent(tiling, other)].dimensions
        return [(tiling.problem.axes[x.axis], x.size) for x in dimensions if x.axis != NONE]

    return spans(leader, follower) == spans(follower, leader)


def share_tile(leader: ProductPlan, follower: ProductPlan) -> Pair:
    """The follower takes the leader's layout of the tile, under its own numbers for the axes."""
    leader_role = _role_of_cotangent(leader, follower)
    follower_role = _role_of_cotangent(follower, leader)
    layout = leader.layouts[leader_role]
    both = zip(layout.dimensions, follower.layouts[follower_role].dimensions, strict=True)
    outer, middle, inner = (dimension._replace(axis=own.axis) for dimension, own in both)
    same = layout._replace(dimensions=(outer, middle, inner), for_follower=False, from_leader=True)
    return Pair(
        replace(leader, layouts=leader.layouts | {leader_role: layout._replace(for_follower=True)}),
        replace(follower, layouts=follower.layouts | {follower_role: same}),
    )


def _role_of_cotangent(gradient: ProductPlan, other: ProductPlan) -> str:
    """In dA = dD B^T, the factor that is not the cotangent is B, which has dB's labels."""
    return "B" if gradient.formula.terms[0].factors[0].labels == other.formula.labels else "A"
