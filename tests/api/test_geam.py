"""`geam` against NumPy, on every route."""

import contextlib

import jax
import jax.numpy as jnp
import meshes
import numpy as np
import oracle
import pytest
from conftest import HAS_GPU
from forcing import skip_compilation
from oracle import assert_geam, random

import jax_sbgemm as sb
from jax_sbgemm._cli import cases
from jax_sbgemm._cuda import runtime


def each(name, values, emulated):
    """Every route takes every value, but an emulated kernel is slow to compile and takes a few."""
    pairs = [
        (route, value)
        for route in ("auto", "kernel", "cublas", "xla", "fused")
        for value in values
        if HAS_GPU or route in ("auto", "cublas") or value in emulated
    ]
    return pytest.mark.parametrize(("route", name), pairs, indirect=["route"], ids=str)


def pair(dtype, shape, ops):
    swapped = (*shape[:-2], shape[-1], shape[-2])
    return [random(shape if op == "N" else swapped, dtype, seed) for seed, op in enumerate(ops)]


@each("dtype", oracle.FLOATS + oracle.INTEGERS, emulated=["uint64"])
def test_every_dtype(route, dtype):
    a, b = pair(dtype, (11, 6, 20), "NT")
    refusal = pytest.raises(NotImplementedError, match="cuBLAS has no general integer sum")
    with refusal if route == "cublas" and "int" in dtype else contextlib.nullcontext():
        d = sb.geam(a, b, alpha=3, beta=-2, transpose="NT", route=route)
        assert d.dtype == dtype
        assert_geam(d, a, b, 3, -2, "NT")


@each("ops", oracle.OPS, emulated=["CT"])
def test_every_pair_of_ops(route, ops):
    a, b = pair("complex128", (70, 45), ops)
    d = sb.geam(a, b, alpha=0.3j, beta=0.6, transpose=ops, route=route)
    assert_geam(d, a, b, 0.3j, 0.6, ops)


SHAPES = [
    ((2, 1, 3, 4), (5, 4, 3), "NC"),
    ((6, 4, 3), (4,), "TT"),
    ((1, 3), (6, 1, 5), "CN"),
    ((4,), (4,), "CT"),
    ((2, 3, 4), (), "TC"),
    ((1, 1), (1, 1, 1), "CN"),
    ((3, 4, 5), None, "CN"),
    ((0, 4, 5), (5, 4), "NT"),
]


@each("shapes", SHAPES, emulated=[SHAPES[5], SHAPES[7]])
def test_broadcasting_vectors_and_no_b(route, shapes):
    a, b, ops = shapes
    a, b = random(a, "complex64"), None if b is None else random(b, "complex64", 1)
    assert_geam(sb.geam(a, b, transpose=ops, route=route), a, b, transpose=ops)


@each("types", [("int8", "float16", "float16"), ("float32", "complex128", "complex128")], [])
def test_mixed_dtypes(route, types):
    a, b = random((3, 4, 5), types[0]), random((3, 5, 4), types[1])
    d = sb.geam(a, b, beta=0.5, transpose="TN", route=route)
    assert d.dtype == types[2]
    assert_geam(d, a, b, 1, 0.5, "TN")


def test_halves_round_once():
    a, b = np.float16([[60000]]), np.float16([[-60000]])
    assert sb.geam(a, b, alpha=2, beta=1.5).item() == np.float16(30000)


def test_a_zero_scalar_ignores_nan(route):
    a, b = pair("float32", (3, 2, 4), "TN")
    a[0], b[1], a[2, 0, 0] = np.nan, np.nan, np.inf
    alpha, beta = np.float32([0, 2, 3]), np.float32([2, 0, 1])
    d = jax.jit(lambda x, y: sb.geam(a, b, alpha=x, beta=y, transpose="TN", route=route))(
        alpha, beta
    )
    np.testing.assert_allclose(d, oracle.geam(a, b, alpha, beta, "TN"), atol=1e-6, equal_nan=False)


@each("zero", ["alpha", "beta"], emulated=[])
def test_a_concrete_zero_ignores_nan_and_keeps_the_shape(route, zero):
    kept, ignored = np.float32([[1, np.inf, 3], [4, 5, 6]]), np.full((2, 3, 2), np.nan, "float32")
    a, b, ops = (ignored, kept, "NT") if zero == "alpha" else (kept, ignored, "TN")
    d = sb.geam(a, b, transpose=ops, route=route, **{zero: 0})
    np.testing.assert_array_equal(d, np.stack([kept.T, kept.T]), strict=True)


@each("axes", [(0, None), (2, 1)], emulated=[])
def test_vmap(route, axes):
    a, b = pair("float32", (5, 3, 4), "NT")
    b, alpha = b[0] if axes[1] is None else b, random(5, "float32", 2)
    moved = (
        x if axis is None else np.moveaxis(x, 0, axis) for x, axis in zip((a, b), axes, strict=True)
    )
    mapped = jax.vmap(
        lambda a, b, x: sb.geam(a, b, alpha=x, transpose="NT", route=route), (*axes, 0)
    )
    assert_geam(mapped(*moved, alpha), a, b, alpha, 1, "NT")


@each("ops", ["CT"], emulated=[])
def test_derivatives(route, ops):
    """b is shared and alpha is per matrix, with a zero."""
    a, b = random((5, 4, 3), "complex128"), random((4, 3), "complex128", 1)
    alpha, beta = np.array([0, 1j, 2, 3, 4]), np.complex128(0.5 - 1j)
    primals = a, b, alpha, beta
    da, db, dalpha, dbeta = tangents = tuple(random(x.shape, x.dtype, 2) for x in primals)

    def f(a, b, alpha, beta):
        return sb.geam(a, b, alpha=alpha, beta=beta, transpose=ops, route=route)

    change = oracle.geam(da, db, alpha, beta, ops) + oracle.geam(a, b, dalpha, dbeta, ops)
    np.testing.assert_allclose(jax.jit(lambda *x: jax.jvp(f, x, tangents)[1])(*primals), change)

    g = random((5, 3, 4), "complex128", 3)
    expected = (
        (alpha[:, None, None] * g).conj().mT,
        beta * g.sum(0).T,
        (g * a.conj().mT).sum((1, 2)),
        (g * b.T).sum(),
    )
    pulled = jax.jit(lambda *x: jax.vjp(f, *x)[1](g))(*primals)
    for got, wanted in zip(pulled, expected, strict=True):
        np.testing.assert_allclose(got, wanted)


@pytest.mark.no_gpu
@pytest.mark.parametrize("route", ["kernel", "cublas"], indirect=True)
def test_a_sharded_batch_stays_on_its_devices(route):
    a, b = pair("float32", (8, 3, 5), "TN")
    mesh = meshes.mesh_of(meshes.AUTO)
    arguments = meshes.place(mesh, (a, b), (meshes.XY, meshes.XY))
    compiled = (
        jax.jit(lambda a, b: sb.geam(a, b, transpose="TN", route=route)).lower(*arguments).compile()
    )
    assert meshes.collectives(compiled.as_text()) == []
    assert_geam(compiled(*arguments), a, b, transpose="TN")


@pytest.mark.parametrize(
    ("shape", "ops", "route"),
    [
        ((20_000, 20_000), "TT", "kernel"),
        ((1_000_000, 3, 3), "NT", "kernel"),
        ((20_000, 20_000), "NN", "fused"),
        ((100, 3, 3), "NT", "fused"),
    ],
)
def test_auto_leaves_to_xla_what_it_does_well(shape, ops, route):
    def f(a):
        return sb.geam(a, a, transpose=ops)

    a = jax.ShapeDtypeStruct(shape, "float32")
    plans = sb.explain(f, "sm_90")(a)
    assert [plan.route for plan in plans] == [route]
    assert "+ f32[" in repr(plans)
    assert [plan.route for plan in sb.explain(f, "cpu")(a)] == ["fused"]


@pytest.mark.parametrize("name", ["kernel", "cublas"])
def test_a_named_route_is_one_native_call(name, native, monkeypatch, fresh_caches):
    skip_compilation(monkeypatch)
    a = jax.ShapeDtypeStruct((9, 9), "float32")
    text = jax.jit(lambda a: sb.geam(a, a, alpha=2, transpose="TN", route=name)).lower(a).as_text()
    assert text.count(runtime.KERNEL_TARGET if name == "kernel" else runtime.GEAM_TARGET) == 1
    assert "stablehlo.transpose" not in text


ONES = np.ones((2, 3), "float32")


@pytest.mark.parametrize(
    ("a", "b", "options", "error", "message"),
    [
        (ONES, ONES, {"transpose": "NT"}, ValueError, r"\(2, 3\) and op\(b\) has \(3, 2\)"),
        (1.0, ONES, {}, ValueError, "a must be a vector or have the shape"),
        (ONES, None, {"transpose": "T"}, ValueError, "transpose must be two letters"),
        (ONES, ONES, {"beta": np.ones(2)}, ValueError, "beta of shape .* the batch shape"),
        (ONES, [1, 2, 3], {}, TypeError, "b must be a JAX or NumPy array"),
        (ONES.astype(int), None, {"alpha": 0.5}, TypeError, "alpha must be whole"),
        (ONES > 0, None, {}, TypeError, "geam takes .* got bool"),
        (ONES > 0, ONES > 0, {"alpha": 2}, TypeError, "geam takes .* got bool"),
    ],
)
def test_errors(a, b, options, error, message):
    with pytest.raises(error, match=message):
        sb.geam(a, b, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["auto", "cublas"])
@pytest.mark.parametrize("ops", ["NN", "NT", "TN", "TT"])
def test_matrices_of_20000_rows(name, ops, native):
    """Small whole numbers make every sum exact, and rows from all over the result are compared."""
    rows, columns = 20_000, 20_000
    a, b = (
        jnp.round(100 * cases.random((rows, columns), np.dtype("float32"), seed)) for seed in (0, 1)
    )
    d = sb.geam(a, b, alpha=3, beta=-2, transpose=ops, route=name)
    picked = np.r_[0:rows:97, rows - 1]
    x, y = (
        np.asarray(x[picked] if op == "N" else x[:, picked].T)
        for x, op in zip((a, b), ops, strict=True)
    )
    np.testing.assert_array_equal(d[picked], 3 * x - 2 * y)
