"""The terms of a product's sums that have a zero factor, as those of masks and Jacobians do.

They cannot be dropped, since `0 * x` is NaN unless x is finite. But that is all they say, and the
sums of one row or column can share it.
"""

import collections
import functools
import math
from collections.abc import Sequence

from jax_sbgemm._regions.scalar.code import Scalar

# A sum's pairs of factors, by the number of the term.
Terms = dict[int, tuple[Scalar, Scalar]]


def added(totals: Sequence[Scalar], terms: Sequence[Terms]) -> list[Scalar]:
    # With the commonest first, many sums' runs of factors begin alike.
    order = [k for k, _ in collections.Counter(k for own in terms for k in own).most_common()]
    runs = [[_run([own[k][nth] for k in order if k in own]) for nth in (0, 1)] for own in terms]
    steps = {run[: nth + 1] for pair in runs for run in pair for nth in range(len(run))}
    is_shorter = len(steps) + sum(map(bool, terms)) < sum(map(len, terms))
    results = []
    for total, own, pair in zip(totals, terms, runs, strict=True):
        zero = total.code.constant(0, total.dtype)
        if is_shorter and own:
            total = total.plus_product(*(functools.reduce(Scalar.__mul__, x, zero) for x in pair))
        else:
            for factors in own.values():
                total = total.plus_product(*factors)
        results.append(total)
    return results


def _run(factors: Sequence[Scalar]) -> tuple[Scalar, ...]:
    return tuple(x for x in factors if x.constant is None or not math.isfinite(x.constant))
