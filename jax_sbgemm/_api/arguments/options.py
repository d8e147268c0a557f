"""Checks the keyword options that the public functions share."""

import operator
from collections.abc import Iterable
from typing import Any, Literal

from jax_sbgemm._routes.choice import ROUTES

Route = Literal["auto", "kernel", "cublas", "xla", "fused"]


def check_route(route: object) -> None:
    if not isinstance(route, str) or (route != "auto" and route not in ROUTES):
        names = ", ".join(map(repr, ("auto", *ROUTES)))
        raise ValueError(f"route must be one of {names}, got {route!r}.")


def parse_transpose(transpose: object) -> str:
    """Two letters of N, T and C."""
    ops = transpose.upper().replace("H", "C") if isinstance(transpose, str) else ""
    if len(ops) != 2 or ops.strip("NTC"):
        raise ValueError(
            "transpose must be two letters, one for each operand, of N (as it is), T (transposed) "
            f"and C or H (conjugate transpose), such as 'NT'; got {transpose!r}."
        )
    return ops


def parse_dimension_numbers(dimension_numbers: Any) -> tuple:
    """As nested tuples, which a jit can take as static."""

    def axes(given: Any) -> tuple[int, ...]:
        return tuple(map(operator.index, given if isinstance(given, Iterable) else [given]))

    try:
        (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = dimension_numbers
        return (axes(lhs_summed), axes(rhs_summed)), (axes(lhs_batch), axes(rhs_batch))
    except (TypeError, ValueError):
        raise ValueError(
            "dimension_numbers must be ((lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch))"
            f", each a sequence of axes, such as (((1,), (0,)), ((), ())); got {dimension_numbers}."
        ) from None
