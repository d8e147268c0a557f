"""Builds a scan's parameters and types, which differ from one JAX to the next."""

from typing import Any

from jax.extend import core

from jax_sbgemm._compat.versions import private


def parameters(like: Any, body: core.Jaxpr, constants: int, carry: int) -> dict[str, Any]:
    """Returns those of the scan `like`, for another body with so many constants and carries."""
    params = like.params | {"jaxpr": core.ClosedJaxpr(body, [])}
    if "ft_in" not in params:
        return params | {"num_consts": constants, "num_carry": carry}
    pack, nones = (private("jax._src.flattree", name, None) for name in ("pack", "nones"))
    xs, ys = len(body.invars) - constants - carry, len(body.outvars) - carry
    return params | {
        "ft_in": pack((nones(constants), nones(carry), nones(xs))),
        "ft_out": pack((nones(carry), nones(ys))),
    }


def stacked(aval: Any, length: int) -> Any:
    """Returns the type of a scan's result, from that of one step's slice."""
    return core.unmapped_aval(length, 0, aval)


def sliced(aval: Any) -> Any:
    """Returns the type of one step's slice."""
    return core.mapped_aval(aval.shape[0], 0, aval)
