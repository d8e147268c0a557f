"""`compare`: times a function beside its accelerated self."""

import functools
import math
import operator
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from tabulate import tabulate

from jax_sbgemm._api.accelerate import accelerate
from jax_sbgemm._api.arguments.tracing import on_arrays
from jax_sbgemm._api.timing import Timed, time_in_turns
from jax_sbgemm._compat import jaxprs, tags


@dataclass(frozen=True)
class Comparison:
    """Times are in seconds: of one call, and of tracing, lowering and compiling."""

    stock_seconds: float
    accelerated_seconds: float
    stock_compile_seconds: float
    accelerated_compile_seconds: float
    largest_difference: float  # Over the largest finite entry of the array that it is in.

    @property
    def speedup(self) -> float:
        return self.stock_seconds / self.accelerated_seconds

    def __repr__(self) -> str:
        rows = [
            ("stock", self.stock_seconds * 1e3, self.stock_compile_seconds),
            ("accelerate", self.accelerated_seconds * 1e3, self.accelerated_compile_seconds),
        ]
        table = tabulate(rows, ("", "a call, ms", "compiling, s"), floatfmt=("", ".3f", ".2f"))
        return (
            f"{table}\nWith accelerate it is {self.speedup:.2f} times as fast. Results differ by "
            f"up to {self.largest_difference:.1e} of their largest entry."
        )


def compare(f: Callable[..., Any]) -> Callable[..., Comparison]:
    """Returns a function that takes `f`'s arguments, and times `f` beside `accelerate(f)` on them.

    Both are jitted, and run many times in turns on the arguments' device, with any effects that
    they have. Arrays are traced, a module's own too; other arguments reach `f` as they are.
    The result has `.stock_seconds`, `.accelerated_seconds`, `.speedup`, `.stock_compile_seconds`,
    `.accelerated_compile_seconds` and `.largest_difference`, and prints as a table.

    Args:
        f: A function that `jax.jit` can trace, and that does not call `accelerate` itself.

    Example:
        >>> import jax.numpy as jnp, jax_sbgemm as sb
        >>> a = jnp.ones((1000, 3, 3), jnp.int32)
        >>> sb.compare(lambda a: a @ a @ a)(a).largest_difference
        0.0
    """
    if not callable(f):
        raise TypeError(
            f"compare takes a function, got {type(f).__name__}. Call compare(f)(*args)."
        )

    def comparison(*args: Any, **kwargs: Any) -> Comparison:
        call, arrays = on_arrays(operator.call, (f, *args), kwargs)
        for array in arrays.values():
            if isinstance(array, jax.ShapeDtypeStruct | jax.core.Tracer):
                raise TypeError(
                    f"compare runs the function, so it needs arrays, got {type(array).__name__}. "
                    "Call it outside any transformation; explain needs only shapes."
                )
        arrays = {x: y if isinstance(y, jax.Array) else jnp.asarray(y) for x, y in arrays.items()}
        calls, compiling = {}, []
        for name, each in ("stock", call), ("accelerated", accelerate(call)):
            start = time.perf_counter()
            traced = jax.jit(each).trace(arrays)
            if each is call and any(map(tags.is_tagged, jaxprs.all_equations(traced.jaxpr.jaxpr))):
                raise ValueError(
                    "compare got a function that calls accelerate, so there is no stock version "
                    "to time. Pass it without accelerate."
                )
            calls[name] = functools.partial(traced.lower().compile(), arrays)
            compiling.append(time.perf_counter() - start)
        pairs = zip(*(each() for each in calls.values()), strict=True)
        difference = max((_difference(*pair) for pair in pairs), default=0.0)
        stock, accelerated = time_in_turns({x: Timed(y) for x, y in calls.items()}).values()
        return Comparison(stock, accelerated, compiling[0], compiling[1], difference)

    return comparison


def _difference(stock: jax.Array, ours: jax.Array) -> float:
    """Infinite if they differ where either is NaN or Inf."""
    if jnp.issubdtype(stock.dtype, jax.dtypes.prng_key):
        return _difference(jax.random.key_data(stock), jax.random.key_data(ours))
    if stock.dtype == jax.dtypes.float0:
        return 0.0
    differs = (stock != ours) & ~(jnp.isnan(stock) & jnp.isnan(ours))
    if not differs.any():
        return 0.0
    is_integer = not jnp.issubdtype(stock.dtype, jnp.inexact)
    x, y = (z.astype("float32") if is_integer or z.dtype.itemsize < 4 else z for z in (stock, ours))
    # Integers that differ may round to one float.
    gap = max(float(jnp.where(differs, abs(x - y), 0).max()), is_integer)
    largest = float(jnp.where(jnp.isfinite(x), abs(x), 0).max())
    return gap / largest if largest and math.isfinite(gap) else math.inf
