"""The primitives that work on bits, against XLA's own results on the same device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from evaluating import evaluated
from hard_values import FLOATS, INTEGERS, IS_ON_GPU, assert_identical, scattered, special
from jax import lax
from region_forcing import run


def pairs(dtype):
    rng, grids = np.random.default_rng(0), np.meshgrid(special(dtype), special(dtype))
    return [np.concatenate([x.ravel(), scattered(dtype, 900, rng)])[:, None] for x in grids]


def of_floats(x, y):
    formats = (5, 10), (8, 7), (4, 3), (2, 0), (11, 30), (11, 52)
    narrowed = [lax.reduce_precision(x, *each) for each in formats]
    return lax.nextafter(x, y), lax.eq_to_p.bind(x, y), narrowed


def of_integers(x, y):
    return lax.mulhi(x, y), lax.eq_to_p.bind(x, y)


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
@np.errstate(over="ignore")
def test_functions(dtype):
    f, (x, y) = of_floats if dtype in FLOATS else of_integers, pairs(dtype)
    expected = jax.device_get(jax.jit(f)(x, y))
    if dtype in FLOATS and not IS_ON_GPU:  # There XLA flushes subnormals, as it widens halves.
        expected = np.nextafter(x, y), *expected[1:]
        expected[0][x == y] = y[x == y]
    results, kinds = evaluated(f, x, y, lanes=1)
    assert kinds - {"load", "store"} == {"expanded"}
    assert_identical(results, expected)


@pytest.mark.usefixtures("planned_for_gpu")
def test_functions_in_a_kernel():
    def f(x, y):
        wide, narrow = (lax.bitcast_convert_type(x, to) for to in ("int64", "uint16"))
        return of_floats(x, y), of_integers(wide, ~wide >> 3), of_integers(narrow, ~narrow)

    x, y = (scattered("float64", 210, np.random.default_rng(x)).reshape(-1, 3) for x in (0, 1))
    results = run(f, x, y, lanes=2, any_start=True, holds=["nextafter", "mulhi"])
    assert_identical(results, jax.device_get(jax.jit(f)(x, y)))


@pytest.mark.usefixtures("planned_for_gpu")
@pytest.mark.parametrize("lanes", [1, 4])
def test_bitcasts_between_all_widths(lanes):
    def f(x):
        results = []
        for dtype in ("uint8", "bfloat16", "float16", "int32", "float32", "float64"):
            parts = lax.bitcast_convert_type(x, dtype)
            turned = jnp.flip(parts, range(1, parts.ndim))
            results += [parts, lax.bitcast_convert_type(turned, "uint64")]
        return results

    # Without the highest bit of any exponent, so that no float is a NaN.
    x = np.random.default_rng(0).integers(-(2**63), 2**63, (70, 3)) & ~0x4000_4000_4000_4000
    results = run(f, x, lanes=lanes, any_start=True, holds=["bitcast_convert_type"])
    assert_identical(results, jax.device_get(jax.jit(f)(x)))
