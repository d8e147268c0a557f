"""Finds each problem's own test, in a while loop that goes on while any problem needs it to.

Such a loop's test is `any(wanted) & limit`, where the limit reads only what all problems share.
A flag is a problem's own test if both of these hold:

    While it is set, so is `wanted`. The loop would then have taken that step too.
    Once it is clear, a step leaves it clear, and changes nothing that is read after the loop.

The flag is `wanted` itself, or one in the carry.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend import core

from jax_sbgemm._compat import jaxprs
from jax_sbgemm._jaxprs import views
from jax_sbgemm._jaxprs.dataflow import Dataflow, without_dead_equations
from jax_sbgemm._jaxprs.flattening import append_traced
from jax_sbgemm._regions.form.bodies import for_kernel
from jax_sbgemm._regions.form.proofs.terms import Terms


class Loop(NamedTuple):
    """A while loop, whose flat test and step both take all of its operands.

    The test yields the flags, and then any scalars that must be true as well.
    """

    equation: Any
    test: core.Jaxpr
    step: core.Jaxpr
    is_reduced: bool  # Whether all problems go on while any flag is set.

    @classmethod
    def of(cls, equation: Any, outside: Dataflow) -> "Loop":
        count, operands = equation.params["cond_nconsts"], equation.invars
        end = len(operands) - len(equation.outvars)
        test = for_kernel(equation.params["cond_jaxpr"].jaxpr)
        step = for_kernel(jaxprs.body(equation).jaxpr)
        unread = [core.Var(each.aval) for each in operands[:end]]
        arguments = [*test.invars[:count], *unread[count:], *test.invars[count:]]
        test = jaxprs.rebuilt(test, arguments, test.eqns, test.outvars)
        arguments = [*unread[:count], *step.invars]
        if parts := _before_reduction(test):
            # An array that both read becomes one argument, so that its axes line up in both.
            terms = Terms().before(operands[:end], outside)
            values = [(term, x.aval) for term, x in zip(terms, operands, strict=False)]
            of_test = {each: nth for nth, each in enumerate(values[:count])}
            for nth in range(count, end):
                if (first := of_test.pop(values[nth], None)) is not None:
                    arguments[first], arguments[nth] = arguments[nth], arguments[first]
        step = jaxprs.rebuilt(step, arguments, step.eqns, step.outvars)
        return cls(equation, parts or test, step, bool(parts))

    @property
    def carry(self) -> range:
        return range(len(self.step.invars) - len(self.step.outvars), len(self.step.invars))

    @property
    def flags(self) -> Any:
        return self.test.outvars[0]


def own_test(loop: Loop, outside: Dataflow, has_begun: bool = False) -> core.Jaxpr | None:
    """Returns a test with the same form as the loop's, or None if its problems are coupled.

    `has_begun` says that the loop's own test is known to hold for the first step.
    """
    if not loop.is_reduced:
        return loop.test
    carried: Any = (loop.test.invars[nth] for nth in loop.carry)
    like = [x for x in carried if (x.aval.shape, x.aval.dtype) == (loop.flags.aval.shape, bool)]
    for flags in dict.fromkeys([*like, loop.flags]):
        test = without_dead_equations(loop.test.replace(outvars=[flags, *loop.test.outvars[1:]]))
        is_within = flags is loop.flags or _implies_wanted(loop, test, outside, has_begun)
        if is_within and _is_idle_once_clear(loop, test, outside):
            return test
    return None


def stays_clear(loop: Loop, flags: core.Jaxpr, outside: Dataflow) -> bool:
    """Says whether the results of `flags` are all false after a step, if they were before it."""
    terms = Terms()
    before = _at_any_step(terms, loop, outside)
    for each in terms.run(flags, before):
        terms.assume(each, False)
    return all(each.is_(False) for each in terms.run(flags, _stepped(terms, loop, before)))


def increment(loop: Loop, nth: int, outside: Dataflow) -> int:
    """Returns what each step adds to a scalar integer of the carry, or 0 if it is no counter."""
    terms, aval = Terms(), loop.equation.outvars[nth].aval
    if aval.shape or aval.dtype.kind not in "iu":
        return 0
    before = _at_any_step(terms, loop, outside)
    old, new = before[loop.carry[nth]], terms.run(loop.step, before)[nth]
    others = [each for each in new.operands if each is not old]
    is_counter = new.name == "add" and [each.name for each in others] == ["constant"]
    return int(others[0].detail) if is_counter else 0


def _implies_wanted(loop: Loop, test: core.Jaxpr, outside: Dataflow, has_begun: bool) -> bool:
    def holds(operands: Sequence[Any]) -> bool:
        flag, wanted = (terms.run(each, operands)[0] for each in (test, loop.test))
        return flag.is_(False) or wanted.conjuncts() <= flag.conjuncts()

    terms = Terms()
    if not has_begun and not holds(terms.before(loop.equation.invars, outside)):
        return False
    # A flag that was clear stays so, and then implies anything.
    before = _at_any_step(terms, loop, outside)
    terms.assume(terms.run(test, before)[0], True)
    return holds(_stepped(terms, loop, before))


def _is_idle_once_clear(loop: Loop, test: core.Jaxpr, outside: Dataflow) -> bool:
    terms = Terms()
    before = _at_any_step(terms, loop, outside)
    terms.assume(terms.run(test, before)[0], False)
    after, results = _stepped(terms, loop, before), loop.equation.outvars
    read = (nth for nth, each in zip(loop.carry, results, strict=True) if outside.used_at[each])
    is_unchanged = all(after[nth] is terms.resolved(before[nth]) for nth in read)
    return is_unchanged and terms.run(test, after)[0].is_(False)


def _at_any_step(terms: Terms, loop: Loop, outside: Dataflow) -> list[Any]:
    """Two arguments may have the batch on different axes, so only uniform ones count as equal."""
    operands = loop.equation.invars[: loop.carry.start]
    pairs = zip(terms.before(operands, outside), operands, strict=True)
    constants = (term if term.is_uniform else terms.unknown(atom) for term, atom in pairs)
    return [*constants, *map(terms.unknown, loop.equation.outvars)]


def _stepped(terms: Terms, loop: Loop, operands: Sequence[Any]) -> list[Any]:
    return [*operands[: loop.carry.start], *terms.run(loop.step, operands)]


def _before_reduction(test: Any) -> core.Jaxpr | None:
    """Splits `any(flags) & limit`, or `~all(done) & limit`, into its parts."""
    dataflow, equations, found, limits = Dataflow(test), list(test.eqns), [], []
    for atom in [] if test.outvars[0].aval.shape else _conjuncts(test.outvars[0], dataflow):
        negation = _producer(atom, "not", dataflow)
        reduction = negation and _producer(negation.invars[0], "reduce_and", dataflow)
        reduction = reduction or _producer(atom, "reduce_or", dataflow)
        if not reduction or reduction.invars[0].aval.size == 1:
            limits.append(atom)
        elif negation:
            found.append(append_traced(equations, negation, jnp.invert, reduction.invars[0]))
        else:
            found.append(reduction.invars[0])
    if len(found) != 1 or isinstance(flags := found[0], core.Literal):
        return None
    # A scalar within the flags is a limit too.
    parts = _conjuncts(flags, dataflow)
    arrays = [each for each in parts if each.aval.shape]
    if len(arrays) < len(parts) and {each.aval.shape for each in arrays} == {flags.aval.shape}:
        limits += (each for each in parts if not each.aval.shape)
        flags, *others = arrays
        for each in others:
            flags = append_traced(equations, test.eqns[-1], jnp.bitwise_and, flags, each)
    return without_dead_equations(jaxprs.rebuilt(test, test.invars, equations, [flags, *limits]))


def _conjuncts(atom: Any, dataflow: Dataflow) -> list[Any]:
    """Follows a bool back through `and`, and through the broadcast of a scalar."""
    found, seen, waiting = [], set[int](), [atom]
    while waiting:
        if id(atom := waiting.pop()) in seen:
            continue
        seen.add(id(atom))
        spread = _producer(atom, "broadcast_in_dim", dataflow)
        if both := _producer(atom, "and", dataflow):
            waiting += both.invars[::-1]
        else:
            found.append(spread.invars[0] if spread and not spread.invars[0].aval.shape else atom)
    return found


def _producer(atom: Any, name: str, dataflow: Dataflow) -> Any:
    """Returns the equation that makes a bool from bools, if it is of that primitive."""
    found: Any = dataflow.producer(views.source(atom, dataflow, ("copy", "convert_element_type")))
    fits = found and found.primitive.name == name and found.invars[0].aval.dtype == bool
    return found if fits else None
