"""Values and types on four virtual CPU devices."""

import jax
import numpy as np
import pytest
from conftest import HAS_GPU
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose
from oracle import operands, random

import jax_sbgemm as sb

A, B = operands("float64", 4, 8, 4, a_batch=(8,))
C, ALPHA = random((8, 4, 8), "float64", 2), random((8,), "float64", 3)

routes = pytest.mark.parametrize(
    "route", ["auto"] + ["kernel", "cublas"] * (not HAS_GPU), indirect=True
)


def mesh_of(kind):
    return jax.make_mesh((4,), ("x",), (kind,), devices=jax.devices("cpu"))


def place(mesh, *pairs):
    return [jax.device_put(value, NamedSharding(mesh, spec)) for value, spec in pairs]


def check(f, arguments):
    weighted = ALPHA[:, None, None] * np.ones_like(C)
    d = jax.jit(f)(*arguments)
    assert_allclose(d, weighted * (A @ B) + 2 * C)
    gradients = jax.jit(jax.grad(lambda *x: f(*x).sum(), (0, 1, 2, 3)))(*arguments)
    expected = weighted @ B.T, (A.mT @ weighted).sum(0), np.full_like(C, 2), (A @ B).sum((1, 2))
    for gradient, value in zip(gradients, expected, strict=True):
        assert_allclose(gradient, value)
    return d


def product(route):
    return lambda a, b, c, alpha: sb.gemm(a, b, c, alpha=alpha, beta=2, route=route)


BY_BATCH = (P("x"), P(), P("x"), P("x"))
BY_ROW = (P(None, "x"), P(), P(), P())
BY_DEPTH = (P(None, None, "x"), P("x"), P(), P())


@routes
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("specs", [BY_BATCH, BY_ROW, BY_DEPTH], ids=["batch", "row", "depth"])
def test_sharded_jit(route, kind, specs):
    mesh = mesh_of(kind)
    with jax.set_mesh(mesh):
        d = check(product(route), place(mesh, *zip((A, B, C, ALPHA), specs, strict=True)))
    if kind == AxisType.Explicit and specs != BY_DEPTH:
        assert d.sharding.is_equivalent_to(NamedSharding(mesh, specs[0]), 3)


@routes
def test_shard_map_with_a_replicated_operand(route):
    mesh = mesh_of(AxisType.Auto)
    f = jax.shard_map(product(route), mesh=mesh, in_specs=BY_BATCH, out_specs=P("x"))
    check(f, place(mesh, *zip((A, B, C, ALPHA), BY_BATCH, strict=True)))


def test_vmap_over_an_explicitly_sharded_axis():
    mesh = mesh_of(AxisType.Explicit)
    with jax.set_mesh(mesh):
        arguments = place(mesh, *zip((A, B, C, ALPHA), BY_BATCH, strict=True))
        check(jax.vmap(product("auto"), (0, None, 0, 0)), arguments)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_auto_gathers_nothing(kind):
    mesh = mesh_of(kind)
    arguments = place(mesh, *zip((A, B, C, ALPHA), BY_BATCH, strict=True))
    assert "all-" not in jax.jit(product("auto")).lower(*arguments).compile().as_text()
    (plan,) = sb.explain(product("auto"), target="sm_90")(*arguments)
    assert plan.route in ("xla", "fused")


def test_an_ignored_c_still_shards_the_result():
    def steps(c):
        return jax.lax.scan(lambda c, _: (sb.gemm(A[0], B, c, beta=0), None), c, length=2)[0]

    expected = np.broadcast_to(A[0] @ B, C.shape)
    mesh = mesh_of(AxisType.Explicit)
    with jax.set_mesh(mesh):
        assert_allclose(jax.jit(steps)(*place(mesh, (C, P("x")))), expected)
    mesh = mesh_of(AxisType.Auto)
    assert_allclose(jax.shard_map(steps, mesh=mesh, in_specs=P("x"), out_specs=P("x"))(C), expected)


def test_explain_sees_the_shardings_of_a_jit():
    f = jax.jit(sb.gemm, in_shardings=NamedSharding(mesh_of(AxisType.Auto), P("x")))
    a = jax.ShapeDtypeStruct((100_000, 16, 16), "int32")
    assert sb.explain(f, "sm_90")(a, a)[0].route in ("xla", "fused")
