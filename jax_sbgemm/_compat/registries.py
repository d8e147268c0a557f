"""The tables of rules that JAX keeps private."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from jax.extend import core
from jax.interpreters import mlir, partial_eval

from jax_sbgemm._compat import platforms
from jax_sbgemm._compat.versions import private


def check_for_nan(primitive: core.Primitive) -> None:
    """Has `checkify` treat a primitive as it does `dot_general`."""
    if check := private("jax._src.checkify", "nan_error_check", None):
        rules = private("jax._src.checkify", "error_checks", {})
        rules[primitive] = functools.partial(check, primitive)


def function_behind(primitive: core.Primitive) -> Callable[..., Any] | None:
    """What JAX traces to lower it, if that is all its rule does. It returns a sequence."""
    by_platform = private("jax._src.interpreters.mlir", "_platform_specific_lowerings", None)
    if by_platform is None or primitive in by_platform.get(platforms.planned(), ()):
        return None
    entry = private("jax._src.interpreters.mlir", "_lowerings", {}).get(primitive)
    rule = getattr(entry, "rule", None)
    if not inspect.isfunction(rule) or rule.__code__ is not mlir.lower_fun(print).__code__:
        return None
    given = inspect.getclosurevars(rule).nonlocals
    if given.keys() != {"fun", "multiple_results"}:
        return None
    function = given["fun"]
    return (
        function if given["multiple_results"] else lambda *xs, **params: [function(*xs, **params)]
    )


def register_jet(primitive: core.Primitive, rule: Callable[..., Any]) -> None:
    private("jax.experimental.jet", "jet_rules", {})[primitive] = rule


def register_dce(primitive: core.Primitive, rule: Callable[[Any, Any], Any]) -> None:
    """`rule` takes which results are used, and the equation. jax 0.12 passes more between them."""
    partial_eval.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])
