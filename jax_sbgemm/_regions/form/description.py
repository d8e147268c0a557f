"""Describes a region in the array IR: the arrays that it reads and writes, and its body."""

from typing import NamedTuple

from jax.extend import core

from jax_sbgemm._regions.form.accesses import Placed, access_of, in_final_place, in_place
from jax_sbgemm._regions.form.builder import Builder, with_sums_merged
from jax_sbgemm._regions.form.graph import Graph, Member
from jax_sbgemm._regions.form.growth import Members
from jax_sbgemm._regions.ir import Access, Placement, Region


class Description(NamedTuple):
    region: Region
    operands: list[core.Var]
    results: list[core.Var]  # The outputs, and then the sums.
    placements: tuple[Placement, ...]  # Of the operands, and then of the results.


def describe(graph: Graph, members: Members, copies: Members, may_slice: bool) -> Description:
    """Nothing outside reads what `copies` make in here.

    `may_slice` lets it reach a slice along the batch, or a transposed stack, in place.
    """
    everything = [x for _, x in sorted((with_sums_merged(graph, members) | copies).items())]
    made = {each for member in everything for each in member.results}
    inputs = {
        each: member
        for member in everything
        for each in member.operands
        if isinstance(each[0], core.Var) and each not in made
    }
    outputs, sums = dict[Placed, Member](), dict[Placed, Member]()
    for member in members.values():
        for each in member.results:
            is_read = any(x not in members for x in graph.used_at[each[0]])
            if is_read or each[0] in member.operation.stacks:
                (sums if member.is_sum else outputs)[each] = member
    written = [(access_of(member, each), each[0]) for each, member in outputs.items()]
    read = [(access_of(member, each), each[0]) for each, member in inputs.items()]
    if may_slice:
        # A kernel counts its problems in an array that has a row for each.
        is_counted = any(not access.total for access, _ in written)
        read = [
            in_place(graph, access, it, x) if is_counted or access.steps else (access, x[0])
            for (access, _), (x, it) in zip(read, inputs.items(), strict=True)
        ]
        pairs = zip(written, outputs.items(), strict=True)
        written = [in_final_place(graph, access, it, x) for (access, _), (x, it) in pairs]

    body = Builder({x: nth for arrays in (inputs, outputs) for nth, x in enumerate(arrays)})
    for each, (access, _) in zip(inputs, read, strict=True):
        if not access.steps:
            body.values[each] = body.load(body.arrays[each], access.type)
    for member in everything:
        body.add(member)
    for each, (access, _) in zip(outputs, written, strict=True):
        if not access.steps:
            body.append("store", [body.values[each]], array=body.arrays[each])
    for nth, each in enumerate(sums):
        body.append("store", [body.values[each]], array=nth, adds=True)
    totals = tuple(Access(member.type_of(*each)) for each, member in sums.items())
    accesses = (tuple(access for access, _ in each) for each in (read, written))
    region = Region(body.block((), ()), next(accesses), next(accesses), totals)
    placements = tuple(at for _, at in (*inputs, *outputs, *sums))
    results = [*(x for _, x in written), *(x for x, _ in sums)]
    return Description(region, [x for _, x in read], results, placements)
