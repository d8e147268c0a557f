"""Translates equations into the blocks of the array IR."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend import core

from jax_sbgemm._ir import ArrayType
from jax_sbgemm._regions.branches import with_branches
from jax_sbgemm._regions.form.accesses import Placed
from jax_sbgemm._regions.form.graph import Graph, Member
from jax_sbgemm._regions.form.growth import Members
from jax_sbgemm._regions.ir import Block, Op, Placement, Var


class Builder:
    """Builds one block. `arrays` has the number of each input, and of each output."""

    def __init__(self, arrays: dict[Placed, int]) -> None:
        self.arrays, self.values = arrays, dict[Placed, Var]()
        self._numbers, self._ops = itertools.count(), dict[tuple, Op]()

    def block(self, arguments: Sequence[Var], results: Sequence[Var]) -> Block:
        return with_branches(Block((*arguments,), (*self._ops.values(),), (*results,)))

    def variable(self, array: ArrayType) -> Var:
        return Var(next(self._numbers), array)

    def append(
        self,
        kind: str,
        operands: Sequence[Var],
        types: Sequence[ArrayType] = (),
        blocks: tuple[Block, ...] = (),
        /,
        **attributes: Any,
    ) -> tuple[Var, ...]:
        """Returns the op's results. An op that is there already is not added again."""
        key = kind, (*operands,), (*types,), (*attributes.items(),), blocks
        if key not in self._ops:
            self._ops[key] = Op(kind, key[1], (*map(self.variable, types),), key[3], blocks)
        return self._ops[key].results

    def load(self, array: int, result: ArrayType, *step: Var) -> Var:
        return self.append("load", step, [result], array=array)[0]

    def add(self, member: Member) -> None:
        operation, stacks = member.operation, member.operation.stacks
        taken = (x for x in member.operands if isinstance(x[0], core.Literal) or x[0] not in stacks)
        operands = [
            *itertools.starmap(self.value_of, taken),
            *map(self._constant, operation.constants),
        ]
        results = [each for each in member.results if each[0] not in stacks]
        types = [member.type_of(*each) for each in results]
        blocks = (_loop_body(member, self.arrays),) if operation.body else ()
        made = self.append(operation.kind, operands, types, blocks, **operation.params)
        self.values.update(zip(results, made, strict=True))

    def value_of(self, atom: Any, placement: Placement) -> Var:
        if isinstance(atom, core.Var):
            return self.values[atom, placement]
        return self._constant(np.asarray(atom.val).astype(atom.aval.dtype))

    def _constant(self, array: np.ndarray) -> Var:
        result = ArrayType(array.shape, array.dtype)
        return self.append("constant", (), [result], content=array.tobytes())[0]


def _loop_body(scan: Member, arrays: dict[Placed, int]) -> Block:
    """Translates a scan's body. It loads and stores the slices of its stacks."""
    body, builder = scan.operation.body, Builder(arrays)
    arguments = [step := builder.variable(ArrayType((), np.dtype(np.int32)))]
    taken = (x for nth, x in enumerate(body.jaxpr.invars) if nth not in body.skipped)
    for variable, outer in zip(taken, scan.operands, strict=True):
        if isinstance(outer[0], core.Var) and outer[0] in body.stacks:
            value = builder.load(arrays[outer], scan.type_of(*outer), step)
        else:
            arguments.append(value := builder.variable(scan.type_of(*outer)))
        builder.values[variable, scan.on_chip(*outer)[1]] = value
    for nth in sorted(body.counters):
        counter = body.jaxpr.invars[nth]
        (value,) = builder.append(
            "convert_element_type", [step], [ArrayType((), counter.aval.dtype)]
        )
        builder.values[counter, scan.placements[nth]] = value
    for member in with_sums_merged(Graph(body.jaxpr), dict(enumerate(scan.inner))).values():
        builder.add(member)
    carry = []
    for atom, outer in zip(body.jaxpr.outvars, scan.results, strict=True):
        value = builder.value_of(atom, scan.on_chip(*outer)[1])
        if outer[0] in body.stacks:
            builder.append("store", [value, step], array=arrays[outer])
        else:
            carry.append(value)
    return builder.block(arguments, carry)


def with_sums_merged(graph: Graph, members: Members) -> Members:
    """Merges a sum into the product that only it reads, so that the terms are not stored."""
    merged = dict(members)
    for nth, total in members.items():
        producers = graph.producers_of(nth)
        if total.operation.kind != "reduce_sum" or not producers or producers[0] not in members:
            continue
        product = members[producers[0]]
        is_bare = product.operation.kind == "product" and len(product.operands) == 2
        if is_bare and graph.consumers_of(producers[0]) == [nth]:
            labels, axes = product.operation.params["kept"], total.operation.params["axes"]
            kept = "".join(x for axis, x in enumerate(labels) if axis not in axes)
            params = product.operation.params | {"kept": kept}
            merged[nth] = Member(
                product.equation.replace(outvars=total.equation.outvars),
                product.operation._replace(params=params),
                product.batch,
                product.extents,
                product.placements | {2: total.placements[1]},
            )
            del merged[producers[0]]
    return merged
