"""Readies each native route on first use: its libraries, then its handler.

Nothing here runs at import, so no installation, however broken, can keep JAX from starting.
"""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path

from jax_sbgemm._compat import backends
from jax_sbgemm._cuda import driver, libraries
from jax_sbgemm._cuda.nvrtc import Nvrtc
from jax_sbgemm._extension import Missing, NativeError, native_module, register
from jax_sbgemm._ir import Gpu

# Raise a target's version whenever its attributes change: JAX's persistent cache outlives us.
KERNEL_TARGET = "jax_sbgemm_kernel_v3"
CUBLAS_TARGET = "jax_sbgemm_cublas_v1"
GEAM_TARGET = "jax_sbgemm_geam_v1"


@functools.cache
def gpu() -> Gpu:
    devices = backends.cuda_devices()
    if not devices:
        raise Missing(f"JAX sees no NVIDIA GPU; if there is one, {libraries.INSTALL_CUDA}")
    return driver.describe_gpu(devices[0].local_hardware_id)


@functools.cache
def nvrtc() -> Nvrtc:
    return Nvrtc(backends.cuda_majors())


def cublas() -> tuple[Path, str]:
    """Its file and its version."""
    library = libraries.load("cublas", backends.cuda_majors())
    numbers = [ctypes.c_int() for _ in range(3)]
    for field, number in enumerate(numbers):
        libraries.entry_point(library, "cublasGetProperty")(field, ctypes.byref(number))
    version = ".".join(str(number.value) for number in numbers)
    return libraries.file_of(library, "cublasGetProperty"), version


@functools.cache
def prepare(route: str) -> None:
    """Raises NativeError if the route cannot run."""
    native = native_module()
    _open(native.open_driver, libraries.DRIVER)
    if route == "kernel":
        nvrtc()
        register(KERNEL_TARGET, native.kernel_handler(), "CUDA")
    else:
        _open(native.open_cublas, str(cublas()[0]))
        register(CUBLAS_TARGET, native.cublas_handler(), "CUDA")
        register(GEAM_TARGET, native.geam_handler(), "CUDA")


def _open(opener: Callable[[str], None], path: str) -> None:
    try:
        opener(path)
    except RuntimeError as error:
        raise NativeError(f"cannot use {path}: {error}") from None
