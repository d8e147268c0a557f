"""Regions on four devices."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import region_forcing
from jax.sharding import PartitionSpec as P
from meshes import AUTO, EXPLICIT, XY, collectives, mesh_of, native_shapes, place

import jax_sbgemm as sb

pytestmark = [pytest.mark.no_gpu, pytest.mark.usefixtures("planned_for_gpu", "fresh_caches")]


def solved(a, w):
    x = jax.lax.linalg.triangular_solve(a, a * a, lower=True)
    return x, jnp.einsum("...ij,jk,...lk->...il", x, w, x)


def gradient(a, w):
    return jax.grad(lambda a, w: jnp.sin(solved(a, w)[1]).sum(), (0, 1))(a, w)


def manual(f, *names):
    return jax.shard_map(f, in_specs=(P(names), P()), out_specs=P(names), axis_names=set(names))


def compile_and_check(f, reference, mesh, batch, spec):
    a = oracle.random((*batch, 2, 2), "float64")
    arguments = a @ a.mT + np.eye(2), oracle.random((2, 2), "float64", 1)
    expected = region_forcing.on_cpu(reference, *arguments)
    with jax.set_mesh(mesh), region_forcing.forced() as regions:
        placed = place(mesh, arguments, (spec, P()))
        compiled = jax.jit(sb.accelerate(f)).lower(*placed).compile()
        lowered = len(regions)
        assert str(sb.explain(sb.accelerate(f), "sm_90")(*placed)).count("Region ") == lowered
    for result, wanted in zip(compiled(*placed), expected, strict=True):
        np.testing.assert_allclose(result, wanted, atol=1e-11, equal_nan=False)
    return lowered, compiled.as_text()


@pytest.mark.parametrize(
    ("kind", "names"), [(AUTO, ""), (EXPLICIT, ""), (AUTO, "xy"), (AUTO, "x")], ids=str
)
def test_a_sharded_batch_stays_sharded(kind, names):
    f = manual(solved, *names) if names else solved
    count, text = compile_and_check(f, solved, mesh_of(kind), [280], XY)
    assert (count, native_shapes(text), collectives(text)) == (1, [(70, 4)], [])


@pytest.mark.parametrize("spec", [XY, P("y", "x"), P(None, "x")], ids=str)
def test_a_shared_operands_gradient_costs_one_all_reduce(spec):
    count, text = compile_and_check(gradient, gradient, mesh_of(AUTO), [80, 66], spec)
    assert (count, collectives(text)) == (1, ["all-reduce"])
    assert native_shapes(text) == [(80 * 66 // (2 if spec[0] is None else 4), 4)]


def test_what_needs_another_devices_rows_stays_xlas():
    def f(a, w):
        at = (a[:, 0, 0] * 99).astype(int) % len(a)
        b = solved(jnp.roll(a, 3, 0) + a[at], w)[1]
        return a.at[at].add(b), jnp.concatenate([b @ a, a])

    count, _ = compile_and_check(f, f, mesh_of(AUTO), [280], XY)
    assert count == 1


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=str)
def test_a_loop_runs_on_each_shard(kind):
    def f(a, w):
        def step(carry, _):
            x, power = carry
            return (jnp.einsum("bij,bjk,kl->bil", x, a, power), power @ w), (x, power)

        return jax.tree.leaves(jax.lax.scan(step, (a, w), length=3))

    count, text = compile_and_check(f, f, mesh_of(kind), [280], XY)
    assert (count, collectives(text), " while(" in text) == (1, [], False)


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=str)
def test_a_loop_joins_its_neighbours_on_each_shard(kind):
    def f(a, w):
        def step(x, _):
            return jnp.tanh(x @ a), x

        last, every = jax.lax.scan(step, solved(a, w)[1], length=3)
        return last @ a, every

    count, text = compile_and_check(f, f, mesh_of(kind), [280], XY)
    assert (count, collectives(text), " while(" in text) == (1, [], False)


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=str)
def test_decompositions_run_on_each_shard(kind):
    def f(a, w):
        u, _, vt = jnp.linalg.svd(a * a)
        return u @ vt, jnp.linalg.eigvalsh(a), *jnp.linalg.qr(a), jnp.linalg.svdvals(w)

    _, text = compile_and_check(f, f, mesh_of(kind), [280], XY)
    assert not collectives(text) and "lapack" not in text


def test_a_flattened_batch_gives_the_right_values():
    def f(a, w):
        return [jnp.sin(each.ravel()) for each in solved(a, w)]

    compile_and_check(f, f, mesh_of(AUTO), [280], XY)


def test_split_matrices_give_the_right_values():
    count, _ = compile_and_check(solved, solved, mesh_of(AUTO), [280], P("x", "y"))
    assert count == 1


def iterated(a, w):
    def one(a):
        def step(carry):
            return carry[0] + 1, jnp.tanh(carry[1] @ w) / 4

        start = jnp.zeros_like(a[0, 0], "int32"), a
        return jax.lax.while_loop(lambda carry: abs(carry[1]).sum() > 0.01, step, start)

    return jax.vmap(one)(a)


def integrated(a, w):
    def one(a):
        term, control = (
            diffrax.ODETerm(lambda t, y, _: w @ y - a @ y),
            diffrax.PIDController(1e-3, 1e-6),
        )
        options = {"stepsize_controller": control, "throw": False}
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return diffrax.diffeqsolve(term, diffrax.Heun(), 0, 1, 0.1, a[0], **options).ys

    return [jax.vmap(one)(a)]


@pytest.mark.parametrize(("kind", "names"), [(AUTO, ""), (EXPLICIT, ""), (AUTO, "xy")], ids=str)
def test_each_device_runs_its_own_loops(kind, names):
    f = manual(iterated, *names) if names else iterated
    count, text = compile_and_check(f, iterated, mesh_of(kind), [280], XY)
    assert (count, collectives(text), " while(" in text) == (1, [], False)


def test_a_sharded_solver_needs_no_collective_for_its_test():
    _, text = compile_and_check(integrated, integrated, mesh_of(AUTO), [280], XY)
    assert (collectives(text), " while(" in text) == ([], False)
