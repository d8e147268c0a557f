"""What a long run meets: threads, many calls, a full GPU, and a restart."""

import ctypes
import functools
import gc
import os
import pickle
import shutil
import subprocess
import sys
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import HAS_GPU
from jax.experimental import serialize_executable
from oracle import assert_gemm, operands
from reader import ROOT

import jax_sbgemm as sb
from jax_sbgemm._cuda import runtime
from jax_sbgemm._kernels import compiler
from jax_sbgemm._routes import machine
from jax_sbgemm._routes.choice import ROUTES

pytestmark = pytest.mark.slow


def test_eight_threads_get_the_single_threaded_bits(native, fresh_caches, monkeypatch, tmp_path):
    """They start cold, so they also plan, compile and load at once."""
    monkeypatch.setenv("SBGEMM_CACHE_DIR", str(tmp_path))
    if HAS_GPU:
        monkeypatch.setattr(machine, "_lost", defaultdict(dict))
        runtime.prepare.cache_clear(), compiler.compiled.cache_clear()
    else:
        emulate, one_at_a_time = compiler.compiled, threading.Lock()

        def compiled(*arguments):
            with one_at_a_time:
                return emulate(*arguments)

        monkeypatch.setattr(compiler, "compiled", compiled)

    sizes = [("float32", 5, 6, 7), ("complex64", 3, 4, 5)]
    sizes += [("bfloat16", 128, 96, 256), ("float64", 4, 4, 6000)] * HAS_GPU
    calls = [(route, size) for route in ("auto", *ROUTES) for size in sizes]
    barrier = threading.Barrier(8)

    def work(seed, rounds, wait=lambda: None):
        """Each thread has its own order, numbers and alpha."""
        inputs = {size: operands(*size, "NN", (11,), (11,), seed) for size in sizes}
        wait()
        results = []
        for nth in np.random.default_rng(seed).permutation(len(calls)).tolist() * rounds:
            route, size = calls[nth]
            results.append((inputs[size], sb.gemm(*inputs[size], alpha=seed + 2, route=route)))
        return results

    rounds = 10 if HAS_GPU else 1
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda seed: work(seed, rounds, barrier.wait), range(8)))
    for seed, results in enumerate(together):
        alone = work(seed, 1)
        for inputs, d in alone:
            assert_gemm(d, *inputs, alpha=seed + 2)
        for (_, threaded), (_, d) in zip(results, alone * rounds, strict=True):
            assert np.asarray(threaded).tobytes() == np.asarray(d).tobytes()


def host_bytes():
    """What is allocated, which shows a leak even where freed pages would hide it."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = type(
        "Info", (ctypes.Structure,), {"_fields_": [("n", ctypes.c_size_t * 10)]}
    )
    gc.collect()
    fields = mallinfo().n
    mapped, on_the_heap = fields[4], fields[7]
    return mapped + on_the_heap + 16 * sys.getallocatedblocks()


def device_bytes():
    """Within XLA's pool, and in all."""
    if not HAS_GPU:
        return 0, 0
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    mebibytes = sum(map(int, subprocess.check_output(query).split()))
    return jax.devices()[0].memory_stats()["bytes_in_use"], mebibytes << 20


@pytest.mark.parametrize(
    ("calls", "routes"),
    [
        pytest.param(100_000, ["kernel", "cublas"], marks=[pytest.mark.gpu, pytest.mark.alone]),
        pytest.param(10_000, ["auto", "cublas"], marks=pytest.mark.no_gpu),
    ],
)
def test_many_calls_grow_no_memory(native, calls, routes):
    a, b = map(jnp.asarray, operands("float32", 2, 2, 2, a_batch=(3,), b_batch=(3,)))

    def growth(multiply, count):
        """Bytes a call, in the median tenth. On a GPU, JAX keeps 96 and frees them in bulk."""
        sizes = [host_bytes()]
        for _ in range(10):
            for nth in range(count // 10):
                d = multiply(nth)
                if nth % 100 > 97:
                    d.block_until_ready()
            sizes.append(host_bytes())
        assert_gemm(d, a, b, a)
        return np.median(np.diff(sizes)) / (count // 10)

    def ours(nth):
        return sb.gemm(a, b, a, route=routes[nth % 2])

    plain = jax.jit(lambda a, b: jnp.matmul(a, b, precision="highest") + a)
    growth(ours, calls // 10)
    of_jax = growth(lambda _: plain(a, b), calls)
    device = device_bytes()
    # The least that can leak is 16 bytes in every call of one route.
    assert growth(ours, calls) - of_jax < 6
    assert np.less_equal(device_bytes(), device).all()


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["auto", "kernel", "cublas"], indirect=True)
def test_running_out_of_device_memory_is_an_exception(route):
    column = jnp.ones((2**19, 1), "float32")
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="RESOURCE_EXHAUSTED"):
        sb.gemm(column, column, transpose="NT", route=route).block_until_ready()
    a, b = operands("float32", 5, 6, 7, a_batch=(11,), b_batch=(11,))
    assert_gemm(sb.gemm(a, b, route=route), a, b)


RESTARTED = """
import pathlib, sys
import conftest, jax, oracle, pytest
import jax_sbgemm as sb

folder = pathlib.Path(sys.argv[1])
jax.config.update("jax_compilation_cache_dir", str(folder / "jax"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_raise_persistent_cache_errors", True)
jax.monitoring.register_event_listener(lambda event, **_: print(event))
if not conftest.HAS_GPU:
    conftest.start_emulator(folder).plug_in(pytest.MonkeyPatch())

a, b = oracle.operands("float32", 5, 6, 7, a_batch=(11,), b_batch=(11,))
for d in jax.jit(lambda a, b: [sb.gemm(a, b, route=r) for r in ("kernel", "cublas")])(a, b):
    oracle.assert_gemm(d, a, b)
"""


def run_in_a_new_process(script, folder, *arguments):
    paths = [
        str(ROOT / "tests"),
        str(ROOT / "tests/support"),
        *filter(None, [os.environ.get("PYTHONPATH")]),
    ]
    settings = {"PYTHONPATH": os.pathsep.join(paths), "SBGEMM_CACHE_DIR": str(folder / "ours")}
    command = [sys.executable, "-P", "-c", script, folder, *arguments]
    return subprocess.check_output(command, env=os.environ | settings, text=True)


def test_an_executable_from_jaxs_cache_runs_in_a_new_process_without_ours(tmp_path):
    events = functools.partial(run_in_a_new_process, RESTARTED, tmp_path)
    first = events()
    assert "cache_misses" in first and "cache_hits" not in first
    if HAS_GPU:
        shutil.rmtree(tmp_path / "ours")
    second = events()
    assert "cache_hits" in second and "cache_misses" not in second


LOADING = """
import pathlib, pickle, sys
import jax, oracle
import jax_sbgemm as sb
from jax.experimental.serialize_executable import deserialize_and_load

serialized, (a, b) = pickle.loads(pathlib.Path(sys.argv[1], "program").read_bytes())
if sys.argv[2] == "register":
    sb.register_handlers()
try:
    results = deserialize_and_load(*serialized, execution_devices=jax.devices()[:1])(a, b)
except jax.errors.JaxRuntimeError as error:
    sys.exit(print(error))
for d in results[:2]:
    oracle.assert_gemm(d, a, b)
oracle.assert_geam(results[2], a, transpose="TN")
print("right")
"""


@pytest.mark.gpu
def test_a_serialized_executable_runs_once_the_handlers_are_registered(tmp_path):
    def f(a, b):
        products = (sb.gemm(a, b, route=route) for route in ("kernel", "cublas"))
        return *products, sb.geam(a, transpose="TN", route="cublas")

    arguments = operands("float32", 5, 6, 7, a_batch=(11,), b_batch=(11,))
    serialized = serialize_executable.serialize(jax.jit(f).lower(*arguments).compile())
    (tmp_path / "program").write_bytes(pickle.dumps((serialized, arguments)))
    assert run_in_a_new_process(LOADING, tmp_path, "register") == "right\n"
    assert "jax_sbgemm_" in run_in_a_new_process(LOADING, tmp_path, "do not")
