"""Derivatives, against closed forms and against finite differences of NumPy."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax.experimental.jet import jet
from numpy.testing import assert_allclose, assert_array_equal
from oracle import operands, random

import jax_sbgemm as sb


def product(route, ops="NN"):
    return lambda a, b, c, alpha, beta: sb.gemm(
        a, b, c, alpha=alpha, beta=beta, transpose=ops, route=route
    )


def arguments(dtype, ops="NN", sizes=(2, 3, 4), batches=((5,),) * 5, seed=0):
    a, b = operands(dtype, *sizes, ops, *batches[:2], seed)
    shapes = [(*batches[2], *sizes[:2]), *batches[3:]]
    return (a, b, *(random(shape, dtype, seed + 2 + nth) for nth, shape in enumerate(shapes)))


def moved(primals, tangents, step):
    return [x + step * dx for x, dx in zip(primals, tangents, strict=True)]


def derivative(f):
    """At 0, and exact for a cubic, which `gemm` is along any line."""
    return (8 * (f(1) - f(-1)) - (f(2) - f(-2))) / 12


def check_first_order(route, ops, primals, tangents):
    """JAX pairs a cotangent with a tangent by the real part of their plain product."""
    expected = derivative(lambda step: oracle.gemm(*moved(primals, tangents, step), ops))
    _, tangent = jax.jvp(product(route, ops), primals, tangents)
    assert_allclose(tangent, expected, atol=1e-11)

    cotangent = random(expected.shape, tangent.dtype, 9)
    pulled = jax.vjp(product(route, ops), *primals)[1](cotangent)
    for nth, (gradient, direction) in enumerate(zip(pulled, tangents, strict=True)):
        alone = [each * (index == nth) for index, each in enumerate(tangents)]
        change = derivative(lambda step: oracle.gemm(*moved(primals, alone, step), ops))  # noqa: B023
        assert (gradient.shape, gradient.dtype) == (direction.shape, direction.dtype)
        assert_allclose(
            np.sum(gradient * direction).real, np.sum(cotangent * change).real, atol=1e-10
        )


@pytest.mark.parametrize("ops", ["NC", "CT"])
def test_complex_derivatives_on_every_route(route, ops):
    check_first_order(route, ops, *(arguments("complex128", ops, seed=seed) for seed in (0, 10)))


@pytest.mark.parametrize("ops", oracle.OPS)
@pytest.mark.parametrize("route", ["xla", "cublas"], indirect=True)
def test_every_pair_of_ops_with_sizes_of_1(route, ops):
    sizes = [(1, 3, 2), (2, 1, 3), (3, 2, 1)][(oracle.OPS.index(ops) * 4 // 3) % 3]
    check_first_order(route, ops, *(arguments("complex128", ops, sizes, seed=s) for s in (0, 10)))


@pytest.mark.parametrize(
    "batches",
    [((), (5,), (), (5,), ()), ((3, 1), (5,), (3, 5), (3, 5), (5,)), ((), (), (5,), (5,), ())],
    ids=["shared a", "outer", "batch of c alone"],
)
def test_shared_operands(route, batches):
    check_first_order(
        route, "NN", *(arguments("float64", batches=batches, seed=s) for s in (0, 10))
    )


def test_real_operands_of_a_complex_result():
    primals, tangents = (
        (*arguments("float64", "CN", seed=seed)[:3], *arguments("complex128", seed=seed)[3:])
        for seed in (0, 10)
    )
    check_first_order("auto", "CN", primals, tangents)


@pytest.mark.parametrize("ops", ["NN", "CC"])
@pytest.mark.parametrize("zero", [False, True])
def test_second_and_third_derivatives(ops, zero):
    batches = ((), (5,), (5,), (5,), ())
    primals, u, v = (arguments("complex128", ops, batches=batches, seed=s) for s in (0, 10, 20))
    primals = (*primals[:3], *(x * (not zero) for x in primals[3:]))

    def loss(x):
        return product("auto", ops)(*x).sum().real

    def along(f, direction):
        def slope(x):
            pairs = zip(jax.grad(f)(x), direction, strict=True)
            return sum(jnp.sum(gradient * each) for gradient, each in pairs).real

        return slope

    def exact(*directions, at=primals):
        if not directions:
            return oracle.gemm(*at, ops).sum().real
        return derivative(lambda step: exact(*directions[1:], at=moved(at, directions[0], step)))

    assert_allclose(jax.jvp(along(loss, u), (primals,), (v,))[1], exact(u, v))
    assert_allclose(jax.jit(along(along(loss, u), v))(primals), exact(u, v))
    assert_allclose(jax.jit(along(along(along(loss, u), v), u))(primals), exact(u, v, u))


def test_a_zero_scalar_keeps_its_derivative(route):
    a, b, c, _, _ = arguments("float64")
    by_alpha, by_beta = jax.grad(lambda *x: product(route)(*x).sum(), (3, 4))(a, b, c, 0.0, 0.0)
    assert_allclose([by_alpha, by_beta], [(a @ b).sum(), c.sum()])


def test_a_zero_alpha_keeps_nan_out_of_a_shared_gradient(route):
    a, b = np.ones((2, 2)), np.ones((3, 2, 2))
    b[1] = np.nan
    alpha = np.array([2.0, 0, 3])
    gradient = jax.grad(lambda a: sb.gemm(a, b, alpha=alpha, route=route).sum())(a)
    assert_array_equal(gradient, np.full((2, 2), 10))


def test_inf_in_a_shared_gradient_does_not_become_nan(route):
    a, b, c = np.ones((2, 2)), np.full((2, 2), np.inf), np.ones((3, 2, 2))
    assert_array_equal(jax.grad(lambda a: sb.gemm(a, b, c, route=route).sum())(a), b)


@pytest.mark.parametrize(("ops", "expected"), [("NN", 3 + 4j), ("CN", 3 - 4j)])
def test_the_conjugate_in_a_gradient(route, ops, expected):
    a, b = np.array([[1 + 2j]]), np.array([[3 + 4j]])
    assert jax.grad(lambda a: sb.gemm(a, b, transpose=ops, route=route)[0, 0].real)(a) == expected


def test_half_precision_gradients_sum_in_single_precision(route):
    a, b = np.ones((2, 2), np.float16), np.ones((3000, 2, 2), np.float16)
    gradient = jax.grad(lambda a: sb.gemm(a, b, route=route).astype("float32").sum())(a)
    assert_array_equal(gradient, np.full((2, 2), 6000, np.float16), strict=True)


@pytest.mark.parametrize(("dtype", "step"), [("float16", 2.0**-11), ("bfloat16", 2.0**-8)])
@pytest.mark.parametrize("beta", [0, 1])
def test_a_cotangent_is_not_rounded_when_summed_over_a_batch_of_c_alone(dtype, step, beta):
    a, b, c = (np.ones(shape, dtype) for shape in ((1, 1), (1, 2), (2, 1, 2)))
    cotangent = np.array([[[1, -1]], [[step, 0]]], dtype)
    assert jax.vjp(lambda a: sb.gemm(a, b, c, beta=beta), a)[1](cotangent)[0] == step


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_gradient_of_a_bias_alone_sums_in_single_precision(dtype):
    a, bias = np.ones((3000, 2, 2), dtype), np.ones(2, dtype)
    cotangent = random(a.shape, dtype)
    (gradient,) = jax.vjp(lambda bias: sb.gemm(a, a, bias), bias)[1](cotangent)
    oracle.assert_gemm(gradient, np.ones(6000), cotangent.reshape(6000, 2))


def test_empty_gradients(route):
    f = jax.grad(lambda a, b, alpha: sb.gemm(a, b, alpha=alpha, route=route).sum(), (0, 1, 2))
    by_a, by_b, by_alpha = f(np.ones((2, 3)), np.ones((0, 3, 4)), 2.0)
    assert_array_equal(by_a, np.zeros((2, 3)))
    assert (by_b.shape, by_alpha) == ((0, 3, 4), 0)


def test_an_integer_operand_beside_a_differentiated_one():
    a, b = np.arange(6).reshape(2, 3), random((3, 2), "float64")
    assert_allclose(jax.grad(lambda b: sb.gemm(a, b).sum())(b), a.T @ np.ones((2, 2)))


def test_linear_transpose():
    a, b, c, _, _ = arguments("float64")
    by_a, by_c = jax.linear_transpose(lambda a, c: sb.gemm(a, b, c, beta=3), a, c)(c)
    assert_allclose(by_a, c @ b.mT)
    assert_allclose(by_c, 3 * c)


def test_through_scan_checkpoint_and_while():
    a = random((3, 4, 4), "float64") / 2

    def cube(a):
        step = jax.checkpoint(lambda x, _: (sb.gemm(x, a), None))
        return jax.lax.scan(step, a, length=2)[0].sum()

    def cube_by_while(a):
        state = jax.lax.while_loop(
            lambda s: s[0] < 2, lambda s: (s[0] + 1, sb.gemm(s[1], a)), (0, a)
        )
        return state[1].sum()

    direction = random(a.shape, "float64", 1)
    expected = derivative(lambda step: np.linalg.matrix_power(a + step * direction, 3).sum())
    assert_allclose(np.sum(jax.grad(cube)(a) * direction), expected)
    assert_allclose(jax.jvp(cube_by_while, (a,), (direction,))[1], expected)


def test_the_gradient_of_a_mapped_product(route):
    a, b = operands("float32", 3, 3, 3, a_batch=(40,), b_batch=(40,))
    mapped = jax.vmap(lambda a, b: sb.gemm(a, b, route=route))
    by_a, by_b = jax.jit(jax.grad(lambda a, b: mapped(a, b).sum(), (0, 1)))(a, b)
    oracle.assert_gemm(by_a, np.ones_like(a), b, transpose="NT")
    oracle.assert_gemm(by_b, a, np.ones_like(b), transpose="TN")


def test_a_zero_alpha_keeps_nan_out_of_its_own_gradient_alone(route):
    a, b = np.ones((2, 1, 1, 1)), np.array([1, np.nan, 4]).reshape(3, 1, 1)
    alpha = np.array([[2.0, 0, 3], [1, 1, 1]])
    gradient = jax.grad(lambda a: sb.gemm(a, b, alpha=alpha, route=route).sum())(a)
    assert_array_equal(gradient.ravel(), [14, np.nan])


@pytest.mark.parametrize(
    "square",
    [
        lambda x: sb.einsum(",->", x, x),
        lambda x: sb.dot_general(x, x, (((), ()), ((), ()))),
        lambda x: sb.gemm(np.ones(1), x * np.ones(1), alpha=x),
        lambda x: sb.gemm(np.ones(0), np.ones(0), x, beta=x),
    ],
)
def test_derivatives_at_a_python_number(square):
    assert jax.hessian(square)(3.0) == jax.grad(jax.grad(square))(3.0) == 2
    assert jax.jvp(jax.grad(square), (3.0,), (1.0,)) == (6, 2)
    assert jax.vjp(square, 3.0)[1](1.0) == (6,)
    assert jax.vmap(jax.jacfwd(jax.jacfwd(square)))(np.ones(2)).tolist() == [2, 2]


def test_taylor_series_by_jet(route):
    primals, *series = (
        arguments("complex128", "NC", batches=[(5,), (), (), (5,), ()], seed=seed)
        for seed in (0, 10, 20, 30)
    )
    primal, derivatives = jet(product(route, "NC"), primals, [*zip(*series, strict=True)])

    def along_the_curve(t):
        terms = zip(primals, *series, strict=True)
        a, b, c, alpha, beta = (x + t * u + t**2 / 2 * v + t**3 / 6 * w for x, u, v, w in terms)
        return oracle.gemm(a, b, c, alpha, beta, "NC").ravel()

    # The result is a polynomial of degree 9 in t, so ten points fix it.
    points = np.cos(np.pi * (np.arange(10) + 0.5) / 10)
    coefficients = np.polynomial.polynomial.polyfit(points, [*map(along_the_curve, points)], 9)
    for order, derivative in enumerate([primal, *derivatives]):
        assert_allclose(derivative.ravel(), math.factorial(order) * coefficients[order], atol=1e-8)
