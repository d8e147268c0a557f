"""What is inside a jaxpr's equations."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import partial_eval

from jax_sbgemm._compat import platforms
from jax_sbgemm._compat.spmd import is_unreduced
from jax_sbgemm._compat.tags import REGIONS_TAG, TAG
from jax_sbgemm._compat.versions import private

_BODY_OF_CALL = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
_BODY = _BODY_OF_CALL | {"scan": "jaxpr", "while": "body_jaxpr"}


def traced(f: Callable[..., Any], *arguments: Any) -> Any:
    """The closed jaxpr that lowering would get. JAX first expands its high-level primitives."""
    closed = jax.make_jaxpr(f)(*arguments)
    expand = private("jax._src.interpreters.partial_eval", "lower_jaxpr2", None)
    return expand(closed) if expand and closed.jaxpr.is_high else closed


def live_jaxpr(closed_jaxpr: Any) -> Any:
    """Without the equations that no result depends on, as lowering sees it."""
    jaxpr = closed_jaxpr.jaxpr
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0]


def inner_jaxprs(equation: Any) -> Iterator[Any]:
    """Yields those that run on arrays: not a scatter's, nor a linear solve's for derivatives."""
    params = {} if "update_jaxpr" in equation.params else equation.params
    is_solve = equation.primitive is jax.lax.linear_solve_p
    return core.jaxprs_in_params({"solve": params["jaxprs"].solve} if is_solve else params)


def plain_body(equation: Any) -> Any:
    """The jaxpr of such a call as `called` takes, if it has no constants."""
    closed = called(equation)
    return closed.jaxpr if closed and not closed.consts else None


def called(equation: Any) -> Any:
    """The closed jaxpr of a call that does nothing but run it, once derivatives are taken."""
    name, params = equation.primitive.name, equation.params
    has_other_metadata = set(equation.ctx.xla_metadata or ()) - {TAG, REGIONS_TAG}
    if name not in _BODY_OF_CALL or equation.effects or has_other_metadata:
        return None
    if name == "jit":
        shardings = (*params["in_shardings"], *params["out_shardings"])
        layouts = (*params["in_layouts"], *params["out_layouts"])
        if any(isinstance(each, jax.sharding.Sharding) for each in shardings) or any(layouts):
            return None
        if params["compiler_options_kvs"] or getattr(params["inline"], "name", "") == "XLA_LATE":
            return None
    return body(equation)


def what_runs(equation: Any) -> tuple[Any, Sequence[Any]]:
    """The closed jaxpr and the arguments of a call, a linear solve or a switch on the platform.

    The jaxpr is None for any other equation.
    """
    params, operands = equation.params, list(equation.invars)
    if equation.primitive is jax.lax.linear_solve_p:
        lengths = params["const_lengths"]
        own = operands[lengths.matvec + lengths.vecmat :][: lengths.solve]
        return params["jaxprs"].solve, own + operands[sum(lengths) :]
    if equation.primitive is jax.lax.cond_p and params.get("branches_platforms"):
        nth = index_of_platform(params["branches_platforms"])
        return None if nth is None else params["branches"][nth], operands[1:]
    return called(equation), operands


def index_of_platform(cases: Sequence[Sequence[str] | None]) -> int | None:
    """Picks a case of a switch on the platform. None stands for the default, which is last."""
    fitting = (nth for nth, own in enumerate(cases) if own is None or platforms.planned() in own)
    return next(fitting, None)


def checkpointed(equation: Any) -> Any:
    """The jaxpr of a `jax.checkpoint` without effects, or None."""
    is_checkpoint = equation.primitive.name in ("remat2", "checkpoint")
    return equation.params["jaxpr"] if is_checkpoint and not equation.effects else None


def is_plain_scan(equation: Any) -> bool:
    """Its arrays' ranks say which are stacked, so the parameters that count them go unread."""
    known = ("jaxpr", "length", "reverse", "unroll", "num_consts", "num_carry", "ft_in", "ft_out")
    is_scan = equation.primitive is jax.lax.scan_p
    return is_scan and is_plain(equation, known) and not body(equation).consts


def is_plain_while(equation: Any) -> bool:
    known = ("cond_jaxpr", "body_jaxpr", "cond_nconsts", "body_nconsts")
    if equation.primitive is not jax.lax.while_p or not is_plain(equation, known):
        return False
    return not (equation.effects or equation.params["cond_jaxpr"].consts or body(equation).consts)


def is_plain_cond(equation: Any) -> bool:
    if equation.primitive is not jax.lax.cond_p or not is_plain(equation, ["branches"]):
        return False
    return not (equation.effects or any(each.consts for each in equation.params["branches"]))


def puts_nowhere(equation: Any) -> bool:
    """Says whether it is a `device_put` that names no device, and so does nothing."""
    is_put = equation.primitive.name == "device_put"
    return is_put and all(each is None for each in equation.params["devices"])


def is_undefined_scalar(equation: Any) -> bool:
    """What a scan's stacks in device memory are filled with."""
    is_empty = equation.primitive.name == "empty2"
    return is_empty and equation.params["memory_space"] == jax.memory.Space.Device


def body(call: Any) -> Any:
    """The closed jaxpr of a loop, or of a call that `called` takes."""
    return call.params[_BODY[call.primitive.name]]


def with_body(call: Any, closed: Any) -> Any:
    return call.replace(params=call.params | {_BODY[call.primitive.name]: closed})


def rebuilt(source: Any, arguments: Any, equations: Any, results: Any) -> Any:
    """Returns a jaxpr that comes from the same function, but has another signature."""
    names = source.debug_info.with_unknown_names()
    return source.replace(invars=arguments, eqns=equations, outvars=results, debug_info=names)


def with_equations(jaxpr: Any, equations: Sequence[Any], results: Sequence[Any]) -> Any:
    """Returns a jaxpr of these alone. It is only for analysis, as it declares no arguments."""
    names = jaxpr.debug_info.with_unknown_names()
    return core.Jaxpr([], [], results, equations, debug_info=names)


def all_equations(jaxpr: Any) -> Iterator[Any]:
    """Those of inner jaxprs too, each of which is visited once."""
    seen, unvisited = {jaxpr}, [jaxpr]
    while unvisited:
        for equation in unvisited.pop().eqns:
            yield equation
            unvisited += (new := set(inner_jaxprs(equation)) - seen)
            seen |= new


def shardings(jaxpr: Any) -> Iterator[Any]:
    """Those that inner jits and sharding constraints ask for; some are only placeholders."""
    for equation in all_equations(jaxpr):
        yield from equation.params.get("in_shardings", ())
        yield from equation.params.get("out_shardings", ())
        yield equation.params.get("sharding")


def is_plain(equation: Any, known: Sequence[str]) -> bool:
    """Whether `known` names all that it asks for, unlike a newer JAX's `reduction_order`."""
    given = {name for name, value in equation.params.items() if value is not None}
    avals = (atom.aval for atom in (*equation.invars, *equation.outvars))
    return given <= {*known, "out_sharding"} and not any(map(is_unreduced, avals))
