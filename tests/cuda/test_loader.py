"""Which copy of cuBLAS and NVRTC is taken, with CUDA 12, CUDA 13 or both installed."""

import importlib.metadata
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from jax_sbgemm._compat import backends
from jax_sbgemm._cuda import libraries, runtime
from jax_sbgemm._cuda.nvrtc import Nvrtc

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("backend", "majors"),
    [("PJRT C API\ncuda 12090", (12,)), ("PJRT C API\ncuda 13000", (13,)), (None, (13, 12))],
)
def test_jaxs_plugin_decides_the_version(monkeypatch, backend, majors):
    clients = {"cuda": SimpleNamespace(platform_version=backend)} if backend else {}
    monkeypatch.setattr(backends, "backend", SimpleNamespace(backends=lambda: clients))
    assert backends.cuda_majors() == majors


@pytest.mark.no_gpu
@pytest.mark.parametrize("majors", [(12,), (13,), (99, 13, 12)])
def test_the_loader_takes_the_cuda_that_it_is_asked_for(majors):
    assert Nvrtc(majors).version.startswith(f"{min(majors[:2])}.")


COMPILE = """
import locale, sys
from jax_sbgemm._cuda.nvrtc import Nvrtc
Nvrtc([int(sys.argv[1])]).compile("__global__ void f() {}", {}, ["--gpu-architecture=sm_80"])
print(locale.getencoding())
"""


@pytest.mark.no_gpu
@pytest.mark.parametrize("major", ["12", "13"])
def test_compiling_leaves_the_locale_alone(major):
    command = [sys.executable, "-P", "-c", COMPILE, major]
    assert subprocess.check_output(command, env=os.environ | {"LC_ALL": "C.UTF-8"}) == b"UTF-8\n"


LOAD = """
import ctypes, os, runpy, sys, types
errors = types.SimpleNamespace(Missing=LookupError, NativeError=RuntimeError)
sys.modules |= {"jax_sbgemm": errors, "jax_sbgemm._extension": errors}
libraries = runpy.run_path(sys.argv[1])
for file in sys.argv[3:]:
    ctypes.CDLL(file)
print(libraries["file_of"](libraries["load"]("cublas", [int(sys.argv[2])]), "marker"))
"""


def test_a_loaded_copy_goes_before_a_wheels_and_that_before_a_toolkits(tmp_path):
    def install(folder, major):
        file = tmp_path / folder / f"libcublas.so.{major}"
        file.parent.mkdir(parents=True, exist_ok=True)
        command = ["g++", "-shared", f"-Wl,-soname,{file.name}", "-xc", "-", "-o", file]
        subprocess.run(command, input=b"int marker;", check=True)
        return file

    def taken(major, *loaded):
        paths = {"PYTHONPATH": str(tmp_path / "site"), "LD_LIBRARY_PATH": str(tmp_path / "toolkit")}
        # Without `site`, the wheels that are really installed are out of sight.
        command = [sys.executable, "-SP", "-c", LOAD, libraries.__file__, str(major), *loaded]
        return Path(subprocess.check_output(command, env=os.environ | paths, text=True).strip())

    toolkit = {major: install("toolkit", major) for major in (12, 13)}
    assert [taken(12), taken(13)] == [toolkit[12], toolkit[13]]
    wheel_12 = install("site/nvidia/cublas/lib", 12)
    assert [taken(12), taken(13)] == [wheel_12, toolkit[13]]
    wheel_13 = install("site/nvidia/cu13/lib", 13)
    assert [taken(12), taken(13)] == [wheel_12, wheel_13]
    assert [taken(12, toolkit[13]), taken(13, toolkit[13])] == [wheel_12, toolkit[13]]


WITHOUT_A_TOOLKIT = """
import ctypes, sys
ctypes.CDLL(sys.argv[1])  # As JAX's plugin does, which leaves out the builtins.
from jax_sbgemm._cuda.nvrtc import Nvrtc
cubin, _ = Nvrtc([int(sys.argv[2])]).compile("__global__ void f() {}", {}, ["-arch=sm_80"])
assert cubin.startswith(b"\\x7fELF")
print(open("/proc/self/maps").read())
"""


@pytest.mark.parametrize("major", [pytest.param(12, marks=pytest.mark.no_gpu), None])
def test_nvrtc_takes_its_builtins_from_beside_itself(major):
    nvrtc = Nvrtc([major] if major else backends.cuda_majors())
    command = [sys.executable, "-P", "-c", WITHOUT_A_TOOLKIT, nvrtc.file, nvrtc.version[:2]]
    maps = subprocess.check_output(command, env=os.environ | {"LD_LIBRARY_PATH": ""}, text=True)
    folders = {Path(file).parent for file in re.findall(r"/.*/libnvrtc-builtins.*", maps)}
    assert folders == {nvrtc.file.resolve().parent}


@pytest.mark.gpu
def test_the_libraries_are_the_very_ones_that_jax_loaded():
    (major,) = backends.cuda_majors()
    assert importlib.metadata.version(f"jax-cuda{major}-plugin")
    for name, file in (("cublas", runtime.cublas()[0]), ("nvrtc", runtime.nvrtc().file)):
        mapped = re.findall(rf"/.*/lib{name}\.so\.{major}.*", Path("/proc/self/maps").read_text())
        assert set(mapped) == {str(file.resolve())}
