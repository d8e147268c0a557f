"""Computes only the part of an array that is read, where a slice keeps little of it.

XLA does so within a fused kernel. A region would else write whole results, for one row of each.
"""

from typing import Any

from jax import lax
from jax.extend import core

from jax_sbgemm._jaxprs import views
from jax_sbgemm._jaxprs.dataflow import count_bytes, rank, variables
from jax_sbgemm._jaxprs.flattening import append_traced
from jax_sbgemm._regions import ops
from jax_sbgemm._regions.lower.elementwise import FUNCTIONS
from jax_sbgemm._regions.lower.reductions import REDUCTIONS

Box = tuple[range, ...]  # Along each axis.

_LEAST_SAVED_SHARE = 0.1  # Of the bytes of all results.
# Each has one result. If its parameters hold that one's shape, the name of the parameter.
_NARROWED = {
    **dict.fromkeys((*FUNCTIONS, *REDUCTIONS, "add_any", "select_n", "convert_element_type"), ""),
    **dict.fromkeys(("integer_pow", "dot_general", "transpose", "squeeze", "copy", "slice"), ""),
    **dict.fromkeys(("pad", "concatenate", "stack"), ""),
    "broadcast_in_dim": "shape",
    "reshape": "new_sizes",
}


def narrow(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """Returns the very same jaxpr if that saves little."""
    made, read = _boxes(jaxpr)
    results = [x for each in jaxpr.eqns if each.primitive.name != "slice" for x in each.outvars]
    saved = sum(count_bytes(x) - count_bytes(_part(x, made[x])) for x in results if x in made)
    if saved <= _LEAST_SAVED_SHARE * sum(map(count_bytes, results)):
        return jaxpr
    equations, parts = list[Any](), dict[core.Var, core.Var]()

    def sliced(source: Any, atom: Any, box: Box) -> Any:
        is_narrowed = isinstance(atom, core.Var) and atom in parts
        has, atom = (made[atom], parts[atom]) if is_narrowed else (_whole(atom), atom)
        if box == has:
            return atom
        pairs = zip(box, has, strict=True)
        bounds = [(x[0] - y.start, x[-1] + 1 - y.start, x.step) for x, y in pairs]
        return append_traced(
            equations, source, lambda x: lax.slice(x, *zip(*bounds, strict=True)), atom
        )

    for each, boxes in zip(jaxpr.eqns, read, strict=True):
        if boxes is None:
            equations.append(each)
            continue
        (result,), params = each.outvars, dict(each.params)
        operands = [sliced(each, *pair) for pair in zip(each.invars, boxes, strict=True)]
        new = parts.setdefault(result, _part(result, made[result])) if result in made else result
        if name := _NARROWED[each.primitive.name]:
            params[name] = tuple(map(len, made.get(result) or _whole(result)))
        if each.primitive is lax.slice_p:
            equations.append(each.replace(operands, [new], lax.copy_p, {}))
        else:
            equations.append(each.replace(operands, [new], params=params))
    return jaxpr.replace(eqns=equations)


def _boxes(jaxpr: core.Jaxpr) -> tuple[dict[core.Var, Box], list[list[Box] | None]]:
    """Returns the parts that will do for arrays, and those that each equation reads, unless all."""
    wanted: dict[core.Var, Box | None] = dict.fromkeys(variables(jaxpr.outvars))
    made, read = dict[core.Var, Box](), list[list[Box] | None]()
    for each in reversed(jaxpr.eqns):
        box = wanted.get(each.outvars[0]) if each.primitive.name in _NARROWED else None
        is_slice = each.primitive is lax.slice_p
        found = _narrowed(each, box or _whole(each.outvars[0])) if box or is_slice else None
        read.append(found and found[:-1])
        if found and found[-1] != _whole(each.outvars[0]):
            made[each.outvars[0]] = found[-1]
        for nth, atom in enumerate(each.invars):
            if isinstance(atom, core.Var):
                before = found and wanted.get(atom, found[nth])
                wanted[atom] = _around(atom, before, found[nth]) if found and before else None
    return made, read[::-1]


def _narrowed(equation: Any, box: Box) -> list[Box] | None:
    """Returns the parts of its operands and of its result, or None if it must stay as it is."""
    if not (operation := ops.operation_of(equation)):
        return None
    if window := views.window(equation):
        pairs = zip(box, window, strict=True)
        return [tuple(range(a + x[0] * by, a + x[-1] * by + 1, by) for x, (a, by) in pairs), box]
    if equation.primitive is lax.reshape_p and views.result_axes(equation) is None:
        return None
    if equation.primitive is lax.dot_general_p:
        box = tuple(map(_at_least_two, box, _whole(equation.outvars[0])))
    own = {x: part for x, part in zip(operation.labels[-1], box, strict=True) if x is not None}
    arrays = zip((*equation.invars, *equation.outvars), operation.labels, strict=True)
    return [tuple(map(own.get, labels, _whole(atom))) for atom, labels in arrays]


def _at_least_two(part: range, whole: range) -> range:
    """XLA would fuse a product with a vector into its consumers, and repeat it for each."""
    return (
        part if len(part) > 1 else whole[part.start :][:2] if part.stop < len(whole) else whole[-2:]
    )


def _around(atom: Any, *boxes: Box) -> Box | None:
    """Returns a box that holds them, or None for the whole. An axis halves at least, or stays."""
    own = []
    for whole, *parts in zip(_whole(atom), *boxes, strict=True):
        span = range(min(x[0] for x in parts), max(x[-1] for x in parts) + 1)
        own.append(span if 2 * len(span) <= len(whole) else whole)
    return None if tuple(own) == _whole(atom) else tuple(own)


def _whole(atom: Any) -> Box:
    return tuple(map(range, atom.aval.shape)) if rank(atom) and count_bytes(atom) else ()


def _part(variable: core.Var, box: Box) -> core.Var:
    return core.Var(variable.aval.update(shape=tuple(map(len, box))))
