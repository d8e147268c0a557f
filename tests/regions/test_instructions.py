"""What emulation cannot see: the instructions that NVRTC makes of a region's arithmetic."""

import re

import jax
import jax.numpy as jnp
import pytest
import region_forcing

import jax_sbgemm as sb
from jax_sbgemm._cuda.nvrtc import Nvrtc
from jax_sbgemm._ir.device import KNOWN_GPUS
from jax_sbgemm._kernels import compiler
from jax_sbgemm._rewrite.pipeline import plan_for

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("cuda", [pytest.param(12, marks=pytest.mark.no_gpu), 13]),
]


def ptx_of(f, dtype, cuda):
    x = jax.ShapeDtypeStruct((1000, 3, 3), dtype)
    jaxpr = jax.make_jaxpr(sb.accelerate(f))(x, x).jaxpr
    with region_forcing.forced(1, len(x)) as regions:
        plan_for(KNOWN_GPUS["sm_90"], jaxpr)
    (found,), options = regions, [*compiler.options(90), "--define-macro=FEWER_BLOCKS=0"]
    ptx, _ = Nvrtc([cuda]).compile(found.plan.stub, compiler.headers(), options, "PTX")
    return ptx.decode()


def float_instructions(f, dtype, cuda):
    pattern = r"^\s+((?:add|sub|mul|fma|div|sqrt)[\w.]*)\.f(?:32|64)\s"
    return re.findall(pattern, ptx_of(f, dtype, cuda), re.M)


def test_each_round_of_threefry_has_one_funnel_shift(cuda):
    def f(x, _):
        bits = jax.vmap(lambda key: jax.random.bits(key, (), "uint32"))(x[:, 0, :2])
        return jax.lax.clz(bits), jax.lax.lgamma(jax.lax.erf_inv(bits.astype("float32")))

    ptx = ptx_of(f, "uint32", cuda)
    assert ptx.count("shf.l.wrap") == 20
    assert "fma.rn.f64" not in ptx  # CUDA's special functions are taken in f32.


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64", "complex128"])
def test_elementwise_steps_round_apart(dtype, cuda):
    """An instruction that names its rounding is one that ptxas may not fuse either."""
    found = float_instructions(lambda x, y: (x * y + x).sum(1) - x[:, 0] * y[:, 0], dtype, cuda)
    assert {"add.rn", "mul.rn"} <= {*found} <= {"add.rn", "sub.rn", "mul.rn"}


@pytest.mark.parametrize(("dtype", "count"), [("float32", 27), ("complex128", 4 * 27)])
def test_a_product_is_all_fmas(dtype, count, cuda):
    assert float_instructions(jnp.matmul, dtype, cuda) == ["fma.rn"] * count


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_quotients_and_roots_are_rounded_correctly_and_keep_subnormals(dtype, cuda):
    found = float_instructions(lambda x, y: jnp.sqrt(x / y), dtype, cuda)
    # In f64, a numerator of 0 multiplies a quotient, to keep off CUDA's slow path.
    assert {*found} == {"div.rn", "sqrt.rn", *["mul.rn"] * (dtype == "float64")}
