"""Converts alpha and beta to the accumulator's type, concrete ones before any jit sees them."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jax_sbgemm._api.arguments import operands
from jax_sbgemm._ir import dtypes

# All that a compiled program knows of a scalar, so that a new value does not compile it again.
Knowledge = Literal["zero", "one", "nonzero", "unknown"]


def convert_all(
    given: dict[str, Any], arrays: dict[str, Any], preferred: np.dtype | None
) -> tuple[dict[str, Any], dict[str, Knowledge], tuple[str, ...]]:
    """The values that a program must read, what it may know of them, and which are complex."""
    for name, value in given.items():
        _check(name, value)
    complex_ones = tuple(name for name, value in given.items() if _is_complex(value))
    result = operands.result_dtype(arrays, preferred, bool(complex_ones))
    operands.require_standard(result, " or ".join(given))
    accumulator = operands.accumulator_dtype(arrays, result)
    present = (each.dtype for each in arrays.values() if isinstance(each, np.ndarray))
    narrowed = any(map(operands.is_narrowed_integer, present if preferred is None else [preferred]))

    values, known = {}, {}
    for name, value in given.items():
        converted, known[name] = _convert(name, value, result, accumulator, narrowed)
        if known[name] != "one":
            values[name] = converted
    return values, known, complex_ones


def _check(name: str, value: Any) -> None:
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        operands.kind_rank(name, value.dtype)
        operands.refuse_mask(name, value)
    elif not isinstance(value, int | float | complex):
        operands.refuse_ref(name, value)
        raise TypeError(
            f"{name} must be a number or an array of numbers, got {type(value).__name__}. "
            "Convert it with jnp.asarray."
        )


def _is_complex(value: Any) -> bool:
    return isinstance(value, complex) or (hasattr(value, "dtype") and value.dtype.kind == "c")


def _convert(
    name: str, value: Any, result: np.dtype, accumulator: np.dtype, narrowed: bool
) -> tuple[Any, Knowledge]:
    """`narrowed` says that the result would have 64 bits but for jax_enable_x64."""
    if _is_complex(value) and not dtypes.is_complex(result):
        raise TypeError(
            f"{name} is complex and the result is {result.name}. "
            "Make an operand complex, or give gemm a complex preferred_element_type."
        )
    if isinstance(value, jax.Array):
        if dtypes.is_integer(result) and jnp.issubdtype(value.dtype, jnp.floating):
            raise TypeError(
                f"{name} is a JAX array of {value.dtype.name} and the result is {result.name}. "
                f"Make {name} an integer, or give gemm a float preferred_element_type."
            )
        return value, "unknown"

    if dtypes.is_integer(result):
        array = _wrap(name, value, accumulator, narrowed)
    else:
        with np.errstate(over="ignore"):
            array = np.asarray(value).astype(accumulator)
    if array.ndim == 0 and array.item() in (0, 1):
        return array, "one" if array.item() == 1 else "zero"
    return array, "nonzero" if array.size == 1 and array.item() != 0 else "unknown"


def _wrap(name: str, value: Any, dtype: np.dtype, narrowed: bool) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.kind not in "biuO":
        array = array.astype(np.float64)
        if not (np.isfinite(array) & (array == np.trunc(array))).all():
            raise TypeError(
                f"{name} must be whole for a result of {dtype.name}, got {value}. "
                "Make an operand a float, or give gemm a float preferred_element_type."
            )
    if narrowed:
        operands.check_fits(name, array, dtype, lowest=-(2**31))
    if array.dtype.kind in "fO":
        array = np.vectorize(lambda whole: int(whole) % 2**64, otypes=[np.uint64])(array)
    return array.astype(dtype)
