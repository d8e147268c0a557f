"""How a team runs each step: `rule(team, step, *operands, **params)` gives its results."""

from collections.abc import Callable
from typing import Any

from jax_sbgemm._kernels.region.rules import (
    elementwise,
    indexing,
    linalg,
    lu,
    moves,
    product,
    reductions,
)

RULES: dict[str, Callable[..., Any]] = {
    **elementwise.RULES,
    **moves.RULES,
    **product.RULES,
    **reductions.RULES,
    **indexing.RULES,
    **linalg.RULES,
    **lu.RULES,
}
