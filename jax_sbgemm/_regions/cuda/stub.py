"""Writes a region's code as CUDA. Only integers and fixed names go in."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from jax_sbgemm._ir import dtypes
from jax_sbgemm._kernels.compiler import MAY_SPILL
from jax_sbgemm._regions.cuda.instructions import render
from jax_sbgemm._regions.cuda.ports import declare_array, declare_places, declare_table
from jax_sbgemm._regions.ir import Region
from jax_sbgemm._regions.scalar.code import Buffer, Program, Scalar, walk
from jax_sbgemm._regions.scalar.opcodes import PREDICATED, WITHOUT_VALUE, Opcode

_KERNEL = """\
#include "region.cuh"
using Arguments = ArgumentsFor<{axes}, {buffers}>;
using Teams = Group<{lanes}, {threads}>;
{arrays}
KERNEL({threads}, {blocks} - FEWER_BLOCKS * {blocks} / 5) void sbgemm(const Arguments arguments) {{
const int lane = Teams::lane();
{pointers}
Teams group = {{i64{{block_index()}} * Teams::teams, arguments.extent[0]}};
{body}
}}
"""
# A block takes several groups in turn, so that few partial sums go to memory.
_SUMMING = """\
{clears}
for (; group.first < group.problems; group.first += arguments.extent[1] * Teams::teams) {{
{body}
synchronize_block();
}}
{totals}"""


def write_stub(
    region: Region,
    program: Program,
    offsets: Mapping[Buffer, int],
    is_at_floor: bool,
    **numbers: int,
) -> str:
    """`numbers` are those that _KERNEL names."""
    accesses = [*region.inputs, *region.outputs, *region.sums]
    buffers = [*program.inputs, *program.outputs, *program.sums]
    names = {x: f"{'In' if x in program.inputs else 'Out'}{x.number}" for x in buffers}
    numbers_of = region.buffers()
    arrays = [
        declare_array(names[buffer], nth, access, buffer, offsets[buffer], is_at_floor)
        for nth, access, buffer in zip(numbers_of, accesses, buffers, strict=False)
    ]
    arrays += (declare_places(x, offsets[x]) for x in program.places.values())
    tables = zip(region.tables, numbers_of[len(accesses) :], strict=True)
    arrays += (declare_table(nth, *each) for nth, each in enumerate(tables))
    # A loop copies the slices of its stacks itself.
    whole = {buffer for access, buffer in zip(accesses, buffers, strict=True) if not access.steps}
    whole -= program.places.keys()
    ins, outs, sums = (
        [names[each] for each in group if each in whole]
        for group in (program.inputs, program.outputs, program.sums)
    )
    pointers = (
        f"auto* b{x.number} = Teams::buffer<{dtypes.short_name(x.dtype)}>({offset}, {x.stride});"
        for x, offset in offsets.items()
    )
    numbered = {each: f"v{nth}" for nth, each in enumerate(walk(program.body))}
    body = "\n".join(
        [
            *(f"group.start_loading<{name}>(arguments);" for name in ins),
            "finish_loading();",
            *_statements(program.body, numbered),
            *(f"group.store<{name}>(arguments);" for name in outs),
            *(
                f"group.scatter<{names[updates]}, Places{places.number}>(arguments);"
                for updates, places in program.places.items()
            ),
        ]
    )
    if sums:
        clears = "\n".join(f"Teams::clear_sums<{name}>();" for name in sums)
        totals = "\n".join(f"Teams::store_sums<{name}>(arguments);" for name in sums)
        body = _SUMMING.format(clears=clears, body=body, totals=totals)
    parts = {"arrays": "\n".join(arrays), "pointers": "\n".join(pointers), "body": body}
    return MAY_SPILL + _KERNEL.format(
        buffers=len(region.operands + region.results), **parts, **numbers
    )


def _statements(block: Sequence[Scalar], names: Mapping[Scalar, str]) -> Iterator[str]:
    """Neighbours share their condition, so that the compiler can merge their stores."""
    for when, group in itertools.groupby(block, _condition):
        run = [*group]
        if when:
            for each in (x for x in run if x.opcode is Opcode.FMS_IF):
                yield f"{_type(each)} {names[each]} = {names[each.operands[1]]};"
            yield f"if ({names[when]}) {{"
        for each in run:
            name, operands = names[each], [names[x] for x in each.operands]
            if each.opcode is Opcode.LOOP:
                head = f"int {name} = 0; {name} < {operands[0]}; ++{name}" if operands else ";;"
                yield f"#pragma unroll 1\nfor ({head}) {{"
                yield from _statements(each.block, names)
                yield "}"
            elif each.opcode in WITHOUT_VALUE:
                yield f"{render(each, operands)};"
            else:
                yield f"{name if when else f'{_type(each)} {name}'} = {render(each, operands)};"
        if when:
            yield "}"


def _condition(instruction: Scalar) -> Scalar | None:
    has_one = instruction.opcode in PREDICATED and instruction.operands[0].constant is not True
    return instruction.operands[0] if has_one else None


def _type(instruction: Scalar) -> str:
    return "auto" if instruction.opcode is Opcode.MMA else dtypes.short_name(instruction.dtype)
