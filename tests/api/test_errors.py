"""Bad input gets an error that says what came and what to do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jax_sbgemm as sb

A, B = np.ones((5, 2, 3), np.float32), np.ones((5, 3, 4), np.float32)
INTEGERS = np.ones((2, 2), np.int32)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"b": A}, r"op\(a\) has 3 columns and op\(b\) has 2 rows"),
        ({"transpose": "TN"}, r"op\(a\) has 2 columns.*transpose='TN'"),
        ({"a": A[..., :1]}, r"op\(a\) has 1 columns"),
        ({"b": B[:4]}, r"do not broadcast: \(5,\) of a, \(4,\) of b"),
        ({"c": np.ones((3, 2, 4))}, r"\(3,\) of c"),
        ({"c": np.ones((2, 3))}, r"c of shape \(2, 3\) does not broadcast.*\(5, 2, 4\)"),
        ({"a": A[:, :1], "c": np.ones((2, 4))}, r"c of shape \(2, 4\)"),
        ({"a": 2.0}, "a must be a vector.*pass it as alpha"),
        ({"alpha": np.ones(4)}, r"alpha of shape \(4,\).*batch shape \(5,\)"),
        ({"alpha": np.ones((5, 1, 1))}, r"alpha of shape \(5, 1, 1\)"),
        ({"c": 1.0, "beta": np.zeros((2, 5))}, r"beta of shape \(2, 5\)"),
        ({"transpose": "N"}, "two letters.*got 'N'"),
        ({"transpose": "NX"}, "two letters"),
        ({"transpose": True}, "two letters"),
        ({"route": "cuda"}, "route must be one of 'auto', 'kernel'.*got 'cuda'"),
        ({"route": None}, "route must be one of"),
        ({"precision": "best"}, "Precision argument must be one of"),
    ],
)
def test_bad_shapes_and_options(arguments, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: sb.gemm(**({"a": A, "b": B} | arguments)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"a": [[1, 2]]}, "a must be a JAX or NumPy array, got list"),
        ({"b": None}, "b must be a JAX or NumPy array, got NoneType"),
        ({"a": np.array([["x", "y"]])}, "a must hold numbers"),
        ({"a": np.ma.masked_array(INTEGERS)}, "mask would be lost"),
        ({"alpha": np.ma.masked_array(2)}, "mask would be lost"),
        ({"b": INTEGERS.astype(np.longdouble)}, "b is a long double.*Use float64"),
        ({"c": np.clongdouble(1)}, "c is a long double.*Use complex128"),
        ({"preferred_element_type": np.longdouble}, "preferred_element_type is a long double"),
        ({"alpha": "2"}, "alpha must be a number"),
        ({"alpha": 0.5}, "alpha must be whole for a result of int32, got 0.5"),
        ({"alpha": np.nan}, "alpha must be whole"),
        ({"c": INTEGERS, "beta": np.array(1.5)}, "beta must be whole"),
        ({"alpha": 1j}, "alpha is complex and the result is int32"),
        ({"alpha": 1j, "preferred_element_type": "float32"}, "alpha is complex"),
        ({"c": 0.5, "preferred_element_type": "int32"}, "int32 cannot hold c, which is float"),
        ({"preferred_element_type": "wide"}, "preferred_element_type must be a dtype"),
        ({"preferred_element_type": str}, "preferred_element_type must hold numbers"),
        ({"a": INTEGERS > 0, "b": INTEGERS > 0, "alpha": 2}, "bool takes the bare product only"),
    ],
)
def test_bad_types(arguments, message):
    with pytest.raises(TypeError, match=message):
        jax.eval_shape(lambda: sb.gemm(**({"a": INTEGERS, "b": INTEGERS} | arguments)))


def test_a_traced_float_cannot_scale_integers():
    with pytest.raises(TypeError, match="alpha is a JAX array of float"):
        jax.jit(lambda alpha: sb.gemm(INTEGERS, INTEGERS, alpha=alpha))(2.0)


def test_random_keys_are_not_numbers():
    keys = jax.random.split(jax.random.key(0))
    with pytest.raises(TypeError, match="a must hold numbers"):
        sb.gemm(keys, keys)


class TestWithoutX64:
    @pytest.fixture(autouse=True)
    def without_x64(self):
        with jax.enable_x64(False):
            yield

    def test_wide_operands_narrow(self):
        assert sb.gemm(np.ones((2, 2)), np.ones(2), alpha=np.float64(2)).dtype == np.float32
        d = sb.gemm(np.array([3]), np.array([-4]), alpha=2.0)
        assert (d.dtype, d.item()) == (np.int32, -24)

    @pytest.mark.parametrize(
        "arguments",
        [
            {"a": np.array([2**53 + 1])},
            {"b": np.array([2**32], np.uint64)},
            {"c": 2**31},
            {"alpha": 2**40},
            {"c": np.array(0), "beta": np.int64(-(2**31) - 1)},
        ],
    )
    def test_an_integer_that_does_not_fit(self, arguments):
        with pytest.raises(ValueError, match="jax_enable_x64"):
            sb.gemm(**({"a": np.array([1]), "b": np.array([1])} | arguments))

    def test_scalars_of_a_narrow_result_still_wrap(self):
        one = np.ones(1, np.uint32)
        assert sb.gemm(one, one, alpha=-1) == np.uint32(2**32 - 1)
        assert sb.gemm(one, one, alpha=2**40 + 3) == 3


def test_strict_promotion_allows_what_has_one_dtype():
    a = jnp.ones((2, 2), jnp.bfloat16)
    with jax.numpy_dtype_promotion("strict"):
        gradient = jax.grad(lambda x: sb.gemm(a, a, a, alpha=x, beta=0.5).sum())(np.float32(2))
    assert gradient == 8


@pytest.mark.no_gpu
def test_cublas_refuses_the_cpu_when_lowered(fresh_caches):
    traced = jax.jit(lambda: sb.gemm(A, B, route="cublas")).trace()
    with pytest.raises(NotImplementedError, match="needs an NVIDIA GPU, and the platform is cpu"):
        traced.lower()


@pytest.mark.parametrize("route", ["kernel", "cublas", "fused"], indirect=True)
def test_a_named_route_refuses_what_only_xla_has(route):
    with pytest.raises(
        NotImplementedError, match="only XLA has the dot algorithm BF16_BF16_F32_X3"
    ):
        sb.gemm(A, B, precision="BF16_BF16_F32_X3", route=route)
    with pytest.raises(NotImplementedError, match="only XLA multiplies bool"):
        sb.gemm(A > 0, B > 0, route=route)


@pytest.mark.parametrize(
    "use",
    [
        lambda ref: sb.gemm(A, B, ref),
        lambda ref: sb.gemm(A, B, alpha=ref),
        lambda ref: sb.geam(A, ref),
        lambda ref: sb.einsum("bij,->bij", A, ref),
    ],
)
def test_a_ref_is_named_as_the_cause(use):
    for call in use, jax.jit(use):
        with pytest.raises(TypeError, match=r"is a Ref.*Read it with `\[\.\.\.\]`"):
            call(jax.new_ref(np.float64(1)))


def test_explain_names_a_long_double_too():
    with pytest.raises(TypeError, match="is a long double"):
        sb.explain(sb.gemm)(A.astype(np.longdouble), B)


@pytest.mark.parametrize("product", [sb.gemm, sb.matmul, sb.accelerate(jax.numpy.matmul)])
def test_checkify_sees_a_nan_that_a_product_makes(product):
    checked = jax.jit(checkify.checkify(product, checkify.nan_checks))
    assert checked(A, B)[0].get() is None
    assert "nan generated by primitive" in checked(np.full_like(A, np.inf), 0 * B)[0].get()
