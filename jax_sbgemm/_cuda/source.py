"""Writes the stub that specialises the kernels for a tiling, from integers and fixed names."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from importlib import resources

from jax_sbgemm._plan import dtypes
from jax_sbgemm._plan.geam_tiling import GeamTiling
from jax_sbgemm._plan.launch import Launch
from jax_sbgemm._plan.tiling import Tiling, ceil_divide, floor_power_of_two

_ROLES = ("A", "B", "Weight", "Alpha", "C", "Beta", "D")
# More multiply-adds than this in one unrolled loop cost compile time and gain nothing.
_MOST_UNROLLED = 1024


@functools.cache
def headers() -> dict[str, str]:
    files = resources.files(__package__).joinpath("kernels").iterdir()
    return {file.name: file.read_text() for file in sorted(files, key=lambda file: file.name)}


def stub(*tilings: Tiling) -> str:
    launch = Launch(tilings)
    lines = [
        *_include("layout"),
        f"using Arguments = ArgumentsFor<{len(launch.axes)}, {len(launch.buffers)}>;",
    ]
    if isinstance(launch.leader, GeamTiling):
        lines += [*_plan(launch, 0), *_include("geam")]
    elif len(tilings) == 1:
        lines += [*_product(launch, 0), *_include("single")]
    else:
        for nth, name in enumerate(("leader", "follower")):
            lines += [f"namespace {name} {{", *_product(launch, nth), "}"]
        lines += _include("pair")
    return "\n".join(lines) + "\n"


def _include(*names: str) -> list[str]:
    return [f'#include "{name}.cuh"' for name in names]


def _product(launch: Launch, nth: int) -> list[str]:
    tiling = launch.tilings[nth]
    return [*_plan(launch, nth), *_include(f"{tiling.engine.name}_engine", tiling.block.kernel)]


def _plan(launch: Launch, nth: int) -> list[str]:
    tiling = launch.tilings[nth]
    call, engine = tiling.call, tiling.engine
    accumulator = call.geometry.formula.accumulator
    accumulator_name = dtypes.short_name(accumulator)
    if dtypes.is_integer(accumulator):
        accumulator_name = "u64" if accumulator.itemsize == 8 else "u32"
    axes = range(len(call.axes))
    constants = {
        "axis_count": len(call.axes),
        "first_axis": launch.first_axis(nth),
        "threads": tiling.threads,
        "resident": tiling.resident,
        "folded": tiling.block.folded,
        "slices": tiling.slices,
        "stages": tiling.stages,
        "stage_bytes": tiling.stage_bytes,
        "unroll": _unroll(tiling),
    }
    if isinstance(tiling, GeamTiling):
        constants["slope"] = tiling.slope
    flags = {
        "group_is_summed": call.group_is_summed,
        "members_interleave": tiling.members_interleave,
        "lends_a": nth == 0 and launch.lent_role == "A",
    }
    deals = {"rows": engine.rows, "columns": engine.columns, "depths": engine.depths}
    spans = [(tiling.tile_size(axis), tiling.known_extent(axis)) for axis in axes]
    return [
        "namespace plan {",
        f"using Accumulator = {accumulator_name};",
        f"using GridAxes = AxisList<{_items(tiling.grid_axes)}>;",
        f"using LoopAxes = AxisList<{_items(tiling.loop_axes)}>;",
        f"constexpr Span spans[] = {_literal(spans)};",
        *(f"constexpr int {name} = {value};" for name, value in constants.items()),
        *(f"constexpr bool {name} = {_literal(value)};" for name, value in flags.items()),
        *(f"constexpr Deal {name} = {_literal(deal)};" for name, deal in deals.items()),
        *(_operand(launch, nth, role) for role in _ROLES),
        "}",
    ]


def _unroll(tiling: Tiling) -> int:
    name, rows, columns, depths = tiling.engine
    step = rows.held * columns.held * depths.held
    step *= max(1, tiling.call.geometry.formula.accumulator.itemsize // 4)
    step *= tiling.layouts["A"].item_bytes if name == "limb" else 1
    most = min(floor_power_of_two(_MOST_UNROLLED / step), 16)
    return min(ceil_divide(tiling.pieces, tiling.slices), most)


def _operand(launch: Launch, nth: int, role: str) -> str:
    tiling = launch.tilings[nth]
    element, fields, strides = "Accumulator", {}, [0]
    if buffer := tiling.call.buffers.get(role):
        layout = tiling.layouts[role]
        element, strides = dtypes.short_name(buffer.dtype), tiling.known_strides(role)
        fields = {
            "buffer": list(launch.buffers).index((nth, role)),
            **dict(zip(("outer", "middle", "inner"), layout.dimensions, strict=True)),
            "offset": launch.offset(nth, role),
            "copy_bytes": layout.copy_bytes,
            "vector": layout.vector,
            "flat": layout.flat,
            "skewed": layout.skewed,
            "cached": tiling.is_common(role),
            "borrowed": layout.borrowed,
            "conjugate": buffer.conjugate and dtypes.is_complex(buffer.dtype),
            "nonzero": buffer.nonzero,
            "real": buffer.real and dtypes.is_complex(buffer.dtype),
        }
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
