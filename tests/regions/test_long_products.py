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
    np.testing.assert_array_equal(np.isfinite(result), is_finite := np.isfinite(wanted))
    assert_close(result[is_finite], wanted[is_finite], 20 * np.finfo(result.dtype).eps)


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
    ],
)
def test_tensor_cores(subscripts, shapes, dtypes, lanes):
    check(subscripts, shapes, dtypes, lanes, "op::mma")
