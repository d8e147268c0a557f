"""Lowers a region's blocks, with their loads, stores, loops and branches."""

import collections
import functools
import itertools
from collections.abc import Collection, Iterator, Sequence

from jax_sbgemm._ir import ArrayType
from jax_sbgemm._kernels.calibration import USUAL_STEPS
from jax_sbgemm._regions.ir import Block, Op, Region, Var
from jax_sbgemm._regions.lower import tables
from jax_sbgemm._regions.lower.carries import Carries
from jax_sbgemm._regions.lower.elementwise import case_of
from jax_sbgemm._regions.lower.team import Style, Team, Value, computed, fills_buffer
from jax_sbgemm._regions.ops import OPS
from jax_sbgemm._regions.scalar.code import BOOL, INDEX, Buffer, Program, Scalar, TooLong
from jax_sbgemm._regions.scalar.opcodes import Opcode
from jax_sbgemm._regions.scalar.passes import optimized

# Elements are worked out by recursion, so a longer chain of ops is stored on the way.
_LONGEST_CHAIN = 24
_UPDATES = ("dynamic_update_slice", "scatter", "for", "while")  # These may write only a part.


def lower(region: Region, lanes: int, style: Style) -> Program:
    team = Team(lanes, style, has_while=any(op.kind == "while" for op in region.body.walk()))
    inputs = [team.allocate(each.type, each.is_shared) for each in region.inputs]
    buffers = [each.buffer for each in inputs]
    team.barrier()
    stores = _stores(region.body)
    terms = [op.operands[0] for op in stores if op.attribute("adds")]
    results = {op.attribute("array"): op.operands[0] for op in stores if not op.attribute("adds")}
    outputs: dict[int, Buffer] = {}
    scope = _Scope(team, region.body, inputs, outputs, stored_at_once={*results.values()})
    scope.run(region.body)

    sums = [_add_to_sum(team, scope.values[each]) for each in terms]
    for nth, result in results.items():
        value = scope.values[result]
        is_ready = fills_buffer(value) and value.buffer not in (*buffers, *outputs.values())
        outputs[nth] = (value if is_ready else team.copied(value)).buffer
    places = {}
    for op in (each for each in stores if each.attribute("steps") is not None):
        updates, first = (scope.values[each] for each in op.operands)
        own = tables.places_of_runs(team, updates.shape, first, op.attribute("steps"))
        places[outputs[op.attribute("array")]] = team.copied(own).buffer
    team.barrier()
    in_order = [outputs[nth] for nth in range(len(outputs))]
    return optimized(Program(lanes, team.code.finish(), buffers, in_order, sums, places))


class _Scope:
    """The values of a region's body or a loop's, with those of the branches in it.

    A result that is `stored_at_once` frees the registers of what it is made of.
    """

    def __init__(
        self,
        team: Team,
        block: Block,
        inputs: Sequence[Value],
        outputs: dict[int, Buffer],
        stored_at_once: Collection[Var] = (),
    ) -> None:
        self.values: dict[Var, Value] = {}
        self._team, self._inputs, self._outputs = team, inputs, outputs
        self._stored_at_once, self._chains = stored_at_once, collections.Counter[Var]()
        self._consumers = collections.Counter([*_uses(block), *block.results])
        # Whether the problem needs this code. If not, it only keeps step with its block.
        self._is_active = team.always
        self._owned = set[Var]()  # No other value lies in their buffers.

    def run(self, block: Block) -> list[Value]:
        """Returns the block's results. Whoever owns the block carries out its stores."""
        for op in (each for each in block.ops if each.kind != "store"):
            results = self._lower(op, *(self.values[each] for each in op.operands))
            chain = 1 + max((self._chains[each] for each in _operands(op)), default=0)
            for result, value in zip(op.results, results, strict=True):
                if callable(value.source) and result in self._stored_at_once:
                    value = self._team.copied(value)
                elif callable(value.source) and chain > _LONGEST_CHAIN:
                    value = self._team.evaluated(value)
                elif self._consumers[result] > 1:
                    value = self._team.materialized(value)
                self.values[result] = value
                self._chains[result] = chain if callable(value.source) else 0
        return [self.values[each] for each in block.results]

    def _lower(self, op: Op, *operands: Value) -> list[Value]:
        match op.kind:
            case "load":
                if not op.operands:
                    self._owned.update(op.results)
                return [self._inputs[op.attribute("array")]]
            case "for":
                return self._for(op, operands)
            case "while":
                return self._while(op, operands)
            case "switch":
                return self._switch(op, operands)
        results = OPS[op.kind].lower(self._team, op, *operands, **dict(op.attributes))
        return results if isinstance(results, list) else [results]

    def _switch(self, op: Op, operands: Sequence[Value]) -> list[Value]:
        """A case with ops of its own is a loop that runs once, or not at all."""
        team, is_uniform, is_active = self._team, op.attribute("is_uniform"), self._is_active
        index = case_of(team.read(operands[0], team.everywhere(0)), len(op.blocks))

        def run(case: Block) -> list[Value]:
            for argument, value in zip(case.arguments, operands, strict=False):
                is_reread = self._consumers[argument] > 1
                self.values[argument] = team.materialized(value) if is_reread else value
            return self.run(case)

        if index.constant is not None:
            return run(op.blocks[index.constant])
        shares = [team.share_out(each.type, is_product=True) for each in op.results]

        def chosen(case: Block, is_it: Scalar, _: object, others: list[Scalar]) -> list[Scalar]:
            self._is_active = is_active & is_it
            pairs = zip(run(case), shares, strict=True)
            new = (team.read(value, each.at) for value, own in pairs for each in own)
            self._is_active, is_taken = is_active, team.always if is_uniform and case.ops else is_it
            return [is_taken.select(*each) for each in zip(new, others, strict=True)]

        results = [*zip(op.results, shares, strict=True)]
        scalars = [team.code.constant(0, x.type.dtype) for x, own in results for _ in own]
        cases = sorted(enumerate(op.blocks), key=lambda each: bool(each[1].ops))
        for turn, (nth, case) in enumerate(cases):
            is_it = index.equals(nth)
            body = functools.partial(chosen, case, is_it if turn else team.always)
            if case.ops:
                vote = team.code.any_in_block(is_it & is_active)
                scalars = team.loop(vote, scalars, body, 1 / len(cases) if is_uniform else 1)
            else:
                scalars = body(None, scalars)
        rest = iter(scalars)
        return [team.gathered(x.type, own, [next(rest) for _ in own]) for x, own in results]

    def _for(self, op: Op, operands: Sequence[Value]) -> list[Value]:
        """Stacks pass through a slice at a time."""
        team, (block,), length = self._team, op.blocks, op.attribute("length")
        carries = self._carries(op, operands)
        arrays = [x.attribute("array") for x in block.ops if x.kind == "load"]
        slices, code = [self._inputs[each].buffer for each in arrays], team.code
        prefetches, one = team.prefetches and slices, code.constant(1, INDEX)

        def step_of(count: Scalar) -> Scalar:
            return code.constant(length - 1, INDEX) - count if op.attribute("reverse") else count

        if prefetches:
            team.barrier()
            code.copy_in(slices, step_of(code.constant(0, INDEX)))
            code.await_copies()

        def body(count: Scalar, registers: list[Scalar]) -> list[Scalar]:
            step, inputs = step_of(count), list(self._inputs)
            team.barrier()
            if prefetches:
                for each in arrays:
                    inputs[each] = team.copied(inputs[each])
                team.barrier()
                code.copy_in(slices, step_of(case_of(count + one, length)))
            elif slices:
                code.copy_in(slices, step)
                code.await_copies()
            team.barrier()
            counter = computed(ArrayType((), INDEX), lambda _: step, is_cheap=True)
            arguments = counter, *carries.values(registers)
            scope = self._within(block, arguments, self._is_active, carries.are_owned())
            scope._inputs = inputs
            results = scope.run(block)
            stacked = {
                each.attribute("array"): team.copied(scope.values[each.operands[0]]).buffer
                for each in _stores(block)
            }
            self._outputs.update(stacked)
            registers = carries.advance(results, registers, self._is_active, masks_registers=False)
            for buffer in stacked.values():
                code.copy_out(buffer, step)
            if prefetches:
                code.await_copies()
            return registers

        return self._results(op, carries, team.loop(length, carries.initial(), body))

    def _while(self, op: Op, operands: Sequence[Value]) -> list[Value]:
        """A block goes on until all its problems are done. Those that are keep their carry."""
        team, (test, step), carries = self._team, op.blocks, self._carries(op, operands)

        def body(_: Scalar, registers: list[Scalar]) -> list[Scalar]:
            team.barrier()
            arguments, goes_on = carries.values(registers), self._is_active
            for flag in self._within(test, arguments, goes_on).run(test):
                if flag.table.size > 1:
                    raise TooLong  # The batch lacks an axis of the flags.
                goes_on &= team.read(flag, team.everywhere(0))
            team.code.break_unless(team.code.any_in_block(goes_on))
            results = self._within(step, arguments, goes_on, carries.are_owned()).run(step)
            return carries.advance(results, registers, goes_on, not op.attribute("is_uniform"))

        return self._results(op, carries, team.loop(None, carries.initial(), body, USUAL_STEPS))

    def _carries(self, loop: Op, operands: Sequence[Value]) -> Carries:
        """Takes in all of a loop's operands. One that no step changes is a constant."""
        step, carries = loop.blocks[-1], Carries(self._team)
        next_of = dict(zip(step.arguments[::-1], step.results[::-1], strict=False))
        updated = {x for op in step.ops if op.kind in _UPDATES for x in op.results}
        arguments = step.arguments[len(step.arguments) - len(operands) :]
        for argument, operand, value in zip(arguments, loop.operands, operands, strict=True):
            if next_of.get(argument, argument) == argument:
                carries.add_constant(value)
            else:
                is_last_use = self._consumers[operand] == loop.operands.count(operand) == 1
                is_owned = is_last_use and operand in self._owned
                carries.add(value, next_of[argument] in updated, is_owned)
        return carries

    def _within(
        self,
        block: Block,
        arguments: Sequence[Value],
        is_active: Scalar,
        owned: Sequence[bool] = (),
    ) -> "_Scope":
        """`owned` speaks of the last arguments."""
        scope = _Scope(self._team, block, self._inputs, self._outputs)
        scope.values.update(zip(block.arguments, arguments, strict=True))
        scope._owned.update(itertools.compress(block.arguments[::-1], owned[::-1]))
        scope._is_active = is_active
        return scope

    def _results(self, loop: Op, carries: Carries, registers: Sequence[Scalar]) -> list[Value]:
        first = len(loop.operands) - len(loop.results)
        self._owned.update(itertools.compress(loop.results, carries.are_owned()[first:]))
        if any(carries.are_owned()):
            self._team.barrier()
        return carries.values(registers)[first:]


def _stores(block: Block) -> list[Op]:
    return [op for op in block.ops if op.kind == "store"]


def _operands(op: Op) -> set[Var]:
    """A switch also uses what its cases yield."""
    cases = op.blocks if op.kind == "switch" else ()
    return {*op.operands, *(each for case in cases for each in case.results)}


def _uses(block: Block) -> Iterator[Var]:
    """Yields each value once for every op that uses it, in branches too."""
    for op in block.ops:
        yield from _operands(op)
        if op.kind == "switch":
            yield from (each for case in op.blocks for each in _uses(case))


def _add_to_sum(team: Team, term: Value) -> Buffer:
    total, shares = team.allocate(term.type), team.share_out(term.type)
    scalars = [team.read(total, each.at) + team.read(term, each.at) for each in shares]
    has_problem = team.code.apply(Opcode.HAS_PROBLEM, BOOL)
    team.barrier()
    for share, scalar in zip(shares, scalars, strict=True):
        team.write(total, share.at, scalar, has_problem & team.per_lane(share.owned))
    return total.buffer
