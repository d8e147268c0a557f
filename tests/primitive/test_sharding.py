"""Values, types and collectives on four virtual CPU devices, and the HLO for four GPUs."""

import os
import socket
import subprocess
import sys
from collections import defaultdict

import jax
import jax.numpy as jnp
import numpy as np
import on_several_hosts
import pytest
from forcing import force_route, skip_compilation
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from meshes import (
    ALPHA,
    ARGUMENTS,
    AUTO,
    BY_BATCH,
    EXPLICIT,
    GRADIENTS,
    RESULT,
    XY,
    A,
    B,
    C,
    assert_shards,
    assert_values,
    collectives,
    compile_by_batch,
    gradient,
    manual,
    mesh_of,
    native_shapes,
    place,
    product,
)
from numpy.testing import assert_allclose
from oracle import assert_gemm, operands, random

import jax_sbgemm as sb
from jax_sbgemm._compat import spmd
from jax_sbgemm._extension import NativeError
from jax_sbgemm._ir.device import KNOWN_GPUS, Device
from jax_sbgemm._kernels import compiler
from jax_sbgemm._primitive.sharding import per_shard
from jax_sbgemm._routes import machine
from jax_sbgemm._routes.route import NATIVE_ROUTES

emulated = pytest.mark.no_gpu
kinds = pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=["auto", "explicit"])
native_routes = pytest.mark.parametrize("route", NATIVE_ROUTES, indirect=True)


@pytest.fixture
def posing_as_gpu(native, monkeypatch, fresh_caches):
    """Lets `auto` take the emulated routes."""
    monkeypatch.setattr(machine, "_lost", defaultdict(dict))
    monkeypatch.setattr(machine, "_warned", set())
    monkeypatch.setattr(
        machine,
        "describe",
        lambda _: Device("cuda", KNOWN_GPUS["sm_90"], (*machine._lost["cuda"].items(),)),
    )


def run(f, mesh, values, specs):
    """The result, the shapes of its native calls, and its collectives."""
    arguments = place(mesh, values, specs)
    with jax.set_mesh(mesh):
        compiled = jax.jit(f).lower(*arguments).compile()
    return compiled(*arguments), native_shapes(compiled.as_text()), collectives(compiled.as_text())


def typed(mesh, shape, spec, dtype="int32"):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))


WAYS = {
    "automatic": (AUTO, lambda f: f),
    "explicit": (EXPLICIT, lambda f: f),
    "vmap": (EXPLICIT, lambda f: jax.vmap(f, (0, None, 0, 0, None))),
    "shard_map": (AUTO, lambda f: manual(f, "x", "y")),
}


@emulated
@pytest.mark.parametrize(
    ("route", "way"),
    [*(("cublas", way) for way in WAYS), ("kernel", "automatic"), ("kernel", "explicit")],
    indirect=["route"],
)
def test_a_batch_stays_split_and_a_replicated_operand_costs_one_all_reduce(route, way):
    kind, transform = WAYS[way]
    mesh = mesh_of(kind)
    arguments = place(mesh, ARGUMENTS, BY_BATCH)
    with jax.set_mesh(mesh):
        assert_values(*compile_by_batch(transform(product(route)), arguments), arguments)


@emulated
@pytest.mark.parametrize(
    ("axis_types", "names", "transform"),
    [
        ((EXPLICIT, AUTO), "xy", lambda f: f),
        ((AUTO, AUTO), "xy", lambda f: manual(f, "x")),
        ((EXPLICIT, EXPLICIT), "yx", lambda f: manual(f, "y")),
    ],
    ids=["explicit and automatic", "manual and automatic", "manual and explicit"],
)
def test_axes_of_two_kinds_send_what_xla_sends(native, axis_types, names, transform):
    split = P(tuple(names))
    given = mesh_of(*axis_types), ARGUMENTS, (split, P(), split, split, P())
    gradients, shapes, sent = run(gradient(transform(product("cublas"))), *given)
    for array, expected in zip(gradients, GRADIENTS, strict=True):
        assert_shards(array, expected)
    assert (2, 4, 4) in shapes
    assert sent == run(gradient(transform(product("xla"))), *given)[2]


@emulated
@native_routes
def test_pmap(route):
    a, c, alpha = (each.reshape(4, 2, *each.shape[1:]) for each in (A, C, ALPHA))
    f = jax.pmap(product(route), in_axes=(0, None, 0, 0, None))
    text = f.lower(a, B, c, alpha, ARGUMENTS[-1]).compile().as_text()
    assert (native_shapes(text), collectives(text)) == ([(2, 4, 6)], [])
    assert_allclose(f(a, B, c, alpha, ARGUMENTS[-1]), RESULT.reshape(c.shape))
    by_a, by_b, _, _ = gradient(f)(a, B, c, alpha, ARGUMENTS[-1])
    assert_allclose(by_a, GRADIENTS[0].reshape(a.shape))
    assert_allclose(by_b, GRADIENTS[1])


@pytest.mark.parametrize("route", ["auto", pytest.param("cublas", marks=emulated)], indirect=True)
@kinds
@pytest.mark.parametrize(
    ("a", "b"),
    [(XY, P()), (P(None, "x"), P(None, "y")), (P("x", None, "y"), P("y")), (XY, P("x"))],
    ids=["batch", "rows and columns", "batch and k", "clashing"],
)
def test_any_axis_may_be_split(route, kind, a, b):
    def both(*arguments):
        return product(route)(*arguments), gradient(product(route))(*arguments)

    (d, gradients), _, _ = run(both, mesh_of(kind), ARGUMENTS, (a, b, P(), P(), P()))
    for array, expected in zip((d, *gradients), (RESULT, *GRADIENTS), strict=True):
        assert_shards(array, expected)


@emulated
@kinds
def test_two_batch_axes_on_two_mesh_axes_with_c_overwritten(native, kind):
    a, b = operands("complex128", 3, 5, 4, "CT", a_batch=(4, 1), b_batch=(6,))
    c, specs = random((4, 6, 3, 5), "complex128", 2), (P("x"), P("y"), P("x", "y"))

    def f(a, b, c):
        return sb.gemm(a, b, c, alpha=2j, beta=3, transpose="CT", route="cublas")

    d, shapes, sent = run(f, mesh_of(kind), (a, b, c), specs)
    assert_gemm(d, a, b, c, 2j, 3, "CT")
    assert (shapes, sent, d.addressable_shards[0].data.shape) == ([(2, 3, 3, 5)], [], (2, 3, 3, 5))


@emulated
@native_routes
@kinds
def test_geam_and_the_gradient_of_its_replicated_operand(route, kind):
    def f(c, b, alpha):
        return sb.geam(c, b, alpha=alpha, beta=3, transpose="TN", route=route)

    given = mesh_of(kind), (C, B.T.copy(), ALPHA), (XY, P(), XY)
    d, shapes, sent = run(f, *given)
    assert_shards(d, ALPHA[:, None, None] * C.mT + 3 * B.T)
    assert (shapes, sent, d.addressable_shards[0].data.shape) == ([(2, 6, 4)], [], (2, 6, 4))

    def pull_back(c, b, alpha):
        return jax.vjp(lambda c, b: f(c, b, alpha), c, b)[1](c.mT)

    (by_c, by_b), _, sent = run(pull_back, *given)
    assert_shards(by_c, ALPHA[:, None, None] * C)
    assert_shards(by_b, 3 * C.mT.sum(0))
    assert sent == ["all-reduce"]


@emulated
@native_routes
def test_pages_are_split_along_their_last_axis(route):
    pages = np.moveaxis(A, 0, -1)
    d, shapes, sent = run(
        lambda a, b: sb.strided_matrix_multiply(a, b, route=route),
        mesh_of(AUTO),
        (pages, B),
        (P(None, None, ("x", "y")), P()),
    )
    assert_shards(d, np.moveaxis(A @ B, 0, -1))
    assert (len(shapes), sent, d.addressable_shards[0].data.shape) == (1, [], (4, 6, 2))


@emulated
def test_a_long_batch_sum_is_split_again_within_each_device(native):
    a, b = operands("int32", 2, 2, 2, a_batch=(40_000,), b_batch=(40_000,))
    d, shapes, sent = run(
        lambda a, b: sb.einsum("xmk,xkn->mn", a, b, route="kernel"), mesh_of(AUTO), (a, b), (XY, XY)
    )
    np.testing.assert_array_equal(d, (a @ b).sum(0, dtype="int32"))
    assert ([len(shape) for shape in shapes], sent) == ([3, 2], ["all-reduce"])


@emulated
def test_a_sum_over_devices_rounds_once_and_adds_c_once(native):
    # The parts overflow float16, and cancel.
    a, b = np.float16([[300, -300, 1, 2]]), np.float16([[300], [300], [1], [1]])
    d, _, sent = run(
        lambda a, b, c: sb.gemm(a, b, c, alpha=2, route="cublas"),
        mesh_of(AUTO),
        (a, b, np.float16([[10]])),
        (P(None, ("x", "y")), XY, P()),
    )
    assert (d.dtype, d.item(), sent) == (np.float16, 16, ["all-reduce"])


@emulated
def test_a_zero_alpha_hides_nan_on_a_device_with_one_matrix(native):
    a, alpha = A[:4].copy(), np.array([2.0, 0, 3, 4])
    a[1] = np.nan
    by_b, _, sent = run(
        jax.grad(lambda b, a, alpha: sb.gemm(a, b, alpha=alpha, route="cublas").sum()),
        mesh_of(AUTO),
        (B, a, alpha),
        (P(), XY, XY),
    )
    assert_allclose(by_b, np.einsum("x,xmk,n->kn", alpha, A[:4], np.ones(6)))
    assert sent == ["all-reduce"]


@emulated
@pytest.mark.parametrize("batch", [0, 3, 7])
def test_a_batch_that_does_not_divide(native, batch):
    def f(a, b):
        a = jax.lax.with_sharding_constraint(a[:batch], XY)
        d, pull_back = jax.vjp(lambda b: sb.gemm(a, b, route="cublas"), b)
        return d, *pull_back(d + 1)

    (d, by_b), _, _ = run(f, mesh_of(AUTO), (A + 1, B), (P(), P()))
    a = A[:batch] + 1
    assert_allclose(d, a @ B)
    assert_allclose(by_b, (a.mT @ (a @ B + 1)).sum(0))


@st.composite
def split_labels(draw, labels):
    """Some of the labels in any order, and each mesh axis on any of those or on none."""
    own = "".join(draw(st.lists(st.sampled_from(labels), unique=True, min_size=1, max_size=4)))
    places = {name: draw(st.sampled_from([*own, None])) for name in draw(st.permutations("xy"))}
    return own, P(*(tuple(name for name in places if places[name] == each) for each in own))


@emulated
@settings(max_examples=15)
@given(st.data())
def test_any_contraction_under_any_shardings(native, data):
    (left, left_spec), (right, right_spec) = (data.draw(split_labels("abcde")) for _ in range(2))
    out, out_spec = data.draw(split_labels(sorted({*left, *right})))
    a, b = random((4,) * len(left), "float64"), random((4,) * len(right), "float64", 1)

    def f(a, b):
        d = sb.einsum(f"{left},{right}->{out}", a, b, route="cublas")
        return jax.lax.with_sharding_constraint(d, out_spec)

    d, _, _ = run(f, mesh_of(AUTO), (a, b), (left_spec, right_spec))
    assert_shards(d, np.einsum(f"{left},{right}->{out}", a, b))


@emulated
@kinds
def test_an_accelerated_function_and_its_gradient(native, monkeypatch, kind):
    force_route(monkeypatch, "cublas")
    f = jax.grad(sb.accelerate(lambda a, b: jnp.sin(a @ b).sum()), (0, 1))
    (by_a, by_b), shapes, sent = run(f, mesh_of(kind), (A, B), (XY, P()))
    assert_shards(by_a, np.cos(A @ B) @ B.T)
    assert_shards(by_b, (A.mT @ np.cos(A @ B)).sum(0))
    assert (len(shapes), sent) == (3, ["all-reduce"])


@emulated
@kinds
def test_a_tensor_parallel_model_is_left_as_it_was(posing_as_gpu, kind):
    def model(x, up, down):
        return jnp.matmul(x @ up, down, out_sharding=P("x") if kind == EXPLICIT else None)

    def compiled(f, up, down):
        types = [((4096, 16, 32), P("x")), ((32, 128), up), ((128, 32), down)]
        text = jax.jit(f).lower(*(typed(mesh, *each) for each in types)).compile().as_text()
        return len(native_shapes(text)), collectives(text)

    mesh = mesh_of(kind)
    with jax.set_mesh(mesh):
        for f in (model, sb.accelerate(model)):
            assert compiled(f, P(None, "y"), P("y")) == (0, ["all-reduce"])


MANY = 100_000


@pytest.mark.parametrize(
    ("kind", "a", "b", "why_not"),
    [
        (AUTO, ((MANY, 64, 64), XY), ((MANY, 64, 64), XY), None),
        (AUTO, ((MANY, 16, 16), XY), ((16, 16), P()), None),
        (AUTO, ((MANY, 65, 16), XY), ((16, 16), P()), "a side over 64"),
        (AUTO, ((MANY, 16, 65), XY), ((MANY, 65, 16), XY), "a side over 64"),
        (AUTO, ((MANY, 16, 16), XY), ((16, 65), P()), "a side over 64"),
        (EXPLICIT, ((MANY, 128, 128), XY), ((MANY, 128, 128), XY), None),
        (EXPLICIT, ((8, 512, 512), XY), ((512, 512), P()), None),
        (EXPLICIT, ((MANY, 16, 16), P(None, "x")), ((16, 16), P()), "themselves are split"),
        (EXPLICIT, ((MANY, 16, 16), P("x")), ((16, 16), P(None, "y")), "themselves are split"),
        (EXPLICIT, ((MANY, 16, 16), P(None, None, "x")), ((16, 16), P("x")), "themselves are"),
        (EXPLICIT, ((MANY, 16, 16), P("x")), ((MANY, 16, 16), P("y")), "in different ways"),
    ],
)
def test_what_auto_takes(kind, a, b, why_not):
    mesh = mesh_of(kind)
    with jax.set_mesh(mesh):
        (plan,) = sb.explain(sb.gemm, "sm_90")(typed(mesh, *a), typed(mesh, *b))
    if why_not:
        assert plan.route in ("xla", "fused")
        assert why_not in plan._others
    else:
        assert plan.route == "kernel"


@pytest.mark.parametrize(
    ("kind", "side", "spec", "takes_kernel"),
    [
        (AUTO, 64, XY, True),
        (AUTO, 128, XY, False),
        (EXPLICIT, 128, XY, True),
        (EXPLICIT, 128, P(None, "x"), False),
    ],
)
def test_what_auto_takes_for_geam(kind, side, spec, takes_kernel):
    a = typed(mesh_of(kind), (MANY, side, side), spec)
    with jax.set_mesh(mesh_of(kind)):
        (plan,) = sb.explain(lambda a: sb.geam(a, transpose="TN"), "sm_90")(a)
    assert (plan.route == "kernel") == takes_kernel


def test_auto_knows_the_batch_of_pages_and_of_a_gradient():
    mesh = mesh_of(AUTO)
    shared = typed(mesh, (16, 16), P(), "float64")
    for f, shape in ((sb.gemm, (MANY, 16, 16)), (sb.strided_matrix_multiply, (16, 16, MANY))):
        by_both = jax.grad(lambda a, b, f=f: jnp.sin(f(a, b)).sum(), (0, 1))
        plans = sb.explain(by_both, "sm_90")(typed(mesh, shape, P(), "float64"), shared)
        assert ["mesh axes" in plan._others for plan in plans] == [False] * 3


def test_shard_map_lifts_the_limit_on_size():
    mesh = mesh_of(AUTO)
    a = jax.ShapeDtypeStruct((1000, 128, 128), "int32")
    jitted = jax.jit(sb.gemm, in_shardings=NamedSharding(mesh, XY))
    mapped = jax.shard_map(sb.gemm, mesh=mesh, in_specs=XY, out_specs=XY)
    assert [sb.explain(f, "sm_90")(a, a)[0].route for f in (jitted, mapped)] == ["xla", "kernel"]


def test_an_ignored_c_still_shards_the_result():
    def steps(c):
        return jax.lax.scan(lambda c, _: (sb.gemm(A[0], B, c, beta=0), None), c, length=2)[0]

    expected = np.broadcast_to(A[0] @ B, C.shape)
    assert_allclose(run(steps, mesh_of(EXPLICIT), [C], [XY])[0], expected)
    mapped = jax.shard_map(steps, mesh=mesh_of(AUTO), in_specs=XY, out_specs=XY)
    assert_allclose(mapped(C), expected)


@emulated
def test_auto_goes_on_if_a_shard_does_not_compile(posing_as_gpu, monkeypatch):
    def fail(*_):
        raise NativeError("NVRTC broke")

    monkeypatch.setattr(compiler, "compiled", fail)
    a, b = operands("int32", 16, 16, 16, a_batch=(2000,), b_batch=(2000,))
    with pytest.warns(RuntimeWarning, match="NVRTC broke"):
        d, shapes, sent = run(sb.gemm, mesh_of(AUTO), (a, b), (XY, XY))
    assert_gemm(d, a, b)
    assert (shapes, sent) == ([], [])


@emulated
def test_a_jax_that_cannot_split_native_calls_costs_only_speed(posing_as_gpu, monkeypatch):
    def missing(*_):
        raise AttributeError("no partitioner")

    monkeypatch.setattr(spmd, "register_partitioner", missing)
    monkeypatch.setattr(per_shard, "_install", per_shard._install.__wrapped__)
    mesh = mesh_of(AUTO)
    (plan,) = sb.explain(sb.gemm)(*[typed(mesh, (MANY, 16, 16), XY)] * 2)
    assert plan.route in ("xla", "fused")
    assert_shards(run(product("cublas"), mesh, ARGUMENTS, BY_BATCH)[0], RESULT)


@pytest.mark.parametrize("route", ["auto", "xla"])
def test_a_split_bfloat16_sum_is_rounded_once(route):
    a, b = np.random.default_rng(0).integers(100, size=(2, 64, 64))
    halves = [each.astype(jnp.bfloat16) for each in (a, b)]
    arguments = place(mesh_of(AUTO), halves, (P(None, "x"), P("x")))
    d = jax.jit(lambda a, b: sb.gemm(a, b, route=route))(*arguments)
    np.testing.assert_array_equal(d, (a @ b).astype(np.float32).astype(jnp.bfloat16))


if hasattr(jax.config, "jax_partitioning"):  # From jax 0.12.

    @emulated
    @pytest.mark.parametrize("route", ["auto", "cublas"], indirect=True)
    def test_jax_partitioning(route):
        jax.config.update("jax_partitioning", True)
        try:
            d, _, sent = run(product(route), mesh_of(EXPLICIT), ARGUMENTS, BY_BATCH)
            gradients, _, _ = run(gradient(product(route)), mesh_of(EXPLICIT), ARGUMENTS, BY_BATCH)
        finally:
            jax.config.update("jax_partitioning", False)
        assert sent == []
        for array, expected in zip((d, *gradients), (RESULT, *GRADIENTS), strict=True):
            assert_shards(array, expected)


def start(*arguments, **environment):
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, on_several_hosts.__file__, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=os.environ | environment, text=True, **pipes)


def last_lines(*processes):
    try:
        outputs = [process.communicate(timeout=300) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(each.returncode for each in processes), "\n".join(error for _, error in outputs)
    return [output.splitlines()[-1] for output, _ in outputs]


@emulated
@pytest.mark.slow
def test_two_processes_agree_on_values_and_on_the_cache_key(emulator, tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    folders = [tmp_path_factory.mktemp("host") for _ in range(2)]
    first, second = last_lines(
        *(
            start("one_of_two_processes", address, number, folder, emulator.shared)
            for number, folder in enumerate(folders)
        )
    )
    assert first == second


@emulated
def test_the_programs_for_a_mock_topology(posing_as_gpu, monkeypatch):
    skip_compilation(monkeypatch)
    on_several_hosts.compile_for_four("cpu")


@pytest.mark.gpu
def test_one_gpu_compiles_for_four():
    # Autotuning would wait for the hosts that are not there.
    assert last_lines(start("mock_topology", XLA_FLAGS="--xla_gpu_autotune_level=0")) == ["done"]
