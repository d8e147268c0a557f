"""Mapped branches, which a block skips where none of its problems takes them."""

import functools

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
# Runs that are longer than a block, and then a mixture.
CASES = np.concatenate([np.repeat([0, 2, 1, 3], 260), np.arange(50) % 5 - 1]).astype("int32")


def count_skips(f, lanes):
    a = oracle.random((len(CASES), 2, 2), "float64")
    with region_forcing.forced(lanes) as regions:
        assert_close(jax.jit(sb.accelerate(f))(a, CASES), on_cpu(f, a, CASES), 1e-9)
    (found,) = regions
    return found.plan.stub.count("any_in_block")


@pytest.mark.parametrize("lanes", [1, 4])
def test_nested_branches_that_share_some_work(lanes):
    @jax.vmap
    def f(a, case):
        b = a @ a.T

        def nested():
            return lax.cond(a[0, 0] > 0, lambda: b @ b @ a, lambda: jnp.linalg.inv(b + jnp.eye(2)))

        return lax.switch(case, [lambda: b @ a, lambda: b + a, nested, lambda: a]) @ b

    assert count_skips(f, lanes) == 4


def test_work_that_is_needed_anyway_or_for_some_elements_is_not_skipped():
    @jax.vmap
    def f(a, case):
        b = a @ a
        return jnp.where(case > 0, b, a) + b, jnp.where(a > 0, b @ a, a)

    assert count_skips(f, 2) == 0


def test_only_the_outer_branches_of_a_deep_nest_are_skipped():
    @jax.vmap
    def f(a, case):
        return functools.reduce(lambda y, nth: jnp.where(case > nth, a, y @ a), range(12), a)

    assert count_skips(f, 1) == 8
