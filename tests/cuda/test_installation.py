"""Importing is harmless, and a missing or broken library costs a route and one warning."""

import doctest
import os
import subprocess
import sys
import warnings
from collections import defaultdict

import jax
import numpy as np
import pytest
from oracle import assert_gemm, operands
from reader import ROOT

import jax_sbgemm as sb
from jax_sbgemm._cli.main import main
from jax_sbgemm._compat import backends, versions
from jax_sbgemm._cpu import runtime as cpu_runtime
from jax_sbgemm._cuda import libraries, runtime
from jax_sbgemm._ir.device import KNOWN_GPUS
from jax_sbgemm._kernels import compiler
from jax_sbgemm._routes import machine


def test_import_starts_no_backend_and_changes_no_setting():
    program = """
import sys, jax
from jax._src import xla_bridge
from jax._src.interpreters import mlir
settings, rules = dict(jax.config.values), dict(mlir._lowerings)
import jax_sbgemm
assert not xla_bridge.backends_are_initialized()
assert jax.config.values == settings
assert all(mlir._lowerings[primitive] is rule for primitive, rule in rules.items())
assert "jax_sbgemm._native" not in sys.modules
"""
    subprocess.run([sys.executable, "-P", "-c", program], check=True)


@pytest.mark.parametrize("name", sb.__all__)
def test_docstring_examples(name):
    (examples,) = doctest.DocTestFinder(recurse=False).find(getattr(sb, name), name, globs={})
    outcome = doctest.DocTestRunner().run(examples)
    assert outcome.attempted and not outcome.failed


def test_the_native_module_links_no_cuda_library():
    linked = subprocess.check_output(["ldd", runtime.native_module().__file__], text=True)
    assert "libc.so" in linked
    assert "libcu" not in linked and "nvrtc" not in linked


@pytest.fixture
def gpu_machine(emulator, monkeypatch, fresh_caches):
    """The real `runtime` and `machine`, on a machine whose driver and cuBLAS are stand-ins."""
    cached = (
        cpu_runtime.prepare,
        runtime.prepare,
        runtime.native_module,
        runtime.nvrtc,
        compiler.compiled,
    )
    monkeypatch.setattr(libraries, "DRIVER", str(emulator.stand_ins))
    monkeypatch.setattr(runtime, "cublas", lambda: (emulator.stand_ins, "0"))
    monkeypatch.setattr(runtime, "gpu", lambda: KNOWN_GPUS["sm_90"])
    monkeypatch.setattr(machine, "_lost", defaultdict(dict))
    monkeypatch.setattr(machine, "_warned", set())
    for function in cached:
        function.cache_clear()
    yield
    for function in cached:
        function.cache_clear()


def lower_for_cuda(dtype, size, **options):
    a = jax.ShapeDtypeStruct((20_000, size, size), dtype)
    traced = jax.jit(lambda a: sb.gemm(a, a, **options)).trace(a)
    return traced.lower(lowering_platforms=("cuda",)).as_text()


def no_nvrtc(monkeypatch):
    monkeypatch.setattr(backends, "cuda_majors", lambda: (99,))


def nvrtc_too_old_for_the_gpu(monkeypatch):
    monkeypatch.setattr(compiler, "options", lambda _: ["--gpu-architecture=sm_990"])


def cublas_lacking_a_symbol(monkeypatch):
    monkeypatch.setattr(runtime, "cublas", lambda: ("libm.so.6", "0"))


def corrupt_driver(monkeypatch):
    monkeypatch.setattr(libraries, "DRIVER", __file__)


def older_jaxlib(monkeypatch):
    monkeypatch.setattr(versions, "ffi_version", lambda: (0, 1))


def no_native_module(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax_sbgemm._native", None)


FAULTS = [
    (no_nvrtc, ["kernel"], r"libnvrtc\.so\.99 was not found; run `pip install"),
    (nvrtc_too_old_for_the_gpu, ["kernel"], "NVRTC_ERROR_INVALID_OPTION"),
    (cublas_lacking_a_symbol, ["cublas"], "has no cublasGetStatusString"),
    (corrupt_driver, ["kernel", "cublas"], "invalid ELF header"),
    (older_jaxlib, ["kernel", "cublas"], "this jaxlib has 0.1; upgrade JAX"),
    (no_native_module, ["kernel", "cublas"], "the native module does not load"),
]


@pytest.mark.no_gpu
def test_a_whole_installation_lowers_to_both_handlers(gpu_machine):
    assert runtime.KERNEL_TARGET in lower_for_cuda("int32", 16)
    assert runtime.CUBLAS_TARGET in lower_for_cuda("bfloat16", 512)


@pytest.mark.no_gpu
@pytest.mark.parametrize(("fault", "lost", "cause"), FAULTS)
def test_a_fault_costs_its_routes_and_one_warning(gpu_machine, monkeypatch, fault, lost, cause):
    monkeypatch.setenv("SBGEMM_CACHE_DIR", "/dev/null/unusable")
    fault(monkeypatch)
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        text = lower_for_cuda("int32", 16) + lower_for_cuda("bfloat16", 512)
        text += lower_for_cuda("float64", 5)
    assert len(caught) == 1
    for route in ("kernel", "cublas"):
        assert (f"jax_sbgemm_{route}" in text) == (route not in lost)
    with pytest.raises(NotImplementedError, match=cause):
        lower_for_cuda("float32", 7, route=lost[0])

    a, b = operands("float32", 3, 3, 3, a_batch=(9,))
    with warnings.catch_warnings(action="error"):
        assert_gemm(sb.gemm(a, b), a, b)


@pytest.mark.no_gpu
@pytest.mark.parametrize(
    "fault", [nvrtc_too_old_for_the_gpu, cublas_lacking_a_symbol, older_jaxlib]
)
def test_doctor_fails_on_what_is_broken(gpu_machine, monkeypatch, capsys, fault):
    describe = machine.describe
    monkeypatch.setattr(machine, "describe", lambda _: describe("cuda"))
    fault(monkeypatch)
    assert main(["doctor"]) == 1
    assert "route " in next(
        line for line in reversed(capsys.readouterr().out.splitlines()) if "BROKEN" in line
    )


@pytest.mark.no_gpu
def test_a_failed_launch_is_an_exception(native, monkeypatch):
    monkeypatch.setattr(compiler, "compiled", lambda *_: (b"5 3 1 0 4 4 4 false", 0))
    a = np.ones((2, 7, 1), np.float32)
    with pytest.raises(jax.errors.JaxRuntimeError, match="jax_sbgemm: could not launch a kernel"):
        sb.gemm(a, a, transpose="NT", route="kernel").block_until_ready()


@pytest.mark.gpu
def test_the_driver_describes_the_gpu():
    gpu = runtime.gpu()
    assert f"{gpu.capability / 10:.1f}" == jax.devices()[0].compute_capability
    assert gpu.sm_count == jax.devices()[0].core_count
    assert 5e8 < gpu.clock < 4e9 and 1e11 < gpu.bandwidth < 2e13
    if known := KNOWN_GPUS.get(f"sm_{gpu.capability}"):
        assert (gpu.shared_bytes, gpu.double_slowdown) == (
            known.shared_bytes,
            known.double_slowdown,
        )


def test_no_private_name_of_jax_is_needed_to_import_or_to_multiply():
    program = """
import builtins, importlib, jax, numpy as np, warnings
real_import, real_import_module = builtins.__import__, importlib.import_module

def refusing_import(name, globals=None, *rest, **options):
    if name.startswith("jax._src") and "jax_sbgemm" in (globals or {}).get("__name__", ""):
        raise ImportError(name)
    return real_import(name, globals, *rest, **options)

builtins.__import__ = refusing_import
importlib.import_module = lambda name, *rest: real_import_module(name.replace("._src", ".x"), *rest)
import jax_sbgemm as sb
a = np.ones((2, 2), np.float32)
assert sb.gemm(a, a, precision="high").sum() == sb.matmul(a, a).sum() == 8
assert sb.einsum(",->", 2.0, 3.0).weak_type
with warnings.catch_warnings(record=True) as caught:
    assert sb.accelerate(abs) is abs and "does not work" in str(caught[0].message)
"""
    subprocess.run([sys.executable, "-P", "-c", program], check=True)


@pytest.mark.parametrize(
    ("gpus", "extra"),
    [
        ("580.65.06, 9.0", "[cuda13]"),
        ("590.44.01, 12.0", "[cuda13]"),
        ("580.65.06, 7.5", "[cuda13]"),
        ("580.65.06, 7.0", "[cuda12]"),
        ("580.65.06, 9.0\n580.65.06, 7.0", "[cuda12]"),
        ("570.124.06, 9.0", "[cuda12]"),
        ("No devices were found", ""),
    ],
)
def test_make_takes_the_cuda_that_the_driver_and_every_gpu_support(tmp_path, gpus, extra):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{gpus}'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    command = ["make", "--dry-run", "demo", f"VENV={tmp_path}/venv", "PACKAGE=."]
    settings = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert f"'.{extra}'" in subprocess.check_output(command, cwd=ROOT, env=settings, text=True)


@pytest.mark.no_gpu
def test_register_handlers_registers_every_target(gpu_machine, monkeypatch):
    targets = []
    monkeypatch.setattr(jax.ffi, "register_ffi_target", lambda name, *_, **__: targets.append(name))
    sb.register_handlers()
    assert targets == [cpu_runtime.TARGET]
    monkeypatch.setattr(backends, "cuda_devices", lambda: ["a GPU"])
    sb.register_handlers()
    assert targets[1:] == [runtime.KERNEL_TARGET, runtime.CUBLAS_TARGET, runtime.GEAM_TARGET]
