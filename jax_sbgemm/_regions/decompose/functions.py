"""Lists the elementwise primitives that are decomposed, and those that regions refuse."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_sbgemm._compat import elementwise
from jax_sbgemm._ir import dtypes
from jax_sbgemm._regions.decompose import bessel, bits, complexes, gamma
from jax_sbgemm._regions.lower.elementwise import kind_of

Function = Callable[..., jax.Array]


def _in_f32(function: Function) -> Function:
    """XLA too widens 16-bit floats, and rounds only the result."""

    def widened(*operands: jax.Array) -> jax.Array:
        wide = (x.astype(np.float32) if dtypes.is_half(x.dtype) else x for x in operands)
        return function(*wide).astype(operands[0].dtype)

    return widened


def _fused(x: jax.Array, y: jax.Array, addend: jax.Array) -> jax.Array:
    """An f16 result is rounded once, as f64 holds all that could decide a tie."""
    wide = {"float16": np.float64, "bfloat16": np.float32}.get(x.dtype.name, x.dtype)
    return elementwise.multiply_add(*(each.astype(wide) for each in (x, y, addend))).astype(x.dtype)


def _polynomial(x: jax.Array, *coefficients: jax.Array, **_: Any) -> jax.Array:
    return functools.reduce(lambda y, c: elementwise.multiply_add(y, x, c), coefficients[::-1])


_SPECIAL = {
    **{x.__name__: x for x in (bessel.bessel_i1e, gamma.digamma, gamma.polygamma, gamma.zeta)},
    "lgamma": lax.lgamma,  # It has an opcode.
    # JAX's own replace these where it has them, so that the results are stock's.
    **{name: function for name in elementwise.TRACED if (function := elementwise.traced(name))},
}
# By name: the kinds of dtype that it takes, as in `FUNCTIONS`, and the function of scalars.
DECOMPOSITIONS: dict[str, tuple[str, Function]] = {
    **{name: ("c", function) for name, function in complexes.FUNCTIONS.items()},
    **{name: ("f", _in_f32(function)) for name, function in _SPECIAL.items()},
    **dict.fromkeys(("fma", "fmuladd"), ("f", _fused)),
    "polynomial": ("ifc", _polynomial),
    "pow": ("fc", lambda x, n: lax.pow(x, n.astype(x.dtype))),  # With an integer n.
    "clamp": ("b", lambda low, x, high: jnp.minimum(jnp.maximum(low, x), high)),
    "nextafter": ("f", bits.nextafter),
    "eq_to": ("bifc", bits.eq_to),
    "lt_to": ("bi", lax.lt),
    "le_to": ("bi", lax.le),
    "conj": ("f", lambda x: lax.complex(x, jnp.zeros_like(x))),
    "one_minus_square": ("ic", lambda x: (1 - x) * (1 + x)),
    "reduce_precision": ("f", bits.reduce_precision),
    "mulhi": ("i", bits.mulhi),
    "stage": ("bifc", lambda x: x),
}
PARAMETERS = {"reduce_precision": ("exponent_bits", "mantissa_bits"), "polynomial": ("unroll",)}

REFUSALS = {
    name: reason
    for reason, names in {
        "it loops until a series converges": "igamma igammac igamma_grad_a random_gamma_grad "
        "regularized_incomplete_beta",
        "it belongs to a generator other than threefry2x32": "threefry4x32 philox2x32 philox4x32",
        "its type is no plain array": "from_edtype to_edtype",
        "it is an instruction to XLA": "tie with_memory_space_constraint xla_metadata_value",
    }.items()
    for name in names.split()
}


def decomposition(name: str, operands: Sequence[np.dtype]) -> Function | None:
    kinds, function = DECOMPOSITIONS.get(name, ("", None))
    if not function or kind_of(operands[0]) not in kinds:
        return None
    # Unlike `fmuladd`, it may not round twice.
    return None if name == "fma" and operands[0] == jnp.bfloat16 else function
