"""From a kernel's stub to its cubin, through the caches."""

from __future__ import annotations

import functools
import hashlib
import re

from jax_sbgemm._cuda import cache, source
from jax_sbgemm._cuda.nvrtc import Nvrtc

_FEWER_BLOCKS = (0, 1, 3)


def options(capability: int) -> list[str]:
    # A cubin, since an older driver cannot take a newer compiler's PTX.
    return [
        f"--gpu-architecture=sm_{capability}",
        "--std=c++20",
        "--device-as-default-execution-space",
        "--ptxas-options=--verbose",
        "--diag-suppress=177",  # Each kernel leaves some of the plan's constants unused.
    ]


@functools.lru_cache(maxsize=1024)
def cubin(nvrtc: Nvrtc, stub: str, capability: int) -> bytes:
    inputs = (nvrtc.identity, options(capability), _FEWER_BLOCKS, source.headers(), stub)
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()
    if cached := cache.read(key):
        return cached
    compiled, _ = compile_stub(nvrtc, stub, capability)
    cache.write(key, compiled)
    return compiled


def compile_stub(nvrtc: Nvrtc, stub: str, capability: int) -> tuple[bytes, str]:
    """The planner only estimates registers. If they spill, fewer blocks get to share them."""
    for fewer in _FEWER_BLOCKS:
        flags = [*options(capability), f"--define-macro=FEWER_BLOCKS={fewer}"]
        compiled, log = nvrtc.compile(stub, source.headers(), flags)
        if not re.search(r"[1-9]\d* bytes spill stores", log):
            break
    return compiled, log
