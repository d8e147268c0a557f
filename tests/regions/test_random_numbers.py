"""`jax.random` with threefry keys runs in regions, and gives stock's bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from evaluating import evaluated
from hard_values import assert_identical
from jax import lax, random
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from region_forcing import assert_close, forced, held, run

import jax_sbgemm as sb
from jax_sbgemm._compat import jaxprs
from jax_sbgemm._ir.device import KNOWN_GPUS
from jax_sbgemm._regions import ops
from jax_sbgemm._regions.form import opening
from jax_sbgemm._rewrite.pipeline import plan_for

BATCH = 72
SEEDS = np.random.default_rng(0).integers(-(2**63), 2**63, BATCH)
MATRICES = np.random.default_rng(1).normal(size=(BATCH, 2, 2)) / 2


@pytest.fixture(params=[True, False], ids=["partitionable", "original"])
def partitionable(request):
    with jax.threefry_partitionable(request.param):
        yield request.param


def untaken(jaxpr):
    """The primitives that regions do not take, apart from the loops and branches around them."""
    names = set()
    for each in opening.simplified_for_kernel(jaxpr).eqns:
        bodies = [*jaxprs.inner_jaxprs(each)]
        names.update(*map(untaken, bodies))
        if not bodies and not ops.operation_of(each):
            names.add(each.primitive.name)
    return names


def draws(seed):
    key, raw = random.key(seed), random.PRNGKey(seed.astype("int32"))
    keys = random.split(random.fold_in(random.clone(key), seed), (1, 3))
    bits = [random.bits(keys[0, 1], (3,), f"uint{width}") for width in (8, 16, 32, 64)]
    return random.key_data(keys), bits, random.split(raw), random.bits(raw, (), "uint32")


@pytest.mark.usefixtures("planned_for_gpu")
def test_the_bits_are_stocks(partitionable):
    f = jax.vmap(draws)
    assert not untaken(jax.make_jaxpr(sb.accelerate(f))(SEEDS).jaxpr)
    results = run(f, SEEDS, lanes=1 + partitionable, any_start=True, holds=["threefry2x32"])
    assert_identical(results, jax.device_get(jax.jit(f)(SEEDS)))


def moves(data, at):
    keys = random.wrap_key_data(data)
    first, second = jnp.unstack(keys)
    moved = [
        keys.T.reshape(-1)[1::2],
        jnp.broadcast_to(first, (2, 3))[::-1, ::-1],
        jnp.tile(jnp.stack([second, first], 1), (1, 2)),
        jnp.concatenate(jnp.split(first, [1])[::-1]),
        jnp.where(data[0, :, 0] > data[1, :, 0], first, second),
        lax.select_n(at % 3, first, second, first[::-1]),
        first[at],
        first.at[at].get(mode="fill"),
        first.at[at].set(second[0]),
        lax.dynamic_update_slice(first, lax.dynamic_slice(second, [at], [2]), [1 - at]),
    ]
    return [*map(random.key_data, moved)], first == second, first[0] != second


@pytest.mark.parametrize("is_mapped", [True, False])
def test_moves_selects_and_comparisons_of_keys(is_mapped):
    rng = np.random.default_rng(0)
    arguments = rng.integers(0, 2, (BATCH, 2, 3, 2), "uint32"), rng.integers(0, 5, BATCH, "int32")
    f, arguments = (jax.vmap(moves), arguments) if is_mapped else (moves, [x[0] for x in arguments])
    jaxpr = jax.make_jaxpr(sb.accelerate(f))(*arguments).jaxpr
    assert not untaken(jaxpr)
    results = jax.jit(lambda *xs: jax.core.eval_jaxpr(opening.simplified(jaxpr), [], *xs))
    assert_identical(*jax.device_get((results(*arguments), jax.jit(f)(*arguments))))


def walk(a, key, raw):
    """It has keys as a constant, in the carry, and stacked."""

    def step(carry, stacked):
        x, own = carry
        own, used = random.split(own)
        noise = random.normal(used, (2,)) * random.uniform(stacked) + random.bernoulli(key)
        return (a @ x + noise + random.exponential(raw), own), used

    (x, last), used = lax.scan(step, (a[0], key), random.split(key, 3))
    return x, random.key_data(last), random.key_data(used)


@pytest.mark.usefixtures("planned_for_gpu")
def test_a_scan_with_keys_is_one_kernel(partitionable):
    arguments = MATRICES, jax.vmap(random.key)(SEEDS), jax.vmap(random.PRNGKey)(SEEDS + 1)
    x, *keys = run(jax.vmap(walk), *arguments, lanes=1, holds=["scan", "threefry2x32", "erf_inv"])
    expected, *expected_keys = jax.device_get(jax.jit(jax.vmap(walk))(*arguments))
    assert_identical(keys, expected_keys)
    assert_close(x, expected)


def test_keys_pass_through_while_loops_and_branches():
    def f(seeds, flag):
        def until_small(key):
            def step(carry):
                return carry[0] + 1, random.fold_in(carry[1], random.bits(key, (), "uint8"))

            return lax.while_loop(lambda carry: random.uniform(carry[1]) > 0.3, step, (0, key))

        counts, keys = jax.vmap(until_small)(jax.vmap(random.key)(seeds))
        return counts, random.key_data(lax.cond(flag, lambda x: x[::-1], lambda x: x, keys))

    jaxpr = jax.make_jaxpr(sb.accelerate(f))(SEEDS, True).jaxpr
    assert not untaken(jaxpr)
    results = jax.jit(lambda *xs: jax.core.eval_jaxpr(opening.simplified(jaxpr), [], *xs))
    assert_identical(*jax.device_get((results(SEEDS, True), jax.jit(f)(SEEDS, True))))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_samples_agree_up_to_rounding(dtype):
    def samples(seed):
        key = random.key(seed)
        reals = random.normal, random.uniform, random.gumbel, random.laplace
        others = random.randint(key, (2,), -3, 99), random.categorical(key, jnp.zeros(3, dtype))
        return [each(key, (2,), dtype) for each in reals], others

    assert not untaken(jax.make_jaxpr(sb.accelerate(jax.vmap(samples)))(SEEDS).jaxpr)
    results, kinds = evaluated(jax.vmap(samples), SEEDS, lanes=1)
    assert kinds >= {"threefry2x32", "erf_inv"}
    assert_close(results, jax.jit(jax.vmap(samples))(SEEDS), 30 * np.finfo(dtype).eps)


def planned(f, *arguments):
    return plan_for(KNOWN_GPUS["sm_90"], jax.make_jaxpr(sb.accelerate(f))(*arguments).jaxpr)


def test_other_generators_end_the_region():
    def f(a, seed):
        return (a @ a + random.normal(random.key(seed, impl="rbg"), (2, 2))) @ a

    with forced() as regions:
        jaxpr = planned(jax.vmap(f), MATRICES, SEEDS).jaxpr
    assert "erf_inv" in held(regions) and "threefry2x32" not in held(regions)
    assert "random_bits" in {each.primitive.name for each in jaxpr.eqns}


def test_what_a_fixed_seed_draws_is_drawn_once_for_all_problems():
    def f(a):
        return a @ a @ random.normal(random.key(0), (2, 2))

    with forced() as regions:
        planned(jax.vmap(f), MATRICES)
    (found,) = regions
    assert {op.kind for op in found.plan.region.body.walk()}.isdisjoint(["threefry2x32", "erf_inv"])


def test_noise_alone_is_left_to_xla_but_a_noisy_recurrence_is_not():
    def diffusion(a, seed):
        def step(x, key):
            return x + a @ x + random.normal(key, x.shape, x.dtype), None

        return lax.scan(step, a[0], random.split(random.key(seed), 100))[0]

    a, seeds = (jax.ShapeDtypeStruct(*x) for x in [((10**5, 4, 4), "f"), ((10**5,), "i")])
    noise = jax.vmap(lambda seed: random.normal(random.key(seed), (4,)).sum())
    assert not planned(noise, seeds).changes_anything
    assert "scan" in held(planned(jax.vmap(diffusion), a, seeds).regions.values())


def test_drawing_costs_xla_time_too():
    def f(a, key):
        return (a @ a + random.normal(key, a.shape, a.dtype)) @ a

    a, keys = (jax.ShapeDtypeStruct(*x) for x in [((20_000, 32, 32), "f"), ((20_000, 2), "I")])
    (found,) = planned(jax.vmap(f), a, keys).regions.values()
    assert "threefry2x32" in held([found])


@pytest.mark.usefixtures("planned_for_gpu")
@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
def test_a_sharded_batch(kind):
    def noisy(a, key):
        return (a @ a + random.uniform(random.fold_in(random.split(key)[1], 3), (2, 2))) @ a

    axis_type = AxisType.Auto if kind == "Auto" else AxisType.Explicit
    mesh, f = jax.make_mesh((len(jax.devices()[:2]),), ("x",), (axis_type,)), jax.vmap(noisy)
    arguments = MATRICES, jax.vmap(random.key)(SEEDS)
    expected = jax.jit(f)(*arguments)
    f = jax.shard_map(f, out_specs=P("x")) if kind == "Manual" else f
    with jax.set_mesh(mesh), forced(1) as regions:
        result = jax.jit(sb.accelerate(f))(*jax.device_put(arguments, P("x")))
    assert "threefry2x32" in held(regions)
    assert_close(*jax.device_get((result, expected)))
