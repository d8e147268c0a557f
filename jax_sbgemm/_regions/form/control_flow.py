"""What scans, while loops and branches are in a region: operations that own blocks."""

from collections.abc import Collection, Sequence, Set
from typing import Any, NamedTuple

from jax import lax
from jax.extend import core

from jax_sbgemm._compat import jaxprs
from jax_sbgemm._jaxprs.dataflow import Dataflow, rank, variables
from jax_sbgemm._regions import ops
from jax_sbgemm._regions.form import opening
from jax_sbgemm._regions.form.axes import Operation
from jax_sbgemm._regions.form.bodies import for_kernel
from jax_sbgemm._regions.form.lines import Inner, Lines
from jax_sbgemm._regions.form.proofs.stopping import Loop, own_test


class Body(NamedTuple):
    blocks: list[Inner]  # A scan's step, a while loop's test and step, or the branches.
    skipped: set[int]  # The operands that no block reads, and the counters.
    counters: Collection[int] = ()  # A scan's operands that only number the steps.
    stacks: Set[core.Var] = frozenset()  # The other arrays that it takes or makes slice by slice.
    flags: Sequence[int | None] = ()  # The lines along which a while loop's test differs.

    @property
    def jaxpr(self) -> core.Jaxpr:
        """A loop's step."""
        return self.blocks[-1].jaxpr


def operation_of(equation: Any, dataflow: Dataflow) -> Operation | None:
    """Returns what any equation of `dataflow` would be in a region, or None."""
    rule = {lax.scan_p: _scan, lax.while_p: _while, lax.cond_p: _cond}.get(equation.primitive)
    if not rule:
        return ops.operation_of(equation)
    is_taken = equation.outvars and ops.is_ordinary(equation, equation.outvars)
    return rule(equation, dataflow) if is_taken else None


def _scan(equation: Any, dataflow: Dataflow) -> Operation | None:
    length = equation.params["length"]
    if not jaxprs.is_plain_scan(equation) or not (isinstance(length, int) and 0 < length < 1 << 31):
        return None
    jaxpr = opening.simplified_for_kernel(jaxprs.body(equation).jaxpr)
    if not (blocks := _blocks([jaxpr])):
        return None
    outer: Any = [*equation.invars, *equation.outvars]
    inner: Any = [*jaxpr.invars, *jaxpr.outvars]
    are_stacked = [rank(x) > rank(y) for x, y in zip(outer, inner, strict=True)]
    count = len(equation.invars)
    end = count - sum(are_stacked[:count])
    carry = range(end - are_stacked[count:].count(False), end)
    counters = {nth for nth in range(end, count) if dataflow.is_range(outer[nth])}
    skipped = counters | _unread(blocks).difference(carry)
    stacks = [x for nth, x in enumerate(outer) if are_stacked[nth] and nth not in skipped]
    if any(isinstance(x, core.Literal) or any(x is y for y in outer[:end]) for x in stacks):
        return None
    lines = Lines(blocks, zip(inner[carry.start : end], jaxpr.outvars, strict=False))
    labels = [[None] * it_is + lines.of(x) for x, it_is in zip(inner, are_stacked, strict=True)]
    params = {"length": length, "reverse": equation.params["reverse"]}
    return Operation("for", labels, params, body=Body(lines.blocks, skipped, counters, {*stacks}))


def _while(equation: Any, dataflow: Dataflow) -> Operation | None:
    if not jaxprs.is_plain_while(equation):
        return None
    test = own_test(loop := Loop.of(equation, dataflow), dataflow)
    return while_with(loop, test) if test else None


def while_with(loop: Loop, test: core.Jaxpr) -> Operation | None:
    """Labels a loop whose problems each stop by `test`. Returns None if they meet anywhere."""
    # The proof speaks of one problem, so even the test that is replaced may not mix them.
    if not (all_blocks := _blocks([test, loop.test, loop.step])):
        return None
    carry, flags = loop.step.invars[loop.carry.start :], test.outvars[0]
    # Under vmap, JAX masks the carry along its leading axes.
    masked = [(flags, each) for each in ([loop.flags] if loop.is_reduced else carry)]
    lines = Lines(all_blocks, [*masked, *zip(carry, loop.step.outvars, strict=True)])
    if None in (own := lines.of(flags)):
        return None
    blocks = lines.blocks[::2]
    body = Body(blocks, _unread(blocks).difference(loop.carry), flags=own)
    labels = [*map(lines.of, [*loop.step.invars, *carry])]
    return Operation("while", labels, {"is_uniform": not own}, body=body)


def _cond(equation: Any, _: Dataflow) -> Operation | None:
    if not jaxprs.is_plain_cond(equation):
        return None
    index = core.Var(equation.invars[0].aval)
    flat = (for_kernel(each.jaxpr) for each in equation.params["branches"])
    branches = [jaxprs.rebuilt(x, [index, *x.invars], x.eqns, x.outvars) for x in flat]
    if not (blocks := _blocks(branches)):
        return None
    results = equation.outvars
    lines = Lines(blocks, (x for own in branches for x in zip(results, own.outvars, strict=True)))
    labels = [*map(lines.of, [*branches[0].invars, *results])]
    body = Body(lines.blocks, _unread(blocks) - {0})
    return Operation("switch", labels, {"is_uniform": True}, body=body)


def _blocks(flat: Sequence[core.Jaxpr]) -> list[Inner]:
    """Returns nothing unless regions take all of their equations."""
    blocks = []
    for jaxpr, within in zip(flat, map(Dataflow, flat), strict=True):
        operations: Any = [operation_of(each, within) for each in jaxpr.eqns]
        if not all(each and not each.stacks for each in operations):
            return []
        blocks.append(Inner(jaxpr, operations))
    return blocks


def _unread(blocks: Sequence[Inner]) -> set[int]:
    jaxprs = [each.jaxpr for each in blocks]
    pairs = (x for each in blocks for x in zip(each.jaxpr.eqns, each.operations, strict=True))
    atoms = (x for it, own in pairs for nth, x in enumerate(it.invars) if nth not in own.skipped)
    read = {*variables(atoms), *variables(x for each in jaxprs for x in each.outvars)}
    arguments = zip(*(each.invars for each in jaxprs), strict=True)
    return {nth for nth, own in enumerate(arguments) if read.isdisjoint(own)}
