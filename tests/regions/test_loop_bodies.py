"""Regions in the body of a loop that stays one: where their results go."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import region_forcing
from jax import lax
from region_forcing import assert_close, on_cpu

import jax_sbgemm as sb

pytestmark = pytest.mark.usefixtures("planned_for_gpu")


def mixed(x, y):
    return jnp.tanh(x @ y), jnp.sin(y @ x)


def in_while(step):
    def f(x, y, scale):
        def body(carry):
            return lax.optimization_barrier(carry[0]) + 1, *step(*carry[1:], scale)

        return lax.while_loop(lambda carry: carry[0] < 3 + 0 * scale[0, 0, 0], body, (0, x, y))[1:]

    return f


def in_scan(step):
    def f(x, y, scale):
        def body(carry, nth):
            carry = step(*carry, scale)
            return carry, (carry[0] + carry[1], lax.optimization_barrier(nth))

        return lax.scan(body, (x, y), jnp.arange(1.0, 4.0))

    return f


STEPS = {
    "both": (lambda x, y, scale: mixed(x * scale, y), 2),
    "swapped": (lambda x, y, scale: (jnp.tanh(x @ y @ scale), x), 0),
    "one is read later": (lambda x, y, scale: (jnp.tanh(x @ y), jnp.roll(y, 1, 0)), 1),
    "one is sliced too": (lambda x, y, scale: mixed(x + jnp.roll(x, 1, 0), y), 1),
    "one is unchanged": (lambda x, y, scale: (jnp.tanh(x @ y), jnp.where(x > 0, y, y.copy())), 1),
    "transposed batch": (lambda x, y, scale: (jnp.tanh(x.T @ y.T).T, y), 0),
}


@pytest.mark.parametrize("loop", [in_while, in_scan])
@pytest.mark.parametrize("name", STEPS)
def test_a_carry_is_overwritten_only_where_that_is_safe(loop, name):
    step, count = STEPS[name]
    shape = (3, 3, 131) if name == "transposed batch" else (131, 3, 3)
    arguments = [oracle.random(shape, "float64", seed) for seed in range(3)]
    with region_forcing.forced() as regions:
        lowered = jax.jit(sb.accelerate(loop(step))).lower(*arguments)
    assert_close(lowered.compile()(*arguments), on_cpu(loop(step), *arguments))
    assert regions and "stablehlo.while" in lowered.as_text()
    assert lowered.as_text().count("#stablehlo.output_operand_alias") == count


def test_a_literal_before_the_carry_among_a_regions_operands():
    inner = sb.accelerate(jax.jit(lambda y: (sb.matmul(y, y), np.float64(2))), regions=False)

    def f(x, y, u):
        def body(carry):
            square, two = inner(y)
            return carry[0] + 1, jnp.tanh(lax.mul(two, u).mT @ (u @ carry[1]) + square)

        return lax.while_loop(lambda carry: carry[0] < 3, body, (0, x))

    x, y = (oracle.random((70, 3, 3), "float64", seed) for seed in (0, 1))
    assert_close(region_forcing.run(f, x, y, x[:, :2]), on_cpu(f, x, y, x[:, :2]))


@pytest.mark.parametrize(("reverse", "unroll"), [(False, 1), (True, 2)])
def test_every_kind_of_stack_is_whole_though_it_starts_unfilled(reverse, unroll):
    def step(x, key):
        x = jnp.tanh(lax.optimization_barrier(x) @ x)
        return x, (x, x > 0, x[:0], 1.5, jax.random.fold_in(key, 1))

    def f(x):
        keys = jax.random.split(jax.random.key(0), 5)
        *stacks, keys = lax.scan(step, x, keys, reverse=reverse, unroll=unroll)[1]
        return *stacks, jax.random.key_data(keys)

    x = oracle.random((131, 3, 3), "float64", 0)
    first, *others = region_forcing.run(f, x)
    wanted, *exact = on_cpu(f, x)
    assert_close(first, wanted)
    jax.tree.map(np.testing.assert_array_equal, others, exact)
