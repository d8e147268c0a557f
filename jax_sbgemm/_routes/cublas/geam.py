"""`geam` by cuBLAS. XLA does around the call what that cannot."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from jax_sbgemm._cuda import runtime
from jax_sbgemm._ir import Device, Formula, Operand, Term, dtypes, within, without
from jax_sbgemm._ir.geometry import axis_of_dimension, find_axes, long_labels
from jax_sbgemm._routes import elementwise
from jax_sbgemm._routes.aliasing import guard_result
from jax_sbgemm._routes.cublas import fitting


def apply(formula: Formula, device: Device) -> jax.Array:
    is_mixed = fitting.has_real_array(formula.terms, formula)
    return (_term_by_term if is_mixed else _by_cublas)(formula, device)


def _term_by_term(formula: Formula, device: Device) -> jax.Array:
    """cuBLAS applies each op, in real numbers where it can, and XLA scales and adds."""

    def after_op(term: Term) -> Term:
        (array,), dtype = term.factors, formula.accumulator
        dtype = dtype if dtypes.is_complex(array.value.dtype) else np.finfo(dtype).dtype
        labels = within(formula.labels, array.labels)
        alone = Formula((Term((array,)),), labels, dtype, dtype)
        return Term((Operand(_by_cublas(alone, device), labels),), term.scale)

    return elementwise.finish(formula, None, tuple(map(after_op, formula.terms)))


def _by_cublas(formula: Formula, device: Device) -> jax.Array:
    # Axes that merge count as one, so a batch with no transposes is a single call.
    axes = find_axes(formula)
    row, column = ["", "", *axes][-2:]
    looped = axes[:-2]
    a, alpha, op_a = _fit(formula, formula.terms[0], row, column)
    # With a zero beta, cuBLAS does not read B.
    absent = a, jnp.zeros_like(alpha), op_a
    b, beta, op_b = _fit(formula, formula.addend, row, column) if formula.addend else absent

    d = jax.ShapeDtypeStruct(formula.shape(formula.labels), formula.accumulator)
    dimensions = axis_of_dimension((row, column, *looped), [a.labels, b.labels, formula.labels])
    result = jax.ffi.ffi_call(runtime.GEAM_TARGET, d)(
        a.value,
        b.value,
        alpha,
        beta,
        axis_of_dimension=np.array(dimensions, np.int32),
        looped_axes=np.int32(len(looped)),
        op_a=np.int32(op_a),
        op_b=np.int32(op_b),
    )
    return guard_result(result, device).astype(formula.dtype)


def _fit(formula: Formula, term: Term, row: str, column: str) -> tuple[Operand, jax.Array, int]:
    """A term's matrices, scalar and op, copied only if cuBLAS cannot take them as they are."""
    (operand,), scale, dtype = term.factors, term.scale, formula.accumulator
    if scale and not (scale.nonzero and formula.extent(scale.labels) == 1):
        labels = within(formula.labels, term.labels)
        value = elementwise.scaled(elementwise.load_aligned(operand, dtype, labels), scale, labels)
        operand, scale = Operand(value, labels), None
    scalar = elementwise.load(scale, dtype) if scale else jnp.ones((), dtype)

    own = long_labels(formula, operand.labels)
    if row and own.endswith(column + row):
        value = elementwise.load(replace(operand, conjugate=False), dtype)
        conjugates = operand.conjugate and dtype.kind == "c"
        return Operand(value, operand.labels), scalar, fitting.OP_C if conjugates else fitting.OP_T
    labels = without(operand.labels, row + column) + row + column
    value = elementwise.load_aligned(operand, dtype, labels)
    return Operand(jnp.broadcast_to(value, formula.shape(labels)), labels), scalar, fitting.OP_N
