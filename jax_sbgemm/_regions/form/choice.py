"""Chooses the part of a growth that becomes a region: the largest that fits and pays."""

import math
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

from jax import lax
from jax.extend import core

from jax_sbgemm._compat import jaxprs
from jax_sbgemm._ir import Processor
from jax_sbgemm._jaxprs.baseline.least import boundary_bytes
from jax_sbgemm._kernels.calibration import USUAL_STEPS, overheads
from jax_sbgemm._regions import sharding
from jax_sbgemm._regions.form import alternative
from jax_sbgemm._regions.form.description import Description, describe
from jax_sbgemm._regions.form.graph import Graph
from jax_sbgemm._regions.form.growth import Growth, Members, work_of
from jax_sbgemm._regions.ops import count_terms, is_decomposition
from jax_sbgemm._regions.primitive import Storage, region_p
from jax_sbgemm._regions.targets import Plan, best_plan

# The estimates are rough, so only a clear speedup counts. A lone product has routes that are tuned
# for it and fold much around it, and a cut may run through what XLA would have fused. With no
# library call to replace, all of the speedup rests on how XLA fuses.
_LEAST_SPEEDUP, _SPEEDUP_OF_A_PRODUCT, _SPEEDUP_OF_A_PART, _SPEEDUP_OF_FUSED = 1.1, 1.3, 1.5, 2
# The model of XLA gives the work around a decomposition no price, but it has one.
_SLOWDOWN_OF_A_DECOMPOSITION = 1.2
_SPEEDUP_OF_A_JOIN = 1.03  # Of a loop's region with its neighbours, over the two apart.
# In equations. A longer step takes seconds to search, and would fall into dozens of regions.
_LONGEST_STEP_TO_CUT = 600


class Found(NamedTuple):
    plan: Plan
    problems: int
    members: Members
    description: Description
    saved_seconds: float
    ends: list[tuple[Any, str]]  # The equations next to it, and why each is not in it.


class Search(NamedTuple):
    processor: Processor
    is_split: bool  # Whether XLA will split the jaxpr over devices.
    broken: Container[str]  # The stubs that have failed. Their regions are passed over.
    in_loop: Callable[[core.Jaxpr], Sequence[Found]]  # Gives the regions of a loop's body.


def choose(graph: Graph, growth: Growth, search: Search) -> Found | None:
    chooser = _Chooser(graph, growth, search)
    is_loop = growth.stacks or graph.equations[growth.start].primitive is lax.while_p
    if is_loop:
        return chooser.loop_with_neighbours()
    found = chooser.largest_part()
    return found and chooser.or_a_nested_part(found)


def call_of(found: Found, source: Any, processor: Processor) -> core.JaxprEqn:
    """Returns the region's equation, in the context of `source`."""
    _, operands, results, placements, *_ = found.description
    params = {"plan": found.plan, "problems": found.problems, "processor": processor}
    params |= {
        "placements": placements,
        "avals": tuple(x.aval for x in results),
        "storage": Storage(),
    }
    return source.replace(primitive=region_p, invars=operands, outvars=results, params=params)


class _Chooser:
    def __init__(self, graph: Graph, growth: Growth, search: Search) -> None:
        self._graph, self._growth, self._search = graph, growth, search
        self._start, self._processor, self._problems = (
            growth.start,
            search.processor,
            math.prod(growth.extents),
        )
        self._launch = overheads(search.processor).launch
        self._descriptions: dict[tuple[int, ...], Description] = {}

    def largest_part(self) -> Found | None:
        # The time of fused work is less sure. So a part that pays without it comes first.
        for with_fused in False, True:
            members, speedup = self._growth.members(), _LEAST_SPEEDUP
            while self._start in members:
                calls = alternative.library_calls(self._graph, members)
                is_lone = [members[nth].operation.kind for nth in calls] == ["product"]
                least = _SPEEDUP_OF_A_PRODUCT if is_lone else 1 if calls else _SPEEDUP_OF_FUSED
                if found := self._paying(members, max(speedup, least), with_fused):
                    return self._or_its_first_part(found)
                if is_lone or not (calls or with_fused):
                    break
                members, speedup = self._growth.cut(members), _SPEEDUP_OF_A_PART
        return self._lone_decomposition()

    def or_a_nested_part(self, whole: Found) -> Found:
        """Work along an inner axis, such as a Jacobian's tangents, may be faster as problems.

        Such a region need not hold the start.
        """
        if self._search.is_split or not whole.plan.is_teamed:
            return whole
        best, members, processor = whole, whole.members, self._processor
        least = whole.plan.seconds(self._problems, processor) / _SPEEDUP_OF_A_PART
        for growth in self._growth.nested(members):
            if not (inner := choose(self._graph, growth, self._search)):
                continue
            # Only the work that the two have in common counts.
            common = {nth: each for nth, each in inner.members.items() if nth in members}
            seconds = inner.plan.seconds(inner.problems, processor)
            seconds *= work_of(common) / work_of(inner.members)
            if rest := {nth: each for nth, each in members.items() if nth not in common}:
                plan = self._plan(rest, least)
                seconds += plan.seconds(self._problems, processor) if plan else math.inf
            if seconds < least:
                best, least = inner, seconds
        return best

    def _lone_decomposition(self) -> Found | None:
        """It is taken at any price. Left to cuSOLVER, it would differ in sign from its copies."""
        member = self._growth.members().get(self._start)
        if not member or not is_decomposition(member.operation.kind):
            return None
        own = {self._start: member}
        return self._within(
            own, math.inf, alternative.least_seconds(self._graph, own, self._processor, False)
        )

    def loop_with_neighbours(self) -> Found | None:
        """They run once and it runs many times, so they join only if its steps lose nothing."""
        graph, processor, members = self._graph, self._processor, self._growth.members()
        if self._start not in members:
            return None
        loop, rest = graph.equations[self._start], dict(members)
        own = {self._start: rest.pop(self._start)}
        self._growth.leave_out(rest)
        tries = (self._paying(own, _LEAST_SPEEDUP, with_fused) for with_fused in (False, True))
        if not (alone := next(filter(None, tries), None)):
            return None
        if alone.plan.is_long:
            return alone if alone.saved_seconds > self._saved_in_steps(loop) else None
        if not rest:
            return alone
        moved = self._described(rest).region.moved_bytes(self._problems)
        apart = self._launch + (moved - boundary_bytes(graph, members)) / processor.bandwidth
        apart += (seconds := alone.plan.seconds(self._problems, processor))
        if seconds * _SPEEDUP_OF_A_JOIN > apart:
            return alone
        return (
            self._within(members, apart / _SPEEDUP_OF_A_JOIN, apart + alone.saved_seconds) or alone
        )

    def _saved_in_steps(self, loop: Any) -> float:
        """Returns what regions within its steps would save, in place of one for the loop."""
        if len(self._graph.blocks(self._start)[-1].positions) > _LONGEST_STEP_TO_CUT:
            return 0
        step = sum(each.saved_seconds for each in self._search.in_loop(jaxprs.body(loop).jaxpr))
        return loop.params.get("length", USUAL_STEPS) * step

    def _or_its_first_part(self, whole: Found) -> Found:
        """Tries to cut long code in two: by the number of equations, and then by their work."""
        for by_work in (False, True) if whole.plan.is_long else ():
            first = self._growth.cut(whole.members, by_work)
            rest = {nth: each for nth, each in whole.members.items() if nth not in first}
            is_cut = self._start in first and alternative.library_calls(self._graph, rest)
            if is_cut and (part := self._paying(first, _SPEEDUP_OF_A_PART, with_fused=True)):
                left = whole.plan.seconds(self._problems, self._processor) / _LEAST_SPEEDUP
                left -= part.plan.seconds(self._problems, self._processor)
                if self._plan(rest, left) or self._seconds_if_wider(rest, part.plan) < left:
                    return part
        return whole

    def _seconds_if_wider(self, members: Members, like: Plan) -> float:
        """What fits no kernel with this batch may with more axes, at the rate of a like kernel."""
        region, terms = self._described(members).region, count_terms(like.region.body)
        if not terms or best_plan(region, self._processor, self._problems):
            return math.inf
        return like.seconds(
            math.ceil(self._problems * count_terms(region.body) / terms), self._processor
        )

    def _paying(self, members: Members, speedup: float, with_fused: bool) -> Found | None:
        apart = alternative.least_seconds(self._graph, members, self._processor, with_fused)
        apart -= boundary_bytes(self._graph, members) / self._processor.bandwidth
        # Left out, a decomposition would not be XLA's but a kernel of its own.
        alone = 0.0
        for nth in (x for x in members if is_decomposition(members[x].operation.kind)):
            if plan := self._plan({nth: members[nth]}, math.inf):
                alone += plan.seconds(self._problems, self._processor)
                apart -= alternative.least_seconds(self._graph, [nth], self._processor, False)
        seconds = max(apart, 0) / speedup + alone * _SLOWDOWN_OF_A_DECOMPOSITION
        return self._within(members, seconds, apart + alone)

    def _within(self, members: Members, seconds: float, apart: float) -> Found | None:
        """Returns their region if it takes under `seconds`. Without it they take `apart`."""
        if seconds <= self._launch:
            return None
        description = self._described(members)
        if self._search.is_split and not _splits(description, self._processor):
            return None
        if not (plan := self._plan(members, seconds)):
            return None
        saved = apart - plan.seconds(self._problems, self._processor)
        return Found(plan, self._problems, members, description, saved, self._growth.ends(members))

    def _plan(self, members: Members, seconds: float) -> Plan | None:
        region, processor = self._described(members).region, self._processor
        # Planning takes long, so first see whether a kernel at the floor would do.
        if region.moved_bytes(self._problems) / processor.bandwidth + self._launch >= seconds:
            return None
        plan = best_plan(region, processor, self._problems)
        return plan if plan and plan.seconds(self._problems, processor) < seconds else None

    def _described(self, members: Members) -> Description:
        if (key := tuple(members)) not in self._descriptions:
            copies, may_address = self._growth.copies(members), not self._search.is_split
            self._descriptions[key] = describe(self._graph, members, copies, may_address)
        return self._descriptions[key]


def _splits(description: Description, processor: Processor) -> bool:
    """A kernel with strides knows the batch's size, which a shard does not have.

    An axis that is longer than the batch may not split where the batch does.
    """
    region, operands, results, placements, *_ = description
    accesses = zip(region.inputs + region.outputs, placements, strict=False)
    is_plain = all(
        not access.strides
        and all(access.type.shape[x - bool(access.steps)] == 1 for x in at if x is not None)
        for access, at in accesses
    )
    return is_plain and sharding.takes([x.aval for x in operands + results], placements, processor)
