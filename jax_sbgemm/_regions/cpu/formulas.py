"""Runs a product or a `geam` as a region of one op, for the kernel route on a CPU."""

import math
from dataclasses import replace

import jax
from jax import lax

from jax_sbgemm._ir import ArrayType, Cpu, Formula, Operand, Term, within, without
from jax_sbgemm._regions.cpu.plan import best_plan
from jax_sbgemm._regions.form.accesses import access_by_strides
from jax_sbgemm._regions.form.axes import roles_of
from jax_sbgemm._regions.form.builder import Builder
from jax_sbgemm._regions.ir import Access, Region
from jax_sbgemm._routes import elementwise, on_cpu


def apply(formula: Formula, batch: str, cpu: Cpu) -> jax.Array:
    formula = elementwise.absorb_weight(formula)
    if not without(batch, formula.labels):
        return _run(formula, batch, cpu)
    # The scalars and C join a sum over the batch only once, and before its one rounding.
    product = Term(formula.terms[0].factors)
    labels = within(formula.labels, product.labels)
    bare = replace(formula, terms=(product,), labels=labels, dtype=formula.accumulator)
    return elementwise.finish_product(formula, _run(bare, batch, cpu), labels)


def _run(formula: Formula, batch: str, cpu: Cpu) -> jax.Array:
    problems, adds = formula.extent(batch), bool(without(batch, formula.labels))
    *inputs, result = (_access(formula, x, batch) for x in (*formula.operands, formula.result))
    body = Builder({})
    operands = [body.load(nth, each.type) for nth, each in enumerate(inputs)]
    kind, roles = "product" if formula.is_product else "geam", roles_of(formula)
    value = body.append(kind, operands, [result.type], roles=roles, kept=formula.labels)
    body.append("store", value, array=0, adds=adds)
    results = ((), (Access(result.type),)) if adds else ((result,), ())
    plan = best_plan(Region(body.block((), ()), (*inputs,), *results), cpu, problems)
    assert plan
    values, shape = [each.value for each in formula.operands], formula.result.shape
    (made,) = plan.call(values, [] if adds else [shape], problems, cpu, ())
    return lax.reshape(lax.reduce_sum(made, [0]), shape) if adds else made


def _access(formula: Formula, array: Operand, batch: str) -> Access:
    shape = tuple(1 if x in batch else n for x, n in zip(array.labels, array.shape, strict=True))
    placement = tuple(array.labels.index(x) if x in array.labels else None for x in batch)
    access = Access(
        ArrayType(shape, array.value.dtype), total=math.prod(array.shape) * (None in placement)
    )
    return access_by_strides(access, array, placement, formula.shape(batch))


on_cpu.compilers.append(apply)
