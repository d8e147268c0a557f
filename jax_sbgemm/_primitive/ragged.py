"""The ragged product's primitive and its rules. It is linear in each factor, so they rebind it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir, xla

from jax_sbgemm._compat import spmd
from jax_sbgemm._ir import Device, Operand, dtypes
from jax_sbgemm._ir.formula import alphabet
from jax_sbgemm._ir.indexed import IndexedFormula
from jax_sbgemm._ir.ragged import RaggedFormula
from jax_sbgemm._primitive.autodiff import moves
from jax_sbgemm._primitive.core import as_array, as_type, vary
from jax_sbgemm._routes import machine
from jax_sbgemm._routes.choice import Choice
from jax_sbgemm._routes.ragged import choice, indexed
from jax_sbgemm._routes.route import NATIVE_ROUTES

ragged_p = Primitive("sbgemm_ragged")
ragged_p.def_impl(partial(xla.apply_primitive, ragged_p))
# It is made while lowering, so nothing transforms it.
indexed_p = Primitive("sbgemm_indexed")
indexed_p.def_abstract_eval(lambda *_, aval, **__: aval)

_SPLIT = "the program is split over devices; within shard_map each could run it"


def evaluate(formula: RaggedFormula) -> jax.Array:
    """Binds a formula of arrays."""
    values = [as_array(operand.value) for operand in formula.operands]
    varying = frozenset().union(*map(spmd.varying_axes, values))
    values = [vary(value, varying) for value in values]
    return ragged_p.bind(*values, formula=formula.with_values([None] * len(values)))


def batch(
    values: Sequence[jax.Array], axes: Sequence[Any], *, formula: RaggedFormula
) -> tuple[jax.Array, int]:
    """The mapped axis becomes one more label. Only the sizes move, so that theirs stays last."""
    taken = "".join(operand.labels for operand in formula.operands)
    label = next(each for each in alphabet() if each not in taken)
    if axes[-1]:
        values, axes = [*values[:-1], jnp.moveaxis(values[-1], axes[-1], 0)], [*axes[:-1], 0]
    a, b, sizes = (
        Operand(value, x.labels if axis is None else x.labels[:axis] + label + x.labels[axis:])
        for x, value, axis in zip(formula.operands, values, axes, strict=True)
    )
    return evaluate(replace(formula, a=a, b=b, sizes=sizes, labels=label + formula.labels)), 0


def jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, formula: RaggedFormula
) -> tuple[Any, Any]:
    """d(a b) = da b + a db."""
    (a, b, sizes), (da, db, _) = primals, tangents
    result = ragged_p.bind(*primals, formula=formula)
    moving = [(da, b, sizes)] * moves(da) + [(a, db, sizes)] * moves(db)
    if not moving:
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    first, *others = (evaluate(formula.with_values(each)) for each in moving)
    return result, sum(others, first)


def transpose(cotangent: Any, *values: Any, formula: RaggedFormula) -> list[Any]:
    """The cotangent and the linear factor change places."""
    if isinstance(cotangent, ad.Zero):
        return [None] * len(values)
    formula = formula.with_values(values)
    is_first = ad.is_undefined_primal(formula.a.value)
    formula = formula if is_first else formula.swapped()
    aval, labels = formula.a.value.aval, formula.a.labels
    takes_real_part = dtypes.is_complex(formula.accumulator) and not dtypes.is_complex(aval.dtype)
    dtype = formula.accumulator if takes_real_part else aval.dtype
    pulled = replace(formula, a=Operand(cotangent, formula.labels), labels=labels, dtype=dtype)
    result = evaluate(pulled)
    if takes_real_part:
        result = jnp.real(result).astype(aval.dtype)
    result = as_type(Operand(result, labels), labels, aval)
    return [result, None, None] if is_first else [None, result, None]


def with_splits(device: Device, is_split: bool) -> Device:
    """Only XLA splits a ragged product over devices."""
    if not is_split:
        return replace(device, alone=True)
    return replace(device, unavailable=tuple((route, _SPLIT) for route in NATIVE_ROUTES))


def device_for(module: mlir.ModuleContext, platform: str, route: str = "auto") -> Device:
    if spmd.is_export(module):
        device = machine.for_export(platform)
    else:
        device = Device(platform) if route == "xla" else machine.describe(platform)
    return with_splits(device, spmd.is_partitioned(module))


def lower(
    ctx: spmd.RuleContext, *operands: Any, formula: RaggedFormula, platform: str
) -> Sequence[Any]:
    device = device_for(ctx.module_context, platform, formula.route)
    with jax.enable_x64():
        return spmd.lower_unsharded(
            lambda *values: choice.compute(formula.with_values(values), device), ctx, *operands
        )


def compute_indexed(
    *values: jax.Array, formula: IndexedFormula, way: indexed.Way, device: Device, aval: Any
) -> jax.Array:
    """The values are the formula's but for axes of size 1. One more is added to the result."""
    a, b, *others = values
    picks = [each for each in formula.picks if each]
    indices = map(indexed.column_of, others, picks)
    shaped = [x.reshape(y.shape) for x, y in zip((a, b, *indices), formula.operands, strict=True)]
    result = indexed.apply(formula.with_values(shaped), way, device).reshape(aval.shape)
    return sum(others[len(picks) :], result)


def lower_indexed(ctx: spmd.RuleContext, *operands: Any, **params: Any) -> Sequence[Any]:
    with jax.enable_x64():
        return spmd.lower_unsharded(partial(compute_indexed, **params), ctx, *operands)


def formula_of(equation: Any) -> RaggedFormula:
    """Of types, for an equation of either primitive."""
    if equation.primitive is indexed_p:
        return equation.params["way"].ragged
    return equation.params["formula"].with_values(x.aval for x in equation.invars).with_types()


def choice_of(equation: Any, device: Device) -> Choice:
    if equation.primitive is indexed_p:
        return indexed.as_choice(equation.params["way"], device)
    return choice.choose(formula_of(equation), device)


def rehearse(equation: Any, device: Device) -> None:
    """Traces what lowering will."""
    formula = equation.params["formula"]

    def compute(*values: jax.Array) -> jax.Array:
        if equation.primitive is indexed_p:
            return compute_indexed(*values, **equation.params)
        return choice.compute(formula.with_values(values), device)

    operands = (jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in equation.invars)
    with spmd.without_mesh(), jax.enable_x64():
        jax.eval_shape(compute, *operands)
