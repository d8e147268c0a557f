"""JAX's backends and devices."""

import re
from typing import Any

from jax.extend import backend

from jax_sbgemm._compat.versions import private


def cuda_devices() -> list[Any]:
    """This process's NVIDIA GPUs. Starts JAX's backends."""
    client = backend.backends().get("cuda")
    return client.local_devices() if client else []


def cuda_majors() -> tuple[int, ...]:
    """The major version of JAX's CUDA plugin or, without one, those we know."""
    client = backend.backends().get("cuda")
    version = client and re.search(r"cuda (\d+)", client.platform_version)
    return (int(version[1]) // 1000,) if version else (13, 12)


def default_platform() -> str:
    device = backend.get_default_device()
    return "cuda" if device in cuda_devices() else device.platform


def has_started() -> bool:
    """Whether JAX has started its backends, after which it takes no more settings for them."""
    return private("jax._src.xla_bridge", "backends_are_initialized", lambda: True)()
