"""A flat jaxpr's def-use graph, with what each equation would be in a region."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import numpy as np
from jax.extend import core

from jax_sbgemm._jaxprs import faults, views
from jax_sbgemm._jaxprs.dataflow import Dataflow, count_bytes, variables
from jax_sbgemm._regions.form.axes import Operation
from jax_sbgemm._regions.form.control_flow import operation_of
from jax_sbgemm._regions.form.member import Member
from jax_sbgemm._regions.ir import Placement
from jax_sbgemm._regions.ops import is_heavy

# In elements. Forward derivatives multiply many such real constants, and a kernel folds those.
_LARGEST_CHEAP_FACTOR = 256


class Graph(Dataflow):
    def __init__(self, jaxpr: core.Jaxpr, operations: Sequence[Operation] = ()) -> None:
        """`operations` are those of its equations, if they are known already."""
        # All four are by an equation's `id`. The jaxpr keeps those alive.
        self.jaxpr, self._positions = jaxpr, dict[int, int]()
        self._operations: dict[int, Operation | None] = {
            id(each): operation for each, operation in zip(jaxpr.eqns, operations, strict=False)
        }
        self._constants, self._members = set[int](), dict[Hashable, Member]()
        super().__init__(jaxpr)
        with_effects = [id(each) for each in jaxpr.eqns if each.effects]
        self._earlier_effect = {after: before for before, after in itertools.pairwise(with_effects)}
        for nth, each in enumerate(jaxpr.eqns):
            producers = (id(self.producer(x)) for x in variables(each.invars))
            operation = self._constants.issuperset(producers) and self.operation(nth)
            if operation and _is_cheap(each, operation):
                self._constants.add(id(each))

    def splice(self, first: int, equations: Sequence[Any]) -> None:
        super().splice(first, equations)
        self._positions.update((id(each), nth) for nth, each in enumerate(equations, first))

    def merge(self, members: Collection[int], call: core.JaxprEqn) -> None:
        """Puts a call in the members' place. Gaps keep the equations around them in theirs.

        What came between the members goes before the call, unless it depends on one.
        """
        first, before, after, dependent = min(members), list[Any](), list[Any](), set(members)
        for nth in range(first, max(members) + 1):
            if not dependent.isdisjoint(self.predecessors(nth)):
                dependent.add(nth)
            if nth not in members:
                (after if nth in dependent else before).append(self.equations[nth])
        gap = call.replace(invars=[], outvars=[])  # It is dead code.
        self._operations |= {id(gap): None, id(call): None}
        read = [x for nth in members for x in variables(self.equations[nth].invars)]
        self.splice(first, [*[gap] * (len(members) - 1), *before, call, *after])
        # The moves that the call reads in place go too, lest another region store their operands.
        while read:
            at = self.defined_at.get(read.pop())
            if at is not None and not self.consumers_of(at) and not self.equations[at].effects:
                read += variables(self.equations[at].invars)
                self.splice(at, [gap])

    def position(self, equation: core.JaxprEqn) -> int | None:
        """Returns None once it is merged into a call."""
        nth = self._positions[id(equation)]
        return nth if self.equations[nth] is equation else None

    def operation(self, nth: int) -> Operation | None:
        equation = self.equations[nth]
        if id(equation) not in self._operations:
            self._operations[id(equation)] = None
            with faults.costing_a_region():
                self._operations[id(equation)] = operation_of(equation, self)
        return self._operations[id(equation)]

    @functools.cached_property
    def index_dtype(self) -> np.dtype:
        """It numbers the elements of any of its arrays, with room for the sum of two such."""
        arrays: Any = (*self.jaxpr.constvars, *self.jaxpr.invars, *self.defined_at)
        sizes = (x.aval.size for x in arrays if count_bytes(x))
        return np.dtype(np.int32 if max(sizes, default=0) < 1 << 30 else np.int64)

    def member(
        self, nth: int, batch: Sequence[Hashable], extents: Sequence[int], may_address: bool = False
    ) -> Member:
        """Many growths reach one equation, and share what is worked out about it."""
        equation, operation = self.equations[nth], self.operation(nth)
        assert operation
        if (key := (id(equation), may_address, *batch, *extents)) not in self._members:
            self._members[key] = Member.of(
                equation, operation, batch, extents, may_address=may_address
            )
        return self._members[key]

    def blocks(self, nth: int) -> list["Graph"]:
        """Returns the graphs within a loop or a branch that regions take."""
        operation = self.operation(nth)
        blocks = operation.body.blocks if operation and operation.body else ()
        return [Graph(each.jaxpr, each.operations) for each in blocks]

    def is_constant(self, nth: int) -> bool:
        """Says whether cheap operations make it from literals alone."""
        return id(self.equations[nth]) in self._constants

    def slice_behind(self, variable: core.Var) -> Any:
        """Returns the slice that makes it, unless storing its source would cost XLA more."""
        producer: Any = self.producer(variable)
        if not producer or not views.window(producer):
            return None
        source = producer.invars[0]
        if isinstance(source, core.Literal) or not self.operation(self.defined_at[variable]):
            return None
        origin = self.operation(self.defined_at[source]) if source in self.defined_at else None
        is_stored = not origin or is_heavy(origin.kind)
        read = sum(
            count_bytes(x) for each in self.consumers(source) if each for x in each.outvars[:1]
        )
        return producer if is_stored or 4 * read >= 3 * count_bytes(source) else None

    def sizes(self, nth: int) -> dict[Hashable, int]:
        """Returns the size of each label: the greatest common divisor of its axes' sizes."""
        equation, operation = self.equations[nth], self.operation(nth)
        assert operation
        sizes: dict[Hashable, int] = defaultdict(int)
        for place, atom in enumerate((*equation.invars, *equation.outvars)):
            if place not in operation.skipped:
                for label, size in zip(operation.labels[place], atom.aval.shape, strict=True):
                    sizes[label] = math.gcd(sizes[label], size)
        return sizes

    def predecessors(self, nth: int) -> list[int]:
        """Returns what must run before it. Effects keep their order."""
        earlier = self._earlier_effect.get(id(self.equations[nth]))
        return self.producers_of(nth) + ([] if earlier is None else [self._positions[earlier]])


def _is_cheap(equation: Any, operation: Operation) -> bool:
    if operation.kind == "product":
        avals = [each.aval for each in (*equation.invars, *equation.outvars)]
        return all(x.size <= _LARGEST_CHEAP_FACTOR and x.dtype.kind == "f" for x in avals)
    return not is_heavy(operation.kind)


def is_packed(aval: Any, placement: Placement, extents: Sequence[int]) -> bool:
    """Says whether an array has the whole batch, with whole problems one after another."""
    if None in placement:
        return False
    before = (math.prod(aval.shape[:axis]) for axis in placement)
    return all(x == math.prod(extents[:nth]) or extents[nth] == 1 for nth, x in enumerate(before))
