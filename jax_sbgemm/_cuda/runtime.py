"""Readies each native route on first use: its libraries, then its handler.

Nothing here runs at import, so no installation, however broken, can keep JAX from starting.
"""

import ctypes
import functools
import importlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import jax

from jax_sbgemm._compat import backends, versions
from jax_sbgemm._cuda import driver, libraries
from jax_sbgemm._cuda.libraries import CudaError
from jax_sbgemm._cuda.nvrtc import Nvrtc
from jax_sbgemm._ir import Gpu

# Raise a target's version whenever its attributes change: JAX's persistent cache outlives us.
KERNEL_TARGET = "jax_sbgemm_kernel_v3"
CUBLAS_TARGET = "jax_sbgemm_cublas_v1"
GEAM_TARGET = "jax_sbgemm_geam_v1"


@functools.cache
def gpu() -> Gpu:
    devices = backends.cuda_devices()
    if not devices:
        raise libraries.Missing(
            f"JAX sees no NVIDIA GPU; if there is one, {libraries.INSTALL_CUDA}"
        )
    return driver.describe_gpu(devices[0].local_hardware_id)


@functools.cache
def native_module() -> ModuleType:
    try:
        module = importlib.import_module("jax_sbgemm._native")
    except ImportError as error:
        raise CudaError(
            f"the native module does not load ({error}); reinstall jax-sbgemm, with "
            "`pip install -e` if Python starts in the checkout's root"
        ) from None
    built, running = module.ffi_version, versions.ffi_version()
    if built[0] != running[0] or built > running:
        raise CudaError(
            f"jax-sbgemm was built on FFI headers {built[0]}.{built[1]}, and this jaxlib has "
            f"{running[0]}.{running[1]}; upgrade JAX, or reinstall jax-sbgemm with build isolation"
        )
    return module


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
    """Raises CudaError if the route cannot run."""
    native = native_module()
    _open(native.open_driver, libraries.DRIVER)
    if route == "kernel":
        nvrtc()
        _register(KERNEL_TARGET, native.kernel_handler())
    else:
        _open(native.open_cublas, str(cublas()[0]))
        _register(CUBLAS_TARGET, native.cublas_handler())
        _register(GEAM_TARGET, native.geam_handler())


def _open(opener: Callable[[str], None], path: str) -> None:
    try:
        opener(path)
    except RuntimeError as error:
        raise CudaError(f"cannot use {path}: {error}") from None


def _register(target: str, stages: dict[str, object]) -> None:
    try:
        jax.ffi.register_ffi_target(target, stages, platform="CUDA")
    except RuntimeError as error:
        raise CudaError(f"XLA rejected the handler: {error}") from None
