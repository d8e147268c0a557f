"""A product by cuBLAS. XLA does around the call what cuBLAS cannot."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from jax_sbgemm._cuda import runtime
from jax_sbgemm._ir import Device, Formula, Gpu, Operand, dtypes, precision
from jax_sbgemm._ir.geometry import axis_of_dimension, long_labels, orient
from jax_sbgemm._routes import elementwise
from jax_sbgemm._routes.aliasing import guard_overwritten, guard_result
from jax_sbgemm._routes.cublas import fitting

_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_32F_FAST_TF32 = 68, 70, 77


def apply(formula: Formula, device: Device) -> jax.Array:
    assert device.gpu
    formula = orient(elementwise.absorb_weight(formula))
    call = fitting.fit(formula)
    dtype = call.operand_dtype
    a, b = (
        _arrange(formula, replace(factor, conjugate=fit.conjugated_first), fit.labels, dtype)
        for factor, fit in zip(formula.terms[0].factors, (call.a, call.b), strict=True)
    )
    operands = [a.value, b.value]
    addend = formula.addend if call.complete else None
    if addend:
        c = _arrange(formula, addend.factors[0], call.labels, call.dtype)
        operands.append(guard_overwritten(c.value))
    if call.complete and any(term.scale for term in formula.terms):
        alpha, beta = formula.terms[0].scale, addend.scale if addend else None
        operands += _scalar(formula, alpha, 1), _scalar(formula, beta, int(bool(addend)))

    d = jax.ShapeDtypeStruct(formula.shape(call.labels), call.dtype)
    workspace = jax.ShapeDtypeStruct((workspace_bytes(device.gpu),), np.uint8)
    dimensions = axis_of_dimension(call.axes, [a.labels, b.labels, call.labels])
    result, _ = jax.ffi.ffi_call(
        runtime.CUBLAS_TARGET, (d, workspace), input_output_aliases={2: 0} if addend else {}
    )(
        *operands,
        axis_of_dimension=np.array(dimensions, np.int32),
        looped_axes=np.int32(len(call.axes) - 4),
        op_a=np.int32(call.a.op),
        op_b=np.int32(call.b.op),
        compute_type=np.int32(_compute_type(formula)),
        has_c=bool(addend),
    )
    # With a C, D lies where that does, and cannot be written straight into a stack.
    result = guard_result(result, replace(device, stacks_result=False) if addend else device)
    if call.complete:
        return elementwise.align(result, call.labels, formula.labels)
    return elementwise.finish_product(formula, result, call.labels)


def _arrange(formula: Formula, operand: Operand, labels: str, dtype: np.dtype) -> Operand:
    """Transposes, converts and broadcasts as needed; often that is not at all."""
    own = long_labels(formula, operand.labels)
    value = elementwise.load(operand, dtype).reshape(formula.shape(own))
    aligned = elementwise.align(value, own, labels)
    return Operand(jnp.broadcast_to(aligned, formula.shape(labels)), labels)


def _scalar(formula: Formula, scale: Operand | None, otherwise: int) -> jax.Array:
    if scale is None:
        return jnp.array(otherwise, formula.accumulator)
    return elementwise.load(scale, formula.accumulator)


def _compute_type(formula: Formula) -> int:
    if dtypes.is_double(formula.accumulator):
        return _COMPUTE_64F
    halves = all(factor.value.dtype.itemsize == 2 for factor in formula.terms[0].factors)
    is_tf32 = precision.permits_tf32(formula) and not halves
    return _COMPUTE_32F_FAST_TF32 if is_tf32 else _COMPUTE_32F


def workspace_bytes(gpu: Gpu) -> int:
    """What NVIDIA advises, and room for the handler to align it."""
    return ((32 if gpu.capability >= 90 else 4) << 20) + 256
