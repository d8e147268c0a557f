"""XLA's rules for elementwise arithmetic on floats and complex numbers.

A rule gets an equation's result and operands. It returns what replaces the equation, or None.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jax_sbgemm._compat import versions
from jax_sbgemm._jaxprs.simplifying.facts import Facts


class Replacement(NamedTuple):
    function: Callable[..., jax.Array]
    operands: tuple[Any, ...]


def elementwise(result: Any, function: Callable[..., jax.Array], *operands: Any) -> Replacement:
    """Broadcasts the operands first. A smaller equation would lack the batch, and end a region."""
    shape = result.aval.shape
    return Replacement(lambda *xs: function(*(jnp.broadcast_to(x, shape) for x in xs)), operands)


def _same(x: jax.Array) -> jax.Array:
    return x


def masked(mask: jax.Array, x: jax.Array) -> jax.Array:
    return lax.select(mask if mask.dtype == bool else mask != 0, x, lax.full_like(x, 0))


def bools_of(facts: Facts, mask: Any) -> Any:
    """Returns the bools behind a mask, or the mask itself if it has moved since."""
    convert = facts.producer(mask, "convert_element_type")
    return convert.invars[0] if convert else mask


def _producer(facts: Facts, result: Any, operand: Any, *names: str) -> Any:
    """No rule looks behind a broadcast."""
    return None if facts.is_broadcast(operand, result) else facts.producer(operand, *names)


def _with_constant(facts: Facts, equation: Any) -> tuple[Any, Any]:
    """Returns (x, c) for `x * c`, `x / (1 / c)`, `x + c` or `x - (-c)`. Otherwise c is None."""
    if not equation:
        return None, None
    name, (x, y) = equation.primitive.name, equation.invars
    if name in ("mul", "add", "add_any") and facts.scalar(y) is None:
        x, y = y, x
    if (value := facts.scalar(y)) is None or (name == "div" and value == 0):
        return None, None
    return x, 1 / value if name == "div" else -value if name == "sub" else value


def _scaled(facts: Facts, result: Any, x: Any, factor: Any) -> Replacement | None:
    """x * 1 = x, and (x * c) * d = x * (c * d), unless c * d itself is out of range."""
    if factor == 1:
        return elementwise(result, _same, x)
    base, inner = _with_constant(facts, _producer(facts, result, x, "mul", "div"))
    if inner is None or not versions.XLA_MERGES_CONSTANTS:
        return None
    limits, merged = jnp.finfo(result.aval.dtype), inner * factor
    size = math.hypot(merged.real, merged.imag)
    if not (float(limits.tiny) <= size <= float(limits.max) or 0 in (inner, factor)):
        return None
    return elementwise(result, lambda x: lax.mul(x, np.asarray(merged, x.dtype)), base)


def _multiply(facts: Facts, result: Any, *operands: Any) -> Replacement | None:
    orders = operands, operands[::-1]
    for x, y in orders:
        if (factor := facts.scalar(y)) is not None and (new := _scaled(facts, result, x, factor)):
            return new
    for x, y in orders:
        if facts.is_mask(x) and not facts.is_broadcast(x, result):
            return elementwise(result, masked, bools_of(facts, x), y)
    if operands[0] is operands[1]:
        return _square(facts, result, operands[0])
    for x, y in orders if versions.XLA_MERGES_CONSTANTS else ():
        if facts.is_broadcast(y, result) and not facts.is_constant(y):
            return _scale_moved(facts, result, x, y)
    return None


def _scale_moved(facts: Facts, result: Any, x: Any, broadcast: Any) -> Replacement | None:
    """(x * c) * broadcast(y) = x * broadcast(y * c)."""
    scaling = _producer(facts, result, x, "mul", "div")
    base, factor = _with_constant(facts, scaling)
    if factor is None or facts.is_constant(base) or facts.is_broadcast(base, result):
        return None
    (constant,) = (each for each in scaling.invars if each is not base)
    apply = getattr(lax, scaling.primitive.name)
    return elementwise(result, lambda x, y, c: x * apply(y, c), base, broadcast, constant)


def _square(facts: Facts, result: Any, x: Any, y: int = 2) -> Replacement | None:
    root = facts.producer(x, "sqrt", "rsqrt")
    if y != 2 or not root or not facts.is_nonnegative(root.invars[0]):
        return None
    return elementwise(result, _same if root.primitive is lax.sqrt_p else _inverse, *root.invars)


def _inverse(x: jax.Array) -> jax.Array:
    return lax.div(np.ones((), x.dtype), x)


def _divide(facts: Facts, result: Any, x: Any, y: Any) -> Replacement | None:
    if facts.is_constant(y):
        return _scaled(facts, result, x, 1 / value) if (value := facts.scalar(y)) else None
    if power := _producer(facts, result, y, "pow"):
        return elementwise(result, lambda x, y, z: x * lax.pow(y, -z), x, *power.invars)
    is_root = _is_lone_root(facts, result, y)
    may_merge = versions.XLA_MERGES_DIVISIONS and not is_root
    if may_merge and (merged := _as_one_division(facts, result, x, y)):
        return merged
    is_product = (is_root and not facts.is_broadcast(x, result)) or y.aval.size == 1 < x.aval.size
    if facts.is_mask(x) and is_product:
        return elementwise(result, lambda mask, y: masked(mask, _inverse(y)), bools_of(facts, x), y)
    return None


def over_a_broadcast(facts: Facts, equation: Any) -> Replacement | None:
    """x / broadcast(y) = x * broadcast(1 / y), for real numbers."""
    (result,), (x, y) = equation.outvars, equation.invars
    is_lone = facts.is_broadcast(y, result) and not facts.is_broadcast(x, result)
    if not is_lone or facts.is_constant(y) or y.aval.dtype.kind == "c":
        return None
    return Replacement(lambda x, y: lax.mul(x, _inverse(y)), (x, y))


def _as_one_division(facts: Facts, result: Any, x: Any, y: Any) -> Replacement | None:
    above, below = _quotient(facts, result, x), _quotient(facts, result, y)
    if above and below:
        return elementwise(result, lambda a, b, c, d: (a * d) / (b * c), *above, *below)
    if above:
        return elementwise(result, lambda a, b, c: a / (b * c), *above, y)
    return elementwise(result, lambda a, b, c: (a * c) / b, x, *below) if below else None


def _quotient(facts: Facts, result: Any, atom: Any) -> tuple[Any, Any] | None:
    """Returns its dividend and divisor, if it is still a division after XLA's earlier rules."""
    equation = _producer(facts, result, atom, "div", "integer_pow")
    if not equation or equation.params.get("y", -1) != -1:
        return None
    dtype = atom.aval.dtype
    one = core.Literal(np.ones((), dtype), jax.core.ShapedArray((), dtype))
    dividend, divisor = (one, *equation.invars)[-2:]
    is_product = facts.is_constant(divisor) or _is_lone_root(facts, atom, divisor)
    return None if is_product else (dividend, divisor)


def _is_lone_root(facts: Facts, result: Any, divisor: Any) -> bool:
    """XLA multiplies by its reciprocal. But for a mask, that changes only the rounding."""
    root = _producer(facts, result, divisor, "sqrt", "rsqrt")
    return bool(root) and divisor.aval.dtype.kind != "c" and facts.is_used_once(divisor)


def _shifted(facts: Facts, result: Any, x: Any, term: Any) -> Replacement | None:
    """x + 0 = x, (x + c) + d = x + (c + d), and (c - x) + d = (c + d) - x."""
    if term == 0:
        return elementwise(result, _same, x)
    inner = _producer(facts, result, x, "add", "add_any", "sub")
    if not inner or not versions.XLA_MERGES_CONSTANTS:
        return None
    base, constant = _with_constant(facts, inner)
    apply = lax.add
    if constant is None and inner.primitive is lax.sub_p:
        base, constant, apply = inner.invars[1], facts.scalar(inner.invars[0]), lax.sub
    if constant is None:
        return None
    total = constant + term
    if not math.hypot(total.real, total.imag) <= float(jnp.finfo(result.aval.dtype).max):
        return None
    return elementwise(result, lambda x: apply(np.asarray(total, x.dtype), x), base)


def _add(facts: Facts, result: Any, *operands: Any) -> Replacement | None:
    for x, y in operands, operands[::-1]:
        if (term := facts.scalar(y)) is not None:
            return _shifted(facts, result, x, term)
    # a * c + b * c = (a + b) * c, for a power of two. Only one above 1 can have overflowed.
    scalings = (_producer(facts, result, each, "mul", "div") for each in operands)
    (a, factor), (b, other) = (_with_constant(facts, each) for each in scalings)
    is_common = factor == other and isinstance(factor, float) and abs(factor) > 1
    if is_common and abs(math.frexp(factor)[0]) == 0.5 and all(map(facts.is_used_once, operands)):
        return elementwise(result, lambda a, b: lax.mul(a + b, np.asarray(factor, a.dtype)), a, b)
    return None


def _subtract(facts: Facts, result: Any, x: Any, y: Any) -> Replacement | None:
    return None if (term := facts.scalar(y)) is None else _shifted(facts, result, x, -term)


_POWERS: dict[float, Callable[[jax.Array], jax.Array]] = {
    0: lambda x: lax.full_like(x, 1),
    1: _same,
    2: lambda x: x * x,
    3: lambda x: x * (x * x),
    -1: _inverse,
}


def _power(facts: Facts, result: Any, x: Any, y: Any) -> Replacement | None:
    if (exponent := facts.scalar(y)) in _POWERS:
        return elementwise(result, _POWERS[exponent], x)
    return elementwise(result, lax.sqrt, x) if exponent == 0.5 and facts.is_nonnegative(x) else None


def _logarithm(facts: Facts, result: Any, x: Any) -> Replacement | None:
    def of_power(base: jax.Array, exponent: jax.Array) -> jax.Array:
        return masked(exponent, exponent * lax.log(lax.abs(base)))

    inner = facts.producer(x, "sqrt", "rsqrt", *["pow"] * versions.XLA_SPLITS_LOGS_OF_POWERS)
    if not inner or x.aval.dtype.kind == "c":
        return None
    if inner.primitive is lax.pow_p:
        return elementwise(result, of_power, *inner.invars)
    half = np.asarray(0.5 if inner.primitive is lax.sqrt_p else -0.5, x.aval.dtype)
    return elementwise(result, lambda x: lax.mul(lax.log(x), half), *inner.invars)


def _reciprocal_root(facts: Facts, result: Any, x: Any) -> Replacement | None:
    """rsqrt(n ** -2) = n and rsqrt(1 / n) = sqrt(n), where n is not negative."""
    if (power := facts.producer(x, "pow")) and facts.scalar(power.invars[1]) == -2:
        function, n = _same, power.invars[0]
    elif (quotient := _quotient(facts, result, x)) and facts.scalar(quotient[0]) == 1:
        function, n = lax.sqrt, quotient[1]
    else:
        return None
    return elementwise(result, function, n) if facts.is_nonnegative(n) else None


def _at_least(answer: bool, facts: Facts, result: Any, x: Any, y: Any) -> Replacement | None:
    """Gives `answer` where the comparison is about `x >= y`, and that is known to hold."""
    if facts.scalar(y) != 0 or facts.is_constant(x) or not facts.is_nonnegative(x):
        return None
    return elementwise(result, lambda x: lax.full_like(x, answer, bool), x)


RULES: dict[str, Callable[..., Replacement | None]] = {
    "mul": _multiply,
    "square": _square,
    "integer_pow": _square,
    "div": _divide,
    "add": _add,
    "add_any": _add,
    "sub": _subtract,
    "pow": _power,
    "log": _logarithm,
    "rsqrt": _reciprocal_root,
    "ge": functools.partial(_at_least, True),
    "lt": functools.partial(_at_least, False),
    "le": lambda facts, result, x, y: _at_least(True, facts, result, y, x),
    "gt": lambda facts, result, x, y: _at_least(False, facts, result, y, x),
}
