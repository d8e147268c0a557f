"""Grows from one equation to all that may legally run in one kernel with it."""

import bisect
import collections
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

from jax.extend import core

from jax_sbgemm._ir import dtypes
from jax_sbgemm._jaxprs import views
from jax_sbgemm._jaxprs.baseline.kernels import ends_kernel, is_reduction
from jax_sbgemm._jaxprs.dataflow import count_bytes, variables
from jax_sbgemm._regions.form.graph import Graph, is_packed
from jax_sbgemm._regions.form.member import Member
from jax_sbgemm._regions.ir import Placement
from jax_sbgemm._regions.ops import is_heavy, is_view

Members = dict[int, Member]

_NO_AXIS = object()  # A label that no axis has.
_SHORTEST_REACH = 256
_SHORTEST_INNER_AXIS, _MOST_INNER_AXES = 6, 2
_MOST_HEAVY = 128  # With more products, solves and reductions, a region would be cut anyway.


class Growth:
    """`batch` has the start's label for each batch axis.

    It looks only `reach` positions from the start, but for the cheap producers of what it finds.
    """

    @classmethod
    def of(
        cls, graph: Graph, start: int, batch: Sequence[Hashable], may_address: bool = False
    ) -> "Growth":
        """Looks further while the members get far, so that its time is in proportion to them."""
        for reach in (_SHORTEST_REACH << doublings for doublings in itertools.count()):
            growth = cls(graph, start, batch, reach, may_address)
            members = growth.members()
            is_far = any(2 * abs(nth - start) > reach for nth in members)
            heavy = (
                is_heavy(x.operation.kind) or is_reduction(x.equation) for x in members.values()
            )
            is_full = sum(heavy) > _MOST_HEAVY
            if is_full or not (is_far and growth._is_clipped):
                break
        return growth

    def nested(self, members: Members) -> Iterator["Growth"]:
        """Yields the growths that take the longest axes of its largest product into the batch."""
        heavy = [x for x in members if is_heavy((it := members[x].operation).kind) and not it.body]
        nth = max(heavy, key=lambda x: max(map(math.prod, members[x].shapes)), default=None)
        if nth is None or members[nth].is_sum:
            return
        member = members[nth]
        sizes = zip(member.operation.labels[-1], member.shapes[-1], strict=True)
        axes = [*sorted(sizes, key=lambda each: -each[1]), (None, 1)]
        for count in range(1, min(len(axes), _MOST_INNER_AXES + 1)):
            labels, size = [label for label, _ in axes[:count]], axes[count - 1][1]
            is_new = None not in labels and not {*labels} & {*member.batch}
            if (
                is_new
                and size >= max(_SHORTEST_INNER_AXIS, 2 * axes[count][1])
                and axes[count][1] > 1
            ):
                batch = [*member.batch, *(x for x in member.operation.labels[-1] if x in labels)]
                if math.prod(map(self._graph.sizes(nth).__getitem__, batch)) < 1 << 31:
                    yield Growth.of(self._graph, nth, batch, self._may_address)

    def __init__(
        self, graph: Graph, start: int, batch: Sequence[Hashable], reach: int, may_address: bool
    ) -> None:
        self._reach, self._is_clipped, self._may_address = reach, False, may_address
        self._graph, self.start, self._rank = graph, start, len(batch)
        self._reached: Members = {}
        self._views: Members = {}  # Of arrays made outside. They stay there too, as they are free.
        self.obstacles: dict[int, str] = {}
        operation = graph.operation(start)
        assert operation
        self.stacks = operation.stacks
        sizes = graph.sizes(start)
        self.extents = [sizes.get(label, 1) for label in batch]
        self._flood(batch)

    def members(self) -> Members:
        """Returns the most equations that can run as one, in order, less views and constants."""
        members = {x: self._reached[x] for x in sorted(self._reached) if x not in self._views}
        if self.start not in members:
            return {}
        levels = self._levels(members)
        kept = {nth for nth in members if levels[nth] == levels[self.start]}
        for nth in reversed(members):
            consumers = self._graph.consumers_of(nth)
            if kept.issuperset(consumers) and not any(
                self._parts(members, nth, x) for x in consumers
            ):
                kept.add(nth)
        reason = "it is also reached through something outside"
        self.obstacles |= dict.fromkeys(members.keys() - kept, reason)
        return self._trimmed({nth: members[nth] for nth in members if nth in kept})

    def cut(self, members: Members, by_work: bool = False) -> Members:
        weights = [_work(each) if by_work else 1 for each in members.values()]
        part = self._trimmed(
            self._without_strays(_first_part(self._graph, members, self.start, weights))
        )
        self.leave_out(members.keys() - part)
        return part

    def leave_out(self, positions: Iterable[int]) -> None:
        self.obstacles |= dict.fromkeys(positions, "more would not fit, or not pay")

    def ends(self, members: Members) -> list[tuple[Any, str]]:
        """Returns the equations next to them, and why each is not among them."""
        graph = self._graph
        beside = {
            x for nth in members for x in (*graph.producers_of(nth), *graph.consumers_of(nth))
        }
        stopped = sorted(x for x in beside if x not in members and x in self.obstacles)
        return [(graph.equations[nth], self.obstacles[nth]) for nth in stopped]

    def _without_strays(self, members: Members) -> Members:
        """Drops the elementwise work that was joined to the rest only by what has been cut off."""
        graph, kept = self._graph, set[int]()
        waiting = [x for x in members if x == self.start or ends_kernel(members[x].equation)]
        while waiting:
            if (nth := waiting.pop()) in members and nth not in kept:
                kept.add(nth)
                waiting += graph.producers_of(nth) + graph.consumers_of(nth)
        return {nth: each for nth, each in members.items() if nth in kept}

    def _trimmed(self, members: Members) -> Members:
        """Drops trailing shape operations that would enlarge the output, or scatter it.

        A trailing conversion of bools goes too: XLA has to see it, to treat the result as a mask.
        """
        graph, members = self._graph, dict(members)
        for nth, member in reversed([*members.items()]):
            name, operands = member.operation.kind, member.equation.invars
            is_mask = name == "convert_element_type" and operands[0].aval.dtype == bool
            is_move = is_mask or is_view(name) or name in ("pad", "tile")
            if is_move and members.keys().isdisjoint(graph.consumers_of(nth)):
                (source, before), (result, after) = member.operands[0], member.results[0]
                is_written = self._is_written(members, source)
                scatters = is_packed(source.aval, before, self.extents) and not is_packed(
                    result.aval, after, self.extents
                )
                if is_written or scatters or count_bytes(result) > count_bytes(source):
                    del members[nth]
        return members

    def _is_written(self, members: Members, atom: Any) -> bool:
        """Says whether it leaves the region, or an array of which it is a view."""
        for _ in range(views.MOST_IN_A_ROW):
            if not isinstance(atom, core.Var):
                break
            if any(x not in members for x in self._graph.used_at[atom]):
                return True
            maker = members.get(self._graph.defined_at.get(atom, -1))
            atom = maker.equation.invars[0] if maker and is_view(maker.operation.kind) else None
        return False

    def copies(self, members: Members) -> Members:
        """Returns the views and the constants that the members need copies of."""
        defined_at, copies, waiting = self._graph.defined_at, Members(), [*members.values()]
        while waiting:
            for atom, placement in waiting.pop().operands:
                nth = defined_at.get(atom) if isinstance(atom, core.Var) else None
                if nth is None or nth in members or nth in copies:
                    continue
                if copy := self._copy_of(nth, atom, placement):
                    copies[nth] = copy
                    waiting.append(copy)
        return copies

    def _copy_of(self, nth: int, result: core.Var, placement: Placement) -> Member | None:
        if nth in self._views:
            return self._views[nth] if self._is_read_well(self._views[nth]) else None
        if nth in self._reached or not (operation := self._graph.operation(nth)):
            return None
        is_free = operation.kind in (*views.WHOLE, "conj")
        equation = self._graph.equations[nth]
        if self._has_stack(equation) or not (is_free or self._graph.is_constant(nth)):
            return None
        labels = operation.labels[len(equation.invars) + equation.outvars.index(result)]
        batch = [_NO_AXIS if axis is None else labels[axis] for axis in placement]
        if None in batch or (None not in placement and self._rank):
            return None
        member = self._graph.member(nth, batch, self.extents)
        return member if member.is_divided and member.is_small and not _has_table(member) else None

    def _has_stack(self, equation: Any) -> bool:
        """A kernel never has the whole of a stack, so it neither makes one nor derives from one."""
        atoms = variables([*equation.invars, *equation.outvars])
        return bool(self.stacks) and not self.stacks.isdisjoint(atoms)

    def _is_read_well(self, view: Member) -> bool:
        """A region loads whole problems, so it leaves a slice of a small part of them to XLA."""
        if view.operation.kind != "slice":
            return True
        source, placement = view.operands[0]
        consumers = (self._reached.get(nth) for nth in self._graph.used_at[source])
        read = sum(count_bytes(each.results[0][0]) for each in consumers if each)
        return is_packed(source.aval, placement, self.extents) and 2 * read >= count_bytes(source)

    def _flood(self, batch: Sequence[Hashable]) -> None:
        """Reaches all that is joined to the start by arrays with the whole batch."""
        graph, waiting = self._graph, collections.deque([(self.start, batch)])
        followed = set[tuple[core.Var, Any]]()
        while waiting:
            nth, batch = waiting.popleft()
            if nth in self._reached or not (member := self._admitted(nth, batch)):
                continue
            self._reached[nth] = member
            for atom, placement in member.operands + member.results:
                is_batched = isinstance(atom, core.Var) and None not in placement
                if is_batched and atom not in self.stacks and (atom, placement) not in followed:
                    followed.add((atom, placement))
                    waiting += self._neighbours(atom, placement)
        for nth, member in sorted(self._reached.items()):
            inside = any(
                x in self._reached and x not in self._views for x in graph.producers_of(nth)
            )
            is_outer_view = is_view(member.operation.kind) and not inside
            is_constant = graph.is_constant(nth) and not (member.lacks_batch or member.is_sum)
            if is_outer_view or is_constant:
                self._views[nth] = member

    def _neighbours(
        self, variable: core.Var, placement: Any
    ) -> Iterator[tuple[int, Sequence[Hashable]]]:
        """Yields an array's producer and consumers, each with its own labels for the batch."""
        graph = self._graph
        producer = graph.defined_at.get(variable, -1)
        for nth in (producer, *graph.used_at[variable]):
            if not 0 <= nth < len(graph.equations) or nth in self._reached:
                continue
            if not (operation := graph.operation(nth)):
                self.obstacles[nth] = "regions do not take it"
                continue
            if abs(nth - self.start) > self._reach and (
                nth != producer or is_heavy(operation.kind)
            ):
                self._is_clipped = True
                continue
            arrays = (*graph.equations[nth].invars, *graph.equations[nth].outvars)
            labels = next(x for x, y in zip(operation.labels, arrays, strict=True) if y is variable)
            yield nth, [labels[axis] for axis in placement]

    def _admitted(self, nth: int, batch: Sequence[Hashable]) -> Member | None:
        member = self._graph.member(nth, batch, self.extents, self._may_address)
        can_sum = not dtypes.is_half(member.equation.outvars[0].aval.dtype)
        lacks_a_part = any(0 < at.count(None) < self._rank for _, at in member.results)
        loses_batch = lacks_a_part or (member.lacks_batch and not (member.is_sum and can_sum))
        if None in batch or (loses_batch and not member.is_scatter) or not member.is_divided:
            self.obstacles[nth] = "it mixes problems"
        elif member.operation.stacks and nth != self.start:
            self.obstacles[nth] = "it is a loop over stacked arrays"
        elif nth != self.start and self._has_stack(member.equation):
            self.obstacles[nth] = "it needs all of an array that the loop stacks"
        elif _has_table(member):
            self.obstacles[nth] = "regions do not take it"
        elif not member.is_small:
            self.obstacles[nth] = "its arrays are too large"
        elif not self._agrees(nth, member):
            self.obstacles[nth] = "it takes other axes for the batch"
        else:
            return member
        return None

    def _agrees(self, nth: int, member: Member) -> bool:
        """Says whether its neighbours have the batch on the same axes. Sums are read outside."""
        graph, reached = self._graph, self._reached
        producers = [(reached[x], member) for x in graph.producers_of(nth) if x in reached]
        consumers = [(member, reached[x]) for x in graph.consumers_of(nth) if x in reached]
        return all(
            made == read or producer.is_sum
            for producer, consumer in producers + consumers
            for result, made in producer.results
            for operand, read in consumer.operands
            if operand is result
        )

    def _levels(self, members: Members) -> dict[int, int]:
        """Counts how often a path to each equation leaves the members. One level has no cycle."""
        levels: dict[int, int] = {}
        for nth in range(min(members), max(members) + 1):
            levels[nth] = max(
                (
                    levels[x] + (x in members and self._parts(members, x, nth))
                    for x in self._graph.predecessors(nth)
                    if x in levels
                ),
                default=0,
            )
        return levels

    def _parts(self, members: Members, producer: int, consumer: int) -> bool:
        """Says whether a member's result has to pass through global memory, to reach the other."""
        if consumer not in members or members[producer].is_sum:
            return True
        return not {*members[consumer].tables.values()}.isdisjoint(
            members[producer].equation.outvars
        )


def _has_table(member: Member) -> bool:
    """A constant that differs from problem to problem is read from memory."""
    return any(isinstance(x, core.Literal) and {*at} - {None} for x, at in member.operands)


def work_of(members: Members) -> int:
    return sum(map(_work, members.values())) or 1


def _work(member: Member) -> int:
    """Counts one problem's arithmetic, as if a heavy op's arrays were square matrices."""
    size = max(map(math.prod, member.shapes))
    kind = member.operation.kind
    return int(size**1.5) if is_heavy(kind) else 0 if is_view(kind) else size


def _first_part(graph: Graph, members: Members, start: int, weights: Sequence[int]) -> Members:
    """Returns the first third to three quarters of the weight, cut where least data crosses."""
    order, crossing, bytes_after = list(members), 0, {}
    freed: dict[int, int] = collections.defaultdict(int)
    for count, nth in enumerate(order, 1):
        for variable in variables(members[nth].equation.outvars):
            if consumers := [each for each in graph.used_at[variable] if each in members]:
                crossing += count_bytes(variable)
                freed[consumers[-1]] += count_bytes(variable)
        bytes_after[count] = crossing = crossing - freed[nth]
    totals = [*itertools.accumulate(weights)]
    fewest = max(order.index(start) + 1, bisect.bisect(totals, totals[-1] / 3))
    counts = range(max(bisect.bisect(totals, totals[-1] * 3 / 4), fewest), fewest - 1, -1)
    count = min(counts, key=bytes_after.__getitem__)
    if count == len(order):
        return {nth: members[nth] for nth in order[(len(order) + 1) // 2 :]}
    return {nth: members[nth] for nth in order[:count]}
