"""What becomes part of an accelerated product, and what must not."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from forcing import force_route, skip_compilation
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import random, widen

import jax_sbgemm as sb


@pytest.fixture
def force(monkeypatch):
    return functools.partial(force_route, monkeypatch)


@pytest.fixture
def unbuilt_kernel(native, monkeypatch):
    force_route(monkeypatch, "kernel")
    skip_compilation(monkeypatch)


def lower(f, *arguments):
    return jax.jit(sb.accelerate(functools.partial(f, jnp), regions=False)).lower(*arguments)


def operations(lowered):
    names = re.findall(r"= \"?stablehlo\.(\w+)", lowered.as_text())
    return [name for name in names if name not in ("constant", "optimization_barrier")]


def check(f, arguments, lowered):
    """`f` takes jnp or NumPy first."""
    results = jax.tree.leaves(lowered.compile()(*arguments))
    integer = arguments[0].dtype.kind in "iu"
    with np.errstate(all="ignore"):
        wanted = jax.tree.leaves(f(np, *(widen(x, integer) for x in arguments)))
    for result, expected in zip(results, wanted, strict=True):
        assert result.shape == expected.shape
        if integer:
            np.testing.assert_array_equal(result, expected.astype(result.dtype))
        else:
            np.testing.assert_allclose(result, expected, rtol=1e-12, atol=1e-12)


def cubes(dtype):
    return [random((3, 3, 3), dtype, seed) for seed in range(3)]


ONE_CALL = {
    "adjoints": lambda xp, a, b, c: a.conj().mT @ b.mT.conj(),
    "pages": lambda xp, a, b, c: (a.transpose(2, 0, 1) @ b.transpose(1, 2, 0)).transpose(1, 2, 0),
    "conjugate result": lambda xp, a, b, c: (2j * (a @ b.conj())).conj() * 1j,
    "units": lambda xp, a, b, c: (1j * a).conj() @ -b,
    "scale and add": lambda xp, a, b, c: ((a @ b) / (4 + 0j) + c.mT).mT,
    "subtract": lambda xp, a, b, c: a @ b - (1j * c).conj(),
    "subtract from": lambda xp, a, b, c: c - 0.3j * (a @ b),
    "scaled addend": lambda xp, a, b, c: -((a @ b) / (2 + 0j) - (0.3 + 0j) * c).mT,
    "batch sum": lambda xp, a, b, c: (a.mT @ b).sum(0),
    "outer": lambda xp, a, b, c: a[None] @ b[:, None],
    "reshapes": lambda xp, a, b, c: a.reshape(3, 1, 3, 3) @ b.copy().reshape(1, 3, 3, 3),
}


@pytest.mark.parametrize("name", ONE_CALL)
def test_neighbours_become_part_of_the_call(native, force, name):
    f, arguments = ONE_CALL[name], cubes("complex128")
    force("kernel")
    (plan,) = sb.explain(sb.accelerate(functools.partial(f, jnp), regions=False))(*arguments)
    assert plan.route == "kernel"
    lowered = lower(f, *arguments)
    assert operations(lowered) == ["custom_call"]
    check(f, arguments, lowered)


@pytest.mark.parametrize(("route", "dtype"), [("kernel", "uint8"), ("cublas", "complex128")])
def test_a_broadcast_factor_and_a_bias_are_not_copied_out(native, force, route, dtype):
    def f(xp, a, shared, bias):
        return bias[None, None] - a.mT @ xp.broadcast_to(shared, (5, 3, 4))

    arguments = random((5, 3, 2), dtype), random((1, 3, 4), dtype, 1), random(4, dtype, 2)
    force(route)
    lowered = lower(f, *arguments)
    assert route == "cublas" or operations(lowered) == ["custom_call"]
    check(f, arguments, lowered)


@pytest.mark.parametrize("route", ["kernel", "cublas", "fused"])
def test_an_array_of_scales_is_folded_and_keeps_nan(native, force, route):
    def f(xp, a, b, c, w):
        return (w[:, None, None] * (a @ b)).mT + c

    a, b, c = cubes("float64")
    a[1, 2, 0], w = np.nan, np.array([0.5, 0, -3])
    force(route)
    lowered = lower(f, a, b, c, w)
    assert route != "kernel" or operations(lowered) == ["custom_call"]
    check(f, (a, b, c, w), lowered)


def test_a_gradient_is_two_calls_and_nothing_else(native, force):
    def f(xp, a, shared, cotangent):
        _, pull_back = jax.vjp(lambda a, b: a.mT @ xp.broadcast_to(b, a.shape), a, shared)
        return pull_back(cotangent)

    a, b, g = cubes("float64")
    force("kernel")
    lowered = lower(f, a, b[0], g)
    assert operations(lowered) == ["custom_call"] * 2
    check(lambda xp, a, b, g: (b @ g.mT, (a @ g).sum(0)), (a, b[0], g), lowered)


def twice_read(xp, a, b, c):
    product = a @ b
    return product + product.mT, product


APART = {
    "twice read": twice_read,
    "sum of products": lambda xp, a, b, c: (a @ b).mT - (b @ c).mT + (c @ a),
    "sum that enlarges": lambda xp, a, b, c: a[:1] @ b[:1] + c,
    "broadcast rows": lambda xp, a, b, c: xp.broadcast_to(a[:, :1], a.shape) @ b,
    "broadcast k": lambda xp, a, b, c: (
        xp.broadcast_to(a[..., :1], a.shape) @ xp.broadcast_to(b[:, :1], a.shape)
    ),
    "both broadcast": lambda xp, a, b, c: (
        xp.broadcast_to(a[0], a.shape) @ xp.broadcast_to(b[0], a.shape)
    ),
    "sum over rows": lambda xp, a, b, c: (a @ b).sum(1, a.dtype),
    "sum after add": lambda xp, a, b, c: (a @ b + c).sum(0, a.dtype),
    "scaled factor": lambda xp, a, b, c: ((2 * a) @ b - c) * 2,
    "scale after add": lambda xp, a, b, c: 3 * (a @ b + c),
    "scaled rows": lambda xp, a, b, c: c[..., :1] * (a @ b),
    "scales, then more": lambda xp, a, b, c: c - 2 * (c[:, :1, :1] * (a @ b)),
    "scales, then minus": lambda xp, a, b, c: c - c[:, :1, :1] * (a @ b),
    "scales, then a sum": lambda xp, a, b, c: (c[:, :1, :1] * (a @ b)).sum(0, a.dtype),
    "narrow negation": lambda xp, a, b, c: -(-a @ b),
}


@pytest.mark.parametrize("dtype", ["float64", "uint8"])
@pytest.mark.parametrize("name", APART)
def test_what_cannot_be_folded_stays_right(force, name, dtype):
    force("fused")
    check(APART[name], cubes(dtype), lower(APART[name], *cubes(dtype)))


def test_a_negation_wraps_before_a_wider_product(force):
    force("fused")
    a = np.full((2, 1, 1), -128, np.int8)
    f = sb.accelerate(lambda a: jnp.matmul(-a, a, preferred_element_type="int32"))
    assert jax.jit(f)(a).ravel().tolist() == [128 * 128] * 2


def test_a_zero_scale_keeps_nan_and_no_scale_overflows(force):
    def f(xp, a, b, c):
        return 0.0 * (a @ b), (1e-200 * c) @ c

    force("fused")
    arguments = [np.full((2, 1, 1), value) for value in (np.nan, 1.0, 1e200)]
    check(f, arguments, lower(f, *arguments))


# Each has an expression, and the number that fills a and b. Moving its factors would spoil it.
AT_THE_ENDS = {
    "overflow": (lambda xp, a, b: (a / 8) @ (b / 8), 1.3e19),
    "overflow by two": (lambda xp, a, b: (0.5 * a) @ b, 1e19),
    "underflow": (lambda xp, a, b: (a * 8) @ (b * 8), 1.2345 * 2.0**-66),
}


@pytest.mark.parametrize("route", ["kernel", "cublas", "fused"])
@pytest.mark.parametrize("name", AT_THE_ENDS)
def test_no_factor_moves_across_a_sum(native, force, name, route):
    f, value = AT_THE_ENDS[name]
    a = np.full((50, 4, 4), value, "float32")
    force(route)
    lowered = lower(f, a, a)
    assert "dot_general" not in operations(lowered)
    np.testing.assert_allclose(lowered.compile()(a, a), f(np, widen(a), widen(a)), rtol=3e-7)


@pytest.mark.parametrize("route", ["kernel", "cublas", "fused", "xla"])
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_an_array_of_scales_applies_after_the_sum(native, force, route, dtype):
    """Its axes of size 1 are no part of the sum."""
    w, a = np.full((50, 1, 1), 2.0**66, dtype), np.full((50, 2, 2), 2.0**33, dtype)
    b = a * np.array([[[1], [-1]]], dtype)
    force(route)
    for product in jnp.matmul, functools.partial(sb.matmul, route=route):
        lowered = lower(lambda _, w, a, b, product=product: w * product(a, b), w, a, b)
        np.testing.assert_array_equal(lowered.compile()(w, a, b), 0)


def test_a_folded_scale_and_addend_round_apart(native, force):
    force("kernel")
    a, eye = random((50, 4, 4), "float32"), np.resize(np.eye(4, dtype="float32"), (50, 4, 4))
    arguments = a, eye, np.float32(0.3) * a
    lowered = lower(lambda _, a, b, c: 0.3 * (a @ b) - c, *arguments)
    assert operations(lowered) == ["custom_call"]
    np.testing.assert_array_equal(lowered.compile()(*arguments), 0)


def test_two_scales_are_not_multiplied_together(unbuilt_kernel):
    lowered = lower(lambda xp, a, b, c: 1e200 * (1e200 * (a @ b)), *cubes("float64"))
    assert operations(lowered) == ["custom_call", "broadcast_in_dim", "multiply"]


def test_an_addend_that_xla_would_fuse_is_not_written_out(unbuilt_kernel):
    lowered = lower(lambda xp, a, b, c: a @ b + xp.sin(c), *cubes("float64"))
    assert operations(lowered) == ["custom_call", "sine", "add"]


def test_a_reader_outside_the_function_is_left_alone(unbuilt_kernel):
    lowered = jax.jit(lambda a, b, c: sb.accelerate(jnp.matmul)(a, b) + c).lower(*cubes("float64"))
    assert operations(lowered) == ["custom_call", "add"]


@pytest.mark.no_gpu
def test_a_batch_sum_does_not_cost_the_product_its_route():
    """On the CPU, the kernel takes no long sum beside a batch."""
    f = sb.accelerate(lambda a: (a @ a).sum(0), regions=False)
    plans = sb.explain(f, "cpu")(random((1000, 2, 3, 3), "complex64"))
    assert [plan.route for plan in plans] == ["kernel"]


STEPS = [
    lambda xp, x, y: x @ y,
    lambda xp, x, y: xp.einsum("ikb,bjk->jbi", x, y),
    lambda xp, x, y: xp.einsum("bij,jk->bik", x, (x @ y).sum(0)),
    lambda xp, x, y: x.transpose(1, 2, 0),
    lambda xp, x, y: x.conj(),
    lambda xp, x, y: -x,
    lambda xp, x, y: 1j * x,
    lambda xp, x, y: x * (0.3 - 0.1j),
    lambda xp, x, y: x / 2,
    lambda xp, x, y: x * y[:, :1, :1],
    lambda xp, x, y: x + y,
    lambda xp, x, y: x - y,
    lambda xp, x, y: y - x,
    lambda xp, x, y: xp.broadcast_to(x[:1], x.shape),
]


def test_random_programs(force):
    force("fused")
    step = st.tuples(st.sampled_from(STEPS), st.integers(0, 9))

    @settings(max_examples=30)
    @given(st.lists(step, max_size=3), st.lists(step, min_size=2, max_size=6), st.integers(0, 9))
    def check_program(before, after, also_returned):
        def f(xp, *arguments):
            values = [*arguments]
            for apply, other in (*before, (STEPS[0], 0), *after):
                values.append(apply(xp, values[-1], values[other % len(values)]))
            return values[-1], values[also_returned % len(values)]

        arguments = [x / 2 for x in cubes("complex128")]
        check(f, arguments, lower(f, *arguments))

    check_program()
