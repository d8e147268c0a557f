"""Programs that lean on what XLA does, or does not do, with their arithmetic."""

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
import oracle
import pytest
import random_expressions
from hard_values import IS_ON_GPU, assert_identical, scattered, special
from jax import lax
from region_forcing import run

import jax_sbgemm as sb
from jax_sbgemm._compat import versions

pytestmark = pytest.mark.usefixtures("planned_for_gpu")
NAN, INF, BIG, SMALL = np.nan, np.inf, 2.0**100, 2.0**-100


def half(x, dtype="float16"):
    return x.astype(dtype).astype(x.dtype)


# Each has an expression of f32 vectors, what fills them, and what stock JAX gives on a GPU.
ANSWERS = {
    "mask": (lambda x, y: (y > 0) * x, (NAN, 0), 0),
    "masks": (lambda x, y: x * (y < 1) * (y > 0), (-INF, 0), 0),
    "mask, converted twice": (lambda x, y: half(y > 0).astype("float32") * x, (NAN, 0), 0),
    "mask, moved": (lambda x, y: (y > 0).astype(x.dtype).reshape(2, 2).T.ravel() * x, (NAN, 0), 0),
    "mask of complex numbers": (lambda x, y: ((y > 0) * lax.complex(x, x)).imag, (INF, 0), 0),
    "mask, in a gradient": (
        lambda x, y: jax.grad(lambda x: ((y > 0) * x * x).sum())(x),
        (INF, 0),
        0,
    ),
    "mask over a root": (lambda x, y: (y > 0) / jnp.sqrt(x), (0, 0), 0),
    "broadcast mask": (lambda x, y: (y[0] > 0) * x, (NAN, 0), NAN),
    "integer mask": (lambda x, y: (y > 0).astype("int32") * x, (NAN, 0), NAN),
    "mask in a dot": (lambda x, y: (y > 0).astype(x.dtype) @ x + y, (NAN, 0), 0),
    "zero": (lambda x, y: 0 * x, (INF, 0), NAN),
    "plus zero": (lambda x, y: x + 0, (-0.0, 0), -0.0),
    "complex one": (lambda x, y: (lax.complex(x, y) * (1 + 0j)).imag, (INF, 2), 2),
    "common factor": (lambda x, y: 4 * x + 4 * y, (2.0**127, -(2.0**127)), 0),
    "negated sum": (lambda x, y: (-jnp.stack([x, y])).sum(0), (1, -1), -0.0),
    "square": (lambda x, y: x**2.0 - y * y, (1.1, 1.1), 0),
    "no contraction": (lambda x, y: x * x - y * y, (1.1, 1.1), 0),
    "nor in complex numbers": (
        lambda x, y: (lax.complex(x, x) * lax.complex(y, -y)).imag,
        (1.1, 1.3),
        0,
    ),
    "square of a root": (lambda x, y: jnp.sqrt(abs(x)) ** 2, (2, 0), 2),
    "root of a power": (lambda x, y: lax.rsqrt(abs(x) ** -2.0), (BIG, 0), BIG),
    "over a power": (lambda x, y: x / y**65.0 > 0, (BIG, 4), 1),
    "never negative": (lambda x, y: jnp.where(abs(x) >= 0, y, x), (NAN, 2), 2),
    "round trip": (lambda x, y: half(x) + y, (1e5, 0), 1e5),
    "round trip of a slice": (lambda x, y: half(x[1]) + y, (1e5, 0), INF),
    "round trip into a stack": (lambda x, y: half(x), (1e5, 0), INF),
    "sum of halves": (lambda x, y: jnp.stack([x, y]).astype("float16").sum(0) - x, (6e4, 6e4), 6e4),
}
if versions.XLA_MERGES_CONSTANTS:
    ANSWERS["two factors"] = (lambda x, y: x * BIG * SMALL, (BIG, 0), BIG)
    ANSWERS["two terms"] = (lambda x, y: x + BIG - BIG, (3, 0), 3)
    ANSWERS["factor and broadcast"] = (lambda x, y: x * BIG * y[0], (BIG, SMALL), BIG)
if versions.XLA_SPLITS_LOGS_OF_POWERS:
    ANSWERS["log of a power"] = (lambda x, y: jnp.log(x**y) // 1, (10, 50), 115)
if versions.XLA_MERGES_DIVISIONS:
    ANSWERS["two divisors"] = (lambda x, y: x / y / x, (BIG, SMALL), BIG)
    ANSWERS["quotient as divisor"] = (lambda x, y: y / (y / x), (BIG, SMALL), BIG)


@pytest.mark.parametrize("in_loop", [False, True])
@pytest.mark.parametrize("lanes", [1, 4])
def test_the_simplifiers_answers(lanes, in_loop):
    def answers(*xs):
        pairs = zip(ANSWERS.values(), xs[::2], xs[1::2], strict=True)
        return jnp.stack([f(x, y).astype("float32") for (f, _, _), x, y in pairs])

    def looped(*xs):
        return lax.fori_loop(
            0, 2, lambda _, xs: (answers(*xs[1:]), *xs[1:]), (jnp.stack(xs[::2]), *xs)
        )[0]

    f = jax.vmap(looped if in_loop else answers)
    xs = [np.full((70, 4), x, "float32") for _, given, _ in ANSWERS.values() for x in given]
    expected = {name: np.full((70, 4), it[2], "float32") for name, it in ANSWERS.items()}
    results = [run(f, *xs, lanes=lanes, any_start=True, holds=["mul", "pow", *["scan"] * in_loop])]
    for each in results + [np.asarray(jax.jit(f)(*xs))] * IS_ON_GPU:
        assert_identical(dict(zip(ANSWERS, each.swapaxes(0, 1), strict=True)), expected)


@pytest.mark.gpu_compiler
@pytest.mark.parametrize("number", range(12))
def test_random_expressions_against_the_gpu_compiler(number):
    random_expressions.draw(0, number).check()


@pytest.mark.parametrize("where", ["inside", "before", "after"])
def test_padded_problems_are_masked_wherever_the_mask_is_made(where):
    def inside(a, valid):
        return (valid * jnp.linalg.slogdet(a)[1]).sum()

    def after(a, valid):
        def both(a):
            sign, logarithm = jnp.linalg.slogdet(a)
            return (sign != 0).astype(a.dtype), logarithm

        return jnp.multiply(*jax.jit(sb.accelerate(both))(a)).sum()

    def before(a, valid):
        weights = valid.astype(a.dtype)
        return sb.accelerate(inside)(a, weights)

    a, valid = oracle.random((300, 4, 4), "float64"), np.arange(300) % 3 > 0
    a[~valid] = 0
    f = {"inside": sb.accelerate(inside), "before": before, "after": after}[where]
    assert len(sb.explain(f)(a, valid)) == 1
    np.testing.assert_allclose(jax.jit(f)(a, valid), np.linalg.slogdet(a[valid])[1].sum())


def test_a_one_hot_product_ignores_the_other_rows_where_xlas_does():
    def f(at, a):
        return jax.nn.one_hot(at, 3, dtype=a.dtype) @ (a @ a), a.T @ a

    at, a = np.resize([0, 0, -1, 3], (70, 2)), np.resize(np.eye(3), (70, 3, 3))
    a[:, 2, 2] = 1e200
    expected = np.where(at[..., None] == 0, [1.0, 0, 0], 0)
    expected[..., 2] = 0 if versions.XLA_GATHERS_BY_ONE_HOT else NAN
    np.testing.assert_array_equal(run(jax.vmap(f), at, a)[0], expected)


def test_bf16_keeps_the_precision_that_xla_keeps():
    def f(a, b):
        return (jnp.sqrt(a @ b) / b).astype("float32")

    a, b = (np.full((70, 2, 2), each, jnp.bfloat16) for each in (1, 3))
    np.testing.assert_allclose(run(f, a, b, holds=["sqrt", "div"]), 6**0.5 / 3, rtol=1e-6)


def test_but_not_if_xla_is_told_to_round(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_allow_excess_precision=false")
    assert (run(lambda a: half(a @ a), np.full((70, 2, 2), 300, "float32")) == INF).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_discriminant_of_a_double_eigenvalue_is_zero(dtype):
    def f(a, b):
        m = a @ b
        trace, determinant = m[0, 0] + m[1, 1], m[0, 0] * m[1, 1] - m[0, 1] * m[1, 0]
        return jnp.sqrt(trace * trace - 4 * determinant)

    a, b = oracle.random((2, 300, 1, 1), dtype) * np.eye(2, dtype=dtype)
    np.testing.assert_array_equal(run(jax.vmap(f), a, b, holds=["sqrt"]), 0)


def test_a_complex_logarithm_is_accurate_on_the_unit_circle():
    z = np.exp(1j * np.linspace(-3, 3, 900)).astype("complex64").reshape(-1, 3)
    result = run(lambda z: jnp.log(z).real, z, any_start=True, holds=["log"])
    np.testing.assert_allclose(result, np.log(z.astype("clongdouble")).real, rtol=3e-7)


def whole_numbers(dtype, *shape, seed=0):
    x, y = np.random.default_rng(seed).integers(-30, 31, (2, *shape))
    return (x + 1j * y if "complex" in dtype else x).astype(dtype)


@pytest.mark.parametrize(
    ("dtype", "n", "lanes"),
    [("float32", 4, 1), ("float64", 6, 4), ("complex64", 3, 2), ("complex128", 5, 64)],
)
def test_a_quotient_that_is_exact_comes_out_so(dtype, n, lanes):
    def f(lower, positive, b, equal_rows):
        solved = jsl.solve_triangular(lower, b, lower=True)
        return solved, jnp.linalg.cholesky(positive), lax.linalg.lu(equal_rows)[0][1:, 1:]

    x, below, diagonal = (whole_numbers(dtype, 100, n, n, seed=seed) for seed in range(3))
    below, diagonal = np.tril(below, -1), np.eye(n, dtype=dtype) * (diagonal + 31)
    lower, root = below + diagonal, below + diagonal.real
    arguments = lower, root @ root.mT.conj(), lower @ x, np.repeat(x[:, :1] + 31, n, 1)
    results = run(
        jax.vmap(f), *arguments, lanes=lanes, holds=["triangular_solve", "cholesky", "lu"]
    )
    assert_identical(results, (x, root, 0 * x[:, 1:, 1:]), signed_zeros=False)


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
def test_any_pivot_over_itself_is_one(dtype):
    pivots = np.concatenate([scattered(dtype, 3000, np.random.default_rng(0)), special(dtype)])
    a = pivots[np.isfinite(pivots) & (pivots != 0), None, None]
    result = run(lambda a: lax.linalg.triangular_solve(a, a), a, holds=["triangular_solve"])
    np.testing.assert_array_equal(result.real, 1)
    # A part that is tiny beside the other may underflow on the way.
    np.testing.assert_allclose(result.imag, 0, atol=np.finfo(dtype).eps ** 2)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@np.errstate(all="ignore")
def test_a_solve_divides_special_values_as_a_division_does(dtype):
    a, b = (each.reshape(-1, 1, 1) for each in np.meshgrid(special(dtype), special(dtype)))
    result = run(lax.linalg.triangular_solve, a, b, holds=["triangular_solve"])
    limits = np.finfo(dtype)
    np.testing.assert_allclose(result, b / a, rtol=limits.eps, atol=limits.smallest_subnormal)
    assert_identical(np.where(b / a == 0, result, 0), np.where(b / a == 0, b / a, 0))
