"""Lets JAX trace a call whose arguments and results are not all arrays."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jax_sbgemm._api.arguments import operands

Arrays = dict[int, Any]


def on_arrays(
    f: Callable[..., Any], args: tuple, kwargs: dict[str, Any]
) -> tuple[Callable[[Arrays], list[Any]], Arrays]:
    """A function from the call's arrays to those of its result, and the call's arrays.

    Numbers, strings and the like reach `f` as they are. If `f` is a pytree, such as a module with
    state, a copy of it is called, so that its own state stays as it was.
    """
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = {nth: _native_order(leaf) for nth, leaf in enumerate(leaves) if _is_array(leaf)}

    def call(traced: Arrays) -> list[Any]:
        args, kwargs = jax.tree.unflatten(tree, (dict(enumerate(leaves)) | traced).values())
        results = jax.tree.map(lambda leaf: leaf, f)(*args, **kwargs)
        return [leaf for leaf in jax.tree.leaves(results) if _is_array(leaf)]

    return call, arrays


def _is_array(leaf: Any) -> bool:
    is_numpy = isinstance(leaf, np.ndarray) and leaf.ndim > 0
    return is_numpy or isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


def _native_order(leaf: Any) -> Any:
    if not isinstance(leaf, np.ndarray):
        return leaf
    operands.refuse_long_double("an argument", leaf.dtype)
    return np.asarray(leaf, leaf.dtype.newbyteorder("="))
