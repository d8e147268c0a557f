"""Works out what is known when compiling and exact: integers, bools, and the choices they make."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend import core

from jax_sbgemm._compat import jaxprs, tags
from jax_sbgemm._ir import dtypes
from jax_sbgemm._jaxprs.flattening import Opened, append_copy, substituted

ON_INTEGERS: dict[str, Callable[..., Any]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal, "max": np.maximum, "min": np.minimum},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    "clamp": lambda low, x, high: np.minimum(np.maximum(low, x), high),
}
_INVERSES = {"random_unwrap": "random_wrap", "random_wrap": "random_unwrap"}


def fold(jaxpr: core.Jaxpr, flatten: Callable[[core.Jaxpr], core.Jaxpr]) -> core.Jaxpr:
    """Leaves dead equations behind. `flatten` opens a branch that is known to be taken."""
    folder = _Folder(flatten)
    for equation in jaxpr.eqns:
        folder.add(equation)
    return jaxpr.replace(eqns=folder.equations, outvars=substituted(jaxpr.outvars, folder.renamed))


class _Folder:
    def __init__(self, flatten: Callable[[core.Jaxpr], core.Jaxpr]) -> None:
        self.equations, self.renamed = list[core.JaxprEqn](), dict[core.Var, Any]()
        self._flatten, self._producers = flatten, dict[core.Var, Any]()

    def add(self, equation: Any) -> None:
        equation = equation.replace(invars=substituted(equation.invars, self.renamed))
        if tags.allows_regions(equation) and not equation.effects:
            if equation.primitive.name == "cond" and (results := self._branch(equation)):
                self.renamed.update(zip(equation.outvars, results, strict=True))
                return
            if len(equation.outvars) == 1 and (same := self._same(equation)):
                (result,) = equation.outvars
                if same.aval.update(weak_type=result.aval.weak_type) == result.aval:
                    self.renamed[result] = same
                    return
        self.equations.append(equation)
        self._producers.update(dict.fromkeys(equation.outvars, equation))

    def _branch(self, cond: Any) -> list[Any]:
        """Adds the equations of the branch that it takes, if that is known. Returns its results."""
        closed = self._case(cond.invars[0], cond.params["branches"])
        if not closed or closed.consts or not jaxprs.is_plain(cond, ["branches"]):
            return []
        inner = list[core.JaxprEqn]()
        results = append_copy(inner, cond, Opened(self._flatten(closed.jaxpr), cond.invars[1:]))
        for each in inner:
            self.add(each)
        return substituted(results, self.renamed)

    def _same(self, equation: Any) -> Any:
        """Returns an earlier variable or a literal that equals its one result, or None."""
        name, operands = equation.primitive.name, equation.invars
        if name in _INVERSES:
            return self._behind(operands[0], _INVERSES[name])
        if name == "select_n":
            which, first, *others = operands
            is_moot = all(each is first for each in others)
            return first if is_moot else self._case(which, operands[1:])
        aval = equation.outvars[0].aval
        if not all(isinstance(each, core.Literal) for each in operands) or not _is_plain(aval):
            return None
        if name == "copy" and aval.size == 0:
            return operands[0]
        is_scalar = not aval.shape and all(_is_plain(x.aval) and not x.aval.shape for x in operands)
        value = _value(equation) if is_scalar else None
        return None if value is None else core.Literal(np.asarray(value, aval.dtype), aval)

    def _behind(self, atom: Any, name: str) -> Any:
        producer = self._producers.get(atom) if isinstance(atom, core.Var) else None
        return producer.invars[0] if producer and producer.primitive.name == name else None

    def _case(self, which: Any, cases: Sequence[Any]) -> Any:
        """Returns the case that a literal, or a broadcast of one, picks."""
        while source := self._behind(which, "broadcast_in_dim"):
            which = source
        if not isinstance(which, core.Literal) or np.ndim(which.val):
            return None
        nth = int(np.asarray(which.val))
        return cases[nth] if 0 <= nth < len(cases) else None


def _is_plain(aval: Any) -> bool:
    dtype = getattr(aval, "dtype", None)
    return isinstance(dtype, np.dtype) and (dtype == np.bool_ or dtypes.is_standard(dtype))


@np.errstate(all="ignore")
def _value(equation: Any) -> Any:
    """Returns the result of an equation on scalar literals, or None unless it is exact."""
    name, dtype = equation.primitive.name, equation.outvars[0].aval.dtype
    values = [np.asarray(each.val).astype(each.aval.dtype) for each in equation.invars]
    if jaxprs.is_undefined_scalar(equation):
        return 0
    if name == "platform_index":
        return jaxprs.index_of_platform(equation.params["platforms"])
    if name == "nextafter" and not dtypes.is_half(dtype):
        return np.nextafter(*values)
    are_integers = all(each.dtype.kind in "biu" for each in values)
    if name == "convert_element_type" and values[0].dtype.kind != "c":
        converted, wraps = values[0].astype(dtype), are_integers and dtype.kind in "biu"
        return converted if wraps or converted.item() == values[0].item() else None
    if name in ON_INTEGERS and are_integers and jaxprs.is_plain(equation, []):
        return ON_INTEGERS[name](*values)
    return None
