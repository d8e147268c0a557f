"""What a formula's precision asks of the native routes."""

from jax_sbgemm._plan.formula import Formula

_LEVELS = ("default", "high", "highest")

# The presets that name what the native routes do anyway, by the factors' dtypes.
_NATIVE_PRESETS = {
    "F16_F16_F32": ("float16",),
    "BF16_BF16_F32": ("bfloat16",),
    "TF32_TF32_F32": ("float32", "complex64"),
    "F32_F32_F32": ("float32", "complex64"),
    "F64_F64_F64": ("float64", "complex128"),
}


def is_level(formula: Formula) -> bool:
    """Whether the precision is a level, which exact arithmetic meets, or a dot algorithm."""
    return formula.precision in _LEVELS


def needs_xla(formula: Formula) -> bool:
    if is_level(formula):
        return False
    dtypes = _NATIVE_PRESETS.get(str(formula.precision), ())
    return any(factor.value.dtype.name not in dtypes for factor in formula.terms[0].factors)


def permits_tf32(formula: Formula) -> bool:
    single = formula.accumulator.name in ("float32", "complex64")
    return single and formula.precision in ("default", "high", "TF32_TF32_F32")
