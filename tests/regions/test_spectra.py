"""eigh, SVD and QR in regions, against LAPACK in higher precision."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import spectra
from jax import lax
from region_forcing import assert_close, forced, held, on_cpu, run

import jax_sbgemm as sb
from jax_sbgemm._compat import jaxprs
from jax_sbgemm._ir.device import KNOWN_GPUS
from jax_sbgemm._regions.lower.spectral import jacobi, ql
from jax_sbgemm._rewrite.pipeline import plan_for

pytestmark = pytest.mark.usefixtures("planned_for_gpu")

EIGH = functools.partial(lax.linalg.eigh, symmetrize_input=False)
THIN = {
    "eigh": EIGH,
    "svd": functools.partial(jnp.linalg.svd, full_matrices=False),
    "qr": jnp.linalg.qr,
}
# A thread and teams, with loops and without, and with lanes or rows to spare.
SQUARE = [
    *[("float32", 1, 1), ("complex64", 2, 1), ("float32", 3, 1), ("float64", 4, 2)],
    *[("float32", 8, 1), ("complex128", 5, 4), ("float64", 9, 64), ("float32", 12, 1)],
    ("float32", 19, 8),
]
OBLONG = [
    *[("float32", 60, 3, 2), ("complex64", 3, 7, 4), ("float64", 1, 4, 1), ("float32", 5, 1, 1)],
    *[("float32", 13, 11, 4), ("complex64", 20, 14, 16)],
]
SHAPES = [(dtype, n, n, lanes) for dtype, n, lanes in SQUARE[:-2]] + OBLONG


def with_bad_neighbours(f, good, **options):
    """Returns the good matrices' results, and those of three that are not finite."""
    bad = np.repeat(good[:1], 3, 0)
    bad[0], bad[1, -1, 0], bad[2, 0, 0] = np.nan, np.inf, -np.inf
    results = run(f, np.insert(good, [1, 2, 3], bad, 0), **options)
    return [np.delete(x, [1, 3, 5], 0) for x in results], [x[1:6:2] for x in results]


def stacked(*arguments, **options):
    return np.stack([*spectra.matrices(*arguments, **options).values()])


def assert_values(values, wanted, a):
    bound = (6 + 2 * max(a.shape[1:])) * np.finfo(a.dtype).eps * abs(wanted).max(1, keepdims=True)
    assert (abs(values - wanted) <= bound).all()


@pytest.mark.parametrize(("dtype", "n", "lanes"), SQUARE)
def test_eigh_is_stable(dtype, n, lanes):
    a = stacked(dtype, n, n, hermitian=True)
    (vectors, values), bad = with_bad_neighbours(EIGH, a, lanes=lanes, holds=["eigh"])
    spectra.assert_stable(a, vectors, values, spectra.adjoint(vectors))
    assert_values(values, np.linalg.eigvalsh(oracle.widen(a)), a)
    assert (np.diff(values) >= 0).all() and all(np.isnan(each).all() for each in bad)


def test_the_bounds_hold_for_many_small_matrices():
    """QL's rounding has a long tail, much of it in the vectors' lengths."""
    a = oracle.random((30_000, 6, 6), "float32")
    vectors, values = run(EIGH, a := a + a.mT, holds=["eigh"])
    spectra.assert_stable(a, vectors, values, spectra.adjoint(vectors))
    assert abs(np.linalg.norm(oracle.widen(vectors), axis=1) - 1).max() < 3 * np.finfo(a.dtype).eps


@pytest.mark.parametrize("lower", [False, True])
def test_eigh_reads_one_triangle_and_a_real_diagonal(lower):
    a = oracle.random((9, 6, 6), "complex128")
    junk = np.where(np.tri(6, dtype=bool) if lower else np.tri(6, dtype=bool).T, a, np.nan)
    values = run(lambda x: EIGH(x, lower=lower)[1], junk, lanes=4, holds=["eigh"])
    assert_close(values, np.linalg.eigvalsh(a, "L" if lower else "U"), 1e-14)


@pytest.mark.parametrize(("dtype", "m", "n", "lanes"), SHAPES)
def test_svd_is_stable(dtype, m, n, lanes):
    a = stacked(dtype, m, n)
    (u, s, vt), bad = with_bad_neighbours(THIN["svd"], a, lanes=lanes, holds=["svd"])
    spectra.assert_stable(a, u, s, vt)
    assert_values(s, np.linalg.svdvals(oracle.widen(a)), a)
    assert (np.diff(s) <= 0).all() and all(np.isnan(each).all() for each in bad)


@pytest.mark.parametrize(
    ("dtype", "m", "n", "lanes"), [*SHAPES, ("float32", 32, 32, 16), ("float64", 19, 23, 32)]
)
def test_qr_is_stable_and_has_lapacks_signs(dtype, m, n, lanes):
    named = spectra.matrices(dtype, m, n)
    a = np.stack([*named.values()])
    (q, r), bad = with_bad_neighbours(THIN["qr"], a, lanes=lanes, holds=["qr"])
    spectra.assert_stable(a, q, r)
    assert not np.tril(r, -1).any() and all(np.isnan(each).any() for each in bad[1])
    unique = [[*named].index(x) for x in ("random", "zero", "identity", "diagonal", "all equal")]
    wanted = np.linalg.qr(oracle.widen(a[unique]))
    assert_close([q[unique], r[unique]], [*wanted], 500 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("m", "n"), [(7, 3), (2, 5), (20, 2)])
def test_full_matrices_and_values_alone(m, n):
    def f(a):
        return *jnp.linalg.svd(a), *jnp.linalg.qr(a, "complete"), jnp.linalg.svdvals(2 * a)

    a = stacked("complex64", m, n)
    u, s, vt, q, r, doubled = run(f, a, holds=["svd", "qr"])
    assert (u.shape[1:], vt.shape[1:], q.shape[1:]) == ((m, m), (n, n), (m, m))
    spectra.assert_stable(a, u, s, vt)
    spectra.assert_stable(a, q, r)
    assert_values(doubled / 2, s, a)


@pytest.mark.parametrize("n", [3, 12])
def test_a_diagonal_matrix_has_an_exact_svd(n):
    values = np.sort(abs(oracle.random((9, n), "float32")))[:, ::-1]
    u, s, vt = run(THIN["svd"], values[:, None] * np.eye(n, dtype="float32"), holds=["svd"])
    assert (s == values).all() and (u == np.eye(n)).all() and (vt == np.eye(n)).all()


def test_qr_takes_a_negative_zero_for_negative():
    a = np.array([[[zero, 1], [1, 2]] for zero in (0.0, -0.0)])
    assert_close(run(THIN["qr"], a, holds=["qr"]), np.linalg.qr(a))


def test_nan_in_qrs_last_column_spares_the_others():
    a = oracle.random((5, 4, 3), "float64")
    a[:, 1, 2] = np.nan
    q, r = run(THIN["qr"], a, holds=["qr"])
    assert_close([q[..., :2], r[:, :2, :2]], [*np.linalg.qr(a[..., :2])])


@pytest.mark.parametrize("n", [3, 8, 12])
def test_graded_matrices_keep_their_small_values(n):
    x, rng = oracle.random((6, n, n), "float64") / n, np.random.default_rng(0)
    steps = [np.geomspace(1, least, n) for least in (0.1, 1e-4)]
    scales = np.array([x for each in steps for x in (each, each[::-1], rng.permutation(each))])
    general = ((x + np.eye(n)) * scales[:, None]).astype("float32")
    positive = oracle.widen(general).mT @ general
    values = run(lambda a: EIGH(a)[1], positive.astype("float32"), holds=["eigh"])
    wanted, bound = np.linalg.svdvals(oracle.widen(general)), 20 * np.finfo("float32").eps
    np.testing.assert_allclose(values[:, ::-1], wanted**2, rtol=bound)
    np.testing.assert_allclose(run(jnp.linalg.svdvals, general, holds=["svd"]), wanted, rtol=bound)


@pytest.mark.parametrize(
    ("name", "n"), [("eigh", 3), ("eigh", 12), ("svd", 3), ("svd", 10), ("qr", 6), ("qr", 18)]
)
def test_bits_depend_on_neither_neighbours_nor_lanes(name, n):
    a = stacked("float32", n, n, hermitian=name == "eigh")
    crowded, _ = with_bad_neighbours(THIN[name], a, holds=[name])
    alone = run(THIN[name], np.repeat(a, 2, 0), lanes=32, holds=[name])
    for one, other in zip(crowded, alone, strict=True):
        assert one.tobytes() == other[::2].tobytes()


@pytest.mark.parametrize(("name", "n"), [("eigh", 4), ("eigh", 7), ("svd", 4)])
def test_a_matrix_that_does_not_converge_is_nan_alone(name, n, monkeypatch, fresh_caches):
    monkeypatch.setattr(jacobi, "_MOST_SWEEPS", 1)
    monkeypatch.setattr(ql, "_MOST_SWEEPS", 1)
    named = spectra.matrices("float64", n, n, hermitian=True)
    a = np.stack([named["random"], named["identity"]])
    for each in run(THIN[name], a, lanes=2, holds=[name]):
        assert np.isnan(each[0]).all() and np.isfinite(each[1]).all()


@pytest.mark.parametrize(
    ("name", "dtype"), [("eigh", "float32"), ("eigh", "complex64"), ("svd", "float32")]
)
def test_the_rounding_of_a_matrix_does_not_decide_its_signs(name, dtype):
    a = oracle.random((40, 8, 8), dtype)
    rounded = a * (1 + np.finfo(dtype).eps * np.sign(oracle.random(a.shape, "float32", 1)))
    for each in run(THIN[name], np.concatenate([a, rounded]), holds=[name]):
        assert_close(each[:40], each[40:], 1e-3)


def kabsch(a):
    u, _, vt = jnp.linalg.svd(a[:, :3].mT @ a[:, 1:4])
    return u @ vt


def matrix_log(a):
    values, vectors = jnp.linalg.eigh(a.mT @ a + jnp.eye(3)[None])
    return vectors * jnp.log(values)[:, None] @ vectors.mT


def qr_iteration(a):
    def step(x, _):
        q, r = jnp.linalg.qr(x)
        return r @ q, r

    return lax.scan(step, a.mT @ a, length=3)[1]


BUILT_ON_THEM = {
    "kabsch": kabsch,
    "matrix log": matrix_log,
    "QR iteration": qr_iteration,
    "lstsq": jax.vmap(lambda a: jnp.linalg.lstsq(a, jnp.sin(a[:, 0]))[0]),
    "pinv": jnp.linalg.pinv,
    "norm and cond": lambda a: jnp.linalg.matrix_norm(a, ord=2) + jnp.linalg.cond(a),
    "polar": jax.vmap(lambda a: jax.scipy.linalg.polar(a, method="svd")[0]),
}


@pytest.mark.parametrize("name", BUILT_ON_THEM)
def test_what_is_built_on_them_has_stocks_values_and_gradients(name):
    def f(a):
        value, backward = jax.vjp(BUILT_ON_THEM[name], a)
        return value, *backward(jnp.cos(value))

    a = oracle.random((70, 5, 3), "float64")
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        with forced() as regions:
            results = jax.jit(sb.accelerate(f))(a)
        assert held(regions) & {*THIN}
        assert_close(results, on_cpu(f, a), 1e-9)


def test_a_checkpoint_sees_the_same_vectors_again():
    """The two copies are in different kernels, and the loss does not depend on the signs."""

    def loss(a, wrap):
        vectors = wrap(lambda x: jnp.linalg.eigh(x)[1])(a)
        return jnp.sin(lax.optimization_barrier(vectors) ** 2 * a).sum()

    a = oracle.random((5, 6, 6), "float64")
    gradient = jax.jit(sb.accelerate(jax.grad(functools.partial(loss, wrap=jax.checkpoint))))
    assert_close(gradient(a), on_cpu(jax.grad(functools.partial(loss, wrap=lambda f: f)), a), 1e-9)


def count_planned(f, shape, dtype="float32"):
    """Counts the decompositions that the real estimates put in regions."""
    jaxpr = jaxprs.traced(sb.accelerate(f), jax.ShapeDtypeStruct(shape, dtype)).jaxpr
    regions = plan_for(KNOWN_GPUS["sm_90"], jaxpr).all_regions()
    return sum(op.kind in THIN for each in regions for op in each.plan.region.body.walk())


@pytest.mark.parametrize("batch", [(), (1,), (3, 2), (100_000,)])
@pytest.mark.parametrize("name", THIN)
def test_no_copy_is_left_to_cusolver(name, batch):
    def once(a):
        return THIN[name](a)[0]

    def f(a):
        in_loop = lax.fori_loop(0, 99, lambda _, x: once(x) / jnp.fft.fft(x).real, a)
        return once(a), in_loop

    assert count_planned(f, (*batch, 4, 4)) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype", "m", "n", "is_taken"),
    [
        *[(x, dtype, 32, 32, True) for x in THIN for dtype in ("float32", "float64", "complex64")],
        *[(x, dtype, 64, 32, True) for x in ("svd", "qr") for dtype in ("float64", "complex128")],
        ("qr", "complex128", 64, 35, True),
        *[(x, "complex128", n, n, True) for x in THIN for n in (22, 32)],
        *[(x, "complex128", 64, 64, False) for x in THIN],
    ],
)
def test_the_largest_have_a_kernel(name, dtype, m, n, is_taken):
    assert count_planned(THIN[name], (1000, m, n), dtype) == is_taken


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "n"), [(64, 32), (32, 64), (48, 20), (64, 3)])
def test_matrices_that_spill_are_stable(m, n):
    def f(a):
        return *jnp.linalg.svd(a), *THIN["svd"](2 * a), *jnp.linalg.qr(a, "complete")

    a = stacked("complex128", m, n)
    assert count_planned(f, a.shape, a.dtype) == 3
    results = jax.device_get(jax.jit(sb.accelerate(f))(a))
    for own, factors in (a, results[:3]), (2 * a, results[3:6]), (a, results[6:]):
        spectra.assert_stable(own, *factors)


@pytest.mark.slow
@pytest.mark.parametrize(("f", "counts"), [(THIN["svd"], [0, 0]), (jnp.linalg.svdvals, [0, 1])])
def test_only_many_large_svds_without_vectors_are_taken(f, counts):
    assert [count_planned(f, (batch, 40, 40)) for batch in (2, 100)] == counts


def test_pivoted_qr_stays_xlas():
    f = sb.accelerate(functools.partial(lax.linalg.qr, pivoting=True))
    page = str(sb.explain(f, "sm_90")(jax.ShapeDtypeStruct((1000, 4, 4), "float32")))
    assert "regions do not take its size or its parameters" in " ".join(page.split())
