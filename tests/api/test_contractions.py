"""`matmul`, `dot_general` and `einsum` against NumPy for values, and against JAX for the rest."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from forcing import skip_compilation
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from oracle import FLOATS, INTEGERS, assert_close, assert_gemm, random, widen

import jax_sbgemm as sb

SIZES = st.sampled_from([2, 3, 1, 4, 5, 2, 3, 0])
DTYPES = st.sampled_from(["complex128", "float64", *FLOATS, *INTEGERS[::3]])
ROUTES = st.sampled_from(["auto", "xla", "fused"])
MATRICES = (((1,), (0,)), ((), ()))


def check(ours, theirs, by_numpy, shapes, dtype):
    arrays = [random(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    result, stock = ours(*arrays), jax.eval_shape(theirs, *arrays)
    assert (result.shape, result.dtype) == (stock.shape, stock.dtype)
    wide = [widen(x, integer="int" in dtype) for x in arrays]
    with np.errstate(over="ignore"):
        expected = np.asarray(by_numpy(*wide))
    if "int" in dtype:
        np.testing.assert_array_equal(result, expected.astype(dtype))
        return
    terms = np.max(by_numpy(*map(np.ones, shapes)), initial=1)
    assert_close(result, expected, by_numpy(*map(np.abs, wide)), terms)
    if dtype in ("float64", "complex128"):
        cotangent = random(result.shape, dtype, 9)
        both = jax.jit(lambda *x: [jax.vjp(f, *x)[1](cotangent) for f in (ours, theirs)])(*arrays)
        jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-12, atol=1e-12), *both)


@settings(max_examples=20)
@given(st.data(), DTYPES, ROUTES)
def test_random_matmuls(data, dtype, route):
    m, n, k, *batch = data.draw(st.lists(SIZES, min_size=3, max_size=6))

    def shape(matrix):
        own = [data.draw(st.sampled_from([size, 1])) for size in batch]
        return data.draw(st.sampled_from([(*own, *matrix), (*own[1:], *matrix), (k,)]))

    ours = functools.partial(sb.matmul, route=route)
    check(ours, jnp.matmul, np.matmul, [shape((m, k)), shape((k, n))], dtype)


@settings(max_examples=20)
@given(st.data(), DTYPES, ROUTES)
def test_random_dot_generals(data, dtype, route):
    batch, rows, columns, summed = (
        data.draw(st.sampled_from([pair[0], pair, ""])) for pair in ("ab", "mo", "np", "kl")
    )
    sizes = {label: data.draw(SIZES) for label in batch + rows + columns + summed}
    left, right = (
        "".join(data.draw(st.permutations(batch + free + summed))) for free in (rows, columns)
    )
    numbers = [[list(map(side.index, kind)) for side in (left, right)] for kind in (summed, batch)]
    out = batch + "".join(label for label in left + right if label in rows + columns)
    check(
        functools.partial(sb.dot_general, dimension_numbers=numbers, route=route),
        functools.partial(lax.dot_general, dimension_numbers=numbers),
        functools.partial(np.einsum, f"{left},{right}->{out}"),
        [[sizes[label] for label in side] for side in (left, right)],
        dtype,
    )


@settings(max_examples=20)
@given(st.data(), st.sampled_from(["complex128", "float64", "float32", "int32", "uint8"]), ROUTES)
def test_random_einsums(data, dtype, route):
    """Not in half types, which round between one product and the next."""
    sizes = {label: data.draw(st.integers(1, 3)) for label in "ijklm"}
    terms = data.draw(st.lists(st.text("ijklm", min_size=1, max_size=3), min_size=2, max_size=4))
    out = data.draw(st.permutations(sorted(set("".join(terms)))))[: data.draw(st.integers(0, 3))]
    spec = ",".join(f"...{term}" for term in terms) + "->..." + "".join(out)
    leading = st.sampled_from([(), (2,), (1,), (3, 2)])
    shapes = [(*data.draw(leading), *map(sizes.get, term)) for term in terms]
    functions = functools.partial(sb.einsum, route=route), jnp.einsum, np.einsum
    check(*(functools.partial(f, spec) for f in functions), shapes, dtype)


def test_einsum_takes_lists_of_indices_and_a_path():
    a, b = random((2, 3), "float64"), random((3, 4), "float64")
    assert_gemm(sb.einsum(a, [0, 1], b, [1, 2], [2, 0]), b, a, transpose="TT")
    assert_gemm(sb.einsum(a, [0, 1], b, [1, 2], optimize=[(0, 1)]), a, b)
    np.testing.assert_allclose(sb.einsum("ii", b[:, :3]), np.trace(b), rtol=1e-14)


def test_every_route_takes_axes_anywhere(route):
    shapes = (3, 5, 2, 4), (2, 6, 3, 5)
    spec = "kblm,lnkb->nbm"
    arrays = [random(shape, "complex64", seed) for seed, shape in enumerate(shapes)]
    wide = [*map(widen, arrays)]
    magnitude = np.einsum(spec, *map(np.abs, wide))
    assert_close(sb.einsum(spec, *arrays, route=route), np.einsum(spec, *wide), magnitude, 6)


@pytest.mark.parametrize(
    "f",
    [
        lambda a, b, **route: sb.matmul(a.conj().mT, b.mT, **route),
        lambda a, b, **route: sb.einsum("kib,jbk->ijb", a, b, **route),
        lambda a, b, **route: sb.dot_general(a.T, b, (((0, 1), (2, 0)), ((), ())), **route),
    ],
    ids=["matmul", "einsum", "dot_general"],
)
def test_no_transposed_copy_is_made(native, monkeypatch, f):
    skip_compilation(monkeypatch)
    x = jax.ShapeDtypeStruct((3, 3, 3), "complex64")
    text = jax.jit(functools.partial(f, route="kernel")).lower(x, x).as_text()
    assert re.findall(r"= stablehlo\.(\w+)", text) == ["custom_call", "optimization_barrier"]


PAIRS = {
    "matmul": (sb.matmul, jnp.matmul),
    "einsum": tuple(functools.partial(module.einsum, "ik,kj") for module in (sb, jnp)),
    "dot_general": tuple(
        functools.partial(module.dot_general, dimension_numbers=MATRICES) for module in (sb, lax)
    ),
}
pairs = pytest.mark.parametrize(("ours", "theirs"), PAIRS.values(), ids=PAIRS)


@pairs
@pytest.mark.parametrize(
    ("a", "b", "preferred"),
    [
        ("int8", "int8", "int32"),
        ("bfloat16", "float32", None),
        ("int32", "float16", None),
        ("float32", "complex64", None),
        ("bool", "bool", None),
        ("float8_e4m3fn", "float8_e4m3fn", "float32"),
        (float, float, None),
        (float, "float32", None),
    ],
)
def test_result_types_are_those_of_jax(ours, theirs, a, b, preferred):
    a, b = (jnp.full((2, 2), 1.0, None if dtype is float else dtype) for dtype in (a, b))
    result = ours(a, b, preferred_element_type=preferred)
    stock = jax.eval_shape(functools.partial(theirs, preferred_element_type=preferred), a, b)
    assert (result.dtype, result.weak_type) == (stock.dtype, stock.weak_type)
    np.testing.assert_array_equal(result, np.full((2, 2), 2).astype(result.dtype))


@pairs
@pytest.mark.parametrize(("given", "expected"), [(None, "HIGHEST"), ("default", "DEFAULT")])
def test_no_precision_means_full_precision(ours, theirs, given, expected):
    x = jax.ShapeDtypeStruct((9, 9), "float32")
    text = jax.jit(functools.partial(ours, precision=given, route="xla")).lower(x, x).as_text()
    assert f"precision = [{expected}, {expected}]" in text


@pairs
@pytest.mark.no_gpu
def test_out_sharding(ours, theirs):
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Explicit,))
    a = random((4, 4), "float64")
    rows, columns = PartitionSpec("x", None), PartitionSpec(None, "x")
    x, y = (jax.device_put(a, NamedSharding(mesh, spec)) for spec in (columns, rows))
    with jax.set_mesh(mesh):
        result = ours(x, y, out_sharding=rows)
        gradient = jax.jit(jax.grad(lambda x: ours(x, y, out_sharding=rows).sum()))(x)
        with pytest.raises(NotImplementedError, match="completes every sum over devices"):
            ours(x, y, out_sharding=PartitionSpec(unreduced={"x"}))
    assert (result.sharding.spec, gradient.sharding.spec) == (rows, columns)
    assert_gemm(result, a, a)
    assert_gemm(gradient, np.ones((4, 4)), a, transpose="NT")


@pairs
def test_bad_input(ours, theirs):
    square = np.ones((2, 2), np.float32)
    with pytest.raises(ValueError, match=r"\b3\b"):
        ours(square, np.ones((3, 2)))
    with pytest.raises(ValueError, match="route must be one of"):
        ours(square, square, route="gpu")
    with pytest.raises(TypeError, match="must be a JAX or NumPy array, got list"):
        ours(square, square.tolist())
    with jax.enable_x64(False), pytest.raises(ValueError, match="jax_enable_x64"):
        ours(square, np.full((2, 2), 2**40))
    with pytest.raises(NotImplementedError, match="route='cublas' cannot run"):
        ours(square.astype("int32"), square.astype("int32"), route="cublas")


@pytest.mark.parametrize(
    "numbers", [((1,), (0,)), None, (((2,), (0,)), ((), ())), (((1,), (0,)), ((1,), (1,)))]
)
def test_bad_dimension_numbers(numbers):
    with pytest.raises(ValueError, match="dimension_numbers"):
        sb.dot_general(np.ones((2, 2)), np.ones((2, 2)), numbers)


@pytest.mark.parametrize(
    ("policy", "products"), [(sb.dots_saveable, 6), (jax.checkpoint_policies.dots_saveable, 8)]
)
def test_dots_saveable_spares_our_products_a_second_run(policy, products):
    def f(a, b):
        return jnp.sin(sb.matmul(jnp.sin(sb.gemm(a, b)), b)).sum()

    x = jax.ShapeDtypeStruct((5, 3, 3), "float32")
    gradient = jax.value_and_grad(jax.checkpoint(f, policy=policy), (0, 1))
    assert len(sb.explain(gradient)(x, x)) == products


def test_dots_saveable_saves_jax_products_and_nothing_else():
    def f(a):
        return jnp.sin(jnp.sin(a @ a))

    _, pull_back = jax.vjp(jax.checkpoint(f, policy=sb.dots_saveable), 2 * jnp.eye(2))
    assert sorted(float(x[0, 0]) for x in jax.tree.leaves(pull_back)) == [2, 4]
