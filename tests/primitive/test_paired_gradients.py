"""Both gradients of a large batch in one launch, and every other rule for such a pair."""

import functools

import forcing
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax.experimental import checkify
from jax.experimental.jet import jet
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose
from oracle import operands, random
from variants import Gradients

import jax_sbgemm as sb
from jax_sbgemm._cuda import runtime
from jax_sbgemm._ir.device import KNOWN_GPUS
from jax_sbgemm._ir.formula import ArrayType
from jax_sbgemm._kernels.pair import search

BATCH = 1500
SHARING = {"neither": [(BATCH,), (BATCH,)], "a": [(), (BATCH,)], "b": [(BATCH,), ()]}


@pytest.fixture
def any_size(monkeypatch, fresh_caches):
    monkeypatch.setattr(search, "FEWEST_STREAMED_BYTES", 0)


def pulled_back(f):
    return lambda cotangent, *primals: jax.vjp(f, *primals)[1](cotangent)


def is_paired(f, *arguments):
    return "sbgemm_pair" in str(jax.make_jaxpr(f)(*arguments))


def gradient_by(f, primal, cotangent):
    """Of a real-linear NumPy function of each matrix, by JAX's convention, element by element."""
    gradient = np.zeros_like(primal)
    for index in np.ndindex(primal.shape[-2:]):
        for unit in (1, 1j):
            direction = np.zeros_like(primal)
            direction[(..., *index)] = unit
            change = (f(direction) * cotangent).real.sum((-2, -1) if primal.ndim == 3 else None)
            gradient[(..., *index)] += change / unit
    return gradient


@pytest.mark.parametrize(("shared", "ops"), [("neither", "NC"), ("a", "CT"), ("b", "NN")])
def test_both_gradients_with_alpha_and_c(shared, ops, native, any_size):
    a, b = operands("complex128", 3, 4, 2, ops, *SHARING[shared])
    c, cotangent = (random((BATCH, 3, 4), "complex128", seed) for seed in (2, 3))
    alpha = random((BATCH,), "complex128", 4)
    options = {"alpha": alpha, "beta": 2, "transpose": ops}
    both = pulled_back(functools.partial(sb.gemm, **options, route="kernel"))
    if shared != "b":  # There, alpha splits the rows of one gradient into two axes.
        assert all("one launch" in plan.reason for plan in sb.explain(both)(cotangent, a, b, c))

    by_a, by_b, by_c = jax.jit(both)(cotangent, a, b, c)
    of_a, of_b = (lambda x: oracle.gemm(x, b, **options)), (lambda x: oracle.gemm(a, x, **options))
    assert_allclose(by_a, gradient_by(of_a, a, cotangent), atol=1e-10)
    assert_allclose(by_b, gradient_by(of_b, b, cotangent), atol=1e-10)
    assert_allclose(by_c, 2 * cotangent)


@pytest.mark.parametrize("shared", SHARING)
@pytest.mark.parametrize("size", [3, 16])
def test_a_large_batch_takes_one_pass(shared, size, native, monkeypatch):
    forcing.skip_compilation(monkeypatch)
    shapes = [((10**8 // size**2,) if batch else ()) for batch in [True, *SHARING[shared]]]
    types = [jax.ShapeDtypeStruct((*shape, size, size), "float32") for shape in shapes]
    auto, both = pulled_back(sb.gemm), pulled_back(functools.partial(sb.gemm, route="kernel"))
    plans = sb.explain(auto, "sm_90")(*types)
    assert ["one launch" in plan.reason for plan in plans] == [True, True]

    def launches(f):
        return jax.jit(f).lower(*types).as_text().count(runtime.KERNEL_TARGET)

    # The partial sums of a shared operand's gradient take one or two more to add up.
    assert launches(both) in ([1] if shared == "neither" else [2, 3])
    assert launches(lambda *xs: both(*xs)[0]) == 1 + (shared == "a")
    assert launches(lambda *xs: both(*xs)[1]) == 1 + (shared == "b")
    assert "custom_call" not in jax.export.export(jax.jit(auto))(*types).mlir_module()


def test_what_the_manual_says_is_not_paired():
    x = jax.ShapeDtypeStruct((10**6, 3, 3), "float32")
    assert is_paired(both_of(jax.vmap(sb.gemm)), x, x)
    assert not is_paired(jax.vmap(both_of(sb.gemm)), x, x)
    plans = sb.explain(both_of(sb.accelerate(jnp.matmul)), "sm_90")(x, x)
    assert len(plans) == 3 and not any("one launch" in plan.reason for plan in plans)


def leader_with_a_shared(dtype, size, cotangent_bytes):
    batch = cotangent_bytes // (jnp.dtype(dtype).itemsize * size**2)
    formulas = Gradients(dtype, "mk,xkn->xmn", f"x2 m{size} n{size} k{size}").formulas()
    grown = [
        formula.with_values(
            ArrayType((batch, size, size)[-len(each.labels) :], formula.dtype)
            for each in formula.operands
        )
        for formula in formulas
    ]
    return search.best_pair(*grown, KNOWN_GPUS["sm_90"]).leader


@pytest.mark.parametrize("size", [2, 16, 32, 64])
@pytest.mark.parametrize("cotangent_bytes", [20 << 20, 300 << 20, 20 << 30])
def test_the_partial_sums_of_a_shared_gradient_take_little_room(size, cotangent_bytes):
    splits = leader_with_a_shared("float32", size, cotangent_bytes).splits
    assert splits > 1
    assert splits * 4 * size**2 <= min(32 << 20, cotangent_bytes // 2)


def loss(product):
    return lambda a, b: jnp.sum(jnp.sin(product(a, b)))


def both_of(product):
    return jax.grad(loss(product), (0, 1))


def tangent_of(product):
    return lambda a, b: jax.jvp(product, (a, b), (a**2, b**2))[1]


def in_scan(product):
    def last(a, b):
        return jax.lax.scan(lambda x, _: (jnp.tanh(product(a, x)), None), b, length=2)[0]

    return both_of(last)


def transposed_twice(product):
    def f(a, b):
        result, pull_back = jax.vjp(product, a, b)
        return jax.linear_transpose(pull_back, result)((a, b))

    return f


TRANSFORMATIONS = {
    "gradient": both_of,
    "one gradient unused": lambda f: lambda a, b: both_of(f)(a, b)[1],
    "tangent": tangent_of,
    "tangent of tangent": lambda f: tangent_of(tangent_of(f)),
    "gradient of tangent": lambda f: both_of(tangent_of(f)),
    "tangent of gradient": lambda f: tangent_of(both_of(f)),
    "gradient of gradient": lambda f: both_of(lambda a, b: jnp.matmul(*both_of(f)(a, b))),
    "vmap of gradient": lambda f: (
        lambda a, b: jax.vmap(jax.jit(both_of(f)), (None, 1))(a, jnp.stack([b, -b], 1))
    ),
    "jacfwd": lambda f: jax.jacfwd(f, (0, 1)),
    "jacrev": lambda f: jax.jacrev(f, (0, 1)),
    "checkpoint": lambda f: both_of(jax.checkpoint(f, policy=sb.dots_saveable)),
    "accelerate": lambda f: sb.accelerate(both_of(f)),
    "scan": in_scan,
    "transposed twice": transposed_twice,
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
@pytest.mark.parametrize("jit", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_transformations_agree_with_jax(name, jit, any_size):
    a, b = operands("float64", 2, 3, 2, b_batch=(4,))
    ours, stock = map(TRANSFORMATIONS[name], (sb.gemm, jnp.matmul))
    assert is_paired(both_of(sb.gemm), a, b)
    jax.tree.map(functools.partial(assert_allclose, atol=1e-12), jit(ours)(a, b), stock(a, b))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch(kind, any_size):
    a, b = operands("float64", 2, 3, 2, b_batch=(8,))
    mesh = jax.make_mesh((4,), ("x",), (kind,), devices=jax.devices("cpu"))
    split, whole = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in (["x"], []))
    results = jax.jit(both_of(sb.gemm), in_shardings=(whole, split))(a, b)
    jax.tree.map(assert_allclose, results, both_of(jnp.matmul)(a, b))


def test_what_is_not_paired(any_size):
    a, b = operands("float32", 2, 3, 2, b_batch=(4,))

    def scaled(a, b):
        return sb.gemm(a, b, alpha=a[0, 0])

    assert not is_paired(jax.grad(loss(sb.gemm)), a, b)
    assert not is_paired(both_of(scaled), a, b)
    assert not is_paired(both_of(sb.gemm), a.astype("float64"), b)
    assert not is_paired(both_of(functools.partial(sb.gemm, route="xla")), a, b)


def test_a_factor_with_the_labels_of_the_result_is_not_paired(any_size):
    scaled_rows = functools.partial(sb.einsum, "xm,xmn->xmn")
    assert not is_paired(both_of(scaled_rows), np.ones((4, 2)), np.ones((4, 2, 3)))


def test_a_small_batch_is_not_paired():
    assert not is_paired(both_of(sb.gemm), *operands("float32", 2, 3, 2, b_batch=(4,)))


def test_jet_and_checkify_know_a_pair(any_size):
    a, b, cotangent = np.abs(random((3, 7, 3, 3), "float64"))  # So that no sum cancels.
    both = pulled_back(sb.gemm)
    assert is_paired(both, cotangent, a, b)
    series = [[each] for each in (a, b, cotangent)]
    (_, [by_a]) = jet(lambda *xs: both(*xs)[0], (cotangent, a, b), series)
    assert_allclose(by_a, a @ b.mT + cotangent @ cotangent.mT, rtol=1e-12)
    (_, [tangent]) = jet(lambda a: jax.jvp(sb.gemm, (a, b), (b, a))[1], (a,), [[cotangent]])
    assert_allclose(tangent, cotangent @ a + a @ cotangent, rtol=1e-12)
    error, _ = checkify.checkify(both, checkify.nan_checks)(np.inf * cotangent, a, 0 * b)
    assert "nan generated by primitive: sbgemm_pair" in error.get()
