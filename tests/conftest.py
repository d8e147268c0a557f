"""Tests that take `route` run on every route: on the GPU if there is one, else in emulation."""

import contextlib
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import hypothesis
import jax
import pytest
from emulation import EmulatedGpu

from jax_sbgemm._plan.choice import NATIVE_ROUTES, ROUTES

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
# Without a GPU, most of the time would go to LLVM optimising programs that run once.
jax.config.update("jax_disable_most_optimizations", not HAS_GPU)


def takes(route, dtype):
    """Expects the one refusal that the contract has for its own dtypes."""
    if route == "cublas" and "int" in dtype:
        return pytest.raises(NotImplementedError, match="cuBLAS has no general integer product")
    return contextlib.nullcontext()


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail on no GPU, and on any skip")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a real GPU")
    config.addinivalue_line("markers", "no_gpu: stands in for a GPU, or for the lack of one")
    if config.getoption("--require-gpu") and not HAS_GPU:
        raise pytest.UsageError("JAX sees no GPU")


def pytest_collection_modifyitems(config, items):
    other_machine = "no_gpu" if HAS_GPU else "gpu"
    config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker(other_machine)])
    items[:] = [item for item in items if not item.get_closest_marker(other_machine)]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--require-gpu"):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session", autouse=True)
def private_kernel_cache(tmp_path_factory):
    os.environ["SBGEMM_CACHE_DIR"] = str(tmp_path_factory.mktemp("kernels"))


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    own = tmp_path_factory.getbasetemp()
    # Parallel workers share the kernels that they have compiled.
    return EmulatedGpu(own, shared=own.parent if "PYTEST_XDIST_WORKER" in os.environ else own)


@pytest.fixture
def native(request, monkeypatch):
    """Makes the native routes run."""
    if not HAS_GPU:
        request.getfixturevalue("emulator").plug_in(monkeypatch)


@pytest.fixture(params=["auto", *ROUTES])
def route(request):
    if request.param in NATIVE_ROUTES:
        request.getfixturevalue("native")
    return request.param


@pytest.fixture
def fresh_caches():
    """For tests that change what lowering sees, which JAX's caches cannot tell."""
    jax.clear_caches()
    yield
    jax.clear_caches()
