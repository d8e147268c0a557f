"""Puts the rewrite between JAX and the lowering of each jaxpr, and sees that it can do no harm."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass

import jax
from jax.extend import core
from jax.extend.core.primitives import jit_p
from jax.interpreters import mlir

from jax_sbgemm import _compat
from jax_sbgemm._rewrite.rerouting import reroute
from jax_sbgemm._rewrite.stacking import rewrite_scans


@dataclass
class _Lowering:
    """Of one program, whose inner jaxprs are lowered while the outer ones still are."""

    ends_in_memory: bool = True
    entered: bool = False
    failed: bool = False


_lowering: ContextVar[_Lowering | None] = ContextVar("lowering", default=None)


@functools.cache
def install() -> str:
    """Has jaxprs rewritten from now on. Returns why that cannot be, or nothing."""
    try:
        _compat.wrap_lowering(_rewritten)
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


def passes_ends_on(jaxpr: core.Jaxpr) -> bool:
    """Whether it only calls a jitted function, whose arguments and results are then its own."""
    return [each.primitive for each in jaxpr.eqns] == [jit_p]


def warn_of_failure(error: Exception) -> None:
    warnings.warn(
        f"jax_sbgemm failed to rewrite a program ({error!r}), so it runs as it was written. "
        "Please report this.",
        RuntimeWarning,
        stacklevel=1,
    )


def _is_heeded() -> bool:
    _lowering.set(lowering := _Lowering())
    negate = jax.jit(_compat.tagging()(lambda x: jax.lax.neg(x)))
    text = negate.lower(jax.ShapeDtypeStruct((), "float32")).as_text()
    return lowering.entered and _compat.TAG not in text


@contextlib.contextmanager
def _rewritten(jaxpr: core.Jaxpr, module: mlir.ModuleContext) -> Iterator[core.Jaxpr]:
    lowering = _lowering.get() or _Lowering()
    ends_in_memory, lowering.entered = lowering.ends_in_memory, True
    if not lowering.failed:
        try:
            jaxpr = _rewrite(jaxpr, module, ends_in_memory)
        except Exception as error:  # Whatever it is, the program is right without us.
            lowering.failed = True
            warn_of_failure(error)
    lowering.ends_in_memory = ends_in_memory and passes_ends_on(jaxpr)
    token = _lowering.set(lowering)
    try:
        yield jaxpr
    finally:
        _lowering.reset(token)
        lowering.ends_in_memory = ends_in_memory


def _rewrite(jaxpr: core.Jaxpr, module: mlir.ModuleContext, ends_in_memory: bool) -> core.Jaxpr:
    jaxpr = reroute(jaxpr, module, ends_in_memory)
    return rewrite_scans(jaxpr, lambda body, in_memory: reroute(body, module, in_memory))
