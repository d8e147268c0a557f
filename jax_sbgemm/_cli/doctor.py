"""`sbgemm doctor`: what is installed, whether it works, and the remedy where it does not."""

import functools
import importlib.metadata
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from tabulate import tabulate

from jax_sbgemm import __version__, _cache
from jax_sbgemm._api.gemm import gemm
from jax_sbgemm._cli import reference
from jax_sbgemm._compat import backends
from jax_sbgemm._cpu import llvm
from jax_sbgemm._cpu import runtime as cpu_runtime
from jax_sbgemm._cuda import driver, runtime
from jax_sbgemm._extension import Missing, NativeError, native_module
from jax_sbgemm._rewrite import hook
from jax_sbgemm._routes import machine
from jax_sbgemm._routes.choice import ROUTES
from jax_sbgemm._routes.route import NATIVE_ROUTES

OK, ABSENT, BROKEN = "ok", "absent", "BROKEN"


def run() -> int:
    """Fails only for what is installed and broken."""
    checks: dict[str, Callable[[], str]] = {
        "jax-sbgemm": lambda: __version__,
        "JAX": _jax,
        "native module": _native_module,
        "CPU": _cpu,
        "driver": lambda: f"supports CUDA {driver.version()}",
        "GPU": _gpu,
        "cuBLAS": lambda: "{1} at {0}".format(*runtime.cublas()),
        "NVRTC": _nvrtc,
        "kernel cache": _kernel_cache,
        **{f"route {route}": functools.partial(_route, route) for route in ROUTES},
        "accelerate": _accelerate,
    }
    rows = [(name, *_outcome(check)) for name, check in checks.items()]
    print(tabulate(rows, tablefmt="plain"))
    return int(any(status == BROKEN for _, status, _ in rows))


def _outcome(check: Callable[[], str]) -> tuple[str, str]:
    try:
        return OK, check()
    except Missing as error:
        return ABSENT, str(error)
    except Exception as error:  # Whatever it is, reporting it is this command's job.
        return BROKEN, str(error)


def _jax() -> str:
    jaxlib = importlib.metadata.version("jaxlib")
    return f"jax {jax.__version__}, jaxlib {jaxlib}, default backend {jax.default_backend()}"


def _native_module() -> str:
    major, minor = native_module().ffi_version
    return f"built on FFI headers {major}.{minor}"


def _cpu() -> str:
    cpu = cpu_runtime.prepare()
    return f"{cpu.name}, with vectors of {8 * cpu.vector_bytes} bits, by LLVM {llvm.version()}"


def _gpu() -> str:
    gpu, devices = runtime.gpu(), backends.cuda_devices()
    return f"{len(devices)} x {devices[0].device_kind}, sm_{gpu.capability}, {gpu.sm_count} SMs"


def _nvrtc() -> str:
    nvrtc = runtime.nvrtc()
    nvrtc.compile('extern "C" __global__ void probe() {}', {}, ["--gpu-architecture=sm_80"])
    return f"{nvrtc.version} at {nvrtc.file}"


def _kernel_cache() -> str:
    try:
        _cache.create()
        tempfile.TemporaryFile(dir=_cache.directory()).close()
    except OSError as error:
        raise Missing(
            f"{error}, so each process compiles its kernels anew. Point SBGEMM_CACHE_DIR at a "
            "folder that only you can write"
        ) from None
    return f"{len(_cache.entries())} entries in {_cache.directory()}"


def _route(route: Any) -> str:
    platform = backends.default_platform()
    if route in NATIVE_ROUTES and (route, platform) != ("kernel", "cpu"):
        runtime.gpu()
        runtime.prepare(route)
    a, b, c = np.random.default_rng(0).standard_normal((3, 100, 5, 5), np.float32)
    options: dict[str, Any] = {"alpha": 0.5, "beta": 2.0, "transpose": "NT"}
    try:
        result = gemm(a, b, c, route=route, **options)
    except NotImplementedError as refusal:
        # A refusal that is no loss means a GPU too old for the route.
        lost = dict(machine.describe(platform).unavailable).get(route)
        raise (NativeError(lost) if lost else Missing(str(refusal))) from None
    if not reference.agrees(result, a, b, c, **options):
        raise ArithmeticError("its result differs from NumPy's; please report this")
    return "agrees with NumPy"


def _accelerate() -> str:
    if obstacle := hook.obstacle():
        raise RuntimeError(hook.remedy(obstacle))
    return "rewrites a program as it is lowered"
