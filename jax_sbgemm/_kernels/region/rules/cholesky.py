"""The Cholesky factorization. A lane keeps its rows in registers throughout."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jax_sbgemm._ir.region import Step
from jax_sbgemm._kernels.region.code import BOOL, count_words
from jax_sbgemm._kernels.region.team import Share, Team, Value


def _cholesky(team: Team, _: Step, a: Value) -> Value:
    """Column by column. What lies above the diagonal is unspecified, as it is in JAX."""
    code, n, real = team.code, a.shape[-1], np.finfo(a.dtype).dtype
    nan = code.constant(complex(math.nan, math.nan) if real != a.dtype else math.nan, a.dtype)
    lines, shares, scalars = team.rows(n, team.lanes), [], []
    for first in range(0, a.table.size, n * n):
        rows = [[team.read(a, first + i.at * n + j) for j in range(i.at.max() + 1)] for i in lines]
        is_positive = team.always
        for j in range(n):
            below = [(i, row) for i, row in zip(lines, rows, strict=True) if j < len(row)]
            column = team.vector(n, a.dtype)
            for i, row in below:
                team.write(column, i.at, row[j], team.per_lane(i.owned))
            team.barrier()
            pivot = team.read(column, team.everywhere(j)).converted(real)
            is_positive &= code.apply("{} > 0", BOOL, pivot)
            root = code.apply("sqrt({})", real, pivot, cost=8 * count_words(real))
            inverse = code.apply("op::reciprocal({})", real, root, cost=6 * count_words(real))
            for i, row in below:
                factor = row[j] * inverse
                multiplier = factor * inverse
                row[j] = team.per_lane(i.at == j).select(root.converted(a.dtype), factor)
                for k in range(j + 1, len(row)):
                    other = team.read(column, team.everywhere(k)).conjugated()
                    row[k] = row[k].plus_product(multiplier, other, negated=True)
        for i, row in zip(lines, rows, strict=True):
            row += [code.constant(0, a.dtype)] * (n - len(row))
            shares += [Share(first + i.at * n + j, i.owned) for j in range(n)]
            scalars += [is_positive.select(each, nan) for each in row]
    return team.stored(a.type, shares, scalars)


RULES: dict[str, Callable[..., Any]] = {"cholesky": _cholesky}
