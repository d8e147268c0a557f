"""Describes a region in the array IR: the arrays that it reads and writes, and its body."""

from collections.abc import Sequence
from typing import NamedTuple

from jax.extend import core

from jax_sbgemm._compat import platforms
from jax_sbgemm._ir import ArrayType
from jax_sbgemm._jaxprs import views
from jax_sbgemm._regions.form.accesses import Placed, access_of, in_final_place, in_place
from jax_sbgemm._regions.form.builder import Builder, with_sums_merged
from jax_sbgemm._regions.form.graph import Graph
from jax_sbgemm._regions.form.growth import Members
from jax_sbgemm._regions.form.member import Member
from jax_sbgemm._regions.form.tables import Tables, Touched, accesses_of, is_moved_along_batch
from jax_sbgemm._regions.ir import Access, Placement, Region

# Up to here, a GPU fetches an operand that several problems share. Beyond, wide copies pay.
_MOST_FETCHED_ELEMENTS = 32


class Description(NamedTuple):
    region: Region
    operands: list[core.Var]  # In the order of the region's own.
    results: list[core.Var]
    placements: tuple[Placement, ...]  # Of the inputs, the outputs and the sums.
    windows: list[views.Window]  # Of the inputs in their operands, and then of the outputs.
    extents: Sequence[int]  # Of the batch.


def describe(graph: Graph, members: Members, copies: Members, may_address: bool) -> Description:
    """Nothing outside reads what `copies` make in here.

    `may_address` lets it reach other problems' parts of an array, as it cannot on a shard.
    """
    everything = [x for _, x in sorted((with_sums_merged(graph, members) | copies).items())]
    made = {each for member in everything for each in member.results}
    needed = {
        each: member
        for member in everything
        for each in member.operands
        if isinstance(each[0], core.Var) and each not in made
    }
    outputs, sums, scatters = _results(graph, members)
    inputs = {x: _input(graph, member, x, may_address) for x, member in needed.items()}
    read = {x: it for x, it in inputs.items() if it}
    written = {x: (access_of(member, x), x[0]) for x, member in outputs.items()}
    if may_address:
        written = {x: in_final_place(graph, it[0], outputs[x], x) for x, it in written.items()}

    # Equal slices of one array are one input.
    firsts = {(*read[x], x[1]): x for x in reversed(read)}
    staged = {x: it for x, it in read.items() if firsts[*it, x[1]] == x}
    numbers = {x: nth for arrays in (staged, written) for nth, x in enumerate(arrays)}
    numbers |= {x: numbers[firsts[*it, x[1]]] for x, it in read.items()}
    touched = Touched()
    body = Builder(numbers, lambda block, member: Tables(graph, block, touched).gather(member))
    tables = Tables(graph, body, touched)
    for each, member in needed.items():
        if each not in read:
            body.values[each] = tables.read(member, each)
        elif not (access := read[each][0]).steps:
            body.values[each] = body.load(body.arrays[each], access.type)
    for member in everything:
        if member.is_scatter:
            tables.scatter(member, len(written) + scatters.index(member))
        else:
            body.add(member)
    for each, (access, _) in written.items():
        if not access.steps:
            body.append("store", [body.values[each]], array=body.arrays[each])
    for nth, each in enumerate(sums):
        body.append("store", [body.values[each]], array=nth, adds=True)

    fetched, targets = accesses_of(touched), [each.equation.invars[0] for each in scatters]
    updates = (
        Access(x.type_of(*x.operands[1]), total=targets[nth].aval.size, target=nth)
        for nth, x in enumerate(scatters)
    )
    region = Region(
        body.block((), ()),
        tuple(access for access, _ in staged.values()),
        (*(access for access, _ in written.values()), *updates),
        tuple(Access(member.type_of(*each)) for each, member in sums.items()),
        tuple(fetched.values()),
        tuple(Access(ArrayType((), x.aval.dtype), total=x.aval.size) for x in targets),
    )
    operands = [*(x for _, x in staged.values()), *fetched, *targets]
    results = [x for _, x in written.values()] + [x.equation.outvars[0] for x in scatters]
    placements = tuple(at for _, at in (*staged, *written, *sums))
    windows = [
        (it[0].is_sliced and views.window(graph.producer(x))) or views.whole(x)
        for (x, _), it in (staged | written).items()
    ]
    results += (each for each, _ in sums)
    return Description(region, operands, results, placements, windows, everything[0].extents)


def _results(
    graph: Graph, members: Members
) -> tuple[dict[Placed, Member], dict[Placed, Member], list[Member]]:
    """Returns the outputs and the sums, each with what makes it, and the scatters."""
    outputs, sums = dict[Placed, Member](), dict[Placed, Member]()
    for member in (each for each in members.values() if not each.is_scatter):
        for each in member.results:
            is_read = any(x not in members for x in graph.used_at[each[0]])
            if is_read or each[0] in member.operation.stacks:
                (sums if member.is_sum else outputs)[each] = member
    return outputs, sums, [each for each in members.values() if each.is_scatter]


def _input(
    graph: Graph, member: Member, array: Placed, may_address: bool
) -> tuple[Access, core.Var] | None:
    """Returns its access and the array that is read, or None if its elements are fetched."""
    access = access_of(member, array)
    if not may_address:
        return access, array[0]
    if not access.steps and not access.is_shared and is_moved_along_batch(graph, member, array):
        return None
    if access.strides and not access.steps and platforms.planned() != "cpu":
        is_repeated = access.total and access.size <= _MOST_FETCHED_ELEMENTS
        if is_repeated or not access.chunk:
            return None
    return in_place(graph, access, member, array)
