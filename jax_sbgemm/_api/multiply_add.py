"""`alpha * op(a) @ op(b) + beta * c` in any layout: checks, labels and binds the primitive."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_sbgemm._api.arguments import operands, options, scalar_cache, scalars
from jax_sbgemm._api.arguments.labelling import GeamLabelling, Labelling
from jax_sbgemm._api.arguments.page_labelling import PageLabelling
from jax_sbgemm._compat import numerics, versions
from jax_sbgemm._ir import Formula, Operand, Term
from jax_sbgemm._primitive import evaluate, evaluate_without_addend
from jax_sbgemm._rewrite import hook

Layout = type[Labelling] | type[PageLabelling]


class _Static(NamedTuple):
    layout: Layout
    ops: str
    precision: Any
    preferred: Any
    route: str
    complex_scalars: tuple[str, ...] = ()  # Their names.
    alpha: scalars.Knowledge = "one"
    beta: scalars.Knowledge = "one"


def multiply_add(
    layout: Layout,
    a: Any,
    b: Any,
    c: Any,
    alpha: Any,
    beta: Any,
    transpose: str,
    route: str,
    precision: Any = None,
    preferred: Any = None,
) -> jax.Array:
    options.check_route(route)
    ops = options.parse_transpose(transpose)
    precision = None if precision is None else numerics.resolve_precision(precision)
    preferred = None if preferred is None else operands.parse_dtype(preferred)
    static = _Static(layout, ops, precision, preferred, route)
    a = operands.check_array(layout.names[0], a)
    b = None if layout is GeamLabelling else operands.check_array(layout.names[1], b)
    c = None if c is None else operands.check_array(layout.names[2], c)
    given = {"alpha": alpha} if c is None else {"alpha": alpha, "beta": beta}
    given = {name: value for name, value in given.items() if type(value) is not int or value != 1}
    if not given:
        return _gemm(a, b, c, None, None, static)

    arrays = _named(layout, a, b, c)
    convert = functools.partial(_convert_scalars, static, given, arrays)
    static, values = scalar_cache.recall(convert, static, given, arrays.values())
    return _gemm(a, b, c, values.get("alpha"), values.get("beta"), static)


def _convert_scalars(
    static: _Static, given: dict[str, Any], arrays: dict[str, Any]
) -> tuple[_Static, dict[str, Any]]:
    if static.layout is GeamLabelling:
        operands.require_addable(arrays)
    values, known, complex_scalars = scalars.convert_all(given, arrays, static.preferred)
    alpha, beta = known.get("alpha", "one"), known.get("beta", "one")
    return static._replace(complex_scalars=complex_scalars, alpha=alpha, beta=beta), values


def _named(layout: Layout, *arrays: Any) -> dict[str, Any]:
    pairs = zip(layout.names, arrays, strict=True)
    return {name: array for name, array in pairs if array is not None}


@functools.partial(jax.jit, static_argnums=5, inline=versions.INLINE)
def _gemm(a: Any, b: Any, c: Any, alpha: Any, beta: Any, static: _Static) -> jax.Array:
    # Only speed depends on it: see _rewrite/stacking.py.
    hook.install()
    # With jit disabled, numbers arrive as they were given.
    a, b, c = jax.tree.map(jnp.asarray, (a, b, c))
    arrays = _named(static.layout, a, b, c)
    if from_geam := static.layout is GeamLabelling:
        operands.require_addable(arrays)
    dtype = operands.result_dtype(arrays, static.preferred, bool(static.complex_scalars))
    accumulator = operands.accumulator_dtype(arrays, dtype)
    if c is not None:
        operands.require_standard(dtype, static.layout.names[2])
    labelling = static.layout(a, b, c, static.ops)

    def scale(name: str, value: jax.Array | None, known: scalars.Knowledge) -> Operand | None:
        if value is None:
            return None
        value = lax.convert_element_type(value, accumulator)
        scalar = labelling.scalar(name, value, known == "nonzero")
        return replace(scalar, real=name not in static.complex_scalars)

    terms = [Term(labelling.factors(), scale("alpha", alpha, static.alpha))]
    if c is not None:
        if jax.typeof(c).weak_type:
            c = lax.convert_element_type(c, accumulator)
        terms.append(Term((labelling.addend(c),), scale("beta", beta, static.beta)))

    precision = numerics.resolve_precision(static.precision)
    formula = Formula(
        tuple(terms), labelling.labels, dtype, accumulator, precision, static.route, from_geam
    )
    return evaluate_without_addend(formula) if static.beta == "zero" else evaluate(formula)
