"""A product to time, and its one-word form."""

import functools
import math
import re
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_sbgemm._ir import dtypes

SYNTAX = (
    "DTYPE:MxNxK or DTYPE:N for a cube, then any of :NT (the ops), :sharedA, :sharedB, :axpy "
    "(alpha, beta and C), :tf32, :batch=N. For example f32:12x16x14:NT:axpy"
)
ALPHA, BETA = 0.3, 0.6

_DTYPES = {short: jnp.dtype(name) for name, short in dtypes.SHORT_NAMES.items()}


@dataclass(frozen=True)
class Case:
    dtype: np.dtype
    m: int
    n: int
    k: int
    ops: str = "NN"
    shared: str = ""  # "A", "B" or neither.
    axpy: bool = False
    tf32: bool = False
    batch: int = 0  # 0 until it is sized to move a given number of bytes.

    def __str__(self) -> str:
        options = [self.ops] * (self.ops != "NN") + [f"shared{self.shared}"] * bool(self.shared)
        options += ["axpy"] * self.axpy + ["tf32"] * self.tf32
        return ":".join([dtypes.short_name(self.dtype), f"{self.m}x{self.n}x{self.k}", *options])

    @property
    def scalars(self) -> dict[str, Any]:
        alpha, beta = (3, 5) if dtypes.is_integer(self.dtype) else (ALPHA, BETA)
        return {"alpha": alpha, "beta": beta} if self.axpy else {}

    @property
    def precision(self) -> str:
        return "default" if self.tf32 else "highest"

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Of a, b and, if there is one, c."""
        a = (self.m, self.k) if self.ops[0] == "N" else (self.k, self.m)
        b = (self.k, self.n) if self.ops[1] == "N" else (self.n, self.k)
        return [
            a if self.shared == "A" else (self.batch, *a),
            b if self.shared == "B" else (self.batch, *b),
            *[(self.batch, self.m, self.n)] * self.axpy,
        ]

    @property
    def moved_bytes(self) -> int:
        elements = sum(map(math.prod, self.shapes)) + self.batch * self.m * self.n
        return elements * self.dtype.itemsize

    def sized(self, moved_bytes: int) -> Self:
        one = replace(self, batch=2).moved_bytes - replace(self, batch=1).moved_bytes
        return self if self.batch else replace(self, batch=max(1, moved_bytes // one))

    def operands(self) -> list[jax.Array]:
        return [random(shape, self.dtype, seed) for seed, shape in enumerate(self.shapes)]


def parse(text: str) -> Case:
    name, _, rest = text.partition(":")
    sizes, *options = rest.split(":")
    if name not in _DTYPES:
        raise ValueError(f"{text!r} must start with one of {', '.join(_DTYPES)}, then a colon")
    if not re.fullmatch(r"[1-9]\d*((x[1-9]\d*){2})?", sizes):
        raise ValueError(f"{text!r} needs sizes above 0. Expected {SYNTAX}")
    m, n, k = (list(map(int, sizes.split("x"))) * 3)[:3]
    fields: dict[str, Any] = {}
    for option in options:
        if re.fullmatch("[NTC]{2}", option):
            fields["ops"] = option
        elif option in ("sharedA", "sharedB"):
            fields["shared"] = option[-1]
        elif option in ("axpy", "tf32"):
            fields[option] = True
        elif re.fullmatch(r"batch=[1-9]\d*", option):
            fields["batch"] = int(option.removeprefix("batch="))
        else:
            raise ValueError(f"{text!r} has the unknown option {option!r}. Expected {SYNTAX}")
    return Case(_DTYPES[name], m, n, k, **fields)


def random(shape: tuple[int, ...], dtype: np.dtype, seed: int) -> jax.Array:
    """Normal floats or full-range integers, made on the device."""
    # A few lengths serve every shape, since the generator is slow to compile.
    length = 1 << max(22, 2 * math.ceil(math.log(math.prod(shape), 4)))
    return _prefix(_random(seed, length, dtype), shape)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _random(seed: int, length: int, dtype: np.dtype) -> jax.Array:
    key = jax.random.key(seed)
    if dtypes.is_integer(dtype):
        return jax.random.bits(key, (length,), f"uint{8 * dtype.itemsize}").astype(dtype)
    drawn = jnp.complex64 if dtypes.is_complex(dtype) else jnp.float32
    # The division fills a double's low bits.
    return jax.random.normal(key, (length,), drawn).astype(dtype) / 1.1


@functools.partial(jax.jit, static_argnums=1)
def _prefix(values: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return values[: math.prod(shape)].reshape(shape)
