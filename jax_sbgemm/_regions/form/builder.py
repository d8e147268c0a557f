"""Translates equations into the blocks of the array IR."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend import core

from jax_sbgemm._ir import ArrayType
from jax_sbgemm._jaxprs.dataflow import Dataflow
from jax_sbgemm._regions import constants
from jax_sbgemm._regions.branches import with_branches
from jax_sbgemm._regions.form.accesses import Placed
from jax_sbgemm._regions.form.growth import Members
from jax_sbgemm._regions.form.lines import Inner
from jax_sbgemm._regions.form.member import Member
from jax_sbgemm._regions.ir import Block, Op, Placement, Var
from jax_sbgemm._regions.lower.indexing import SCATTERS
from jax_sbgemm._regions.ops import is_view


class Builder:
    """Builds one block. `arrays` has the number of each input, and of each output."""

    def __init__(
        self, arrays: dict[Placed, int], gather: Callable[["Builder", Member], Var] | None = None
    ) -> None:
        """`gather` adds the ops of a gather or a slice from a table."""
        self.arrays, self.values, self._gather = arrays, dict[Placed, Var](), gather
        self._numbers, self._ops = itertools.count(), dict[tuple, Op]()
        # Within a while loop: the flags that are known to be set for a problem that takes the step.
        self._set_flags: set[Var] | None = None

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
        if member.tables and not operation.body and self._gather:
            self.values[member.results[0]] = self._gather(self, member)
            return
        taken = (x for x in member.operands if isinstance(x[0], core.Literal) or x[0] not in stacks)
        operands = [
            *itertools.starmap(self.value_of, taken),
            *map(self.constant, operation.constants),
        ]
        is_indexed = operation.kind in ("gather", *SCATTERS)
        if (
            is_indexed
            and (known := constants.value_of(operands[1], self._ops.values())) is not None
        ):
            operands[1] = self.constant(known)
        results = [each for each in member.results if each[0] not in stacks]
        types = [member.type_of(*each) for each in results]
        if len(results) == 1 and (same := self._forwarded(operation.kind, operands, types[0])):
            self.values[results[0]] = same
            return
        blocks = self._blocks(member) if operation.body else ()
        made = self.append(operation.kind, operands, types, blocks, **operation.params)
        if self._set_flags and is_view(operation.kind) and operands[0] in self._set_flags:
            self._set_flags.update(made)
        if operation.kind in ("for", "while"):
            # A carry that no step changes is what it was.
            ends = (x[len(x) - len(made) :] for x in (operands, blocks[-1].arguments))
            carry = zip(made, blocks[-1].results, *ends, strict=True)
            made = tuple(first if new == old else last for last, new, first, old in carry)
        self.values.update(zip(results, made, strict=True))

    def value_of(self, atom: Any, placement: Placement) -> Var:
        if isinstance(atom, core.Var):
            return self.values[atom, placement]
        return self.constant(np.asarray(atom.val).astype(atom.aval.dtype))

    def constant(self, array: np.ndarray) -> Var:
        result = ArrayType(array.shape, array.dtype)
        return self.append("constant", (), [result], content=array.tobytes())[0]

    def _forwarded(self, kind: str, operands: Sequence[Var], result: ArrayType) -> Var | None:
        """Returns the operand that an op in a while loop only passes on."""
        if (flags := self._set_flags) is None:
            return None
        if kind == "select_n" and (operands[0] in flags or len({*operands[1:]}) == 1):
            operands = operands[-1:]
        elif kind == "and" and not flags.isdisjoint(operands):
            operands = [each for each in operands if each not in flags] or operands[:1]
        elif kind not in ("reshape", "convert_element_type"):
            return None
        return operands[0] if operands[0].type == result else None

    def _blocks(self, owner: Member) -> tuple[Block, ...]:
        blocks, flags = list[Block](), set[int]()
        for inner, within in zip(owner.operation.body.blocks, owner.blocks, strict=True):
            builder = Builder(self.arrays, self._gather)
            if owner.operation.kind == "switch":
                builder._numbers = self._numbers  # Its blocks share their owner's scope.
            arguments = builder._take_arguments(owner, inner)
            if owner.operation.kind == "while" or self._set_flags is not None:
                builder._set_flags = {arguments[nth] for nth in flags}
            for member in with_sums_merged(Dataflow(inner.jaxpr), dict(enumerate(within))).values():
                builder.add(member)
            is_test = owner.operation.kind == "while" and not blocks
            results = (
                builder._flags(owner, inner)
                if is_test
                else builder._results(owner, inner, arguments)
            )
            flags = {nth for nth, each in enumerate(arguments) if is_test and each in results}
            blocks.append(builder.block(arguments, results))
        return tuple(blocks)

    def _take_arguments(self, owner: Member, inner: Inner) -> list[Var]:
        """A scan's step also takes its number, and loads the slices of its stacks."""
        body, arguments = owner.operation.body, []
        if owner.operation.kind == "for":
            arguments.append(self.variable(ArrayType((), np.dtype(np.int32))))
        taken = (x for nth, x in enumerate(inner.jaxpr.invars) if nth not in owner.skipped)
        for variable, outer in zip(taken, owner.operands, strict=True):
            if isinstance(outer[0], core.Var) and outer[0] in body.stacks:
                value = self.load(self.arrays[outer], owner.type_of(*outer), arguments[0])
            else:
                arguments.append(value := self.variable(owner.type_of(*outer)))
            self.values[variable, owner.on_chip(*outer)[1]] = value
        for nth in sorted(body.counters):
            counter = inner.jaxpr.invars[nth]
            result = ArrayType((), counter.aval.dtype)
            (value,) = self.append("convert_element_type", arguments[:1], [result])
            self.values[counter, owner.placements[nth]] = value
        return arguments

    def _results(self, owner: Member, inner: Inner, arguments: Sequence[Var]) -> list[Var]:
        """Stores those that a scan stacks, and returns the others."""
        results = []
        for atom, outer in zip(inner.jaxpr.outvars, owner.results, strict=True):
            value = self.value_of(atom, owner.on_chip(*outer)[1])
            if outer[0] in owner.operation.stacks:
                self.append("store", [value, arguments[0]], array=self.arrays[outer])
            else:
                results.append(value)
        return results

    def _flags(self, loop: Member, test: Inner) -> list[Var]:
        flags, *limits = test.jaxpr.outvars
        lines = [*loop.operation.body.flags]
        placement = tuple(lines.index(x) if x in lines else None for x in loop.batch)
        shared = (None,) * len(placement)
        return [self.value_of(flags, placement), *(self.value_of(x, shared) for x in limits)]


def with_sums_merged(graph: Dataflow, members: Members) -> Members:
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
