"""Evaluates a jaxpr symbolically. Two arrays of one shape are equal if they have the same term.

A term stands for one problem's part of an array, so a flag can be assumed true or false for it.
That is sound only if problems never meet, which lines.py finds out.
"""

import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.extend import core

from jax_sbgemm._compat import jaxprs
from jax_sbgemm._jaxprs import views
from jax_sbgemm._jaxprs.dataflow import Dataflow, variables
from jax_sbgemm._regions import ops
from jax_sbgemm._regions.form import opening
from jax_sbgemm._regions.form.proofs import windows

_FOLDED: dict[str, Any] = {
    **{x: getattr(operator, x) for x in ("add", "sub", "mul", "eq", "ne", "lt", "le", "gt", "ge")},
    **{"and": operator.and_, "or": operator.or_, "not": operator.invert, "abs": abs},
    "convert_element_type": lambda x: x,
}
_ELEMENTWISE = {*_FOLDED, "select_n", "max", "min", "neg", "div", "sqrt", "is_finite"}
_DEEPEST = 24  # How far back from a loop its operands are followed.


@dataclass(eq=False, frozen=True)
class Term:
    name: str
    operands: tuple["Term", ...] = ()
    detail: Any = None  # A constant's value, a gather's window, or a conversion's dtypes.
    is_uniform: bool = False  # Whether all its elements are equal. It then has no shape.

    def conjuncts(self) -> set["Term"]:
        found, waiting = set[Term](), [self]
        while waiting:
            if (term := waiting.pop()) not in found:
                found.add(term)
                waiting += term.operands if term.name == "and" else ()
        return {x for x in found if x.name != "and" and not x.is_(True)}

    def is_(self, value: bool) -> bool:
        return self.name == "constant" and self.detail.item() is value


class Terms:
    def __init__(self) -> None:
        self._terms: dict[Hashable, Term] = {}
        self._assumed: dict[Term, Term] = {}

    def assume(self, flag: Term, value: bool) -> None:
        self._assumed[flag] = self._constant(np.bool(value))
        if flag.name in ("not", "and" if value else "or"):
            for each in flag.operands:
                self.assume(each, value != (flag.name == "not"))

    def resolved(self, term: Term) -> Term:
        return self._assumed.get(term, term)

    def unknown(self, variable: Any) -> Term:
        return Term("unknown", is_uniform=getattr(variable.aval, "shape", None) == ())

    def before(self, atoms: Sequence[Any], dataflow: Dataflow) -> list[Term]:
        """Returns the terms of a loop's operands, from the equations that lead up to them."""
        positions, reached = set[int](), (latest := {*variables(atoms)})
        for _ in range(_DEEPEST):
            found = {dataflow.defined_at[x] for x in latest if x in dataflow.defined_at} - positions
            latest = {x for nth in found for x in variables(dataflow.equations[nth].invars)}
            positions |= found
            reached |= latest
        equations = (dataflow.equations[nth] for nth in sorted(positions))
        plain = [each for each in equations if not any(jaxprs.inner_jaxprs(each))]
        return self._run(plain, {each: self.unknown(each) for each in reached}, atoms)

    def run(self, jaxpr: core.Jaxpr, arguments: Sequence[Term]) -> list[Term]:
        return self._run(jaxpr.eqns, dict(zip(jaxpr.invars, arguments, strict=True)), jaxpr.outvars)

    def _run(
        self, equations: Sequence[Any], values: dict[core.Var, Term], results: Sequence[Any]
    ) -> list[Term]:
        def read(atom: Any) -> Term:
            if isinstance(atom, core.Var):
                return self.resolved(values[atom])
            return self._constant(np.asarray(atom.val).astype(atom.aval.dtype))

        for each in equations:
            terms = self._apply(each, *map(read, each.invars))
            values.update(zip(each.outvars, terms, strict=True))
        return [*map(read, results)]

    def _apply(self, equation: Any, *operands: Term) -> list[Term]:
        name = equation.primitive.name
        if name in ("while", "scan"):
            return self._loop(equation, operands)
        if jaxprs.is_plain_cond(equation):
            bodies = (opening.flatten_for_kernel(x.jaxpr) for x in equation.params["branches"])
            cases = zip(*(self.run(each, operands[1:]) for each in bodies), strict=True)
            pairs = zip(cases, equation.outvars, strict=True)
            return [_selected(operands[0], own) or self.unknown(x) for own, x in pairs]
        atoms = [*equation.invars, *equation.outvars]
        if name not in ops.PRIMITIVES or not ops.is_ordinary(equation, atoms):
            return [*map(self.unknown, equation.outvars)]
        if len(equation.outvars) == 1 and (term := self._simplified(equation, *operands)):
            return [term]
        window = windows.read_by(equation, operands)
        key = name, operands, str(equation.params), *((x.aval.shape, x.aval.dtype) for x in atoms)
        name = "view" if _keeps_order(equation) else name
        return [
            self._terms.setdefault((key, nth), Term(name, operands, window, not each.aval.shape))
            for nth, each in enumerate(equation.outvars)
        ]

    def _simplified(self, equation: Any, *operands: Term) -> Term | None:
        name, result = equation.primitive.name, equation.outvars[0].aval
        if name in (*views.WHOLE, "convert_element_type", "reduce_or", "reduce_and"):
            given = equation.invars[0].aval
            is_copy = given.shape == result.shape and (
                name not in views.WHOLE or _keeps_order(equation)
            )
            if given.dtype == result.dtype and (is_copy or operands[0].is_uniform):
                return operands[0]
        if windows.writes_back(equation, operands):
            return operands[0]
        if name == "select_n" and (case := _selected(operands[0], operands[1:])):
            return case
        if name not in _ELEMENTWISE:
            return None
        if name in ("and", "or") and result.dtype == bool:
            for one, other in operands, operands[::-1]:
                if one.is_(True) or one.is_(False):
                    return other if one.is_(name == "and") else one
        elif name in ("and", "or", "not") and result.dtype != bool:
            name = f"bitwise {name}"
        is_uniform = all(each.is_uniform for each in operands)
        if name in _FOLDED and is_uniform and all(each.name == "constant" for each in operands):
            with np.errstate(all="ignore"):
                value = _FOLDED[name](*(each.detail for each in operands))
                return self._constant(value.astype(result.dtype))
        term = Term(name, operands, (equation.invars[0].aval.dtype, result.dtype), is_uniform)
        return self._terms.setdefault((name, operands, result.dtype), term)

    def _loop(self, loop: Any, operands: Sequence[Term]) -> list[Term]:
        """Supposes that no step changes the carry, and drops what a step refutes until none is."""
        step, results = opening.flatten_for_kernel(jaxprs.body(loop).jaxpr), loop.outvars
        is_plain = jaxprs.is_plain_while(loop) or jaxprs.is_plain_scan(loop)
        pairs = zip(
            [*loop.invars[::-1], *results], [*step.invars[::-1], *step.outvars], strict=False
        )
        if not is_plain or (
            loop.primitive.name == "scan" and any(x.aval != y.aval for x, y in pairs)
        ):
            return [*map(self.unknown, results)]
        given = operands[len(operands) - len(step.invars) :]
        constants, carry = given[: len(given) - len(results)], given[len(given) - len(results) :]
        kept = set(range(len(results)))
        while True:
            carry = [
                x if nth in kept else self.unknown(results[nth]) for nth, x in enumerate(carry)
            ]
            after = self.run(step, [*constants, *carry])
            if not (changed := {nth for nth in kept if after[nth] is not carry[nth]}):
                return carry
            kept -= changed

    def _constant(self, array: Any) -> Term:
        key = array.dtype, array.shape, array.tobytes()
        term = Term("table") if array.ndim else Term("constant", (), array, True)
        return self._terms.setdefault(key, term)


def _selected(which: Term, cases: Sequence[Term]) -> Term | None:
    if which.name == "constant":
        return cases[min(max(int(which.detail), 0), len(cases) - 1)]
    return cases[0] if len({*cases}) == 1 else None


def _keeps_order(equation: Any) -> bool:
    """Says whether the result has the operand's elements, each once and in their order."""
    name, axes = equation.primitive.name, views.result_axes(equation)
    if name not in views.WHOLE or axes is None:
        return False
    places = [axes[axis] for axis in views.long_axes(equation.invars[0])]
    return places == views.long_axes(equation.outvars[0])
