"""`gemm` against NumPy, on every route."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from conftest import takes
from oracle import assert_gemm, operands, random

import jax_sbgemm as sb


@pytest.mark.parametrize("dtype", oracle.FLOATS + oracle.INTEGERS)
def test_every_dtype(route, dtype):
    a, b = operands(dtype, 5, 6, 7, a_batch=(11,), b_batch=(11,))
    c = random((11, 5, 6), dtype, 2)
    with takes(route, dtype):
        d = sb.gemm(a, b, c, alpha=3, beta=-2, route=route)
        assert d.dtype == dtype
        assert_gemm(d, a, b, c, 3, -2)


@pytest.mark.parametrize("ops", oracle.OPS)
def test_every_pair_of_ops(route, ops):
    a, b = operands("complex64", 3, 4, 5, ops, (7,), (7,))
    assert_gemm(sb.gemm(a, b, transpose=ops, route=route), a, b, transpose=ops)


def test_ops_in_either_case_and_h_for_c():
    a, b = operands("complex64", 3, 4, 5, "CT")
    assert_gemm(sb.gemm(a, b, transpose="ht"), a, b, transpose="CT")


@pytest.mark.parametrize(
    ("a", "b", "c", "ops"),
    [
        ((32, 32), (32, 32, 32), None, "NN"),
        ((6, 3, 4), (4, 5), (5,), "NN"),
        ((2, 1, 3, 4), (5, 4, 2), (2, 5, 1, 1), "NN"),
        ((3, 4), (4, 2), (6, 3, 2), "NN"),
        ((4, 3, 1, 6), (3, 6, 5), (), "NN"),
        ((4,), (6, 4, 3), (6, 3), "CN"),
        ((6, 4, 3), (4,), (3,), "TC"),
        ((4,), (4,), (5,), "CT"),
        ((1, 2, 1), (1, 3, 1), None, "NC"),
    ],
)
def test_broadcasting_and_vectors(route, a, b, c, ops):
    a, b = random(a, "complex128"), random(b, "complex128", 1)
    c = None if c is None else random(c, "complex128", 2)
    assert_gemm(sb.gemm(a, b, c, transpose=ops, route=route), a, b, c, transpose=ops)


@pytest.mark.parametrize(("alpha", "beta"), [((), ()), ((4, 3), (3,)), ((4, 1), ())])
def test_traced_and_per_batch_scalars(route, alpha, beta):
    a, b = operands("float32", 2, 3, 4, a_batch=(4, 3), b_batch=(3,))
    c, alpha, beta = (random(s, "float32", i) for i, s in enumerate([(4, 3, 2, 3), alpha, beta]))
    d = jax.jit(lambda x, y: sb.gemm(a, b, c, alpha=x, beta=y, route=route))(alpha, beta)
    assert_gemm(d, a, b, c, alpha, beta)


@pytest.mark.parametrize(
    ("a", "b", "c", "preferred", "result"),
    [
        ("float16", "float16", "float32", None, "float32"),
        ("bfloat16", "bfloat16", "bfloat16", "float32", "float32"),
        ("float16", "bfloat16", "float16", None, "float32"),
        ("float32", "complex64", "float64", None, "complex128"),
        ("float32", "float32", "float32", "float16", "float16"),
        ("int16", "float32", "int8", None, "float32"),
        ("int8", "uint8", "int8", None, "int16"),
        ("int8", "int8", "int32", "int64", "int64"),
        ("uint32", "uint32", "uint32", "uint8", "uint8"),
    ],
)
def test_mixed_dtypes(route, a, b, c, preferred, result):
    a, b, c = random((3, 9, 10), a), random((3, 10, 11), b, 1), random((3, 9, 11), c, 2)
    with takes(route, result):
        d = sb.gemm(a, b, c, alpha=2, preferred_element_type=preferred, route=route)
        assert d.dtype == result
        assert_gemm(d, a, b, c, 2)


@pytest.mark.parametrize(
    ("dtype", "alpha", "result"),
    [
        ("float16", np.float64(2), "float16"),
        ("bfloat16", 2j, "complex64"),
        ("float32", np.full(3, 2j), "complex64"),
        ("float64", np.complex64(1), "complex128"),
        ("uint8", np.int64(-1), "uint8"),
    ],
)
def test_scalars_add_only_complexness(dtype, alpha, result):
    a, b = operands(dtype, 2, 2, 2, a_batch=(3,))
    for given in (alpha, jnp.asarray(alpha)):
        d = sb.gemm(a, b, alpha=given)
        assert d.dtype == result
        assert_gemm(d, a, b, alpha=alpha)


def test_a_python_number_as_c_keeps_the_dtype():
    a, b = operands("float16", 2, 2, 2)
    d = sb.gemm(a, b, 0.1)
    assert d.dtype == np.float16
    assert_gemm(d, a, b, 0.1)


@pytest.mark.parametrize("dtype", ["bool", "float8_e4m3fn", "float8_e5m2"])
def test_bare_products_of_other_dtypes(dtype):
    a = np.array([[1, 0, 1], [0, 1, 0]])
    d = sb.gemm(a.astype(jnp.dtype(dtype)), a.T.astype(jnp.dtype(dtype)))
    assert d.dtype == dtype
    np.testing.assert_array_equal(d, (a @ a.T).astype(d.dtype))


def test_numpy_arrays_in_any_order_strides_and_byte_order(route):
    a, b = operands("float32", 6, 4, 5, a_batch=(3,), b_batch=(3,))
    strided = np.repeat(b, 2, axis=-1)[..., ::2]
    assert_gemm(sb.gemm(np.asfortranarray(a), strided, route=route), a, b)
    assert_gemm(sb.gemm(a.astype(">f4"), b[::-1], route=route), a, b[::-1])


def test_the_same_call_gives_the_same_bits(route):
    a, b = operands("float32", 4, 4, 6000)
    first = sb.gemm(a, b, route=route)
    assert_gemm(first, a, b)
    np.testing.assert_array_equal(first, sb.gemm(a, b, route=route))


def test_c_is_left_as_it_was(route):
    a, b = operands("float32", 3, 3, 3)
    c = jnp.ones((3, 3), "float32")
    sb.gemm(a, b, c, route=route).block_until_ready()
    np.testing.assert_array_equal(c, np.ones((3, 3)))


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_a_new_scalar_does_not_compile_again(dtype, caplog):
    a = jnp.ones((3, 2, 2), dtype)
    mapped = jax.vmap(lambda x, value: sb.gemm(x, x, x, alpha=value, beta=value), (0, None))
    sb.gemm(a, a, a, alpha=2, beta=3), mapped(a, 2)
    with jax.log_compiles():
        results = sb.gemm(a, a, a, alpha=5.0, beta=np.int8(-7)), mapped(a, 4)
    assert not caplog.records
    assert [np.asarray(d)[0, 0, 0] for d in results] == [3, 12]
