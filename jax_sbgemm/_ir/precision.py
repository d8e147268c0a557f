"""What a formula's precision asks of the native routes."""

from collections.abc import Hashable

from jax_sbgemm._ir import dtypes
from jax_sbgemm._ir.formula import Formula

LEVELS = ("default", "high", "highest")
_TF32 = "TF32_TF32_F32"

# The presets that name what the native routes do anyway, and the factors' dtype for that.
_NATIVE_PRESETS = {
    "F16_F16_F32": "float16",
    "BF16_BF16_F32": "bfloat16",
    _TF32: "float32",
    "F32_F32_F32": "float32",
    "F64_F64_F64": "float64",
}


def effective(formula: Formula) -> Hashable:
    """A dot algorithm is for real floats. XLA would round integers, and drop imaginary parts."""
    if formula.precision in LEVELS or formula.accumulator.kind == "f":
        return formula.precision
    is_tf32 = formula.precision == _TF32 and dtypes.is_complex(formula.accumulator)
    return "high" if is_tf32 else "highest"


def needs_xla(formula: Formula) -> bool:
    if effective(formula) in LEVELS:
        return False
    dtype = _NATIVE_PRESETS.get(str(formula.precision))
    return any(factor.value.dtype.name != dtype for factor in formula.terms[0].factors)


def permits_tf32(formula: Formula) -> bool:
    single = formula.accumulator.name in ("float32", "complex64")
    return single and formula.precision in ("default", "high", _TF32)
