"""Opening drops operands of size 0 and works out literals, so that neither ends a region."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from evaluating import evaluated, rewritten
from hard_values import assert_identical
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

import jax_sbgemm as sb
from jax_sbgemm._regions import ops
from jax_sbgemm._regions.form import opening

X = np.random.default_rng(0).integers(-9, 9, (70, 3, 2)).astype("float32")
NO_INDEX = np.zeros(0, "int32")


def opened(f, *arguments):
    """Returns the equations that are left, once it has checked that they give f's results."""
    closed = jax.make_jaxpr(sb.accelerate(f))(*arguments)
    jaxpr = opening.simplified_for_kernel(closed.jaxpr)
    results = jax.jit(lambda *xs: jax.core.eval_jaxpr(jaxpr, closed.consts, *xs))(*arguments)
    assert_identical(*jax.device_get((results, jax.jit(f)(*arguments))))
    return jaxpr.eqns


def names(equations):
    return [each.primitive.name for each in equations]


WITH_EMPTY_OPERANDS = {
    "concatenate": lambda x: lax.concatenate([x[:0], x, x[1:1]], 0),
    "sums": lambda x: x[:0].sum(0) + x[:0].prod(0) + (x[:0] > 0).any(0) + x[:, :0] @ x[:0],
    "pad": lambda x: lax.pad(x[:0], x[0, 0], [(1, 2, 0), (0, 0, 0)]),
    "no update": lambda x: lax.dynamic_update_slice(x, x[:0], (1, 0)) * 2,
    "scatter": lambda x: lax.scatter_add(
        x, NO_INDEX, x[1, :1] * 3, lax.ScatterDimensionNumbers((0,), (0,), ())
    ),
    "gather": lambda x: lax.gather(x, NO_INDEX, lax.GatherDimensionNumbers((0, 1), (), ()), (2, 1)),
}


@pytest.mark.parametrize("name", WITH_EMPTY_OPERANDS)
def test_operands_of_size_0_go(name):
    with jax.numpy_rank_promotion("allow"):
        assert all(map(ops.operation_of, opened(jax.vmap(WITH_EMPTY_OPERANDS[name]), X)))


def test_integers_on_literals_wrap_and_convert():
    def f():
        wrapped = lax.add(np.int8(100), lax.mul(np.int8(7), np.int8(9)))
        clamped = lax.clamp(np.int8(-5), wrapped, np.int8(5))
        return wrapped.astype("uint32"), clamped.astype("float32"), ~(wrapped > clamped)

    assert not opened(f)


def test_the_next_float_is_exact_too():
    assert not opened(
        lambda: lax.nextafter(lax.nextafter(np.float32(1), np.float32(0)), np.float32(0))
    )


def test_what_would_round_is_left_to_xla():
    def f():
        return lax.neg(np.int32(2**24 + 1)).astype("float32")

    assert names(opened(f)) == ["convert_element_type"]


def test_known_selects_and_branches_fold():
    def f(x):
        index = lax.sub(np.int32(3), np.int32(1))
        branch = lax.switch(index, [jnp.sin, jnp.cos, lambda x: jnp.where(index > 1, -x, x * x)], x)
        return lax.select(x > 0, branch, branch)

    assert names(opened(f, X)) == ["neg"]


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_over_scalars_is_inlined_only_if_jax_unrolls_it_whole(reverse):
    def f(x, unroll):
        def step(y, pair):
            return y * x + pair[0] - pair[1], None

        return lax.scan(step, x, (x[0, :, 0], x[1, :, 1]), reverse=reverse, unroll=unroll)[0]

    assert "scan" not in names(opened(lambda x: f(x, 3), X))
    assert "scan" in names(opened(lambda x: f(x, 2), X))


def test_a_switch_on_the_platform_takes_cudas_case():
    def f(x):
        return lax.platform_dependent(x, cpu=jnp.sin, cuda=jnp.negative, default=jnp.cos)

    jaxpr = jax.make_jaxpr(sb.accelerate(f))(X).jaxpr
    with_index = jaxpr.replace(outvars=[*jaxpr.outvars, *jaxpr.eqns[0].outvars])
    simplified = opening.simplified(with_index)
    assert names(simplified.eqns) == ["neg"] and simplified.outvars[1].val == 1


def test_a_layout_constraint_does_not_end_a_region():
    def f(x):
        return with_layout_constraint(x @ x.mT, Layout((0, 2, 1))) @ x

    (call,) = rewritten(f, X)[0].eqns
    assert call.primitive.name == "sbgemm_region"
    np.testing.assert_array_equal(evaluated(f, X, lanes=1)[0][0], X @ X.mT @ X)


def test_an_uninitialized_array_stays_so_unless_a_region_takes_it():
    def f(x):
        return lax.concatenate([x, lax.empty(x.shape, x.dtype)], 1) * 2

    assert "empty" in names(opening.simplified(jax.make_jaxpr(sb.accelerate(f))(X).jaxpr).eqns)
    (result,), kinds = evaluated(f, X, lanes=2)
    assert "empty" in kinds
    np.testing.assert_array_equal(result[:, :3], X * 2)
