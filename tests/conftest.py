"""Tests that take `route` run on every route: on the GPU if there is one, else in emulation."""

import atexit
import contextlib
import gc
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # The workers already fill the cores.
# The helpers come first, also for the scripts beside this file. The checkout comes last, for its
# benchmarks, so that it cannot shadow an installed wheel.
sys.path[:] = [str(Path(__file__).with_name("support")), *sys.path, str(Path(__file__).parents[1])]

import emulation
import gpu_compiler as compiling
import hypothesis
import jax
import pytest

from jax_sbgemm._routes.choice import ROUTES
from jax_sbgemm._routes.route import NATIVE_ROUTES

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

HAS_GPU = jax.default_backend() == "gpu"
# Part of the key of JAX's caches, which would otherwise serve a plan for the CPU.
PLANNED_FOR_GPU = jax.make_user_context(False)
if not HAS_GPU:
    # Most of the time would go to optimising programs that run once, to recording where their
    # operations came from, and to collecting the garbage of tracing them.
    jax.config.update("jax_disable_most_optimizations", True)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    gc.set_threshold(100_000)


def takes(route, dtype):
    """Expects the one refusal that the contract has for its own dtypes."""
    if route == "cublas" and "int" in dtype:
        return pytest.raises(NotImplementedError, match="cuBLAS has no general integer product")
    return contextlib.nullcontext()


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail on no GPU, and on any skip")
    parser.addoption("--no-skips", action="store_true", help="fail on any skip")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a real GPU")
    config.addinivalue_line("markers", "no_gpu: stands in for a GPU, or for the lack of one")
    config.addinivalue_line("markers", "alone: needs the GPU to itself, so never runs in parallel")
    config.addinivalue_line("markers", "gpu_compiler: needs XLA's GPU compiler, but no GPU")
    config.addinivalue_line("markers", "slow: compiles kernels, starts processes or takes long")
    if config.getoption("--require-gpu") and not HAS_GPU:
        raise pytest.UsageError("JAX sees no GPU")


def is_emulated(item):
    route = getattr(item, "callspec", None) and item.callspec.params.get("route")
    is_native = route in (*NATIVE_ROUTES, "auto for a GPU")
    return is_native or not {"native", "emulator", "planned_for_gpu"}.isdisjoint(item.fixturenames)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in filter(is_emulated, items):
        item.add_marker("slow")
    unfit = {"no_gpu" if HAS_GPU else "gpu"}
    if not HAS_GPU and not compiling.is_installed():
        unfit.add("gpu_compiler")
    if "PYTEST_XDIST_WORKER" in os.environ:
        unfit.add("alone")
    dropped = {item for item in items if unfit & {mark.name for mark in item.iter_markers()}}
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    skipped = report.skipped and not hasattr(report, "wasxfail")
    if skipped and any(map(item.config.getoption, ("--require-gpu", "--no-skips"))):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    os.environ["SBGEMM_CACHE_DIR"] = str(tmp_path_factory.mktemp("kernels"))
    # Many tests have the same small programs, and some clear JAX's other caches. What was compiled
    # for an absent GPU cannot be loaded.
    if not HAS_GPU and not compiling.is_installed():
        jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("programs")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def start_emulator(own):
    """Workers and later runs share the compiled kernels in build/, until a source changes."""
    files = [*emulation.HEADERS, *sorted(emulation.HERE.glob("*.*"))]
    compiler = subprocess.check_output(["g++", "--version"])
    digest = hashlib.sha256(repr([compiler, *map(Path.read_bytes, files)]).encode()).hexdigest()
    kept = Path(__file__).parents[1] / "build" / "emulated"
    for stale in set(kept.glob("*")) - {kept / digest}:
        shutil.rmtree(stale, ignore_errors=True)
    (kept / digest).mkdir(parents=True, exist_ok=True)
    # A shell runs the kernels, and the checkout's path may hold spaces.
    (own / "shared").unlink(missing_ok=True)
    (own / "shared").symlink_to(kept / digest)
    # A draft is renamed into place, so it must be on the same disk.
    drafts = tempfile.mkdtemp(dir=kept / digest)
    atexit.register(shutil.rmtree, drafts, ignore_errors=True)
    return emulation.EmulatedGpu(Path(drafts), shared=own / "shared")


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    return start_emulator(tmp_path_factory.mktemp("emulator"))


@pytest.fixture
def native(request, monkeypatch):
    """Makes the native routes run."""
    if not HAS_GPU:
        request.getfixturevalue("emulator").plug_in(monkeypatch)


@pytest.fixture
def planned_for_gpu(request, monkeypatch):
    """Has `auto` choose as on an H100, and runs its choice in emulation."""
    if not HAS_GPU:
        request.getfixturevalue("emulator").plug_in(monkeypatch, platform="cuda")
    with PLANNED_FOR_GPU(True):
        yield


@pytest.fixture(params=["auto", *["auto for a GPU"] * (not HAS_GPU), *ROUTES])
def route(request):
    if request.param in NATIVE_ROUTES:
        request.getfixturevalue("native")
    if request.param == "auto for a GPU":
        request.getfixturevalue("planned_for_gpu")
    return request.param.split()[0]


@pytest.fixture
def fresh_caches():
    """For tests that change what lowering sees, which JAX's caches cannot tell."""
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture
def gpu_compiler(monkeypatch, fresh_caches):
    return compiling.GpuCompiler(monkeypatch)
