"""Taylor series, for `jax.experimental.jet`. Its rules take and give the series' coefficients."""

import functools
import itertools
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax

from jax_sbgemm._ir import Formula, Operand, Term, within
from jax_sbgemm._primitive.core import as_array, as_type, evaluate, gemm_p


def series(primals: Sequence[Any], terms: Sequence[Any], *, formula: Formula) -> tuple[Any, list]:
    """A term is linear in each operand, so its nth coefficient sums all whose orders add to n."""
    result = gemm_p.bind(*primals, formula=formula)
    coefficients = [[*map(as_array, (x, *own))] for x, own in zip(primals, terms, strict=True)]
    expanded = formula.with_values(coefficients)

    def value(term: Term, orders: Sequence[int]) -> jax.Array:
        term = term.with_operands(map(_coefficient, term.operands, orders))
        labels = within(formula.labels, term.labels)
        alone = evaluate(replace(formula, terms=(term,), labels=labels))
        return as_type(Operand(alone, labels), formula.labels, jax.typeof(result))

    def coefficient(order: int) -> jax.Array:
        values = (
            value(term, orders)
            for term in expanded.terms
            for orders in itertools.product(range(order + 1), repeat=len(term.operands))
            if sum(orders) == order
        )
        return functools.reduce(operator.add, values)

    return result, [coefficient(order + 1) for order in range(len(terms[0]))]


def series_of_pair(
    primals: Sequence[Any], terms: Sequence[Any], *, formulas: Sequence[Formula], added: bool
) -> tuple[list, list]:
    count = len(formulas[0].operands)
    first, of_first = series(primals[:count], terms[:count], formula=formulas[0])
    second, of_second = series(primals[count:], terms[count:], formula=formulas[1])
    if added:
        return [first + second], [[*map(operator.add, of_first, of_second)]]
    return [first, second], [of_first, of_second]


def _coefficient(operand: Operand, order: int) -> Operand:
    """Only a scalar itself is known to be nonzero."""
    return replace(operand, value=operand.value[order], nonzero=operand.nonzero and order == 0)
