"""Applies the rules to a flat jaxpr's tagged equations, and to those that replace them."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax.extend import core

from jax_sbgemm._compat import tags, versions
from jax_sbgemm._ir import dtypes
from jax_sbgemm._jaxprs.dataflow import without_dead_equations
from jax_sbgemm._jaxprs.flattening import append_traced, substituted
from jax_sbgemm._jaxprs.simplifying import arithmetic, excess_precision, sums
from jax_sbgemm._jaxprs.simplifying.arithmetic import Replacement
from jax_sbgemm._jaxprs.simplifying.facts import Facts, has_numbers, is_plain

Rule = Callable[[Facts, Any], Replacement | None]


def simplify(jaxpr: core.Jaxpr, platform: str) -> core.Jaxpr:
    """Returns the very same jaxpr if no rule applies."""
    simplifier = _Simplifier(jaxpr, _rules(platform))
    for equation in jaxpr.eqns:
        simplifier.add(equation)
    if not simplifier.renamed:
        return jaxpr
    results = substituted(jaxpr.outvars, simplifier.renamed)
    return without_dead_equations(jaxpr.replace(eqns=simplifier.equations, outvars=results))


def _rules(platform: str) -> list[tuple[str, Rule]]:
    """Pairs of a primitive's name and a rule. The first that applies is taken."""
    rules: list[tuple[str, Rule]] = [(name, _on_floats) for name in arithmetic.RULES]
    if platform == "cpu" and versions.CPU_INVERTS_BROADCAST_DIVISORS:
        rules.insert(0, ("div", arithmetic.over_a_broadcast))
    rules.append(("reduce_sum", sums.negated_sum))
    if platform == "cuda" and versions.XLA_GATHERS_BY_ONE_HOT:
        rules.append(("dot_general", sums.one_hot_dot))
    if platform in ("cuda", "cpu"):
        rules.append(("dot_general", sums.masked_dot))
    if platform == "cuda" and excess_precision.is_allowed():
        rules.append(("convert_element_type", excess_precision.conversion))
        rules += ((name, excess_precision.widened) for name in excess_precision.WIDENED)
    if platform == "cpu" and excess_precision.is_allowed():
        rules.append(("convert_element_type", excess_precision.last_rounding))
    return rules


def _on_floats(facts: Facts, equation: Any) -> Replacement | None:
    rule = arithmetic.RULES[equation.primitive.name]
    given = {"y": equation.params["y"]} if "y" in equation.params else {}
    return rule(facts, equation.outvars[0], *equation.invars, **given)


class _Simplifier:
    def __init__(self, jaxpr: core.Jaxpr, rules: list[tuple[str, Rule]]) -> None:
        self.equations: list[core.JaxprEqn] = []
        self.renamed: dict[core.Var, Any] = {}
        self._facts, self._rules = Facts(jaxpr), rules

    def add(self, equation: Any) -> None:
        equation = equation.replace(invars=substituted(equation.invars, self.renamed))
        if replacement := self._replacement(equation):
            new, (old,) = list[core.JaxprEqn](), equation.outvars
            result = append_traced(new, equation, replacement.function, *replacement.operands)
            # On a mesh, the replacement may be split otherwise.
            if result.aval.update(weak_type=old.aval.weak_type) == old.aval:
                for each in new:
                    self.add(each)
                self.renamed[old] = substituted([result], self.renamed)[0]
                self._facts.rename(old, self.renamed[old])
                return
        self.equations.append(equation)
        self._facts.learn(equation)

    def _replacement(self, equation: Any) -> Replacement | None:
        rules = [rule for name, rule in self._rules if name == equation.primitive.name]
        if not (rules and tags.is_only_tagged(equation) and has_numbers(equation)):
            return None
        dtype = equation.invars[0].aval.dtype
        is_float = dtypes.is_standard(dtype) and jnp.issubdtype(dtype, jnp.inexact)
        if not is_float or not is_plain(equation):
            return None
        return next(filter(None, (rule(self._facts, equation) for rule in rules)), None)
