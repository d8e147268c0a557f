"""Which dots `accelerate` reaches, and which it leaves alone."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from forcing import force_route
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from oracle import assert_gemm, random

import jax_sbgemm as sb
from jax_sbgemm._compat import jaxprs, tags
from jax_sbgemm._rewrite import hook, planning

A, B = (random((4, 3, 3), "float64", seed) for seed in (0, 1))


@pytest.fixture
def fused(monkeypatch):
    force_route(monkeypatch, "fused")


def text(f, *arguments):
    return jax.jit(lambda *arguments: f(*arguments)).lower(*arguments).as_text()


def dots(f, *arguments):
    return text(f, *arguments).count("stablehlo.dot_general")


def routes(f, *arguments):
    return [plan.route for plan in sb.explain(f)(*arguments)]


def product(a, b):
    return jnp.sin(a @ b)


with_custom_jvp = jax.custom_jvp(product)
with_custom_jvp.defjvp(functools.partial(jax.jvp, product))
with_custom_vjp = jax.custom_vjp(product)
with_custom_vjp.defvjp(lambda *ab: (product(*ab), ab), lambda ab, g: jax.vjp(product, *ab)[1](g))


def in_while(a, b):
    return lax.while_loop(lambda x: x[0] < 2, lambda x: (x[0] + 1, product(x[1], b)), (0, a))[1]


def in_shard_map(a, b):
    mesh = jax.make_mesh((len(jax.devices()[:2]),), ("x",), (AxisType.Auto,))
    split, whole = PartitionSpec("x"), PartitionSpec()
    return jax.shard_map(product, mesh=mesh, in_specs=(split, whole), out_specs=split)(a, b[0])


CONSTRUCTS = {
    "plain": product,
    "jit": jax.jit(product),
    "scan": lambda a, b: lax.scan(lambda x, _: (product(x, b), None), a, length=2)[0],
    "while": in_while,
    "cond": lambda a, b: lax.cond(a.sum() > 0, product, lambda a, b: product(b, a), a, b),
    "checkpoint": jax.checkpoint(product),
    "custom_jvp": with_custom_jvp,
    "custom_vjp": with_custom_vjp,
    "shard_map": in_shard_map,
}


def grad(f):
    return lambda a, b: sum(jax.grad(lambda a, b: f(a, b).sum(), (0, 1))(a, b))


TRANSFORMATIONS = {
    "alone": lambda f: f,
    "vmap": lambda f: lambda a, b: jax.vmap(f, (1, None))(jnp.stack([a, 2 * a], 1), b),
    "jvp": lambda f: lambda a, b: jax.jvp(f, (a, b), (b, a))[1],
    "grad": grad,
    "grad of jit": lambda f: grad(jax.jit(f)),
    "second order": lambda f: grad(grad(f)),
}


@pytest.mark.parametrize(
    ("construct", "transformation"),
    [
        (construct, transformation)
        for construct in CONSTRUCTS
        for transformation in TRANSFORMATIONS
        # JAX itself has none of these.
        if (construct != "while" or transformation in ("alone", "vmap", "jvp"))
        and (construct, transformation) != ("custom_vjp", "jvp")
    ],
)
def test_every_dot_is_reached(fused, construct, transformation):
    f, transform = CONSTRUCTS[construct], TRANSFORMATIONS[transformation]
    stock = text(transform(f), A, B)
    inside, outside = sb.accelerate(transform(f)), transform(sb.accelerate(f))
    assert dots(inside, A, B) == dots(outside, A, B) == 0
    assert "dot_general" in stock
    assert text(transform(f), A, B) == stock
    if transformation in ("vmap", "grad"):
        expected = jax.jit(transform(f))(A, B)
        np.testing.assert_allclose(jax.jit(outside)(A, B), expected, rtol=1e-12, atol=1e-13)


def test_one_jitted_function_is_accelerated_only_where_asked(fused):
    f = jax.jit(product)
    assert dots(lambda a, b: f(sb.accelerate(f)(a, b), b), A, B) == 1
    assert dots(lambda a, b: sb.accelerate(f)(f(a, b), b), A, B) == 1


def test_eager_calls_are_planned(monkeypatch, fresh_caches):
    planned, choose = [], planning.choose
    monkeypatch.setattr(planning, "choose", lambda *x: planned.append(x) or choose(*x))
    assert_gemm(jnp.matmul(A, B), A, B)
    assert not planned
    assert_gemm(sb.accelerate(jnp.matmul)(A, B), A, B)
    assert len(planned) == 1


@pytest.mark.no_gpu
def test_a_program_left_to_xla_is_the_very_same():
    def f(a, b):
        return jnp.stack(jnp.split(jax.nn.softmax(0.5 * (a.mT @ b) + a), 2)).var()

    x = jax.ShapeDtypeStruct((4, 128, 128), "float32")
    assert routes(jax.grad(sb.accelerate(f)), x, x) == ["xla", "xla"]
    assert text(jax.grad(sb.accelerate(f)), x, x) == text(jax.grad(f), x, x)


@pytest.mark.parametrize(
    ("dtype", "size", "options"),
    [
        ("bool", 3, {}),
        ("float8_e4m3fn", 3, {}),
        ("float32", 0, {}),
        ("float32", 3, {"precision": "BF16_BF16_F32_X3"}),
    ],
)
def test_what_only_xla_does_stays(dtype, size, options):
    f, x = functools.partial(jnp.matmul, **options), jax.ShapeDtypeStruct((4, size, size), dtype)
    assert routes(sb.accelerate(f), x, x) == ["xla"]
    assert text(sb.accelerate(f), x, x) == text(f, x, x)


def test_other_metadata_reaches_xla():
    from jax.experimental.xla_metadata import set_xla_metadata

    f = set_xla_metadata(mine="kept")(jnp.sin)
    assert 'mine = "kept"' in text(f, A)
    assert text(sb.accelerate(f), A) == text(f, A)


def test_a_named_route_holds_even_when_lowered_within():
    def f(a):
        return jax.jit(lambda a: sb.gemm(a, a, alpha=2, route="xla")).lower(a).as_text()

    assert "dot_general" in sb.accelerate(f)(A)


@pytest.mark.parametrize(
    ("setting", "given", "expected"),
    [(None, None, "default"), ("highest", None, "highest"), ("highest", "high", "high")],
)
def test_each_dot_keeps_its_precision(monkeypatch, setting, given, expected):
    planned, choose = [], planning.choose
    monkeypatch.setattr(planning, "choose", lambda *x: planned.append(x[0]) or choose(*x))
    with jax.default_matmul_precision(setting):
        text(sb.accelerate(lambda a: jnp.matmul(a, a, precision=given)), A)
    assert [formula.precision for formula in planned] == [expected]


@pytest.mark.no_gpu
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch_stays_split(fused, axis_type):
    mesh = jax.make_mesh((4,), ("x",), (axis_type,))
    split = NamedSharding(mesh, PartitionSpec("x"))
    a, b = jax.device_put((A, B), split)
    f = jax.jit(grad(sb.accelerate(lambda a, b: product(a.mT, b))))
    with jax.set_mesh(mesh):
        lowered, result = f.lower(a, b), f(a, b)
    assert "dot_general" not in lowered.as_text()
    assert "all-" not in lowered.compile().as_text()
    assert result.sharding.is_equivalent_to(split, 3)
    slope = np.cos(A.mT @ B)
    np.testing.assert_allclose(result, B @ slope.mT + A @ slope, rtol=1e-12)


@pytest.mark.no_gpu
def test_a_sum_over_devices_that_is_left_for_later_is_done_once(fused):
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Explicit,))
    a = jax.device_put(A, NamedSharding(mesh, PartitionSpec("x")))
    partial_sums = PartitionSpec(unreduced={"x"})

    def f(a):
        return jnp.einsum("bij,bij->ij", a, a, out_sharding=partial_sums)

    def g(a):
        return lax.reduce_sum(a @ a, [0], out_sharding=partial_sums)

    # A later JAX first turns it into a shard_map, whose dot is an ordinary one.
    stays = jax.__version_info__ < (0, 12)
    with jax.set_mesh(mesh):
        assert routes(sb.accelerate(f), a) == ["xla" if stays else "fused"]
        assert ("stablehlo.dot_general" in text(sb.accelerate(f), a)) == stays
        total = jax.jit(lambda a: jax.reshard(sb.accelerate(f)(a), PartitionSpec()))(a)
        summed = jax.jit(lambda a: jax.reshard(sb.accelerate(g)(a), PartitionSpec()))(a)
    np.testing.assert_allclose(total, (A * A).sum(0), rtol=1e-12)
    np.testing.assert_allclose(summed, (A @ A).sum(0), rtol=1e-12)


if hasattr(jax.config, "jax_partitioning"):  # From jax 0.12, as is reduction_order.

    def test_an_order_of_summation_is_kept(fused):
        """From jax 0.12.2, that means JAX's own refusal."""

        def outcome(f):
            try:
                return text(f, A, B)
            except NotImplementedError as error:
                return str(error)

        f = functools.partial(jnp.matmul, reduction_order="linear")
        assert outcome(sb.accelerate(f)) == outcome(f)

    @pytest.mark.no_gpu
    def test_jax_partitioning_still_lowers(fused):
        mesh = jax.make_mesh((2,), ("x",), (AxisType.Explicit,))
        a = jax.device_put(A, NamedSharding(mesh, PartitionSpec("x")))
        jax.config.update("jax_partitioning", True)
        try:
            with jax.set_mesh(mesh):
                assert_gemm(jax.jit(sb.accelerate(jnp.matmul))(a, a), A, A)
        finally:
            jax.config.update("jax_partitioning", False)


@pytest.mark.parametrize("platforms", [("cuda",), ("cpu", "cuda")])
@pytest.mark.parametrize("batch", ["batch", "100000"])
def test_an_export_is_plain_stablehlo(platforms, batch):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"{batch}, 3, 3"), "int32")
    f = jax.jit(sb.accelerate(lambda a, b: a.mT @ jnp.broadcast_to(b[:1], a.shape) + b))
    module = jax.export.export(f, platforms=platforms)(x, x).mlir_module()
    assert "stablehlo.custom_call @jax_sbgemm" not in module
    assert 'jax_sbgemm = "1"' not in module


def test_it_decorates_functions_and_methods_with_any_arguments():
    class Scaler:
        @sb.accelerate
        def apply(self, pair, *, f, label):
            """Kept."""
            return {label: f(pair["a"] @ pair["b"])}

    assert Scaler.apply.__doc__ == "Kept."
    assert_gemm(Scaler().apply({"a": A, "b": B}, f=jnp.negative, label="d")["d"], A, B, alpha=-1)
    assert len(routes(lambda a: Scaler().apply({"a": a, "b": a}, f=abs, label="d"), A)) == 1


def test_explain_reports_accelerated_dots_only():
    x = jax.ShapeDtypeStruct((100_000, 16, 16), "uint32")

    def f(a):
        return sb.accelerate(jax.jit(lambda a: a.mT @ a + a))(a @ a)

    (plan,) = plans = sb.explain(f, "sm_90")(x)
    assert plan.route == "kernel"
    assert "+ u32[100000,16,16]" in repr(plans)


def test_it_refuses_what_is_not_a_function():
    with pytest.raises(TypeError, match=r"takes a function, got ndarray"):
        sb.accelerate(A)


def test_on_a_jax_built_otherwise_it_warns_and_returns_f(monkeypatch):
    monkeypatch.setattr(hook, "install", hook.install.__wrapped__)
    monkeypatch.setattr("jax._src.interpreters.mlir.jaxpr_subcomp", lambda other: None)
    with pytest.warns(RuntimeWarning, match="does not work with jax .*takes other arguments"):
        assert sb.accelerate(product) is product
    jaxpr = jax.make_jaxpr(sb.matmul)(A[:3], B[:3]).jaxpr
    inner = (each for call in jaxpr.eqns for each in jaxprs.inner_jaxprs(call))
    assert not any(tags.is_tagged(each) for own in (jaxpr, *inner) for each in own.eqns)


def test_it_is_installed_on_first_use_and_starts_no_backend():
    script = """
from jax._src import xla_bridge
from jax._src.interpreters import mlir
stock = mlir.jaxpr_subcomp
import jax_sbgemm as sb
assert mlir.jaxpr_subcomp is stock
sb.accelerate(abs), sb.accelerate(abs)
assert mlir.jaxpr_subcomp.__wrapped__ is stock
assert not xla_bridge.backends_are_initialized()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
