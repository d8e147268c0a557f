"""Which equation makes, and which read, each variable of a jaxpr."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from jax.extend import core


class Dataflow:
    def __init__(self, jaxpr: core.Jaxpr) -> None:
        self._makers = {variable: each for each in jaxpr.eqns for variable in each.outvars}
        self._readers: dict[core.Var, list[core.JaxprEqn | None]] = defaultdict(list)
        for reader in (*jaxpr.eqns, None):
            for variable in variables(reader.invars if reader else jaxpr.outvars):
                self._readers[variable].append(reader)

    def maker(self, atom: Any) -> core.JaxprEqn | None:
        """None for an argument or a literal."""
        return self._makers.get(atom) if isinstance(atom, core.Var) else None

    def readers(self, variable: core.Var) -> list[core.JaxprEqn | None]:
        """One for each use. None stands for the jaxpr's caller."""
        return self._readers[variable]

    def only_reader(self, variable: core.Var) -> core.JaxprEqn | None:
        readers = self._readers[variable]
        return readers[0] if len(readers) == 1 else None


def variables(atoms: Iterable[Any]) -> Iterator[core.Var]:
    return (atom for atom in atoms if isinstance(atom, core.Var))


def without_dead_equations(jaxpr: core.Jaxpr) -> core.Jaxpr:
    equations, live = [], set(variables(jaxpr.outvars))
    for equation in reversed(jaxpr.eqns):
        if equation.effects or live.intersection(equation.outvars):
            equations.append(equation)
            live.update(variables(equation.invars))
    return jaxpr.replace(eqns=equations[::-1])
