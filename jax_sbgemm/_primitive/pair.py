"""Two products in one equation, so that lowering sees both gradients of a product together.

A product's tangent is an `added` pair, `da b + a db`, and transposes into a pair of gradients.
Every other rule takes a pair apart into two bindings of the primitive.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, xla

from jax_sbgemm._ir import Formula, Operand, Term
from jax_sbgemm._primitive import core
from jax_sbgemm._primitive.core import as_array, evaluate, gemm_p

pair_p = Primitive("sbgemm_pair")
pair_p.multiple_results = True
pair_p.def_impl(partial(xla.apply_primitive, pair_p))


def evaluate_pair(*formulas: Formula, added: bool) -> Sequence[jax.Array]:
    """If they are `added`, they have the same labels, and the second has no C."""
    values = [operand.value for formula in formulas for operand in formula.operands]
    bare = tuple(formula.with_values([None] * len(formula.operands)) for formula in formulas)
    return pair_p.bind(*values, formulas=bare, added=added)


def with_values(formulas: Sequence[Formula], values: Sequence[Any]) -> list[Formula]:
    first, second = formulas
    count = len(first.operands)
    return [first.with_values(values[:count]), second.with_values(values[count:])]


def take_apart(*values: Any, formulas: Sequence[Formula], added: bool) -> list[jax.Array]:
    first, second = with_values(formulas, [*map(as_array, values)])
    if not added:
        return [evaluate(first), evaluate(second)]
    addend = Term((Operand(evaluate(first), first.labels),))
    return [evaluate(replace(second, terms=(*second.terms, addend)))]


def abstract_eval(*avals: Any, formulas: Sequence[Formula], added: bool) -> list[ShapedArray]:
    return [
        core.abstract_eval(*(operand.value for operand in formula.operands), formula=formula)
        for formula in with_values(formulas, avals)[: 1 if added else 2]
    ]


def batch(values: Sequence[Any], axes: Sequence[int | None], **params: Any) -> tuple[list, list]:
    results = jax.vmap(partial(take_apart, **params), tuple(axes))(*values)
    return results, [0] * len(results)


def jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[list, list]:
    moving = {nth: each for nth, each in enumerate(tangents) if not isinstance(each, ad.Zero)}

    def of_moving(values: dict[int, Any]) -> list[jax.Array]:
        return take_apart(*(dict(enumerate(primals)) | values).values(), **params)

    return jax.jvp(of_moving, ({nth: primals[nth] for nth in moving},), (moving,))


def drop_unused(used: Sequence[bool], equation: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    if all(used) or not any(used):
        return [any(used)] * len(equation.invars), equation if any(used) else None
    kept, formulas = list(used).index(True), equation.params["formulas"]
    needed = [nth == kept for nth, formula in enumerate(formulas) for _ in formula.operands]
    return needed, equation.replace(
        primitive=gemm_p,
        invars=[value for value, need in zip(equation.invars, needed, strict=True) if need],
        outvars=[equation.outvars[kept]],
        params={"formula": formulas[kept]},
    )
