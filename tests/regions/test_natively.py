"""The tests of what regions compute, on the CPU target. Their modules run them for a GPU."""

import functools
import platform
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import random_regions
from hard_values import DTYPES, assert_identical, parts
from jax import lax
from region_forcing import assert_close, forced, on_cpu, run
from region_variants import REGION_VARIANTS
from test_elementwise import near_ties, rounded_once
from test_elementwise import test_functions as check_functions
from test_factorizations import assert_lapacks_lu
from test_factorizations import test_pivots_that_lead_by_one_bit_or_beside_a_nan as check_pivots
from test_factorizations import test_triangular_solve_with_every_flag as check_solve
from test_spectra import (
    test_eigh_is_stable as check_eigh,
)
from test_spectra import (  # noqa: F401
    test_graded_matrices_keep_their_small_values,
    test_the_bounds_hold_for_many_small_matrices,
)
from test_spectra import (
    test_qr_is_stable_and_has_lapacks_signs as check_qr,
)
from test_spectra import (
    test_svd_is_stable as check_svd,
)
from test_stock_answers import ANSWERS

import jax_sbgemm as sb
from jax_sbgemm._regions.cpu.plan import Kind

pytestmark = [pytest.mark.no_gpu, pytest.mark.slow]


@pytest.mark.parametrize("dtype", DTYPES)
def test_functions(dtype):
    check_functions(dtype)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_a_quotient_of_tiny_complex_numbers(dtype):
    z, w = np.array([[20 + 500j, 3 - 1j]], dtype), np.array([[9 - 300j, 100 + 2j]], dtype)
    tiny = np.finfo(dtype).tiny
    quotient = run(jnp.divide, *(np.tile(x * tiny, (9, 1)) for x in (z, w)), any_start=True)
    np.testing.assert_allclose(quotient[:1], z / w, rtol=4 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "uint64"])
@np.errstate(all="ignore")
def test_a_conversion_to_16_bits_rounds_once(dtype):
    x, halves = near_ties(dtype)[:, None], DTYPES[:2]
    results = run(lambda x: [x.astype(each) for each in halves], x, any_start=True)
    assert_identical(results, [rounded_once(x, each) for each in halves])


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_angles_beside_a_multiple_of_a_quarter_turn(name, dtype):
    x = (np.unique(np.geomspace(1, 1e10, 9999).round()) * (np.pi / 2)).astype(dtype)[:, None]
    exact = getattr(np, name)(parts(x)[..., 0]).astype(dtype)
    np.testing.assert_array_max_ulp(run(getattr(jnp, name), x, any_start=True), exact, 3)


@pytest.mark.parametrize(
    ("dtype", "m", "n"),
    [("float32", 3, 3), ("complex64", 5, 8), ("float64", 13, 6), ("float32", 16, 16)],
)
def test_decompositions(dtype, m, n):
    check_eigh(dtype, n, None)
    check_svd(dtype, m, n, None)
    check_qr(dtype, m, n, None)


@pytest.mark.parametrize(("dtype", "n", "columns"), [("complex64", 9, 7), ("float64", 13, 14)])
def test_a_solve_loops_over_many_right_hand_sides(dtype, n, columns):
    check_solve(dtype, n, columns, 1)


@pytest.mark.parametrize(
    ("dtype", "m", "n"),
    [("float32", 13, 13), ("complex128", 9, 9), ("float64", 21, 10), ("complex64", 7, 12)],
)
@pytest.mark.filterwarnings("ignore::scipy.linalg.LinAlgWarning")
def test_lu_in_loops(dtype, m, n):
    assert_lapacks_lu(dtype, m, n, lanes=1, compact=True)


def test_its_pivots_beside_a_nan():
    check_pivots("float32", 18, lanes=1)


@pytest.mark.parametrize("is_looped", [False, True])
def test_both_take_stacks_and_a_loops_carry(is_looped):
    def solves(a, b):
        solve = lambda x, _: (jnp.linalg.solve(a, x.mT + 1), None)  # noqa: E731
        x = lax.scan(solve, b, length=3)[0]
        return x / x.sum((1, 2, 3), keepdims=True)

    a, b = (oracle.random((11, 2, 13, 13), "float64", seed) for seed in (0, 1))
    a += 5 * np.eye(13)
    result = run(solves, a, b, lanes=1, compact=is_looped, holds=["lu", "triangular_solve"])
    assert_close(result, on_cpu(solves, a, b))


LOOPED = {
    "elementwise": lambda x, at: jnp.where(x.mT > 0, jnp.exp(x), x * np.arange(9)[None]),
    "sums": lambda x, at: (x.sum(), x.max(0), (x / x.sum(1, keepdims=True)).prod(1)),
    "join": lambda x, at: jnp.pad(jnp.concatenate([x[:1] + 1, jnp.sin(x), -x[::-2]]), 1) * 2,
    "gather": lambda x, at: x[at] * x[:, at] + lax.dynamic_slice_in_dim(x, at[0], 1),
    "products": lambda x, at: (jnp.outer(x[0], x[1]), x @ x[2], sb.gemm(x, x, x, alpha=x[0, 0])),
    "reused": lambda x, at: functools.reduce(lambda y, _: jnp.tanh(y @ x) - y.mT, range(5), x),
}


@pytest.mark.parametrize("name", LOOPED)
def test_a_looped_kernel_is_right_and_shorter(name):
    x = oracle.random((37, 9, 9), "float64")
    at, lines = np.random.default_rng(0).integers(9, size=(37, 9), dtype="int32"), []
    for is_looped in False, True:
        with forced(1, len(x), compact=is_looped) as regions:
            results = jax.jit(sb.accelerate(f := jax.vmap(LOOPED[name])))(x, at)
        assert_close(results, on_cpu(f, x, at))
        lines.append(sum(each.plan.stub.count("\n") for each in regions))
    assert lines[1] < lines[0]


def test_dense_values_get_loops_and_known_zeros_do_not():
    def plan(f, steps):
        def chain(x):
            return functools.reduce(lambda y, _: f(y @ x), range(steps), x)

        with forced() as regions:
            sb.explain(sb.accelerate(jax.vmap(chain)))(np.ones((999, 12, 12), "float32"))
        return regions[0].plan

    short, long = plan(jnp.tanh, 6), plan(jnp.tanh, 12)
    assert short.kind is long.kind is Kind.LOOPED
    assert short.scratch_bytes == long.scratch_bytes
    assert plan(lambda x: jnp.tanh(jnp.triu(x, 5)), 4).kind is not Kind.LOOPED


@pytest.mark.parametrize(
    "variant", {(x.program, x.dtype): x for x in REGION_VARIANTS if x.size < 14}.values(), ids=str
)
def test_variants(variant):
    variant.check()


@pytest.mark.parametrize("number", range(15))
def test_random_programs(number):
    random_regions.draw(1, number, sizes=range(1, 8)).check()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="XLA's FMAs cannot be turned off")
def test_random_expressions():
    """They need a process with other flags."""
    fuzzer = Path(__file__).parents[1] / "fuzz.py"
    options = "--expressions", "--cpu", "--cases=10", "--workers=1"
    subprocess.run([sys.executable, fuzzer, *options], check=True)


def test_no_answer_of_stocks_becomes_nan_or_inf():
    def answers(*xs):
        pairs = zip(ANSWERS.values(), xs[::2], xs[1::2], strict=True)
        return jnp.stack([f(x, y).astype("float32") for (f, _, _), x, y in pairs])

    xs = [np.full((70, 4), x, "float32") for _, given, _ in ANSWERS.values() for x in given]
    f = jax.vmap(answers)
    ours, stock = run(f, *xs, any_start=True)[0, :, 0], np.asarray(jax.jit(f)(*xs))[0, :, 0]
    rows = zip(ANSWERS, ours, stock, strict=True)
    assert not [x for x in rows if np.isfinite(x[2]) and not np.isclose(*x[1:], atol=1e-6)]


@pytest.mark.parametrize("f", [jnp.matmul, lambda a, b: a @ a / b, lambda a, b: (a @ b).sum(1)])
def test_bf16_is_as_precise_as_stock_where_it_becomes_f32(f):
    def widened(a, b):
        return f(a, b).astype("float32")

    a, b = (oracle.random((99, 3, 3), "bfloat16", seed) for seed in (0, 1))
    exact = f(oracle.widen(a), oracle.widen(b))
    ours, stock = (abs(x - exact).mean() for x in (run(widened, a, b), jax.jit(widened)(a, b)))
    assert ours <= 1.05 * stock + 1e-7


def test_a_region_that_is_only_a_loop_without_a_carry():
    def products(a, b):
        return lax.map(lambda pair: jnp.tanh(pair[0] @ pair[1]), (a, b))

    a, b = (oracle.random((5, 70, 3, 3), "float64", seed) for seed in (0, 1))
    assert_close(run(products, a, b, holds=["scan"]), on_cpu(products, a, b))
