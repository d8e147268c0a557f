"""Tells region.cuh where an array of the call lies, in global and in shared memory."""

from collections.abc import Sequence

from jax_sbgemm._ir import dtypes
from jax_sbgemm._kernels.common.hardware import LINE_BYTES
from jax_sbgemm._regions.ir import Access, Digit
from jax_sbgemm._regions.scalar.code import Buffer


def declare_array(
    name: str, nth: int, access: Access, buffer: Buffer, offset: int, is_at_floor: bool
) -> str:
    # Padding cuts a copy into more requests to L2. The L1 cache joins them, but that takes the SM's
    # time, which only a kernel at its floor has to spare.
    piece = (buffer.row if buffer.pitch > buffer.row else buffer.size) * buffer.dtype.itemsize
    is_cached = not buffer.stride or (
        is_at_floor and buffer.stride > access.size and piece < LINE_BYTES
    )
    if access.strides:
        problem, element, start, step = access.strides
        strides = f"Strided<{start}, {_digits(problem)}, {_digits(element)}>"
    else:
        strides, step = "Common" if access.is_shared and buffer.stride else "Packed", 0
    return (
        f"struct {name} {{ using Element = {dtypes.short_name(buffer.dtype)}; "
        f"using Strides = {strides}; static constexpr Port port = {{.buffer = {nth}, "
        f".offset = {offset}, .size = {access.size}, .row = {buffer.row}, "
        f".pitch = {buffer.pitch}, .stride = {buffer.stride}, .total = {access.total}, "
        f".step = {step}, .chunk = {access.chunk}, .is_cached = {int(is_cached)}}}; }};"
    )


def declare_places(buffer: Buffer, offset: int) -> str:
    """They lie only in shared memory."""
    return (
        f"struct Places{buffer.number} {{ using Element = {dtypes.short_name(buffer.dtype)}; "
        f"static constexpr Port port = {{.offset = {offset}, .size = {buffer.count}, "
        f".row = {buffer.row}, .pitch = {buffer.pitch}, .stride = {buffer.stride}}}; }};"
    )


def declare_table(nth: int, access: Access, buffer: int) -> str:
    element = dtypes.short_name(access.type.dtype)
    return (
        f"struct Table{nth} {{ using Element = {element}; "
        f"static constexpr Port port = {{.buffer = {buffer}}}; }};"
    )


def _digits(digits: Sequence[Digit]) -> str:
    return f"Digits<{', '.join('Digit<{}, {}, {}>'.format(*each) for each in digits)}>"
