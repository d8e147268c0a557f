"""Rewrites of scans: each keeps the values, and is kept only where it gives faster regions."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import region_forcing
from jax import lax
from jax.extend import core
from jax.sharding import PartitionSpec as P
from meshes import AUTO, EXPLICIT, XY, collectives, mesh_of, place
from region_forcing import assert_close, on_cpu

import jax_sbgemm as sb
from jax_sbgemm._compat import jaxprs
from jax_sbgemm._kernels.calibration import H100
from jax_sbgemm._regions.form import finding, opening
from jax_sbgemm._regions.scans import unstacking
from jax_sbgemm._regions.scans.fusing import fuse_scans
from jax_sbgemm._regions.scans.layouts import pack_stacks
from jax_sbgemm._regions.scans.recomputing import recompute_stacks
from jax_sbgemm._regions.scans.rewrites import Stage, remove_obstacles, unroll_short_scans
from jax_sbgemm._regions.scans.sinking import sink_producers
from jax_sbgemm._rewrite.pipeline import plan_for

BATCH, STEPS = 70, 5
X, STACK, SHARED = (BATCH, 2, 2), (BATCH, STEPS, 2, 2), (2, 2)


def random(*shapes):
    return [oracle.random(shape, "float64", seed) / 2 for seed, shape in enumerate(shapes)]


def rewritten(rewrites, f, *shapes):
    """Returns the new jaxpr, once its types and values are checked, or None if nothing changed."""
    arguments = random(*shapes)
    closed = jaxprs.traced(sb.accelerate(f), *arguments)
    new = flat = opening.simplified(closed.jaxpr)
    for rewrite in rewrites:
        new = rewrite(new)
    if new is flat:
        return None
    core.check_jaxpr(new)
    results = on_cpu(core.jaxpr_as_fun(core.ClosedJaxpr(new, closed.consts)), *arguments)
    assert_close(results, on_cpu(f, *arguments))
    return new


def scans(jaxpr):
    return [each for each in jaxprs.all_equations(jaxpr) if each.primitive is lax.scan_p]


def stacks(atoms):
    return [each.aval.shape for each in atoms if each.aval.shape[:1] == (STEPS,)]


def names(jaxpr):
    return {each.primitive.name for each in jaxpr.eqns}


def smoothed(x, stack, reverse=False):
    return lax.scan(lambda x, a: (jnp.tanh(a @ x), x), x, stack, reverse=reverse)


def nested(length, reverse):
    def f(x, stack):
        def step(x, a):
            powers = jnp.arange(1, length + 1, dtype=a.dtype)[:, None, None] * a[None]
            last, every = smoothed(x, powers / length, reverse)
            return last + every[0] - every[-1] / 2, last

        return lax.scan(step, x, stack)

    return jax.vmap(f)


def fitted(x, stack, w):
    def loss(w):
        def step(x, a):
            return jnp.sin(w @ x @ w.T + a - w.T), None

        return (jax.vmap(lambda x, stack: lax.scan(step, x, stack)[0])(x, stack) ** 2).sum()

    return jax.value_and_grad(loss)(w)


@jax.vmap
def linearized(x, stack):
    def move(y):
        return jnp.concatenate([jnp.sin(y[1:]) * x[0, 0], y[:1] * y[1:]])

    jacobians = jax.vmap(jax.jacfwd(move))(stack[:, 0])
    return smoothed(x, jacobians + jnp.arange(float(STEPS))[:, None, None], reverse=True)


@jax.vmap
def chained(x, stack):
    last, every = smoothed(x, stack)
    between = jnp.cos(last), jnp.cos(x)
    _, filtered = lax.scan(lambda y, at: (at[0] @ y + at[1], y), between[1], (every, stack))
    return between[0], filtered


@pytest.mark.parametrize(("length", "left"), [(1, 1), (3, 1), (20, 2)])
@pytest.mark.parametrize("reverse", [False, True])
def test_an_inner_scan_loses_its_stacks(length, left, reverse):
    assert len(scans(rewritten([remove_obstacles], nested(length, reverse), X, STACK))) == left


def test_large_inner_stacks_stay():
    assert not rewritten([remove_obstacles], nested(200, False), X, STACK)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_short_scan_is_unrolled(reverse):
    f = jax.vmap(lambda x, stack: smoothed(x, stack, reverse))
    assert not scans(rewritten([unroll_short_scans], f, X, STACK))


def test_a_loop_over_a_range_has_no_stacks_to_lose():
    def f(x):
        return lax.scan(lambda x, nth: (x @ x + nth, None), x, jnp.arange(3.0))[0]

    assert not rewritten([unstacking.without_stacks], f, X)


def accumulated(add):
    def f(x, stack, w):
        def step(carry, a):
            return (jnp.tanh(a @ carry[0]), add(carry[1], carry[0], a)), None

        return lax.scan(step, (x, w), stack)[0]

    return f


@pytest.mark.parametrize("batch", [(BATCH,), (66, 67)])
@pytest.mark.parametrize(
    "add",
    [
        lambda w, x, a: (
            w
            + jnp.einsum("...ij,...kj->...ik", x, a).sum(range(x.ndim - 2)).T
            + lax.pad(x.sum(range(x.ndim - 2))[1:], 0.0, [(0, 1, 0), (0, 0, 0)])
        ),
        lambda w, x, a: (
            jnp.tensordot(x, a, [[*range(x.ndim - 1)]] * 2) + w + -a.mT.sum(range(a.ndim - 2))
        ),
    ],
)
def test_sums_over_the_batch_leave_the_loop(add, batch):
    new = rewritten([remove_obstacles], accumulated(add), (*batch, 2, 2), (3, *batch, 2, 2), SHARED)
    assert all(each.aval.size == 4 * math.prod(batch) for each in scans(new)[0].outvars)


@pytest.mark.parametrize(
    "add",
    [
        lambda w, x, a: w / 2 + x.sum(0),
        lambda w, x, a: x.sum(0) - w,
        lambda w, x, a: w + w + x.sum(0),
        lambda w, x, a: w + x.sum(0) + 1,
        lambda w, x, a: w + x.sum(0) ** 2,
        lambda w, x, a: w + x.max(0),
        lambda w, x, a: w + (x * w[None]).sum(0),
    ],
)
def test_a_carry_that_does_more_than_accumulate_stays(add):
    assert not rewritten([remove_obstacles], accumulated(add), X, (3, *X), SHARED)


def test_a_gradient_stacks_only_the_carry():
    forward, backward = scans(
        rewritten([remove_obstacles, recompute_stacks], fitted, X, STACK, SHARED)
    )
    assert (len(stacks(forward.outvars)), len(stacks(backward.invars))) == (1, 2)


def test_a_stack_that_is_also_a_result_is_still_written():
    def f(x, stack):
        def step(x, a):
            return (y := jnp.linalg.solve(a + jnp.eye(2)[None], x)), jnp.exp(y / 9)

        every, pull_back = jax.vjp(lambda *xs: lax.scan(step, *xs, reverse=True)[1], x, stack)
        return every, pull_back(every)

    forward, _ = scans(rewritten([recompute_stacks], f, X, (STEPS, *X)))
    assert len(stacks(forward.outvars)) == 2


def test_a_stack_that_the_later_scan_also_takes_whole_is_still_written():
    def f(x):
        _, (a, b, c) = lax.scan(lambda x, _: (x @ x, (x + 1, x + 2, x + 3)), x, length=STEPS)
        return lax.scan(lambda y, at: (y @ sum(at) / 9 + a[0], None), x, (a, b, c))[0]

    forward, _ = scans(rewritten([recompute_stacks], f, X))
    assert len(stacks(forward.outvars)) == 2


def test_a_stack_between_two_scans_has_the_batch_first():
    forward, backward = scans(rewritten([remove_obstacles, pack_stacks], fitted, X, STACK, SHARED))
    for atoms in forward.outvars, backward.invars:
        assert {each for each in stacks(atoms) if BATCH in each} == {(STEPS, *X)}


def test_a_packed_stack_may_also_be_read_whole():
    def f(x):
        _, every = lax.scan(lambda x, _: (x @ x, x.transpose(1, 2, 0)), x, length=STEPS)
        return lax.scan(lambda y, a: (y * a + every[1], y), x.transpose(1, 2, 0), every)

    assert stacks(scans(rewritten([pack_stacks], f, X))[0].outvars) == [(STEPS, *X)]


def test_a_jacobian_moves_into_the_scan():
    assert not names(rewritten([sink_producers], linearized, X, STACK)) & {"sin", "cos", "mul"}


def test_a_broadcast_is_not_passed():
    f = jax.vmap(lambda x: smoothed(x, jnp.broadcast_to(x, STACK[1:])))
    assert not stacks(scans(rewritten([sink_producers], f, X))[0].invars)


@pytest.mark.parametrize(
    "mix",
    [
        lambda s: s[::-1],
        lambda s: s.cumsum(0),
        lambda s: s - s.mean(0, keepdims=True),
        lambda s: jnp.roll(s, 1, 0),
        lambda s: (s[:, None] * s[None]).sum(0),
        lambda s: s.reshape(2, STEPS, 2).swapaxes(0, 1),
        lambda s: s[jnp.array([1, 0, 4, 4, 2])],
        lambda s: lax.dynamic_slice(s, (1, 1, 0), (STEPS, 1, 2)) * s,
        lambda s: s[:, jnp.array([1, 0])].at[:, 0].add(s[:, 1]),
    ],
)
def test_what_mixes_steps_keeps_its_values(mix):
    f = jax.vmap(lambda x, stack: smoothed(x, jnp.cos(mix(jnp.sin(stack)))))
    assert "cos" not in names(rewritten([sink_producers], f, X, STACK))


def test_what_is_needed_outside_is_not_computed_twice():
    f = jax.vmap(lambda x, stack: (smoothed(x, y := jnp.cos(stack)), y))
    assert not rewritten([sink_producers], f, X, STACK)


def test_two_scans_become_one_that_reads_a_stack_once():
    (scan,) = scans(rewritten([fuse_scans], chained, X, STACK))
    assert (len(stacks(scan.invars)), len(stacks(scan.outvars))) == (1, 1)


@pytest.mark.parametrize(
    "second",
    [
        lambda x, last, every: smoothed(x, every, reverse=True),
        lambda x, last, every: smoothed(2 * last, every),
        lambda x, last, every: lax.scan(lambda y, a: (a @ y + every[-1], y), x, every),
        lambda x, last, every: lax.scan(lambda y, a: (a[0] @ y + a[1], y), x, (every, every[::-1])),
    ],
)
def test_a_scan_that_needs_later_steps_is_not_fused(second):
    def f(x, stack):
        return second(x, *smoothed(x, stack))

    assert not rewritten([fuse_scans], f, X, (STEPS, *X))


def keep(monkeypatch, *rewrites):
    """Has them kept whatever the estimates of time say."""
    monkeypatch.setattr(finding, "STAGES", [Stage([each]) for each in rewrites])
    monkeypatch.setattr(finding, "_LEAST_SAVING", -math.inf)
    monkeypatch.setattr(finding, "_UNCERTAINTY", -1e9)


@pytest.mark.usefixtures("planned_for_gpu", "fresh_caches")
@pytest.mark.parametrize(
    ("rewrites", "f", "shapes", "lanes", "count"),
    [
        ([remove_obstacles], nested(20, True), [X, STACK], 2, 1),
        ([remove_obstacles, recompute_stacks], fitted, [X, STACK, SHARED], 1, 2),
        ([sink_producers], linearized, [X, STACK], 4, 1),
    ],
)
def test_in_kernels(monkeypatch, rewrites, f, shapes, lanes, count):
    keep(monkeypatch, *rewrites)
    arguments = random(*shapes)
    with region_forcing.forced(lanes) as regions:
        lowered = jax.jit(sb.accelerate(f)).lower(*arguments)
    assert sum("scan" in region_forcing.held([each]) for each in regions) == count
    assert "stablehlo.while" not in lowered.as_text()
    assert "stablehlo.cosine" not in lowered.as_text()
    assert_close(lowered.compile()(*arguments), on_cpu(f, *arguments))


@pytest.mark.no_gpu
@pytest.mark.usefixtures("planned_for_gpu", "fresh_caches")
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=str)
def test_a_sharded_gradient_costs_one_all_reduce(monkeypatch, kind):
    def f(x, stack, w):
        def loss(w):
            def step(x, a):
                return jnp.sin(x @ a + w[None]), None

            return lax.scan(step, x, jnp.cos(stack).swapaxes(0, 1))[0].sum()

        return jax.grad(loss)(w)

    keep(monkeypatch, remove_obstacles, recompute_stacks, sink_producers)
    arguments = random((280, 2, 2), (280, STEPS, 2, 2), SHARED)
    expected = on_cpu(f, *arguments)
    with jax.set_mesh(mesh := mesh_of(kind)), region_forcing.forced():
        placed = place(mesh, arguments, (XY, XY, P()))
        compiled = jax.jit(sb.accelerate(f)).lower(*placed).compile()
    assert (collectives(text := compiled.as_text()), " while(" in text) == (["all-reduce"], False)
    assert_close(compiled(*placed), expected)


@pytest.mark.usefixtures("planned_for_gpu")
@pytest.mark.parametrize(("dtype", "side", "lanes"), [("float64", 2, 1), ("float32", 3, 4)])
def test_transposed_stacks_are_read_and_written_in_place(dtype, side, lanes):
    arguments = [x.astype(dtype) for x in random((3, 67, side, side), (3, STEPS, 67, side, side))]
    f = jax.vmap(jax.vmap(lambda x, stack: smoothed(x, stack, reverse=True), (0, 1)))
    with region_forcing.forced(lanes):
        lowered = jax.jit(sb.accelerate(f)).lower(*arguments)
    assert not re.search("stablehlo.(transpose|while)", lowered.as_text())
    assert_close(lowered.compile()(*arguments), on_cpu(f, *arguments), 100 * np.finfo(dtype).eps)


def planned(f, *shapes):
    types = (jax.ShapeDtypeStruct(each, "float32") for each in shapes)
    return plan_for(H100, jaxprs.live_jaxpr(jaxprs.traced(sb.accelerate(f), *types)))


def test_the_estimates_take_a_shared_parameters_gradient():
    decisions = planned(fitted, (50_000, 3, 3), (50_000, 40, 3, 3), (3, 3))
    assert not scans(decisions.jaxpr)
    moved = sum(x.plan.region.moved_bytes(x.problems) for x in decisions.regions.values())
    assert moved < 4.5 * 50_000 * 40 * 36


def test_xla_gets_a_scan_as_it_was_written_if_no_region_takes_it(monkeypatch):
    keep(monkeypatch, remove_obstacles)
    monkeypatch.setattr(finding, "choose", lambda *_: None)
    assert len(scans(planned(nested(1, False), (50_000, 2, 2), (50_000, 40, 2, 2)).jaxpr)) == 2


def test_accumulators_that_would_take_more_memory_are_refused(monkeypatch):
    def f(x, w):
        def step(carry, _):
            return (jnp.tanh(carry[0]), carry[1] + carry[0].T @ carry[0]), None

        return jnp.cos(lax.scan(step, (x, w), length=40)[0][1])

    keep(monkeypatch, remove_obstacles)
    decisions = planned(f, (50_000, 8), (8, 8))
    assert all(x.aval.size <= 50_000 * 8 for each in decisions.jaxpr.eqns for x in each.outvars)
