"""Removes dead instructions and idle barriers, and moves invariant loads out of short loops."""

from collections.abc import Callable, Sequence

from jax_sbgemm._regions.scalar.code import BOOL, Program, Scalar, count_words, walk
from jax_sbgemm._regions.scalar.opcodes import BARRIERS, READS, WRITES, Opcode

_ALWAYS_NEEDED = {
    *BARRIERS,
    Opcode.COPY_IN,
    Opcode.AWAIT_COPIES,
    Opcode.COPY_OUT,
    Opcode.LOOP,
    Opcode.BREAK_UNLESS,
}
_ADDRESSES = {
    *(Opcode.CONSTANT, Opcode.LANE_FIELDS, Opcode.LANE_TABLE, Opcode.SCALE, Opcode.ALIGNED_BASE)
}
_LONGEST_STEP, _MOST_HOISTED_WORDS = 300, 64


def optimized(program: Program) -> Program:
    """The loops of `program` are changed in place."""
    body = _filtered(program.body, _needed(program).__contains__)
    body = _hoisted(body)
    idle = _idle_barriers(body)
    return program._replace(body=_filtered(body, lambda each: each not in idle))


def _needed(program: Program) -> set[Scalar]:
    """Finds what leads to the results. A store counts only if its buffer is read later."""
    instructions = [*walk(program.body)]
    read, needed = {*program.outputs, *program.sums, *program.places.values()}, set[Scalar]()
    stores = Opcode.STORE, Opcode.FETCH_WINDOW
    writes = [each for each in instructions if each.opcode in (Opcode.ASSIGN, *stores)]

    def is_read(write: Scalar) -> bool:
        if write.opcode is Opcode.ASSIGN:
            return write.operands[0] in needed
        return write.opcode in stores and write.buffer in read

    while True:
        for each in reversed(instructions):
            if each in needed or each.opcode in _ALWAYS_NEEDED or is_read(each):
                needed.update((each, *each.operands))
                if each.buffer:
                    read.add(each.buffer)
        # A carry that only the next step reads shows after its write was passed.
        if all(each in needed for each in writes if is_read(each)):
            return needed


def _hoisted(block: Sequence[Scalar]) -> list[Scalar]:
    """A target's compiler cannot move a load past a barrier."""
    result, repeats = list[Scalar](), min(each.repeats for each in block)
    for each in block:
        if each.block:
            each.block = _hoisted(each.block)
        if each.block and (moved := _invariant_loads(each)):
            each.block = [x for x in each.block if x not in moved]
            result += (Scalar(each.code, Opcode.BARRIER, BOOL, (), (), 0), *moved)
            for instruction in result[-1 - len(moved) :]:
                instruction.repeats = repeats
        result.append(each)
    return result


def _invariant_loads(loop: Scalar) -> dict[Scalar, None]:
    """Lists them in order, with their addresses. A long step needs the registers for itself."""
    within = [*walk(loop.block)]
    is_branch = loop.operands and loop.operands[0].constant is None
    if is_branch or len(within) > _LONGEST_STEP or any(each.block for each in within):
        return {}
    written, changing = {each.buffer for each in within if each.opcode in WRITES}, {loop}
    for each in within:
        is_load = each.opcode is Opcode.LOAD and each.buffer not in written
        if not (is_load or each.opcode in _ADDRESSES) or not changing.isdisjoint(each.operands):
            changing.add(each)
    invariant = dict.fromkeys(each for each in within if each not in changing)
    words = sum(count_words(each.dtype) for each in invariant if each.opcode is Opcode.LOAD)
    return invariant if 0 < words <= _MOST_HOISTED_WORDS else {}


def _idle_barriers(body: Sequence[Scalar]) -> set[Scalar]:
    """A barrier stays if it parts a store from another access. So does the last."""
    opcodes_after: dict[Scalar, set[Opcode]] = {}
    opcodes = set[Opcode]()
    for each in walk(body):
        if each.opcode is Opcode.BARRIER:
            opcodes = opcodes_after[each] = set()
        opcodes.add(each.opcode)
    idle, before = set(), {Opcode.COPY_IN}
    for barrier, opcodes in [*opcodes_after.items()][:-1]:
        after = opcodes & (READS | WRITES)
        if before and after and WRITES & (before | after):
            before = set()
        else:
            idle.add(barrier)
        # The end of a loop's body comes before its start too.
        before |= after | (WRITES if Opcode.LOOP in opcodes else set())
    return idle


def _filtered(block: Sequence[Scalar], keeps: Callable[[Scalar], bool]) -> list[Scalar]:
    kept = [*filter(keeps, block)]
    for each in kept:
        if each.block:
            each.block = _filtered(each.block, keeps)
    return kept
