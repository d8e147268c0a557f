"""`gemm`: checks its arguments, labels their axes and binds the primitive."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_sbgemm import _compat
from jax_sbgemm._api import operands, options, scalars
from jax_sbgemm._api.labelling import Labelling
from jax_sbgemm._plan.formula import Formula, Operand, Term, within
from jax_sbgemm._primitive import evaluate


class _Static(NamedTuple):
    ops: str
    precision: Any
    preferred: Any
    route: str
    complex_scalars: bool = False
    alpha: scalars.Knowledge = "one"
    beta: scalars.Knowledge = "one"


def gemm(
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 1,
    beta: ArrayLike = 1,
    transpose: str = "NN",
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    route: options.Route = "auto",
) -> jax.Array:
    """Computes `alpha * op(a) @ op(b) + beta * c` over a batch.

    Args:
        a, b: Matrices of shape `(*batch, rows, columns)`, or vectors as in `jnp.matmul`.
        c: Broadcasts to the result. Batch axes broadcast across all three.
        alpha, beta: Numbers, or arrays that broadcast to the batch shape. A zero ignores what it
            scales, NaN included. Without `c`, `beta` has no effect.
        transpose: The ops of `a` and `b`: `N` (none), `T` (transpose), `C` or `H` (conjugate
            transpose).
        precision: As in JAX, except that `None` means full precision.
        preferred_element_type: The result's dtype; by default `jnp.result_type(a, b, c)`.
        route: `"auto"`, or the one route to run: `"kernel"`, `"cublas"`, `"xla"` or `"fused"`.

    Example:
        >>> import jax.numpy as jnp, jax_sbgemm as sb
        >>> a = jnp.ones((1000, 3, 2))
        >>> d = sb.gemm(a, a, jnp.eye(3), alpha=0.5, transpose="NT")
        >>> d.shape, d[0, 0].tolist()
        ((1000, 3, 3), [2.0, 1.0, 1.0])
    """
    options.check_route(route)
    static = _Static(
        options.parse_transpose(transpose),
        None if precision is None else _compat.resolve_precision(precision),
        None if preferred_element_type is None else operands.parse_dtype(preferred_element_type),
        route,
    )
    a, b = operands.check_array("a", a), operands.check_array("b", b)
    c = None if c is None else operands.check_array("c", c)
    given = {"alpha": alpha} if c is None else {"alpha": alpha, "beta": beta}
    given = {name: value for name, value in given.items() if type(value) is not int or value != 1}
    if not given:
        return _gemm(a, b, c, None, None, static)

    values, known, complex_scalars = scalars.convert_all(given, _named(a, b, c), static.preferred)
    static = static._replace(complex_scalars=complex_scalars, **known)
    return _gemm(a, b, c, values.get("alpha"), values.get("beta"), static)


def _named(a: Any, b: Any, c: Any) -> dict[str, Any]:
    return {"a": a, "b": b} if c is None else {"a": a, "b": b, "c": c}


@functools.partial(jax.jit, static_argnums=5, inline=True)
def _gemm(
    a: jax.Array,
    b: jax.Array,
    c: jax.Array | None,
    alpha: jax.Array | None,
    beta: jax.Array | None,
    static: _Static,
) -> jax.Array:
    arrays = _named(a, b, c)
    dtype = operands.result_dtype(arrays, static.preferred, static.complex_scalars)
    accumulator = operands.accumulator_dtype(arrays, dtype)
    if c is not None:
        operands.require_standard(dtype, "c")
    labelling = Labelling(a, b, c, static.ops)

    def scale(name: str, value: jax.Array | None, known: scalars.Knowledge) -> Operand | None:
        if value is None:
            return None
        return labelling.scalar(
            name, lax.convert_element_type(value, accumulator), known == "nonzero"
        )

    terms = [Term(labelling.factors(), scale("alpha", alpha, static.alpha))]
    if c is not None and static.beta != "zero":
        if jax.typeof(c).weak_type:
            c = lax.convert_element_type(c, accumulator)
        terms.append(Term((labelling.addend(c),), scale("beta", beta, static.beta)))

    # Only an ignored c can hold a label that no term has.
    labels = within(labelling.labels, "".join(term.labels for term in terms))
    precision = _compat.resolve_precision(static.precision)
    result = evaluate(Formula(tuple(terms), labels, dtype, accumulator, precision, static.route))
    if labels == labelling.labels:
        return result
    return lax.broadcast_in_dim(result, labelling.shape, [*map(labelling.labels.index, labels)])
