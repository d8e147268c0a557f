"""JAX's threefry keys, and the functions on their data that it traces to lower them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.random import threefry_prng_impl

from jax_sbgemm._compat import jaxprs
from jax_sbgemm._compat.versions import private


def is_key(aval: Any) -> bool:
    return getattr(getattr(aval, "dtype", None), "_impl", None) is threefry_prng_impl


def wrap(data: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(data, impl=threefry_prng_impl.name)


def data_type(aval: Any) -> Any:
    """Returns the type of a key array's data, and any other type as it is."""
    return private("jax._src.core", "physical_aval", None)(aval) if is_key(aval) else aval


def map_bodies(params: dict[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    """Changes each closed jaxpr among the parameters of a `scan`, a `while` or a `cond`."""
    if "branches" in params:
        return params | {"branches": tuple(map(change, params["branches"]))}
    return params | {name: change(x) for name, x in params.items() if name.endswith("jaxpr")}


def generator(equation: Any) -> Callable[..., Any] | None:
    """Returns what seeds, splits, folds in or draws bits, as a function of the keys' data."""
    name, known = equation.primitive.name, ("shape", "bit_width", "num_streams", "impl")
    function = private("jax._src.random.prng", f"{name}_impl_base", None)
    if not function or not jaxprs.is_plain(equation, known) or equation.params.get("out_sharding"):
        return None
    params = {x: equation.params[x] for x in known if x in equation.params}
    shape: Sequence[int] = equation.invars[0].aval.shape
    if name == "random_seed":
        return functools.partial(function, **params)
    if name == "random_fold_in":
        return lambda data, numbers: function(threefry_prng_impl, data, numbers, shape)
    return lambda data: function(threefry_prng_impl, data, len(shape), **params)
