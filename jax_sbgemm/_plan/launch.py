"""One launch of a kernel: a single tiling, or a leader and a follower as in kernels/pair.cuh."""

from __future__ import annotations

from dataclasses import dataclass

from jax_sbgemm._plan.formula import Formula
from jax_sbgemm._plan.tiling import Buffer, Tiling


def common_role(gradient: Formula, other: Formula) -> str:
    """That of the cotangent: a gradient's other factor has the labels of the other's result."""
    return "B" if gradient.terms[0].factors[0].labels == other.labels else "A"


@dataclass(frozen=True)
class Launch:
    """Its axes are those of each tiling in turn. The grid and the block are the leader's."""

    tilings: tuple[Tiling, ...]

    @property
    def leader(self) -> Tiling:
        return self.tilings[0]

    @property
    def buffers(self) -> dict[tuple[int, str], Buffer]:
        """By the tiling's place and the role: every operand, then every result."""
        named = [
            ((nth, role), buffer)
            for nth, tiling in enumerate(self.tilings)
            for role, buffer in tiling.call.buffers.items()
        ]
        return dict(sorted(named, key=lambda item: item[0][1] == "D"))

    @property
    def axes(self) -> list[tuple[Tiling, int]]:
        return [(tiling, axis) for tiling in self.tilings for axis in range(len(tiling.call.axes))]

    def first_axis(self, nth: int) -> int:
        return sum(len(tiling.call.axes) for tiling in self.tilings[:nth])

    def offset(self, nth: int, role: str) -> int:
        """Of a tile in shared memory."""
        return self.tilings[nth].offsets[role] + (self._follower_offset if nth else 0)

    @property
    def lent_role(self) -> str:
        """That of the leader's factor which a follower borrows."""
        leader, *followers = (tiling.call.geometry.formula for tiling in self.tilings)
        return common_role(leader, *followers) if followers else ""

    @property
    def shared_bytes(self) -> int:
        followers = (self._follower_offset + tiling.shared_bytes for tiling in self.tilings[1:])
        return max([self.leader.shared_bytes, *followers])

    @property
    def _follower_offset(self) -> int:
        """A deep leader needs no more than its stages until the follower has finished."""
        leader = self.leader
        deep = leader.block.kernel == "deep"
        return leader.stages * leader.stage_bytes if deep else leader.shared_bytes
