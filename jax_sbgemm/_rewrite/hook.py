"""Puts the rewrite between JAX and the lowering of each jaxpr, and sees that it can do no harm.

A lowering rule for `dot_general` would not do, as it sees no consumer of the product. Nor would an
interpreter at trace time, which misses the custom derivative rules that are traced later.
"""

import contextlib
import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass, field

import jax
from jax.extend import core
from jax.extend.core.primitives import jit_p
from jax.interpreters import mlir

from jax_sbgemm._compat import determinism, tags
from jax_sbgemm._jaxprs.dataflow import Place
from jax_sbgemm._jaxprs.faults import warn_of_failure
from jax_sbgemm._rewrite.rerouting import Rerouter


@dataclass
class _Lowering:
    """The lowering of one program. Its inner jaxprs are lowered within the outer ones."""

    place: Place = Place.PROGRAM
    entered: bool = False
    failed: bool = False
    rerouters: dict[int, Rerouter] = field(default_factory=dict)  # By the `id` of their modules.


_lowering: ContextVar[_Lowering | None] = ContextVar("lowering", default=None)


@functools.cache
def install() -> str:
    """Has jaxprs rewritten from now on. Returns why that cannot be, or nothing."""
    try:
        determinism.watch_compiler_options()
        tags.wrap_lowering(_rewritten)
    except (ImportError, AttributeError, TypeError) as error:
        return str(error)
    return ""


def obstacle() -> str:
    """Why the rewrite has no effect, as a trial lowering shows; empty if it has. Starts JAX."""
    if reason := install():
        return reason
    # A new thread is free of the caller's trace and mesh.
    with ThreadPoolExecutor(1) as thread:
        trial = thread.submit(_is_heeded)
    if error := trial.exception():
        return f"a trial lowering failed with {error!r}"
    return "" if trial.result() else "JAX lowers programs without the function that it wraps"


def remedy(obstacle: str) -> str:
    return (
        f"accelerate does not work with jax {jax.__version__} ({obstacle}), so the function runs "
        "as it is. Upgrade jax-sbgemm, or call its matmul and einsum directly."
    )


def place_within(jaxpr: core.Jaxpr, place: Place) -> Place:
    """Returns the place of a jaxpr's calls. A lone jitted call has the jaxpr's own."""
    return place if [each.primitive for each in jaxpr.eqns] == [jit_p] else Place.CALL


def _is_heeded() -> bool:
    _lowering.set(lowering := _Lowering())
    negate = jax.jit(tags.tagging()(lambda x: jax.lax.neg(x)))
    text = negate.lower(jax.ShapeDtypeStruct((), "float32")).as_text()
    return lowering.entered and tags.TAG not in text


@contextlib.contextmanager
def _rewritten(jaxpr: core.Jaxpr, module: mlir.ModuleContext) -> Iterator[core.Jaxpr]:
    lowering = _lowering.get() or _Lowering()
    place, lowering.entered = lowering.place, True
    if not lowering.failed:
        try:
            if id(module) not in lowering.rerouters:
                lowering.rerouters[id(module)] = Rerouter(module)
            jaxpr = lowering.rerouters[id(module)].rewrite(jaxpr, place)
        except Exception as error:  # Whatever it is, the program is right without us.
            lowering.failed = True
            warn_of_failure(error)
    lowering.place = place_within(jaxpr, place)
    token = _lowering.set(lowering)
    try:
        yield jaxpr
    finally:
        _lowering.reset(token)
        lowering.place = place
