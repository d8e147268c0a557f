"""Puts the batch first in the slices of a stack that only scans read.

A product with a shared factor leaves the batch in the middle, where a kernel would have to copy
element by element.
"""

import functools

import numpy as np
from jax import lax
from jax.extend import core

from jax_sbgemm._compat import scans
from jax_sbgemm._jaxprs.dataflow import Dataflow
from jax_sbgemm._regions.form.graph import is_packed
from jax_sbgemm._regions.scans.editing import Equations, Scan, is_editable, with_each_scan
from jax_sbgemm._regions.scans.legality import as_member


def pack_stacks(jaxpr: core.Jaxpr) -> core.Jaxpr:
    packed = dict[int, tuple[core.Var, list[int]]]()  # By `id`: the new stack, and the way back.

    def rewrite(scan: Scan, dataflow: Dataflow) -> Equations | None:
        read, after = [x for x in scan.xs if id(scan.xs[x]) in packed], Equations()
        for x in read:
            (stack, order), first = packed[id(scan.xs.pop(x))], Equations()
            scan.xs[part := core.Var(scans.sliced(stack.aval))] = stack
            old = scan.trace(first, functools.partial(lax.transpose, permutation=order), part)
            scan.body[:0] = [*first, scan.copy(old, x)]
        for y, order in _scattered(scan, dataflow).items():
            transpose = functools.partial(lax.transpose, permutation=order)
            stack = scan.stack(scan.trace(scan.body, transpose, scan.ys.pop(y)))
            packed[id(y)] = stack, (back := np.argsort(order).tolist())
            # A scan may also take the whole of it.
            transpose = functools.partial(lax.transpose, permutation=[0, *(x + 1 for x in back)])
            after.append(scan.copy(scan.trace(after, transpose, stack), y))
        return [scan.equation(), *after] if read or after else None

    return with_each_scan(jaxpr, rewrite)


def _scattered(scan: Scan, dataflow: Dataflow) -> dict[core.Var, list[int]]:
    """Returns its stacks that gain by it, each with the order for a slice's axes."""

    def is_private(stack: core.Var) -> bool:
        consumers = dataflow.consumers(stack)
        return bool(consumers) and all(each and is_editable(each) for each in consumers)

    private, orders = {*filter(is_private, scan.ys)}, {}
    if private and (member := as_member(scan.source)):
        for y, at in (each for each in member.results if each[0] in private):
            aval, placement = member.on_chip(y, at)
            batch = [axis for axis in placement if axis is not None]
            if len(batch) == len(placement) and not is_packed(aval, placement, member.extents):
                orders[y] = [*batch, *(x for x in range(len(aval.shape)) if x not in batch)]
    return orders
