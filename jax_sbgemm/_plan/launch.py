"""One launch of a kernel: a single tiling, or a leader and a follower as in kernels/pair.cuh."""

from __future__ import annotations

from dataclasses import dataclass

from jax_sbgemm._plan.tiling import Buffer, Tiling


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

    @property
    def follower_offset(self) -> int:
        """In shared memory. A small leader has finished by then, and a deep one has not."""
        return self.leader.stages * self.leader.stage_bytes * (self.leader.block.kernel == "deep")

    @property
    def shared_bytes(self) -> int:
        followers = (self.follower_offset + tiling.shared_bytes for tiling in self.tilings[1:])
        return max([self.leader.shared_bytes, *followers])
