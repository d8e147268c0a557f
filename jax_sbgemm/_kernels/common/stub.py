"""Writes the stub that specialises a kernel for its tilings, from integers and fixed names."""

from collections.abc import Iterable, Sequence

import numpy as np

from jax_sbgemm._ir import dtypes
from jax_sbgemm._kernels.common.problem import NONE, ROLES, lookup_of
from jax_sbgemm._kernels.common.tiling import Tiling, buffer_order, operands_of


def source(tilings: Sequence[Tiling], *lines: str) -> str:
    axes, buffers = sum(len(each.problem.axes) for each in tilings), len(buffer_order(tilings))
    sliced = "Sliced" * any(operand.slices for operand in operands_of(tilings))
    arguments = f"using Arguments = {sliced}ArgumentsFor<{axes}, {buffers}>;"
    return "\n".join([include("layout"), arguments, *lines, ""])


def without_tiles(header: str, axes: int, dtypes: dict[str, np.dtype], *own: str) -> str:
    """The whole stub of a kernel that reads its buffers where they lie. `dtypes` are by role."""
    buffers = (plain_operand(*each, number, [0]) for number, each in enumerate(dtypes.items()))
    arguments = f"using Arguments = ArgumentsFor<{axes}, {len(dtypes)}>;"
    plan = ["namespace plan {", *own, *buffers, "}"]
    return "\n".join([include("layout"), arguments, *plan, include(header), ""])


def include(header: str) -> str:
    return f'#include "{header}.cuh"'


def constants(kind: str, **values: object) -> list[str]:
    return [f"constexpr {kind} {name} = {_literal(value)};" for name, value in values.items()]


def axis_list(name: str, axes: Iterable[int]) -> str:
    return f"using {name} = AxisList<{_items(axes)}>;"


def accumulator(dtype: np.dtype) -> str:
    name = dtypes.short_name(dtype)
    if dtypes.is_integer(dtype):
        name = "u64" if dtype.itemsize == 8 else "u32"
    return f"using Accumulator = {name};"


def plain_operand(role: str, dtype: np.dtype, number: int, strides: Sequence[int]) -> str:
    """One that is read where it lies, with no tile."""
    return _struct(role, dtypes.short_name(dtype), {"buffer": number}, strides)


def plan_namespace(tilings: Sequence[Tiling], nth: int, own: list[str], offset: int = 0) -> str:
    """What tile.cuh reads of one tiling, then its kernel's `own` lines.

    Its tiles lie `offset` bytes into shared memory.
    """
    tiling, problem = tilings[nth], tilings[nth].problem
    spans = [(tiling.tile_size(x), tiling.known_extent(x)) for x in range(len(problem.axes))]
    numbers = {role: at for at, (owner, role) in enumerate(buffer_order(tilings)) if owner == nth}
    first_axis = sum(len(each.problem.axes) for each in tilings[:nth])
    lines = [
        accumulator(problem.geometry.formula.accumulator),
        axis_list("GridAxes", tiling.grid_axes),
        f"constexpr Span spans[] = {_literal(spans)};",
        *constants("int", axis_count=len(spans), first_axis=first_axis, threads=tiling.threads),
        *constants("int", blocks_per_sm=tiling.blocks_per_sm, merged_axis=tiling.tile.merged_axis),
        *constants("int", ragged_axis=problem.ragged_axis, consumers=tiling.consumers),
        *constants("bool", group_is_summed=problem.group_is_summed),
        *own,
        *(_operand(tiling, role, numbers, offset) for role in ROLES),
    ]
    return "\n".join(["namespace plan {", *lines, "}"])


def _operand(tiling: Tiling, role: str, numbers: dict[str, int], offset: int) -> str:
    element, fields, strides = "Accumulator", dict[str, object](), [0]
    if (number := numbers.get(role)) is not None:
        buffer, layout = tiling.problem.buffers[role], tiling.layouts[role]
        operand, dtype = buffer.operand, buffer.dtype
        element, strides = dtypes.short_name(dtype), tiling.known_strides(role)
        fields = {
            "buffer": number,
            **dict(zip(("outer", "middle", "inner"), layout.dimensions, strict=True)),
            "offset": offset + tiling.offsets[role],
            "copy_bytes": layout.copy_bytes,
            "vector": layout.vector,
            "flat": layout.flat,
            "skewed": layout.skewed,
            "cached": tiling.stays_in_l1(role),
            "for_follower": layout.for_follower,
            "from_leader": layout.from_leader,
            "conjugate": operand.conjugate and dtypes.is_complex(dtype),
            "nonzero": operand.nonzero,
            "real": operand.real and dtypes.is_complex(dtype),
        }
        if operand.slices:
            fields |= {"sliced": True, "joined": layout.is_joined}
        if buffer.table_axis != NONE:
            lookup = numbers[lookup_of(role)], buffer.ragged_axis, buffer.table_axis
            fields |= {"joined": layout.is_joined, "lookup": lookup}
        if layout.swizzled:
            fields["swizzled"] = True
    return _struct(role, element, fields, strides)


def _struct(role: str, element: str, fields: dict[str, object], strides: Sequence[int]) -> str:
    values = ", ".join(f".{name} = {_literal(value)}" for name, value in fields.items())
    layout_line = f"static constexpr Layout layout = {{{values}}};"
    strides_line = f"static constexpr i64 strides[] = {_literal(strides)};"
    return f"struct {role} {{ using Element = {element}; {layout_line} {strides_line} }};"


def _literal(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, tuple | list):
        return f"{{{_items(value)}}}"
    return f"{value:d}"


def _items(values: Iterable[object]) -> str:
    return ", ".join(map(_literal, values))
