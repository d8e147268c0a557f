"""The tables of rules that JAX keeps private."""

import functools
from collections.abc import Callable
from typing import Any

from jax.extend import core
from jax.interpreters import partial_eval

from jax_sbgemm._compat.versions import private


def check_for_nan(primitive: core.Primitive) -> None:
    """Has `checkify` treat a primitive as it does `dot_general`."""
    if check := private("jax._src.checkify", "nan_error_check", None):
        rules = private("jax._src.checkify", "error_checks", {})
        rules[primitive] = functools.partial(check, primitive)


def register_jet(primitive: core.Primitive, rule: Callable[..., Any]) -> None:
    private("jax.experimental.jet", "jet_rules", {})[primitive] = rule


def register_dce(primitive: core.Primitive, rule: Callable[[Any, Any], Any]) -> None:
    """`rule` takes which results are used, and the equation. jax 0.12 passes more between them."""
    partial_eval.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])
