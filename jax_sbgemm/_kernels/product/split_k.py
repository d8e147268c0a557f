"""Split-K: a long sum with few results, as partial sums side by side and then their total."""

from dataclasses import replace

from jax_sbgemm._ir import Formula, Operand, Term, within

_SHORTEST_SUM = 256
# With more results than this, their tiles alone fill a GPU.
_MOST_RESULTS = 1 << 21


def is_worth_splitting(formula: Formula) -> bool:
    summed, results = formula.extent(formula.summed), formula.extent(formula.labels)
    return summed >= _SHORTEST_SUM and results <= _MOST_RESULTS


def partial_sums(formula: Formula) -> Formula:
    product = formula.terms[0]
    if not formula.is_weighted:
        product = Term(product.factors)
    labels = within(formula.labels, product.labels)
    return replace(formula, terms=(product,), labels=labels, dtype=formula.accumulator)


def total_of_splits(formula: Formula, splits: object, one: object) -> Formula:
    """`splits` holds results of `partial_sums(formula)` along its first axis."""
    labels = formula.fresh_label() + partial_sums(formula).labels
    scale = None if formula.is_weighted else formula.terms[0].scale
    total = Term((Operand(splits, labels), Operand(one, "")), scale)
    return replace(formula, terms=(total, *formula.terms[1:]), precision="highest")
