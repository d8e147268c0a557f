"""Does away with a short scan's stacks, which keep it apart from what surrounds it."""

import functools
import math
from typing import Any

from jax import lax
from jax.extend import core

from jax_sbgemm._jaxprs.dataflow import Dataflow
from jax_sbgemm._jaxprs.flattening import append_all
from jax_sbgemm._regions.decompose.unrolling import run_unrolled
from jax_sbgemm._regions.form.axes import LONGEST_SIDE
from jax_sbgemm._regions.scans.editing import Carry, Equations, Scan, with_each_scan

_MOST_UNROLLED = 400  # Equations, of all the steps.
_MOST_STEPS = 16
_MOST_ON_CHIP = 512  # Elements of one problem's stacks.


def without_stacks(body: core.Jaxpr) -> core.Jaxpr:
    """Rewrites the scans in a loop's flat body so that they have no stacks, if those are small.

    Returns the very same jaxpr if there are none. The result is meant for a kernel, not for XLA.
    """

    def rewrite(scan: Scan, dataflow: Dataflow) -> Equations | None:
        has_changed = unstack_within(scan)
        if has_stacks(scan, dataflow) and is_short(scan):
            return unrolled(scan)
        if has_stacks(scan, dataflow) and _are_small(scan):
            return _on_chip(scan)
        return [scan.equation()] if has_changed else None

    return with_each_scan(body, rewrite)


def unstack_within(scan: Scan) -> bool:
    """Applies `without_stacks` to its body. Returns whether that changed it."""
    step = scan.step()
    scan.body = [*(new := without_stacks(step)).eqns]
    return new is not step


def has_stacks(scan: Scan, dataflow: Dataflow) -> bool:
    """A range that numbers the steps does not count."""
    return bool(scan.ys) or not all(map(dataflow.is_range, scan.xs.values()))


def is_short(scan: Scan) -> bool:
    is_brief = scan.length <= _MOST_STEPS and scan.length * len(scan.body) <= _MOST_UNROLLED
    return scan.length == 1 or is_brief


def unrolled(scan: Scan) -> Equations:
    equations, loop = Equations(), scan.equation()
    results = append_all(equations, loop, functools.partial(run_unrolled, loop), *loop.invars)
    return [*equations, *map(scan.copy, results, loop.outvars)]


def _are_small(scan: Scan) -> bool:
    """Takes any long axis for the batch."""
    shapes = (each.aval.shape[1:] for each in (*scan.xs.values(), *scan.ys))
    size = sum(math.prod(x for x in shape if x <= LONGEST_SIDE) for shape in shapes)
    return scan.length * size <= _MOST_ON_CHIP


def _on_chip(scan: Scan) -> Equations:
    """Makes its xs constants and its ys carries, which each step indexes."""
    before, reads = Equations(), Equations()
    steps = scan.trace(before, lambda: lax.iota("int32", scan.length))
    nth = scan.trace([], lambda x: lax.squeeze(x[:1], [0]), steps)

    def read(stack: Any, at: Any) -> Any:
        return lax.dynamic_index_in_dim(stack, at, keepdims=False, allow_negative_indices=False)

    def write(stack: Any, part: Any, at: Any) -> Any:
        return lax.dynamic_update_index_in_dim(stack, part, at, 0, allow_negative_indices=False)

    for x, stack in scan.xs.items():
        scan.constants[whole := core.Var(stack.aval)] = stack
        reads.append(scan.copy(scan.trace(reads, read, whole, nth), x))
    for stack, y in scan.ys.items():
        zeros = scan.trace(before, lambda x: lax.full_like(x, 0), stack)
        new = scan.trace(scan.body, write, old := core.Var(stack.aval), y, nth)
        scan.carry.append(Carry(zeros, old, new, stack))
    scan.body, scan.xs, scan.ys = reads + scan.body, {nth: steps}, {}
    return [*before, scan.equation()]
