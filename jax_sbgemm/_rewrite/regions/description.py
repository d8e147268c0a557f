"""Describes a region's equations as the steps of one problem."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend import core

from jax_sbgemm._ir import ArrayType
from jax_sbgemm._ir.region import Digit, Placement, Port, Region, Step, Strides
from jax_sbgemm._rewrite.regions.graph import Graph, Member, is_packed, problem_shape
from jax_sbgemm._rewrite.regions.growth import Members


class Description(NamedTuple):
    region: Region
    operands: list[core.Var]
    results: list[core.Var]  # The outputs, and then the sums.
    placements: tuple[Placement, ...]  # Of the operands, and then of the results.


def describe(graph: Graph, members: Members, copies: Members, batch: Sequence[int]) -> Description:
    """`batch` has each batch axis's extent. Nothing outside reads what `copies` make in here."""
    everything = [
        member for _, member in sorted((_with_sums_merged(graph, members) | copies).items())
    ]
    made = {each for member in everything for each in member.results}
    read = (each for member in everything for each in member.operands)
    inputs = [*dict.fromkeys(x for x in read if isinstance(x[0], core.Var) and x not in made)]
    values = {each: number for number, each in enumerate(inputs)}
    first_results: dict[Step, int] = {}
    count = len(inputs)

    def add(step: Step) -> int:
        """A step that is there already is not added again."""
        nonlocal count
        if step not in first_results:
            first_results[step] = count
            count += len(step.results)
        return first_results[step]

    def constant(array: np.ndarray) -> int:
        result = ArrayType(array.shape, array.dtype)
        return add(Step("constant", (), (result,), (("content", array.tobytes()),)))

    for member in everything:
        operands = [
            values[x, at]
            if isinstance(x, core.Var)
            else constant(np.asarray(x.val).astype(x.aval.dtype))
            for x, at in member.operands
        ]
        operands += map(constant, member.operation.constants)
        name, params = member.operation.name, tuple(member.operation.params.items())
        first = add(Step(name, tuple(operands), tuple(_type(*x) for x in member.results), params))
        values |= {each: number for number, each in enumerate(member.results, first)}

    outputs, sums = list[Any](), list[Any]()
    for member in members.values():
        for each in member.results:
            if not members.keys() >= set(graph.readers[each[0]]):
                (sums if member.is_sum else outputs).append(each)
    region = Region(
        inputs=tuple(_port(values[x, at], x, at, batch) for x, at in inputs),
        steps=tuple(first_results),
        outputs=tuple(_port(values[x, at], x, at, batch) for x, at in outputs),
        sums=tuple(Port(values[each], _type(*each)) for each in sums),
    )
    placements = tuple(at for _, at in inputs + outputs + sums)
    return Description(region, [x for x, _ in inputs], [x for x, _ in outputs + sums], placements)


def _with_sums_merged(graph: Graph, members: Members) -> Members:
    """A product that is only summed takes in that sum, so that its terms are not stored."""
    merged = dict(members)
    for nth, total in members.items():
        makers = graph.makers_of(nth)
        if total.operation.name != "reduce_sum" or not makers or makers[0] not in members:
            continue
        product = members[makers[0]]
        is_bare = product.operation.name == "product" and len(product.operands) == 2
        if is_bare and graph.readers_of(makers[0]) == [nth]:
            labels, axes = product.operation.params["kept"], total.operation.params["axes"]
            kept = "".join(x for axis, x in enumerate(labels) if axis not in axes)
            params = product.operation.params | {"kept": kept}
            merged[nth] = Member(
                product.equation.replace(outvars=total.equation.outvars),
                product.operation._replace(params=params),
                product.placements | {2: total.placements[1]},
            )
            del merged[makers[0]]
    return merged


def _type(variable: Any, placement: Placement) -> ArrayType:
    return ArrayType(problem_shape(variable, placement), variable.aval.dtype)


def _port(value: int, variable: Any, placement: Placement, batch: Sequence[int]) -> Port:
    own, shape = _type(variable, placement), variable.aval.shape
    port = Port(value, own, total=math.prod(shape) * (None in placement))
    if is_packed(variable, placement) or all(axis is None for axis in placement):
        return port

    def digits(extents: Sequence[int], axes: Sequence[int | None]) -> tuple[Digit, ...]:
        return tuple(
            Digit(math.prod(extents[nth + 1 :]), extents[nth], math.prod(shape[axis + 1 :]))
            for nth, axis in enumerate(axes)
            if axis is not None and extents[nth] > 1
        )

    return port._replace(
        strides=Strides(digits(batch, placement), digits(own.shape, range(len(shape))))
    )
