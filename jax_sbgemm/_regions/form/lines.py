"""How axes line up through the blocks of a loop or a branch.

Axes that line up from equation to equation, and from step to step, form a line. It is independent,
and can be a batch, unless elements meet along it somewhere in a block.
"""

import collections
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend import core

from jax_sbgemm._jaxprs.dataflow import rank
from jax_sbgemm._regions.form.axes import Operation

# An array's axis, an equation's label with the equation's place, or None for "elements meet".
Node = Hashable


class Inner(NamedTuple):
    """A block. It takes one argument for each operand of the equation that owns it."""

    jaxpr: core.Jaxpr
    operations: list[Operation]
    lines: Sequence[dict[Hashable, int]] = ()  # The owner's label for each of an equation's.


class Lines:
    def __init__(self, blocks: Sequence[Inner], same: Iterable[tuple[Any, Any]]) -> None:
        """`same` pairs arrays whose leading axes line up, such as a carry and its next value."""
        jaxprs: list[Any] = [each.jaxpr for each in blocks]
        same = [*same, *(x for it in jaxprs for x in zip(jaxprs[0].invars, it.invars, strict=True))]
        links = [x for nth, each in enumerate(blocks) for x in _links(nth, each)]
        links += (x for pair in same for x in zip(*map(_axes, pair), strict=False))
        arrays = [x for own in jaxprs for each in own.eqns for x in each.outvars]
        arrays += (x for each in jaxprs for x in (*each.invars, *each.outvars))
        labels = [
            [{(nth, at, x) for own in it.labels for x in own} for at, it in enumerate(x.operations)]
            for nth, x in enumerate(blocks)
        ]
        groups = [*map(_axes, arrays), *(x for own in labels for x in own)]
        self._line_of = line_of = _merged(_numbered(links, groups), groups, [x for x, _ in same])
        self.blocks = [
            each._replace(lines=[{x[2]: line_of[x] for x in own if x in line_of} for own in groups])
            for each, groups in zip(blocks, labels, strict=True)
        ]

    def of(self, atom: Any) -> list[int | None]:
        return [*map(self._line_of.get, _axes(atom))]


def _axes(atom: Any) -> list[Node]:
    """A literal differs from place to place, so it cannot have a batch."""
    return [(atom, axis) if isinstance(atom, core.Var) else None for axis in range(rank(atom))]


def _links(number: int, block: Inner) -> Iterator[tuple[Node, Node]]:
    for nth, operation in enumerate(block.operations):
        equation = block.jaxpr.eqns[nth]
        # A label that the results lack is summed over, but a loop's labels are all independent.
        results = operation.labels[0 if operation.body else len(equation.invars) :]
        kept = {x for each in results for x in each} - {None}
        for place, atom in enumerate([*equation.invars, *equation.outvars]):
            nodes = ((number, nth, x) if x in kept else None for x in operation.labels[place])
            if place not in operation.skipped:
                yield from zip(_axes(atom), nodes, strict=True)


def _numbered(links: Iterable[tuple[Node, Node]], groups: Sequence[Any]) -> dict[Node, int]:
    """Numbers the independent classes of linked axes. No class may occur twice in a group."""
    neighbours = collections.defaultdict(list, {None: []})
    for one, other in links:
        neighbours[one].append(other)
        neighbours[other].append(one)
    line_of: dict[Node, int] = {}
    for number, first in enumerate(neighbours):
        waiting = [first]
        while waiting:
            if (node := waiting.pop()) not in line_of:
                line_of[node] = number
                waiting += neighbours[node]
    crossings = (collections.Counter(line_of.get(x) for x in group) for group in groups)
    tied = {line_of[None], *(x for each in crossings for x, count in each.items() if count > 1)}
    return {node: line for node, line in line_of.items() if line not in tied}


def _merged(
    line_of: dict[Node, int], groups: Sequence[Any], arrays: Sequence[Any]
) -> dict[Node, int]:
    """Lines up the equal leading axes of arrays that never meet, so that one batch has them all."""
    crossed = collections.defaultdict[int, set[int]](set)
    for lines in {frozenset(line_of[x] for x in group if x in line_of) for group in groups}:
        for line in lines:
            crossed[line] |= lines
    merged: dict[int, int] = {}
    classes = collections.defaultdict[tuple[int, ...], list[int]](list)  # By the sizes up to them.
    for array in arrays:
        for axis, node in enumerate(_axes(array)):
            if node in line_of and (line := line_of[node]) not in merged:
                own = classes[array.aval.shape[: axis + 1]]
                merged[line] = next((x for x in own if line not in crossed[x]), line)
                crossed[merged[line]] |= crossed[line]
                own += [line] if merged[line] == line else []
    return {node: merged.get(line, line) for node, line in line_of.items()}
