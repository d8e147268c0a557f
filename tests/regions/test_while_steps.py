"""A `while_loop` that stays a loop. Its test joins the region of its step."""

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
X, Y = (oracle.random((70, 3, 3), "float64", seed) for seed in (0, 1))
LIMITS = np.arange(70) % 5  # Some problems take no step.


def step(x, y):
    """The barrier keeps the loop out of a kernel."""
    return jnp.tanh(lax.optimization_barrier(x) @ y)


def counted(x, y, limit):
    return lax.while_loop(lambda c: c[0] < limit, lambda c: (c[0] + 1, step(c[1], y)), (0, x))


def until_small(x, y, _):
    """The test has a product of its own, and a constant that the body lacks."""

    def goes_on(x):
        return abs(x @ x * np.arange(3.0)[None]).sum() > 0.1

    return lax.while_loop(goes_on, lambda x: step(x, y) / 4, x)


def poisoned(x, y, limit):
    """A step too many gives NaN."""

    def body(carry):
        return carry[0] + 1, step(carry[1], y) * jnp.sqrt(limit - carry[0] - 0.5)

    return lax.while_loop(lambda carry: carry[0] < limit, body, (0, x))[1]


def passed_on(x, y, limit):
    """Only the first of the carry is read, and it depends on the others a step or two later."""

    def body(carry):
        first, second, third, unread, count = carry
        return second, third, step(third, first), step(unread, y), count + 1

    return lax.while_loop(lambda carry: carry[-1] < limit, body, (x, y, x + y, x, 0))[0]


def nested(x, y, limit):
    def body(carry):
        return carry[0] + 1, jnp.linalg.inv(counted(carry[1], y, carry[0])[1] + 4 * jnp.eye(3))

    return lax.while_loop(lambda carry: carry[0] < limit, body, (0, x))


def run(f, *arguments):
    """The last region that is lowered, and the program's text."""
    with region_forcing.forced() as regions:
        lowered = jax.jit(sb.accelerate(f)).lower(*arguments)
    assert_close(lowered.compile()(*arguments), on_cpu(f, *arguments))
    return regions[-1], lowered.as_text()


@pytest.mark.parametrize("loop", [counted, until_small, poisoned, passed_on, nested])
def test_each_problem_stops_by_its_own_test(loop):
    region, _ = run(jax.vmap(loop), X, Y, LIMITS)
    assert {"lt", "gt"} & region_forcing.held([region])


def test_two_batch_axes_and_a_shared_operand():
    f = jax.vmap(jax.vmap(counted, (0, None, 0)), (None, 0, 1))
    assert "lt" in region_forcing.held(run(f, X, Y[:3], np.arange(210).reshape(70, 3) % 4)[:1])


@pytest.mark.parametrize("most", [0, 3])
def test_all_problems_go_on_while_any_does(most):
    def f(x, y):
        def goes_on(carry):
            return jnp.any(abs(carry[1]) > 1e-3) & (carry[0] < most)

        return lax.while_loop(goes_on, lambda c: (c[0] + 1, step(c[1], y)), (0, x))

    assert "gt" in region_forcing.held(run(f, X, Y)[:1])


def test_a_carry_that_nothing_reads_is_dropped():
    region, _ = run(jax.vmap(passed_on), X, Y, LIMITS)
    assert [each.kind for each in region.plan.region.body.walk()].count("product") == 1


def test_a_loop_that_xla_can_count_keeps_its_test():
    _, text = run(lambda x, y: counted(x, y, 3), X, Y)
    assert "compare" in text.split("cond {")[1].split("} do")[0]


def in_a_loop(inner):
    """The inner loop takes no step at first, and a step too many gives NaN."""

    def f(x, y):
        def outer(limit, x):
            def goes_on(carry):
                return jnp.any(carry[1] < 9) & (carry[0] < limit)

            def body(carry):
                return carry[0] + 1, inner(carry[1], y) * jnp.sqrt(limit - carry[0] - 0.5)

            return lax.while_loop(goes_on, body, (0, x))[1]

        return lax.fori_loop(0, 4, outer, x)

    return f


def test_an_inner_loop_takes_its_first_step_before_the_test():
    assert run(in_a_loop(lambda x, y: jnp.tanh(x @ y)), X, Y)[1].count("custom_call") == 2


def test_a_step_that_calls_the_host_is_never_taken_in_vain():
    calls = []

    def inner(x, y):
        return step(x, y) + jax.pure_callback(lambda x: calls.append(1) or x, jax.typeof(x), x)

    with region_forcing.forced():
        jax.block_until_ready(jax.jit(sb.accelerate(in_a_loop(inner)))(X, Y))
    assert len(calls) == 0 + 1 + 2 + 3


def test_a_key_in_the_carry():
    def f(x, y, limit, seed):
        def body(carry):
            count, x, key = carry
            key, own = jax.random.split(key)
            return count + 1, step(x, y) + jax.random.uniform(own), key

        return lax.while_loop(lambda c: c[0] < limit, body, (0, x, jax.random.key(seed)))[1]

    run(jax.vmap(f), X, Y, LIMITS, np.arange(70))


def test_a_table_that_a_jitted_function_holds_on_its_device_is_folded():
    table = jnp.linspace(1, 2, 9).reshape(3, 3)
    region, _ = run(jax.vmap(jax.jit(lambda x, limit: counted(x, table, limit))), X, LIMITS)
    assert not any(port.is_shared for port in region.plan.region.inputs)
