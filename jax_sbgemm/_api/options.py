"""Checks the keyword options that the public functions share."""

from __future__ import annotations

from typing import Literal

from jax_sbgemm._plan.choice import ROUTES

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
