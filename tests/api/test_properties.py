"""Seeded random products: shapes, dtypes, ops, broadcasting and nested vmaps, x64 on and off."""

import jax
import numpy as np
import oracle
import pytest
import random_cases
from conftest import HAS_GPU
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_sbgemm as sb

SIZES = st.integers(1, 9) | st.sampled_from([0, 1, 16, 17, 32, 45])


@st.composite
def products(draw, dtypes):
    """The five arguments with the mapped axes in front, and where each vmap finds its axis."""
    dtype, ops = draw(st.sampled_from(dtypes)), draw(st.sampled_from(oracle.OPS))
    m, n, k = (draw(SIZES) for _ in "mnk")
    batch = draw(st.lists(st.integers(1, 5), max_size=2))
    mapped = draw(st.lists(st.integers(1, 4), max_size=2))
    matrices = {
        "a": (m, k) if ops[0] == "N" else (k, m),
        "b": (k, n) if ops[1] == "N" else (n, k),
        "c": draw(st.sampled_from([None, (m, n), (1, n), (m, 1)])),
        "alpha": draw(st.sampled_from([None, ()])),
        "beta": draw(st.sampled_from([None, ()])),
    }
    names = [name for name, shape in matrices.items() if shape is not None]
    whole = draw(st.sampled_from("ab"))
    levels = [draw(st.sets(st.sampled_from(names), min_size=1)) for _ in mapped]

    full, given_values, in_axes = {}, {}, [{} for _ in mapped]
    for seed, name in enumerate(names):
        own = [size if name == whole or draw(st.booleans()) else 1 for size in batch]
        front = [size if name in level else 1 for size, level in zip(mapped, levels, strict=True)]
        value = full[name] = oracle.random((*front, *own, *matrices[name]), dtype, seed)
        for depth in reversed(range(len(mapped))):
            axis = draw(st.integers(0, value.ndim - depth - 1)) if name in levels[depth] else None
            in_axes[depth][name] = axis
            value = (
                value.squeeze(depth) if axis is None else np.moveaxis(value, depth, depth + axis)
            )
        given_values[name] = value
    return ops, (*mapped, *batch, m, n), full, given_values, in_axes


@pytest.mark.parametrize("x64", [True, False])
def test_random_products(route, x64):
    dtypes = oracle.FLOATS + oracle.INTEGERS * (route != "cublas")
    dtypes = [dtype for dtype in dtypes if x64 or dtype not in oracle.WIDE]

    # An emulated kernel takes a second to compile.
    @settings(max_examples=20 if route == "kernel" and not HAS_GPU else 40)
    @given(products(dtypes))
    def check(product):
        ops, shape, full, values, in_axes = product

        def f(arguments):
            return sb.gemm(**arguments, transpose=ops, route=route)

        for axes in reversed(in_axes):
            f = jax.vmap(f, (axes,))
        with jax.enable_x64(x64):
            result = jax.jit(f)(values)
        assert (result.shape, result.dtype) == (shape, full["a"].dtype)
        a = np.broadcast_to(full["a"], shape[:-2] + full["a"].shape[-2:])
        oracle.assert_gemm(result, **(full | {"a": a}), transpose=ops)

    check()


@pytest.mark.parametrize("number", range(8))
def test_the_first_cases_of_the_fuzz_command(native, number):
    random_cases.draw(0, number).check()
