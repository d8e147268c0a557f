"""What differs from one JAX to the next, and the way to its private names."""

import importlib
import re
from pathlib import Path
from typing import Any

import jax

# For `jax.jit`: puts the equations into the caller's jaxpr, beside their neighbours. From 0.11,
# `True` waits until lowering.
INLINE: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True

# From here, XLA on a CPU makes a good loop of a small real dot.
CPU_LOOPS_OVER_DOTS = jax.__version_info__ >= (0, 12, 2)
# In these, XLA on a CPU may update an array in place by a loop that reads other elements of it.
CPU_OVERWRITES_INPUTS = (0, 11, 1) <= jax.__version_info__ < (0, 12, 2)
# The rules of XLA's simplifier that only some versions have: see _jaxprs/simplifying.
XLA_MERGES_CONSTANTS = jax.__version_info__ < (0, 12, 0)
XLA_SPLITS_LOGS_OF_POWERS = jax.__version_info__ < (0, 12, 1)
CPU_INVERTS_BROADCAST_DIVISORS = jax.__version_info__ < (0, 12, 1)
XLA_MERGES_DIVISIONS = jax.__version_info__ < (0, 12, 2)
XLA_GATHERS_BY_ONE_HOT = jax.__version_info__ >= (0, 12, 1)
# Before this, a gather that fills cuts its indices to 32 bits, so 2^32 + 1 counts as 1.
GATHER_WRAPS_INDICES = jax.__version_info__ < (0, 12, 1)
# From here, XLA on a GPU fuses a normalization along any one axis, and not only along the last.
XLA_NORMALIZES_ANY_AXIS = jax.__version_info__ >= (0, 12, 2)


def private(module: str, name: str, otherwise: Any) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        return otherwise


def ffi_version() -> tuple[int, int]:
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    version = dict(re.findall(r"#define XLA_FFI_API_(MAJOR|MINOR) (\d+)", header))
    return int(version["MAJOR"]), int(version["MINOR"])
