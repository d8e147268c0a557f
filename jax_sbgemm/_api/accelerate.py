"""`accelerate`: tags a function's equations, so that its products are planned when lowered."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from jax_sbgemm import _compat
from jax_sbgemm._api import rerouting

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def accelerate(f: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Returns `f` with every `dot_general` in it, so every `@` and `einsum`, planned by us.

    `accelerate(f)(*args) == f(*args)` up to rounding, under any transformation, inside or
    outside. Each product keeps its precision, and one that XLA does best stays as it is. Code
    outside `f` compiles as before. `accelerate` does not jit.

    Args:
        f: Any callable. If it is a pytree, such as an Equinox module, so is the result.

    Example:
        >>> import jax, jax.numpy as jnp, jax_sbgemm as sb
        >>> @jax.jit
        ... @sb.accelerate
        ... def gram(a):
        ...     return a.mT @ a
        >>> a = jnp.ones((100_000, 16, 16), jnp.int32)
        >>> [plan.route for plan in sb.explain(gram, target="sm_90")(a)]
        ['kernel']
    """
    if not callable(f):
        raise TypeError(
            f"accelerate takes a function, got {type(f).__name__}. Call accelerate(f)(*args)."
        )
    if obstacle := rerouting.install():
        warnings.warn(
            f"accelerate does not work with jax {jax.__version__} ({obstacle}), so the function "
            "runs as it is. Upgrade jax-sbgemm, or call its matmul and einsum directly.",
            RuntimeWarning,
            stacklevel=2,
        )
        return f
    if not jax.tree_util.all_leaves([f]):
        return jax.tree_util.Partial(_call_tagged, f)

    @functools.wraps(f, updated=())
    def accelerated(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        return _call_tagged(f, *args, **kwargs)

    return accelerated


def _call_tagged(f: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> _Result:
    with _compat.tagging():
        return f(*args, **kwargs)
