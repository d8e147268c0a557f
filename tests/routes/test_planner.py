"""What `auto` takes, as `explain` reports it."""

import csv

import jax
import numpy as np
import oracle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reader import ROOT
from variants import Variant

import jax_sbgemm as sb
from jax_sbgemm._cli import cases
from jax_sbgemm._compat import versions
from jax_sbgemm._cpu import runtime as cpu_runtime
from jax_sbgemm._ir.device import KNOWN_GPUS, Cpu
from jax_sbgemm._kernels.engines import DoubleEngine
from jax_sbgemm._kernels.product.search import candidates
from jax_sbgemm._routes.choice import ROUTES, choose


def types(dtype, *shapes):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def routes(f, *arguments, target="sm_90", **options):
    return [plan.route for plan in sb.explain(f, target)(*arguments, **options)]


def route_of_case(text, target="sm_90"):
    case = cases.parse(text)
    operands = types(case.dtype, *case.shapes)
    (route,) = routes(sb.gemm, *operands, target=target, transpose=case.ops, **case.scalars)
    return route


@pytest.mark.parametrize(
    ("dtype", "shape", "target", "expected"),
    [
        ("complex64", (10**6, 3, 3), "sm_90", "kernel"),
        ("int32", (200, 512, 512), "sm_80", "kernel"),
        ("bfloat16", (500, 1024, 1024), "sm_90", "cublas"),
        ("complex64", (10, 3, 3), "sm_90", "fused"),
        ("float32", (10, 3, 3), "sm_90", "xla"),
        ("float32", (10, 8, 8), "sm_90", "fused"),
        ("bool", (10**6, 3, 3), "sm_90", "xla"),
        ("complex64", (10**6, 3, 3), "cpu", "kernel"),
        ("int8", (1, 3, 3), "cpu", "xla"),
        ("float32", (100, 64, 64), "cpu", "xla"),
    ],
)
def test_each_route_has_its_class(dtype, shape, target, expected):
    assert routes(sb.gemm, *types(dtype, shape, shape), target=target) == [expected]


def test_many_rows_that_share_a_matrix_are_not_fused():
    def contract(x, table):
        return sb.einsum("ej,ijk->eik", x, table)

    assert routes(contract, *types("float32", (2**19, 9), (9, 9, 9))) == ["kernel"]
    assert routes(contract, *types("float32", (64, 9), (9, 9, 9))) == ["fused"]


def regrets(name):
    """Of a committed benchmark: the time of today's choice over that of the best route."""
    with open(ROOT / f"benchmarks/h100/{name}.csv") as lines:
        for row in csv.DictReader(lines):
            times = {route: float(row[route]) for route in ROUTES if row[route]}
            # A fused sum that XLA is slow to compile was timed only as `auto`.
            times.setdefault(row["route"], float(row["auto"]))
            yield times[route_of_case(f"{row['case']}:batch={row['batch']}")] / min(times.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mean", "worst"),
    [("standard-and-large", 1.01, 1.05), ("shared", 1.04, 1.16), ("sweep-2702", 1.02, 1.15)],
)
def test_auto_takes_a_route_that_was_timed_as_nearly_the_best(name, mean, worst):
    ratios = np.array([*regrets(name)])
    assert np.exp(np.log(ratios).mean()) < mean and ratios.max() < worst


@pytest.mark.parametrize(
    ("dtype", "shape", "expected"),
    [
        ("float32", (10, 3, 3), "xla"),
        ("complex64", (10, 3, 3), "fused"),
        ("int32", (200, 33, 33), "kernel"),
    ],
)
def test_the_gpus_choice_runs(planned_for_gpu, dtype, shape, expected):
    a, b = oracle.random((2, *shape), dtype)
    assert routes(sb.gemm, a, b, target=None) == [expected]
    lowered = jax.jit(lambda a, b: sb.gemm(a, b)).lower(a, b)
    assert ("jax_sbgemm_kernel" in lowered.as_text()) == (expected == "kernel")
    oracle.assert_gemm(lowered.compile()(a, b), a, b)


@pytest.mark.parametrize(
    ("case", "transposes"),
    [
        ("c128:280x232x214:TT:sharedB:batch=69", True),
        ("f64:232x264x152:sharedA:batch=96", True),
        ("f64:448x496x288:NT:sharedA:batch=28", True),
        ("c128:248x216x216:sharedB:batch=227", False),
    ],
)
def test_xla_is_passed_over_where_it_would_transpose_around_a_shared_factor(case, transposes):
    assert (route_of_case(case) != "xla") == transposes


@pytest.mark.parametrize(
    ("case", "route"),
    [
        ("bf16:128x128x97656:TN:batch=8", "kernel"),
        ("bf16:128x128x390624:TN:batch=2", "kernel"),
        ("f64:64x64x48824:TN:batch=8", "kernel"),
        ("bf16:512x512x97656:TN:batch=2", "cublas"),
    ],
)
def test_a_few_long_sums_go_to_a_route_that_splits_them_in_place(case, route):
    assert route_of_case(case) == route


def test_a_long_integer_sum_is_not_left_to_one_thread_of_xla():
    operands = types("uint64", (3, 152, 56), (3, 18, 152))
    assert routes(sb.gemm, *operands, transpose="TT") != ["xla"]


def test_a_large_problem_never_has_its_long_sums_fused():
    (plan,) = sb.explain(sb.gemm, "sm_90")(*types("float32", (1520, 8, 139), (1520, 139, 72)))
    assert "up to 64 terms" in plan._others


@pytest.fixture(params=["+avx2", "+avx2,+avx512bw"])
def each_cpu(request, monkeypatch):
    monkeypatch.setattr(cpu_runtime, "prepare", lambda: Cpu("x86_64", "any", request.param))


@pytest.mark.parametrize("xla_loops", [True, False])
def test_a_cpu_has_kernels_where_xla_calls_a_library_for_small_matrices(
    xla_loops, each_cpu, monkeypatch
):
    monkeypatch.setattr(versions, "CPU_LOOPS_OVER_DOTS", xla_loops)
    choose.cache_clear()
    ours = ["c64:3", "c64:8", "c128:3", "bf16:4:axpy", "f32:4", "f64:5", "i32:4", "f32:16"]
    ours += "f32:13", "c64:16", "c128:13", "i8:13", "i8:16", "f32:21x29x9:TN", "f32:24:sharedA"
    for case in *ours, "f32:32", "f32:64", "c64:32", "f64:2x2x5000":
        assert route_of_case(f"{case}:batch=10000", "cpu") == ("kernel" if case in ours else "xla")
    choose.cache_clear()


@pytest.mark.parametrize(("rows", "route"), [(6, "kernel"), (1, "xla")])
def test_a_cpu_sums_a_shared_factors_gradient_if_xla_would_transpose(rows, route, each_cpu):
    def gradient(a, cotangent):
        return sb.einsum("xmk,xmn->kn", a, cotangent)

    arguments = types("float32", (40_000, rows, 7), (40_000, rows, 8))
    assert routes(gradient, *arguments, target="cpu") == [route]


def test_every_live_product_is_listed_after_vmap_and_grad():
    def loss(a, b):
        step = lambda x, _: (jax.vmap(sb.gemm)(x, b), None)  # noqa: E731
        sb.gemm(a, a, route="xla")
        return jax.lax.scan(step, a, length=3)[0].sum()

    arguments = types("float64", (10**6, 3, 3), (10**6, 3, 3))
    assert routes(loss, *arguments) == ["kernel"]
    assert routes(jax.grad(loss, (0, 1)), *arguments) == ["kernel"] * 3


def test_the_products_that_a_solve_keeps_for_its_derivatives_are_not_listed():
    solve = sb.accelerate(jax.numpy.linalg.solve, regions=False)
    arguments = types("float32", (9, 3, 3), (9, 3, 3))
    assert routes(solve, *arguments) == []
    assert len(routes(jax.grad(lambda a, b: solve(a, b).sum()), *arguments)) == 1


def test_options_reach_the_function_as_they_are():
    a = np.ones((4, 3, 2), ">i4")
    (plan,) = sb.explain(sb.gemm)(a, a, transpose="NT", alpha=np.array(2.0), route="fused")
    assert (plan.route, plan.reason) == ("fused", "asked for by name")


def test_the_table_says_what_why_and_why_not():
    plans = sb.explain(sb.gemm, "sm_90")(*types("int16", (10**6, 5, 6), (6, 7)))
    for table in (repr(plans), str(plans), plans._repr_html_()):
        for part in ("i16[1000000,5,6]", "kernel", "estimated fastest", "cuBLAS has no general"):
            assert part in table
    assert "<table>" in plans._repr_html_()
    assert "no product" in repr(sb.explain(lambda x: x + 1)(np.ones(2)))


def test_the_default_target_is_the_device_at_hand():
    arguments = types("int32", (10**4, 64, 64), (10**4, 64, 64))
    expected = "kernel" if jax.default_backend() == "gpu" else "xla"
    assert routes(sb.gemm, *arguments, target=None) == [expected]


def test_bad_use():
    with pytest.raises(ValueError, match=r"target must be None or one of 'cpu', 'sm_80'.*'h100'"):
        sb.explain(sb.gemm, "h100")
    with pytest.raises(TypeError, match="explain takes a function"):
        sb.explain(np.ones(2))
    with pytest.raises(NotImplementedError, match="needs an NVIDIA GPU"):
        routes(sb.gemm, np.ones(2), np.ones(2), target="cpu", route="cublas")


@settings(max_examples=60)
@given(
    st.sampled_from(oracle.FLOATS + oracle.INTEGERS),
    st.lists(st.floats(0, 13).map(lambda bits: int(2**bits)), min_size=4, max_size=4),
    st.sampled_from(oracle.OPS),
    st.sampled_from(list(KNOWN_GPUS)),
)
def test_the_kernel_has_a_tiling_for_any_size(dtype, sizes, ops, target):
    batch, m, n, k = sizes
    a, b = (m, k) if ops[0] == "N" else (k, m), (k, n) if ops[1] == "N" else (n, k)
    arguments = types(dtype, a if batch % 2 else (batch, *a), (batch, *b))
    (plan,) = sb.explain(sb.gemm, target)(*arguments, transpose=ops, route="kernel")
    assert " kernel on " in plan.reason


@pytest.mark.parametrize("target", ["sm_80", "sm_86", "sm_90"])
@pytest.mark.parametrize("dtype", ["int8", "bfloat16"])
def test_a_short_innermost_batch_axis_has_a_tiling(dtype, target):
    mapped = jax.vmap(lambda a, b: sb.gemm(a, b, route="kernel"), (None, 2))
    for a, b in (((17, 257), (257, 32, 3)), ((1, 257), (257, 16, 5))):
        assert routes(mapped, *types(dtype, a, b), target=target) == ["kernel"]


def test_symbolic_shapes_go_to_xla():
    shape = jax.export.symbolic_shape("batch, 3, 3")
    assert routes(sb.gemm, *types("float32", shape, shape)) == ["xla"]


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_f32_is_widened_only_where_f64_keeps_up(dtype):
    def widens(target):
        formula = Variant(dtype, "xmk,xkn->xmn", "x2 m48 n48 k48").formula().with_types()
        return any(
            type(each.engine) is DoubleEngine for each in candidates(formula, KNOWN_GPUS[target])
        )

    assert set(filter(widens, KNOWN_GPUS)) == {"sm_80", "sm_90"}


@pytest.mark.parametrize("target", sorted(KNOWN_GPUS.keys() - {"sm_90"}))
def test_on_an_unmeasured_gpu_the_libraries_get_what_is_bound_by_arithmetic(target):
    for case in ("f32:512", "c64:512", "f64:512", "f32:373x533x242", "bf16:2048"):
        assert route_of_case(f"{case}:batch=200", target) in ("cublas", "xla")
    for case in ("c64:3", "f32:12", "i32:512"):
        assert route_of_case(f"{case}:batch=200000", target) == "kernel"
