"""A jaxpr's def-use graph."""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum, auto
from typing import Any

import numpy as np
from jax import lax
from jax.extend import core

_WHOLE = int, np.integer


class Place(Enum):
    """What a jaxpr is the body of. The arguments and results of the first two lie in memory."""

    PROGRAM = auto()
    LOOP = auto()
    CALL = auto()


class Dataflow:
    """Equations are known by their positions. The jaxpr's caller has the one after the last."""

    def __init__(self, jaxpr: core.Jaxpr) -> None:
        self.equations: list[Any] = []
        self.defined_at: dict[core.Var, int] = {}
        self.used_at: dict[core.Var, list[int]] = defaultdict(list)  # In order, once for each use.
        self.splice(0, jaxpr.eqns)
        for variable in variables(jaxpr.outvars):
            self.used_at[variable].append(len(jaxpr.eqns))

    @property
    def positions(self) -> range:
        return range(len(self.equations))

    def splice(self, first: int, equations: Sequence[Any]) -> None:
        """Overwrites the equations from position `first` on, in time for as many."""
        end, uses = first + len(equations), defaultdict[core.Var, list[int]](list)
        for old in self.equations[first:end]:
            uses.update((each, []) for each in variables(old.invars))
            for each in old.outvars:
                self.defined_at.pop(each, None)
        for nth, equation in enumerate(equations, first):
            self.defined_at.update(dict.fromkeys(equation.outvars, nth))
            for each in variables(equation.invars):
                uses[each].append(nth)
        for variable, positions in uses.items():
            own = self.used_at[variable]
            own[bisect.bisect_left(own, first) : bisect.bisect_left(own, end)] = positions
        self.equations[first:end] = equations

    def producer(self, atom: Any) -> core.JaxprEqn | None:
        """Returns None for an argument or a literal."""
        nth = self.defined_at.get(atom) if isinstance(atom, core.Var) else None
        return None if nth is None else self.equations[nth]

    def consumers(self, variable: core.Var) -> list[core.JaxprEqn | None]:
        """Returns one for each use. None stands for the jaxpr's caller."""
        count = len(self.equations)
        return [self.equations[nth] if nth < count else None for nth in self.used_at[variable]]

    def only_consumer(self, variable: core.Var) -> core.JaxprEqn | None:
        return self.consumers(variable)[0] if len(self.used_at[variable]) == 1 else None

    def is_range(self, atom: Any) -> bool:
        """Says whether it is 0, 1, 2 and so on, which as a scan's xs number the steps."""
        producer = self.producer(atom)
        return producer is not None and producer.primitive is lax.iota_p and rank(atom) == 1

    def producers_of(self, nth: int) -> list[int]:
        operands = variables(self.equations[nth].invars)
        return [self.defined_at[each] for each in operands if each in self.defined_at]

    def consumers_of(self, nth: int) -> list[int]:
        uses = (x for each in self.equations[nth].outvars for x in self.used_at[each])
        return [*dict.fromkeys(uses)]


def count_bytes(atom: Any) -> int:
    """A token, and an array of symbolic size, count as nothing."""
    size = math.prod(getattr(atom.aval, "shape", [0]))
    return int(size) * atom.aval.dtype.itemsize if isinstance(size, _WHOLE) and size else 0


def rank(atom: Any) -> int:
    return len(getattr(atom.aval, "shape", ()))


def variables(atoms: Iterable[Any]) -> Iterator[core.Var]:
    return (atom for atom in atoms if isinstance(atom, core.Var))


def without_dead_equations(jaxpr: core.Jaxpr) -> core.Jaxpr:
    equations, live = [], set(variables(jaxpr.outvars))
    for equation in reversed(jaxpr.eqns):
        if equation.effects or live.intersection(equation.outvars):
            equations.append(equation)
            live.update(variables(equation.invars))
    return jaxpr.replace(eqns=equations[::-1])
