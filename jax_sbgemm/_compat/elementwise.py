"""The elementwise primitives that JAX itself writes in terms of others, to lower them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jax_sbgemm._compat import registries
from jax_sbgemm._compat.versions import private

# It has the first in every version, and the others from 0.12.2.
TRACED = (
    *("bessel_i0e", "bessel_i1e", "digamma", "exp2m1", "log2p1"),
    *("sinpi", "cospi", "tanpi", "asinpi", "acospi", "atanpi", "atan2pi"),
)
# XLA's digamma of a zero, before JAX took it over.
DIGAMMA_OF_ZERO = float("-inf" if jax.__version_info__ >= (0, 11, 2) else "nan")


def has_usual_accuracy(equation: Any) -> bool:
    """On a GPU, XLA writes the same code for every mode of accuracy. A tolerance may differ."""
    accuracy = equation.params.get("accuracy")
    return accuracy is None or isinstance(accuracy, lax.AccuracyMode)


def traced(name: str) -> Callable[..., Any] | None:
    """Returns what JAX traces for one of `TRACED` in f32 and f64, or None if that is not known."""
    if name.startswith("bessel"):
        behind: Any = registries.function_behind(getattr(lax, f"{name}_p"))
        return behind and (lambda x: behind(x)[0])
    if name == "digamma":
        function = private("jax._src.lax.special", "digamma_impl", None)
        return function and functools.partial(function, subnormals=True)
    module = "trig" if name.endswith("pi") else "exp_log"
    return private(f"jax._src.lax.{module}", f"_{name}_impl", None)


def multiply_add(x: Any, y: Any, addend: Any) -> Any:
    """Rounds a real float once, if this JAX can ask for that."""
    fused = getattr(lax, "fmuladd", None)
    return fused(x, y, addend) if fused and x.dtype.kind not in "iuc" else x * y + addend
