"""The rewrites of a jaxpr's scans, in the order in which they are tried."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax.extend import core

from jax_sbgemm._jaxprs.dataflow import Dataflow
from jax_sbgemm._regions.scans import unstacking
from jax_sbgemm._regions.scans.accumulating import split_accumulators
from jax_sbgemm._regions.scans.editing import Equations, Scan, with_each_scan
from jax_sbgemm._regions.scans.fusing import fuse_scans
from jax_sbgemm._regions.scans.layouts import pack_stacks
from jax_sbgemm._regions.scans.legality import count_problems
from jax_sbgemm._regions.scans.recomputing import recompute_stacks
from jax_sbgemm._regions.scans.sinking import sink_producers

# Returns the very same jaxpr if it does not apply.
Rewrite = Callable[[core.Jaxpr], core.Jaxpr]

# XLA computes these for all steps at once. A small batch's loop would wait for each in turn.
_SLOW = (
    *("div", "rem", "pow", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "logistic", "erf"),
    *("sin", "cos", "tan", "atan2", "sinh", "cosh", "tanh"),
)


def remove_obstacles(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """Rewrites the scans that only inner stacks, or sums over the batch, keep out of a region."""

    def rewrite(scan: Scan, _: Dataflow) -> Equations | None:
        before, after = Equations(), Equations()
        if not any([unstacking.unstack_within(scan), split_accumulators(scan, before, after)]):
            return None
        return [*before, new, *after] if count_problems(new := scan.equation()) else None

    return with_each_scan(jaxpr, rewrite)


def unroll_short_scans(jaxpr: core.Jaxpr) -> core.Jaxpr:
    def rewrite(scan: Scan, dataflow: Dataflow) -> Equations | None:
        may_gain = unstacking.is_short(scan) and unstacking.has_stacks(scan, dataflow)
        return unstacking.unrolled(scan) if may_gain and count_problems(scan.source) else None

    return with_each_scan(jaxpr, rewrite)


def _sink_quick_producers(jaxpr: core.Jaxpr) -> core.Jaxpr:
    return sink_producers(jaxpr, kept_out=_SLOW)


def _without_recomputing(jaxpr: core.Jaxpr) -> core.Jaxpr:
    return pack_stacks(remove_obstacles(jaxpr))


def _with_recomputing(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """A scan may have too many stacks for a kernel's arguments until they are recomputed."""
    new = recompute_stacks(free := remove_obstacles(jaxpr))
    return jaxpr if new is free else pack_stacks(new)


def _fuse_through_producers(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """Two gradients' scans have a sum of cotangents between them."""
    new = fuse_scans(sunk := _sink_quick_producers(jaxpr))
    return jaxpr if new is sunk else new


class Stage(NamedTuple):
    alternatives: Sequence[Rewrite]  # At most one is kept, for all of a jaxpr's scans.
    saves_only_traffic: bool = False  # If so, the gain has a bound that needs no planning.


STAGES = (
    Stage([_without_recomputing, _with_recomputing]),
    Stage([unroll_short_scans]),
    Stage([fuse_scans]),
    Stage([sink_producers, _sink_quick_producers], saves_only_traffic=True),
    Stage([_fuse_through_producers]),
)
