"""What we declare by hand of the driver, cuBLAS and NVRTC, held against NVIDIA's own headers.

Each test finds the declarations in our source, so a new one is checked, or fails for lack of its
NVIDIA name here.
"""

import contextlib
import ctypes
import importlib.util
import os
import re
import subprocess
from pathlib import Path

import pytest

import jax_sbgemm as sb
from jax_sbgemm._cuda import driver, libraries, runtime
from jax_sbgemm._cuda.nvrtc import Nvrtc
from jax_sbgemm._routes.cublas import fitting as blas
from jax_sbgemm._routes.cublas import gemm as cublas

pytestmark = pytest.mark.slow

TESTS = Path(__file__).parent
FFI_SOURCE = TESTS.parents[1] / "ffi_src"
DECLARED = (FFI_SOURCE / "libraries.h").read_text()
PACKAGE = Path(sb.__file__).parent
ENTRY_POINT = r"\b(?:cu|cublas|nvrtc)(?!BLAS)[A-Z]\w+"

CONSTANTS = {
    "kMaxDynamicSharedBytes": "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES",
    "kPointerModeHost": "CUBLAS_POINTER_MODE_HOST",
    "kPointerModeDevice": "CUBLAS_POINTER_MODE_DEVICE",
    "kOpN": "CUBLAS_OP_N",
    "kGemmDefault": "CUBLAS_GEMM_DEFAULT",
    "kDisallowReducedPrecisionReduction": "CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION",
}
DATA_TYPES = {
    "F16": "CUDA_R_16F",
    "BF16": "CUDA_R_16BF",
    "F32": "CUDA_R_32F",
    "F64": "CUDA_R_64F",
    "C64": "CUDA_C_32F",
    "C128": "CUDA_C_64F",
}
ATTRIBUTES = {
    "kilohertz": "CLOCK_RATE",
    "sm_count": "MULTIPROCESSOR_COUNT",
    "memory_kilohertz": "MEMORY_CLOCK_RATE",
    "memory_bus_bits": "GLOBAL_MEMORY_BUS_WIDTH",
    "major": "COMPUTE_CAPABILITY_MAJOR",
    "minor": "COMPUTE_CAPABILITY_MINOR",
    "shared_bytes": "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR",
    "double_slowdown": "SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO",
    "most_blocks": "MAX_BLOCKS_PER_MULTIPROCESSOR",
}


@pytest.fixture(scope="module")
def false_claims():
    """Compiles C++ conditions with the headers of NVIDIA's wheels, or else of a toolkit."""
    wheels = importlib.util.find_spec("nvidia")
    roots = [Path(each, "cu13") for each in (wheels.submodule_search_locations if wheels else ())]
    roots.append(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")))
    folders = [root / folder for root in roots for folder in ("include", "include/cccl")]
    headers = ["cuda.h", "cublas_v2.h", "nvrtc.h"]
    for header in headers:
        if not any((folder / header).exists() for folder in folders):
            pytest.skip(f"{header} is missing: install the `test-headers` extra")

    def compile_claims(claims):
        # Declared first, these are NVIDIA's types and not new ones in our namespace.
        lines = [f"{opaque};" for opaque in re.findall(r"(struct \w+)\*", DECLARED)]
        lines += [f'#include "{header}"' for header in ("libraries.h", "same_abi.h", *headers)]
        lines += [f'static_assert({claim}, "<<{claim}>>");' for claim in claims]
        includes = [f"-I{folder}" for folder in (FFI_SOURCE, TESTS, *folders)]
        command = ["g++", "-std=c++20", "-fsyntax-only", *includes, "-xc++", "-"]
        done = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
        errors = re.findall(r"error: (?:static assertion failed: <<(.*)>>|(.*))", done.stderr)
        assert bool(errors) == bool(done.returncode), done.stderr
        return [claim or other for claim, other in errors]

    return compile_claims


def test_the_check_can_fail(false_claims):
    wrong = [
        "same_abi<int (*)(int*, long), decltype(&cuDeviceGet)>",
        "same_abi<int (*)(long*, int), decltype(&cuDeviceGet)>",
        "same_abi<int (*)(const void*, int), decltype(&cuDeviceGet)>",
        "same_abi<int (*)(int*), decltype(&cuDeviceGet)>",
        "same_abi<int (*)(int), decltype(&cublasGetStatusString)>",
        "CUBLAS_OP_T == 2",
    ]
    assert false_claims(["same_abi<int (*)(int*, int), decltype(&cuDeviceGet)>", *wrong]) == wrong


def test_the_native_modules_prototypes(false_claims):
    claims = []
    for table in ("Driver", "Cublas"):
        body = re.search(rf"^struct {table} {{(.*?)^}};", DECLARED, re.DOTALL | re.MULTILINE)[1]
        names = set(re.findall(ENTRY_POINT, re.sub("//.*", "", body)))
        claims.append(f"sizeof(sbgemm::{table}) == {len(names)} * sizeof(void*)")
        claims += [f"same_abi<decltype(sbgemm::{table}::{n}), decltype(&{n})>" for n in names]
    assert re.findall(r"^struct (\w+) {", DECLARED, re.MULTILINE) == ["Driver", "Cublas"]
    assert false_claims(claims) == []


def test_enum_values(false_claims):
    declared = re.findall(r"\b(k[A-Z]\w*) =", DECLARED)
    values = [(CONSTANTS[name], f"sbgemm::{name}") for name in declared]

    handlers = "".join(file.read_text() for file in FFI_SOURCE.iterdir())
    cases = re.findall(r"case ffi::(\w+):\s+return (\d+);", handlers)
    assert {name for name, _ in cases} == DATA_TYPES.keys()
    values += [(DATA_TYPES[name], value) for name, value in cases]

    for module, prefix in ((blas, "OP_"), (cublas, "_COMPUTE_")):
        names = [name for name in vars(module) if name.startswith(prefix)]
        assert names
        values += [(f"CUBLAS_{name.lstrip('_')}", getattr(module, name)) for name in names]
    for name, value in driver._ATTRIBUTES.items():
        values.append((f"CU_DEVICE_ATTRIBUTE_{ATTRIBUTES[name]}", value))
    values.append(("CUDA_ERROR_NO_DEVICE", driver._NO_DEVICE))
    values += [(name, 0) for name in ("CUDA_SUCCESS", "CUBLAS_STATUS_SUCCESS", "NVRTC_SUCCESS")]
    values += zip(("MAJOR_VERSION", "MINOR_VERSION", "PATCH_LEVEL"), range(3), strict=True)
    assert false_claims([f"{name} == {value}" for name, value in values]) == []


def c_type(argument):
    """What ctypes passes for a Python object."""
    match argument:
        case int():
            return "int"
        case bytes():
            return "const char*"
        case ctypes.c_void_p():
            return "void*"
        case ctypes.Array():
            return {ctypes.c_char: "char*", ctypes.c_char_p: "const char* const*"}[argument._type_]
    pointees = {ctypes.c_int: "int", ctypes.c_size_t: "size_t", ctypes.c_void_p: "void*"}
    return pointees[type(argument._obj)] + "*"


def test_calls_through_ctypes(false_claims, monkeypatch):
    calls = set()

    class Recorder:
        restype = ctypes.c_int

        def __init__(self, library, name):
            self.name = name

        def __call__(self, *arguments):
            result = {ctypes.c_int: "int", ctypes.c_char_p: "const char*"}[self.restype]
            calls.add((self.name, f"{result} (*)({', '.join(map(c_type, arguments))})"))
            failing = self.name == "nvrtcCompileProgram" and arguments[2][0] == b"fail"
            return int(failing) if result == "int" else b"an error"

    monkeypatch.setattr(libraries, "entry_point", Recorder)
    for loader in ("load", "open_library", "file_of"):
        monkeypatch.setattr(libraries, loader, lambda *_: Path("library"))
    driver.version(), driver.describe_gpu(0), runtime.cublas()
    for option in ("pass", "fail"):
        with contextlib.suppress(libraries.NativeError):
            Nvrtc([13]).compile("", {"header": ""}, [option])

    source = "".join(file.read_text() for file in PACKAGE.rglob("*.py"))
    assert set(re.findall(f'"({ENTRY_POINT})"', source)) <= {name for name, _ in calls}
    # It takes an unsigned 0, which is passed as an int is.
    calls = {(n, "int (*)(unsigned)" if n == "cuInit" else ours) for n, ours in calls}
    assert false_claims([f"same_abi<{ours}, decltype(&{name})>" for name, ours in calls]) == []


def test_the_real_cublas_is_found_and_has_what_the_handler_calls(false_claims):
    declared = re.findall(r"\bcublas[A-Z]\w+", (FFI_SOURCE / "libraries.cc").read_text())
    file, version = runtime.cublas()
    assert file.name.startswith(f"libcublas.so.{version.split('.')[0]}")
    assert declared
    assert [name for name in declared if not hasattr(ctypes.CDLL(file), name)] == []
