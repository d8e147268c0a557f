"""The native module, which has the handlers of XLA's calls."""

import functools
import importlib
from types import ModuleType

import jax

from jax_sbgemm._compat import versions


class NativeError(RuntimeError):
    """A library or a compiler is missing or does not work."""


class Missing(NativeError):
    """Something is not installed, as against broken."""


@functools.cache
def native_module() -> ModuleType:
    try:
        module = importlib.import_module("jax_sbgemm._native")
    except ImportError as error:
        raise NativeError(
            f"the native module does not load ({error}); reinstall jax-sbgemm, with "
            "`pip install -e` if Python starts in the checkout's root"
        ) from None
    built, running = module.ffi_version, versions.ffi_version()
    if built[0] != running[0] or built > running:
        raise NativeError(
            f"jax-sbgemm was built on FFI headers {built[0]}.{built[1]}, and this jaxlib has "
            f"{running[0]}.{running[1]}; upgrade JAX, or reinstall jax-sbgemm with build isolation"
        )
    return module


def register(target: str, handler: object, platform: str) -> None:
    try:
        jax.ffi.register_ffi_target(target, handler, platform=platform)
    except RuntimeError as error:
        raise NativeError(f"XLA rejected the handler: {error}") from None
