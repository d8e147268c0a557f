"""Gives each problem its own part of a carry that only accumulates sums over the batch.

The gradient by a shared parameter is such a carry. It would tie the problems together in every
step. Their parts are added up once, after the loop.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jax_sbgemm._ir import dtypes
from jax_sbgemm._jaxprs import views
from jax_sbgemm._jaxprs.dataflow import Dataflow
from jax_sbgemm._jaxprs.flattening import substituted
from jax_sbgemm._regions import ops
from jax_sbgemm._regions.form.axes import LONGEST_SIDE
from jax_sbgemm._regions.scans.editing import Carry, Equations, Scan

_ADDITIONS = ("add", "add_any")
# A sum may be moved past these, which only changes the order of its terms.
_LINEAR = (*_ADDITIONS, *views.ALL, "sub", "neg", "pad", "concatenate", "stack", "reduce_sum")


def split_accumulators(scan: Scan, before: Equations, after: Equations) -> bool:
    """Appends what must precede and follow the scan. Returns whether it has any such carry."""
    dataflow, count = Dataflow(scan.step()), len(after)
    for nth, carry in enumerate(scan.carry):
        equations = _accumulation(carry, dataflow)
        batches = {_batch(each) for each in equations if not _is_linear(each)}
        if len(batches) == 1 and (batch := batches.pop()):
            scan.carry[nth] = _split(scan, carry, equations, batch, before, after)
    return len(after) > count


def _accumulation(carry: Carry, body: Dataflow) -> list[Any]:
    """Lists the equations from the sums to the new carry, if they only add those to the old."""
    aval, total = carry.old.aval, carry.old
    is_shared = max(aval.shape, default=1) <= LONGEST_SIDE
    if not is_shared or not jnp.issubdtype(aval.dtype, jnp.inexact) or dtypes.is_half(aval.dtype):
        return []
    while (addition := body.only_consumer(total)) and addition.primitive.name in _ADDITIONS:
        if any(each.aval.shape != aval.shape for each in list[Any](addition.invars)):
            return []
        total = addition.outvars[0]
    if total is not carry.new or body.consumers(total) != [None]:
        return []
    found, waiting = set[int](), [total]
    while waiting:
        atom = waiting.pop()
        if atom is carry.old or (body.producer(atom) and body.defined_at[atom] in found):
            continue
        if not (producer := body.producer(atom)) or not ops.operation_of(producer):
            return []
        found.add(body.defined_at[atom])
        waiting += _summands(producer) if _is_linear(producer) else []
    return [body.equations[nth] for nth in sorted(found)]


def _is_linear(equation: Any) -> bool:
    return equation.primitive.name in _LINEAR and not _long_sums(equation)


def _summands(equation: Any) -> list[Any]:
    """Returns a linear equation's operands, less a padding of zeros."""
    last = equation.invars[-1]
    pads_zeros = equation.primitive is lax.pad_p and isinstance(last, core.Literal) and not last.val
    return equation.invars[:-1] if pads_zeros else equation.invars


def _long_sums(equation: Any) -> list[tuple[int, ...]]:
    """Lists the long axes that it sums over, each as one axis of every operand."""
    if equation.primitive is lax.dot_general_p:
        summed = [*zip(*equation.params["dimension_numbers"][0], strict=True)]
    elif equation.primitive is lax.reduce_sum_p:
        summed = [(x,) for x in equation.params["axes"]]
    else:
        return []
    return sorted(x for x in summed if equation.invars[0].aval.shape[x[0]] > LONGEST_SIDE)


def _batch(equation: Any) -> tuple[int, ...]:
    return tuple(equation.invars[0].aval.shape[x[0]] for x in _long_sums(equation))


def _terms(equation: Any, *operands: Any) -> Any:
    """Computes a sum but for its long axes, which lead the result."""
    long, params = _long_sums(equation), equation.params | {"out_sharding": None}
    if equation.primitive is lax.reduce_sum_p:
        axes = [x for x in params["axes"] if (x,) not in long]
        kept = [x for x in range(operands[0].ndim) if x not in axes]
        order = sorted(range(len(kept)), key=lambda x: (kept[x],) not in long)
        return lax.transpose(lax.reduce_sum(operands[0], axes), order)
    summed, batch = ([*zip(*each, strict=True)] for each in params["dimension_numbers"])
    pairs = [x for x in summed if x not in long], long + batch
    numbers = tuple(tuple(tuple(x[side] for x in each) for side in (0, 1)) for each in pairs)
    return lax.dot_general_p.bind(*operands, **params | {"dimension_numbers": numbers})


def _split(
    scan: Scan,
    carry: Carry,
    equations: Sequence[Any],
    batch: tuple[int, ...],
    before: Equations,
    after: Equations,
) -> Carry:
    parts = dict[core.Var, Any]()
    for each in equations:
        if carry.old in each.invars:
            parts[carry.old] = core.Var(next(parts[x].aval for x in each.invars if x in parts))
        if _is_linear(each):
            f = functools.partial(_on_parts, each, len(batch))
            operands = substituted(each.invars, parts)
        else:
            f, operands = functools.partial(_terms, each), each.invars
        parts[each.outvars[0]] = scan.trace(scan.body, f, *operands)
    final = core.Var(parts[carry.old].aval)
    zeros = scan.trace(before, lambda x: lax.full_like(x, 0), final)
    total = scan.trace(
        after, lambda x, y: x + lax.reduce_sum(y, range(len(batch))), carry.initial, final
    )
    after.append(scan.copy(total, carry.final))
    return Carry(zeros, parts[carry.old], parts[carry.new], final)


def _on_parts(equation: Any, rank: int, *operands: Any) -> Any:
    f = functools.partial(equation.primitive.bind, **equation.params)
    for _ in range(rank):
        f = jax.vmap(f, [0 if x.ndim else None for x in operands])
    return f(*operands)
