"""Spares an eager call the conversion and transfer of numbers that it has seen before."""

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax
import numpy as np

Converted = tuple[Any, dict[str, Any]]  # What is static, and the values by name.

_NUMBERS = {bool, int, float, complex}
_NUMBERS |= {np.int32, np.int64, np.float32, np.float64, np.complex64, np.complex128}


def recall(
    convert: Callable[[], Converted], static: Any, given: dict[str, Any], arrays: Iterable[Any]
) -> Converted:
    """What `convert` makes of the other arguments, with its NumPy values perhaps on a device."""
    key: list[Any] = [static]
    for name, value in given.items():
        if type(value) not in _NUMBERS:
            return convert()
        # Equal numbers may differ in type, or in the sign of a zero.
        key += name, type(value), value, type(value) is int or str(value)
    for array in arrays:
        if isinstance(array, jax.core.Tracer) or not isinstance(array, jax.Array):
            return convert()
        key += array.dtype, array.weak_type
    config: Any = jax.config
    slot = _slot(
        *key, config.jax_enable_x64, config.jax_numpy_dtype_promotion, config.jax_default_device
    )

    if (placed := slot.get("placed")) and not any(each.is_deleted() for each in placed[1].values()):
        return placed
    # A transfer of its own is slower than the call's, so it waits for a value to come again.
    if "converted" not in slot or not jax.sharding.get_abstract_mesh().empty:
        return slot.get("converted") or slot.setdefault("converted", convert())
    static, values = slot["converted"]
    with jax.ensure_compile_time_eval():
        # With no device named, the arrays are uncommitted and follow the operands.
        slot["placed"] = static, jax.device_put(values)
    return slot["placed"]


@functools.lru_cache(maxsize=256)
def _slot(*key: Hashable) -> dict[str, Any]:
    return {}
