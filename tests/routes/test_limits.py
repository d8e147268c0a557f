"""Past a route's limits, `auto` takes another and a named one refuses."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_gemm, operands

import jax_sbgemm as sb
from jax_sbgemm._ir.device import KNOWN_GPUS, Device
from jax_sbgemm._routes import machine


def unmergeable(axes):
    """Shapes of integer matrices with batch axes that are shared and not shared by turns."""
    return (*((2, 1) * axes)[:axes], 16, 16), (2,) * axes + (16, 16)


def lowered(shapes, route):
    arguments = (jax.ShapeDtypeStruct(shape, "int32") for shape in shapes)
    return jax.jit(lambda a, b: sb.gemm(a, b, route=route)).lower(*arguments).as_text()


@pytest.fixture
def as_gpu(native, monkeypatch, fresh_caches):
    """Lets `auto` plan for this GPU, whatever the platform."""
    return lambda gpu: monkeypatch.setattr(machine, "describe", lambda _: Device("cuda", gpu))


@pytest.mark.parametrize(
    ("shapes", "capability", "limit"),
    [
        (unmergeable(33), 90, "it takes 32 batch axes that do not merge, and there are 33"),
        ([(2**31, 64, 64)] * 2, 90, "a grid holds 2147483647 blocks, and it would need"),
        ([(20_000, 16, 16)] * 2, 75, "it needs sm_80 or later, and the GPU is sm_75"),
    ],
    ids=["axes", "blocks", "capability"],
)
def test_the_kernels_limits(as_gpu, shapes, capability, limit):
    as_gpu(replace(KNOWN_GPUS["sm_90"], capability=capability))
    with pytest.raises(NotImplementedError, match=limit):
        lowered(shapes, "kernel")
    assert "jax_sbgemm_" not in lowered(shapes, "auto")


@pytest.mark.parametrize(
    "shapes", [unmergeable(24), [(2**31 + 2, 2), (2, 2)], [(1, 2**32 + 2), (2**32 + 2, 1)]], ids=str
)
def test_within_its_limits_auto_takes_the_kernel(shapes):
    arguments = (jax.ShapeDtypeStruct(shape, "int32") for shape in shapes)
    (plan,) = sb.explain(sb.gemm, target="sm_90")(*arguments)
    assert plan.route == "kernel"


def test_rank_has_no_limit(route):
    """There are more axes than einsum has letters."""
    a, b = operands("float32", 5, 6, 7, a_batch=(11,), b_batch=(11,))
    deep = [x.reshape((1,) * 57 + x.shape) for x in (a, b)]
    assert_gemm(np.asarray(sb.gemm(*deep, route=route)).reshape(11, 5, 6), a, b)


def test_many_batch_axes_that_do_not_merge(route):
    a, b = operands("float32", 2, 3, 4, a_batch=(2, 1) * 4, b_batch=(1, 2) * 4)
    assert_gemm(sb.gemm(a, b, route=route), a, b)


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize("route", ["kernel", "cublas"], indirect=True)
@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((2**21 + 1, 32, 32), (2**21 + 1, 32, 2)), ((2**30 + 1, 2, 2), (2, 2))],
    ids=["elements", "rows"],
)
def test_an_operand_past_32_bits(route, a_shape, b_shape):
    """A shared factor makes the batch one tall matrix."""
    last, _ = operands("float16", *a_shape[1:], a_shape[2])

    @jax.jit
    def ends(last):
        a = jnp.pad(last[None], [(a_shape[0] - 1, 0), (0, 0), (0, 0)], constant_values=1)
        d = sb.gemm(a, jnp.ones(b_shape, "float16"), route=route)
        return d[0], d[-1]

    for result, a in zip(ends(last), (np.ones_like(last), last), strict=True):
        assert_gemm(result, a, np.ones(b_shape[-2:]))
