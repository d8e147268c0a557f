"""The element types of the contract."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

SHORT_NAMES = {
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "f32",
    "float64": "f64",
    "complex64": "c64",
    "complex128": "c128",
    **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"u{bits}" for bits in (8, 16, 32, 64)},
}


@functools.cache
def short_name(dtype: np.dtype) -> str:
    return SHORT_NAMES.get(dtype.name, dtype.name)


@functools.cache
def is_standard(dtype: np.dtype) -> bool:
    return dtype.name in SHORT_NAMES


@functools.cache
def count_parts(dtype: np.dtype) -> int:
    return 1 + is_complex(dtype)


@functools.cache
def is_half(dtype: np.dtype) -> bool:
    return dtype.name in ("float16", "bfloat16")


@functools.cache
def is_double(dtype: np.dtype) -> bool:
    return dtype.name in ("float64", "complex128")


def is_integer(dtype: np.dtype) -> bool:
    return dtype.kind in "iu"


def is_complex(dtype: np.dtype) -> bool:
    return dtype.kind == "c"


def float_accumulator(result: np.dtype, operands: Iterable[np.dtype]) -> np.dtype:
    """The widest type present, and f32 at least."""
    double = any(map(is_double, (result, *operands)))
    if is_complex(result):
        return np.dtype(np.complex128 if double else np.complex64)
    return np.dtype(np.float64 if double else np.float32)


def type_name(array: Any) -> str:
    """Returns the dtype and the shape of anything that has both, as "f32[4,3]"."""
    return f"{short_name(array.dtype)}[{','.join(map(str, array.shape))}]"
