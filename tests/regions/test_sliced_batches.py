"""Slices along the batch, which a region reads in place."""

import jax
import jax.numpy as jnp
import oracle
import pytest
import region_forcing
from jax import lax
from region_forcing import assert_close, on_cpu

import jax_sbgemm as sb

pytestmark = pytest.mark.usefixtures("planned_for_gpu")


def sliced_ports(f, *arguments, lanes=None, tolerance=1e-11):
    """Those of all its regions, once the results have been checked."""
    with region_forcing.forced(lanes) as regions:
        results = jax.jit(sb.accelerate(f))(*arguments)
    assert_close(results, on_cpu(f, *arguments), tolerance)
    assert regions
    return [port for each in regions for port in each.plan.region.inputs if port.is_sliced]


@pytest.mark.parametrize(
    ("dtype", "size", "lanes", "chunks"),
    [("float32", 4, 1, 4), ("float32", 3, 4, 1), ("complex64", 8, 16, 2), ("float64", 5, 64, 1)],
)
def test_starts_and_steps_on_two_axes(dtype, size, lanes, chunks):
    def f(x):
        return (x[1:, 0:-1:2] @ x[:-1, 1::2] + 1) @ x[:-1, 2::2]

    x = oracle.random((4, 183, size, size), dtype)
    ports = sliced_ports(f, x, lanes=lanes, tolerance=1e-5)
    assert [each.chunk for each in ports] == [chunks] * 3


def test_a_slice_of_the_batch_and_of_the_rows():
    x = oracle.random((301, 6, 4), "float32")
    ports = sliced_ports(lambda x: x[1:, 1:5] @ x[:-1, 2:6] + 1, x, tolerance=1e-5)
    assert sorted(each.strides.start for each in ports) == [8, 28]


def test_a_sum_alone():
    x = oracle.random((141, 4, 4), "float64")
    assert sliced_ports(lambda x: jnp.linalg.inv(x[1::2]).sum(0), x, tolerance=1e-9)


def test_an_associative_scan():
    def combine(x, y):
        return y[0] @ x[0], jnp.linalg.solve(y[0], x[1]) + y[1]

    a = oracle.random((7, 70, 2, 2), "float64") / 4 + jnp.eye(2)[None, None]
    assert sliced_ports(lambda *xs: lax.associative_scan(combine, xs), a, a[..., :1])


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x[1:, :, :2] @ x[:-1, ::2] + 1,
        lambda x: jnp.linalg.inv(jnp.sin(x)[::8]),
        lambda x: jnp.linalg.inv(x[1:3, None] + x[None, :70]),
    ],
    ids=["scattered", "little of a fused array", "lacking an axis"],
)
def test_others_stay_outside(f):
    assert not sliced_ports(f, oracle.random((141, 4, 4), "float64"), tolerance=1e-9)
