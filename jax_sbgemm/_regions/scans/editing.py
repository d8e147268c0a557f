"""A scan in parts that can be edited, and then put together again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax import lax
from jax.extend import core

from jax_sbgemm._compat import jaxprs, scans
from jax_sbgemm._jaxprs.dataflow import Dataflow, variables, without_dead_equations
from jax_sbgemm._jaxprs.flattening import Opened, append_copy, append_traced
from jax_sbgemm._regions import ops
from jax_sbgemm._regions.form import loops, opening

Equations = list[core.JaxprEqn]


class Carry(NamedTuple):
    initial: Any  # Outside the scan, as `final` is.
    old: Any
    new: Any
    final: core.Var


@dataclass
class Scan:
    source: Any  # The equation that it was taken from.
    body: Equations
    constants: dict[core.Var, Any]  # For a variable of the body, the operand.
    carry: list[Carry]
    xs: dict[core.Var, Any]  # Likewise.
    ys: dict[Any, Any]  # For a result, what the body stacks in it.

    @classmethod
    def of(cls, scan: Any) -> "Scan":
        """Takes apart a scan that `is_editable`. Each call gives the body new variables."""
        jaxpr = opening.simplified_for_kernel(jaxprs.body(scan).jaxpr)
        arguments, body = list[Any](core.Var(each.aval) for each in jaxpr.invars), Equations()
        results = append_copy(body, scan, Opened(jaxpr, arguments))
        operands, outputs = [*zip(arguments, scan.invars, strict=True)], scan.outvars
        xs = {x: outer for x, outer in operands if outer.aval.ndim > x.aval.ndim}
        ys = {y: x for y, x in zip(outputs, results, strict=True) if y.aval.ndim > x.aval.ndim}
        end = len(operands) - len(xs)
        first = end - len(outputs) + len(ys)
        carried = zip(scan.invars[first:end], arguments[first:end], results, outputs, strict=False)
        return cls(scan, body, dict(operands[:first]), [*map(Carry._make, carried)], xs, ys)

    @property
    def length(self) -> int:
        return self.source.params["length"]

    def stack(self, atom: Any) -> core.Var:
        """Returns the result that stacks a value of the body, and adds one if there is none."""
        stacks = (y for y, each in self.ys.items() if each is atom)
        stack = next(stacks, None) or core.Var(scans.stacked(atom.aval, self.length))
        self.ys[stack] = atom
        return stack

    def prune(self, is_read: Callable[[core.Var], Any]) -> None:
        """Drops all that the results which are read do not depend on."""
        self.ys = {y: atom for y, atom in self.ys.items() if is_read(y)}
        finals = (each.old for each in self.carry if is_read(each.final))
        live = self.needed([*self.ys.values(), *finals], across_steps=True)
        self.body = [each for each in self.body if live.intersection(each.outvars)]
        self.carry = [each for each in self.carry if each.old in live]
        self.constants = {x: outer for x, outer in self.constants.items() if x in live}
        self.xs = {x: outer for x, outer in self.xs.items() if x in live}

    def needed(self, atoms: Sequence[Any], across_steps: bool) -> set[core.Var]:
        """Returns the variables of the body that these depend on, themselves included."""
        sources = {x: each.invars for each in self.body for x in each.outvars}
        sources |= {each.old: [each.new] for each in self.carry if across_steps}
        needed, waiting = set[core.Var](), [*variables(atoms)]
        while waiting:
            if (variable := waiting.pop()) not in needed:
                needed.add(variable)
                waiting += variables(sources.get(variable, ()))
        return needed

    def step(self) -> core.Jaxpr:
        arguments = [*self.constants, *(each.old for each in self.carry), *self.xs]
        results = [*(each.new for each in self.carry), *self.ys.values()]
        return loops.jaxpr_of(jaxprs.body(self.source).jaxpr, arguments, self.body, results)

    def equation(self) -> core.JaxprEqn:
        initial, finals = [x.initial for x in self.carry], [x.final for x in self.carry]
        params = scans.parameters(self.source, self.step(), len(self.constants), len(self.carry))
        operands = [*self.constants.values(), *initial, *self.xs.values()]
        return self.source.replace(operands, [*finals, *self.ys], params=params)

    def trace(self, equations: Equations, f: Callable[..., Any], *atoms: Any) -> Any:
        """Appends the equations of `f(*atoms)`, and returns its result."""
        return append_traced(equations, self.source, f, *atoms)

    def copy(self, atom: Any, variable: core.Var) -> core.JaxprEqn:
        return self.source.replace([atom], [variable], lax.copy_p, {})


def is_editable(equation: Any) -> bool:
    """Says whether it is a scan of plain arrays, which a region may take."""
    if not jaxprs.is_plain_scan(equation) or not isinstance(equation.params["length"], int):
        return False
    # Libraries pass an empty array for a term that a model lacks.
    operands = (each for each in equation.invars if 0 not in getattr(each.aval, "shape", ()))
    atoms = [*operands, *equation.outvars]
    return equation.params["length"] > 0 and ops.is_ordinary(equation, atoms)


def with_each_scan(
    jaxpr: core.Jaxpr, rewrite: Callable[[Scan, Dataflow], Equations | None]
) -> core.Jaxpr:
    """Returns the very same jaxpr if `rewrite` gives None for all its scans."""
    dataflow = Dataflow(jaxpr)
    new = {id(x): rewrite(Scan.of(x), dataflow) for x in jaxpr.eqns if is_editable(x)}
    return replaced(jaxpr, {key: each for key, each in new.items() if each is not None})


def replaced(jaxpr: core.Jaxpr, new: dict[int, Equations]) -> core.Jaxpr:
    """`new` is by an equation's `id`."""
    equations = [x for each in jaxpr.eqns for x in new.get(id(each), [each])]
    return without_dead_equations(jaxpr.replace(eqns=equations)) if new else jaxpr
