"""XLA drops a rounding that the next operation undoes, so a narrow float need not overflow."""

import functools
import os
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_sbgemm._ir import dtypes
from jax_sbgemm._jaxprs.dots import formula_of_dot, types
from jax_sbgemm._jaxprs.simplifying.arithmetic import Replacement
from jax_sbgemm._jaxprs.simplifying.facts import Facts
from jax_sbgemm._routes.xla.dots import Fuses, fuses

# An H100 lacks these in bf16, so XLA converts to f32 and back.
WIDENED = (
    *("div", "rem", "pow", "atan2", "sign", "floor", "ceil", "sqrt", "rsqrt", "cbrt", "logistic"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh"),
    *("atanh", "expm1", "log1p", "erf", "erfc"),
)


# A CPU has no arithmetic in bf16 at all.
_ON_A_CPU = (*WIDENED, "add", "add_any", "sub", "mul", "square", "exp", "exp2", "log", "reduce_sum")


def is_allowed() -> bool:
    flag = r"--xla_allow_excess_precision=(false|0)\b"
    return not re.search(flag, os.environ.get("XLA_FLAGS", ""), re.IGNORECASE)


def widened(_: Facts, equation: Any) -> Replacement | None:
    """Spells out the conversions, so that `conversion` can drop those between two of these."""
    if equation.invars[0].aval.dtype != jnp.bfloat16:
        return None

    def in_f32(*operands: jax.Array) -> jax.Array:
        wide = (each.astype(np.float32) for each in operands)
        return equation.primitive.bind(*wide, **equation.params).astype(jnp.bfloat16)

    return Replacement(in_f32, tuple(equation.invars))


def conversion(facts: Facts, equation: Any) -> Replacement | None:
    """Converts from the first of a chain of floats, or from the f32 sum of a dot with a vector."""
    (operand,), (result,) = equation.invars, equation.outvars
    shape, dtype, axes = result.aval.shape, result.aval.dtype, tuple(range(result.aval.ndim))
    # XLA works out a constant first, with every rounding.
    if facts.is_constant(operand) or not all(map(_is_real_float, (operand.aval.dtype, dtype))):
        return None
    if spread := facts.producer(operand, "broadcast_in_dim"):
        operand, axes = spread.invars[0], spread.params["broadcast_dimensions"]

    def converted(x: jax.Array) -> jax.Array:
        return lax.broadcast_in_dim(lax.convert_element_type(x, dtype), shape, axes)

    if earlier := facts.producer(operand, "convert_element_type"):
        source = earlier.invars[0].aval.dtype
        is_real = _is_real_float(source) or source.kind in "biu"
        is_parted = source.kind != "b" and facts.is_beside_a_move(earlier, equation)
        return Replacement(converted, tuple(earlier.invars)) if is_real and not is_parted else None
    dot = facts.producer(operand, "dot_general")
    is_widened = dtypes.is_half(operand.aval.dtype) and not dtypes.is_half(dtype)
    if not (dot and is_widened and facts.is_used_once(operand)):
        return None
    if fuses(types(formula_of_dot(dot))) is not Fuses.ANYTHING:
        return None
    params = dot.params | {"preferred_element_type": np.dtype(np.float32)}
    in_f32 = functools.partial(lax.dot_general_p.bind, **params)
    return Replacement(lambda a, b: converted(in_f32(a, b)), tuple(dot.invars))


def last_rounding(facts: Facts, equation: Any) -> Replacement | None:
    """On a CPU, an operation whose bf16 result is converted to f32 is not rounded."""
    (operand,), dtype = equation.invars, equation.outvars[0].aval.dtype
    if operand.aval.dtype != jnp.bfloat16 or dtype != np.float32 or facts.is_constant(operand):
        return None
    if (dot := facts.producer(operand, "dot_general")) and facts.is_used_once(operand):
        params = dot.params | {"preferred_element_type": dtype}
        return Replacement(functools.partial(lax.dot_general_p.bind, **params), tuple(dot.invars))
    if not (producer := facts.producer(operand, *_ON_A_CPU)):
        return None

    def in_f32(*operands: jax.Array) -> jax.Array:
        return producer.primitive.bind(*(x.astype(dtype) for x in operands), **producer.params)

    return Replacement(in_f32, tuple(producer.invars))


def _is_real_float(dtype: np.dtype) -> bool:
    return dtype.name in ("float16", "bfloat16", "float32", "float64")
