"""Joins the tilings of two gradients in one launch, where the leader lends its cotangent's tile."""

from __future__ import annotations

from dataclasses import replace

from jax_sbgemm._plan.banks import avoid_conflicts
from jax_sbgemm._plan.device import Gpu
from jax_sbgemm._plan.launch import Launch, common_role
from jax_sbgemm._plan.occupancy import blocks_that_fit, registers, registers_per_sum
from jax_sbgemm._plan.tile_search import count_parts
from jax_sbgemm._plan.tiling import NONE, Call, Layout, Tiling

# What a deep leader keeps beside its sums while the follower runs.
_LOOP_REGISTERS = 24


def joined(leader: Tiling, alone: Tiling, gpu: Gpu) -> Launch | None:
    follower = _borrowing(alone, leader)
    return _housed(leader, follower, gpu) if follower else None


def padded(launch: Launch, gpu: Gpu) -> Launch:
    """Against bank conflicts, if there is room. The lent tile is padded to suit the leader."""
    leader = avoid_conflicts(launch.leader)
    follower = _borrowing(launch.tilings[1], leader)
    assert follower
    return _housed(leader, avoid_conflicts(follower), gpu) or launch


def _borrowing(follower: Tiling, leader: Tiling) -> Tiling | None:
    """With the cotangent laid out as the leader has it, if both see the same axes in it."""
    formulas = follower.call.geometry.formula, leader.call.geometry.formula
    role, lent = common_role(*formulas), leader.layouts[common_role(*formulas[::-1])]
    own = follower.layouts[role]
    if _spans(own, follower.call) != _spans(lent, leader.call):
        return None
    outer, middle, inner = (
        ours._replace(pitch=theirs.pitch)
        for ours, theirs in zip(own.dimensions, lent.dimensions, strict=True)
    )
    borrowed = lent._replace(dimensions=(outer, middle, inner), borrowed=True)
    return replace(follower, layouts=follower.layouts | {role: borrowed})


def _spans(layout: Layout, call: Call) -> list[tuple[str, int]]:
    return [(call.axes[each.axis], each.size) for each in layout.dimensions if each.axis != NONE]


def _housed(leader: Tiling, follower: Tiling, gpu: Gpu) -> Launch | None:
    deep = leader.block.kernel == "deep"
    threads = max(leader.threads, follower.threads)
    kept = leader.engine.sums * registers_per_sum(leader) + _LOOP_REGISTERS if deep else 0
    needed = max(registers(leader), registers(follower) + kept)
    resident = blocks_that_fit(threads, needed, Launch((leader, follower)).shared_bytes, gpu)
    if not resident:
        return None
    leader, follower = (replace(t, threads=threads, resident=resident) for t in (leader, follower))
    if deep:
        leader = replace(leader, parts=max(1, count_parts(leader, gpu)))
    return Launch((leader, follower))
