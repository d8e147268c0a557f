"""Derivatives. A term is linear in each operand, so every rule rebinds the primitive."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jax_sbgemm._ir import Formula, Operand, Term, dtypes, unique, within
from jax_sbgemm._kernels.pair.search import may_pair_gradients
from jax_sbgemm._primitive import pair
from jax_sbgemm._primitive.core import as_array, as_type, evaluate, gemm_p, widened


def jvp(primals: Sequence[Any], tangents: Sequence[Any], *, formula: Formula) -> tuple[Any, Any]:
    """d(s a b) = s da b + s a db + ds a b, each added to the last as the primitive's C."""
    primals, tangents = [*map(as_array, primals)], [*map(as_array, tangents)]
    result = gemm_p.bind(*primals, formula=formula)
    aval = jax.typeof(result).to_tangent_aval()
    formula = formula.with_values(primals)

    changes: list[Term] = []
    remaining = iter(tangents)
    for term in formula.terms:
        for nth, operand in enumerate(term.operands):
            tangent = next(remaining)
            if moves(tangent):
                operands = list(term.operands)
                operands[nth] = replace(operand, value=tangent, nonzero=False, real=False)
                changes.append(term.with_operands(operands))
    if not changes:
        return result, ad.Zero(aval)

    changes.sort(key=lambda term: len(term.factors))
    if _pairs_gradients(formula, tangents):
        *by_c, by_a, by_b = changes
        halves = (replace(formula, terms=terms) for terms in ((by_a, *by_c), (by_b,)))
        return result, pair.evaluate_pair(*halves, added=True)[0]

    formula = widened(formula, "".join(term.labels for term in changes))
    total, *others = changes
    for term in others:
        addend = total if len(total.factors) == 1 else Term((_sum(formula, total),))
        total = Term((_sum(formula, term, addend),))
    return result, as_type(_sum(formula, total), formula.labels, aval)


def moves(tangent: Any) -> bool:
    return not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0


def _pairs_gradients(formula: Formula, tangents: Sequence[Any]) -> bool:
    """Whether both factors move and no scalar does, in a product that no mesh splits."""
    if not formula.is_product or not may_pair_gradients(formula):
        return False
    scalars = (nth >= len(x.factors) for x in formula.terms for nth in range(len(x.operands)))
    if any(map(moves, itertools.compress(tangents, scalars))):
        return False
    values = [*(operand.value for operand in formula.operands), *filter(moves, tangents)]
    return all(map(moves, tangents[:2])) and all(jax.typeof(x).sharding.mesh.empty for x in values)


def transpose(cotangent: Any, *values: Any, formula: Formula) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None] * len(values)
    formula = formula.with_values(map(as_array, values))
    return _pull_back_terms(formula, formula.terms, Operand(as_array(cotangent), formula.labels))


def transpose_pair(
    cotangents: Sequence[Any], *values: Any, formulas: Sequence[Formula], added: bool
) -> list[Any]:
    first, second = pair.with_values(formulas, [*map(as_array, values)])
    da, db = first.operands[0], second.operands[1]
    both = added and ad.is_undefined_primal(da.value) and ad.is_undefined_primal(db.value)
    if not both or isinstance(cotangents[0], ad.Zero):
        count = len(first.operands)
        return [
            *transpose(cotangents[0], *values[:count], formula=formulas[0]),
            *transpose(cotangents[-1], *values[count:], formula=formulas[1]),
        ]

    cotangent = Operand(cotangents[0], first.labels)
    gradients = (
        replace(half, terms=(_pulled(half, half.terms[0], nth, cotangent),), labels=linear.labels)
        for nth, (half, linear) in enumerate(((first, da), (second, db)))
    )
    by_a, by_b = pair.evaluate_pair(*gradients, added=False)
    by_c = _pull_back_terms(first, first.terms[1:], cotangent)
    by_alpha = [None] * (first.terms[0].scale is not None)
    return [by_a, None, *by_alpha, *by_c, None, by_b, *by_alpha]


def _pull_back_terms(formula: Formula, terms: Sequence[Term], cotangent: Operand) -> list[Any]:
    return [
        _pull_back(formula, term, nth, cotangent) if ad.is_undefined_primal(operand.value) else None
        for term in terms
        for nth, operand in enumerate(term.operands)
    ]


def _pulled(formula: Formula, term: Term, nth: int, cotangent: Operand) -> Term:
    """The cotangent takes the linear operand's place."""
    linear = term.operands[nth]
    if nth < len(term.factors):
        factors = (*term.factors[:nth], cotangent, *term.factors[nth + 1 :])
        pulled = Term(factors, term.scale)
    else:
        # By the scale: the cotangent's inner product with the unscaled term, zero rule or not.
        labels = unique(formula.labels + linear.labels)
        unscaled = replace(formula, labels=labels, dtype=formula.accumulator)
        value = term.factors[0] if len(term.factors) == 1 else _sum(unscaled, Term(term.factors))
        pulled = Term((cotangent, value))
    if linear.conjugate:
        pulled = pulled.with_operands(operand.conjugated() for operand in pulled.operands)
    return pulled


def _pull_back(formula: Formula, term: Term, nth: int, cotangent: Operand) -> jax.Array:
    linear, pulled = term.operands[nth], _pulled(formula, term, nth, cotangent)
    aval = linear.value.aval
    takes_real_part = dtypes.is_complex(formula.accumulator) and not dtypes.is_complex(aval.dtype)
    dtype = formula.accumulator if takes_real_part else aval.dtype
    result = _sum(replace(formula, labels=linear.labels, dtype=dtype), pulled)
    if takes_real_part:
        result = replace(result, value=jnp.real(result.value).astype(aval.dtype))
    return as_type(result, linear.labels, aval)


def _sum(formula: Formula, *terms: Term) -> Operand:
    """The terms' value over those of the formula's labels that they have."""
    labels = within(formula.labels, "".join(term.labels for term in terms))
    (only, *more) = (operand for term in terms for operand in term.operands)
    if not (more or only.conjugate) and (only.labels, only.value.dtype) == (labels, formula.dtype):
        return only
    return Operand(evaluate(replace(formula, terms=terms, labels=labels)), labels)
