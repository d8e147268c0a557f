"""Whether XLA has been asked for the same bits in every run."""

import functools
import os
import re
from typing import Any

import jax

_OPTION = re.compile(r"xla_gpu_\w*determinis\w+(?!\w|=(false|0)\b)", re.IGNORECASE)


def is_asked_for() -> bool:
    by_jit = _by_jit.cache_info().currsize and _by_jit().value
    return bool(by_jit or _OPTION.search(os.environ.get("XLA_FLAGS", "")))


def watch_compiler_options() -> None:
    """From now on, lowering knows those of its `jit`. Raises AttributeError if it cannot."""
    from jax._src.interpreters import pxla

    lower = pxla.lower_sharding_computation

    @functools.wraps(lower)
    def lower_with_options(*args: Any, **kwargs: Any) -> Any:
        options = kwargs.get("compiler_options_kvs", ())
        if not any(_OPTION.search(f"{name}={value}") for name, value in options):
            return lower(*args, **kwargs)
        with _by_jit()(True):
            return lower(*args, **kwargs)

    pxla.lower_sharding_computation = lower_with_options


@functools.cache
def _by_jit() -> Any:
    """It is part of the key of JAX's caches, which do not tell lowerings apart by their options."""
    return jax.make_user_context(False)
