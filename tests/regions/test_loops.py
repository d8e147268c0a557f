"""Scans that run inside a kernel, and those that must not."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import region_forcing
from jax import lax
from region_forcing import assert_close, on_cpu, run

import jax_sbgemm as sb

pytestmark = pytest.mark.usefixtures("planned_for_gpu")
BATCH, STEPS = 70, 5


def random(*shapes):
    return [oracle.random(shape, "float64", seed) / 2 for seed, shape in enumerate(shapes)]


def kept_loops(f, *arguments):
    """How many loops XLA gets, once the results have been checked."""
    with region_forcing.forced():
        lowered = jax.jit(sb.accelerate(f)).lower(*arguments)
    assert_close(lowered.compile()(*arguments), on_cpu(f, *arguments))
    return lowered.as_text().count("stablehlo.while")


@pytest.mark.parametrize(("lanes", "reverse"), [(1, False), (4, True), (64, False)])
def test_stacks_of_every_kind(lanes, reverse):
    def f(x, own, stack, common, scales):
        def step(carry, slices):
            (x, older, count), (a, b, scale, nth) = carry, slices
            y = jnp.tanh(a @ x @ b) * scale + own / (1.0 + nth) + older
            return (y, x, count + nth), (y, y[0] > 0, b.T * count, a)

        start = x, jnp.zeros_like(x), jnp.int32(1)
        slices = stack, common, scales, jnp.arange(STEPS, dtype="int32")
        return lax.scan(step, start, slices, reverse=reverse)

    mapped = jax.vmap(f, (0, 0, 1, None, None))
    arguments = random((BATCH, 3, 3), (BATCH, 3, 3), (STEPS, BATCH, 3, 3), (STEPS, 3, 3), (STEPS,))
    with jax.numpy_dtype_promotion("standard"):
        results = run(mapped, *arguments, lanes=lanes, holds=["scan", "tanh"])
        assert_close(results, on_cpu(mapped, *arguments))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "checkpoint"])
def test_a_scan_and_its_gradient_are_a_kernel_each(wrap):
    def loss(x, stack):
        def step(x, a):
            x = jnp.linalg.solve(a @ a.mT + jnp.eye(2)[None], x)
            return x, x[:, 0]

        return (lax.scan(wrap(step), x, stack)[1] ** 2).sum()

    arguments = random((BATCH, 2, 2), (STEPS, BATCH, 2, 2))
    assert kept_loops(jax.value_and_grad(loss, (0, 1)), *arguments) == 0


@pytest.mark.parametrize("lanes", [1, 2])
def test_nested_loops_join_their_neighbours(lanes):
    def f(a, b):
        def outer(_, pair):
            x, y = pair
            return y, lax.fori_loop(0, 2, lambda i, z: jnp.sin(z @ x) + z[:, i, None], y - b @ a)

        return lax.fori_loop(0, 3, outer, (a @ b, a))[1] @ b

    arguments = random((BATCH, 2, 2), (BATCH, 2, 2))
    with region_forcing.forced(lanes) as regions:
        results = jax.jit(sb.accelerate(f))(*arguments)
    assert len(regions) == 1
    assert_close(results, on_cpu(f, *arguments))


def test_a_batch_that_lies_inside_or_that_a_stack_partly_lacks():
    def f(x, stack):
        def step(x, a):
            return (y := jnp.einsum("iqjb,bjk->iqkb", x, a)), y

        return lax.scan(step, x, stack)

    assert kept_loops(f, *random((2, 66, 2, 67), (3, 67, 2, 2))) == 0


@pytest.mark.parametrize(
    "step",
    [
        lambda x, a: (jnp.roll(x @ a, 1, 0), x),
        lambda x, a: (x @ a - x.mean(0, keepdims=True), x),
        lambda x, a: (x @ a, x.sum((0, 1))),
        lambda x, a: (x @ a + jnp.arange(float(BATCH))[:, None, None], x),
        lambda x, a: (lax.optimization_barrier(x @ a), x),
    ],
)
def test_a_step_that_mixes_problems_keeps_its_loop(step):
    arguments = random((BATCH, 2, 2), (STEPS, BATCH, 2, 2))
    assert kept_loops(lambda *xs: lax.scan(step, *xs), *arguments) == 1


def test_a_carry_that_trades_two_batch_axes_keeps_its_loop():
    def f(x):
        return lax.fori_loop(0, 3, lambda _, x: jnp.tanh(x @ x).swapaxes(0, 1), x)

    assert kept_loops(f, *random((66, 66, 2, 2))) == 1


def test_a_term_that_a_model_lacks_and_a_stack_that_is_not_read():
    def f(x, stack, weights, inputs):
        def step(x, slices):
            return x @ x + (weights @ inputs[slices[0]])[None, None], None

        return lax.scan(step, x, (jnp.arange(STEPS), stack))[0]

    assert kept_loops(f, *random((BATCH, 2, 2), (STEPS, 9000), (2, 0), (STEPS, 0))) == 0


@pytest.mark.parametrize("is_argument", [False, True])
@pytest.mark.parametrize(
    "derive", [lambda t: t, lambda t: t[1:] - t[0], lambda t: jnp.exp(-t), lambda t: t[None].T]
)
def test_a_constant_that_is_derived_from_a_stack(derive, is_argument):
    def f(x, times):
        times = times if is_argument else jnp.linspace(0.0, 1.0, STEPS)
        constant = derive(times)
        return lax.scan(lambda x, t: (x + (t * constant).sum() * (x @ x) / 9, None), x, times)[0]

    kept_loops(f, *random((BATCH, 2, 2), (STEPS,)))


def test_a_stack_of_unknown_size_that_is_not_read():
    unknown = jax.ShapeDtypeStruct((STEPS, *jax.export.symbolic_shape("n")), "float64")

    def f(x, stack):
        return lax.scan(lambda x, _: (x @ x, None), x, stack)[0]

    assert "1 scan" in str(sb.explain(sb.accelerate(f), "sm_90")(*random((BATCH, 2, 2)), unknown))


@pytest.mark.parametrize("shape", [(1, BATCH, 2, 2), (STEPS, 2, 2)])
def test_one_step_or_one_problem(shape):
    def f(stack):
        return lax.scan(lambda x, a: (jnp.linalg.solve(a, x),) * 2, stack[0].mT, stack)

    (stack,) = random(shape)
    assert_close(run(f, stack, holds=["scan"]), on_cpu(f, stack))


def test_a_bad_problem_stays_alone_through_every_step():
    def f(x):
        return lax.scan(lambda x, _: (x @ x, x), x, length=3)[1]

    (x,) = random((BATCH, 2, 2))
    x[-1, 0, 0] = np.nan
    result = run(f, x, lanes=2, holds=["scan"])
    assert np.isnan(result[-1, -1]).all()
    assert_close(result[:, :-1], on_cpu(f, x[:-1]))


def smoothed(x, stack):
    return lax.scan(lambda x, a: (jnp.tanh(a @ x),) * 2, x, stack)


def joined(f, *arguments, lanes=None):
    """The names of the primitives in the scan's region, once the results have been checked."""
    with region_forcing.forced(lanes) as regions:
        results = jax.jit(sb.accelerate(f))(*arguments)
    assert_close(results, on_cpu(f, *arguments))
    (names,) = (names for x in regions if "scan" in (names := region_forcing.held([x])))
    return names


@pytest.mark.parametrize("lanes", [1, 4, 64])
def test_a_scan_over_stacks_joins_what_comes_before_and_after_it(lanes):
    def f(x, stack):
        last, steps = smoothed(jnp.linalg.cholesky(x @ x.mT + jnp.eye(3)[None]), stack)
        return steps, jnp.cos(last @ x), (last * x).sum(0)

    names = joined(f, *random((BATCH, 3, 3), (STEPS, BATCH, 3, 3)), lanes=lanes)
    assert names >= {"cholesky", "cos", "reduce_sum"}


def test_its_stacks_are_written_where_a_branch_drops_its_carry():
    def f(x, stack):
        last, steps = smoothed(x, stack)
        return steps, jnp.where(x[:, :1, :1] > 100, last, x)

    assert "select_n" in joined(f, *random((BATCH, 2, 2), (STEPS, BATCH, 2, 2)))


@pytest.mark.parametrize(
    "f",
    [
        lambda x, stack: smoothed(x, jnp.cos(stack + (x @ x)[None])),
        lambda x, stack: (smoothed(x @ (y := jnp.cos(stack))[0], stack), y),
        lambda x, stack: (y := smoothed(x, stack))[0] @ jnp.cos(y[1])[0],
        lambda x, stack: (smoothed(x, stack)[0] @ (y := jnp.cos(stack))[-1], y),
    ],
    ids=["makes", "reads before", "reads the result", "reads after"],
)
def test_what_needs_a_whole_stack_stays_outside(f):
    assert "cos" not in joined(f, *random((BATCH, 2, 2), (STEPS, BATCH, 2, 2)))


def test_two_scans_over_stacks_are_a_kernel_each():
    def f(x, stack):
        return smoothed(*smoothed(x, stack)), smoothed(smoothed(x @ x, 2 * stack)[0], stack)

    assert kept_loops(f, *random((BATCH, 2, 2), (STEPS, BATCH, 2, 2))) == 0


def test_the_estimates_join_a_short_scan_to_its_neighbours():
    def f(x, stack):
        last, steps = smoothed(jnp.linalg.inv(x), stack)
        return jnp.linalg.slogdet(last)[1], steps

    types = (jax.ShapeDtypeStruct((*x, 100_000, 3, 3), "float32") for x in ((), (STEPS,)))
    text = str(sb.explain(sb.accelerate(f), "sm_90")(*types))
    assert text.count("Region ") == 1 and "2 lu" in text and "1 scan" in text
