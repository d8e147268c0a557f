"""Checks array arguments, and finds the types of the result and of its sums."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_sbgemm._ir import dtypes

NUMPY_OR_PYTHON = (np.ndarray, np.generic, int, float, complex)

# Each kind can hold the values of those before it.
_KINDS = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)


def check_array(name: str, value: Any) -> Any:
    """Runs before any jit, which would narrow a 64-bit integer without a word."""
    if isinstance(value, jax.Array):
        return value
    if not isinstance(value, NUMPY_OR_PYTHON):
        refuse_ref(name, value)
        if getattr(value, "__jax_array__", None):
            return value.__jax_array__()
        raise TypeError(
            f"{name} must be a JAX or NumPy array, got {type(value).__name__}. "
            "Convert it with jnp.asarray."
        )
    if isinstance(value, int):
        check_fits(name, np.asarray(value), jax.dtypes.canonicalize_dtype(np.int64))
    if not isinstance(value, np.ndarray | np.generic):
        return value
    refuse_mask(name, value)
    kind_rank(name, value.dtype)
    refuse_long_double(name, value.dtype)
    array = np.asarray(value, value.dtype.newbyteorder("="))
    if is_narrowed_integer(array.dtype):
        check_fits(name, array, jax.dtypes.canonicalize_dtype(array.dtype))
    return array


def refuse_mask(name: str, value: Any) -> None:
    if np.ma.isMaskedArray(value):
        raise TypeError(f"{name} is a masked array, whose mask would be lost. Use its `filled`.")


def refuse_ref(name: str, value: Any) -> None:
    aval = jax.typeof(value) if isinstance(value, jax.core.Tracer) else None
    if isinstance(aval, jax.ref.AbstractRef) or isinstance(value, jax.Ref):
        raise TypeError(f"{name} is a Ref, and must be an array. Read it with `[...]`.")


def refuse_long_double(name: str, dtype: np.dtype) -> None:
    if dtype.type in (np.longdouble, np.clongdouble):
        raise TypeError(
            f"{name} is a long double ({dtype.name}), and JAX has no such type. "
            f"Use {'complex128' if dtypes.is_complex(dtype) else 'float64'}."
        )


def is_narrowed_integer(dtype: np.dtype) -> bool:
    return dtypes.is_integer(dtype) and jax.dtypes.canonicalize_dtype(dtype) != dtype


def check_fits(name: str, values: np.ndarray, dtype: np.dtype, lowest: int | None = None) -> None:
    limits = np.iinfo(dtype)
    for value in (int(values.min()), int(values.max())) if values.size else ():
        if not (limits.min if lowest is None else lowest) <= value <= limits.max:
            remedy = " Set jax_enable_x64 to keep 64-bit integers." * (dtype.itemsize < 8)
            raise ValueError(f"{name} holds {value}, which does not fit {dtype.name}.{remedy}")


def kind_rank(name: str, dtype: Any) -> int:
    for rank, kind in enumerate(_KINDS):
        if jnp.issubdtype(dtype, kind) and getattr(dtype, "kind", "") != "m":
            return rank
    raise TypeError(f"{name} must hold numbers, got dtype {dtype}. Convert it with astype.")


def parse_dtype(preferred: Any) -> np.dtype:
    try:
        dtype = np.dtype(preferred)
    except (TypeError, ValueError):
        raise TypeError(
            f"preferred_element_type must be a dtype such as jnp.float32, got {preferred!r}."
        ) from None
    refuse_long_double("preferred_element_type", dtype)
    return dtype


def result_dtype(arrays: Mapping[str, Any], preferred: Any, complex_scalars: bool) -> np.dtype:
    ranks = {name: kind_rank(name, jax.typeof(array).dtype) for name, array in arrays.items()}
    if preferred is None:
        dtype = np.dtype(jnp.result_type(*arrays.values()))
        if complex_scalars and dtypes.is_standard(dtype) and not dtypes.is_integer(dtype):
            return np.dtype(np.complex128 if dtypes.is_double(dtype) else np.complex64)
        return dtype

    dtype = jax.dtypes.canonicalize_dtype(preferred)
    for name, rank in ranks.items():
        if rank > kind_rank("preferred_element_type", dtype):
            raise TypeError(
                f"preferred_element_type={dtype.name} cannot hold {name}, which is "
                f"{jax.typeof(arrays[name]).dtype.name}. Choose a type of the operands' kind, and "
                "convert the result afterwards."
            )
    return dtype


def require_standard(result: np.dtype, extra: str) -> None:
    if not dtypes.is_standard(result):
        raise TypeError(
            f"A result of {result.name} takes the bare product only, with no {extra}. "
            "Ask for a wider result with preferred_element_type."
        )


def require_addable(arrays: Mapping[str, Any]) -> None:
    """`geam` has no bare product for XLA to take, and no `preferred_element_type` to widen it."""
    if not dtypes.is_standard(result := result_dtype(arrays, None, complex_scalars=False)):
        raise TypeError(
            f"geam takes integers, floats of 16 bits or more and complex numbers, got {result.name}"
            ". Convert an operand with astype."
        )


def accumulator_dtype(arrays: Mapping[str, Any], result: np.dtype) -> np.dtype:
    """Integers wrap in the result's type. Floats sum in the widest type present, f32 at least."""
    if not jnp.issubdtype(result, jnp.inexact):
        return result
    types = map(jax.typeof, arrays.values())
    return dtypes.float_accumulator(result, (each.dtype for each in types if not each.weak_type))
