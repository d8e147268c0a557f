"""The CPU's kernels: their route, their memory, their threads, and where their code may run."""

import ctypes
import functools
import mmap
import os
import pickle
import re
import subprocess
import sys
import warnings
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, replace

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax import lax
from jax.experimental import serialize_executable
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from oracle import assert_gemm, operands
from region_forcing import assert_close, forced, on_cpu
from region_variants import REGION_VARIANTS, RegionVariant

import jax_sbgemm as sb
from jax_sbgemm import _cache
from jax_sbgemm._cpu import llvm, runtime
from jax_sbgemm._ir import Cpu
from jax_sbgemm._regions.cpu import arithmetic, formulas
from jax_sbgemm._regions.cpu import plan as cpu_plan
from jax_sbgemm._routes import machine

pytestmark = pytest.mark.no_gpu
ARM = Cpu("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon")


def by_rows(a, shared, _, at):
    b = jnp.tanh(a @ shared).mT @ a
    return b + a.sum(1, keepdims=True), (abs(b[:, 0]) > at).astype(a.dtype)


VARIANTS = [
    *{each.program: each for each in REGION_VARIANTS if each.size <= 8}.values(),
    *(RegionVariant(*each, 2, 67, by_rows) for each in [("float32", 3), ("complex128", 7)]),
]


def chain(a):
    b = jnp.linalg.solve(a @ a.mT + jnp.eye(3, dtype=a.dtype)[None], jnp.sin(a))
    return b, (b @ a).sum(0)


def calls(f, *arguments):
    return jax.jit(f).lower(*arguments).as_text().count(runtime.TARGET)


@pytest.fixture(params=cpu_plan.Kind, ids=lambda kind: kind.name.lower())
def each_kind_of_kernel(request, monkeypatch, fresh_caches):
    def best_plan(*arguments):
        return cpu_plan.draft(*arguments, request.param) or usual(*arguments)

    usual = cpu_plan._best_plan
    monkeypatch.setattr(cpu_plan, "_best_plan", best_plan)


@pytest.mark.parametrize("dtype", oracle.FLOATS + oracle.INTEGERS)
def test_a_product_and_a_sum_in_every_dtype(dtype, each_kind_of_kernel):
    a, b = operands(dtype, 5, 7, 3, "CN", a_batch=(37,), b_batch=(37,))
    c, options = oracle.random((37, 5, 7), dtype), {"alpha": 2, "beta": 3, "transpose": "CN"}
    assert_gemm(sb.gemm(a, b, c, route="kernel", **options), a, b, c, **options)
    results = (sb.geam(a, c[:, :, :3], route=x, **options) for x in ("kernel", "xla"))
    assert_close(*map(oracle.widen, results), 1e-2 if "float16" in dtype else 1e-6)


@pytest.mark.parametrize(
    ("dtype", "sizes", "a_batch", "b_batch"),
    [
        ("float32", (16, 16, 16), (19,), (19,)),
        ("float32", (13, 11, 23), (33,), ()),
        ("complex128", (9, 10, 7), (3, 1), (1, 5)),
        ("bfloat16", (12, 9, 8), (), (40,)),
        ("int8", (1, 1, 1), (50,), (50,)),
        ("int8", (2, 2, 2), (50,), (50,)),
        ("uint8", (13, 15, 14), (9,), (9,)),
        ("int8", (16, 1, 7), (9,), ()),
        ("int8", (1, 19, 4), (3, 1), (1, 5)),
        ("int64", (16, 13, 9), (5,), (5,)),
        ("float64", (2000, 3, 3), (), ()),
        ("float64", (3, 2, 5000), (), ()),
    ],
)
@pytest.mark.parametrize("transpose", ["NN", "TT"])
def test_shapes(dtype, sizes, a_batch, b_batch, transpose, each_kind_of_kernel):
    a, b = operands(dtype, *sizes, transpose, a_batch=a_batch, b_batch=b_batch)
    assert_gemm(sb.gemm(a, b, transpose=transpose, route="kernel"), a, b, transpose=transpose)


@pytest.mark.parametrize("dtype", ["float32", "complex64", "bfloat16", "int16"])
@pytest.mark.parametrize("operand", [0, 1, 2])
def test_a_result_may_lie_over_any_operand(dtype, operand, each_kind_of_kernel, monkeypatch):
    """Its first tiles are ready while the operands are still needed."""
    call, aliases = cpu_plan.CpuPlan.call, [(operand, 0)]
    monkeypatch.setattr(cpu_plan.CpuPlan, "call", lambda *given: call(*given[:-1], aliases))
    a, b, c = (oracle.random((19, 17, 17), dtype, seed) for seed in range(3))
    assert_gemm(sb.gemm(a, b, c, route="kernel"), a, b, c)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
def test_rows_that_end_within_a_vector(dtype, vector_bytes, each_kind_of_kernel, monkeypatch):
    """LLVM splits the vectors that are wider than this processor's."""
    kind = type("Resized", (Cpu,), {"vector_bytes": vector_bytes, "dots_bytes": False})
    cpu = kind(*astuple(runtime.prepare()))
    monkeypatch.setattr(runtime, "prepare", lambda: cpu)
    a, b = operands(dtype, 7, 37, 19, "NN", a_batch=(5,), b_batch=(5,))
    assert_gemm(sb.gemm(a, b, route="kernel"), a, b)


@pytest.mark.parametrize(("steps", "is_lowered"), [(2, True), (40, False)])
def test_a_region_far_too_long_is_refused_before_it_is_lowered(steps, is_lowered, monkeypatch):
    def long(a):
        return functools.reduce(lambda x, _: x * a + a, range(steps), a @ a)

    def lower(region, *options):
        lengths.append(len(region.body.ops))
        return lowered(region, *options)

    lengths, lowered = [0], cpu_plan.lower
    monkeypatch.setattr(cpu_plan, "lower", lower)
    with forced():
        jax.jit(sb.accelerate(long)).lower(jax.ShapeDtypeStruct((999, 16, 16), "float32"))
    assert (max(lengths) > 2 * steps) == is_lowered


def test_amds_legacy_instructions_are_never_used():
    """Among AVX they made a kernel 18 times as slow."""
    assert "+sse4a" not in llvm.host().features


@pytest.mark.parametrize("batches", [((), ()), ((), (32,)), ((3,), ()), ((3,), (3,))])
@pytest.mark.parametrize(("m", "n"), [(7, 1), (1, 9), (40, 33)])
def test_xlas_bf16_product_sums_in_f32_however_its_factors_lie(batches, m, n):
    def products(a, b):
        multiply = functools.partial(sb.gemm, route="xla")
        return multiply(a, b, transpose="TT"), multiply(a.mT, b.mT), multiply(b, a).mT

    a, b = (
        jnp.ones((*batches[0], 1000, m), "bfloat16"),
        jnp.ones((*batches[1], n, 1000), "bfloat16"),
    )
    for each in jax.jit(products)(a, b):
        np.testing.assert_array_equal(each, 1000)


def test_zeros_ignore_nan_and_a_shared_factor_has_its_gradient():
    def loss(shared, alpha, route):
        return jnp.sin(sb.gemm(a, shared, np.nan * a, alpha=alpha, beta=0, route=route)).sum()

    a, alpha = oracle.random((700, 3, 3), "float64"), np.arange(700.0) % 3
    assert_close(*(jax.grad(loss, (0, 1))(a[0], alpha, route) for route in ("kernel", "xla")))


@pytest.mark.parametrize(
    ("subscripts", "dtype", "m", "k", "n"),
    [
        ("km,bkn->mbn", "float32", 32, 128, 5),
        ("mk,bnk->bmn", "complex64", 11, 150, 1),
        ("mk,kbn->bnm", "int8", 203, 14, 3),
        ("km,bkn->bnm", "float64", 1, 77, 13),
    ],
)
def test_all_problems_share_the_smaller_factor(subscripts, dtype, m, k, n, monkeypatch):
    def best_plan(region, cpu, problems):
        counts.append(problems)
        return cpu_plan.best_plan(region, cpu, problems)

    sizes, counts, rng = {"b": 1003, "m": m, "k": k, "n": n}, [], np.random.default_rng(0)
    shapes = ([sizes[x] for x in each] for each in subscripts.split("->")[0].split(","))
    a, b = (rng.integers(-9, 9, shape).astype(dtype) for shape in shapes)
    monkeypatch.setattr(formulas, "best_plan", best_plan)
    result = sb.einsum(subscripts, a, b, route="kernel")
    np.testing.assert_array_equal(result, np.einsum(subscripts, a, b))
    assert set(counts) == {1003}


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [("bk,k->b", [(9999, 200), (200,)]), ("mk,kb->mb", [(130, 1), (1, 9999)])],
)
def test_a_product_that_xla_runs_along_vectors_stays_with_it(subscripts, shapes):
    arguments = (jax.ShapeDtypeStruct(each, "float64") for each in shapes)
    assert not calls(functools.partial(sb.einsum, subscripts), *arguments)


@pytest.mark.parametrize("length", [64, 128])
def test_so_does_a_softmax_of_long_rows(length):
    assert not calls(sb.accelerate(jax.nn.softmax), jax.ShapeDtypeStruct((8000, length), "float32"))


def test_a_large_product_is_refused_by_name():
    a = jax.ShapeDtypeStruct((9, 2000, 2000), "float32")
    with pytest.raises(NotImplementedError, match="on a CPU it takes matrices of up to 1,024"):
        sb.explain(sb.gemm, "cpu")(a, a, route="kernel")


def test_a_switch_on_the_platform_takes_the_cpus_case_even_after_a_plan_for_a_gpu():
    @jax.jit
    @sb.accelerate
    def f(a):
        return lax.platform_dependent(a @ a, cpu=jnp.negative, default=jnp.sin) @ a

    a = oracle.random((100_000, 3, 3), "complex128")
    assert "region" in sb.explain(f, "sm_90")(a)[0].reason
    assert calls(f, a) == 1
    assert_close(f(a), -a @ a @ a)


def fenced(nbytes, at_end):
    """Returns an array's memory, with a page that may not be touched just after it or before it."""
    page = mmap.PAGESIZE
    length = -(-int(nbytes) // page) * page
    memory = np.frombuffer(mmap.mmap(-1, length + 2 * page), np.uint8)
    for start in 0, page + length:
        address = ctypes.c_void_p(memory.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(address, page, 0) == 0
    return memory[page + (length - nbytes) * at_end :][:nbytes]


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_no_access_passes_the_end_of_a_buffer(variant):
    """It would kill the process. Some indices are out of range."""
    cpu, rng = runtime.prepare(), np.random.default_rng(0)
    jaxpr, plan = variant.rewritten(cpu)
    (call,) = (each for each in jaxpr.eqns if "plan" in each.params)
    is_by_rows = plan.kind is cpu_plan.Kind.BY_ROWS
    assert is_by_rows or variant.program is not by_rows
    address = runtime._libraries[runtime.loaded(plan.stub, cpu).digest]["sbgemm"]
    kernel = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 2, *[ctypes.c_int32] * 4)(address)
    region = plan.region
    accesses = [*region.operands, *region.results[: len(region.results) - len(region.sums)]]
    is_any = not (region.tables or any(each.strides for each in region.inputs + region.outputs))
    for problems in range(1, 2 * plan.width + 2) if is_any else [call.params["problems"]]:
        sizes = [np.prod(x.flat_shape(problems)) * x.type.dtype.itemsize for x in accesses]
        for at_end in False, True:
            buffers = [fenced(x, at_end) for x in sizes + [y.nbytes for y in region.sums]]
            for each, access in zip(buffers, region.operands, strict=False):
                numbers = each.view(access.type.dtype)
                numbers[:] = rng.uniform(-9, 9, numbers.size)
            scratch, groups = fenced(plan.scratch_bytes, at_end), -(-problems // plan.width)
            pointers = np.array([each.ctypes.data for each in buffers])
            kernel(pointers.ctypes.data, scratch.ctypes.data, problems, 0, 0, groups)
            assert scratch.any() or (is_by_rows and buffers[-1].any())


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_narrower_vectors_and_arm(variant, monkeypatch, fresh_caches):
    code = llvm.compile_module(variant.rewritten(ARM)[1].stub, ARM)
    assert code.startswith(b"\x7fELF") and not re.search(rb"\0__[a-z]+[sdh]f\d\0", code)
    host = runtime.prepare()
    narrow = replace(host, features=re.sub(r"\+(avx512|avx10|evex)", r"-\1", host.features))
    monkeypatch.setattr(llvm, "host", lambda: narrow)
    monkeypatch.setattr(runtime, "prepare", lambda: narrow)
    variant.check()


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_long_functions_that_are_called_give_the_same_bits(dtype, monkeypatch, fresh_caches):
    def results(lanes, fewest):
        monkeypatch.setattr(arithmetic, "_FEWEST_SAVED_LINES", fewest)
        with forced(lanes) as regions:
            result = jax.jit(sb.accelerate(lambda a: jnp.exp(a @ a) / jnp.log(abs(a) + a + 1)))(a)
        return result.tobytes(), regions[0].plan.stub.count("define internal")

    a = oracle.random((70, 3, 3), dtype)
    for lanes in 1, 2:
        (inline, few), (called, more) = results(lanes, 1e9), results(lanes, 0)
        assert inline == called and few < more


@pytest.mark.slow
def test_a_process_may_use_numba_too():
    subprocess.run([sys.executable, "-P", "-c", WITH_NUMBA], check=True)


def test_concurrent_calls_and_shards():
    a = oracle.random((8, 4001, 3, 3), "float64")
    f, mesh = jax.jit(sb.accelerate(chain)), Mesh(jax.devices(), "x")
    assert calls(f, a[0])
    with ThreadPoolExecutor(8) as pool:
        assert_close([*pool.map(f, a)], [on_cpu(chain, each) for each in a])
    placed = jax.device_put(a.reshape(-1, 3, 3), NamedSharding(mesh, P("x")))
    manual = jax.shard_map(lambda x: f(x)[0], mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    expected = on_cpu(chain, a.reshape(-1, 3, 3))
    assert_close([jax.jit(manual)(placed), f(placed)], [expected[0], expected])
    text = f.lower(placed).compile().as_text()
    assert calls(manual, placed) and runtime.TARGET in text and "all-gather" not in text


WITH_NUMBA = """
import jax, jax_sbgemm as sb, numba, numpy as np
a = np.random.default_rng(0).integers(9, size=(5000, 3, 3)).astype("float32")
def square(x):
    result = np.zeros_like(x)
    for b in numba.prange(len(x)):
        for i, j, k in np.ndindex(x.shape[1:] + x.shape[2:]):
            result[b, i, j] += x[b, i, k] * x[b, k, j]
    return result
for n in 2, 3:
    own = a[:, :n, :n].copy()
    assert (numba.njit(square, parallel=True)(own) == sb.gemm(own, own, route="kernel")).all()
"""
RUN = """
import os, pickle, sys
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import jax, jax_sbgemm as sb
from jax.experimental.serialize_executable import deserialize_and_load
from jax_sbgemm._cpu import llvm
sb.register_handlers()
serialized, a = pickle.load(sys.stdin.buffer)
run = lambda: jax.device_get(deserialize_and_load(*serialized)(a))
host = llvm.host
llvm.host = lambda: type(host())(host().triple, "another", "")
try:
    refusal = run()
except Exception as error:
    refusal = str(error)
llvm.host = host
pickle.dump((refusal, run()), sys.stdout.buffer)
"""


@pytest.mark.slow
def test_an_executable_gives_the_same_bits_on_one_core_and_refuses_another_processor():
    a = oracle.random((50_000, 3, 3), "float32")
    compiled = jax.jit(sb.accelerate(chain)).lower(a).compile()
    given = pickle.dumps((serialize_executable.serialize(compiled), a))
    output = subprocess.check_output([sys.executable, "-P", "-c", RUN], input=given, env=os.environ)
    refusal, results = pickle.loads(output)
    assert "compiled for another processor" in refusal
    assert [x.tobytes() for x in results] == [x.tobytes() for x in compiled(a)]


def test_the_cache_keeps_processors_apart_and_a_damaged_entry_is_a_miss(monkeypatch, tmp_path):
    monkeypatch.setenv("SBGEMM_CACHE_DIR", str(tmp_path))
    host, load = runtime.prepare(), runtime.loaded.__wrapped__
    with forced() as regions:
        sb.explain(sb.accelerate(chain))(oracle.random((99, 3, 3), "float32"))
    stub = regions[0].plan.stub
    own = load(stub, host)
    for each in _cache.entries():
        each.write_bytes(each.read_bytes()[:-9] + b"\xff" * 9)
    assert load(stub, host) == own
    monkeypatch.setattr(runtime, "_load", lambda _: None)
    other = load(stub, replace(ARM, name="neoverse-v1"))
    assert not {*own} & {*other}


def test_without_llvm_there_is_one_warning_and_xla_runs_the_program(monkeypatch, fresh_caches):
    monkeypatch.setitem(sys.modules, "llvmlite", None)
    for module, name in (llvm, "_binding"), (llvm, "host"), (runtime, "prepare"):
        monkeypatch.setattr(module, name, getattr(module, name).__wrapped__)
    monkeypatch.setattr(machine, "_lost", defaultdict(dict))
    monkeypatch.setattr(machine, "_warned", set())
    a = oracle.random((1000, 3, 3), "complex128")
    with pytest.warns(RuntimeWarning, match="llvmlite does not load") as caught:
        results = jax.jit(sb.accelerate(chain))(a)
    with warnings.catch_warnings(action="error"):
        assert_gemm(sb.gemm(a, a), a, a)
    assert len(caught) == 1
    assert_close(results, on_cpu(chain, a))
