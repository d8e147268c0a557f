"""MATLAB's functions, on arrays of shape (rows, columns, *pages)."""

import re
import warnings

import jax
import numpy as np
import pytest
import scipy.io
from forcing import skip_compilation
from oracle import INTEGERS, OPS, assert_gemm, operands, random

import jax_sbgemm as sb
from jax_sbgemm._api import pages


def to_pages(x):
    return np.moveaxis(x, (-2, -1), (0, 1))


def from_pages(x):
    return np.moveaxis(np.asarray(x), (0, 1), (-2, -1))


@pytest.mark.parametrize(("dtype", "ops"), [("float64", "nn"), ("complex128", "CC")])
def test_the_matlab_examples_from_a_mat_file(route, tmp_path, dtype, ops):
    a, b = operands(dtype, 12, 16, 14, ops.upper(), (10,), (10,))
    c = random((10, 12, 16), dtype, 2)
    saved = {"A": to_pages(a), "B": to_pages(b), "C": to_pages(c), "alpha": 0.3, "beta": 0.6}
    scipy.io.savemat(tmp_path / "example.mat", saved)
    loaded = scipy.io.loadmat(tmp_path / "example.mat")
    assert loaded["A"].flags.f_contiguous and loaded["alpha"].shape == (1, 1)
    arguments = {name: loaded[name] for name in saved}
    result = sb.strided_matrix_multiply_add(**arguments, transpose=ops, route=route)
    assert_gemm(from_pages(result), a, b, c, 0.3, 0.6, ops.upper())


@pytest.mark.parametrize("ops", OPS)
def test_ops(ops):
    a, b = operands("complex64", 2, 4, 3, ops, (5, 2), (5, 2))
    result = sb.strided_matrix_multiply(to_pages(a), to_pages(b), transpose=ops)
    assert_gemm(from_pages(result), a, b, transpose=ops)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap(dtype):
    a, b = operands(dtype, 2, 2, 3, "NN", (4,), (4,))
    result = sb.strided_matrix_multiply(to_pages(a), to_pages(b), alpha=np.array([[-3.0]]))
    assert result.dtype == dtype
    assert_gemm(from_pages(result), a, b, alpha=-3)


@pytest.mark.parametrize(
    ("a_pages", "b_pages", "c_shape"),
    [
        ((), (5,), (2, 4)),
        ((5,), (), (1, 4, 5)),
        ((), (), (2, 1, 5)),
        ((5,), (1, 6), (2, 4, 5)),
        ((5, 5), (5,), ()),
        ((0,), (1,), (2, 4)),
    ],
)
def test_missing_pages_are_shared_counting_from_the_first(a_pages, b_pages, c_shape):
    shapes = (2, 3, *a_pages), (3, 4, *b_pages), c_shape
    arrays = [random(shape, "float64", seed) for seed, shape in enumerate(shapes)]
    result = sb.strided_matrix_multiply_add(*arrays)
    padded = (x.reshape(x.shape + (1,) * (result.ndim - x.ndim)) for x in arrays)
    assert_gemm(from_pages(result), *map(from_pages, padded))


@pytest.mark.parametrize("shape", [(3,), (3, 1), (1, 1, 3)])
def test_a_scalar_for_each_page_and_its_zero(shape):
    a, b = operands("float64", 2, 2, 2, "NN", (3, 3), (3, 3))
    a[1] = np.nan
    alpha = np.array([2.0, 0.0, -1.0])
    result = sb.strided_matrix_multiply(to_pages(a), to_pages(b), alpha=alpha.reshape(shape))
    assert_gemm(from_pages(result), a, b, alpha=alpha[:, None])


def test_a_zero_beta_ignores_c_but_not_its_pages():
    one, c = np.ones((1, 1)), np.full((1, 1, 3), np.nan)
    for beta in (0, np.zeros((1, 1)), jax.numpy.zeros((1, 1))):
        assert sb.strided_matrix_multiply_add(one, one, c, beta=beta).tolist() == [[[1, 1, 1]]]


def test_the_gradient_of_a_shared_matrix_sums_over_pages():
    a, b, g = random((2, 3, 5), "float64"), random((3, 4), "float64"), random((2, 4, 5), "float64")
    da, db = jax.vjp(sb.strided_matrix_multiply, a, b)[1](g)
    np.testing.assert_allclose(da, np.einsum("mnp,kn->mkp", g, b), rtol=1e-12)
    np.testing.assert_allclose(db, np.einsum("mnp,mkp->kn", g, a), rtol=1e-12)


def test_the_pages_are_not_moved(native, monkeypatch):
    skip_compilation(monkeypatch)

    def f(a, b, c):
        return sb.strided_matrix_multiply_add(a, b, c, transpose="TN", route="kernel")

    text = jax.jit(f).lower(*[jax.ShapeDtypeStruct((3, 3, 50), "float32")] * 3).as_text()
    assert re.findall(r"= stablehlo\.(\w+)", text) == ["custom_call", "optimization_barrier"]


def test_narrowing_doubles_warns_once():
    pages._warn_of_narrowing.cache_clear()
    double = np.ones((2, 2, 3))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sb.strided_matrix_multiply(double, double)
        with jax.enable_x64(False):
            sb.strided_matrix_multiply(*[double.astype("float32")] * 2, alpha=np.ones((1, 1)))
            assert not caught
            results = [sb.strided_matrix_multiply(double, double) for _ in range(2)]
    assert results[0].dtype == "float32"
    assert [("jax_enable_x64" in str(x.message), x.filename) for x in caught] == [(True, __file__)]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"A": np.ones(3)}, ValueError, r"A must have the shape \(rows, columns, \*pages\)"),
        ({"B": np.ones((4, 4, 5))}, ValueError, r"op\(A\) has 3 columns and op\(B\) has 4 rows"),
        ({"B": np.ones((3, 4, 6))}, ValueError, r"pages do not match: \(5,\) in A, \(6,\) in B"),
        ({"C": np.ones((4, 2, 5))}, ValueError, "C has 4 rows and 2 columns"),
        ({"beta": np.ones((1, 5))}, ValueError, r"beta of shape \(1, 5\) does not match the pages"),
        ({"transpose": "NX"}, ValueError, "transpose must be two letters"),
        ({"B": [[1.0]]}, TypeError, "B must be a JAX or NumPy array"),
        ({"C": None}, TypeError, "call strided_matrix_multiply"),
    ],
)
def test_errors_speak_of_rows_columns_and_pages(change, error, message):
    arguments = {"A": np.ones((2, 3, 5)), "B": np.ones((3, 4, 5)), "C": np.ones((2, 4, 5))}
    with pytest.raises(error, match=message):
        sb.strided_matrix_multiply_add(**(arguments | change))
