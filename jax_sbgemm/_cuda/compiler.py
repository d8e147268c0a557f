"""From a kernel's stub to its cubin, through the caches."""

from __future__ import annotations

import functools
import hashlib

from jax_sbgemm._cuda import cache, source
from jax_sbgemm._cuda.nvrtc import Nvrtc


def options(capability: int) -> list[str]:
    # A cubin, since an older driver cannot take a newer compiler's PTX.
    return [
        f"--gpu-architecture=sm_{capability}",
        "--std=c++20",
        "--device-as-default-execution-space",
        "--diag-suppress=177",  # Each kernel leaves some of the plan's constants unused.
    ]


@functools.lru_cache(maxsize=1024)
def cubin(nvrtc: Nvrtc, stub: str, capability: int) -> bytes:
    inputs = (nvrtc.identity, options(capability), source.headers(), stub)
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()
    if cached := cache.read(key):
        return cached
    compiled, _ = nvrtc.compile(stub, source.headers(), options(capability))
    cache.write(key, compiled)
    return compiled
