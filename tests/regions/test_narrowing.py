"""Only the part of an array that is read gets computed."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax import lax
from jax.extend import core

import jax_sbgemm as sb
from jax_sbgemm._ir.device import KNOWN_GPUS
from jax_sbgemm._regions.form import opening
from jax_sbgemm._regions.form.narrowing import narrow
from jax_sbgemm._rewrite.pipeline import plan_for

TABLE = np.arange(6.0**3).reshape(6, 6, 6)
STEPS = [
    lambda x, y: x @ y,
    lambda x, y: jnp.where(x > y[:, :1], x**2, TABLE),
    lambda x, y: x / abs(y).sum(-1, keepdims=True),
    lambda x, y: x - y.max(0)[None],
    lambda x, y: x.transpose(2, 0, 1) + y[:, :, 2][:, None],
    lambda x, y: jnp.concatenate([x[:, ::2], y[:, 3:]], 1),
    lambda x, y: lax.pad(x[1:4], 0.5, [(1, 0, 1), (0, 0, 0), (0, 0, 0)]) * y,
    lambda x, y: jnp.stack([x[..., :3], y[..., 3:]], -1).reshape(x.shape),
    lambda x, y: x.cumsum(1) + y[::-1].astype("int32"),
    lambda x, y: jnp.einsum("ijk,jk->ijk", x, y.reshape(6, 1, 6, 6)[4, 0]),
]


def test_random_programs_keep_their_values():
    narrowed, x = 0, oracle.random((6, 6, 6), "float64")
    for seed in range(40):

        def f(x, seed=seed):
            rng, values = np.random.default_rng(seed), [x, -x]
            for step in rng.choice(STEPS, 4):
                values.append(step(values[-1], values[rng.integers(len(values))]))
            parts = [slice(None), slice(1, 3), slice(3, None, 2), slice(0, 5), 4]
            return [y[tuple(parts[n] for n in rng.integers(5, size=3))] for y in values[-2:]]

        closed = jax.make_jaxpr(sb.accelerate(f))(x)
        new = narrow(flat := opening.simplified(closed.jaxpr))
        narrowed += new is not flat
        run = jax.jit(core.jaxpr_as_fun(core.ClosedJaxpr(new, closed.consts)))
        for ours, stock in zip(run(x), jax.jit(f)(x), strict=True):
            assert ours.shape == stock.shape
            np.testing.assert_allclose(ours, stock, rtol=1e-10, atol=1e-10)
    assert narrowed > 20


@pytest.mark.parametrize(("rows", "written"), [(2, 2), (4, 4), (7, 8)])
def test_a_region_writes_only_the_rows_that_are_read(rows, written):
    def f(a):
        b = a @ a @ a
        return lax.optimization_barrier(jnp.concatenate([b, a])[:, :rows])

    a = jax.ShapeDtypeStruct((500_000, 8, 8), "complex64")
    (found,) = plan_for(
        KNOWN_GPUS["sm_90"], jax.make_jaxpr(sb.accelerate(f))(a).jaxpr
    ).all_regions()
    assert [each.type.shape[1] for each in found.plan.region.outputs] == [written]
