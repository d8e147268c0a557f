"""Fits a product to cuBLAS's strided-batched call, and says which copies that takes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jax_sbgemm._ir import Formula, Operand, Term, dtypes, within, without
from jax_sbgemm._ir.geometry import find_geometry, long_labels

OP_N, OP_T, OP_C = range(3)


@dataclass(frozen=True)
class BlasOperand:
    labels: str  # How it must lie, labels of size 1 apart.
    op: int
    conjugated_first: bool
    copied: bool


@dataclass(frozen=True)
class BlasCall:
    axes: tuple[str, ...]  # Row, column, K, the strided batch, then the looped ones.
    a: BlasOperand
    b: BlasOperand
    operand_dtype: np.dtype
    labels: str  # Of the call's result.
    dtype: np.dtype
    complete: bool  # Whether cuBLAS applies alpha, beta and C too.


def fit(formula: Formula) -> BlasCall:
    """The call for an oriented formula whose scale does not vary within its sum."""
    a, b = formula.terms[0].factors
    labels = long_labels(formula, within(formula.labels, a.labels + b.labels))
    bare = Formula((Term((a, b)),), labels, formula.dtype, formula.accumulator)
    geometry = find_geometry(bare)
    row, column = geometry.row, geometry.column
    # cuBLAS has one K, so every summed label joins it.
    k = "".join(geometry.summed) + geometry.k
    if not labels.endswith(column):
        labels = without(labels, row + column) + row + column
    batch = sorted(geometry.batch, key=geometry.extent, reverse=True) or [""]

    same_halves = a.value.dtype == b.value.dtype and dtypes.is_half(a.value.dtype)
    stays_half = same_halves and formula.accumulator == np.float32
    operand_dtype = a.value.dtype if stays_half else formula.accumulator

    def fit_operand(operand: Operand, outer: str, inner: str) -> BlasOperand:
        own = long_labels(formula, operand.labels)
        conjugate = operand.conjugate and dtypes.is_complex(operand.value.dtype)
        converted = operand.value.dtype != operand_dtype
        whole = outer in own and inner in own
        if whole and own.endswith(outer) and (conjugate or not own.endswith(inner)):
            return BlasOperand(own, OP_C if conjugate else OP_T, False, converted)
        if whole and own.endswith(inner):
            return BlasOperand(own, OP_N, conjugate, converted or conjugate)
        return BlasOperand(without(own, outer + inner) + outer + inner, OP_N, conjugate, True)

    # cuBLAS has one alpha and one beta, and lets NaN through a zero alpha.
    scales = [term.scale for term in formula.terms if term.scale]
    plain_scales = all(scale.nonzero and formula.extent(scale.labels) == 1 for scale in scales)
    complete = (
        plain_scales
        and formula.extent(labels) == formula.extent(formula.labels)
        and formula.dtype in (operand_dtype, formula.accumulator)
        and (formula.addend is None or _is_exact_in(formula.addend.factors[0], formula))
        and not has_real_array(formula.terms[1:], formula)
    )
    operands = fit_operand(a, row, k), fit_operand(b, k, column)
    dtype = formula.dtype if complete else formula.accumulator
    return BlasCall((row, column, k, *batch), *operands, operand_dtype, labels, dtype, complete)


def has_real_array(terms: Sequence[Term], formula: Formula) -> bool:
    """In a complex sum. cuBLAS would scale it as a complex one, and turn Inf into Inf + NaN i."""
    real = (not dtypes.is_complex(term.factors[0].value.dtype) for term in terms)
    return dtypes.is_complex(formula.accumulator) and any(real)


def _is_exact_in(c: Operand, formula: Formula) -> bool:
    """C shares D's memory, so it must not be rounded on its way there."""
    return formula.dtype in (c.value.dtype, formula.accumulator)
