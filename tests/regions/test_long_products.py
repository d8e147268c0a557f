"""Products whose sums run as a loop, or on the tensor cores."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import region_forcing
from region_forcing import assert_close

import jax_sbgemm as sb

pytestmark = pytest.mark.usefixtures("planned_for_gpu")
BATCH = 5


def check(subscripts, shapes, dtypes, lanes, marker):
    """An Inf reaches its own row and a NaN its own column, whatever pads them."""

    def f(a, b):
        return jnp.einsum(subscripts, a.conj(), b, precision="highest")

    a, b = (
        oracle.random((BATCH, *x), y, nth)
        for nth, (x, y) in enumerate(zip(shapes, dtypes, strict=True))
    )
    a[1].flat[0], b[2].flat[-1] = np.inf, np.nan
    with region_forcing.forced(lanes) as regions, jax.numpy_dtype_promotion("standard"):
        result = np.array(jax.jit(sb.accelerate(f))(a, b))
    with np.errstate(invalid="ignore"):
        wanted = np.einsum(subscripts, oracle.widen(a).conj(), oracle.widen(b))
    assert marker in regions[0].plan.stub
    np.testing.assert_array_equal(
        np.isfinite(oracle.widen(result)), is_finite := np.isfinite(wanted)
    )
    assert_close(
        oracle.widen(result)[is_finite], wanted[is_finite], 20 * float(jnp.finfo(result.dtype).eps)
    )


@pytest.mark.parametrize(
    ("subscripts", "shapes", "dtypes", "lanes"),
    [
        ("bik,bkj->bij", [(8, 35), (35, 8)], ["float32"] * 2, 2),
        ("bki,bjk->bij", [(17, 6), (5, 17)], ["complex64"] * 2, 2),
        ("bqki,bqkj->bij", [(9, 6, 9), (9, 6, 11)], ["float64", "float32"], 4),
    ],
)
def test_a_loop_over_k(subscripts, shapes, dtypes, lanes):
    check(subscripts, shapes, dtypes, lanes, "for (int")


@pytest.mark.parametrize(
    ("subscripts", "shapes", "dtypes", "lanes"),
    [
        ("bik,bkj->bij", [(17, 11), (11, 7)], ["float64"] * 2, 32),
        ("bki,bkj->bij", [(8, 6), (8, 40)], ["float32", "float64"], 64),
        ("bik,bjk->bji", [(9, 10), (12, 10)], ["complex128"] * 2, 32),
        ("bqik,bqkj->bqij", [(3, 5, 3), (3, 3, 7)], ["complex128", "float64"], 64),
        ("bik,bkj->bij", [(35, 15), (15, 14)], ["float32"] * 2, 128),
        ("bki,bjk->bij", [(11, 39), (8, 11)], ["complex64"] * 2, 32),
        ("bqki,bqkj->bqij", [(3, 19, 13), (3, 19, 9)], ["float16"] * 2, 64),
        ("bik,bjk->bji", [(10, 21), (60, 21)], ["bfloat16"] * 2, 256),
    ],
)
def test_tensor_cores(subscripts, shapes, dtypes, lanes):
    check(subscripts, shapes, dtypes, lanes, "op::mma")


@pytest.mark.parametrize(("precision", "expected"), [("default", 1), ("highest", 1 + 2**-12)])
def test_tf32_is_used_only_where_it_is_permitted(precision, expected):
    def f(a):
        return jnp.matmul((1 + 2**-12) * a, a, precision=precision)

    eyes = np.broadcast_to(np.eye(40, dtype="float32"), (BATCH, 40, 40))
    np.testing.assert_array_equal(region_forcing.run(f, eyes, lanes=32), expected * eyes)


@pytest.mark.parametrize(("tokens", "lanes"), [(49, 128), (20, 32), (70, 64)])
def test_attention_keeps_its_scores_in_registers(tokens, lanes):
    def f(q, k, v):
        return jax.nn.softmax(q @ k.mT) @ v

    q, k, v = (oracle.random((BATCH, tokens, 16), "bfloat16", nth) / 2 for nth in range(3))
    with region_forcing.forced(lanes) as regions:
        result = jax.jit(sb.accelerate(f))(q, k, v)
    assert_close(
        oracle.widen(result), region_forcing.on_cpu(f, *map(oracle.widen, (q, k, v))), 0.02
    )
    (found,) = regions
    assert found.plan.stub.count("Teams::buffer<") == 4
